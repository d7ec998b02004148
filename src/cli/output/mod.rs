//! Everything that a command prints. Results go to stdout, and everything else to stderr. Text that
//! came from a host is made printable first, so that it cannot control the terminal.
//!
//! A command describes its output with a [`ResultPresentation`], and an [`EventPrinter`] applies
//! that to the fleet's events. This file has the functions that write.

mod approvals;
mod event_printer;
mod exec_output;
mod grouped_results;
mod labels;
mod presentation;
mod progress;
mod screen;
mod summary;
pub mod table;
mod transcript;

use std::io::{self, Write};
use std::sync::OnceLock;

use console::style;
use rustix::fs::FileType;
use serde::Serialize;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

pub use self::event_printer::EventPrinter;
pub use self::labels::subject_names;
pub use self::presentation::{EntryText, ResultPresentation, SuccessCriterion};
pub use self::screen::TerminalScreen;
use crate::cli::CommandExit;
use crate::protocol::{Fault, HintContext};
use crate::text::printable;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutputFormat {
    Text,
    Json,
    Jsonl,
}

static STDOUT_ERROR: OnceLock<io::Error> = OnceLock::new();

/// Whether stdout is a pipe. It is unset until the first write.
static HAS_WRITTEN_TO_PIPE: OnceLock<bool> = OnceLock::new();

pub fn configure(no_color: bool, verbosity: u8) {
    if no_color {
        console::set_colors_enabled(false);
        console::set_colors_enabled_stderr(false);
    }
    if verbosity > 0 {
        let level = if verbosity == 1 { Level::DEBUG } else { Level::TRACE };
        let log = tracing_subscriber::fmt::layer()
            .with_writer(io::stderr)
            .with_target(false)
            .with_ansi(console::colors_enabled_stderr())
            .with_timer(tracing_subscriber::fmt::time::uptime());
        let filter = Targets::new().with_target("codex_fleet", level);
        tracing_subscriber::registry().with(log).with(filter).init();
    }
}

/// Whether a program such as `grep` or `less` may be printing our output on the terminal. Progress
/// is redrawn in place, and would erase that program's lines.
fn has_written_to_pipe() -> bool {
    HAS_WRITTEN_TO_PIPE.get() == Some(&true)
}

pub fn is_stdout_open() -> bool {
    STDOUT_ERROR.get().is_none()
}

/// Turns `exit` into a failure if stdout could not be written. A closed pipe is not a failure.
pub fn final_exit(exit: CommandExit) -> CommandExit {
    match STDOUT_ERROR.get() {
        Some(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            print_error(&Fault::storage("stdout".as_ref(), error), &HintContext::default());
            CommandExit::Failed
        }
        _ => exit,
    }
}

/// Writes the bytes to stdout unchanged. An error is kept for [`final_exit`] and the work goes on,
/// because stopping halfway would do more harm than losing output.
pub fn write_stdout(bytes: impl AsRef<[u8]>) {
    let mut stdout = io::stdout().lock();
    if !bytes.as_ref().is_empty() {
        HAS_WRITTEN_TO_PIPE.get_or_init(|| {
            let kind = rustix::fs::fstat(&stdout).map(|stat| FileType::from_raw_mode(stat.st_mode));
            matches!(kind, Ok(FileType::Fifo | FileType::Socket))
        });
    }
    if let Err(error) = stdout.write_all(bytes.as_ref()).and_then(|()| stdout.flush()) {
        let _ = STDOUT_ERROR.set(error);
    }
}

/// Writes a line to stderr unchanged.
pub fn write_stderr(line: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

pub fn print_json(value: &impl Serialize) {
    write_json(|output| serde_json::to_writer_pretty(output, value));
}

pub fn print_json_line(value: &impl Serialize) {
    write_json(|output| serde_json::to_writer(output, value));
}

/// Prints a line of `--jsonl`: `type`, and then the fields.
pub fn print_event(r#type: &str, fields: impl Serialize) {
    #[derive(Serialize)]
    struct EventLine<'a, T> {
        r#type: &'a str,
        #[serde(flatten)]
        fields: T,
    }
    print_json_line(&EventLine { r#type, fields })
}

pub fn is_yes(answer: &str) -> bool {
    ["y", "yes"].contains(&&*answer.trim().to_lowercase())
}

pub fn print_error(fault: &Fault, context: &HintContext) {
    print_labelled(style("error:").red(), fault, context);
}

pub fn print_warning(fault: &Fault, context: &HintContext) {
    print_labelled(style("warning:").yellow(), fault, context);
}

fn print_labelled(label: console::StyledObject<&str>, fault: &Fault, context: &HintContext) {
    write_stderr(format_args!("{} {}", label.for_stderr().bold(), printable(&fault.message)));
    fault.hint.as_ref().inspect(|advice| print_hint(&advice.completed(context)));
}

pub fn print_hint(hint: &str) {
    write_stderr(format_args!("{} {}", style("hint:").for_stderr().cyan().bold(), printable(hint)));
}

/// Prints what `serialize` writes as it comes, and then a newline.
fn write_json(serialize: impl FnOnce(&mut JsonOutput) -> serde_json::Result<()>) {
    // The lock keeps other threads from printing in the middle of the document.
    let _stdout = io::stdout().lock();
    let mut output = JsonOutput(Vec::new());
    serialize(&mut output).expect("our types have only text keys");
    output.0.push(b'\n');
    output.print();
}

/// JSON that has yet to be printed. serde_json writes only whole characters.
struct JsonOutput(Vec<u8>);

impl JsonOutput {
    const CHUNK_BYTES: usize = 64 << 10;

    /// Escapes C1 controls and bidi overrides, which JSON allows and a terminal obeys.
    fn print(&mut self) {
        let is_unsafe = |c: char| c >= '\u{7f}' && crate::text::is_terminal_control(c);
        let is_plain = self.0.is_ascii() && memchr::memchr(0x7f, &self.0).is_none();
        let json = if is_plain { Default::default() } else { String::from_utf8_lossy(&self.0) };
        if json.contains(is_unsafe) {
            let escape = |c| if is_unsafe(c) { format!("\\u{:04x}", c as u32) } else { c.into() };
            write_stdout(json.chars().map(escape).collect::<String>());
        } else {
            write_stdout(&self.0);
        }
        self.0.clear();
    }
}

impl Write for JsonOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_all(bytes).map(|()| bytes.len())
    }

    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.extend_from_slice(bytes);
        if self.0.len() >= Self::CHUNK_BYTES {
            self.print();
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
