//! Shell text run on a host, in the environment that Codex gets there.

use std::pin::Pin;

use bytes::{Bytes, BytesMut};
use futures::StreamExt;
use futures::stream::BoxStream;
use serde::Serialize;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, oneshot};

use super::launch::Action;
use super::marker::Facts;
use super::shell::{GRACE, Shell, fill, tail};
use super::site::Witness;
use super::{Folder, Site};
use crate::clock;
use crate::protocol::{Code, Fault};
use crate::text::quote;
use crate::transport::{Exit, Process};

/// The most that is kept of a script's stdout and stderr together, unless it asks for more.
pub const OUTPUT_LIMIT: usize = 16 << 20;

/// A script's stdin, as it arrives. An error stops the script, which never sees its input end.
pub type InputStream = BoxStream<'static, Result<Bytes, Fault>>;

pub struct Script {
    text: String,
    pub(super) folder: Folder,
    input: Input,
    limit: usize,
    sink: Option<mpsc::Sender<OutputChunk>>,
}

enum Input {
    None,
    Whole(Bytes),
    // The lock only makes a script `Sync`.
    Stream(tokio::sync::Mutex<InputStream>),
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

impl Script {
    /// `text` is run by `sh` as it is: quote whatever is put into it. It finds the workspace in
    /// `$CODEX_FLEET_WORKSPACE`.
    pub fn raw_shell(text: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            folder: Folder::Workspace,
            input: Input::None,
            limit: OUTPUT_LIMIT,
            sink: None,
        }
    }

    #[must_use]
    pub fn in_folder(self, folder: Folder) -> Self {
        Self { folder, ..self }
    }

    /// Bytes for its stdin. Such a script is stopped only by the end of its input.
    #[must_use]
    pub fn input(self, input: Bytes) -> Self {
        Self { input: Input::Whole(input), ..self }
    }

    /// A stream for its stdin. Such a script is stopped by a second one, on the same connection.
    #[must_use]
    pub fn input_stream(self, input: InputStream) -> Self {
        Self { input: Input::Stream(input.into()), ..self }
    }

    #[must_use]
    pub fn limit(self, limit: usize) -> Self {
        Self { limit, ..self }
    }

    /// Sends its output to `sink` as it comes. None is kept, so there is no limit.
    #[must_use]
    pub fn output_to(self, sink: mpsc::Sender<OutputChunk>) -> Self {
        Self { sink: Some(sink), ..self }
    }

    pub(super) fn action(&self) -> Action<'_> {
        match self.input {
            Input::None => Action::Run(&self.text),
            Input::Whole(_) => Action::Feed(&self.text),
            Input::Stream(_) => Action::Stream(&self.text),
        }
    }
}

pub struct Output {
    /// 128 and more for a signal, as in a shell.
    pub code: i32,
    pub stdout: Bytes,
    pub stderr: Bytes,
    pub facts: Facts,
}

impl Output {
    /// This output, or else a fault that says `what` failed and quotes the end of stderr.
    pub fn checked(self, code: Code, what: &str) -> Result<Self, Fault> {
        match self.code {
            0 => Ok(self),
            _ => Err(Fault::new(code, what).quoting(&tail(&self.stderr))),
        }
    }

    pub fn text(&self) -> std::borrow::Cow<'_, str> {
        String::from_utf8_lossy(&self.stdout)
    }
}

/// The fault of a script that was stopped because its output passed `limit`.
pub fn output_too_large(limit: usize) -> Fault {
    Fault::new(Code::TooLarge, format!("stopped after it printed over {} MiB", limit >> 20))
}

type Stdin = Pin<Box<dyn AsyncWrite + Send>>;

