//! `app`, `workspace`, `functions` and `automation`: one call, made on every host.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::input::{self, Options, Params};
use super::output::{Show, Shown};
use super::{Context, Error, Exit};
use crate::fleet::{CALL_TIMEOUT, TURN_TIMEOUT, Visit};
use crate::protocol::{Outcome, TurnOptions};

/// Call a method of Codex's app-server on each host
#[derive(Args)]
#[command(after_help = "Example:\n  codex-fleet -i fleet.toml app thread/list '{\"limit\": 5}'")]
pub struct App {
    #[command(flatten)]
    call: Call,
    #[command(subcommand)]
    spelled_out: Option<SpelledOut>,
}

/// Call a method of the toybox on each host
#[derive(Args)]
#[command(after_help = "Examples:
  codex-fleet -i fleet.toml workspace methods
  codex-fleet -i fleet.toml workspace toybox.status")]
pub struct Workspace {
    #[command(flatten)]
    call: Call,
    #[command(subcommand)]
    command: Option<WorkspaceCommand>,
}

#[derive(Args)]
struct Call {
    /// The method's name
    method: Option<String>,
    #[command(flatten)]
    params: Params,
}

#[derive(Subcommand)]
enum SpelledOut {
    #[command(hide = true)]
    Call(Call),
}

#[derive(Subcommand)]
enum WorkspaceCommand {
    /// List the methods that each toybox has
    #[command(after_help = "Example:\n  codex-fleet -i fleet.toml workspace methods")]
    Methods,
    #[command(hide = true)]
    Delegate(Box<super::delegate::Args>),
    #[command(hide = true, alias = "defer")]
    Deferred(Box<super::deferred::Args>),
    #[command(hide = true)]
    Call(Call),
    #[command(hide = true)]
    App(App),
}

/// Use the functions of each workspace; needs codex-toys on the hosts
#[derive(Subcommand)]
#[command(after_help = "Example:\n  codex-fleet -i fleet.toml functions list")]
pub enum Functions {
    /// List them
    #[command(after_help = "Example:\n  codex-fleet -i fleet.toml functions list")]
    List,
    /// Show one's description and schemas
    #[command(after_help = "Example:\n  codex-fleet -i fleet.toml functions describe snapshot")]
    Describe {
        /// The function's name
        name: String,
    },
    /// Call one
    #[command(
        after_help = "Example:\n  codex-fleet -i fleet.toml functions call snapshot --params-json '{\"full\": true}'"
    )]
    Call {
        /// The function's name
        name: String,
        #[command(flatten)]
        params: Params,
    },
}

/// Use the automation scripts of each workspace; needs codex-toys on the hosts
#[derive(Subcommand)]
#[command(after_help = "Example:\n  codex-fleet -i fleet.toml automation list")]
pub enum Automation {
    /// List them
    #[command(after_help = "Example:\n  codex-fleet -i fleet.toml automation list")]
    List,
    /// Run one
    #[command(after_help = "Example:\n  codex-fleet -i fleet.toml automation run release-check")]
    Run {
        /// The automation's name
        name: String,
        /// A file of JSON to give it as its event
        #[arg(long, value_name = "FILE")]
        event: Option<PathBuf>,
        /// A prompt for it, in place of its own
        #[arg(long, value_name = "TEXT")]
        prompt: Option<String>,
        /// How its turns reach Codex
        #[arg(long, value_parser = ["workspace", "app"])]
        via: Option<String>,
        #[command(flatten)]
        options: Options,
    },
}

#[derive(Clone, Copy)]
enum Callee {
    Codex,
    Toybox,
}

impl App {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        self.spelled_out
            .map_or(self.call, |SpelledOut::Call(call)| call)
            .make(context, Callee::Codex)
            .await
    }
}

impl Workspace {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        match self.command {
            None => self.call.make(context, Callee::Toybox).await,
            Some(WorkspaceCommand::Call(call)) => call.make(context, Callee::Toybox).await,
            Some(WorkspaceCommand::App(app)) => app.run(context).await,
            Some(WorkspaceCommand::Delegate(args)) => args.run(context).await,
            Some(WorkspaceCommand::Deferred(args)) => args.run(context).await,
            Some(WorkspaceCommand::Methods) => methods(context).await,
        }
    }
}

impl Call {
    async fn make(self, context: &Context, callee: Callee) -> Result<Exit, Error> {
        let method =
            self.method.ok_or_else(|| Error::usage("no method").hint("--help has an example"))?;
        call(context, callee, &method, self.params.read(context)?, CALL_TIMEOUT).await
    }
}

impl Functions {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        let (method, params) = match self {
            Self::List => ("functions.list", json!({})),
            Self::Describe { name } => ("functions.describe", json!({"name": name})),
            Self::Call { name, params } => {
                ("functions.call", json!({"name": name, "params": params.read(context)?}))
            }
        };
        call(context, Callee::Toybox, method, params, CALL_TIMEOUT).await
    }
}

impl Automation {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        let Self::Run { name, event, prompt, via, options } = self else {
            return call(context, Callee::Toybox, "automation.list", json!({}), CALL_TIMEOUT).await;
        };
        let options = TurnOptions::from(options);
        let event = event.as_deref().map(input::read_json).transpose()?;
        // The longest that Node's timers allow.
        let longest = i32::MAX as u128;
        let limit = context.global.limits().timeout_or(TURN_TIMEOUT);
        let limit = limit.map_or(longest, |limit| limit.as_millis().min(longest));
        let given = json!({
            "target": name, "event": event, "prompt": prompt, "via": via, "timeoutMs": limit,
        });
        let op = |visit: Visit| {
            let mut params = json!(options.clone().or(&visit.host.turn));
            let given =
                given.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
            given.for_each(|(key, value)| params[key] = value.clone());
            async move {
                Ok(Outcome::ok(
                    visit.site.session().await?.call::<Value>("automation.run", params).await?,
                ))
            }
        };
        context
            .fan_out(&format!("run the automation {name}"), TURN_TIMEOUT, Show::replies(), op)
            .await
    }
}

async fn call(
    context: &Context,
    callee: Callee,
    method: &str,
    params: Value,
    usual: Option<Duration>,
) -> Result<Exit, Error> {
    let request = Arc::new((method.to_owned(), params));
    let op = |visit: Visit| {
        let request = request.clone();
        async move {
            let (session, (method, params)) = (visit.site.session().await?, &*request);
            Ok(Outcome::ok(match callee {
                Callee::Codex => session.app(method, params.clone()).await?,
                Callee::Toybox => session.call(method, params).await?,
            }))
        }
    };
    context.fan_out(&format!("call {method}"), usual, Show::replies(), op).await
}

async fn methods(context: &Context) -> Result<Exit, Error> {
    let show = Show::each_result(|reply: &Value| {
        let methods = reply["capabilities"]["toyboxMethods"].as_array();
        Shown::body(
            methods.into_iter().flatten().filter_map(Value::as_str).collect::<Vec<_>>().join("\n"),
        )
    });
    let op = async |visit: Visit| {
        Ok(Outcome::ok(
            visit.site.session().await?.call::<Value>("toybox.initialize", json!({})).await?,
        ))
    };
    context.fan_out("list the toybox's methods", CALL_TIMEOUT, show, op).await
}
