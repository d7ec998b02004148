//! The `automation.*` methods. A run gives the script its `context`, and serves the calls that the
//! script makes through it until the script returns.

use std::path::{Path, PathBuf};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Map, Value};
use strum::VariantNames;
use tokio_util::sync::CancellationToken;

use super::context::{ContextCall, ScriptHost, TurnDefaults};
use super::manifest::{AutomationListing, find_automation, list_automations, resolve_folder};
use super::node::{NodeScript, ScriptKind, ScriptStep, within};
use crate::protocol::deferred::{RunLimits, format_time};
use crate::protocol::scripts::{AutomationParams, AutomationVia};
use crate::protocol::{Fault, FaultCode, JsonText};
use crate::toybox::workspace_files::read_user_json;
use crate::toybox::{ToyboxConfig, ToyboxServer, on_disk};

#[derive(Serialize)]
pub struct AutomationRun {
    context: ContextData,
    pub result: Map<String, Value>,
    stdout: String,
    stderr: String,
}

/// The members of a script's `context` that are not functions.
#[serde_with::skip_serializing_none]
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ContextData {
    automation: ContextAutomation,
    runtime: ContextRuntime,
    event: Option<JsonText>,
    prompt: Option<String>,
    cwd: PathBuf,
    workspace_root: PathBuf,
}

#[serde_with::skip_serializing_none]
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ContextAutomation {
    script_path: PathBuf,
    name: String,
    manifest_path: PathBuf,
    config: Option<Map<String, Value>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ContextRuntime {
    started_at: String,
}

/// The reply to a script's first call, from which it builds its `context`.
#[derive(Serialize)]
struct ScriptBeginning<'a> {
    context: &'a ContextData,
    calls: &'static [&'static str],
}

impl ToyboxServer {
    pub async fn list_automations(
        &self,
        params: AutomationParams,
    ) -> Result<AutomationListing, Fault> {
        let config = self.config.in_workspace(params.workspace_root.or(params.cwd).as_deref())?;
        on_disk(move || list_automations(config.workspace().as_ref())).await
    }

    pub async fn run_automation(
        &self,
        mut params: AutomationParams,
    ) -> Result<AutomationRun, Fault> {
        let root = params.workspace_root.as_ref().or(params.cwd.as_ref());
        let config = self.config.in_workspace(root.map(String::as_str))?;
        if params.workspace_root.is_none() {
            params.cwd = params.cwd.map(|_| config.workspace().to_owned());
        }
        run_automation(&config, params, &self.closing).await
    }
}

/// Runs an automation of `config`'s workspace. The script is stopped when `closing` is canceled.
pub async fn run_automation(
    config: &ToyboxConfig,
    params: AutomationParams,
    closing: &CancellationToken,
) -> Result<AutomationRun, Fault> {
    let workspace = Path::new(config.workspace());
    let automation = find_automation(workspace, &params.target)?;
    let cwd = params.cwd.map(|cwd| resolve_folder(workspace, workspace, &cwd)).transpose()?;
    let read_event = || params.event_path.map(|path| read_user_json(&workspace.join(path)));
    let context = ContextData {
        automation: ContextAutomation {
            script_path: automation.script_path.clone(),
            name: automation.name.clone(),
            manifest_path: automation.manifest_path,
            config: automation.manifest.config,
        },
        runtime: ContextRuntime { started_at: format_time(Timestamp::now()) },
        event: params.event.map(Ok).or_else(read_event).transpose()?,
        prompt: params.prompt.or(automation.prompt),
        cwd: cwd.or(automation.cwd).unwrap_or_else(|| workspace.to_owned()),
        workspace_root: workspace.to_owned(),
    };
    let limits = RunLimits::default();
    let defaults = TurnDefaults {
        automation: automation.name,
        prompt: context.prompt.clone(),
        cwd: context.cwd.clone(),
        skills: automation.skills.unwrap_or_default(),
        options: params.options,
        slots: params.slots.unwrap_or(limits.slots),
    };
    let host = ScriptHost::new(config, params.via.unwrap_or(AutomationVia::Workspace), defaults);
    let kind = ScriptKind::Automation;
    let mut script =
        NodeScript::start(config, kind, &automation.script_path, &automation.root).await?;

    let mut calls = FuturesUnordered::new();
    let serve = async {
        loop {
            tokio::select! {
                Some((id, answer)) = calls.next() => script.reply(id, answer).await,
                step = script.next() => match step? {
                    ScriptStep::Call(call) if call.name == "begin" => {
                        let calls = ContextCall::VARIANTS;
                        script.reply(call.id, Ok(ScriptBeginning { context: &context, calls })).await;
                    }
                    ScriptStep::Call(call) => calls.push(Box::pin(host.answer(call))),
                    ScriptStep::Returned(Some(Value::Object(result))) => return Ok(result),
                    ScriptStep::Returned(_) => {
                        let message = "an automation must return a JSON object";
                        return Err(Fault::new(FaultCode::InvalidOutput, message));
                    }
                },
            }
        }
    };
    let ending = within(params.timeout_ms.unwrap_or(limits.timeout_ms), closing, serve).await;
    // A turn that the script has asked for starts, even if the script did not wait for that.
    host.stop_waiting();
    let (ending, _) = tokio::join!(script.end(ending), calls.count());
    let note = host.close().await;
    let (result, output) = ending.map_err(|fault| fault.quoting(&note))?;
    Ok(AutomationRun { context, result, stdout: output.stdout, stderr: output.stderr })
}
