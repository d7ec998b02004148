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
use super::{EntryText, OutputFormat, ResultPresentation, TerminalScreen, print_event, print_json};
use crate::cli::CommandExit;
use crate::fleet::{FleetEvent, FleetReport, HostResult, ReportEntry, ReportSubject};
use crate::protocol::{Fault, HintContext, JobId, TurnEvent, TurnPhase};

const PROGRESS_DELAY: Duration = Duration::from_millis(150);

/// Past this many bytes, transcript lines are printed before the next tick.
const PENDING_BYTES: usize = 1 << 16;

pub struct EventPrinter<T> {
    presentation: ResultPresentation<T>,
    hints: HintContext,
    format: OutputFormat,
    screen: Arc<TerminalScreen>,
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

/// A line of `--jsonl` for a turn's event, which has its own `type`.
#[derive(Serialize)]
struct TurnEventLine<'a> {
    #[serde(flatten)]
    event: &'a TurnEvent,
    #[serde(flatten)]
    subject: &'a ReportSubject,
}

#[serde_with::skip_serializing_none]
#[derive(Serialize)]
struct JsonReport<'a, T> {
    ok: bool,
    job: Option<&'a JobId>,
    results: &'a [Arc<ReportEntry<T>>],
}

impl<T: HostResult> EventPrinter<T> {
    pub fn new(
        presentation: ResultPresentation<T>,
        hints: HintContext,
        format: OutputFormat,
        screen: Arc<TerminalScreen>,
    ) -> Self {
        let mut results = GroupedResults::default();
        results.is_patch = presentation.is_patch;
        Self {
            presentation,
            hints,
            format,
            exec_output: ExecOutput::new(format, screen.clone()),
            screen,
            progress: ProgressDisplay::new(),
            results,
            transcript: TranscriptLines::default(),
            pending_lines: String::new(),
            pending_warnings: Vec::new(),
            approvals: ApprovalQueue::default(),
            totals: ResultTotals::default(),
        }
    }

    /// Prints events until the work has ended and none is left. `cancel` is the fleet's token.
    pub async fn print_events(
        mut self,
        mut events: mpsc::Receiver<FleetEvent>,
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
            if self.presentation.stops_when_unread && !super::is_stdout_open() {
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
    pub fn finish(mut self, report: &FleetReport<T>, is_interrupted: bool) -> CommandExit {
        let ResultPresentation { criterion, table, advice, omits_summary, .. } = self.presentation;
        let exit = if is_interrupted { CommandExit::Interrupted } else { criterion.exit(report) };
        let ok = exit == CommandExit::Ok;
        let job = report.job.as_ref();
        match self.format {
            OutputFormat::Json => print_json(&JsonReport { ok, job, results: &report.entries }),
            OutputFormat::Jsonl => print_event("end", json!({"ok": ok, "job": job})),
            OutputFormat::Text => {
                table.iter().for_each(|table| super::write_stdout(table(report)));
                self.results.print_all(&self.hints);
            }
        }
        if self.format != OutputFormat::Text || !super::is_stdout_open() {
            return exit;
        }
        let fewest_to_summarize = if job.is_some() { 1 } else { 2 };
        if !omits_summary && report.entries.len() >= fewest_to_summarize {
            super::write_stderr(summary(report, self.progress.elapsed(), &self.totals));
            job.and_then(|job| self.totals.advice(job)).into_iter().for_each(super::write_stderr);
        }
        for line in advice.iter().flat_map(|advice| advice(report)) {
            super::write_stderr(crate::text::printable(&line));
        }
        exit
    }

    fn handle(&mut self, event: FleetEvent) {
        // The last lines of an `exec` must be printed before its result.
        let held_output = match &event {
            FleetEvent::Finished { index, .. } => self.exec_output.finish(*index),
            _ => EntryText::default(),
        };
        if self.format == OutputFormat::Jsonl {
            print_as_json::<T>(&event);
        }
        match event {
            FleetEvent::Planned { job, subjects } => {
                self.hints.job.clone_from(&job);
                self.progress.job = job;
                self.progress.total = subjects.len();
                self.results.is_single = subjects.len() == 1;
                self.exec_output.is_single = subjects.len() == 1;
            }
            FleetEvent::Started { index, subject } => self.progress.start(index, subject),
            FleetEvent::Progress { index, subject, event } => {
                if event == (TurnEvent::Phase { phase: TurnPhase::Connecting }) {
                    self.progress.start(index, subject.clone());
                }
                self.progress.update(index, &event);
                if self.presentation.shows_transcript && self.format == OutputFormat::Text {
                    self.pending_lines += &self.transcript.lines(index, &subject, &event);
                } else if let TurnEvent::Waiting { until } = event
                    && !self.screen.shows_progress()
                {
                    // A command that is silent for hours would seem to hang.
                    let time = crate::text::format_utc(until);
                    let message = format!("{subject}: waits for the account's limit until {time}");
                    self.pending_warnings
                        .push(Fault::new(crate::protocol::FaultCode::RateLimited, message));
                }
            }
            FleetEvent::Output { index, subject, chunk } => {
                self.exec_output.add(index, subject, &chunk)
            }
            FleetEvent::ApprovalNeeded { subject, approval, reply } => {
                self.approvals.push(QueuedApproval { subject, approval, reply })
            }
            FleetEvent::Warning { host, fault } => {
                self.pending_warnings.push(Fault { message: format!("{host}: {fault}"), ..fault })
            }
            FleetEvent::Finished { index, entry } => {
                let entry = entry.typed::<T>();
                self.progress.finish(index, entry.outcome.status);
                self.totals.add(&entry);
                if self.format == OutputFormat::Text {
                    let text = self.presentation.each.as_ref().map(|describe| describe(&entry));
                    let mut text = text.unwrap_or_default();
                    if self.transcript.has_printed_messages(index) {
                        text.stdout.clear();
                    }
                    text.stdout += &held_output.stdout;
                    text.stderr += &held_output.stderr;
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
        self.exec_output.print_due();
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
            || (self.format == OutputFormat::Jsonl && std::io::stdout().is_terminal());
        let is_slow = self.progress.total > 0 && self.progress.elapsed() > PROGRESS_DELAY;
        if self.screen.shows_progress() && is_slow && !shares_terminal {
            let (rows, columns) = console::Term::stderr().size();
            self.screen.draw(&lock, self.progress.render(rows.into(), columns.into(), is_stopping));
        }
    }

    fn print_pending(&mut self) {
        super::write_stdout(std::mem::take(&mut self.pending_lines));
        self.pending_warnings.drain(..).for_each(|fault| super::print_warning(&fault, &self.hints));
    }
}

fn print_as_json<T: HostResult>(event: &FleetEvent) {
    match event {
        FleetEvent::Planned { job, subjects } => {
            print_event("begin", json!({"job": job, "subjects": subjects}))
        }
        FleetEvent::Started { subject, .. } => print_event("started", subject),
        FleetEvent::Progress { subject, event, .. } => {
            super::print_json_line(&TurnEventLine { event, subject })
        }
        // `ExecOutput` prints output in whole lines, and the turn reports an approval as progress.
        FleetEvent::Output { .. } | FleetEvent::ApprovalNeeded { .. } => {}
        FleetEvent::Warning { host, fault } => {
            print_event("warning", json!({"host": host, "error": fault}))
        }
        FleetEvent::Finished { entry, .. } => print_event("result", entry.typed::<T>()),
    }
}
