//! Reaches a host through the system's `ssh`, where the native client cannot.
//!
//! A login is a ControlMaster: the user's own if one is alive, or else one that we start and that
//! ends with us. We ask the master for each session, and a short `ssh` asks it for each tunnel.

mod explain;
mod invocation;
mod mux;

use std::io::{ErrorKind, PipeWriter};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::FutureExt;
use russh::keys::ssh_key::public::KeyData;
use tokio::net::UnixStream;
use tokio::process::{Child, ChildStdin, Command};

pub use self::explain::{TUNNEL_REFUSED, is_refusal_by_ssh, no_tunnel};
pub use self::invocation::SshInvocation;
use super::NewHostKey;
use super::askpass::{QuestionRelay, private_folder};
use super::config::HopOptions;
use super::failure::{ConnectFailure, ConnectResult};
use super::faults::cannot_connect;
use super::known_hosts::{self, LineMarker};
use super::questions::LoginQuestions;
use super::timer::ConnectTimer;
use super::trust::HostKeyStore;
use crate::protocol::{Fault, FaultCode};
use crate::transport::HostProcess;
use crate::transport::notices::StderrReader;

/// Precedes the reason why the native client is not used.
pub const THROUGH_SSH: &str = "through the system's ssh, because ";
/// `ssh` prints nothing when its login has worked, so we look for its socket this often.
const SOCKET_POLL: Duration = Duration::from_millis(10);
/// A master whose link has frozen, as after a laptop's sleep, still accepts requests. It counts as
/// alive only if the host ends a session within this time.
const PROBE_LIMIT: Duration = Duration::from_secs(10);

pub struct ControlMaster {
    invocation: SshInvocation,
    socket: PathBuf,
    listed_keys: OnceLock<Vec<(LineMarker, Option<KeyData>)>>,
    /// `None` for a master that the user started.
    process: Option<MasterProcess>,
}

/// Closing either pipe ends the process.
struct MasterProcess {
    _held_pipe: PipeWriter,
    _stdin: Option<ChildStdin>,
    _child: Child,
}

impl ControlMaster {
    /// The user's master at `socket`, if it is alive.
    pub async fn of_user(
        invocation: SshInvocation,
        socket: &Path,
        timer: &ConnectTimer,
    ) -> Option<Self> {
        let master = Self::new(invocation, socket.to_owned(), None);
        if master.is_closed() {
            return None;
        }
        // A refusal also shows that the host answers.
        let probe = async {
            let options = HopOptions { forward_agent: None, ..HopOptions::clone(master.options()) };
            if let Some(process) = mux::open_session(socket, "sh", &options).await? {
                drop((process.stdin, process.stdout, process.stderr));
                process.exit.await;
            }
            std::io::Result::Ok(())
        };
        let limit = Some(timer.limit).filter(|limit| !limit.is_zero()).unwrap_or(PROBE_LIMIT);
        let ended = timer.paused(crate::clock::timeout(limit.min(PROBE_LIMIT), probe));
        if matches!(ended.await, Ok(Ok(()))) && !master.is_closed() {
            return Some(master);
        }
        tracing::info!(socket = %socket.display(), "the ControlMaster does not answer");
        None
    }

    pub async fn log_in(
        invocation: SshInvocation,
        questions: &LoginQuestions,
        timer: &ConnectTimer,
    ) -> ConnectResult<Self> {
        timer.set_step("waiting for the system's ssh to log in");
        let (watched, held_pipe) =
            std::io::pipe().map_err(|error| invocation.cannot_run(&error))?;
        let folder = private_folder()?;
        let socket = folder.path().join("master");
        let script = ["/bin/sh", "-c", include_str!("master.sh"), "sh"].map(Into::into);
        let words = script.into_iter().chain([folder.path().into()]);
        let mut command = invocation.command(words.chain(invocation.login(&socket)).collect());
        let mut relay = QuestionRelay::attach(&mut command).await?;
        command.stdin(Stdio::piped()).stdout(watched).stderr(Stdio::piped());
        let mut child = command.spawn().map_err(|error| invocation.cannot_run(&error))?;
        // From here on, the script removes the folder.
        let _ = folder.keep();
        let stdin = child.stdin.take();
        let stderr = StderrReader::start(&mut child, &timer.notices);
        let listening = async {
            while !is_listening(&socket) {
                tokio::time::sleep(SOCKET_POLL).await;
            }
        };
        tokio::select! {
            () = listening => {}
            fault = relay.serve(questions, &invocation.options, timer) => {
                return Err(ConnectFailure::Refused(fault));
            }
            status = child.wait() => {
                let code = status.ok().and_then(|status| status.code());
                return Err(explain::failure(&invocation, code, &stderr.finish().await));
            }
        }
        let process = MasterProcess { _held_pipe: held_pipe, _stdin: stdin, _child: child };
        Ok(Self::new(invocation, socket, Some(process)))
    }

