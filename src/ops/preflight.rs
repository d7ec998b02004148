//! `preflight`: tries each step that a turn takes on a host, over the same connection and toybox, and
//! returns a status for each check. It calls no model and changes no setting.

use futures::future::OptionFuture;
use indexmap::IndexMap;
use serde::Serialize;

use super::facts::{self, FactScope, HostFacts};
use super::service::check_timer;
use super::storage::check_storage;
use crate::codex::check_options;
use crate::codex::readiness::{CheckFinding, ReadinessChecks};
use crate::inventory::Host;
use crate::protocol::{Fault, FaultCode, Hint, Outcome, Status, ToyboxKind, ToyboxMethod, hint};
use crate::session::{HostConnection, RpcSession, try_detach};
use crate::transport::HostRoute;
use crate::workspace;

/// The checks' names, in the order shown. `node` applies only to codex-toys, `detach` to the
/// built-in toybox, `limit` to a login with a plan, `database` to a network file system, and `timer` to a
/// workspace with a schedule. `queue` and `fleet` appear only to warn.
pub const CHECK_NAMES: &[&str] = &[
    "ssh",
    "cwd",
    "state",
    "disk",
    "programs",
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
    "timer",
    "queue",
    "fleet",
];

/// The oldest git that has all the options which our scripts use.
const OLDEST_GIT: [u32; 2] = [2, 32];

