//! Logging in with what a person types: a password, or answers to the host's own questions.

use russh::MethodKind;
use russh::client::{AuthResult, KeyboardInteractiveAuthResponse as Step, Prompt};

use super::{Login, Obstacle, ROUNDS, accepted, gone, hung_up, refusal};
use crate::text::head;
use crate::transport::ssh::Echo;
use crate::transport::ssh::hop::Wire;
use crate::transport::ssh::questions::Password;

/// What was given in one try.
#[derive(Default)]
struct Given {
    password: Option<Password>,
    other_answers: usize,
}

impl Login<'_> {
    /// The first answer that is not a plain refusal; `None` when the tries run out.
    pub(super) async fn type_in(
        &mut self,
        wire: &mut Wire,
        method: MethodKind,
    ) -> Option<AuthResult> {
        let can_ask = self.credentials.prompts.can_ask(self.options);
        // A conversation may have no questions, as when it waits for a tap on a phone.
        if !can_ask && (method == MethodKind::Password || self.options.batch_mode) {
            self.obstacle(no_terminal());
            return None;
        }
        let mut tries = 0;
        while tries < self.options.password_prompts {
            let mut given = Given::default();
            let answer = if method == MethodKind::Password {
                let password = given.password.insert(self.password().await?).text();
                let sent = wire.handle.authenticate_password(&self.options.user, password);
                sent.await.unwrap_or_else(|_| gone())
            } else {
                match self.converse(wire, &mut given).await {
                    Some(answer) => answer,
                    // russh can send nothing else while questions are open, so this ends the login.
                    None => {
                        if !can_ask {
                            self.obstacle(no_terminal());
                        }
                        return Some(refusal(&[MethodKind::None]));
                    }
                }
            };
            if accepted(&answer) || hung_up(&answer) {
                if let Some(password) = given.password.filter(|_| accepted(&answer)) {
                    password.worked();
                }
                wire.took_a_person = true;
                return Some(answer);
            }
            match given.password {
                Some(password) => {
                    self.wrong_passwords.push(password.text().to_owned());
                    tries += usize::from(password.was_typed());
                }
                None if given.other_answers > 0 => tries += 1,
                None => break,
            }
        }
        None
    }

    /// Keyboard-interactive. `None` if a question goes unanswered.
    async fn converse(&self, wire: &mut Wire, given: &mut Given) -> Option<AuthResult> {
        let handle = &mut wire.handle;
        let mut step =
            handle.authenticate_keyboard_interactive_start(&self.options.user, None).await;
        for _ in 0..ROUNDS {
            let (mut preamble, questions) = match step {
                Ok(Step::InfoRequest { name, instructions, prompts }) => {
                    (name + "\n" + &instructions, prompts)
                }
                Ok(Step::Success) => return Some(AuthResult::Success),
                Ok(Step::Failure { remaining_methods, partial_success }) => {
                    return Some(AuthResult::Failure { remaining_methods, partial_success });
                }
                Err(_) => return Some(gone()),
            };
            if questions.is_empty() {
                self.clock.remarks.hear_line(&preamble);
            }
            let mut replies = Vec::new();
            for question in questions.iter().take(ROUNDS) {
                replies.push(self.reply(&std::mem::take(&mut preamble), question, given).await?);
            }
            step = handle.authenticate_keyboard_interactive_respond(replies).await;
        }
        None
    }

    async fn reply(&self, preamble: &str, question: &Prompt, given: &mut Given) -> Option<String> {
        // Only PAM's plain question has an answer that is good twice. A code is asked each time.
        let words = question.prompt.trim().to_lowercase();
        let is_password = words == "password:" || words.starts_with("password for ");
        if is_password && !question.echo && given.password.is_none() {
            self.clock.remarks.hear_line(preamble);
            return Some(given.password.insert(self.password().await?).text().to_owned());
        }
        given.other_answers += 1;
        let text = format!("{}\n{}", head(preamble, 2048), question.prompt);
        let echo = if question.echo { Echo::Shown } else { Echo::Hidden };
        self.credentials.prompts.ask_for_host(self.options, &text, echo, self.clock).await
    }

    async fn password(&self) -> Option<Password> {
        self.credentials.prompts.password(self.options, &self.wrong_passwords, self.clock).await
    }
}

fn no_terminal() -> Obstacle {
    Obstacle::new(
        "a password or code can be typed only on a terminal",
        "run this on a terminal, or install a key with `ssh-copy-id HOST`",
    )
}
