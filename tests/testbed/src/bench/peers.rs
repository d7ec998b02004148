//! Benchmarks in which codex-fleet and its peers do the same work, all on 32 hosts at once, which is
//! our default.

use std::cell::Cell;

use clap::ValueEnum;
use serde_json::Value;

use super::measure::{TimedCommand, grows_by, results};
use super::report::{BenchGoal, BenchReport};
use super::{BenchArgs, fleet};
use crate::paths::{self, quote};
use crate::{CODEX, Dialect, InstalledToybox, TestFleet};

/// One turn on each host, which the model answers at once. The hosts have the built-in toybox, and
/// `--toybox none` goes around it. Each run must bring every answer and prompt the model once a host.
pub fn turn(bench: &BenchArgs, report: &mut BenchReport) {
    const PROMPT: &str = "say: ready";
    let hosts = bench.size(16, 2);
    let fleet = fleet(hosts, InstalledToybox::Builtin);
    let prompts = Cell::new(0);
    let ours = |toybox| {
        let args = ["--json", "--toybox", toybox, "turn", "run", PROMPT, "--wait"];
        TimedCommand::ours(&format!("codex-fleet, `{toybox}`"), &fleet, &args).all_ok(hosts).check(
            |out| results(out).iter().all(|entry| entry["result"]["finalMessage"] == "ready"),
        )
    };
    let exec = format!("cd repo && codex exec {} </dev/null", quote(PROMPT));
    let peer = pdsh("pdsh with `codex exec`", &fleet, &exec)
        .check(|stdout| stdout.lines().filter(|line| line.ends_with(": ready")).count() == hosts);
    let commands = [ours("none"), ours("builtin"), peer]
        .map(|command| command.check(grows_by(hosts, || fleet.model.count(PROMPT), &prompts)));

    let work = format!("a trivial turn on {hosts} hosts");
    let times = report.compare(bench, &work, commands.into());
    for (index, toybox, limit) in [(0, "none", 1.0), (1, "builtin", 1.15)] {
        let what = format!("{work}, `{toybox}`: time against pdsh");
        report.goal(&what, times[index].wall / times[2].wall, BenchGoal::AtMost(limit));
    }
}

/// The hosts have both toyboxes, and `--toybox` chooses. The peer is codex-toys' own
/// `remote preflight` under xargs, from the earliest release in `CODEX_TOYS`.
pub fn preflight(bench: &BenchArgs, report: &mut BenchReport) {
    const GOALS: [(&str, f64); 3] = [("none", 0.25), ("builtin", 0.25), ("codex-toys", 0.5)];
    let hosts = bench.size(16, 2);
    let fleet = fleet(hosts, InstalledToybox::Builtin);
    let real =
        Dialect::value_variants().iter().find_map(|dialect| Some((*dialect, dialect.real()?)));
    let ours = |(toybox, _): &(&str, f64)| {
        let args = ["--json", "--toybox", toybox, "preflight"];
        TimedCommand::ours(&format!("codex-fleet, `{toybox}`"), &fleet, &args).all_ok(hosts)
    };
    let work = format!("preflight on {hosts} hosts");
    let what = |toybox| format!("{work}, `{toybox}`: time against codex-toys");
    let Some((dialect, program)) = real else {
        report.compare(bench, &work, GOALS[..2].iter().map(ours).collect());
        for (toybox, limit) in GOALS {
            report.not_run(
                &what(toybox),
                BenchGoal::AtMost(limit),
                "`CODEX_TOYS` names no program",
            );
        }
        return;
    };

    for host in fleet.hosts.iter() {
        host.install(InstalledToybox::Toys(dialect));
        // Tests have a proxy between codex-toys and Codex, which would slow the peer.
        host.sh(&format!("ln -sf {} bin/codex", quote(paths::codex(CODEX))));
    }
    let home = fleet.controller.home.display();
    let path = std::env::var("PATH").unwrap();
    let path = format!("PATH={home}/wrapped:{path}");
    let cwd = format!("{}/{{}}/repo", fleet.hosts.folder().display());
    let xargs = ["env", &path, "xargs", "-a", host_list(&fleet), "-P32", "-I{}"];
    let toys = [program.to_str().unwrap(), "--ssh", "{}", "--cwd", &cwd];
    let words = [&xargs[..], &toys, &["remote", "preflight", "--json"]].concat();
    let peer = TimedCommand::new(&format!("codex-toys {dialect} under xargs"), &fleet, &words);
    let peer = peer.check(|stdout| {
        let documents = serde_json::Deserializer::from_str(stdout).into_iter::<Value>();
        documents.map_while(Result::ok).filter(|document| document["ok"] == true).count() == hosts
    });

    let times = report.compare(bench, &work, GOALS.iter().map(ours).chain([peer]).collect());
    for (ours, (toybox, limit)) in times.iter().zip(GOALS) {
        report.goal(&what(toybox), ours.wall / times[GOALS.len()].wall, BenchGoal::AtMost(limit));
    }
}

