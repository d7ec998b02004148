//! Keeps copies of finished intents and of cursors in the account's state, and restores the queue
//! from them after `git clean -x` has deleted it from the workspace.
//!
//! A prune by codex-toys or by another machine deletes single files, and must not be undone. So the
//! queue is restored only if a marker file in its folder is gone too.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::state::StateFolder;
use super::store::ScheduledRun;
use super::{LocalQueue, RunDetail, output_name};
use crate::protocol::deferred::{DeferredRun, Intent, file_stem};
use crate::protocol::{Fault, digest};

impl LocalQueue {
    /// `run` must have ended, and must include its outputs.
    pub(super) fn back_up(&self, run: &DeferredRun) -> Result<(), Fault> {
        self.run_backups().put(&file_stem(&run.intent.id), run)
    }

    /// Backs up the results of our own runners that have no backup. Release 0.1.0 made none.
    pub(super) fn back_up_earlier_results(&self, intents: &[Intent]) -> Result<(), Fault> {
        let saved: HashSet<_> = self.run_backups().names()?.into_iter().collect();
        let has_runner = |id: &String| self.runner(id).and_then(|record| record.marker()).is_ok();
        let lacks_backup = |intent: &&Intent| {
            intent.status.is_final()
                && !saved.contains(&file_stem(&intent.id))
                && intent.attempt_ids.last().is_some_and(has_runner)
        };
        let mut missing = intents.iter().filter(lacks_backup);
        missing.try_for_each(|intent| self.back_up(&self.run(intent.clone(), RunDetail::Outputs)))
    }

    pub(super) fn drop_backup(&self, id: &str) -> Result<(), Fault> {
        self.run_backups().remove(&file_stem(id))
    }

    /// Drops the backups of intents that others have pruned.
    pub(super) fn drop_stale_backups(&self) -> Result<(), Fault> {
        let present: HashSet<_> = self.intents.names()?.into_iter().collect();
        let mut stale = self.run_backups().names()?;
        stale.retain(|name| !present.contains(name));
        if stale.is_empty() || !self.has_marker()? {
            return Ok(());
        }
        stale.iter().try_for_each(|name| self.run_backups().remove(name))
    }

    /// Writes the backups into a queue that has been deleted. The marker is written last, so an
    /// interrupted restore is repeated. A damaged backup is reported after the others are restored.
    pub(super) fn restore_backups(&self) -> Result<(), Fault> {
        if self.has_marker()? || self.run_backups().names()?.is_empty() {
            return Ok(());
        }
        let _lock = self.store.lock()?;
        let mut damage = None;
        // Restore the cursors first, or a collect could deliver the restored results a second time.
        for name in self.cursor_backups().names()? {
            match self.cursor_backups().get::<Value>(&name) {
                Ok(Some(cursor)) => drop(self.cursors.create(&name, &cursor)?),
                unreadable => damage = damage.or(unreadable.err()),
            }
        }
        for name in self.run_backups().names()? {
            match self.run_backups().get(&name) {
                Ok(Some(run)) => self.restore_run(run)?,
                unreadable => damage = damage.or(unreadable.err()),
            }
        }
        self.markers.replace(&self.marker_name(), &json!({}))?;
        damage.map_or(Ok(()), Err)
    }

    fn restore_run(&self, mut run: DeferredRun) -> Result<(), Fault> {
        match self.find(&run.intent.id) {
            Ok(None) => {}
            // codex-toys has given the id to another intent since.
            Ok(Some(other)) if other.created_at != run.intent.created_at => {
                let id = run.intent.id.clone();
                run.intent.id = ScheduledRun::displaced_id(&run.intent);
                self.back_up(&run)?;
                self.drop_backup(&id)?;
            }
            // A damaged file is left for the user, and reported by whoever reads it.
            Ok(Some(_)) | Err(_) => return Ok(()),
        }
        tracing::info!(id = run.intent.id, "restoring a deleted result");
        for attempt in &run.attempts {
            let entry =
                run.outputs.iter().flatten().find(|entry| entry["attemptId"] == attempt["id"]);
            let output = entry.and_then(|entry| entry.get("output"));
            if let Some((name, output)) = output_name(attempt).zip(output) {
                self.outputs.replace(name, output)?;
            }
            let name = file_stem(attempt["id"].as_str().unwrap_or_default());
            self.attempts.replace(&name, attempt)?;
        }
        self.save(&run.intent)
    }

    fn has_marker(&self) -> Result<bool, Fault> {
        Ok(self.markers.names()?.contains(&self.marker_name()))
    }

    /// Each machine that shares the workspace has its own backups, and so its own marker.
    fn marker_name(&self) -> String {
        format!("backed-up-{}", digest(&[&self.executor()]))
    }

    fn run_backups(&self) -> StateFolder {
        self.store.subfolder(&format!("results-{}", self.mode))
    }

    pub(super) fn cursor_backups(&self) -> StateFolder {
        self.store.subfolder(&format!("cursors-{}", self.mode))
    }
}
