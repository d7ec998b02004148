//! `hosts trust`: shows the keys of new hosts, asks the user to confirm them, and reports what was
//! added to known_hosts.

use std::collections::HashSet;
use std::path::PathBuf;

use indexmap::IndexMap;

use crate::cli::output::table::{self, TableCell};
use crate::cli::output::{self, ResultPresentation};
use crate::cli::{CommandContext, CommandResult};
use crate::fleet::trust::{HostTrust, KeyProposal, ScannedKey};
use crate::fleet::{Fleet, FleetReport};
use crate::inventory::{HostName, fold_names};
use crate::protocol::Status;
use crate::text::pluralize;
use crate::transport::ssh::{AnswerEcho, QuestionAsker};

/// Show the fingerprints of new hosts, and add their keys to known_hosts
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet -i fleet.toml hosts trust")]
pub struct HostsTrustArgs {
    /// Add new keys without asking; a changed key is still refused
    #[arg(short, long)]
    yes: bool,
}

impl HostsTrustArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let is_asked = !self.yes && context.screen.can_ask();
        // When we ask, the table is printed with the question, so the report leaves it out.
        let show = ResultPresentation::table(move |report| {
            if is_asked { String::new() } else { key_table(&keys(report)) }
        });
        let confirm =
            async |keys: &[KeyProposal]| self.yes || (is_asked && ask(context, keys).await);
        let trust = async |fleet: Fleet, hosts: &[_]| Ok(fleet.trust(hosts, confirm).await);
        context.run_on_hosts("look at its key", show.advice(summary), trust).await
    }
}

async fn ask(context: &CommandContext, keys: &[KeyProposal]) -> bool {
    output::write_stderr(key_table(keys).trim_end());
    let question = format!("Trust {}? [y/N] ", pluralize(keys.len(), "new key"));
    // A yes that was typed before the fingerprints were shown must not count.
    context.screen.discard_typed();
    let screen = context.screen.clone();
    let answer = tokio::task::spawn_blocking(move || screen.ask(&question, AnswerEcho::Shown));
    answer.await.ok().flatten().is_some_and(|answer| output::is_yes(&answer))
}

fn key_table(keys: &[KeyProposal]) -> String {
    let has_notes = keys.iter().any(|(key, _)| key.bad_certificate.is_some());
    let columns = ..4 + usize::from(has_notes);
    let row = |(key, hosts): &KeyProposal| {
        let hosts = fold_names(hosts.iter().map(HostName::as_str));
        let whose = match &key.jump_host {
            Some(name) => format!("{name}, jump host of {hosts}"),
            None => hosts,
        };
        let note = key.bad_certificate.as_deref().unwrap_or_default();
        let cells = [&*whose, &key.name, &key.algorithm, &key.fingerprint, note];
        cells[columns].iter().map(TableCell::from).collect()
    };
    let headings = ["host", "known as", "type", "fingerprint", "certificate"];
    table::render(&headings[columns], keys.iter().map(row))
}

fn keys(report: &FleetReport<HostTrust>) -> Vec<KeyProposal> {
    let mut keys = IndexMap::<ScannedKey, Vec<_>>::new();
    for (subject, trust) in report.results() {
        for key in &trust.keys {
            keys.entry(key.clone()).or_default().push(subject.host.clone());
        }
    }
    keys.into_iter().collect()
}

fn summary(report: &FleetReport<HostTrust>) -> Vec<String> {
    let keys = keys(report);
    if keys.is_empty() && report.entries.iter().all(|entry| entry.outcome.status == Status::Ok) {
        return vec!["No new keys.".to_owned()];
    }
    let mut added = IndexMap::<_, HashSet<_>>::new();
    for (key, _) in keys.into_iter().filter(|(key, _)| key.added) {
        added.entry(key.file.unwrap_or_default()).or_default().insert(key.name);
    }
    let line = |(file, names): (PathBuf, HashSet<_>)| {
        format!("Added {} to {}.", pluralize(names.len(), "key"), file.display())
    };
    added.into_iter().map(line).collect()
}
