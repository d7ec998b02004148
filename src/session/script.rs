//! Runs shell text on a host, in Codex's environment there, and returns or streams the output.

use std::pin::Pin;

use bytes::{Bytes, BytesMut};
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use serde::Serialize;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, oneshot};

use super::launch::{LaunchAction, LaunchFolder};
use super::process::{EXIT_GRACE, ExitObserver, masked_tail, output_too_large, read_more};
use super::report::LaunchFacts;
use super::startup::LaunchedShell;
use crate::clock;
use crate::protocol::{Fault, FaultCode};
use crate::text::quote;
use crate::transport::{HostProcess, ProcessExit};

/// The default limit on a script's stdout and stderr together, in bytes.
pub const OUTPUT_LIMIT: usize = 16 << 20;

/// A script's stdin. An error in the stream stops the script before it sees the end of its input.
pub type InputStream = BoxStream<'static, Result<Bytes, Fault>>;

pub struct ShellScript {
    text: String,
    pub(super) folder: LaunchFolder,
    input: ScriptInput,
    limit: usize,
    sink: Option<mpsc::Sender<OutputChunk>>,
}

enum ScriptInput {
    None { awaits_start: bool },
    Whole(Bytes),
    // The lock only makes a script `Sync`.
    Stream { stream: tokio::sync::Mutex<InputStream>, awaits_start: bool },
    Dialogue(tokio::sync::Mutex<InputStream>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum OutputStream {
    Stdout,
    Stderr,
}

#[derive(Clone, Debug)]
pub struct OutputChunk {
    pub stream: OutputStream,
    pub bytes: Bytes,
}

impl ShellScript {
    /// `sh` runs `text` as is, so quote every value. `$CODEX_FLEET_WORKSPACE` is the workspace.
    pub fn raw_shell(text: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            folder: LaunchFolder::Workspace,
            input: ScriptInput::None { awaits_start: true },
            limit: OUTPUT_LIMIT,
            sink: None,
        }
    }

    #[must_use]
    pub fn in_folder(self, folder: LaunchFolder) -> Self {
        Self { folder, ..self }
    }

    /// Starts a script that has no input as soon as the host gets it, which saves a round trip. It may
    /// then have run though its launch is reported as failed, so running it must do no harm.
    #[must_use]
    pub fn at_once(self) -> Self {
        Self { input: ScriptInput::None { awaits_start: false }, ..self }
    }

    /// Gives the script its whole stdin. Closing stdin is then the only way to stop the script.
    #[must_use]
    pub fn input(self, input: Bytes) -> Self {
        Self { input: ScriptInput::Whole(input), ..self }
    }

    /// Streams the script's stdin. Stopping the script then takes a second script, which kills it.
    #[must_use]
    pub fn input_stream(self, input: InputStream) -> Self {
        Self { input: ScriptInput::Stream { stream: input.into(), awaits_start: true }, ..self }
    }

    /// Streams the stdin of a script that starts at once, which saves a round trip. Closing stdin is
    /// the only way to stop it, so the script must be able to tell partial input from all of it.
    #[must_use]
    pub fn dialogue(self, input: InputStream) -> Self {
        Self { input: ScriptInput::Dialogue(input.into()), ..self }
    }

    #[must_use]
    pub fn limit(self, limit: usize) -> Self {
        Self { limit, ..self }
    }

    /// Streams the output to `sink`. Nothing is kept, so the output limit does not apply.
    #[must_use]
    pub fn output_to(self, sink: mpsc::Sender<OutputChunk>) -> Self {
        Self { sink: Some(sink), ..self }
    }

    /// Has the script start without a start line. Returns whether it would have waited for one.
    pub(super) fn skip_start_line(&mut self) -> bool {
        match &mut self.input {
            ScriptInput::None { awaits_start } | ScriptInput::Stream { awaits_start, .. } => {
                std::mem::take(awaits_start)
            }
            ScriptInput::Whole(_) | ScriptInput::Dialogue(_) => false,
        }
    }

    pub(super) fn action(&self) -> LaunchAction<'_> {
        match self.input {
            ScriptInput::None { awaits_start } => {
                LaunchAction::Run { text: &self.text, awaits_start }
            }
            ScriptInput::Whole(_) | ScriptInput::Dialogue(_) => LaunchAction::Feed(&self.text),
            ScriptInput::Stream { awaits_start, .. } => {
                LaunchAction::Stream { text: &self.text, awaits_start }
            }
        }
    }
}

