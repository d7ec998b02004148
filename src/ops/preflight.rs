//! Checks each step that a turn will take, on the path that it will take. It calls no model and
//! changes no setting.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::facts::{self, Detail, HostFacts};
use crate::inventory::Host;
use crate::protocol::{Code, Fault, Outcome, Sandbox, Status, ToyboxKind};
use crate::session::{Script, Session, Site};
use crate::text::quote;
use crate::transport::Route;

/// In order. `node` is only for codex-toys, `detach` for the built-in toybox, and `queue` for a
/// workspace that has one.
pub const CHECKS: [&str; 10] =
    ["ssh", "cwd", "node", "codex", "toybox", "app-server", "login", "sandbox", "detach", "queue"];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Preflight {
    pub toybox: Option<ToyboxKind>,
    pub checks: Vec<Check>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Check {
    pub name: String,
    pub status: Verdict,
    pub detail: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ok,
    /// Turns will run, and there is something to know.
    Warning,
    Failed,
}

#[derive(Default)]
struct Findings {
    preflight: Preflight,
    first_fault: Option<Fault>,
}

pub async fn preflight(site: &Site, host: &Host) -> Outcome {
    let mut findings = Findings::default();
    findings.examine(site, host).await;
    let Findings { mut preflight, first_fault } = findings;
    preflight.checks.sort_by_key(|check| CHECKS.iter().position(|name| *name == check.name));
    first_fault.map_or(Status::Ok.into(), Outcome::from).with_result(preflight)
}

impl Findings {
    /// Stops at a failure that the later checks would only repeat.
    async fn examine(&mut self, site: &Site, host: &Host) -> Option<()> {
        let (facts, session) = tokio::join!(facts::gather(site, Detail::Readiness), site.session());
        let facts = match facts {
            Err(fault) if fault.code != Code::CwdMissing => return self.check("ssh", Err(fault)),
            facts => facts,
        };
        let way = match &host.route {
            Route::Local => "this machine".to_owned(),
            Route::Command(words) => format!("by {}", words.first()?),
            Route::Ssh(target) => {
                site.dialer().ssh.describe(target).await.unwrap_or_else(|_| target.to_string())
            }
        };
        self.check("ssh", Ok(way));
        self.check("cwd", facts.as_ref().map(|facts| facts.cwd.clone()).map_err(Fault::clone))?;
        let facts = facts.ok()?;

        self.preflight.toybox = session.as_ref().map(Session::kind).ok().or(facts.toybox);
        if self.preflight.toybox == Some(ToyboxKind::CodexToys) {
            self.node(&facts, session.is_ok());
        }
        let session = match session {
            Err(fault) if fault.code == Code::CodexMissing => {
                return self.check("codex", Err(fault));
            }
            session => session,
        };
        let [version, path] =
            [&facts.codex_version, &facts.codex_path].map(|it| it.as_deref().unwrap_or("unknown"));
        self.check("codex", Ok(format!("{version} at {path}")));

        let is_bare = self.preflight.toybox == Some(ToyboxKind::None);
        let session = session.map_err(by_hand);
        match &session {
            _ if is_bare => self.check("toybox", Ok("none; Codex is driven directly".to_owned())),
            Ok(it) => self.check(
                "toybox",
                Ok(format!("{} {} at {}", it.kind(), it.toybox_version()?, it.facts().toybox)),
            ),
            Err(fault) => self.check("toybox", Err(fault.clone())),
        }?;
        if self.preflight.toybox == Some(ToyboxKind::Builtin) && host.route != Route::Local {
            self.detach(&facts);
        }
        self.queue(&facts, session.as_ref().ok());

        let config =
            async { session.clone()?.app("config/read", json!({})).await.map_err(by_hand) }.await;
        self.check(
            "app-server",
            config.as_ref().map(|_| "answers".to_owned()).map_err(Fault::clone),
        )?;
        let (session, config) = (session.ok()?, config.ok()?);
        let (login, sandbox) =
            tokio::join!(login(site, &session, &config["config"]), sandbox(&session));
        self.check("login", login);
        let goes_without = host
            .turn
            .sandbox
            .map_or(config["config"]["sandbox_mode"] == "danger-full-access", |it| {
                it == Sandbox::DangerFullAccess
            });
        match sandbox {
            Err(fault) if goes_without => self.warn("sandbox", fault),
            sandbox => self.check("sandbox", sandbox)?,
        }
        Some(())
    }

    fn node(&mut self, facts: &HostFacts, toybox_started: bool) {
        let major = facts
            .node_version
            .as_ref()
            .and_then(|it| it.trim_start_matches('v').split('.').next()?.parse().ok());
        let found = facts
            .node_version
            .as_ref()
            .zip(facts.node_path.as_ref())
            .map(|(version, path)| format!("{version} at {path}"));
        let verdict = match found {
            Some(found) if toybox_started || major >= Some(24_u32) => Ok(found),
            None if toybox_started => Ok("codex-toys starts without one on PATH".to_owned()),
            found => Err(Fault::new(
                Code::NotReady,
                format!("codex-toys needs Node 24; found {}", found.as_deref().unwrap_or("none")),
            )
            .hint(
                "put Node 24 on `path_prepend`, or run `codex-fleet install`, which needs no Node",
            )),
        };
        self.check("node", verdict);
    }

    fn detach(&mut self, facts: &HostFacts) {
        let unsure = |why: &str| {
            Fault::new(Code::NotReady, format!("a turn may die when we disconnect: {why}"))
                .hint("have the account added to KillExcludeUsers in /etc/systemd/logind.conf")
        };
        let detail = match facts.logout_kills.as_deref() {
            Some("none") => "no logind ends processes at logout",
            Some("false") => "logind leaves processes running at logout",
            Some(_) => {
                return self
                    .warn("detach", unsure("logind ends the account's processes at logout"));
            }
            None => {
                return self.warn(
                    "detach",
                    unsure("logind did not say whether it ends processes at logout"),
                );
            }
        };
        self.check("detach", Ok(detail.to_owned()));
    }

    /// Warns of queue files that the toybox in use does not read.
    fn queue(&mut self, facts: &HostFacts, session: Option<&Session>) {
        let offers =
            |method: &str| session.is_some_and(|it| it.methods().iter().any(|it| it == method));
        let unread = [
            (
                &facts.workspace_file,
                "deferred.list",
                "run `codex-fleet install`; the built-in toybox reads them",
            ),
            (
                &facts.workbench_file,
                "dispatch.list",
                "set `toybox = \"codex-toys\"`, with codex-toys 0.140, until they are collected",
            ),
        ];
        if let Some((Some(file), _, cure)) =
            unread.iter().find(|(file, method, _)| file.is_some() && !offers(method))
        {
            let message = format!(
                "the workspace has queue files that this toybox does not read, such as {file}"
            );
            self.warn("queue", Fault::new(Code::NotReady, message).hint(*cure));
        }
    }

    /// `None` if it failed.
    fn check(&mut self, name: &str, verdict: Result<String, Fault>) -> Option<()> {
        let (status, detail, hint) = match verdict {
            Ok(detail) => (Verdict::Ok, detail, None),
            Err(fault) => {
                self.first_fault.get_or_insert_with(|| fault.clone());
                (Verdict::Failed, fault.message, fault.hint)
            }
        };
        self.preflight.checks.push(Check { name: name.to_owned(), status, detail, hint });
        (status == Verdict::Ok).then_some(())
    }

    fn warn(&mut self, name: &str, Fault { message, hint, .. }: Fault) {
        self.preflight.checks.push(Check {
            name: name.to_owned(),
            status: Verdict::Warning,
            detail: message,
            hint,
        });
    }
}

/// Elsewhere the hint for a failed start is to run preflight.
fn by_hand(fault: Fault) -> Fault {
    match fault.code {
        Code::StartFailed | Code::CallFailed | Code::ProcessEnded => fault.hint(
            "mend what it printed: `codex app-server </dev/null` in the workspace must exit 0; check \
             `codex_args` and the host's ~/.codex/config.toml",
        ),
        _ => fault,
    }
}

async fn login(site: &Site, session: &Session, config: &Value) -> Result<String, Fault> {
    let provider = config["model_provider"].as_str().unwrap_or("openai");
    if let Some(variable) = config["model_providers"][provider]["env_key"].as_str() {
        let is_set = site
            .run(Script::raw_shell(format!("[ -n \"$(printenv {})\" ]", quote(variable))))
            .await?
            .code
            == 0;
        return match is_set {
            true => Ok(format!("{variable} is set, for {provider}")),
            false => Err(Fault::new(
                Code::LoginRequired,
                format!("{variable} is not set, and the provider {provider} needs it"),
            )
            .hint(format!(
                "if the account's shell sets it, add `inherit_env = [\"{variable}\"]` to the host"
            ))),
        };
    }
    let reply = session.app("account/read", json!({})).await?;
    match reply["account"]["type"].as_str() {
        Some(kind) => Ok(format!("logged in with {kind}")),
        None if reply["requiresOpenaiAuth"] == true => {
            let hint = "run `codex login --device-auth` on the host; never copy auth.json, whose \
                        token works once";
            Err(Fault::new(Code::LoginRequired, "Codex is not logged in").hint(hint))
        }
        None => Ok(format!("the provider {provider} needs none")),
    }
}

async fn sandbox(session: &Session) -> Result<String, Fault> {
    let params = json!({"command": ["true"], "sandboxPolicy": {"type": "readOnly"}});
    let words = match session.app("command/exec", params).await {
        Ok(reply) if reply["exitCode"] == 0 => return Ok("starts".to_owned()),
        Ok(reply) => reply["stderr"].as_str().unwrap_or_default().to_owned(),
        Err(fault) => fault.message,
    };
    Err(Fault::new(Code::SandboxFailed, "Codex's sandbox does not start")
        .quoting(crate::text::head(&words, 2000))
        .hint(
            "install bubblewrap and allow user namespaces (Ubuntu: `sysctl \
         kernel.apparmor_restrict_unprivileged_userns=0`); in a container that is itself the \
         sandbox, set `sandbox = \"danger-full-access\"`",
        ))
}
