//! Benchmarks of the controller with many hosts and with much output.

use std::fmt::Write;
use std::fs::File;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::measure::{TimedCommand, results};
use super::report::{BenchGoal, BenchReport};
use super::{BenchArgs, fleet};
use crate::{InstalledToybox, TestFleet, paths};

/// A first command, run once: a waited turn on every host at once, over real SSH, with the light stand-in for Codex and outside
/// any repository. No turn gets past its first delta until all are live. Each then sends 100 deltas
/// of 20 bytes with no pause, and `--jsonl` must print them all. The time for each host is the wall
/// time over their number.
pub fn sessions(bench: &BenchArgs, report: &mut BenchReport) {
    const DELTAS: usize = 100;
    let [few, many] = [bench.size(100, 3), bench.size(1000, 30)];
    let times = [few, many].map(|hosts| {
        let fleet = fake_codex_fleet(hosts);
        let command = streaming(&format!("{hosts} hosts"), &fleet, DELTAS, 20)
            .time_limit(Duration::from_mins(10))
            .before(|| open_gate_when_all_are_live(&fleet))
            .check(|stdout| events(stdout, "delta").count() == hosts * DELTAS);
        report.once("live sessions, streaming", command)
    });
    let goal = BenchGoal::UnderMegabytes(125.0);
    report.goal(&format!("{many} live sessions: memory"), times[1].megabytes, goal);
    let ratio = (times[1].wall / many as f64) / (times[0].wall / few as f64);
    let what = format!("{many} live sessions: time for each host against that at {few}");
    report.goal(&what, ratio, BenchGoal::AtMost(1.2));
}

/// One host floods. With `exec` it prints without end, and must be stopped as `too_large`. In a turn
/// it sends deltas of 1,000 bytes as fast as it can, while `--jsonl` is read at under 7 MB/s; the
/// turn must succeed, and ten times the flood should take no more memory.
pub fn flood(bench: &BenchArgs, report: &mut BenchReport) {
    let fleet = fake_codex_fleet(1);
    let [little, much] = [bench.size(20, 1), bench.size(200, 10)];
    let endless = TimedCommand::ours("`exec -- yes`", &fleet, &["--json", "exec", "--", "yes"])
        .exits(1)
        .check(|stdout| {
            results(stdout).first().is_some_and(|entry| entry["error"]["code"] == "too_large")
        });
    let turn = |size: usize| {
        streaming(&format!("{size} MB of deltas, to a slow stdout"), &fleet, size * 1000, 1000)
            .read_slowly(Duration::from_millis(10))
    };
    let peaks =
        report.compare(bench, "a host that floods", vec![endless, turn(little), turn(much)]);
    report.goal("endless output: memory", peaks[0].megabytes, BenchGoal::UnderMegabytes(250.0));
    let what = format!("a slow stdout: memory for {much} MB of deltas against {little} MB");
    report.goal(&what, peaks[2].megabytes / peaks[1].megabytes, BenchGoal::AtMost(1.2));
}

/// An inventory with a table for each host, which has a destination, two groups and a variable. The
/// load is the whole command, from start to exit, with `--dry-run` on the last host.
pub fn inventory(bench: &BenchArgs, report: &mut BenchReport) {
    let fleet = fleet(1, InstalledToybox::None);
    let hosts = bench.size(10_000, 100);
    let mut text = String::from("[defaults]\ncwd = \"~/repo\"\nssh_config = \"none\"\n");
    for n in 1..=hosts {
        let groups = format!("[\"rack{}\", \"team{}\"]", n / 40, n % 7);
        let entry = format!("ssh = \"dev@box{n}.invalid\"\ngroups = {groups}\nvars.slot = \"{n}\"");
        writeln!(text, "\n[hosts.box{n}]\n{entry}").unwrap();
    }
    paths::write(&fleet.inventory, text);
    let plan = |name, pattern: &str, count| {
        TimedCommand::ours(
            name,
            &fleet,
            &["--json", "--dry-run", "-H", pattern, "exec", "--", "true"],
        )
        .check(move |stdout| results(stdout).len() == count)
    };
    let commands =
        vec![plan("load", &format!("box{hosts}"), 1), plan("`--dry-run` on all", "all", hosts)];
    let work = format!("an inventory of {hosts} hosts");
    let times = report.compare(bench, &work, commands);
    report.goal(&format!("{work}: load"), times[0].wall, BenchGoal::UnderSeconds(0.1));
}

fn fake_codex_fleet(hosts: usize) -> TestFleet {
    let fleet = fleet(hosts, InstalledToybox::None);
    use_fake_codex(&fleet);
    fleet.configure("[defaults]\ncwd = '~'");
    fleet
}

pub(super) fn use_fake_codex(fleet: &TestFleet) {
    let program = paths::testbed();
    let gate = gate(fleet);
    let codex = format!("codex_command = {program:?}\ncodex_args = ['light-codex', {gate:?}]");
    fleet.configure(&format!("[defaults]\n{codex}"));
}

fn streaming<'a>(name: &str, fleet: &'a TestFleet, deltas: usize, size: usize) -> TimedCommand<'a> {
    let hosts = fleet.hosts.len();
    let prompt = format!("{deltas} {size}");
    // All the hosts' handshakes wait for the same few cores.
    let limits = ["--parallel", &hosts.to_string(), "--connect-timeout=5m", "--timeout=10m"];
    let args = [&limits[..], &["--jsonl", "turn", "run", &prompt, "--wait"]].concat();
    TimedCommand::ours(name, fleet, &args).check(move |stdout| {
        events(stdout, "result").filter(|event| event["result"]["finalMessage"] == "done").count()
            == hosts
    })
}

fn events<'a>(stdout: &'a str, kind: &'a str) -> impl Iterator<Item = Value> + 'a {
    let events = stdout.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    events.filter(move |event| event["type"] == kind)
}

fn gate(fleet: &TestFleet) -> PathBuf {
    fleet.hosts.folder().join("gate")
}

/// If some never come, the gate stays shut until the others have timed out.
fn open_gate_when_all_are_live(fleet: &TestFleet) {
    let gate = File::create(gate(fleet)).unwrap();
    let hosts = fleet.hosts.len() as u64;
    gate.lock().unwrap();
    let deadline = Instant::now() + Duration::from_mins(20);
    std::thread::spawn(move || {
        while gate.metadata().unwrap().len() < hosts && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
        gate.unlock().unwrap();
    });
}
