//! Runs each workspace's functions, automations and tasks, and the commands for Actions. The work
//! is the toybox's; a reply that lists failures fails its host, and is still the result.

use std::pin::pin;
use std::time::Duration;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::{CALL_TIMEOUT, Fleet, FleetLimits, FleetReport, HostResult, TURN_TIMEOUT, WorkContext};
use crate::inventory::Host;
use crate::ops::deferred::{RunDraft, ScheduleDraft, outcome};
use crate::ops::fetch::ToyboxSummary;
use crate::protocol::deferred::{Recurrence, RunLimits};
use crate::protocol::rpc::CallParams;
use crate::protocol::scripts::{AutomationParams, FunctionCall};
use crate::protocol::tasks::{
    TICK_TARGET, TaskParams, TasksReply, WorkspaceCall, WorkspaceDiagnosis,
};
use crate::protocol::{
    Fault, FaultCode, JsonText, Outcome, ToyboxChoice, ToyboxKind, ToyboxMethod, TurnOptions, hint,
};
use crate::session::LaunchFolder;
use crate::transport::HostRoute;

/// The longest delay that Node's timers allow, and so the longest timeout that codex-toys takes.
const NODE_TIMER_LIMIT: Duration = Duration::from_millis(i32::MAX as u64);

#[derive(Clone, Serialize)]
pub struct DoctorResult {
    #[serde(flatten)]
    pub workspace: WorkspaceDiagnosis,
    toybox: ToyboxSummary,
}

impl HostResult for DoctorResult {}
impl HostResult for JsonText {}
impl HostResult for TasksReply {}

/// The member of a script's reply that fails its host.
#[derive(Default, Deserialize)]
struct UnreadableScripts {
    unreadable: Vec<Fault>,
}

impl Fleet {
    /// Calls a method of `functions.*`, or `automation.list`.
    pub async fn call_scripts(
        &self,
        hosts: &[Host],
        method: ToyboxMethod,
        call: Option<FunctionCall>,
    ) -> FleetReport<JsonText> {
        let params = match call {
            Some(FunctionCall { name, params }) => {
                CallParams::of(FunctionCall { name, params: None }).with("params", params.as_ref())
            }
            None => CallParams::of(serde_json::json!({})),
        };
        self.each_host(hosts, CALL_TIMEOUT, |context| call_script(context, method, params.clone()))
            .await
    }

    /// The fleet's time limit is the script's, and each host gives its turns their defaults.
    pub async fn run_automation(
        &self,
        hosts: &[Host],
        params: AutomationParams,
    ) -> FleetReport<JsonText> {
        let limit = self.limits.timeout_or(TURN_TIMEOUT).unwrap_or(Duration::MAX);
        let run = |context: WorkContext| {
            let mut params = params.clone();
            params.timeout_ms = Some(limit.min(NODE_TIMER_LIMIT).as_millis() as u64);
            params.slots = Some(context.host.slots);
            params.options = params.options.or(&context.host.turn);
            let event = params.event.take();
            let params = CallParams::of(params).with("event", event.as_ref());
            call_script(context, ToyboxMethod::AutomationRun, params)
        };
        self.each_host(hosts, TURN_TIMEOUT, run).await
    }

    pub async fn diagnose_workspaces(
        &self,
        hosts: &[Host],
        call: WorkspaceCall<()>,
    ) -> FleetReport<DoctorResult> {
        let diagnose = async move |WorkContext { connection, .. }: WorkContext| {
            let session = connection.shared_session().await?;
            let workspace: WorkspaceDiagnosis =
                session.call(ToyboxMethod::WorkspaceDoctor, call).await?;
            let errors = workspace.errors.iter().map(|it| Fault::new(FaultCode::BadRequest, it));
            let toybox = ToyboxSummary::new(&connection, Some(&session));
            Ok(outcome(errors.collect(), DoctorResult { workspace, toybox }))
        };
        let hosts: Vec<_> = hosts.iter().map(for_files_only).collect();
        self.each_host(&hosts, CALL_TIMEOUT, |context| diagnose.clone()(context)).await
    }

