//! Runs a program and asserts on its output. Every failed assertion shows the command and its output.

use std::io::Write;
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use crate::process::{self, Signal};
use crate::wait::StreamCapture;

/// A program that has ended.
#[derive(Clone)]
pub struct FinishedCommand {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    command: String,
}

/// A program that is running, with all three streams piped. Dropping it kills it.
pub struct RunningCommand {
    child: Child,
    command: String,
    stdout: StreamCapture,
    stderr: StreamCapture,
    /// How many bytes of stdout `expect` has consumed.
    position: usize,
}

impl FinishedCommand {
    /// Runs a command with an empty stdin.
    #[track_caller]
    pub fn of(command: &mut Command) -> Self {
        RunningCommand::start(command).close_stdin().finish()
    }

    /// Asserts exit status 0.
    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert!(self.code == Some(code), "expected exit status {code}\n{self:?}");
        self
    }

    /// Asserts that stdout contains `text`.
    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert!(self.stdout.contains(text), "expected {text:?} on stdout\n{self:?}");
        self
    }

    /// Asserts that stderr contains `text`.
    #[track_caller]
    pub fn warns(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "expected {text:?} on stderr\n{self:?}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        self.parse(&self.stdout)
    }

    #[track_caller]
    pub fn jsonl(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| self.parse(line)).collect()
    }

    /// The `results` of a `--json` document.
    #[track_caller]
    pub fn results(&self) -> Vec<Value> {
        let Value::Array(results) = self.json()["results"].take() else {
            panic!("no results\n{self:?}")
        };
        results
    }

    /// The `status` of each result.
    #[track_caller]
    pub fn statuses(&self) -> Vec<String> {
        self.results()
            .iter()
            .map(|entry| entry["status"].as_str().unwrap_or_default().into())
            .collect()
    }

    /// The first of the results that is this host's.
    #[track_caller]
    pub fn host(&self, name: &str) -> Value {
        let entry = self.results().into_iter().find(|entry| entry["host"] == name);
        let Some(entry) = entry else { panic!("no result for {name}\n{self:?}") };
        entry
    }

    #[track_caller]
    fn parse(&self, text: &str) -> Value {
        match serde_json::from_str(text) {
            Ok(value) => value,
            Err(error) => panic!("stdout is not JSON: {error}\n{self:?}"),
        }
    }
}

impl std::fmt::Debug for FinishedCommand {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        writeln!(f, "$ {:.2000}\nexit status: {:?}", self.command, self.code)?;
        for (name, text) in [("stdout", &self.stdout), ("stderr", &self.stderr)] {
            let start = text.floor_char_boundary(text.len().saturating_sub(8000));
            let cut = if start > 0 { ", its end" } else { "" };
            writeln!(f, "--- {name}{cut}\n{}", text[start..].replace('\x1b', "\\e"))?;
        }
        Ok(())
    }
}

impl RunningCommand {
    #[track_caller]
    pub fn start(command: &mut Command) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let words: Vec<_> = command.get_args().map(|word| format!("{word:?}")).collect();
        Self {
            command: format!("{} {}", command.get_program().display(), words.join(" ")),
            stdout: StreamCapture::start(child.stdout.take().unwrap()),
            stderr: StreamCapture::start(child.stderr.take().unwrap()),
            position: 0,
            child,
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        process::send(self.pid(), signal);
    }

    /// Writes to stdin. On a terminal, `"\x03"` is Ctrl-C.
    #[track_caller]
    pub fn send(&mut self, input: impl AsRef<[u8]>) -> &mut Self {
        let written = self.child.stdin.as_mut().expect("stdin is closed").write_all(input.as_ref());
        assert!(written.is_ok(), "{written:?}\n{:?}", self.so_far());
        self
    }

    pub fn close_stdin(&mut self) -> &mut Self {
        self.child.stdin = None;
        self
    }

    /// Waits for `text` on stdout. Returns the output from where the last call stopped to the end of `text`.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        let Some(end) = self.stdout.find(self.position, text) else {
            panic!("no more {text:?} came on stdout\n{:?}", self.so_far())
        };
        self.stdout.slice(std::mem::replace(&mut self.position, end)..end)
    }

    /// Waits until stderr contains `text`.
    #[track_caller]
    pub fn expect_stderr(&self, text: &str) {
        let found = self.stderr.find(0, text);
        assert!(found.is_some(), "no {text:?} came on stderr\n{:?}", self.so_far());
    }

    /// The next line of stdout, without its ending.
    #[track_caller]
    pub fn line(&mut self) -> String {
        self.expect("\n").trim_end_matches(['\r', '\n']).to_owned()
    }

    /// Reads lines of JSON up to the first that is `wanted`.
    #[track_caller]
    pub fn event(&mut self, mut wanted: impl FnMut(&Value) -> bool) -> Value {
        loop {
            match serde_json::from_str(&self.line()) {
                Ok(event) if wanted(&event) => return event,
                Ok(_) => {}
                Err(error) => panic!("a line is not JSON: {error}\n{:?}", self.so_far()),
            }
        }
    }

    /// The output until now.
    pub fn so_far(&self) -> FinishedCommand {
        let [stdout, stderr] = [&self.stdout, &self.stderr].map(StreamCapture::text);
        FinishedCommand { code: None, stdout, stderr, command: self.command.clone() }
    }

    /// Waits for the program to exit, without closing its stdin. The result has all output, including
    /// what `expect` returned.
    #[track_caller]
    pub fn finish(&mut self) -> FinishedCommand {
        let ended = self.stdout.wait_for_end() && self.stderr.wait_for_end();
        assert!(ended, "it did not end, or left a child with its output open\n{:?}", self.so_far());
        FinishedCommand { code: self.child.wait().unwrap().code(), ..self.so_far() }
    }
}

impl Drop for RunningCommand {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
