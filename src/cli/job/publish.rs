//! The arguments of `job push`, `job pr`, `job prs` and `job merge`, and the text that shows their results.

use super::JobSelectionArgs;
use super::changes::describe_left_out;
use crate::cli::output::table::{self, TableCell};
use crate::cli::output::{EntryText, ResultPresentation, subject_names};
use crate::cli::{CommandContext, CommandResult};
use crate::fleet::job::{
    CheckCounts, JobManager, MergedTask, PublishedTask, PullRequestAction, PullRequestKind,
    PushTarget,
};
use crate::fleet::{FleetReport, ReportEntry, ReportSubject};
use crate::protocol::{FaultCode, RepositoryUrl, Status};
use crate::text::{one_line, pluralize};

/// Push the branches of `job commit` from this machine, with your git; never by force
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet job push last")]
pub struct JobPushArgs {
    #[command(flatten)]
    choice: JobSelectionArgs,
    /// The repository to push to [default: the task's own remote]
    #[arg(long, value_name = "URL")]
    remote: Option<String>,
    /// The remote's branch that the work is meant for [default: the one that the task began on, or else the default branch]
    #[arg(long, value_name = "BRANCH")]
    base: Option<String>,
}

/// Push the branches of `job commit`, and open or update a pull request for each with your `gh`
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet job pr last --draft")]
pub struct JobPrArgs {
    #[command(flatten)]
    push: JobPushArgs,
    /// Open the new pull requests as drafts
    #[arg(long)]
    draft: bool,
}

/// Join the tasks' changes in one branch of the checkout here, with a commit for each task
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet job merge last --branch backlog")]
pub struct JobMergeArgs {
    #[command(flatten)]
    choice: JobSelectionArgs,
    /// A new branch, which starts from HEAD, or one that `job merge` has made
    #[arg(long, value_name = "NAME")]
    branch: String,
}

impl JobPushArgs {
    pub async fn run(
        self,
        context: &CommandContext,
        pull_requests: Option<PullRequestKind>,
    ) -> CommandResult {
        // git runs in a folder of its own, so a path must be absolute.
        let remote = self.remote.map(|text| match std::fs::canonicalize(&text) {
            Ok(path) => RepositoryUrl::new(&path.to_string_lossy()),
            Err(_) => RepositoryUrl::new(&text),
        });
        let target = PushTarget { remote, base: self.base };
        let (jobs, mut selection) = self.choice.open(context).await?;
        if context.global.dry_run {
            jobs.keep_known_winners(&mut selection).await?;
            let plans = jobs.plan_pushes(&selection, &target).await?;
            let actions = plans.iter().map(|plan| plan.describe(pull_requests.is_some()));
            let subjects = selection.turns.iter().map(ReportSubject::of);
            return context.dry_run(subjects.zip(actions).collect()).await;
        }
        let publish = async |fleet| {
            JobManager { fleet, ..jobs }.publish(selection, &target, pull_requests).await
        };
        context.run_and_print(ResultPresentation::each_result(describe_published), publish).await
    }
}

impl JobPrArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let kind = if self.draft { PullRequestKind::Draft } else { PullRequestKind::Ready };
        self.push.run(context, Some(kind)).await
    }
}

pub async fn list_pull_requests(
    context: &CommandContext,
    choice: &JobSelectionArgs,
) -> CommandResult {
    let show = ResultPresentation::table(pull_request_table).without_summary();
    let list = async |jobs: JobManager, selection| jobs.pull_requests(selection).await;
    choice.act(context, "ask GitHub about its pull request", show, list).await
}

