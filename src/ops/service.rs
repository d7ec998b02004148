//! `install --service`: makes a host start its timers again after a reboot, by a systemd user unit,
//! a launchd agent or a line in the account's crontab.

use serde::Serialize;
use serde_json::json;

use crate::codex::readiness::CheckFinding;
use crate::protocol::deferred::ScheduleListing;
use crate::protocol::{Fault, FaultCode, INSTALL_PATH, STATE_PATH, ToyboxMethod, hint};
use crate::session::{
    HostConnection, LaunchFolder, RpcSession, ScriptOutput, ShellScript, minify_shell,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::EnumString)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum ServiceKind {
    Systemd,
    Launchd,
    Cron,
}

impl ServiceKind {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Systemd => "a systemd user unit starts the timer after a reboot",
            Self::Launchd => "a launchd agent starts the timer when the account logs in",
            Self::Cron => "cron starts the timer after a reboot",
        }
    }
}

/// Safe to repeat. The built-in toybox must be installed.
pub async fn add_service(connection: &HostConnection) -> Result<ServiceKind, Fault> {
    let output = run(connection, "op_add", "cannot add the service").await?;
    working_service(&output)?.ok_or_else(|| {
        let message = "no service was added: the account has no crontab, and no systemd that runs it without a login";
        Fault::new(FaultCode::Unsupported, message)
            .quoting(&String::from_utf8_lossy(&output.stderr))
            .hint(format!(
                "have cron installed or `loginctl enable-linger` run for the account; or make the \
                 host run `~/{INSTALL_PATH} toybox wake` as it starts"
            ))
    })
}

/// Undoes [`add_service`], if that was ever done.
pub async fn remove_service(connection: &HostConnection) -> Result<(), Fault> {
    run(connection, "op_remove", "cannot remove the service").await.map(drop)
}

/// Fails, with the cure, unless the workspace's timer would return after a reboot.
pub async fn check_service(connection: &HostConnection) -> Result<ServiceKind, Fault> {
    let output = run(connection, "op_check", "cannot look for the service").await?;
    let Some(kind) = working_service(&output)? else {
        let message = "after a reboot, nothing runs until a command reaches this workspace";
        let hint = hint![InstallService, " makes the timer return by itself"];
        return Err(Fault::new(FaultCode::NotReady, message).hint(hint));
    };
    let names: Vec<_> = connection.launch().env.keys().map(String::as_str).collect();
    if names.is_empty() {
        return Ok(kind);
    }
    let message = format!(
        "after a reboot, the timer returns only if the account's login shell exports {}",
        names.join(", ")
    );
    Err(Fault::new(FaultCode::NotReady, message).hint(
        "the values of `env` are never stored on a host; export them there, and name them in `inherit_env`",
    ))
}

/// Preflight's check of the timer. `None` if the workspace has no schedule that would depend on it.
pub async fn check_timer(
    connection: &HostConnection,
    session: &RpcSession,
) -> Option<CheckFinding> {
    let listing: ScheduleListing =
        session.call(ToyboxMethod::ScheduleList, json!({})).await.ok()?;
    listing.schedules.first()?;
    let found = check_service(connection).await;
    Some(
        found.map_or_else(CheckFinding::Warning, |kind| CheckFinding::Fine(kind.describe().into())),
    )
}

fn working_service(output: &ScriptOutput) -> Result<Option<ServiceKind>, Fault> {
    let text = output.text();
    if text.lines().any(|line| line == "stopped") {
        let message = "the crontab has the service, and cron is not running";
        let hint =
            "have cron started with the host, or else the timer does not return after a reboot";
        return Err(Fault::new(FaultCode::NotReady, message).hint(hint));
    }
    Ok(text.lines().find_map(|line| line.parse().ok()))
}

async fn run(
    connection: &HostConnection,
    function: &str,
    failure: &str,
) -> Result<ScriptOutput, Fault> {
    let functions = minify_shell(include_str!("service.sh"));
    let text = format!("program={INSTALL_PATH} state={STATE_PATH}\n{functions}{function}");
    let output = connection.run(ShellScript::raw_shell(text).in_folder(LaunchFolder::Any)).await?;
    output.checked(FaultCode::CommandFailed, failure)
}
