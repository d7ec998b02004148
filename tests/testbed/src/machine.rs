//! A host with a hostname and a small disk of its own, in namespaces that need no root.

use std::process::Command;

use crate::host::Host;
use crate::paths::quote;
use crate::process::Signal;
use crate::run::Running;

/// Where codex-fleet keeps its state, on a host and on a controller.
const STATE: &str = ".local/state";

/// Every later command of the host runs in the namespaces. Its state starts empty, and a test sees
/// it only through [`Host::sh`].
pub struct Machine {
    host: Host,
    /// A shell that keeps the namespaces alive, and has the right to change them.
    keeper: Running,
}

impl Machine {
    #[track_caller]
    pub fn of(host: &Host) -> Self {
        std::fs::create_dir_all(host.home.join(STATE)).unwrap();
        let mut unshare = Command::new("unshare");
        unshare.args(["--map-current-user", "--keep-caps", "--mount", "--uts", "sh"]);
        let keeper = Running::start(unshare.current_dir(&host.home));
        let mut machine = Self { host: host.clone(), keeper };
        machine.run(&format!("mount -t tmpfs -o size=48m none {STATE}"));
        // The script that enters the host starts again inside the namespaces.
        host.add_to_entry(&format!(
            r#"[ -n "${{TESTBED_MACHINE-}}" ] || exec nsenter --target {} --user --mount --uts \
                --preserve-credentials env -C "$PWD" TESTBED_MACHINE=1 /bin/sh "$0" "$@""#,
            machine.keeper.pid()
        ));
        machine
    }

    /// Processes that are running go on under the new name.
    #[track_caller]
    pub fn rename(&mut self, hostname: &str) {
        self.run(&format!("hostname {}", quote(hostname)));
    }

    /// Leaves no room on the disk that holds `~/.local/state`.
    #[track_caller]
    pub fn fill_disk(&mut self) {
        self.run(&format!("! cat /dev/zero >{STATE}/filler 2>/dev/null"));
    }

    #[track_caller]
    pub fn free_disk(&mut self) {
        self.run(&format!("rm {STATE}/filler"));
    }

    /// Ends the host's processes with no time to react to each other's end. False if there were none.
    pub fn reboot(&self) -> bool {
        let mut had_processes = false;
        crate::wait::eventually("the host is down", || {
            let processes = self.host.processes();
            for signal in [Signal::STOP, Signal::KILL] {
                processes.iter().for_each(|process| process.signal(signal));
            }
            had_processes |= !processes.is_empty();
            processes.is_empty()
        });
        had_processes
    }

    #[track_caller]
    fn run(&mut self, command: &str) {
        let status = self.keeper.send(format!("{command}; echo $?\n")).line();
        assert_eq!(status, "0", "{command}\n{:?}", self.keeper.so_far());
    }
}
