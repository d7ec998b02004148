//! `job prune` for the caches of one account: ends the holds of pruned jobs, and removes each cache
//! that nothing else holds.

use super::holder::CacheHolder;
use super::script::{CacheScript, ScriptFacts};
use crate::protocol::{Fault, FaultCode};
use crate::session::HostConnection;

/// Keeps a script within the size of one argument.
const HOLDS_PER_SCRIPT: usize = 2000;

/// Fails if a cache that nothing holds is kept for the commits in it.
pub async fn prune_caches(
    connection: &HostConnection,
    released: &[CacheHolder],
) -> Result<(), Fault> {
    let mut holds = released.iter().map(CacheHolder::name).peekable();
    let kept = loop {
        let script = CacheScript::new("", "", include_str!("sh/prune.sh"))
            .call(["prune_caches".into()].into_iter().chain(holds.by_ref().take(HOLDS_PER_SCRIPT)));
        let printed = script.run(connection, "cannot prune the caches of repositories").await?;
        if holds.peek().is_none() {
            break ScriptFacts::parse(&printed).all("kept");
        }
    };
    if kept.is_empty() {
        return Ok(());
    }
    let message = "kept these caches, which have branches or stashes that are nowhere else:";
    Err(Fault::new(FaultCode::UnsavedChanges, message)
        .quoting(&kept.join("\n"))
        .hint("each is a bare git repository; fetch from it what you want, and delete it"))
}
