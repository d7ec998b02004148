//! One russh connection on a byte stream: its key exchange, the forwarded agent, and why it ended.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};

use russh::client::{self, ChannelOpenHandle, DisconnectReason, Handle, Msg, Session};
use russh::keys::PublicKeyOrCertificate;
use russh::keys::agent::AgentSessionBinding;
use russh::keys::agent::client::AgentClient;
use russh::{Channel, ChannelOpenFailure, Error, Preferred, SshId};
use tokio::net::UnixStream;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::idle_channels::{IdleChannels, OpenedChannel};
use super::{HopConnection, SshStream};
use crate::protocol::{Fault, FaultCode};
use crate::text::one_line;
use crate::transport::ConnectNotices;
use crate::transport::notices::StderrReader;
use crate::transport::ssh::config::{HopOptions, OpenSshRelease, release};
use crate::transport::ssh::failure::{ConnectFailure, ConnectResult};
use crate::transport::ssh::faults::{cannot_connect, dropped_fault, is_drop_notice};
use crate::transport::ssh::system::{TUNNEL_REFUSED, is_refusal_by_ssh, no_tunnel};
use crate::transport::ssh::timer::ConnectTimer;

/// How much a host may send on a channel before we read it. We buffer at most twice this.
const WINDOW_BYTES: u32 = 256 * 1024;
/// Each connection keeps buffers the size of the largest packet that it has had.
const PACKET_BYTES: u32 = 16 * 1024;
/// OpenSSH's sizes. A channel receives one window in each round trip: 25 MB/s at 80 ms, in place of 3.
const WIDE_WINDOW_BYTES: u32 = 2 << 20;
const WIDE_PACKET_BYTES: u32 = 32 * 1024;
/// Only this many connections at a time have those sizes, so a fleet that floods costs little more
/// memory. Together they already receive more than a controller's link carries.
static WIDE_CONNECTIONS: Semaphore = Semaphore::const_new(16);
/// Messages other than data that a channel may have waiting before the whole connection stalls.
const CHANNEL_BACKLOG: usize = 4096;
const FORWARDED_AGENTS: usize = 32;

pub struct NativeConnection {
    pub handle: Handle<RusshHandler>,
    pub options: Arc<HopOptions>,
    pub address: Option<IpAddr>,
    pub jump_host: Option<HopConnection>,
    /// Set if the server says that it is OpenSSH.
    pub release: Option<OpenSshRelease>,
    pub end: Arc<ConnectionEnd>,
    /// Whether the login needed the user: a password, a code or a touch on a security key.
    pub needed_user: bool,
    shared: Arc<HandlerState>,
    idle_channels: IdleChannels,
    /// Until the login is done, dropping this closes the stream, whatever russh is waiting for.
    unfinished: Option<DropGuard>,
    _wide: Option<SemaphorePermit<'static>>,
}

#[derive(Default)]
pub struct ConnectionEnd {
    pub token: CancellationToken,
    /// Set when the host sent a disconnect message.
    pub host_reason: OnceLock<String>,
    error: OnceLock<String>,
    /// Set when russh ended the connection over a message that it could not read.
    pub unreadable: OnceLock<String>,
}

#[derive(Default)]
struct HandlerState {
    host_key: OnceLock<PublicKeyOrCertificate>,
    /// Set only once the host is trusted and we have logged in.
    agent: OnceLock<(PathBuf, Option<AgentSessionBinding>)>,
    /// Canceled while the host may not use the agent.
    agent_gate: Mutex<CancellationToken>,
}

pub struct RusshHandler {
    end: Arc<ConnectionEnd>,
    shared: Arc<HandlerState>,
    agents: Arc<Semaphore>,
    notices: ConnectNotices,
}

