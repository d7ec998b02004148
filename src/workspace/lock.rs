//! Takes and releases a checkout's writer lock. A shell on the host holds the lock, so it is free
//! again as soon as the turn or command that took it has ended, in whatever way.

use std::time::Duration;

use super::git_shell::{GitShell, GitStep};
use super::parse;
use crate::protocol::{Fault, RecordId, digest};

/// How often a holder touches its claim, and the age at which other machines treat a claim as dead.
const HEARTBEAT_SECONDS: u32 = 5;
const EXPIRY_SECONDS: u32 = 45;

/// The holder's name for `job commit`, `job apply` and `job prune`. They hold the lock only briefly,
/// so [`try_lock`] waits for them.
const COMMAND: &str = "command";

#[derive(Clone, Copy)]
pub(super) enum LockWriter<'a> {
    Turn(&'a RecordId),
    Command,
}

/// The file by which another writer holds or asks for the lock.
#[derive(Clone, Debug)]
pub(super) struct LockClaim {
    name: String,
    /// The name of its task's folder.
    pub task: String,
    pub is_of_turn: bool,
}

pub(super) enum LockOutcome {
    /// We hold the lock. `abandoned` has the claims of writers that died while they held it.
    Held { abandoned: Vec<LockClaim>, has_waited: bool },
    /// The claim is that of the turn.
    HeldByTurn(LockClaim),
}

/// Takes the lock of the shell's checkout for the task, unless a turn holds it.
pub(super) async fn try_lock(
    shell: &GitShell,
    task: &str,
    writer: LockWriter<'_>,
) -> Result<LockOutcome, Fault> {
    let holder = match writer {
        LockWriter::Turn(id) => digest(&[id]),
        LockWriter::Command => COMMAND.to_owned(),
    };
    let own_turn = if holder == COMMAND { "" } else { &holder };
    shell.run_in_shell(&GitStep::new("name_claim").arg(task).arg(&holder));
    let mut has_waited = false;
    loop {
        let step = GitStep::new("try_claim").arg(EXPIRY_SECONDS.to_string()).arg(own_turn);
        let others = shell.run(step).await?;
        let mut fields = parse::fields(&others);
        let mut live = Vec::new();
        let mut abandoned = Vec::new();
        while let (Some(verdict), Some(name)) = (fields.next(), fields.next()) {
            let claims = if verdict == b"dead" { &mut abandoned } else { &mut live };
            claims.push(LockClaim::parse(parse::text(name)));
        }
        if live.is_empty() {
            shell.run_in_shell(&GitStep::new("start_heartbeat").arg(HEARTBEAT_SECONDS.to_string()));
            return Ok(LockOutcome::Held { abandoned, has_waited });
        }
        if let Some(turn) = live.into_iter().find(|claim| claim.is_of_turn) {
            tracing::debug!(claim = turn.name, "a turn holds the checkout's lock");
            return Ok(LockOutcome::HeldByTurn(turn));
        }
        has_waited = true;
        pause().await;
    }
}

/// Waits for a random time, so that two competing writers do not retry at the same moment.
pub(super) async fn pause() {
    tokio::time::sleep(Duration::from_millis(fastrand::u64(50..500))).await;
}

pub(super) fn release(shell: &GitShell) {
    shell.load("stop_heartbeat");
    drop(shell.run("release_claim"));
}

impl LockClaim {
    fn parse(name: String) -> Self {
        let mut parts = name.rsplit('.');
        let is_of_turn = parts.next() != Some(COMMAND);
        let task = parts.next().unwrap_or_default().to_owned();
        Self { name, task, is_of_turn }
    }

    pub fn remove(&self, shell: &GitShell) {
        drop(shell.run(GitStep::new("remove_claim").arg(&self.name)));
    }
}
