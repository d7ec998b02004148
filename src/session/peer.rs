//! JSON-RPC with one process. Any number of calls can wait for their replies at once, and the
//! process's own notifications and requests go to a listener.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use bytes::{Buf, Bytes, BytesMut};
use futures::StreamExt;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWriteExt};
use tokio::sync::{mpsc, oneshot};
use tokio_util::codec::{AnyDelimiterCodec, AnyDelimiterCodecError, FramedRead};
use tokio_util::sync::CancellationToken;

use super::process::{EXIT_GRACE, ExitObserver, NOISE_LIMIT, masked_tail, read_more};
use crate::protocol::rpc::{CallParams, LINE_LIMIT, RawJson, RpcMessage};
use crate::protocol::{Fault, FaultCode};
use crate::transport::{HostProcess, ProcessExit};

/// How much of a process's stderr is kept, in bytes.
const STDERR_LIMIT: usize = 64 << 10;

/// The most bytes kept until there is a listener. Codex sends warnings right after the handshake.
const EARLY_MESSAGE_LIMIT: usize = 64 << 10;

/// The read buffer's first size. It grows to hold the longest line.
const READ_BYTES: usize = 2 << 10;

/// Dropping the peer closes the process's stdin, which tells a toybox or Codex to exit.
pub(super) struct RpcPeer {
    /// Each line is in one or more parts.
    outgoing: mpsc::UnboundedSender<Vec<Bytes>>,
    state: Arc<Mutex<PeerState>>,
    /// Canceled when the process has ended, or to tell it to end.
    pub closing: CancellationToken,
}

#[derive(Default)]
struct PeerState {
    last_id: u64,
    /// Whether any call has been other than a toybox's handshake or a call about a runner.
    has_other_calls: bool,
    waiting: HashMap<u64, oneshot::Sender<Result<Option<RawJson>, Fault>>>,
    /// Messages are boxed because a channel allocates room for 32 at a time.
    listener: Option<mpsc::Sender<Box<RpcMessage>>>,
    early_messages: Vec<RpcMessage>,
    early_bytes: usize,
    /// Gets the first notification in place of the listener.
    first_wanted: Option<oneshot::Sender<RpcMessage>>,
    end_fault: Option<Fault>,
    stderr: BytesMut,
}

impl PeerState {
    /// Returns the message with its listener, or keeps the message if there is no listener yet.
    fn route(
        &mut self,
        message: RpcMessage,
        size: usize,
    ) -> Option<(mpsc::Sender<Box<RpcMessage>>, RpcMessage)> {
        let message = match self.first_wanted.take() {
            Some(wanted) => wanted.send(message).err()?,
            None => message,
        };
        if let Some(listener) = &self.listener {
            return Some((listener.clone(), message));
        }
        self.early_bytes += size;
        if self.early_bytes <= EARLY_MESSAGE_LIMIT {
            self.early_messages.push(message);
        }
        None
    }
}

impl RpcPeer {
    /// The peer, and the future that serves it until the process has ended.
    pub fn new(
        process: HostProcess,
        name: String,
        exit_observer: ExitObserver,
    ) -> (Self, impl Future<Output = ()>) {
        let (outgoing, queue) = mpsc::unbounded_channel();
        let peer = Self { outgoing, state: Arc::default(), closing: CancellationToken::new() };
        let serving =
            serve(process, name, exit_observer, queue, peer.state.clone(), peer.closing.clone());
        (peer, serving)
    }

    /// The call is sent at once, even if the future is never awaited.
    pub fn call<T: DeserializeOwned>(
        &self,
        method: &str,
        params: Value,
    ) -> impl Future<Output = Result<T, Fault>> + use<T> {
        self.call_with(method, CallParams::of(params))
    }

    pub fn call_with<T: DeserializeOwned>(
        &self,
        method: &str,
        params: CallParams,
    ) -> impl Future<Output = Result<T, Fault>> + use<T> {
        let (reply, replied) = oneshot::channel();
        let mut state = self.state.lock().unwrap();
        if let Some(fault) = &state.end_fault {
            let _ = reply.send(Err(fault.clone()));
        } else {
            state.has_other_calls |=
                !method.starts_with("runner.") && method != "toybox.initialize";
            state.last_id += 1;
            let id = state.last_id;
            state.waiting.insert(id, reply);
            drop(state);
            tracing::debug!(id, method, "call");
            self.send_parts(params.into_request(Some(id), method));
        }
        let method = method.to_owned();
        let closed = |_| Err(Fault::new(FaultCode::LinkLost, "the session was closed"));
        async move { parse_raw_reply(&method, replied.await.unwrap_or_else(closed)?) }
    }

    pub fn send(&self, line: Vec<u8>) {
        self.send_parts(vec![line.into()]);
    }

    fn send_parts(&self, line: Vec<Bytes>) {
        // The queue is closed only if the process has ended, and waiting calls get that fault.
        let _ = self.outgoing.send(line);
    }

    /// Yields notifications and requests, even early ones. A full channel blocks replies.
    pub fn listen(&self) -> mpsc::Receiver<Box<RpcMessage>> {
        let mut state = self.state.lock().unwrap();
        let (listener, messages) = mpsc::channel(state.early_messages.len().max(8));
        for message in state.early_messages.drain(..) {
            listener.try_send(Box::new(message)).expect("the channel has room for all of them");
        }
        state.listener = state.end_fault.is_none().then_some(listener);
        messages
    }

