//! The benchmark of `put`.

use super::measure::TimedCommand;
use super::report::{BenchGoal, BenchReport};
use super::ssh_peers::{ConnectionState, under_xargs};
use super::{BenchArgs, far_fleet};
use crate::InstalledToybox;

/// One file of random bytes, which no host has, over links with a round trip of 80 ms. The peer is an
/// `scp` for each host, all at once. Each run must leave every host with the same bytes.
pub fn put(bench: &BenchArgs, report: &mut BenchReport) {
    let hosts = bench.size(8, 2);
    let megabytes = bench.size(200, 20);
    let fleet = far_fleet(hosts, InstalledToybox::None);
    let laptop = &fleet.controller;
    laptop.sh(&format!("head -c {megabytes}000000 /dev/urandom >data"));

    let state = ConnectionState::Warm;
    let copy = format!("{{}}:{}/{{}}/repo/data", fleet.hosts.folder().display());
    let scp = ["scp", "-q", "-F", state.ssh_config(), "data", &copy];
    let commands = [
        TimedCommand::ours("codex-fleet", &fleet, &["--json", "put", "data", "data"]).all_ok(hosts),
        under_xargs("scp", &fleet, state, &scp),
    ];
    let commands = commands.map(|command| {
        command.check(|_| {
            let check = format!(
                "cmp -s repo/data {0}/data && echo same; rm repo/data",
                laptop.home.display()
            );
            fleet.hosts.iter().all(|host| host.sh(&check) == "same")
        })
    });

    let work = format!("`put` of {megabytes} MB to {hosts} hosts, 80 ms away");
    let times = report.compare(bench, &work, commands.into());
    let ratio = times[0].wall / times[1].wall;
    report.goal(&format!("{work}: time against scp"), ratio, BenchGoal::AtMost(1.0));
    let memory = format!("{work}: the controller's memory");
    report.goal(&memory, times[0].megabytes, BenchGoal::UnderMegabytes(100.0));
}