#[derive(Clone, Debug, Default, Serialize)]
pub struct PreflightResult {
    pub toybox: Option<ToyboxKind>,
    pub checks: Vec<PreflightCheck>,
    /// What is compared between hosts: Codex's version, and the settings that the inventory leaves to it.
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub settings: IndexMap<&'static str, String>,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize)]
pub struct PreflightCheck {
    pub name: String,
    pub status: CheckStatus,
    pub detail: String,
    pub hint: Option<Hint>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckStatus {
    Ok,
    /// Turns will run, but the user should know of a risk.
    Warning,
    Failed,
}

#[derive(Default)]
struct PreflightRun {
    preflight: PreflightResult,
    first_fault: Option<Fault>,
}

pub async fn preflight(connection: &HostConnection, host: &Host) -> Outcome<PreflightResult> {
    let mut run = PreflightRun::default();
    run.run_checks(connection, host).await;
    let PreflightRun { preflight, first_fault } = run;
    first_fault.map_or(Status::Ok.into(), Outcome::from).with_result(preflight)
}

impl PreflightResult {
    /// A later finding replaces an earlier one of the same name.
    pub fn record(&mut self, name: &str, finding: CheckFinding) {
        let (status, detail, hint) = match finding {
            CheckFinding::Fine(detail) => (CheckStatus::Ok, detail, None),
            CheckFinding::Warning(fault) => (CheckStatus::Warning, fault.message, fault.hint),
            CheckFinding::Failure(fault) => (CheckStatus::Failed, fault.message, fault.hint),
        };
        self.checks.retain(|check| check.name != name);
        self.checks.push(PreflightCheck { name: name.to_owned(), status, detail, hint });
        self.checks.sort_by_key(|check| CHECK_NAMES.iter().position(|name| *name == check.name));
    }
}

impl PreflightRun {
    /// Returns early after a failure that would make the later checks fail too.
    async fn run_checks(&mut self, connection: &HostConnection, host: &Host) -> Option<()> {
        let (facts, storage, session, git) = tokio::join!(
            facts::gather(connection, FactScope::Readiness),
            check_storage(connection),
            connection.shared_session(),
            workspace::describe_repository(connection)
        );
        if let Err(fault) = &facts
            && fault.code != FaultCode::CwdMissing
        {
            return self.check("ssh", Err(fault.clone()));
        }
        let route = match &host.route {
            HostRoute::Local => "this machine".to_owned(),
            HostRoute::Command(words) => format!("by {}", words.first()?),
            HostRoute::Ssh(target) => {
                let described = connection.options().ssh.describe(target).await;
                described.unwrap_or_else(|_| target.to_string())
            }
        };
        self.check("ssh", Ok(route));
        self.check("cwd", facts.as_ref().map(|facts| facts.cwd.clone()).map_err(Fault::clone))?;
        let facts = facts.ok()?;
        match storage {
            Ok(findings) => findings.into_iter().for_each(|(name, found)| self.record(name, found)),
            Err(fault) => self.record("state", CheckFinding::Failure(fault)),
        }
        // Only a warning: without git, or if git refuses the checkout, a turn runs with unknown changes.
        let git = require_git(&facts).and(git);
        self.record("git", git.map_or_else(CheckFinding::Warning, CheckFinding::Fine));

        self.preflight.toybox = session.as_ref().map(RpcSession::kind).ok().or(facts.toybox);
        if self.preflight.toybox == Some(ToyboxKind::CodexToys) {
            self.check_node(&facts, session.is_ok());
        }
        if let Err(fault) = connection.launch().check_codex_args() {
            return self.check("codex", Err(fault));
        }
        if let Err(fault) = &session
            && fault.code == FaultCode::CodexMissing
        {
            return self.check("codex", Err(fault.clone()));
        }
        let [version, path] = [&facts.codex_version, &facts.codex_path]
            .map(|fact| fact.as_deref().unwrap_or("unknown"));
        self.check("codex", Ok(format!("{version} at {path}")));
        self.preflight
            .settings
            .extend(facts.codex_version.clone().map(|version| ("codex", version)));

        let has_no_toybox = self.preflight.toybox == Some(ToyboxKind::None);
        let session = session.map_err(with_manual_check_hint);
        let toybox = match &session {
            _ if has_no_toybox => Ok("none; Codex is driven directly".to_owned()),
            Ok(session) => {
                let path = &session.facts().toybox;
                Ok(format!("{} {} at {path}", session.kind(), session.toybox_version()?))
            }
            Err(fault) => Err(fault.clone()),
        };
        self.check("toybox", toybox)?;
        self.check_queue(&facts, session.as_ref().ok());

        let session = match session {
            Ok(session) => session,
            Err(fault) => return self.check("app-server", Err(fault)),
        };
        // For the checks of the provider and of the database.
        connection.expect_launches(2);
        let codex = match ReadinessChecks::read(connection, &session, &host.turn).await {
            Ok(codex) => codex,
            Err(fault) => return self.check("app-server", Err(with_manual_check_hint(fault))),
        };
        self.check("app-server", Ok("answers".to_owned()));
        let has_runners =
            self.preflight.toybox == Some(ToyboxKind::Builtin) && host.route != HostRoute::Local;
        let (detach, timer, options, programs, login, provider, limit, sandbox, database, settings) = tokio::join!(
            OptionFuture::from(has_runners.then(|| check_detach(connection, &facts))),
            check_timer(connection, &session),
            check_options(connection, &host.turn),
            codex.missing_programs(),
            codex.login(),
            codex.provider(),
            codex.usage_limit(),
            codex.sandbox(),
            codex.database(),
            codex.settings(),
        );
        self.preflight.settings.extend(settings);
        let findings = [
            ("codex", options.err().map(CheckFinding::Failure).or(programs)),
            ("login", Some(login.map_or_else(CheckFinding::Failure, Into::into))),
            ("provider", provider),
            ("limit", limit),
            ("sandbox", Some(sandbox)),
            ("database", database),
            ("detach", detach),
            ("timer", timer),
        ];
        for (name, finding) in findings {
            if let Some(finding) = finding {
                self.record(name, finding);
            }
        }
        Some(())
    }

