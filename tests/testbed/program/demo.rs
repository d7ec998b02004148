//! `make demo`: the first two commands that a user runs, on hosts that need no account.

use std::process::ExitCode;

use testbed::{CODEX, InstalledToybox, TestFleet};

use crate::interrupt::StopSignals;

const PROMPT: &str = "Summarize the last commit";
const SCRIPT: &str = "run: git log -1 --format='The last commit is %h, \"%s\".'\noutput:";

pub fn run() -> ExitCode {
    let mut interrupt = StopSignals::catch();
    let fleet = TestFleet::start(4, InstalledToybox::None);
    fleet.model.script(PROMPT, SCRIPT);
    // One host is ahead of the others, so that there are two answers to tell apart.
    fleet
        .host("host3")
        .sh("cd repo && echo MIT >LICENSE && git add . && git commit -qm 'Add a license'");
    println!(
        "{} hosts are up on this machine, behind a real sshd, each with real Codex {CODEX}.\n\
         The model is scripted: it has Codex run `git log`, and repeats what that prints.",
        fleet.hosts.len(),
    );

    let mut status = ExitCode::SUCCESS;
    for args in [&["preflight"][..], &["turn", "run", PROMPT, "--wait"]] {
        println!(
            "\n$ codex-fleet -i fleet.toml {}",
            shlex::try_join(args.iter().copied()).unwrap()
        );
        let mut command = fleet.command();
        let display = ["TERM", "COLORTERM", "NO_COLOR"];
        command.args(args).envs(
            std::env::vars_os().filter(|variable| display.iter().any(|name| variable.0 == *name)),
        );
        status = interrupt.run(command);
        if status != ExitCode::SUCCESS {
            break;
        }
    }
    drop(fleet);
    println!("\nThe hosts are gone. For some that stay: cargo run --example testbed -- up");
    status
}
