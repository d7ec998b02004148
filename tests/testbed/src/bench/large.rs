//! Benchmarks of one large input: params, a change, and a checkout.

use std::time::Duration;

use super::measure::{TimedCommand, results};
use super::report::{BenchGoal, BenchReport};
use super::{BenchArgs, fleet};
use crate::{FleetBuilder, InstalledToybox, TransportKind, paths};

const MEMORY: BenchGoal = BenchGoal::UnderMegabytes(125.0);

/// The params are an array of zeros, which is the largest as a parsed tree. They go to the toybox of one
/// host, and of eight at once.
pub fn params(bench: &BenchArgs, report: &mut BenchReport) {
    let mebibytes = bench.size(16, 1);
    let fleet = fleet(bench.size(8, 2), InstalledToybox::Builtin);
    let zeros = "0,".repeat((mebibytes << 19) - 10);
    fleet.controller.write("params.json", format!(r#"{{"zeros":[{zeros}0]}}"#));
    let work = format!("{mebibytes} MiB of params");
    for (pattern, hosts) in [("host1", 1), ("all", fleet.hosts.len())] {
        let args =
            ["--json", "-H", pattern, "workspace", "toybox.status", "--params-file=params.json"];
        let name = format!("codex-fleet, to {hosts} of the hosts");
        let sample = report.once(&work, TimedCommand::ours(&name, &fleet, &args).all_ok(hosts));
        report.goal(&format!("{work} to {hosts} of the hosts: memory"), sample.megabytes, MEMORY);
    }
}

/// A turn fills tracked files with 5 MiB of random bytes each. The memory is that of the largest
/// process, which may be a `git`.
pub fn apply(bench: &BenchArgs, report: &mut BenchReport) {
    let files = bench.size(49, 2);
    let fleet = fleet(1, InstalledToybox::Builtin);
    let host = &fleet.hosts[0];
    // Compressing random bytes and looking for deltas among them would only make the host slow.
    host.sh(&format!(
        "cd repo; git config core.compression 0; git config pack.window 0
         for n in $(seq {files}); do : >data$n; done; git add .; git commit -qm 'Add files'"
    ));
    let checkout = paths::quote(host.workspace());
    fleet.controller.sh(&format!("git clone -q {checkout} project"));
    let prompt = "run: for file in data*; do head -c 5M /dev/urandom >$file; done";
    fleet.run(["turn", "run", prompt, "--sandbox=workspace-write", "--wait"]).ok();

    let compare = format!("diff -rq -x .git -x .codex -x .agents project {checkout} || :");
    let command = TimedCommand::ours("codex-fleet", &fleet, &["--json", "job", "apply", "last"])
        .in_folder("project")
        .all_ok(1)
        .check(|_| fleet.controller.sh(&compare).is_empty());
    let work = format!("`job apply` of {} MiB", 5 * files);
    let sample = report.once(&work, command);
    report.goal(&format!("{work}: memory"), sample.megabytes, MEMORY);
}

/// A turn that may write and does not, in a checkout with one edited file and one untracked. The host is
/// reached by a `connect` command, so that the CPU and the memory include those of Codex and git.
pub fn dirty_checkout(bench: &BenchArgs, report: &mut BenchReport) {
    let sizes = [bench.size(1000, 100), bench.size(100_000, 1000)];
    let fleets = sizes.map(|files| {
        let fleet = FleetBuilder::new(TransportKind::Connect, InstalledToybox::None).start();
        let host = &fleet.hosts[0];
        for number in 0..files {
            paths::write(&host.workspace().join(format!("{}/{number}", number / 100)), "text\n");
        }
        // git reads a file again each time if it is as new as the index.
        std::thread::sleep(Duration::from_secs(1));
        host.sh(
            "cd repo; git add .; git -c gc.auto=0 commit -qm 'Add files'; echo more >>0/0; : >new",
        );
        fleet
    });
    let args = ["--json", "turn", "run", "say: ready", "--sandbox=workspace-write", "--wait"];
    let commands = fleets.iter().zip(sizes).map(|(fleet, files)| {
        TimedCommand::ours(&format!("codex-fleet, Codex and git, {files} files"), fleet, &args)
            .all_ok(1)
            .check(|stdout| results(stdout)[0]["result"]["changes"].is_object())
    });
    report.compare(bench, "a trivial turn in a dirty checkout", commands.collect());
}