    /// Calls a method of the built-in toybox that works on files and never starts Codex.
    pub async fn change_workspaces(
        &self,
        hosts: &[Host],
        method: ToyboxMethod,
        call: WorkspaceCall<impl Serialize>,
    ) -> FleetReport<JsonText> {
        let params = CallParams::of(call);
        let hosts: Vec<_> = hosts.iter().map(for_files_only).collect();
        self.each_host(&hosts, CALL_TIMEOUT, |context| call_script(context, method, params.clone()))
            .await
    }

    /// Runs the task that `call` names, or else a tick. The fleet's time limit applies to each task.
    /// Cancellation stops the tasks, and the hosts still report how each has ended.
    pub async fn run_tasks(
        &self,
        hosts: &[Host],
        mut call: WorkspaceCall<TaskParams>,
    ) -> FleetReport<TasksReply> {
        let cancel = self.cancel.clone();
        let limit = self.limits.timeout_or(TURN_TIMEOUT);
        let run = move |WorkContext { host, connection, .. }: WorkContext| async move {
            let settings = &mut call.params.settings;
            settings.limits = RunLimits::new(host.slots, limit);
            settings.options = settings.options.clone().or(&host.turn);
            let method = match call.params.task_id {
                Some(_) => ToyboxMethod::WorkspaceRun,
                None => ToyboxMethod::WorkspaceTick,
            };
            let interrupted = || Fault::new(FaultCode::NotStarted, "interrupted before it started");
            let session =
                cancel.run_until_cancelled(connection.open_session(&LaunchFolder::Workspace));
            let session = session.await.ok_or_else(interrupted)??;
            let mut running = pin!(session.call::<TasksReply>(method, call));
            let reply = tokio::select! {
                biased;
                reply = &mut running => reply,
                () = cancel.cancelled() => {
                    tokio::join!(running, session.call::<Value>(ToyboxMethod::WorkspaceStop, ())).0
                }
            };
            let reply = reply.map_err(|fault| match fault.code {
                FaultCode::LinkLost | FaultCode::ProcessEnded => {
                    let hint = hint!["the host goes on; ", DeferredCollect, " brings the results"];
                    Fault { code: FaultCode::LinkLost, ..fault }.hint(hint)
                }
                _ => fault,
            })?;
            Ok(outcome(reply.failures.clone(), reply))
        };
        let limits = FleetLimits { timeout: None, ..self.limits.clone() };
        let fleet = Self { limits, cancel: CancellationToken::new(), ..self.clone() };
        let hosts: Vec<_> = hosts.iter().map(with_own_toybox).collect();
        fleet.each_host(&hosts, None, |context| run.clone()(context)).await
    }
}

/// The schedule `workspace`, by which a host's timer ticks its workspace now and then every minute.
pub fn tick_schedule(options: TurnOptions) -> Result<ScheduleDraft, Fault> {
    let mut target = serde_json::json!(options);
    target["kind"] = TICK_TARGET.into();
    let times = Recurrence::cron("* * * * *", TimeZone::UTC)?;
    let mut draft =
        ScheduleDraft::new("workspace".to_owned(), times, RunDraft::of_target(target)?)?;
    draft.replace = true;
    draft.run_now_as = Some(Timestamp::now());
    Ok(draft)
}

/// The session is not shared, so dropping the call closes it, which stops the script.
async fn call_script(
    context: WorkContext,
    method: ToyboxMethod,
    params: CallParams,
) -> Result<Outcome<JsonText>, Fault> {
    let session = context.connection.open_session(&LaunchFolder::Workspace).await?;
    let reply: JsonText = session.call_with(method, params).await?;
    Ok(outcome(reply.parse::<UnreadableScripts>().unwrap_or_default().unreadable, reply))
}

/// On this machine, we are our own toybox even if codex-toys is installed, which has no such methods.
pub fn with_own_toybox(host: &Host) -> Host {
    let mut host = host.clone();
    if host.route == HostRoute::Local && host.launch.toybox == ToyboxChoice::Auto {
        host.launch.toybox = ToyboxChoice::Only(ToyboxKind::Builtin);
    }
    host
}

/// As [`with_own_toybox`], and this machine need not have Codex, which a toybox otherwise requires.
pub(super) fn for_files_only(host: &Host) -> Host {
    let mut host = with_own_toybox(host);
    if host.route == HostRoute::Local {
        host.launch.codex_command = Some("false".to_owned());
    }
    host
}
