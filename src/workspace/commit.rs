//! `job commit` on one host: receives a task's address and a branch, commits the task's changes and
//! nothing else, and returns the commit.
//!
//! The new tree is that of the latest commit of others, plus the changes that `job diff` shows. So
//! the commits that the agent made are not on a new branch, whatever they held.

use futures::future::try_join_all;

use super::change::{self, ChangeSet, GitFilter, ObjectId, PathChange};
use super::git_shell::{GitShell, GitStep, git_fault, with_context};
use super::merge::{self, ChangeState};
use super::objects::BuiltTree;
use super::record::TaskWork;
use super::stored_task::TaskCommit;
use super::task::{OpenTask, TaskAddress};
use super::{history, parse, path, summary};
use crate::protocol::{Fault, LeftOutPaths, RepositoryUrl, hint};
use crate::session::{HostConnection, ShellScript};

/// Whether the checkout is switched to the branch after the commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BranchSwitch {
    Switch,
    /// For a checkout that several tasks share, and that can be on only one of their branches.
    Stay,
}

#[derive(Clone, Copy)]
pub struct CommitSpec<'a> {
    pub branch: &'a str,
    pub message: &'a str,
    pub branching: BranchSwitch,
    /// For a host on which git has no name or address for the user.
    pub identity: &'a GitIdentity,
}

/// `user.name` and `user.email`, each empty if it is not set.
#[derive(Clone, Debug, Default)]
pub struct GitIdentity {
    name: String,
    email: String,
}

#[derive(Debug, Default)]
pub struct CommitOutcome {
    /// `None` if the task has no changes.
    pub commit: Option<String>,
    pub left_out: LeftOutPaths,
    pub fingerprint: String,
    /// The remote to which the checkout pushes.
    pub remote: Option<RepositoryUrl>,
    /// The branch that the checkout was on, and the remote's branch that it tracks.
    pub bases: Vec<String>,
}

pub(super) struct BranchFacts {
    pub head: Option<ObjectId>,
    pub tip: Option<ObjectId>,
    is_current: bool,
    /// The checkout that has the branch checked out, or empty.
    pub used_by: String,
    /// The unfinished operation in the checkout, such as `a merge`, or empty.
    operation: String,
}

/// The update of the branch that remains once the commit is in the repository.
struct BranchMove {
    from: Option<ObjectId>,
    to: ObjectId,
    switches: bool,
}

pub async fn commit(
    address: TaskAddress<'_>,
    spec: CommitSpec<'_>,
) -> Result<CommitOutcome, Fault> {
    let mut task = OpenTask::open(address).await?;
    match prepare(&mut task, spec).await {
        Ok((outcome, Some(BranchMove { from, to, switches }))) => {
            let from = ObjectId::or_empty(from.as_ref());
            let step = GitStep::new("move_branch").arg(spec.branch).arg(from).arg(&to);
            let step = step.arg(if switches { "switch" } else { "stay" });
            task.close_after(step).await.map_err(with_context("cannot commit"))?;
            Ok(CommitOutcome { commit: Some(to.to_string()), ..outcome })
        }
        prepared => {
            task.close().await;
            Ok(prepared.map_err(with_context("cannot commit, and nothing was changed"))?.0)
        }
    }
}

impl GitIdentity {
    /// The settings in the workspace of `local`. They are empty if git cannot be run there.
    pub async fn read(local: &HostConnection) -> Self {
        let script = r"for key in name email; do git config user.$key; printf '\0'; done";
        let Ok(output) = local.run(ShellScript::raw_shell(script)).await else {
            return Self::default();
        };
        let [name, email, _] =
            parse::split(&output.stdout).map(<[u8]>::trim_ascii).map(parse::text);
        Self { name, email }
    }
}

impl CommitOutcome {
    /// The outcome without a commit. `origin` is the output of `describe_origin`.
    fn new(work: &TaskWork, origin: &[u8]) -> Self {
        let [url, branch, tracked, _] = parse::split(origin).map(parse::text);
        Self {
            commit: None,
            left_out: work.left_out(),
            fingerprint: summary::fingerprint(&work.changes),
            remote: (!url.is_empty()).then(|| RepositoryUrl::new(&url)),
            bases: [branch, tracked].into_iter().filter(|name| !name.is_empty()).collect(),
        }
    }
}

