//! The byte streams that SSH runs over: a socket, a ProxyCommand, or a tunnel through a jump host.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::process::Stdio;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use rustix::process::{Pid, Signal};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpSocket, TcpStream, lookup_host};
use tokio::process::{Child, Command};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use crate::protocol::Fault;
use crate::transport::ConnectNotices;
use crate::transport::notices::StderrReader;
use crate::transport::ssh::config::{AddressFamily, HopOptions};
use crate::transport::ssh::failure::{ConnectFailure, ConnectResult};
use crate::transport::ssh::faults::{bad_config, cannot_connect};
use crate::transport::ssh::timer::ConnectTimer;

/// How long one address has before the next is tried beside it (RFC 8305).
const HEAD_START: Duration = Duration::from_millis(250);
const GREETING_LINE_LIMIT: usize = 2048;

/// russh's task cannot be stopped from outside, and sends no keepalive while a write is blocked. So
/// the stream itself fails when it is canceled, or when a write has been blocked for too long.
pub struct SshStream {
    /// The server's address, when there is no proxy.
    pub address: Option<IpAddr>,
    pub cancel: CancellationToken,
    /// The name and the stderr of the command that carries the stream.
    pub proxy: Option<(&'static str, StderrReader)>,
    greeting: Option<GreetingReader>,
    io: Pin<Box<dyn DuplexIo>>,
    canceled: Pin<Box<WaitForCancellationFutureOwned>>,
    write_timeout: Duration,
    stuck: Option<BoxFuture<'static, ()>>,
    _command: Option<HangUpOnDrop>,
}

pub(super) trait DuplexIo: AsyncRead + AsyncWrite + Send {}
impl<T: AsyncRead + AsyncWrite + Send> DuplexIo for T {}

/// Watches the incoming bytes up to the server's version. When the handshake fails, russh tells us
/// neither that version nor the lines before it.
struct GreetingReader {
    line: Vec<u8>,
    notices: ConnectNotices,
    version: Arc<OnceLock<String>>,
}

impl GreetingReader {
    fn read(&mut self, bytes: &[u8]) {
        for part in bytes.split_inclusive(|byte| *byte == b'\n') {
            if self.version.get().is_some() {
                return;
            }
            self.line.extend(part.iter().take(GREETING_LINE_LIMIT - self.line.len()));
            if part.ends_with(b"\n") {
                let line = String::from_utf8_lossy(&std::mem::take(&mut self.line)).into_owned();
                if line.starts_with("SSH-") {
                    let _ = self.version.set(line);
                } else {
                    self.notices.append_line(&line);
                }
            }
        }
    }
}

impl SshStream {
    pub async fn socket(options: &HopOptions) -> ConnectResult<Self> {
        let unresolved = |error| cannot_connect(format!("cannot resolve the name: {error}"));
        let found = lookup_host((&*options.hostname, options.port)).await.map_err(unresolved)?;
        let mut addresses = found.filter(|address| match options.family {
            AddressFamily::Any => true,
            AddressFamily::V4 => address.is_ipv4(),
            AddressFamily::V6 => address.is_ipv6(),
        });
        let mut attempts = FuturesUnordered::new();
        let mut last_error = None;
        let socket = loop {
            attempts.extend(addresses.next().map(|address| connect(address, options.bind_address)));
            match tokio::time::timeout(HEAD_START, attempts.next()).await {
                Ok(Some(Ok(socket))) => break socket,
                Ok(Some(Err(error))) => last_error = Some(error),
                Ok(None) => return Err(connect_failure(last_error, options.port)),
                Err(_still_trying) => {}
            }
        };
        let address = socket.peer_addr().ok().map(|address| address.ip());
        Ok(Self { address, ..Self::new(socket, options, CancellationToken::new()) })
    }

