//! Hosts that are containers, which can lose their network, stop and start again as machines do.
//!
//! These need an engine and an image, so `make docker-test` and `make dist-test` run them.

mod dist;
mod faults;
mod fleet;
mod work;

use std::process::Command;

use testbed::FinishedCommand;

fn docker<'a>(args: impl IntoIterator<Item = &'a str>) -> Command {
    let mut command = Command::new("docker");
    command.args(args);
    command
}

/// Runs a command of Docker's that must succeed, and gives its stdout.
#[track_caller]
fn docker_stdout<'a>(args: impl IntoIterator<Item = &'a str>) -> String {
    FinishedCommand::of(&mut docker(args)).ok().stdout
}

/// A name for containers, networks and images that parallel test runs do not share.
fn unique_name() -> String {
    format!("codex-fleet-test-{:08x}", fastrand::u32(..))
}
