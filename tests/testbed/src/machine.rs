//! Gives a test host its own hostname and a small disk, in namespaces that need no root, so that a test
//! can rename it, fill its disk or reboot it.

use std::process::Command;

use crate::host::TestHost;
use crate::paths::quote;
use crate::process::Signal;
use crate::run::RunningCommand;

/// Where codex-fleet keeps its state, on a host and on a controller.
const STATE: &str = ".local/state";

/// Every later command of the host runs in the namespaces. Its state folder starts empty, and a test
/// can read it only through [`TestHost::sh`].
pub struct IsolatedHost {
    host: TestHost,
    /// Keeps the namespaces alive, and has the capabilities to change them.
    namespace_shell: RunningCommand,
}

impl IsolatedHost {
    #[track_caller]
    pub fn of(host: &TestHost) -> Self {
        std::fs::create_dir_all(host.home.join(STATE)).unwrap();
        let mut unshare = Command::new("unshare");
        unshare.args(["--map-current-user", "--keep-caps", "--mount", "--uts", "sh"]);
        let namespace_shell = RunningCommand::start(unshare.current_dir(&host.home));
        let mut machine = Self { host: host.clone(), namespace_shell };
        machine.run(&format!("mount -t tmpfs -o size=48m none {STATE}"));
        // Make the host's entry script run itself again inside the namespaces.
        host.add_to_entry(&format!(
            r#"[ -n "${{TESTBED_MACHINE-}}" ] || exec nsenter --target {} --user --mount --uts \
                --preserve-credentials env -C "$PWD" TESTBED_MACHINE=1 /bin/sh "$0" "$@""#,
            machine.namespace_shell.pid()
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

    /// Stops and then kills all of the host's processes, so that none reacts to another's exit. Returns
    /// false if there were none.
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

    /// Runs a command in the home, with the capabilities to change the namespaces.
    #[track_caller]
    pub fn run(&mut self, command: &str) {
        let status = self.namespace_shell.send(format!("{command}; echo $?\n")).line();
        assert_eq!(status, "0", "{command}\n{:?}", self.namespace_shell.so_far());
    }
}
