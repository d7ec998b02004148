//! Finds the user's `ssh`, runs `ssh -G` for a target, and parses its output.

use std::fs::{File, Metadata};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use super::account::LocalAccount;
use super::options::HopRole;
use super::release::release;
use super::resolved::{ResolvedConfig, SshConfigLine};
use crate::protocol::Fault;
use crate::transport::ssh::faults::bad_config;
use crate::transport::ssh::{ControllerEnv, SshConfigSource, SshTarget};

const COMMAND_VARIABLE: &str = "CODEX_TOYS_SSH_COMMAND";
/// A dummy forwarding. `ssh -G` expands its tokens, which tells us the account's name and home.
const ACCOUNT_FORWARD: [&str; 3] = ["-oClearAllForwardings=no", "-L", "/%u:/%d"];

pub struct SshProgram {
    pub program: PathBuf,
    /// A wrapper script can treat each host differently, so its output is never shared.
    pub is_wrapper: bool,
}

impl SshProgram {
    pub fn find(env: &ControllerEnv) -> Result<Option<Self>, Fault> {
        let chosen = env.get(COMMAND_VARIABLE).filter(|name| !name.is_empty());
        let name = chosen.map_or("ssh", |name| name);
        let search_path = env.get("PATH").map_or("/usr/bin:/bin", String::as_str);
        let folders = if name.contains('/') { "." } else { search_path };
        let is_program = |file: Metadata| file.is_file() && file.permissions().mode() & 0o111 != 0;
        let runs = |path: &PathBuf| path.metadata().is_ok_and(is_program);
        match std::env::split_paths(folders).map(|folder| folder.join(name)).find(runs) {
            Some(program) => {
                let mut start = [0; 2];
                let _ = File::open(&program).and_then(|mut file| file.read_exact(&mut start));
                Ok(Some(Self { program, is_wrapper: name != "ssh" || start == *b"#!" }))
            }
            None if chosen.is_none() => Ok(None),
            None => Err(bad_config(format!("{COMMAND_VARIABLE} names no program: {name}"))
                .hint(format!("point it at `ssh`, or run `unset {COMMAND_VARIABLE}`"))),
        }
    }

    /// Also returns the paths of the files that `ssh` read.
    pub async fn ask(
        &self,
        target: &SshTarget,
        role: HopRole,
        config: &SshConfigSource,
        env: &ControllerEnv,
    ) -> Result<(ResolvedConfig, Vec<PathBuf>), Fault> {
        let mut command = tokio::process::Command::new(&self.program);
        command.args(["-G", "-v", "-T", "-oRemoteCommand=none"]).args(ACCOUNT_FORWARD);
        // `Match sessiontype` and `Match command` must see what the connection is for.
        match role {
            HopRole::Target => command.args(target.ssh_arguments(config)).arg("sh"),
            HopRole::Jump => command.arg("-N").args(target.ssh_arguments(config)),
        };
        command.env_clear().envs(env).stdin(Stdio::null()).kill_on_drop(true);
        tracing::debug!(%target, "running ssh -G");
        let cannot_run =
            |error| bad_config(format!("cannot run {}: {error}", self.program.display()));
        let output = command.output().await.map_err(cannot_run)?;

        let stdout = String::from_utf8_lossy(&output.stdout);
        let stderr = String::from_utf8_lossy(&output.stderr);
        let mut resolved = ResolvedConfig {
            lines: stdout.lines().filter_map(line).collect(),
            account: LocalAccount::default(),
            release: release(&stderr),
            expanded: true,
        };
        if !output.status.success() || resolved.get("hostname").is_none() {
            let is_log = |line: &str| line.starts_with("debug") || line.starts_with("OpenSSH_");
            let words: Vec<_> = stderr.lines().filter(|line| !is_log(line)).collect();
            return Err(bad_config("`ssh -G` failed").quoting(&words.join("\n")));
        }
        let reported = resolved.get("localforward").and_then(account);
        resolved.account = reported.unwrap_or_else(|| LocalAccount::guess(env));
        let reading = "debug1: Reading configuration data ";
        let read = stderr.lines().filter_map(|line| line.strip_prefix(reading));
        Ok((resolved, read.map(PathBuf::from).collect()))
    }
}

fn line(text: &str) -> Option<SshConfigLine> {
    let (key, value) = text.split_once(' ')?;
    if !key.ends_with("knownhostsfile") {
        return Some(SshConfigLine::new(key, value));
    }
    // `ssh -G` separates these paths with spaces, and does not quote spaces within a path.
    let mut args: Vec<String> = Vec::new();
    for word in value.split(' ') {
        match args.last_mut() {
            Some(path) if !word.starts_with(['/', '~']) && !Path::new(word).is_file() => {
                *path += &format!(" {word}");
            }
            _ => args.push(word.to_owned()),
        }
    }
    Some(SshConfigLine { key: key.to_owned(), args })
}

/// Parses the expanded [`ACCOUNT_FORWARD`]. Releases before 8.4 do not expand its tokens.
fn account(forward: &str) -> Option<LocalAccount> {
    let (user, home) = forward.strip_prefix('/')?.split_once(" //")?;
    Some(LocalAccount { user: user.into(), home: format!("/{home}") })
}
