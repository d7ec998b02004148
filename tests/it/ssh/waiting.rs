//! Tests what the real program tells the user while a connection waits or fails.

use testbed::{FleetBuilder, InstalledToybox, TransportKind};

use super::*;

const LINK: &str = "https://login.example.test/a?token=0123456789";

#[test]
fn a_sign_in_link_is_shown_while_we_wait_and_in_any_timeout() {
    let folder = testbed::scratch();
    let banner = folder.path().join("banner");
    std::fs::write(&banner, format!("To sign in, open {LINK}/banner\n")).unwrap();
    // The check of the key never ends, as when it waits for a browser.
    let sshd = system_server().config(format!(
        "Banner {banner:?}\nAuthorizedKeysFile none\nAuthorizedKeysCommandUser %u\n\
         AuthorizedKeysCommand /usr/bin/tail -f /dev/null"
    ));
    let fleet =
        FleetBuilder::new(TransportKind::Ssh, InstalledToybox::None).hosts(6).sshd(sshd).start();
    let waits = |name: &str| format!("echo Open {LINK}/{name} >&2; exec cat 3>&1 >/dev/null");
    let by_ssh = "RevokedHostKeys /dev/null";
    prepend(
        &fleet,
        &[
            format!("Host host2\n{by_ssh}"),
            "Host host6\nProxyJump host1".to_owned(),
            format!("Host host3\nProxyCommand sh -c '{}'", waits("proxy")),
            format!("Host host4\n{by_ssh}\nProxyCommand sh -c '{}'", waits("proxy-of-ssh")),
        ]
        .join("\n"),
    );
    fleet.configure(&format!("hosts.host5.connect = ['sh', '-c', '{}']", waits("connect")));

    let mut waiting = fleet.spawn(["exec", "--connect-timeout", "0", "--", "true"]);
    for ending in ["banner\n", "proxy\n", "proxy-of-ssh", "connect\n"] {
        waiting.expect_stderr(&format!("{LINK}/{ending}"));
    }
    waiting.signal(testbed::Signal::INT);
    waiting.finish();

    let limited = ["--connect-timeout", "--timeout"]
        .map(|limit| fleet.spawn(["exec", "--json", limit, "4s", "--", "true"]));
    for mut running in limited {
        for result in running.finish().exits(3).results() {
            let error = &result["error"];
            assert_eq!(error["code"], "connect_timeout", "{result}");
            assert!(
                error["message"].as_str().unwrap().contains("https://login.example.test/a?"),
                "{result}"
            );
        }
    }
}

#[test]
fn the_hint_for_a_connect_command_follows_from_how_it_failed() {
    let fleet = FleetBuilder::new(TransportKind::Connect, InstalledToybox::None).start();
    for (script, hint) in [
        (
            r#"echo "Error from server (NotFound): pods not found" >&2; exit 1"#,
            "what the command reports",
        ),
        ("echo the input device is not a TTY >&2; exit 1", "no -t"),
        ("exec $0 </dev/null", "need -i"),
        ("exec /nonexistent/$0", "is missing"),
    ] {
        fleet.configure(&format!("hosts.host1.connect = ['sh', '-c', '{script}']"));
        let result = fleet.run(["exec", "--json", "--", "true"]).host("host1");
        let given = result["error"]["hint"].as_str().unwrap();
        assert!(given.contains(hint), "{script}: {given}");
        assert_eq!(given.contains("need -i"), ["no -t", "need -i"].contains(&hint), "{given}");
    }
}

#[test]
fn the_fallback_to_ssh_is_reported_and_leaves_no_process_or_folder() {
    let fleet = FleetBuilder::new(TransportKind::Ssh, InstalledToybox::Builtin)
        .hosts(2)
        .sshd(server())
        .start();
    prepend(&fleet, "Host host1\nKnownHostsCommand /bin/true");
    let temporary = tempfile::tempdir().unwrap();
    fleet.controller.set_env("TMPDIR", temporary.path());
    let why = "through the system's ssh, because ssh_config sets KnownHostsCommand";
    fleet.run(["preflight", "-H", "host1"]).ok().prints(why);
    assert_eq!(fleet.run(["preflight"]).ok().stdout.matches(why).count(), 1);
    fleet.run(["-v", "turn", "run", "say: hi", "--wait"]).ok().prints("hi").warns(why);

    let mut killed = fleet.spawn(["exec", "-H", "host1", "--", "touch started; sleep 1"]);
    let started = fleet.host("host1").workspace().join("started");
    testbed::eventually("the command has started", || started.exists());
    killed.signal(testbed::Signal::KILL);
    killed.finish();
    testbed::eventually("our ssh and its folder are gone", || {
        fleet.controller.processes().is_empty()
            && temporary.path().read_dir().unwrap().next().is_none()
    });
    fleet.wait_until_idle();
}
