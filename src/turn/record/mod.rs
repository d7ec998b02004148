//! A record is the folder that stores one turn, and through which any process can watch or steer it.
//! A runner keeps its record on the host. A controller keeps one for each turn that it supervises.
//!
//! | file | content |
//! |---|---|
//! | `marker.json` | what was asked; it is written before the folder gets its name |
//! | `lock` | held for as long as the turn lives |
//! | `events.jsonl`, `standing.json` | the turn's events, and its current status |
//! | `unsent` | empty; a runner removes it when the prompt is about to be sent |
//! | `queued` | empty; while it exists, the turn can be withdrawn, which renames it to `withdrawn` |
//! | `answered.json` | the result so far, from Codex's answer until the end |
//! | `stderr.log` | what the runner printed, such as the reason for a panic |
//! | `ending.json` | how the turn ended, while the notice of that is being sent |
//! | `loss-noticed` | a process has taken on the notice that the runner has died |
//! | `mark.json` | the mark of the turn's processes, if it runs on a spare; otherwise that is its id |
//! | `runner.log` | the runner's debug log |
//! | `cancel`, `answer-N`, `steer-N` | the inbox, written by others for the turn |
//! | `result.json` | how the turn ended; never replaced, except by a tombstone when it is pruned |

mod inbox;
mod log;
mod withdrawal;
mod writer;

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tempfile::NamedTempFile;
use tokio::sync::watch;
use tokio::time::Instant;

pub use self::inbox::TurnControl;
use self::log::EventPage;
pub use self::writer::RecordWriter;
use crate::machine::MachineIdentity;
use crate::protocol::runner::{RunnerEvents, RunnerStart};
use crate::protocol::{
    Fault, FaultCode, LaunchSettings, Outcome, RecordId, Status, TurnResult, hint, rpc,
};

/// The version of these files.
const FORMAT: u64 = 1;

const MARKER: &str = "marker.json";
const PROMPT: &str = "prompt.json";
const LOCK: &str = "lock";
const EVENTS: &str = "events.jsonl";
const STATUS: &str = "standing.json";
const UNSENT: &str = "unsent";
const QUEUED: &str = "queued";
const ANSWER: &str = "answered.json";
const STDERR: &str = "stderr.log";
const ENDING: &str = "ending.json";
const PROCESS_MARK: &str = "mark.json";
const RESULT: &str = "result.json";
/// A file that is deleted to free space, so that the turn's end can be written on a full disk.
const RESERVE: &str = "reserve";

