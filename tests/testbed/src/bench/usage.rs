//! Reads from /proc what processes use that outlive a measured command: our helper and servers, and
//! the masters of OpenSSH's ControlPersist.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::{TestFleet, process};

/// The processes on the controller that work for a contender between its commands.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum KeptProcesses {
    None,
    Ours,
    SshMasters,
}

/// Measures kept processes from one moment on. One that starts later counts whole.
pub(super) struct UsageMeter<'a> {
    fleet: &'a TestFleet,
    kept: KeptProcesses,
    cpu_before: HashMap<u32, f64>,
}

impl KeptProcesses {
    pub fn pids(self, fleet: &TestFleet) -> Vec<u32> {
        match self {
            Self::None => Vec::new(),
            Self::Ours => {
                let mut processes = fleet.controller.processes();
                processes.retain(|process| process.command.contains("codex-fleet "));
                processes.iter().map(|process| process.pid).collect()
            }
            // A master overwrites its environment with its title, so it is known by its folder.
            Self::SshMasters => {
                let home = fleet.controller.home.canonicalize().unwrap();
                let is_master = |pid: &u32| {
                    read(*pid, "cmdline").contains("[mux]")
                        && std::fs::read_link(format!("/proc/{pid}/cwd"))
                            .is_ok_and(|cwd| cwd == home)
                };
                process::pids().filter(is_master).collect()
            }
        }
    }
}

impl<'a> UsageMeter<'a> {
    pub fn start(fleet: &'a TestFleet, kept: KeptProcesses) -> Self {
        let begin = |pid| {
            // This resets the process's peak resident size.
            let _ = std::fs::write(format!("/proc/{pid}/clear_refs"), "5");
            (pid, cpu_seconds(pid))
        };
        Self { fleet, kept, cpu_before: kept.pids(fleet).into_iter().map(begin).collect() }
    }

    /// The CPU time of all the processes, and the sum of their peak memory without their programs' pages.
    pub fn finish(self) -> (f64, f64) {
        let pids = self.kept.pids(self.fleet);
        let cpu =
            |pid: &u32| (cpu_seconds(*pid) - self.cpu_before.get(pid).unwrap_or(&0.0)).max(0.0);
        let own = |pid: &u32| memory(*pid, "VmHWM:") - memory(*pid, "RssFile:");
        (pids.iter().map(cpu).sum(), pids.iter().map(own).sum())
    }
}

/// Waits until the hosts and our helper have stopped working, or for ten seconds.
pub(super) fn settle(fleet: &TestFleet) {
    let used = || {
        let processes = [fleet.processes(), fleet.controller.processes()].concat();
        processes.iter().map(|process| cpu_seconds(process.pid)).sum::<f64>()
    };
    let deadline = Instant::now() + Duration::from_secs(10);
    let mut before = 0.0;
    while let now = used()
        && (now - before).abs() > 0.002
        && Instant::now() < deadline
    {
        before = now;
        std::thread::sleep(Duration::from_millis(80));
    }
}

/// A field of the process's `status`, in megabytes. It is 0 for a process that has ended.
pub(super) fn memory(pid: u32, field: &str) -> f64 {
    let status = read(pid, "status");
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap_or("0");
    megabytes(line.trim_end_matches("kB").trim().parse().unwrap())
}

pub(super) fn megabytes(kibibytes: f64) -> f64 {
    kibibytes * 1024.0 / 1e6
}

/// With that of the children that the process has waited for.
fn cpu_seconds(pid: u32) -> f64 {
    let stat = read(pid, "stat");
    let fields = stat.rsplit(") ").next().unwrap_or_default().split(' ');
    let ticks: f64 = fields.skip(11).take(4).filter_map(|field| field.parse::<f64>().ok()).sum();
    // A tick is 10 ms, which is more than an ssh master uses. The main thread's time is exact.
    let nanoseconds = read(pid, "schedstat").split(' ').next().and_then(|field| field.parse().ok());
    f64::max(ticks / 100.0, nanoseconds.unwrap_or(0.0) / 1e9)
}

fn read(pid: u32, file: &str) -> String {
    String::from_utf8_lossy(&process::read_proc_file(pid, file)).into_owned()
}
