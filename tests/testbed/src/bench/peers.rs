//! Benchmarks in which codex-fleet and its peers do the same work, all on 32 hosts at once, which is
//! our default.

use std::cell::Cell;
use std::time::Duration;

use clap::ValueEnum;
use serde_json::Value;

use super::measure::{Measurement, TimedCommand, grows_by, results};
use super::report::{BenchGoal, BenchReport};
use super::ssh_peers::{self, ConnectionState, HOST_LIST};
use super::{BenchArgs, ROUND_TRIP, disconnect, far_fleet, fleet};
use crate::paths::{self, quote};
use crate::{CODEX, Dialect, InstalledToybox, TestFleet};

const PROMPT: &str = "say: ready";

pub fn turn_far(bench: &BenchArgs, report: &mut BenchReport) {
    turn(bench, report, &far_fleet(bench.size(4, 2), InstalledToybox::Builtin), ", 80 ms away");
}

pub fn turn_near(bench: &BenchArgs, report: &mut BenchReport) {
    turn(bench, report, &fleet(bench.size(16, 2), InstalledToybox::Builtin), "");
}

/// One turn on each host, which the model answers at once. The hosts have the built-in toybox, and
/// `--toybox none` goes around it. Each run must bring every answer and prompt the model once a host.
fn turn(bench: &BenchArgs, report: &mut BenchReport, fleet: &TestFleet, distance: &str) {
    let hosts = fleet.hosts.len();
    let prompts = Cell::new(0);
    let exec = format!("cd repo && codex exec {} </dev/null", quote(PROMPT));
    for (state, limits) in
        [(ConnectionState::First, [1.0, 1.3]), (ConnectionState::Warm, [0.5, 1.0])]
    {
        let ours = |toybox| {
            let args = ["--json", "--toybox", toybox, "turn", "run", PROMPT, "--wait"];
            ours(&format!("codex-fleet, `{toybox}`"), fleet, state, &args).check(|stdout| {
                results(stdout).iter().all(|entry| entry["result"]["finalMessage"] == "ready")
            })
        };
        let peer = match state {
            ConnectionState::First => ssh_peers::ssh_loop(fleet, &exec),
            ConnectionState::Warm => ssh_peers::pdsh(fleet, state, &exec),
        };
        let peer = peer.check(|stdout| stdout.matches("ready\n").count() == hosts);
        let peer_name = peer.name.clone();
        let commands = [ours("builtin"), ours("none"), peer].map(|command| {
            command.rests(bench.rest()).check(grows_by(
                hosts,
                || fleet.model.count(PROMPT),
                &prompts,
            ))
        });

        let work = format!("a trivial turn on {hosts} hosts{distance}, {state}");
        let times = report.compare(bench, &work, commands.into());
        for ((toybox, time), limit) in ["builtin", "none"].iter().zip(&times).zip(limits) {
            let what = format!("{work}, `{toybox}`: time against {peer_name}");
            report.goal(&what, time.wall / times[2].wall, BenchGoal::AtMost(limit));
        }
    }
}

/// The controller supervises a turn that writes a file in a new worktree, and checks that file.
pub fn worktree(bench: &BenchArgs, report: &mut BenchReport) {
    let hosts = bench.size(4, 2);
    let fleet = far_fleet(hosts, InstalledToybox::None);
    let turn = ["--json", "turn", "run", "write: new.txt text", "--wait", "--worktree"];
    let args = [&turn[..], &["--sandbox=workspace-write", "--verify=test -f new.txt"]].concat();
    for state in [ConnectionState::First, ConnectionState::Warm] {
        let work =
            format!("a turn with a worktree and verify on {hosts} hosts, 80 ms away, {state}");
        report.compare(bench, &work, vec![ours("codex-fleet, `none`", &fleet, state, &args)]);
    }
}

