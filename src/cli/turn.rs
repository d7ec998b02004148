//! `turn run`: builds a `JobSpec` from the command line, and starts the job.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::input::{self, PromptArgs, PromptSyntax, TurnOptionArgs};
use super::job::{self, turn_text};
use super::{CommandContext, CommandResult, output, usage_error};
use crate::fleet::job::{
    FollowUntil, JobPrompts, JobSpec, TASK_FILE_LIMIT, TaskList, check_prompt, parse_tasks,
    spec_for,
};
use crate::fleet::{ReportSubject, TURN_TIMEOUT};
use crate::inventory::Host;
use crate::protocol::delegation::DelegationStep;
use crate::protocol::{ApprovalHandling, RequestId, TurnChecks, TurnSpec, WorkspaceSpec};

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
  codex-fleet -i fleet.toml turn run --tasks backlog.jsonl --wait")]
pub struct TurnRunArgs {
    #[command(flatten)]
    prompt: PromptArgs,
    /// Stay for the results; without it, return once the hosts have taken the work
    #[arg(long)]
    wait: bool,
    /// Continue the Codex thread that has this id, instead of starting a new one
    #[arg(long, value_name = "ID", conflicts_with_all = ["worktree", "base", "tasks", "attempts"])]
    thread_id: Option<String>,
    /// An idempotency key: repeating the command with the same id, even from another machine, follows the first job instead of starting a second
    #[arg(long, value_name = "ID")]
    request_id: Option<RequestId>,
    #[command(flatten)]
    options: TurnOptionArgs,

    /// Work in a git worktree of the task's own, leaving the checkout untouched
    #[arg(long, help_heading = CHANGES)]
    worktree: bool,
    /// The commit that the worktree starts from, fetched first if it is REMOTE/BRANCH; implies --worktree [default: HEAD]
    #[arg(long, value_name = "REF", help_heading = CHANGES)]
    base: Option<String>,
    /// A shell command that prepares the folder first; not sandboxed
    #[arg(long, value_name = "CMD", help_heading = CHANGES)]
    setup: Option<String>,
    /// A shell command that must pass afterwards, in the turn's sandbox
    #[arg(long, value_name = "CMD", help_heading = CHANGES)]
    verify: Option<String>,
    /// Fail a turn that changes no file
    #[arg(long, help_heading = CHANGES)]
    require_changes: bool,

    /// A file of tasks, each of which runs on only one of the hosts: JSON Lines, CSV or TSV of {id, prompt, cwd?, host?}, or plain text with one prompt on each line
    #[arg(long, value_name = "FILE", help_heading = MANY)]
    tasks: Option<PathBuf>,
    /// Try each prompt this many times, each in a worktree
    #[arg(long, value_name = "N", default_value = "1", help_heading = MANY)]
    attempts: NonZeroUsize,
    /// Fill in {{ host }} and {{ vars.NAME }}; without this, braces are text
    #[arg(long, help_heading = MANY)]
    template: bool,
    /// A JSON Schema that each answer must fit; the answers are shown as one table
    #[arg(long, value_name = "FILE", help_heading = MANY)]
    output_schema: Option<PathBuf>,
}

const CHANGES: &str = "Changes";
const MANY: &str = "Many prompts and answers";

impl TurnCommand {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let Self::Run(run) = self;
        let until = job::until(context, run.wait)?;
        let hosts = context.hosts()?;
        submit(context, &run.into_job_spec(context, until)?, &hosts, until).await
    }
}

impl TurnRunArgs {
    fn into_job_spec(self, context: &CommandContext, until: FollowUntil) -> CommandResult<JobSpec> {
        // The schema is read first, since it may come from stdin.
        let output_schema = self.output_schema.as_deref().map(read_schema).transpose()?;
        let syntax = if self.template { PromptSyntax::Template } else { PromptSyntax::Text };
        let prompts = match &self.tasks {
            Some(_) if self.prompt.is_given() => {
                return Err(usage_error("give a prompt or --tasks, not both"));
            }
            Some(path) => task_prompts(context, path, syntax)?,
            None => JobPrompts::One(self.prompt.read_as(context, syntax)?),
        };
        let Self { verify, require_changes, .. } = self;
        let spec = TurnSpec {
            options: self.options.into(),
            thread: self.thread_id.into(),
            workspace: WorkspaceSpec { setup: self.setup, ..WorkspaceSpec::default() },
            checks: TurnChecks { verify, require_changes, output_schema },
            ..TurnSpec::default()
        };
        let mut job_spec = JobSpec {
            prompts,
            is_template: self.template,
            attempts: self.attempts.get(),
            request_id: self.request_id,
            ..job_spec_with_global_options(context, spec, until)?
        };
        if self.worktree || self.base.is_some() {
            job_spec.require_worktree(self.base);
        }
        Ok(job_spec)
    }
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
    let start = async |fleet| {
        let jobs = context.jobs(fleet)?;
        Ok(jobs.run(jobs.submit(job_spec, hosts).await?, until).await)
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
            _ if spec.workspace.worktree.is_some() => ", in a worktree".to_owned(),
            _ => String::new(),
        };
        let would = format!("send{location}: {}", crate::text::one_line(&spec.prompt, 400));
        Ok((ReportSubject { host: plan.host, task: plan.task }, would))
    };
    job_spec.plan(hosts)?.into_iter().map(describe).collect()
}

fn read_schema(path: &Path) -> CommandResult<Value> {
    let schema = input::read_json(path)?;
    let Err(why) = crate::protocol::compile_schema(&schema) else { return Ok(schema) };
    Err(usage_error(format!("{} is not a JSON Schema: {why}", input::display_name(path))))
}
