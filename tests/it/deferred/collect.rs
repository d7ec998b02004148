//! `deferred collect` loses no result, and repeats one only after an interrupted delivery.

use std::process::Stdio;

use testbed::{FinishedCommand, FleetBuilder, InstalledToybox, TestFleet, TestHost, TransportKind};

use super::{QueueFolder, collect, day, deferred, ids, with_every_queue};
use crate::common::{codes, each, result};

with_every_queue!(
    each_host_and_cursor_keeps_its_own_position,
    a_shared_queue_is_read_once_and_a_copied_queue_separately,
    a_damaged_file_is_named_and_harms_no_other,
    a_long_queue_is_listed_and_collected_whole,
    each_collect_over_a_link_that_gives_out_makes_progress,
);

fn each_host_and_cursor_keeps_its_own_position(setup: FleetBuilder) {
    let fleet = setup.hosts(2).relays().start();
    let [first, second] = ["host1", "host2"].map(|host| QueueFolder::of(&fleet, host));
    first.write_finished("a", &day(5), "");
    second.write_finished("a", &day(5), "");
    fleet.link("host2").cut();
    assert_eq!(ids(&deferred(&fleet, &["collect"]).exits(3), "host1"), ["a"]);
    fleet.link("host2").restore();
    // As after the host's clock was set back.
    first.write_finished("late", &day(1), "");
    let run = deferred(&fleet, &["collect"]).ok();
    assert_eq!([ids(&run, "host1"), ids(&run, "host2")], [["late"], ["a"]]);
    assert_eq!(collect(&fleet, &["-H", "host1", "--cursor", "other"]), ["late", "a"]);

    first.write_finished("b", &day(6), "");
    let laptop = fleet.another_controller();
    let args = ["deferred", "collect", "--json", "-H", "host1"];
    assert_eq!(
        ids(&FinishedCommand::of(fleet.command_on(&laptop[0]).args(args)).ok(), "host1"),
        ["b"]
    );
    assert!(collect(&fleet, &["-H", "host1"]).is_empty());

    std::fs::remove_dir_all(&first.folder).unwrap();
    first.write_finished("a", &day(5), "");
    assert_eq!(collect(&fleet, &["-H", "host1"]), ["a"]);
}

fn a_shared_queue_is_read_once_and_a_copied_queue_separately(setup: FleetBuilder) {
    let fleet = setup.hosts(3).start();
    fleet.configure(&format!("[hosts.host2]\ncwd = {:?}", fleet.host("host1").workspace()));
    let created = deferred(&fleet, &["create", "hi", "--id", "x", "-H", "host1,host2"]).ok();
    assert_eq!(each(&created, "/result/intent/id").concat(), "x");
    deferred(&fleet, &["run-due", "-H", "host1,host2"]).ok();
    fleet.wait_until_idle();
    assert_eq!(fleet.model.turns().len(), 1);

    fleet.host("host3").sh("cp -a ../host1/repo/.codex repo/");
    QueueFolder::of(&fleet, "host3").write_finished("own", &day(1), "");
    let run = deferred(&fleet, &["collect"]).ok();
    assert_eq!(ids(&run, "host3"), ["own", "x"]);
    assert_eq!(each(&run, "/result/sharedWith").iter().filter(|host| !host.is_empty()).count(), 1);
    assert_eq!(["host1", "host2"].map(|host| ids(&run, host)).concat(), ["x"]);
    for host in ["host1", "host2"] {
        assert!(ids(&deferred(&fleet, &["collect", "-H", host]).ok(), host).is_empty());
    }
}

fn a_damaged_file_is_named_and_harms_no_other(setup: FleetBuilder) {
    let fleet = setup.start();
    let queue = QueueFolder::of(&fleet, "host1");
    for (number, id) in (1..).zip(["torn", "mute", "whole"]) {
        queue.write_finished(id, &day(number), "");
    }
    queue.host.write(queue.path("intents/torn"), "{\"id\": \"to");
    queue.host.write(queue.path("outputs/mute"), [0xff, 0]);
    fleet.run(["deferred", "list"]).exits(1).prints("whole").warns("intents/torn.json");
    let run = deferred(&fleet, &["collect"]).exits(1);
    assert_eq!(ids(&run, "host1"), ["mute", "whole"]);
    assert_eq!(codes(&run), ["storage"]);
    assert_eq!(result(&run)["unreadable"].as_array().unwrap().len(), 2);

    queue.write_finished("torn", &day(1), "");
    assert_eq!(collect(&fleet, &[]), ["torn"]);
    queue.host.write(queue.path("collect-cursors/default"), "{");
    fleet.run(["deferred", "collect"]).exits(1).warns("collect-cursors/default.json");
}

