//! Builds the scripts that work on one cache, and reads what they print. Each is a single script and
//! not a series of steps, so that it costs no round trip beyond its launch.

use std::collections::BTreeMap;
use std::fmt::Write;

use tokio::sync::mpsc;

use crate::protocol::{Fault, FaultCode, LaunchSettings, STATE_PATH};
use crate::session::{
    HostConnection, LaunchFolder, OUTPUT_LIMIT, OutputChunk, OutputStream, ShellScript,
    minify_shell,
};
use crate::text::{quote, quote_all};
use crate::workspace::git_shell::git_fault;
use crate::workspace::parse;

/// How much of the end of stderr is kept for a message.
const STDERR_BYTES: usize = 8192;

pub(super) struct CacheScript(String);

impl CacheScript {
    /// `functions` is a script of `sh` that is added to the common ones.
    pub fn new(cache: &str, hold: &str, functions: &str) -> Self {
        let common = concat!(
            include_str!("../sh/git.sh"),
            include_str!("../sh/task.sh"),
            include_str!("sh/cache.sh"),
        );
        let functions = minify_shell(common) + &minify_shell(functions);
        let text = format!(
            "{functions}trap - EXIT\nexport LC_ALL=C\nstate=\"$HOME/{STATE_PATH}\"\n\
             cache=$state/repos/{}\nset -e\n",
            quote(cache)
        );
        Self(text).set("hold", hold)
    }

    pub fn set(mut self, variable: &str, value: &str) -> Self {
        writeln!(self.0, "{variable}={}", quote(value)).expect("a String takes any text");
        self
    }

    /// Sets a variable that is true if it is not empty.
    pub fn flag(self, variable: &str, is_set: bool) -> Self {
        self.set(variable, if is_set { "yes" } else { "" })
    }

    pub fn call(mut self, words: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.0 += &(quote_all(words) + "\n");
        self
    }

    pub fn in_folder(self, folder: LaunchFolder) -> ShellScript {
        ShellScript::raw_shell(self.0).in_folder(folder)
    }

    /// Runs the script to its end, and returns its stdout.
    pub async fn run(self, connection: &HostConnection, what: &str) -> Result<bytes::Bytes, Fault> {
        let output = connection.run(self.in_folder(LaunchFolder::Any)).await?;
        Ok(output.checked(FaultCode::GitFailed, what)?.stdout)
    }
}

pub(super) fn this_machine() -> HostConnection {
    HostConnection::on_this_machine(LaunchSettings::default())
}

/// The names and values that a script has printed with `report`.
pub(super) struct ScriptFacts(Vec<(String, String)>);

impl ScriptFacts {
    pub fn parse(stdout: &[u8]) -> Self {
        let mut fields = parse::fields(stdout).map(parse::text);
        Self(std::iter::from_fn(|| fields.next().zip(fields.next())).collect())
    }

    pub fn all(&self, name: &str) -> Vec<String> {
        let named = self.0.iter().filter(|(key, value)| key == name && !value.is_empty());
        named.map(|(_, value)| value.clone()).collect()
    }

    pub fn optional(&self, name: &str) -> Option<String> {
        self.all(name).pop()
    }

    pub fn required(&self, name: &str) -> Result<String, Fault> {
        self.optional(name).ok_or_else(parse::bad_reply)
    }

    /// The object of each ref, by the ref's name.
    pub fn refs(&self) -> BTreeMap<String, String> {
        let pair = |line: String| line.split_once(' ').map(|(id, name)| (name.into(), id.into()));
        self.all("ref").into_iter().filter_map(pair).collect()
    }
}

/// Collects the output of a script while it runs.
pub(super) struct ScriptListener {
    chunks: mpsc::Receiver<OutputChunk>,
    pub stdout: Vec<u8>,
    stderr: Vec<u8>,
}

impl ScriptListener {
    pub fn attach(script: ShellScript) -> (ShellScript, Self) {
        let (sink, chunks) = mpsc::channel(16);
        (script.output_to(sink), Self { chunks, stdout: Vec::new(), stderr: Vec::new() })
    }

    /// Waits for more output. Returns `false` once the script has ended.
    pub async fn listen(&mut self) -> Result<bool, Fault> {
        let Some(OutputChunk { stream, bytes }) = self.chunks.recv().await else {
            return Ok(false);
        };
        match stream {
            OutputStream::Stdout if self.stdout.len() > OUTPUT_LIMIT => {
                return Err(parse::bad_reply());
            }
            OutputStream::Stdout => self.stdout.extend(bytes),
            OutputStream::Stderr => {
                self.stderr.extend(bytes);
                self.stderr.drain(..self.stderr.len().saturating_sub(STDERR_BYTES));
            }
        }
        Ok(true)
    }

    /// A fault that quotes the last complaints on stderr, without git's reports of progress.
    pub fn fault(&self, what: &str) -> Fault {
        let stderr = parse::text(&self.stderr);
        let is_complaint = |line: &&str| {
            !line.trim().is_empty() && !line.contains("% (") && !line.contains(", done.")
        };
        let lines: Vec<_> = stderr.split(['\n', '\r']).filter(is_complaint).collect();
        git_fault(what).quoting(&lines[lines.len().saturating_sub(8)..].join("\n"))
    }
}
