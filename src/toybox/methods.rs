//! Dispatches each call to its method's code, and lists the methods for `toybox.initialize`.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use strum::{EnumMessage, EnumProperty, IntoEnumIterator};

use super::ToyboxServer;
use crate::protocol::rpc::{RawJson, raw};
use crate::protocol::runner::{RunnerTarget, ToyboxFeature};
use crate::protocol::{Fault, FaultCode, PROTOCOL, ToyboxMethod};
use crate::session::builtin_method_name;
use crate::workspace::{DiffRequest, PruneRequest};

impl ToyboxServer {
    pub(super) async fn call(&self, name: &str, params: RawJson) -> Result<RawJson, Fault> {
        use ToyboxMethod::*;
        let unknown =
            || Fault::new(FaultCode::Unsupported, format!("Unknown toybox method: {name}"));
        match builtin_method_name(name).parse().map_err(|_| unknown())? {
            ToyboxInitialize => Ok(raw(greeting())),
            ToyboxStatus => Ok(raw(self.status())),
            AppCall => self.app.call(parse(params)?, &self.closing).await.map(raw),
            AppNotify => done(self.app.notify(parse(params)?).await),
            AppRespond => done(self.app.respond(parse(params)?).await),
            AppRespondError => done(self.app.respond_error(parse(params)?).await),
            DeferredAcknowledge => self.acknowledge_results(parse(params)?).await.map(raw),
            DeferredCancel => self.cancel_intent(parse(params)?).await.map(raw),
            DeferredCollect => self.collect_results(parse(params)?).await,
            DeferredCreate => self.create_intent(parse(params)?).await.map(raw),
            ScheduleAdd => self.add_schedule(parse(params)?).await.map(raw),
            ScheduleList => self.list_schedules().await.map(raw),
            ScheduleRemove => self.remove_schedule(parse(params)?).await.map(raw),
            DeferredList => self.list_intents(parse(params)?).await,
            DeferredPrune => self.prune_results(parse(params)?).await,
            DeferredRead => self.read_intent(parse(params)?).await,
            DeferredReadMany => self.read_intents(parse(params)?).await,
            DeferredRunDue => self.run_due_intents(parse(params)?).await.map(raw),
            DeferredVisit => Box::pin(self.visit_queue(parse(params)?)).await.map(raw),
            DelegationFlushResults => self.flush_results(parse(params)?).await.map(raw),
            DelegationList => self.list_delegations(parse(params)?).await.map(raw),
            DelegationListGroups => self.list_groups().await.map(raw),
            DelegationRead => self.read_delegation(parse(params)?).await.map(raw),
            DelegationResume => self.resume_delegation(parse(params)?).await.map(raw),
            DelegationSend => self.send_delegation(parse(params)?).await.map(raw),
            DelegationSetPolicy => self.set_policy(parse(params)?).await.map(raw),
            DelegationStart => self.start_delegation(parse(params)?).await.map(raw),
            RunnerAnswer => done(self.answer_turn(parse(params)?)),
            RunnerCancel => done(self.cancel_turn(parse(params)?).await),
            RunnerDiff => {
                Box::pin(parse::<DiffRequest>(params)?.serve(&self.app.connection)).await.map(raw)
            }
            RunnerEvents => self.poll_turn(parse(params)?).await.map(raw),
            RunnerList => self.list_turns_and_due_tasks(parse(params)?).await.map(raw),
            RunnerPrune => done(self.prune_turn(parse(params)?).await),
            RunnerRead => self.record(&parse::<RunnerTarget>(params)?.id)?.start().map(raw),
            RunnerRemoveTask => {
                let _one_at_a_time = self.task_removal.lock().await;
                done(parse::<PruneRequest>(params)?.run(&self.app.connection).await)
            }
            RunnerSeal => self.seal_turn(parse(params)?).await.map(raw),
            RunnerStart => self.start_turn(parse(params)?).await.map(raw),
            RunnerSteer => done(self.steer_turn(parse(params)?)),
            RunnerWithdraw => done(self.withdraw_turn(parse(params)?).await),
            ActionsCleanup => self.clean_up_home(parse(params)?).await.map(raw),
            ActionsPrepareAuth => self.prepare_login(parse(params)?).map(raw),
            AutomationList => self.list_automations(parse(params)?).await.map(raw),
            AutomationRun => self.run_automation(parse(params)?).await.map(raw),
            FunctionsCall => self.call_function(parse(params)?).await.map(raw),
            FunctionsDescribe => self.describe_function(parse(params)?).await.map(raw),
            FunctionsList => self.list_functions().await.map(raw),
            MemoriesTransplant => self.transplant_memories(parse(params)?).await.map(raw),
            PackAdd => self.add_pack(parse(params)?).await.map(raw),
            PackDoctor => self.diagnose_packs(parse(params)?).await.map(raw),
            PackList => self.list_packs(parse(params)?).map(raw),
            ThreadsHistory => self.thread_history(parse(params)?).await.map(raw),
            ThreadsInspect => self.inspect_thread(parse(params)?).await.map(raw),
            ThreadsInstallRollout => self.install_rollout(parse(params)?).await.map(raw),
            ThreadsOpen => self.reopen_thread(parse(params)?).await.map(raw),
            ThreadsReceive => self.receive_thread(parse(params)?).await.map(raw),
            ThreadsTransplant => self.transplant_thread(parse(params)?).await.map(raw),
            WorkspaceDoctor => self.diagnose_workspace(parse(params)?).await.map(raw),
            WorkspaceInitActions => self.init_actions(parse(params)?).map(raw),
            WorkspaceRun => self.run_workspace_task(parse(params)?).await.map(raw),
            WorkspaceStop => {
                self.task_stop.cancel();
                done(Ok(()))
            }
            WorkspaceTick => self.tick_workspace(parse(params)?).await.map(raw),
        }
    }

