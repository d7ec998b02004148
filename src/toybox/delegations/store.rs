//! `delegations.json`. A record names its live runner, and the runner's own record says how it
//! stands, so the file is right whatever has died since it was written.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::protocol::delegation::{Delegation, Turn};
use crate::protocol::{Code, Fault, Status, TurnResult};
use crate::toybox::{Home, local};
use crate::turn::Records;

const FILE: &str = "delegations.json";

#[derive(Clone)]
pub(super) struct Store {
    workspace: PathBuf,
    runners: Records,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Contents {
    #[serde(default)]
    delegations: Vec<Delegation>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

impl Store {
    pub fn new(home: &Home, workspace: &str) -> Self {
        Self { workspace: workspace.into(), runners: home.runners() }
    }

    /// Works in a workspace that cannot be written to.
    pub async fn all(&self) -> Result<Vec<Delegation>, Fault> {
        let stored = self.load()?.delegations;
        let mut all = stored.clone();
        all.iter_mut().for_each(|record| self.catch_up(record));
        if all == stored {
            return Ok(all);
        }
        Ok(self.edit(|all| Ok(all.clone())).await.unwrap_or(all))
    }

    /// Changes the file under its lock. If `change` fails, nothing is written.
    pub async fn edit<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Vec<Delegation>) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, Fault> {
        let store = self.clone();
        let done = tokio::task::spawn_blocking(move || store.edit_now(change)).await;
        done.unwrap_or_else(|panic| Err(Fault::new(Code::Internal, panic.to_string())))
    }

    fn edit_now<T>(
        &self,
        change: impl FnOnce(&mut Vec<Delegation>) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        local::make(&self.workspace)?;
        // A file of its own, since NFS cannot lock a folder.
        let lock = local::path(&self.workspace, "delegations.lock")?;
        let _lock = File::options()
            .append(true)
            .create(true)
            .open(&lock)
            .and_then(|file| file.lock().map(|()| file))
            .map_err(|error| Fault::storage(&lock, error))?;
        let stored = self.load()?;
        let mut contents = stored.clone();
        contents.delegations.iter_mut().for_each(|record| self.catch_up(record));
        let answer = change(&mut contents.delegations)?;
        if contents != stored {
            let (path, text) = (
                local::path(&self.workspace, FILE)?,
                format!("{:#}\n", serde_json::json!(contents)),
            );
            crate::atomic::replace(&path, text.as_bytes()).map_err(|e| Fault::storage(&path, e))?;
        }
        Ok(answer)
    }

    fn load(&self) -> Result<Contents, Fault> {
        let path = local::path(&self.workspace, FILE)?;
        match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Contents::default()),
            Err(error) => Err(Fault::storage(&path, error)),
            Ok(bytes) => {
                let text = crate::text::decode(&bytes).map_err(|error| damaged(&path, error))?;
                serde_json::from_str(&text).map_err(|error| damaged(&path, error))
            }
        }
    }

    /// Once a record has let go of its runner and is still active, only its thread can say more.
    fn catch_up(&self, record: &mut Delegation) {
        let Some(runner) = &record.metadata.ours.runner else { return };
        let outcome = match self.runners.get(runner).and_then(|runner| runner.outcome()) {
            Ok(outcome) if outcome.code() != Some(Code::Pruned) => outcome,
            _ => return record.metadata.ours.runner = None,
        };
        let result: TurnResult = outcome.result_as().unwrap_or_default();
        let is_lost = outcome.code() == Some(Code::RunnerLost);
        if is_lost && record.last_turn_id.is_some() && record.last_turn_id != result.turn_id {
            // codex-toys has gone on in the thread since.
            return record.metadata.ours.runner = None;
        }
        let status = match outcome.status {
            Status::Ok => "completed",
            status if !status.is_final() => "inProgress",
            Status::Canceled | Status::TimedOut => "interrupted",
            _ if is_lost => "interrupted",
            _ => "failed",
        };
        if let Some(thread) = result.thread_id {
            record.codex_thread_id = thread;
        }
        let answer = result.final_message;
        record.take(Turn { id: result.turn_id, status: status.to_owned(), answer });
        if record.has_ended() {
            (record.metadata.ours.runner, record.metadata.ours.error) = (None, outcome.error);
        }
    }
}

fn damaged(path: &Path, cause: impl std::fmt::Display) -> Fault {
    Fault::storage(path, format_args!("the file is damaged, and was left untouched: {cause}"))
        .hint("mend it or move it away; Codex still has the threads")
}