/// Makes the commit and plans the branch's move. It changes no branch, index or working file.
async fn prepare(
    task: &mut OpenTask,
    spec: CommitSpec<'_>,
) -> Result<(CommitOutcome, Option<BranchMove>), Fault> {
    task.checkout()?;
    task.shell.load(include_str!("sh/commit.sh"));
    let is_locked = task.lock_for_command().await?;
    let facts = task.shell.run(GitStep::new("describe_branch").arg(spec.branch));
    let origin = task.shell.run(GitStep::new("describe_origin").args(&task.stored.source));
    task.shell.set("user_name", &spec.identity.name);
    task.shell.set("user_email", &spec.identity.email);
    let (facts, origin, work) = tokio::try_join!(facts, origin, task.complete_work())?;
    let outcome = CommitOutcome::new(&work, &origin);
    let branch = BranchFacts::parse(&facts, spec.branch)?;
    let shell = &task.shell;
    let is_our_branch =
        task.stored.commits.iter().any(|made| Some(&made.id) == branch.tip.as_ref());
    if work.changes.is_empty() && !is_our_branch {
        return Ok((outcome, None));
    }
    if !branch.operation.is_empty() {
        let message = format!("the checkout is in the middle of {}", branch.operation);
        return Err(git_fault(message).hint("finish or abort that first"));
    }

    let can_extend = branch.is_current || (is_our_branch && branch.used_by.is_empty());
    let tip = branch.tip.as_ref().filter(|_| can_extend);
    let head_bases = work.commits.bases(shell, branch.head.as_ref()).await?;
    let bases = match tip {
        Some(tip) => work.commits.bases(shell, Some(tip)).await?,
        None => head_bases.clone(),
    };
    let base = join_bases(shell, &bases, tip.or(branch.head.as_ref())).await?;
    let delivered = find_delivered(shell, &task.stored.commits, base.as_ref()).await?;
    let may_switch = spec.branching == BranchSwitch::Switch
        && is_locked
        && branch.used_by.is_empty()
        && bases == head_bases;
    let switches =
        async { Ok(may_switch && (task.is_worktree() || files_have_changes(shell, &work).await?)) };
    let tree = build_tree(shell, base.as_ref(), &work.changes, &delivered);
    let (BuiltTree { id: tree, changes }, switches) = tokio::try_join!(tree, switches)?;
    let parent = tip.or(base.as_ref());
    let index_base = if switches || branch.is_current { branch.head.as_ref() } else { Some(&tree) };
    let diff_from = async |old: Option<&ObjectId>| match old == base.as_ref() {
        true => Ok(changes.clone()),
        false => shell.diff_trees(old, Some(&tree)).await,
    };
    let (added, moved) = tokio::try_join!(diff_from(parent), diff_from(index_base))?;
    let is_new = !added.is_empty();
    if branch.tip.is_some() && !can_extend && (is_new || parent != branch.tip.as_ref()) {
        let reason = "exists already, and the task's checkout is not on it";
        return Err(git_fault(format!("the branch {} {reason}", spec.branch)));
    }
    let commit = async {
        match parent {
            Some(parent) if !is_new => Ok(parent.clone()),
            _ => make_commit(shell, &tree, spec.message, parent).await,
        }
    };
    let (commit, ()) = tokio::try_join!(commit, plan_index(shell, &moved))?;
    tracing::debug!(%commit, ?bases, is_new, switches, "committing");
    if Some(&commit) != tip && !bases.contains(&commit) {
        let step = GitStep::new("publish_commit").arg(&commit).arg(ObjectId::or_empty(tip));
        shell.start_step(step.args(&bases));
    }
    if work.changes.values().any(|change| change.filter == Some(GitFilter::Lfs)) {
        shell.start_step("install_lfs_hooks");
    }
    shell.check_started().await?;
    Ok((outcome, Some(BranchMove { from: branch.tip, to: commit, switches })))
}

impl BranchFacts {
    pub fn parse(facts: &[u8], name: &str) -> Result<Self, Fault> {
        let [validity, head, tip, current, used_by, operation, _] = parse::split(facts);
        if validity != b"valid" {
            return Err(git_fault(format!("{name} cannot name a branch")));
        }
        Ok(Self {
            head: ObjectId::parse_optional(head)?,
            tip: ObjectId::parse_optional(tip)?,
            is_current: current == format!("refs/heads/{name}").as_bytes(),
            used_by: parse::text(used_by),
            operation: parse::text(operation),
        })
    }
}

/// One commit with all of `bases`. If the task merged several lines of history, this makes a merge
/// commit without the task's own changes, and takes conflicting files from the commit `merged`.
async fn join_bases(
    shell: &GitShell,
    bases: &[ObjectId],
    merged: Option<&ObjectId>,
) -> Result<Option<ObjectId>, Fault> {
    let [first, others @ ..] = bases else { return Ok(None) };
    if others.is_empty() {
        return Ok(Some(first.clone()));
    }
    let mut tree = first.clone();
    for other in others {
        let fork = history::merge_base(shell, other, Some(first)).await?;
        let changes = shell.diff_trees(fork.as_ref(), Some(other)).await?;
        let ours = shell.versions_in(Some(&tree), &changes.keys().cloned().collect()).await?;
        let results = merge::deliver(shell, &changes, &ChangeSet::new(), &ours).await?;
        let (mut edits, conflicting) = merge::split_clean(results, &ours);
        let resolved = shell.versions_in(merged, &conflicting).await?;
        for path in conflicting {
            let edit = PathChange::new(ours.get(&path).cloned(), resolved.get(&path).cloned());
            edits.insert(path, edit);
        }
        tree = shell.build_tree(Some(&tree), &edits).await?.id;
    }
    make_commit(shell, &tree, "Merge", bases).await.map(Some)
}

