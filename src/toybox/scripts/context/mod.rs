//! Serves the calls that an automation makes through its `context`: `app`, `workspace`, `turn` and
//! `delegate`. It receives each call's arguments as the script gave them.

mod delegations;
mod turns;

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::node::{ScriptCall, within};
use crate::protocol::rpc::{RawJson, raw};
use crate::protocol::scripts::AutomationVia;
use crate::protocol::{Fault, FaultCode, ToyboxMethod, TurnOptions, hint};
use crate::text::pluralize;
use crate::toybox::{ToyboxConfig, ToyboxServer};
use crate::turn::TurnRecord;

/// How often a wait reads a record. That is cheap, so a script's `pollIntervalMs` is ignored.
const POLL: Duration = Duration::from_millis(100);

/// The functions of a script's `context`.
#[derive(Clone, Copy, strum::EnumString, strum::VariantNames)]
pub(super) enum ContextCall {
    #[strum(serialize = "app.call")]
    App,
    #[strum(serialize = "workspace.call")]
    Workspace,
    #[strum(serialize = "turn.start")]
    TurnStart,
    #[strum(serialize = "turn.read")]
    TurnRead,
    #[strum(serialize = "turn.wait")]
    TurnWait,
    #[strum(serialize = "turn.waitAll")]
    TurnWaitAll,
    #[strum(serialize = "delegate.list")]
    DelegateList,
    #[strum(serialize = "delegate.start")]
    DelegateStart,
    #[strum(serialize = "delegate.send")]
    DelegateSend,
    #[strum(serialize = "delegate.read")]
    DelegateRead,
    #[strum(serialize = "delegate.wait")]
    DelegateWait,
}

/// What a turn gets from the automation's run, unless the script gives its own value.
pub(super) struct TurnDefaults {
    pub automation: String,
    pub prompt: Option<String>,
    pub cwd: PathBuf,
    pub skills: Vec<String>,
    pub options: TurnOptions,
    pub slots: usize,
}

pub(super) struct ScriptHost {
    server: ToyboxServer,
    via: AutomationVia,
    defaults: TurnDefaults,
    /// The runners of the turns that the script has started.
    started: RefCell<Vec<TurnRecord>>,
    /// The ids of delegations, by the `id` that the script started them with.
    delegation_ids: RefCell<HashMap<String, String>>,
}

