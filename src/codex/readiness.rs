//! The checks of `preflight` that ask Codex whether it could run a turn. Each returns a finding. None
//! of them calls a model or changes a setting.

use std::collections::HashMap;
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;

use super::calls::{CodexConfig, ListFeatures, ReadAccount, ReadConfig, ReadRateLimits, call};
use super::failure::incomplete_codex;
use super::messages::LimitWindow;
use super::opening::configured_thread;
use super::sandbox::ThreadSandbox;
use crate::protocol::{Fault, FaultCode, TurnOptions, hint};
use crate::session::{
    HostConnection, RpcSession, ShellScript, app_server_args, minify_shell, sqlite_home_functions,
};
use crate::text::{format_duration, format_utc, one_line, quote, quote_all, quote_path};

/// What `account/read` says when OpenAI refuses a login, and Codex has failed to refresh it.
const LOGIN_REFUSALS: [&str; 2] = ["sign in again", "unauthorized (401)"];

pub enum CheckFinding {
    Fine(String),
    /// Turns will run, but the user should know of this.
    Warning(Fault),
    Failure(Fault),
}

/// Each text says why, for a person.
pub enum LoginState {
    Present(String),
    NotNeeded(String),
    Missing(&'static str),
}

/// A host's app-server, with its configuration.
pub struct ReadinessChecks<'a> {
    connection: &'a HostConnection,
    session: &'a RpcSession,
    config: CodexConfig,
    /// What the inventory chooses for the host's turns.
    options: &'a TurnOptions,
}

/// The part of `codex doctor --json` that we read.
#[derive(Deserialize)]
struct DoctorReport {
    checks: HashMap<String, DoctorCheck>,
}

#[derive(Deserialize)]
struct DoctorCheck {
    status: String,
    summary: String,
    #[serde(default)]
    details: serde_json::Map<String, Value>,
}

impl From<Result<String, Fault>> for CheckFinding {
    fn from(result: Result<String, Fault>) -> Self {
        result.map_or_else(Self::Failure, Self::Fine)
    }
}

impl From<LoginState> for CheckFinding {
    fn from(state: LoginState) -> Self {
        match state {
            LoginState::Present(detail) | LoginState::NotNeeded(detail) => Self::Fine(detail),
            LoginState::Missing(why) => {
                Self::Failure(Fault::new(FaultCode::LoginRequired, why).hint(hint![
                    "run ",
                    Login,
                    " on these hosts; never copy auth.json, whose token works once"
                ]))
            }
        }
    }
}

impl<'a> ReadinessChecks<'a> {
    pub async fn read(
        connection: &'a HostConnection,
        session: &'a RpcSession,
        options: &'a TurnOptions,
    ) -> Result<Self, Fault> {
        let config = call(session, ReadConfig {}).await?.config;
        Ok(Self { connection, session, config, options })
    }

    /// `None` if no program that ships beside Codex is missing.
    pub async fn missing_programs(&self) -> Option<CheckFinding> {
        let script = ["sh", "-c", &minify_shell(include_str!("code_mode_host.sh"))];
        let features = call(self.session, ListFeatures { limit: 1000 });
        let mut output = ThreadSandbox::read_only().exec(self.session, &script).await;
        if !output.as_ref().is_ok_and(|output| output.exit_code == 0) {
            // The sandbox does not start. The sandbox check reports that.
            output = ThreadSandbox::none().exec(self.session, &script).await;
        }
        let folder = output.ok()?.stdout;
        let features = features.await.ok()?.data;
        let needs_it =
            features.iter().any(|feature| feature.name == "code_mode_host" && feature.enabled);
        if folder.is_empty() || !needs_it {
            return None;
        }
        let fault = incomplete_codex()
            .quoting(&format!("{} has no working codex-code-mode-host", folder.trim_end()));
        // Codex does not say which models need this program. Of OpenAI's, all but gpt-5.5 do.
        let model = self.options.model.as_ref().or(self.config.model.as_ref());
        let is_optional =
            model.is_some_and(|model| model == "gpt-5.5" || !model.starts_with("gpt-"));
        Some(if is_optional { CheckFinding::Warning(fault) } else { CheckFinding::Failure(fault) })
    }

