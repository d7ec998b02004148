//! The queue of lines that the toybox writes to its client.

use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::protocol::rpc;

/// The channel is bounded, so Codex is held back when the client stops reading.
#[derive(Clone)]
pub(super) struct ClientOutbox(pub mpsc::Sender<Vec<u8>>);

impl ClientOutbox {
    pub async fn notify(&self, method: &str, params: Value) {
        self.send(rpc::request(None, method, params)).await;
    }

    /// `greeting` is the reply to `toybox.initialize`, which a client then need not wait for.
    pub async fn announce(&self, kind: &str, greeting: Option<Value>) {
        let at = format!("{:.3}", jiff::Timestamp::now());
        let mut params = json!({"event": {"type": kind, "at": at}});
        if let Some(greeting) = greeting {
            params["greeting"] = greeting;
        }
        self.notify("toybox.event", params).await;
    }

    pub async fn send(&self, line: Vec<u8>) {
        // If the client is gone, so is our stdin, and that ends the server.
        let _ = self.0.send(line).await;
    }
}
