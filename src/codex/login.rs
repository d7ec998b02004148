//! Codex's device login. Codex talks to OpenAI and stores the login itself, so no token reaches us.

use serde::Deserialize;

pub use super::calls::DeviceCode;
use super::calls::{StartLogin, call};
use crate::protocol::{Fault, FaultCode, hint};
use crate::session::{CodexListener, RpcSession, parse_reply};

const COMPLETED: &str = "account/login/completed";

/// A login that waits for its code to be entered. It ends with the session.
pub struct DeviceLogin {
    pub code: DeviceCode,
    listener: CodexListener,
}

#[derive(Deserialize)]
struct LoginCompletion {
    success: bool,
    error: Option<String>,
}

impl DeviceLogin {
    pub async fn start(session: &RpcSession) -> Result<Self, Fault> {
        let listener = session.listen();
        let started = call(session, StartLogin { r#type: "chatgptDeviceCode" }).await;
        let code = started.map_err(|fault| match fault.code {
            FaultCode::CallFailed => fault.hint(
                "check that the host reaches OpenAI, and that device code login is allowed in \
                 ChatGPT's security settings",
            ),
            _ => fault,
        })?;
        Ok(Self { code, listener })
    }

    pub async fn finish(mut self) -> Result<(), Fault> {
        let params = loop {
            let message = self.listener.next().await?;
            if message.method.as_deref() == Some(COMPLETED) {
                break message.params;
            }
        };
        let LoginCompletion { success, error } = parse_reply(COMPLETED, params)?;
        if success {
            return Ok(());
        }
        Err(Fault::new(FaultCode::LoginRequired, "the login did not succeed")
            .quoting(&super::quoted(&error.unwrap_or_default()))
            .hint(hint![Login, " on these hosts gives new codes"]))
    }
}
