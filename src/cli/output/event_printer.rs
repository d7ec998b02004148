//! Receives the fleet's events and prints them in the chosen format. For text it routes each event
//! to the progress display, the grouped results, the transcript, `exec`'s output or the approvals.

use std::io::IsTerminal;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time::MissedTickBehavior;
use tokio_util::sync::CancellationToken;

use super::approvals::{ApprovalQueue, QueuedApproval};
use super::exec_output::ExecOutput;
use super::grouped_results::GroupedResults;
use super::progress::ProgressDisplay;
use super::summary::{ResultTotals, summary};
use super::transcript::TranscriptLines;
use super::{Format, Screen, Show, Shown};
use crate::cli::Exit;
use crate::fleet::{Entry, Event, HostResult, Report, Subject};
use crate::protocol::{Fault, HintContext, Phase, TurnEvent};

/// Work that ends sooner than this shows no progress.
const PROGRESS_DELAY: Duration = Duration::from_millis(150);

/// Past this many bytes, transcript lines are printed before the next tick.
const PENDING_BYTES: usize = 1 << 16;

pub struct EventPrinter<T> {
    presentation: Show<T>,
    hints: HintContext,
    format: Format,
    screen: Arc<Screen>,
    progress: ProgressDisplay,
    results: GroupedResults,
    transcript: TranscriptLines,
    exec_output: ExecOutput,
    /// Transcript lines and warnings are kept here while a question is on the screen.
    pending_lines: String,
    pending_warnings: Vec<Fault>,
    approvals: ApprovalQueue,
    totals: ResultTotals,
}

/// A line of `--jsonl`.
#[derive(Serialize)]
struct EventLine<'a, T> {
    r#type: &'a str,
    #[serde(flatten)]
    fields: T,
}

/// A line of `--jsonl` for a turn's event, which has its own `type`.
#[derive(Serialize)]
struct TurnEventLine<'a> {
    #[serde(flatten)]
    event: &'a TurnEvent,
    #[serde(flatten)]
    subject: &'a Subject,
}

#[serde_with::skip_serializing_none]
#[derive(Serialize)]
struct JsonReport<'a, T> {
    ok: bool,
    job: Option<&'a str>,
    results: &'a [Arc<Entry<T>>],
}

impl<T: HostResult> EventPrinter<T> {
    pub fn new(
        presentation: Show<T>,
        hints: HintContext,
        format: Format,
        screen: Arc<Screen>,
    ) -> Self {
        let mut results = GroupedResults::default();
        results.is_patch = presentation.is_patch;
        Self {
            presentation,
            hints,
            format,
            screen,
            progress: ProgressDisplay::new(),
            results,
            transcript: TranscriptLines::default(),
            exec_output: ExecOutput::new(format),
            pending_lines: String::new(),
            pending_warnings: Vec::new(),
            approvals: ApprovalQueue::default(),
            totals: ResultTotals::default(),
        }
    }

