//! Dispatches a call to the code that serves its method, and lists the methods for
//! `toybox.initialize`.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use strum::{EnumMessage, EnumProperty, IntoEnumIterator};

use super::ToyboxServer;
use crate::protocol::rpc::{RawJson, raw};
use crate::protocol::runner::{RunnerTarget, ToyboxFeature};
use crate::protocol::{Fault, FaultCode, PROTOCOL, ToyboxMethod};
use crate::session::builtin_method_name;

impl ToyboxServer {
    pub(super) async fn call(&self, name: &str, params: Value) -> Result<RawJson, Fault> {
        use ToyboxMethod::*;
        let unknown =
            || Fault::new(FaultCode::Unsupported, format!("Unknown toybox method: {name}"));
        let params = UnparsedParams(params);
        match builtin_method_name(name).parse().map_err(|_| unknown())? {
            ToyboxInitialize => Ok(raw(greeting())),
            ToyboxStatus => Ok(raw(self.status())),
            AppCall => reply(self.app.call(params.read()?, &self.closing).await),
            AppNotify => done(self.app.notify(params.read()?).await),
            AppRespond => done(self.app.respond(params.read()?).await),
            AppRespondError => done(self.app.respond_error(params.read()?).await),
            DeferredAcknowledge => reply(self.acknowledge_results(params.read()?).await),
            DeferredCancel => reply(self.cancel_intent(params.read()?).await),
            DeferredCollect => self.collect_results(params.read()?).await,
            DeferredCreate => reply(self.create_intent(params.read()?).await),
            DeferredList => self.list_intents(params.read()?).await,
            DeferredPrune => self.prune_results(params.read()?).await,
            DeferredRead => self.read_intent(params.read()?).await,
            DeferredReadMany => self.read_intents(params.read()?).await,
            DeferredRunDue => reply(self.run_due_intents(params.read()?).await),
            DelegationFlushResults => reply(self.flush_results(params.read()?).await),
            DelegationList => reply(self.list_delegations(params.read()?).await),
            DelegationListGroups => reply(self.list_groups().await),
            DelegationRead => reply(self.read_delegation(params.read()?).await),
            DelegationResume => reply(self.resume_delegation(params.read()?).await),
            DelegationSend => reply(self.send_delegation(params.read()?).await),
            DelegationSetPolicy => reply(self.set_policy(params.read()?).await),
            DelegationStart => reply(self.start_delegation(params.read()?).await),
            RunnerAnswer => done(self.answer_turn(params.read()?)),
            RunnerCancel => done(self.cancel_turn(params.read()?).await),
            RunnerEvents => reply(self.poll_turn(params.read()?).await),
            RunnerList => reply(self.list_turns()),
            RunnerPrune => done(self.prune_turn(params.read()?).await),
            RunnerRead => reply(self.record(&params.read::<RunnerTarget>()?.id)?.start()),
            RunnerSeal => reply(self.seal_turn(params.read()?).await),
            RunnerStart => reply(self.start_turn(params.read()?).await),
            RunnerSteer => done(self.steer_turn(params.read()?)),
            // These run JavaScript, which only codex-toys can do.
            AutomationList | AutomationRun | FunctionsCall | FunctionsDescribe | FunctionsList => {
                Err(unknown())
            }
        }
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

struct UnparsedParams(Value);

impl UnparsedParams {
    fn read<T: DeserializeOwned>(self) -> Result<T, Fault> {
        let params = if self.0.is_null() { json!({}) } else { self.0 };
        serde_json::from_value(params)
            .map_err(|error| Fault::new(FaultCode::BadRequest, format!("invalid params: {error}")))
    }
}

fn greeting() -> Value {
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
            "features": ToyboxFeature::ALL,
            "toyboxMethods": advertised().map(|method| method.to_string()).collect::<Vec<_>>(),
            "toyboxMethodMetadata": advertised().map(describe).collect::<Vec<_>>(),
        },
    })
}

fn reply(result: Result<impl Serialize, Fault>) -> Result<RawJson, Fault> {
    result.map(raw)
}

fn done(result: Result<(), Fault>) -> Result<RawJson, Fault> {
    result.map(|()| raw(json!({"ok": true})))
}
