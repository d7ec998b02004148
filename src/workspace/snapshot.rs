//! Takes the snapshot before a turn, and measures the task's work against it. It receives the stored
//! task and returns a [`TaskWork`]; the caller saves the record.

use futures::future::try_join5;

use super::change::ObjectId;
use super::git_shell::{GitShell, GitStep};
use super::left_out::{IgnoredSearch, find_moved, find_nested_work};
use super::parse::SizeMap;
use super::path::{PathSet, RepoPath};
use super::record::{StartSnapshot, TaskWork};
use super::stored_task::StoredTask;
use super::{budget, history, merge, parse};
use crate::protocol::Fault;

struct TrackedScan {
    head: Option<ObjectId>,
    /// The tracked files as they are on disk. `None` if there are untracked ones, so that a large index
    /// is made into a tree only once.
    tree: Option<ObjectId>,
}

/// Takes a snapshot and puts it into the record in memory. Later edits count as the task's.
pub(super) async fn start(shell: &GitShell, task: &mut StoredTask) -> Result<(), Fault> {
    let record = &mut task.record;
    let folder = shell.use_scratch(None);
    let own: PathSet =
        record.work.untracked.iter().chain(record.work.changes.keys()).cloned().collect();
    let step = GitStep::new("list_oversized_folders").arg(budget::FOLDER_ENTRY_LIMIT.to_string());
    let oversized = shell.run(step);
    // All of these steps are sent at once, in this order.
    let gather = |scan_step| {
        let scan = scan(shell, scan_step);
        let own = shell.run(GitStep::new("size_own_at_start").input(&own));
        let others = shell.run(GitStep::new("size_others").arg(budget::OTHERS_FILES.to_string()));
        let copied = shell.run("record_inodes");
        shell.start_step("record_history");
        try_join5(scan, own, others, copied, shell.run("wait_past_stamp"))
    };
    let mut gathered = gather(GitStep::new("scan_without_oversized"));
    let mut skipped = parse::paths(&oversized.await?);
    if skipped.iter().any(|folder| folder.holds_any(&own)) {
        skipped.retain(|folder| !folder.holds_any(&own));
        gathered = gather(scan_without(&skipped));
    }
    let (scan, own, others, copied, _) = gathered.await?;
    record.work.protected.extend(parse::paths(&copied));
    let protected = &record.work.protected;
    let stored_own = budget::choose_own(&storable(parse::sizes(&own)?, protected));
    let stored_others = budget::choose_others(&storable(parse::sizes(&others)?, protected));
    let stored = &stored_own | &stored_others;
    tracing::debug!(stored = stored.len(), ?skipped, "taking the snapshot from before the turn");
    let tree = add_files(shell, scan.tree, &stored).await?;

    if !task.has_begun {
        record.base_commit = scan.head.clone();
    }
    record.start = Some(StartSnapshot {
        folder: Some(folder),
        tree,
        head: scan.head,
        own_ignored: record.work.ignored.made.clone(),
        skipped,
        stored_own,
        stored_others,
    });
    Ok(())
}

/// All that the task has done so far. Its blobs are in a new scratch folder, which later steps use.
pub(super) async fn measure(shell: &GitShell, task: &mut StoredTask) -> Result<TaskWork, Fault> {
    // The future is large, and would otherwise be a part of every caller's.
    Box::pin(compare_with_start(shell, task)).await
}

