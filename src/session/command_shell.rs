//! A host's `sh` that stays open and runs one command after another. Commands are sent without
//! waiting for earlier replies, so any number of them together cost one round trip.

use bytes::{Buf, Bytes, BytesMut};
use memchr::memmem;
use tokio::io::{AsyncRead, AsyncWriteExt};
use tokio::sync::{mpsc, oneshot};

use super::output_too_large;
use super::shell::{GRACE, Shell, fill, tail};
use super::site::Witness;
use crate::clock;
use crate::protocol::{Code, Fault};
use crate::transport::Process;

/// The script that the launch script hands over to.
pub(super) const SCRIPT: &str = "LC_ALL=C; export LC_ALL; exec sh";

/// When it is dropped, the shell runs the commands that it has been sent, and then exits.
pub struct CommandShell {
    requests: mpsc::UnboundedSender<Request>,
    ended: oneshot::Receiver<()>,
    /// Ends each command's output. It goes only over stdin, so no process on the host can print it.
    mark: String,
    cwd: String,
}

pub struct CommandOutput {
    pub code: i32,
    pub stdout: Bytes,
    /// The end of its stderr, with secrets masked.
    pub complaint: String,
}

struct Request {
    text: Vec<u8>,
    reply: Option<PendingReply>,
}

struct PendingReply {
    limit: usize,
    sender: oneshot::Sender<Result<CommandOutput, Fault>>,
}

impl CommandShell {
    /// The shell, and the work that drives it until it exits.
    pub(super) fn new(shell: Shell, witness: Witness) -> (Self, impl Future<Output = ()>) {
        let (requests, requested) = mpsc::unbounded_channel();
        let (end, ended) = oneshot::channel();
        let mark = format!("codex-fleet-{:032x}", fastrand::u128(..));
        let this = Self { requests, ended, mark: mark.clone(), cwd: shell.facts.cwd };
        let driving = async move {
            drive(shell.process, requested, &mark, witness).await;
            drop(end);
        };
        (this, driving)
    }

    /// The folder that it started in, with links resolved.
    pub fn cwd(&self) -> &str {
        &self.cwd
    }

    pub fn is_ended(&self) -> bool {
        self.requests.is_closed()
    }

    /// Runs shell text in the shell itself, to set its variables and functions. It must print nothing.
    pub fn define(&self, text: impl AsRef<[u8]>) {
        let text = [b"{\n", text.as_ref(), b"\n} </dev/null\n"].concat();
        let _ = self.requests.send(Request { text, reply: None });
    }

    /// Runs shell text in a subshell, with `set -e`. It is sent at once, and not when the result is
    /// awaited. The shell is given up if the output passes `limit` bytes.
    pub fn run(
        &self,
        command: &[u8],
        limit: usize,
    ) -> impl Future<Output = Result<CommandOutput, Fault>> + use<> {
        // The brackets keep the shell from running a command that a lost link has cut short.
        let ending = format!(
            "\n) 2>&1 >&3 3>&- </dev/null); }} 3>&1; printf '%s %s %s\\0' {} $? \"$cf_complaint\"\n",
            self.mark
        );
        let text = [b"{ cf_complaint=$( (set -e\n", command, ending.as_bytes()].concat();
        let (sender, reply) = oneshot::channel();
        let _ = self.requests.send(Request { text, reply: Some(PendingReply { limit, sender }) });
        async { reply.await.unwrap_or_else(|_| Err(Fault::new(Code::LinkLost, "the shell ended"))) }
    }

    /// Waits a few seconds at most for the shell to exit.
    pub async fn close(self) {
        drop(self.requests);
        let _ = clock::timeout(GRACE, self.ended).await;
    }
}

