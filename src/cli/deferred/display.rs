//! Turns each host's reply to a `deferred` command into the text that the user sees.

use indexmap::IndexMap;
use jiff::tz::TimeZone;

use crate::cli::output::table::{self, TableCell};
use crate::cli::output::{EntryText, ResultPresentation};
use crate::fleet::deferred::{QueueReport, QueueResult};
use crate::ops::deferred::CanceledIntent;
use crate::protocol::deferred::{
    CreatedIntent, DeferredRun, Intent, IntentBatch, IntentStatus, PackedRun, PruneReply,
    RunDueReply, parse_time,
};
use crate::protocol::{Outcome, Status};
use crate::text::{one_line, pluralize};

pub type QueuePresentation<T> = ResultPresentation<QueueResult<T>>;

/// `due` is the time that the user asked for. An intent that already existed shows its own.
pub fn created(due: String) -> QueuePresentation<CreatedIntent> {
    each(move |_, created: &CreatedIntent| {
        let CreatedIntent { intent: Intent { run_at, .. }, existed, notes, job, others, .. } =
            created;
        let job = job.as_ref().map(|job| format!(", job {job}")).unwrap_or_default();
        let describe = |CreatedIntent { intent, existed, .. }: &CreatedIntent| match existed {
            true => format!("{} was there already, and is {}", intent.id, intent.status),
            false => format!("created {}{job}", intent.id),
        };
        let lines: Vec<_> = std::iter::once(created).chain(others).map(describe).collect();
        let stdout = lines.join("\n");
        let due = if *existed { local_time(run_at) } else { due.clone() };
        let stderr = notes.iter().fold(format!("due {due}"), |all, note| all + "\n" + note);
        EntryText { stdout, stderr }
    })
}

pub fn canceled() -> QueuePresentation<CanceledIntent> {
    each(|_, CanceledIntent { intent }| EntryText::stdout(format!("canceled {}", intent.id)))
}

/// One row for each intent and status, with the hosts that share them.
pub fn list() -> QueuePresentation<IntentBatch<Intent>> {
    let table = |report: &QueueReport<IntentBatch<Intent>>| {
        let mut rows = IndexMap::<_, (&String, Vec<_>)>::new();
        for (subject, result) in report.results() {
            for intent in result.reply.iter().flat_map(|batch| &batch.intents) {
                let key = (intent.id.clone(), intent.status.to_string(), intent.title());
                rows.entry(key).or_insert_with(|| (&intent.run_at, Vec::new())).1.push(subject);
            }
        }
        rows.sort_by(|_, (left, _), _, (right, _)| left.cmp(right));
        let rows = rows.into_iter().map(|((id, status, title), (due, hosts))| {
            let title = one_line(&title, 60).into();
            vec![id.into(), TableCell::hosts(hosts), status.into(), local_time(due).into(), title]
        });
        table::render(&["id", "host", "status", "due", "prompt"], rows)
    };
    let note = |batch: &IntentBatch<_>| if batch.intents.is_empty() { "no intents" } else { "" };
    each(move |_, batch| EntryText::stderr(note(batch))).and_table(table)
}

pub fn read() -> QueuePresentation<DeferredRun> {
    each(|_, run: &DeferredRun| {
        let intent = &run.intent;
        let due = format!("\ndue: {}", local_time(&intent.run_at));
        let label = if intent.kind() == "turn" { "prompt" } else { "target" };
        let head = format!("{} {}{due}\n{label}: {}", intent.id, intent.status, intent.title());
        let stdout =
            [head, describe_result(run), describe_changes(run)].join("\n").trim_end().to_owned();
        EntryText { stdout, stderr: run.remarks().join("\n") }
    })
}

/// The body has no host-specific text, so that equal answers are printed once.
pub fn pull() -> QueuePresentation<DeferredRun> {
    each(|_, run: &DeferredRun| {
        let stdout = match run.intent.status {
            IntentStatus::Completed => describe_result(run),
            IntentStatus::Pending => format!("pending, due {}", local_time(&run.intent.run_at)),
            status => format!("{status}\n{}", describe_result(run)),
        };
        EntryText { stdout, stderr: run.remarks().join("\n") }
    })
}

