//! The `job` commands. Each selects tasks of a job, calls the library, and prints the report.

mod attach;
mod changes;
mod control;
mod get;
mod list;
mod log;
mod prune;
mod publish;
mod status;
pub(super) mod turn_text;
mod wait;

use std::path::PathBuf;

use clap_complete::ArgValueCompleter;

pub(super) use self::status::{StatusFilter, by_status};
use super::output::ResultPresentation;
use super::{CommandContext, CommandResult, completions, usage_error};
use crate::fleet::job::{FollowUntil, JobManager, JobSelection};
use crate::fleet::{FleetReport, HostResult, ReportSubject};
use crate::inventory::fold_names;
use crate::protocol::{ApprovalAnswer, HintContext};

/// Follow, steer and review the jobs that `turn run` has started
#[derive(clap::Subcommand)]
#[command(after_help = "Examples:\n  codex-fleet job list\n  codex-fleet job wait last")]
pub enum JobCommand {
    List(list::JobListArgs),
    Show(wait::JobShowArgs),
    /// Wait for the results, and ask about approvals or, with no terminal, show them; Ctrl-C only leaves
    #[command(after_help = "Example:\n  codex-fleet job wait last")]
    Wait(JobSelectionArgs),
    /// Print what a job's turns say and do, until they end; Ctrl-C only leaves
    #[command(after_help = "Example:\n  codex-fleet job watch last")]
    Watch(JobSelectionArgs),
    /// Print what each task's thread was told, and what it said and ran, also after it has ended
    #[command(after_help = "Example:\n  codex-fleet job log last -H gpu01")]
    Log(JobSelectionArgs),
    /// Open Codex's own terminal UI on one ended task's thread, in its folder and sandbox
    #[command(after_help = "Example:\n  codex-fleet job attach last -H gpu01")]
    Attach(JobSelectionArgs),
    Reply(control::JobReplyArgs),
    Steer(control::JobSteerArgs),
    /// Stop a job's turns; the edits that they have finished stay
    #[command(after_help = "Example:\n  codex-fleet job cancel last")]
    Cancel(JobSelectionArgs),
    Retry(control::JobRetryArgs),
    /// Allow, this once, the requests that `job wait`, `show` or `watch` has shown
    #[command(after_help = "Example:\n  codex-fleet job approve last -H gpu01")]
    Approve(JobSelectionArgs),
    /// Decline the requests that a job's turns wait on; the turns go on
    #[command(after_help = "Example:\n  codex-fleet job deny last")]
    Deny(JobSelectionArgs),
    Get(get::JobGetArgs),
    Diff(changes::JobDiffArgs),
    /// Merge one task's changes into the checkout here, three-way; your index and edits stay
    #[command(after_help = "Example:\n  codex-fleet job apply last -H gpu01")]
    Apply(JobSelectionArgs),
    Commit(changes::JobCommitArgs),
    Push(publish::JobPushArgs),
    Pr(publish::JobPrArgs),
    /// Show the state, the checks and the review of a job's pull requests
    #[command(after_help = "Example:\n  codex-fleet job prs last")]
    Prs(JobSelectionArgs),
    Merge(publish::JobMergeArgs),
    Prune(prune::JobPruneArgs),
}

/// The arguments that select a job, or with -H, --task and --status a part of it.
#[derive(clap::Args)]
pub struct JobSelectionArgs {
    /// The job's id, a unique start of it, or `last`
    #[arg(add = ArgValueCompleter::new(completions::jobs))]
    pub id: String,
    /// Only this task; repeatable. -H narrows the job by host
    #[arg(long, value_name = "NAME")]
    pub task: Vec<String>,
    #[command(flatten)]
    status: StatusFilter,
}

