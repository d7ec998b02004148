//! Describes a thread's sandbox, and runs commands through Codex with exactly that sandbox's rights.

use serde_json::{Value, json};

use super::calls::{ExecCommand, ExecReply, ThreadReply, call};
use crate::protocol::{Fault, FaultCode, SandboxMode, TurnChecks};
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
    /// Whether the approval policy is `untrusted`, under which a person sees commands before they run.
    asks_first: bool,
}

/// Whether a command was run in a thread's sandbox as the thread was opened.
#[derive(Clone, Copy, PartialEq)]
pub enum SandboxTrial {
    NotNeeded,
    Passed,
    PutOff,
}

impl ThreadSandbox {
    pub(super) fn of(reply: &ThreadReply) -> Self {
        let profile = reply.active_permission_profile.as_ref().map(|profile| profile.id.clone());
        let asks_first = reply.approval_policy.as_ref().is_some_and(|policy| policy == "untrusted");
        Self { profile, policy: reply.sandbox.clone(), cwd: reply.cwd.clone(), asks_first }
    }

    /// The narrowest sandbox, in the app-server's own folder.
    pub(super) fn read_only() -> Self {
        Self { profile: None, policy: json!({"type": "readOnly"}), cwd: None, asks_first: false }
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

    /// Refuses a `verify` of an agent's choice if it would be a plain shell on the host, or a way around
    /// the approvals that the turn's own commands need.
    pub fn check_verify(&self, checks: &TurnChecks) -> Result<(), Fault> {
        let why = match (self.is_enforced(), self.asks_first) {
            _ if checks.verify.is_none() || !checks.verify_needs_sandbox => return Ok(()),
            (true, false) => return Ok(()),
            (true, true) => "the approval that this host's commands need",
            (false, _) => "a sandbox",
        };
        let message = format!("the prompt was not sent: `verify` would run without {why}");
        Err(Fault::new(FaultCode::OptionRefused, message).hint(
            "leave it out; or the user can add it to the host's `allow_commands` in the inventory",
        ))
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

    /// As [`Self::probe`], unless the probe of the [narrowest](Self::read_only) sandbox succeeds.
    pub(super) async fn confirm(
        &self,
        session: &RpcSession,
        narrowest: impl Future<Output = Result<(), Fault>>,
    ) -> Result<(), Fault> {
        if narrowest.await.is_err() && self.is_enforced() {
            return self.probe(session).await;
        }
        Ok(())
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