/// A host that shares its queue can still have results that an earlier collect did not deliver.
pub fn collected() -> QueuePresentation<IntentBatch<PackedRun>> {
    ResultPresentation::each_result(|result: &QueueResult<IntentBatch<PackedRun>>| {
        let Some(batch) = &result.reply else { return EntryText::default() };
        let without_runs = match &result.shared_with {
            Some(first) => shared_note(first),
            None if batch.rest.get("busy").is_some_and(|busy| *busy == true) => {
                EntryText::stderr("another collect is delivering this cursor's results")
            }
            None => EntryText::stderr(if batch.intents.is_empty() { "nothing new" } else { "" }),
        };
        EntryText {
            stdout: describe_runs(batch.intents.iter().map(PackedRun::unpack)),
            ..without_runs
        }
    })
}

pub fn executed() -> QueuePresentation<RunDueReply> {
    each(|outcome, RunDueReply { executions, started, held, .. }| {
        let is_idle = executions.is_empty() && started.is_empty() && held.is_empty();
        let goes_on = started.iter().filter(|_| outcome.status == Status::Running);
        let notes = (held.iter().map(|held| format!("{} was not run: {}", held.id, held.reason)))
            .chain(goes_on.map(|id| format!("{id} goes on; `deferred collect` brings its result")))
            .chain((is_idle && outcome.error.is_none()).then(|| "nothing is due".to_owned()));
        let runs = executions.iter().cloned().map(DeferredRun::from);
        EntryText { stdout: describe_runs(runs), stderr: notes.collect::<Vec<_>>().join("\n") }
    })
}

pub fn pruned() -> QueuePresentation<PruneReply> {
    each(|_, PruneReply { dry_run, pruned, spared, kept_jobs, .. }| {
        let verb = if *dry_run { "would prune" } else { "pruned" };
        let kept = pluralize(spared.len(), "result");
        let note =
            format!("spared {kept} for a cursor that has yet to collect; see --cursor and --force");
        let jobs = kept_jobs.iter().map(|job| {
            format!("kept the job {job}, which has a reply or unsaved work; `job prune` removes it")
        });
        let notes: Vec<_> = (!spared.is_empty()).then_some(note).into_iter().chain(jobs).collect();
        EntryText {
            stdout: format!("{verb} {}", pluralize(*pruned, "result")),
            stderr: notes.join("\n"),
        }
    })
}

fn each<T>(
    describe: impl Fn(&Outcome<QueueResult<T>>, &T) -> EntryText + Send + 'static,
) -> QueuePresentation<T> {
    ResultPresentation::each(move |entry| match entry.result() {
        Some(QueueResult { shared_with: Some(first), .. }) => shared_note(first),
        Some(QueueResult { reply: Some(reply), .. }) => describe(&entry.outcome, reply),
        _ => EntryText::default(),
    })
}

fn shared_note(first: &crate::inventory::HostName) -> EntryText {
    EntryText::stderr(format!("shares its queue with {first}"))
}

fn describe_runs(runs: impl Iterator<Item = DeferredRun>) -> String {
    let mut text = String::new();
    for run in runs {
        let Intent { id, status, .. } = &run.intent;
        text += &format!("{} {status}: {}\n", one_line(id, 200), one_line(&run.intent.title(), 60));
        for part in [describe_result(&run), run.remarks().join("\n"), describe_changes(&run)] {
            part.lines().for_each(|line| text.extend(["  ", line, "\n"]));
        }
    }
    text
}

fn describe_result(run: &DeferredRun) -> String {
    let other = run.output().filter(|output| !output.is_null() && run.intent.error.is_none());
    let parts = [
        run.answer().or_else(|| other.map(|output| format!("{output:#}"))),
        run.intent.error.as_ref().map(|error| format!("error: {error}")),
        run.hint.as_ref().map(|hint| format!("hint: {hint}")),
    ];
    parts.into_iter().flatten().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
}

fn describe_changes(run: &DeferredRun) -> String {
    let changes = run.outcome().and_then(|outcome| outcome.result?.changes);
    match run.job().filter(|_| changes.is_some_and(|changes| !changes.files.is_empty())) {
        Some(job) => format!("changed files: `codex-fleet job diff {}`", one_line(&job, 40)),
        None => String::new(),
    }
}

fn local_time(time: &str) -> String {
    let zone = TimeZone::system();
    let Some(parsed) = parse_time(time, &zone) else { return time.to_owned() };
    parsed.to_zoned_datetime(zone).strftime("%Y-%m-%d %H:%M %Z").to_string()
}
