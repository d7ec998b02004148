//! Finds and ends the processes that a fixture started, and no others.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use rustix::process::Pid;
pub use rustix::process::Signal;

/// The variable that marks every process of a host, detached ones too. Its value is the host's home.
pub(crate) const MARKER: &str = "TESTBED_HOME";

/// A process that was alive when it was listed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LiveProcess {
    pub pid: u32,
    /// Its arguments, joined by spaces.
    pub command: String,
}

impl LiveProcess {
    /// Does nothing if the process has ended.
    pub fn signal(&self, signal: Signal) {
        send(self.pid, signal);
    }
}

/// Live processes whose marker lies in `folder`.
pub(crate) fn marked(folder: &Path) -> Vec<LiveProcess> {
    let prefix = format!("{MARKER}=");
    let is_marked = |pid: &u32| {
        read_proc_file(*pid, "environ")
            .split(|byte| *byte == 0)
            .filter_map(|entry| entry.strip_prefix(prefix.as_bytes()))
            .any(|value| Path::new(std::ffi::OsStr::from_bytes(value)).starts_with(folder))
    };
    let describe = |pid| {
        let words = String::from_utf8_lossy(&read_proc_file(pid, "cmdline")).replace('\0', " ");
        LiveProcess { pid, command: words.trim_end().to_owned() }
    };
    pids().filter(is_marked).map(describe).collect()
}

/// Kills the [`marked`] processes until none is left, since a process may fork before it dies.
pub(crate) fn kill_marked(folder: &Path) {
    let deadline = std::time::Instant::now() + crate::WAIT_LIMIT;
    while let left @ [_, ..] = &marked(folder)[..]
        && std::time::Instant::now() < deadline
    {
        left.iter().for_each(|process| process.signal(Signal::KILL));
    }
}

/// The descendants of `root` that have its name. For sshd, these hold the connections.
pub(crate) fn forks(root: u32) -> Vec<u32> {
    let processes: Vec<_> = pids().filter_map(|pid| Some((pid, parent_and_name(pid)?))).collect();
    let Some((_, name)) = parent_and_name(root) else { return Vec::new() };
    let mut found = vec![root];
    let mut next = 0;
    while let Some(&pid) = found.get(next) {
        let children = processes
            .iter()
            .filter(|(_, (parent, own_name))| *parent == pid && own_name.starts_with(&name));
        found.extend(children.map(|(child, _)| *child));
        next += 1;
    }
    found.split_off(1)
}

pub(crate) fn send(pid: u32, signal: Signal) {
    let _ = rustix::process::kill_process(Pid::from_raw(pid as i32).unwrap(), signal);
}

/// Runs a command that must succeed, and gives its stdout without the last newline.
#[track_caller]
pub(crate) fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    stdout.strip_suffix('\n').unwrap_or(&stdout).to_owned()
}

pub(crate) fn pids() -> impl Iterator<Item = u32> {
    let entries = std::fs::read_dir("/proc").expect("the test fleet needs Linux");
    entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

fn parent_and_name(pid: u32) -> Option<(u32, String)> {
    let stat = String::from_utf8(read_proc_file(pid, "stat")).ok()?;
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
    Some((rest.split(' ').nth(1)?.parse().ok()?, name.to_owned()))
}

/// Empty for a process that has ended, or is another account's.
pub(crate) fn read_proc_file(pid: u32, file: &str) -> Vec<u8> {
    std::fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default()
}
