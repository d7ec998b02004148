//! Tests of the checkout's writer lock, of the snapshot's limits, and of checkouts that git refuses.

use serde_json::json;
use testbed::{FinishedCommand, InstalledToybox, Signal, TestFleet};

use super::{WORKTREE, diff_files, files};
use crate::common::*;

#[test]
fn a_checkout_has_one_writer_across_aliases_controllers_and_toyboxes() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let mut first = spawn_turn(&fleet, "write: first x\ngate: first", &WRITE);
    fleet.model.wait_at("first", 1);

    let desktop = fleet.another_controller();
    let mut command = desktop[0].command(testbed::codex_fleet());
    command
        .args(["--ssh", "host1", "--cwd", "~/repo", "--toybox", "none", "--jsonl", "turn", "run"]);
    command.args(["write: second x", "-n", "--wait", "--setup", "touch setup"]).args(WRITE);
    let mut second = testbed::RunningCommand::start(&mut command);
    second.event(|event| event["phase"] == "queued");

    // A turn that cannot write, and one with a checkout of its own, do not wait.
    assert_eq!(files(&result(&turn(&fleet, "say: hi", &[]).ok())), [""; 0]);
    assert_eq!(diff_files(&fleet), json!([]));
    turn(&fleet, "write: third x", &WORKTREE).ok();
    let late = turn(&fleet, "write: late x", &[WRITE[0], WRITE[1], "--timeout", "2s"]);
    late.exits(1).prints("waited for another turn");
    assert_eq!(fleet.hosts[0].sh("echo $(ls repo)"), "README.md first");

    fleet.model.release("first");
    assert_eq!(files(&result(&first.finish().ok())), ["added first"]);
    second.finish().ok();
    let diff = FinishedCommand::of(
        desktop[0].command(testbed::codex_fleet()).args(["job", "diff", "last", "--json"]),
    );
    assert_eq!(result(&diff.ok())["files"], json!(["second"]));
    assert_eq!(fleet.hosts[0].sh("ls repo/.git | grep writer || :"), "");
    fleet.wait_until_idle();
}

#[test]
fn a_writer_that_dies_frees_the_checkout_and_keeps_only_its_own_changes() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let start = ["turn", "run", "write: first x\ngate: never", "--request-id", "dies"];
    fleet.run([&start[..], &WRITE].concat()).ok();
    fleet.model.wait_at("never", 1);
    fleet.processes().iter().for_each(|process| process.signal(Signal::KILL));
    fleet.wait_until_idle();
    // A claim from another machine has expired once it has not been touched for a while.
    fleet.hosts[0].sh("touch -d '2 minutes ago' repo/.git/codex-fleet-writer.1.2.3.task.turn");

    assert_eq!(files(&result(&turn(&fleet, "write: second x", &WRITE).ok())), ["added second"]);
    let diff = fleet.run(["job", "diff", "dies", "--json"]).ok();
    assert_eq!(result(&diff)["files"], json!(["first"]));

    fleet.hosts[0].sh("touch repo/.git/codex-fleet-writer.1.2.3.task.turn");
    let mut waiting = fleet.spawn(["turn", "run", "hi", "--wait", "--jsonl", WRITE[0], WRITE[1]]);
    waiting.event(|event| event["phase"] == "starting");
    waiting.event(|event| event["phase"] == "queued");
    fleet.hosts[0].sh("rm repo/.git/codex-fleet-writer.1.*");
    waiting.finish().ok();
}

#[test]
fn a_snapshot_copies_little_of_the_untracked_data_and_names_what_it_could_not_follow() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let host = &fleet.hosts[0];
    host.sh(
        "cd repo; mkdir checkpoints images; touch checkpoints/.keep; git add .; git commit -qm keep
        for n in 1 2 3; do head -c 17M /dev/urandom >checkpoints/$n; done; echo x >notes
        cd images; seq 10001 | xargs touch",
    );
    turn(&fleet, "say: hi", &[]).ok();
    assert_eq!(host.sh("ls .local/state/codex-fleet/tasks 2>/dev/null || :"), "");

    let script = "run: echo y >>notes; echo y >>checkpoints/1; rm checkpoints/2; echo y >checkpoints/new\ngate: end";
    let mut running = spawn_turn(&fleet, script, &WRITE);
    fleet.model.wait_at("end", 1);
    assert_eq!(host.sh("du -sm .local/state/codex-fleet/tasks | cut -f 1"), "1");
    fleet.model.release("end");
    let run = result(&running.finish().ok());
    assert_eq!(files(&run), ["added checkpoints/new", "modified notes"]);
    assert_eq!(run["changes"]["unwatched"], json!(["checkpoints/1", "checkpoints/2", "images/"]));
}

#[test]
fn a_checkout_that_git_refuses_is_never_taken_for_a_plain_folder() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    fleet.hosts[0].set_env("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1");
    for option in ["--require-changes", "--worktree", "--attempts=2"] {
        turn(&fleet, "never", &[WRITE[0], WRITE[1], option]).exits(1).prints("safe.directory");
    }
    assert_eq!(fleet.model.count("never"), 0);
    fleet.run(["overlap", "--json"]).prints("git_failed").prints("safe.directory");

    let run = result(&turn(&fleet, "write: a x", &WRITE).ok().prints("safe.directory"));
    assert_eq!(run["changes"]["unwatched"], json!(["."]));
    job(&fleet, "diff", &[]).exits(1).prints("safe.directory");
    fleet.hosts[0].set_env("GIT_TEST_ASSUME_DIFFERENT_OWNER", "0");
    job(&fleet, "reply", &["write: b x", "--wait"]).ok().prints("was not watched");
    for (verb, options) in [("diff", &[][..]), ("commit", &super::COMMIT)] {
        job(&fleet, verb, options).exits(1).prints("was not watched");
    }
}
