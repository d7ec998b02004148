//! Logs in over a native connection whose host key is trusted. It tries the methods that the host
//! offers, in the order that ssh_config prefers, and returns success, a failure or "reconnect".

mod agent;
mod history;
mod interactive;
mod key_files;
mod keys;

use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use russh::MethodKind;
use russh::client::AuthResult::{self, Failure, Success};
use tokio::time::Instant;

use self::agent::AgentQueue;
use self::history::{KeyHistory, TakesKeyFirst};
use self::key_files::KeyFiles;
use self::keys::KeyOffer;
use super::config::HopOptions;
use super::failure::{ConnectFailure, ConnectResult};
use super::faults::cannot_connect;
use super::hop::NativeConnection;
use super::penalties::{self, KnownSshd};
use super::questions::LoginQuestions;
use super::state_store::SshdStateStore;
use super::timer::ConnectTimer;
use super::{ControllerEnv, QuestionAsker, askpass};
use crate::protocol::{Fault, FaultCode};
use crate::text::pluralize;

/// A login that the host closes after this long has probably passed sshd's LoginGraceTime.
const LONG_WAIT: Duration = Duration::from_secs(10);
/// Stops a host that answers "partial success", or asks more questions, without end.
const STEP_LIMIT: usize = 10;
/// The most connections that one login makes to an sshd that penalises each failed one.
const PENALISED_CONNECTIONS: usize = 2;

/// The user's keys, agents and passwords, shared by all logins of one client.
pub struct UserCredentials {
    pub questions: LoginQuestions,
    files: KeyFiles,
    agents: AgentQueue,
    env: Arc<ControllerEnv>,
    state_store: Arc<SshdStateStore>,
    /// Keys that worked only after a host hung up at MaxAuthTries. All hosts get these first.
    preferred_keys: Mutex<Vec<String>>,
}

impl UserCredentials {
    pub fn new(
        terminal: Option<Arc<dyn QuestionAsker>>,
        env: Arc<ControllerEnv>,
        state_store: Arc<SshdStateStore>,
    ) -> Self {
        Self {
            questions: LoginQuestions::new(askpass::choose_prompter(terminal, &env)),
            files: KeyFiles::default(),
            agents: AgentQueue::default(),
            env,
            state_store,
            preferred_keys: Mutex::default(),
        }
    }

    async fn has_kerberos_ticket(&self) -> bool {
        let mut klist = tokio::process::Command::new("klist");
        klist.arg("-s").env_clear().envs(&*self.env).stdin(Stdio::null()).kill_on_drop(true);
        match klist.output().await {
            Ok(output) => output.status.success(),
            Err(_not_installed) => self.env.contains_key("KRB5CCNAME"),
        }
    }
}

/// Why a key or a method could not be tried.
#[derive(PartialEq)]
struct LoginObstacle {
    problem: String,
    hint: String,
    ssh_may_succeed: bool,
}

impl LoginObstacle {
    fn new(problem: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { problem: problem.into(), hint: hint.into(), ssh_may_succeed: false }
    }

    /// Marks an obstacle that only the native client has.
    fn for_ssh(self) -> Self {
        Self { ssh_may_succeed: true, ..self }
    }
}

pub enum LoginStep {
    LoggedIn,
    /// The host hung up while there was more to try. Call `run` again with a new connection.
    Reconnect,
}

#[derive(Clone, Copy, PartialEq)]
enum KeyCount {
    /// The host has not said yet which methods it takes, and a refusal of one key says that too.
    First,
    All,
}

/// One host's login, which may take several connections.
pub struct NativeLogin<'a> {
    credentials: &'a UserCredentials,
    options: &'a HopOptions,
    timer: &'a ConnectTimer,
    has_ssh: bool,
    /// Offers that were refused, or that we could not sign for.
    failed_keys: Vec<String>,
    /// Offers that the current connection has accepted, perhaps as one step of several.
    accepted: Vec<String>,
    /// Offers that the current connection has not sent yet.
    untried: Vec<String>,
    history: KeyHistory,
    /// Whether the host takes a key as the first step, and no Kerberos ticket, as far as we know.
    takes_key_first: bool,
    met_max_auth_tries: bool,
    obstacles: Vec<LoginObstacle>,
    wrong_passwords: Vec<String>,
    connections: usize,
}

