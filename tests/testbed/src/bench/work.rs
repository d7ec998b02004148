//! Benchmarks of many turns, of long queues, and of the memory that our processes hold on a host.

use std::collections::BinaryHeap;
use std::time::Duration;

use super::measure::{TimedCommand, results};
use super::report::{BenchGoal, BenchReport};
use super::usage::{KeptProcesses, memory};
use super::{BenchArgs, disconnect, fleet};
use crate::{InstalledToybox, TestFleet, eventually, paths};

/// Ten fan-outs in a row over 20 hosts, half of which have the built-in toybox, each with a prompt of
/// its own. A turn counts if its result is `ok` with its own answer, and the model had it just once.
pub fn once(bench: &BenchArgs, report: &mut BenchReport) {
    let hosts = bench.size(20, 2);
    let rounds = bench.size(10, 2);
    let fleet = fleet(hosts, InstalledToybox::None);
    fleet.hosts.iter().step_by(2).for_each(|host| host.install(InstalledToybox::Builtin));
    let prompt = |round| format!("say: {{host}} {round}");
    let ask = |round| fleet.run(["--json", "turn", "run", &prompt(round), "--wait"]).results();
    let results: Vec<_> = (0..rounds).map(ask).collect();

    let mut good = 0;
    for (round, results) in results.iter().enumerate() {
        for (host, entry) in fleet.hosts.iter().zip(results) {
            let answer = format!("{} {round}", host.name);
            let prompts = fleet.model.prompts(&host.name);
            let arrivals = prompts.iter().filter(|sent| **sent == prompt(round)).count();
            match entry["status"] == "ok" && entry["result"]["finalMessage"] == answer {
                true if arrivals == 1 => good += 1,
                _ => eprintln!("  the model had this {arrivals} times: {entry}"),
            }
        }
    }
    let what = format!("trivial turns over {hosts} hosts that succeed and reach the model once");
    report.goal(&what, good.into(), BenchGoal::Exactly(hosts * rounds));
}

/// One host with the built-in toybox runs one intent, with an answer of 1,000 bytes, whose files are
/// then copied under other ids. Each run is a first command, with no cursor on the host and an empty
/// journal, and must bring every intent with its answer.
pub fn collect(bench: &BenchArgs, report: &mut BenchReport) {
    let [few, many] = [bench.size(1000, 10), bench.size(10_000, 100)];
    let fleets = [few, many].map(|intents| (finished_queue(intents), intents));
    let commands = fleets.iter().map(|(fleet, intents)| {
        TimedCommand::ours(&format!("{intents} intents"), fleet, &["--json", "deferred", "collect"])
            .before(|| {
                disconnect(fleet);
                fleet.hosts[0].sh(&format!("rm -rf {QUEUE}/collect-cursors"));
                fleet.controller.sh("rm -rf .local/state");
            })
            .all_ok(1)
            .check(|stdout| {
                let runs = results(stdout)[0]["result"]["intents"].take();
                let runs = runs.as_array().into_iter().flatten();
                let answers =
                    runs.filter_map(|run| run.pointer("/outputs/0/output/turn/outputText"));
                answers.filter(|answer| answer.as_str().map(str::len) == Some(1000)).count()
                    == *intents
            })
    });
    let times = report.compare(bench, "collecting a host's queue", commands.collect());
    let work = format!("collecting {many} intents");
    report.goal(&format!("{work}: time"), times[1].wall, BenchGoal::UnderSeconds(1.0));
    report.goal(&format!("{work}: memory"), times[1].megabytes, BenchGoal::UnderMegabytes(80.0));
    let ratio = (times[1].wall / many as f64) / (times[0].wall / few as f64);
    let what = format!("{work}: time for each against that at {few}");
    report.goal(&what, ratio, BenchGoal::AtMost(1.0));
}

