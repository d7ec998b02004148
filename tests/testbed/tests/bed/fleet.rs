//! The fleet fixture: its hosts, relays and inventory.

use testbed::{
    FinishedCommand, FleetBuilder, InstalledToybox, RunningCommand, TestFleet, TransportKind,
};

#[test]
fn real_codex_answers_over_ssh_as_its_own_host() {
    let fleet = TestFleet::start(2, InstalledToybox::None);
    let script = "cd repo && git status --short && codex exec 'say: I am {host}'";
    assert_eq!(
        FinishedCommand::of(fleet.sshd().ssh("host2").arg(script)).ok().stdout,
        "I am host2\n"
    );
    assert_eq!(fleet.model.prompts("host2"), ["say: I am {host}"]);
    fleet.wait_until_idle();
}

#[test]
fn a_link_freezes_and_is_cut_and_comes_back() {
    let fleet =
        FleetBuilder::new(TransportKind::Ssh, InstalledToybox::None).hosts(2).relays().start();
    let ssh = |host| FinishedCommand::of(fleet.controller.command("ssh").args([host, "true"]));
    let mut cat = RunningCommand::start(fleet.sshd().ssh("host1").arg("cat"));
    assert_eq!(cat.send("one\n").line(), "one");

    fleet.link("host1").freeze();
    cat.send("two\n");
    ssh("host2").ok();
    assert_eq!(cat.so_far().stdout, "one\n");
    fleet.link("host1").restore();
    assert_eq!(cat.line(), "two");

    fleet.link("host1").cut();
    cat.finish().exits(255);
    ssh("host1").exits(255);
    fleet.link("host1").restore();
    ssh("host1").ok();
    assert_eq!(fleet.link("host1").connections(), 3);
}

#[test]
fn settings_merge_into_the_inventory() {
    let fleet = FleetBuilder::new(TransportKind::Connect, InstalledToybox::None).hosts(2).start();
    fleet.configure("hosts.host2.groups = ['gpu']");
    let inventory: toml::Table =
        std::fs::read_to_string(&fleet.inventory).unwrap().parse().unwrap();
    assert_eq!(inventory["hosts"]["host2"]["groups"], vec!["gpu"].into());
    let connect: Vec<String> = inventory["hosts"]["host2"]["connect"].clone().try_into().unwrap();
    let run =
        FinishedCommand::of(fleet.controller.command(&connect[0]).args(&connect[1..]).arg("pwd"));
    assert_eq!(run.stdout.trim_end(), fleet.host("host2").home.to_str().unwrap());
}
