//! Makes a task's worktree, and returns its path. It gets the base commit, its submodules, and copies
//! of the ignored files that the task needs.

use super::change::ObjectId;
use super::checkout::{self, FolderKind, GitCheckout};
use super::git_shell::{GitShell, GitStep, git_fault, with_context};
use super::path::{self, PathSet, RepoPath};
use super::stored_task::{StoredTask, task_name};
use super::{parse, worktrees_folder};
use crate::protocol::{CheckoutId, Fault, STATE_PATH, WorktreeCondition, WorktreeSpec};
use crate::session::{HostConnection, LaunchFolder};

/// The files and folders from which Codex takes its instructions, settings and skills.
const CODEX_NAMES: [&[u8]; 4] = [b"AGENTS.override.md", b"AGENTS.md", b".codex", b".agents"];

/// The entries of `.codex` that are not copied: Codex's login, and a toybox's queue and delegations.
const CODEX_STATE_NAMES: [&[u8]; 3] = [b"auth.json", b"workspace", b"workbench"];

pub struct NewWorktree {
    pub top: String,
    /// The task's working folder, at or below `top`.
    pub folder: String,
}

/// `None` if `options.when` rules out a worktree for this folder. `includes` is whether to copy the
/// files that `.worktreeinclude` names.
pub async fn add_worktree(
    connection: &HostConnection,
    checkout_id: &CheckoutId,
    folder: &LaunchFolder,
    options: &WorktreeSpec,
    includes: bool,
) -> Result<Option<NewWorktree>, Fault> {
    let shell = start_shell(connection, checkout_id, folder).await?;
    let location = checkout::enter(&shell, ".").await?;
    let is_wanted = match &location {
        FolderKind::NoRepository => options.when == WorktreeCondition::Always,
        FolderKind::Found(checkout) if options.when == WorktreeCondition::InSubfolder => {
            !checkout.prefix.is_empty()
        }
        _ => true,
    };
    let added = match location.require(shell.cwd()) {
        _ if !is_wanted => Ok(None),
        Ok(checkout) => add(&shell, checkout, options.base.as_deref(), includes).await.map(Some),
        Err(fault) => Err(fault),
    };
    // The shell removes its scratch folder while the turn goes on.
    added.map_err(with_context("cannot make a worktree"))
}

/// The checkout's ignored files and folders that the task's worktree does not have.
pub async fn list_missing_ignored(
    connection: &HostConnection,
    checkout_id: &CheckoutId,
) -> Result<Vec<String>, Fault> {
    let shell = start_shell(connection, checkout_id, &LaunchFolder::Any).await?;
    let task = StoredTask::read(&shell).await?;
    let has_checkout = !is_from_cache(&task);
    let Some((worktree, source)) = task.worktree.zip(task.source).filter(|_| has_checkout) else {
        return Ok(Vec::new());
    };
    checkout::enter(&shell, &source).await?.require(&source)?;
    let mut ignored = list_ignored(&shell).await?;
    // No command needs these, and a large repository has hundreds.
    let is_clutter = |name: &[u8]| matches!(name, b"__pycache__" | b".DS_Store" | b".codex");
    ignored.retain(|path| !path.names().any(is_clutter));
    let absent = shell.run(GitStep::new("list_absent").arg(worktree).input(&ignored)).await?;
    Ok(path::summarize(&parse::paths(&absent)))
}

/// Whether the task's worktree was made from a cache of `--from` or `--repo`, and not from a checkout.
pub(super) fn is_from_cache(task: &StoredTask) -> bool {
    let folder = task.source.as_deref().and_then(|source| source.rsplit_once('/'));
    folder.is_some_and(|(folder, _)| folder.ends_with(&format!("{STATE_PATH}/repos")))
}

async fn start_shell(
    connection: &HostConnection,
    checkout_id: &CheckoutId,
    folder: &LaunchFolder,
) -> Result<GitShell, Fault> {
    let shell = GitShell::start(connection, folder).await?;
    shell.load(include_str!("sh/worktree.sh"));
    shell.load(&worktrees_folder());
    shell.use_task(&task_name(checkout_id));
    Ok(shell)
}

async fn add(
    shell: &GitShell,
    checkout: &GitCheckout,
    base: Option<&str>,
    includes: bool,
) -> Result<NewWorktree, Fault> {
    let commit = match base {
        Some(base) => resolve_base(shell, base).await?,
        None => checkout.head.clone(),
    };
    let base = base.unwrap_or("HEAD");
    let missing = || git_fault(format!("the repository has no commit {base}"));
    let commit = commit.ok_or_else(missing)?;
    shell.use_scratch(None);
    let check_folder = || shell.run(GitStep::new("check_folder").arg(&checkout.prefix));
    let (top, _, mut has_folder, included, ignored) = tokio::try_join!(
        biased;
        shell.run(GitStep::new("add_worktree").arg(commit)),
        shell.run("fill_worktree"),
        check_folder(),
        shell.run("list_included"),
        list_ignored(shell),
    )?;
    let top = parse::text(&top);
    let mut copies = list_codex_files(shell, &ignored).await?;
    if includes {
        copies.extend(parse::paths(&included).into_iter().filter(|path| !path.is_folder()));
    } else {
        // An agent can make a folder with one of Codex's names, in which a build would find its code.
        let is_instructions =
            |name: &[u8]| name.starts_with(b"AGENTS.") && CODEX_NAMES.contains(&name);
        copies.retain(|path| path.names().next_back().is_some_and(is_instructions));
    }
    tracing::debug!(top, copies = copies.len(), "made a worktree");

    let folder = format!("{top}{}", checkout.prefix);
    if !copies.is_empty() {
        shell.start_step(GitStep::new("copy_into_worktree").arg(&top).input(&copies));
        has_folder = check_folder().await?;
    }
    if has_folder.is_empty() {
        let inner = checkout.prefix.trim_start_matches('/');
        return Err(git_fault(format!("commit {base} has no folder {inner}")));
    }
    Ok(NewWorktree { top, folder })
}

