//! Reads and edits a workspace's `delegations.json`. A record names its live runner, and every read
//! takes the status from that runner's own record, so the result is right even after a crash.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::protocol::deferred::QueueMode;
use crate::protocol::delegation::{Delegation, FleetMetadata, TurnSummary, find_index};
use crate::protocol::{Fault, FaultCode, Status, rpc};
use crate::toybox::workspace_files::{
    FILE_LIMIT, IfMissing, NoFollowFolder, executor, none_if_missing, storage_fault,
};
use crate::toybox::{AccountHome, on_disk};
use crate::turn::{RecordStore, TurnRecord};

const FILE: &str = "delegations.json";

/// The most bytes of answers and messages kept. JSON escaping can make them six times as long.
const ANSWER_BYTES: usize = FILE_LIMIT as usize / 8;

#[derive(Clone)]
pub struct DelegationStore {
    workspace: PathBuf,
    runners: RecordStore,
    pub executor: String,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct DelegationFile {
    #[serde(default)]
    delegations: Vec<Delegation>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

impl DelegationStore {
    pub fn new(home: &AccountHome, workspace: &str) -> Self {
        let executor = executor(crate::machine::hostname(), home);
        Self { workspace: workspace.into(), runners: home.runners(), executor }
    }

    /// All the delegations, up to date. This succeeds even if the workspace is read-only.
    pub async fn all(&self) -> Result<Vec<Delegation>, Fault> {
        let stored = self.load()?.delegations;
        let mut all = stored.clone();
        all.iter_mut().for_each(|record| self.sync_with_runner(record));
        if all == stored {
            return Ok(all);
        }
        Ok(self.edit(|all| Ok(all.clone())).await.unwrap_or(all))
    }

    /// The delegation with this id, thread id or job id.
    pub async fn find(&self, name: &str, host: Option<&str>) -> Result<Delegation, Fault> {
        let mut all = self.all().await?;
        Ok(all.swap_remove(find_index(&all, name, host)?))
    }

    pub async fn add(&self, record: Delegation) -> Result<(), Fault> {
        let add = |all: &mut Vec<Delegation>| {
            all.push(record);
            Ok(())
        };
        self.edit(add).await
    }

    /// Changes the file under its lock. If `change` fails, nothing is written.
    pub async fn edit<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Vec<Delegation>) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, Fault> {
        let store = self.clone();
        on_disk(move || {
            let failed = |error| storage_fault(&store.path(), &error);
            let folder = store.open(IfMissing::Create).map_err(failed)?;
            let _lock = folder.lock("delegations.lock").map_err(failed)?;
            let stored = store.load()?;
            let mut contents = stored.clone();
            contents.delegations.iter_mut().for_each(|record| store.sync_with_runner(record));
            let answer = change(&mut contents.delegations)?;
            drop_old_answers(&mut contents.delegations);
            if contents != stored {
                folder.replace(FILE, &contents).map_err(failed)?;
            }
            Ok(answer)
        })
        .await
    }

    fn load(&self) -> Result<DelegationFile, Fault> {
        let read = self.open(IfMissing::Fail).and_then(|folder| folder.read(FILE));
        let hint = "repair the file or move it away; Codex still has the threads";
        let file = none_if_missing(&self.path(), read).map_err(|fault| fault.hint(hint))?;
        Ok(file.unwrap_or_default())
    }

    fn open(&self, missing: IfMissing) -> std::io::Result<NoFollowFolder> {
        NoFollowFolder::open(&self.workspace, QueueMode::Local, &[], missing)
    }

    fn path(&self) -> PathBuf {
        self.workspace.join(".codex/workspace/local").join(FILE)
    }

    /// Updates a record from its runner. If the runner is gone and the turn's end is unknown, the
    /// record stays active with no runner, and must be updated from its thread.
    fn sync_with_runner(&self, record: &mut Delegation) {
        let FleetMetadata { runner: Some(runner), executor, .. } = &record.metadata.ours else {
            return;
        };
        let read = |runner: TurnRecord| Ok((runner.marker()?, runner.outcome()?));
        let mut outcome = match self.runners.get(runner).and_then(read) {
            Ok((marker, outcome)) if !marker.is_pruned() => outcome,
            // The runner belongs to another account or machine, which will store its end.
            Err(_) if executor.as_ref().is_some_and(|name| *name != self.executor) => return,
            _ => return record.metadata.ours.runner = None,
        };
        let mut result = outcome.result.take().unwrap_or_default();
        let is_lost = outcome.code() == Some(FaultCode::RunnerLost);
        if is_lost && record.last_turn_id.is_some() && record.last_turn_id != result.turn_id {
            // codex-toys has run a later turn in the thread.
            return record.metadata.ours.runner = None;
        }
        let status = match outcome.status {
            Status::Ok => "completed",
            status if !status.is_final() => "inProgress",
            Status::Canceled | Status::TimedOut => "interrupted",
            _ if is_lost => "interrupted",
            _ => "failed",
        };
        if let Some(thread) = result.thread_id.take() {
            record.codex_thread_id = thread;
        }
        let answer = result.final_message.take();
        let id = result.turn_id.take();
        record.update_from_turn(TurnSummary { id, status: status.to_owned(), answer });
        record.keep_messages(result);
        if record.has_ended() {
            record.metadata.ours.runner = None;
            record.metadata.ours.error = outcome.error;
        }
    }
}

/// Keeps the file under its size limit, since no record is removed. The threads keep all answers.
fn drop_old_answers(all: &mut [Delegation]) {
    let mut room = ANSWER_BYTES;
    for record in all.iter_mut().rev() {
        let result = &mut record.metadata.ours.result;
        take_unless_it_fits(&mut record.last_final, String::len, &mut room);
        take_unless_it_fits(result, |result| rpc::line(result).len(), &mut room);
    }
}

fn take_unless_it_fits<T>(value: &mut Option<T>, size: fn(&T) -> usize, room: &mut usize) {
    match room.checked_sub(value.as_ref().map_or(0, size)) {
        Some(left) => *room = left,
        None => *value = None,
    }
}
