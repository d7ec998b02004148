//! `usage`: prints a table of the tokens spent on each host, by day and model.

use indexmap::IndexMap;
use indicatif::HumanCount;
use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::output::table::{self, TableCell};
use super::output::{self, OutputFormat, ResultPresentation, subject_names};
use super::{CommandContext, CommandResult};
use crate::fleet::usage::{self, HostUsage};
use crate::fleet::{Fleet, FleetReport, ReportEntry};
use crate::inventory::{HostName, fold_names};
use crate::protocol::{Fault, Outcome, Status, TokenUsage};

/// Count the tokens that Codex has spent in each workspace, by model and day
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  codex-fleet -i fleet.toml usage --since 7d\n  codex-fleet -i fleet.toml usage --since today --watch --timeout 2s"
)]
pub struct UsageArgs {
    /// Count only from this time: 7d, 12h, today, yesterday, 2026-03-01 or 2026-03-01T09:00
    #[arg(long, value_name = "WHEN")]
    since: Option<String>,
    /// Print a line whenever a host's count grows, until Ctrl-C or --timeout, and then the table
    #[arg(long)]
    watch: bool,
}

impl UsageArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let now = jiff::ZonedDateTime::now();
        let since = self.since.map(|text| usage::parse_since(&text, &now)).transpose()?;
        let show = ResultPresentation::table(rows).advice(notes);
        if self.watch && !context.global.dry_run {
            let report = watch(context, since, now.time_zone()).await?;
            return context.run_and_print(show, async |fleet| Ok(fleet.replay(report).await)).await;
        }
        let count =
            async |fleet: Fleet, hosts: &[_]| Ok(fleet.usage(hosts, since, now.time_zone()).await);
        context.run_on_hosts("count tokens", show, count).await
    }
}

/// Prints each change of a host's count, and returns the last counts.
async fn watch(
    context: &CommandContext,
    since: Option<Timestamp>,
    zone: &TimeZone,
) -> CommandResult<FleetReport<HostUsage>> {
    let hosts = context.hosts()?;
    let fleet = context.fleet();
    let mut shown = vec![Outcome::from(Status::Running); hosts.len()];
    let show = |report: &FleetReport<HostUsage>| {
        for (entry, shown) in report.entries.iter().zip(&mut shown) {
            if entry.outcome != *shown {
                print_change(context, entry, shown);
                shown.clone_from(&entry.outcome);
            }
        }
        if !output::is_stdout_open() {
            fleet.cancel.cancel();
        }
    };
    Ok(fleet.watch_usage(&hosts, since, zone, show).await)
}

fn print_change(
    context: &CommandContext,
    entry: &ReportEntry<HostUsage>,
    before: &Outcome<HostUsage>,
) {
    let total = |outcome: &Outcome<HostUsage>| Some(outcome.result.as_ref()?.usage.total_tokens);
    let host = &entry.subject.host;
    match (context.global.format(), &entry.outcome.error, total(&entry.outcome)) {
        (OutputFormat::Jsonl, ..) => output::print_event("usage", entry),
        (_, Some(fault), _) => {
            let fault = Fault { message: format!("{host}: {fault}"), ..fault.clone() };
            output::print_warning(&fault, &context.hint_context());
        }
        (OutputFormat::Text, _, Some(now)) => {
            let time = jiff::ZonedDateTime::now().strftime("%T").to_string();
            let added = total(before).and_then(|before| now.checked_sub(before));
            let added = added.map(|added| format!(" (+{})", HumanCount(added))).unwrap_or_default();
            output::write_stdout(format!("{time}  {host}  {} tokens{added}\n", HumanCount(now)));
        }
        _ => {}
    }
}

fn rows(report: &FleetReport<HostUsage>) -> String {
    let mut rows = Vec::new();
    let mut total = TokenUsage::default();
    for (subject, HostUsage { usage, days, .. }) in report.results() {
        total = total.plus(*usage);
        let host = subject.host.as_str();
        for daily in days {
            rows.push(row([host, &daily.day.to_string(), &daily.model], daily.usage));
        }
    }
    if rows.len() > 1 {
        rows.push(row(["all", "", ""], total));
    }
    let headings = ["host", "day", "model", "input", "cached", "output", "reasoning", "total"];
    table::render(&headings, rows)
}

fn row(labels: [&str; 3], usage: TokenUsage) -> Vec<TableCell> {
    let counts = [
        usage.input_tokens,
        usage.cached_input_tokens,
        usage.output_tokens,
        usage.reasoning_output_tokens,
        usage.total_tokens,
    ];
    let counts = counts.map(|count| HumanCount(count).to_string().into());
    labels.map(TableCell::from).into_iter().chain(counts).collect()
}

/// Explains why a host has no rows, or fewer than expected.
fn notes(report: &FleetReport<HostUsage>) -> Vec<String> {
    let mut notes = IndexMap::<_, Vec<_>>::new();
    for (subject, usage) in report.results() {
        let others = fold_names(usage.counted_under.iter().map(HostName::as_str));
        let note = match (others.is_empty(), usage.days.is_empty()) {
            (false, _) => format!("sessions shared with {others} are counted there"),
            (true, true) => "no tokens spent".to_owned(),
            (true, false) => continue,
        };
        notes.entry(note).or_default().push(subject);
    }
    notes.into_iter().map(|(note, hosts)| format!("{}: {note}", subject_names(hosts))).collect()
}
