//! Asks the user the questions of all logins, one at a time, and shares passwords between hosts.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::{Mutex, OwnedMutexGuard};

use super::config::HopOptions;
use super::timer::ConnectTimer;
use super::{AnswerEcho, QuestionAsker};
use crate::text::{one_line, printable, truncate};

pub struct LoginQuestions {
    prompter: Option<Arc<dyn QuestionAsker>>,
    terminal: Arc<Mutex<()>>,
    passwords: Arc<Mutex<AcceptedPasswords>>,
}

/// We share only passwords that a host has accepted, so that a typo is not sent to a whole fleet,
/// where it could lock the account. `None` means that the user declined to give one.
type AcceptedPasswords = HashMap<PasswordScope, Option<String>>;

#[derive(Clone, PartialEq, Eq, Hash)]
enum PasswordScope {
    /// A user's password for every host behind one jump host, or behind none.
    Fleet(String, Option<Arc<HopOptions>>),
    /// The password for one host that refused the shared password.
    Host(String),
}

pub struct PasswordAttempt {
    pub text: String,
    /// Held for a newly typed password, so that other hosts wait to learn whether it works.
    typed: Option<(OwnedMutexGuard<AcceptedPasswords>, PasswordScope)>,
}

impl LoginQuestions {
    pub fn new(prompter: Option<Arc<dyn QuestionAsker>>) -> Self {
        Self { prompter, terminal: Arc::default(), passwords: Arc::default() }
    }

    pub fn has_prompter(&self) -> bool {
        self.prompter.is_some()
    }

    pub fn can_ask(&self, options: &HopOptions) -> bool {
        self.has_prompter() && !options.batch_mode
    }

    pub async fn ask(
        &self,
        question: String,
        echo: AnswerEcho,
        timer: &ConnectTimer,
    ) -> Option<String> {
        let prompter = self.prompter.clone()?;
        let asking = async {
            // A banner may say how to get the answer.
            timer.notices.show().await;
            // The thread keeps the terminal even if this host is canceled meanwhile.
            let terminal = self.terminal.clone().lock_owned().await;
            let ask = move || (prompter.ask(&printable(&question), echo), drop(terminal)).0;
            tokio::task::spawn_blocking(ask).await.ok().flatten()
        };
        timer.paused(asking).await
    }

    /// Asks a question whose text comes from the host, or from an `ssh` on the route to it.
    pub async fn ask_for_host(
        &self,
        options: &HopOptions,
        question: &str,
        echo: AnswerEcho,
        timer: &ConnectTimer,
    ) -> Option<String> {
        if !self.can_ask(options) {
            return None;
        }
        // Each line names the host, so that it cannot imitate us or another host.
        let who = format!("{}@{}", options.user, options.target.host);
        let lines = truncate(question, 4096).lines().map(|line| one_line(line, 2048));
        let lines: Vec<_> = lines.filter(|line| !line.is_empty()).collect();
        self.ask(format!("({who}) {} ", lines.join(&format!("\n({who}) "))), echo, timer).await
    }

    /// The next password to try on a host that has refused those in `wrong`.
    pub async fn password(
        &self,
        options: &HopOptions,
        wrong: &[String],
        timer: &ConnectTimer,
    ) -> Option<PasswordAttempt> {
        let fleet = PasswordScope::Fleet(options.user.clone(), options.jump_host().cloned());
        let host = PasswordScope::Host(options.to_string());
        let mut passwords = timer.paused(self.passwords.clone().lock_owned()).await;
        match passwords.get(&host).or(passwords.get(&fleet)) {
            Some(None) => return None,
            Some(Some(text)) if !wrong.contains(text) => {
                return Some(PasswordAttempt { text: text.clone(), typed: None });
            }
            _ => {}
        }
        let who = format!("{}@{}", options.user, options.target.host);
        let (scope, question) = if passwords.contains_key(&fleet) {
            (host, format!("Password for {who}: "))
        } else {
            (fleet, format!("Password for {who}, and for the other hosts that ask: "))
        };
        let Some(text) = self.ask(question, AnswerEcho::Hidden, timer).await else {
            passwords.insert(scope, None);
            return None;
        };
        Some(PasswordAttempt { text, typed: Some((passwords, scope)) })
    }
}

impl PasswordAttempt {
    pub fn was_typed(&self) -> bool {
        self.typed.is_some()
    }

    pub fn worked(self) {
        if let Some((mut passwords, scope)) = self.typed {
            passwords.insert(scope, Some(self.text));
        }
    }
}
