//! The winners of a job's contests: marks them in a report, stops the attempts that have lost, and
//! narrows a selection to the attempts whose work is wanted.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::task::{ActiveTask, start_or_follow};
use super::{FollowUntil, JobManager, JobSelection};
use crate::fleet::{FleetReport, ReportSubject};
use crate::journal::JournalTurn;
use crate::protocol::{Fault, Status};

impl JobSelection {
    /// Whether the job was started with `--first`.
    pub(super) fn is_race(&self) -> bool {
        self.turns.iter().any(|turn| turn.plan.race().is_some())
    }

    /// Drops the attempts that `--first` has canceled before their prompt was sent, unless none is left.
    pub(super) fn without_unstarted_losers(mut self) -> Self {
        let has_work = |turn: &JournalTurn| {
            let is_unstarted = turn.outcome.is_unsent() || turn.result().cwd.is_none();
            let is_first_turn = turn.plan.request_id == self.job.request_id;
            let is_loser = turn.plan.race().is_some() && turn.outcome.status == Status::Canceled;
            !(is_loser && is_first_turn && is_unstarted)
        };
        if self.turns.iter().any(has_work) {
            self.turns.retain(has_work);
        }
        self
    }
}

impl JobManager {
    /// Drops the attempts that have lost under `--first` to one that is also selected. The hosts are
    /// asked about the contests that the journal has not seen decided.
    pub async fn narrow_to_winners(&self, selection: &mut JobSelection) -> Result<(), Fault> {
        let winners = self.keep_known_winners(selection).await?;
        let is_open =
            |turn: &JournalTurn| turn.plan.race().is_some() && !winners.contains(&turn.position);
        if selection.turns.iter().any(is_open) {
            Box::pin(self.refresh(selection)).await?;
            self.keep_known_winners(selection).await?;
        }
        Ok(())
    }

    /// As [`Self::narrow_to_winners`], from the journal alone. Returns the winners' positions.
    pub async fn keep_known_winners(
        &self,
        selection: &mut JobSelection,
    ) -> Result<HashSet<u32>, Fault> {
        let winners = self.find_winners(selection).await?;
        let won = selection.turns.iter().filter(|turn| winners.contains(&turn.position));
        let decided: HashSet<_> = won.map(|turn| turn.plan.race()).collect();
        selection.turns.retain(|turn| {
            winners.contains(&turn.position) || !decided.contains(&turn.plan.race())
        });
        Ok(winners)
    }

    /// The positions of the job's tasks that have won under `--first`.
    pub(super) async fn find_winners(
        &self,
        selection: &JobSelection,
    ) -> Result<HashSet<u32>, Fault> {
        if !selection.is_race() {
            return Ok(HashSet::new());
        }
        let winners = self.journal.decide_contests(&selection.job.id).await?;
        Ok(winners.values().map(|winner| winner.position).collect())
    }

    /// For a command that takes one result. Without `--first`, the attempts at one prompt that have
    /// succeeded are the winners, once all have ended.
    pub(super) async fn narrow_to_successes(
        &self,
        selection: &mut JobSelection,
    ) -> Result<(), Fault> {
        if selection.is_race() {
            return self.narrow_to_winners(selection).await;
        }
        let contest = selection.turns.first().and_then(|turn| turn.plan.contest);
        if contest.is_some() && selection.turns.iter().all(|turn| turn.plan.contest == contest) {
            self.refresh(selection).await?;
            let turns = &mut selection.turns;
            let is_ok = |turn: &JournalTurn| turn.outcome.status == Status::Ok;
            if turns.iter().all(JournalTurn::has_ended) && turns.iter().any(is_ok) {
                turns.retain(is_ok);
            }
        }
        Ok(())
    }

    /// Says in each entry of a decided contest whether it has won. A loser that the command left
    /// before the winner was known, as `job show` does, is stopped now.
    pub(super) async fn settle_races(&self, mut selection: JobSelection, report: &mut FleetReport) {
        // If the journal fails, each attempt counts by its own status.
        let Ok(winners) = self.journal.decide_contests(&selection.job.id).await else { return };
        let has_won = |turn: &JournalTurn| {
            let winner = winners.get(&turn.plan.race()?)?;
            let is_winner = winner.position == turn.position;
            (is_winner || winner.request_id == turn.plan.request_id).then_some(is_winner)
        };
        let verdicts: Vec<_> = selection.turns.iter().map(has_won).collect();
        let mut live_losers = HashMap::new();
        for (index, turn) in selection.turns.iter().enumerate() {
            if verdicts[index] == Some(false) && report.entries[index].outcome.status.is_live() {
                live_losers.insert(turn.position, index);
            }
        }
        selection.turns.retain(|turn| live_losers.contains_key(&turn.position));
        selection.server_policy = None;
        let must_stop = !live_losers.is_empty() && !self.fleet.cancel.is_cancelled();
        if must_stop && self.reload(&mut selection).await.is_ok() {
            let indexes: Vec<_> =
                selection.turns.iter().map(|turn| live_losers[&turn.position]).collect();
            let work = async |mut task: ActiveTask| start_or_follow(&mut task).await;
            let quiet = self.without_reporting();
            let stopped = quiet.each_task(selection, FollowUntil::FirstStatus, work).await;
            for (index, entry) in indexes.into_iter().zip(stopped.entries) {
                report.entries[index] = entry;
            }
        }
        for (entry, won) in report.entries.iter_mut().zip(verdicts) {
            if won.is_some() {
                Arc::make_mut(entry).outcome.result.get_or_insert_default().won = won;
            }
        }
    }
}

impl FleetReport {
    /// The tasks that have won under `--first`.
    pub fn winners(&self) -> impl Iterator<Item = &ReportSubject> {
        self.results().filter(|(_, result)| result.won == Some(true)).map(|(subject, _)| subject)
    }
}
