//! Prints what `exec`'s commands write, as it comes.
//!
//! With one host, stdout goes to a pipe or a file byte for byte. All other output is printed in
//! whole lines, made printable, with secrets masked in stderr. With several hosts, each host's first
//! output is held for a moment, so that quick commands with equal output are still printed once.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::time::{Duration, Instant};

use console::style;
use serde_json::json;

use super::{EntryText, OutputFormat, TerminalScreen, subject_names};
use crate::fleet::ReportSubject;
use crate::session::{OUTPUT_LIMIT, OutputChunk, OutputStream};
use crate::text::{ends_in_private_key, mask_secrets, printable};

/// How long a host's first output is held, and how long a terminal waits for the end of a line.
const HOLD: Duration = Duration::from_millis(500);

/// Past this many bytes, a host's first output is not held.
const HOLD_BYTES: usize = 1 << 20;

/// A private key is buffered whole, so that it can be masked. No key is larger than this.
const KEY_BYTES: usize = 16 << 10;

pub(super) struct ExecOutput {
    format: OutputFormat,
    screen: Arc<TerminalScreen>,
    /// Whether the command has one host or task, whose lines then need no name.
    pub is_single: bool,
    outputs: BTreeMap<usize, SubjectOutput>,
}

/// The output of one host or task that has not been printed.
struct SubjectOutput {
    subject: ReportSubject,
    /// `None` once the hold has ended, and lines are printed as they come.
    held_since: Option<Instant>,
    stdout: StreamBuffer,
    stderr: StreamBuffer,
}

struct StreamBuffer {
    stream: OutputStream,
    bytes: Vec<u8>,
    whole_bytes: usize,
    last_write: Instant,
}

impl ExecOutput {
    pub fn new(format: OutputFormat, screen: Arc<TerminalScreen>) -> Self {
        Self { format, screen, is_single: false, outputs: BTreeMap::new() }
    }

    /// If too much is buffered for this host, it is printed before more is read.
    pub fn add(&mut self, index: usize, subject: ReportSubject, chunk: &OutputChunk) {
        let is_text = self.format == OutputFormat::Text;
        let is_stdout = chunk.stream == OutputStream::Stdout;
        if self.format == OutputFormat::Json {
            return;
        } else if is_text && self.is_single && is_stdout && !io::stdout().is_terminal() {
            if super::HAS_WRITTEN_TO_PIPE.get().is_none() {
                self.screen.clear();
            }
            return super::write_stdout(&chunk.bytes);
        }
        let output = self.outputs.entry(index).or_insert_with(|| SubjectOutput {
            subject,
            held_since: (is_text && !self.is_single).then(Instant::now),
            stdout: StreamBuffer::new(OutputStream::Stdout),
            stderr: StreamBuffer::new(OutputStream::Stderr),
        });
        if is_stdout { &mut output.stdout } else { &mut output.stderr }.push(&chunk.bytes);
        if output.is_full() {
            self.print_due();
        }
    }

    pub fn print_due(&mut self) {
        let mut outputs = std::mem::take(&mut self.outputs);
        for output in outputs.values_mut() {
            let is_full = output.is_full();
            output.held_since.take_if(|since| since.elapsed() >= HOLD || is_full);
            if output.held_since.is_none() {
                for buffer in [&mut output.stdout, &mut output.stderr] {
                    let text = buffer.take(buffer.due_bytes(self.format));
                    self.print(&output.subject, buffer.stream, &text);
                }
            }
        }
        self.outputs = outputs;
    }

    /// Ends the output of one host. What was still held is returned, to be printed with its result.
    pub fn finish(&mut self, index: usize) -> EntryText {
        let Some(output) = self.outputs.remove(&index) else { return EntryText::default() };
        let SubjectOutput { subject, held_since, stdout, stderr } = output;
        let [stdout, stderr] = [stdout, stderr].map(|mut rest| rest.take(rest.bytes.len()));
        if held_since.is_some() {
            return EntryText { stdout, stderr };
        }
        self.print(&subject, OutputStream::Stdout, &stdout);
        self.print(&subject, OutputStream::Stderr, &stderr);
        EntryText::default()
    }

    fn print(&self, subject: &ReportSubject, stream: OutputStream, text: &str) {
        if text.is_empty() {
            return;
        }
        self.screen.clear();
        if self.format == OutputFormat::Jsonl {
            let mut event = json!(subject);
            event["stream"] = json!(stream);
            event["text"] = json!(text);
            return super::print_event("output", event);
        }
        let name = if self.is_single { String::new() } else { subject_names([subject]) + ": " };
        let mut lines = String::new();
        printable(text).lines().for_each(|line| lines.extend([&name, line, "\n"]));
        let trimmed = lines.strip_suffix('\n').unwrap_or_default();
        match stream {
            OutputStream::Stdout => super::write_stdout(&lines),
            OutputStream::Stderr => super::write_stderr(style(trimmed).for_stderr().dim()),
        }
    }
}

impl SubjectOutput {
    fn is_full(&self) -> bool {
        self.stdout.bytes.len() + self.stderr.bytes.len() > HOLD_BYTES
    }
}

impl StreamBuffer {
    fn new(stream: OutputStream) -> Self {
        Self { stream, bytes: Vec::new(), whole_bytes: 0, last_write: Instant::now() }
    }

    fn push(&mut self, bytes: &[u8]) {
        if let Some(newline) = memchr::memrchr(b'\n', bytes) {
            self.whole_bytes = self.bytes.len() + newline + 1;
        }
        self.bytes.extend(bytes);
        self.last_write = Instant::now();
    }

    /// How many bytes to print now.
    /// An unfinished line is printed only if a person is waiting for it, or if it is past the limit.
    fn due_bytes(&self, format: OutputFormat) -> usize {
        let is_terminal = match self.stream {
            OutputStream::Stdout => io::stdout().is_terminal(),
            OutputStream::Stderr => io::stderr().is_terminal(),
        };
        let has_paused =
            format == OutputFormat::Text && is_terminal && self.last_write.elapsed() > HOLD;
        let may_end_in_key = self.stream == OutputStream::Stderr && self.bytes.len() < KEY_BYTES;
        if may_end_in_key && ends_in_private_key(&String::from_utf8_lossy(&self.bytes)) {
            0
        } else if has_paused || self.bytes.len() > OUTPUT_LIMIT {
            self.bytes.len()
        } else {
            self.whole_bytes
        }
    }

    fn take(&mut self, length: usize) -> String {
        let text = String::from_utf8_lossy(self.bytes.drain(..length).as_slice()).into_owned();
        self.whole_bytes = self.whole_bytes.saturating_sub(length);
        match self.stream {
            OutputStream::Stdout => text,
            OutputStream::Stderr => mask_secrets(&text),
        }
    }
}
