//! Tests `hosts trust`, and checks with the real `ssh` what it wrote.

use std::fs;
use std::process::Command;

use testbed::{FinishedCommand, InstalledToybox, TestFleet};

/// A fleet whose known_hosts is empty, and whose ssh_config starts with `lines`.
fn untrusted_fleet(hosts: usize, lines: &str) -> TestFleet {
    let fleet = TestFleet::start(hosts, InstalledToybox::None);
    let sshd = fleet.sshd();
    fs::write(&sshd.known_hosts, "").unwrap();
    let usual = fs::read_to_string(&sshd.ssh_config).unwrap();
    fs::write(&sshd.ssh_config, format!("{lines}\nHost *\n{usual}")).unwrap();
    fleet
}

fn known_hosts(fleet: &TestFleet) -> String {
    fs::read_to_string(&fleet.sshd().known_hosts).unwrap()
}

fn fingerprint(fleet: &TestFleet) -> String {
    let run =
        FinishedCommand::of(Command::new("ssh-keygen").arg("-lf").arg(&fleet.sshd().host_keys[0]))
            .ok();
    run.stdout.split(' ').nth(1).unwrap().to_owned()
}

fn ssh_accepts(fleet: &TestFleet, host: &str) -> bool {
    FinishedCommand::of(fleet.sshd().ssh(host).arg("true")).code == Some(0)
}

#[test]
fn without_a_terminal_keys_are_added_only_with_yes() {
    let fleet = untrusted_fleet(2, "HashKnownHosts yes");
    let config = &fleet.sshd().ssh_config;
    fleet.configure(&format!(
        "hosts.twin.ssh = 'host1'\nhosts.pod.connect = ['false']\ndefaults.ssh_config = {config:?}"
    ));
    fleet.run(["hosts", "trust", "--yes", "--dry-run"]).ok();
    let run = fleet.run(["hosts", "trust"]).exits(3).prints("host1,twin").warns("--yes");
    assert_eq!(run.stdout.matches(&fingerprint(&fleet)).count(), 2);
    assert!(known_hosts(&fleet).is_empty() && !ssh_accepts(&fleet, "host1"));

    fleet.run(["hosts", "trust", "--yes"]).ok().warns("Added 2 keys to ");
    assert_eq!(known_hosts(&fleet).lines().filter(|line| line.starts_with("|1|")).count(), 2);
    assert!(!fleet.sshd().log().contains("Accepted "));
    assert!(ssh_accepts(&fleet, "host1") && ssh_accepts(&fleet, "host2"));
    fleet.run(["hosts", "trust"]).ok().warns("No new keys.");
}

#[test]
fn a_person_confirms_the_jump_host_and_then_all_behind_it() {
    let fleet = untrusted_fleet(3, "Host host1 host2\nProxyJump host3");
    let trust = || fleet.terminal(["hosts", "trust", "-H", "host[1-2]"]);
    for (answer, status) in [("\n", 3), ("\x03", 130)] {
        let mut terminal = trust();
        terminal.expect("Trust 1 new key? [y/N] ");
        terminal.send(answer).finish().exits(status);
        assert_eq!(known_hosts(&fleet), "");
    }

    let mut terminal = trust();
    assert!(terminal.expect("Trust 1 new key?").contains("host3, jump host of host[1-2]"));
    let shown = terminal.send("y\n").expect("Trust 2 new keys?");
    assert_eq!(shown.matches(&fingerprint(&fleet)).count(), 2);
    assert_eq!(known_hosts(&fleet).lines().count(), 1);
    terminal.send("yes\n").finish().ok().prints("Added 3 keys");
    assert!(ssh_accepts(&fleet, "host1") && ssh_accepts(&fleet, "host2"));
}

#[test]
fn a_changed_key_and_a_known_hosts_of_dev_null_are_errors() {
    let fleet =
        untrusted_fleet(4, "Host host3\nProxyJump host4\nHost host4\nUserKnownHostsFile /dev/null");
    let sshd = fleet.sshd();
    let other = fs::read_to_string(sshd.client_key.with_added_extension("pub")).unwrap();
    let old = format!("[127.0.0.1]:{} {other}", sshd.port);
    fs::write(&sshd.known_hosts, &old).unwrap();

    let run = fleet.run(["hosts", "trust", "--yes", "--json", "-H", "!host4"]).exits(3);
    assert_eq!(run.host("host1")["error"]["code"], "host_key_changed");
    assert_eq!(run.host("host2")["result"]["keys"][0]["added"], true);
    run.prints("/dev/null does not keep what is written");
    assert_eq!(known_hosts(&fleet).strip_prefix(&old).unwrap().lines().count(), 1);
    assert!(!ssh_accepts(&fleet, "host1") && ssh_accepts(&fleet, "host2"));
}
