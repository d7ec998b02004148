//! A host's `sh` that stays open and runs one command after another. Commands are sent without
//! waiting for earlier replies, so any number of them together cost one round trip.
//!
//! The first commands go with the launch script. The shell that ran that script runs them too, since
//! it may have read them already, and another `sh` would never see them.

use std::convert::Infallible;
use std::sync::{Arc, OnceLock};

use bytes::{Buf, Bytes, BytesMut};
use futures::future::BoxFuture;
use memchr::memmem;
use tokio::io::{AsyncRead, AsyncWriteExt};
use tokio::sync::{mpsc, oneshot};

use super::launch::minify_shell;
use super::process::{EXIT_GRACE, ExitObserver, masked_tail, output_too_large, read_more};
use super::script::StdinPipe;
use super::startup::LaunchedShell;
use crate::clock;
use crate::protocol::{Fault, FaultCode};
use crate::transport::HostProcess;

/// When this is dropped, the shell finishes the commands that it was sent and then exits.
pub struct CommandShell {
    inputs: mpsc::UnboundedSender<ShellInput>,
    ended: oneshot::Receiver<()>,
    state: Arc<ShellState>,
}

#[derive(Default)]
struct ShellState {
    cwd: OnceLock<String>,
    /// Why the launch failed or the shell ended.
    end_fault: OnceLock<Fault>,
}

pub struct ShellCommandOutput {
    pub code: i32,
    pub stdout: Bytes,
    /// The end of stderr, with secrets masked.
    pub stderr_tail: String,
}

struct ShellInput {
    text: Vec<u8>,
    reply: Option<PendingReply>,
}

struct PendingReply {
    limit: usize,
    sender: oneshot::Sender<ShellCommandOutput>,
}

impl CommandShell {
    /// Returns the shell, and the future that serves it until it exits. `launched` waits for the report
    /// of `launch_script`, which is sent here.
    pub(super) fn new(
        stdin: StdinPipe,
        launch_script: String,
        launched: BoxFuture<'static, Result<LaunchedShell, Fault>>,
        mut exit_observer: ExitObserver,
    ) -> (Self, impl Future<Output = ()>) {
        let (inputs, mut queued_inputs) = mpsc::unbounded_channel();
        let (mut end, ended) = oneshot::channel();
        // It ends each command's output. It is sent only on stdin, so no host process can learn it.
        let marker = format!("codex-fleet-{:032x}", fastrand::u128(..));
        let functions = minify_shell(include_str!("command_shell.sh"));
        let text = format!("{launch_script}cf_end={marker}\n{functions}").into_bytes();
        let _ = inputs.send(ShellInput { text, reply: None });
        let state = Arc::<ShellState>::default();
        let this = Self { inputs, ended, state: state.clone() };
        let driving = async move {
            let (expect, mut expected) = mpsc::unbounded_channel();
            let mut current = None;
            // A launch that fails leaves no process to wait for.
            exit_observer.has_seen_exit = true;
            let serve = async {
                let shell = tokio::select! {
                    biased;
                    shell = launched => shell?,
                    () = end.closed() => return Ok(()),
                };
                exit_observer.has_seen_exit = false;
                state.cwd.get_or_init(|| shell.facts.cwd);
                Err(receive(
                    shell.process,
                    &mut expected,
                    &mut current,
                    &marker,
                    &mut exit_observer,
                )
                .await)
            };
            let served = tokio::select! {
                never = send(stdin, &mut queued_inputs, expect) => match never {},
                served = serve => served,
            };
            // The waiting commands fail with this fault once their senders are dropped.
            if let Err(fault) = served {
                let _ = state.end_fault.set(fault);
            }
            drop(queued_inputs);
        };
        (this, driving)
    }

    /// The folder that the shell started in, with links resolved. It is empty until a command has replied.
    pub fn cwd(&self) -> &str {
        self.state.cwd.get().map_or("", String::as_str)
    }

    pub fn is_ended(&self) -> bool {
        self.inputs.is_closed()
    }

    /// Runs text in the shell itself, to set variables and functions. The text must print nothing.
    pub fn define(&self, text: impl AsRef<[u8]>) {
        let text = [b"{\n", text.as_ref(), b"\n} </dev/null\n"].concat();
        let _ = self.inputs.send(ShellInput { text, reply: None });
    }

    /// Runs text in a subshell with `set -e`. The command is sent at once, even if the future is
    /// never awaited. If the output passes `limit` bytes, the whole shell is abandoned.
    pub fn run(
        &self,
        command: &[u8],
        limit: usize,
    ) -> impl Future<Output = Result<ShellCommandOutput, Fault>> + use<> {
        // The braces keep the shell from running a command that a lost link has cut short.
        let text = [b"cf_command() {\n", command, b"\n}\ncf_reply\n"].concat();
        let (sender, reply) = oneshot::channel();
        let _ = self.inputs.send(ShellInput { text, reply: Some(PendingReply { limit, sender }) });
        let state = self.state.clone();
        async move {
            let ended = || Fault::new(FaultCode::LinkLost, "the shell ended");
            reply.await.map_err(|_| state.end_fault.get().cloned().unwrap_or_else(ended))
        }
    }

    /// Waits a few seconds at most for the shell to exit.
    pub async fn close(self) {
        drop(self.inputs);
        let _ = clock::timeout(EXIT_GRACE, self.ended).await;
    }
}

