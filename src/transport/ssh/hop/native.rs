//! One encrypted connection: its key exchange, its keepalives and how it ended.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use russh::client::{self, ChannelOpenHandle, DisconnectReason, Handle, Msg, Session};
use russh::keys::PublicKeyOrCertificate;
use russh::keys::agent::AgentSessionBinding;
use russh::keys::agent::client::AgentClient;
use russh::{Channel, ChannelOpenFailure, Error, Preferred, SshId};
use tokio::net::UnixStream;
use tokio::sync::Semaphore;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{Hop, Stream};
use crate::protocol::{Code, Fault};
use crate::text::one_line;
use crate::transport::Remarks;
use crate::transport::notices::StderrReader;
use crate::transport::ssh::config::release;
use crate::transport::ssh::config::{Options, Release};
use crate::transport::ssh::failure::Failure;
use crate::transport::ssh::faults::{cannot_connect, dropped, is_drop_notice};
use crate::transport::ssh::system::{TUNNEL_REFUSED, is_refusal_by_ssh, no_tunnel};
use crate::transport::ssh::timer::Clock;

/// What a host may send on a channel ahead of its reader. This, twice over, bounds a flood.
const WINDOW: u32 = 256 * 1024;
/// Each connection keeps buffers the size of the largest packet that it has had.
const PACKET: u32 = 16 * 1024;
/// Messages other than data that a channel may have waiting before the whole connection stalls.
const BACKLOG: usize = 4096;
const FORWARDED_AGENTS: usize = 32;

pub struct Wire {
    pub handle: Handle<Handler>,
    pub options: Arc<Options>,
    pub address: Option<IpAddr>,
    pub through: Option<Hop>,
    /// Set if the server says that it is OpenSSH.
    pub release: Option<Release>,
    pub end: Arc<End>,
    /// Whether the login had more to it than keys that sign by themselves.
    pub took_a_person: bool,
    shared: Arc<Shared>,
    /// Until the login is done, dropping the wire cuts it, whatever russh is waiting for.
    unfinished: Option<DropGuard>,
}

#[derive(Default)]
pub struct End {
    pub token: CancellationToken,
    /// Set when the host ended it on purpose.
    said: OnceLock<String>,
    error: OnceLock<String>,
    /// Set when russh ended it over a message that it could not read.
    unreadable: OnceLock<String>,
}

#[derive(Default)]
struct Shared {
    host_key: OnceLock<PublicKeyOrCertificate>,
    /// Set only once the host is trusted and we have logged in.
    agent: OnceLock<(PathBuf, Option<AgentSessionBinding>)>,
}

pub struct Handler {
    end: Arc<End>,
    shared: Arc<Shared>,
    agents: Arc<Semaphore>,
    remarks: Remarks,
}

impl Wire {
    /// Exchanges keys. The host has then proved that it holds [`host_key`](Self::host_key), which
    /// the caller must judge before it sends anything.
    pub async fn handshake(
        mut stream: Stream,
        through: Option<Hop>,
        options: Arc<Options>,
        preferred: Preferred,
        clock: &Clock,
    ) -> Result<Self, Failure> {
        clock.doing("waiting for the SSH handshake");
        let mut config = client::Config::default();
        config.client_id =
            SshId::Standard(concat!("SSH-2.0-codexfleet_", env!("CARGO_PKG_VERSION")).into());
        config.preferred = preferred;
        config.window_size = WINDOW;
        config.maximum_packet_size = PACKET;
        config.channel_buffer_size = BACKLOG;
        config.keepalive_interval = Some(options.alive_interval);
        config.keepalive_max = options.alive_count as usize;
        let end = Arc::<End>::default();
        let shared = Arc::<Shared>::default();
        let agents = Arc::new(Semaphore::new(FORWARDED_AGENTS));
        let remarks = clock.remarks.clone();
        let version = stream.watch_greeting(remarks.clone());
        let handler = Handler { end: end.clone(), shared: shared.clone(), agents, remarks };
        let unfinished = Some(stream.sever.clone().drop_guard());
        let address = stream.address;
        let proxy = stream.proxy.take();
        match client::connect_stream(Arc::new(config), stream, handler).await {
            Ok(handle) => Ok(Self {
                handle,
                options,
                address,
                through,
                release: version.get().and_then(|version| release(version)),
                end,
                took_a_person: false,
                shared,
                unfinished,
            }),
            Err(Error::Disconnect | Error::HUP | Error::IO(_)) if version.get().is_none() => {
                Err(explain_early_close(&options, proxy, clock).await)
            }
            Err(error) => Err(explain(error, &options, &end).await.in_handshake()),
        }
    }