/// A base that names a remote's branch is fetched first, since the host's copy may be old.
async fn resolve_base(shell: &GitShell, base: &str) -> Result<Option<ObjectId>, Fault> {
    let settings = parse::text(&shell.run("list_refspecs").await?);
    if let Some(fetch) = plan_fetch(base, &settings) {
        tracing::debug!(?fetch, "fetching the base");
        shell.run(GitStep::new("fetch_base").args(fetch)).await.map_err(|fault| {
            with_context(&format!("cannot fetch {base}"))(fault)
                .hint("to start from what the host has without a fetch, give --base a commit id")
        })?;
    }
    ObjectId::parse_optional(&shell.run(GitStep::new("resolve_commit").arg(base)).await?)
}

/// The remote and the refspec that bring `base` up to date. `settings` are the `remote.*.fetch`
/// settings, as `git config -z` lists them.
fn plan_fetch(base: &str, settings: &str) -> Option<Vec<String>> {
    let name = base.split(['~', '^', ':']).next()?.split("@{").next()?;
    let name = name.strip_prefix("refs/").unwrap_or(name);
    let name = name.strip_prefix("remotes/").unwrap_or(name);
    let refspecs = settings.split('\0').filter_map(|setting| {
        let (key, refspec) = setting.split_once('\n')?;
        Some((key.strip_prefix("remote.")?.strip_suffix(".fetch")?, refspec))
    });
    let (remote, branch) =
        refspecs.clone().find_map(|(remote, _)| match name.strip_prefix(remote)? {
            "" => Some((remote, "HEAD")),
            rest => Some((remote, rest.strip_prefix('/')?)),
        })?;
    if branch == "HEAD" {
        return Some(vec![remote.to_owned()]);
    }
    let local = format!("refs/remotes/{name}");
    // The most specific of the remote's refspecs decides which remote ref the name stands for.
    let sources = refspecs.filter(|(owner, _)| *owner == remote).filter_map(|(_, refspec)| {
        let (source, destination) = refspec.trim_start_matches('+').split_once(':')?;
        let (start, end) = destination.split_once('*').unwrap_or((destination, ""));
        let middle = local.strip_prefix(start)?.strip_suffix(end)?;
        (destination.contains('*') || middle.is_empty())
            .then(|| (middle.len(), source.replace('*', middle)))
    });
    let source = sources.min().map_or_else(|| format!("refs/heads/{branch}"), |(_, source)| source);
    Some(vec![remote.to_owned(), format!("+{source}:{local}")])
}

async fn list_ignored(shell: &GitShell) -> Result<PathSet, Fault> {
    Ok(parse::paths(&shell.run(GitStep::new("list_ignored_files").arg("--directory")).await?))
}

/// The ignored files that Codex reads.
async fn list_codex_files(shell: &GitShell, ignored: &PathSet) -> Result<PathSet, Fault> {
    let is_state = |path: &RepoPath| {
        let mut inner = path.names().skip_while(|name| *name != b".codex").skip(1);
        inner.next().is_some_and(|name| CODEX_STATE_NAMES.contains(&name))
    };
    let wanted = ignored.iter().filter(|path| path.names().any(|name| CODEX_NAMES.contains(&name)));
    let pathspecs: Vec<_> =
        wanted.filter(|path| !is_state(path)).map(|path| path.pathspec("literal")).collect();
    if pathspecs.is_empty() {
        return Ok(PathSet::new());
    }
    let step = GitStep::new("list_ignored_files").arg("--").args(pathspecs);
    let mut files = parse::paths(&shell.run(step).await?);
    files.retain(|path| !path.is_folder() && !is_state(path));
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_base_that_names_a_remote_is_fetched() {
        let settings = "remote.origin.fetch\n+refs/heads/*:refs/remotes/origin/*\0\
                        remote.origin.fetch\n+refs/pull/*/head:refs/remotes/origin/pr/*\0\
                        remote.one.fetch\n+refs/heads/main:refs/remotes/one/main\0";
        for (base, fetch) in [
            ("origin/main", "origin +refs/heads/main:refs/remotes/origin/main"),
            ("refs/remotes/origin/a/b~2", "origin +refs/heads/a/b:refs/remotes/origin/a/b"),
            ("origin/pr/7", "origin +refs/pull/7/head:refs/remotes/origin/pr/7"),
            ("one/main2", "one +refs/heads/main2:refs/remotes/one/main2"),
            ("origin/HEAD", "origin"),
            ("original", ""),
            ("feature/origin", ""),
        ] {
            assert_eq!(plan_fetch(base, settings).unwrap_or_default().join(" "), fetch);
        }
    }
}