async fn drive(
    process: Process,
    mut requests: mpsc::UnboundedReceiver<Request>,
    mark: &str,
    mut witness: Witness,
) {
    let Process { mut stdin, mut stdout, mut stderr, exit } = process;
    let (expect, mut expected) = mpsc::unbounded_channel::<PendingReply>();
    let mut complaints = BytesMut::new();

    let send = async {
        while let Some(Request { text, reply }) = requests.recv().await {
            reply.map(|reply| expect.send(reply));
            // A write fails only if the shell has ended, which the reader then reports.
            let _ = stdin.write_all(&text).await;
            if requests.is_empty() {
                let _ = stdin.flush().await;
            }
        }
        drop(stdin);
        std::future::pending::<()>().await;
    };
    let drain = async {
        while fill(&mut stderr, &mut complaints).await {
            complaints.advance(complaints.len().saturating_sub(8192));
        }
        std::future::pending::<()>().await;
    };
    let mut current = None;
    let receive = async {
        let mut buffer = BytesMut::new();
        while !buffer.is_empty() || fill(&mut stdout, &mut buffer).await {
            let Ok(reply) = expected.try_recv() else {
                return Err(Fault::new(Code::BadReply, "the shell printed more than its replies"));
            };
            let limit = current.insert(reply).limit;
            let Some(output) = read_reply(&mut stdout, &mut buffer, mark, limit).await? else {
                break;
            };
            current.take().map(|reply| reply.sender.send(Ok(output)));
        }
        Ok(exit.await)
    };
    let ending = tokio::select! {
        () = send => return,
        () = drain => return,
        ending = receive => ending,
    };

    let fault = match ending {
        Ok(exit) => Fault::new(Code::LinkLost, format!("the shell {}", witness.saw(exit)))
            .quoting(&tail(&complaints)),
        Err(fault) => fault,
    };
    requests.close();
    for reply in current.into_iter().chain(std::iter::from_fn(|| expected.try_recv().ok())) {
        let _ = reply.sender.send(Err(fault.clone()));
    }
}

/// Reads a command's output, the mark, its status and its stderr. `None` if the shell ends first.
async fn read_reply(
    stdout: &mut (impl AsyncRead + Unpin),
    buffer: &mut BytesMut,
    mark: &str,
    limit: usize,
) -> Result<Option<CommandOutput>, Fault> {
    let mut searched = 0;
    loop {
        match memmem::find(&buffer[searched..], mark.as_bytes()) {
            None => searched = buffer.len().saturating_sub(mark.len()),
            Some(offset) => {
                searched += offset;
                if let Some(length) = memchr::memchr(0, &buffer[searched..]) {
                    let stdout = buffer.split_to(searched).freeze();
                    let ending = buffer.split_to(length + 1);
                    let mut words = ending[..length].splitn(3, |byte| *byte == b' ').skip(1);
                    let code =
                        words.next().and_then(|code| str::from_utf8(code).ok()?.parse().ok());
                    let garbled = || Fault::new(Code::BadReply, "the shell gave no exit status");
                    let complaint = tail(words.next().unwrap_or_default());
                    return Ok(Some(CommandOutput {
                        code: code.ok_or_else(garbled)?,
                        stdout,
                        complaint,
                    }));
                }
            }
        }
        if buffer.len() > limit {
            return Err(output_too_large(limit));
        }
        buffer.reserve(32 << 10);
        if !fill(stdout, buffer).await {
            return Ok(None);
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::protocol::{Code, Launch};
    use crate::session::{Folder, Site};

    #[tokio::test]
    async fn each_command_gets_its_own_output_until_the_shell_ends() {
        let shell = Site::here(Launch::default()).command_shell(&Folder::Any).await.unwrap();
        shell.define("word=kept");
        let failed = shell.run(b"word=lost; printf 'a\\0\xff'; echo why >&2; false; echo no", 1000);
        let large = shell.run(b"cat; echo $word; seq 100000", 1 << 20);
        let killed = shell.run(b"kill -9 $$", 1000);

        let large = large.await.unwrap().stdout;
        assert!(large.starts_with(b"kept\n1\n") && large.ends_with(b"\n100000\n"));
        let failed = failed.await.unwrap();
        assert_eq!(
            (failed.code, &failed.stdout[..], &*failed.complaint),
            (1, &b"a\0\xff"[..], "why")
        );
        assert_eq!(killed.await.err().unwrap().code, Code::LinkLost);
        assert!(shell.is_ended());
    }

    #[tokio::test]
    async fn endless_output_is_refused() {
        let shell = Site::here(Launch::default()).command_shell(&Folder::Any).await.unwrap();
        assert_eq!(shell.run(b"yes", 1 << 20).await.err().unwrap().code, Code::TooLarge);
    }
}
