//! The inbox through which other processes cancel, answer or steer a turn. Each control is a file in
//! the turn's record.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::time::Duration;

use tokio::time::Instant;

use super::{RecordDurability, TurnRecord};
use crate::protocol::{ApprovalAnswer, Fault, FaultCode, hint, rpc};

/// This file is empty, so that it can be created on a full disk.
const CANCEL: &str = "cancel";

/// The prefixes of the files of steering that waits, and of steering that the turn has taken.
const STEER: &str = "steer-";
const STEERED: &str = "steered-";

/// How often a turn reads its inbox: while it waits for an answer, and otherwise.
const ANSWER_POLL: Duration = Duration::from_millis(50);
const IDLE_POLL: Duration = Duration::from_millis(200);

#[derive(Clone, Debug, PartialEq)]
pub enum TurnControl {
    /// Stops the turn at whatever step it has reached.
    Cancel,
    /// If an approval is answered twice, the first answer counts.
    Answer { approval_number: u64, answer: ApprovalAnswer },
    /// More text for the running turn. Texts are delivered in the order of their ids, each id once.
    Steer { id: u64, text: String },
}

/// The inbox as the turn reads it.
pub struct ControlInbox {
    pub(super) record: TurnRecord,
    pub(super) last_read: Instant,
}

impl TurnRecord {
    /// Puts a control in the turn's inbox, unless the turn cannot take it.
    pub fn send(&self, control: &TurnControl) -> Result<(), Fault> {
        match control {
            TurnControl::Cancel => {
                let path = self.folder.join(CANCEL);
                File::create(&path).map(drop).map_err(|error| Fault::storage(&path, error))
            }
            TurnControl::Answer { approval_number, answer } => {
                let outcome = self.outcome()?;
                let gone =
                    || Fault::new(FaultCode::NotFound, "the turn no longer waits on that request");
                let pending = outcome.result.and_then(|result| result.approval);
                let pending = pending.filter(|_| outcome.status.is_live());
                let pending = pending.filter(|approval| approval.number == *approval_number);
                pending.ok_or_else(gone)?.check(answer)?;
                let is_first = self.create_once(&answer_file(*approval_number), answer)?;
                if is_first { Ok(()) } else { Err(gone()) }
            }
            TurnControl::Steer { id, text } => {
                if self.folder.join(format!("{STEERED}{id}")).exists() {
                    return Ok(());
                }
                if !self.outcome()?.status.is_live() {
                    return Err(Fault::new(FaultCode::BadRequest, "the turn has ended")
                        .hint(hint![JobReply, " goes on in its thread"]));
                }
                if !self.marker()?.reads_steering {
                    let message =
                        "the turn was started by an earlier release, which cannot be steered";
                    return Err(Fault::new(FaultCode::Unsupported, message)
                        .hint(hint![JobReply, " goes on in its thread once it has ended"]));
                }
                self.create_once(&format!("{STEER}{id}"), text).map(drop)
            }
        }
    }

    pub fn cancel(&self) -> Result<(), Fault> {
        self.send(&TurnControl::Cancel)
    }

    pub(super) fn is_answered(&self, approval_number: u64) -> bool {
        self.folder.join(answer_file(approval_number)).exists()
    }

    /// Returns `false` if the file exists.
    pub(super) fn create_once(
        &self,
        name: &str,
        content: &impl serde::Serialize,
    ) -> Result<bool, Fault> {
        let path = self.folder.join(name);
        let draft = self.draft(&rpc::line(content), RecordDurability::Cached);
        match draft.and_then(|draft| Ok(draft.persist_noclobber(&path)?)) {
            Ok(_) => Ok(true),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            Err(error) => Err(Fault::storage(&path, error)),
        }
    }
}

impl ControlInbox {
    /// Returns once the turn has been canceled. For the steps that take no other control.
    pub async fn canceled(self) {
        while !self.is_canceled() {
            tokio::time::sleep(IDLE_POLL).await;
        }
    }

    /// Waits until the inbox is due to be read, and returns the next control. `awaited` is the number
    /// of the approval in the record. Safe to cancel.
    pub async fn poll(&mut self, awaited: Option<u64>, can_steer: bool) -> Option<TurnControl> {
        let pause = if awaited.is_some() { ANSWER_POLL } else { IDLE_POLL };
        tokio::time::sleep_until(self.last_read + pause).await;
        self.last_read = Instant::now();
        if self.is_canceled() {
            return Some(TurnControl::Cancel);
        }
        let answer = awaited.and_then(|approval_number| {
            let answer = self.record.read(&answer_file(approval_number)).ok()??;
            Some(TurnControl::Answer { approval_number, answer })
        });
        if answer.is_some() || !can_steer {
            return answer;
        }
        self.take_steering().map(|(id, text)| TurnControl::Steer { id, text })
    }

    /// Takes the steering that came too late.
    pub fn undelivered_steering(self) -> Vec<String> {
        std::iter::from_fn(|| self.take_steering()).map(|(_, text)| text).collect()
    }

    pub fn is_canceled(&self) -> bool {
        self.record.folder.join(CANCEL).exists()
    }

    /// Takes the oldest steering. Its file is renamed first, so that it is never delivered twice.
    fn take_steering(&self) -> Option<(u64, String)> {
        let folder = &self.record.folder;
        let entries = fs::read_dir(folder).ok()?.flatten();
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        let id = names.filter_map(|name| name.strip_prefix(STEER)?.parse().ok()).min()?;
        let taken = format!("{STEERED}{id}");
        fs::rename(folder.join(format!("{STEER}{id}")), folder.join(&taken)).ok()?;
        Some((id, self.record.read(&taken).ok()??))
    }
}

fn answer_file(approval_number: u64) -> String {
    format!("answer-{approval_number}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::{Approval, ApprovalKind, LaunchSettings, Outcome, Status, TurnResult};
    use crate::turn::{RecordMarker, RecordStore, RecordWriter};

    #[test]
    fn an_answered_approval_is_gone_before_the_turn_rewrites_its_status() {
        let folder = tempfile::tempdir().unwrap();
        let store = RecordStore::new(folder.path().into(), RecordDurability::Cached);
        let record = store.get(&"turn".into()).unwrap();
        let lock = record.create(RecordMarker::new(None, LaunchSettings::default())).unwrap();
        let mut writer = RecordWriter::new(record.clone(), lock.unwrap());

        // The answer to the first approval must not hide the second.
        for number in [0, 1] {
            let asked = Approval { number, ..Approval::new(ApprovalKind::Command, "ls".into()) };
            let waiting = TurnResult { approval: Some(asked), ..TurnResult::default() };
            writer.write_status(Status::NeedsInput, &waiting).unwrap();
            assert_eq!(
                record.outcome(),
                Ok(Outcome::from(Status::NeedsInput).with_result(waiting))
            );

            let answer = ApprovalAnswer::Approve;
            record.send(&TurnControl::Answer { approval_number: number, answer }).unwrap();
            let running = Outcome::from(Status::Running).with_result(TurnResult::default());
            assert_eq!(record.outcome(), Ok(running));
        }
    }
}