impl<'a> NativeLogin<'a> {
    pub fn new(
        credentials: &'a UserCredentials,
        options: &'a HopOptions,
        timer: &'a ConnectTimer,
        has_ssh: bool,
    ) -> Self {
        Self {
            credentials,
            options,
            timer,
            has_ssh,
            failed_keys: Vec::new(),
            accepted: Vec::new(),
            untried: Vec::new(),
            history: KeyHistory::default(),
            takes_key_first: false,
            met_max_auth_tries: false,
            obstacles: Vec::new(),
            wrong_passwords: Vec::new(),
            connections: 0,
        }
    }

    /// Keeps `cost` equal to the penalty that sshd would add if the connection ended now.
    pub async fn run(
        &mut self,
        connection: &mut NativeConnection,
        server: &KnownSshd,
        cost: &mut Duration,
    ) -> ConnectResult<LoginStep> {
        let state_store = &self.credentials.state_store;
        let history_id = format!("{} {}", server.id, self.options.user);
        self.history = state_store.read(&history_id);
        self.connections += 1;
        self.obstacles.clear();
        self.accepted.clear();
        let host_id = format!("{history_id} {}", self.options.hostname);
        let TakesKeyFirst(took_key_first) = state_store.read(&host_id);
        self.takes_key_first = took_key_first;
        let step = self.try_methods(connection, server, cost).await;
        let has_worked = matches!(step, Ok(LoginStep::LoggedIn)) && !self.accepted.is_empty();
        let takes_key_first = self.takes_key_first && has_worked;
        if takes_key_first != took_key_first {
            state_store.update(&host_id, |saved| *saved = TakesKeyFirst(takes_key_first));
        }
        let history = self.history.after(&self.accepted, &self.failed_keys);
        if (self.met_max_auth_tries || !self.history.is_empty()) && history != self.history {
            state_store.update(&history_id, |saved| *saved = history);
        }
        step
    }

    async fn try_methods(
        &mut self,
        connection: &mut NativeConnection,
        server: &KnownSshd,
        cost: &mut Duration,
    ) -> ConnectResult<LoginStep> {
        let started = Instant::now();
        let failed_before = self.failed_keys.len();
        let mut answer = None;
        if self.takes_key_first && self.options.methods().first() == Some(&MethodKind::PublicKey) {
            *cost = penalties::FAILED_LOGIN;
            answer = self.offer_keys(connection, server, KeyCount::First).await;
        }
        if answer.is_none() {
            *cost = penalties::NO_LOGIN;
            answer = connection.handle.authenticate_none(&self.options.user).await.ok();
        }
        if let Some(Failure { remaining_methods: left, partial_success: false }) = &answer {
            self.takes_key_first =
                left.contains(&MethodKind::PublicKey) && !left.contains(&MethodKind::GssapiWithMic);
        }
        let mut offered = Vec::new();
        let mut exhausted = Vec::new();
        for _ in 0..STEP_LIMIT {
            match answer.take() {
                Some(Success) => return Ok(LoginStep::LoggedIn),
                // The user left one of the host's questions unanswered.
                Some(Failure { remaining_methods: left, .. }) if left[..] == [MethodKind::None] => {
                    break;
                }
                Some(Failure { remaining_methods: left, .. }) if !left.is_empty() => {
                    offered = left.to_vec()
                }
                _ => {
                    let why = connection.end.reason().await;
                    if let Some(error) = connection.end.unreadable.get() {
                        let reason = format!(
                            "the native client cannot read the host's banner or question ({error})"
                        );
                        return Err(ConnectFailure::needs_ssh(FaultCode::ConnectFailed, reason));
                    }
                    let reason = connection.end.host_reason.get().map(|text| text.to_lowercase());
                    let is_too_many = reason.as_ref().is_some_and(|text| text.contains("too many"));
                    if is_too_many && self.failed_keys.len() > failed_before {
                        self.met_max_auth_tries = true;
                        if self.is_worth_reconnecting(server, &offered) {
                            tracing::debug!("reconnecting after the host's MaxAuthTries");
                            return Ok(LoginStep::Reconnect);
                        }
                    }
                    if reason.is_none() && started.elapsed() > LONG_WAIT && self.connections == 1 {
                        tracing::debug!("reconnecting after the host's LoginGraceTime");
                        *cost = penalties::REFUSED_CONNECTION;
                        return Ok(LoginStep::Reconnect);
                    }
                    if reason.is_none() && offered.is_empty() {
                        *cost = penalties::REFUSED_CONNECTION;
                        return Err(self.closed_after_user_name(server, &why));
                    }
                    return Err(self.refused(&offered, &why));
                }
            }
            if self.prefers_kerberos(&offered).await {
                let reason = "the host takes your Kerberos ticket".to_owned();
                return Err(ConnectFailure::needs_ssh(FaultCode::AuthFailed, reason));
            }
            *cost = penalties::FAILED_LOGIN;
            while answer.is_none() {
                let usable =
                    |method: &&MethodKind| offered.contains(method) && !exhausted.contains(*method);
                let Some(&method) = self.options.methods().iter().find(usable) else {
                    return Err(self.refused(&offered, ""));
                };
                answer = match method {
                    MethodKind::PublicKey => {
                        self.offer_keys(connection, server, KeyCount::All).await
                    }
                    _ => self.try_interactive(connection, method).await,
                };
                if answer.is_none() {
                    exhausted.push(method);
                }
            }
        }
        Err(self.refused(&offered, ""))
    }

