//! Writes a task's notes: that it has won its contest, and which branches hold its changes.

use std::collections::HashMap;

use rusqlite::{Transaction, params};

use super::turns::select;
use super::{Journal, JournalTurn, TaskNotes, from_json, to_json};
use crate::protocol::{Fault, JobId, RequestId, Status};

/// The turn that has won a contest.
#[derive(Clone, Debug)]
pub struct ContestWinner {
    pub position: u32,
    /// The request id of the job or of the reply that the turn belongs to.
    pub request_id: RequestId,
}

impl Journal {
    /// The winner of each of the job's contests under `--first` that has one, by the contest's number.
    ///
    /// Of several attempts that have succeeded, the fastest wins, since hosts' clocks cannot be
    /// compared. The choice is stored, so that news from a host that was out of reach cannot change it.
    pub async fn decide_contests(&self, job: &JobId) -> Result<HashMap<u32, ContestWinner>, Fault> {
        self.write(|db| {
            let history = select(db, "job = ?1", &[job])?;
            let tasks = history.chunk_by(|one, next| one.position == next.position);
            let mut successes: Vec<_> = tasks
                .flat_map(|turns| turns.iter().enumerate())
                .filter(|(_, turn)| turn.outcome.status == Status::Ok)
                .collect();
            successes.sort_by_key(|(earlier_turns, turn)| {
                (!turn.plan.notes.has_won, *earlier_turns, turn.duration_ms.unwrap_or(u64::MAX))
            });
            let mut winners = HashMap::new();
            for (_, turn) in successes {
                let Some(number) = turn.plan.race().filter(|race| !winners.contains_key(race))
                else {
                    continue;
                };
                if !turn.plan.notes.has_won {
                    change_notes(db, turn, |notes| notes.has_won = true)?;
                }
                let request_id = turn.plan.request_id.clone();
                winners.insert(number, ContestWinner { position: turn.position, request_id });
            }
            Ok(winners)
        })
        .await
    }

    /// Changes the stored notes of a turn that has ended.
    pub async fn note(
        &self,
        turn: &JournalTurn,
        change: impl FnOnce(&mut TaskNotes),
    ) -> Result<(), Fault> {
        self.write(|db| change_notes(db, turn, change)).await
    }
}

fn change_notes(
    db: &Transaction,
    turn: &JournalTurn,
    change: impl FnOnce(&mut TaskNotes),
) -> rusqlite::Result<()> {
    let query = "SELECT coalesce(plan -> 'notes', '{}') AS notes FROM turns WHERE seq = ?";
    let mut notes = db.query_row(query, [turn.seq], |row| from_json(row, "notes"))?;
    change(&mut notes);
    let update = "UPDATE turns SET plan = json_set(plan, '$.notes', json(?)) WHERE seq = ?";
    db.execute(update, params![to_json(&notes), turn.seq]).map(drop)
}
