//! Implements SSH_ASKPASS in both directions. We run the user's askpass program when `ssh` would,
//! and an `ssh` that we start sends its questions to us. Such an `ssh` cannot use the terminal,
//! because it runs outside the foreground process group, and many may run at once.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::process::Stdio;
use std::sync::Arc;

use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;
use tokio::process::Command;

use super::config::HopOptions;
use super::faults::cannot_connect;
use super::questions::LoginQuestions;
use super::timer::ConnectTimer;
use super::{AnswerEcho, ControllerEnv, QuestionAsker};
use crate::protocol::{Fault, FaultCode};
use crate::text::one_line;

struct AskpassProgram {
    program: String,
    env: Arc<ControllerEnv>,
}

/// Chooses between the terminal and SSH_ASKPASS as `ssh` does.
pub fn choose_prompter(
    terminal: Option<Arc<dyn QuestionAsker>>,
    env: &Arc<ControllerEnv>,
) -> Option<Arc<dyn QuestionAsker>> {
    let variable = |name: &str| env.get(name).filter(|value| !value.is_empty());
    let has_display = variable("DISPLAY").or(variable("WAYLAND_DISPLAY")).is_some();
    let requirement = variable("SSH_ASKPASS_REQUIRE").map(|value| value.to_lowercase());
    let is_wanted = match requirement.as_deref() {
        Some("force") => true,
        Some("prefer") => has_display,
        Some("never") => false,
        _ => has_display && terminal.is_none(),
    };
    let Some(program) = variable("SSH_ASKPASS").filter(|_| is_wanted) else { return terminal };
    Some(Arc::new(AskpassProgram { program: program.clone(), env: env.clone() }))
}

impl QuestionAsker for AskpassProgram {
    fn ask(&self, question: &str, _: AnswerEcho) -> Option<String> {
        let mut command = std::process::Command::new(&self.program);
        command.arg(question).env_clear().envs(&*self.env).stdin(Stdio::null());
        let output = command.output().ok().filter(|output| output.status.success())?;
        Some(String::from_utf8_lossy(&output.stdout).lines().next().unwrap_or("").to_owned())
    }
}

/// Receives the questions of one child process, and of any `ssh` below it.
pub struct QuestionRelay {
    questions: BufReader<pipe::Receiver>,
    answers: pipe::Sender,
    _folder: TempDir,
}

impl QuestionRelay {
    /// Sets the variables that send `command`'s questions here.
    pub async fn attach(command: &mut Command) -> Result<Self, Fault> {
        let folder = private_folder()?;
        let attach = async {
            let script = folder.path().join("askpass");
            let mut file =
                File::options().write(true).create_new(true).mode(0o700).open(&script)?;
            io::Write::write_all(&mut file, include_bytes!("askpass.sh"))?;
            drop(file);
            // The mkfifo system call has no safe wrapper on macOS.
            let mut mkfifo = Command::new("/bin/sh");
            mkfifo.args(["-c", "command -p mkfifo question answer"]).current_dir(&folder);
            mkfifo.stdin(Stdio::null()).output().await?;
            // With both ends open here, neither side waits for the other to open a pipe.
            let open = |name| File::options().read(true).write(true).open(folder.path().join(name));
            let questions = BufReader::new(pipe::Receiver::from_file(open("question")?)?);
            let answers = pipe::Sender::from_file(open("answer")?)?;
            command.env("SSH_ASKPASS", script).env("SSH_ASKPASS_REQUIRE", "force");
            Ok(Self { questions, answers, _folder: folder })
        };
        attach.await.map_err(no_private_folder)
    }

    /// Relays questions to the user. Returns only when a required answer is not given.
    pub async fn serve(
        &mut self,
        questions: &LoginQuestions,
        options: &HopOptions,
        timer: &ConnectTimer,
    ) -> Fault {
        loop {
            let mut bytes = Vec::new();
            if !matches!(self.questions.read_until(0, &mut bytes).await, Ok(1..)) {
                return std::future::pending().await;
            }
            let question = String::from_utf8_lossy(&bytes[..bytes.len() - 1]).into_owned();
            let echo =
                if question.contains("(yes/no") { AnswerEcho::Shown } else { AnswerEcho::Hidden };
            let answer = match questions.ask_for_host(options, &question, echo, timer).await {
                Some(answer) => answer,
                // An empty passphrase makes `ssh` skip that key. An empty password would be sent.
                None if question.starts_with("Enter passphrase for ") => String::new(),
                None => return unanswered(&question),
            };
            let line = format!("{}\n", answer.lines().next().unwrap_or(""));
            let _ = self.answers.write_all(line.as_bytes()).await;
        }
    }
}

/// A folder private to this account. Its path fits a socket, and needs no quoting in ssh's options.
pub fn private_folder() -> Result<TempDir, Fault> {
    let usual = std::env::temp_dir();
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/._-".contains(&byte);
    let fits = usual.to_str().is_some_and(|path| path.len() <= 60 && path.bytes().all(is_plain));
    let mut builder = tempfile::Builder::new();
    builder.prefix("codex-fleet").permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
    let in_usual = fits.then(|| builder.tempdir_in(&usual).ok()).flatten();
    in_usual.map_or_else(|| builder.tempdir_in("/tmp"), Ok).map_err(no_private_folder)
}

fn no_private_folder(error: io::Error) -> Fault {
    cannot_connect(format!("cannot make a temporary folder for `ssh`: {error}"))
        .hint("set TMPDIR to a folder that you can write")
}

fn unanswered(question: &str) -> Fault {
    let message = format!("`ssh` asked a question that got no answer: {}", one_line(question, 300));
    Fault::new(FaultCode::AuthFailed, message)
        .hint("run this on a terminal, or install a key with `ssh-copy-id HOST`")
}