impl NativeConnection {
    /// Exchanges keys. The host has then proved that it holds [`host_key`](Self::host_key). The
    /// caller must check that key before it sends anything.
    pub async fn handshake(
        mut stream: SshStream,
        jump_host: Option<HopConnection>,
        options: Arc<HopOptions>,
        preferred: Preferred,
        timer: &ConnectTimer,
    ) -> ConnectResult<Self> {
        timer.set_step("waiting for the SSH handshake");
        let mut config = client::Config::default();
        config.client_id =
            SshId::Standard(concat!("SSH-2.0-codexfleet_", env!("CARGO_PKG_VERSION")).into());
        config.preferred = preferred;
        let wide = WIDE_CONNECTIONS.try_acquire().ok();
        (config.window_size, config.maximum_packet_size) = match wide {
            Some(_) => (WIDE_WINDOW_BYTES, WIDE_PACKET_BYTES),
            None => (WINDOW_BYTES, PACKET_BYTES),
        };
        config.channel_buffer_size = CHANNEL_BACKLOG;
        config.keepalive_interval = Some(options.alive_interval);
        config.keepalive_max = options.alive_count as usize;
        let end = Arc::<ConnectionEnd>::default();
        let shared = Arc::<HandlerState>::default();
        let agents = Arc::new(Semaphore::new(FORWARDED_AGENTS));
        let notices = timer.notices.clone();
        let version = stream.watch_greeting(notices.clone());
        let handler = RusshHandler { end: end.clone(), shared: shared.clone(), agents, notices };
        let unfinished = Some(stream.cancel.clone().drop_guard());
        let address = stream.address;
        let proxy = stream.proxy.take();
        match client::connect_stream(Arc::new(config), stream, handler).await {
            Ok(handle) => Ok(Self {
                handle,
                options,
                address,
                jump_host,
                release: version.get().and_then(|version| release(version)),
                end,
                needed_user: false,
                shared,
                idle_channels: IdleChannels::default(),
                unfinished,
                _wide: wide,
            }),
            Err(Error::Disconnect | Error::HUP | Error::IO(_)) if version.get().is_none() => {
                Err(explain_early_close(&options, proxy, timer).await)
            }
            Err(error) => Err(explain(error, &options, &end).await.in_handshake()),
        }
    }

    pub fn host_key(&self) -> &PublicKeyOrCertificate {
        self.shared.host_key.get().expect("the key exchange showed a key")
    }

    /// Only OpenSSH is asked for channels ahead of need, since a gateway may count each as a login.
    pub(super) async fn open_session(self: &Arc<Self>) -> OpenedChannel {
        let open = || {
            let connection = self.clone();
            tokio::spawn(async move { connection.handle.channel_open_session().await })
        };
        if self.release.is_some()
            && !self.handle.is_closed()
            && let Some(channel) = self.idle_channels.take(open).await
        {
            return Ok(channel);
        }
        self.handle.channel_open_session().await
    }

    /// Opens a stream through this jump host to the host of `options`.
    pub async fn open_tunnel(&self, options: &HopOptions) -> ConnectResult<SshStream> {
        let HopOptions { hostname, port, .. } = options;
        let tunnel =
            self.handle.channel_open_direct_tcpip(hostname, (*port).into(), "127.0.0.1", 65535);
        match tunnel.await {
            Ok(channel) => {
                Ok(SshStream::new(channel.into_stream(), options, self.end.token.child_token()))
            }
            Err(Error::ChannelOpenFailure(ChannelOpenFailure::AdministrativelyProhibited)) => {
                let fault = cannot_connect("the jump host does not allow forwarding to the host");
                let hint = "see AllowTcpForwarding and PermitOpen in `sshd -T` on the jump host";
                Err(fault.hint(hint).into())
            }
            Err(Error::ChannelOpenFailure(_)) => {
                let message = format!("the jump host cannot reach the host's port {port}");
                Err(cannot_connect(message).into())
            }
            Err(_) => {
                let why = self.end.reason().await;
                Err(ConnectFailure::Dropped(cannot_connect(format!("lost the jump host: {why}"))))
            }
        }
    }

    /// After this, the connection closes cleanly once its last channel is gone.
    pub fn logged_in(mut self) -> Arc<Self> {
        self.unfinished.take().map(DropGuard::disarm);
        Arc::new(self)
    }

