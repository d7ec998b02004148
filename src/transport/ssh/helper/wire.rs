//! What a command and its helper say to each other. Each request has a socket connection of its own,
//! so a reader that stops holds up nothing else, and closing the connection cancels the request.
//!
//! A frame is its length, a byte for its kind, and then a JSON message or a piece of a stream.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::{Buf, BytesMut};
use futures::StreamExt;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::Mutex;
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};

use crate::protocol::Fault;
use crate::transport::ProcessExit;
use crate::transport::ssh::config::HopOptions;
use crate::transport::ssh::{AnswerEcho, ControllerEnv, SshTarget};

/// How often the helper shows a command that it is alive.
pub const HEARTBEAT: Duration = Duration::from_secs(1);
const HEADER_BYTES: usize = 5;

/// The first message on a connection.
#[derive(Serialize, Deserialize)]
pub enum HelperRequest {
    /// Lasts as long as the command. Answered by [`CommandEvent`]s.
    Attach(CommandProfile),
    /// Lasts as long as the command uses the login. Answered by [`LeaseEvent`]s.
    Lease(Box<LeaseRequest>),
    /// Answered by [`ShellEvent`]s and the shell's output.
    Shell { lease: u64, source: ShellSource },
    /// Answered by whether the host has replied in time. If not, the login is no longer kept.
    Probe { lease: u64 },
    /// Closes the logins on these targets, or all, once their waiting shells have run `last_script`.
    /// Answered by their targets. It is also sent to the helpers of other builds, so it must not change.
    Disconnect { targets: Option<Vec<SshTarget>>, last_script: String },
}

#[derive(Clone, Serialize, Deserialize)]
pub struct CommandProfile {
    pub id: u64,
    pub env: ControllerEnv,
    pub can_ask: bool,
    pub is_logging: bool,
}

#[derive(Serialize, Deserialize)]
pub enum CommandEvent {
    Alive,
    Notice(String),
    /// The command replies with an `Option<String>`.
    Question(String, AnswerEcho),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct LeaseRequest {
    pub command: u64,
    pub options: Arc<HopOptions>,
    pub timeout: Duration,
    pub persist: Duration,
}

#[derive(Serialize, Deserialize)]
pub enum LeaseEvent {
    Log(String),
    /// All that the host or its proxy has said so far, while the login waits.
    Notices(String),
    /// After this, the command may send a `(key, value)` for each note that it wants kept.
    Granted(LeaseGrant),
    Refused(Fault),
}

#[derive(Serialize, Deserialize)]
pub struct LeaseGrant {
    pub id: u64,
    /// Whether the login was made for an earlier lease.
    pub is_reused: bool,
    pub fallback: Option<String>,
    pub notes: BTreeMap<String, String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum ShellSource {
    /// A waiting shell if there is one.
    Any,
    New,
    /// A new shell that must first claim this ticket, which we asked another to claim at this time.
    InPlaceOf(String, SystemTime),
}

#[derive(Serialize, Deserialize)]
pub enum ShellEvent {
    /// With a ticket, the shell runs its input only if [`Self::Claim`] then says so.
    Opened {
        ticket: Option<String>,
    },
    Refused {
        fault: Fault,
        is_login_closed: bool,
    },
    Claim(bool),
    Exited {
        exit: ProcessExit,
        is_login_closed: bool,
    },
}

/// An empty frame ends its stream.
#[derive(Clone, Copy, PartialEq, strum::FromRepr)]
#[repr(u8)]
pub enum FrameKind {
    Message,
    Stdin,
    Stdout,
    Stderr,
}

/// Its methods are safe to cancel. They return `None` once the other side has closed the connection.
pub struct FrameReader(FramedRead<OwnedReadHalf, LengthDelimitedCodec>);

pub struct FrameWriter(Mutex<OwnedWriteHalf>);

pub fn split(socket: UnixStream) -> (FrameReader, FrameWriter) {
    let (reader, writer) = socket.into_split();
    // The buffer starts small, since a fleet has thousands and most stay idle.
    let frames = FramedRead::with_capacity(reader, LengthDelimitedCodec::new(), 512);
    (FrameReader(frames), FrameWriter(Mutex::new(writer)))
}

impl FrameReader {
    pub async fn frame(&mut self) -> Option<(FrameKind, BytesMut)> {
        let mut frame = self.0.next().await?.ok()?;
        Some((FrameKind::from_repr(frame.try_get_u8().ok()?)?, frame))
    }

    /// Skips the frames of streams.
    pub async fn message<T: DeserializeOwned>(&mut self) -> Option<T> {
        loop {
            if let (FrameKind::Message, json) = self.frame().await? {
                return serde_json::from_slice(&json).ok();
            }
        }
    }
}

impl FrameWriter {
    pub async fn message(&self, message: &impl Serialize) -> io::Result<()> {
        let mut frame = vec![0; HEADER_BYTES];
        serde_json::to_writer(&mut frame, message)?;
        self.write_all(&with_header(frame, FrameKind::Message)).await
    }

    /// Sends the stream up to and including its end.
    pub async fn stream(
        &self,
        kind: FrameKind,
        mut from: impl AsyncRead + Unpin,
    ) -> io::Result<()> {
        let mut last_size = 0;
        loop {
            let frame = read_frame(kind, &mut from, last_size).await;
            self.write_all(&frame).await?;
            if ends_stream(&frame) {
                return Ok(());
            }
            last_size = frame.len();
        }
    }

    pub async fn write_all(&self, frames: &[u8]) -> io::Result<()> {
        self.0.lock().await.write_all(frames).await
    }

    /// Writes some of the bytes, and returns how many. Unlike the other methods, it is safe to cancel.
    pub async fn write(&self, frames: &[u8]) -> io::Result<usize> {
        self.0.lock().await.write(frames).await
    }
}

/// Makes a frame of one read. Its room follows `last_size`, so that a copy has large frames and an idle
/// stream holds little. Safe to cancel.
pub async fn read_frame(
    kind: FrameKind,
    from: &mut (impl AsyncRead + Unpin),
    last_size: usize,
) -> Vec<u8> {
    let mut frame = Vec::with_capacity((2 * last_size).clamp(1024, 64 << 10));
    frame.resize(HEADER_BYTES, 0);
    // A stream that fails has ended.
    let _ = from.read_buf(&mut frame).await;
    with_header(frame, kind)
}

pub fn ends_stream(frame: &[u8]) -> bool {
    frame.len() == HEADER_BYTES
}

fn with_header(mut frame: Vec<u8>, kind: FrameKind) -> Vec<u8> {
    let length = frame.len() as u32 - 4;
    frame[..4].copy_from_slice(&length.to_be_bytes());
    frame[4] = kind as u8;
    frame
}
