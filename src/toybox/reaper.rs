//! Makes a runner the parent of every process that its turn orphans, so that it can kill them all.
//! Linux only. Elsewhere a turn's processes end with Codex, unless they have left its session.

use std::convert::Infallible;
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitOptions, getsid, kill_process, waitpid};

/// Adopts orphans, and reaps those that exit, as init would.
pub(super) async fn adopt_orphans() -> Infallible {
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_child_subreaper(Some(rustix::process::getpid()));
    loop {
        tokio::time::sleep(Duration::from_millis(500)).await;
        // tokio waits for the children in our own session.
        for child in children().filter(|child| getsid(Some(*child)) != getsid(None)) {
            let _ = waitpid(Some(child), WaitOptions::NOHANG);
        }
    }
}

/// A killed child's children become ours, so each pass of the loop kills one generation.
pub(super) fn kill_descendants() {
    loop {
        let killed: Vec<_> =
            children().filter(|child| kill_process(*child, Signal::KILL).is_ok()).collect();
        if killed.is_empty() {
            return;
        }
        for child in killed {
            let _ = waitpid(Some(child), WaitOptions::empty());
        }
    }
}

fn children() -> impl Iterator<Item = Pid> {
    let threads = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    let lists =
        threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("children")).ok());
    let pids = lists.collect::<String>();
    let pids: Vec<_> =
        pids.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect();
    pids.into_iter()
}
