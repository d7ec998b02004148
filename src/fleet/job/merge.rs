//! `job merge`: fetches the changes of a job's tasks, and joins them in one branch on this machine.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use serde::Serialize;

use super::review::{PATCH_LIMIT, TaskFolder};
use super::{JobManager, JobSelection, spec_for};
use crate::fleet::{CALL_TIMEOUT, FleetReport, HostResult, WorkContext};
use crate::journal::JournalTurn;
use crate::protocol::{Fault, FaultCode, LaunchSettings, LeftOutPaths, Outcome, Status};
use crate::session::HostConnection;
use crate::text::{mask_secrets, one_line, printable, truncate};
use crate::workspace::{AddedCommits, LocalBranch, ReceivedChanges};

/// The most bytes of the agent's answer that a commit's message gets.
const ANSWER_LIMIT: usize = 4000;

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MergedTask {
    /// The task's commit on the branch. `None` if the branch needs none.
    pub commit: Option<String>,
    pub files: Vec<String>,
    #[serde(flatten)]
    pub left_out: LeftOutPaths,
}

impl HostResult for MergedTask {}

impl JobManager {
    /// Adds a commit for each task that ended `ok` to a branch of the checkout that this process is in.
    /// A task that conflicts with the branch fails, and is left out.
    pub async fn merge(
        &self,
        mut selection: JobSelection,
        name: &str,
    ) -> Result<FleetReport<MergedTask>, Fault> {
        self.narrow_to_winners(&mut selection).await?;
        let sources =
            selection.turns.iter().filter_map(|turn| turn.plan.spec.workspace.source.as_ref());
        if sources.map(|source| source.cache_name()).collect::<HashSet<_>>().len() > 1 {
            let message =
                "the tasks work on different repositories, so no one branch can hold them";
            return Err(Fault::new(FaultCode::BadRequest, message).hint("choose some with --task"));
        }
        let local = HostConnection::on_this_machine(LaunchSettings::default());
        let branch = Arc::new(LocalBranch::open(&local, &selection.job.id, name).await?);
        let report = Box::pin(self.merge_into(&branch, &selection)).await;
        if let Some(branch) = Arc::into_inner(branch) {
            branch.close().await;
        }
        Ok(self.fleet.replay(report?).await)
    }

    async fn merge_into(
        &self,
        branch: &Arc<LocalBranch>,
        selection: &JobSelection,
    ) -> Result<FleetReport<MergedTask>, Fault> {
        let (fetched, mut received) = self.receive_changes(branch, selection).await?;
        let mut messages = self.commit_messages(selection).await?;
        let mut report = fetched.map(|outcome| outcome.replace_result(None));
        let mut added = AddedCommits::default();
        let mut settled_contests = HashSet::new();
        for (index, turn) in selection.turns.iter().enumerate() {
            let Some(changes) = received.remove(&index) else { continue };
            let contest = turn.plan.contest.map(|contest| contest.number);
            let message = messages.remove(&turn.position).unwrap_or_default();
            let checkout_id = &turn.plan.spec.workspace.checkout_id;
            let commit = if self.fleet.cancel.is_cancelled() {
                Err(Fault::new(FaultCode::NotStarted, "not merged: interrupted"))
            } else if contest.is_some() && settled_contests.contains(&contest) {
                let message = "not merged: the branch has another attempt at the same prompt";
                Err(Fault::new(FaultCode::NotStarted, message)
                    .hint("--task chooses among attempts"))
            } else {
                branch.add(&mut added, checkout_id, &changes, &message).await
            };
            settled_contests.extend(matches!(commit, Ok(Some(_))).then_some(contest));
            let files = changes.diff.files.into_iter().map(|file| file.path).collect();
            let left_out = changes.diff.left_out;
            let merged = commit.map(|commit| Outcome::ok(MergedTask { commit, files, left_out }));
            Arc::make_mut(&mut report.entries[index]).outcome = merged.into();
        }
        let unchanged =
            |fault| Fault { message: format!("the branch was not changed: {fault}"), ..fault };
        branch.finish(added).await.map_err(unchanged)?;
        Ok(report)
    }

    /// The changes of each task that ended `ok`, by its index in the selection.
    async fn receive_changes(
        &self,
        branch: &Arc<LocalBranch>,
        selection: &JobSelection,
    ) -> Result<(FleetReport<()>, HashMap<usize, ReceivedChanges>), Fault> {
        let received = Arc::new(Mutex::new(HashMap::new()));
        let shared = (branch.clone(), received.clone());
        let receive = move |context: WorkContext, folder: TaskFolder| {
            let (branch, received) = shared.clone();
            async move {
                folder.require_ok("merged")?;
                let changes = Box::pin(branch.receive(folder.address(&context), PATCH_LIMIT)).await;
                let changes = folder.or_unchanged(changes)?;
                received.lock().expect("no holder panics").insert(context.index, changes);
                Ok(Status::Ok.into())
            }
        };
        let report =
            self.without_reporting().in_each_folder(selection, CALL_TIMEOUT, receive).await?;
        Ok((report, std::mem::take(&mut received.lock().expect("no holder panics"))))
    }

    /// For each task's position, the first line of its first prompt and its last answer.
    async fn commit_messages(
        &self,
        selection: &JobSelection,
    ) -> Result<HashMap<u32, String>, Fault> {
        let hosts: HashMap<_, _> = selection.hosts.iter().map(|host| (&host.name, host)).collect();
        let describe = |turns: &[JournalTurn]| {
            let plan = &turns.first()?.plan;
            let spec = hosts.get(&plan.host).and_then(|host| spec_for(plan, host).ok());
            let prompt = spec.map_or_else(|| plan.spec.prompt.clone(), |spec| spec.prompt);
            // A job that was found on its hosts has no prompts.
            let subject = prompt.trim().lines().next().unwrap_or(&selection.job.title);
            let result = turns.last()?.result();
            let answer =
                mask_secrets(&printable(&result.whole_answer(result.final_message.as_deref())));
            let subject = one_line(&mask_secrets(subject), 72);
            let message = format!("{subject}\n\n{}", truncate(answer.trim(), ANSWER_LIMIT));
            Some((turns[0].position, message.trim_end().to_owned()))
        };
        let history = self.journal.history(&selection.job.id).await?;
        Ok(history
            .chunk_by(|one, next| one.position == next.position)
            .filter_map(describe)
            .collect())
    }
}
