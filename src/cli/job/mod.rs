//! `job`: what is done with a job once it has been started.

mod changes;
mod list;
mod prune;
mod status;
mod steer;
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
    List(list::List),
    Show(wait::ShowJob),
    Wait(wait::Wait),
    Watch(wait::Watch),
    Reply(steer::Reply),
    Steer(steer::Steer),
    Cancel(steer::Cancel),
    Retry(steer::Retry),
    Approve(steer::Approve),
    Deny(steer::Deny),
    Diff(changes::Diff),
    Apply(changes::Apply),
    Commit(changes::Commit),
    Prune(prune::Prune),
}

/// A job, or with -H, --task and --status a part of it.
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
        let mut view = jobs.open(&self.id).await?;
        let global = &context.global;
        let names: Vec<_> = global.pattern.iter().chain(&global.ssh).map(String::as_str).collect();
        view.narrow((!names.is_empty()).then(|| names.join(",")).as_deref(), &self.task)?;
        let names = fold(view.hosts.iter().map(|host| host.name.as_str()));
        let listed =
            |path: &PathBuf| vec!["-i".into(), path.display().to_string(), "-H".into(), names];
        let hosts = view.job.inventory.as_ref().map(listed).unwrap_or_default();
        context.job_aim.get_or_init(|| HintContext { hosts, job: Some(view.job.id.clone()) });
        self.status.require_some(context, &jobs, &mut view).await?;
        Ok((jobs, view))
    }

    /// Does `work` on the chosen tasks. `what` says what that is, for `--dry-run`.
    pub async fn act<T: HostResult>(
        &self,
        context: &Context,
        what: &str,
        show: Show<T>,
        work: impl AsyncFnOnce(Jobs, View) -> Result<Report<T>, Error>,
    ) -> Result<Exit, Error> {
        let (jobs, view) = self.open(context).await?;
        act(context, jobs, view, what, show, work).await
    }
}

pub(super) async fn act<T: HostResult>(
    context: &Context,
    jobs: Jobs,
    view: View,
    what: &str,
    show: Show<T>,
    work: impl AsyncFnOnce(Jobs, View) -> Result<Report<T>, Error>,
) -> Result<Exit, Error> {
    if context.global.dry_run {
        return context
            .dry_run(view.turns.iter().map(|turn| (Subject::of(turn), what.to_owned())))
            .await;
    }
    context.show(show, async |fleet| work(Jobs { fleet, ..jobs }, view).await).await
}

/// How long a command that starts turns stays with them.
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
