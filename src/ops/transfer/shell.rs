//! The shell on the host that serves one transfer. It receives steps as shell text, and its output is
//! read as records, each of which ends with a random marker.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::LazyLock;

use bytes::{Buf, Bytes, BytesMut};
use futures::StreamExt;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::protocol::{Fault, FaultCode};
use crate::session::{
    HostConnection, LaunchFolder, OutputChunk, OutputStream, ScriptOutput, ShellScript,
    minify_shell,
};
use crate::text::quote_path;

/// The most bytes in a record that is read whole, such as a list of files.
const RECORD_LIMIT: usize = 64 << 20;

/// The most paths in one command. With paths of usual length, that is far below any system's limit.
const BATCH_PATHS: usize = 500;
const BATCH_BYTES: usize = 64 << 10;

const STDERR_TAIL_BYTES: usize = 8 << 10;

pub(super) type InputSender = mpsc::Sender<Result<Bytes, Fault>>;

/// Dropping it stops the shell, which then removes its temporary files.
pub(super) struct TransferShell {
    input: Option<InputSender>,
    output: mpsc::Receiver<OutputChunk>,
    script: AbortOnDropHandle<Result<ScriptOutput, Fault>>,
    marker: String,
    unread: BytesMut,
    stderr_tail: BytesMut,
}

/// A piece of a record.
pub(super) struct RecordPiece {
    pub bytes: Bytes,
    pub is_last: bool,
}

impl TransferShell {
    pub fn start(connection: &HostConnection, folder: LaunchFolder) -> Self {
        static SCRIPT: LazyLock<String> =
            LazyLock::new(|| minify_shell(include_str!("transfer.sh")) + "serve");
        let marker = format!("codex-fleet-{:032x}", fastrand::u128(..));
        let (input, mut queued) = mpsc::channel(2);
        let (sink, output) = mpsc::channel(2);
        let first_line = futures::stream::iter([Ok(Bytes::from(format!("{marker}\n")))]);
        let rest = futures::stream::poll_fn(move |context| queued.poll_recv(context));
        let script = ShellScript::raw_shell(&*SCRIPT)
            .in_folder(folder)
            .input_stream(first_line.chain(rest).boxed())
            .output_to(sink);
        let connection = connection.clone();
        let running = async move { connection.run(script).await }.in_current_span();
        Self {
            input: Some(input),
            output,
            script: AbortOnDropHandle::new(tokio::spawn(running)),
            marker,
            unread: BytesMut::new(),
            stderr_tail: BytesMut::new(),
        }
    }

    /// Read at least one of the step's records before sending anything else.
    pub async fn send(&mut self, step: ShellText) {
        // The braces keep the shell from running a step that a lost link has cut short.
        let text = [b"{\n", &step.0[..], b"}"].concat();
        let framed = [format!("{}\n", text.len()).into_bytes(), text].concat();
        if let Some(input) = &self.input {
            // This fails only if the shell has ended, which reading then reports.
            let _ = input.send(Ok(framed.into())).await;
        }
    }

    /// Hands over the rest of the shell's stdin, which closes when the sender is dropped.
    pub fn take_input(&mut self) -> InputSender {
        self.input.take().expect("a transfer sends one archive")
    }

    pub async fn record(&mut self) -> Result<Vec<u8>, Fault> {
        let mut record = Vec::new();
        loop {
            let piece = self.record_piece().await?;
            record.extend(piece.bytes);
            if record.len() > RECORD_LIMIT {
                let message = format!("the list of files is over {} MiB", RECORD_LIMIT >> 20);
                return Err(Fault::new(FaultCode::TooLarge, message));
            } else if piece.is_last {
                return Ok(record);
            }
        }
    }