/// `true` on each host. Ansible uses its lightest module, `raw`, without a terminal. Each run must
/// exit 0, as each does only if all its hosts did, and sshd must log one login a host.
pub fn exec(bench: &BenchArgs, report: &mut BenchReport) {
    let hosts = bench.size(200, 4);
    let fleet = fleet(hosts, InstalledToybox::None);
    let logins = Cell::new(0);
    let list = host_list(&fleet);
    let config = ssh_options(&fleet);
    let ansible = format!("ANSIBLE_SSH_ARGS={config}");
    let ansible = ["env", &ansible, "ANSIBLE_SSH_USETTY=no", "ansible", "all", "-i", list];
    let peer = |name, words: &[&str]| TimedCommand::new(name, &fleet, words);
    let count = || fleet.sshd().log().matches("Accepted publickey").count();
    let commands = [
        TimedCommand::ours("codex-fleet", &fleet, &["--json", "exec", "--", "true"]).all_ok(hosts),
        pdsh("pdsh", &fleet, "true"),
        peer("ClusterShell", &["clush", "--hostfile", list, "-Sf32", "-o", config, "true"]),
        peer("pssh", &["parallel-ssh", "-h", list, "-p32", "-t0", "-x", config, "true"]),
        peer("Ansible", &[&ansible[..], &["-f32", "-m", "raw", "-a", "true"]].concat()),
    ]
    .map(|command| command.check(grows_by(hosts, count, &logins)));
    let names = commands.each_ref().map(|command| command.name.clone());

    let work = format!("`true` on {hosts} hosts");
    let times = report.compare(bench, &work, commands.into());
    let peers = names.iter().zip(&times).skip(1);
    let (name, best) = peers.min_by(|a, b| a.1.wall.total_cmp(&b.1.wall)).unwrap();
    let what = |figure| format!("{work}: {figure} against the fastest peer, {name}");
    report.goal(&what("time"), times[0].wall / best.wall, BenchGoal::AtMost(0.85));
    report.goal(&what("CPU"), times[0].cpu / best.cpu, BenchGoal::AtMost(0.5));
}

fn pdsh<'a>(name: &str, fleet: &'a TestFleet, command: &str) -> TimedCommand<'a> {
    let options = format!("PDSH_SSH_ARGS_APPEND={}", ssh_options(fleet));
    let list = format!("^{}", host_list(fleet));
    TimedCommand::new(
        name,
        fleet,
        &["env", &options, "pdsh", "-Rssh", "-Sf32", "-w", &list, command],
    )
}

/// The peers split these at spaces, so the file is named from the folder where they run.
fn ssh_options(fleet: &TestFleet) -> &'static str {
    fleet.controller.write("ssh_config", std::fs::read(&fleet.sshd().ssh_config).unwrap());
    "-F ssh_config"
}

/// A file on the controller with a name on each line.
fn host_list(fleet: &TestFleet) -> &'static str {
    let names: String = fleet.hosts.iter().map(|host| format!("{}\n", host.name)).collect();
    fleet.controller.write("hosts", names);
    "./hosts"
}
