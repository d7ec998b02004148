//! Carries a host's process over a socket connection. Nothing is read before it can be passed on, so a
//! command that stops reading stops only its own processes, and costs the helper no more memory.

use std::future::pending;

use bytes::BytesMut;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::waiting::read_answer;
use super::wire::{FrameKind, FrameReader, FrameWriter, ShellEvent};
use crate::transport::{HostProcess, ProcessExit, ProcessPipes};

/// Stderr can overtake the shell's answer, and is kept up to this size until then.
const EARLY_ERROR_LIMIT: usize = 1 << 20;

/// The helper's side. Returns the process's exit, or `None` if the command has abandoned it. With a
/// `ticket`, the shell's answer about it is sent first, and given to `on_claim`.
pub async fn offer(
    process: HostProcess,
    (reader, writer): (&mut FrameReader, &FrameWriter),
    ticket: Option<&str>,
    on_claim: impl FnOnce(bool),
) -> Option<ProcessExit> {
    let HostProcess { stdin, mut stdout, mut stderr, exit } = process;
    let receive = async {
        let mut stdin = Some(stdin);
        while let Some((_, bytes)) = reader.frame().await {
            let Some(pipe) = &mut stdin else { continue };
            if bytes.is_empty() || pipe.write_all(&bytes).await.is_err() {
                stdin = None;
            }
        }
    };
    let send = async {
        let mut early_output = BytesMut::new();
        let mut early_errors = Vec::<u8>::new();
        if let Some(ticket) = ticket {
            let mut errors = tokio_util::io::InspectReader::new(&mut stderr, |bytes: &[u8]| {
                early_errors.extend(bytes);
                early_errors.drain(..early_errors.len().saturating_sub(EARLY_ERROR_LIMIT));
            });
            let Some((is_claimed, rest)) = read_answer(&mut stdout, &mut errors, ticket).await
            else {
                return Some(ProcessExit::Lost("the shell ended before it answered".into()));
            };
            early_output = rest;
            on_claim(is_claimed);
            writer.message(&ShellEvent::Claim(is_claimed)).await.ok()?;
        }
        let output = writer.stream(FrameKind::Stdout, (&early_output[..]).chain(stdout));
        let errors = writer.stream(FrameKind::Stderr, (&early_errors[..]).chain(stderr));
        tokio::try_join!(output, errors).ok()?;
        Some(exit.await)
    };
    tokio::select! {
        () = receive => None,
        exit = send => exit,
    }
}

/// The command's side. `unsent` are frames of input that go first, and `is_input_open` says whether more
/// may follow. Returns the process's exit and whether its login has closed.
pub async fn accept(
    pipes: ProcessPipes,
    (reader, writer): (&mut FrameReader, &FrameWriter),
    unsent: Vec<u8>,
    is_input_open: bool,
) -> Option<(ProcessExit, bool)> {
    let ProcessPipes { input, output, mut errors } = pipes;
    let send = async {
        // A write fails only if the connection has closed, which the reader then finds.
        let is_sent = writer.write_all(&unsent).await.is_ok();
        drop(unsent);
        if is_sent && is_input_open {
            let _ = writer.stream(FrameKind::Stdin, input).await;
        }
        pending().await
    };
    let receive = async {
        let mut output = Some(output);
        loop {
            // Passing bytes on fails when their reader was dropped, and then they are not wanted.
            match reader.frame().await? {
                (FrameKind::Stdout, bytes) if bytes.is_empty() => output = None,
                (FrameKind::Stdout, bytes) => drop(output.as_ref()?.send(bytes.freeze()).await),
                (FrameKind::Stderr, bytes) => drop(errors.write_all(&bytes).await),
                (FrameKind::Message | FrameKind::Stdin, json) => {
                    if let ShellEvent::Exited { exit, is_login_closed } =
                        serde_json::from_slice(&json).ok()?
                    {
                        return Some((exit, is_login_closed));
                    }
                }
            }
        }
    };
    tokio::select! {
        never = send => never,
        ending = receive => ending,
    }
}
