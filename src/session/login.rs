//! Asks a host when Codex's login expires. No token leaves the host's shell.

use jiff::Timestamp;

use super::connection::HostConnection;
use super::launch::minify_shell;
use super::script::ShellScript;
use crate::protocol::Fault;

/// `None` for a login that Codex never refreshes, or no login. An unreadable time is the distant past.
pub async fn login_expiry(connection: &HostConnection) -> Result<Option<Timestamp>, Fault> {
    let script = minify_shell(include_str!("login.sh"))
        + r#"cf_login=${CODEX_HOME:-$HOME/.codex}/auth.json; cf_login_is_due; echo "${cf_expiry-never}""#;
    let output = connection.run(ShellScript::raw_shell(script)).await?;
    Ok(match output.text().trim() {
        "never" => None,
        seconds => Some(Timestamp::from_second(seconds.parse().unwrap_or(0)).unwrap_or_default()),
    })
}
