//! Decides whether stdin is input to the command, and says on stderr when a read is waiting.
//! A pipe or a file is input, as it is for `ssh` and `codex exec`.

use std::fs::{File, Metadata};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use futures::StreamExt;

use super::CommandContext;
use super::output::{self, TerminalScreen};
use crate::session::InputStream;

/// How long a read of stdin may block before we say that we are waiting for it.
const SILENT_WAIT: Duration = Duration::from_secs(1);

/// Set once an option such as `--tasks -` or `--prompt-file /dev/stdin` has read stdin.
static IS_TAKEN: AtomicBool = AtomicBool::new(false);

/// Records that the file at `path` has been read, in case it is stdin.
pub fn mark_read(path: &Path) {
    IS_TAKEN.fetch_or(path == "-" || is_stdin(path), Ordering::Relaxed);
}

/// Stdin, unless it is a terminal or `/dev/null`, an option has read it, or `-n` was given.
pub fn piped(context: &CommandContext) -> Option<File> {
    let is_inventory = context.global.inventory.as_deref().is_some_and(is_stdin);
    if context.global.no_stdin || is_inventory || IS_TAKEN.load(Ordering::Relaxed) {
        tracing::debug!("leaving stdin unread: -n was given, or an option has read it");
        return None;
    }
    let stdin = open().ok()?;
    let is_null = |metadata: Metadata| {
        let null = Path::new("/dev/null").metadata();
        metadata.file_type().is_char_device()
            && null.is_ok_and(|null| null.rdev() == metadata.rdev())
    };
    (!stdin.is_terminal() && !is_null(stdin.metadata().ok()?)).then_some(stdin)
}

pub fn read_for_dash<T>(read: impl FnOnce(io::Stdin) -> T) -> T {
    let notice = match io::stdin().is_terminal() {
        true => "Waiting for stdin to end, since an argument is -; Ctrl-D ends it.",
        false => "Waiting for stdin to end, since an argument is -.",
    };
    with_notice_if_slow(notice, || read(io::stdin()))
}

/// Passes `input` through. If a command has run for [`SILENT_WAIT`] and `input` has neither given a
/// byte nor ended, says so on stderr, once for all hosts.
pub fn with_notice_if_silent(mut input: InputStream, screen: Arc<TerminalScreen>) -> InputStream {
    static HAS_TOLD: AtomicBool = AtomicBool::new(false);
    let notice = "Waiting for input on stdin, which is a pipe; the command is running. \
                  -n leaves stdin unread.";
    let whole_input = async move {
        let first = tokio::time::timeout(SILENT_WAIT, input.next()).await;
        if first.is_err() && !HAS_TOLD.swap(true, Ordering::Relaxed) {
            tokio::task::spawn_blocking(move || screen.print_notice(notice));
        }
        match first {
            Ok(None) => futures::stream::empty().boxed(),
            Ok(Some(chunk)) => futures::stream::iter([chunk]).chain(input).boxed(),
            Err(_) => input,
        }
    };
    futures::stream::once(whole_input).flatten().boxed()
}

/// Calls `read`, and prints `notice` if it has not returned after [`SILENT_WAIT`].
pub fn with_notice_if_slow<T>(notice: &'static str, read: impl FnOnce() -> T) -> T {
    let (_reading, done) = mpsc::channel::<()>();
    std::thread::spawn(move || {
        if done.recv_timeout(SILENT_WAIT) == Err(RecvTimeoutError::Timeout) {
            output::write_stderr(notice);
        }
    });
    read()
}

fn open() -> io::Result<File> {
    io::stdin().as_fd().try_clone_to_owned().map(File::from)
}

fn is_stdin(path: &Path) -> bool {
    let identity = |metadata: Metadata| (metadata.dev(), metadata.ino());
    let stdin = open().and_then(|stdin| stdin.metadata()).map(identity);
    stdin.is_ok_and(|stdin| path.metadata().is_ok_and(|metadata| identity(metadata) == stdin))
}
