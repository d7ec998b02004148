//! Runs a program of the workspace's in a process group of its own, and keeps the end of its output.

use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use serde::Serialize;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::{Child, Command};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::protocol::{Fault, FaultCode};
use crate::text::mask_secrets;
use crate::toybox::ToyboxConfig;

/// How many bytes are kept of stdout, and of stderr.
const OUTPUT_KEPT: usize = 1 << 20;

/// How many bytes of output an error message quotes.
const OUTPUT_QUOTED: usize = 2 << 10;

/// How long output is read after the exit, since a background process can keep the pipes open.
const DRAIN_TIME: Duration = Duration::from_secs(1);

/// How long a program gets to exit after it has been asked to.
const STOP_TIME: Duration = Duration::from_secs(2);

/// Dropping it kills the process group, unless the program has been seen to exit.
pub struct ScriptProcess {
    child: Child,
    streams: [JoinHandle<String>; 2],
    has_exited: CancellationToken,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ProcessOutput {
    /// As in a shell, a signal gives 128 or more.
    pub exit_code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl ScriptProcess {
    /// The program has an empty stdin, and `channel` as its descriptor 3.
    pub fn start(
        config: &ToyboxConfig,
        words: &[impl AsRef<std::ffi::OsStr>],
        folder: &Path,
        channel: Option<OwnedFd>,
    ) -> Result<Self, Fault> {
        let redirections = if channel.is_some() { "3<&0 </dev/null" } else { "" };
        let mut child = Command::new("/bin/sh")
            .args(["-c", &format!(r#"exec "$@" {redirections}"#), "sh"])
            .args(words)
            .envs(&config.launch.env)
            .current_dir(folder)
            .process_group(0)
            .stdin(channel.map_or_else(Stdio::null, Stdio::from))
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .map_err(|error| {
                let message = format!("cannot start a process in {}: {error}", folder.display());
                Fault::new(FaultCode::CommandFailed, message)
            })?;
        let has_exited = CancellationToken::new();
        let stdout = read_end(child.stdout.take().expect("stdout is piped"), has_exited.clone());
        let stderr = read_end(child.stderr.take().expect("stderr is piped"), has_exited.clone());
        Ok(Self { child, streams: [tokio::spawn(stdout), tokio::spawn(stderr)], has_exited })
    }

    /// Waits for the program to exit. Safe to cancel.
    pub async fn exit(&mut self) -> i32 {
        let status = self.child.wait().await.ok();
        status.and_then(|it| it.signal().map(|signal| 128 + signal).or(it.code())).unwrap_or(-1)
    }

    /// As [`Self::stop`], after the program has had some time to exit by itself.
    pub async fn finish(mut self) -> ProcessOutput {
        let _ = tokio::time::timeout(STOP_TIME, self.exit()).await;
        self.stop().await
    }

    /// Ends the process group if the program is still running, and returns the output.
    pub async fn stop(mut self) -> ProcessOutput {
        if let Some(group) = self.group() {
            let _ = kill_process_group(group, Signal::TERM);
            let _ = tokio::time::timeout(STOP_TIME, self.exit()).await;
            let _ = kill_process_group(group, Signal::KILL);
        }
        let exit_code = self.exit().await;
        self.has_exited.cancel();
        let [stdout, stderr] = &mut self.streams;
        let stdout = stdout.await.unwrap_or_default();
        ProcessOutput { exit_code, stdout, stderr: stderr.await.unwrap_or_default() }
    }

    /// `None` once the program has been waited for.
    fn group(&self) -> Option<Pid> {
        Pid::from_raw(self.child.id()?.cast_signed())
    }
}

impl Drop for ScriptProcess {
    fn drop(&mut self) {
        self.has_exited.cancel();
        self.group().map(|group| kill_process_group(group, Signal::KILL));
    }
}

impl ProcessOutput {
    /// The end of stderr, or else of stdout, with secrets masked, for an error message.
    pub fn last_words(&self) -> String {
        let text = mask_secrets(if self.stderr.is_empty() { &self.stdout } else { &self.stderr });
        text[text.ceil_char_boundary(text.len().saturating_sub(OUTPUT_QUOTED))..].to_owned()
    }
}

async fn read_end(mut pipe: impl AsyncRead + Unpin, has_exited: CancellationToken) -> String {
    let mut bytes = Vec::new();
    let mut total = 0;
    let read = async {
        while let Ok(count @ 1..) = pipe.read_buf(&mut bytes).await {
            total += count;
            if bytes.len() > 2 * OUTPUT_KEPT {
                bytes.drain(..bytes.len() - OUTPUT_KEPT);
            }
        }
    };
    tokio::select! {
        () = read => {}
        () = async { has_exited.cancelled().await; tokio::time::sleep(DRAIN_TIME).await } => {}
    }
    let end = String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(OUTPUT_KEPT)..]);
    match total.saturating_sub(OUTPUT_KEPT) {
        0 => end.into_owned(),
        cut => format!("[cut: the first {cut} bytes]\n{end}"),
    }
}
