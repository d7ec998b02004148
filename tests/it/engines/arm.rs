//! The build for Linux on Arm, under qemu. Codex, git and the shell are this machine's own.

use testbed::{FinishedCommand, FleetBuilder, InstalledToybox, TransportKind};

use crate::common::*;

/// Linux 6.7 and later give a user namespace its own table of formats. An older one refuses the mount.
const RUN_ARM_PROGRAMS: &str = r"mount -t binfmt_misc none /proc/sys/fs/binfmt_misc
printf %s ':arm:M:18:\xb7\x00::/usr/bin/qemu-aarch64:' >/proc/sys/fs/binfmt_misc/register";

#[test]
#[ignore = "run by `make arm-test`"]
fn the_arm_build_installs_itself_and_its_runner_runs_a_turn() {
    testbed::in_own_namespaces(RUN_ARM_PROGRAMS, || {
        let program = std::env::var_os("CODEX_FLEET_ARM").expect("CODEX_FLEET_ARM names the build");
        let fleet = FleetBuilder::new(TransportKind::Connect, InstalledToybox::None).start();
        let host = &fleet.hosts[0];
        host.script("bin/uname", r#"/bin/uname "$@" | sed s/x86_64/aarch64/"#);
        let run = |args: &[&str]| {
            let mut command = fleet.controller.command(&program);
            FinishedCommand::of(command.args(["--json", "-i"]).arg(&fleet.inventory).args(args))
                .ok()
        };
        assert_eq!(result(&run(&["install"]))["action"], "installed");

        run(&[&["turn", "run", "gate: running\nwrite: new.txt Arm\nsay: done"], &WRITE[..]]
            .concat());
        fleet.model.wait_at("running", 1);
        let runners = processes(&fleet, "toybox run");
        let program_of = |pid| std::fs::read_link(format!("/proc/{pid}/exe")).unwrap();
        assert!(program_of(runners[0].pid).ends_with("qemu-aarch64"), "{runners:?}");
        fleet.model.release("running");
        assert_eq!(answers(&run(&["job", "wait", "last"])), ["done"]);
        run(&["job", "diff", "last"]).prints("+Arm");
        fleet.wait_until_idle();
    });
}