    /// Prints events until the work has ended and none is left. `cancel` is the fleet's token.
    pub async fn print_events(
        mut self,
        mut events: mpsc::Receiver<Event>,
        work_ended: CancellationToken,
        cancel: CancellationToken,
    ) -> Self {
        let mut ticks = tokio::time::interval(Duration::from_millis(80));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                _ = ticks.tick() => self.tick(cancel.is_cancelled()),
                Some(event) = events.recv() => self.handle(event),
                () = work_ended.cancelled() => break,
            }
            if self.results.is_full() || self.pending_lines.len() > PENDING_BYTES {
                self.tick(cancel.is_cancelled());
            }
            if self.presentation.stops_when_unread && !super::is_whole() {
                cancel.cancel();
            }
        }
        while let Ok(event) = events.try_recv() {
            self.handle(event);
        }
        self.approvals.close();
        self.screen.clear();
        self.print_pending();
        self
    }

    /// Prints the remaining results and the summary, and returns the exit status.
    pub fn finish(mut self, report: &Report<T>, is_interrupted: bool) -> Exit {
        let Show { criterion, table, advice, omits_summary, .. } = self.presentation;
        let exit = if is_interrupted { Exit::Interrupted } else { criterion.exit(report) };
        let ok = exit == Exit::Ok;
        let job = report.job.as_deref();
        match self.format {
            Format::Json => super::json(&JsonReport { ok, job, results: &report.entries }),
            Format::Jsonl => print_line("end", json!({"ok": ok, "job": job})),
            Format::Text => {
                table.iter().for_each(|table| super::out(table(report)));
                self.results.print_all(&self.hints);
            }
        }
        if self.format != Format::Text || !super::is_whole() {
            return exit;
        }
        let fewest_to_summarize = if job.is_some() { 1 } else { 2 };
        if !omits_summary && report.entries.len() >= fewest_to_summarize {
            super::err(summary(report, self.progress.elapsed(), &self.totals));
            job.and_then(|job| self.totals.advice(job)).into_iter().for_each(super::err);
        }
        for line in advice.iter().flat_map(|advice| advice(report)) {
            super::err(crate::text::printable(&line));
        }
        exit
    }

    fn handle(&mut self, event: Event) {
        // The last lines of an `exec` must be printed before its result.
        let held_output = match &event {
            Event::Finished { index, .. } => self.exec_output.finish(*index, &self.screen),
            _ => Shown::default(),
        };
        if self.format == Format::Jsonl {
            print_as_json::<T>(&event);
        }
        match event {
            Event::Planned { job, subjects } => {
                self.hints.job.clone_from(&job);
                self.progress.job = job;
                self.progress.total = subjects.len();
                self.results.is_single = subjects.len() == 1;
                self.exec_output.is_single = subjects.len() == 1;
            }
            Event::Started { index, subject } => self.progress.start(index, subject),
            Event::Progress { index, subject, event } => {
                if event == (TurnEvent::Phase { phase: Phase::Connecting }) {
                    self.progress.start(index, subject.clone());
                }
                self.progress.update(index, &event);
                if self.presentation.shows_transcript && self.format == Format::Text {
                    self.pending_lines += &self.transcript.lines(index, &subject, &event);
                }
            }
            Event::Output { index, subject, chunk } => {
                self.exec_output.add(index, subject, &chunk, &self.screen);
                if self.exec_output.is_full(index) {
                    self.exec_output.print_due(&self.screen);
                }
            }
            Event::Ask { subject, request, reply } => {
                self.approvals.push(QueuedApproval { subject, request, reply })
            }
            Event::Warning { host, fault } => {
                self.pending_warnings.push(Fault { message: format!("{host}: {fault}"), ..fault })
            }
            Event::Finished { index, entry } => {
                let entry = entry.typed::<T>();
                self.progress.finish(index, entry.outcome.status);
                self.totals.add(&entry);
                if self.format == Format::Text {
                    let text = self.presentation.each.as_ref().map(|describe| describe(&entry));
                    let mut text = text.unwrap_or_default();
                    if self.transcript.has_printed_messages(index) {
                        text.body.clear();
                    }
                    text.body += &held_output.body;
                    text.note += &held_output.note;
                    self.results.add(index, &entry, text);
                }
            }
        }
    }

    /// Prints whatever is due and redraws the progress, unless a question is on the screen.
    fn tick(&mut self, is_stopping: bool) {
        if is_stopping {
            self.approvals.close();
        }
        self.approvals.tick(&self.screen);
        let Some(lock) = self.screen.try_lock() else { return };
        self.exec_output.print_due(&self.screen);
        // A command that prints only a table holds its errors, so that they come below the table.
        let has_results =
            self.results.is_due() && (self.presentation.each.is_some() || self.results.is_full());
        if has_results || !self.pending_lines.is_empty() || !self.pending_warnings.is_empty() {
            self.screen.clear();
            self.print_pending();
            if has_results {
                self.results.print_due(&self.hints);
            }
        }
        let shares_terminal = super::has_written_to_pipe()
            || (self.format == Format::Jsonl && std::io::stdout().is_terminal());
        let is_slow = self.progress.total > 0 && self.progress.elapsed() > PROGRESS_DELAY;
        if self.screen.shows_progress() && is_slow && !shares_terminal {
            let (rows, columns) = console::Term::stderr().size();
            self.screen.draw(&lock, self.progress.render(rows.into(), columns.into(), is_stopping));
        }
    }

    fn print_pending(&mut self) {
        super::out(std::mem::take(&mut self.pending_lines));
        self.pending_warnings.drain(..).for_each(|fault| super::warn(&fault, &self.hints));
    }
}

fn print_as_json<T: HostResult>(event: &Event) {
    match event {
        Event::Planned { job, subjects } => {
            print_line("begin", json!({"job": job, "subjects": subjects}))
        }
        Event::Started { subject, .. } => print_line("started", subject),
        Event::Progress { subject, event, .. } => {
            super::json_line(&TurnEventLine { event, subject })
        }
        // `ExecOutput` prints output in whole lines, and the turn reports an approval as progress.
        Event::Output { .. } | Event::Ask { .. } => {}
        Event::Warning { host, fault } => {
            print_line("warning", json!({"host": host, "error": fault}))
        }
        Event::Finished { entry, .. } => print_line("result", entry.typed::<T>()),
    }
}

fn print_line(r#type: &str, fields: impl Serialize) {
    super::json_line(&EventLine { r#type, fields })
}
