//! Words for events and reports. Results go to stdout and all else to stderr, and whatever came
//! from a host is made printable on its way out.

mod ask;
mod command;
mod display;
mod folded;
mod live;
mod progress;
mod screen;
mod show;
mod summary;
pub mod table;

use std::io::{self, Write};
use std::sync::OnceLock;

use console::style;
use rustix::fs::FileType;
use serde::Serialize;

pub use self::display::Display;
pub use self::screen::Screen;
pub use self::show::{Goal, Show, Shown};
pub use self::summary::names;
use crate::cli::Exit;
use crate::protocol::{Fault, HintContext};
use crate::text::printable;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Text,
    Json,
    Jsonl,
}

/// Why stdout takes no more.
static BROKEN: OnceLock<io::Error> = OnceLock::new();

/// Whether stdout is a pipe. It is set by the first write.
static HAS_WRITTEN_TO_PIPE: OnceLock<bool> = OnceLock::new();

/// Whether a program such as `grep` or `less` may be printing our output on the terminal. Progress
/// is redrawn in place, and would erase that program's lines.
fn has_written_to_pipe() -> bool {
    HAS_WRITTEN_TO_PIPE.get() == Some(&true)
}

/// Whether stdout has taken all that it was given.
pub fn is_whole() -> bool {
    BROKEN.get().is_none()
}

/// How a command ends, given what became of its output. A reader that has left is no failure.
pub fn conclude(exit: Exit) -> Exit {
    match BROKEN.get() {
        Some(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            complain(&Fault::storage("stdout".as_ref(), error), &HintContext::default());
            Exit::Failed
        }
        _ => exit,
    }
}

/// Writes to stdout as it is. A failure is left for [`conclude`]: work that has been started goes
/// on without its reader, since to stop halfway would do more harm.
pub fn out(bytes: impl AsRef<[u8]>) {
    let mut stdout = io::stdout().lock();
    if !bytes.as_ref().is_empty() {
        HAS_WRITTEN_TO_PIPE.get_or_init(|| {
            let kind = rustix::fs::fstat(&stdout).map(|stat| FileType::from_raw_mode(stat.st_mode));
            matches!(kind, Ok(FileType::Fifo | FileType::Socket))
        });
    }
    if let Err(error) = stdout.write_all(bytes.as_ref()).and_then(|()| stdout.flush()) {
        let _ = BROKEN.set(error);
    }
}

/// Writes a line to stderr as it is.
pub fn err(line: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

pub fn json(value: &impl Serialize) {
    out(inert(serde_json::to_string_pretty(value).expect("our types have only text keys")));
}

pub fn json_line(value: &impl Serialize) {
    out(inert(serde_json::to_string(value).expect("our types have only text keys")));
}

pub fn complain(fault: &Fault, context: &HintContext) {
    labelled(style("error:").red(), fault, context);
}

pub fn warn(fault: &Fault, context: &HintContext) {
    labelled(style("warning:").yellow(), fault, context);
}

fn labelled(label: console::StyledObject<&str>, fault: &Fault, context: &HintContext) {
    err(format_args!("{} {}", label.for_stderr().bold(), printable(&fault.message)));
    fault.hint.as_ref().inspect(|advice| hint(&advice.completed(context)));
}

pub fn hint(hint: &str) {
    err(format_args!("{} {}", style("hint:").for_stderr().cyan().bold(), printable(hint)));
}

/// JSON leaves C1 controls and bidi overrides as they are, and a terminal obeys them.
fn inert(json: String) -> String {
    let is_live = |c: char| c >= '\u{7f}' && crate::text::drives_terminal(c);
    let mut text = match (!json.is_ascii() || json.contains('\u{7f}')) && json.contains(is_live) {
        true => json
            .chars()
            .map(|c| if is_live(c) { format!("\\u{:04x}", c as u32) } else { c.into() })
            .collect(),
        false => json,
    };
    text.push('\n');
    text
}
