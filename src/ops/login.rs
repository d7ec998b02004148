//! `login` on one host: finds out whether Codex needs a login, and whether other hosts share it.

use serde::Serialize;

use crate::codex::readiness::{LoginState, ReadinessChecks};
use crate::protocol::{Fault, FaultCode, TurnOptions};
use crate::session::{HostConnection, LaunchFolder, RpcSession, ShellScript, minify_shell};
use crate::text::quote_all;

#[derive(Clone, Debug, Serialize)]
pub struct LoginResult {
    pub action: LoginAction,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum LoginAction {
    LoggedIn,
    /// The host had a login already.
    Current,
    /// The host's model provider does not use OpenAI's login.
    NotNeeded,
}

/// `None` if the host needs a new login. With `force`, it needs one even if it has one.
pub async fn keep_login(
    connection: &HostConnection,
    session: &RpcSession,
    force: bool,
) -> Result<Option<LoginResult>, Fault> {
    let options = TurnOptions::default();
    let codex = ReadinessChecks::read(connection, session, &options).await?;
    let (action, detail) = match codex.login().await {
        Ok(LoginState::NotNeeded(detail)) => (LoginAction::NotNeeded, detail),
        Ok(LoginState::Present(detail)) if !force => (LoginAction::Current, detail),
        // Codex may fail to read the very login that is to be replaced.
        Err(fault) if !force || fault.code != FaultCode::CallFailed => return Err(fault),
        _ => return Ok(None),
    };
    Ok(Some(LoginResult { action, detail }))
}

/// Returns a token that is the same for all hosts that give the same `run_id` and share one Codex home,
/// as a cluster's nodes do. An id kept in the home would not do, since clones of an image have it too.
pub async fn home_token(connection: &HostConnection, run_id: &str) -> Result<String, Fault> {
    let own_token = format!("{:032x}", fastrand::u128(..));
    let body = minify_shell(include_str!("login.sh"));
    let script = format!("set -- {}\n{body}", quote_all([run_id, &own_token]));
    let script = ShellScript::raw_shell(script).in_folder(LaunchFolder::Any).limit(1 << 20);
    let output = connection.run(script).await?;
    let output = output.checked(FaultCode::Storage, "Codex's home cannot be written")?;
    Ok(output.text().lines().next().map_or(own_token, str::to_owned))
}