    pub async fn login(&self) -> Result<LoginState, Fault> {
        let provider = self.config.model_provider.as_deref().unwrap_or("openai");
        let settings =
            self.config.model_providers.as_ref().and_then(|providers| providers.get(provider));
        if let Some(variable) = settings.and_then(|settings| settings.env_key.as_ref()) {
            let script =
                ShellScript::raw_shell(format!("[ -n \"$(printenv {})\" ]", quote(variable)));
            if self.connection.run(script.at_once()).await?.code == 0 {
                return Ok(LoginState::NotNeeded(format!("{variable} is set, for {provider}")));
            }
            let message = format!("{variable} is not set, and the provider {provider} needs it");
            let hint = format!(
                "if the account's shell sets it, add `inherit_env = [\"{variable}\"]` to the host"
            );
            return Err(Fault::new(FaultCode::LoginRequired, message).hint(hint));
        }
        let hint = "Codex asks OpenAI about the login; check the host's proxy, firewall and DNS";
        let reply = match call(self.session, ReadAccount {}).await {
            Err(fault) if LOGIN_REFUSALS.iter().any(|words| fault.message.contains(words)) => {
                return Ok(LoginState::Missing("OpenAI no longer accepts Codex's login"));
            }
            reply => reply.map_err(|fault| fault.hint(hint))?,
        };
        Ok(match reply.account {
            Some(account) => LoginState::Present(format!("logged in with {}", account.r#type)),
            None if reply.requires_openai_auth => LoginState::Missing("Codex is not logged in"),
            None => LoginState::NotNeeded(format!("the provider {provider} needs none")),
        })
    }

    /// Asks `codex doctor`, which reaches the provider as a turn would: with its proxy and certificates.
    /// `None` for a Codex that cannot check its network alone.
    pub async fn provider(&self) -> Option<CheckFinding> {
        let launch = self.connection.launch();
        let codex = quote_path(launch.codex_command.as_deref().unwrap_or("codex"));
        let arguments = quote_all(app_server_args(&launch.codex_args));
        let command = format!("{codex} {arguments} doctor --network-only --json");
        let output = self.connection.run(ShellScript::raw_shell(command).at_once()).await.ok()?;
        let mut report: DoctorReport = serde_json::from_slice(&output.stdout).ok()?;
        let check = report.checks.remove("network.provider_reachability")?;
        let details = check.details.values().filter_map(Value::as_str);
        let endpoints: Vec<_> = details.filter(|detail| detail.contains("://")).collect();
        let endpoints = super::quoted(&endpoints.join("; "));
        let url =
            endpoints.split([' ', '<']).find(|word| word.contains("://")).unwrap_or("the provider");
        let fault = |message: &str| {
            Fault::new(FaultCode::ProviderUnreachable, format!("{message}: {endpoints}"))
                .hint("check the provider's `base_url`, and the host's proxy, firewall and DNS; a proxy that only the account's shell sets needs `inherit_env`")
        };
        let has_status = |code: &u16| endpoints.contains(&format!("(HTTP {code}"));
        Some(match check.status.as_str() {
            _ if [502, 503, 504].iter().any(has_status) => CheckFinding::Warning(fault(
                "a gateway answers, and cannot reach the model provider",
            )),
            // A gateway that serves only turns rejects the probe, but it has been reached.
            status if status == "ok" || endpoints.contains("reachable (HTTP ") => {
                CheckFinding::Fine(format!("reached {url}"))
            }
            "fail" => CheckFinding::Failure(fault("Codex cannot reach its model provider")),
            _ => CheckFinding::Warning(fault(&super::quoted(&check.summary))),
        })
    }

    /// `None` where the login has no plan with limits.
    pub async fn usage_limit(&self) -> Option<CheckFinding> {
        let limits = match call(self.session, ReadRateLimits).await {
            Ok(reply) => reply.rate_limits,
            Err(fault) if fault.message.contains("authentication required") => return None,
            Err(fault) => {
                let unread = Fault::new(fault.code, "the plan's limit cannot be read")
                    .quoting(&fault.message);
                return Some(CheckFinding::Warning(unread));
            }
        };
        let mut windows: Vec<_> = limits.windows().collect();
        windows.sort_by(|one, other| other.used_percent.total_cmp(&one.used_percent));
        let is_used_up = limits.is_used_up();
        if windows.is_empty() && !is_used_up {
            return None;
        }
        let detail = windows.into_iter().map(describe_window).collect::<Vec<_>>().join("; ");
        let fault =
            Fault::new(FaultCode::RateLimited, format!("the plan's limit is used up: {detail}"));
        let remedy = "leave the host out until the limit resets, or add credits to its account";
        Some(match limits.has_credits() {
            _ if !is_used_up => CheckFinding::Fine(detail),
            true => CheckFinding::Warning(fault.hint("turns will spend the account's credits")),
            false => CheckFinding::Failure(fault.hint(remedy)),
        })
    }

    pub async fn sandbox(&self) -> CheckFinding {
        let chosen = self.options.sandbox.map(|mode| mode.to_string());
        let mode = chosen.as_deref().or(self.config.sandbox_mode.as_deref());
        match ThreadSandbox::read_only().probe(self.session).await {
            Ok(()) => CheckFinding::Fine("starts".to_owned()),
            Err(fault) if mode == Some("danger-full-access") => CheckFinding::Warning(fault),
            Err(fault) => CheckFinding::Failure(fault),
        }
    }

    /// `None` unless Codex's home, or its SQLite databases, are on a network file system.
    pub async fn database(&self) -> Option<CheckFinding> {
        let configured = quote(self.config.sqlite_home.as_deref().unwrap_or_default());
        let body = minify_shell(include_str!("database.sh"));
        let script = format!("{}set -- {configured}\n{body}", sqlite_home_functions());
        let output = self.connection.run(ShellScript::raw_shell(script).at_once()).await.ok()?;
        let text = output.text();
        let (file_system, folder) = text.trim_end().split_once('\n')?;
        if file_system == "moved" {
            return Some(CheckFinding::Fine(format!(
                "the home is on a network, so it is in {folder}"
            )));
        }
        let message = format!(
            "Codex keeps SQLite databases in {folder}, on {file_system}, where they can be corrupted"
        );
        let hint = "give the host a folder on local disk: `env = { CODEX_SQLITE_HOME = \"/scratch/NAME\" }`, \
                    and no `sqlite_home` in its config.toml";
        Some(CheckFinding::Warning(Fault::new(FaultCode::NotReady, message).hint(hint)))
    }

    /// What a turn in the workspace gets from the host's own configuration, by the inventory's names.
    /// It leaves out what the inventory chooses.
    pub async fn settings(&self) -> Vec<(&'static str, String)> {
        let Ok(thread) = configured_thread(self.session).await else { return Vec::new() };
        let TurnOptions { model, effort, sandbox, approval_policy, permissions } = self.options;
        let own_sandbox = ThreadSandbox::of(&thread).name();
        let own_effort = self.config.model_reasoning_effort.as_deref().unwrap_or("the model's own");
        let own_policy =
            thread.approval_policy.map(|policy| policy.as_str().unwrap_or("granular").to_owned());
        let settings = [
            ("provider", thread.model_provider),
            ("model", thread.model.filter(|_| model.is_none())),
            ("effort", effort.is_none().then(|| own_effort.to_owned())),
            ("sandbox", own_sandbox.filter(|_| sandbox.is_none() && permissions.is_none())),
            ("approval_policy", own_policy.filter(|_| approval_policy.is_none())),
        ];
        settings
            .into_iter()
            .filter_map(|(name, value)| Some((name, one_line(&value?, 80))))
            .collect()
    }
}

/// Whether the host's approval policy is `on-request` or `never`. With either, a turn that runs under
/// `never` gains no right that it would lack if all its approvals were declined.
pub async fn asks_only_on_request(session: &RpcSession) -> Result<bool, Fault> {
    let policy = configured_thread(session).await?.approval_policy;
    Ok(policy.is_some_and(|policy| policy == "on-request" || policy == "never"))
}

/// Returns a text such as `37% left of 5h, resets at 2027-01-04 07:22 UTC`.
fn describe_window(window: &LimitWindow) -> String {
    let left = window.percent_left();
    let seconds = window.window_duration_mins.map(|minutes| minutes.saturating_mul(60));
    let length =
        seconds.map(|seconds| format!(" of {}", format_duration(Duration::from_secs(seconds))));
    let reset = window.reset().map(|time| format!(", resets at {}", format_utc(time)));
    format!("{left:.0}% left{}{}", length.unwrap_or_default(), reset.unwrap_or_default())
}
