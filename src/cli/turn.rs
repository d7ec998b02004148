//! `turn run`: builds a `JobSpec` from the command line, and starts the job.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use super::input::{self, PromptArgs, PromptSyntax};
use super::job::{self, turn_text};
use super::turn_spec::{MANY, TurnSpecArgs};
use super::{CommandContext, CommandResult, output, usage_error};
use crate::fleet::job::{
    FollowUntil, JobPrompts, JobSpec, TASK_FILE_LIMIT, TaskList, check_prompt, parse_tasks,
    spec_for,
};
use crate::fleet::{ReportSubject, TURN_TIMEOUT};
use crate::inventory::Host;
use crate::protocol::delegation::DelegationStep;
use crate::protocol::{ApprovalHandling, RequestId, TurnSpec};

/// Send prompts to Codex
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  codex-fleet turn run \"Summarize the last commit\" --wait")]
pub enum TurnCommand {
    Run(TurnRunArgs),
}

/// Send a prompt to every host, or spread a list of tasks over them
#[derive(clap::Args)]
#[command(after_help = "Examples:
  codex-fleet -i fleet.toml turn run \"Summarize the last commit\" --wait
  codex-fleet -i fleet.toml turn run \"Upgrade to serde 2\" --sandbox workspace-write --worktree --verify 'cargo test'
  codex-fleet -i fleet.toml turn run \"Fix the flaky test\" --from . --sandbox workspace-write --wait
  codex-fleet -i fleet.toml turn run --tasks backlog.jsonl --wait")]
pub struct TurnRunArgs {
    #[command(flatten)]
    prompt: PromptArgs,
    /// Stay for the results; without it, return once the hosts have taken the work
    #[arg(long)]
    wait: bool,
    /// An idempotency key: repeating the command with the same id, even from another machine, follows the first job instead of starting a second
    #[arg(long, value_name = "ID")]
    request_id: Option<RequestId>,
    #[command(flatten)]
    spec: TurnSpecArgs,

    /// A file of tasks, each of which runs on only one of the hosts: JSON Lines, CSV or TSV of {id, prompt, cwd?, host?, repo?, base?, setup?, verify?}, or plain text with one prompt on each line
    #[arg(long, value_name = "FILE", conflicts_with = "thread_id", help_heading = MANY)]
    #[arg(group = super::unattended::VERIFIABLE)]
    tasks: Option<PathBuf>,
    #[command(flatten)]
    job: JobArgs,
}

/// The options that name a job and divide it into tasks, whether it starts now or later.
#[derive(clap::Args)]
pub(super) struct JobArgs {
    /// What `job list` calls the job [default: the start of the prompt]
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    title: Option<String>,
    /// Try each prompt this many times, each in a worktree
    #[arg(long, value_name = "N", default_value = "1", conflicts_with = "thread_id")]
    #[arg(help_heading = MANY)]
    attempts: NonZeroUsize,
    /// Make --attempts in all, spread over the hosts, and not that many on each host
    #[arg(long, conflicts_with = "thread_id", help_heading = MANY)]
    spread: bool,
    /// The first attempt at a prompt to succeed cancels the others, while any command follows the job
    #[arg(long, help_heading = MANY)]
    first: bool,
    /// Fill in {{ host }} and {{ vars.NAME }}; without this, braces are text
    #[arg(long, help_heading = MANY)]
    template: bool,
}

impl TurnCommand {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let Self::Run(run) = self;
        let until = job::until(context, run.wait)?;
        let hosts = context.hosts()?;
        let sources = run.spec.sources().await?;
        let job_spec = run.into_job_spec(context, until)?.start_from(sources)?;
        submit(context, &job_spec, &hosts, until).await
    }
}

impl TurnRunArgs {
    fn into_job_spec(self, context: &CommandContext, until: FollowUntil) -> CommandResult<JobSpec> {
        let spec = self.spec.into_spec()?;
        let syntax = self.job.syntax();
        let prompts = match &self.tasks {
            Some(_) if self.prompt.is_given() => {
                return Err(usage_error("give a prompt or --tasks, not both"));
            }
            Some(path) => task_prompts(context, path, syntax)?,
            None => JobPrompts::One(self.prompt.read_as(context, syntax)?),
        };
        let job_spec = self.job.add_to(job_spec_with_global_options(context, spec, until)?);
        Ok(JobSpec { prompts, request_id: self.request_id, ..job_spec })
    }
}

impl JobArgs {
    pub(super) fn syntax(&self) -> PromptSyntax {
        if self.template { PromptSyntax::Template } else { PromptSyntax::Text }
    }

    pub(super) fn add_to(&self, job_spec: JobSpec) -> JobSpec {
        JobSpec {
            is_template: self.template,
            attempts: self.attempts.get(),
            is_spread: self.spread,
            first_wins: self.first,
            title: self.title.clone(),
            ..job_spec
        }
    }
}

