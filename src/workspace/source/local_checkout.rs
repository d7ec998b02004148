//! `--from`: records a checkout on this machine as it is now, and returns its [`CheckoutSource`].

use std::path::Path;

use super::holder::CacheHolder;
use super::script::{ScriptFacts, this_machine};
use crate::protocol::{CheckoutSource, Fault, FaultCode, RepositoryUrl, STATE_PATH, digest};
use crate::session::LaunchFolder;
use crate::workspace::checkout;
use crate::workspace::git_shell::{GitShell, GitStep, with_context};

/// The most that the untracked files of one repository may hold, in MiB.
const UNTRACKED_LIMIT: u32 = 2048;

/// The name of the cache on this machine that has the snapshots of the checkout at `top`.
pub(super) fn snapshot_cache(top: &str) -> String {
    digest(&["snapshots", top])
}

/// `folder` is absolute, and may lie below the top of its checkout. The checkout is only read.
pub async fn snapshot_checkout(folder: &str) -> Result<CheckoutSource, Fault> {
    let shell = GitShell::start(&this_machine(), &LaunchFolder::Any).await?;
    shell.load(include_str!("sh/cache.sh"));
    shell.load(include_str!("sh/local_checkout.sh"));
    let location = checkout::enter(&shell, folder).await?;
    let checkout = location.require(folder).map_err(|fault| match fault.code {
        FaultCode::NotARepository => fault.hint("run `git init` there; it needs no commit"),
        FaultCode::FolderMissing => Fault::new(fault.code, format!("{folder} is not a folder")),
        _ => fault,
    })?;
    shell.load(&format!("cache=$state/repos/{} hold=new-$$", snapshot_cache(&checkout.top)));
    let step = GitStep::new("record_checkout").arg(&checkout.prefix);
    let printed = shell.run(step.arg(UNTRACKED_LIMIT.to_string())).await;
    let facts =
        ScriptFacts::parse(&printed.map_err(with_context(&format!("cannot send {folder}")))?);

    let snapshot = facts.required("snapshot")?;
    let url = facts.optional("url").map(|url| RepositoryUrl::new(&url));
    let shallow = facts.all("shallow");
    // A commit in a cache stands for all of its history, so a history that is cut has its own cache.
    let mut identity = vec![url.as_ref().map_or(checkout.top.clone(), RepositoryUrl::identity)];
    identity.extend(shallow.iter().cloned());
    identity.extend((snapshot.len() != 40).then(|| "sha256".to_owned()));
    Ok(CheckoutSource {
        path: checkout.top.clone(),
        prefix: checkout.prefix.clone(),
        snapshot,
        head: checkout.head.as_ref().map(ToString::to_string),
        branch: facts.optional("branch"),
        url,
        cache: digest(&identity.iter().map(String::as_str).collect::<Vec<_>>()),
        nested: facts.all("nested"),
        refs: facts.refs(),
        shallow,
        landmarks: facts.all("landmark"),
        lfs_folders: facts.all("lfs"),
    })
}

/// Keeps a new snapshot on this machine for `holder`, which may have to send it again. Without this, it
/// is kept for a day.
pub fn hold_snapshot(
    home: &Path,
    checkout: &CheckoutSource,
    holder: &CacheHolder,
) -> Result<(), Fault> {
    let cache = home.join(STATE_PATH).join("repos").join(snapshot_cache(&checkout.path));
    let hold = cache.join("holds").join(holder.name());
    std::fs::write(&hold, "").map_err(|error| Fault::storage(&hold, error))?;
    // Another command that has taken the same snapshot may have removed this already.
    let _ = std::fs::remove_file(hold.with_file_name(format!("new-{}", checkout.snapshot)));
    Ok(())
}
