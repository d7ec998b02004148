//! Starts shells on a kept login. If that login turns out to be dead, a shell on a new one takes over
//! and is sent the same input, provided that the first can never run it.

use std::future::pending;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::FutureExt;
use tokio::sync::Mutex;

use super::client::HelperClient;
use super::lease::{HELPER_LOST, LeasedShell, LoginLease};
use super::relay;
use super::wire::{self, FrameKind, ShellEvent, ShellSource};
use crate::clock;
use crate::protocol::Fault;
use crate::transport::ssh::config::HopOptions;
use crate::transport::ssh::faults::cannot_connect;
use crate::transport::{HostProcess, ProcessExit, ProcessPipes};

/// More input than this waits until the shell has its ticket.
const REPLAY_LIMIT: usize = 256 << 10;
/// A larger note is not kept, since a host chooses what is in it.
const NOTE_LIMIT: usize = 16 << 10;
/// The usual size of the first input, which is a launch script.
const SCRIPT_BYTES: usize = 8 << 10;

/// A login that the helper holds for this command. Clones share it.
#[derive(Clone)]
pub struct KeptConnection(Arc<KeptConnectionState>);

struct KeptConnectionState {
    client: Arc<HelperClient>,
    options: Arc<HopOptions>,
    timeout: Duration,
    persist: Duration,
    lease: Arc<LoginLease>,
    /// The login for the shells that were starting when `lease` closed. It is locked while it is made.
    replacement: Mutex<Option<Result<Arc<LoginLease>, Fault>>>,
}

/// The frames of input that a shell has been given while it might never run them.
struct RecordedInput {
    frames: Vec<u8>,
    /// How many of their bytes the current shell has been sent.
    sent: usize,
    is_open: bool,
}

impl KeptConnection {
    /// `None` if this command must log in by itself.
    pub(in crate::transport::ssh) async fn open(
        client: &Arc<HelperClient>,
        options: &Arc<HopOptions>,
        timeout: Duration,
        persist: Duration,
    ) -> Option<Result<Self, Fault>> {
        let lease = LoginLease::take(client, options, timeout, persist).await?;
        Some(lease.map(|lease| {
            let client = client.clone();
            let options = options.clone();
            let replacement = Mutex::default();
            Self(Arc::new(KeptConnectionState {
                client,
                options,
                timeout,
                persist,
                lease,
                replacement,
            }))
        }))
    }

    pub(in crate::transport::ssh) fn fallback(&self) -> Option<String> {
        self.0.lease.fallback.clone()
    }

    pub fn is_closed(&self) -> bool {
        self.0.lease.is_closed()
    }

    /// Whether the login was made for an earlier command.
    pub fn is_reused(&self) -> bool {
        self.0.lease.is_reused
    }

    /// What an earlier command has had the helper remember about this login.
    pub fn note(&self, key: &str) -> Option<&str> {
        self.0.lease.notes.get(key).map(String::as_str)
    }

    /// Leaves a note for later commands. It lasts for `persist` at most.
    pub async fn remember(&self, key: &str, value: &str) {
        if value.len() <= NOTE_LIMIT {
            self.0.lease.remember(key, value).await;
        }
    }

    /// Waits for a new login that is being made in place of this one. Returns whether there is any.
    pub async fn await_replacement(&self) -> bool {
        self.0.replacement.lock().await.is_some()
    }

    /// After an error, nothing has started.
    pub async fn shell(&self) -> Result<HostProcess, Fault> {
        let shell = Box::pin(self.open_shell(ShellSource::Any)).await?;
        let connection = self.clone();
        Ok(HostProcess::piped(move |pipes| connection.drive(shell, pipes)))
    }

    async fn open_shell(&self, source: ShellSource) -> Result<LeasedShell, Fault> {
        if !self.is_closed() {
            match self.0.lease.shell(source.clone()).await {
                Err(_) if self.is_closed() => {}
                opened => return opened,
            }
        }
        let lease = Box::pin(self.replacement()).await?;
        lease
            .shell(if matches!(source, ShellSource::Any) { ShellSource::New } else { source })
            .await
    }

    async fn replacement(&self) -> Result<Arc<LoginLease>, Fault> {
        let KeptConnectionState { client, options, timeout, persist, replacement, .. } = &*self.0;
        let mut replacement = replacement.lock().await;
        if let Some(made) = &*replacement {
            return made.clone();
        }
        tracing::info!(host = %options, "logging in again, because the kept connection was lost");
        let lease = LoginLease::take(client, options, *timeout, *persist).await;
        if let Some(Ok(lease)) = &lease {
            for (key, value) in &self.0.lease.notes {
                lease.remember(key, value).await;
            }
        }
        replacement.insert(lease.unwrap_or_else(|| Err(cannot_connect(HELPER_LOST)))).clone()
    }