async fn compare_with_start(shell: &GitShell, task: &mut StoredTask) -> Result<TaskWork, Fault> {
    shell.use_scratch(task.record.start.as_ref().and_then(|start| start.folder.as_deref()));
    if let Some(legacy) = &task.legacy {
        legacy.import(shell, &mut task.record).await?;
        task.legacy = None;
    }
    let record = &task.record;
    let mut work = record.work.clone();
    for commit in &task.commits {
        work.commits.0.insert(commit.id.clone(), commit.bases.clone());
    }
    let Some(start) = &record.start else { return Ok(work) };
    let (scan, own, vanished, touched, nested, added, gone, displaced, unreadable) = tokio::try_join!(
        scan(shell, scan_without(&start.skipped)),
        shell.run("size_own_at_end"),
        shell.run("list_vanished"),
        shell.run("size_touched"),
        shell.run("list_nested"),
        shell.run(GitStep::new("compare_ignored").arg("-23")),
        shell.run(GitStep::new("compare_ignored").arg("-13")),
        shell.run("list_displaced"),
        shell.run("list_unreadable"),
    )?;
    let mut unreadable = parse::paths(&unreadable);
    unreadable.retain(|folder| !folder.is_cache());
    let newly_ignored = parse::paths(&added);
    let gone = parse::paths(&gone);
    let users = gone.iter().filter(|path| !path.is_within(&start.own_ignored));
    work.protected.extend(users.cloned());
    let untracked = UntrackedFiles {
        own: parse::sizes(&own)?,
        vanished: parse::paths(&vanished),
        touched: parse::sizes(&touched)?,
    };
    let UntrackedChoice { stored, too_large, unrecorded } =
        untracked.choose(start, &work.protected);

    let is_worktree = task.worktree.is_some();
    let old_head = start.head.as_ref();
    let moves = async {
        let tree = add_files(shell, scan.tree.clone(), &stored).await?;
        history::follow_head(shell, &mut work.commits, old_head, scan.head.as_ref(), &tree).await
    };
    let delta = async {
        match scan.tree.as_ref().filter(|_| stored.is_empty()) {
            Some(tree) => shell.diff_trees(Some(&start.tree), Some(tree)).await,
            None => {
                parse::raw_diff(&shell.run(GitStep::new("diff_with_added").arg(&start.tree)).await?)
            }
        }
    };
    // `moves` is polled first, so its files are added before the step that compares them.
    let (moves, mut delta, nested) = tokio::try_join!(
        biased;
        moves,
        delta,
        find_nested_work(shell, parse::paths(&nested), &untracked.own, &work.nested, is_worktree),
    )?;
    work.nested = nested;
    let arrivals = untracked.own.keys().chain(delta.keys()).chain(&newly_ignored);
    work.protected.extend(find_moved(shell, &displaced, start, arrivals).await?);
    let unignored = untracked.own.keys().chain(untracked.touched.keys()).chain(delta.keys());
    let unignored: PathSet =
        unignored.filter(|path| path.is_within(&work.protected)).cloned().collect();
    // Drop the differences that are not the task's work, and those that are reported as left out.
    delta.retain(|path, change| {
        let is_made_by_task = work.changes.get(path).is_some_and(|own| own.before.is_none());
        let is_now_ignored = change.after.is_none() && path.is_within(&newly_ignored);
        let was_untracked = start.stored_own.contains(path) || start.stored_others.contains(path);
        let is_others_file_hidden = is_now_ignored && was_untracked && !is_made_by_task;
        let has_vanished =
            [path, &path.to_folder()].iter().any(|name| untracked.vanished.contains(name));
        let is_others_file_staged = change.before.is_none() && has_vanished;
        let is_left_out =
            path.is_within(&too_large) || path.is_within(&unreadable) || unrecorded.contains(path);
        !(is_others_file_hidden || is_others_file_staged || is_left_out || unignored.contains(path))
    });
    work.changes.retain(|path, _| !path.is_within(&too_large));
    tracing::debug!(changed = delta.len(), ?too_large, ?unignored, "measured the changes");
    work.untracked =
        untracked.own.keys().filter(|path| !unignored.contains(path)).cloned().collect();
    work.too_large = &too_large | &unreadable;
    work.unrecorded.extend(unrecorded);
    merge::append(shell, &mut work.changes, &delta).await?;
    for moved in moves {
        merge::subtract(shell, &mut work.changes, &delta, &moved).await?;
    }

    let written = work.changes.iter().filter(|(_, change)| change.after.is_some());
    let visible = work.untracked.iter().chain(written.map(|(path, _)| path));
    let search = IgnoredSearch {
        start,
        added: &newly_ignored,
        gone: &gone,
        unignored: &unignored,
        vanished: &untracked.vanished,
        visible: &visible.cloned().collect(),
        is_worktree,
    };
    let (ignored, ()) = tokio::try_join!(
        search.find(shell, &work.ignored),
        shell.record_filters(&mut work.changes),
    )?;
    work.ignored = ignored;
    Ok(work)
}

fn scan_without(skipped: &PathSet) -> GitStep {
    GitStep::new("scan").args(skipped.iter().map(|path| path.pathspec("exclude,literal")))
}

/// Not an `async fn`: the step must be sent at once, because the following steps read its lists.
fn scan(
    shell: &GitShell,
    step: GitStep,
) -> impl Future<Output = Result<TrackedScan, Fault>> + use<> {
    let scanned = shell.run(step);
    async {
        let scanned = scanned.await?;
        let [head, tree] = parse::split(&scanned);
        Ok(TrackedScan {
            head: ObjectId::parse_optional(head)?,
            tree: ObjectId::parse_optional(tree)?,
        })
    }
}

async fn add_files(
    shell: &GitShell,
    tree: Option<ObjectId>,
    files: &PathSet,
) -> Result<ObjectId, Fault> {
    match tree.filter(|_| files.is_empty()) {
        Some(tree) => Ok(tree),
        None => ObjectId::parse(&shell.run(GitStep::new("add_files").input(files)).await?),
    }
}

/// Drops nested repositories and the protected paths, which a snapshot never copies.
fn storable(mut sizes: SizeMap, protected: &PathSet) -> SizeMap {
    sizes.retain(|path, _| !path.is_folder() && !path.is_within(protected));
    sizes
}

/// How the untracked files differ from those at the start.
struct UntrackedFiles {
    /// The files that the task has made.
    own: SizeMap,
    /// Others' files that were deleted, ignored or added to the index.
    vanished: PathSet,
    /// Others' files that were written or deleted.
    touched: SizeMap,
}

/// Which untracked files the snapshot at the end copies. [`TaskWork`] explains the other two sets.
struct UntrackedChoice {
    stored: PathSet,
    too_large: PathSet,
    unrecorded: PathSet,
}

impl UntrackedFiles {
    fn choose(&self, start: &StartSnapshot, protected: &PathSet) -> UntrackedChoice {
        let own = storable(self.own.clone(), protected);
        let mut stored = budget::choose_own(&own);
        let too_large = own.into_keys().filter(|path| !stored.contains(path));
        let too_large = too_large.chain(start.skipped.iter().cloned()).collect();

        let was_copied = |(path, _): &(RepoPath, _)| start.stored_others.contains(path);
        let (mut edited, uncopied): (SizeMap, SizeMap) =
            self.touched.clone().into_iter().partition(was_copied);
        edited.retain(|path, _| !self.vanished.contains(path));
        let fitting = budget::choose_own(&edited);
        let grown = edited.into_keys().filter(|path| !fitting.contains(path));
        let uncopied = uncopied.into_keys().filter(|path| !path.is_within(protected));
        let unrecorded: PathSet = uncopied.chain(grown).collect();
        let others = start.stored_others.difference(&self.vanished);
        stored.extend(others.filter(|path| !unrecorded.contains(path)).cloned());
        UntrackedChoice { stored, too_large, unrecorded }
    }
}
