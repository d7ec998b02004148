//! The options that every command takes, and the variables that stand behind them.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{ArgAction, Args, ValueHint};
use clap_complete::ArgValueCompleter;

use super::output::Format;
use super::{Error, completions, input};
use crate::fleet::{BatchSize, Limits};
use crate::inventory::{Selection, Settings};
use crate::protocol::ToyboxChoice;

#[derive(Args, Clone)]
pub struct Global {
    /// The inventory; alone, it selects all its hosts [default: $CODEX_FLEET_INVENTORY, or ~/.config/codex-fleet/fleet.toml]
    #[arg(short, long, global = true, value_name = "FILE", help_heading = HOSTS, value_hint = ValueHint::FilePath)]
    pub inventory: Option<PathBuf>,
    /// all, names, groups, globs and ranges; a,b is either, &g also in g, !x not x
    #[arg(short = 'H', long = "hosts", global = true, value_name = "PATTERN", help_heading = HOSTS)]
    #[arg(add = ArgValueCompleter::new(completions::hosts))]
    pub pattern: Option<String>,
    /// A host outside any inventory; repeatable, ranges allowed
    #[arg(long, alias = "ssh-target", global = true, value_name = "TARGET", help_heading = HOSTS)]
    pub ssh: Vec<String>,
    /// The workspace on the hosts
    #[arg(long, global = true, value_name = "DIR", help_heading = HOSTS)]
    pub cwd: Option<String>,
    /// Which toybox fronts Codex: auto, builtin, codex-toys or none
    #[arg(long, global = true, value_name = "KIND", help_heading = HOSTS, hide_short_help = true, value_parser = toybox)]
    toybox: Option<ToyboxChoice>,
    /// Folders to put first on the hosts' PATH, joined by colons
    #[arg(long, global = true, value_name = "DIRS", value_delimiter = ':', help_heading = HOSTS, hide_short_help = true)]
    remote_path_prepend: Option<Vec<String>>,
    /// The toybox program on the hosts
    #[arg(long, global = true, value_name = "PROGRAM", help_heading = HOSTS, hide_short_help = true)]
    toybox_command: Option<String>,
    /// The Codex program on the hosts
    #[arg(long, alias = "remote-codex-command", global = true, value_name = "PROGRAM", help_heading = HOSTS, hide_short_help = true)]
    codex_command: Option<String>,
    /// An argument for Codex; repeatable
    #[arg(long, alias = "remote-codex-arg", global = true, value_name = "ARG", allow_hyphen_values = true, help_heading = HOSTS, hide_short_help = true)]
    codex_arg: Option<Vec<String>>,

    /// Hosts at once
    #[arg(long, global = true, value_name = "N", default_value = "32", help_heading = LIMITS)]
    parallel: NonZeroUsize,
    /// For each host; 0 lifts it [default: 2h a turn, 90s a call, none for exec]
    #[arg(long, global = true, value_name = "DURATION", value_parser = input::duration, help_heading = LIMITS)]
    timeout: Option<Duration>,
    /// --timeout, as codex-toys writes it
    #[arg(long, global = true, value_name = "MS", conflicts_with = "timeout", help_heading = LIMITS, hide_short_help = true)]
    timeout_ms: Option<u64>,
    /// For reaching a host, and again for its shell to answer
    #[arg(long, global = true, value_name = "DURATION", default_value = CONNECT_TIMEOUT, value_parser = input::duration, help_heading = LIMITS, hide_short_help = true)]
    connect_timeout: Duration,
    /// Roll out in batches, such as 1,25%; the last size repeats, and a failure stops the rest
    #[arg(long, global = true, value_name = "SIZES", value_delimiter = ',', help_heading = LIMITS)]
    batch: Vec<BatchSize>,
    /// Put up with this many failures, and start nothing after one more
    #[arg(long, global = true, value_name = "N", help_heading = LIMITS, hide_short_help = true)]
    max_failures: Option<usize>,
    /// Say what would be done where, and change nothing; only `prune` asks the hosts
    #[arg(long, global = true, help_heading = LIMITS)]
    pub dry_run: bool,

    /// Leave a pipe or file on stdin unread, unless an argument is -
    #[arg(short, long, global = true, help_heading = OUTPUT)]
    pub no_stdin: bool,
    /// Print one JSON document
    #[arg(long, global = true, help_heading = OUTPUT)]
    json: bool,
    /// Stream events, one line of JSON each
    #[arg(long, global = true, conflicts_with = "json", help_heading = OUTPUT)]
    jsonl: bool,
    /// No colours, as with NO_COLOR
    #[arg(long, global = true, help_heading = OUTPUT, hide_short_help = true)]
    pub no_color: bool,
    /// Log to stderr; twice for more
    #[arg(short, long, global = true, action = ArgAction::Count, help_heading = OUTPUT)]
    pub verbose: u8,
}

const CONNECT_TIMEOUT: &str = "15s";

const SSH_TARGET_VARIABLE: &str = "CODEX_TOYS_REMOTE_SSH_TARGET";

const HOSTS: &str = "Hosts";
const LIMITS: &str = "Limits";
const OUTPUT: &str = "Input and output";

/// A limit that is never reached, and that can still be multiplied.
const NO_LIMIT: Duration = Duration::from_secs(365 * 24 * 60 * 60);

impl Global {
    pub fn format(&self) -> Format {
        match (self.json, self.jsonl) {
            (true, _) => Format::Json,
            (_, true) => Format::Jsonl,
            _ => Format::Text,
        }
    }

    pub fn limits(&self) -> Limits {
        Limits {
            parallel: self.parallel.get(),
            timeout: self.timeout.or(self.timeout_ms.map(Duration::from_millis)),
            batch: self.batch.clone(),
            max_failures: self.max_failures,
        }
    }

