//! Describes a thread's sandbox, and runs commands through Codex with exactly that sandbox's rights.

use serde_json::{Value, json};

use super::calls::{ExecCommand, ExecReply, ThreadReply, call};
use crate::protocol::{Fault, FaultCode, SandboxMode};
use crate::session::RpcSession;

/// The permission profile that [`ThreadSandbox::with_network`] defines.
const NETWORK_PROFILE: &str = "codex-fleet-network";

#[derive(Clone, Debug)]
pub struct ThreadSandbox {
    /// The permission profile in force, if any. Only a profile has the rules that deny reading.
    profile: Option<String>,
    /// Codex's older description of a sandbox, which is exact where there is no profile.
    policy: Value,
    cwd: Option<String>,
}

impl ThreadSandbox {
    pub(super) fn of(reply: &ThreadReply) -> Self {
        let profile = reply.active_permission_profile.as_ref().map(|profile| profile.id.clone());
        Self { profile, policy: reply.sandbox.clone(), cwd: reply.cwd.clone() }
    }

    /// The narrowest sandbox, in the app-server's own folder.
    pub(super) fn read_only() -> Self {
        Self { profile: None, policy: json!({"type": "readOnly"}), cwd: None }
    }

    pub(super) fn none() -> Self {
        Self { policy: json!({"type": "dangerFullAccess"}), ..Self::read_only() }
    }

    /// The same rights and the network, with the arguments that an app-server needs to grant them. A
    /// command cannot amend a profile, so the arguments define one that extends it.
    pub fn with_network(&self) -> (Self, Vec<String>) {
        let mut sandbox = self.clone();
        let mut args = Vec::new();
        match &mut sandbox.profile {
            _ if !self.is_enforced() => {}
            None => sandbox.policy["networkAccess"] = true.into(),
            Some(profile) => {
                let parent = json!(std::mem::replace(profile, NETWORK_PROFILE.to_owned()));
                let table = format!("{{extends={parent},network={{enabled=true}}}}");
                // Codex refuses to start with profiles of which none is the default.
                for setting in [
                    format!("permissions.{profile}={table}"),
                    format!("default_permissions=\"{profile}\""),
                ] {
                    args.extend(["-c".to_owned(), setting]);
                }
            }
        }
        (sandbox, args)
    }

    pub fn profile(&self) -> Option<&str> {
        self.profile.as_deref()
    }

    /// `None` for a kind that we do not know, such as a sandbox that Codex leaves to another program.
    pub fn mode(&self) -> Option<SandboxMode> {
        match self.policy["type"].as_str()? {
            "readOnly" => Some(SandboxMode::ReadOnly),
            "workspaceWrite" => Some(SandboxMode::WorkspaceWrite),
            "dangerFullAccess" => Some(SandboxMode::DangerFullAccess),
            _ => None,
        }
    }

    /// The mode as `--sandbox` spells it, or else as Codex does.
    pub(super) fn name(&self) -> Option<String> {
        let unknown = || self.policy["type"].as_str().map(str::to_owned);
        self.mode().map(|mode| mode.to_string()).or_else(unknown)
    }

    /// Whether commands go through a sandbox that Codex must start.
    pub(super) fn is_enforced(&self) -> bool {
        matches!(self.mode(), Some(SandboxMode::ReadOnly | SandboxMode::WorkspaceWrite))
    }

    /// Runs a command with no time limit. The call is sent at once.
    pub fn exec(
        &self,
        session: &RpcSession,
        command: &[&str],
    ) -> impl Future<Output = Result<ExecReply, Fault>> + use<> {
        let params = ExecCommand {
            command: command.iter().map(|word| (*word).to_owned()).collect(),
            cwd: self.cwd.clone(),
            permission_profile: self.profile.clone(),
            sandbox_policy: self.profile.is_none().then(|| self.policy.clone()),
            disable_timeout: true,
        };
        call(session, params)
    }

    /// Fails unless a command can run in the sandbox. During a turn, Codex would tell only the model.
    pub(super) fn probe(
        &self,
        session: &RpcSession,
    ) -> impl Future<Output = Result<(), Fault>> + use<> {
        let reply = self.exec(session, &["true"]);
        async move {
            let cause = match reply.await {
                Ok(output) if output.exit_code == 0 => return Ok(()),
                Ok(output) => output.stderr,
                Err(fault) if fault.code == FaultCode::CallFailed => fault.message,
                Err(fault) => return Err(fault),
            };
            let hint = "install bubblewrap and allow user namespaces (Ubuntu: `sysctl \
                        kernel.apparmor_restrict_unprivileged_userns=0`); in a container that is \
                        itself the sandbox, set `sandbox = \"danger-full-access\"`";
            let fault = Fault::new(FaultCode::SandboxFailed, "Codex's sandbox does not start");
            Err(fault.quoting(&super::quoted(&cause)).hint(hint))
        }
    }
}
