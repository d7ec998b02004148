//! The `delegate` commands. `start` and `send` run as jobs; `list` and `read` ask the hosts.

use super::input::{PromptArgs, TurnOptionArgs};
use super::job::{self, turn_text};
use super::output::table::{self, TableCell};
use super::output::{self, EntryText, OutputFormat, ResultPresentation};
use super::{CommandContext, CommandError, CommandExit, environment, turn};
use crate::fleet::job::{DelegationLookup, FollowUntil, FoundDelegation, JobManager, JobSpec};
use crate::fleet::{FleetReport, ReportEntry, ReportSubject};
use crate::inventory::HostName;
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
    #[command(alias = "ls")]
    List(DelegateListArgs),
    Read(DelegateReadArgs),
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

/// List each host's delegations
#[derive(clap::Args, Default)]
#[command(after_help = "Example:\n  codex-fleet -i fleet.toml delegate list")]
struct DelegateListArgs {
    /// Only the delegations of this group
    #[arg(long, value_name = "ID")]
    group_id: Option<String>,
}

/// Show a delegation's status on each host, and its last answer
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet delegate read k7f3q2")]
struct DelegateReadArgs {
    /// The id of its job, `last`, or its id or thread on one host
    id: String,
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
    /// A request id: repeating the command with the same id attaches to the first run
    #[arg(long, value_name = "ID")]
    request_id: Option<RequestId>,
    #[command(flatten)]
    options: TurnOptionArgs,
}

impl DelegateArgs {
    pub async fn run(self, context: &CommandContext) -> Result<CommandExit, CommandError> {
        match self.command.unwrap_or(DelegateCommand::List(DelegateListArgs::default())) {
            DelegateCommand::Start(args) => args.run(context).await,
            DelegateCommand::List(args) => args.run(context).await,
            DelegateCommand::Read(args) => args.run(context).await,
            DelegateCommand::Send(args) => args.run(context).await,
        }
    }
}

impl DelegatedTurnArgs {
    fn order(self, context: &CommandContext) -> Result<(JobSpec, FollowUntil), CommandError> {
        let prompt = self.prompt.read(context)?;
        let until = job::until(context, self.wait)?;
        let spec = TurnSpec { prompt, options: self.options.into(), ..Default::default() };
        Ok((
            JobSpec { request_id: self.request_id, ..turn::job_spec_for(context, spec, until)? },
            until,
        ))
    }
}

impl DelegateStartArgs {
    async fn run(self, context: &CommandContext) -> Result<CommandExit, CommandError> {
        let allowed = environment::variable(delegation::ALLOW_ABSOLUTE_VARIABLE);
        let (order, until) = self.turn.order(context)?;
        let order = order.delegated(delegation::DelegationStart {
            cwd: self.target_cwd,
            allow_absolute_cwd: self.allow_absolute_cwd
                || allowed.is_some_and(|value| delegation::is_yes(&value)),
            title: self.title,
            group_id: self.group_id,
            return_mode: self.return_mode,
            ..Default::default()
        })?;
        turn::submit(context, &order, &context.hosts()?, until).await
    }
}

impl DelegateListArgs {
    async fn run(self, context: &CommandContext) -> Result<CommandExit, CommandError> {
        let hosts = context.hosts()?;
        if context.global.dry_run {
            let plan =
                hosts.iter().map(|host| (subject(&host.name), "list the delegations".to_owned()));
            return context.dry_run(plan).await;
        }
        let group = self.group_id.as_deref();
        let list =
            async |fleet: crate::fleet::Fleet| Ok(fleet.list_delegations(&hosts, group).await);
        context
            .run_and_print(ResultPresentation::table(listing_table).advice(say_if_empty), list)
            .await
    }
}

impl DelegateReadArgs {
    async fn run(self, context: &CommandContext) -> Result<CommandExit, CommandError> {
        let (jobs, selection) = select_hosts(context, &self.id).await?;
        if context.global.dry_run {
            return dry_run(context, &selection, format!("read the delegation {}", self.id)).await;
        }
        let read = async |fleet| Ok(JobManager { fleet, ..jobs }.read_delegation(selection).await);
        context.run_and_print(ResultPresentation::each(describe_reading), read).await
    }
}

impl DelegateSendArgs {
    async fn run(self, context: &CommandContext) -> Result<CommandExit, CommandError> {
        let (order, until) = self.turn.order(context)?;
        let (jobs, selection) = select_hosts(context, &self.id).await?;
        if context.global.dry_run {
            let prompt = one_line(&order.spec.prompt, 400);
            return dry_run(context, &selection, format!("send, if it has {}: {prompt}", self.id))
                .await;
        }
        let mut without = Vec::new();
        let send = async |fleet| {
            let sent =
                JobManager { fleet, ..jobs }.send_to_delegation(selection, order, until).await?;
            without.extend(sent.without.iter().map(subject));
            Ok(sent.report)
        };
        let exit = context.run_and_print(turn_text::started(context, until, false), send).await?;
        if !without.is_empty() && context.global.format() == OutputFormat::Text {
            output::write_stderr(format_args!(
                "No such delegation on {}.",
                output::subject_names(&without)
            ));
        }
        Ok(exit)
    }
}

fn say_if_empty(report: &FleetReport<DelegationListing>) -> Vec<String> {
    let is_empty = |listing: &DelegationListing| listing.delegations.is_empty();
    let has_none = report.entries.iter().all(|entry| entry.result().is_some_and(is_empty));
    Vec::from_iter(has_none.then(|| "No delegations.".to_owned()))
}

async fn select_hosts(
    context: &CommandContext,
    id: &str,
) -> Result<(JobManager, DelegationLookup), CommandError> {
    let jobs = context.jobs(context.fleet())?;
    let hosts = context.hosts_without_notice()?;
    let selection = jobs.look_up_delegation(id, hosts, context.global.chooses_hosts()).await?;
    Ok((jobs, selection))
}

async fn dry_run(
    context: &CommandContext,
    selection: &DelegationLookup,
    what: String,
) -> Result<CommandExit, CommandError> {
    context.dry_run(selection.hosts.iter().map(|host| (subject(&host.name), what.clone()))).await
}

fn subject(host: &HostName) -> ReportSubject {
    ReportSubject { host: host.clone(), task: None }
}

/// One row for each delegation, oldest first. Hosts whose rows would be equal share one.
fn listing_table(report: &FleetReport<DelegationListing>) -> String {
    let mut rows = indexmap::IndexMap::<_, (String, Vec<_>)>::new();
    for entry in &report.entries {
        for record in entry.result().cloned().unwrap_or_default().delegations {
            let asked = record.metadata.rest.get("requestedCwd").and_then(|cwd| cwd.as_str());
            let folder = record.workspace_key.as_deref().or(asked).or(record.cwd.as_deref());
            let cells = vec![
                TableCell::from(
                    record.metadata.ours.sender.map_or(record.id, |sender| sender.job.to_string()),
                ),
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
        let stderr = if entry.outcome.error.is_none() { "no such delegation" } else { "" };
        return EntryText { stdout: String::new(), stderr: stderr.to_owned() };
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
