//! Takes the stream of events to the terminal, a pipe or JSON.

use std::io::IsTerminal;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time::MissedTickBehavior;
use tokio_util::sync::CancellationToken;

use super::ask::{Asker, Question};
use super::command::CommandOutput;
use super::folded::Folded;
use super::live::Live;
use super::progress::Progress;
use super::{Format, Screen, Show, Shown, summary};
use crate::cli::Exit;
use crate::fleet::{Entry, Event, HostResult, Report, Subject};
use crate::protocol::{Fault, HintContext, Phase, TurnEvent};

/// Work that is done sooner than this shows no progress at all.
const QUIET_START: Duration = Duration::from_millis(150);

pub struct Display<T> {
    show: Show<T>,
    aim: HintContext,
    format: Format,
    screen: Arc<Screen>,
    cancel: CancellationToken,
    progress: Progress,
    folded: Folded,
    live: Live,
    commands: CommandOutput,
    /// Lines and warnings that wait for the terminal to be free.
    lines: String,
    warnings: Vec<Fault>,
    asker: Asker,
    totals: summary::Totals,
}

#[derive(Serialize)]
struct Line<'a, T> {
    r#type: &'a str,
    #[serde(flatten)]
    fields: T,
}

#[derive(Serialize)]
struct Step<'a> {
    #[serde(flatten)]
    event: &'a TurnEvent,
    #[serde(flatten)]
    subject: &'a Subject,
}

#[derive(Serialize)]
struct Document<'a, T> {
    ok: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    job: Option<&'a str>,
    results: &'a [Arc<Entry<T>>],
}

impl<T: HostResult> Display<T> {
    pub fn new(
        show: Show<T>,
        aim: HintContext,
        format: Format,
        screen: Arc<Screen>,
        cancel: CancellationToken,
    ) -> Self {
        let mut folded = Folded::default();
        folded.is_patch = show.is_patch;
        Self {
            show,
            aim,
            format,
            screen,
            cancel,
            progress: Progress::new(),
            folded,
            live: Live::default(),
            commands: CommandOutput::new(format),
            lines: String::new(),
            warnings: Vec::new(),
            asker: Asker::default(),
            totals: summary::Totals::default(),
        }
    }

