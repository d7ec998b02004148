//! Runs the command of a `[sources.NAME]` table within its time limit, and returns what it printed.

use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use super::InventoryError;
use super::source::{MAX_JSON_MIB, read_up_to};
use crate::{clock, text};

const POLL_PERIOD: Duration = Duration::from_millis(5);

/// How much of the command's stderr an error quotes, in bytes.
const QUOTE_LIMIT: usize = 2000;

pub struct SourceOutput {
    pub stdout: Vec<u8>,
    /// Its start, with secrets masked.
    pub stderr: String,
}

/// Dropping it ends the command and all that the command has started.
struct RunningSource {
    command: Child,
    /// Leads the command's process group, and kills that group when its stdin closes, as it also does
    /// when this process dies.
    watchdog: Child,
    /// Files and not pipes, which a daemon that the command starts could hold open.
    outputs: [File; 2],
}

pub fn run(
    words: &[String],
    folder: &Path,
    limit: Duration,
) -> Result<SourceOutput, InventoryError> {
    let program = &words[0];
    let cannot_run = |error: io::Error| {
        InventoryError::new(format!("cannot run {program}: {error}"))
            .with_hint("the first word of `command` must be a program on this machine")
    };
    let mut running = RunningSource::start(words, folder).map_err(cannot_run)?;
    let started = clock::now();
    let failure = loop {
        let status = running.command.try_wait().map_err(cannot_run)?;
        let sizes = running.outputs.iter().flat_map(File::metadata).map(|file| file.len());
        match status {
            _ if sizes.sum::<u64>() > MAX_JSON_MIB << 20 => {
                return Err(format!("{program} printed over {MAX_JSON_MIB} MiB").into());
            }
            Some(status) if status.success() => break None,
            Some(status) => break Some((format!("failed ({status})"), None)),
            None if clock::now() - started > limit => {
                let hint = "if it is only slow, raise the source's `timeout`; it cannot ask for a password";
                break Some((
                    format!("did not end in {}", text::format_duration(limit)),
                    Some(hint),
                ));
            }
            None => std::thread::sleep(POLL_PERIOD),
        }
    };
    let [stdout, stderr] = running.outputs.each_mut().map(|file| {
        file.rewind().map_err(cannot_run)?;
        read_up_to(MAX_JSON_MIB, file, Path::new(program))
    });
    let stderr = String::from_utf8_lossy(&stderr?).into_owned();
    let stderr = text::mask_secrets(text::truncate(stderr.trim(), 4 * QUOTE_LIMIT));
    let stderr = text::truncate(&stderr, QUOTE_LIMIT).to_owned();
    let Some((what, hint)) = failure else { return Ok(SourceOutput { stdout: stdout?, stderr }) };
    Err(InventoryError::new(format!("{program} {what}\n{stderr}").trim_end()).with_hint(
        hint.unwrap_or("to go on without its hosts, set `disabled = true` in its table"),
    ))
}

impl RunningSource {
    fn start(words: &[String], folder: &Path) -> io::Result<Self> {
        let outputs = [tempfile::tempfile()?, tempfile::tempfile()?];
        let watchdog = Command::new("/bin/sh")
            .args(["-c", "read -r _; kill -KILL 0"])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        let command = Command::new(&words[0])
            .args(&words[1..])
            .current_dir(folder)
            .stdin(Stdio::null())
            .stdout(outputs[0].try_clone()?)
            .stderr(outputs[1].try_clone()?)
            .process_group(watchdog.id().cast_signed())
            .spawn()?;
        Ok(Self { command, watchdog, outputs })
    }
}

impl Drop for RunningSource {
    fn drop(&mut self) {
        // `wait` closes the watchdog's stdin first.
        let _ = self.watchdog.wait();
        // The command may have left the group, as `timeout` does.
        let _ = self.command.kill();
        let _ = self.command.wait();
    }
}