impl JobCommand {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        match self {
            Self::List(args) => args.run(context).await,
            Self::Show(args) => args.run(context).await,
            Self::Wait(choice) => wait::follow(context, &choice, FollowUntil::Input).await,
            Self::Watch(choice) => wait::follow(context, &choice, FollowUntil::End).await,
            Self::Log(choice) => log::run(context, &choice).await,
            Self::Attach(choice) => attach::run(context, &choice).await,
            Self::Reply(args) => args.run(context).await,
            Self::Steer(args) => args.run(context).await,
            Self::Cancel(choice) => control::cancel(context, &choice).await,
            Self::Retry(args) => args.run(context).await,
            Self::Approve(args) => control::answer(context, &args, ApprovalAnswer::Approve).await,
            Self::Deny(args) => control::answer(context, &args, ApprovalAnswer::Deny).await,
            Self::Get(args) => args.run(context).await,
            Self::Diff(args) => args.run(context).await,
            Self::Apply(choice) => changes::apply(context, &choice).await,
            Self::Commit(args) => args.run(context).await,
            Self::Push(args) => args.run(context, None).await,
            Self::Pr(args) => args.run(context).await,
            Self::Prs(choice) => publish::list_pull_requests(context, &choice).await,
            Self::Merge(args) => args.run(context).await,
            Self::Prune(args) => args.run(context).await,
        }
    }
}

impl JobSelectionArgs {
    pub fn new(id: String, task: Vec<String>) -> Self {
        Self { id, task, status: StatusFilter::default() }
    }

    pub async fn open(
        &self,
        context: &CommandContext,
    ) -> CommandResult<(JobManager, JobSelection)> {
        let jobs = context.jobs(context.fleet())?;
        let mut selection = jobs.open(&self.id).await?;
        if self.id == "last" {
            list::announce(&selection.job);
        }
        let global = &context.global;
        let names: Vec<_> = global.pattern.iter().chain(&global.ssh).map(String::as_str).collect();
        selection.narrow((!names.is_empty()).then(|| names.join(",")).as_deref(), &self.task)?;
        let names = fold_names(selection.hosts.iter().map(|host| host.name.as_str()));
        let host_args =
            |path: &PathBuf| vec!["-i".into(), path.display().to_string(), "-H".into(), names];
        let hosts = selection.job.inventory.as_ref().map(host_args).unwrap_or_default();
        let job = Some(selection.job.id.clone());
        context.job_hint_context.get_or_init(|| HintContext { hosts, job });
        self.status.require_some(context, &jobs, &mut selection).await?;
        Ok((jobs, selection))
    }

    /// Does `work` on the selected tasks. `--dry-run` prints `description` for each task instead.
    pub async fn act<T: HostResult>(
        &self,
        context: &CommandContext,
        description: &str,
        show: ResultPresentation<T>,
        work: impl AsyncFnOnce(JobManager, JobSelection) -> CommandResult<FleetReport<T>>,
    ) -> CommandResult {
        let (jobs, selection) = self.open(context).await?;
        act(context, jobs, selection, description, show, work).await
    }
}

pub(super) async fn act<T: HostResult>(
    context: &CommandContext,
    jobs: JobManager,
    selection: JobSelection,
    description: &str,
    show: ResultPresentation<T>,
    work: impl AsyncFnOnce(JobManager, JobSelection) -> CommandResult<FleetReport<T>>,
) -> CommandResult {
    if context.global.dry_run {
        let plan = |turn| (ReportSubject::of(turn), description.to_owned());
        return context.dry_run(selection.turns.iter().map(plan).collect()).await;
    }
    let work = async |fleet| work(JobManager { fleet, ..jobs }, selection).await;
    context.run_and_print(show, work).await
}

/// How long a command that starts turns follows them.
pub(super) fn until(context: &CommandContext, wait: bool) -> CommandResult<FollowUntil> {
    match wait {
        true if context.screen.can_ask() => Ok(FollowUntil::EndAsking),
        true => Ok(FollowUntil::Input),
        false if context.global.limits().is_rollout() => Err(usage_error(
            "--batch and --max-failures need --wait: only an ending shows whether a turn has failed",
        )),
        false => Ok(FollowUntil::FirstStatus),
    }
}