/// Writes the inputs, and closes stdin once the [`CommandShell`] is gone.
async fn send(
    mut stdin: StdinPipe,
    inputs: &mut mpsc::UnboundedReceiver<ShellInput>,
    expect: mpsc::UnboundedSender<PendingReply>,
) -> Infallible {
    while let Some(ShellInput { text, reply }) = inputs.recv().await {
        reply.map(|reply| expect.send(reply));
        // A write fails only if the shell has ended, which the reader then reports.
        let _ = stdin.write_all(&text).await;
        if inputs.is_empty() {
            let _ = stdin.flush().await;
        }
    }
    drop(stdin);
    std::future::pending().await
}

/// Delivers replies until the shell ends, and returns why it did. `current` has the command whose
/// reply is being read.
async fn receive(
    process: HostProcess,
    expected: &mut mpsc::UnboundedReceiver<PendingReply>,
    current: &mut Option<PendingReply>,
    marker: &str,
    exit_observer: &mut ExitObserver,
) -> Fault {
    let HostProcess { mut stdout, mut stderr, exit, .. } = process;
    let mut stderr_end = BytesMut::new();
    let drain = async {
        while read_more(&mut stderr, &mut stderr_end).await {
            stderr_end.advance(stderr_end.len().saturating_sub(8192));
        }
        std::future::pending::<Infallible>().await
    };
    let deliver = async {
        let mut buffer = BytesMut::new();
        while !buffer.is_empty() || read_more(&mut stdout, &mut buffer).await {
            let Ok(reply) = expected.try_recv() else {
                let message = "the shell printed more than its replies";
                return Err(Fault::new(FaultCode::BadReply, message));
            };
            let limit = current.insert(reply).limit;
            let Some(output) = read_reply(&mut stdout, &mut buffer, marker, limit).await? else {
                break;
            };
            current.take().map(|reply| reply.sender.send(output));
        }
        Ok(exit.await)
    };
    let ending = tokio::select! {
        never = drain => match never {},
        ending = deliver => ending,
    };
    match ending {
        Ok(exit) => {
            Fault::new(FaultCode::LinkLost, format!("the shell {}", exit_observer.observe(exit)))
                .quoting(&masked_tail(&stderr_end))
        }
        Err(fault) => fault,
    }
}

/// Reads a command's stdout, the marker, its status and its stderr. `None` if the shell ends first.
async fn read_reply(
    stdout: &mut (impl AsyncRead + Unpin),
    buffer: &mut BytesMut,
    marker: &str,
    limit: usize,
) -> Result<Option<ShellCommandOutput>, Fault> {
    let mut searched = 0;
    loop {
        match memmem::find(&buffer[searched..], marker.as_bytes()) {
            None => searched = buffer.len().saturating_sub(marker.len()),
            Some(offset) => {
                searched += offset;
                if let Some(length) = memchr::memchr(0, &buffer[searched..]) {
                    let stdout = buffer.split_to(searched).freeze();
                    return parse_ending(stdout, &buffer.split_to(length + 1)[..length]).map(Some);
                }
            }
        }
        if buffer.len() > limit {
            return Err(output_too_large(limit));
        }
        buffer.reserve(32 << 10);
        if !read_more(stdout, buffer).await {
            return Ok(None);
        }
    }
}

/// `ending` is the marker, the exit status and stderr, separated by spaces.
fn parse_ending(stdout: Bytes, ending: &[u8]) -> Result<ShellCommandOutput, Fault> {
    let mut words = ending.splitn(3, |byte| *byte == b' ').skip(1);
    let code = words.next().and_then(|code| str::from_utf8(code).ok()?.parse().ok());
    let code = code.ok_or(Fault::new(FaultCode::BadReply, "the shell gave no exit status"))?;
    let stderr_tail = masked_tail(words.next().unwrap_or_default());
    Ok(ShellCommandOutput { code, stdout, stderr_tail })
}

#[cfg(test)]
mod tests {
    use crate::protocol::{FaultCode, LaunchSettings};
    use crate::session::{HostConnection, LaunchFolder};

    #[tokio::test]
    async fn each_command_gets_its_own_output_until_the_shell_ends() {
        let connection = HostConnection::on_this_machine(LaunchSettings::default());
        let shell = connection.command_shell(&LaunchFolder::Any).await.unwrap();
        shell.define("word=kept");
        let failed = shell.run(b"word=lost; printf 'a\\0\xff'; echo why >&2; false; echo no", 1000);
        let large = shell.run(b"cat; echo $word; seq 100000", 1 << 20);
        let killed = shell.run(b"kill -9 $$", 1000);

        let large = large.await.unwrap().stdout;
        assert!(large.starts_with(b"kept\n1\n") && large.ends_with(b"\n100000\n"));
        let failed = failed.await.unwrap();
        assert_eq!((failed.code, &*failed.stderr_tail), (1, "why"));
        assert_eq!(&failed.stdout[..], b"a\0\xff");
        assert_eq!(killed.await.err().unwrap().code, FaultCode::LinkLost);
        assert!(shell.is_ended());
    }

    #[tokio::test]
    async fn endless_output_is_refused() {
        let connection = HostConnection::on_this_machine(LaunchSettings::default());
        let shell = connection.command_shell(&LaunchFolder::Any).await.unwrap();
        assert_eq!(shell.run(b"yes", 1 << 20).await.err().unwrap().code, FaultCode::TooLarge);
    }
}