    /// `ssh` tries Kerberos before any other method.
    async fn prefers_kerberos(&self, offered: &[MethodKind]) -> bool {
        self.has_ssh
            && self.options.allows_kerberos
            && offered.contains(&MethodKind::GssapiWithMic)
            && self.credentials.has_kerberos_ticket().await
    }

    /// Returns the host's first reply that is not a plain refusal, or `None` when the keys run out. With
    /// [`KeyCount::First`] it returns a refusal too.
    async fn offer_keys(
        &mut self,
        connection: &mut NativeConnection,
        server: &KnownSshd,
        count: KeyCount,
    ) -> Option<AuthResult> {
        let mut offers = KeyOffer::gather(self, connection).await;
        let preferred_keys = &self.credentials.preferred_keys;
        let preferred = preferred_keys.lock().expect("no holder panics").clone();
        offers.list.sort_by_cached_key(|offer| self.history.rank(&offer.id(), &preferred));
        self.untried = offers.list.iter().map(KeyOffer::id).collect();
        // A key that was refused before is not worth the penalty for a second connection.
        let skips_refused = server.has_penalties && self.met_max_auth_tries;
        self.untried.retain(|id| !(self.failed_keys.contains(id) || self.accepted.contains(id)));
        self.untried.retain(|id| !(skips_refused && self.history.has_refused(id)));
        for offer in &offers.list {
            let id = offer.id();
            if !self.untried.contains(&id) {
                continue;
            }
            self.untried.retain(|other| *other != id);
            let answer = offer.make(self, connection, &mut offers.agent).await;
            tracing::debug!(host = %self.options, key = id, ?answer, "offered a key");
            if answer.as_ref().is_some_and(accepted) {
                if self.met_max_auth_tries && !preferred.contains(&id) {
                    preferred_keys.lock().expect("no holder panics").push(id.clone());
                }
                connection.needed_user |= offer.is_security_key();
                self.accepted.push(id);
                return answer;
            }
            let has_ended =
                connection.handle.is_closed() || answer.as_ref().is_some_and(is_hung_up);
            if has_ended {
                connection.end.token.cancelled().await;
            }
            if let Some(Failure { remaining_methods: left, .. }) = &answer
                && count == KeyCount::First
                && !has_ended
            {
                // A host that wants a password first refuses every key until then.
                self.failed_keys.extend(left.contains(&MethodKind::PublicKey).then_some(id));
                return answer;
            }
            // If the host hung up without giving a reason, it may never have seen this key.
            if !has_ended || connection.end.host_reason.get().is_some() {
                self.failed_keys.push(id);
            }
            if has_ended {
                return Some(hung_up_result());
            }
        }
        None
    }