    pub fn host_key(&self) -> &PublicKeyOrCertificate {
        self.shared.host_key.get().expect("the key exchange showed a key")
    }

    /// Opens a stream through this jump host to the host of `options`.
    pub async fn open_tunnel(&self, options: &Options) -> Result<Stream, Failure> {
        let port = options.port;
        let tunnel = self.handle.channel_open_direct_tcpip(
            &options.hostname,
            port.into(),
            "127.0.0.1",
            65535,
        );
        match tunnel.await {
            Ok(channel) => {
                Ok(Stream::new(channel.into_stream(), options, self.end.token.child_token()))
            }
            Err(Error::ChannelOpenFailure(ChannelOpenFailure::AdministrativelyProhibited)) => {
                Err(cannot_connect("the jump host does not allow forwarding to the host")
                    .hint("see AllowTcpForwarding and PermitOpen in `sshd -T` on the jump host")
                    .into())
            }
            Err(Error::ChannelOpenFailure(_)) => {
                Err(cannot_connect(format!("the jump host cannot reach the host's port {port}"))
                    .into())
            }
            Err(_) => {
                let why = self.end.reason().await;
                Err(Failure::Dropped(cannot_connect(format!("lost the jump host: {why}"))))
            }
        }
    }

    /// From here the connection ends in good order, after its last channel.
    pub fn logged_in(mut self) -> Arc<Self> {
        self.unfinished.take().map(DropGuard::disarm);
        Arc::new(self)
    }

    /// Lets the host use our agent, if ssh_config says so. A jump host never gets this far.
    pub fn forward_agent(&self) -> bool {
        let Some(socket) = &self.options.forward_agent else { return false };
        self.shared
            .agent
            .get_or_init(|| (socket.clone(), self.handle.agent_session_binding().cloned()));
        true
    }
}

impl End {
    /// Waits for the end.
    pub async fn reason(&self) -> String {
        self.token.cancelled().await;
        match (self.said.get(), self.error.get()) {
            (Some(said), _) => format!("the host disconnected: {said}"),
            (_, Some(error)) => error.clone(),
            _ => "the connection closed".into(),
        }
    }

    pub fn said(&self) -> Option<&str> {
        self.said.get().map(String::as_str)
    }

    /// What russh said of a message that it could not read.
    pub fn unreadable(&self) -> Option<&str> {
        self.unreadable.get().map(String::as_str)
    }
}

impl client::Handler for Handler {
    type Error = Error;

    async fn check_server_key(&mut self, key: &PublicKeyOrCertificate) -> Result<bool, Error> {
        let shown = key
            .certificate()
            .map_or_else(|| key.public_key().into(), |certificate| certificate.clone().into());
        Ok(self.shared.host_key.set(shown).is_ok())
    }

    /// Tailscale's and others' login links come this way.
    async fn auth_banner(&mut self, banner: &str, _: &mut Session) -> Result<(), Error> {
        self.remarks.hear_line(banner);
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
        let ended = self.end.token.clone();
        tokio::spawn(ended.run_until_cancelled_owned(async move {
            let Ok(mut agent) = UnixStream::connect(socket).await else { return };
            if let Some(binding) = binding {
                // Tells the agent that these requests are the host's; older agents refuse it.
                let _ = AgentClient::connect(&mut agent).bind_session(&binding, true).await;
            }
            reply.accept().await;
            let _ = tokio::io::copy_bidirectional(&mut agent, &mut channel.into_stream()).await;
            drop(permit);
        }));
        Ok(())
    }