/// The peak resident size of our one process on a host once the controller has gone: a runner whose
/// turn has run a command and streamed 1,000 deltas, and the process that waits for an intent.
pub fn resident(_: &BenchArgs, report: &mut BenchReport) {
    const GOAL: BenchGoal = BenchGoal::UnderMegabytes(15.0);
    const OWN: &str = "the same, less the program's own pages, which all of them share";
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let alone = || {
        let mut ours = Vec::new();
        eventually("one process of ours is left", || {
            ours = fleet.processes();
            ours.retain(|process| process.command.contains("codex-fleet toybox"));
            matches!(&ours[..], [one] if !one.command.contains("toybox serve"))
        });
        ["VmHWM:", "RssAnon:"].map(|field| memory(ours[0].pid, field))
    };

    fleet.run(["turn", "run", "stream: 1000\nrun: true\ngate: held"]).ok();
    fleet.model.wait_at("held", 1);
    let [runner, own] = alone();
    let codex =
        fleet.processes().into_iter().find(|process| process.command.ends_with("app-server"));
    let codex = memory(codex.expect("Codex is running").pid, "VmHWM:");
    report.goal(&format!("a runner's memory, beside Codex's {codex:.0} MB"), runner, GOAL);
    report.goal(OWN, own, GOAL);
    fleet.model.release("held");
    fleet.run(["job", "wait", "last"]).ok();
    fleet.wait_until_idle();

    fleet.run(["deferred", "create", "say: later", "--at", "2h"]).ok();
    let [waiter, own] = alone();
    report.goal("the memory of the process that waits for an intent", waiter, GOAL);
    report.goal(OWN, own, GOAL);
}

/// 200 tasks on 10 hosts with the built-in toybox and 2 slots each, run once. The model takes from 4
/// to 20 s over each, drawn evenly from a fixed seed, so that under two start each second and two
/// cores are mostly idle. The ideal is the sum of the lengths over the slots, which no schedule can
/// beat. For comparison, the table has what taking them in order would cost with no overhead at all.
pub fn schedule(bench: &BenchArgs, report: &mut BenchReport) {
    const SLOTS: usize = 2;
    let hosts = bench.size(10, 2);
    let tasks = bench.size(200, 8);
    let shortest = bench.size(4000, 200);
    let lengths = lengths(tasks, shortest);
    let prompts = lengths.iter().enumerate().map(|(n, ms)| format!("sleep: {ms}\nsay: task {n}"));
    let prompts: Vec<_> = prompts.collect();

    let fleet = fleet(hosts, InstalledToybox::Builtin);
    fleet.configure(&format!("[defaults]\nslots = {SLOTS}"));
    let lines = prompts.iter().map(|prompt| format!("{}\n", serde_json::json!({"prompt": prompt})));
    fleet.controller.write("tasks.jsonl", lines.collect::<String>());
    // Codex's first start in a home is slower than the rest.
    fleet.run(["turn", "run", "say: warm", "--wait"]).ok();
    let args = ["--json", "turn", "run", "--tasks", "tasks.jsonl", "--wait"];
    let command = TimedCommand::ours("codex-fleet", &fleet, &args)
        .time_limit(LIST_TIME_LIMIT)
        .all_ok(tasks)
        .check(|_| prompts.iter().all(|prompt| fleet.model.count(prompt) == 1));

    let ideal = lengths.iter().sum::<usize>() as f64 / (hosts * SLOTS) as f64 / 1e3;
    let in_order = in_order(&lengths, hosts * SLOTS) as f64 / 1e3 / ideal;
    let [least, most] = [1.0, 5.0].map(|times| times * shortest as f64 / 1e3);
    let work = format!("{tasks} tasks of {least} to {most} s on {hosts} hosts with {SLOTS} slots");
    let sample = report.once(&work, command);
    let what = format!("{work}: time against the ideal {ideal:.1} s (in order: {in_order:.2}×)");
    report.goal(&what, sample.wall / ideal, BenchGoal::AtMost(SCHEDULE_GOAL));
}

