//! Tests of turns on hosts with unusual shells or noisy logins, and on dead or hostile hosts.

use std::net::TcpListener;

use testbed::{InstalledToybox, TestFleet};

use crate::common::*;

#[test]
fn any_login_shell_and_any_banner_works() {
    let fleet = TestFleet::start(6, InstalledToybox::None);
    for (host, shell) in fleet.hosts.iter().zip(["fish", "tcsh", "dash"]) {
        host.set_shell(shell);
    }
    fleet.host("host2").install(InstalledToybox::Builtin);
    fleet
        .host("host4")
        .write(".bashrc", r#"printf '\033[2J{"id":1}\377 welcome'; printf 'no newline' >&2"#);
    fleet.host("host5").write(".bashrc", "read -r answer");
    // This Codex answers nothing until it has been asked for a thread.
    fleet.host("host1").script(
        "bin/codex",
        &format!(
            r#"{{ while read -r line && set -- "$@" "$line"; do
              case $line in *thread/start*) break ;; esac
            done; shift; printf '%s\n' "$@"; exec cat; }} | {:?} app-server"#,
            testbed::codex(testbed::CODEX)
        ),
    );
    let awkward = "it's a \"repo\" $x";
    std::fs::rename(fleet.host("host6").workspace(), fleet.host("host6").home.join(awkward))
        .unwrap();
    fleet.configure(&format!("[hosts.host6]\ncwd = '''~/{awkward}'''"));

    let run = turn(&fleet, "write: a.txt x\nsay: hi", &[WRITE[0], WRITE[1], "--worktree"]).ok();
    assert_eq!(answers(&run), ["hi"; 6]);
    assert_eq!(each(&run, "/result/changes/files/0/path"), ["a.txt"; 6]);
    let run = fleet.run(["--json", "exec", "--", "echo out; echo err >&2"]).ok();
    assert_eq!(each(&run, "/result/stdout"), ["out\n"; 6]);
    assert_eq!(each(&run, "/result/stderr"), ["err\n"; 6]);
}

#[test]
fn codex_is_found_on_the_interactive_path() {
    let fleet = TestFleet::start(3, InstalledToybox::None);
    fleet.hosts.iter().for_each(|host| drop(host.sh("mkdir nvm && mv bin/codex nvm")));
    let nvm = "case $- in *i*) ;; *) return ;; esac\nsleep 60 &\nPATH=$HOME/nvm:$PATH; export KEY=from-rc";
    fleet.host("host1").write(".bashrc", nvm);
    fleet.host("host2").set_shell("fish");
    fleet.host("host2").write(
        ".config/fish/config.fish",
        "if status is-interactive; set -x PATH ~/nvm $PATH; set -x KEY from-rc; end",
    );
    fleet.host("host3").set_shell("tcsh");
    fleet.host("host3").write(
        ".tcshrc",
        "if ($?prompt) then\nset path = (~/nvm $path)\nsetenv KEY from-rc\nendif\n",
    );
    fleet.configure("[defaults]\ninherit_env = ['KEY']");
    assert_eq!(answers(&turn(&fleet, "say: hi", &[]).ok()), ["hi"; 3]);
    assert_eq!(
        each(&fleet.run(["--json", "exec", "--", "echo $KEY"]).ok(), "/result/stdout"),
        ["from-rc\n"; 3]
    );
}

