//! Words for the queue's replies.

use indexmap::IndexMap;
use jiff::tz::TimeZone;
use serde::Deserialize;
use serde_json::Value;

use crate::cli::output::table::{self, Cell};
use crate::cli::output::{Show, Shown};
use crate::fleet::{Entry, Report};
use crate::protocol::Status;
use crate::protocol::deferred::{Batch, Executions, Intent, Pruned, Run, State, instant};
use crate::text::{count, one_line};

/// One that was there already keeps its own time, and not `due`.
pub fn created(due: String) -> Show {
    each(move |entry, result| {
        let Intent { id, status, run_at, .. } = Intent::deserialize(&result["intent"]).ok()?;
        let (body, due) = match result["existed"] == true {
            true => (format!("{id} was there already, and is {status}"), local(&run_at)),
            false => (format!("created {id}"), due.clone()),
        };
        let notes = result["notes"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let note = notes.fold(format!("due {due}"), |all, note| all + "\n" + note);
        (entry.outcome.status == Status::Ok).then_some(Shown { body, note })
    })
}

pub fn canceled() -> Show {
    each(|_, result| Some(Shown::body(format!("canceled {}", result["intent"]["id"].as_str()?))))
}

/// A row for each intent, with the hosts on which it stands alike.
pub fn list() -> Show {
    let table = |report: &Report| {
        let mut rows = IndexMap::<_, (String, Vec<_>)>::new();
        for entry in &report.entries {
            let batch: Batch<Intent> = entry.outcome.result_as().unwrap_or_default();
            for intent in batch.intents {
                let key = (intent.id.clone(), intent.status.to_string(), intent.title());
                rows.entry(key)
                    .or_insert_with(|| (intent.run_at, Vec::new()))
                    .1
                    .push(&entry.subject);
            }
        }
        rows.sort_by(|_, a, _, b| a.0.cmp(&b.0));
        let rows = rows.into_iter().map(|((id, status, title), (due, hosts))| {
            let hosts = Cell::hosts(hosts);
            vec![id.into(), hosts, status.into(), local(&due).into(), one_line(&title, 60).into()]
        });
        table::render(&["id", "host", "status", "due", "prompt"], rows)
    };
    each(|_, result| result["intents"].as_array()?.is_empty().then(|| note("no intents")))
        .and_table(table)
}

pub fn read() -> Show {
    each(|entry, _| {
        let run: Run = entry.outcome.result_as()?;
        let intent = &run.intent;
        let due = format!("\ndue: {}", local(&intent.run_at));
        let label = if intent.kind() == "turn" { "prompt" } else { "target" };
        let head = format!("{} {}{due}\n{label}: {}", intent.id, intent.status, intent.title());
        Some(Shown::body([head, result(&run)].join("\n").trim_end()))
    })
}

/// The answer alone is the body, so that equal ones fold.
pub fn pull() -> Show {
    each(|entry, _| {
        let run: Run = entry.outcome.result_as()?;
        Some(Shown::body(match run.intent.status {
            State::Completed => result(&run),
            State::Pending => format!("pending, due {}", local(&run.intent.run_at)),
            status => format!("{status}\n{}", result(&run)),
        }))
    })
}

pub fn collected() -> Show {
    each(|_, result| {
        let note = match (result["busy"] == true, result["intents"].as_array()?.is_empty()) {
            (true, _) => "another collect is delivering this cursor's results",
            (false, true) => "nothing new",
            (false, false) => "",
        };
        Some(Shown { body: runs(collected_runs(result)), note: note.to_owned() })
    })
}

pub fn executed() -> Show {
    each(|entry, _| {
        let Executions { executions, started, held, .. } = entry.outcome.result_as()?;
        let is_idle = executions.is_empty() && started.is_empty() && held.is_empty();
        let goes_on = started.iter().filter(|_| entry.outcome.status == Status::Running);
        let notes = (held.iter().map(|it| format!("{} was not run: {}", it.id, it.reason)))
            .chain(goes_on.map(|id| format!("{id} goes on; `deferred collect` brings its result")))
            .chain((is_idle && entry.outcome.error.is_none()).then(|| "nothing is due".to_owned()));
        let note = notes.collect::<Vec<_>>().join("\n");
        Some(Shown { body: runs(executions.into_iter().map(Run::from)), note })
    })
}

pub fn pruned() -> Show {
    each(|entry, _| {
        let Pruned { dry_run, pruned, spared, .. } = entry.outcome.result_as()?;
        let verb = if dry_run { "would prune" } else { "pruned" };
        let note = match spared.len() {
            0 => String::new(),
            n => format!(
                "spared {} for a cursor that has yet to collect; see --cursor and --force",
                count(n, "result")
            ),
        };
        Some(Shown { body: format!("{verb} {}", count(pruned, "result")), note })
    })
}

fn each(words: impl Fn(&Entry, &Value) -> Option<Shown> + Send + 'static) -> Show {
    Show::each(move |entry| {
        let Some(result) = &entry.outcome.result else { return Shown::default() };
        let Some(first) = result["sharedWith"].as_str() else {
            return words(entry, result).unwrap_or_default();
        };
        Shown { body: runs(collected_runs(result)), note: format!("shares its queue with {first}") }
    })
}

fn note(note: &str) -> Shown {
    Shown { body: String::new(), note: note.to_owned() }
}

/// One at a time, since there can be very many.
fn collected_runs(result: &Value) -> impl Iterator<Item = Run> {
    result["intents"].as_array().into_iter().flatten().filter_map(|run| Run::deserialize(run).ok())
}

fn runs(runs: impl Iterator<Item = Run>) -> String {
    let mut text = String::new();
    for run in runs {
        let Intent { id, status, .. } = &run.intent;
        text += &format!("{} {status}: {}\n", one_line(id, 200), one_line(&run.intent.title(), 60));
        result(&run).lines().for_each(|line| text.extend(["  ", line, "\n"]));
    }
    text
}

fn result(run: &Run) -> String {
    let other = run.output().filter(|it| !it.is_null() && run.intent.error.is_none());
    let parts = [
        run.answer().map(str::to_owned).or_else(|| other.map(|output| format!("{output:#}"))),
        run.intent.error.as_ref().map(|error| format!("error: {error}")),
        run.hint.as_ref().map(|hint| format!("hint: {hint}")),
    ];
    parts.into_iter().flatten().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
}

fn local(time: &str) -> String {
    let zone = TimeZone::system();
    instant(time, &zone).map_or_else(
        || time.to_owned(),
        |time| time.to_zoned_datetime(zone.clone()).strftime("%Y-%m-%d %H:%M %Z").to_string(),
    )
}
