//! Hosts that an engine provides: a real Slurm, a real Kubernetes API server, and Arm under qemu.

mod arm;
mod kubernetes;
mod slurm;

use std::path::{Path, PathBuf};

use testbed::{FleetBuilder, InstalledToybox, TestHost, TransportKind};

use crate::common::*;

fn project_file(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Waits until a script succeeds. Servers log to `~/*.log`, which a failure shows.
#[track_caller]
fn wait_for(host: &TestHost, script: &str) {
    struct ShowLogs<'a>(&'a TestHost);
    impl Drop for ShowLogs<'_> {
        fn drop(&mut self) {
            if std::thread::panicking() {
                eprintln!("{}", self.0.sh("tail -n 20 *.log || :"));
            }
        }
    }
    let _logs = ShowLogs(host);
    testbed::eventually(script, || {
        host.command("sh").args(["-ec", script]).output().unwrap().status.success()
    });
}

/// A new PID namespace for each command ends processes as `docker run` and Slurm's cgroups do.
#[test]
fn an_unwaited_turn_is_refused_where_detached_processes_are_killed() {
    let fleet =
        FleetBuilder::new(TransportKind::Connect, InstalledToybox::Builtin).hosts(2).start();
    let engine =
        "unshare --map-current-user --pid --fork --mount-proc".split(' ').map(String::from);
    let connect: Vec<_> = engine.chain(fleet.host("host2").connect()).collect();
    fleet.configure(&format!("[hosts.host2]\nconnect = {connect:?}"));
    let logging = "case $* in *codex-fleet-probe*) echo tried >>~/trials ;; esac; exec /usr/bin/setsid \"$@\"";
    fleet.host("host1").script("bin/setsid", logging);

    let run = fleet.run(["preflight"]).ok();
    run.prints("host2: detach: a turn here cannot outlive this command").prints("--wait");
    assert!(fleet.host("host1").sh("cat trials && : >trials").contains("tried"));
    let run = fleet.run(["turn", "run", "unwaited", "--json"]).exits(1);
    assert_eq!(fleet.host("host1").sh("cat trials"), "", "preflight's trial is remembered");
    assert_eq!(codes(&run), ["", "unsupported"]);
    assert_eq!(answers(&job(&fleet, "wait", &[])), ["echo: unwaited", ""]);
    for later in [&["deferred", "create", "hi"][..], &["schedule", "add", "x", "hi", "--every=1h"]]
    {
        let run = fleet.run([later, &["-H", "host2", "--json"]].concat()).exits(1);
        assert_eq!(codes(&run), ["unsupported"]);
    }
    assert_eq!(answers(&turn(&fleet, "waited", &["-H", "host2"]).ok()), ["echo: waited"]);
    assert_eq!(fleet.model.prompts("host2"), ["waited"]);
    assert_eq!(processes(&fleet, "codex-fleet-probe"), []);
}