pub struct ScriptOutput {
    /// The exit status. As in a shell, a signal gives 128 or more.
    pub code: i32,
    pub stdout: Bytes,
    pub stderr: Bytes,
    pub facts: LaunchFacts,
}

impl ScriptOutput {
    /// Fails on a nonzero exit, with `what` as the message and the end of stderr quoted.
    pub fn checked(self, code: FaultCode, what: &str) -> Result<Self, Fault> {
        match self.code {
            0 => Ok(self),
            _ => Err(Fault::new(code, what).quoting(&masked_tail(&self.stderr))),
        }
    }

    pub fn text(&self) -> std::borrow::Cow<'_, str> {
        String::from_utf8_lossy(&self.stdout)
    }
}

pub(super) type StdinPipe = Pin<Box<dyn AsyncWrite + Send>>;

/// Waits for the launch script's report, and then drives the script. If `done` is closed first, it still
/// waits for a while, since a script that has started without a start line must be stopped.
pub(super) async fn drive_once_launched(
    launched: BoxFuture<'static, Result<LaunchedShell, Fault>>,
    script: ShellScript,
    mut exit_observer: ExitObserver,
    mut done: oneshot::Sender<Result<ScriptOutput, Fault>>,
    run_on_same_host: impl FnOnce(ShellScript) -> BoxFuture<'static, ()>,
) {
    let launched = tokio::select! {
        launched = launched => launched,
        () = done.closed().then(|()| clock::sleep(EXIT_GRACE)) => return,
    };
    match launched {
        Ok(shell) => drive(shell, script, exit_observer, done, run_on_same_host).await,
        Err(fault) => {
            exit_observer.has_seen_exit = fault.code != FaultCode::LinkLost;
            let _ = done.send(Err(fault));
        }
    }
}

/// Feeds the script and collects its output until it exits. Stops it if `done` is closed first.
async fn drive(
    shell: LaunchedShell,
    script: ShellScript,
    mut exit_observer: ExitObserver,
    mut done: oneshot::Sender<Result<ScriptOutput, Fault>>,
    run_on_same_host: impl FnOnce(ShellScript) -> BoxFuture<'static, ()>,
) {
    let HostProcess { stdin, mut stdout, mut stderr, exit } = shell.process;
    let ShellScript { mut input, limit, sink, .. } = script;
    let is_streamed = matches!(input, ScriptInput::Stream { .. });
    let mut out = BytesMut::new();
    let mut err = BytesMut::new();
    let (overflow, overflowed) = oneshot::channel();
    let mut overflow = Some(overflow);
    let (group_sender, group) = oneshot::channel();
    let mut input_fault = None;

    let receive = async {
        if is_streamed {
            let mut buffered = BufReader::new(stdout);
            let _ = group_sender.send(ProcessGroup::read(&mut buffered).await);
            stdout = Box::pin(buffered);
        }
        let mut stdout_open = true;
        let mut stderr_open = true;
        while stdout_open || stderr_open {
            tokio::select! {
                more = read_more(&mut stdout, &mut out), if stdout_open => stdout_open = more,
                more = read_more(&mut stderr, &mut err), if stderr_open => stderr_open = more,
            }
            if let Some(sink) = &sink {
                let buffers = [(OutputStream::Stdout, &mut out), (OutputStream::Stderr, &mut err)];
                for (stream, buffer) in buffers.into_iter().filter(|(_, bytes)| !bytes.is_empty()) {
                    // The output is discarded if the receiver is gone.
                    let _ = sink.send(OutputChunk { stream, bytes: buffer.split().freeze() }).await;
                    buffer.reserve(32 << 10);
                }
            } else if out.len() + err.len() > limit || overflow.is_none() {
                overflow.take().map(|overflow| overflow.send(()));
                out.clear();
                err.clear();
            }
        }
        exit.await
    };
    let send = async {
        let mut stdin = Some(stdin);
        tokio::select! {
            // Send the start line first, or the script would read the stop line as its start line.
            biased;
            fault = input.feed(&mut stdin) => input_fault = Some(fault),
            () = done.closed() => {}
            _ = overflowed => {}
        }
        let stop = async {
            match &input {
                ScriptInput::None { .. } => drop(write(&mut stdin, b"stop\n").await),
                ScriptInput::Whole(_) | ScriptInput::Dialogue(_) => stdin = None,
                // Keep stdin open, so that the script does not mistake partial input for all of it.
                ScriptInput::Stream { .. } => {
                    if let Ok(Some(group)) = group.await {
                        run_on_same_host(group.kill_script()).await;
                    }
                }
            }
            std::future::pending::<()>().await;
        };
        let _ = clock::timeout(EXIT_GRACE, stop).await;
    };
    let exit = tokio::select! {
        exit = receive => exit_observer.observe(exit),
        () = send => ProcessExit::Lost("it did not stop when told to".to_owned()),
    };

    let facts = shell.facts;
    let _ = done.send(match (exit, input_fault) {
        _ if overflow.is_none() => Err(output_too_large(limit)),
        (ProcessExit::Code(_), Some(fault)) => Err(fault),
        (ProcessExit::Code(code), None) => {
            Ok(ScriptOutput { code, stdout: out.freeze(), stderr: err.freeze(), facts })
        }
        // A signal hit the launch script, so it is not known how the command ended.
        (exit, _) => Err(Fault::new(FaultCode::LinkLost, format!("the shell {exit}"))
            .quoting(&masked_tail(&err))),
    });
}

