//! Sends one planned turn: to a runner, or over our own connection where the host has none.

use std::sync::atomic::Ordering;

use jiff::Timestamp;
use tracing::Instrument;

use super::keeper::{self, Patience};
use super::task::Task;
use super::{Until, plan_limit};
use crate::fleet::run::Done;
use crate::inventory::Host;
use crate::journal::{Placement, Plan, Stage, Turn};
use crate::protocol::runner::{Feature, Id, Origin, Start, Started};
use crate::protocol::{Code, Fault, Handling, Launch, Outcome, Status, digest, hint};
use crate::session::Session;
use crate::turn::{self, LONGEST_PAUSE, Marker, RecordWriter};

/// A host that has sealed this many ids in a row is believed.
const MAX_SEALED: u32 = 100;

impl Task {
    pub async fn start_or_follow(&mut self) -> Done {
        let (cancel, until) = (self.lease(), self.shared.until);
        let is_to_start = self.is_ours_to_start();
        if is_to_start && let Some(barred) = self.barred() {
            self.fail_unsent(barred).await;
            return self.done();
        }
        if is_to_start
            && let Some(Some(reset)) = cancel.run_until_cancelled(self.plan_limit_reset()).await
        {
            let outcome = plan_limit::held_back(reset);
            // The scheduler would wait for a reset that is near, and this command must not wait.
            if until != Until::Now || reset > Timestamp::now() + LONGEST_PAUSE {
                return outcome.into();
            }
            self.fail_unsent(outcome.error.expect("it has a fault")).await;
            return self.done();
        }
        let work = async {
            if is_to_start {
                self.start().await;
            }
            let has_news =
                is_to_start && (until == Until::Now || !self.turn.outcome.status.is_live());
            if !has_news || self.is_claimed_elsewhere() {
                self.follow(until).await;
            }
        };
        if cancel.run_until_cancelled(Box::pin(work)).await.is_none() {
            self.leave(is_to_start).await;
        }
        self.done()
    }

    async fn plan_limit_reset(&self) -> Option<Timestamp> {
        let shared = &self.shared;
        shared.plan_limits.reset_time(&shared.journal, &shared.job.id, &self.visit).await
    }

    /// The command has been interrupted. It stops only a turn that it began and was waiting for.
    async fn leave(&mut self, was_to_start: bool) {
        let waits = self.shared.until != Until::Now;
        if was_to_start && self.turn.is_planned() {
            self.fail_unsent(Fault::new(Code::NotStarted, "not started: interrupted")).await;
        } else if self.is_ours && waits && !self.is_left_to_its_runner() {
            Box::pin(self.stop()).await;
        } else if was_to_start && self.turn.plan.stage == Stage::Sent {
            let message = "interrupted before the host had answered";
            self.lose_sight(Fault::new(Code::LinkLost, message)).await;
        }
    }

    /// Another controller has claimed the turn, so only Codex can say how it ended.
    fn is_claimed_elsewhere(&self) -> bool {
        self.turn.plan.stage == Stage::Supervised && self.turn.outcome.status == Status::Unknown
    }

    /// Why nothing new may start on the host.
    fn barred(&mut self) -> Option<Fault> {
        self.visit
            .barred
            .take()
            .or_else(|| self.shared.unusable.get(&self.visit.host.name).cloned())
            .or_else(|| self.shared.listed.as_ref()?.revocation(&self.visit.host))
    }

    async fn start(&mut self) {
        match self.try_start().await {
            Ok(()) => {}
            Err(fault) if self.turn.plan.stage == Stage::Planned => self.fail_unsent(fault).await,
            Err(fault) if fault.code == Code::LinkLost => self.lose_sight(fault).await,
            Err(fault) if fault.code.is_unfit_host() => {
                self.note(Outcome::unsent(fault), None).await
            }
            Err(fault) => self.note(fault.into(), None).await,
        }
    }

    async fn fail_unsent(&mut self, fault: Fault) {
        let ending = async {
            self.take_back().await?;
            match self.turn.is_planned() {
                true => self.drop_plan(fault.clone()).await,
                false => Ok(()),
            }
        };
        if ending.await.is_err() {
            self.turn.outcome = fault.into();
        }
    }

