//! Tests the connections that a helper keeps between commands.

use testbed::{
    FinishedCommand, FleetBuilder, InstalledToybox, RunningCommand, Signal, TransportKind,
    eventually,
};

use super::*;
use crate::common::{answers, codes, job, turn};

const TICKETS: &str = ".local/state/codex-fleet/tickets";

fn warm_fleet(toybox: InstalledToybox, sshd: SshdBuilder) -> TestFleet {
    FleetBuilder::new(TransportKind::Ssh, toybox).relays().warm().sshd(sshd).start()
}

#[track_caller]
fn exec(fleet: &TestFleet, command: &str) -> FinishedCommand {
    fleet.run(["exec", "--json", "--", command])
}

fn tickets(fleet: &TestFleet) -> Vec<PathBuf> {
    let entries = fleet.hosts[0].home.join(TICKETS).read_dir().into_iter().flatten();
    entries.map(|entry| entry.unwrap().path()).collect()
}

/// Waits until two shells wait for the next command. Tickets in `lost` are those of dead links.
fn await_shells(fleet: &TestFleet, lost: &[PathBuf]) {
    eventually("two shells are waiting", || {
        tickets(fleet).iter().filter(|ticket| !lost.contains(ticket)).count() >= 2
    });
}

#[test]
fn commands_share_one_login_until_it_is_closed_or_expires() {
    let fleet = warm_fleet(InstalledToybox::None, Sshd::builder().password());
    let link = fleet.link("host1");
    let laptop = &fleet.controller;
    prepend(&fleet, "PreferredAuthentications password");
    let askpass = format!("pwd >>~/asked; echo '{}'", Sshd::PASSWORD);
    laptop.set_env("SSH_ASKPASS", laptop.script("bin/askpass", &askpass));
    laptop.set_env("SSH_ASKPASS_REQUIRE", "force");

    // The substitution ends only when nothing holds its pipe, on any descriptor.
    let program =
        format!("'{}' -i '{}'", testbed::codex_fleet().display(), fleet.inventory.display());
    let script = format!("x=$({program} exec -- echo one 2>&1 3>&1 </dev/null); echo \"$x\"");
    FinishedCommand::of(laptop.command("sh").args(["-c", &script])).ok().prints("one");
    let [helper] = &fleet.helpers()[..] else { panic!("{:?}", fleet.helpers()) };
    assert_eq!(std::fs::read_link(format!("/proc/{}/cwd", helper.pid)).unwrap(), Path::new("/"));

    await_shells(&fleet, &[]);
    fleet.hosts[0].write(".bashrc", "export GREETING=changed");
    exec(&fleet, "echo $GREETING; exit 3").exits(1).prints("changed").prints("\"exitCode\": 3");
    fleet.run(["-v", "exec", "--", "true"]).ok().warns("using a kept connection");
    let mut piped = RunningCommand::start(fleet.command().args(["exec", "--", "cat"]));
    let bulk = "0123456789abcde\n".repeat(1 << 16);
    assert!(piped.send(&bulk).close_stdin().finish().ok().stdout == bulk);
    assert_eq!(link.connections(), 1);
    assert_eq!(laptop.read("asked"), format!("{}\n", laptop.home.display()));

    let other = FinishedCommand::of(fleet.bare_command().args(["disconnect", "--ssh", "other"]));
    other.ok().prints("Closed 0 connections");
    FinishedCommand::of(fleet.bare_command().arg("disconnect")).ok().prints("Closed 1 connection");
    eventually("the helper has ended", || fleet.helpers().is_empty());
    fleet.configure("[defaults]\npersist = '1s'");
    exec(&fleet, "true").ok();
    eventually("the helper has ended by itself", || fleet.helpers().is_empty());
    eventually("the host is idle", || fleet.processes().is_empty());
    assert_eq!((link.connections(), laptop.read("asked").lines().count()), (2, 2));

    fleet.configure("[defaults]\npersist = '2d'");
    exec(&fleet, "true").exits(2).prints("at most 24h");
}

