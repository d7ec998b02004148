//! Logging in, with the methods that the host offers in the order that ssh_config prefers.

mod agent;
mod history;
mod interactive;
mod key_files;
mod keys;

use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use russh::MethodKind;
use russh::client::AuthResult;
use tokio::time::Instant;

use self::agent::Agents;
use self::history::KeyHistory;
use self::key_files::KeyFiles;
use self::keys::Offer;
use super::config::Options;
use super::failure::Failure;
use super::faults::cannot_connect;
use super::hop::Wire;
use super::penalties::{self, Server};
use super::questions::Prompts;
use super::state_store::ServerMemory;
use super::timer::Clock;
use super::{Env, Prompter, askpass};
use crate::protocol::{Code, Fault};
use crate::text::count;

/// A login that was cut after waiting this long has probably outlasted sshd's LoginGraceTime.
const LONG_WAIT: Duration = Duration::from_secs(10);
/// Bounds what a host can ask by answering "partial success", or with more questions, for ever.
const ROUNDS: usize = 10;
/// The most connections that one login makes to an sshd that penalises each failed one.
const PENALISED_CONNECTIONS: usize = 2;

/// All that one client has learned of the user's keys and passwords.
pub struct Credentials {
    pub prompts: Prompts,
    files: KeyFiles,
    agents: Agents,
    env: Arc<Env>,
    memory: Arc<ServerMemory>,
    /// Keys that worked only after a host had hung up on too many others. They go first on all hosts.
    late_keys: Mutex<Vec<String>>,
}