    /// A task that one host has failed before its prompt was sent comes to the next as it was first planned.
    async fn take_back(&mut self) -> Result<(), Fault> {
        if self.turn.plan.placement != Placement::Pinned {
            let journal = &self.shared.journal;
            let job = &self.shared.job.id;
            let plan = Plan { host: self.visit.host.name.clone(), ..self.turn.plan.clone() };
            self.turn = journal.latest_turn(job, &self.turn).await?;
            let has_moved = self.turn.plan.owner == plan.owner && self.turn.outcome.never_started();
            if has_moved && self.turn.plan.stage == Stage::Planned {
                self.turn.outcome = Status::Queued.into();
                self.turn.plan = plan;
            } else if has_moved {
                // The failed try keeps its row, so that `job prune` finds what it left on its host.
                let retry = self.turn.plan.retry + 1;
                let next = Turn::new(self.turn.position, Plan { retry, ..plan });
                journal.follow_up(job, &mut [(&self.turn, next)], None).await?;
                self.turn = journal.latest_turn(job, &self.turn).await?;
            }
        }
        if self.turn.is_planned() {
            self.turn.plan.host = self.visit.host.name.clone();
        }
        Ok(())
    }

    async fn try_start(&mut self) -> Result<(), Fault> {
        self.take_back().await?;
        self.visit.site.launch().check_codex_args()?;
        let toybox = self.visit.site.builtin().await?;
        if let Some(toybox) = &toybox {
            self.check_toybox(toybox).await?;
        }
        let has_runners = toybox.is_some();
        if has_runners {
            // A runner would find this out only after the command has returned.
            let options = &self.turn.plan.spec.options;
            Box::pin(crate::codex::check_options(&self.visit.site, options)).await?;
        }
        if !has_runners && self.shared.until == Until::Now {
            if self.turn.plan.spec.thread.delegate().is_some() {
                // Where --wait would not help, it is not offered.
                self.visit.site.session().await?.require("delegation.start")?;
            }
            return Err(no_runners());
        }
        if self.turn.plan.spec.prompt.is_empty() {
            // The turn was found on its host, which still has the prompt.
            let (session, id) = (self.visit.site.session().await?, Id { id: self.id().to_owned() });
            self.turn.plan.spec.prompt =
                session.call::<Start>("runner.read", id).await?.spec.prompt;
        }
        let last_retry = self.turn.plan.retry.saturating_add(MAX_SEALED);
        while self.is_ours_to_start() {
            if !self.send(if has_runners { Stage::Sent } else { Stage::Supervised }).await? {
                break;
            }
            if !has_runners {
                return self.supervise().await;
            }
            let Started { existed, outcome } = self.start_runner().await?;
            if existed && self.is_earlier_try(&outcome) && self.turn.plan.retry < last_retry {
                // An earlier try was sealed, so that it could never start late. This one needs a new id.
                self.turn.plan.retry += 1;
                self.turn.plan.stage = Stage::Planned;
                continue;
            }
            // Only a request that is repeated can find somebody else's runner.
            self.is_ours = !(existed && self.shared.job.repeatable);
            self.mark_taken();
            self.note(outcome, None).await;
        }
        Ok(())
    }

    /// Refuses a turn that the toybox would not run as asked, and warns of one that it could misjudge.
    async fn check_toybox(&self, toybox: &Session) -> Result<(), Fault> {
        toybox.require_features(&self.spec()?)?;
        if !toybox.has_feature(Feature::ScriptedTools)
            && !self.shared.has_warned_of_old_toybox.swap(true, Ordering::Relaxed)
        {
            let message = "the host's toybox is from an earlier release, and can report a turn as ok though its edits failed";
            let hint = hint!["run ", Install, " on these hosts, since others may have it too"];
            self.visit.warn(Fault::new(Code::NotReady, message).hint(hint)).await;
        }
        Ok(())
    }

    /// Whether a record that was there already is that of an earlier try which never started. Unless the
    /// request can be repeated, one that failed is this command's own, found again after a lost link.
    fn is_earlier_try(&self, outcome: &Outcome) -> bool {
        outcome.status.is_unstarted() || (self.shared.job.repeatable && outcome.never_started())
    }

