//! `install --service`. Each host gets stand-ins for the programs that manage services, ahead of
//! the real ones on its PATH, so that this machine's crontab and systemd are never asked.

use testbed::{FinishedCommand, TestFleet, TestHost, eventually};

use super::schedules::{add_nightly, set_down_since};
use super::{kill, start};

const CRONTAB: &str = r#"case $1 in
    -l) [ ! -e ~/unreadable ] || { echo "crontab: I/O error" >&2; exit 1; }
        cat ~/crontab 2>/dev/null || { echo "no crontab for you" >&2; exit 1; } ;;
    -) cat >~/crontab ;;
esac"#;

const SYSTEMCTL: &str = r#"[ -e ~/has-systemd ] && case $* in
    *show-environment) echo "HOME=$HOME" ;;
    *is-enabled*) test -e ~/enabled ;;
    *disable*) rm ~/enabled ;;
    *enable*) touch ~/enabled ;;
esac"#;

const LOGINCTL: &str = r#"case $* in
    show-user*) [ -e ~/lingers ] && echo Linger=yes || echo Linger=no ;;
    *enable-linger*) [ ! -e ~/forbidden ] && touch ~/lingers ;;
    *disable-linger*) rm ~/lingers ;;
esac"#;

fn start_with_stand_ins(hosts: usize) -> TestFleet {
    let fleet = start(hosts);
    for host in fleet.hosts.iter() {
        host.script("bin/crontab", CRONTAB);
        host.script("bin/systemctl", SYSTEMCTL);
        host.script("bin/loginctl", LOGINCTL);
        host.script("bin/launchctl", "exit 0");
        host.script("bin/ps", "echo 1 init; [ -e ~/no-cron ] || echo 9 cron");
    }
    fleet
}

/// Runs the crontab's line as cron does after a reboot, with none of a login's environment.
fn boot(host: &TestHost) -> FinishedCommand {
    let crontab = host.read("crontab");
    let line = crontab.lines().find_map(|line| line.strip_prefix("@reboot ")).unwrap();
    let environment = ["-u", "CODEX_HOME", "-u", "SHELL", "-u", "FROM_RC", "PATH=/usr/bin:/bin"];
    FinishedCommand::of(host.command("env").args(environment).args(["sh", "-c", line]))
}

#[test]
fn after_a_reboot_the_timer_returns_with_the_environment_of_a_login() {
    let fleet = start_with_stand_ins(1);
    let host = fleet.host("host1");
    let own_lines = "MAILTO=me\n\n0 1 * * * backup \\%d\n";
    host.write("crontab", own_lines);
    host.set_env("FROM_RC", "rc");
    fleet.configure("[defaults]\nenv = { TOKEN = \"from-inventory\" }");
    fleet.run(["install", "--service"]).ok().prints("cron starts the timer");
    fleet.run(["install", "--service"]).ok();
    assert_eq!(host.read("crontab").matches("@reboot").count(), 1);
    let setup = ["--setup", r#"echo "$TOKEN $FROM_RC" >~/seen"#];
    add_nightly(&fleet, "x", "hi", &setup).ok().warns("login shell exports TOKEN");
    let stored = "ls .local/state/codex-fleet/queues/*/*/boot/environment.json 2>/dev/null || :";
    eventually("the timer has stored its environment", || !host.sh(stored).is_empty());
    kill(&fleet, "toybox wait");
    assert_eq!(host.sh("grep -rl from-inventory .local/state || :"), "");

    set_down_since(host, "2020-12-30T12:00:00Z");
    boot(host).exits(1).warns("does not export TOKEN");
    fleet.wait_until_idle();
    host.write(".profile", "export TOKEN=from-login FROM_RC=rc\n");
    boot(host).ok();
    fleet.model.wait_for_turns(1);
    assert_eq!(host.read("seen"), "from-login rc\n");

    fleet.run(["uninstall"]).exits(1);
    assert!(host.read("crontab").contains("@reboot"));
    fleet.run(["schedule", "remove", "x"]).ok();
    fleet.wait_until_idle();
    fleet.run(["uninstall"]).ok();
    assert_eq!(host.read("crontab"), own_lines);
}

#[test]
fn each_host_gets_the_service_that_works_there_and_uninstall_undoes_it() {
    let fleet = start_with_stand_ins(5);
    let [systemd, forbidden, mac, stopped, unreadable] = &fleet.hosts[..] else { unreachable!() };
    systemd.sh("touch has-systemd");
    forbidden.sh("touch has-systemd forbidden");
    mac.script("bin/uname", r#"[ "$*" = -s ] && echo Darwin || exec /bin/uname "$@""#);
    stopped.sh("touch no-cron");
    unreadable.sh("touch unreadable; echo '@daily backup' >crontab");
    add_nightly(&fleet, "x", "hi", &["-H", "host1"]).ok().warns("install --service`");
    fleet.run(["uninstall", "-H", "host1"]).exits(1).warns("1 schedule");

    let installed = fleet.run(["install", "--service", "--json"]).exits(1);
    assert_eq!(
        crate::common::each(&installed, "/result/service"),
        ["systemd", "cron", "launchd", "", ""]
    );
    installed.prints("cron is not running").prints("I/O error");
    let unit = systemd.read(".config/systemd/user/codex-fleet.service");
    assert!(
        unit.contains(r#"ExecStart="%h/.local/share/codex-fleet/bin/codex-fleet" toybox wake"#)
    );
    let added = add_nightly(&fleet, "x", "hi", &["-H", "host1"]).ok();
    assert!(!added.stderr.contains("reboot"), "{added:?}");
    systemd.sh("mv lingers lingered");
    add_nightly(&fleet, "x", "hi", &["-H", "host1"]).ok().warns("after a reboot");
    systemd.sh("mv lingered lingers");

    fleet.run(["schedule", "remove", "x", "-H", "host1"]).ok();
    fleet.run(["uninstall"]).ok();
    let left = "find . -name lingers -o -name enabled -o -name 'codex-fleet.*' -o -name service; cat crontab 2>/dev/null || :";
    for host in [systemd, forbidden, mac, stopped] {
        assert_eq!(host.sh(left), "", "{}", host.name);
    }
    assert_eq!(unreadable.read("crontab"), "@daily backup\n");
}
