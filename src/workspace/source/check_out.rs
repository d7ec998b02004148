//! Makes a task's worktree from its host's cache, as the first step of a turn.

use super::fetch::{FetchOptions, fetch, missing_parts, start_ref};
use super::script::{CacheScript, ScriptFacts};
use crate::protocol::{CheckoutId, CodeSource, Fault, FaultCode, Refetch, TurnResult};
use crate::session::{HostConnection, LaunchFolder, minify_shell};
use crate::workspace::stored_task::task_name;
use crate::workspace::worktree::NewWorktree;
use crate::workspace::worktrees_folder;

/// `cwd` is the task's folder within the source. `result` gets warnings about what the task lacks.
pub async fn check_out_source(
    connection: &HostConnection,
    checkout_id: &CheckoutId,
    source: &CodeSource,
    cwd: Option<&str>,
    result: &mut TurnResult,
) -> Result<NewWorktree, Fault> {
    let task = task_name(checkout_id);
    let hold = &format!("task-{task}");
    let (start, prefix) = match source {
        CodeSource::Checkout(checkout) => (checkout.snapshot.clone(), checkout.prefix.as_str()),
        CodeSource::Repository(repository) => (start_ref(repository), ""),
    };
    if let CodeSource::Repository(repository) = source
        && repository.refetch != Refetch::Never
    {
        let is_required = repository.refetch == Refetch::Always;
        let options = FetchOptions {
            hold,
            folder: LaunchFolder::Workspace,
            login: None,
            accepts_missing: is_required,
            patience: connection.options().connect_timeout,
        };
        let missing = fetch(connection, repository, options).await;
        match missing.map(|fetched| missing_parts(repository, &fetched)) {
            Ok(missing) if is_required || missing.is_empty() => {
                missing.iter().for_each(|warning| result.warn(warning));
            }
            Err(fault) if is_required || fault.code != FaultCode::GitFailed => return Err(fault),
            _ => result.warn(&format!(
                "the host cannot fetch {source}, so the turn starts from the copy that it was sent"
            )),
        }
    }

    let names = cwd.unwrap_or_default().split('/').filter(|name| !matches!(*name, "" | "."));
    let inner = names.fold(prefix.to_owned(), |path, name| format!("{path}/{name}"));
    let functions =
        [include_str!("../sh/worktree.sh"), include_str!("sh/check_out.sh"), &worktrees_folder()];
    let script = CacheScript::new(&source.cache_name(), hold, &functions.concat())
        .set("origin", source.push_url().map_or("", |url| url.as_str()))
        .set("lfs_stand_in", &minify_shell(include_str!("sh/lfs.sh")))
        .call(["check_out", &task, &start, &inner, prefix]);
    let output = connection.run(script.in_folder(LaunchFolder::Workspace)).await?;
    let output = output.checked(FaultCode::GitFailed, &format!("cannot check out {source}"))?;
    let top = ScriptFacts::parse(&output.stdout).required("worktree")?;
    Ok(NewWorktree { folder: format!("{top}{inner}"), top })
}
