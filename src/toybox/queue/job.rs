//! Makes the turn of a scheduled run a job: builds its spec from the intent's target, which is in
//! codex-toys' format, and from the options that only the timer's own copy has.

use jiff::Timestamp;
use serde_json::json;

use super::store::ScheduledRun;
use crate::journal::Job;
use crate::protocol::deferred::{DeferredJob, OPTIONS_KEY, turn_target};
use crate::protocol::runner::{RunnerStart, RunnerSummary, TurnOrigin};
use crate::protocol::{ApprovalHandling, Fault, FaultCode, LaunchSettings, digest};
use crate::turn::RecordMarker;

/// Why an intent with [`OPTIONS_KEY`] cannot run from its file.
pub(super) const LACKS_OPTIONS: &str =
    "it has options that are kept only by the machine and account that queued it";

/// The origin of a turn that the host starts by itself, by which any controller finds its job.
pub fn origin_of(job: DeferredJob) -> TurnOrigin {
    let DeferredJob { request_id, title, host, task, contest, .. } = job;
    TurnOrigin {
        job: Job::id_for(&request_id),
        turn_request_id: request_id.clone(),
        request_id,
        title,
        host,
        task,
        retry: 0,
        batch: None,
        contest,
    }
}

impl ScheduledRun {
    /// The marker of the turn's record. `None` if the target is not a turn.
    pub fn turn_marker(&self) -> Result<Option<RecordMarker>, Fault> {
        let turn = self.turn_start()?;
        Ok(turn.map(|(start, launch)| RecordMarker::new(Some(start), launch)))
    }

    /// The turn as `runner.list` will give it, for a controller that follows it from now on.
    pub fn summary(&self) -> Option<RunnerSummary> {
        let (RunnerStart { spec, origin, .. }, _) = self.turn_start().ok()??;
        Some(RunnerSummary { origin: origin?, spec, created_at: Timestamp::now() })
    }

    /// The job that a controller gave, or else one that is named after the intent.
    pub fn origin(&self) -> TurnOrigin {
        origin_of(self.job.clone().unwrap_or_else(|| {
            let key = digest(&[&self.name(), self.replaces().unwrap_or_default()]);
            DeferredJob::new(&self.intent.id, &key, &self.intent.title())
        }))
    }

    fn turn_start(&self) -> Result<Option<(RunnerStart, LaunchSettings)>, Fault> {
        let Some(turn) = turn_target(&self.intent.target)? else { return Ok(None) };
        // The timer of release 0.1.0 drops the job when it rewrites a scheduled run.
        if self.job.is_none() && self.intent.source(OPTIONS_KEY).is_some() {
            return Err(Fault::new(FaultCode::NotStarted, format!("not started: {LACKS_OPTIONS}")));
        }
        let mut launch = self.launch.clone();
        if let Some(tier) = &turn.service_tier {
            launch.codex_args.extend(["-c".to_owned(), format!("service_tier={}", json!(tier))]);
        }
        let mut spec = turn.joined_with(self.job.clone().unwrap_or_default().spec);
        spec.id = self.attempt().into();
        spec.workspace.checkout_id = self.attempt().into();
        spec.limits.timeout_ms = Some(self.limits.timeout_ms).filter(|limit| *limit > 0);
        spec.limits.approval_handling = ApprovalHandling::Decline;
        spec.limits.confined = self.is_confined;
        let start = RunnerStart {
            spec,
            slots: self.limits.slots,
            origin: Some(self.origin()),
            spare_ms: 0,
        };
        Ok(Some((start, launch)))
    }
}