    /// `name` is what error messages call the command.
    pub fn command(
        mut command: Command,
        name: &'static str,
        options: &HopOptions,
        timer: &ConnectTimer,
    ) -> Result<Self, Fault> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // Ctrl-C must reach only us, or the link would close before we could stop its turn.
        let mut child = command.process_group(0).spawn().map_err(|error| {
            let program = command.as_std().get_program().display();
            bad_config(format!("cannot run {name} with {program}: {error}"))
        })?;
        let stdin = child.stdin.take().expect("stdin is piped");
        let stdout = child.stdout.take().expect("stdout is piped");
        Ok(Self {
            proxy: Some((name, StderrReader::start(&mut child, &timer.notices))),
            _command: Some(HangUpOnDrop(child)),
            ..Self::new(tokio::io::join(stdout, stdin), options, CancellationToken::new())
        })
    }

    /// Returns the cell that will hold the server's version. Lines before it go to `notices`.
    pub fn watch_greeting(&mut self, notices: ConnectNotices) -> Arc<OnceLock<String>> {
        let greeting = GreetingReader { line: Vec::new(), notices, version: Arc::default() };
        self.greeting.insert(greeting).version.clone()
    }

    pub(super) fn new(
        io: impl DuplexIo + 'static,
        options: &HopOptions,
        cancel: CancellationToken,
    ) -> Self {
        let intervals = options.alive_count.saturating_add(1);
        Self {
            address: None,
            proxy: None,
            greeting: None,
            io: Box::pin(io),
            canceled: Box::pin(cancel.clone().cancelled_owned()),
            cancel,
            write_timeout: options.alive_interval.saturating_mul(intervals),
            stuck: None,
            _command: None,
        }
    }

    fn check(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        match self.canceled.as_mut().poll(cx) {
            Poll::Ready(()) => Err(io::Error::other("the connection to the jump host was lost")),
            Poll::Pending => Ok(()),
        }
    }
}

impl AsyncRead for SshStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // Bytes that arrived before the jump host was lost are still delivered.
        let filled_before = buffer.filled().len();
        let read = self.io.as_mut().poll_read(cx, buffer);
        if let Some(greeting) = &mut self.greeting {
            greeting.read(&buffer.filled()[filled_before..]);
        }
        if read.is_pending() {
            self.check(cx)?;
        }
        read
    }
}

impl AsyncWrite for SshStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if let written @ Poll::Ready(_) = self.io.as_mut().poll_write(cx, bytes) {
            self.stuck = None;
            return written;
        }
        self.check(cx)?;
        let write_timeout = self.write_timeout;
        let stuck = self.stuck.get_or_insert_with(|| Box::pin(crate::clock::sleep(write_timeout)));
        stuck.as_mut().poll(cx).map(|()| Err(io::ErrorKind::TimedOut.into()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io.as_mut().poll_flush(cx)
    }

    /// Dropping closes the stream, and an error here would hide from us why russh stopped.
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

/// Sends SIGHUP to a proxy, as OpenSSH does, since some do not exit when their pipes close.
struct HangUpOnDrop(Child);

impl Drop for HangUpOnDrop {
    fn drop(&mut self) {
        if let Some(group) = self.0.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            let _ = rustix::process::kill_process_group(group, Signal::HUP);
        }
    }
}

async fn connect(address: SocketAddr, from: Option<IpAddr>) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    if let Some(from) = from {
        socket.bind((from, 0).into())?;
    }
    socket.set_nodelay(true)?;
    socket.connect(address).await
}

fn connect_failure(error: Option<io::Error>, port: u16) -> ConnectFailure {
    let Some(error) = error else {
        return cannot_connect("the name has no address of the AddressFamily asked for").into();
    };
    let fault = cannot_connect(format!("cannot connect to port {port}: {error}"));
    if error.kind() == io::ErrorKind::ConnectionReset {
        ConnectFailure::Dropped(fault)
    } else if error.raw_os_error() == Some(rustix::io::Errno::MFILE.raw_os_error()) {
        fault.hint("lower `--parallel`, or raise the limit with `ulimit -n`").into()
    } else {
        fault.into()
    }
}
