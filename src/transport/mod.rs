//! Takes the route to a host, starts `sh` there, and returns its stdin, stdout, stderr and exit
//! status. The modules above this one decide what runs in that shell, whatever the route.

mod child;
mod notices;
pub mod ssh;

use std::pin::Pin;
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, duplex};
use tokio::sync::{mpsc, oneshot};
use tokio_util::io::StreamReader;
use tracing::Instrument;

pub use self::notices::{ConnectNotices, NoticeRegistry, NoticeSink};
use crate::protocol::Fault;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HostRoute {
    Local,
    /// A `connect` command, which runs its arguments on the host.
    Command(Vec<String>),
    Ssh(ssh::SshTarget),
}

impl HostRoute {
    /// Fails only with a code whose status is `unreachable`. An SSH login is kept for `persist`.
    pub async fn connect(
        &self,
        client: &ssh::SshClient,
        timeout: Duration,
        persist: Duration,
    ) -> Result<HostLink, Fault> {
        Ok(match self {
            Self::Local => HostLink::Child(Vec::new()),
            Self::Command(words) => HostLink::Child(words.clone()),
            Self::Ssh(target) => match client.connect_and_keep(target, timeout, persist).await? {
                Some(connection) => HostLink::Kept(connection),
                None => HostLink::Ssh(client.connect(target, timeout).await?),
            },
        })
    }

    /// The name under which [`NoticeRegistry`] keeps the notices of this route.
    pub fn notice_source(&self) -> String {
        match self {
            Self::Local => "local".to_owned(),
            Self::Command(words) => crate::text::quote_all(words),
            Self::Ssh(target) => target.to_string(),
        }
    }
}

/// A route that is ready to start processes. Clones share its connection.
#[derive(Clone)]
pub enum HostLink {
    /// A child process: these words, then `sh`.
    Child(Vec<String>),
    Ssh(ssh::SshConnection),
    /// A login that the helper holds.
    Kept(ssh::KeptConnection),
}

impl HostLink {
    /// Starts `sh`, reading its script from stdin.
    pub async fn shell(&self) -> Result<HostProcess, Fault> {
        match self {
            Self::Child(prefix) => child::spawn(prefix),
            Self::Ssh(connection) => connection.exec("sh").await,
            Self::Kept(connection) => connection.shell().await,
        }
    }

    pub fn is_closed(&self) -> bool {
        match self {
            Self::Child(_) => false,
            Self::Ssh(connection) => connection.is_closed(),
            Self::Kept(connection) => connection.is_closed(),
        }
    }

    pub fn kept(&self) -> Option<&ssh::KeptConnection> {
        if let Self::Kept(connection) = self { Some(connection) } else { None }
    }

    /// Ends after `limit`. It starts over once if a kept login has had to be replaced, which has a limit
    /// of its own and may wait for the user.
    pub async fn time_limit(&self, limit: Duration) {
        crate::clock::sleep(limit).await;
        if let Self::Kept(connection) = self
            && connection.await_replacement().await
        {
            crate::clock::sleep(limit).await;
        }
    }
}

/// A process on a host.
///
/// Output is bounded: a reader that stops reading stops the process, so read both streams. Dropping
/// `stdin` closes it, and a write fails once the process or the link is gone. Both streams end when
/// the link does. Dropping `exit` abandons the process: the channel is closed, or the child killed.
pub struct HostProcess {
    pub stdin: Pin<Box<dyn AsyncWrite + Send>>,
    pub stdout: Pin<Box<dyn AsyncRead + Send>>,
    pub stderr: Pin<Box<dyn AsyncRead + Send>>,
    pub exit: BoxFuture<'static, ProcessExit>,
}

/// The other ends of a [`HostProcess`]'s streams.
pub struct ProcessPipes {
    pub input: DuplexStream,
    /// Packets are passed on as they are, so an idle session has no buffer for them.
    pub output: mpsc::Sender<Bytes>,
    pub errors: DuplexStream,
}

/// Small, since a pipe keeps its largest size and a fleet has thousands.
const PIPE_BYTES: usize = 8 * 1024;
/// Two of sshd's largest packets. Only a process that is sent this much at once makes its pipe so large.
const INPUT_BYTES: usize = 64 * 1024;

impl HostProcess {
    /// A process whose streams a task serves, until it returns the exit or the process is abandoned.
    pub fn piped<F>(serve: impl FnOnce(ProcessPipes) -> F) -> Self
    where
        F: Future<Output = ProcessExit> + Send + 'static,
    {
        let (mut ended, exit) = oneshot::channel();
        let (process, pipes) = Self::with_pipes(exit);
        let serving = Box::pin(serve(pipes).in_current_span());
        tokio::spawn(async move {
            let exit = tokio::select! {
                exit = serving => exit,
                () = ended.closed() => return,
            };
            let _ = ended.send(exit);
        });
        process
    }

    fn with_pipes(exit: oneshot::Receiver<ProcessExit>) -> (Self, ProcessPipes) {
        let (stdin, input) = duplex(INPUT_BYTES);
        let (output, mut packets) = mpsc::channel::<Bytes>(1);
        let stdout = futures::stream::poll_fn(move |context| packets.poll_recv(context));
        let stdout = StreamReader::new(stdout.map(std::io::Result::Ok));
        let (stderr, errors) = duplex(PIPE_BYTES);
        let exit = async { exit.await.unwrap_or(ProcessExit::Lost("the client stopped".into())) };
        let process = Self {
            stdin: Box::pin(stdin),
            stdout: Box::pin(stdout),
            stderr: Box::pin(stderr),
            exit: Box::pin(exit),
        };
        (process, ProcessPipes { input, output, errors })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
pub enum ProcessExit {
    #[strum(to_string = "exited with status {0}")]
    Code(i32),
    #[strum(to_string = "was killed by signal {0}")]
    Signal(String),
    /// The link was lost, for this reason, before we saw the process end.
    #[strum(to_string = "was cut off: {0}")]
    Lost(String),
}
