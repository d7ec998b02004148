//! Installs a real codex-toys, named by `CODEX_TOYS`, in place of the double.

use std::io::BufRead;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use serde_json::{Value, json};

use super::Dialect;
use super::app::{AppServer, AppServerEvent};
use super::serve::print;
use crate::host::TestHost;
use crate::paths::{self, quote};
use crate::process;

/// The programs in `CODEX_TOYS`, each with its dialect.
static PROGRAMS: LazyLock<Vec<(Dialect, PathBuf)>> = LazyLock::new(|| {
    let names = std::env::var_os("CODEX_TOYS").unwrap_or_default();
    let names = std::env::split_paths(&names).filter(|name| name != Path::new(""));
    let find = |name: PathBuf| {
        which(&name).unwrap_or_else(|| panic!("CODEX_TOYS: no program {}", name.display()))
    };
    names.map(find).map(|program| (Dialect::of(&program), program)).collect()
});

impl Dialect {
    /// The programs in `CODEX_TOYS`, for a test that cannot run on the double. Panics if there is none.
    pub fn real_releases() -> &'static [(Self, PathBuf)] {
        assert!(!PROGRAMS.is_empty(), "set CODEX_TOYS to one or more codex-toys programs");
        &PROGRAMS
    }

    /// The program in `CODEX_TOYS` that speaks this dialect, if any does.
    pub fn real(self) -> Option<&'static Path> {
        PROGRAMS.iter().find(|(dialect, _)| *dialect == self).map(|(_, program)| program.as_path())
    }

    /// Infers the release from its help text, since no release prints its version.
    fn of(program: &Path) -> Self {
        let help = process::stdout(Command::new(program).arg("--help"));
        let signs = [
            ("codex-toys runtime serve", Self::V140_15),
            ("codex-toys workspace deferred", Self::V139),
            ("codex-toys toybox serve", Self::V140_13),
        ];
        let found = signs.into_iter().find(|(sign, _)| help.contains(sign));
        found.unwrap_or_else(|| panic!("CODEX_TOYS: {} is not codex-toys", program.display())).1
    }
}

pub(super) fn install(host: &TestHost, program: &Path) {
    // The npm package's script looks for `node`, and the host's own `node` is a stub.
    if let Some(node) = which(Path::new("node")) {
        host.script(".node/node", &format!(r#"exec {} "$@""#, quote(node)));
    }
    let environment = r#"export PATH="$HOME/.node:$PATH" TESTBED_STEADY=1"#;
    host.script("bin/codex-toys", &format!("{environment}\nexec {} \"$@\"", quote(program)));
    if let Ok(codex) = host.home.join("bin/codex").read_link() {
        let testbed = quote(paths::testbed());
        let codex = quote(codex);
        let steady =
            format!(r#"[ -z "$TESTBED_STEADY" ] || exec {testbed} steady {codex} -- "$@""#);
        host.script("bin/codex", &format!("{steady}\nexec {codex} \"$@\""));
    }
}

/// Runs an app-server on this process's stdio. All passes through, except that a thread's turns
/// are read as the double reads them: too early only after [`TestHost::set_race`].
pub fn steady(codex: &Path, args: &[String]) -> Result<(), String> {
    let mut command = Command::new(codex);
    command.args(args).env_remove("TESTBED_STEADY");
    if !args.iter().any(|arg| arg == "app-server") {
        return Err(std::os::unix::process::CommandExt::exec(&mut command).to_string());
    }
    // The toybox has time limits of its own.
    let mut app = AppServer::new(command, Duration::from_hours(24), |heard| match heard {
        AppServerEvent::Message(message) => print(&message),
        AppServerEvent::Exit(status) => std::process::exit(status.code().unwrap_or(1)),
    });
    for line in std::io::stdin().lock().lines().map_while(Result::ok) {
        let message: Value = serde_json::from_str(&line).map_err(|error| error.to_string())?;
        let (Some(method), Some(id)) = (message["method"].as_str(), message.get("id")) else {
            app.send(message)?;
            continue;
        };
        let params = &message["params"];
        let result = match (method, params["threadId"].as_str()) {
            ("thread/read", Some(thread)) if params["includeTurns"] == true => {
                app.read_thread(thread)
            }
            _ => app.call(method, params.clone()),
        };
        print(&match result {
            Ok(result) => json!({"id": id, "result": result}),
            Err(message) => json!({"id": id, "error": {"code": -32603, "message": message}}),
        });
    }
    Ok(())
}

/// An absolute path as it is, and a name from `PATH`.
fn which(program: &Path) -> Option<PathBuf> {
    let folders = std::env::var_os("PATH")?;
    std::env::split_paths(&folders).map(|folder| folder.join(program)).find(|path| path.is_file())
}