    pub async fn record_piece(&mut self) -> Result<RecordPiece, Fault> {
        let mut searched = 0;
        loop {
            if let Some(at) = memchr::memmem::find(&self.unread[searched..], self.marker.as_bytes())
            {
                let bytes = self.unread.split_to(searched + at).freeze();
                self.unread.advance(self.marker.len());
                return Ok(RecordPiece { bytes, is_last: true });
            }
            // The end of what has come may be the start of the marker.
            searched = self.unread.len().saturating_sub(self.marker.len());
            if searched >= 64 << 10 {
                let bytes = self.unread.split_to(searched).freeze();
                return Ok(RecordPiece { bytes, is_last: false });
            }
            if !self.read_more().await {
                checked(self.finish().await?)?;
                return Err(Fault::new(FaultCode::BadReply, "the host's reply was cut short"));
            }
        }
    }

    /// Closes stdin, unless it was handed over, and returns the exit status with the last output.
    pub async fn finish(&mut self) -> Result<ScriptOutput, Fault> {
        self.input = None;
        while self.read_more().await {
            self.unread.truncate(STDERR_TAIL_BYTES);
        }
        let output = (&mut self.script).await.expect("the script's task is not aborted")?;
        let stdout = self.unread.split().freeze();
        Ok(ScriptOutput { stdout, stderr: self.stderr_tail.split().freeze(), ..output })
    }

    async fn read_more(&mut self) -> bool {
        let Some(OutputChunk { stream, bytes }) = self.output.recv().await else { return false };
        match stream {
            OutputStream::Stdout => self.unread.extend_from_slice(&bytes),
            OutputStream::Stderr => {
                self.stderr_tail.extend_from_slice(&bytes);
                self.stderr_tail.advance(self.stderr_tail.len().saturating_sub(STDERR_TAIL_BYTES));
            }
        }
        true
    }
}

pub(super) fn checked(output: ScriptOutput) -> Result<ScriptOutput, Fault> {
    output.checked(FaultCode::TransferFailed, "the copy failed on the host")
}

/// Shell text, as bytes, since a file's name need not be UTF-8.
#[derive(Default)]
pub(super) struct ShellText(pub Vec<u8>);

impl ShellText {
    /// `text` is run as it is.
    pub fn line(&mut self, text: impl AsRef<[u8]>) -> &mut Self {
        self.0.extend([text.as_ref(), b"\n"].concat());
        self
    }

    pub fn end_record(&mut self) -> &mut Self {
        self.line("end_record")
    }

    /// Runs `before`, the words and `after` as one command, or as several if the words are many.
    pub fn batched(&mut self, before: &str, words: &[Vec<u8>], after: &[u8]) -> &mut Self {
        for batch in batches(words, Vec::len) {
            self.line([before.as_bytes(), &batch.join(&b' '), after].join(&b' '));
        }
        self
    }
}

/// Splits `items` so that the words of each part fit on one command line.
pub(super) fn batches<T>(
    mut items: &[T],
    length: impl Fn(&T) -> usize,
) -> impl Iterator<Item = &[T]> {
    std::iter::from_fn(move || {
        let mut bytes = 0;
        let has_room = |item: &&T| {
            let has_room = bytes < BATCH_BYTES;
            bytes += length(item);
            has_room
        };
        let count = items.iter().take(BATCH_PATHS).take_while(has_room).count();
        items.split_off(..count).filter(|batch| !batch.is_empty())
    })
}

/// A relative path as one shell word that starts with `./`.
pub(super) fn path_word(path: impl AsRef<Path>) -> Vec<u8> {
    let parts = path.as_ref().as_os_str().as_bytes().split(|byte| *byte == b'\'');
    [b"'./", &parts.collect::<Vec<_>>().join(&b"'\\''"[..])[..], b"'"].concat()
}

pub(super) fn path_words(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Vec<Vec<u8>> {
    paths.into_iter().map(path_word).collect()
}

fn is_relative(path: &str) -> bool {
    !path.starts_with('/') && path != "~" && !path.starts_with("~/")
}

/// A path that the user gave, as one shell word with a slash in it.
pub(super) fn host_path_word(path: &str) -> String {
    quote_path(&if is_relative(path) { format!("./{path}") } else { path.to_owned() })
}

/// Where to start a shell that works on `path`. Only a relative path needs the workspace.
pub(super) fn launch_folder(path: &str) -> LaunchFolder {
    if is_relative(path) { LaunchFolder::Workspace } else { LaunchFolder::Any }
}
