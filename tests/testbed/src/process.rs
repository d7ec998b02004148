//! Finds and ends the processes that a fixture started, and no others.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use rustix::process::Pid;
pub use rustix::process::Signal;

/// Set for all that runs on a host, to a path in the fixture's own folder. Detaching does not shed it.
pub(crate) const MARKER: &str = "TESTBED_HOME";

/// A process that was alive when it was listed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Process {
    pub pid: u32,
    /// Its arguments, joined by spaces.
    pub command: String,
}

impl Process {
    /// Does nothing if the process has ended.
    pub fn signal(&self, signal: Signal) {
        send(self.pid, signal);
    }
}

/// Live processes whose marker lies in `folder`.
pub(crate) fn marked(folder: &Path) -> Vec<Process> {
    let prefix = format!("{MARKER}=");
    let is_marked = |pid: &u32| {
        proc(*pid, "environ")
            .split(|byte| *byte == 0)
            .filter_map(|entry| entry.strip_prefix(prefix.as_bytes()))
            .any(|value| Path::new(std::ffi::OsStr::from_bytes(value)).starts_with(folder))
    };
    let describe = |pid| {
        let words = String::from_utf8_lossy(&proc(pid, "cmdline")).replace('\0', " ");
        Process { pid, command: words.trim_end().to_owned() }
    };
    pids().filter(is_marked).map(describe).collect()
}

/// Kills what [`marked`] finds, again and again, since a process may fork as it dies.
pub(crate) fn kill_marked(folder: &Path) {
    let deadline = std::time::Instant::now() + crate::PATIENCE;
    while let left @ [_, ..] = &marked(folder)[..]
        && std::time::Instant::now() < deadline
    {
        left.iter().for_each(|process| process.signal(Signal::KILL));
    }
}

/// The processes below `root` that have its name: for sshd, those that hold connections.
pub(crate) fn forks(root: u32) -> Vec<u32> {
    let family: Vec<_> = pids().filter_map(|pid| Some((pid, parent_and_name(pid)?))).collect();
    let Some((_, name)) = parent_and_name(root) else { return Vec::new() };
    let (mut found, mut next) = (vec![root], 0);
    while let Some(&pid) = found.get(next) {
        let children = family.iter().filter(|(_, it)| it.0 == pid && it.1.starts_with(&name));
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
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    stdout.strip_suffix('\n').unwrap_or(&stdout).to_owned()
}

fn pids() -> impl Iterator<Item = u32> {
    let entries = std::fs::read_dir("/proc").expect("the test fleet needs Linux");
    entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

fn parent_and_name(pid: u32) -> Option<(u32, String)> {
    let stat = String::from_utf8(proc(pid, "stat")).ok()?;
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
    Some((rest.split(' ').nth(1)?.parse().ok()?, name.to_owned()))
}

/// Empty for a process that has ended, or is another account's.
fn proc(pid: u32, file: &str) -> Vec<u8> {
    std::fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default()
}
