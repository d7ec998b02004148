//! Starts `js/main.mjs` in the host's `node`, and exchanges messages with it. They go over a socket
//! of their own, so nothing that a script prints can be mistaken for one.

use std::ffi::OsStr;
use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::StreamExt;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio_util::codec::{AnyDelimiterCodec, FramedRead};
use tokio_util::sync::CancellationToken;

use super::process::{ProcessOutput, ScriptProcess};
use crate::protocol::scripts::even_if_null;
use crate::protocol::{Fault, FaultCode, digest, rpc};
use crate::text::format_duration;
use crate::toybox::ToyboxConfig;

const MAIN: &str = include_str!("js/main.mjs");

/// The longest message from a script, in bytes. A result of this size still fits in the queue.
const MESSAGE_LIMIT: usize = 16 << 20;

/// The first releases that can run `main.mjs`, and that have its hooks for TypeScript.
const FOR_JAVASCRIPT: [u32; 2] = [18, 0];
const FOR_TYPESCRIPT: [u32; 2] = [22, 18];

pub(super) struct NodeScript {
    file: PathBuf,
    process: ScriptProcess,
    channel: FramedRead<tokio::net::UnixStream, AnyDelimiterCodec>,
    /// The stack trace of what the script threw.
    stack: String,
}

#[derive(Clone, Copy, strum::AsRefStr)]
#[strum(serialize_all = "lowercase")]
pub(super) enum ScriptKind {
    Functions,
    Automation,
}

pub(super) enum ScriptStep {
    Call(ScriptCall),
    /// `None` stands for `undefined`.
    Returned(Option<Value>),
}

#[derive(Deserialize)]
pub(super) struct ScriptCall {
    pub id: u64,
    pub name: String,
    pub args: Vec<Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum ScriptMessage {
    Call(ScriptCall),
    Returned {
        #[serde(default, deserialize_with = "even_if_null")]
        value: Option<Value>,
    },
    Threw {
        message: String,
        stack: String,
    },
}

#[serde_with::skip_serializing_none]
#[derive(Serialize)]
struct ScriptReply<T> {
    id: u64,
    result: Option<T>,
    error: Option<String>,
}

impl NodeScript {
    pub async fn start(
        config: &ToyboxConfig,
        kind: ScriptKind,
        file: &Path,
        folder: &Path,
    ) -> Result<Self, Fault> {
        require_node(file).await?;
        let main = config.home.state("scripts").join(digest(&[MAIN]) + ".mjs");
        let open = || {
            if !main.exists() {
                crate::atomic::replace(&main, MAIN.as_bytes())?;
            }
            let (ours, theirs) = UnixStream::pair()?;
            ours.set_nonblocking(true)?;
            Ok::<_, io::Error>((tokio::net::UnixStream::from_std(ours)?, theirs))
        };
        let (ours, theirs) = open().map_err(|error| Fault::storage(&main, error))?;
        let [node, quiet, kind] = ["node", "--no-warnings", kind.as_ref()].map(OsStr::new);
        let words = [node, quiet, main.as_os_str(), kind, file.as_os_str()];
        let codec = AnyDelimiterCodec::new_with_max_length(vec![b'\n'], Vec::new(), MESSAGE_LIMIT);
        Ok(Self {
            file: file.to_owned(),
            process: ScriptProcess::start(config, &words, folder, Some(theirs.into()))?,
            channel: FramedRead::new(ours, codec),
            stack: String::new(),
        })
    }

    /// Fails if the script throws or exits. Safe to cancel.
    pub async fn next(&mut self) -> Result<ScriptStep, Fault> {
        let line = match self.channel.next().await {
            Some(Ok(line)) => line,
            Some(Err(tokio_util::codec::AnyDelimiterCodecError::MaxChunkLengthExceeded)) => {
                let message = format!("it passed a value of over {} MiB", MESSAGE_LIMIT >> 20);
                return Err(Fault::new(FaultCode::TooLarge, message));
            }
            _ => {
                let message = match self.process.exit().await {
                    0 => "it exited, or waited for a promise that nothing could settle".to_owned(),
                    code => format!("it exited with status {code} before it had a result"),
                };
                return Err(Fault::new(FaultCode::CallFailed, message));
            }
        };
        match serde_json::from_slice(&line) {
            Ok(ScriptMessage::Call(call)) => Ok(ScriptStep::Call(call)),
            Ok(ScriptMessage::Returned { value }) => Ok(ScriptStep::Returned(value)),
            Ok(ScriptMessage::Threw { message, stack }) => {
                self.stack = stack;
                Err(Fault::new(FaultCode::CallFailed, crate::text::mask_secrets(&message)))
            }
            Err(error) => {
                let message = format!("it passed a value that cannot be read: {error}");
                Err(Fault::new(FaultCode::BadReply, message))
            }
        }
    }