    /// Decides whether to reconnect after the host has hung up at MaxAuthTries.
    fn is_worth_reconnecting(&mut self, server: &KnownSshd, offered: &[MethodKind]) -> bool {
        let mut typed_methods = offered.iter().filter(|method| **method != MethodKind::PublicKey);
        let can_type = self.credentials.questions.can_ask(self.options)
            && typed_methods.any(|method| self.options.methods().contains(method));
        if !server.has_penalties {
            return can_type || !self.untried.is_empty();
        }
        let has_new_key = self.untried.iter().any(|id| !self.history.has_refused(id));
        if self.connections < PENALISED_CONNECTIONS && (can_type || has_new_key) {
            return true;
        }
        if !self.untried.is_empty() {
            let problem = format!(
                "we left {} untried, since more connections would make the host block this machine \
                 (PerSourcePenalties)",
                pluralize(self.untried.len(), "key"),
            );
            let hint = "name the host's key with IdentityFile and `IdentitiesOnly yes` in \
                ssh_config; or run this again, which tries the next keys";
            self.obstacles.insert(0, LoginObstacle::new(problem, hint));
        }
        false
    }

    fn obstacle(&mut self, obstacle: LoginObstacle) {
        if !self.obstacles.contains(&obstacle) {
            tracing::debug!(host = %self.options, "skipped a way to log in: {}", obstacle.problem);
            self.obstacles.push(obstacle);
        }
    }

    /// The failure when the host hangs up, with no reason, right after it receives the user name.
    fn closed_after_user_name(&self, server: &KnownSshd, why: &str) -> ConnectFailure {
        let message = format!("{why} as soon as we asked to log in as {}", self.options.user);
        let fault = cannot_connect(message).quoting(&self.timer.notices.text());
        if !server.has_penalties {
            return fault.into();
        }
        let hint = "see RefuseConnection in the host's sshd_config, and sshd's log";
        ConnectFailure::Refused(fault.hint(hint))
    }

    fn refused(&self, offered: &[MethodKind], last_words: &str) -> ConnectFailure {
        let names: Vec<&str> = offered.iter().map(Into::into).collect();
        let user = &self.options.user;
        let keys = pluralize(self.failed_keys.len(), "key");
        let password = if self.wrong_passwords.is_empty() { "" } else { " or the password" };
        let mut lines = vec![format!("the host did not let {user} in with {keys}{password}")];
        if !names.is_empty() {
            lines[0] += &format!("; it takes {}", names.join(", "));
        }
        lines.extend(self.obstacles.iter().map(|obstacle| obstacle.problem.clone()));
        let hint = match self.obstacles.first() {
            Some(obstacle) => &obstacle.hint,
            None if offered.contains(&MethodKind::GssapiWithMic) => {
                "load the key with `ssh-add`; for Kerberos, run `kinit` and set \
                 `GSSAPIAuthentication yes` in ssh_config"
            }
            None => "load the key with `ssh-add`, or install one with `ssh-copy-id HOST`",
        };
        let fault =
            Fault::new(FaultCode::AuthFailed, lines.join("\n")).hint(hint).quoting(last_words);
        match self.obstacles.iter().find(|obstacle| obstacle.ssh_may_succeed) {
            Some(obstacle) => ConnectFailure::NeedsSsh {
                reason: obstacle.problem.clone(),
                otherwise: fault,
                at_any_address: false,
            },
            None => ConnectFailure::Refused(fault),
        }
    }
}

fn accepted(answer: &AuthResult) -> bool {
    matches!(answer, Success | Failure { partial_success: true, .. })
}

/// russh reports a connection that ends during a login step as a failure with no methods left.
fn is_hung_up(answer: &AuthResult) -> bool {
    matches!(answer, Failure { remaining_methods, .. } if remaining_methods.is_empty())
}

fn hung_up_result() -> AuthResult {
    refusal(&[])
}

fn refusal(remaining: &[MethodKind]) -> AuthResult {
    Failure { remaining_methods: remaining.into(), partial_success: false }
}
