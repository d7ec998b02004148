//! Logs in with what the user types: a password, or answers to keyboard-interactive questions.

use russh::MethodKind;
use russh::client::{AuthResult, KeyboardInteractiveAuthResponse as InteractiveStep, Prompt};

use super::{
    LoginObstacle, NativeLogin, STEP_LIMIT, accepted, hung_up_result, is_hung_up, refusal,
};
use crate::text::truncate;
use crate::transport::ssh::AnswerEcho;
use crate::transport::ssh::hop::NativeConnection;
use crate::transport::ssh::questions::PasswordAttempt;

#[derive(Default)]
struct TypedAnswers {
    password: Option<PasswordAttempt>,
    other_answers: usize,
}

impl NativeLogin<'_> {
    /// Returns the host's first reply that is not a plain refusal, or `None` if the tries run out.
    pub(super) async fn try_interactive(
        &mut self,
        connection: &mut NativeConnection,
        method: MethodKind,
    ) -> Option<AuthResult> {
        let can_ask = self.credentials.questions.can_ask(self.options);
        // Keyboard-interactive may ask nothing, as when it waits for a tap on a phone.
        if !can_ask && (method == MethodKind::Password || self.options.batch_mode) {
            self.obstacle(no_terminal());
            return None;
        }
        let mut tries = 0;
        while tries < self.options.password_prompts {
            let mut given = TypedAnswers::default();
            let answer = if method == MethodKind::Password {
                let password = &given.password.insert(self.password().await?).text;
                let sent = connection.handle.authenticate_password(&self.options.user, password);
                sent.await.unwrap_or_else(|_| hung_up_result())
            } else {
                let Some(answer) = self.keyboard_interactive(connection, &mut given).await else {
                    if !can_ask {
                        self.obstacle(no_terminal());
                    }
                    // russh can send nothing else while questions are open, so this ends the login.
                    return Some(refusal(&[MethodKind::None]));
                };
                answer
            };
            if accepted(&answer) || is_hung_up(&answer) {
                if let Some(password) = given.password.filter(|_| accepted(&answer)) {
                    password.worked();
                }
                connection.needed_user = true;
                return Some(answer);
            }
            match given.password {
                Some(password) => {
                    self.wrong_passwords.push(password.text.clone());
                    tries += usize::from(password.was_typed());
                }
                None if given.other_answers > 0 => tries += 1,
                None => break,
            }
        }
        None
    }

    /// Returns `None` if a question goes unanswered.
    async fn keyboard_interactive(
        &self,
        connection: &mut NativeConnection,
        given: &mut TypedAnswers,
    ) -> Option<AuthResult> {
        let handle = &mut connection.handle;
        let mut step =
            handle.authenticate_keyboard_interactive_start(&self.options.user, None).await;
        for _ in 0..STEP_LIMIT {
            let (mut preamble, questions) = match step {
                Ok(InteractiveStep::InfoRequest { name, instructions, prompts }) => {
                    (name + "\n" + &instructions, prompts)
                }
                Ok(InteractiveStep::Success) => return Some(AuthResult::Success),
                Ok(InteractiveStep::Failure { remaining_methods, partial_success }) => {
                    return Some(AuthResult::Failure { remaining_methods, partial_success });
                }
                Err(_) => return Some(hung_up_result()),
            };
            if questions.is_empty() {
                self.timer.notices.append_line(&preamble);
            }
            let mut replies = Vec::new();
            for question in questions.iter().take(STEP_LIMIT) {
                replies.push(self.reply(&std::mem::take(&mut preamble), question, given).await?);
            }
            step = handle.authenticate_keyboard_interactive_respond(replies).await;
        }
        None
    }

    async fn reply(
        &self,
        preamble: &str,
        question: &Prompt,
        given: &mut TypedAnswers,
    ) -> Option<String> {
        // Only the answer to PAM's password question can be reused. A code is asked each time.
        let words = question.prompt.trim().to_lowercase();
        let is_password = words == "password:" || words.starts_with("password for ");
        if is_password && !question.echo && given.password.is_none() {
            self.timer.notices.append_line(preamble);
            return Some(given.password.insert(self.password().await?).text.clone());
        }
        given.other_answers += 1;
        let text = format!("{}\n{}", truncate(preamble, 2048), question.prompt);
        let echo = if question.echo { AnswerEcho::Shown } else { AnswerEcho::Hidden };
        self.credentials.questions.ask_for_host(self.options, &text, echo, self.timer).await
    }

    async fn password(&self) -> Option<PasswordAttempt> {
        self.credentials.questions.password(self.options, &self.wrong_passwords, self.timer).await
    }
}

fn no_terminal() -> LoginObstacle {
    let hint = "run this on a terminal, or install a key with `ssh-copy-id HOST`";
    LoginObstacle::new("a password or code can be typed only on a terminal", hint)
}
