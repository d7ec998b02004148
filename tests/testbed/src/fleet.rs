//! A running test fleet, and the ways to run `codex-fleet` against it.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use toml::{Table, Value};

use crate::host::{HostSet, TestHost};
use crate::model::Model;
use crate::paths::{self, quote};
use crate::process::LiveProcess;
use crate::relay::Relay;
use crate::run::{FinishedCommand, RunningCommand};
use crate::sshd::Sshd;
use crate::toys::Dialect;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum TransportKind {
    Ssh,
    /// A `connect` command.
    Connect,
    /// No inventory is used. There is a single host, `local`, which is also the controller.
    Local,
}

/// What the hosts have installed. The inventory leaves `toybox` at `auto`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstalledToybox {
    None,
    Builtin,
    Toys(Dialect),
}

/// Hosts with real Codex and a git repository in `~/repo`, the model that they call, and a
/// controller. Dropping it ends every process on all of them.
pub struct TestFleet {
    pub transport: TransportKind,
    pub toybox: InstalledToybox,
    /// Whether `persist` has the users' default. Otherwise it is 0.
    pub is_warm: bool,
    pub inventory: PathBuf,
    /// Where `codex-fleet` runs. Its journal is under `.local/state` in this home.
    pub controller: TestHost,
    // Fields drop in this order, so that the relays and sshd cannot start a process after the hosts are
    // cleared.
    pub(crate) relays: Vec<Relay>,
    pub(crate) sshd: Option<Sshd>,
    pub(crate) _controller_set: HostSet,
    pub hosts: HostSet,
    pub model: Model,
}