    /// Lets the host use our agent, if ssh_config says so. This is never called for a jump host.
    pub fn forward_agent(&self) -> bool {
        let Some(socket) = &self.options.forward_agent else { return false };
        let binding = self.handle.agent_session_binding();
        self.shared.agent.get_or_init(|| (socket.clone(), binding.cloned()));
        true
    }

    /// With `false`, refuses the host our agent and ends its open uses of it, until a call with `true`.
    pub fn serve_agent(&self, is_served: bool) {
        let mut gate = self.shared.agent_gate.lock().expect("no holder panics");
        if !is_served {
            gate.cancel();
        } else if gate.is_cancelled() {
            *gate = CancellationToken::new();
        }
    }
}

impl ConnectionEnd {
    /// Waits for the connection to end.
    pub async fn reason(&self) -> String {
        self.token.cancelled().await;
        match (self.host_reason.get(), self.error.get()) {
            (Some(host_reason), _) => format!("the host disconnected: {host_reason}"),
            (_, Some(error)) => error.clone(),
            _ => "the connection closed".into(),
        }
    }
}

impl client::Handler for RusshHandler {
    type Error = Error;

    async fn check_server_key(&mut self, key: &PublicKeyOrCertificate) -> Result<bool, Error> {
        let shown = key
            .certificate()
            .map_or_else(|| key.public_key().into(), |certificate| certificate.clone().into());
        Ok(self.shared.host_key.set(shown).is_ok())
    }

    /// Tailscale and others send their sign-in links in a banner.
    async fn auth_banner(&mut self, banner: &str, _: &mut Session) -> Result<(), Error> {
        self.notices.append_line(banner);
        Ok(())
    }