    /// Shows events until the work has `ended` and all of them have been shown.
    pub async fn watch(
        mut self,
        mut events: mpsc::Receiver<Event>,
        ended: CancellationToken,
    ) -> Self {
        let mut ticks = tokio::time::interval(Duration::from_millis(80));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                _ = ticks.tick() => self.tick(),
                Some(event) = events.recv() => self.take(event),
                () = ended.cancelled() => break,
            }
            if self.folded.is_full() || self.lines.len() > 1 << 16 {
                self.tick();
            }
            if self.show.is_onlooker && !super::is_whole() {
                self.cancel.cancel();
            }
        }
        while let Ok(event) = events.try_recv() {
            self.take(event);
        }
        self.asker.close();
        self.screen.clear();
        self.print_waiting();
        self
    }

    /// Prints what is left, and says how the command ends.
    pub fn close(mut self, report: &Report<T>, is_interrupted: bool) -> Exit {
        let exit = if is_interrupted { Exit::Interrupted } else { self.show.goal.exit(report) };
        let (ok, job) = (exit == Exit::Ok, report.job.as_deref());
        match self.format {
            Format::Json => super::json(&Document { ok, job, results: &report.entries }),
            Format::Jsonl => {
                super::json_line(&Line { r#type: "end", fields: json!({"ok": ok, "job": job}) })
            }
            Format::Text => {
                self.show.table.iter().for_each(|table| super::out(table(report)));
                self.folded.print_all(&self.aim);
            }
        }
        if self.format != Format::Text || !super::is_whole() {
            return exit;
        }
        if !self.show.is_unsummed
            && (report.entries.len() > 1 || (job.is_some() && !report.entries.is_empty()))
        {
            super::err(summary::summary(report, self.progress.elapsed(), &self.totals));
            if let Some(advice) = job.and_then(|job| self.totals.advice(job)) {
                super::err(advice);
            }
        }
        for line in self.show.advice.iter().flat_map(|advice| advice(report)) {
            super::err(crate::text::printable(&line));
        }
        exit
    }

    fn take(&mut self, event: Event) {
        // A command's last lines come before its result.
        let held_output = match &event {
            Event::Finished { index, .. } => self.commands.finish(*index, || self.screen.clear()),
            _ => Shown::default(),
        };
        if self.format == Format::Jsonl {
            stream::<T>(&event);
        }
        match event {
            Event::Planned { job, subjects } => {
                self.aim.job.clone_from(&job);
                (self.progress.job, self.progress.total) = (job, subjects.len());
                self.folded.is_single = subjects.len() == 1;
                self.commands.is_single = subjects.len() == 1;
            }
            Event::Started { index, subject } => self.progress.start(index, subject),
            Event::Progress { index, subject, event } => {
                if event == (TurnEvent::Phase { phase: Phase::Connecting }) {
                    self.progress.start(index, subject.clone());
                }
                self.progress.update(index, &event);
                if self.show.is_live && self.format == Format::Text {
                    self.lines += &self.live.lines(index, &subject, &event);
                }
            }
            Event::Output { index, subject, chunk } => {
                self.commands.add(index, subject, &chunk, || self.screen.clear());
                if self.commands.is_full(index) {
                    self.commands.print_due(|| self.screen.clear());
                }
            }
            Event::Ask { subject, request, reply } => {
                self.asker.push(Question { subject, request, reply })
            }
            Event::Warning { host, fault } => {
                let fault = Fault { message: format!("{host}: {fault}"), ..fault };
                self.warnings.push(fault);
            }
            Event::Finished { index, entry } => {
                let entry = entry.typed::<T>();
                self.progress.finish(index, entry.outcome.status);
                self.totals.add(&entry);
                if self.format == Format::Text {
                    let mut shown =
                        self.show.each.as_ref().map(|words| words(&entry)).unwrap_or_default();
                    if self.live.has_spoken(index) {
                        shown.body.clear();
                    }
                    shown.body += &held_output.body;
                    shown.note += &held_output.note;
                    self.folded.add(index, &entry, shown);
                }
            }
        }
    }

    fn tick(&mut self) {
        if self.cancel.is_cancelled() {
            self.asker.close();
        }
        self.asker.tick(&self.screen);
        let Some(floor) = self.screen.floor() else { return };
        self.commands.print_due(|| self.screen.clear());
        // Errors read better under the table that they belong to.
        let has_results =
            self.folded.is_due() && (self.show.each.is_some() || self.folded.is_full());
        if has_results || !self.lines.is_empty() || !self.warnings.is_empty() {
            self.screen.clear();
            self.print_waiting();
            if has_results {
                self.folded.print_due(&self.aim);
            }
        }
        let shares_terminal = super::has_written_to_pipe()
            || (self.format == Format::Jsonl && std::io::stdout().is_terminal());
        if self.screen.shows_progress()
            && self.progress.total > 0
            && self.progress.elapsed() > QUIET_START
            && !shares_terminal
        {
            let (rows, columns) = console::Term::stderr().size();
            self.screen.draw(
                &floor,
                self.progress.render(rows.into(), columns.into(), self.cancel.is_cancelled()),
            );
        }
    }

    fn print_waiting(&mut self) {
        super::out(std::mem::take(&mut self.lines));
        self.warnings.drain(..).for_each(|fault| super::warn(&fault, &self.aim));
    }
}

fn stream<T: HostResult>(event: &Event) {
    fn line(r#type: &str, fields: impl Serialize) {
        super::json_line(&Line { r#type, fields })
    }
    match event {
        Event::Planned { job, subjects } => {
            line("begin", json!({"job": job, "subjects": subjects}))
        }
        Event::Started { subject, .. } => line("started", subject),
        Event::Progress { subject, event, .. } => super::json_line(&Step { event, subject }),
        Event::Output { .. } | Event::Ask { .. } => {}
        Event::Warning { host, fault } => line("warning", json!({"host": host, "error": fault})),
        Event::Finished { entry, .. } => line("result", entry.typed::<T>()),
    }
}
