//! The options that every command takes: the hosts, the limits on the work, and the output format.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{ArgAction, Args, ValueHint};
use clap_complete::ArgValueCompleter;

use super::environment::{self, default_inventory, local_settings, variable};
use super::output::OutputFormat;
use super::{CommandResult, completions};
use crate::fleet::{BatchSize, FleetLimits};
use crate::inventory::{HostSelection, HostSettings};
use crate::protocol::ToyboxChoice;
use crate::text::parse_duration;

#[derive(Args, Clone)]
pub struct GlobalOptions {
    /// The inventory file; without -H, all its hosts are selected [default: $CODEX_FLEET_INVENTORY, or ~/.config/codex-fleet/fleet.toml]
    #[arg(short, long, global = true, value_name = "FILE", help_heading = HOSTS, value_hint = ValueHint::FilePath)]
    pub inventory: Option<PathBuf>,
    /// The hosts to act on: all, names, groups, globs or ranges, joined by commas; &g keeps only those in g, and !x leaves x out
    #[arg(short = 'H', long = "hosts", global = true, value_name = "PATTERN", help_heading = HOSTS)]
    #[arg(add = ArgValueCompleter::new(completions::hosts))]
    pub pattern: Option<String>,
    /// An SSH destination outside the inventory; repeatable, and may hold a range
    #[arg(long, alias = "ssh-target", global = true, value_name = "TARGET", help_heading = HOSTS)]
    pub ssh: Vec<String>,
    /// The folder to work in on each host
    #[arg(long, global = true, value_name = "DIR", help_heading = HOSTS)]
    pub cwd: Option<String>,
    /// The server to run in front of Codex: auto, builtin, codex-toys or none
    #[arg(long, global = true, value_name = "KIND", help_heading = HOSTS, hide_short_help = true, value_parser = parse_toybox)]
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

    /// The most hosts to work on at once
    #[arg(long, global = true, value_name = "N", default_value = "32", help_heading = LIMITS)]
    parallel: NonZeroUsize,
    /// The time limit on each host, or 0 for none [default: 2h for a turn, 90s for a call, none for exec]
    #[arg(long, global = true, value_name = "DURATION", value_parser = parse_duration, help_heading = LIMITS)]
    timeout: Option<Duration>,
    /// --timeout in milliseconds, as codex-toys takes it
    #[arg(long, global = true, value_name = "MS", conflicts_with = "timeout", help_heading = LIMITS, hide_short_help = true)]
    timeout_ms: Option<u64>,
    /// The time limit for connecting to a host, and again for its shell to answer
    #[arg(long, global = true, value_name = "DURATION", default_value = CONNECT_TIMEOUT, value_parser = parse_duration, help_heading = LIMITS, hide_short_help = true)]
    connect_timeout: Duration,
    /// Roll out in batches, such as 1,25%; the last size repeats, and a failure stops the rest
    #[arg(long, global = true, value_name = "SIZES", value_delimiter = ',', help_heading = LIMITS)]
    batch: Vec<BatchSize>,
    /// Start no more work once the failures exceed this number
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
    /// Print no colours, as when NO_COLOR is set
    #[arg(long, global = true, help_heading = OUTPUT, hide_short_help = true)]
    pub no_color: bool,
    /// Log each step to stderr; -vv logs more
    #[arg(short, long, global = true, action = ArgAction::Count, help_heading = OUTPUT)]
    pub verbose: u8,
}

const CONNECT_TIMEOUT: &str = "15s";

const SSH_TARGET_VARIABLE: &str = "CODEX_TOYS_REMOTE_SSH_TARGET";

const HOSTS: &str = "Hosts";
const LIMITS: &str = "Limits";
const OUTPUT: &str = "Input and output";

/// Stands for "no limit". Unlike `Duration::MAX`, it can be multiplied without overflow.
const NO_LIMIT: Duration = Duration::from_secs(365 * 24 * 60 * 60);

impl GlobalOptions {
    pub fn format(&self) -> OutputFormat {
        match (self.json, self.jsonl) {
            (true, _) => OutputFormat::Json,
            (_, true) => OutputFormat::Jsonl,
            _ => OutputFormat::Text,
        }
    }

    pub fn limits(&self) -> FleetLimits {
        FleetLimits {
            parallel: self.parallel.get(),
            timeout: self.timeout.or(self.timeout_ms.map(Duration::from_millis)),
            batch: self.batch.clone(),
            max_failures: self.max_failures,
        }
    }

