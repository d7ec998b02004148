//! `job push`, `job pr` and `job prs`: brings the branches of `job commit` back from the hosts, pushes
//! them with the user's own git, and opens pull requests with the user's own `gh`.

mod description;
mod github;
mod plan;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use self::description::PullRequestText;
pub use self::github::{CheckCounts, PullRequest, PullRequestKind, PullRequestState};
use self::github::{GitHubClient, GitHubRepository};
pub use self::plan::{PushPlan, PushTarget};
use super::review::TaskFolder;
use super::{JobManager, JobSelection};
use crate::fleet::{FleetReport, HostResult, ReportSubject, WorkContext};
use crate::journal::{Journal, JournalTurn, PushedBranch};
use crate::protocol::{
    Fault, FaultCode, LaunchSettings, LeftOutPaths, Outcome, RepositoryUrl, Status, hint,
};
use crate::session::HostConnection;
use crate::workspace::{self, PushSpec};

/// The time for one task, which includes the first fetch from its remote and GitHub's back-off.
const PUBLISH_TIMEOUT: Option<Duration> = Some(Duration::from_mins(30));

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PublishedTask {
    pub remote: Option<RepositoryUrl>,
    pub branch: Option<String>,
    /// The remote's branch on which `branch` rests.
    pub base: Option<String>,
    /// The commit of `branch` on the remote.
    pub commit: Option<String>,
    /// Whether this command has moved `branch`.
    pub pushed: bool,
    /// The task whose branch has the same changes.
    pub same_as: Option<ReportSubject>,
    /// The subjects of the commits beneath the task's that the remote lacks, and that were not pushed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unpublished: Vec<String>,
    pub pull_request: Option<PullRequest>,
    /// What this command has done to the pull request.
    pub action: Option<PullRequestAction>,
    #[serde(flatten)]
    pub left_out: LeftOutPaths,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum PullRequestAction {
    Created,
    Updated,
}

impl HostResult for PublishedTask {}

/// One task's share of a command.
struct TaskPublisher {
    context: WorkContext,
    folder: TaskFolder,
    journal: Journal,
    turn: JournalTurn,
    /// The answers of the task's turns that ended `ok`.
    answers: Vec<String>,
    github: Arc<GitHubClient>,
}

impl JobManager {
    /// Where each of the selection's tasks would be pushed.
    pub async fn plan_pushes(
        &self,
        selection: &JobSelection,
        target: &PushTarget,
    ) -> Result<Vec<PushPlan>, Fault> {
        let job = &selection.job.id;
        let (turns, history) =
            tokio::try_join!(self.journal.turns(job), self.journal.history(job))?;
        Ok(plan::plan(selection, &turns, &history, target))
    }

    /// Pushes the branch of each committed task that ended `ok`. With `pull_requests`, it also opens or
    /// updates a pull request for each.
    pub async fn publish(
        &self,
        mut selection: JobSelection,
        target: &PushTarget,
        pull_requests: Option<PullRequestKind>,
    ) -> Result<FleetReport<PublishedTask>, Fault> {
        self.narrow_to_winners(&mut selection).await?;
        let plans = self.plan_pushes(&selection, target).await?;
        let mut answers = HashMap::<_, Vec<_>>::new();
        for turn in self.journal.history(&selection.job.id).await? {
            let result = turn.result();
            let answer = result.whole_answer(result.final_message.as_deref());
            let is_wanted = pull_requests.is_some() && turn.outcome.status == Status::Ok;
            answers
                .entry(turn.plan.spec.workspace.checkout_id)
                .or_default()
                .extend(is_wanted.then_some(answer));
        }
        let turns = selection.turns.clone();
        let journal = self.journal.clone();
        let github = Arc::new(GitHubClient::default());
        let work = move |context: WorkContext, folder: TaskFolder| {
            let plan = plans[context.index].clone();
            let turn = turns[context.index].clone();
            let answers =
                answers.get(&turn.plan.spec.workspace.checkout_id).cloned().unwrap_or_default();
            let journal = journal.clone();
            let task =
                TaskPublisher { context, folder, journal, turn, answers, github: github.clone() };
            async move { Box::pin(task.publish(plan, pull_requests)).await }
        };
        self.in_each_folder(&selection, PUBLISH_TIMEOUT, work).await
    }

    /// How the pull request of each pushed task stands. No host is asked.
    pub async fn pull_requests(
        &self,
        mut selection: JobSelection,
    ) -> Result<FleetReport<PublishedTask>, Fault> {
        self.keep_known_winners(&mut selection).await?;
        let plans = self.plan_pushes(&selection, &PushTarget::default()).await?;
        let github = Arc::new(GitHubClient::default());
        let work = |context: WorkContext| {
            let pushed = selection.turns[context.index].plan.notes.pushed.clone();
            let same_as = match &plans[context.index] {
                PushPlan::SameAs(leader) => Some(leader.clone()),
                _ => None,
            };
            let github = github.clone();
            async move {
                let Some(PushedBranch { remote, name, base, pull_request }) = pushed else {
                    return Ok(Outcome::ok(PublishedTask { same_as, ..PublishedTask::default() }));
                };
                let repository = GitHubRepository::of(&remote).await?;
                let found = github.find(&context, &repository, &name, pull_request).await?;
                Ok(Outcome::ok(PublishedTask {
                    remote: Some(remote),
                    branch: Some(name),
                    base: Some(base),
                    pull_request: found,
                    ..PublishedTask::default()
                }))
            }
        };
        Ok(self.fleet.each_item(selection.work_list(), PUBLISH_TIMEOUT, work).await)
    }
}

impl TaskPublisher {
    async fn publish(
        &self,
        plan: PushPlan,
        pull_requests: Option<PullRequestKind>,
    ) -> Result<Outcome<PublishedTask>, Fault> {
        self.folder.require_ok("pushed")?;
        let nothing = PublishedTask::default();
        match (plan, pull_requests) {
            (PushPlan::Push { spec, .. }, None) => Ok(Outcome::ok(self.push(&spec).await?.0)),
            (PushPlan::Push { spec, pull_request }, Some(kind)) => {
                self.push_and_propose(&spec, pull_request, kind).await
            }
            (PushPlan::SameAs(leader), _) => {
                Ok(Outcome::ok(PublishedTask { same_as: Some(leader), ..nothing }))
            }
            (PushPlan::NotCommitted, _) if self.folder.is_unchanged() => Ok(Outcome::ok(nothing)),
            (PushPlan::NotCommitted, _) => {
                let message = "not pushed: the task's changes are not committed";
                Err(Fault::new(FaultCode::NotStarted, message)
                    .hint(hint![JobCommit, " commits them"]))
            }
            (PushPlan::Refused(fault), _) => Err(fault),
        }
    }

    /// Returns the result, and the messages of the task's commits.
    async fn push(&self, spec: &PushSpec) -> Result<(PublishedTask, Vec<String>), Fault> {
        let local = HostConnection::on_this_machine(LaunchSettings::default());
        let address = self.folder.address(&self.context);
        let pushed = Box::pin(workspace::push(address, &local, spec)).await?;
        if pushed.commit.is_some() {
            let branch = PushedBranch {
                remote: spec.remote.clone(),
                name: spec.branch.clone(),
                base: pushed.base.clone(),
                pull_request: None,
            };
            let noted = self.journal.note(&self.turn, |notes| {
                let earlier = notes
                    .pushed
                    .take()
                    .filter(|old| old.remote.identity() == branch.remote.identity());
                let pull_request = earlier.and_then(|earlier| earlier.pull_request);
                notes.pushed = Some(PushedBranch { pull_request, ..branch });
            });
            noted.await?;
        }
        let result = PublishedTask {
            remote: Some(spec.remote.clone()),
            branch: Some(spec.branch.clone()),
            base: Some(pushed.base),
            commit: pushed.commit,
            pushed: pushed.has_moved,
            unpublished: pushed.unpublished,
            left_out: pushed.left_out,
            ..PublishedTask::default()
        };
        Ok((result, pushed.messages))
    }

    async fn push_and_propose(
        &self,
        spec: &PushSpec,
        number: Option<u64>,
        kind: PullRequestKind,
    ) -> Result<Outcome<PublishedTask>, Fault> {
        let repository = GitHubRepository::of(&spec.remote).await?;
        let found = self.github.find(&self.context, &repository, &spec.branch, number).await?;
        // A pull request that has been merged or closed is not brought back, and nor is its branch.
        if found.as_ref().is_some_and(|found| !found.state.is_open()) {
            let remote = Some(spec.remote.clone());
            let branch = Some(spec.branch.clone());
            return Ok(Outcome::ok(PublishedTask {
                remote,
                branch,
                pull_request: found,
                ..PublishedTask::default()
            }));
        }
        let (mut result, messages) = self.push(spec).await?;
        let (Some(base), Some(_)) = (result.base.clone(), &result.commit) else {
            return Ok(Outcome::ok(result));
        };
        let verify =
            self.turn.plan.spec.checks.verify.as_deref().zip(self.folder.result.verify.as_ref());
        let text = PullRequestText::new(&messages, &self.answers, verify, result.unpublished.len());
        let proposed = async {
            let pull_request = match found {
                Some(open) => {
                    if let Some(body) = text.update(&open.body) {
                        self.github.edit(&self.context, &repository, open.number, &body).await?;
                        result.action = Some(PullRequestAction::Updated);
                    }
                    open
                }
                None => {
                    let created = self.github.create(
                        &self.context,
                        &repository,
                        [&base, &spec.branch],
                        &text,
                        kind,
                    );
                    let created = created.await?;
                    result.action = Some(PullRequestAction::Created);
                    created
                }
            };
            let number = result.pull_request.insert(pull_request).number;
            let noted = self.journal.note(&self.turn, |notes| {
                notes.pushed.iter_mut().for_each(|pushed| pushed.pull_request = Some(number));
            });
            noted.await
        };
        Ok(match proposed.await {
            Ok(()) => Outcome::ok(result),
            Err(fault) => Outcome::failed(fault, result),
        })
    }
}
