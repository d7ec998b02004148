//! JSON-RPC with one process: any number of calls at once, and what it sends unasked.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use bytes::{Buf, BytesMut};
use futures::StreamExt;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWriteExt};
use tokio::sync::{mpsc, oneshot};
use tokio_util::codec::{AnyDelimiterCodec, AnyDelimiterCodecError, FramedRead};
use tokio_util::sync::CancellationToken;

use super::shell::{GRACE, NOISE_LIMIT, fill, tail};
use super::site::Witness;
use crate::protocol::rpc::{self, LINE_LIMIT, Message, Raw};
use crate::protocol::{Code, Fault};
use crate::transport::{Exit, Process};

/// How much of a process's stderr is kept, in bytes.
const STDERR_LIMIT: usize = 64 << 10;

/// How much of what comes before anybody listens is kept, in bytes. Codex warns of its configuration
/// as soon as it has been greeted.
const EARLY_LIMIT: usize = 64 << 10;

/// Dropping it closes the process's stdin, which is how a toybox or Codex is told to end.
pub(super) struct Peer {
    outgoing: mpsc::UnboundedSender<Vec<u8>>,
    state: Arc<Mutex<State>>,
    closing: CancellationToken,
}

#[derive(Default)]
struct State {
    last_id: u64,
    waiting: HashMap<u64, oneshot::Sender<Result<Option<Raw>, Fault>>>,
    listener: Option<mpsc::Sender<Message>>,
    early_messages: Vec<Message>,
    early_bytes: usize,
    ended: Option<Fault>,
    /// The end of what the process has written to stderr.
    stderr: BytesMut,
}

impl State {
    /// Gives the message back with its listener, or keeps it for one that is still to come.
    fn route(&mut self, message: Message, size: usize) -> Option<(mpsc::Sender<Message>, Message)> {
        if let Some(listener) = &self.listener {
            return Some((listener.clone(), message));
        }
        self.early_bytes += size;
        if self.early_bytes <= EARLY_LIMIT {
            self.early_messages.push(message);
        }
        None
    }
}

impl Peer {
    /// The peer, and the future that serves it until the process has ended.
    pub fn new(
        process: Process,
        name: String,
        witness: Witness,
    ) -> (Self, impl Future<Output = ()>) {
        let (outgoing, queue) = mpsc::unbounded_channel();
        let peer = Self { outgoing, state: Arc::default(), closing: CancellationToken::new() };
        let serving =
            serve(process, name, witness, queue, peer.state.clone(), peer.closing.clone());
        (peer, serving)
    }

    /// The request is sent at once, whether or not the reply is awaited.
    pub fn call<T: DeserializeOwned>(
        &self,
        method: &str,
        params: Value,
    ) -> impl Future<Output = Result<T, Fault>> + use<T> {
        let (reply, replied) = oneshot::channel();
        let mut state = self.state.lock().unwrap();
        if let Some(fault) = &state.ended {
            let _ = reply.send(Err(fault.clone()));
        } else {
            state.last_id += 1;
            let id = state.last_id;
            state.waiting.insert(id, reply);
            drop(state);
            tracing::debug!(id, method, "call");
            self.send(rpc::request(Some(id), method, params));
        }
        let method = method.to_owned();
        async move { super::read_result(&method, replied.await.unwrap_or_else(|_| Err(closed()))?) }
    }

    pub fn send(&self, line: Vec<u8>) {
        // A closed queue means that the process has ended, which its callers are being told.
        let _ = self.outgoing.send(line);
    }

    /// Notifications and requests, from the first. While they are not taken, no reply is read.
    pub fn listen(&self) -> mpsc::Receiver<Message> {
        let mut state = self.state.lock().unwrap();
        let (listener, messages) = mpsc::channel(state.early_messages.len().max(8));
        for message in state.early_messages.drain(..) {
            listener.try_send(message).expect("the channel has room for all of them");
        }
        state.listener = state.ended.is_none().then_some(listener);
        messages
    }

