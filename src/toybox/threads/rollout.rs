//! Reads one rollout file: a thread's records as Codex stores them, one line of JSON each.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use jiff::Timestamp;
use regex::Regex;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use crate::protocol::Fault;
use crate::protocol::threads::{RolloutFile, ThreadIdSource, parse_thread_id};
use crate::toybox::workspace_files::invalid_file;

/// A longer line counts as damaged.
const LINE_LIMIT: u64 = 256 << 20;

/// What the name `rollout-TIME-THREAD[_ROLLOUT].jsonl` says. Reverting a thread gives it a new file,
/// with the second id. Both kinds of id sort by time.
#[derive(Clone)]
pub(super) struct RolloutName {
    pub thread_id: String,
    pub rollout_id: String,
    /// Where Codex keeps a file of this name, from its home.
    pub usual_path: PathBuf,
    pub is_compressed: bool,
}

pub(super) struct Rollout {
    pub file: RolloutFile,
    pub name: RolloutName,
    pub meta: SessionMeta,
    pub body: RolloutBody,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct SessionMeta {
    id: Option<String>,
    cwd: Option<String>,
    /// Present if the thread's earlier records are in another file.
    pub history_base: Option<HistoryBase>,
    history_mode: Option<String>,
    source: Value,
}

#[derive(Deserialize)]
pub(super) struct HistoryBase {
    #[serde(rename = "thread_id")]
    pub rollout_id: String,
    #[serde(default)]
    pub end_byte_offset: u64,
}

#[derive(Default)]
pub(super) struct RolloutBody {
    bytes: u64,
    hash: Sha256,
    first_line_bytes: u64,
    /// The size without the last records of settings, which merely opening the thread can add.
    conversation_end: u64,
    began_at: Option<Timestamp>,
    pub updated_at: Option<Timestamp>,
    pub ends_within_turn: bool,
    /// The first line that is not a record.
    pub damaged_line: Option<usize>,
}

#[derive(Deserialize)]
struct RolloutLine<'a> {
    timestamp: Option<String>,
    #[serde(rename = "type")]
    kind: Option<String>,
    #[serde(borrow)]
    payload: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct RolloutEvent {
    #[serde(rename = "type")]
    kind: String,
}

impl RolloutName {
    pub fn of(path: &Path) -> Option<Self> {
        static NAME: LazyLock<Regex> = LazyLock::new(|| {
            let id = "[0-9a-f-]{36}";
            let time = "([0-9]{4})-([0-9]{2})-([0-9]{2})T[0-9-]{8}";
            let pattern = format!(r"^(rollout-{time}-({id})(?:_({id}))?\.jsonl)(\.zst)?$");
            Regex::new(&pattern).expect("the pattern is valid")
        });
        let parts = NAME.captures(path.file_name()?.to_str()?)?;
        Some(Self {
            thread_id: parts[5].to_owned(),
            rollout_id: parts.get(6).map_or(&parts[5], |id| id.as_str()).to_owned(),
            usual_path: ["sessions", &parts[2], &parts[3], &parts[4], &parts[1]].iter().collect(),
            is_compressed: parts.get(7).is_some(),
        })
    }
}

impl Rollout {
    /// A file that was renamed gets the name by which Codex would find it.
    pub fn read(path: &Path) -> Result<Self, Fault> {
        let name = RolloutName::of(path);
        if name.as_ref().is_some_and(|name| name.is_compressed) {
            return Err(invalid_file(path, "Codex has compressed it")
                .hint("unpack it with `zstd -d --rm FILE`, and try again"));
        }
        let (meta, body) = scan(path, usize::MAX).map_err(|error| invalid_file(path, error))?;
        let name = match &meta.id {
            Some(id) if name.as_ref().is_none_or(|name| name.thread_id != *id) => {
                let id = parse_thread_id(id).map_err(|why| invalid_file(path, why))?;
                let time = body.began_at.unwrap_or_default().strftime("%FT%H-%M-%S");
                RolloutName::of(format!("rollout-{time}-{id}.jsonl").as_ref())
            }
            _ => name,
        };
        let name = name.ok_or_else(|| not_a_rollout(path))?;
        let file = RolloutFile {
            thread_id: name.thread_id.clone(),
            codex_home: None,
            path: path.to_owned(),
            relative_path: name.usual_path.clone(),
            bytes: body.bytes,
            sha256: data_encoding::HEXLOWER.encode(&body.hash.clone().finalize()),
            cwd: meta.cwd.clone(),
            matched_by: match meta.id {
                Some(_) => ThreadIdSource::SessionMeta,
                None => ThreadIdSource::Filename,
            },
        };
        Ok(Self { file, name, meta, body })
    }

    pub fn require_meta(&self) -> Result<(), Fault> {
        self.meta.id.as_ref().map(drop).ok_or_else(|| not_a_rollout(&self.file.path))
    }