/// The task's changes that `base` already has because others built on an earlier `job commit`.
async fn find_delivered(
    shell: &GitShell,
    commits: &[TaskCommit],
    base: Option<&ObjectId>,
) -> Result<ChangeSet, Fault> {
    let Some(base) = base else { return Ok(ChangeSet::new()) };
    for commit in commits.iter().rev().filter(|commit| !commit.bases.contains(base)) {
        if !shell.run(GitStep::new("check_ancestor").args([&commit.id, base])).await?.is_empty() {
            let commit_base = join_bases(shell, &commit.bases, Some(&commit.id)).await?;
            return shell.diff_trees(commit_base.as_ref(), Some(&commit.id)).await;
        }
    }
    Ok(ChangeSet::new())
}

async fn build_tree(
    shell: &GitShell,
    base: Option<&ObjectId>,
    changes: &ChangeSet,
    delivered: &ChangeSet,
) -> Result<BuiltTree, Fault> {
    merge::deliver_to_tree(shell, base, changes, delivered).await?.map_err(|conflicting| {
        let message =
            "the task's changes rest on work that is not committed, or that has been rewritten:";
        let hint = hint!["commit that work first, or use ", JobApply];
        git_fault(message).quoting(&path::list(&conflicting)).hint(hint)
    })
}

pub(super) async fn make_commit(
    shell: &GitShell,
    tree: &ObjectId,
    message: &str,
    parents: impl IntoIterator<Item = &ObjectId>,
) -> Result<ObjectId, Fault> {
    let step = GitStep::new("make_commit").arg(tree).arg(message.trim_end()).args(parents);
    ObjectId::parse(&shell.run(step).await?)
}

/// Whether the working files still contain the task's changes, and so match the new commit.
async fn files_have_changes(shell: &GitShell, work: &TaskWork) -> Result<bool, Fault> {
    // A file that the task removed from git and ignored is a deletion, though it is still on disk.
    let changes = &mut work.changes.clone();
    changes.retain(|path, _| !path.is_within(&work.ignored.made));
    let versions = shell.working_versions(&changes.keys().cloned().collect()).await?;
    let found = merge::change_states(shell, changes, &versions).await?;
    Ok(!found.values().any(|state| *state == ChangeState::Absent))
}

/// Sends the host the index entries that match the new HEAD, and those that would undo them. What the
/// user has staged in the same files stays staged.
async fn plan_index(shell: &GitShell, moved: &ChangeSet) -> Result<(), Fault> {
    let listed = shell.run(GitStep::new("list_index").input(moved.keys())).await?;
    let entries = parse::entries(parse::fields(&listed))?;
    let staged: &change::VersionMap =
        &entries.iter().map(|entry| (entry.path.clone(), entry.version.clone())).collect();
    let edits = try_join_all(moved.iter().map(|(path, change)| async move {
        let merged = merge::merge(shell, staged.get(path), change).await?;
        let version = merged.clean_or(&change.after);
        Ok::<_, Fault>((path.clone(), PathChange::new(staged.get(path).cloned(), version)))
    }));
    let edits: ChangeSet = edits.await?.into_iter().filter(|(_, edit)| !edit.is_empty()).collect();
    let undoing = edits.iter().map(|(path, edit)| (path.clone(), edit.reversed())).collect();

    let flagged = |has_flag: fn(u8) -> bool| {
        let stays = |path| edits.get(path).is_some_and(|edit| edit.after.is_some());
        let flagged = entries.iter().filter(move |entry| entry.tag.is_some_and(has_flag));
        flagged.map(|entry| &entry.path).filter(move |path| stays(*path))
    };
    let list = |name| GitStep::new("set_list").arg(name);
    shell.start_step(list("assume-unchanged").input(flagged(|tag| tag.is_ascii_lowercase())));
    shell.start_step(list("skip-worktree").input(flagged(|tag| tag.eq_ignore_ascii_case(&b'S'))));
    shell.start_step(list("old-entries").input(change::index_entries(&undoing)));
    shell.start_step(list("new-entries").input(change::index_entries(&edits)));
    // A merged entry must not name a blob that only the scratch folder has.
    shell.start_step(GitStep::new("publish_blobs").input(change::blobs(&edits)));
    Ok(())
}
