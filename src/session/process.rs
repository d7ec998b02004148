//! What every process on a host needs: reading its output, and recording whether its exit was seen.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_util::task::TaskTracker;

use crate::protocol::{Fault, FaultCode};
use crate::transport::ProcessExit;

/// The most bytes that a login may print before the marker, or a toybox between two messages.
pub(super) const NOISE_LIMIT: usize = 1 << 20;

pub(super) const EXIT_GRACE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct ProcessSet {
    pub tracker: TaskTracker,
    pub has_started: AtomicBool,
    pub has_unseen_exit: AtomicBool,
}

/// Sets `has_unseen_exit` when it is dropped, unless it has observed the exit of its process.
pub(super) struct ExitObserver {
    pub processes: Arc<ProcessSet>,
    pub uses_connect_command: bool,
    pub has_seen_exit: bool,
}

impl ExitObserver {
    /// Returns the exit of the remote process. That is `Lost` if a `connect` command was killed, or
    /// exited 255 as `ssh` does when its link fails, since the remote process may still be running.
    pub fn observe(&mut self, exit: ProcessExit) -> ProcessExit {
        let exit = match exit {
            ProcessExit::Code(255) | ProcessExit::Signal(_) if self.uses_connect_command => {
                ProcessExit::Lost(format!("the `connect` command {exit}"))
            }
            exit => exit,
        };
        self.has_seen_exit = !matches!(exit, ProcessExit::Lost(_));
        exit
    }
}

impl Drop for ExitObserver {
    fn drop(&mut self) {
        self.processes.has_unseen_exit.fetch_or(!self.has_seen_exit, Ordering::Relaxed);
    }
}

/// Appends one read to `bytes`. Returns false when the stream has ended or failed.
pub(super) async fn read_more(stream: &mut (impl AsyncRead + Unpin), bytes: &mut BytesMut) -> bool {
    bytes.reserve(1024);
    stream.read_buf(bytes).await.is_ok_and(|read| read > 0)
}

/// The last 2 KiB of a process's output, with secrets masked, for quoting in a fault.
pub(super) fn masked_tail(bytes: &[u8]) -> String {
    // Mask first: the cut could separate a secret from the name by which it is recognized.
    let text = String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(8192)..]);
    let text = crate::text::mask_secrets(&text);
    text[text.ceil_char_boundary(text.len().saturating_sub(2048))..].to_owned()
}

/// The fault of a script that was stopped because its output passed `limit` bytes.
pub fn output_too_large(limit: usize) -> Fault {
    Fault::new(FaultCode::TooLarge, format!("stopped after it printed over {} MiB", limit >> 20))
}