impl Credentials {
    pub fn new(
        terminal: Option<Arc<dyn Prompter>>,
        env: Arc<Env>,
        memory: Arc<ServerMemory>,
    ) -> Self {
        Self {
            prompts: Prompts::new(askpass::choose_prompter(terminal, &env)),
            files: KeyFiles::default(),
            agents: Agents::default(),
            env,
            memory,
            late_keys: Mutex::default(),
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
struct Obstacle {
    what: String,
    cure: String,
    ssh_may_pass: bool,
}

impl Obstacle {
    fn new(what: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { what: what.into(), cure: cure.into(), ssh_may_pass: false }
    }

    /// Marks an obstacle that only the native client has.
    fn for_ssh(self) -> Self {
        Self { ssh_may_pass: true, ..self }
    }
}

pub enum LoginStep {
    LoggedIn,
    /// The host hung up while there was more to try: run again with a new wire.
    Reconnect,
}

/// One host's login, which may take several connections.
pub struct Login<'a> {
    credentials: &'a Credentials,
    options: &'a Options,
    clock: &'a Clock,
    has_ssh: bool,
    /// Offers that were refused, or that we could not sign for.
    spent: Vec<String>,
    /// Offers that the current connection has accepted, perhaps as one step of several.
    accepted: Vec<String>,
    /// Offers that the current connection did not get to.
    untried: Vec<String>,
    /// What earlier logins on this server have shown.
    history: KeyHistory,
    /// Whether the host has hung up on too many keys.
    met_max_auth_tries: bool,
    obstacles: Vec<Obstacle>,
    wrong_passwords: Vec<String>,
    connections: usize,
}

impl<'a> Login<'a> {
    pub fn new(
        credentials: &'a Credentials,
        options: &'a Options,
        clock: &'a Clock,
        has_ssh: bool,
    ) -> Self {
        Self {
            credentials,
            options,
            clock,
            has_ssh,
            spent: Vec::new(),
            accepted: Vec::new(),
            untried: Vec::new(),
            history: KeyHistory::default(),
            met_max_auth_tries: false,
            obstacles: Vec::new(),
            wrong_passwords: Vec::new(),
            connections: 0,
        }
    }

    /// Keeps `price` at what the connection would cost if it ended now.
    pub async fn run(
        &mut self,
        wire: &mut Wire,
        server: &Server,
        price: &mut Duration,
    ) -> Result<LoginStep, Failure> {
        let memory = &self.credentials.memory;
        let history_id = format!("{} {}", server.id, self.options.user);
        self.history = memory.read(&history_id);
        self.connections += 1;
        self.obstacles.clear();
        self.accepted.clear();
        let step = self.try_methods(wire, server, price).await;
        let history = self.history.after(&self.accepted, &self.spent);
        if (self.met_max_auth_tries || !self.history.is_empty()) && history != self.history {
            memory.update(&history_id, |saved| *saved = history);
        }
        step
    }

    async fn try_methods(
        &mut self,
        wire: &mut Wire,
        server: &Server,
        price: &mut Duration,
    ) -> Result<LoginStep, Failure> {
        let started = Instant::now();
        let spent_before = self.spent.len();
        *price = penalties::NO_LOGIN;
        let mut answer = wire.handle.authenticate_none(&self.options.user).await.ok();
        let mut offered = Vec::new();
        let mut exhausted = Vec::new();
        for _ in 0..ROUNDS {
            match answer.take() {
                Some(AuthResult::Success) => return Ok(LoginStep::LoggedIn),
                // A question of the host's went unanswered.
                Some(AuthResult::Failure { remaining_methods, .. })
                    if remaining_methods[..] == [MethodKind::None] =>
                {
                    break;
                }
                Some(AuthResult::Failure { remaining_methods, .. })
                    if !remaining_methods.is_empty() =>
                {
                    offered = remaining_methods.to_vec();
                }
                _ => {
                    let why = wire.end.reason().await;
                    if let Some(error) = wire.end.unreadable() {
                        let reason = format!(
                            "the native client cannot read the host's banner or question ({error})"
                        );
                        return Err(Failure::needs_ssh(Code::ConnectFailed, reason));
                    }
                    let said = wire.end.said().map(str::to_lowercase);
                    let is_too_many = said.as_ref().is_some_and(|said| said.contains("too many"));
                    if is_too_many && self.spent.len() > spent_before {
                        self.met_max_auth_tries = true;
                        if self.is_worth_reconnecting(server, &offered) {
                            tracing::debug!("reconnecting after the host's MaxAuthTries");
                            return Ok(LoginStep::Reconnect);
                        }
                    }
                    if said.is_none() && started.elapsed() > LONG_WAIT && self.connections == 1 {
                        tracing::debug!("reconnecting after the host's LoginGraceTime");
                        *price = penalties::REFUSED_CONNECTION;
                        return Ok(LoginStep::Reconnect);
                    }
                    if said.is_none() && offered.is_empty() {
                        *price = penalties::REFUSED_CONNECTION;
                        return Err(self.turned_away(server, &why));
                    }
                    return Err(self.refused(&offered, &why));
                }
            }
            if self.prefers_kerberos(&offered).await {
                let reason = "the host takes your Kerberos ticket".to_owned();
                return Err(Failure::needs_ssh(Code::AuthFailed, reason));
            }
            *price = penalties::FAILED_LOGIN;
            while answer.is_none() {
                let usable =
                    |method: &&MethodKind| offered.contains(method) && !exhausted.contains(*method);
                let Some(&method) = self.options.methods().iter().find(usable) else {
                    return Err(self.refused(&offered, ""));
                };
                answer = match method {
                    MethodKind::PublicKey => self.offer_keys(wire, server).await,
                    _ => self.type_in(wire, method).await,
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

    /// The first answer that is not a plain refusal; `None` when the keys run out.
    async fn offer_keys(&mut self, wire: &mut Wire, server: &Server) -> Option<AuthResult> {
        let mut offers = Offer::gather(self, wire).await;
        let late_keys = &self.credentials.late_keys;
        let known_late = late_keys.lock().expect("no holder panics").clone();
        offers.list.sort_by_cached_key(|offer| self.history.rank(&offer.id(), &known_late));
        self.untried = offers.list.iter().map(Offer::id).collect();
        // A second penalised connection is not spent on a key that has been refused before.
        let skips_refused = server.has_penalties && self.met_max_auth_tries;
        self.untried.retain(|id| !(self.spent.contains(id) || self.accepted.contains(id)));
        self.untried.retain(|id| !(skips_refused && self.history.has_refused(id)));
        for offer in &offers.list {
            let id = offer.id();
            if !self.untried.contains(&id) {
                continue;
            }
            self.untried.retain(|other| *other != id);
            let answer = offer.make(self, wire, &mut offers.agent).await;
            tracing::debug!(host = %self.options, key = id, ?answer, "offered a key");
            if answer.as_ref().is_some_and(accepted) {
                if self.met_max_auth_tries && !known_late.contains(&id) {
                    late_keys.lock().expect("no holder panics").push(id.clone());
                }
                wire.took_a_person |= offer.is_on_a_token();
                self.accepted.push(id);
                return answer;
            }
            let hung_up = wire.handle.is_closed() || answer.as_ref().is_some_and(hung_up);
            if hung_up {
                wire.end.token.cancelled().await;
            }
            // Without a word from the host, it may never have seen this key.
            if !hung_up || wire.end.said().is_some() {
                self.spent.push(id);
            }
            if hung_up {
                return Some(gone());
            }
        }
        None
    }

    /// Decides whether to go on after the host has hung up on too many keys.
    fn is_worth_reconnecting(&mut self, server: &Server, offered: &[MethodKind]) -> bool {
        let is_typed = |method: &MethodKind| *method != MethodKind::PublicKey;
        let can_type = self.credentials.prompts.can_ask(self.options)
            && self
                .options
                .methods()
                .iter()
                .any(|method| is_typed(method) && offered.contains(method));
        if !server.has_penalties {
            return can_type || !self.untried.is_empty();
        }
        let has_new_key = self.untried.iter().any(|id| !self.history.has_refused(id));
        if self.connections < PENALISED_CONNECTIONS && (can_type || has_new_key) {
            return true;
        }
        if !self.untried.is_empty() {
            let what = format!(
                "we left {} untried, since more connections would make the host block this machine \
                 (PerSourcePenalties)",
                count(self.untried.len(), "key"),
            );
            let cure = "name the host's key with IdentityFile and `IdentitiesOnly yes` in \
                ssh_config; or run this again, which tries the next keys";
            self.obstacles.insert(0, Obstacle::new(what, cure));
        }
        false
    }

    fn obstacle(&mut self, obstacle: Obstacle) {
        if !self.obstacles.contains(&obstacle) {
            tracing::debug!(host = %self.options, "skipped a way to log in: {}", obstacle.what);
            self.obstacles.push(obstacle);
        }
    }

    /// The host hung up, without a word, as soon as it had heard the user's name.
    fn turned_away(&self, server: &Server, why: &str) -> Failure {
        let message = format!("{why} as soon as we asked to log in as {}", self.options.user);
        let fault = cannot_connect(message).quoting(&self.clock.remarks.text());
        if !server.has_penalties {
            return fault.into();
        }
        Failure::Refused(
            fault.hint("see RefuseConnection in the host's sshd_config, and sshd's log"),
        )
    }

    fn refused(&self, offered: &[MethodKind], last_words: &str) -> Failure {
        let names: Vec<&str> = offered.iter().map(Into::into).collect();
        let mut lines = vec![format!(
            "the host did not let {} in with {}{}",
            self.options.user,
            count(self.spent.len(), "key"),
            if self.wrong_passwords.is_empty() { "" } else { " or the password" },
        )];
        if !names.is_empty() {
            lines[0] += &format!("; it takes {}", names.join(", "));
        }
        lines.extend(self.obstacles.iter().map(|obstacle| obstacle.what.clone()));
        let hint = match self.obstacles.first() {
            Some(obstacle) => &obstacle.cure,
            None if offered.contains(&MethodKind::GssapiWithMic) => {
                "load the key with `ssh-add`; for Kerberos, run `kinit` and set \
                 `GSSAPIAuthentication yes` in ssh_config"
            }
            None => "load the key with `ssh-add`, or install one with `ssh-copy-id HOST`",
        };
        let fault = Fault::new(Code::AuthFailed, lines.join("\n")).hint(hint).quoting(last_words);
        match self.obstacles.iter().find(|obstacle| obstacle.ssh_may_pass) {
            Some(obstacle) => Failure::NeedsSsh {
                reason: obstacle.what.clone(),
                otherwise: fault,
                at_any_address: false,
            },
            None => Failure::Refused(fault),
        }
    }
}

fn accepted(answer: &AuthResult) -> bool {
    matches!(answer, AuthResult::Success | AuthResult::Failure { partial_success: true, .. })
}

/// How russh reports a connection that ended in the middle of a request.
fn hung_up(answer: &AuthResult) -> bool {
    matches!(answer, AuthResult::Failure { remaining_methods, .. } if remaining_methods.is_empty())
}

fn gone() -> AuthResult {
    refusal(&[])
}

fn refusal(remaining: &[MethodKind]) -> AuthResult {
    AuthResult::Failure { remaining_methods: remaining.into(), partial_success: false }
}
