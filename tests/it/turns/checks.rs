//! `--setup` and `--verify`: their rights, their tools, and what they leave behind.

use testbed::{Dialect, FleetBuilder, InstalledToybox, Signal, TestFleet, eventually};

use crate::common::*;

testbed::matrix!(codex: verify_has_the_rights_of_the_agent_in_a_reply_too, nothing_of_the_agent_runs_during_verify);

fn verify_has_the_rights_of_the_agent_in_a_reply_too(setup: FleetBuilder) {
    let fleet = setup.start();
    let host = &fleet.hosts[0];
    let private = host.write("private", "DENIED");
    let profile = format!(
        "[permissions.strict]\nextends = ':workspace'\n[permissions.strict.filesystem]\n{private:?} = 'none'"
    );
    configure_codex(host, "default_permissions = 'strict'", &profile);
    let read = "cat ~/private; touch may-write && echo wrote";
    let first = turn(&fleet, &format!("run: {read}\noutput:"), &["--verify", read]).ok();
    let reply = job(&fleet, "reply", &[&format!("run: {read}\noutput:"), "--wait"]).ok();
    for run in [first, reply] {
        assert!(each(&run, "/result/verify/output")[0].ends_with("wrote"), "{run:?}");
        assert!(answers(&run)[0].contains("wrote") && !run.stdout.contains("DENIED"), "{run:?}");
    }
}

fn nothing_of_the_agent_runs_during_verify(setup: FleetBuilder) {
    let fleet = setup.start();
    let prompt = format!(
        "run: {DETACH}\njavascript: await tools.exec_command({{cmd: 'sleep 9875', yield_time_ms: 250}})"
    );
    let server = "sleep 9874 >/dev/null 2>&1 &";
    let verify = "touch ~/verifying; until [ -e ~/seen ]; do sleep 0.05; done";
    let mut running = spawn_turn(
        &fleet,
        &prompt,
        &["--sandbox", "danger-full-access", "--setup", server, "--verify", verify],
    );
    eventually("--verify runs", || fleet.hosts[0].home.join("verifying").exists());
    let alive = |command: &str| {
        fleet.processes().iter().any(|process| process.command.starts_with(command))
    };
    assert_eq!(["sleep 9876", "sleep 9875", "sleep 9874"].map(alive), [false, false, true]);
    fleet.hosts[0].write("seen", "");
    running.finish().ok();
    fleet.wait_until_idle();
}

#[test]
fn setup_and_verify_find_the_tools_that_the_agent_finds() {
    let fleet = TestFleet::start(2, InstalledToybox::None);
    fleet.host("host2").install(InstalledToybox::Builtin);
    fleet.host("host2").set_shell("fish");
    for host in fleet.hosts.iter() {
        host.script("from-profile/one", "echo \"one $GREETING in $PWD\"");
        host.script("from-inventory/two", "echo two");
        let profile = "echo noise; cd /; sleep 9873 &\nexport PATH=\"$HOME/from-profile:/usr/bin:/bin\" GREETING=\"it's\n here\"";
        host.write(".profile", profile);
    }
    fleet.configure("[defaults]\npath_prepend = ['~/from-inventory']");
    let run = turn(&fleet, "hi", &["--setup", "one && two", "--verify", "one && two"]).ok();
    let expected = fleet
        .hosts
        .iter()
        .map(|host| format!("one it's\n here in {}\ntwo", host.workspace().display()));
    assert_eq!(each(&run, "/result/verify/output"), expected.collect::<Vec<_>>());
    fleet.wait_until_idle();

    for option in ["--setup", "--verify"] {
        turn(&fleet, "hi", &[option, "three"]).exits(1).prints("not found").prints("path_prepend");
    }
    // A profile that ends the shell must not pass for a command that succeeded.
    fleet.hosts.iter().for_each(|host| drop(host.write(".profile", "exit 0")));
    assert_eq!(codes(&turn(&fleet, "hi", &["--verify", "false"])), ["verify_failed"; 2]);
}

#[test]
fn setup_and_verify_find_bundled_tools_the_configured_path_and_shell_functions() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let host = &fleet.hosts[0];
    host.script("configured/one", "echo one");
    host.script("managed/two", "echo \"two in $PWD\"");
    let path = format!("{}/configured:/usr/bin:/bin", host.home.display());
    configure_codex(host, &format!("shell_environment_policy.set.PATH = {path:?}"), "");
    host.write(".bashrc", "folder=~/managed; manage() { PATH=$folder:$PATH; }");
    host.write(".profile", "echo noise; cd /");
    let command = "command -v rg | grep -o codex-path/rg && one && manage && two";
    let run = turn(&fleet, "hi", &["--setup", command, "--verify", command]).ok();
    let expected = format!("codex-path/rg\none\ntwo in {}", host.workspace().display());
    assert_eq!(each(&run, "/result/verify/output"), [expected]);
    turn(&fleet, "hi", &["--verify", "manage; exit 7"]).exits(1).prints("status 7");
}

#[test]
fn the_interpreter_of_a_launcher_is_found_on_the_interactive_path() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let host = &fleet.hosts[0];
    host.script(
        "manager/interpreter",
        &format!("shift; exec {:?} \"$@\"", testbed::codex(testbed::CODEX)),
    );
    host.sh("rm bin/codex; echo '#!/usr/bin/env interpreter' >bin/codex; chmod +x bin/codex");
    host.write(".bashrc", "case $- in *i*) PATH=$HOME/manager:$PATH ;; esac");
    turn(&fleet, "run: true", &[]).ok();
}

#[test]
fn a_turn_that_is_stopped_in_any_step_leaves_no_process() {
    let fleet = TestFleet::start(3, InstalledToybox::None);
    fleet.host("host2").install(InstalledToybox::Builtin);
    fleet.host("host3").install(InstalledToybox::Toys(Dialect::V139));
    let hang = format!("{DETACH}; sleep 9875");
    let is_hanging = |command: &str| {
        fleet.processes().iter().filter(|process| process.command.starts_with(command)).count() == 3
    };
    let stop_in = |prompt: &str, options: &[&str]| {
        let mut running =
            spawn_turn(&fleet, prompt, &[&["--sandbox", "danger-full-access"], options].concat());
        eventually("the step hangs on every host", || {
            is_hanging("sleep 9876") && is_hanging("sleep 9875")
        });
        running.signal(Signal::INT);
        assert_eq!(running.finish().statuses(), ["canceled"; 3], "{prompt} {options:?}");
        fleet.wait_until_idle();
    };
    for host in fleet.hosts.iter() {
        configure_codex(host, "shell_environment_policy.inherit = 'core'", "");
        // The test bed finds a host's processes by a variable of its own.
        let marker = host.sh("env | grep ^TESTBED_ | sed 's/=\\(.*\\)/ = \"\\1\"/'");
        configure_codex(host, &format!("shell_environment_policy.set.{marker}"), "");
    }
    stop_in("hi", &["--setup", &hang]);
    stop_in(&format!("run: {hang}"), &[]);
    stop_in("hi", &["--verify", &hang]);
    for host in fleet.hosts.iter() {
        let server = host.script("bin/server", &hang);
        configure_codex(
            host,
            "",
            &format!(
                "[mcp_servers.slow]\ncommand = {server:?}\nrequired = true\nenv_vars = ['TESTBED_HOME']"
            ),
        );
    }
    stop_in("hi", &[]);
}
