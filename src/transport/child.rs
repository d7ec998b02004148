//! Starts `sh` as a child process, for `local` hosts, or under a host's `connect` command.

use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use tokio::process::Command;

use super::{HostProcess, ProcessExit};
use crate::protocol::{Fault, FaultCode};

pub(super) fn spawn(prefix: &[String]) -> Result<HostProcess, Fault> {
    let mut words = prefix.iter().map(String::as_str).chain(["sh"]);
    let program = words.next().expect("the words end with sh");
    let mut command = Command::new(program);
    command.args(words).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    // Ctrl-C must reach only us, or the child would die before we could stop its turn.
    let mut child = command.process_group(0).kill_on_drop(true).spawn().map_err(|error| {
        Fault::new(FaultCode::ConnectFailed, format!("cannot run {program}: {error}"))
            .hint("the first word of `connect` must be a program on this machine")
    })?;
    Ok(HostProcess {
        stdin: Box::pin(child.stdin.take().expect("stdin is piped")),
        stdout: Box::pin(child.stdout.take().expect("stdout is piped")),
        stderr: Box::pin(child.stderr.take().expect("stderr is piped")),
        exit: Box::pin(async move {
            match child.wait().await {
                Ok(status) => match status.code() {
                    Some(code) => ProcessExit::Code(code),
                    None => ProcessExit::Signal(status.signal().unwrap_or_default().to_string()),
                },
                Err(error) => ProcessExit::Lost(error.to_string()),
            }
        }),
    })
}