    fn new(invocation: SshInvocation, socket: PathBuf, process: Option<MasterProcess>) -> Self {
        Self { invocation, socket, listed_keys: OnceLock::new(), process }
    }

    pub fn note_listed_keys(&self, trust: &HostKeyStore) {
        let _ = self.listed_keys.set(trust.listing(self.options()).keys());
    }

    /// Whether the known_hosts lines for this jump host and its own jump hosts are unchanged since
    /// `note_listed_keys`. We never saw their keys, so after a change `ssh` must check them again.
    pub fn is_still_listed(&self, trust: &HostKeyStore) -> bool {
        self.listed_keys.get() == Some(&trust.listing(self.options()).keys())
            && self.invocation.jump.as_ref().is_none_or(|jump| jump.is_still_listed(trust))
    }

    /// False for a master that the user has started.
    pub fn is_ours(&self) -> bool {
        self.process.is_some()
    }

    pub fn jump_host(&self) -> Option<Arc<Self>> {
        self.invocation.jump.clone()
    }

    pub fn options(&self) -> &Arc<HopOptions> {
        &self.invocation.options
    }

    /// Completes "through the system's ssh, because …".
    pub fn reason(&self) -> &str {
        &self.invocation.reason
    }

    pub fn is_closed(&self) -> bool {
        !is_listening(&self.socket)
    }

    /// Returns `None` if the host allows no more sessions on this login.
    pub async fn exec(self: &Arc<Self>, command: &str) -> Result<Option<HostProcess>, Fault> {
        let failed = |error| cannot_connect(format!("the system's ssh opened no session: {error}"));
        let process = mux::open_session(&self.socket, command, self.options()).await;
        // The login must last as long as the process.
        let master = self.clone();
        Ok(process.map_err(failed)?.map(|process| {
            let exit = process.exit.inspect(move |_| drop(master));
            HostProcess { exit: exit.boxed(), ..process }
        }))
    }

    /// A command whose stdin and stdout lead through this jump host to `destination`.
    pub fn tunnel(&self, destination: &HopOptions) -> Command {
        self.invocation.command(self.invocation.tunnel(&self.socket, destination))
    }
}

/// Has `ssh` check the host's key without a login. It writes an unknown key to a temporary file.
pub async fn scan(invocation: SshInvocation, timer: &ConnectTimer) -> ConnectResult<()> {
    timer.set_step("waiting for the system's ssh to check the host's key");
    let folder = private_folder()?;
    let new_keys = folder.path().join("known_hosts");
    let mut command = invocation.command(invocation.scan(&new_keys));
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().map_err(|error| invocation.cannot_run(&error))?;
    let stderr = StderrReader::start(&mut child, &timer.notices);
    let code = child.wait().await.ok().and_then(|status| status.code());
    if let Some(line) = std::fs::read_to_string(&new_keys).unwrap_or_default().lines().next() {
        let key = known_hosts::key_of_line(line).ok_or_else(|| {
            let message = "the host's key is new, and of a type that we lack";
            Fault::new(FaultCode::HostKeyUnknown, message).hint("confirm it with `ssh HOST true`")
        })?;
        return Err(ConnectFailure::UnknownKey(NewHostKey::new(key, invocation.options).into()));
    }
    match explain::failure(&invocation, code, &stderr.finish().await) {
        ConnectFailure::Refused(fault) if fault.code == FaultCode::AuthFailed => Ok(()),
        _ if code == Some(0) => Ok(()),
        failure => Err(failure),
    }
}

/// Never blocks: a socket whose queue is full has a listener.
fn is_listening(socket: &Path) -> bool {
    match UnixStream::connect(socket).now_or_never() {
        Some(Err(error)) => error.kind() == ErrorKind::WouldBlock,
        Some(Ok(_)) | None => true,
    }
}
