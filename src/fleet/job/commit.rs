//! `job commit`: commits each task's changes on its host, and notes the branch in the journal for
//! `job push`.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use serde::Serialize;

use super::review::TaskFolder;
use super::{JobManager, JobSelection};
use crate::fleet::{CALL_TIMEOUT, FleetReport, HostResult, WorkContext};
use crate::journal::{CommittedBranch, JournalTurn, TaskNotes};
use crate::protocol::{Fault, LaunchSettings, LeftOutPaths, Outcome};
use crate::session::HostConnection;
use crate::workspace::{self, BranchSwitch, CommitSpec, GitIdentity};

/// Which tasks `job commit` takes: only those that ended `ok`, or all that have ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommitPolicy {
    OnlyOk,
    AnyEnded,
}

#[derive(Clone, Debug, Serialize)]
pub struct CommitResult {
    /// Both are `None` if the task had nothing to commit.
    pub branch: Option<String>,
    pub commit: Option<String>,
    pub unwatched: Vec<String>,
    pub nested: Vec<String>,
    pub ignored: Vec<String>,
}

impl HostResult for CommitResult {}

impl JobManager {
    /// Commits each task's changes, and nothing else, to a new branch on its host. Where several of
    /// the job's tasks share a repository on a host, each branch ends in its task's name.
    pub async fn commit(
        &self,
        mut selection: JobSelection,
        branch: &str,
        message: &str,
        policy: CommitPolicy,
    ) -> Result<FleetReport<CommitResult>, Fault> {
        self.narrow_to_winners(&mut selection).await?;
        let sharing = self.find_sharing_tasks(&selection).await?;
        let local = HostConnection::on_this_machine(LaunchSettings::default());
        let identity = Arc::new(GitIdentity::read(&local).await);
        let turns = selection.turns.clone();
        let journal = self.journal.clone();
        let branch = branch.to_owned();
        let message = Arc::<str>::from(message);
        let work = move |context: WorkContext, folder: TaskFolder| {
            let turn = turns[context.index].clone();
            let has_other_tasks = sharing.contains(&turn.position);
            let task = turn.plan.task.as_ref().filter(|_| has_other_tasks);
            let name = task.map_or_else(|| branch.clone(), |task| with_suffix(&branch, task));
            let is_shared = has_other_tasks && folder.result.worktree.is_none();
            let branching = if is_shared { BranchSwitch::Stay } else { BranchSwitch::Switch };
            let message = message.clone();
            let identity = identity.clone();
            let journal = journal.clone();
            async move {
                match (folder.require_ok("committed"), folder.status.is_final()) {
                    (Err(_), true) if policy == CommitPolicy::AnyEnded => {}
                    (Err(fault), true) => return Err(fault.hint("--force commits it anyway")),
                    (checked, _) => checked?,
                }
                let spec =
                    CommitSpec { branch: &name, message: &message, branching, identity: &identity };
                let made = Box::pin(workspace::commit(folder.address(&context), spec)).await;
                let made = folder.or_unchanged(made)?;
                let branch = made.commit.is_some().then(|| name.clone());
                if let Some(commit) = made.commit.clone() {
                    let fingerprint = made.fingerprint;
                    let committed = CommittedBranch {
                        name,
                        commit,
                        fingerprint,
                        remote: made.remote,
                        bases: made.bases,
                    };
                    if let Err(fault) =
                        journal.note(&turn, |notes| note_commit(notes, committed)).await
                    {
                        context.warn(fault.hint("commit again before you push")).await;
                    }
                }
                let LeftOutPaths { unwatched, nested, ignored } = made.left_out;
                let commit = made.commit;
                Ok(Outcome::ok(CommitResult { branch, commit, unwatched, nested, ignored }))
            }
        };
        self.in_each_folder(&selection, CALL_TIMEOUT, work).await
    }

    /// The positions of the job's tasks whose branches would meet in one repository. An attempt that
    /// has lost does not count against the winner.
    async fn find_sharing_tasks(&self, selection: &JobSelection) -> Result<HashSet<u32>, Fault> {
        let mut all = selection.clone();
        all.turns = self.journal.turns(&selection.job.id).await?;
        let mut sharing: HashSet<_> = all.turns.iter().map(|turn| turn.position).collect();
        self.keep_known_winners(&mut all).await?;
        let mut repositories = HashMap::<_, Vec<_>>::new();
        for JournalTurn { position, plan, .. } in &all.turns {
            let cache = plan.spec.workspace.source.as_ref().map(|source| source.cache_name());
            repositories.entry((&plan.host, cache)).or_default().push(position);
        }
        for alone in repositories.values().filter(|positions| positions.len() == 1) {
            sharing.remove(alone[0]);
        }
        Ok(sharing)
    }
}

/// The name of a branch that ends in the name of a task or a host.
pub(super) fn with_suffix(branch: &str, name: &str) -> String {
    let is_unsafe = |letter: char| !letter.is_alphanumeric() && letter != '_';
    format!("{branch}-{}", name.replace(is_unsafe, "-"))
}

fn note_commit(notes: &mut TaskNotes, mut committed: CommittedBranch) {
    if let Some(earlier) = notes.committed.take() {
        // The first commit has moved the checkout off the branch on which the task began.
        committed.bases = earlier.bases;
        notes.pushed.take_if(|_| earlier.name != committed.name);
    }
    notes.committed = Some(committed);
}
