//! The sshd fixture.

use std::process::Stdio;

use testbed::{Sshd, eventually};

fn ssh(sshd: &Sshd, host: &str, command: &str) -> String {
    let output = sshd.ssh(host).arg(command).output().unwrap();
    assert!(output.status.success(), "{output:?}\n{}", sshd.log());
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn each_address_is_a_host_with_its_own_home() {
    let sshd = Sshd::builder().hosts(1000).start();
    for host in [&sshd.hosts[0], &sshd.hosts[999]] {
        let home = host.home.display();
        let seen = ssh(&sshd, &host.name, "echo $HOME $PWD; git rev-parse 2>/dev/null || echo no");
        assert_eq!(seen, format!("{home} {home}\nno\n"));
    }
}

#[test]
fn the_login_shell_reads_its_rc_file_once() {
    let sshd = Sshd::builder().hosts(3).start();
    let shells = [("bash", ".bashrc"), ("fish", ".config/fish/config.fish"), ("tcsh", ".tcshrc")];
    for (host, (shell, rc)) in sshd.hosts.iter().zip(shells) {
        host.set_shell(shell);
        host.write(rc, "echo banner\n");
        assert_eq!(ssh(&sshd, &host.name, "basename $SHELL"), format!("banner\n{shell}\n"));
    }
}

#[test]
fn extra_settings_beat_ours_and_may_match() {
    let config = "Match LocalAddress 127.0.0.2\n  AuthorizedKeysFile none";
    let sshd = Sshd::builder().hosts(2).host_key_type("ecdsa").config(config).start();
    assert_eq!(ssh(&sshd, "host1", "echo in"), "in\n");
    assert_eq!(sshd.ssh("host2").arg("true").output().unwrap().status.code(), Some(255));
}

#[test]
fn stopping_cuts_connections_and_dropping_ends_detached_processes() {
    let sshd = Sshd::start();
    let script = "setsid sleep 600 >/dev/null 2>&1 & exec cat";
    let mut client = sshd.ssh("host1").arg(script).stdin(Stdio::piped()).spawn().unwrap();
    let _stdin = client.stdin.take();
    let sleeper =
        || sshd.hosts.processes().into_iter().find(|process| process.command == "sleep 600");
    eventually("sleep runs", || sleeper().is_some());
    sshd.restart();
    assert_eq!(client.wait().unwrap().code(), Some(255));
    assert_eq!(ssh(&sshd, "host1", "echo back"), "back\n");

    let pid = sleeper().unwrap().pid;
    let folder = sshd.hosts.folder().to_owned();
    drop(sshd);
    assert_eq!(std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default(), b"");
    assert!(!folder.exists());
}