/// Sees the script to its end, or stops it if nobody waits for `done` any more.
pub(super) async fn drive(
    site: Site,
    shell: Shell,
    script: Script,
    mut witness: Witness,
    mut done: oneshot::Sender<Result<Output, Fault>>,
) {
    let Process { stdin, mut stdout, mut stderr, exit } = shell.process;
    let Script { mut input, limit, sink, .. } = script;
    let is_streamed = matches!(input, Input::Stream(_));
    let mut out = BytesMut::new();
    let mut err = BytesMut::new();
    let (overflow, overflowed) = oneshot::channel();
    let mut overflow = Some(overflow);
    let (tell_group, group) = oneshot::channel();
    let mut input_fault = None;

    let receive = async {
        if is_streamed {
            let mut buffered = BufReader::new(stdout);
            let _ = tell_group.send(ProcessGroup::read(&mut buffered).await);
            stdout = Box::pin(buffered);
        }
        let mut out_open = true;
        let mut err_open = true;
        while out_open || err_open {
            tokio::select! {
                more = fill(&mut stdout, &mut out), if out_open => out_open = more,
                more = fill(&mut stderr, &mut err), if err_open => err_open = more,
            }
            if let Some(sink) = &sink {
                pass_on(sink, OutputStream::Stdout, &mut out).await;
                pass_on(sink, OutputStream::Stderr, &mut err).await;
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
            // The script is started first, or it would take the line that stops it for its start.
            biased;
            fault = input.feed(&mut stdin) => input_fault = Some(fault),
            () = done.closed() => {}
            _ = overflowed => {}
        }
        let stop = async {
            match &input {
                Input::None => drop(write(&mut stdin, b"stop\n").await),
                Input::Whole(_) => stdin = None,
                // Its stdin stays open, so that it does not take a part of its input for the whole.
                Input::Stream(_) => {
                    if let Ok(Some(group)) = group.await {
                        let _ = site.run_boxed(group.kill_script()).await;
                    }
                }
            }
            std::future::pending::<()>().await;
        };
        let _ = clock::timeout(GRACE, stop).await;
    };
    let exit = tokio::select! {
        exit = receive => witness.saw(exit),
        () = send => Exit::Lost("it did not stop when told to".to_owned()),
    };

    let _ = done.send(match (exit, input_fault) {
        _ if overflow.is_none() => Err(output_too_large(limit)),
        (Exit::Code(_), Some(fault)) => Err(fault),
        (Exit::Code(code), None) => {
            Ok(Output { code, stdout: out.freeze(), stderr: err.freeze(), facts: shell.facts })
        }
        // The signal hit the launch script and not the command, whose end is then not known.
        (exit, _) => {
            Err(Fault::new(Code::LinkLost, format!("the shell {exit}")).quoting(&tail(&err)))
        }
    });
}

impl Input {
    /// Starts the script and writes its input. It returns only if the input cannot be read.
    async fn feed(&mut self, stdin: &mut Option<Stdin>) -> Fault {
        match self {
            Self::None => drop(write(stdin, b"go\n").await),
            Self::Whole(bytes) => {
                write(stdin, bytes).await;
                *stdin = None;
            }
            Self::Stream(stream) => {
                let mut is_open = write(stdin, b"go\n").await;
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

/// False if the process takes no more input. Its exit then says why.
async fn write(stdin: &mut Option<Stdin>, bytes: &[u8]) -> bool {
    let Some(pipe) = stdin else { return false };
    pipe.write_all(bytes).await.is_ok() && pipe.flush().await.is_ok()
}

/// A sink that has been dropped wants no more output.
async fn pass_on(sink: &mpsc::Sender<OutputChunk>, stream: OutputStream, buffer: &mut BytesMut) {
    if !buffer.is_empty() {
        let _ = sink.send(OutputChunk { stream, bytes: buffer.split().freeze() }).await;
        buffer.reserve(32 << 10);
    }
}

/// The processes of a script that reads a stream, as the first line of its stdout names them.
struct ProcessGroup {
    id: u32,
    /// A `connect` command can reach another machine each time, where the id would be another's.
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

    fn kill_script(&self) -> Script {
        let Self { id, hostname } = self;
        let hostname = quote(hostname);
        let text = format!(
            r#"[ "$(uname -n 2>/dev/null)" = {hostname} ] && kill -TERM -{id} || exit
            (sleep 1; kill -KILL -{id}) >/dev/null 2>&1 &"#
        );
        Script::raw_shell(text).in_folder(Folder::Any)
    }
}
