//! `job list`: prints the journal's jobs, after asking the selected hosts for jobs that it lacks.

use jiff::Timestamp;

use super::StatusFilter;
use crate::cli::output::table::{self, TableCell};
use crate::cli::output::{self, OutputFormat};
use crate::cli::{CommandContext, CommandExit, CommandResult};
use crate::fleet::ReportEntry;
use crate::fleet::job::AdoptedJobs;
use crate::inventory::fold_names;
use crate::journal::{Job, JobSummary};
use crate::protocol::{Fault, Status};
use crate::text::{one_line, printable};

/// List jobs with their last known status; with hosts selected, also ask those hosts for jobs that other machines started
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  codex-fleet job list\n  codex-fleet job list --search serde\n  codex-fleet -i fleet.toml -H all job list"
)]
#[command(mut_arg("status", |status| status.help("Only the jobs that have a task with this status")))]
pub struct JobListArgs {
    /// The most jobs to list, newest first; 0 lists all
    #[arg(long, value_name = "N", default_value = "50")]
    limit: usize,
    /// Only the jobs that have this text in their title, prompts, task names or answers, in any case
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
    #[command(flatten)]
    status: StatusFilter,
}

#[derive(serde::Serialize)]
struct JobListDocument<'a> {
    ok: bool,
    jobs: &'a [JobSummary],
    results: &'a [std::sync::Arc<ReportEntry<AdoptedJobs>>],
}

impl JobListArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let jobs = context.jobs(context.fleet())?;
        let mut asked = Vec::new();
        if context.global.chooses_hosts() && !context.global.dry_run {
            asked = jobs.adopt(&context.hosts()?, context.inventory_path()?).await.entries;
        }
        let hosts: std::collections::HashSet<_> =
            asked.iter().map(|entry| entry.subject.host.as_str()).collect();
        let limit = Some(self.limit).filter(|limit| *limit > 0).unwrap_or(usize::MAX);
        let is_wanted = |job: &JobSummary| {
            (!self.status.is_given()
                || job.statuses.keys().any(|status| self.status.takes(*status)))
                && (hosts.is_empty() || job.hosts.iter().any(|host| hosts.contains(host.as_str())))
        };
        let text = self.search.as_deref().unwrap_or_default();
        let mut listed =
            jobs.journal.jobs_matching(text, is_wanted, limit.saturating_add(1)).await?;
        let has_more = listed.len() > limit;
        listed.truncate(limit);

        match context.global.format() {
            OutputFormat::Json => {
                output::print_json(&JobListDocument { ok: true, jobs: &listed, results: &asked })
            }
            OutputFormat::Jsonl => listed.iter().for_each(output::print_json_line),
            OutputFormat::Text => output::write_stdout(table::render(
                &["job", "started", "last seen", "hosts", "prompt"],
                listed.iter().map(row),
            )),
        }
        for entry in &asked {
            let unreadable = entry.result().into_iter().flat_map(|found| &found.unreadable);
            for fault in entry.outcome.error.iter().chain(unreadable) {
                let message = format!("{}: {fault}", entry.subject);
                output::print_warning(&Fault { message, ..fault.clone() }, &context.hint_context());
            }
        }
        if context.global.format() == OutputFormat::Text && listed.is_empty() {
            output::write_stderr(match self.status.is_given() {
                _ if self.search.is_some() => "No job matches the search.",
                true => "No job was last seen with a task of that status.",
                false => "No jobs yet; `codex-fleet turn run` starts one.",
            });
        } else if has_more {
            output::print_hint("there are older jobs; --limit 0 lists them all");
        }
        Ok(CommandExit::Ok)
    }
}

fn row(summary: &JobSummary) -> Vec<TableCell> {
    let counts: Vec<_> =
        summary.statuses.iter().map(|(status, count)| format!("{count} {status}")).collect();
    // The cell has one colour: that of the status which comes last in the order of `Status`.
    let last_status = summary.statuses.keys().last().copied().unwrap_or(Status::Ok);
    let hosts = one_line(&fold_names(summary.hosts.iter().map(String::as_str)), 30);
    let job = &summary.job;
    vec![
        TableCell::from(&*job.id),
        ago(job.created_at).into(),
        TableCell::painted(last_status, &counts.join(", ")),
        hosts.into(),
        one_line(&job.title, 50).into(),
    ]
}

/// Says on stderr which job a command acts on.
pub(super) fn announce(Job { id, title, created_at, .. }: &Job) {
    output::write_stderr(printable(&format!("job {id}, started {}: {title}", ago(*created_at))));
}

fn ago(time: Timestamp) -> String {
    match Timestamp::now().duration_since(time).as_secs() {
        seconds @ ..60 => format!("{}s ago", seconds.max(0)),
        seconds @ ..3600 => format!("{}m ago", seconds / 60),
        seconds @ ..172_800 => format!("{}h ago", seconds / 3600),
        seconds => format!("{}d ago", seconds / 86_400),
    }
}