    /// Why the process is gone, if it is.
    pub fn ended(&self) -> Option<Fault> {
        self.state.lock().unwrap().ended.clone()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&self.state.lock().unwrap().stderr).into_owned()
    }

    /// It has ended, or has been told to.
    pub fn is_closing(&self) -> bool {
        self.closing.is_cancelled()
    }

    pub fn close(&self) {
        self.closing.cancel();
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.close();
    }
}

async fn serve(
    process: Process,
    name: String,
    mut witness: Witness,
    mut queue: mpsc::UnboundedReceiver<Vec<u8>>,
    state: Arc<Mutex<State>>,
    closing: CancellationToken,
) {
    let Process { mut stdin, mut stdout, mut stderr, exit } = process;
    let mut noise = BytesMut::new();
    let mut broken = None;

    let write = async {
        let forward = async {
            while let Some(line) = queue.recv().await {
                if stdin.write_all(&line).await.is_err() || stdin.flush().await.is_err() {
                    break;
                }
            }
        };
        tokio::select! {
            biased;
            () = forward => {}
            () = closing.cancelled() => {}
        }
        drop(stdin);
        tokio::time::sleep(GRACE).await;
    };
    let read = async {
        let messages = async {
            broken = read_messages(&mut stdout, &state, &closing, &mut noise).await.err();
            closing.cancel();
            let _ = tokio::io::copy(&mut stdout, &mut tokio::io::sink()).await;
        };
        let complaints = async {
            let mut chunk = BytesMut::new();
            while fill(&mut stderr, &mut chunk).await {
                let kept = &mut state.lock().unwrap().stderr;
                kept.extend_from_slice(&chunk.split());
                kept.advance(kept.len().saturating_sub(STDERR_LIMIT));
            }
        };
        tokio::join!(messages, complaints, exit).2
    };
    let exit = tokio::select! {
        exit = read => witness.saw(exit),
        () = write => Exit::Lost("it stopped answering".to_owned()),
    };

    let code = if matches!(exit, Exit::Lost(_)) { Code::LinkLost } else { Code::ProcessEnded };
    let fault = broken.unwrap_or_else(|| Fault::new(code, format!("{name} {exit}")));
    let fault = fault.quoting(&tail(&noise)).quoting(&tail(&state.lock().unwrap().stderr));
    tracing::debug!(why = fault.message, "session ended");
    closing.cancel();
    let mut state = state.lock().unwrap();
    for (_, reply) in state.waiting.drain() {
        let _ = reply.send(Err(fault.clone()));
    }
    state.listener = None;
    state.ended = Some(fault);
}

async fn read_messages(
    stdout: impl AsyncRead + Unpin,
    state: &Mutex<State>,
    closing: &CancellationToken,
    noise: &mut BytesMut,
) -> Result<(), Fault> {
    let codec = AnyDelimiterCodec::new_with_max_length(vec![b'\n'], Vec::new(), LINE_LIMIT);
    let mut lines = FramedRead::new(stdout, codec);
    while let Some(line) = lines.next().await {
        let line = match line {
            Ok(line) => line,
            Err(AnyDelimiterCodecError::Io(_)) => break,
            Err(AnyDelimiterCodecError::MaxChunkLengthExceeded) => {
                let message = format!("the host sent a line of over {} MiB", LINE_LIMIT >> 20);
                return Err(Fault::new(Code::TooLarge, message));
            }
        };
        match serde_json::from_slice::<Message>(&line) {
            Ok(message) if message.method.is_some() => {
                let delivery = state.lock().unwrap().route(message, line.len());
                if let Some((listener, message)) = delivery {
                    closing.run_until_cancelled(listener.send(message)).await;
                }
            }
            Ok(Message { id: Some(id), result, error, .. }) => {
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
            _ => return Err(Fault::new(Code::BadReply, "the host sent over 1 MiB of other text")),
        }
        noise.clear();
    }
    Ok(())
}

fn closed() -> Fault {
    Fault::new(Code::LinkLost, "the session was closed")
}
