//! The `testbed` program: `up`, `model` and `demo`.

use std::path::Path;
use std::process::Command;

use testbed::{FinishedCommand, InstalledToybox, RunningCommand, Signal, TestFleet};

fn testbed(args: &[&str]) -> Command {
    let mut command = Command::new(testbed::testbed());
    command.args(args);
    command
}

#[test]
fn up_serves_hosts_until_a_signal_and_leaves_nothing() {
    let mut up = RunningCommand::start(&mut testbed(&["up", "2"]));
    let inventory = up.line().strip_prefix("# ").unwrap().to_owned();
    let settings: toml::Table = std::fs::read_to_string(&inventory).unwrap().parse().unwrap();
    let config = settings["defaults"]["ssh_config"].as_str().unwrap();
    let script = "setsid sleep 600 >/dev/null 2>&1 & echo $!";
    let pid =
        FinishedCommand::of(Command::new("ssh").args(["-F", config, "host2", script])).ok().stdout;
    up.signal(Signal::TERM);
    up.finish().ok().prints("[hosts.host2]");
    assert!(!Path::new(&inventory).parent().unwrap().exists());
    assert_eq!(std::fs::read(format!("/proc/{}/cmdline", pid.trim())).unwrap_or_default(), b"");
}

#[test]
fn up_runs_one_command_and_passes_on_its_status() {
    let script = r#"ls "$CODEX_FLEET_INVENTORY" && exit 7"#;
    let run =
        FinishedCommand::of(&mut testbed(&["up", "--connect", "--", "sh", "-c", script])).exits(7);
    assert!(!Path::new(run.stdout.trim_end()).exists());
}

#[test]
fn the_model_serves_by_itself_with_the_printed_configuration() {
    let mut model = RunningCommand::start(&mut testbed(&["model", "--host", "far"]));
    let fleet = TestFleet::start(1, InstalledToybox::None);
    fleet.hosts[0].write(".codex/config.toml", model.expect("stream_max_retries = 0\n"));
    assert_eq!(fleet.hosts[0].sh("cd repo && codex exec 'say: {host}'"), "far");
    model.signal(Signal::INT);
    model.finish().ok();
}

#[test]
fn the_demo_gets_each_hosts_own_answer_and_says_that_the_model_is_scripted() {
    let run = FinishedCommand::of(&mut testbed(&["demo"])).ok().prints("The model is scripted");
    run.prints("\"Add a README\"").prints("\"Add a license\"");
}