    /// Takes the process's first notification, which no listener then gets.
    pub fn take_first_notification(&self) -> oneshot::Receiver<RpcMessage> {
        let (wanted, first) = oneshot::channel();
        let mut state = self.state.lock().unwrap();
        match state.early_messages.is_empty() {
            true => state.first_wanted = Some(wanted),
            false => drop(wanted.send(state.early_messages.remove(0))),
        }
        first
    }

    pub fn has_other_calls(&self) -> bool {
        self.state.lock().unwrap().has_other_calls
    }

    pub fn end_fault(&self) -> Option<Fault> {
        self.state.lock().unwrap().end_fault.clone()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&self.state.lock().unwrap().stderr).into_owned()
    }
}

impl Drop for RpcPeer {
    fn drop(&mut self) {
        self.closing.cancel();
    }
}

async fn serve(
    process: HostProcess,
    name: String,
    mut exit_observer: ExitObserver,
    mut queue: mpsc::UnboundedReceiver<Vec<Bytes>>,
    state: Arc<Mutex<PeerState>>,
    closing: CancellationToken,
) {
    let HostProcess { mut stdin, mut stdout, mut stderr, exit } = process;
    let mut noise = BytesMut::new();
    let mut read_fault = None;

    let write = async {
        let forward = async {
            while let Some(line) = queue.recv().await {
                for part in line {
                    stdin.write_all(&part).await?;
                }
                stdin.flush().await?;
            }
            std::io::Result::Ok(())
        };
        tokio::select! {
            biased;
            _ = forward => {}
            () = closing.cancelled() => {}
        }
        drop(stdin);
        tokio::time::sleep(EXIT_GRACE).await;
    };
    let read = async {
        let messages = async {
            read_fault = read_messages(&mut stdout, &state, &closing, &mut noise).await.err();
            closing.cancel();
            let _ = tokio::io::copy(&mut stdout, &mut tokio::io::sink()).await;
        };
        let read_stderr = async {
            let mut chunk = BytesMut::new();
            while read_more(&mut stderr, &mut chunk).await {
                let kept = &mut state.lock().unwrap().stderr;
                kept.extend_from_slice(&chunk.split());
                kept.advance(kept.len().saturating_sub(STDERR_LIMIT));
            }
        };
        tokio::join!(messages, read_stderr, exit).2
    };
    let exit = tokio::select! {
        exit = read => exit_observer.observe(exit),
        () = write => ProcessExit::Lost("it stopped answering".to_owned()),
    };

    let is_lost = matches!(exit, ProcessExit::Lost(_));
    let code = if is_lost { FaultCode::LinkLost } else { FaultCode::ProcessEnded };
    let fault = read_fault.unwrap_or_else(|| Fault::new(code, format!("{name} {exit}")));
    let fault =
        fault.quoting(&masked_tail(&noise)).quoting(&masked_tail(&state.lock().unwrap().stderr));
    tracing::debug!(why = fault.message, "session ended");
    closing.cancel();
    let mut state = state.lock().unwrap();
    for (_, reply) in state.waiting.drain() {
        let _ = reply.send(Err(fault.clone()));
    }
    state.listener = None;
    state.end_fault = Some(fault);
}

async fn read_messages(
    stdout: impl AsyncRead + Unpin,
    state: &Mutex<PeerState>,
    closing: &CancellationToken,
    noise: &mut BytesMut,
) -> Result<(), Fault> {
    let codec = AnyDelimiterCodec::new_with_max_length(vec![b'\n'], Vec::new(), LINE_LIMIT);
    let mut lines = FramedRead::with_capacity(stdout, codec, READ_BYTES);
    while let Some(line) = lines.next().await {
        let line = match line {
            Ok(line) => line,
            Err(AnyDelimiterCodecError::Io(_)) => break,
            Err(AnyDelimiterCodecError::MaxChunkLengthExceeded) => {
                let message = format!("the host sent a line of over {} MiB", LINE_LIMIT >> 20);
                return Err(Fault::new(FaultCode::TooLarge, message));
            }
        };
        match serde_json::from_slice::<RpcMessage>(&line) {
            Ok(message) if message.method.is_some() => {
                let delivery = state.lock().unwrap().route(message, line.len());
                if let Some((listener, message)) = delivery {
                    closing.run_until_cancelled(listener.send(Box::new(message))).await;
                }
            }
            Ok(RpcMessage { id: Some(id), result, error, .. }) => {
                let reply = id.as_u64().and_then(|id| state.lock().unwrap().waiting.remove(&id));
                if let Some(reply) = reply {
                    let _ = reply.send(error.map_or(Ok(result), |error| Err(error.into())));
                }
            }
            // Wrappers and workspace scripts print to stdout too.
            _ if noise.len() <= NOISE_LIMIT => {
                noise.extend_from_slice(&line);
                noise.extend_from_slice(b"\n");
                continue;
            }
            _ => {
                let message = "the host sent over 1 MiB of other text";
                return Err(Fault::new(FaultCode::BadReply, message));
            }
        }
        noise.clear();
    }
    Ok(())
}

pub fn parse_reply<T: DeserializeOwned>(method: &str, reply: Value) -> Result<T, Fault> {
    serde_json::from_value(reply).map_err(|error| not_understood(method, &error))
}

/// As [`parse_reply`], from the unparsed `result` of a message.
pub fn parse_raw_reply<T: DeserializeOwned>(
    method: &str,
    result: Option<RawJson>,
) -> Result<T, Fault> {
    let text = result.as_ref().map_or("null", |raw| raw.get());
    serde_json::from_str(text).map_err(|error| not_understood(method, &error))
}

fn not_understood(method: &str, error: &serde_json::Error) -> Fault {
    Fault::new(FaultCode::BadReply, format!("the reply to {method} is not understood: {error}"))
}
