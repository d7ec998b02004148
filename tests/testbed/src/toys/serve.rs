//! The double's command line, and its loop: read a request, answer it, read the next.

use std::io::{BufRead, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::{Value, json};

use super::app::{self, AppServer, AppServerEvent};
use super::value::{Reply, now, pick, text};
use super::{Dialect, delegation, queue, scripts};

/// The version of Node that hosts claim.
pub(super) const NODE: &str = "v24.16.0";

/// Set while there is a client. Codex's messages at other times are dropped.
static CONNECTED: AtomicBool = AtomicBool::new(false);

/// What every method works with.
pub(super) struct ToysDouble {
    pub dialect: Dialect,
    pub workspace: PathBuf,
    pub app: AppServer,
    status: Value,
}

/// Plays `codex-toys ARGS` on this process's stdio. The error is what it prints before exiting 1.
pub fn double(dialect: Dialect, args: &[String]) -> Result<(), String> {
    let mut toybox = ToysDouble::new(dialect, args)?;
    let client = json!({"name": toybox.name(), "version": "0.1.0"});
    let hello = json!({"clientInfo": client, "capabilities": {"experimentalApi": true}});
    if let Err(error) = toybox.app.call("initialize", hello) {
        // codex-toys prints the error at once, but exits only when Codex does.
        eprintln!("{error}");
        toybox.app.wait_for_exit();
        std::process::exit(1);
    }
    toybox.app.send(json!({"method": "initialized"}))?;
    event(json!({"type": "connected", "at": now()}));
    CONNECTED.store(true, Ordering::SeqCst);
    for line in std::io::stdin().lock().split(b'\n').map_while(Result::ok) {
        if !line.trim_ascii().is_empty() {
            toybox.take(&line);
        }
    }
    CONNECTED.store(false, Ordering::SeqCst);
    toybox.app.close();
    Ok(())
}

/// Writes a line of JSON. Like codex-toys, the process exits if the reader has gone.
pub(super) fn print(message: &Value) {
    if std::io::stdout().write_all(format!("{message}\n").as_bytes()).is_err() {
        std::process::exit(1);
    }
}

impl ToysDouble {
    fn new(dialect: Dialect, args: &[String]) -> Reply<Self> {
        let mut cwd = ".";
        let mut timeout = "90000";
        let mut codex = "codex";
        let mut words = Vec::new();
        let mut codex_args = Vec::new();
        let mut args = args.iter().map(String::as_str);
        while let Some(arg) = args.next() {
            let (name, joined) =
                arg.split_once('=').map_or((arg, None), |(name, value)| (name, Some(value)));
            let mut value =
                || joined.or_else(|| args.next()).ok_or(format!("{name} needs a value"));
            match name {
                "--cwd" => cwd = value()?,
                "--timeout-ms" => timeout = value()?,
                "--codex-command" => codex = value()?,
                "--codex-arg" => codex_args.push(value()?),
                _ if arg.starts_with('-') => return Err(format!("Unknown option: {arg}")),
                _ => words.push(arg),
            }
        }
        let timeout = match timeout.parse::<u64>() {
            Ok(0) | Err(_) => return Err("--timeout-ms must be a positive integer".into()),
            // Node's timers hold 31 bits, and a longer one fires at once.
            Ok(millis) if millis > i32::MAX as u64 => 1,
            Ok(millis) => millis,
        };
        if words != [dialect.subcommand(), "serve"] {
            return Err(format!("Unknown command: {}", words.first().unwrap_or(&"")));
        }
        let workspace = std::path::absolute(cwd).map_err(|error| error.to_string())?;
        let mut command = Command::new(codex);
        command.args(&codex_args).args(["app-server", "--listen", "stdio://", "--enable", "apps"]);
        if dialect == Dialect::V139 {
            command.args(["--enable", "hooks"]);
        }
        command.current_dir(&workspace).process_group(0);
        let status = json!({
            "ok": true,
            "cwd": workspace,
            "pid": std::process::id(),
            "node": NODE,
            "codexCommand": codex,
            "codexArgs": codex_args,
        });
        let app = AppServer::new(command, Duration::from_millis(timeout), on_event);
        Ok(Self { dialect, workspace, app, status })
    }

    fn name(&self) -> String {
        format!("codex-toys-{}", self.dialect.subcommand())
    }

    fn take(&mut self, line: &[u8]) {
        let Ok(message) = serde_json::from_slice::<Value>(line) else {
            return reply(&json!(0), Err((-32700, "Parse error".into())));
        };
        match (message["method"].as_str(), message.get("id")) {
            (Some(method), Some(id)) => reply(id, self.answer(method, &message["params"])),
            (Some("app.notify"), None) => drop(self.pass("notify", &message["params"])),
            (Some(_), None) => {}
            (None, _) => reply(&json!(0), Err((-32600, "Invalid request".into()))),
        }
    }

    fn answer(&mut self, method: &str, params: &Value) -> Result<Value, (i32, String)> {
        let methods = self.dialect.methods();
        let names: Vec<_> = methods.iter().map(|method| &method["name"]).collect();
        let (family, member) = method.split_once('.').unwrap_or_default();
        let result = match (family, member) {
            ("toybox", "initialize") => Ok(json!({
                "ok": true,
                "serverInfo": {"name": self.name(), "version": "0.1.0"},
                "capabilities":
                    {"appPassThrough": true, "toyboxMethods": names, "toyboxMethodMetadata": methods},
            })),
            ("app", "call" | "notify" | "respond" | "respondError") => {
                self.pass(member, params).ok_or((-32602, format!("Invalid {method} params")))?
            }
            _ if !names.iter().any(|name| *name == method) => return Err(self.unknown(method)),
            ("toybox" | "runtime", _) => Ok(self.status.clone()),
            ("delegation", _) => delegation::answer(self, member, params),
            ("deferred" | "dispatch", _) => queue::answer(self, member, params),
            ("functions", _) => scripts::functions(self, member, params),
            ("automation" | "workflow", _) => scripts::automations(self, member, params),
            _ => Err(format!("the double does not serve {method}")),
        };
        result.map_err(|message| (-32603, message))
    }

    /// `None` if a parameter is missing.
    fn pass(&mut self, verb: &str, params: &Value) -> Option<Reply> {
        let id = params.get("id").filter(|id| id.is_string() || id.is_number());
        let message = match verb {
            "call" => {
                return Some(self.app.call(text(params, "method")?, params["params"].clone()));
            }
            "notify" => pick(params, "params", json!({"method": text(params, "method")?})),
            "respond" => json!({"id": id?, "result": params.get("result")?}),
            _ => {
                let error =
                    json!({"code": params["code"].as_i64()?, "message": text(params, "message")?});
                json!({"id": id?, "error": pick(params, "data", error)})
            }
        };
        Some(self.app.send(message).map(|()| json!({"ok": true})))
    }

    /// Some families of methods are reserved, and get another message.
    fn unknown(&self, method: &str) -> (i32, String) {
        let reserved = match self.dialect {
            Dialect::V139 => "automation. delegation. functions. toybox. workbench.",
            Dialect::V140_13 => "delegation. feed. functions. host. toybox. workbench. workflow.",
            Dialect::V140_15 => "feed. functions. host. toybox. workbench. workflow.",
        };
        if !reserved.split(' ').any(|prefix| method.starts_with(prefix)) {
            return (-32601, format!("Unknown toybox method: {method}"));
        }
        event(json!({"type": "unsupportedToyboxMethod", "at": now(), "method": method}));
        (-32601, format!("Toybox method is not implemented: {method}"))
    }
}

fn on_event(heard: AppServerEvent) {
    match heard {
        _ if !CONNECTED.load(Ordering::SeqCst) => {}
        AppServerEvent::Message(message) if message.get("id").is_some() => {
            notify("app.request", json!({"message": message}));
        }
        AppServerEvent::Message(message) => notify("app.notification", json!({"message": message})),
        AppServerEvent::Exit(status) => {
            let code = status.code();
            let reason = app::signal(status);
            event(json!({"type": "appServer.closed", "at": now(), "code": code, "reason": reason}));
        }
    }
}

fn reply(id: &Value, result: Result<Value, (i32, String)>) {
    let mut reply = json!({"jsonrpc": "2.0", "id": id});
    match result {
        Ok(result) => reply["result"] = result,
        Err((code, message)) => reply["error"] = json!({"code": code, "message": message}),
    }
    print(&reply);
}

fn event(event: Value) {
    notify("toybox.event", json!({"event": event}));
}

fn notify(method: &str, params: Value) {
    print(&json!({"jsonrpc": "2.0", "method": method, "params": params}));
}
