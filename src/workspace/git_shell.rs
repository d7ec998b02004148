//! Runs the functions of the scripts in `sh` in one long-lived shell on the host. It receives a
//! [`GitStep`] and returns the step's stdout, or a fault with its stderr. A step is sent at once, so
//! steps that are awaited together cost one round trip.

use std::sync::{LazyLock, Mutex};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;

use super::path::{AMBIGUOUS_CACHE_NAMES, CACHE_NAMES};
use crate::protocol::{Fault, FaultCode, STATE_PATH};
use crate::session::{CommandShell, HostConnection, LaunchFolder, minify_shell};

/// The most bytes that one step may print, unless [`GitStep::allow`] raises it.
const REPLY_LIMIT: usize = 64 << 20;

pub(super) struct GitShell {
    shell: CommandShell,
    /// The steps that nobody waits for. The next step that is run reports their failures.
    unchecked: Mutex<Vec<StepOutput>>,
}

pub(super) type StepOutput = BoxFuture<'static, Result<Bytes, Fault>>;

/// A call of one of the scripts' functions.
pub(super) struct GitStep {
    function: &'static str,
    arguments: Vec<u8>,
    input: Vec<u8>,
    limit: usize,
}

impl GitStep {
    pub fn new(function: &'static str) -> Self {
        Self { function, arguments: Vec::new(), input: Vec::new(), limit: REPLY_LIMIT }
    }

    pub fn arg(self, argument: impl AsRef<[u8]>) -> Self {
        self.args([argument])
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        append_words(&mut self.arguments, arguments);
        self
    }

    /// Adds NUL-terminated fields to the step's stdin.
    pub fn input(mut self, fields: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        append_words(&mut self.input, fields);
        self
    }

    /// Raises the step's output limit by this many bytes.
    pub fn allow(self, bytes: usize) -> Self {
        Self { limit: self.limit + bytes, ..self }
    }

    fn command(&self) -> Vec<u8> {
        let call = [self.function.as_bytes(), &self.arguments].concat();
        match self.input.is_empty() {
            true => call,
            false => [b"printf '%s\\0'", &self.input[..], b" | ", &call].concat(),
        }
    }
}

impl From<&'static str> for GitStep {
    fn from(function: &'static str) -> Self {
        Self::new(function)
    }
}

impl GitShell {
    pub async fn start(connection: &HostConnection, folder: &LaunchFolder) -> Result<Self, Fault> {
        static FUNCTIONS: LazyLock<String> = LazyLock::new(|| {
            let scripts = minify_shell(concat!(
                include_str!("sh/git.sh"),
                include_str!("sh/task.sh"),
                include_str!("sh/lock.sh"),
                include_str!("sh/objects.sh"),
                include_str!("sh/snapshot.sh"),
            ));
            let caches = format!("{CACHE_NAMES} {AMBIGUOUS_CACHE_NAMES}").replace(' ', "\n");
            let anywhere = CACHE_NAMES.replace(' ', "/*|*/");
            let last = AMBIGUOUS_CACHE_NAMES.replace(' ', "/|*/");
            format!(
                "{scripts}state=\"$HOME/{STATE_PATH}\" caches='{caches}'\n\
                 has_cache_name() {{ case /${{1%/}}/ in */{anywhere}/*|*/{last}/) ;; *) false ;; esac; }}"
            )
        });
        let shell = connection.command_shell(folder).await?;
        shell.define(&*FUNCTIONS);
        Ok(Self { shell, unchecked: Mutex::default() })
    }

    pub fn cwd(&self) -> &str {
        self.shell.cwd()
    }

    pub fn is_ended(&self) -> bool {
        self.shell.is_ended()
    }

    /// Runs a script in the shell itself, to define its functions or variables.
    pub fn load(&self, script: &str) {
        self.shell.define(minify_shell(script));
    }

    pub fn set(&self, variable: &str, value: impl AsRef<[u8]>) {
        self.shell.define([variable.as_bytes(), b"=", &quote(value.as_ref())].concat());
    }

    /// Runs the step outside a subshell, so that its variables and background processes last.
    pub fn run_in_shell(&self, step: &GitStep) {
        self.shell.define(step.command());
    }

    pub fn run(&self, step: impl Into<GitStep>) -> StepOutput {
        let step = step.into();
        let earlier = std::mem::take(&mut *self.unchecked.lock().expect("no holder panics"));
        let output = self.shell.run(&step.command(), step.limit);
        let function = step.function;
        let reply = async move {
            futures::future::try_join_all(earlier).await?;
            let output = output.await?;
            tracing::trace!(function, output.code, bytes = output.stdout.len(), "ran a step");
            match (output.code, output.stderr_tail.trim()) {
                (0, _) => Ok(output.stdout),
                (code, "") => Err(git_fault(format!("{function} exited with status {code}"))),
                (_, stderr) => Err(git_fault(stderr)),
            }
        };
        reply.boxed()
    }

    /// Runs a step that prints nothing. If it fails, so does the next step that is run.
    pub fn start_step(&self, step: impl Into<GitStep>) {
        let reply = self.run(step);
        self.unchecked.lock().expect("no holder panics").push(reply);
    }

    /// Waits for the steps that have been started, and fails if one of them did.
    pub async fn check_started(&self) -> Result<(), Fault> {
        self.run(":").await.map(drop)
    }

    /// Waits for the shell to remove its scratch folders and exit.
    pub async fn close(self) {
        self.shell.close().await;
    }
}

pub(super) fn git_fault(message: impl Into<String>) -> Fault {
    Fault::new(FaultCode::GitFailed, message)
}

/// Prefixes `what` to the message of a git fault. Other faults pass unchanged.
pub(super) fn with_context(what: &str) -> impl Fn(Fault) -> Fault {
    move |fault| match fault.code {
        FaultCode::GitFailed => Fault { message: format!("{what}: {fault}"), ..fault },
        _ => fault,
    }
}

fn append_words(text: &mut Vec<u8>, words: impl IntoIterator<Item: AsRef<[u8]>>) {
    for word in words {
        text.push(b' ');
        text.extend(quote(word.as_ref()));
    }
}

/// Drops NUL bytes, which a shell word cannot hold. No path or id contains one.
fn quote(word: &[u8]) -> Vec<u8> {
    let word: Vec<_> = word.iter().copied().filter(|byte| *byte != 0).collect();
    shlex::bytes::try_quote(&word).expect("only a NUL cannot be quoted").into_owned()
}
