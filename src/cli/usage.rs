//! `usage`: prints a table of the tokens spent on each host, by day and model.

use indexmap::IndexMap;
use indicatif::HumanCount;

use super::output::table::{self, TableCell};
use super::output::{ResultPresentation, subject_names};
use super::{CommandContext, CommandResult};
use crate::fleet::usage::{self, HostUsage};
use crate::fleet::{Fleet, FleetReport};
use crate::inventory::{HostName, fold_names};
use crate::protocol::TokenUsage;

/// Count the tokens that Codex has spent in each workspace, by model and day
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet -i fleet.toml usage --since 7d")]
pub struct UsageArgs {
    /// Count only from this time: 7d, 12h, today, yesterday, 2026-03-01 or 2026-03-01T09:00
    #[arg(long, value_name = "WHEN")]
    since: Option<String>,
}

impl UsageArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let now = jiff::ZonedDateTime::now();
        let since = self.since.map(|text| usage::parse_since(&text, &now)).transpose()?;
        let count =
            async |fleet: Fleet, hosts: &[_]| Ok(fleet.usage(hosts, since, now.time_zone()).await);
        let show = ResultPresentation::table(rows).advice(notes);
        context.run_on_hosts("count tokens", show, count).await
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
