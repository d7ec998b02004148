//! `preflight`.

use std::fmt::Write;

use console::style;
use indexmap::IndexMap;

use super::output::table::{self, Cell};
use super::output::{Show, names};
use super::{Context, Error, Exit};
use crate::fleet::{CALL_TIMEOUT, Entry, Report};
use crate::ops::preflight::{CHECKS, Check, Preflight, Verdict, preflight};
use crate::protocol::Status;
use crate::text::printable;
use crate::transport::ssh::THROUGH_SSH;

/// Check that each host is ready for a turn; calls no model and changes nothing
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet -i fleet.toml -H all preflight")]
pub struct Args {}

#[derive(clap::Subcommand)]
pub enum Remote {
    Preflight(Args),
}

impl Args {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        let show =
            Show::table(|report| grid(report) + &fallbacks(report) + &other_findings(report));
        context
            .fan_out("run preflight", CALL_TIMEOUT, show, async |visit| {
                Ok(preflight(&visit.site, &visit.host).await)
            })
            .await
    }
}

fn checks(entry: &Entry<Preflight>) -> Vec<Check> {
    entry.result().map(|preflight| preflight.checks.clone()).unwrap_or_default()
}

/// One host gets a line for each check. Several get a column for each.
fn grid(report: &Report<Preflight>) -> String {
    if let [entry] = &report.entries[..] {
        let row = |check: Check| {
            vec![
                check.name.as_str().into(),
                mark(&check, "ok"),
                check.detail.lines().next().unwrap_or_default().into(),
            ]
        };
        return table::render(&["check", "status", "detail"], checks(entry).into_iter().map(row));
    }
    let made: std::collections::HashSet<_> =
        report.entries.iter().flat_map(|entry| checks(entry)).map(|it| it.name).collect();
    let columns: Vec<_> = CHECKS.into_iter().filter(|name| made.contains(*name)).collect();
    table::by_host(report, &columns, |entry| {
        let checks = checks(entry);
        let cell = |name: &&str| {
            let Some(check) = checks.iter().find(|check| check.name == *name) else {
                return Cell::from("");
            };
            let is_versioned = ["node", "codex", "toybox"].contains(name);
            let version = check
                .detail
                .split_once(" at ")
                .or(check.detail.split_once(';'))
                .filter(|_| is_versioned);
            mark(check, version.map_or("ok", |(version, _)| version))
        };
        Some(columns.iter().map(cell).collect())
    })
}

fn mark(check: &Check, good: &str) -> Cell {
    match check.status {
        Verdict::Ok => Cell::painted(Status::Ok, good),
        Verdict::Warning => Cell::painted(Status::Unknown, "warning"),
        Verdict::Failed => Cell::painted(Status::Failed, "FAILED"),
    }
}

/// The grid of several hosts has no room to say which go through the system's `ssh`, and why.
fn fallbacks(report: &Report<Preflight>) -> String {
    let mut hosts_by_reason = IndexMap::<_, Vec<_>>::new();
    for entry in report.entries.iter().filter(|_| report.entries.len() > 1) {
        for check in checks(entry).iter().filter(|check| check.status == Verdict::Ok) {
            if let Some((_, reason)) = check.detail.split_once(THROUGH_SSH) {
                hosts_by_reason.entry(printable(reason)).or_default().push(&entry.subject);
            }
        }
    }
    let line = |(reason, hosts)| format!("{}: {THROUGH_SSH}{reason}\n", style(names(hosts)).bold());
    hosts_by_reason.into_iter().map(line).collect()
}

/// Each host's first failure is its error. This has the rest.
fn other_findings(report: &Report<Preflight>) -> String {
    let mut findings = IndexMap::<_, Vec<_>>::new();
    for entry in &report.entries {
        let error = entry.outcome.error.as_ref().map(|fault| &fault.message);
        for check in checks(entry)
            .into_iter()
            .filter(|it| it.status != Verdict::Ok && Some(&it.detail) != error)
        {
            findings
                .entry((check.name, check.detail, check.hint))
                .or_default()
                .push(&entry.subject);
        }
    }
    let mut text = String::new();
    for ((name, detail, hint), subjects) in findings {
        let _ = writeln!(
            text,
            "{}: {name}: {}",
            style(names(subjects)).bold(),
            printable(&detail).replace('\n', "\n  ")
        );
        let _ = writeln!(
            text,
            "{} {}",
            style("hint:").cyan().bold(),
            printable(&hint.unwrap_or_default().to_string())
        );
    }
    text
}
