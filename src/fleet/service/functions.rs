//! Lists and describes a workspace's functions for a client that may not call them.
//!
//! Even a listing loads the functions' module, outside any sandbox. Codex's sandbox keeps a turn from
//! writing to `.codex`, but not to the rest of the workspace, so the module must import nothing from there.

use std::collections::HashMap;
use std::time::Duration;

use super::FleetService;
use crate::fleet::{CALL_TIMEOUT, FleetReport, WorkContext};
use crate::inventory::Host;
use crate::protocol::scripts::FunctionCall;
use crate::protocol::{Fault, FaultCode, JsonText, Outcome, SandboxMode, Status, ToyboxMethod};
use crate::session::ShellScript;
use crate::text::one_line;

/// Prints the module. A link counts as an import of what it leads to.
const READ_SCRIPT: &str = r#"for file in .codex/functions.ts .codex/functions.js .codex/functions.mjs; do
  if [ -L "$file" ] || { [ -L .codex ] && [ -e "$file" ]; }; then echo "import 'a link'"
  elif [ -e "$file" ]; then cat "$file" || exit; fi
done"#;

/// The built-in toybox supplies this module. codex-toys looks for it in the workspace.
const TOYS_MODULE: &str = "codex-toys/functions";

/// Node's own modules that are often named without `node:`.
const NODE_MODULES: [&str; 8] =
    ["child_process", "crypto", "fs", "fs/promises", "os", "path", "url", "util"];

impl FleetService {
    /// Calls a method of `functions.*`. Unless `is_trusted`, no code runs that a turn could have written,
    /// and no function is called.
    pub async fn functions(
        &self,
        hosts: &[Host],
        method: ToyboxMethod,
        call: Option<FunctionCall>,
        timeout: Option<Duration>,
        is_trusted: bool,
    ) -> Result<FleetReport<JsonText>, Fault> {
        let mut fleet = self.jobs.fleet.clone();
        fleet.limits.timeout = timeout.or(fleet.limits.timeout);
        if is_trusted {
            return Ok(fleet.call_scripts(hosts, method, call).await);
        } else if matches!(method, ToyboxMethod::FunctionsCall) {
            return Err(not_allowed(
                "a function runs outside the sandbox, so this server calls none",
            ));
        }
        let mut report = fleet.each_host(hosts, CALL_TIMEOUT, check_imports).await;
        let checked = hosts.iter().zip(&report.entries);
        let passed = checked.filter(|(_, entry)| entry.outcome.status == Status::Ok);
        let passed: Vec<_> = passed.map(|(host, _)| host.clone()).collect();
        let replies = fleet.call_scripts(&passed, method, call).await.entries.into_iter();
        let mut replies: HashMap<_, _> =
            replies.map(|entry| (entry.subject.host.clone(), entry)).collect();
        for entry in &mut report.entries {
            if let Some(reply) = replies.remove(&entry.subject.host) {
                *entry = reply;
            }
        }
        Ok(report)
    }
}

async fn check_imports(context: WorkContext) -> Result<Outcome<JsonText>, Fault> {
    let WorkContext { host, connection, .. } = context;
    // On these hosts, a turn can write nothing, or has no sandbox to leave.
    if matches!(host.turn.sandbox, Some(SandboxMode::ReadOnly | SandboxMode::DangerFullAccess)) {
        return Ok(Status::Ok.into());
    }
    let output = connection.run(ShellScript::raw_shell(READ_SCRIPT)).await?;
    let output = output.checked(FaultCode::CommandFailed, "cannot read the functions' module")?;
    for name in foreign_imports(&output.text()) {
        if name != TOYS_MODULE || connection.builtin_session().await?.is_none() {
            let name = one_line(&name, 100);
            return Err(not_allowed(&format!(
                "the functions' module imports {name}, which a turn could have edited, and \
                 loading it would run that outside the sandbox"
            )));
        }
    }
    Ok(Status::Ok.into())
}

/// What the module imports, apart from Node's own modules. The user wrote it, so it hides nothing.
fn foreign_imports(module: &str) -> Vec<String> {
    let import = regex::regex!(
        r#"\b(?:from|import|(?:import|require)\s*\()\s*["']([^"'\n]*)["']|\b(?:import|require|createRequire)\s*\("#
    );
    let names = import.captures_iter(module);
    let names = names.map(|found| found.get(1).map_or("a computed name", |name| name.as_str()));
    let is_nodes = |name: &str| name.starts_with("node:") || NODE_MODULES.contains(&name);
    names.filter(|name| !is_nodes(name)).map(str::to_owned).collect()
}

fn not_allowed(message: &str) -> Fault {
    Fault::new(FaultCode::BadRequest, message)
        .hint("the user can allow it with `codex-fleet mcp install --allow-functions`")
}
