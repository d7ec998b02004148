//! The server's stdio transport. It confirms collected results once they have been written.
//!
//! A tool cannot confirm them itself: a canceled call runs to its end, and its response is dropped.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};

use rmcp::RoleServer;
use rmcp::model::{
    ClientJsonRpcMessage, ClientNotification, GetExtensions, JsonRpcMessage, RequestId,
    ServerJsonRpcMessage,
};
use rmcp::transport::Transport;
use rmcp::transport::async_rw::AsyncRwTransport;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::fleet::deferred::PendingDelivery;

pub struct StdioTransport<R: AsyncRead, W: AsyncWrite> {
    inner: AsyncRwTransport<RoleServer, R, W>,
    unanswered: HashMap<RequestId, DeliverySlot>,
}

/// Attached to every call, for a tool to put its collected results in.
#[derive(Clone, Default)]
pub struct DeliverySlot(Arc<Mutex<Option<PendingDelivery>>>);

impl DeliverySlot {
    /// The delivery is confirmed once the response has been written, and is otherwise dropped.
    pub fn put(&self, delivery: PendingDelivery) {
        *self.0.lock().unwrap() = Some(delivery);
    }
}

impl<R: AsyncRead + Send + Unpin, W: AsyncWrite + Send + Unpin + 'static> StdioTransport<R, W> {
    pub fn new(input: R, output: W) -> Self {
        Self { inner: AsyncRwTransport::new(input, output), unanswered: HashMap::new() }
    }
}

impl<R, W> Transport<RoleServer> for StdioTransport<R, W>
where
    R: AsyncRead + Send + Unpin,
    W: AsyncWrite + Send + Unpin + 'static,
{
    type Error = io::Error;

    async fn receive(&mut self) -> Option<ClientJsonRpcMessage> {
        let mut message = self.inner.receive().await?;
        match &mut message {
            JsonRpcMessage::Request(call) => {
                let delivery_slot = DeliverySlot::default();
                call.request.extensions_mut().insert(delivery_slot.clone());
                self.unanswered.insert(call.id.clone(), delivery_slot);
            }
            JsonRpcMessage::Notification(notice) => {
                if let ClientNotification::CancelledNotification(canceled) = &notice.notification
                    && let Some(id) = &canceled.params.request_id
                {
                    self.unanswered.remove(id);
                }
            }
            _ => {}
        }
        Some(message)
    }

    fn send(
        &mut self,
        message: ServerJsonRpcMessage,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let id = match &message {
            JsonRpcMessage::Response(response) => Some(&response.id),
            JsonRpcMessage::Error(error) => error.id.as_ref(),
            _ => None,
        };
        let delivery = id.and_then(|id| self.unanswered.remove(id)?.0.lock().unwrap().take());
        let written = self.inner.send(message);
        async move {
            written.await?;
            // If a host's cursor fails to move, the next collect moves it and repeats nothing.
            if let Some(delivery) = delivery
                && let Err(fault) = delivery.confirm().await
            {
                tracing::warn!("the next collect gives these results again: {fault}");
            }
            Ok(())
        }
    }

    async fn close(&mut self) -> io::Result<()> {
        self.inner.close().await
    }
}
