//! Logging in, with the methods that the host offers in the order that ssh_config prefers.

mod agent;
mod keys;
mod prompts;
mod typed;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use russh::MethodKind;
use russh::client::AuthResult;
use tokio::time::Instant;

use self::agent::Agents;
use self::keys::{KeyFiles, Offer};
use self::prompts::Prompts;
use super::Prompter;
use super::clock::Clock;
use super::config::Options;
use super::failure::{Failure, USE_OPENSSH, cannot_connect};
use super::wire::Wire;
use crate::protocol::{Code, Fault};
use crate::text::count;

/// A login that was cut after waiting this long has probably outlasted sshd's LoginGraceTime.
const LONG_WAIT: Duration = Duration::from_secs(10);
/// Bounds what a host can ask by answering "partial success", or with more questions, for ever.
const ROUNDS: usize = 10;

/// All that one client has learned of the user's keys and passwords.
pub struct Credentials {
    files: KeyFiles,
    agents: Agents,
    prompts: Prompts,
    /// Keys that worked only after a host had hung up on too many others. They go first next time.
    buried: Mutex<Vec<String>>,
}

impl Credentials {
    pub fn new(prompter: Option<Arc<dyn Prompter>>) -> Self {
        let (files, agents, buried) = Default::default();
        Self { files, agents, prompts: Prompts::new(prompter), buried }
    }
}

/// One host's login, which may take several connections.
pub struct Login<'a> {
    credentials: &'a Credentials,
    options: &'a Options,
    clock: &'a Clock,
    /// Offers that were refused, or that we could not sign for.
    spent: Vec<String>,
    /// Why a key or a method could not be tried, with the cure.
    obstacles: Vec<(String, String)>,
    wrong_passwords: Vec<String>,
    connections: usize,
}

impl<'a> Login<'a> {
    pub fn new(credentials: &'a Credentials, options: &'a Options, clock: &'a Clock) -> Self {
        let (spent, obstacles, wrong_passwords) = Default::default();
        Self { credentials, options, clock, spent, obstacles, wrong_passwords, connections: 0 }
    }

    /// False if the host hung up while there was more to try: call again with a new wire.
    pub async fn run(&mut self, wire: &mut Wire) -> Result<bool, Failure> {
        let (started, spent_before) = (Instant::now(), self.spent.len());
        self.connections += 1;
        self.obstacles.clear();
        let mut answer = wire.handle.authenticate_none(&self.options.user).await.ok();
        let (mut offered, mut exhausted, mut used) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            match answer.take() {
                Some(AuthResult::Success) => return Ok(true),
                Some(AuthResult::Failure { remaining_methods, .. })
                    if !remaining_methods.is_empty() =>
                {
                    offered = remaining_methods.to_vec();
                }
                _ => {
                    let why = wire.end.reason().await;
                    let said = wire.end.said().map(str::to_lowercase);
                    let too_many = said.as_ref().is_some_and(|said| said.contains("too many"));
                    return if too_many && self.spent.len() > spent_before {
                        Ok(false)
                    } else if said.is_none()
                        && (offered.is_empty() || started.elapsed() > LONG_WAIT)
                    {
                        Err(Failure::Dropped(cannot_connect(format!("{why} during the login"))))
                    } else {
                        Err(self.refused(&offered).quoting(&why).into())
                    };
                }
            }
            while answer.is_none() {
                let usable = |it: &&MethodKind| offered.contains(it) && !exhausted.contains(*it);
                let Some(&method) = self.options.methods().iter().find(usable) else {
                    return Err(self.refused(&offered).into());
                };
                answer = match method {
                    MethodKind::PublicKey => self.offer_keys(wire, &mut used).await,
                    _ => self.type_in(wire, method).await,
                };
                if answer.is_none() {
                    exhausted.push(method);
                }
            }
        }
        Err(self.refused(&offered).into())
    }

    /// The first answer that is not a plain refusal; `None` when the keys run out. `used` are those
    /// that this connection has accepted as one step of several.
    async fn offer_keys(&mut self, wire: &mut Wire, used: &mut Vec<String>) -> Option<AuthResult> {
        let credentials = self.credentials;
        let mut offers = Offer::gather(self, wire).await;
        let buried = credentials.buried.lock().expect("no holder panics").clone();
        offers.list.sort_by_cached_key(|offer| !buried.contains(&offer.id()));
        for offer in &offers.list {
            let id = offer.id();
            if self.spent.contains(&id) || used.contains(&id) {
                continue;
            }
            let answer = offer.make(self, wire, &mut offers.agent).await;
            tracing::debug!(host = %self.options, key = id, ?answer, "offered a key");
            if answer.as_ref().is_some_and(accepted) {
                if self.connections > 1 && !self.spent.is_empty() && !buried.contains(&id) {
                    credentials.buried.lock().expect("no holder panics").push(id.clone());
                }
                wire.took_a_person |= offer.is_on_a_token();
                used.push(id);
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

    fn obstacle(&mut self, what: impl Into<String>, cure: impl Into<String>) {
        let obstacle = (what.into(), cure.into());
        if !self.obstacles.contains(&obstacle) {
            self.obstacles.push(obstacle);
        }
    }

    fn refused(&self, offered: &[MethodKind]) -> Fault {
        let offered_methods = offered.iter().filter(|method| **method != MethodKind::None);
        let names: Vec<&str> = offered_methods.map(Into::into).collect();
        let mut lines = vec![format!(
            "the host did not let {} in with {}{}",
            self.options.user,
            count(self.spent.len(), "key"),
            if self.wrong_passwords.is_empty() { "" } else { " or the password" },
        )];
        if !names.is_empty() {
            lines[0] += &format!("; it takes {}", names.join(", "));
        }
        lines.extend(self.obstacles.iter().map(|(what, _)| what.clone()));
        let foreign = [MethodKind::GssapiWithMic, MethodKind::HostBased];
        let hint = match self.obstacles.first() {
            Some((_, cure)) => cure.clone(),
            None if self.options.has_pkcs11 || offered.iter().any(|it| foreign.contains(it)) => {
                format!(
                    "load a key with `ssh-add`; Kerberos, host-based and PKCS#11 logins need ssh: {USE_OPENSSH}"
                )
            }
            None => "load the key with `ssh-add`, or install one with `ssh-copy-id HOST`".into(),
        };
        Fault::new(Code::AuthFailed, lines.join("\n")).hint(hint)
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
