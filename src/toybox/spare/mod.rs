//! A spare: a runner that has started Codex, and waits for the workspace's next turn. Linux only.
//!
//! A runner leaves one behind when its turn has ended. A toybox offers it a new turn before it starts
//! a runner of its own. The spare takes one turn, and only from a toybox whose runner would have been
//! like it in all that a process inherits. It exits once its Codex is not as good as a new one.

mod context;
mod handover;
mod place;

use std::fs::File;
use std::time::Duration;

use rustix::process::{Pid, getpid};
use tokio::net::UnixStream;

use self::context::ProcessContext;
use self::handover::HandedTurn;
use self::place::SparePlace;
use super::ToyboxConfig;
use super::agent_link::AgentLink;
use crate::protocol::runner::RunnerStart;
use crate::protocol::{LaunchSettings, RecordId};
use crate::session::HostConnection;
use crate::turn::{RecordMarker, SpareAgent, TurnRecord};

/// Codex also reads its account's settings from OpenAI when it starts, and we cannot see those change.
const LONGEST_WAIT: Duration = Duration::from_secs(15 * 60);

/// Nothing else ends a spare whose Codex hangs as it starts.
const START_LIMIT: Duration = Duration::from_secs(60);

/// How often a waiting spare checks that it is still wanted.
const CHECK_PERIOD: Duration = Duration::from_secs(1);

/// Codex's files are read at only one check in so many, since the home may be on a network.
/// A turn reads them again.
const CHECKS_PER_READ: u32 = 30;

/// The turn that a spare has been given.
pub(super) struct SpareTurn {
    pub turn: HandedTurn,
    pub lock: File,
    /// `None` if the turn needs another Codex.
    pub spare: Option<SpareAgent>,
}

/// Whether a turn may use a spare, and leave one. Codex cannot change its folder once it has started.
pub(super) fn is_wanted(start: &RunnerStart, launch: &LaunchSettings) -> bool {
    let workspace = &start.spec.workspace;
    cfg!(target_os = "linux")
        && start.spare_ms > 0
        && launch.env.is_empty()
        && start.spec.thread.delegate().is_none()
        && workspace.source.is_none()
        && workspace.worktree.is_none()
        && (workspace.cwd.is_none() || workspace.cwd == launch.cwd)
}

impl ToyboxConfig {
    /// Returns whether the workspace's spare has become the runner of `record`.
    pub(super) async fn hand_to_spare(&self, record: &TurnRecord, lock: &File) -> bool {
        let Ok(spare) = SparePlace::new(&self.home, &self.launch).connect().await else {
            return false;
        };
        let turn = HandedTurn { id: record.id().into(), agent: self.agent.clone() };
        let sent = handover::send(spare, &turn, lock).await;
        sent.inspect_err(|error| tracing::debug!(%error, "the spare did not take the turn")).is_ok()
    }

    /// Claims the place of the spare that the turn of `record` is to leave, unless there is one.
    pub(super) fn claim_spare(&self, record: &TurnRecord) -> Option<File> {
        let RecordMarker { start, launch, .. } = record.marker().ok()?;
        is_wanted(&start?, &launch).then(|| SparePlace::new(&self.home, &launch).claim().ok())?
    }

    /// The claim is also the spare's stderr, and moves into the record of the turn that it takes.
    pub(super) fn start_spare(&self, after: &TurnRecord, claim: File) {
        if let Ok(stderr) = claim.try_clone() {
            let _ = self.spawn(&["spare", after.id()], claim.into(), stderr.into());
        }
    }

    /// Starts a Codex like that of the turn `after`, and waits. `None` if no turn comes.
    pub(super) async fn wait_as_spare(&self, after: &RecordId, claim: &File) -> Option<SpareTurn> {
        let record = self.home.runners().get(after).ok()?;
        let RecordMarker { start, launch, .. } = record.marker().ok()?;
        let place = SparePlace::new(&self.home, &launch);
        let lifetime = Duration::from_millis(start?.spare_ms).min(LONGEST_WAIT);
        let mut spare = None;
        let handed = async {
            let context = ProcessContext::of(getpid()).ok()?;
            place.is_claimed_by(claim).then_some(())?;
            let spare = spare.insert(self.start_codex(&launch, &context, lifetime).await?);
            let toybox = accept(&place, claim, spare).await?;
            let pid = Pid::from_raw(toybox.peer_cred().ok()?.pid()?)?;
            (ProcessContext::of(pid).ok()? == context && spare.codex.is_running()).then_some(())?;
            handover::receive(toybox).await.ok()
        };
        let handed = Box::pin(handed).await;

        let record = handed.as_ref().and_then(|(turn, _)| self.home.runners().get(&turn.id).ok());
        if place.is_claimed_by(claim) {
            place.remove_socket();
            let path = place.claim_path();
            if record.as_ref().is_none_or(|record| record.adopt_stderr(&path).is_err()) {
                let _ = std::fs::remove_file(path);
            }
        }
        let (Some((turn, lock)), Some(record)) = (handed, record) else {
            spare?.end().await;
            return None;
        };
        let is_alike = record.marker().is_ok_and(|marker| marker.launch == launch);
        let spare = spare.filter(|spare| is_alike && record.set_process_mark(&spare.mark).is_ok());
        Some(SpareTurn { turn, lock, spare })
    }

    async fn start_codex(
        &self,
        launch: &LaunchSettings,
        context: &ProcessContext,
        lifetime: Duration,
    ) -> Option<SpareAgent> {
        let mark = RecordId::from(format!("spare-{:016x}", fastrand::u64(..)));
        let mut launch = launch.clone();
        if self.agent.is_some() {
            // The link is made when the turn comes, so a waiting spare reaches no agent.
            let link = AgentLink::of_turn(&self.home, &mark).path()?;
            launch.env.insert("SSH_AUTH_SOCK".to_owned(), link);
        }
        let host = HostConnection::on_this_machine(launch);
        let start = Box::pin(SpareAgent::start(&host, mark, &context.variables, lifetime));
        let started = tokio::time::timeout(START_LIMIT, start).await.ok()?;
        started.inspect_err(|fault| tracing::debug!(%fault, "no spare is kept")).ok()
    }
}

/// Waits for a toybox, for as long as the spare is wanted and current. Any later toybox is refused.
async fn accept(place: &SparePlace, claim: &File, spare: &SpareAgent) -> Option<UnixStream> {
    place.is_claimed_by(claim).then_some(())?;
    let listener = place.listen().ok()?;
    let mut checks = 0_u32;
    while place.is_claimed_by(claim) && spare.codex.has_time_left() {
        checks += 1;
        if checks.is_multiple_of(CHECKS_PER_READ) && !spare.codex.is_current() {
            break;
        }
        if let Ok(accepted) = tokio::time::timeout(CHECK_PERIOD, listener.accept()).await {
            return Some(accepted.ok()?.0);
        }
    }
    None
}
