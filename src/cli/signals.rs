//! Turns signals into cancellation of the command's work.
//!
//! Ctrl-C cancels the turns that the command started. SIGTERM and SIGHUP stop only the work that
//! cannot go on without this process, so turns that have a runner are left running.

use std::io::IsTerminal;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::CommandExit;
use super::output::TerminalScreen;

/// After SIGTERM or SIGHUP, the process exits in this time even if a host or a reader is stuck.
const SHUTDOWN_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
pub struct ShutdownSignal {
    /// Set by SIGTERM or SIGHUP, before the work is canceled.
    pub has_come: Arc<AtomicBool>,
    pub exit: Arc<OnceLock<CommandExit>>,
}

impl ShutdownSignal {
    /// From this call on, SIGTERM and SIGHUP cancel the work instead of killing the process.
    pub fn listen(&self, cancel: &CancellationToken, screen: &Arc<TerminalScreen>) {
        let terminate = (SignalKind::terminate(), CommandExit::Terminated);
        let hangup = (!is_hangup_ignored()).then_some((SignalKind::hangup(), CommandExit::HungUp));
        for (kind, exit) in hangup.into_iter().chain([terminate]) {
            let Ok(mut signals) = signal(kind) else { continue };
            let shutdown = self.clone();
            let cancel = cancel.clone();
            let screen = screen.clone();
            tokio::spawn(async move {
                signals.recv().await;
                tracing::debug!("{exit:?}: stopping the work that has no runner");
                let _ = shutdown.exit.set(exit);
                shutdown.has_come.store(true, Ordering::SeqCst);
                cancel.cancel();
                tokio::time::sleep(SHUTDOWN_LIMIT).await;
                screen.exit(exit)
            });
        }
    }
}

/// The first Ctrl-C cancels the work, and the second exits at once.
pub fn cancel_on_interrupt(cancel: CancellationToken, screen: Arc<TerminalScreen>) {
    let Ok(mut interrupts) = signal(SignalKind::interrupt()) else { return };
    tokio::spawn(async move {
        interrupts.recv().await;
        cancel.cancel();
        interrupts.recv().await;
        screen.exit(CommandExit::Interrupted)
    });
}

/// Catching an ignored SIGHUP would undo `nohup`. Without `/proc`, we go by the fact that `nohup`
/// redirects both outputs away from the terminal.
fn is_hangup_ignored() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    match mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()) {
        // The lowest bit is signal 1, SIGHUP.
        Some(ignored) => ignored & 1 == 1,
        None => !std::io::stdout().is_terminal() && !std::io::stderr().is_terminal(),
    }
}