/// A folder of records.
#[derive(Clone, Debug)]
pub struct RecordStore {
    folder: PathBuf,
    durability: RecordDurability,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecordDurability {
    /// The marker and the result survive a power cut.
    Synced,
    /// They survive only the death of a process. For records whose facts the journal also has.
    Cached,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RecordMarker {
    format: u64,
    pub created_at: Timestamp,
    /// The hostname of the machine that made the record.
    pub machine: String,
    /// Set when the record is stored, except by release 0.1.0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    identity: Option<MachineIdentity>,
    /// The spec's fingerprint. `None` in a tombstone, which matches any spec.
    pub fingerprint: Option<String>,
    /// What the runner is to do, without the prompt.
    pub start: Option<RunnerStart>,
    pub launch: LaunchSettings,
    /// False for a runner of release 0.1.0, which may still be running after an upgrade.
    #[serde(default)]
    reads_steering: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct RecordedEnd {
    outcome: Outcome,
    duration_ms: Option<u64>,
}

#[derive(Clone, Debug)]
pub struct TurnRecord {
    folder: PathBuf,
    durability: RecordDurability,
    /// Signals each change of the record, in the process that runs the turn. Other processes poll.
    changes: Option<watch::Receiver<()>>,
}

impl RecordMarker {
    /// Whether the turn ran, and its record has since been pruned to a tombstone.
    pub fn is_pruned(&self) -> bool {
        self.start.is_none() && self.fingerprint.is_some()
    }

    pub fn new(start: Option<RunnerStart>, launch: LaunchSettings) -> Self {
        let fingerprint = start.as_ref().map(|start| start.spec.fingerprint());
        Self {
            format: FORMAT,
            created_at: Timestamp::now(),
            machine: crate::machine::hostname().to_owned(),
            identity: None,
            fingerprint,
            start,
            launch,
            reads_steering: true,
        }
    }
}

impl RecordStore {
    pub fn new(folder: PathBuf, durability: RecordDurability) -> Self {
        Self { folder, durability }
    }

    /// The record of this name, whether or not it exists.
    pub fn get(&self, id: &RecordId) -> Result<TurnRecord, Fault> {
        let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || letter == '-';
        if id.is_empty() || id.len() > 100 || !id.chars().all(is_allowed) {
            let message = "a turn's id is letters, digits and dashes";
            return Err(Fault::new(FaultCode::BadRequest, message));
        }
        let folder = self.folder.join(&**id);
        Ok(TurnRecord { folder, durability: self.durability, changes: None })
    }

    pub fn all(&self) -> Result<Vec<TurnRecord>, Fault> {
        let entries = absent_as_none(&self.folder, fs::read_dir(&self.folder))?;
        let names = entries.into_iter().flatten().flatten().map(|entry| entry.file_name());
        Ok(names.filter_map(|name| self.get(&name.to_str()?.into()).ok()).collect())
    }
}

impl TurnRecord {
    pub fn id(&self) -> &str {
        self.folder.file_name().and_then(|name| name.to_str()).expect("an id is ASCII")
    }

    /// Creates the record and returns its lock, held. Returns `None` if the record exists.
    pub fn create(&self, mut marker: RecordMarker) -> Result<Option<File>, Fault> {
        marker.identity = Some(MachineIdentity::current(&self.folder));
        let prompt = marker.start.as_mut().map(|start| std::mem::take(&mut start.spec.prompt));
        let mut files = vec![(MARKER, rpc::line(&marker)), (RESERVE, vec![b' '; 16 << 10])];
        if let Some(prompt) = prompt {
            files.extend([
                (PROMPT, rpc::line(&prompt)),
                (UNSENT, Vec::new()),
                (QUEUED, Vec::new()),
            ]);
        }
        self.create_folder(&files)
    }

    /// Unless the record exists, creates one that has ended with `outcome`, so that no turn can start
    /// under its id.
    pub fn write_tombstone(&self, outcome: Outcome) -> Result<(), Fault> {
        let marker = rpc::line(&RecordMarker::new(None, LaunchSettings::default()));
        let ending = rpc::line(&RecordedEnd { outcome, duration_ms: None });
        self.create_folder(&[(MARKER, marker), (RESULT, ending)]).map(drop)
    }

    pub fn marker(&self) -> Result<RecordMarker, Fault> {
        let path = self.folder.join(MARKER);
        let Some(marker) = self.read::<Value>(MARKER)? else {
            let absent =
                Fault::new(FaultCode::NotFound, format!("no turn {} is on record", self.id()));
            return Err(if self.folder.exists() { missing(&path) } else { absent });
        };
        if let Some(format) = marker["format"].as_u64().filter(|format| *format > FORMAT) {
            let message = format!("{} has format {format}; we read {FORMAT}", path.display());
            let hint = hint!["run ", Install, " from the later release"];
            return Err(Fault::new(FaultCode::NewerFormat, message).hint(hint));
        }
        serde_json::from_value(marker).map_err(|error| damaged(&path, &error))
    }

    /// Machines that share a home may not see each other's locks, so a free lock means a dead
    /// runner only on the machine that made the record.
    pub fn is_of_this_machine(&self, marker: &RecordMarker) -> bool {
        marker.machine == crate::machine::hostname()
            || MachineIdentity::current(&self.folder).is_renamed_from(marker.identity.as_ref())
    }

    /// What the runner is to do, with the prompt.
    pub fn start(&self) -> Result<RunnerStart, Fault> {
        let path = self.folder.join(PROMPT);
        let mut start = self.marker()?.start.ok_or_else(|| missing(&path))?;
        start.spec.prompt = self.read(PROMPT)?.ok_or_else(|| missing(&path))?;
        Ok(start)
    }

    /// How the turn ended, or its current status.
    pub fn outcome(&self) -> Result<Outcome, Fault> {
        let ending = self.ending(&self.marker()?)?;
        Ok(ending.map_or_else(|| self.current_status(), |ending| ending.outcome))
    }

    /// The events from number `from` on, waiting up to `wait` for one or for the end.
    pub async fn poll(&self, from: Option<u64>, wait: Duration) -> Result<RunnerEvents, Fault> {
        let marker = self.marker()?;
        let deadline = Instant::now() + wait;
        let mut pause = Duration::from_millis(2);
        let mut changes = self.changes.clone();
        loop {
            changes.as_mut().map(watch::Receiver::mark_unchanged);
            // Read the end before the events, so that no event is missed. Read the status after the
            // events, so that it is no older than they are.
            let ending = self.ending(&marker)?;
            let path = self.folder.join(EVENTS);
            let page =
                from.map(|from| absent_as_none(&path, log::read(&path, from))).transpose()?;
            let empty = EventPage { next: from.unwrap_or(0), ..EventPage::default() };
            let EventPage { events, next, more } = page.flatten().unwrap_or(empty);
            if let Some(RecordedEnd { outcome, duration_ms }) = ending.filter(|_| !more) {
                return Ok(RunnerEvents { events, next, outcome, duration_ms });
            } else if more || !events.is_empty() || Instant::now() >= deadline {
                let outcome = self.current_status();
                return Ok(RunnerEvents { events, next, outcome, duration_ms: None });
            }
            match &mut changes {
                Some(changes) if changes.has_changed().is_ok() => {
                    drop(tokio::time::timeout_at(deadline, changes.changed()).await);
                }
                _ if self.folder.join(QUEUED).exists() => {
                    let pause = pause.max(queued_poll_pause(marker.created_at));
                    tokio::time::sleep_until(deadline.min(Instant::now() + pause)).await;
                }
                _ => tokio::time::sleep(pause).await,
            }
            pause = pause.mul_f32(1.2).min(Duration::from_millis(100));
        }
    }

    /// Waits for the turn's end, and says whether it has come within `wait` and one page of events.
    pub async fn ends_soon(&self, wait: Duration) -> bool {
        let deadline = Instant::now() + wait;
        let mut from = 0;
        while let Some(left) = deadline.checked_duration_since(Instant::now())
            && let Ok(polled) = self.poll(Some(from), left).await
            && polled.next < log::PAGE_BYTES
        {
            if !polled.outcome.status.is_live() {
                return true;
            }
            from = polled.next;
        }
        false
    }

    /// Returns `true` to the first caller, who is to send the notice that the runner has died.
    pub fn claim_notice_of_loss(&self) -> Result<bool, Fault> {
        self.create_once("loss-noticed", &())
    }

    /// The file that a runner gets as its stderr.
    pub fn create_stderr(&self) -> io::Result<File> {
        File::create(self.folder.join(STDERR))
    }

    /// Moves the file that a spare has as its stderr into the record.
    pub fn adopt_stderr(&self, file: &Path) -> io::Result<()> {
        fs::rename(file, self.folder.join(STDERR))
    }

    /// The name by which the turn's processes and its link to the SSH agent are found.
    pub fn process_mark(&self) -> RecordId {
        self.read(PROCESS_MARK).ok().flatten().unwrap_or_else(|| self.id().into())
    }

    pub fn set_process_mark(&self, mark: &RecordId) -> Result<(), Fault> {
        self.create_once(PROCESS_MARK, mark).map(drop)
    }

    pub fn create_runner_log(&self) -> io::Result<File> {
        File::create(self.folder.join("runner.log"))
    }

    /// Reduces the record of an ended turn to a tombstone, which stops it from being started again.
    pub fn prune(&self) -> Result<(), Fault> {
        let marker = self.marker()?;
        if self.is_held()? {
            return Err(Fault::new(FaultCode::BadRequest, "the turn is still alive"));
        }
        if marker.start.is_none() {
            return Ok(());
        }
        // Another machine may still be waiting for the turn, and must learn how it ended.
        let outcome = match self.outcome().map(|outcome| outcome.status) {
            Ok(Status::Ok) => {
                let mut result = TurnResult::default();
                result.warn("the turn's record has been pruned, and its answer with it");
                Outcome::ok(result)
            }
            Ok(status) if status.is_final() => Outcome { status, ..Fault::pruned().into() },
            _ => Fault::pruned().into(),
        };
        self.end(&RecordedEnd { outcome, duration_ms: None })?;
        let marker = RecordMarker { start: None, ..marker };
        self.replace(MARKER, &rpc::line(&marker), self.durability)?;
        let entries =
            fs::read_dir(&self.folder).map_err(|error| Fault::storage(&self.folder, error))?;
        let kept = [MARKER, RESULT].map(|name| self.folder.join(name));
        for path in entries.flatten().map(|entry| entry.path()).filter(|path| !kept.contains(path))
        {
            absent_as_none(&path, fs::remove_file(&path))?;
        }
        Ok(())
    }

    /// Removes the record with no tombstone. For a turn that the journal keeps from starting twice.
    pub fn remove(&self) -> Result<(), Fault> {
        absent_as_none(&self.folder, fs::remove_dir_all(&self.folder)).map(drop)
    }

    fn ending(&self, marker: &RecordMarker) -> Result<Option<RecordedEnd>, Fault> {
        // A turn writes its result before it releases the lock, so the lock must be checked first.
        let held = self.is_held()?;
        let ending = self.read(RESULT)?;
        if held || ending.is_some() {
            return Ok(ending);
        }
        let lost = || RecordedEnd { outcome: self.lost_outcome(marker), duration_ms: None };
        Ok(Some(self.read(ENDING)?.unwrap_or_else(lost)))
    }

    /// The outcome of a turn whose lock is free, and that has no result.
    fn lost_outcome(&self, marker: &RecordMarker) -> Outcome {
        let answered: Option<TurnResult> = self.read(ANSWER).ok().flatten();
        let has_answered = answered.is_some();
        let known = answered.or_else(|| self.current_status().result).unwrap_or_default();
        let was_waiting = known.waiting_until.is_some();
        let mut result = TurnResult { approval: None, waiting_until: None, ..known };
        if !self.is_of_this_machine(marker) {
            let message =
                format!("the turn was started on {}, which shares this home", marker.machine);
            let fault = Fault::new(FaultCode::LinkLost, message)
                .hint("ask that machine for the turn's status");
            return Outcome::failed(fault, result);
        }
        result.unsent = self.folder.join(UNSENT).exists();
        let (when, hint) = match (result.unsent, has_answered) {
            (true, _) => ("before it sent the prompt", hint![JobRetry, " starts it again"]),
            _ if was_waiting => (
                "while it waited for the account's limit to reset",
                hint!["finished edits stay; ", JobReply, " goes on in the same thread"],
            ),
            (_, true) => (
                "after Codex had answered, and before the turn was checked",
                hint!["the answer and the edits stay; ", JobReply, " goes on in the same thread"],
            ),
            _ => (
                "before it had a result",
                hint!["finished edits stay; ", JobRerun, " sends the prompt again"],
            ),
        };
        let stderr = fs::read(self.folder.join(STDERR)).unwrap_or_default();
        let stderr_end = String::from_utf8_lossy(&stderr[stderr.len().saturating_sub(2000)..]);
        let fault = Fault::new(FaultCode::RunnerLost, format!("the turn's runner died {when}"));
        Outcome::failed(fault.quoting(&stderr_end).hint(hint), result)
    }

    /// The status file is not synced. A power cut can damage it, but also ends the turn.
    fn current_status(&self) -> Outcome {
        let mut outcome: Outcome =
            self.read(STATUS).ok().flatten().unwrap_or_else(|| Status::Queued.into());
        // The turn rewrites its status only after it has read the answer and acted on it.
        if let Some(result) = &mut outcome.result
            && result.approval.take_if(|approval| self.is_answered(approval.number)).is_some()
        {
            outcome.status = Status::Running;
        }
        outcome
    }

    fn is_held(&self) -> Result<bool, Fault> {
        let path = self.folder.join(LOCK);
        match absent_as_none(&path, File::open(&path))?.map(|lock| lock.try_lock_shared()) {
            None | Some(Ok(())) => Ok(false),
            Some(Err(TryLockError::WouldBlock)) => Ok(true),
            Some(Err(TryLockError::Error(error))) => Err(Fault::storage(&path, error)),
        }
    }

    fn end(&self, ending: &RecordedEnd) -> Result<(), Fault> {
        self.replace(RESULT, &rpc::line(ending), self.durability)
    }

    /// Fills a folder under another name and renames it, which fails if the record exists.
    fn create_folder(&self, files: &[(&str, Vec<u8>)]) -> Result<Option<File>, Fault> {
        if self.folder.exists() {
            return Ok(None);
        }
        let parent = self.folder.parent().expect("a record lies in a folder of records");
        let make = || {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(parent)?;
            let draft = tempfile::tempdir_in(parent)?;
            for (name, bytes) in files {
                let mut file = File::create(draft.path().join(name))?;
                file.write_all(bytes)?;
                if [MARKER, RESULT].contains(name) {
                    self.durability.sync(&file)?;
                }
            }
            let lock = File::create(draft.path().join(LOCK))?;
            lock.try_lock()?;
            fs::rename(draft.path(), &self.folder)?;
            self.durability.sync(&File::open(parent)?)?;
            Ok::<_, io::Error>(lock)
        };
        match make() {
            Ok(lock) => Ok(Some(lock)),
            Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Ok(None),
            Err(error) => Err(Fault::storage(&self.folder, error)),
        }
    }

    fn replace(&self, name: &str, bytes: &[u8], durability: RecordDurability) -> Result<(), Fault> {
        let path = self.folder.join(name);
        let write = || {
            self.draft(bytes, durability)?.persist(&path)?;
            durability.sync(&File::open(&self.folder)?)
        };
        write().map_err(|error| Fault::storage(&path, error))
    }

    fn draft(&self, bytes: &[u8], durability: RecordDurability) -> io::Result<NamedTempFile> {
        let mut draft = NamedTempFile::new_in(&self.folder)?;
        draft.as_file_mut().write_all(bytes)?;
        durability.sync(draft.as_file())?;
        Ok(draft)
    }

    fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Fault> {
        let path = self.folder.join(name);
        let Some(bytes) = absent_as_none(&path, fs::read(&path))? else { return Ok(None) };
        serde_json::from_slice(&bytes).map(Some).map_err(|error| damaged(&path, &error))
    }
}

impl RecordDurability {
    fn sync(self, file: &File) -> io::Result<()> {
        if self == Self::Synced { file.sync_all() } else { Ok(()) }
    }
}

/// The pause between two looks at a turn that has been queued `since` then. It grows with the wait, as a
/// host can have thousands of such turns.
pub fn queued_poll_pause(since: Timestamp) -> Duration {
    let waited = Duration::try_from(Timestamp::now().duration_since(since)).unwrap_or_default();
    (waited / 50).min(Duration::from_secs(1))
}

fn missing(path: &Path) -> Fault {
    Fault::storage(path, "the file is missing")
}

fn damaged(path: &Path, error: &serde_json::Error) -> Fault {
    Fault::storage(path, format!("the file is damaged: {error}"))
}

fn absent_as_none<T>(path: &Path, result: io::Result<T>) -> Result<Option<T>, Fault> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some).map_err(|error| Fault::storage(path, error)),
    }
}
