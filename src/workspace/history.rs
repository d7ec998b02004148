//! Works out what a move of HEAD means for a task. A commit that was made in the task's checkout
//! holds the task's work, and one that came by a merge, a pull or a checkout holds the work of
//! others. It receives the old and the new HEAD, and returns the changes of others.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::change::{ChangeSet, ObjectId};
use super::git_shell::{GitShell, GitStep};
use super::merge::{self, ChangeState};
use super::parse;
use crate::protocol::Fault;

/// The task's commits, each with its parents.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct OwnCommits(pub BTreeMap<ObjectId, Vec<ObjectId>>);

impl OwnCommits {
    /// The latest commits of others among `tip` and its ancestors. None is an ancestor of another.
    pub async fn bases(
        &self,
        shell: &GitShell,
        tip: Option<&ObjectId>,
    ) -> Result<Vec<ObjectId>, Fault> {
        let mut bases = Vec::new();
        let mut seen = BTreeSet::new();
        let mut pending: Vec<_> = tip.into_iter().collect();
        while let Some(commit) = pending.pop() {
            match self.0.get(commit) {
                _ if !seen.insert(commit) => {}
                Some(parents) => pending.extend(parents.iter().rev()),
                None => bases.push(commit.clone()),
            }
        }
        if bases.len() > 1 {
            let step = GitStep::new("git").args(["merge-base", "--independent"]).args(&bases);
            let independent = ObjectId::parse_all(&shell.run(step).await?)?;
            bases.retain(|base| independent.contains(base));
        }
        Ok(bases)
    }
}

/// `None` if the two have no history in common.
pub(super) async fn merge_base(
    shell: &GitShell,
    one: &ObjectId,
    other: Option<&ObjectId>,
) -> Result<Option<ObjectId>, Fault> {
    let Some(other) = other else { return Ok(None) };
    let step = GitStep::new("optional").args(["git", "merge-base"]).args([one, other]);
    ObjectId::parse_optional(&shell.run(step).await?)
}

/// Adds the commits that were made here since HEAD was `old` to `own`. Returns the changes of others
/// that the move to `new` brought, in the order to apply them. `files` is the checkout's tree now.
pub(super) async fn follow_head(
    shell: &GitShell,
    own: &mut OwnCommits,
    old: Option<&ObjectId>,
    new: Option<&ObjectId>,
    files: &ObjectId,
) -> Result<Vec<ChangeSet>, Fault> {
    let Some(new) = new.filter(|new| Some(*new) != old) else { return Ok(Vec::new()) };
    let mut made = find_made_commits(shell, old, new).await?;
    made.retain(|commit, _| !own.0.contains_key(commit));
    own.0.extend(made.clone());
    let (old_bases, new_bases) =
        tokio::try_join!(own.bases(shell, old), own.bases(shell, Some(new)))?;
    let left = old_bases.iter().filter(|base| !new_bases.contains(base));
    let left = try_join_all(left.map(|base| async move {
        Ok::<_, Fault>((Some(base.clone()), merge_base(shell, base, Some(new)).await?))
    }));
    let gained = new_bases.iter().filter(|base| !old_bases.contains(base));
    let gained = try_join_all(gained.map(|base| async move {
        Ok::<_, Fault>((merge_base(shell, base, old).await?, Some(base.clone())))
    }));
    let (left, gained) = tokio::try_join!(left, gained)?;

    tracing::debug!(made = made.len(), ?left, ?gained, "HEAD has moved");
    let moves = left.iter().chain(&gained);
    let moves = try_join_all(moves.map(|(from, to)| shell.diff_trees(from.as_ref(), to.as_ref())));
    let moves = moves.await?;

    let is_rewind = !left.is_empty() && gained.iter().all(|(from, to)| from == to);
    if is_rewind && !made.is_empty() && !files_followed_head(shell, files, &moves[0]).await? {
        // The task amended or squashed commits of others. Keep those commits as its base.
        for (commit, parents) in made {
            if !parents.iter().any(|parent| own.0.contains_key(parent)) {
                own.0.insert(commit, old_bases.clone());
            }
        }
        return Ok(Vec::new());
    }
    Ok(moves)
}

/// Whether the files changed along with HEAD. They do in `git checkout`, and do not in an amend.
async fn files_followed_head(
    shell: &GitShell,
    files: &ObjectId,
    moved: &ChangeSet,
) -> Result<bool, Fault> {
    let versions = shell.versions_in(Some(files), &moved.keys().cloned().collect()).await?;
    let found = merge::change_states(shell, moved, &versions).await?;
    let is_any = |wanted| found.values().any(|state| *state == wanted);
    Ok(is_any(ChangeState::Present) && !is_any(ChangeState::Absent))
}

/// The commits in `old..new` that were made in this checkout, with their parents.
async fn find_made_commits(
    shell: &GitShell,
    old: Option<&ObjectId>,
    new: &ObjectId,
) -> Result<BTreeMap<ObjectId, Vec<ObjectId>>, Fault> {
    shell.load(include_str!("sh/history.sh"));
    let step = |function| GitStep::new(function).arg(ObjectId::or_empty(old)).arg(new);
    let (commits, unshared, reflogs) = tokio::try_join!(
        shell.run(step("list_new_commits")),
        shell.run(step("list_unshared_commits")),
        shell.run("print_reflogs"),
    )?;
    let [entry_at_start, reflog] = parse::split(&reflogs).map(parse::text);
    let mut made: BTreeSet<_> = ObjectId::parse_all(&unshared)?.into_iter().collect();
    let entries =
        reflog.lines().take_while(|entry| *entry != entry_at_start.trim_end_matches('\n'));
    made.extend(entries.filter_map(commit_made_by));

    let mut with_parents = BTreeMap::new();
    for line in commits.split(|byte| *byte == b'\n') {
        if let Some((commit, parents)) = ObjectId::parse_all(line)?.split_first()
            && made.contains(commit)
        {
            with_parents.insert(commit.clone(), parents.to_vec());
        }
    }
    Ok(with_parents)
}

/// The commit of a reflog entry, `ID HEAD@{TIME} ACTION: TEXT`, if that action makes a commit.
fn commit_made_by(entry: &str) -> Option<ObjectId> {
    let mut words = entry.splitn(3, ' ');
    let commit = words.next()?;
    let (action, text) = words.nth(1)?.split_once(": ")?;
    let command = action.split(' ').next()?;
    let rewrites = ["(pick)", "(reword)", "(edit)", "(squash)", "(fixup)", "(continue)", "(merge)"];
    let is_made = matches!(command, "commit" | "cherry-pick" | "revert" | "am")
        || text.starts_with("Merge made by")
        || rewrites.iter().any(|step| action.ends_with(step));
    let is_fast_forward = text.eq_ignore_ascii_case("fast-forward");
    ObjectId::parse(commit.as_bytes()).ok().filter(|_| is_made && !is_fast_forward)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_actions_that_make_a_commit_count_as_the_tasks() {
        for (subject, is_made) in [
            ("commit: Fix: it", true),
            ("commit (amend): x", true),
            ("merge main: Merge made by the 'ort' strategy.", true),
            ("pull --rebase (pick): x", true),
            ("pull --rebase (start): checkout 1234", false),
            ("merge main: Fast-forward", false),
            ("cherry-pick: fast-forward", false),
            ("checkout: moving from a to commit", false),
            ("reset: moving to HEAD~", false),
        ] {
            let entry = format!("{} HEAD@{{1700000000}} {subject}", "a".repeat(40));
            assert_eq!(commit_made_by(&entry).is_some(), is_made, "{subject}");
        }
    }
}
