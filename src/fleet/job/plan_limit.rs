//! Keeps a command from sending tasks into a plan's limit that an earlier turn of the job has met.
//! It receives a host, and returns the time until which that host must get no task.

use std::collections::HashMap;

use jiff::Timestamp;
use tokio::sync::OnceCell;

use crate::codex::readiness::{CheckFinding, ReadinessChecks};
use crate::fleet::{CALL_TIMEOUT, WorkContext};
use crate::inventory::{Host, HostName};
use crate::journal::Journal;
use crate::protocol::{Fault, FaultCode, JobId, Outcome, TurnResult, UsageLimit, hint};
use crate::text::format_utc;

/// When each host's limit resets. A command looks that up once, before its first task for the host.
pub(super) struct KnownPlanLimits(HashMap<HostName, OnceCell<Option<Timestamp>>>);

impl KnownPlanLimits {
    pub fn for_hosts(hosts: &[Host]) -> Self {
        Self(hosts.iter().map(|host| (host.name.clone(), OnceCell::new())).collect())
    }

    /// When the host's limit resets, if the limit is still in force.
    pub async fn reset_time(
        &self,
        journal: &Journal,
        job: &JobId,
        context: &WorkContext,
    ) -> Option<Timestamp> {
        let look_up = || async {
            let reset = journal.plan_limit_reset(job, &context.host.name).await.ok()??;
            let is_in_force =
                reset > Timestamp::now() && !Box::pin(account_has_room(context)).await;
            tracing::debug!(%reset, is_in_force, "an earlier turn of the job met the plan's limit");
            is_in_force.then_some(reset)
        };
        let reset = *self.0.get(&context.host.name)?.get_or_init(look_up).await;
        reset.filter(|reset| *reset > Timestamp::now())
    }
}

/// The outcome of a task that is not sent because of a limit that lasts until `reset`.
pub(super) fn held_back(reset: Timestamp) -> Outcome {
    let time = format_utc(reset);
    let message =
        format!("not started: the host's account has used up its limit, which resets at {time}");
    let fault = Fault::new(FaultCode::NotStarted, message)
        .hint(hint![JobRetry, " starts it after that; with --rerun it tries at once"]);
    let usage_limit = Some(UsageLimit { resets_at: Some(reset) });
    Outcome::failed(fault, TurnResult { usage_limit, ..TurnResult::default() })
}

/// Whether the account says that it can run turns again, as after a purchase of credits.
async fn account_has_room(context: &WorkContext) -> bool {
    let ask = async {
        let session = context.connection.shared_session().await.ok()?;
        let checks = ReadinessChecks::read(&context.connection, &session, &context.host.turn).await;
        checks.ok()?.usage_limit().await
    };
    match crate::clock::timeout(CALL_TIMEOUT.unwrap_or_default(), ask).await {
        Ok(Some(CheckFinding::Fine(_))) => true,
        // The limit is used up, and the account has credits.
        Ok(Some(CheckFinding::Warning(fault))) => fault.code == FaultCode::RateLimited,
        _ => false,
    }
}
