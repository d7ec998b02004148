//! The `job` commands. Each selects tasks of a job that has been started, calls the library, and prints
//! the report.

mod changes;
mod control;
mod list;
mod prune;
mod status;
mod wait;
pub(super) mod words;

use std::path::PathBuf;

pub(super) use self::status::{StatusFilter, by_status};
use super::output::Show;
use super::{Context, Error, Exit};
use crate::fleet::job::{Jobs, Until, View};
use crate::fleet::{HostResult, Report, Subject};
use crate::inventory::fold;
use crate::protocol::HintContext;

/// Follow, steer and review the jobs that `turn run` has started
#[derive(clap::Subcommand)]
#[command(after_help = "Examples:\n  codex-fleet job list\n  codex-fleet job wait last")]
pub enum Command {
    List(list::JobListArgs),
    Show(wait::JobShowArgs),
    Wait(wait::JobWaitArgs),
    Watch(wait::JobWatchArgs),
    Reply(control::JobReplyArgs),
    Steer(control::JobSteerArgs),
    Cancel(control::JobCancelArgs),
    Retry(control::JobRetryArgs),
    Approve(control::JobApproveArgs),
    Deny(control::JobDenyArgs),
    Diff(changes::Diff),
    Apply(changes::Apply),
    Commit(changes::Commit),
    Prune(prune::Prune),
}

/// The arguments that select a job, or with -H, --task and --status a part of it.
#[derive(clap::Args)]
pub struct Choice {
    /// The job's id, a unique start of it, or `last`
    pub id: String,
    /// Only this task; repeatable. -H narrows the job by host
    #[arg(long, value_name = "NAME")]
    pub task: Vec<String>,
    #[command(flatten)]
    status: StatusFilter,
}

impl Command {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        match self {
            Self::List(args) => args.run(context).await,
            Self::Show(args) => args.run(context).await,
            Self::Wait(args) => args.run(context).await,
            Self::Watch(args) => args.run(context).await,
            Self::Reply(args) => args.run(context).await,
            Self::Steer(args) => args.run(context).await,
            Self::Cancel(args) => args.run(context).await,
            Self::Retry(args) => args.run(context).await,
            Self::Approve(args) => args.run(context).await,
            Self::Deny(args) => args.run(context).await,
            Self::Diff(args) => args.run(context).await,
            Self::Apply(args) => args.run(context).await,
            Self::Commit(args) => args.run(context).await,
            Self::Prune(args) => args.run(context).await,
        }
    }
}

impl Choice {
    pub fn new(id: String, task: Vec<String>) -> Self {
        Self { id, task, status: StatusFilter::default() }
    }

    pub async fn open(&self, context: &Context) -> Result<(Jobs, View), Error> {
        let jobs = context.jobs(context.fleet())?;
        let mut selection = jobs.open(&self.id).await?;
        let global = &context.global;
        let names: Vec<_> = global.pattern.iter().chain(&global.ssh).map(String::as_str).collect();
        selection.narrow((!names.is_empty()).then(|| names.join(",")).as_deref(), &self.task)?;
        let names = fold(selection.hosts.iter().map(|host| host.name.as_str()));
        let host_args =
            |path: &PathBuf| vec!["-i".into(), path.display().to_string(), "-H".into(), names];
        let hosts = selection.job.inventory.as_ref().map(host_args).unwrap_or_default();
        context.job_aim.get_or_init(|| HintContext { hosts, job: Some(selection.job.id.clone()) });
        self.status.require_some(context, &jobs, &mut selection).await?;
        Ok((jobs, selection))
    }

    /// Does `work` on the selected tasks. `--dry-run` prints `description` for each task instead.
    pub async fn act<T: HostResult>(
        &self,
        context: &Context,
        description: &str,
        show: Show<T>,
        work: impl AsyncFnOnce(Jobs, View) -> Result<Report<T>, Error>,
    ) -> Result<Exit, Error> {
        let (jobs, selection) = self.open(context).await?;
        act(context, jobs, selection, description, show, work).await
    }
}

pub(super) async fn act<T: HostResult>(
    context: &Context,
    jobs: Jobs,
    selection: View,
    description: &str,
    show: Show<T>,
    work: impl AsyncFnOnce(Jobs, View) -> Result<Report<T>, Error>,
) -> Result<Exit, Error> {
    if context.global.dry_run {
        return context
            .dry_run(selection.turns.iter().map(|turn| (Subject::of(turn), description.to_owned())))
            .await;
    }
    context.show(show, async |fleet| work(Jobs { fleet, ..jobs }, selection).await).await
}

/// How long a command that starts turns follows them.
pub(super) fn until(context: &Context, wait: bool) -> Result<Until, Error> {
    match wait {
        true if context.screen.can_ask() => Ok(Until::EndAsking),
        true => Ok(Until::Input),
        false if context.global.limits().is_rollout() => Err(Error::usage(
            "--batch and --max-failures need --wait: only an ending shows whether a turn has failed",
        )),
        false => Ok(Until::Now),
    }
}