    /// Calls one of our own methods as a client would, for a script or a task.
    pub(super) async fn call_self<T: DeserializeOwned>(
        &self,
        method: impl AsRef<str>,
        params: impl Serialize,
    ) -> Result<T, Fault> {
        let reply = Box::pin(self.call(method.as_ref(), raw(params))).await?;
        crate::session::parse_raw_reply(method.as_ref(), Some(reply))
    }

    fn status(&self) -> Value {
        let launch = &self.config.launch;
        json!({
            "ok": true,
            "cwd": launch.cwd,
            "pid": std::process::id(),
            "version": env!("CARGO_PKG_VERSION"),
            "codexCommand": launch.codex_command,
            "codexArgs": launch.codex_args,
        })
    }
}

fn parse<T: DeserializeOwned>(params: RawJson) -> Result<T, Fault> {
    let invalid = |error| Fault::new(FaultCode::BadRequest, format!("invalid params: {error}"));
    let text = Box::<str>::from(params);
    serde_json::from_str(if &*text == "null" { "{}" } else { &text }).map_err(invalid)
}

pub(super) fn greeting() -> Value {
    let advertised = || ToyboxMethod::iter().filter(|method| method.get_str("effects").is_some());
    let describe = |method: ToyboxMethod| {
        json!({
            "name": method.as_ref(),
            "description": method.get_documentation(),
            "sideEffects": method.get_str("effects"),
            "category": method.as_ref().split('.').next(),
        })
    };
    json!({
        "ok": true,
        "serverInfo": {"name": "codex-fleet", "version": env!("CARGO_PKG_VERSION"), "protocol": PROTOCOL},
        "capabilities": {
            "appPassThrough": true,
            "features": <ToyboxFeature as strum::VariantArray>::VARIANTS,
            "toyboxMethods": advertised().map(|method| method.to_string()).collect::<Vec<_>>(),
            "toyboxMethodMetadata": advertised().map(describe).collect::<Vec<_>>(),
        },
    })
}

fn done(result: Result<(), Fault>) -> Result<RawJson, Fault> {
    result.map(|()| raw(json!({"ok": true})))
}
