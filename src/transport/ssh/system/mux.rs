//! Asks a ControlMaster for a session, in the protocol of OpenSSH's PROTOCOL.mux.
//!
//! We make the call ourselves because `ssh` does not report that a master refused a session. It
//! logs in again instead, and a fleet that does so can get this machine blocked.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use bytes::{Buf, BufMut};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::net::unix::pipe;

use crate::transport::ssh::config::HopOptions;
use crate::transport::{HostProcess, ProcessExit};

const HELLO: u32 = 1;
const PROTOCOL_VERSION: u32 = 4;
const NEW_SESSION: u32 = 0x1000_0002;
const EXIT_MESSAGE: u32 = 0x8000_0004;
const SESSION_OPENED: u32 = 0x8000_0006;
const NO_ESCAPE_CHARACTER: u32 = u32::MAX;
/// OpenSSH's limit on the size of a message.
const MESSAGE_LIMIT: u32 = 256 * 1024;

/// Starts `command` on the host. Returns `None` if the master or the host refuses the session.
pub async fn open_session(
    socket: &Path,
    command: &str,
    options: &HopOptions,
) -> io::Result<Option<HostProcess>> {
    let mut master = UnixStream::connect(socket).await?;
    send(&mut master, &[HELLO, PROTOCOL_VERSION].map(u32::to_be_bytes).concat()).await?;
    receive(&mut master).await?;
    send(&mut master, &new_session_message(command, options)).await?;
    let (stdin, master_stdin) = pipe::pipe()?;
    let (master_stdout, stdout) = pipe::pipe()?;
    let (master_stderr, stderr) = pipe::pipe()?;
    send_descriptor(&master, master_stdin.into_blocking_fd()?).await?;
    send_descriptor(&master, master_stdout.into_blocking_fd()?).await?;
    send_descriptor(&master, master_stderr.into_blocking_fd()?).await?;
    if receive(&mut master).await?.first() != Some(&SESSION_OPENED) {
        return Ok(None);
    }
    // The master closes the socket when the session ends, and the session when we close the socket.
    let exit = async move {
        let mut exit = ProcessExit::Lost("the system's ssh gave no exit status".into());
        while let Ok(message) = receive(&mut master).await {
            if let [EXIT_MESSAGE, _session, status] = message[..] {
                exit = ProcessExit::Code(status as i32);
            }
        }
        exit
    };
    Ok(Some(HostProcess {
        stdin: Box::pin(stdin),
        stdout: Box::pin(stdout),
        stderr: Box::pin(stderr),
        exit: Box::pin(exit),
    }))
}

fn new_session_message(command: &str, options: &HopOptions) -> Vec<u8> {
    let wants_agent = options.forward_agent.is_some().into();
    // The type, a call id, an empty reserved string, then: tty, X11, agent, subsystem, escape.
    let numbers = [NEW_SESSION, 0, 0, 0, 0, wants_agent, 0, NO_ESCAPE_CHARACTER];
    let mut message = numbers.map(u32::to_be_bytes).concat();
    let terminal_type = String::new();
    let variables = options.env.iter().map(|(name, value)| format!("{name}={value}"));
    for text in [terminal_type, command.to_owned()].into_iter().chain(variables) {
        message.put_u32(text.len() as u32);
        message.put_slice(text.as_bytes());
    }
    message
}

async fn send(master: &mut UnixStream, message: &[u8]) -> io::Result<()> {
    master.write_all(&[&(message.len() as u32).to_be_bytes(), message].concat()).await
}

/// The next message as 32-bit numbers. We need none of the strings that a message may end with.
async fn receive(master: &mut UnixStream) -> io::Result<Vec<u32>> {
    let mut message = vec![0; master.read_u32().await?.min(MESSAGE_LIMIT) as usize];
    master.read_exact(&mut message).await?;
    Ok(message.chunks_exact(4).map(|mut number| number.get_u32()).collect())
}

async fn send_descriptor(master: &UnixStream, descriptor: OwnedFd) -> io::Result<()> {
    let send = || {
        let descriptors = [descriptor.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        Ok(sendmsg(master, &[IoSlice::new(&[0])], &mut control, SendFlags::empty())?)
    };
    master.async_io(Interest::WRITABLE, send).await.map(drop)
}
