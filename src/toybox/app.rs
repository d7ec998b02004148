//! The `app.*` methods, which relay between the client and a Codex app-server started on first use.

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use super::outbox::ClientOutbox;
use crate::protocol::{Fault, FaultCode, JsonText, LaunchSettings, rpc};
use crate::session::{CodexListener, HostConnection, LaunchFolder, RpcSession};

/// How long a call may go on after the client has closed our stdin.
const CLOSING_GRACE: Duration = Duration::from_secs(3);

pub(super) struct AppPassThrough {
    pub connection: HostConnection,
    session: Mutex<Option<RpcSession>>,
    outbox: ClientOutbox,
}

#[derive(Deserialize)]
pub(super) struct AppCallParams {
    method: String,
    #[serde(default)]
    params: JsonText,
}

#[derive(Deserialize)]
pub(super) struct AppResponseParams {
    id: Value,
    #[serde(default)]
    result: Value,
    #[serde(flatten)]
    error: rpc::RpcError,
}

impl AppPassThrough {
    pub fn new(launch: LaunchSettings, outbox: ClientOutbox) -> Self {
        let connection = HostConnection::on_this_machine(launch);
        Self { connection, session: Mutex::default(), outbox }
    }

    pub async fn call(
        &self,
        call: AppCallParams,
        closing: &CancellationToken,
    ) -> Result<JsonText, Fault> {
        let reply = self.session().await?.call_app_with(&call.method, (&call.params).into());
        let abandoned = async {
            closing.cancelled().await;
            tokio::time::sleep(CLOSING_GRACE).await;
        };
        tokio::select! {
            reply = reply => reply,
            () = abandoned => Err(Fault::new(FaultCode::Canceled, "the toybox is closing")),
        }
    }

    pub async fn notify(&self, call: AppCallParams) -> Result<(), Fault> {
        self.session().await.map(|session| session.notify_app(&call.method, json!(call.params)))
    }

    pub async fn respond(&self, response: AppResponseParams) -> Result<(), Fault> {
        self.session().await.map(|session| session.respond(response.id, Ok(response.result)))
    }

    pub async fn respond_error(&self, response: AppResponseParams) -> Result<(), Fault> {
        self.session().await.map(|session| session.respond(response.id, Err(response.error)))
    }

    pub async fn close(&self) {
        self.session.lock().await.take().inspect(RpcSession::close);
        self.connection.wait_for_exits().await;
    }

    /// The running app-server, started if need be. The lock is fair, so messages keep their order.
    pub async fn session(&self) -> Result<RpcSession, Fault> {
        let mut slot = self.session.lock().await;
        if let Some(session) = slot.as_ref().filter(|session| !session.is_ended()) {
            return Ok(session.clone());
        }
        let session = self.connection.open_session(&LaunchFolder::Workspace).await?;
        tokio::spawn(relay(session.listen(), self.outbox.clone()));
        Ok(slot.insert(session).clone())
    }
}

async fn relay(mut listener: CodexListener, outbox: ClientOutbox) {
    while let Ok(message) = listener.next().await {
        let wrapper = if message.id.is_some() { "app.request" } else { "app.notification" };
        outbox.notify(wrapper, json!({"message": message})).await;
    }
    outbox.announce("appServer.closed", None).await;
}