fn a_long_queue_is_listed_and_collected_whole(setup: FleetBuilder) {
    let fleet = setup.start();
    let queue = QueueFolder::of(&fleet, "host1");
    let all: Vec<_> = (0..1010).map(|number| format!("n{number:04}")).collect();
    for (number, id) in all.iter().enumerate() {
        queue.write_finished(
            id,
            &format!("2021-01-01T00:00:{:02}.{:03}Z", number / 1000, number % 1000),
            "",
        );
    }
    assert_eq!(ids(&deferred(&fleet, &["list"]).ok(), "host1"), all);
    assert_eq!(collect(&fleet, &[]), all);
    assert!(collect(&fleet, &[]).is_empty());

    queue.write_pending("new", serde_json::json!({"runAt": day(9)}));
    if fleet.toybox != InstalledToybox::Builtin {
        fleet.run(["deferred", "run-due"]).exits(1).warns("500 earliest");
        let pruned = deferred(&fleet, &["prune", "--older-than-days", "1"]).ok();
        assert_eq!(result(&pruned)["pruned"], 1010);
    }
    assert_eq!(ids(&deferred(&fleet, &["run-due"]).ok(), "host1"), ["new"]);
}

/// A `connect` command that carries `bytes` from the host, and then runs the shell command `afterwards`.
fn link_that_gives_out(host: &TestHost, bytes: usize, afterwards: &str) -> serde_json::Value {
    let link = format!(
        r#""$@" | {{ [ "$(stdbuf -o0 head -c {bytes} | tee /dev/fd/3 | wc -c)" -lt {bytes} ] || {afterwards}; }} 3>&1"#
    );
    ["sh", "-c", &link, "sh"].map(String::from).into_iter().chain(host.connect()).collect()
}

fn each_collect_over_a_link_that_gives_out_makes_progress(setup: FleetBuilder) {
    let fleet = setup.start();
    let queue = QueueFolder::of(&fleet, "host1");
    let all = ["a", "b", "c", "d", "e", "f"];
    for (number, id) in (1..).zip(all) {
        queue.write_finished(id, &day(number), &"x".repeat(100_000));
    }
    // Each connection carries three of the answers, and then does `afterwards`.
    let limit_link = |afterwards| {
        let connect = link_that_gives_out(&queue.host, 350_000, afterwards);
        let inventory = format!("[hosts.host1]\ncwd = '~/repo'\nconnect = {connect}");
        std::fs::write(&fleet.inventory, inventory).unwrap();
    };
    let mut collected = Vec::new();
    if fleet.toybox == InstalledToybox::Builtin {
        limit_link("cat >/dev/null");
        let run = deferred(&fleet, &["collect", "--timeout", "4s"]).exits(1);
        assert_eq!(codes(&run), ["timed_out"]);
        collected = ids(&run, "host1");
        assert!(!collected.is_empty(), "{run:?}");
        fleet.wait_until_idle();
    }
    limit_link("kill 0");
    for _ in 0..4 {
        collected.extend(ids(&deferred(&fleet, &["collect"]), "host1"));
    }
    assert_eq!(collected, all);
    assert!(collect(&fleet, &[]).is_empty());
}

#[test]
fn results_past_the_size_of_one_reply_all_come() {
    let fleet = FleetBuilder::new(TransportKind::Connect, InstalledToybox::Builtin).start();
    let queue = QueueFolder::of(&fleet, "host1");
    for (number, id) in (1..).zip(["a", "b", "c"]) {
        queue.write_finished(id, &day(number), &"x".repeat(9 << 20));
    }
    assert_eq!(collect(&fleet, &[]), ["a", "b", "c"]);
}

#[test]
fn an_undelivered_result_is_repeated_even_if_its_host_is_down() {
    let fleet = FleetBuilder::new(TransportKind::Ssh, InstalledToybox::Builtin).relays().start();
    let queue = QueueFolder::of(&fleet, "host1");
    queue.write_finished("a", &day(1), "first \x1b[2J answer");
    let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    let mut command = fleet.command();
    let command = command.args(["deferred", "collect"]).stdout(full).stderr(Stdio::null());
    assert_eq!(command.status().unwrap().code(), Some(1));
    fleet.controller.write("blocked/host1", "");
    fleet.run(["deferred", "collect", "--out", "blocked"]).exits(1).warns("blocked/host1");
    assert!(!queue.path("collect-cursors/default").exists());

    fleet.link("host1").cut();
    assert_eq!(ids(&deferred(&fleet, &["collect", "--out", "out"]).exits(3), "host1"), ["a"]);
    fleet.link("host1").restore();
    assert!(collect(&fleet, &[]).is_empty());
    assert_eq!(queue.read("collect-cursors/default")["lastIntentId"], "a");

    queue.write_finished("a", &day(2), "second answer");
    collect(&fleet, &["--out", "out"]);
    let [first, second] =
        ["a", "a~2"].map(|name| fleet.controller.read(format!("out/host1/{name}.md")));
    assert!(first.contains("## Answer\n\nfirst") && !first.contains('\x1b'), "{first}");
    assert!(second.ends_with("## Answer\n\nsecond answer\n"), "{second}");
}

