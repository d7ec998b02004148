//! The `deferred` commands: parses the arguments, calls the fleet's queues and prints the results.

mod create;
mod display;
mod due_time;

use std::path::PathBuf;

use super::{CommandContext, CommandExit, CommandResult, output};
use crate::fleet::deferred::FleetQueues;
use crate::fleet::{Fleet, ReportSubject};
use crate::inventory::Host;
use crate::journal::Journal;
use crate::ops::deferred::RunDraft;
use crate::protocol::Fault;
use crate::protocol::deferred::{
    DEFAULT_CURSOR, IntentStatus, PruneParams, QueueMode, RunDueParams, check_cursor, target_title,
};
use crate::text::one_line;

/// Queue prompts on the hosts for later, and collect their results
#[derive(clap::Args)]
#[command(after_help = "Examples:
  codex-fleet -i fleet.toml deferred create \"Summarize last night's CI\" --at 09:00
  codex-fleet -i fleet.toml deferred collect")]
pub struct DeferredArgs {
    #[command(subcommand)]
    command: Option<DeferredCommand>,
    /// Which of a workspace's two queues; git sees only the files of `actions` [default: local]
    #[arg(long, global = true)]
    mode: Option<QueueMode>,
}

#[derive(clap::Subcommand)]
enum DeferredCommand {
    #[command(alias = "add")]
    Create(Box<create::DeferredCreateArgs>),
    /// List the intents in each queue
    #[command(
        alias = "ls",
        after_help = "Example:\n  codex-fleet -i fleet.toml deferred list --status pending"
    )]
    List {
        /// Only the intents with this status
        #[arg(long)]
        status: Option<IntentStatus>,
    },
    /// Show one intent's status on each host
    #[command(
        alias = "show",
        after_help = "Example:\n  codex-fleet -i fleet.toml deferred read nightly"
    )]
    Read {
        /// The intent's id
        id: String,
        /// Also show its result
        #[arg(long, alias = "with-output")]
        include_output: bool,
    },
    /// Get one intent's result from each host; `collect` still delivers it
    #[command(after_help = "Example:\n  codex-fleet -i fleet.toml deferred pull nightly")]
    Pull {
        /// The intent's id
        id: String,
    },
    /// Get every result that is new since the last collect
    #[command(after_help = "Example:\n  codex-fleet -i fleet.toml deferred collect --out results")]
    Collect {
        /// Each cursor gets every result once
        #[arg(long, value_name = "NAME", default_value = DEFAULT_CURSOR)]
        cursor: String,
        /// Also write each result to DIR/HOST/ID.md
        #[arg(long, value_name = "DIR", value_hint = clap::ValueHint::DirPath)]
        out: Option<PathBuf>,
    },
    /// Cancel an intent; the built-in toybox also stops one that is running
    #[command(after_help = "Example:\n  codex-fleet -i fleet.toml deferred cancel nightly")]
    Cancel {
        /// The intent's id
        id: String,
    },
    /// Run the intents that are due, and wait for them
    #[command(alias = "run", after_help = "Example:\n  codex-fleet -i fleet.toml deferred run-due")]
    RunDue {
        /// Also run intents that were started before and left no result
        #[arg(long)]
        rerun: bool,
        /// Also run intents that the built-in toybox did not create, and that are scripts or
        /// reach outside the workspace
        #[arg(long)]
        trust_found: bool,
    },
    /// Remove old results that have been collected
    #[command(
        after_help = "Example:\n  codex-fleet -i fleet.toml deferred prune --older-than-days 30"
    )]
    Prune {
        /// Only results that are more than this many days old
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
        older_than_days: u16,
        /// Keep only what this cursor has not collected [default: every cursor of the queue]
        #[arg(long, value_name = "NAME")]
        cursor: Option<String>,
        /// Also remove results that have not been collected
        #[arg(long, conflicts_with = "cursor")]
        force: bool,
    },
}

