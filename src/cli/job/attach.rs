//! `job attach`: lends this terminal to Codex's own UI on a host, and then shows the task's changes.

use std::io::{IsTerminal, Write, stderr, stdin};
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use rustix::termios::{self, OptionalActions, Termios};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};

use super::{JobSelectionArgs, act, turn_text};
use crate::cli::{CommandContext, CommandResult, output, usage_error};
use crate::fleet::job::{FollowUntil, JobManager};
use crate::protocol::{Fault, Status};
use crate::session::{OutputChunk, OutputStream, UserTerminal, WindowSize};
use crate::text::printable;

/// After so long with nothing on the screen, the user is told what may be the cause.
const PATIENCE: Duration = Duration::from_secs(5);

/// Undoes what a UI that was cut off may have set: the alternate screen, the hidden cursor, the
/// scrolling region, and the reports of keys, pastes, focus and the mouse.
const RESET: &str = "\x1b[?1049l\x1b[?25h\x1b7\x1b[r\x1b8\x1b[<u\x1b[?2004l\x1b[?1004l\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[0m";

pub async fn run(context: &CommandContext, choice: &JobSelectionArgs) -> CommandResult {
    let (jobs, mut selection) = choice.open(context).await?;
    match context.global.dry_run {
        true => drop(jobs.keep_known_winners(&mut selection).await?),
        false => jobs.narrow_to_winners(&mut selection).await?,
    }
    selection.require_one_task()?;
    let mut report = None;
    if !context.global.dry_run {
        if !stdin().is_terminal() || !stderr().is_terminal() {
            return Err(usage_error("job attach needs a terminal")
                .hint("`codex-fleet job reply` goes on in a thread from a script"));
        }
        context.shutdown.listen(&context.interrupt, &context.screen);
        let (key_sender, mut keys) = mpsc::channel(16);
        let (screen, drawn) = mpsc::channel(16);
        let terminal = UserTerminal {
            kind: std::env::var("TERM").unwrap_or_else(|_| "xterm".to_owned()),
            size: watch_size(),
            keys: futures::stream::poll_fn(move |waker| keys.poll_recv(waker)).boxed(),
            screen,
        };
        let (attached, has_drawn) =
            tokio::join!(jobs.attach(selection.clone(), terminal), draw(drawn, key_sender));
        let attached = attached?;
        if has_drawn && attached.entries[0].outcome.status != Status::Ok {
            output::write_stderr(RESET);
        }
        report = Some(attached);
    }
    let show = turn_text::turns(FollowUntil::End, false).without_summary();
    let print = async |jobs: JobManager, _| {
        Ok(jobs.fleet.replay(report.expect("only a dry run has no report")).await)
    };
    act(context, jobs, selection, "open its thread in Codex's terminal UI", show, print).await
}

/// Copies the host's output to the terminal, and returns whether there was any. The terminal is left
/// as it is until the first output, so that Ctrl-C and the questions of a login work until then.
async fn draw(
    mut drawn: mpsc::Receiver<OutputChunk>,
    keys: mpsc::Sender<Result<Bytes, Fault>>,
) -> bool {
    let mut next = match tokio::time::timeout(PATIENCE, drawn.recv()).await {
        Ok(first) => first,
        Err(_) => {
            output::write_stderr(
                "Still opening. A turn that writes to the checkout must end first.",
            );
            drawn.recv().await
        }
    };
    let mut raw_mode = None;
    while let Some(OutputChunk { stream, bytes }) = next {
        if stream == OutputStream::Stdout {
            raw_mode.get_or_insert_with(|| RawMode::enter(keys.clone()));
            // The terminal has gone if this fails, and then SIGHUP ends the command.
            let _ = tokio::task::block_in_place(|| stderr().write_all(&bytes));
        } else {
            output::write_stderr(printable(&String::from_utf8_lossy(&bytes)));
        }
        next = drawn.recv().await;
    }
    raw_mode.is_some()
}

/// While this lives, each key goes to the host as it is typed. It holds the earlier settings.
struct RawMode(Option<Termios>);

impl RawMode {
    fn enter(keys: mpsc::Sender<Result<Bytes, Fault>>) -> Self {
        let earlier = termios::tcgetattr(stdin()).ok();
        if let Some(mut raw) = earlier.clone() {
            raw.make_raw();
            let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &raw);
        }
        // A read of the terminal cannot be canceled, so it has a thread that nothing waits for.
        std::thread::spawn(move || {
            let mut typed = [0; 4096];
            while let Ok(length @ 1..) =
                rustix::io::retry_on_intr(|| rustix::io::read(stdin(), &mut typed))
                && keys.blocking_send(Ok(Bytes::copy_from_slice(&typed[..length]))).is_ok()
            {
            }
        });
        Self(earlier)
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        if let Some(earlier) = &self.0 {
            let _ = termios::tcsetattr(stdin(), OptionalActions::Now, earlier);
        }
    }
}

fn watch_size() -> watch::Receiver<WindowSize> {
    let measure = || {
        let (rows, columns) = console::Term::stderr().size();
        WindowSize { rows, columns }
    };
    let changes = signal(SignalKind::window_change());
    let (sender, size) = watch::channel(measure());
    if let Ok(mut changes) = changes {
        tokio::spawn(async move {
            while changes.recv().await.is_some() && sender.send(measure()).is_ok() {}
        });
    }
    size
}
