//! Passes a turn and its record's lock from a toybox to a spare, over the spare's socket.
//!
//! The spare first says that it is ready, and only then is the lock sent. So a toybox that gives up on
//! a slow spare still has the only lock, and can start a runner of its own.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;

use crate::protocol::RecordId;

const READY_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
pub struct HandedTurn {
    pub id: RecordId,
    /// The socket of the SSH agent that came with the toybox's connection.
    pub agent: Option<PathBuf>,
}

/// If this fails, the spare does not have the lock.
pub(super) async fn send(mut spare: UnixStream, turn: &HandedTurn, lock: &File) -> io::Result<()> {
    tokio::time::timeout(READY_TIMEOUT, spare.read_u8()).await??;
    let message = serde_json::to_vec(turn)?;
    let send = || {
        let locks = [lock.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&locks));
        Ok(sendmsg(&spare, &[IoSlice::new(&message)], &mut control, SendFlags::empty())?)
    };
    spare.async_io(Interest::WRITABLE, send).await.map(drop)
}

/// This has no time limit, since the toybox takes a lock that it has sent as received.
pub(super) async fn receive(mut toybox: UnixStream) -> io::Result<(HandedTurn, File)> {
    toybox.write_u8(b'\n').await?;
    let mut message = vec![0; 8192];
    let receive = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut buffers = [IoSliceMut::new(&mut message)];
        let length = recvmsg(&toybox, &mut buffers, &mut control, RecvFlags::empty())?.bytes;
        let lock = match control.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(mut locks)) => locks.next(),
            _ => None,
        };
        Ok((length, lock.ok_or(io::ErrorKind::UnexpectedEof)?))
    };
    let (length, lock) = toybox.async_io(Interest::READABLE, receive).await?;
    // The turn's processes must not hold the lock, or a dead runner would seem alive.
    fcntl_setfd(&lock, FdFlags::CLOEXEC)?;
    Ok((serde_json::from_slice(&message[..length])?, lock.into()))
}
