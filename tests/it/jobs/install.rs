//! `install` and `uninstall`.

use testbed::{FinishedCommand, InstalledToybox, TestFleet, codex_fleet};

use crate::common::*;

const INSTALLED: &str = ".local/share/codex-fleet/bin/codex-fleet";

#[test]
fn installing_disturbs_no_turn_and_uninstalling_waits_for_it() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let action =
        |args: &[&str]| each(&fleet.run([args, &["--json"]].concat()).ok(), "/result/action");
    assert_eq!(action(&["install"]), ["installed"]);
    assert_eq!(action(&["install"]), ["current"]);
    fleet.run(["turn", "run", "gate: end\nsay: undisturbed"]).ok();
    fleet.model.wait_at("end", 1);

    let other =
        fleet.controller.script("other", &format!("exec '{}' \"$@\"", codex_fleet().display()));
    assert_eq!(action(&["install", "--binary", other.to_str().unwrap()]), ["updated"]);
    fleet.run(["uninstall"]).exits(1).warns("1 live turn");
    fleet.model.release("end");
    assert_eq!(answers(&job(&fleet, "wait", &[]).ok()), ["undisturbed"]);
    assert_eq!([action(&["uninstall"]), action(&["uninstall"])], [["removed"], ["absent"]]);
    assert_eq!(fleet.hosts[0].sh("ls -A .local/share/codex-fleet/bin"), "");
}

#[test]
fn a_build_that_is_broken_or_incompatible_replaces_nothing() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let inode =
        || fleet.hosts[0].sh(&format!("ls -i {INSTALLED}; ls -A .local/share/codex-fleet/bin"));
    let before = inode();
    for (script, words) in [
        ("echo 'GLIBC_9 not found' >&2; exit 1", "GLIBC_9 not found"),
        ("echo 99 9.0.0", "codex-fleet 9.0.0 (protocol 99), and this is 0.1.0 (protocol 1)"),
    ] {
        let build = fleet.controller.script("build", script);
        fleet.run(["install", "--binary", build.to_str().unwrap()]).exits(1).warns(words);
    }
    fleet.hosts[0].script("bin/tar", "/bin/tar \"$@\" && echo >>new/codex-fleet");
    fleet.run(["install", "--binary", "build"]).exits(1).warns("SHA-256");
    fleet.run(["install", "--binary", "missing"]).exits(2);
    assert_eq!(inode(), before);
}

#[test]
fn the_build_is_chosen_by_the_hosts_uname() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    fleet.hosts[0].script("bin/uname", "echo Darwin arm64");
    fleet.run(["install"]).exits(1).warns("codex-fleet-aarch64-apple-darwin").warns("--binary");

    // The file has a macOS header. The host cannot execute it, so its sh reads it as a script.
    let program = fleet.controller.home.join("bin/codex-fleet");
    std::fs::hard_link(codex_fleet(), &program).unwrap();
    let build =
        [&[0xcf, 0xfa, 0xed, 0xfe, 12, 0, 0, 1][..], b" is not a program on this machine"].concat();
    fleet.controller.write("bin/codex-fleet-aarch64-apple-darwin", build);
    let run = FinishedCommand::of(
        fleet.controller.command(&program).arg("-i").arg(&fleet.inventory).arg("install"),
    );
    run.exits(1).warns("codex-fleet-aarch64-apple-darwin does not run on Darwin arm64");
}

#[test]
fn a_toybox_with_another_protocol_is_refused_with_a_hint_to_install() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let greeting = r#"{"id":1,"result":{"serverInfo":{"name":"codex-fleet","version":"9.0.0","protocol":99},"capabilities":{"toyboxMethods":[]}}}"#;
    fleet.hosts[0].script(INSTALLED, &format!("read -r _; echo '{greeting}'; cat >/dev/null"));
    let run = turn(&fleet, "hi", &[])
        .exits(1)
        .prints("9.0.0 (protocol 99)")
        .prints("0.1.0 (protocol 1)")
        .prints("codex-fleet install");
    assert_eq!(codes(&run), ["protocol_mismatch"]);
}