#[test]
fn a_second_controller_gets_a_result_only_if_the_first_dies() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    QueueFolder::of(&fleet, "host1").write_finished("a", &day(1), &"x".repeat(1 << 20));
    let laptop = fleet.another_controller();
    // Nobody reads this collect's stdout, so it blocks after fetching and before acknowledging.
    let mut command = fleet.command_on(&laptop[0]);
    let mut stuck =
        command.args(["deferred", "collect", "--json"]).stdout(Stdio::piped()).spawn().unwrap();
    std::io::Read::read_exact(stuck.stdout.as_mut().unwrap(), &mut [0]).unwrap();
    let run = deferred(&fleet, &["collect"]).ok();
    assert!(ids(&run, "host1").is_empty() && result(&run)["busy"] == true);
    stuck.kill().and_then(|()| stuck.wait()).unwrap();
    fleet.wait_until_idle();
    assert_eq!(collect(&fleet, &[]), ["a"]);
}

#[test]
fn a_host_cannot_claim_to_share_another_hosts_queue() {
    let fleet =
        FleetBuilder::new(TransportKind::Connect, InstalledToybox::Builtin).hosts(2).start();
    fleet.host("host1").script(
        "bin/readlink",
        r#"case $1 in visit-*) touch ~/asked; echo =host2 ;; *) command -p readlink "$@" ;; esac"#,
    );
    let run = deferred(&fleet, &["create", "hi", "--id", "x", "--at", "2h", "--parallel", "1"]);
    assert_eq!(each(&run.ok(), "/result/intent/id"), ["x", "x"]);
    assert!(fleet.host("host1").home.join("asked").exists());
}

#[test]
fn an_undelivered_backlog_that_the_journal_has_not_copied_is_fetched_again() {
    let fleet = super::start(1);
    let queue = QueueFolder::of(&fleet, "host1");
    let names: Vec<_> = (0..1100).map(|number| format!("r{number:04}")).collect();
    names.iter().for_each(|name| queue.write_finished(name, &day(1), name));
    fleet.controller.write("blocked/host1", "");
    deferred(&fleet, &["collect", "--out", "blocked"]).exits(1);

    let runs = crate::common::result(&deferred(&fleet, &["collect"]).ok())["intents"].take();
    let answers = runs.as_array().unwrap().iter();
    let answers =
        answers.map(|run| run["outputs"][0]["output"]["turn"]["outputText"].as_str().unwrap());
    assert!(answers.eq(&names));
    assert!(collect(&fleet, &[]).is_empty());
}

#[test]
fn a_host_does_not_acknowledge_what_another_host_of_its_queue_fetched_and_could_not_deliver() {
    let fleet =
        FleetBuilder::new(TransportKind::Connect, InstalledToybox::Builtin).hosts(2).start();
    let queue = QueueFolder::of(&fleet, "host1");
    let names: Vec<_> = (0..1500).map(|number| format!("r{number:04}")).collect();
    names.iter().for_each(|name| queue.write_finished(name, &day(1), &"x".repeat(2000)));
    let cwd = queue.host.workspace();
    let failing = link_that_gives_out(&queue.host, 3_500_000, "kill 0");
    let working = serde_json::json!(fleet.host("host2").connect());
    let inventory = format!(
        "[hosts.host1]\ncwd = {cwd:?}\nconnect = {failing}\n\
         [hosts.host2]\ncwd = {cwd:?}\nconnect = {working}"
    );
    std::fs::write(&fleet.inventory, inventory).unwrap();
    fleet.controller.write("blocked/host1", "");

    let first = deferred(&fleet, &["collect", "--parallel", "1", "--out", "blocked"]).exits(1);
    let mut collected = ids(&first, "host2");
    assert!((1..1500).contains(&collected.len()), "host2 takes over, with {}", collected.len());
    collected.extend(ids(&deferred(&fleet, &["collect", "-H", "host2"]).ok(), "host2"));
    collected.sort();
    assert!(collected == names, "{} results came", collected.len());
}

#[test]
fn an_undelivered_result_goes_to_a_host_that_shares_its_queue_and_not_to_a_clone() {
    let fleet =
        FleetBuilder::new(TransportKind::Connect, InstalledToybox::Builtin).hosts(3).start();
    fleet.configure(&format!("[hosts.host2]\ncwd = {:?}", fleet.host("host1").workspace()));
    let queue = QueueFolder::of(&fleet, "host1");
    queue.write_finished("old", &day(1), "");
    collect(&fleet, &["-H", "host1"]);
    // Hard links keep their inodes, as the files on a copy of a disk do.
    fleet.host("host3").sh("cp -al ../host1/repo/.codex repo/");
    queue.write_finished("a", &day(2), "");
    fleet.controller.write("blocked/host1", "");
    deferred(&fleet, &["collect", "-H", "host1", "--out", "blocked"]).exits(1);
    for (host, due) in [("host3", &[][..]), ("host2", &["a"]), ("host1", &[])] {
        assert_eq!(ids(&deferred(&fleet, &["collect", "-H", host]).ok(), host), due, "{host}");
    }
}