pub(super) fn warn_of_unfollowed_race() {
    output::write_stderr(
        "The other attempts are canceled only once a command such as `job wait` sees one succeed.",
    );
}

/// The tasks in the file at `path`, each followed by whatever is piped in.
fn task_prompts(
    context: &CommandContext,
    path: &Path,
    syntax: PromptSyntax,
) -> CommandResult<JobPrompts> {
    let file = input::display_name(path);
    let TaskList { mut tasks, ignored_columns } =
        parse_tasks(&file, &input::read_text(path, TASK_FILE_LIMIT)?)?;
    if !ignored_columns.is_empty() {
        let columns = crate::text::one_line(&ignored_columns.join(", "), 200);
        output::write_stderr(format_args!("Ignoring these columns of {file}: {columns}."));
    }
    let appendix = input::piped_appendix(context, syntax)?;
    if (appendix.len() * tasks.len()) as u64 > TASK_FILE_LIMIT {
        let limit = TASK_FILE_LIMIT >> 20;
        let message = format!("stdin would add over {limit} MiB to the tasks' prompts");
        return Err(usage_error(message)
            .hint("put it in a file on the hosts and name that file; -n leaves stdin unread"));
    }
    for task in tasks.iter_mut().filter(|_| !appendix.is_empty()) {
        task.prompt = format!("{}{appendix}", task.prompt).into();
        check_prompt(&task.prompt)?;
    }
    Ok(JobPrompts::Tasks { file, tasks })
}

/// A job for `spec`. The global options decide who answers approvals, and a turn's time limit.
pub(super) fn job_spec_with_global_options(
    context: &CommandContext,
    mut spec: TurnSpec,
    until: FollowUntil,
) -> CommandResult<JobSpec> {
    spec.limits.approval_handling = match until {
        // `--wait` without a terminal, as in a script: nobody is there to answer.
        FollowUntil::Input => ApprovalHandling::Decline,
        // The user answers at the terminal, or later with `job approve`.
        _ => ApprovalHandling::Hold,
    };
    let timeout = context.global.limits().timeout_or(TURN_TIMEOUT);
    spec.limits.timeout_ms = timeout.map(|limit| limit.as_millis() as u64);
    let defaults = JobSpec::of(spec.prompt.clone());
    let waited = until != FollowUntil::FirstStatus;
    Ok(JobSpec { spec, waited, inventory: context.inventory_path()?, ..defaults })
}

pub(super) async fn submit(
    context: &CommandContext,
    job_spec: &JobSpec,
    hosts: &[Host],
    until: FollowUntil,
) -> CommandResult {
    if context.global.dry_run {
        return context.dry_run(preview(job_spec, hosts)?).await;
    }
    let show = turn_text::started(context, until, job_spec.spec.checks.output_schema.is_some());
    if job_spec.first_wins && until == FollowUntil::FirstStatus {
        warn_of_unfollowed_race();
    }
    if job_spec.may_be_read_only(hosts) {
        output::write_stderr(
            "Codex can only read this code, unless the host's own `sandbox_mode` allows more. To let it \
             edit, add --sandbox workspace-write, or set `sandbox` in the inventory.",
        );
    }
    let start = async |fleet| {
        let jobs = context.jobs(fleet)?;
        let selection = jobs.submit(job_spec, hosts).await?;
        let warn = Box::pin(jobs.warn_of_overlap(&selection));
        let (report, warned) = tokio::join!(jobs.run(selection.clone(), until), warn);
        warned.map(|()| report)
    };
    context.run_and_print(show, start).await
}

fn preview(job_spec: &JobSpec, hosts: &[Host]) -> CommandResult<Vec<(ReportSubject, String)>> {
    let hosts_by_name: std::collections::HashMap<_, _> =
        hosts.iter().map(|host| (&host.name, host)).collect();
    let describe = |plan: crate::journal::TurnPlan| {
        let spec = spec_for(&plan, hosts_by_name[&plan.host])?;
        let location = match spec.thread.delegate().map(|delegate| &delegate.step) {
            Some(DelegationStep::Start(start)) => format!(", as a delegation in {}", start.cwd),
            _ if let Some(source) = &spec.workspace.source => {
                format!(", in a worktree of {source}")
            }
            _ if spec.workspace.worktree.is_some() => ", in a worktree".to_owned(),
            _ => String::new(),
        };
        let would = format!("send{location}: {}", crate::text::one_line(&spec.prompt, 400));
        Ok((ReportSubject { host: plan.host, task: plan.task }, would))
    };
    job_spec.plan(hosts)?.into_iter().map(describe).collect()
}