    async fn server_channel_open_agent_forward(
        &mut self,
        channel: Channel<Msg>,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Error> {
        // Dropping `reply` refuses the channel.
        let Some((socket, binding)) = self.shared.agent.get().cloned() else { return Ok(()) };
        let Ok(permit) = self.agents.clone().try_acquire_owned() else { return Ok(()) };
        let gate = self.shared.agent_gate.lock().expect("no holder panics").clone();
        let serve = gate.run_until_cancelled_owned(async move {
            let Ok(mut agent) = UnixStream::connect(socket).await else { return };
            if let Some(binding) = binding {
                // Tells the agent that these requests are the host's; older agents refuse it.
                let _ = AgentClient::connect(&mut agent).bind_session(&binding, true).await;
            }
            reply.accept().await;
            let _ = tokio::io::copy_bidirectional(&mut agent, &mut channel.into_stream()).await;
            drop(permit);
        });
        tokio::spawn(self.end.token.clone().run_until_cancelled_owned(serve));
        Ok(())
    }

    async fn disconnected(&mut self, reason: DisconnectReason<Error>) -> Result<(), Error> {
        let _ = match reason {
            DisconnectReason::ReceivedDisconnect(info) => {
                self.end.host_reason.set(one_line(&info.message, 300))
            }
            DisconnectReason::Error(Error::NoAuthMethod) => {
                self.end.host_reason.set("it offers no login method that we have".into())
            }
            DisconnectReason::Error(error) => {
                if is_unreadable(&error) {
                    let _ = self.end.unreadable.set(one_line(&error.to_string(), 200));
                }
                self.end.error.set(describe_error(&error))
            }
        };
        Ok(())
    }
}

impl Drop for RusshHandler {
    fn drop(&mut self) {
        self.end.token.cancel();
    }
}

fn describe_error(error: &Error) -> String {
    use std::io::ErrorKind::{BrokenPipe, ConnectionReset, TimedOut, UnexpectedEof};
    let kind = if let Error::IO(error) = error { Some(error.kind()) } else { None };
    match (error, kind) {
        (Error::KeepaliveTimeout, _) | (_, Some(TimedOut)) => "the host stopped answering".into(),
        (Error::Disconnect | Error::HUP, _)
        | (_, Some(BrokenPipe | ConnectionReset | UnexpectedEof)) => "the connection closed".into(),
        _ => error.to_string(),
    }
}

/// Whether russh stopped at something that OpenSSH may take, such as text that is not UTF-8. A
/// signature that does not verify is never such an error.
fn is_unreadable(error: &Error) -> bool {
    use russh::keys::ssh_key::Error as KeyError;
    match error {
        Error::SshEncoding(_) | Error::Utf8(_) | Error::UnknownAlgo | Error::PacketSize(_) => true,
        Error::SshKey(error) | Error::Keys(russh::keys::Error::SshKey(error)) => {
            !matches!(error, KeyError::Crypto | KeyError::CertificateValidation)
        }
        Error::Keys(russh::keys::Error::SshEncoding(_)) => true,
        _ => false,
    }
}

/// Explains a stream that ended before the server sent its version.
async fn explain_early_close(
    options: &HopOptions,
    proxy: Option<(&str, StderrReader)>,
    timer: &ConnectTimer,
) -> ConnectFailure {
    let Some((name, stderr)) = proxy else {
        let words = timer.notices.text();
        let quoted = if is_drop_notice(&words) { "" } else { &words };
        return ConnectFailure::Dropped(dropped_fault(&words).quoting(quoted));
    };
    let words = stderr.finish().await;
    if is_drop_notice(&words) {
        return ConnectFailure::Dropped(dropped_fault(&words));
    }
    if words.contains(TUNNEL_REFUSED) {
        return no_tunnel(options.port).into();
    }
    let fault =
        cannot_connect(format!("{name} ended before the SSH handshake did")).quoting(&words);
    if words.contains("_exchange_identification") {
        ConnectFailure::Dropped(Fault { hint: dropped_fault(&words).hint, ..fault })
    } else if is_refusal_by_ssh(&words) {
        let hint = "fix the login that the `ssh` in ProxyCommand makes";
        ConnectFailure::ProxyRefused(fault.hint(hint))
    } else if words.is_empty() && options.proxy_login().is_none() {
        ConnectFailure::Dropped(fault)
    } else {
        // Do not retry a command that gave its own reason, such as an expired login. Nor a silent
        // `ssh`, whose login may have been refused.
        ConnectFailure::Final(fault)
    }
}

async fn explain(error: Error, options: &HopOptions, end: &ConnectionEnd) -> ConnectFailure {
    let needs_ssh = |reason| ConnectFailure::needs_ssh(FaultCode::ConnectFailed, reason);
    match error {
        Error::NoCommonAlgo { kind, theirs, .. } if options.algorithms.allows(&kind, &theirs) => {
            needs_ssh(format!("the native client has no {kind:?} algorithm that the host offers"))
        }
        Error::NoCommonAlgo { kind, theirs, .. } => {
            let theirs = one_line(&theirs.join(","), 500);
            let message = format!("no {kind:?} algorithm in common; the host offers {theirs}");
            ConnectFailure::Refused(cannot_connect(message).hint("allow one of them in ssh_config"))
        }
        Error::Version => ConnectFailure::NeedsSsh {
            reason: "the native client cannot read the host's greeting".to_owned(),
            otherwise: cannot_connect("what answers on the port is not an SSH server"),
            at_any_address: true,
        },
        Error::Disconnect | Error::HUP | Error::IO(_) if end.host_reason.get().is_some() => {
            ConnectFailure::Refused(cannot_connect(end.reason().await))
        }
        Error::Disconnect | Error::HUP | Error::IO(_) => {
            cannot_connect("the host closed the connection during the SSH handshake").into()
        }
        error if is_unreadable(&error) => {
            let error = one_line(&error.to_string(), 200);
            needs_ssh(format!("the native client cannot read the host's handshake ({error})"))
        }
        error => {
            ConnectFailure::Refused(cannot_connect(format!("the SSH handshake failed: {error}")))
        }
    }
}
