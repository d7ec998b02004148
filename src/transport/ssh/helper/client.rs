//! A command's tie to its helper. It starts a helper if none answers, puts the helper's questions and
//! notices before the user, and finds out when the helper has died or frozen.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::{Mutex, Semaphore};
use tokio_util::sync::CancellationToken;

use super::scope;
use super::socket::{ANSWER_LIMIT, HelperSettings, HelperSocket};
use super::wire::{CommandEvent, CommandProfile, FrameReader, FrameWriter, HelperRequest};
use crate::clock;
use crate::transport::NoticeSink;
use crate::transport::ssh::config::HopOptions;
use crate::transport::ssh::connector::HopConnector;
use crate::transport::ssh::proxy_command::FOLDER_VARIABLE;
use crate::transport::ssh::timer::ConnectTimer;

/// A helper that sends no heartbeat for this long counts as dead, and so do its connections.
const SILENCE_LIMIT: Duration = Duration::from_secs(10);
/// A helper may be ending just as we reach it, and another command may replace it first.
const ATTACH_TRIES: usize = 3;
/// Fewer than a socket's queue holds on macOS, where one more would be refused.
const CONNECTS_AT_ONCE: usize = 64;

pub struct HelperClient {
    settings: HelperSettings,
    pub(super) connector: Arc<HopConnector>,
    notices: Option<NoticeSink>,
    state: Mutex<AttachmentState>,
}

enum AttachmentState {
    NotTried,
    Attached(Arc<HelperAttachment>),
    /// No helper can be had, so this command logs in by itself.
    Unavailable,
}

/// This command, as one helper knows it.
pub struct HelperAttachment {
    pub id: u64,
    /// Canceled when the helper has died or frozen.
    lost: CancellationToken,
    /// Set when a request has failed. If another helper has taken the socket, running processes go on.
    has_failed: AtomicBool,
    socket: HelperSocket,
    connects: Semaphore,
}

impl HelperClient {
    pub fn new(
        settings: HelperSettings,
        connector: Arc<HopConnector>,
        notices: Option<NoticeSink>,
    ) -> Self {
        Self { settings, connector, notices, state: Mutex::new(AttachmentState::NotTried) }
    }

    /// The helper that is to log in with `options`. `None` if this command must do that itself.
    pub(super) async fn attachment(&self, options: &HopOptions) -> Option<Arc<HelperAttachment>> {
        let ssh = self.connector.resolver.program();
        if let Some(reason) = scope::reason_not_to_ask(options, ssh.as_deref()) {
            tracing::debug!(host = %options, "the connection will not be kept, because {reason}");
            return None;
        }
        let mut state = self.state.lock().await;
        match &*state {
            AttachmentState::Attached(helper) if !helper.is_gone() => Some(helper.clone()),
            AttachmentState::Unavailable => None,
            _ => {
                let attached = Box::pin(self.attach()).await.inspect_err(|error| {
                    tracing::info!(%error, "no connection will be kept, because no helper can be had");
                });
                let helper = attached.ok();
                *state =
                    helper.clone().map_or(AttachmentState::Unavailable, AttachmentState::Attached);
                helper
            }
        }
    }

    async fn attach(&self) -> io::Result<Arc<HelperAttachment>> {
        let socket = HelperSocket::locate(&self.settings)?;
        let mut env = (*self.connector.env).clone();
        // This command runs the user's askpass program, when the helper sends it a question.
        env.remove("SSH_ASKPASS");
        let folder = std::env::current_dir().ok().and_then(|path| path.to_str().map(str::to_owned));
        env.extend(folder.map(|folder| (FOLDER_VARIABLE.to_owned(), folder)));
        let id = fastrand::u64(..);
        let request = HelperRequest::Attach(CommandProfile {
            id,
            env,
            can_ask: self.connector.questions().has_prompter(),
            is_logging: tracing::enabled!(tracing::Level::DEBUG),
        });
        for tries_left in (0..=ATTACH_TRIES).rev() {
            let stamp = socket.stamp();
            // A helper that has just been started needs longer on a busy machine.
            let limit = if tries_left == ATTACH_TRIES { ANSWER_LIMIT } else { SILENCE_LIMIT };
            let greeting = async {
                let (mut reader, writer) = socket.request(&request).await.ok()?;
                reader.message::<CommandEvent>().await.map(|_| (reader, writer))
            };
            if let Ok(Some((reader, writer))) = clock::timeout(limit, greeting).await {
                let lost = CancellationToken::new();
                let connector = self.connector.clone();
                tokio::spawn(attend(reader, writer, connector, self.notices.clone(), lost.clone()));
                let has_failed = AtomicBool::new(false);
                let connects = Semaphore::new(CONNECTS_AT_ONCE);
                return Ok(Arc::new(HelperAttachment { id, lost, has_failed, socket, connects }));
            }
            if tries_left > 0 {
                socket.replace(stamp).await?;
            }
        }
        Err(io::Error::other("it does not answer"))
    }
}

impl HelperAttachment {
    /// `None` if the helper is gone.
    pub async fn request(&self, request: &HelperRequest) -> Option<(FrameReader, FrameWriter)> {
        let send = async {
            let _permit = self.connects.acquire().await;
            self.socket.request(request).await.ok()
        };
        self.unless_lost(send).await
    }

    /// Runs work that gives `None` only if the helper has hung up, and stops it if the helper is lost.
    pub async fn unless_lost<T>(&self, work: impl Future<Output = Option<T>>) -> Option<T> {
        let done = tokio::select! {
            // What the helper sent before it died still counts.
            biased;
            done = work => done,
            () = self.lost.cancelled() => None,
        };
        self.has_failed.fetch_or(done.is_none(), Ordering::Relaxed);
        done
    }

    pub fn is_gone(&self) -> bool {
        self.has_failed.load(Ordering::Relaxed) || self.lost.is_cancelled()
    }
}

async fn attend(
    mut reader: FrameReader,
    writer: FrameWriter,
    connector: Arc<HopConnector>,
    notices: Option<NoticeSink>,
    lost: CancellationToken,
) {
    while let Ok(Some(event)) = clock::timeout(SILENCE_LIMIT, reader.message()).await {
        match (event, notices.clone()) {
            (CommandEvent::Notice(lines), Some(show)) => {
                let _ = tokio::task::spawn_blocking(move || show(&lines)).await;
            }
            (CommandEvent::Question(question, echo), _) => {
                let timer = ConnectTimer::new(Duration::ZERO);
                let answer = connector.questions().ask(question, echo, &timer).await;
                let _ = writer.message(&answer).await;
            }
            _ => {}
        }
    }
    tracing::debug!("the helper has ended, or does not answer");
    lost.cancel();
}