/// The same tasks on 10 hosts with one slot each, where the model takes ten times as long for the first
/// host. The ideal is the sum of the lengths over 9.1 hosts. The list runs twice: with `--wait`, and
/// left in the hosts' queues and then followed by `job wait`, which must move what is queued.
pub fn rebalance(bench: &BenchArgs, report: &mut BenchReport) {
    let hosts = bench.size(10, 2);
    let tasks = bench.size(200, 8);
    let lengths = lengths(tasks, bench.size(4000, 200));
    let ideal = lengths.iter().sum::<usize>() as f64 / (hosts as f64 - 0.9) / 1e3;
    let fleet = fleet(hosts, InstalledToybox::Builtin);
    fleet.configure("[defaults]\nslots = 1");
    fleet.run(["turn", "run", "say: warm", "--wait"]).ok();

    let work = format!("{tasks} tasks on {hosts} hosts, one ten times slower");
    for (name, line) in [
        ("turn run --wait", r#""$@" turn run --tasks tasks --wait"#),
        ("turn run, job wait", r#""$@" turn run --tasks tasks >/dev/null && "$@" job wait last"#),
    ] {
        let prompts: Vec<_> = (0..tasks).map(|number| format!("task {number} of {name}")).collect();
        for (prompt, ms) in prompts.iter().zip(&lengths) {
            fleet.model.script(prompt, &format!("sleep: {ms}\n@host1 sleep: {}", 9 * ms));
        }
        fleet.controller.write("tasks", prompts.join("\n"));
        let [program, inventory] =
            [paths::codex_fleet(), fleet.inventory.clone()].map(|path| path.display().to_string());
        let words = ["sh", "-c", line, "sh", &program, "-i", &inventory, "--json"];
        let command = TimedCommand::new(name, &fleet, &words)
            .keeps(KeptProcesses::Ours)
            .time_limit(LIST_TIME_LIMIT)
            .all_ok(tasks)
            .check(|_| prompts.iter().all(|prompt| fleet.model.count(prompt) == 1));
        let sample = report.once(&work, command);
        let what = format!("{work}, by `{name}`: time against the ideal {ideal:.1} s");
        report.goal(&what, sample.wall / ideal, BenchGoal::AtMost(SCHEDULE_GOAL));
    }
}

fn lengths(tasks: usize, shortest: usize) -> Vec<usize> {
    let mut random = fastrand::Rng::with_seed(1);
    (0..tasks).map(|_| random.usize(shortest..=5 * shortest)).collect()
}

/// When the last task ends, if each goes to the next free slot.
fn in_order(lengths: &[usize], slots: usize) -> usize {
    let mut free_at = BinaryHeap::from(vec![std::cmp::Reverse(0); slots]);
    for length in lengths {
        free_at.peek_mut().unwrap().0 += length;
    }
    free_at.iter().map(|time| time.0).max().unwrap()
}

const SCHEDULE_GOAL: f64 = 1.15;
const LIST_TIME_LIMIT: Duration = Duration::from_mins(20);
const QUEUE: &str = "repo/.codex/workspace/local/deferred";

pub(super) fn finished_queue(intents: usize) -> TestFleet {
    const FIRST: &str = "intent-00000";
    let fleet = fleet(1, InstalledToybox::Builtin);
    fleet.run(["deferred", "create", "huge: 1000", "--id", FIRST]).ok();
    fleet.model.wait_for_turns(1);
    disconnect(&fleet);
    let first = |folder| {
        let mut files = fleet.hosts[0].home.join(QUEUE).join(folder).read_dir().unwrap();
        files.next().expect("the intent has run").unwrap().path()
    };
    let files = ["intents", "attempts", "outputs"].map(first);
    let attempt = files[1].file_stem().unwrap().to_str().unwrap();
    for file in &files {
        let name = file.file_name().unwrap();
        let text = std::fs::read_to_string(file).unwrap();
        for n in 1..intents {
            let rename = |text: &str| {
                text.replace(attempt, &format!("{attempt}-{n}"))
                    .replace(FIRST, &format!("intent-{n:05}"))
            };
            paths::write(&file.with_file_name(rename(name.to_str().unwrap())), rename(&text));
        }
    }
    fleet
}

#[test]
fn tasks_in_order_go_to_the_next_free_slot() {
    assert_eq!(in_order(&[5, 1, 1, 4], 2), 6);
    // The goal must be within reach of a scheduler that cannot know the lengths.
    let lengths = lengths(200, 4000);
    let ratio = (in_order(&lengths, 20) * 20) as f64 / lengths.iter().sum::<usize>() as f64;
    assert!(ratio < SCHEDULE_GOAL, "{ratio}");
}
