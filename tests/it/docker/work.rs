//! Tests ordinary commands on containers, through the bastion and through `docker exec`.

use serde_json::Value;
use testbed::{FinishedCommand, HostSet, eventually};

use super::fleet::{ComposeFleet, DEVBOXES, endings, held};
use super::{docker, docker_stdout};

#[test]
#[ignore = "needs Docker: make docker-test"]
fn the_image_has_no_key_and_no_login_and_is_not_root() {
    let search =
        "find /etc /home /root /srv /opt/devbox -name auth.json -o -name .ssh -o -name 'ssh_host_*'
                  grep -rl 'PRIVATE KEY' /etc /home /root /srv /opt/devbox; [ $? = 1 ]";
    let run = ["run", "--rm", "--network=none"];
    let as_root = ["--user=root", "codex-fleet-devbox", "sh", "-c", search];
    assert_eq!(FinishedCommand::of(docker(run).args(as_root)).ok().stdout, "");
    assert_eq!(
        FinishedCommand::of(docker(run).args(["codex-fleet-devbox", "id", "-un"])).ok().stdout,
        "dev\n"
    );
}

#[test]
#[ignore = "needs Docker: make docker-test"]
fn commands_work_on_a_fleet_without_internet_access() {
    let fleet = ComposeFleet::up();
    no_network_has_a_way_out(&fleet);
    preflight_and_a_fan_out_pass_the_bastion(&fleet);
    a_stopped_hosts_results_are_collected_later(&fleet);
    docker_exec_reaches_the_same_hosts(&fleet);
}

fn no_network_has_a_way_out(fleet: &ComposeFleet) {
    let networks = "--format={{range $name, $_ := .NetworkSettings.Networks}}{{$name}} {{end}}";
    for service in ["laptop", "bastion", "model"].into_iter().chain(DEVBOXES) {
        let names = docker_stdout(["inspect", networks, &fleet.container(service)]);
        let inspect = ["network", "inspect", "--format={{.Internal}}"];
        let internal = docker_stdout(inspect.into_iter().chain(names.split_whitespace()));
        assert!(internal.lines().all(|line| line == "true"), "{service} is on {names}");
    }
}

fn preflight_and_a_fan_out_pass_the_bastion(fleet: &ComposeFleet) {
    let results = fleet.run("all", &["preflight"]).ok().results();
    let toyboxes: Vec<_> = results.iter().map(|entry| entry["result"]["toybox"].clone()).collect();
    assert_eq!(toyboxes, ["builtin", "builtin", "none", "none"]);

    let prompt = "run: uname -n >name.txt\nsay: {host}";
    let run = fleet.run("all", &["turn", "run", prompt, "--wait", "--require-changes"]).ok();
    assert_eq!(endings(&run), DEVBOXES.map(|name| format!("ok {name}")));
    assert_eq!(fleet.prompted(prompt), DEVBOXES);
    let diff = fleet.run("all", &["job", "diff", "last"]).ok();
    for name in DEVBOXES {
        let patch = diff.host(name)["result"]["patch"].take();
        assert!(patch.as_str().unwrap().ends_with(&format!("\n+{name}\n")), "{patch}");
    }
}

fn a_stopped_hosts_results_are_collected_later(fleet: &ComposeFleet) {
    let prompt = held("queue");
    let created = fleet.run("all", &["deferred", "create", &prompt, "--id", "nightly"]).exits(1);
    assert_eq!(endings(&created), ["ok", "ok", "failed unsupported", "failed unsupported"]);
    fleet.wait_at("queue", 2);
    fleet.release("queue");
    eventually("both intents have run", || {
        let read = fleet.run("devbox[1-2]", &["deferred", "read", "nightly"]).ok();
        read.results().iter().all(|entry| entry["result"]["intent"]["status"] == "completed")
    });

    let collect = || fleet.run("devbox[1-2]", &["deferred", "collect"]);
    let answers = |run: &FinishedCommand| -> Vec<Value> {
        let intents = |entry: Value| entry["result"]["intents"].as_array().cloned();
        let intents = run.results().into_iter().filter_map(intents).flatten();
        intents.map(|intent| intent["outputs"][0]["output"]["turn"]["outputText"].clone()).collect()
    };
    fleet.stop(&["devbox2"]);
    let first = collect().exits(3);
    assert_eq!(endings(&first), ["ok", "unreachable connect_failed"]);
    assert_eq!(answers(&first), ["devbox1"]);
    fleet.start(&["devbox2"]);
    fleet.wait_until_reachable();
    assert_eq!(answers(&collect().ok()), ["devbox2"]);
    assert!(answers(&collect().ok()).is_empty());
    assert_eq!(fleet.prompted(&prompt), ["devbox1", "devbox2"]);
}

fn docker_exec_reaches_the_same_hosts(fleet: &ComposeFleet) {
    let entry = |name| {
        let connect = ["docker", "exec", "-i", &fleet.container(name)];
        format!("[hosts.{name}]\nconnect = {connect:?}\n")
    };
    let defaults = "[defaults]\ncwd = '~/repo'\nsandbox = 'danger-full-access'\n";
    let controller = HostSet::new(1);
    let home = &controller[0].home;
    let inventory = defaults.to_owned() + &DEVBOXES.map(entry).concat();
    let inventory = controller[0].write("fleet.toml", inventory);
    let run = |args: &[&str]| {
        // It keeps our environment, which is how `docker` finds its engine.
        let mut command = std::process::Command::new(testbed::codex_fleet());
        command.env("XDG_STATE_HOME", home).arg("--json").arg("-i").arg(&inventory);
        FinishedCommand::of(command.args(args))
    };

    run(&["preflight"]).ok();
    let turn = run(&["turn", "run", "run: printf %s \"$(cat name.txt)\"\noutput:", "--wait"]).ok();
    assert_eq!(endings(&turn), DEVBOXES.map(|name| format!("ok {name}")));
    fleet.stop(&["devbox2"]);
    let exec = run(&["exec", "--", "true"]).exits(3);
    assert_eq!(endings(&exec), ["ok", "unreachable connect_failed", "ok", "ok"]);
}