    pub async fn reply(&mut self, id: u64, answer: Result<impl Serialize, Fault>) {
        let error = answer.as_ref().err().map(|fault| fault.message.clone());
        let reply = rpc::line(&ScriptReply { id, result: answer.ok(), error });
        // If the script is gone, `next` says why.
        let _ = self.channel.get_mut().write_all(&reply).await;
    }

    /// Ends the process. A fault gains the script's path, its frames and the end of its output.
    pub async fn end<T>(self, ending: Result<T, Fault>) -> Result<(T, ProcessOutput), Fault> {
        let Self { file, process, channel, stack } = self;
        let fault = match ending {
            Ok(value) => {
                drop(channel);
                return Ok((value, process.finish().await));
            }
            Err(fault) => fault,
        };
        let output = if matches!(fault.code, FaultCode::TimedOut | FaultCode::Canceled) {
            process.stop().await
        } else {
            drop(channel);
            process.finish().await
        };
        let is_scripts = |frame: &&str| {
            frame.starts_with("    at ")
                && frame.contains('/')
                && !frame.contains("node:")
                && !frame.contains(&digest(&[MAIN]))
        };
        let frames: String = stack.lines().filter(is_scripts).flat_map(|at| ["\n", at]).collect();
        let message = format!("{}: {}{frames}", file.display(), fault.message);
        Err(Fault { message, ..fault }.quoting(&output.last_words()))
    }
}

/// Runs `work` until it ends, `limit_ms` has passed, or the client is gone. A limit of 0 is none.
pub async fn within<T>(
    limit_ms: u64,
    closing: &CancellationToken,
    work: impl Future<Output = Result<T, Fault>>,
) -> Result<T, Fault> {
    let limit = if limit_ms == 0 { Duration::MAX } else { Duration::from_millis(limit_ms) };
    match closing.run_until_cancelled(crate::clock::timeout(limit, work)).await {
        Some(Ok(ending)) => ending,
        Some(Err(_)) => {
            let message = format!("it was stopped at its time limit of {}", format_duration(limit));
            Err(Fault::new(FaultCode::TimedOut, message))
        }
        None => Err(Fault::new(FaultCode::Canceled, "it was stopped, since its caller is gone")),
    }
}

async fn require_node(file: &Path) -> Result<(), Fault> {
    let is_typescript = file.extension().is_some_and(|ending| ending == "ts" || ending == "mts");
    let needed = if is_typescript { FOR_TYPESCRIPT } else { FOR_JAVASCRIPT };
    let problem = match tokio::process::Command::new("node").arg("--version").output().await {
        Err(error) if error.kind() == io::ErrorKind::NotFound => "no `node` on its PATH".to_owned(),
        Err(error) => format!("a `node` that does not start: {error}"),
        Ok(output) if !output.status.success() => {
            format!("a `node` that fails: {}", String::from_utf8_lossy(&output.stderr).trim())
        }
        Ok(output) => {
            let text = String::from_utf8_lossy(&output.stdout);
            let version = text.trim().trim_start_matches('v');
            if version.split('.').map_while(|number| number.parse::<u32>().ok()).ge(needed) {
                return Ok(());
            }
            format!("Node {version}")
        }
    };
    let [major, minor] = needed;
    let file = file.display();
    let message = format!("{file} needs Node {major}.{minor} or later, and the host has {problem}");
    Err(Fault::new(FaultCode::NotReady, message).hint(
        "install it on the host; add its folder to the host's `path_prepend`, or take the \
         interactive shell's PATH with `inherit_env = [\"PATH\"]`",
    ))
}
