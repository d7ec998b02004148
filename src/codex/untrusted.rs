//! Decides whether Codex's warning about an untrusted project matters. Codex warns of every `.codex`
//! folder in such a project, even one with no settings, and the queue and delegations create one.

use super::calls::{ReadDirectory, call};
use crate::session::RpcSession;

/// How the warning begins. A numbered line follows for each folder.
pub(super) const WARNING: &str = "Project-local config, hooks, and exec policies are disabled";

/// What Codex would load from such a folder.
const SETTINGS: [&str; 3] = ["config.toml", "hooks.json", "rules"];

/// Whether every folder that `warning` names is known to hold no settings.
pub(super) async fn names_no_settings(session: &RpcSession, warning: &str) -> bool {
    let folders = warning.lines().filter_map(|line| {
        let (number, path) = line.trim_start().split_once(". ")?;
        number.parse::<u32>().is_ok().then(|| path.to_owned())
    });
    let listings = folders.map(|path| call(session, ReadDirectory { path }));
    futures::future::try_join_all(listings).await.is_ok_and(|listings| {
        let mut entries = listings.iter().flat_map(|listing| &listing.entries);
        !listings.is_empty() && !entries.any(|entry| SETTINGS.contains(&entry.file_name.as_str()))
    })
}