    pub fn connect_timeout(&self) -> Duration {
        if self.connect_timeout.is_zero() { NO_LIMIT } else { self.connect_timeout.min(NO_LIMIT) }
    }

    /// Whether the command line chooses hosts. The environment is not considered.
    pub fn chooses_hosts(&self) -> bool {
        self.inventory.is_some() || self.pattern.is_some() || !self.ssh.is_empty()
    }

    /// The default inventory, if it exists and neither an option nor a variable chooses hosts.
    pub fn unused_inventory(&self, home: &Path) -> Option<PathBuf> {
        let is_chosen = self.chooses_hosts() || variable(SSH_TARGET_VARIABLE).is_some();
        Some(default_inventory(home)).filter(|path| !is_chosen && path.exists())
    }

    /// The host settings that the options give. They override those of the inventory.
    pub fn host_settings(&self) -> HostSettings {
        HostSettings {
            cwd: self.cwd.clone(),
            toybox: self.toybox,
            toybox_command: self.toybox_command.clone(),
            codex_command: self.codex_command.clone(),
            codex_args: self.codex_arg.clone(),
            path_prepend: self.remote_path_prepend.clone(),
            ..HostSettings::default()
        }
    }

    /// The options that choose the hosts and the workspace, for the commands that hints suggest.
    pub fn host_args(&self) -> Vec<String> {
        let inventory = self.inventory.iter().map(|path| ("-i", path.display().to_string()));
        let options = inventory
            .chain(self.pattern.clone().map(|pattern| ("-H", pattern)))
            .chain(self.ssh.iter().map(|target| ("--ssh", target.clone())))
            .chain(self.cwd.clone().map(|cwd| ("--cwd", cwd)));
        options.flat_map(|(name, value)| [name.to_owned(), value]).collect()
    }

    /// The options that choose hosts and limit the work on them, as arguments to store for a later
    /// command. Options that have their default value are left out.
    pub fn args_to_store(&self) -> Vec<String> {
        let timeout = self.limits().timeout.map(|limit| limit.as_millis().to_string());
        let parallel =
            Some(self.parallel.get()).filter(|hosts| *hosts != FleetLimits::default().parallel);
        let connect = Some(self.connect_timeout)
            .filter(|limit| parse_duration(CONNECT_TIMEOUT) != Ok(*limit));
        let options = [
            ("inventory", self.inventory.as_ref().map(|path| path.to_string_lossy().into_owned())),
            ("hosts", self.pattern.clone()),
            ("cwd", self.cwd.clone()),
            ("toybox", serde_json::json!(self.toybox).as_str().map(str::to_owned)),
            ("remote-path-prepend", self.remote_path_prepend.as_ref().map(|list| list.join(":"))),
            ("toybox-command", self.toybox_command.clone()),
            ("codex-command", self.codex_command.clone()),
            ("timeout-ms", timeout),
            ("parallel", parallel.map(|parallel| parallel.to_string())),
            ("connect-timeout", connect.map(|limit| format!("{}ms", limit.as_millis()))),
        ];
        let ssh = self.ssh.iter().map(|target| format!("--ssh={target}"));
        let codex = self.codex_arg.iter().flatten().map(|arg| format!("--codex-arg={arg}"));
        let as_argument = |(name, value): (_, Option<_>)| Some(format!("--{name}={}", value?));
        options.into_iter().filter_map(as_argument).chain(ssh).chain(codex).collect()
    }

    pub fn selection(&self, home: &Path) -> CommandResult<HostSelection> {
        let target = variable(SSH_TARGET_VARIABLE).filter(|_| !self.chooses_hosts());
        Ok(HostSelection {
            inventory: self.inventory.clone(),
            default_inventory: Some(default_inventory(home)),
            pattern: self.pattern.clone(),
            ssh: self.ssh.iter().cloned().chain(target).collect(),
            flags: self.host_settings(),
            environment: environment::remote_settings()?,
            local_environment: local_settings()?,
            home: home.to_owned(),
            on_note: Some(super::output::write_stderr),
        })
    }
}

fn parse_toybox(text: &str) -> Result<ToyboxChoice, &'static str> {
    serde_json::from_value(text.into()).map_err(|_| "choose auto, builtin, codex-toys or none")
}