#[test]
fn a_kept_login_serves_only_a_command_that_could_have_made_it() {
    let fleet = warm_fleet(InstalledToybox::None, Sshd::builder());
    let sshd = fleet.sshd();
    let listed = read(&sshd.known_hosts);
    let name = listed.split(' ').next().unwrap();
    let other_key = testbed::keygen(sshd.folder().join("other"), "ed25519");
    let changed = format!("{name} {}\n", public(&other_key));
    let revoked = format!("{listed}@revoked {listed}");
    for (known_hosts, code) in [(changed, "host_key_changed"), (revoked, "host_key_revoked")] {
        exec(&fleet, "true").ok();
        std::fs::write(&sshd.known_hosts, known_hosts).unwrap();
        assert_eq!(codes(&exec(&fleet, "touch ran")), [code]);
        std::fs::write(&sshd.known_hosts, &listed).unwrap();
    }

    // From here on no new login works, so a command succeeds only over the kept one.
    exec(&fleet, "true").ok();
    std::fs::write(&sshd.authorized_keys, "").unwrap();
    let elsewhere = fleet.controller.home.join("elsewhere".repeat(12));
    let mut with_other_state = fleet.controller.command("env");
    with_other_state.arg(format!("XDG_STATE_HOME={}", elsewhere.display()));
    with_other_state.arg(testbed::codex_fleet()).arg("-i").arg(&fleet.inventory);
    let refused =
        FinishedCommand::of(with_other_state.args(["-v", "exec", "--json", "--", "touch ran"]));
    // That folder's path is too long for a socket.
    assert_eq!(codes(&refused.warns("socket=/tmp/codex-fleet-")), ["auth_failed"]);
    let config = read(&sshd.ssh_config);
    for line in ["IdentityAgent /nonexistent/agent", "SetEnv WHO=other"] {
        prepend(&fleet, line);
        assert_eq!(codes(&exec(&fleet, "touch ran")), ["auth_failed"], "{line}");
        std::fs::write(&sshd.ssh_config, &config).unwrap();
    }
    exec(&fleet, "test ! -e ran").ok();

    fleet.run(["hosts", "revoke", "host1"]).ok();
    eventually("the revoked host's connection has closed", || fleet.helpers().is_empty());
}

#[test]
fn a_lost_link_or_helper_costs_a_new_login_and_runs_nothing_twice() {
    let fleet = warm_fleet(InstalledToybox::Builtin, Sshd::builder());
    let link = fleet.link("host1");
    let signal_helpers = |signal| fleet.helpers().iter().for_each(|helper| helper.signal(signal));
    let mut lost = Vec::new();
    let faults: [&dyn Fn(); 3] =
        [&|| link.freeze_those_open(), &|| signal_helpers(Signal::KILL), &|| {
            signal_helpers(Signal::STOP)
        }];
    turn(&fleet, "say: first", &[]).ok();
    for (number, fault) in faults.into_iter().enumerate() {
        await_shells(&fleet, &lost);
        lost = tickets(&fleet);
        fault();
        exec(&fleet, &format!("echo {number} >>runs")).ok();
        // What was sent on the frozen link now arrives.
        link.restore();
        signal_helpers(Signal::CONT);
    }
    eventually("the frozen helper has given way", || fleet.helpers().len() == 1);

    turn(&fleet, "say: second", &[]).ok();
    await_shells(&fleet, &lost);
    lost = tickets(&fleet);
    link.freeze_those_open();
    assert_eq!(answers(&turn(&fleet, "say: third", &[]).ok()), ["third"]);
    link.restore();
    fleet.wait_until_idle();
    assert_eq!(fleet.hosts[0].read("repo/runs"), "0\n1\n2\n");
    assert_eq!(fleet.model.count("say: third"), 1);

    // With its ticket gone, the command may have started, as far as a new login can tell.
    exec(&fleet, "true").ok();
    await_shells(&fleet, &lost);
    exec(&fleet, "true").ok();
    await_shells(&fleet, &lost);
    link.freeze_those_open();
    tickets(&fleet).iter().for_each(|ticket| std::fs::remove_file(ticket).unwrap());
    let run = fleet.run(["exec", "--json", "--connect-timeout", "6", "--", "echo 3 >>runs"]);
    let has_run = fleet.hosts[0].read("repo/runs").ends_with("3\n");
    assert_eq!(run.statuses(), [if has_run { "ok" } else { "unknown" }], "{run:?}");
}

#[test]
fn a_turn_notices_what_has_changed_on_a_warm_host() {
    let fleet = warm_fleet(InstalledToybox::Builtin, Sshd::builder());
    let host = &fleet.hosts[0];
    turn(&fleet, "say: cold", &[]).ok();
    let warm = turn(&fleet, "say: warm é '$HOME' \\", &[]).ok();
    assert_eq!(answers(&warm), ["warm é '$HOME' \\"]);
    let long = "x".repeat(50_000);
    assert!(answers(&turn(&fleet, &format!("say: {long}"), &[]).ok()) == [long]);

    host.sh("mv repo moved");
    assert_eq!(codes(&turn(&fleet, "say: nowhere", &[])), ["cwd_missing"]);
    host.sh("mv moved repo; rm .local/share/codex-fleet/bin/codex-fleet");
    turn(&fleet, "say: bare", &["-v"]).ok().warns("supervises the turn");
    assert_eq!(fleet.model.turns().len(), 4);
}

#[test]
fn a_sandbox_that_breaks_between_warm_turns_fails_the_turn_that_needs_it() {
    for toybox in [InstalledToybox::None, InstalledToybox::Builtin] {
        let fleet = warm_fleet(toybox, Sshd::builder());
        let host = &fleet.hosts[0];
        let bwrap = r#"case $1 in --help|--version) ;; *)
            [ ! -e ~/broken ] || { echo 'bwrap: setting up uid map: Permission denied' >&2; exit 1; }
            esac; exec /usr/bin/bwrap "$@""#;
        host.script("bin/bwrap", bwrap);
        turn(&fleet, "run: true", &[]).ok();
        if toybox == InstalledToybox::Builtin {
            eventually("a spare is ready", || {
                host.sh("ls .local/state/codex-fleet/spares").contains("socket")
            });
        }
        host.write("broken", "");
        turn(&fleet, "run: true", &[]).exits(1).prints("uid map");
        assert_eq!(codes(&turn(&fleet, "run: true", &[]).exits(1)), ["sandbox_failed"]);
        assert_eq!(fleet.model.turns().len(), 2, "the third prompt is not sent");
    }
}

