//! The toybox's main loop: reads the client's calls, serves them concurrently, and writes replies.

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use serde::Deserialize;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio_util::codec::{AnyDelimiterCodec, FramedRead};

use super::outbox::ClientOutbox;
use super::{ToyboxConfig, ToyboxServer};
use crate::protocol::rpc::{self, LINE_LIMIT, RawJson};
use crate::protocol::{Fault, FaultCode};

const PARSE_ERROR: i64 = -32700;

/// A line from the client. Each method parses its own params.
#[derive(Deserialize)]
struct ClientMessage {
    id: Option<Value>,
    method: Option<String>,
    #[serde(default)]
    params: RawJson,
}

/// Serves until `input` ends and every call has been answered.
pub async fn serve(
    config: ToyboxConfig,
    input: impl AsyncRead + Unpin,
    mut output: impl AsyncWrite + Unpin,
) -> Result<(), Fault> {
    let (outbox, mut lines) = mpsc::channel::<Vec<u8>>(16);
    let write = async move {
        while let Some(line) = lines.recv().await {
            output.write_all(&line).await.ok()?;
            if lines.is_empty() {
                output.flush().await.ok()?;
            }
        }
        Some(())
    };
    tokio::join!(answer_all(config, input, ClientOutbox(outbox)), write).0
}

async fn answer_all(
    config: ToyboxConfig,
    input: impl AsyncRead + Unpin,
    outbox: ClientOutbox,
) -> Result<(), Fault> {
    // This restarts the timer after a reboot. A call that needs the timer reports any failure.
    let _ = super::queue::wake(&config);
    let toybox = ToyboxServer::new(config, outbox.clone());
    outbox.announce("connected", Some(super::methods::greeting())).await;

    let codec = AnyDelimiterCodec::new_with_max_length(vec![b'\n'], Vec::new(), LINE_LIMIT);
    let mut lines = FramedRead::new(input, codec);
    let mut pending = FuturesUnordered::new();
    let ending = loop {
        tokio::select! {
            Some(()) = pending.next() => {}
            line = lines.next() => match line {
                Some(Ok(line)) if line.trim_ascii().is_empty() => {}
                Some(Ok(line)) => pending.push(answer(&toybox, serde_json::from_slice(&line), &outbox)),
                Some(Err(error)) => {
                    let mib = LINE_LIMIT >> 20;
                    let message = format!("cannot read a line of at most {mib} MiB: {error}");
                    break Err(Fault::new(FaultCode::TooLarge, message));
                }
                None => break Ok(()),
            },
        }
    };
    toybox.closing.cancel();
    pending.count().await;
    toybox.app.close().await;
    ending
}

async fn answer(
    toybox: &ToyboxServer,
    message: serde_json::Result<ClientMessage>,
    outbox: &ClientOutbox,
) {
    let reply = match message {
        Ok(ClientMessage { id, method: Some(method), params }) => {
            let answer = Box::pin(toybox.call(&method, params)).await;
            id.map(|id| rpc::reply(id, answer.map_err(rpc::RpcError::from)))
        }
        Ok(_) => None,
        Err(error) => {
            let message = error.to_string();
            let error = rpc::RpcError { code: PARSE_ERROR, message, data: Value::Null };
            Some(rpc::reply(Value::Null, Err::<(), _>(error)))
        }
    };
    if let Some(reply) = reply {
        outbox.send(reply).await;
    }
}