    /// Whether Codex shows the thread from a database that it fills from the file.
    pub fn is_indexed(&self) -> bool {
        self.meta.history_mode.as_deref() == Some("paginated")
    }

    /// The bytes from `start` on, without what a running Codex has added since they were read.
    pub fn contents(&self, start: u64) -> Result<impl BufRead + use<>, Fault> {
        let unreadable = |error| Fault::storage(&self.file.path, error);
        let mut file = File::open(&self.file.path).map_err(unreadable)?;
        file.seek(SeekFrom::Start(start)).map_err(unreadable)?;
        Ok(BufReader::with_capacity(64 << 10, file.take(self.file.bytes - start)))
    }

    /// The file with `cwd` as its folder, if that is the only way to tell Codex. Codex 0.136 records
    /// no settings, and resumes a thread in the folder of its first line.
    pub fn moved_to(&self, cwd: &str) -> Result<Option<impl Read + use<>>, Fault> {
        let ends_with_settings = self.body.conversation_end < self.file.bytes;
        if self.is_indexed() || ends_with_settings || self.file.cwd.as_deref() == Some(cwd) {
            return Ok(None);
        }
        let line = self.contents(0)?.take(self.body.first_line_bytes);
        let mut first: Value = serde_json::from_reader(line).unwrap_or_default();
        let folder = first.pointer_mut("/payload/cwd");
        *folder.ok_or_else(|| invalid_file(&self.file.path, "line 1 names no folder"))? =
            cwd.into();
        let rest = self.contents(self.body.first_line_bytes)?;
        Ok(Some(io::Cursor::new(format!("{first}\n")).chain(rest)))
    }

    /// Where a comparison starts. It leaves out a line that [`Self::moved_to`] may have changed.
    fn conversation_start(&self) -> u64 {
        if self.is_indexed() { 0 } else { self.body.first_line_bytes }
    }

    pub fn conversation_bytes(&self) -> u64 {
        self.body.conversation_end.saturating_sub(self.conversation_start())
    }

    /// For how many bytes the two conversations are the same.
    pub fn shared_bytes(&self, other: &Self) -> Result<u64, Fault> {
        let mut left = self.contents(self.conversation_start())?;
        let mut right = other.contents(other.conversation_start())?;
        let mut shared = 0;
        loop {
            let ours = left.fill_buf().map_err(|error| Fault::storage(&self.file.path, error))?;
            let theirs =
                right.fill_buf().map_err(|error| Fault::storage(&other.file.path, error))?;
            match ours.iter().zip(theirs).take_while(|(ours, theirs)| ours == theirs).count() {
                0 => return Ok(shared),
                length => {
                    left.consume(length);
                    right.consume(length);
                    shared += length as u64;
                }
            }
        }
    }
}

/// A file that cannot be read counts as a sub-agent's.
pub(super) fn may_be_sub_agent(path: &Path) -> bool {
    scan(path, 1).map_or(true, |(meta, _)| !meta.source.is_string())
}

fn not_a_rollout(path: &Path) -> Fault {
    invalid_file(path, "it is not a rollout: no line is a `session_meta` record with an id")
}

fn scan(path: &Path, line_count: usize) -> io::Result<(SessionMeta, RolloutBody)> {
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut reader = BufReader::with_capacity(64 << 10, File::open(path)?);
    let mut meta = SessionMeta::default();
    let mut body = RolloutBody::default();
    let mut line = Vec::new();
    for number in 1..=line_count {
        line.clear();
        if reader.by_ref().take(LINE_LIMIT).read_until(b'\n', &mut line)? == 0 {
            break;
        }
        body.hash.update(&line);
        body.bytes += line.len() as u64;
        if number == 1 {
            body.first_line_bytes = body.bytes;
        }
        let Ok(record) = serde_json::from_slice::<RolloutLine>(&line) else {
            if !line.trim_ascii().is_empty() {
                body.damaged_line.get_or_insert(number);
                body.conversation_end = body.bytes;
            }
            continue;
        };
        let time = record.timestamp.and_then(|text| text.parse().ok());
        let payload = record.payload.map_or("", RawValue::get);
        match record.kind.as_deref() {
            Some("session_meta") if meta.id.is_none() => {
                meta = serde_json::from_str(payload).unwrap_or_default();
                body.began_at = time;
            }
            Some("event_msg") => {
                let event = serde_json::from_str(payload).map(|event: RolloutEvent| event.kind);
                match event.as_deref() {
                    Ok("thread_settings_applied") => continue,
                    Ok("task_started") => body.ends_within_turn = true,
                    Ok("task_complete" | "turn_aborted") => body.ends_within_turn = false,
                    _ => {}
                }
            }
            _ => {}
        }
        body.conversation_end = body.bytes;
        body.updated_at = time.or(body.updated_at);
    }
    Ok((meta, body))
}
