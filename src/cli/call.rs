//! `app`, `workspace`, `functions` and `automation`: make one JSON-RPC call on every host, and
//! print the replies. The hidden subcommands accept the spellings that codex-toys uses.

use std::path::PathBuf;
use std::sync::Arc;

use clap::{Args, Subcommand};
use serde::Serialize;
use serde_json::{Value, json};

use super::input::{self, ParamsArgs, TurnOptionArgs};
use super::output::{EntryText, ResultPresentation};
use super::{CommandContext, CommandResult, usage_error};
use crate::fleet::{CALL_TIMEOUT, TURN_TIMEOUT, WorkContext};
use crate::protocol::{Outcome, ToyboxMethod, TurnOptions};

/// Call a method of Codex's app-server on each host
#[derive(Args)]
#[command(after_help = "Example:\n  codex-fleet -i fleet.toml app thread/list '{\"limit\": 5}'")]
pub struct AppArgs {
    #[command(flatten)]
    call: CallArgs,
    #[command(subcommand)]
    command: Option<AppCommand>,
}

/// Call a method of the toybox on each host
#[derive(Args)]
#[command(after_help = "Examples:
  codex-fleet -i fleet.toml workspace methods
  codex-fleet -i fleet.toml workspace toybox.status")]
pub struct WorkspaceArgs {
    #[command(flatten)]
    call: CallArgs,
    #[command(subcommand)]
    command: Option<WorkspaceCommand>,
}

#[derive(Args)]
struct CallArgs {
    /// The method's name
    method: Option<String>,
    #[command(flatten)]
    params: ParamsArgs,
}

#[derive(Subcommand)]
enum AppCommand {
    #[command(hide = true)]
    Call(CallArgs),
}

#[derive(Subcommand)]
enum WorkspaceCommand {
    /// List the methods that each toybox has
    #[command(after_help = "Example:\n  codex-fleet -i fleet.toml workspace methods")]
    Methods,
    #[command(hide = true)]
    Delegate(Box<super::delegate::DelegateArgs>),
    #[command(hide = true, alias = "defer")]
    Deferred(Box<super::deferred::DeferredArgs>),
    #[command(hide = true)]
    Call(CallArgs),
    #[command(hide = true)]
    App(AppArgs),
}

/// Use the functions of each workspace; needs codex-toys on the hosts
#[derive(Subcommand)]
#[command(after_help = "Example:\n  codex-fleet -i fleet.toml functions list")]
pub enum FunctionsCommand {
    /// List the functions
    #[command(after_help = "Example:\n  codex-fleet -i fleet.toml functions list")]
    List,
    /// Show a function's description and schemas
    #[command(after_help = "Example:\n  codex-fleet -i fleet.toml functions describe snapshot")]
    Describe {
        /// The function's name
        name: String,
    },
    /// Call a function
    #[command(
        after_help = "Example:\n  codex-fleet -i fleet.toml functions call snapshot --params-json '{\"full\": true}'"
    )]
    Call {
        /// The function's name
        name: String,
        #[command(flatten)]
        params: ParamsArgs,
    },
}

/// Use the automation scripts of each workspace; needs codex-toys on the hosts
#[derive(Subcommand)]
#[command(after_help = "Example:\n  codex-fleet -i fleet.toml automation list")]
pub enum AutomationCommand {
    /// List the automations
    #[command(after_help = "Example:\n  codex-fleet -i fleet.toml automation list")]
    List,
    /// Run an automation
    #[command(after_help = "Example:\n  codex-fleet -i fleet.toml automation run release-check")]
    Run {
        /// The automation's name
        name: String,
        /// A JSON file to pass to the automation as its event
        #[arg(long, value_name = "FILE")]
        event: Option<PathBuf>,
        /// A prompt to use in place of the automation's own
        #[arg(long, value_name = "TEXT")]
        prompt: Option<String>,
        /// How the automation's turns reach Codex: through the toybox or the app-server
        #[arg(long, value_parser = ["workspace", "app"])]
        via: Option<String>,
        #[command(flatten)]
        options: TurnOptionArgs,
    },
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
struct AutomationParams {
    #[serde(flatten)]
    options: TurnOptions,
    target: String,
    event: Option<Value>,
    prompt: Option<String>,
    via: Option<String>,
    timeout_ms: u128,
}

/// The longest delay that Node's timers allow, and so the longest timeout that codex-toys takes.
const NODE_TIMER_LIMIT_MS: u128 = i32::MAX as u128;

#[derive(Clone, Copy)]
enum CallTarget {
    Codex,
    Toybox,
}

impl AppArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let call = self.command.map_or(self.call, |AppCommand::Call(call)| call);
        call.make(context, CallTarget::Codex).await
    }
}