/// Short commands on one warm host with the built-in toybox. Each runs with no delay and 80 ms away,
/// and the difference gives its round trips.
pub fn warm_calls(bench: &BenchArgs, report: &mut BenchReport) {
    let fleet = &far_fleet(1, InstalledToybox::Builtin);
    let turn = ["turn", "run", "write: new.txt text", "--wait", "--sandbox=workspace-write"];
    fleet.run([&turn[..], &["--worktree", "--request-id=edit"]].concat()).ok();
    for (work, args) in [
        ("a start", &["--json", "turn", "run", PROMPT][..]),
        ("a diff", &["--json", "job", "diff", "edit"]),
        ("an empty collect", &["--json", "deferred", "collect"]),
    ] {
        let commands = [Duration::ZERO, ROUND_TRIP].map(|time| {
            TimedCommand::ours(&format!("codex-fleet, {} ms away", time.as_millis()), fleet, args)
                .before(move || fleet.set_round_trip(time))
                .check(|stdout| results(stdout).len() == 1)
        });
        let times = report.compare(bench, work, commands.into());
        let round_trips = (times[1].wall - times[0].wall) / ROUND_TRIP.as_secs_f64();
        report.goal(&format!("{work}: round trips"), round_trips, BenchGoal::RoundTrips(1));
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
        ours(&format!("codex-fleet, `{toybox}`"), &fleet, ConnectionState::First, &args)
    };
    let work = format!("preflight on {hosts} hosts, {}", ConnectionState::First);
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
    let xargs = ["env", &path, "xargs", "-a", HOST_LIST, "-P32", "-I{}"];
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

pub fn exec_many(bench: &BenchArgs, report: &mut BenchReport) {
    exec(bench, report, &fleet(bench.size(200, 4), InstalledToybox::None), "", 0.5);
}

pub fn exec_far(bench: &BenchArgs, report: &mut BenchReport) {
    exec(bench, report, &far_fleet(bench.size(4, 2), InstalledToybox::None), ", 80 ms away", 0.6);
}

/// `true` on each host. Each run must exit 0, as each does only if all its hosts did. For a first
/// command, sshd must also log one login a host.
fn exec(
    bench: &BenchArgs,
    report: &mut BenchReport,
    fleet: &TestFleet,
    distance: &str,
    warm_limit: f64,
) {
    let hosts = fleet.hosts.len();
    let logins = Cell::new(0);
    let count = || fleet.sshd().log().matches("Accepted publickey").count();
    let state = ConnectionState::First;
    let commands = [
        our_exec(fleet, state),
        ssh_peers::pdsh(fleet, state, "true"),
        ssh_peers::bssh(fleet, "true"),
    ];
    let commands =
        commands.map(|command| command.rests(bench.rest()).check(grows_by(hosts, count, &logins)));
    let work = format!("`true` on {hosts} hosts{distance}, {state}");
    let times = report.compare(bench, &work, commands.into());
    report.goal(
        &format!("{work}: time against the fastest peer"),
        against_fastest(&times),
        BenchGoal::AtMost(0.85),
    );

    let state = ConnectionState::Warm;
    let commands = [our_exec(fleet, state), ssh_peers::pdsh(fleet, state, "true")];
    let work = format!("`true` on {hosts} hosts{distance}, {state}");
    let times =
        report.compare(bench, &work, commands.map(|command| command.rests(bench.rest())).into());
    report.goal(
        &format!("{work}: time against pdsh"),
        against_fastest(&times),
        BenchGoal::AtMost(warm_limit),
    );
    report.goal(
        &format!("{work}: CPU against pdsh"),
        times[0].cpu / times[1].cpu,
        BenchGoal::AtMost(0.5),
    );
}

/// Ansible uses its lightest module, `raw`, without a terminal.
pub fn exec_others(bench: &BenchArgs, report: &mut BenchReport) {
    let hosts = bench.size(200, 4);
    let fleet = fleet(hosts, InstalledToybox::None);
    let state = ConnectionState::Warm;
    let config = &*state.ssh_options();
    let ansible = format!("ANSIBLE_SSH_ARGS={config}");
    let ansible = ["env", &ansible, "ANSIBLE_SSH_USETTY=no", "ansible", "all", "-i", HOST_LIST];
    let peer = |name, words: &[&str]| ssh_peers::over_openssh(name, &fleet, state, words);
    let commands = [
        our_exec(&fleet, state),
        peer("ClusterShell", &["clush", "--hostfile", HOST_LIST, "-Sf32", "-o", config, "true"]),
        peer("pssh", &["parallel-ssh", "-h", HOST_LIST, "-p32", "-t0", "-x", config, "true"]),
        peer("Ansible", &[&ansible[..], &["-f32", "-m", "raw", "-a", "true"]].concat()),
    ];
    let work = format!("`true` on {hosts} hosts, {state}");
    let times =
        report.compare(bench, &work, commands.map(|command| command.rests(bench.rest())).into());
    let what = format!("{work}: time against the fastest of ClusterShell, pssh and Ansible");
    report.goal(&what, against_fastest(&times), BenchGoal::AtMost(0.5));
}

/// A command that must succeed on every host.
fn ours<'a>(
    name: &str,
    fleet: &'a TestFleet,
    state: ConnectionState,
    args: &[&str],
) -> TimedCommand<'a> {
    let command = TimedCommand::ours(name, fleet, args).all_ok(fleet.hosts.len());
    match state {
        ConnectionState::First => command.before(|| disconnect(fleet)),
        ConnectionState::Warm => command,
    }
}

fn our_exec(fleet: &TestFleet, state: ConnectionState) -> TimedCommand<'_> {
    ours("codex-fleet", fleet, state, &["--json", "exec", "--", "true"])
}

/// The first command's time against the least of the others that have not failed.
fn against_fastest(times: &[Measurement]) -> f64 {
    times[0].wall / times[1..].iter().map(|time| time.wall).fold(f64::NAN, f64::min)
}
