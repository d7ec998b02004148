//! Reads what a process would pass on to a runner that it started. Linux only.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use rustix::process::{Pid, getpriority_process};

use crate::codex::ProcessVariables;
use crate::session::TURN_VARIABLE;

/// These name one connection, which a turn outlives anyway, or are set again by every shell.
const PASSING_VARIABLES: [&str; 7] =
    ["SSH_CLIENT", "SSH_CONNECTION", "XDG_SESSION_ID", "_", "OLDPWD", "SHLVL", TURN_VARIABLE];

/// How the inherited lines of `/proc/PID/status` begin.
const INHERITED_STATUS: [&str; 9] = [
    "Umask",
    "Uid",
    "Gid",
    "Groups",
    "Cap",
    "NoNewPrivs",
    "Seccomp",
    "Cpus_allowed",
    "Mems_allowed",
];

/// The program, and the process's view of the machine.
const LINKS: [&str; 8] =
    ["exe", "root", "ns/ipc", "ns/mnt", "ns/net", "ns/pid", "ns/user", "ns/uts"];

/// Two processes with equal contexts give a turn the same environment, rights and limits.
#[derive(PartialEq)]
pub(super) struct ProcessContext {
    pub variables: ProcessVariables,
    attributes: Vec<String>,
    links: [Option<(u64, u64)>; LINKS.len()],
    priority: i32,
}

impl ProcessContext {
    pub fn of(pid: Pid) -> io::Result<Self> {
        let folder = PathBuf::from(format!("/proc/{}", pid.as_raw_nonzero()));
        let read = |name| {
            fs::read(folder.join(name)).map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
        };
        let environment = read("environ")?;
        let pairs = environment.split('\0').filter_map(|entry| entry.split_once('='));
        let mut variables: ProcessVariables =
            pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        if variables.contains_key("SSH_CONNECTION") {
            // A turn reaches a forwarded agent through a link, so only its presence matters.
            variables.entry("SSH_AUTH_SOCK".to_owned()).and_modify(String::clear);
        }
        variables.retain(|name, _| !PASSING_VARIABLES.contains(&name.as_str()));

        let status = read("status")?;
        let status =
            status.lines().filter(|line| INHERITED_STATUS.iter().any(|key| line.starts_with(key)));
        // The limit on file locks is a turn's mark, which no runner inherits.
        let limits = read("limits")?;
        let limits = limits.lines().filter(|line| !line.starts_with("Max file locks"));
        // systemd gives each login a control group of its own, below the account's.
        let groups = read("cgroup").unwrap_or_default();
        let groups = groups.lines().filter_map(|line| line.split("/session-").next());
        let mut attributes: Vec<_> = status.chain(limits).chain(groups).map(String::from).collect();
        attributes.extend(read("attr/current").ok());

        let identity =
            |name| folder.join(name).metadata().ok().map(|file| (file.dev(), file.ino()));
        let priority = getpriority_process(Some(pid))?;
        Ok(Self { variables, attributes, links: LINKS.map(identity), priority })
    }
}