#[test]
fn each_bad_host_gets_its_own_status_and_message() {
    let fleet = TestFleet::start(8, InstalledToybox::None);
    fleet.host("host2").write(".bashrc", "echo 'This account is closed.'; exit 0");
    fleet.host("host3").sh("rm bin/codex");
    fleet.host("host4").script(
        "bin/codex",
        "printf '\\033]0;x\\007bad key sk-abcdefghijklmnopqrstuvwxyz' >&2; exit 7",
    );
    fleet.host("host5").script("bin/codex", "exec yes garbage");
    fleet.host("host6").script("bin/codex", "exec head -c 70000000 /dev/zero");
    fleet.host("host7").sh("rm -r repo");
    fleet.configure("[hosts.host8]\ntoybox = 'builtin'\n[hosts.refused]\nssh = '127.0.0.1:1'\n[hosts.typo]\nconnect = ['no-such-program']");

    let run = turn(&fleet, "say: hi", &[]).exits(1);
    for (host, status, code, words) in [
        ("host2", "failed", "launch_failed", "This account is closed."),
        ("host3", "failed", "codex_missing", "not found"),
        ("host4", "failed", "start_failed", "bad key [masked]"),
        ("host5", "failed", "start_failed", "garbage"),
        ("host6", "failed", "start_failed", "over 64 MiB"),
        ("host7", "failed", "cwd_missing", "repo"),
        ("host8", "failed", "toybox_missing", "codex-fleet install"),
        ("refused", "unreachable", "connect_failed", "refused"),
        ("typo", "unreachable", "connect_failed", "no-such-program"),
    ] {
        let entry = run.host(host);
        assert!(entry["status"] == status && entry["error"]["code"] == code, "{entry}");
        assert!(entry["error"].to_string().contains(words), "{entry}");
    }
    assert_eq!(run.host("host1")["status"], "ok");
    assert_eq!(fleet.model.turns().len(), 1);

    let text = fleet
        .run(["-H", "host4", "turn", "run", "hi", "--wait"])
        .exits(1)
        .warns("bad key [masked]");
    assert!(!text.stderr.contains(['\x1b', '\x07']), "{text:?}");
    fleet.run(["-H", "host1,refused", "exec", "--", "true"]).exits(3);
    fleet.wait_until_idle();
}

#[test]
fn a_silent_host_delays_no_other() {
    let fleet = TestFleet::start(2, InstalledToybox::None);
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    fleet.host("host2").write(".bashrc", "exec cat >/dev/null");
    fleet.configure(&format!("[hosts.a-mute]\nssh = '{}'", mute.local_addr().unwrap()));

    let mut running =
        fleet.spawn(["turn", "run", "say: hi", "--wait", "--jsonl", "--connect-timeout", "1h"]);
    assert_eq!(running.event(|event| event["type"] == "result")["host"], "host1");
    running.signal(testbed::Signal::INT);
    let results = running.finish().exits(130).jsonl();
    let skipped = results.iter().filter(|event| event["status"] == "skipped");
    assert_eq!(skipped.count(), 2);

    let run = turn(&fleet, "say: hi", &["-H", "!host1", "--connect-timeout", "2s"]).exits(1);
    assert_eq!(run.host("a-mute")["error"]["code"], "connect_timeout");
    assert_eq!(run.host("host2")["status"].as_str().map(|status| status == "ok"), Some(false));
}

#[test]
fn a_host_that_floods_a_command_is_stopped() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    assert_eq!(codes(&fleet.run(["--json", "exec", "--", "yes"]).exits(1)), ["too_large"]);
    fleet.wait_until_idle();
}

#[test]
fn a_host_that_floods_a_turn_with_requests_is_stopped() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let codex = r#"
        read -r initialize || exit
        echo "$initialize" | sed 's/.*\("id":[0-9]*\).*/{\1,"result":{}}/'
        read -r initialized && read -r first_call || exit
        yes '{"id":"x","method":"item/commandExecution/requestApproval","params":{}}' &
        cat >/dev/null
        kill $!"#;
    fleet.hosts[0].script("bin/codex", codex);

    let declined = turn(&fleet, "hi", &[]).exits(1);
    assert_eq!(each(&declined, "/error/message"), ["Codex sent over 100000 requests in one turn"]);

    fleet.run(["turn", "run", "hi"]);
    fleet.wait_until_idle();
    let held = job(&fleet, "show", &[]);
    assert_eq!(each(&held, "/error/message"), ["Codex sent over 100 requests at once"]);
}