impl ScriptInput {
    /// Starts the script and writes its input. Returns only if the input cannot be read.
    async fn feed(&mut self, stdin: &mut Option<StdinPipe>) -> Fault {
        let has_started =
            matches!(self, Self::Dialogue(_) | Self::Stream { awaits_start: false, .. });
        match self {
            Self::None { awaits_start: true } => drop(write(stdin, b"go\n").await),
            Self::None { awaits_start: false } => {}
            Self::Whole(bytes) => {
                write(stdin, bytes).await;
                *stdin = None;
            }
            Self::Stream { stream, .. } | Self::Dialogue(stream) => {
                let mut is_open = has_started || write(stdin, b"go\n").await;
                while is_open && let Some(chunk) = stream.get_mut().next().await {
                    match chunk {
                        Ok(bytes) => is_open = write(stdin, &bytes).await,
                        Err(fault) => return fault,
                    }
                }
                *stdin = None;
            }
        }
        std::future::pending().await
    }
}

/// Returns false if the process takes no more input. Its exit then gives the reason.
async fn write(stdin: &mut Option<StdinPipe>, bytes: &[u8]) -> bool {
    let Some(pipe) = stdin else { return false };
    pipe.write_all(bytes).await.is_ok() && pipe.flush().await.is_ok()
}

/// The process group of a script with streamed input, from the first line of its stdout.
struct ProcessGroup {
    id: u32,
    /// A `connect` command can reach a different machine each time, where this id is wrong.
    hostname: String,
}

impl ProcessGroup {
    async fn read(stdout: &mut BufReader<impl AsyncRead + Unpin>) -> Option<Self> {
        let mut line = String::new();
        stdout.take(1024).read_line(&mut line).await.ok()?;
        let (id, hostname) = line.trim_end_matches('\n').split_once(' ')?;
        // To `kill`, the groups 0 and 1 mean the caller's own group and all processes.
        Some(Self { id: id.parse().ok().filter(|id| *id > 1)?, hostname: hostname.to_owned() })
    }

    fn kill_script(&self) -> ShellScript {
        let Self { id, hostname } = self;
        let hostname = quote(hostname);
        let text = format!(
            r#"[ "$(uname -n 2>/dev/null)" = {hostname} ] && kill -TERM -{id} || exit
            (sleep 1; kill -KILL -{id}) >/dev/null 2>&1 &"#
        );
        ShellScript::raw_shell(text).in_folder(LaunchFolder::Any).at_once()
    }
}