    async fn drive(self, shell: LeasedShell, mut pipes: ProcessPipes) -> ProcessExit {
        let mut input = RecordedInput { frames: Vec::new(), sent: 0, is_open: true };
        let shell = match Box::pin(self.settle(shell, &mut input, &mut pipes)).await {
            Ok(shell) => shell,
            Err(fault) => return ProcessExit::Lost(fault.message),
        };
        let LeasedShell { lease, mut reader, writer, .. } = shell;
        input.frames.drain(..input.sent);
        let relaying = relay::accept(pipes, (&mut reader, &writer), input.frames, input.is_open);
        match lease.helper.unless_lost(relaying).await {
            Some((exit, is_login_closed)) => {
                lease.note_closed(is_login_closed);
                exit
            }
            None => ProcessExit::Lost(HELPER_LOST.to_owned()),
        }
    }

    /// Returns the one shell that will run the input. After an error, the first one may have run it.
    async fn settle(
        &self,
        mut first: LeasedShell,
        input: &mut RecordedInput,
        pipes: &mut ProcessPipes,
    ) -> Result<LeasedShell, Fault> {
        let Some(ticket) = first.ticket.clone() else { return Ok(first) };
        let asked = SystemTime::now();
        let successor = {
            let lease = &*first.lease;
            let answer = async {
                tokio::select! {
                    answer = read_claim(lease, &mut first.reader) => answer,
                    never = input.forward(pipes, &first.writer) => match never {},
                }
            };
            let mut answer = std::pin::pin!(answer.fuse());
            let prompt_answer = tokio::select! {
                answer = &mut answer => Some(answer),
                () = lease.silence() => None,
            };
            match prompt_answer {
                Some(Some(true)) => None,
                // The shell has exited, having run nothing.
                Some(Some(false)) => Some(Box::pin(self.open_shell(ShellSource::New)).await?),
                Some(None) => Some(Box::pin(self.take_over(ticket, asked)).await?),
                // The link may only be slow. Whichever shell gets the ticket goes on.
                None => tokio::select! {
                    Some(true) = &mut answer => None,
                    taken = Box::pin(self.take_over(ticket, asked)) => match taken {
                        Ok(successor) => Some(successor),
                        Err(fault) => match clock::timeout(self.0.timeout / 2, answer).await {
                            Ok(Some(true)) => None,
                            _ => return Err(fault),
                        },
                    },
                },
            }
        };
        if successor.is_some() {
            input.sent = 0;
        }
        Ok(successor.unwrap_or(first))
    }

    /// A new shell that has claimed the ticket.
    async fn take_over(&self, ticket: String, asked: SystemTime) -> Result<LeasedShell, Fault> {
        let mut shell = self.open_shell(ShellSource::InPlaceOf(ticket, asked)).await?;
        let is_claimed = read_claim(&shell.lease, &mut shell.reader).await == Some(true);
        tracing::debug!(
            is_claimed,
            "a new shell has asked for the ticket of the one that was lost"
        );
        let message = "the kept connection stopped answering after the host had been sent the work";
        if is_claimed { Ok(shell) } else { Err(cannot_connect(message)) }
    }
}

impl RecordedInput {
    /// Sends the input as it comes, and keeps a copy. Safe to cancel.
    async fn forward(
        &mut self,
        pipes: &mut ProcessPipes,
        writer: &wire::FrameWriter,
    ) -> std::convert::Infallible {
        loop {
            if self.sent < self.frames.len() {
                let Ok(count) = writer.write(&self.frames[self.sent..]).await else { break };
                self.sent += count;
            } else if self.is_open && self.frames.len() < REPLAY_LIMIT {
                let frame =
                    wire::read_frame(FrameKind::Stdin, &mut pipes.input, SCRIPT_BYTES).await;
                self.is_open = !wire::ends_stream(&frame);
                self.frames.extend(frame);
            } else {
                break;
            }
        }
        pending().await
    }
}

/// Whether the shell has got its ticket. `None` if it was lost before it could say.
async fn read_claim(lease: &LoginLease, reader: &mut wire::FrameReader) -> Option<bool> {
    match lease.helper.unless_lost(reader.message()).await? {
        ShellEvent::Claim(is_claimed) => Some(is_claimed),
        ShellEvent::Exited { is_login_closed, .. } => {
            lease.note_closed(is_login_closed);
            None
        }
        ShellEvent::Opened { .. } | ShellEvent::Refused { .. } => None,
    }
}
