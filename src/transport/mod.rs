//! Takes the route to a host, starts `sh` there, and returns its stdin, stdout, stderr and exit
//! status. The modules above this one decide what runs in that shell, whatever the route.

mod child;
mod notices;
pub mod ssh;

use std::pin::Pin;
use std::time::Duration;

use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};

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
    /// Fails only with a code whose status is `unreachable`.
    pub async fn connect(
        &self,
        client: &ssh::SshClient,
        timeout: Duration,
    ) -> Result<HostLink, Fault> {
        Ok(match self {
            Self::Local => HostLink::Child(Vec::new()),
            Self::Command(words) => HostLink::Child(words.clone()),
            Self::Ssh(target) => HostLink::Ssh(client.connect(target, timeout).await?),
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
}

impl HostLink {
    /// Starts `sh`, reading its script from stdin.
    pub async fn shell(&self) -> Result<HostProcess, Fault> {
        match self {
            Self::Child(prefix) => child::spawn(prefix),
            Self::Ssh(connection) => connection.exec("sh").await,
        }
    }

    pub fn is_closed(&self) -> bool {
        matches!(self, Self::Ssh(connection) if connection.is_closed())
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

#[derive(Clone, Debug, PartialEq, Eq, strum::Display)]
pub enum ProcessExit {
    #[strum(to_string = "exited with status {0}")]
    Code(i32),
    #[strum(to_string = "was killed by signal {0}")]
    Signal(String),
    /// The link was lost, for this reason, before we saw the process end.
    #[strum(to_string = "was cut off: {0}")]
    Lost(String),
}
