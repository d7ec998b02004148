//! The `delegate` commands. `start` and `send` run as jobs; `list` and `read` ask the hosts.

use indexmap::{IndexMap, IndexSet};

use super::input::{PromptArgs, TurnOptionArgs};
use super::job::{self, turn_text};
use super::output::table::{self, TableCell};
use super::output::{self, EntryText, OutputFormat, ResultPresentation};
use super::{CommandContext, CommandResult, environment, turn};
use crate::fleet::job::{DelegationLookup, FollowUntil, FoundDelegation, JobManager, JobSpec};
use crate::fleet::{Fleet, FleetReport, ReportEntry};
use crate::inventory::{HostName, fold_names};
use crate::protocol::delegation::{self, DelegationListing, DelegationStatus, ReturnMode};
use crate::protocol::{RequestId, Status, TurnSpec};
use crate::text::one_line;

/// Hand work to a named thread in a folder of each workspace
#[derive(clap::Args)]
#[command(
    alias = "delegation",
    after_help = "Examples:
  codex-fleet -i fleet.toml delegate start --target-cwd @/repos/api --prompt \"Review the open branch\"
  codex-fleet delegate read last"
)]
pub struct DelegateArgs {
    #[command(subcommand)]
    command: Option<DelegateCommand>,
}

#[derive(clap::Subcommand)]
enum DelegateCommand {
    Start(DelegateStartArgs),
    /// List each host's delegations
    #[command(alias = "ls", after_help = "Example:\n  codex-fleet -i fleet.toml delegate list")]
    List {
        /// Only the delegations of this group
        #[arg(long, value_name = "ID")]
        group_id: Option<String>,
    },
    /// Show a delegation's status on each host, and its last answer
    #[command(after_help = "Example:\n  codex-fleet delegate read k7f3q2")]
    Read {
        /// The id of its job, `last`, or its id or thread on one host
        id: String,
    },
    Send(DelegateSendArgs),
}

/// Start a delegation on every host; it is a job, and the job's id names it
#[derive(clap::Args)]
#[command(after_help = "Example:
  codex-fleet -i fleet.toml delegate start --target-cwd @/repos/api --prompt \"Review the open branch\" --wait")]
struct DelegateStartArgs {
    /// The folder to work in: @/PATH in the workspace, or @ for the workspace itself
    #[arg(long, value_name = "@/PATH")]
    target_cwd: String,
    /// Let --target-cwd be an absolute path [env: CODEX_TOYS_DELEGATION_ALLOW_ABSOLUTE_CWD]
    #[arg(long)]
    allow_absolute_cwd: bool,
    /// Its name in lists [default: the prompt's first line]
    #[arg(long, value_name = "TEXT")]
    title: Option<String>,
    /// A group to put it in
    #[arg(long, value_name = "ID")]
    group_id: Option<String>,
    /// A label for whoever gathers the results [default: wake_on_done, or wake_on_group in a group]
    #[arg(long, value_name = "MODE")]
    return_mode: Option<ReturnMode>,
    #[command(flatten)]
    turn: DelegatedTurnArgs,
}

/// Send another prompt to a delegation, on each host that has it
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  codex-fleet delegate send k7f3q2 \"Now fix what you found\" --wait"
)]
struct DelegateSendArgs {
    /// The id of its job, `last`, or its id or thread on one host
    id: String,
    #[command(flatten)]
    turn: DelegatedTurnArgs,
}

#[derive(clap::Args)]
struct DelegatedTurnArgs {
    #[command(flatten)]
    prompt: PromptArgs,
    /// Wait for the results; required on hosts with codex-toys
    #[arg(long)]
    wait: bool,
    /// An idempotency key: repeating the command with the same id follows the first job instead of starting a second
    #[arg(long, value_name = "ID")]
    request_id: Option<RequestId>,
    #[command(flatten)]
    options: TurnOptionArgs,
}

impl DelegateArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        match self.command.unwrap_or(DelegateCommand::List { group_id: None }) {
            DelegateCommand::Start(args) => args.run(context).await,
            DelegateCommand::List { group_id } => list(context, group_id.as_deref()).await,
            DelegateCommand::Read { id } => read(context, &id).await,
            DelegateCommand::Send(args) => args.run(context).await,
        }
    }
}

impl DelegatedTurnArgs {
    fn into_job_spec(self, context: &CommandContext) -> CommandResult<(JobSpec, FollowUntil)> {
        let prompt = self.prompt.read(context)?;
        let until = job::until(context, self.wait)?;
        let spec = TurnSpec { prompt, options: self.options.into(), ..Default::default() };
        let job_spec = turn::job_spec_with_global_options(context, spec, until)?;
        Ok((JobSpec { request_id: self.request_id, ..job_spec }, until))
    }
}

impl DelegateStartArgs {
    async fn run(self, context: &CommandContext) -> CommandResult {
        let allowed = environment::variable(delegation::ALLOW_ABSOLUTE_VARIABLE);
        let (job_spec, until) = self.turn.into_job_spec(context)?;
        let job_spec = job_spec.delegated(delegation::DelegationStart {
            cwd: self.target_cwd,
            allow_absolute_cwd: self.allow_absolute_cwd
                || allowed.is_some_and(|value| delegation::is_yes(&value)),
            title: self.title,
            group_id: self.group_id,
            return_mode: self.return_mode,
            ..Default::default()
        })?;
        turn::submit(context, &job_spec, &context.hosts()?, until).await
    }
}