impl DeferredArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let mode = self.mode.unwrap_or_default();
        let queues = |fleet| FleetQueues { mode, ..FleetQueues::new(fleet) };
        let read = async |id: &str, include_output, show| {
            let read =
                async |fleet, hosts: &[_]| Ok(queues(fleet).read(hosts, id, include_output).await);
            context.run_on_hosts(&format!("read {id}"), show, read).await
        };
        match self.command.unwrap_or(DeferredCommand::List { status: None }) {
            DeferredCommand::Create(create) => create.run(context, self.mode).await,
            DeferredCommand::List { status } => {
                let list = async |fleet, hosts: &[_]| Ok(queues(fleet).list(hosts, status).await);
                context.run_on_hosts("list the queue", display::list(), list).await
            }
            DeferredCommand::Read { id, include_output } => {
                read(&id, include_output, display::read()).await
            }
            DeferredCommand::Pull { id } => read(&id, true, display::pull()).await,
            DeferredCommand::Collect { cursor, out } => collect(context, mode, &cursor, out).await,
            DeferredCommand::Cancel { id } => {
                let cancel = async |fleet, hosts: &[_]| {
                    let (queues, journal) = queues_and_journal(context, fleet, mode)?;
                    Ok(queues.cancel(&journal, hosts, &id).await)
                };
                context.run_on_hosts(&format!("cancel {id}"), display::canceled(), cancel).await
            }
            DeferredCommand::RunDue { rerun, trust_found } => {
                let params = RunDueParams { rerun, trust_found, ..RunDueParams::default() };
                let run = async |fleet, hosts: &[_]| Ok(queues(fleet).run_due(hosts, params).await);
                context.run_on_hosts("run the intents that are due", display::executed(), run).await
            }
            DeferredCommand::Prune { older_than_days, cursor, force } => {
                cursor.as_deref().map(check_cursor).transpose()?;
                let older_than_days = older_than_days.try_into().expect("clap refuses 0");
                // This dry run asks the hosts, since only they know what is old enough.
                let dry_run = context.global.dry_run;
                let params = PruneParams { older_than_days, dry_run, force, cursor };
                let hosts = context.hosts()?;
                let prune = async |fleet: Fleet| {
                    let (queues, journal) = queues_and_journal(context, fleet, mode)?;
                    Ok(queues.prune(&journal, &hosts, params).await)
                };
                context.run_and_print(display::pruned(), prune).await
            }
        }
    }
}

pub(super) fn queues_and_journal(
    context: &CommandContext,
    fleet: Fleet,
    mode: QueueMode,
) -> CommandResult<(FleetQueues, Journal)> {
    let journal = context.jobs(fleet.without_reporting())?.journal;
    Ok((FleetQueues { fleet, mode, inventory: context.inventory_path()? }, journal))
}

/// For `--dry-run`: `action` and the prompt, for each task of a run that has been planned.
pub(super) fn preview(
    run: &RunDraft,
    hosts: &[Host],
    action: &str,
) -> Vec<(ReportSubject, String)> {
    let mut lines = Vec::new();
    for host in hosts {
        for task in run.tasks_on(host) {
            let title = one_line(&target_title(&run.target_of(&task)), 400);
            let subject = ReportSubject { host: host.name.clone(), task: task.name };
            lines.push((subject, format!("{action}: {title}")));
        }
    }
    lines
}

async fn collect(
    context: &CommandContext,
    mode: QueueMode,
    cursor: &str,
    out: Option<PathBuf>,
) -> CommandResult {
    check_cursor(cursor)?;
    let mut delivery = None;
    let collect = async |fleet: Fleet, hosts: &[_]| {
        let (queues, journal) = queues_and_journal(context, fleet, mode)?;
        let (report, undelivered) =
            queues.collect(&journal, hosts, cursor, out.as_deref(), None).await?;
        delivery = Some(undelivered);
        Ok(report)
    };
    let action = format!("collect on the cursor {cursor}");
    let exit = context.run_on_hosts(&action, display::collected(), collect).await?;
    // If a closed pipe or a full disk cut the output short, the next collect must repeat it.
    let Some(delivery) = delivery.filter(|_| output::is_stdout_open()) else { return Ok(exit) };
    let hints = context.hint_context();
    match delivery.confirm().await {
        Ok(unmoved) => {
            for (host, fault) in unmoved {
                let message = format!("{host}: the cursor will move at the next collect: {fault}");
                output::print_warning(&Fault::new(fault.code, message), &hints);
            }
            Ok(exit)
        }
        Err(fault) => {
            output::print_error(&fault.hint("the next collect gives these results again"), &hints);
            Ok(CommandExit::Failed)
        }
    }
}
