//! Checks each step that a turn will take, on the path that it will take. It calls no model and
//! changes no setting.

use serde::{Deserialize, Serialize};

use super::facts::{self, Detail, HostFacts};
use crate::codex::check_options;
use crate::codex::readiness::{Finding, Readiness};
use crate::inventory::Host;
use crate::protocol::{Code, Fault, Outcome, Status, ToyboxKind, hint};
use crate::session::{Session, Site};
use crate::transport::Route;
use crate::workspace;

/// In order. `node` is only for codex-toys, `detach` for the built-in toybox, `limit` for a login with a
/// plan, and `queue` and `database` appear only with a warning.
pub const CHECKS: [&str; 14] = [
    "ssh",
    "cwd",
    "git",
    "node",
    "codex",
    "toybox",
    "app-server",
    "login",
    "provider",
    "limit",
    "sandbox",
    "database",
    "detach",
    "queue",
];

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
    pub hint: Option<crate::protocol::Hint>,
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

pub async fn preflight(site: &Site, host: &Host) -> Outcome<Preflight> {
    let mut findings = Findings::default();
    findings.examine(site, host).await;
    let Findings { mut preflight, first_fault } = findings;
    preflight.checks.sort_by_key(|check| CHECKS.iter().position(|name| *name == check.name));
    first_fault.map_or(Status::Ok.into(), Outcome::from).with_result(preflight)
}

impl Findings {
    /// Stops at a failure that the later checks would only repeat.
    async fn examine(&mut self, site: &Site, host: &Host) -> Option<()> {
        let (facts, session, git) = tokio::join!(
            facts::gather(site, Detail::Readiness),
            site.session(),
            workspace::check(site)
        );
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
        // A turn still runs where git refuses the checkout, and says that its changes are not known.
        self.record("git", git.map_or_else(Finding::Warning, Finding::Fine));

        self.preflight.toybox = session.as_ref().map(Session::kind).ok().or(facts.toybox);
        if self.preflight.toybox == Some(ToyboxKind::CodexToys) {
            self.node(&facts, session.is_ok());
        }
        if let Err(fault) = site.launch().check_codex_args() {
            return self.check("codex", Err(fault));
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

        let session = match session {
            Ok(session) => session,
            Err(fault) => return self.check("app-server", Err(fault)),
        };
        let codex = match Readiness::read(site, &session, &host.turn).await {
            Ok(codex) => codex,
            Err(fault) => return self.check("app-server", Err(by_hand(fault))),
        };
        self.check("app-server", Ok("answers".to_owned()));
        let (options, programs, login, provider, limit, sandbox, database) = tokio::join!(
            check_options(site, &host.turn),
            codex.missing_programs(),
            codex.login(),
            codex.provider(),
            codex.usage_limit(),
            codex.sandbox(),
            codex.database(),
        );
        let findings = [
            ("codex", options.err().map(Finding::Failure).or(programs)),
            ("login", Some(login.into())),
            ("provider", provider),
            ("limit", limit),
            ("sandbox", Some(sandbox)),
            ("database", database),
        ];
        for (name, finding) in findings {
            finding.into_iter().for_each(|finding| self.record(name, finding));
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
            .hint(hint![
                "put Node 24 on `path_prepend`, or run ",
                Install,
                ", which needs no Node"
            ])),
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
                hint!["run ", Install, "; the built-in toybox reads them"],
            ),
            (
                &facts.workbench_file,
                "dispatch.list",
                hint![
                    "set `toybox = \"codex-toys\"`, with codex-toys 0.140, until they are collected"
                ],
            ),
        ];
        if let Some((Some(file), _, cure)) =
            unread.iter().find(|(file, method, _)| file.is_some() && !offers(method))
        {
            let message = format!(
                "the workspace has queue files that this toybox does not read, such as {file}"
            );
            self.warn("queue", Fault::new(Code::NotReady, message).hint(cure.clone()));
        }
    }

    /// `None` if it failed.
    fn check(&mut self, name: &str, verdict: Result<String, Fault>) -> Option<()> {
        let has_passed = verdict.is_ok();
        self.record(name, verdict.into());
        has_passed.then_some(())
    }

    fn warn(&mut self, name: &str, fault: Fault) {
        self.record(name, Finding::Warning(fault));
    }

    /// A later finding under the same name takes the place of the earlier one.
    fn record(&mut self, name: &str, finding: Finding) {
        let (status, detail, hint) = match finding {
            Finding::Fine(detail) => (Verdict::Ok, detail, None),
            Finding::Warning(fault) => (Verdict::Warning, fault.message, fault.hint),
            Finding::Failure(fault) => {
                self.first_fault.get_or_insert_with(|| fault.clone());
                (Verdict::Failed, fault.message, fault.hint)
            }
        };
        self.preflight.checks.retain(|check| check.name != name);
        self.preflight.checks.push(Check { name: name.to_owned(), status, detail, hint });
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