impl TestFleet {
    /// Runs `codex-fleet` on the whole fleet, unless `args` narrow it with `-H`.
    #[track_caller]
    pub fn run(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> FinishedCommand {
        FinishedCommand::of(self.command().args(args))
    }

    /// As [`run`](Self::run), without waiting. Its stdin stays open, so it is given `-n`.
    #[track_caller]
    pub fn spawn(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> RunningCommand {
        RunningCommand::start(self.command().arg("-n").args(args))
    }

    /// As [`spawn`](Self::spawn), on a terminal of 24 rows and 100 columns. All that the terminal
    /// is sent comes as stdout.
    #[track_caller]
    pub fn terminal(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> RunningCommand {
        let mut command = self.command();
        let words: Vec<_> = command.args(args).get_args().map(quote).collect();
        let script = format!("stty rows 24 cols 100 && exec /bin/sh {}", words.join(" "));
        let mut terminal = self.controller.command("env");
        terminal.args([
            "TERM=xterm-256color",
            "SHELL=/bin/sh",
            "script",
            "-qefc",
            &script,
            "/dev/null",
        ]);
        RunningCommand::start(terminal.current_dir(command.get_current_dir().unwrap()))
    }

    /// `codex-fleet` with the whole fleet selected, for [`FinishedCommand::of`] or [`RunningCommand::start`].
    pub fn command(&self) -> Command {
        self.command_on(&self.controller)
    }

    /// As [`command`](Self::command), from [another controller](Self::another_controller).
    pub fn command_on(&self, controller: &TestHost) -> Command {
        let mut command = controller.command(paths::codex_fleet());
        match self.transport {
            TransportKind::Local => command.current_dir(controller.workspace()),
            TransportKind::Ssh | TransportKind::Connect => command.arg("-i").arg(&self.inventory),
        };
        command
    }

    /// `codex-fleet` with nothing selected. `--ssh host1` works, since the controller's `ssh` has
    /// the fleet's settings.
    pub fn bare_command(&self) -> Command {
        self.controller.command(paths::codex_fleet())
    }

    /// A second controller that can reach the fleet, with its own journal. It keeps no connections.
    pub fn another_controller(&self) -> HostSet {
        let laptop = HostSet::named(["laptop".into()]);
        self.configure_controller(&laptop[0]);
        laptop
    }

    /// Merges TOML into the inventory, key by key: `[hosts.host2]\ngroups = ["gpu"]`.
    #[track_caller]
    pub fn configure(&self, toml: &str) {
        let mut inventory: Table =
            std::fs::read_to_string(&self.inventory).unwrap().parse().unwrap();
        merge(&mut inventory, toml.parse().unwrap());
        paths::write(&self.inventory, inventory.to_string());
    }

    #[track_caller]
    pub fn host(&self, name: &str) -> &TestHost {
        &self.hosts[self.index(name)]
    }

    #[track_caller]
    pub fn sshd(&self) -> &Sshd {
        self.sshd.as_ref().expect("this fleet is not reached over SSH")
    }

    /// The relay in front of a host, for cutting or freezing its link.
    #[track_caller]
    pub fn link(&self, name: &str) -> &Relay {
        self.relays.get(self.index(name)).expect("start the fleet over SSH, with `relays()`")
    }

    /// Delays the link to every host. The fleet must have relays.
    pub fn set_round_trip(&self, time: Duration) {
        self.hosts.iter().for_each(|host| self.link(&host.name).set_delay(time / 2));
    }

    /// What is running on the hosts, detached or not.
    pub fn processes(&self) -> Vec<LiveProcess> {
        self.hosts.processes()
    }

    /// The controller's helpers, which keep the connections of a warm fleet.
    pub fn helpers(&self) -> Vec<LiveProcess> {
        let mut processes = self.controller.processes();
        processes.retain(|process| process.command.ends_with("codex-fleet helper"));
        processes
    }

    /// Asserts that every process on the hosts ends by itself, once the kept connections are closed.
    #[track_caller]
    pub fn wait_until_idle(&self) {
        if self.is_warm && self.sshd.is_some() {
            FinishedCommand::of(self.bare_command().arg("disconnect"));
        }
        let idle = crate::wait::poll(|| {
            // `disconnect` cannot reach a spare with no kept link, or whose turn has ended since.
            let has_spare = |host: &&TestHost| {
                host.processes().iter().any(|process| process.command.contains("toybox spare"))
            };
            for host in self.hosts.iter().filter(|_| self.is_warm).filter(has_spare) {
                host.sh("rm -f .local/state/codex-fleet/spares/*");
            }
            self.processes().is_empty()
        });
        assert!(idle, "processes were left: {:#?}", self.processes());
    }

    pub(crate) fn configure_controller(&self, controller: &TestHost) {
        controller.set_env("XDG_CONFIG_HOME", controller.home.join(".config"));
        controller.set_env("XDG_STATE_HOME", controller.home.join(".local/state"));
        let include = self.sshd.as_ref().map(|sshd| format!("Include {:?}\n", sshd.ssh_config));
        let config = controller.write(".ssh/config", include.unwrap_or_default());
        // OpenSSH finds ~/.ssh from the account and ignores HOME, so wrap it with -F. A later -F
        // overrides ours.
        let ssh = format!(r#"exec {} -F {} "$@""#, quote(paths::system("ssh")), quote(config));
        controller.script("bin/ssh", &ssh);
    }

    pub(crate) fn write_inventory(&self) {
        let mut text = String::from("[defaults]\ncwd = \"~/repo\"\n");
        if let Some(sshd) = &self.sshd {
            text += &format!("ssh_config = {}\n", Value::from(sshd.ssh_config.to_str().unwrap()));
        }
        for host in self.hosts.iter() {
            text += &format!("\n[hosts.{}]\n", host.name);
            if self.sshd.is_none() {
                text += &format!("connect = {}\n", Value::from(host.connect()));
            }
        }
        paths::write(&self.inventory, text);
    }

    #[track_caller]
    fn index(&self, name: &str) -> usize {
        self.hosts.iter().position(|host| host.name == name).expect("no such host")
    }
}

fn merge(into: &mut Table, from: Table) {
    for (key, value) in from {
        match (into.get_mut(&key), value) {
            (Some(Value::Table(old)), Value::Table(new)) => merge(old, new),
            (_, value) => drop(into.insert(key, value)),
        }
    }
}
