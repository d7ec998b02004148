//! A session with the built-in toybox that is made from an earlier command's notes, without asking the
//! host. Its first call goes with the launch script, so that both together cost one round trip.
//!
//! The script starts the toybox only if it is the same program, in the same workspace. Otherwise the
//! call fails with [`toybox_changed`], and has had no effect.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use futures::StreamExt;
use strum::VariantArray;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::mpsc;
use tokio_util::io::ReaderStream;

use super::recall::{GreetingNote, HostNote, WorkspaceNote};
use super::report::LaunchFacts;
use super::startup::LaunchedShell;
use crate::protocol::runner::ToyboxFeature;
use crate::protocol::{Fault, FaultCode, LaunchSettings};
use crate::transport::{HostLink, HostProcess, ProcessExit, ProcessPipes};

/// A longer call follows the launch script's report, since some shells read a script byte by byte.
const FIRST_CALL_LIMIT: u64 = 32 << 10;
const COPY_BYTES: usize = 4 << 10;

pub(super) struct ToyboxAssumption {
    pub facts: LaunchFacts,
    pub greeting: serde_json::Value,
    /// Set once the launch has shown whether it was right.
    pub verdict: Arc<OnceLock<bool>>,
}

/// The fault of a call on an assumed session whose toybox was not started. Open the session again.
pub fn toybox_changed() -> Fault {
    Fault::new(
        FaultCode::StartFailed,
        "the host's toybox or workspace has changed since the last command",
    )
}

impl ToyboxAssumption {
    /// Only a toybox that has every feature is assumed, so that no request is refused on old news.
    pub fn recall(link: &HostLink, launch: &LaunchSettings) -> Option<Self> {
        let WorkspaceNote(facts) = WorkspaceNote::recall(link, launch)?;
        let GreetingNote { stamp, greeting } = GreetingNote::recall(link, launch)?;
        let features = greeting["capabilities"]["features"].as_array()?;
        let has_all =
            ToyboxFeature::VARIANTS.iter().all(|one| features.contains(&serde_json::json!(one)));
        (stamp == facts.stamp && has_all).then(|| Self { facts, greeting, verdict: Arc::default() })
    }

    /// The toybox's process. `launch` starts it once there is a first call, and is given that call's line.
    pub fn process<F>(&self, launch: impl FnOnce(String) -> F + Send + 'static) -> HostProcess
    where
        F: Future<Output = Result<LaunchedShell, Fault>> + Send + 'static,
    {
        let verdict = self.verdict.clone();
        HostProcess::piped(move |ProcessPipes { input, output, mut errors }| async move {
            let mut input = BufReader::with_capacity(COPY_BYTES, input);
            let mut start = Vec::new();
            let _ = (&mut input).take(FIRST_CALL_LIMIT).read_until(b'\n', &mut start).await;
            if start.is_empty() {
                return ProcessExit::Code(0);
            }
            let mut first_call = String::new();
            if let Some(line) = start.strip_suffix(b"\n") {
                first_call = String::from_utf8_lossy(line).into_owned();
                start = Vec::new();
            }
            let HostProcess { mut stdin, stdout, stderr, exit } = match launch(first_call).await {
                Ok(shell) => shell.process,
                Err(fault) if fault.code == FaultCode::LinkLost => {
                    return ProcessExit::Lost(fault.message);
                }
                Err(fault) => {
                    tracing::debug!(
                        why = fault.message,
                        "the toybox is not as the last command left it"
                    );
                    let _ = verdict.set(false);
                    return ProcessExit::Code(1);
                }
            };
            let _ = verdict.set(true);
            let send = async move {
                if stdin.write_all(&start).await.is_ok() {
                    let _ = tokio::io::copy_buf(&mut input, &mut stdin).await;
                }
                drop(stdin);
                std::future::pending().await
            };
            let mut stderr = BufReader::with_capacity(COPY_BYTES, stderr);
            let copy_errors = tokio::io::copy_buf(&mut stderr, &mut errors);
            let receive = async { tokio::join!(pass_on(stdout, output), copy_errors, exit).2 };
            tokio::select! {
                never = send => never,
                exit = receive => exit,
            }
        })
    }
}

async fn pass_on(stdout: impl AsyncRead + Unpin, output: mpsc::Sender<Bytes>) {
    let mut chunks = ReaderStream::with_capacity(stdout, COPY_BYTES);
    while let Some(Ok(chunk)) = chunks.next().await {
        let _ = output.send(chunk).await;
    }
}