impl WorkspaceArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        match self.command {
            None => self.call.make(context, CallTarget::Toybox).await,
            Some(WorkspaceCommand::Call(call)) => call.make(context, CallTarget::Toybox).await,
            Some(WorkspaceCommand::App(app)) => app.run(context).await,
            Some(WorkspaceCommand::Delegate(args)) => args.run(context).await,
            Some(WorkspaceCommand::Deferred(args)) => args.run(context).await,
            Some(WorkspaceCommand::Methods) => list_methods(context).await,
        }
    }
}

impl CallArgs {
    async fn make(self, context: &CommandContext, target: CallTarget) -> CommandResult {
        let no_method = || usage_error("no method").hint("--help has an example");
        let method = self.method.ok_or_else(no_method)?;
        call(context, target, &method, self.params.read(context)?).await
    }
}

impl FunctionsCommand {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let (method, params) = match self {
            Self::List => (ToyboxMethod::FunctionsList, json!({})),
            Self::Describe { name } => (ToyboxMethod::FunctionsDescribe, json!({"name": name})),
            Self::Call { name, params } => {
                let params = params.read(context)?;
                (ToyboxMethod::FunctionsCall, json!({"name": name, "params": params}))
            }
        };
        call(context, CallTarget::Toybox, method, params).await
    }
}

impl AutomationCommand {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let Self::Run { name, event, prompt, via, options } = self else {
            return call(context, CallTarget::Toybox, ToyboxMethod::AutomationList, json!({}))
                .await;
        };
        let action = format!("run the automation {name}");
        let timeout = context.global.limits().timeout_or(TURN_TIMEOUT);
        let timeout_ms = timeout.map_or(u128::MAX, |timeout| timeout.as_millis());
        let event = event.as_deref().map(input::read_json).transpose()?;
        let params = AutomationParams {
            options: options.into(),
            target: name,
            event: event.filter(|event| !event.is_null()),
            prompt,
            via,
            timeout_ms: timeout_ms.min(NODE_TIMER_LIMIT_MS),
        };
        let run = |work_context: WorkContext| {
            let mut params = params.clone();
            params.options = params.options.or(&work_context.host.turn);
            async move {
                let session = work_context.connection.shared_session().await?;
                Ok(Outcome::ok(session.call::<Value>(ToyboxMethod::AutomationRun, params).await?))
            }
        };
        context.run_on_each_host(&action, TURN_TIMEOUT, ResultPresentation::replies(), run).await
    }
}

async fn call(
    context: &CommandContext,
    target: CallTarget,
    method: impl AsRef<str>,
    params: Value,
) -> CommandResult {
    let action = format!("call {}", method.as_ref());
    let call = Arc::new((method.as_ref().to_owned(), params));
    let send = |work_context: WorkContext| {
        let call = call.clone();
        async move {
            let (method, params) = &*call;
            let session = work_context.connection.shared_session().await?;
            Ok(Outcome::ok(match target {
                CallTarget::Codex => session.call_app(method, params.clone()).await?,
                CallTarget::Toybox => session.call(method, params).await?,
            }))
        }
    };
    context.run_on_each_host(&action, CALL_TIMEOUT, ResultPresentation::replies(), send).await
}

async fn list_methods(context: &CommandContext) -> CommandResult {
    let presentation = ResultPresentation::each_result(|reply: &Value| {
        let methods = reply["capabilities"]["toyboxMethods"].as_array().into_iter().flatten();
        EntryText::stdout(methods.filter_map(Value::as_str).collect::<Vec<_>>().join("\n"))
    });
    let list = async |work_context: WorkContext| {
        let session = work_context.connection.shared_session().await?;
        Ok(Outcome::ok(session.call::<Value>(ToyboxMethod::ToyboxInitialize, json!({})).await?))
    };
    context.run_on_each_host("list the toybox's methods", CALL_TIMEOUT, presentation, list).await
}
