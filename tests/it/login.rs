//! `login`, with real Codex against a stand-in issuer.

use testbed::{FleetBuilder, InstalledToybox, Signal, TestFleet};

use crate::common::*;

/// Whether any file under the controller's home has these words.
fn controller_has(fleet: &TestFleet, words: &str) -> bool {
    fleet.controller.command("grep").args(["-rq", words, "."]).status().unwrap().success()
}

#[test]
fn each_host_that_needs_a_login_gets_its_own() {
    let fleet = TestFleet::start(8, InstalledToybox::None);
    let [bare, with_toybox, logged_in, own_provider, denied, sharing, revoked, expired] =
        &fleet.hosts[..]
    else {
        panic!("eight hosts")
    };
    [bare, with_toybox, denied, sharing].iter().for_each(|host| fleet.model.require_login(host));
    bare.sh("rm -r repo");
    with_toybox.install(InstalledToybox::Builtin);
    fleet.model.log_in(logged_in, 86_400);
    let kept = logged_in.read(".codex/auth.json");
    for (host, expires_in) in [(revoked, 86_400), (expired, -60)] {
        fleet.model.log_in(host, expires_in);
        fleet.model.revoke_login(host);
    }
    fleet.model.release("refresh");
    fleet.model.deny_code("CODE-host5");
    // Whichever of these two asks for the code, it is the same.
    sharing.set_env("CODEX_HOME", bare.home.join(".codex"));
    sharing
        .set_env("CODEX_APP_SERVER_LOGIN_ISSUER", format!("http://{}/host1", fleet.model.address));
    // `ln` is how a host finds that it shares its home, once it knows that it needs a login.
    for host in [bare, sharing] {
        host.script("bin/ln", r#": >~/needs-login; exec /bin/ln "$@""#);
    }
    revoked.install(InstalledToybox::Toys(testbed::Dialect::V140_13));
    fleet.configure("[hosts.dead]\nssh = '127.0.0.1:1'");

    let mut login = fleet.spawn(["login", "--json"]);
    let codes = ["CODE-host1", "CODE-host2", "CODE-host5", "CODE-host7", "CODE-host8"];
    // Every code is on the screen before any is entered.
    codes.iter().for_each(|code| login.expect_stderr(code));
    testbed::eventually("both hosts of the shared home have looked", || {
        [bare, sharing].iter().all(|host| host.home.join("needs-login").exists())
    });
    codes.iter().for_each(|code| fleet.model.release(code));
    let run = login.finish().exits(1);

    let actions = each(&run, "/result/action");
    let by_name =
        |name: &str| &actions[each(&run, "/host").iter().position(|host| host == name).unwrap()];
    assert_eq!(
        ["host1", "host2", "host6", "host7", "host8"].map(by_name),
        ["logged_in"; 5],
        "{run:?}"
    );
    assert_eq!(
        [&logged_in.name, &own_provider.name].map(|name| by_name(name)),
        ["current", "not_needed"]
    );
    assert_eq!(run.host("host5")["error"]["code"], "login_required");
    assert_eq!(run.host("dead")["status"], "unreachable");
    let table: Vec<_> = run.stderr.lines().skip_while(|line| !line.starts_with("HOST")).collect();
    assert_eq!(table.len(), 1 + codes.len(), "{run:?}");
    let page = format!("http://{}/host2/codex/device", fleet.model.address);
    assert!(table.contains(&&*format!("host2  CODE-host2  {page}")), "{run:?}");

    assert!(bare.read(".codex/auth.json").contains("issued to host1"));
    assert!(with_toybox.read(".codex/auth.json").contains("issued to host2"));
    assert!(!denied.home.join(".codex/auth.json").exists());
    assert_eq!(logged_in.read(".codex/auth.json"), kept);
    assert!(!controller_has(&fleet, "issued to") && !run.stdout.contains("issued to"));
    fleet.run(["login", "-H", "host[1-2],host6"]).ok().prints("host[1-2,6]  already logged in");
    fleet.wait_until_idle();
}

#[test]
fn a_forced_login_keeps_the_old_one_until_the_code_is_entered() {
    let fleet = FleetBuilder::new(testbed::TransportKind::Ssh, InstalledToybox::Builtin).start();
    let host = &fleet.hosts[0];
    fleet.model.log_in(host, 86_400);
    let old = host.read(".codex/auth.json");

    let mut login = fleet.spawn(["login", "--force", "--jsonl"]);
    let event = login.event(|event| event["type"] == "login_code");
    assert_eq!([&event["host"], &event["userCode"]], ["host1", "CODE-host1"]);
    login.signal(Signal::INT);
    login.finish().exits(130);
    fleet.wait_until_idle();
    assert_eq!(host.read(".codex/auth.json"), old);

    fleet.model.release("CODE-host1");
    fleet.run(["login", "--force"]).ok().prints("host1  logged in");
    assert!(host.read(".codex/auth.json").contains("issued to host1"));
}
