//! The benchmarks of `--from`.

use std::cell::{Cell, RefCell};

use super::measure::{TimedCommand, results};
use super::report::{BenchGoal, BenchReport};
use super::ssh_peers::{ConnectionState, under_xargs};
use super::{BenchArgs, far_fleet};
use crate::{InstalledToybox, TestFleet};

/// Names the repository to clone, as a URL or a path. A judged run needs at least 10,000 files in it.
const REPOSITORY: &str = "BENCH_REPOSITORY";

/// The most that a small edit may cost a host's link, with the SSH login and the start of the turn.
const EDIT_MEGABYTES: f64 = 0.1;

/// A real repository, over links with a round trip of 80 ms. Our time is that of a `turn run` without
/// `--wait`, after which the laptop can close. Each turn must then answer with the checkout's last edit.
///
/// The first run sends the whole history to hosts that have nothing, beside a `git push` to each. Later
/// runs follow an edit of one line, beside an `rsync` of the checkout to each. All hosts go at once.
pub fn from(bench: &BenchArgs, report: &mut BenchReport) {
    let hosts = bench.size(8, 2);
    let first = format!("the first `--from` to {hosts} hosts, 80 ms away");
    let later = format!("`--from` after a small edit, to {hosts} hosts, 80 ms away");
    let goals = [
        (format!("{first}: time against git push"), BenchGoal::AtMost(1.0)),
        (format!("{later}: time against rsync"), BenchGoal::AtMost(0.5)),
        (format!("{later}: bytes for each host"), BenchGoal::UnderMegabytes(EDIT_MEGABYTES)),
    ];
    let Ok(repository) = std::env::var(REPOSITORY) else {
        let why = format!("`{REPOSITORY}` names no repository");
        return goals.iter().for_each(|(what, goal)| report.not_run(what, *goal, &why));
    };
    let fleet = &far_fleet(hosts, InstalledToybox::Builtin);
    let laptop = &fleet.controller;
    laptop.set_env(REPOSITORY, repository);
    laptop.sh(&format!("git clone -q --no-local --single-branch \"${REPOSITORY}\" project"));
    let files: usize = laptop.sh("git -C project ls-files | wc -l").parse().unwrap();
    assert!(bench.small || files >= 10_000, "{REPOSITORY} has only {files} files");
    laptop.sh("cd project; echo 0 >edited; git add edited; git -c user.name=Test -c user.email=test@example.com commit -qm Edit");
    let state = ConnectionState::Warm;
    for variable in ["GIT_SSH_COMMAND", "RSYNC_RSH"] {
        laptop.set_env(variable, format!("ssh {}", state.ssh_options()));
    }

    let edits = &Cell::new(0);
    let passed = || fleet.hosts.iter().map(|host| fleet.link(&host.name).bytes()).sum::<u64>();
    let passed_before = &Cell::new(0);
    // Gives the bytes of a run for each host, in megabytes.
    let traffic = || (passed() - passed_before.get()) as f64 / hosts as f64 / 1e6;
    let our_traffic = &RefCell::new(Vec::new());
    let ours = |keeps_job: bool| {
        let args = ["--json", "turn", "run", "run: cat edited\noutput:", "--from", "project"];
        TimedCommand::ours("codex-fleet", fleet, &args).check(move |_| {
            our_traffic.borrow_mut().push(traffic());
            let answered = results(&job(fleet, "wait"));
            if !keeps_job {
                job(fleet, "prune");
            }
            let edit = edits.get().to_string();
            let has_edit = |answer: &str| answer.trim_end().ends_with(&edit);
            let answers =
                answered.iter().filter_map(|entry| entry["result"]["finalMessage"].as_str());
            answers.filter(|answer| has_edit(answer)).count() == hosts
        })
    };
    let on_hosts = |script: &str| Vec::from_iter(fleet.hosts.iter().map(|host| host.sh(script)));
    let in_parallel = |name: &str, words: &[&str]| under_xargs(name, fleet, state, words);
    let home = format!("{{}}:{}/{{}}", fleet.hosts.folder().display());

    let target = format!("{home}/pushed");
    let push = in_parallel(
        "git push",
        &["git", "--git-dir=project/.git", "push", "-q", &target, "HEAD:refs/heads/sent"],
    )
    .before(|| drop(on_hosts("rm -rf pushed; git init -q --bare pushed")))
    .check(|_| on_hosts("git -C pushed show sent:edited") == vec!["0"; hosts]);
    let times = report.compare(bench, &format!("{first}, {files} files"), vec![ours(false), push]);
    report.goal(&goals[0].0, times[0].wall / times[1].wall, goals[0].1);

    // This job keeps the hosts' caches.
    ours(true).measure();
    our_traffic.take();
    let edit = || {
        edits.set(edits.get() + 1);
        laptop.sh(&format!("echo {} >>project/edited", edits.get()));
        passed_before.set(passed());
    };
    let rsync_traffic = Cell::new(0.0);
    let target = format!("{home}/synced/");
    let rsync = in_parallel("rsync", &["rsync", "-a", "--delete", "project/", &target]);
    let rsync = rsync.before(edit).check(|_| {
        rsync_traffic.set(traffic());
        on_hosts("tail -n 1 synced/edited") == vec![edits.get().to_string(); hosts]
    });
    let times = report.compare(bench, &later, vec![ours(false).before(edit), rsync]);
    report.goal(&goals[1].0, times[0].wall / times[1].wall, goals[1].1);
    let what = format!("{} (rsync: {:.2} MB)", goals[2].0, rsync_traffic.get());
    report.goal(&what, our_traffic.take().into_iter().fold(0.0, f64::max), goals[2].1);
}

/// Runs `job VERB last` with no time limit, and returns its stdout.
fn job(fleet: &TestFleet, verb: &str) -> String {
    let output = fleet.bare_command().args(["--json", "job", verb, "last"]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}