#[test]
fn an_answer_does_not_wait_for_codex_to_exit_and_a_reply_does() {
    let fleet = warm_fleet(InstalledToybox::None, Sshd::builder());
    let host = &fleet.hosts[0];
    // The first Codex keeps its thread until the next one has been refused it.
    let codex = testbed::codex(testbed::CODEX).display().to_string();
    host.sh("mkfifo refused");
    let wrapper = format!(
        r#"if mkdir ~/first 2>/dev/null; then {{ cat; cat ~/refused; }} | '{codex}' "$@"; exit; fi
        '{codex}' "$@" | while IFS= read -r line; do
            case $line in *'active writer'*) [ ! -p ~/refused ] || {{ : >~/refused; rm ~/refused; }} ;; esac
            printf '%s\n' "$line"
        done"#
    );
    host.script("bin/codex", &wrapper);
    assert_eq!(answers(&turn(&fleet, "say: one", &[]).ok()), ["one"]);
    assert_eq!(answers(&job(&fleet, "reply", &["say: two", "--wait"]).ok()), ["two"]);
    assert!(!host.home.join("refused").exists());
    fleet.wait_until_idle();
}

#[test]
fn an_empty_collect_is_one_call_that_goes_with_its_launch() {
    let fleet = warm_fleet(InstalledToybox::Builtin, Sshd::builder());
    let collect = || fleet.run(["-v", "deferred", "collect"]).ok();
    fleet.run(["deferred", "create", "say: later", "--id", "one"]).ok();
    fleet.run(["job", "wait", "one"]).ok();
    collect().prints("later");
    let log = collect().warns("nothing new").stderr;
    let steps = log.lines().filter_map(|line| {
        line.split_once(" method=").map(|(_, method)| method).or(line.matches("launched").next())
    });
    assert_eq!(Vec::from_iter(steps), ["\"deferred.visit\"", "launched"]);

    // A new toybox is not the one that the first call was meant for.
    fleet.run(["deferred", "create", "say: upgraded", "--id", "two"]).ok();
    fleet.run(["job", "wait", "two"]).ok();
    fleet.hosts[0].sh("cd .local/share/codex-fleet/bin; cp codex-fleet new; mv new codex-fleet");
    collect().prints("upgraded").warns("the toybox is not as the last command left it");
}

#[test]
fn the_toybox_gives_the_same_diff_as_the_steps_that_stand_in_for_it() {
    let fleet = warm_fleet(InstalledToybox::Builtin, Sshd::builder());
    let prompt = "run: echo é >>README.md; printf 'a\\377\\n' >latin1";
    turn(&fleet, prompt, &["--worktree", "--sandbox", "workspace-write"]).ok();
    let diff = |is_from_toybox: bool| {
        let run = job(&fleet, "diff", &["-v"]).ok().prints("+é").prints("+a\u{fffd}");
        assert_eq!(!run.stderr.contains("the toybox gave no diff"), is_from_toybox, "{run:?}");
        run.host("host1")["result"].clone()
    };
    // The second call goes with its launch script, and so does the one that finds the toybox gone.
    let from_toybox = [diff(true), diff(true)];
    fleet.hosts[0].sh("rm .local/share/codex-fleet/bin/codex-fleet");
    assert_eq!(from_toybox, [diff(false), diff(false)]);
}

#[tokio::test]
async fn a_stopped_command_holds_up_no_other_and_an_idle_helper_serves_no_agent() {
    let fleet = warm_fleet(InstalledToybox::None, Sshd::builder().config("MaxSessions 2"));
    let agent = TestAgent::holding(std::slice::from_ref(&fleet.sshd().client_key)).await;
    prepend(&fleet, &format!("ForwardAgent yes\nIdentityAgent {}", agent.socket.display()));
    let mut flooded = fleet.spawn(["exec", "--", "echo $SSH_AUTH_SOCK; exec yes"]);
    let socket = flooded.line();
    flooded.signal(Signal::STOP);
    let others: Vec<_> = (0..3).map(|_| fleet.spawn(["exec", "--", "ssh-add -l"])).collect();
    others.into_iter().for_each(|mut other| drop(other.finish().ok().prints("(ED25519)")));

    drop(flooded);
    let list_keys = format!("SSH_AUTH_SOCK={socket} ssh-add -l >/dev/null 2>&1 || echo refused");
    eventually("the agent is withdrawn", || fleet.hosts[0].sh(&list_keys) == "refused");
    assert!(Path::new(&socket).exists(), "the connection is kept");
    exec(&fleet, "ssh-add -l").ok();
}
