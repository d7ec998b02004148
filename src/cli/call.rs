//! `app`, `workspace`, `functions` and `automation`: make one JSON-RPC call on every host, and
//! print the replies. The hidden subcommands accept the spellings that codex-toys uses.

use std::path::PathBuf;
use std::sync::Arc;

use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::input::{self, ParamsArgs, TurnOptionArgs};
use super::output::{self, EntryText, OutputFormat, ResultPresentation};
use super::{CommandContext, CommandExit, CommandResult, usage_error};
use crate::fleet::{CALL_TIMEOUT, Fleet, WorkContext};
use crate::protocol::rpc::CallParams;
use crate::protocol::scripts::{AutomationParams, AutomationVia, FunctionCall};
use crate::protocol::{JsonText, Outcome, ToyboxMethod};

/// Call a method of Codex's app-server on each host
#[derive(Args)]
#[command(after_help = "Example:\n  codex-fleet -i fleet.toml app thread/list '{\"limit\": 5}'")]
pub struct AppArgs {
    #[command(flatten)]
    call: CallArgs,
    #[command(subcommand)]
    command: Option<AppCommand>,
}

/// Run each workspace's tasks, or call a method of its toybox
#[derive(Args)]
#[command(after_help = "Examples:
  codex-fleet -i fleet.toml workspace doctor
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
    /// List the app-server's most useful methods
    #[command(after_help = "Example:\n  codex-fleet app actions")]
    Actions,
    #[command(hide = true)]
    Call(CallArgs),
}

#[derive(Subcommand)]
enum WorkspaceCommand {
    /// List the methods that each toybox has
    #[command(after_help = "Example:\n  codex-fleet -i fleet.toml workspace methods")]
    Methods,
    #[command(flatten)]
    Tasks(Box<super::tasks::TaskCommand>),
    #[command(hide = true)]
    Delegate(Box<super::delegate::DelegateArgs>),
    #[command(hide = true, alias = "defer")]
    Deferred(Box<super::deferred::DeferredArgs>),
    #[command(hide = true)]
    Call(CallArgs),
    #[command(hide = true)]
    App(AppArgs),
}

/// Use the functions of each workspace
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

/// Use the automation scripts of each workspace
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
        /// What the automation's script may call [default: workspace]
        #[arg(long)]
        via: Option<AutomationVia>,
        #[command(flatten)]
        options: TurnOptionArgs,
    },
}

/// The methods that `app actions` lists, which are those that codex-toys lists.
const COMMON_METHODS: [&str; 22] = [
    "thread/list",
    "thread/read",
    "thread/start",
    "thread/resume",
    "thread/fork",
    "thread/name/set",
    "thread/goal/set",
    "thread/goal/get",
    "thread/goal/clear",
    "thread/inject_items",
    "turn/start",
    "turn/steer",
    "turn/interrupt",
    "account/read",
    "account/login/start",
    "account/logout",
    "model/list",
    "remoteControl/status/read",
    "remoteControl/enable",
    "remoteControl/disable",
    "mcpServerStatus/list",
    "mcpServer/tool/call",
];

#[derive(Clone, Copy)]
enum CallTarget {
    Codex,
    Toybox,
}

impl AppArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let call = match self.command {
            None => self.call,
            Some(AppCommand::Call(call)) => call,
            Some(AppCommand::Actions) => {
                output::write_stdout(match context.global.format() {
                    OutputFormat::Text => COMMON_METHODS.join("\n") + "\n",
                    _ => format!("{}\n", json!({"actions": COMMON_METHODS})),
                });
                return Ok(CommandExit::Ok);
            }
        };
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
            Some(WorkspaceCommand::Tasks(command)) => command.run(context).await,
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
        let (method, function) = match self {
            Self::List => (ToyboxMethod::FunctionsList, None),
            Self::Describe { name } => {
                (ToyboxMethod::FunctionsDescribe, Some(FunctionCall { name, params: None }))
            }
            Self::Call { name, params } => {
                let params = params.read_if_given(context)?;
                (ToyboxMethod::FunctionsCall, Some(FunctionCall { name, params }))
            }
        };
        call_scripts(context, method, function).await
    }
}

impl AutomationCommand {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let Self::Run { name, event, prompt, via, options } = self else {
            return call_scripts(context, ToyboxMethod::AutomationList, None).await;
        };
        let action = format!("run the automation {name}");
        let event = event.as_deref().map(input::read_json::<JsonText>).transpose()?;
        let params = AutomationParams {
            options: options.into(),
            target: name,
            event: event.filter(|event| !event.is_null()),
            prompt,
            via,
            ..AutomationParams::default()
        };
        let run = async |fleet: Fleet, hosts: &[_]| Ok(fleet.run_automation(hosts, params).await);
        context.run_on_hosts(&action, ResultPresentation::replies(), run).await
    }
}

async fn call_scripts(
    context: &CommandContext,
    method: ToyboxMethod,
    function: Option<FunctionCall>,
) -> CommandResult {
    let call =
        async |fleet: Fleet, hosts: &[_]| Ok(fleet.call_scripts(hosts, method, function).await);
    context.run_on_hosts(&format!("call {method}"), ResultPresentation::replies(), call).await
}

async fn call(
    context: &CommandContext,
    target: CallTarget,
    method: &str,
    params: JsonText,
) -> CommandResult {
    let action = format!("call {method}");
    let call = Arc::new((method.to_owned(), CallParams::from(&params)));
    let send = |work_context: WorkContext| {
        let call = call.clone();
        async move {
            let (method, params) = &*call;
            let session = work_context.connection.shared_session().await?;
            Ok(Outcome::ok(match target {
                CallTarget::Codex => session.call_app_with(method, params.clone()).await?,
                CallTarget::Toybox => session.call_with(method, params.clone()).await?,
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