    pub fn connect_timeout(&self) -> Duration {
        if self.connect_timeout.is_zero() { NO_LIMIT } else { self.connect_timeout.min(NO_LIMIT) }
    }

    /// Whether the command line itself chooses hosts.
    pub fn names_hosts(&self) -> bool {
        self.inventory.is_some() || self.pattern.is_some() || !self.ssh.is_empty()
    }

    /// The default inventory, if it exists and neither an option nor a variable chooses hosts.
    pub fn unused_inventory(&self, home: &Path) -> Option<PathBuf> {
        let is_chosen = self.names_hosts() || variable(SSH_TARGET_VARIABLE).is_some();
        Some(default_inventory(home)).filter(|path| !is_chosen && path.exists())
    }

    pub fn flags(&self) -> Settings {
        Settings {
            cwd: self.cwd.clone(),
            toybox: self.toybox,
            toybox_command: self.toybox_command.clone(),
            codex_command: self.codex_command.clone(),
            codex_args: self.codex_arg.clone(),
            path_prepend: self.remote_path_prepend.clone(),
            ..Settings::default()
        }
    }

    /// The options that say where work is done, as a person would type them.
    pub fn choosing_args(&self) -> Vec<String> {
        let inventory = self.inventory.iter().map(|path| ("-i", path.display().to_string()));
        let options = inventory
            .chain(self.pattern.clone().map(|pattern| ("-H", pattern)))
            .chain(self.ssh.iter().map(|target| ("--ssh", target.clone())))
            .chain(self.cwd.clone().map(|cwd| ("--cwd", cwd)));
        options.flat_map(|(name, value)| [name.to_owned(), value]).collect()
    }

    /// The options that choose hosts and limit the work on them, as arguments for a later command.
    pub fn lasting_args(&self) -> Vec<String> {
        let text = |value: serde_json::Value| value.as_str().map(str::to_owned);
        let timeout = self.limits().timeout.map(|limit| limit.as_millis().to_string());
        let parallel = Some(self.parallel.get()).filter(|it| *it != Limits::default().parallel);
        let connect = Some(self.connect_timeout)
            .filter(|it| input::duration(CONNECT_TIMEOUT).ok() != Some(*it));
        let single = [
            ("inventory", self.inventory.as_ref().map(|path| path.to_string_lossy().into_owned())),
            ("hosts", self.pattern.clone()),
            ("cwd", self.cwd.clone()),
            ("toybox", text(serde_json::json!(self.toybox))),
            ("remote-path-prepend", self.remote_path_prepend.as_ref().map(|list| list.join(":"))),
            ("toybox-command", self.toybox_command.clone()),
            ("codex-command", self.codex_command.clone()),
            ("timeout-ms", timeout),
            ("parallel", parallel.map(|parallel| parallel.to_string())),
            ("connect-timeout", connect.map(|limit| format!("{}ms", limit.as_millis()))),
        ];
        let ssh = self.ssh.iter().map(|target| format!("--ssh={target}"));
        let codex = self.codex_arg.iter().flatten().map(|arg| format!("--codex-arg={arg}"));
        let single = single.into_iter().filter_map(|(name, it)| Some(format!("--{name}={}", it?)));
        single.chain(ssh).chain(codex).collect()
    }

    pub fn selection(&self, home: &Path) -> Result<Selection, Error> {
        let target = variable(SSH_TARGET_VARIABLE).filter(|_| !self.names_hosts());
        let environment = Settings {
            cwd: variable("CODEX_TOYS_REMOTE_CWD"),
            path_prepend: variable("CODEX_TOYS_REMOTE_PATH_PREPEND")
                .map(|list| list.split(':').map(str::to_owned).collect()),
            toybox_command: variable("CODEX_TOYS_TOYBOX_COMMAND"),
            codex_command: variable("CODEX_TOYS_REMOTE_CODEX_COMMAND"),
            codex_args: list_variable("CODEX_TOYS_REMOTE_CODEX_ARGS")?,
            ..Settings::default()
        };
        Ok(Selection {
            inventory: self.inventory.clone(),
            default_inventory: Some(default_inventory(home)),
            pattern: self.pattern.clone(),
            ssh: self.ssh.iter().cloned().chain(target).collect(),
            flags: self.flags(),
            environment,
            local_environment: local_environment()?,
            home: home.to_owned(),
        })
    }
}

/// How codex-toys' variables say to start Codex on this machine.
pub fn local_environment() -> Result<Settings, Error> {
    Ok(Settings {
        codex_command: variable("CODEX_TOYS_CODEX_COMMAND"),
        codex_args: list_variable("CODEX_TOYS_CODEX_ARGS")?,
        ..Settings::default()
    })
}

pub fn default_inventory(home: &Path) -> PathBuf {
    let usual = || xdg("XDG_CONFIG_HOME", home, ".config").join("fleet.toml");
    variable("CODEX_FLEET_INVENTORY").map_or_else(usual, PathBuf::from)
}

/// Our folder under one of the XDG base folders.
pub fn xdg(name: &str, home: &Path, usual: &str) -> PathBuf {
    let chosen = variable(name).map(PathBuf::from).filter(|path| path.is_absolute());
    chosen.unwrap_or_else(|| home.join(usual)).join("codex-fleet")
}

/// An empty variable is one that is not set.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn list_variable(name: &str) -> Result<Option<Vec<String>>, Error> {
    let list = variable(name).map(|text| serde_json::from_str(&text)).transpose();
    list.map_err(|error| Error::usage(format!("{name} is not a JSON array of strings: {error}")))
}

fn toybox(text: &str) -> Result<ToyboxChoice, &'static str> {
    serde_json::from_value(text.into())
        .map_err(|_| "it is one of auto, builtin, codex-toys and none")
}