    fn check_node(&mut self, facts: &HostFacts, toybox_started: bool) {
        let version = facts.node_version.as_deref();
        let major =
            version.and_then(|text| text.trim_start_matches('v').split('.').next()?.parse().ok());
        let found = version.zip(facts.node_path.as_ref());
        let verdict = match found.map(|(version, path)| format!("{version} at {path}")) {
            Some(found) if toybox_started || major >= Some(24_u32) => Ok(found),
            None if toybox_started => Ok("codex-toys starts without one on PATH".to_owned()),
            found => {
                let found = found.as_deref().unwrap_or("none");
                let message = format!("codex-toys needs Node 24; found {found}");
                let advice = "put Node 24 on `path_prepend`, or run ";
                let hint = hint![advice, Install, ", which needs no Node"];
                Err(Fault::new(FaultCode::NotReady, message).hint(hint))
            }
        };
        self.check("node", verdict);
    }

    /// Warns of queue files that the toybox in use does not read.
    fn check_queue(&mut self, facts: &HostFacts, session: Option<&RpcSession>) {
        let with_queue = session.filter(|session| session.offers(ToyboxMethod::DeferredList));
        let read_folder = with_queue.map(RpcSession::state_folder);
        let Some((file, hint)) = facts.state_files.outside(read_folder) else { return };
        let message =
            format!("the workspace has queue files that this toybox does not read, such as {file}");
        let fault = Fault::new(FaultCode::NotReady, message).hint(hint);
        self.record("queue", CheckFinding::Warning(fault));
    }

    /// Records a pass or a failure. Returns `None` for a failure, so that `?` skips the later checks.
    fn check(&mut self, name: &str, verdict: Result<String, Fault>) -> Option<()> {
        let has_passed = verdict.is_ok();
        self.record(name, verdict.into());
        has_passed.then_some(())
    }

    fn record(&mut self, name: &str, finding: CheckFinding) {
        if let CheckFinding::Failure(fault) = &finding {
            self.first_fault.get_or_insert_with(|| fault.clone());
        }
        self.preflight.record(name, finding);
    }
}

fn require_git(facts: &HostFacts) -> Result<(), Fault> {
    let [major, minor] = OLDEST_GIT;
    let found = match &facts.git_version {
        Some(version) if version.split('.').flat_map(str::parse::<u32>).ge(OLDEST_GIT) => {
            return Ok(());
        }
        Some(version) => format!("git {version} is too old"),
        None => "git is not installed".to_owned(),
    };
    Err(Fault::new(FaultCode::NotReady, format!("{found}, so changes cannot be tracked")).hint(
        format!("install git {major}.{minor} or later, or name its folder in `path_prepend`"),
    ))
}

/// Warns if the engine behind `connect`, or systemd's logind, would kill a runner when we disconnect.
async fn check_detach(connection: &HostConnection, facts: &HostFacts) -> CheckFinding {
    if let Err(fault) = try_detach(connection).await {
        return CheckFinding::Warning(fault);
    }
    let warning = |why: &str| {
        let message = format!("a turn may die when we disconnect: {why}");
        let hint = "have the account added to KillExcludeUsers in /etc/systemd/logind.conf";
        CheckFinding::Warning(Fault::new(FaultCode::NotReady, message).hint(hint))
    };
    match facts.logout_kills.as_deref() {
        Some("none") => CheckFinding::Fine("no logind ends processes at logout".to_owned()),
        Some("false") => CheckFinding::Fine("logind leaves processes running at logout".to_owned()),
        Some(_) => warning("logind ends the account's processes at logout"),
        None => warning("logind did not say whether it ends processes at logout"),
    }
}

/// Replaces the usual hint for a failed start, which is to run preflight.
fn with_manual_check_hint(fault: Fault) -> Fault {
    match fault.code {
        FaultCode::StartFailed | FaultCode::CallFailed | FaultCode::ProcessEnded => fault.hint(
            "fix the error that it printed: `codex app-server </dev/null` in the workspace must exit 0; check \
             `codex_args` and the host's ~/.codex/config.toml",
        ),
        _ => fault,
    }
}
