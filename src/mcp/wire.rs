//! The server's end of stdio, which knows whether an answer has really gone out.
//!
//! A tool runs on when its call is canceled, and its answer is then thrown away. So a tool cannot
//! itself say that results have been delivered.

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

use crate::fleet::deferred::Delivery;

pub struct Wire<R: AsyncRead, W: AsyncWrite> {
    inner: AsyncRwTransport<RoleServer, R, W>,
    unanswered: HashMap<RequestId, Envelope>,
}

/// An extension of every request.
#[derive(Clone, Default)]
pub struct Envelope(Arc<Mutex<Option<Delivery>>>);

impl Envelope {
    /// It is confirmed once the answer has been written, and otherwise dropped.
    pub fn enclose(&self, delivery: Delivery) {
        *self.0.lock().unwrap() = Some(delivery);
    }
}

impl<R, W> Wire<R, W>
where
    R: AsyncRead + Send + Unpin,
    W: AsyncWrite + Send + Unpin + 'static,
{
    pub fn new(input: R, output: W) -> Self {
        Self { inner: AsyncRwTransport::new(input, output), unanswered: HashMap::new() }
    }
}

impl<R, W> Transport<RoleServer> for Wire<R, W>
where
    R: AsyncRead + Send + Unpin,
    W: AsyncWrite + Send + Unpin + 'static,
{
    type Error = io::Error;

    async fn receive(&mut self) -> Option<ClientJsonRpcMessage> {
        let mut message = self.inner.receive().await?;
        match &mut message {
            JsonRpcMessage::Request(it) => {
                let envelope = Envelope::default();
                it.request.extensions_mut().insert(envelope.clone());
                self.unanswered.insert(it.id.clone(), envelope);
            }
            JsonRpcMessage::Notification(it) => {
                if let ClientNotification::CancelledNotification(canceled) = &it.notification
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
            JsonRpcMessage::Response(it) => Some(&it.id),
            JsonRpcMessage::Error(it) => it.id.as_ref(),
            _ => None,
        };
        let delivery = id.and_then(|id| self.unanswered.remove(id)?.0.lock().unwrap().take());
        let written = self.inner.send(message);
        async move {
            written.await?;
            // A cursor that was not moved is moved by the next collect, which repeats nothing.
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
