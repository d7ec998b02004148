//! `preflight`: prints a table of each host's checks, and below it the warnings with their hints.

use std::fmt::Write;

use console::style;
use indexmap::IndexMap;

use super::output::table::{self, TableCell};
use super::output::{ResultPresentation, subject_names};
use super::{CommandContext, CommandResult};
use crate::fleet::{Fleet, FleetReport, ReportEntry};
use crate::ops::preflight::{CHECK_NAMES, CheckStatus, PreflightCheck, PreflightResult};
use crate::protocol::Status;
use crate::text::printable;
use crate::transport::ssh::THROUGH_SSH;

/// Check that each host is ready for a turn; calls no model and changes nothing
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet -i fleet.toml -H all preflight")]
pub struct PreflightArgs {}

// `remote preflight` is the spelling that codex-toys uses.
#[derive(clap::Subcommand)]
pub enum RemoteCommand {
    Preflight(PreflightArgs),
}

impl PreflightArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let tables = |report: &_| grid(report) + &ssh_fallbacks(report) + &other_findings(report);
        let check = async |fleet: Fleet, hosts: &[_]| Ok(fleet.preflight(hosts).await);
        context.run_on_hosts("run preflight", ResultPresentation::table(tables), check).await
    }
}

fn checks(entry: &ReportEntry<PreflightResult>) -> &[PreflightCheck] {
    entry.result().map_or(&[], |preflight| &preflight.checks)
}

/// For one host, a row for each check. For several, a row for each host and a column for each check.
fn grid(report: &FleetReport<PreflightResult>) -> String {
    if let [entry] = &report.entries[..] {
        let row = |check: &PreflightCheck| {
            let detail = check.detail.lines().next().unwrap_or_default();
            vec![check.name.as_str().into(), status_cell(check, "ok"), detail.into()]
        };
        return table::render(&["check", "status", "detail"], checks(entry).iter().map(row));
    }
    let all_checks = || report.entries.iter().flat_map(|entry| checks(entry));
    let was_run = |name: &&str| all_checks().any(|check| check.name == *name);
    let columns: Vec<_> = CHECK_NAMES.iter().copied().filter(was_run).collect();
    table::by_host(report, &columns, |entry| {
        let cell = |name: &&str| {
            let Some(check) = checks(entry).iter().find(|check| check.name == *name) else {
                return TableCell::from("");
            };
            let is_versioned = ["node", "codex", "toybox"].contains(name);
            let version = check.detail.split_once(" at ").or(check.detail.split_once(';'));
            status_cell(check, version.filter(|_| is_versioned).map_or("ok", |(number, _)| number))
        };
        Some(columns.iter().map(cell).collect())
    })
}

fn status_cell(check: &PreflightCheck, text_if_ok: &str) -> TableCell {
    match check.status {
        CheckStatus::Ok => TableCell::painted(Status::Ok, text_if_ok),
        CheckStatus::Warning => TableCell::painted(Status::Unknown, "warning"),
        CheckStatus::Failed => TableCell::painted(Status::Failed, "FAILED"),
    }
}

/// Says which hosts go through the system's `ssh`, and why. The grid of several has no room for it.
fn ssh_fallbacks(report: &FleetReport<PreflightResult>) -> String {
    let mut hosts_by_reason = IndexMap::<_, Vec<_>>::new();
    for entry in report.entries.iter().filter(|_| report.entries.len() > 1) {
        for check in checks(entry).iter().filter(|check| check.status == CheckStatus::Ok) {
            if let Some((_, reason)) = check.detail.split_once(THROUGH_SSH) {
                hosts_by_reason.entry(printable(reason)).or_default().push(&entry.subject);
            }
        }
    }
    let line = |(reason, hosts)| {
        format!("{}: {THROUGH_SSH}{reason}\n", style(subject_names(hosts)).bold())
    };
    hosts_by_reason.into_iter().map(line).collect()
}

/// The warnings and failures, except each host's first failure, which is printed as its error.
fn other_findings(report: &FleetReport<PreflightResult>) -> String {
    let mut hosts_by_finding = IndexMap::<_, Vec<_>>::new();
    for entry in &report.entries {
        let error = entry.outcome.error.as_ref().map(|fault| &fault.message);
        for PreflightCheck { name, status, detail, hint } in checks(entry) {
            if *status != CheckStatus::Ok && Some(detail) != error {
                hosts_by_finding.entry((name, detail, hint)).or_default().push(&entry.subject);
            }
        }
    }
    let mut text = String::new();
    for ((name, detail, hint), hosts) in hosts_by_finding {
        let detail = printable(detail).replace('\n', "\n  ");
        let hint = printable(&hint.clone().unwrap_or_default().to_string());
        let _ = writeln!(text, "{}: {name}: {detail}", style(subject_names(hosts)).bold());
        let _ = writeln!(text, "{} {hint}", style("hint:").cyan().bold());
    }
    text
}
