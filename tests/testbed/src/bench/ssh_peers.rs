//! The command lines of other programs that run a command on many hosts.

use std::fmt;

use super::measure::TimedCommand;
use super::usage::KeptProcesses;
use crate::{TestFleet, paths};

/// A file on the controller with a host's name on each line.
pub(super) const HOST_LIST: &str = "./hosts";

#[derive(Clone, Copy)]
pub(super) enum ConnectionState {
    First,
    Warm,
}

impl ConnectionState {
    /// The peers split their options at spaces, so the file is named from the folder where they run.
    pub fn ssh_config(self) -> &'static str {
        match self {
            Self::First => "ssh_config",
            Self::Warm => "ssh_config.warm",
        }
    }

    pub fn ssh_options(self) -> String {
        format!("-F {}", self.ssh_config())
    }
}

impl fmt::Display for ConnectionState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::First => "first command",
            Self::Warm => "warm",
        })
    }
}

/// Writes the files that the peers read, in the controller's home.
pub(super) fn configure(fleet: &TestFleet) {
    let laptop = &fleet.controller;
    let config = std::fs::read_to_string(&fleet.sshd().ssh_config).unwrap();
    // A socket's path must be short, so it is relative. The masters end when sshd does.
    let persist = "ControlMaster auto\nControlPersist 1h\nControlPath .ssh/%n\n";
    laptop.write(ConnectionState::Warm.ssh_config(), format!("{persist}{config}"));
    laptop.write(ConnectionState::First.ssh_config(), config);
    laptop.write(".ssh/known_hosts", std::fs::read(&fleet.sshd().known_hosts).unwrap());
    let names: String = fleet.hosts.iter().map(|host| format!("{}\n", host.name)).collect();
    laptop.write(HOST_LIST, names);
}

/// A peer that runs `ssh` with the options of `state`. A warm one must leave a master for each host.
pub(super) fn over_openssh<'a>(
    name: &str,
    fleet: &'a TestFleet,
    state: ConnectionState,
    words: &[&str],
) -> TimedCommand<'a> {
    match state {
        ConnectionState::First => TimedCommand::new(name, fleet, words),
        ConnectionState::Warm => {
            TimedCommand::new(&format!("{name}, with ControlPersist"), fleet, words)
                .keeps(KeptProcesses::SshMasters)
                .check(|_| KeptProcesses::SshMasters.pids(fleet).len() == fleet.hosts.len())
        }
    }
}

/// Runs the words for all hosts at once, with each host's name in place of `{}`.
pub(super) fn under_xargs<'a>(
    name: &str,
    fleet: &'a TestFleet,
    state: ConnectionState,
    words: &[&str],
) -> TimedCommand<'a> {
    let words = [&["xargs", "-a", HOST_LIST, "-P32", "-I{}"], words].concat();
    over_openssh(&format!("{name} under xargs"), fleet, state, &words)
}

pub(super) fn ssh_loop<'a>(fleet: &'a TestFleet, command: &str) -> TimedCommand<'a> {
    let state = ConnectionState::First;
    under_xargs("ssh", fleet, state, &["ssh", "-nF", state.ssh_config(), "{}", command])
}

pub(super) fn pdsh<'a>(
    fleet: &'a TestFleet,
    state: ConnectionState,
    command: &str,
) -> TimedCommand<'a> {
    let options = format!("PDSH_SSH_ARGS_APPEND={}", state.ssh_options());
    let list = format!("^{HOST_LIST}");
    over_openssh(
        "pdsh",
        fleet,
        state,
        &["env", &options, "pdsh", "-Rssh", "-Sf32", "-w", &list, command],
    )
}

/// bssh has its own SSH client, and keeps no connection. It refuses much of an ssh_config, so it gets an
/// empty one and the hosts' addresses. It reads `.ssh/known_hosts` in the controller's home.
pub(super) fn bssh<'a>(fleet: &'a TestFleet, command: &str) -> TimedCommand<'a> {
    let sshd = fleet.sshd();
    let port =
        |index: usize| fleet.relays.get(index).map_or(sshd.port, |relay| relay.address.port());
    let hosts = fleet.hosts.iter().enumerate();
    let hosts =
        hosts.map(|(index, host)| format!("{}@{}:{}", sshd.user, host.address, port(index)));
    let hosts = Vec::from_iter(hosts).join(",");
    let config = fleet.controller.write("bssh_config", "");
    let program = paths::tools().join("bssh/bin/bssh");
    let [program, config, key] =
        [&program, &config, &sshd.client_key].map(|path| path.to_str().unwrap());
    let options = ["--parallel=32", "--require-all-success", "--strict-host-key-checking=yes"];
    let words =
        [&[program, "-F", config, "-i", key, "-H", &hosts], &options[..], &[command]].concat();
    TimedCommand::new("bssh", fleet, &words)
}