impl DelegateSendArgs {
    async fn run(self, context: &CommandContext) -> CommandResult {
        let (job_spec, until) = self.turn.into_job_spec(context)?;
        let (jobs, lookup) = look_up(context, &self.id).await?;
        if context.global.dry_run {
            let prompt = one_line(&job_spec.spec.prompt, 400);
            let action = format!("send, if it has {}: {prompt}", self.id);
            return context.dry_run_on_hosts(&lookup.hosts, &action).await;
        }
        let mut without = Vec::new();
        let send = async |fleet| {
            let jobs = JobManager { fleet, ..jobs };
            let sent = jobs.send_to_delegation(lookup, job_spec, until).await?;
            without = sent.without;
            Ok(sent.report)
        };
        let exit = context.run_and_print(turn_text::started(context, until, false), send).await?;
        if !without.is_empty() && context.global.format() == OutputFormat::Text {
            let hosts: IndexSet<_> = without.iter().map(HostName::as_str).collect();
            output::write_stderr(format_args!("No such delegation on {}.", fold_names(hosts)));
        }
        Ok(exit)
    }
}

async fn list(context: &CommandContext, group: Option<&str>) -> CommandResult {
    let show = ResultPresentation::table(listing_table).advice(|report| {
        let is_empty = |listing: &DelegationListing| listing.delegations.is_empty();
        let has_none = report.entries.iter().all(|entry| entry.result().is_some_and(is_empty));
        Vec::from_iter(has_none.then(|| "No delegations.".to_owned()))
    });
    let list = async |fleet: Fleet, hosts: &[_]| Ok(fleet.list_delegations(hosts, group).await);
    context.run_on_hosts("list the delegations", show, list).await
}

async fn read(context: &CommandContext, id: &str) -> CommandResult {
    let (jobs, lookup) = look_up(context, id).await?;
    if context.global.dry_run {
        return context.dry_run_on_hosts(&lookup.hosts, &format!("read the delegation {id}")).await;
    }
    let read = async |fleet| Ok(JobManager { fleet, ..jobs }.read_delegation(lookup).await);
    context.run_and_print(ResultPresentation::each(describe_reading), read).await
}

async fn look_up(
    context: &CommandContext,
    id: &str,
) -> CommandResult<(JobManager, DelegationLookup)> {
    let jobs = context.jobs(context.fleet())?;
    let hosts = context.hosts_without_notice()?;
    let lookup = jobs.look_up_delegation(id, hosts, context.global.chooses_hosts()).await?;
    Ok((jobs, lookup))
}

/// One row for each delegation, oldest first. Hosts whose rows would be equal share one.
fn listing_table(report: &FleetReport<DelegationListing>) -> String {
    let mut rows = IndexMap::<_, (String, Vec<_>)>::new();
    for entry in &report.entries {
        for record in entry.result().cloned().unwrap_or_default().delegations {
            let asked = record.metadata.rest.get("requestedCwd").and_then(|cwd| cwd.as_str());
            let folder = record.workspace_key.as_deref().or(asked).or(record.cwd.as_deref());
            let id = record.metadata.ours.sender.map_or(record.id, |sender| sender.job.to_string());
            let cells = vec![
                TableCell::from(id),
                TableCell::painted(color_status(record.status), &record.status.to_string()),
                folder.unwrap_or_default().into(),
                record.group_id.unwrap_or_default().into(),
                record.title.into(),
            ];
            let (_, hosts) = rows.entry(cells).or_insert((record.created_at, Vec::new()));
            if hosts.last() != Some(&&entry.subject) {
                hosts.push(&entry.subject);
            }
        }
    }
    rows.sort_by(|_, (left, _), _, (right, _)| left.cmp(right));
    let rows = rows.into_iter().map(|(mut cells, (_, hosts))| {
        cells.insert(1, output::subject_names(hosts).into());
        cells
    });
    table::render(&["id", "host", "status", "folder", "group", "title"], rows)
}

fn color_status(state: DelegationStatus) -> Status {
    match state {
        DelegationStatus::Active => Status::Running,
        DelegationStatus::Idle => Status::Queued,
        DelegationStatus::Failed => Status::Failed,
        DelegationStatus::Complete | DelegationStatus::Reported => Status::Ok,
    }
}

fn describe_reading(entry: &ReportEntry<FoundDelegation>) -> EntryText {
    let Some(FoundDelegation::Here(reading)) = entry.result() else {
        let note = if entry.outcome.error.is_none() { "no such delegation" } else { "" };
        return EntryText::stderr(note);
    };
    let record = reading.delegation.clone();
    let stdout = record.answer().unwrap_or_default();
    let mut notes = record.remarks();
    let why = record.metadata.ours.error.map(|fault| fault.message);
    let why = why.or(record.last_status.filter(|status| status == "interrupted"));
    let why = why.map(|why| format!(": {why}")).unwrap_or_default();
    notes.push(format!("{}{why}", record.status));
    EntryText { stdout, stderr: notes.join("\n") }
}
