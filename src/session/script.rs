//! Shell text run on a host, in the environment that Codex gets there.

use bytes::{Bytes, BytesMut};
use tokio::io::AsyncWriteExt;
use tokio::sync::oneshot;

use super::Folder;
use super::marker::Facts;
use super::shell::{GRACE, Shell, fill, tail};
use super::site::Witness;
use crate::protocol::{Code, Fault};
use crate::transport::{Exit, Process};

/// The most that is kept of a script's stdout and stderr together, unless it asks for more.
pub const OUTPUT_LIMIT: usize = 16 << 20;

pub struct Script {
    pub(super) text: String,
    pub(super) folder: Folder,
    pub(super) input: Option<Bytes>,
    limit: usize,
}

impl Script {
    /// `text` is run by `sh` as it is: quote whatever is put into it. It finds the workspace in
    /// `$CODEX_FLEET_WORKSPACE`.
    pub fn raw_shell(text: impl Into<String>) -> Self {
        Self { text: text.into(), folder: Folder::Workspace, input: None, limit: OUTPUT_LIMIT }
    }

    #[must_use]
    pub fn in_folder(self, folder: Folder) -> Self {
        Self { folder, ..self }
    }

    /// Bytes for its stdin. Such a script is stopped only by the end of its input.
    #[must_use]
    pub fn input(self, input: Bytes) -> Self {
        Self { input: Some(input), ..self }
    }

    #[must_use]
    pub fn limit(self, limit: usize) -> Self {
        Self { limit, ..self }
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

/// Sees the script to its end, or stops it if nobody waits for `done` any more.
pub(super) async fn drive(
    shell: Shell,
    script: Script,
    mut witness: Witness,
    mut done: oneshot::Sender<Result<Output, Fault>>,
) {
    let Process { stdin, mut stdout, mut stderr, exit } = shell.process;
    let (mut out, mut err) = (BytesMut::new(), BytesMut::new());
    let (overflow, overflowed) = oneshot::channel();
    let mut overflow = Some(overflow);

    let receive = async {
        let (mut out_open, mut err_open) = (true, true);
        while out_open || err_open {
            tokio::select! {
                more = fill(&mut stdout, &mut out), if out_open => out_open = more,
                more = fill(&mut stderr, &mut err), if err_open => err_open = more,
            }
            if out.len() + err.len() > script.limit || overflow.is_none() {
                overflow.take().map(|overflow| overflow.send(()));
                out.clear();
                err.clear();
            }
        }
        exit.await
    };
    // Write errors mean that the process has ended, which `receive` will report.
    let send = async {
        let mut stdin = Some(stdin);
        let start = async {
            let Some(pipe) = &mut stdin else { return };
            let _ = pipe.write_all(script.input.as_deref().unwrap_or(b"go\n")).await;
            let _ = pipe.flush().await;
            if script.input.is_some() {
                stdin = None;
            }
            std::future::pending().await
        };
        tokio::select! {
            () = start => {}
            () = done.closed() => {}
            _ = overflowed => {}
        }
        let stop = async {
            if let (Some(mut pipe), None) = (stdin, &script.input) {
                let _ = pipe.write_all(b"stop\n").await;
                let _ = pipe.flush().await;
            }
            std::future::pending::<()>().await;
        };
        let _ = tokio::time::timeout(GRACE, stop).await;
    };
    let exit = tokio::select! {
        exit = receive => witness.saw(exit),
        () = send => Exit::Lost("it did not stop when told to".to_owned()),
    };

    let _ = done.send(match exit {
        _ if overflow.is_none() => {
            let message = format!("stopped after it printed over {} MiB", script.limit >> 20);
            Err(Fault::new(Code::TooLarge, message))
        }
        Exit::Code(code) => {
            Ok(Output { code, stdout: out.freeze(), stderr: err.freeze(), facts: shell.facts })
        }
        // The signal hit the launch script and not the command, whose end is then not known.
        exit => Err(Fault::new(Code::LinkLost, format!("the shell {exit}")).quoting(&tail(&err))),
    });
}