    async fn disconnected(&mut self, reason: DisconnectReason<Error>) -> Result<(), Error> {
        let _ = match reason {
            DisconnectReason::ReceivedDisconnect(info) => {
                self.end.said.set(one_line(&info.message, 300))
            }
            DisconnectReason::Error(Error::NoAuthMethod) => {
                self.end.said.set("it offers no login method that we have".into())
            }
            DisconnectReason::Error(error) => {
                if is_unreadable(&error) {
                    let _ = self.end.unreadable.set(one_line(&error.to_string(), 200));
                }
                self.end.error.set(in_words(&error))
            }
        };
        Ok(())
    }
}

impl Drop for Handler {
    fn drop(&mut self) {
        self.end.token.cancel();
    }
}

fn in_words(error: &Error) -> String {
    use std::io::ErrorKind::{BrokenPipe, ConnectionReset, TimedOut, UnexpectedEof};
    match error {
        Error::KeepaliveTimeout => "the host stopped answering".into(),
        Error::IO(error) if error.kind() == TimedOut => "the host stopped answering".into(),
        Error::IO(error)
            if matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof) =>
        {
            "the connection closed".into()
        }
        Error::Disconnect | Error::HUP => "the connection closed".into(),
        other => other.to_string(),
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

/// The stream ended before the server had given its version.
async fn explain_early_close(
    options: &Options,
    proxy: Option<(&str, StderrReader)>,
    clock: &Clock,
) -> Failure {
    let Some((name, stderr)) = proxy else {
        let words = clock.remarks.text();
        let quoted = if is_drop_notice(&words) { "" } else { &words };
        return Failure::Dropped(dropped(&words).quoting(quoted));
    };
    let words = stderr.finish().await;
    if is_drop_notice(&words) {
        return Failure::Dropped(dropped(&words));
    }
    if words.contains(TUNNEL_REFUSED) {
        return no_tunnel(options.port).into();
    }
    let fault =
        cannot_connect(format!("{name} ended before the SSH handshake did")).quoting(&words);
    if words.contains("_exchange_identification") {
        Failure::Dropped(Fault { hint: dropped(&words).hint, ..fault })
    } else if is_refusal_by_ssh(&words) {
        Failure::ProxyRefused(fault.hint("mend the login that the `ssh` in ProxyCommand makes"))
    } else if words.is_empty() && options.proxy_login().is_none() {
        Failure::Dropped(fault)
    } else {
        // A command that fails with a reason of its own, such as a lapsed login, is run once. So is
        // a silent `ssh`, whose login may have been refused.
        Failure::Final(fault)
    }
}

async fn explain(error: Error, options: &Options, end: &End) -> Failure {
    let needs_ssh = |reason| Failure::needs_ssh(Code::ConnectFailed, reason);
    match error {
        Error::NoCommonAlgo { kind, theirs, .. } if options.algorithms.allows(&kind, &theirs) => {
            needs_ssh(format!("the native client has no {kind:?} algorithm that the host offers"))
        }
        Error::NoCommonAlgo { kind, theirs, .. } => {
            let theirs = one_line(&theirs.join(","), 500);
            let message = format!("no {kind:?} algorithm in common; the host offers {theirs}");
            Failure::Refused(cannot_connect(message).hint("allow one of them in ssh_config"))
        }
        Error::Version => Failure::NeedsSsh {
            reason: "the native client cannot read the host's greeting".to_owned(),
            otherwise: cannot_connect("what answers on the port is not an SSH server"),
            at_any_address: true,
        },
        Error::Disconnect | Error::HUP | Error::IO(_) if end.said().is_some() => {
            Failure::Refused(cannot_connect(end.reason().await))
        }
        Error::Disconnect | Error::HUP | Error::IO(_) => {
            cannot_connect("the host closed the connection during the SSH handshake").into()
        }
        error if is_unreadable(&error) => {
            let error = one_line(&error.to_string(), 200);
            needs_ssh(format!("the native client cannot read the host's handshake ({error})"))
        }
        error => Failure::Refused(cannot_connect(format!("the SSH handshake failed: {error}"))),
    }
}
