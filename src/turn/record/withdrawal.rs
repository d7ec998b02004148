//! Withdraws a turn that waits for a slot, so that another host can run it.
//!
//! The runner removes the file `queued` before it does anything for its turn, and a withdrawal renames
//! that file. Only one of the two can succeed. A record of release 0.1.0 lacks the file, and stays.

use std::fs;

use super::{QUEUED, RecordedEnd, TurnRecord, absent_as_none};
use crate::protocol::{Fault, FaultCode, Outcome, TurnResult, hint};

const WITHDRAWN: &str = "withdrawn";
const DESTINATION: &str = "destination.json";

impl TurnRecord {
    /// Makes the record a tombstone that names the host `to`, unless the turn has left the queue.
    pub fn withdraw(&self, to: &str) -> Result<(), Fault> {
        let queued = self.folder.join(QUEUED);
        if queued.exists() && self.outcome()?.status.is_live() {
            // If two controllers withdraw the turn at once, both learn of the same destination.
            self.create_once(DESTINATION, &to)?;
            absent_as_none(&queued, fs::rename(&queued, self.folder.join(WITHDRAWN)))?;
        }
        let Some(outcome) = self.withdrawal()? else { return Ok(()) };
        self.cancel()?;
        self.end(&RecordedEnd { outcome, duration_ms: None })
    }

    /// Keeps the turn on this host from now on. If it has been withdrawn, returns its outcome.
    pub fn keep_here(&self) -> Result<Option<Outcome>, Fault> {
        let queued = self.folder.join(QUEUED);
        absent_as_none(&queued, fs::remove_file(&queued))?;
        self.withdrawal()
    }

    /// As [`Self::keep_here`], for a control that would be lost if the turn moved.
    pub fn require_here(&self) -> Result<(), Fault> {
        let moved = || Fault::new(FaultCode::NotStarted, "the task has just moved; try again");
        self.keep_here()?.map_or(Ok(()), |_| Err(moved()))
    }

    pub fn is_withdrawn(&self) -> bool {
        self.folder.join(WITHDRAWN).exists()
    }

    /// The status is `canceled`, so that no controller which has only found the job retries the turn.
    fn withdrawal(&self) -> Result<Option<Outcome>, Fault> {
        if !self.is_withdrawn() {
            return Ok(None);
        }
        let to: String = self.read(DESTINATION)?.unwrap_or_default();
        let fault = Fault::new(FaultCode::Canceled, format!("moved to {to} before it started"))
            .hint(hint![JobList, " finds it, with that host selected"]);
        let result = TurnResult { unsent: true, moved_to: Some(to), ..TurnResult::default() };
        Ok(Some(Outcome::failed(fault, result)))
    }
}

#[cfg(test)]
mod tests {
    use crate::protocol::runner::RunnerStart;
    use crate::protocol::{LaunchSettings, TurnSpec};
    use crate::turn::{RecordDurability, RecordMarker, RecordStore};

    #[test]
    fn a_turn_runs_here_or_moves_to_one_host_and_never_both() {
        let folder = tempfile::tempdir().unwrap();
        let store = RecordStore::new(folder.path().into(), RecordDurability::Cached);
        for number in 0..100 {
            let record = store.get(&number.to_string().into()).unwrap();
            let start =
                RunnerStart { spec: TurnSpec::default(), slots: 1, origin: None, spare_ms: 0 };
            let marker = RecordMarker::new(Some(start), LaunchSettings::default());
            let _lock = record.create(marker).unwrap();
            let moved_to = || record.outcome().unwrap().result.and_then(|result| result.moved_to);
            let withdraw = |to| record.withdraw(to).map(|()| moved_to()).unwrap();
            let (told_to_runner, told_to_controllers) = std::thread::scope(|scope| {
                let controllers = ["a", "b"].map(|to| scope.spawn(move || withdraw(to)));
                // The runner comes later each time, so that both sides win.
                (0..number).for_each(|_| drop(moved_to()));
                let outcome = record.keep_here().unwrap();
                (outcome, controllers.map(|controller| controller.join().unwrap()))
            });
            let destination = told_to_runner.and_then(|outcome| outcome.result?.moved_to);
            assert_eq!(moved_to(), destination);
            assert!(told_to_controllers.iter().all(|told| told.is_none() || *told == destination));
        }
    }
}