    /// Names the turn and journals that it may start. `false` if another command has got to it first.
    async fn send(&mut self, stage: Stage) -> Result<bool, Fault> {
        self.spec()?;
        let mut turn = self.turn.clone();
        let plan = &mut turn.plan;
        let task = plan.task.as_deref().unwrap_or_default();
        // A reply, and a rerun in a shared checkout, go on with the changes of an earlier turn.
        let checkout_id = &plan.spec.workspace.checkout_id;
        let has_own_changes = checkout_id.is_empty() || *checkout_id == plan.spec.id;
        plan.spec.id = digest(&[
            &self.shared.job.request_id,
            &plan.round,
            plan.host.as_str(),
            task,
            &plan.retry.to_string(),
        ]);
        if has_own_changes {
            plan.spec.workspace.checkout_id = plan.spec.id.clone();
        }
        plan.stage = stage;
        let host =
            Host { launch: self.visit.site.settled_launch(), ..Host::clone(&self.visit.host) };
        let is_sent = self.shared.journal.send(&self.shared.job.id, &mut turn, &host).await?;
        match is_sent {
            true => self.turn = turn,
            false => self.shared.journal.reload(&mut self.turn).await?,
        }
        Ok(is_sent)
    }

    async fn start_runner(&mut self) -> Result<Started, Fault> {
        let (job, plan) = (&self.shared.job, &self.turn.plan);
        let origin = Origin {
            job: job.id.clone(),
            request_id: job.request_id.clone(),
            title: job.title.clone(),
            host: plan.host.to_string(),
            task: plan.task.clone(),
            round: plan.round.clone(),
            retry: plan.retry,
            batch: plan.owner.clone().filter(|_| self.shared.until == Until::Now),
        };
        let start =
            Start { spec: self.spec()?, slots: self.visit.host.slots, origin: Some(origin) };
        let patience =
            if self.shared.until == Until::Now { Patience::Short } else { Patience::Long };
        self.is_ours = true;
        match keeper::call(&self.visit, "runner.start", &start, Patience::None).await {
            Err(fault) if fault.code == Code::LinkLost => {}
            started => return started,
        }
        // The first call may still be on its way, so from here on no refusal proves that nothing starts.
        match keeper::call(&self.visit, "runner.start", &start, patience).await {
            Err(fault) if fault.code == Code::StateUnwritable => {
                Err(Fault { code: Code::LinkLost, ..fault })
            }
            started => started,
        }
    }

    async fn supervise(&mut self) -> Result<(), Fault> {
        let mut spec = self.spec()?;
        let claimed = if self.shared.job.repeatable { self.claim(&spec).await } else { Ok(None) };
        if claimed.as_ref().is_err_and(|fault| fault.code == Code::StateUnwritable) {
            // No claim was made, so a retry must use the same id, as another controller would.
            self.turn.plan.stage = Stage::Planned;
            return self.drop_plan(claimed.expect_err("it is an error")).await;
        }
        if let Some(known) = claimed? {
            let fault = Fault::new(Code::LinkLost, "another controller has started this turn");
            self.note(Outcome::from(fault).with_result(known), None).await;
            return Ok(());
        }
        // This command would leave at a request, and the turn cannot outlive it.
        if self.shared.until == Until::Input {
            spec.limits.handling = Handling::Decline;
        }
        let record = self.shared.records().get(&spec.id)?;
        record.remove()?;
        let taken = || Fault::new(Code::Internal, "two commands hold one turn");
        let lock = record.create(Marker::new(None, Launch::default()))?.ok_or_else(taken)?;
        let mut writer = RecordWriter::new(record, lock);
        (self.held, self.is_ours) = (Some(writer.record().clone()), true);
        let site = self.visit.site.clone();
        let running = async move {
            let outcome = turn::run(&site, &spec, &mut writer).await;
            writer.finish(outcome);
        };
        tokio::spawn(running.in_current_span());
        Ok(())
    }
}

pub(super) fn no_runners() -> Fault {
    Fault::new(
        Code::Unsupported,
        "a turn here cannot outlive this command: the host has no built-in toybox",
    )
    .hint(hint!["add --wait, or run ", Install, " on these hosts"])
}