/// The argument of `turn.start` and of `delegate.start`.
#[serde_with::skip_serializing_none]
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StartArgument {
    id: Option<String>,
    prompt: Option<String>,
    thread_id: Option<String>,
    cwd: Option<String>,
    service_tier: Option<String>,
    output_schema: Option<Value>,
    skills: Option<Vec<String>>,
    #[serde(flatten)]
    options: TurnOptions,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct WaitOptions {
    timeout_ms: Option<f64>,
    throw_on_failure: Option<bool>,
}

impl ScriptHost {
    pub fn new(config: &ToyboxConfig, via: AutomationVia, defaults: TurnDefaults) -> Self {
        let server = ToyboxServer::without_client(config.clone());
        Self {
            server,
            via,
            defaults,
            started: RefCell::default(),
            delegation_ids: RefCell::default(),
        }
    }

    pub async fn answer(&self, call: ScriptCall) -> (u64, Result<RawJson, Fault>) {
        let explain = |fault: Fault| Fault { message: format!("{}: {fault}", call.name), ..fault };
        (call.id, Box::pin(self.dispatch(&call)).await.map_err(explain))
    }

    /// Makes every call that waits for a turn return. The turns go on.
    pub fn stop_waiting(&self) {
        self.server.closing.cancel();
    }

    /// Ends the script's own Codex. Returns a sentence on the turns that go on, if there are any.
    pub async fn close(&self) -> String {
        self.server.app.close().await;
        let is_live = |runner: &&TurnRecord| runner.outcome().is_ok_and(|now| now.status.is_live());
        match self.started.borrow().iter().filter(is_live).count() {
            0 => String::new(),
            live => {
                let live = format!("It left {} running; ", pluralize(live, "turn"));
                hint![live, JobList, " finds each as a job."].to_string()
            }
        }
    }

    async fn dispatch(&self, call: &ScriptCall) -> Result<RawJson, Fault> {
        use ContextCall::*;
        let unknown = |_| Fault::new(FaultCode::BadRequest, "there is no such function");
        match call.name.parse().map_err(unknown)? {
            App => {
                let session = self.server.app.session().await?;
                let reply = session.call_app(&argument::<String>(call, 0)?, argument(call, 1)?);
                within(0, &self.server.closing, reply).await.map(raw)
            }
            Workspace => self.toybox(argument::<String>(call, 0)?, call.args.get(1)).await,
            TurnStart => self.start_turn(optional(call, 0)?).await.map(raw),
            TurnRead => self.read_turn(argument(call, 0)?).await.map(raw),
            TurnWait => self.wait_for_turn(argument(call, 0)?, optional(call, 1)?).await.map(raw),
            TurnWaitAll => {
                let options = optional(call, 1)?;
                let turns = argument::<Vec<_>>(call, 0)?.into_iter();
                let waits = turns.map(|turn| self.wait_for_turn(turn, options));
                futures::future::try_join_all(waits).await.map(raw)
            }
            DelegateList => self.toybox(ToyboxMethod::DelegationList, call.args.first()).await,
            DelegateStart => self.start_delegation(optional(call, 0)?).await.map(raw),
            DelegateSend => {
                self.toybox(ToyboxMethod::DelegationSend, self.locate(argument(call, 0)?)).await
            }
            DelegateRead => self.read_delegation(argument(call, 0)?).await.map(raw),
            DelegateWait => {
                self.wait_for_delegation(argument(call, 0)?, optional(call, 1)?).await.map(raw)
            }
        }
    }

    async fn toybox<T: DeserializeOwned>(
        &self,
        method: impl AsRef<str>,
        params: impl Serialize,
    ) -> Result<T, Fault> {
        if self.via == AutomationVia::App {
            let message = "it needs the toybox, and the automation was run with `--via app`";
            return Err(Fault::new(FaultCode::BadRequest, message));
        }
        self.server.call_self(method, params).await
    }

    /// Repeats `look` until it gives a value, or the time is up.
    async fn wait<T>(
        &self,
        options: WaitOptions,
        look: impl AsyncFn() -> Result<Option<T>, Fault>,
    ) -> Result<T, Fault> {
        let limit_ms = options.timeout_ms.map_or(30 * 60_000, |limit| limit.max(1.0) as u64);
        let poll = async {
            loop {
                if let Some(value) = look().await? {
                    return Ok(value);
                }
                tokio::time::sleep(POLL).await;
            }
        };
        within(limit_ms, &self.server.closing, poll).await.map_err(|fault| {
            let message = format!("Timed out after {limit_ms} ms, and the turn goes on");
            if fault.code == FaultCode::TimedOut { Fault { message, ..fault } } else { fault }
        })
    }
}

impl WaitOptions {
    /// Fails for work that has failed, unless the script has asked to be given it.
    fn check(self, what: String, failure: Option<&str>) -> Result<(), Fault> {
        match failure.filter(|_| self.throw_on_failure != Some(false)) {
            Some(why) => Err(Fault::new(FaultCode::TurnFailed, format!("{what} failed: {why}"))),
            None => Ok(()),
        }
    }
}

fn argument<T: DeserializeOwned>(call: &ScriptCall, index: usize) -> Result<T, Fault> {
    T::deserialize(call.args.get(index).unwrap_or(&Value::Null)).map_err(|error| {
        Fault::new(FaultCode::BadRequest, format!("argument {} is invalid: {error}", index + 1))
    })
}

fn optional<T: DeserializeOwned + Default>(call: &ScriptCall, index: usize) -> Result<T, Fault> {
    argument::<Option<T>>(call, index).map(Option::unwrap_or_default)
}