impl JobMergeArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let branch = self.branch.clone();
        let show = ResultPresentation::each_result(move |merged: &MergedTask| {
            let stdout = match &merged.commit {
                Some(commit) => {
                    format!(
                        "on {branch} as {commit:.10}: {}",
                        pluralize(merged.files.len(), "file")
                    )
                }
                None if merged.files.is_empty() => "nothing to merge".to_owned(),
                None => format!("{branch} has these changes already"),
            };
            EntryText { stdout, stderr: describe_left_out(&merged.left_out) }
        });
        let action = format!("merge its changes into {} here", self.branch);
        let merge = async |jobs: JobManager, selection| jobs.merge(selection, &self.branch).await;
        self.choice.act(context, &action, show.advice(name_conflicts), merge).await
    }
}

fn describe_published(task: &PublishedTask) -> EntryText {
    let mut lines = Vec::new();
    match (task, &task.remote, &task.branch) {
        (PublishedTask { same_as: Some(leader), .. }, ..) => {
            lines.push(format!("the branch of {leader} has the same changes"));
        }
        (PublishedTask { pushed: true, .. }, Some(remote), Some(branch)) => {
            lines.push(format!("pushed {branch} to {remote}"));
        }
        (PublishedTask { pull_request: Some(_), .. }, ..) => {}
        (PublishedTask { commit: Some(_), .. }, Some(remote), Some(branch)) => {
            lines.push(format!("{branch} is up to date on {remote}"));
        }
        (PublishedTask { base: Some(base), .. }, ..) => {
            lines.push(format!("nothing to push: {base} has the changes already"));
        }
        _ => lines.push("nothing to push".to_owned()),
    }
    lines.extend(task.pull_request.iter().map(|pull_request| {
        let url = &pull_request.url;
        match task.action {
            Some(PullRequestAction::Created) => format!("opened {url}"),
            None if !pull_request.state.is_open() => {
                format!("{url} is {}, so nothing was pushed", pull_request.state)
            }
            None if !task.pushed => format!("{url} is up to date"),
            _ => format!("updated {url}"),
        }
    }));
    let mut stderr = describe_left_out(&task.left_out);
    if !task.unpublished.is_empty() {
        let count = pluralize(task.unpublished.len(), "commit");
        let subjects = one_line(&task.unpublished.join("; "), 200);
        stderr +=
            &format!("left out, {count} that the task began on and the remote lacks: {subjects}\n");
    }
    EntryText { stdout: lines.join("\n"), stderr }
}

fn pull_request_table(report: &FleetReport<PublishedTask>) -> String {
    let row = |entry: &ReportEntry<PublishedTask>| {
        let task = entry.result()?;
        let Some(found) = &task.pull_request else {
            let state = match (&task.same_as, &task.branch) {
                (Some(leader), _) => format!("same as {leader}"),
                (None, Some(_)) => "pushed".to_owned(),
                (None, None) => "not pushed".to_owned(),
            };
            return Some(vec![state.into(), "".into(), "".into(), "".into()]);
        };
        let review = found.review.as_deref().unwrap_or_default().replace('_', " ");
        let state = found.state.to_string();
        Some(vec![state.into(), describe_checks(found.checks), review.into(), (&found.url).into()])
    };
    table::by_host(report, &["state", "checks", "review", "pull request"], row)
}

fn describe_checks(CheckCounts { passed, failed, pending }: CheckCounts) -> TableCell {
    let counts = [
        (failed, "failed", Status::Failed),
        (pending, "pending", Status::Running),
        (passed, "passed", Status::Ok),
    ];
    let present: Vec<_> = counts.into_iter().filter(|(count, ..)| *count > 0).collect();
    let words: Vec<_> = present.iter().map(|(count, word, _)| format!("{count} {word}")).collect();
    let worst = present.first().map_or(Status::Skipped, |(.., status)| *status);
    TableCell::painted(worst, &words.join(", "))
}

fn name_conflicts(report: &FleetReport<MergedTask>) -> Vec<String> {
    let conflicting =
        report.entries.iter().filter(|entry| entry.outcome.code() == Some(FaultCode::Conflict));
    let names = subject_names(conflicting.map(|entry| &entry.subject));
    Vec::from_iter((!names.is_empty()).then(|| format!("left out over conflicts: {names}")))
}
