//! What a server does with a job that has run: retries, commits and publishes its tasks. Like a reply,
//! each is refused for a job outside the server's workspace.

use super::monitor::FollowerWork;
use super::{FleetService, JobState};
use crate::fleet::FleetReport;
use crate::fleet::job::{
    CommitPolicy, CommitResult, JobSelection, PublishedTask, PullRequestKind, PushTarget, RetryMode,
};
use crate::protocol::{Fault, FaultCode};

impl FleetService {
    /// Why the server can only show this job, answer its approvals and cancel it, if that is so.
    pub async fn refusal(&self, selection: &JobSelection) -> Option<Fault> {
        self.check_workspace(&mut selection.clone()).await.err()
    }

    /// Starts a new try of each task that `mode` takes, with only the permissions of its host's settings.
    pub async fn retry(
        &self,
        mut selection: JobSelection,
        mode: RetryMode,
    ) -> Result<JobState, Fault> {
        self.check_workspace(&mut selection).await?;
        let left_out = self.jobs.retry(&mut selection, mode).await?;
        if selection.turns.is_empty() {
            let why = match left_out {
                0 => "every task has succeeded or is still alive",
                _ => "every task has been sent or was stopped, so only a rerun takes it",
            };
            return Err(Fault::new(FaultCode::BadRequest, format!("nothing was retried: {why}")));
        }
        Ok(self.monitor.run(FollowerWork::Run(selection)).await?.0)
    }

    pub async fn commit(
        &self,
        mut selection: JobSelection,
        branch: &str,
        message: &str,
        policy: CommitPolicy,
    ) -> Result<FleetReport<CommitResult>, Fault> {
        self.check_workspace(&mut selection).await?;
        self.jobs.commit(selection, branch, message, policy).await
    }

    /// Pushes each committed task to its own remote. A server's client cannot name another.
    pub async fn publish(
        &self,
        mut selection: JobSelection,
        pull_requests: Option<PullRequestKind>,
    ) -> Result<FleetReport<PublishedTask>, Fault> {
        self.check_workspace(&mut selection).await?;
        self.jobs.publish(selection, &PushTarget::default(), pull_requests).await
    }
}
