//! A real ssh-agent and a scripted user, for tests of logging in.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use codex_fleet::transport::ssh::{AnswerEcho, QuestionAsker};
use tokio::io::{AsyncBufReadExt, BufReader};

use super::*;

pub struct TestAgent {
    pub socket: PathBuf,
    _process: tokio::process::Child,
    _folder: tempfile::TempDir,
}

impl TestAgent {
    pub async fn holding(keys: &[PathBuf]) -> Self {
        // A socket's path must be short.
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("agent");
        let mut agent = tokio::process::Command::new("ssh-agent");
        agent.arg("-Da").arg(&socket).stdout(std::process::Stdio::piped()).kill_on_drop(true);
        let mut process = agent.spawn().unwrap();
        BufReader::new(process.stdout.as_mut().unwrap())
            .read_line(&mut String::new())
            .await
            .unwrap();
        let added = Command::new("ssh-add").env("SSH_AUTH_SOCK", &socket).args(keys).output();
        assert!(added.unwrap().status.success());
        Self { socket, _process: process, _folder: folder }
    }
}

/// A user at a terminal, who takes `delay` to give each answer.
#[derive(Default)]
pub struct ScriptedUser {
    answers: Mutex<VecDeque<&'static str>>,
    asked: Mutex<Vec<String>>,
    delay: Duration,
}

impl ScriptedUser {
    pub fn answering(answers: &[&'static str], delay: Duration) -> (Arc<Self>, SshClient) {
        let answers = Mutex::new(answers.iter().copied().collect());
        let user = Arc::new(Self { answers, delay, ..Self::default() });
        (user.clone(), SshClient::new(SshClientSettings { prompter: Some(user), ..settings() }))
    }

    pub fn asked(&self) -> Vec<String> {
        self.asked.lock().unwrap().clone()
    }
}

impl QuestionAsker for ScriptedUser {
    fn ask(&self, question: &str, echo: AnswerEcho) -> Option<String> {
        let mut answers = self.answers.try_lock().expect("one question at a time");
        assert_eq!(echo, AnswerEcho::Hidden);
        self.asked.lock().unwrap().push(question.into());
        std::thread::sleep(self.delay);
        answers.pop_front().map(Into::into)
    }
}
