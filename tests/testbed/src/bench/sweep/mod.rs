//! The sweep: for each kind of input, the commands, MCP tools and views of the dashboard that read it.
//! All hosts are warm and have the built-in toybox.
//!
//! It leaves out what needs a person, GitHub or a workspace's own scripts, and what reads only one
//! small file on this machine.

mod steps;

use self::steps::SweepStep::{self, Events, Exits, Flat, Run, Tool, View};
use self::steps::sweep;
use super::report::BenchReport;
use super::scale::use_fake_codex;
use super::work::finished_queue;
use super::{BenchArgs, fleet};
use crate::{InstalledToybox, TestFleet, paths};

const JOB: &str = r#"{"job": "sweep"}"#;

/// What reads a job that has ended, whose request id is `sweep`.
const JOB_READERS: [SweepStep; 13] = [
    Run("job show sweep"),
    Run("job wait sweep"),
    Run("job watch sweep"),
    Run("job log sweep"),
    Run("job list"),
    Tool("codex_job_status", JOB),
    Tool("codex_job_wait", JOB),
    Tool("codex_job_log", JOB),
    View("/api/jobs/sweep"),
    View("/api/jobs/sweep/prompts"),
    View("/api/jobs/sweep/log"),
    View("/api/inbox"),
    Events("/api/events?job=sweep", r#""turns""#),
];

/// What reads that job's changes.
const CHANGE_READERS: [SweepStep; 6] = [
    Run("job diff sweep"),
    Run("job diff sweep --stat"),
    Run("overlap"),
    Tool("codex_job_changes", JOB),
    Tool("fleet_overlap", "{}"),
    View("/api/jobs/sweep/diff"),
];

const WRITING_TURN: SweepStep = Run(
    "turn run --prompt-file ../prompt --wait --worktree --sandbox workspace-write --request-id sweep",
);

pub fn hosts(bench: &BenchArgs, report: &mut BenchReport) {
    let before = [
        Run("hosts list"),
        Run("hosts trust"),
        Run("preflight"),
        Run("fetch"),
        Run("install"),
        Run("exec -- true"),
        Run("put README.md copy.md"),
        Run("get copy.md --to ../got"),
        Run("app config/read"),
        Run("workspace methods"),
        Run("workspace doctor"),
        Run("functions list"),
        Run("automation list"),
        Run("pack list"),
        Run("pack doctor"),
        Run("memories transplant global-to-workspace"),
        WRITING_TURN,
    ];
    let after = [
        Run("job get sweep new.txt --to ../got"),
        Run("job apply sweep"),
        Run("job commit sweep --branch sweep -m Sweep"),
        Run("job reply sweep 'say: again' --wait"),
        Run("usage"),
        Run("turn run 'escalate: true' --approval-policy on-request"),
        Exits(4, "job wait last"),
        Run("job approve last"),
        Run("turn run 'gate: never'"),
        Run("job steer last 'say: hi'"),
        Run("job cancel last"),
        Run("delegate start --target-cwd @ --prompt 'say: hi' --wait"),
        Run("delegate list"),
        Run("deferred create 'say: later' --at 2h --id later"),
        Run("deferred list"),
        Run("deferred read later"),
        Run("deferred run-due"),
        Run("deferred cancel later"),
        Run("deferred pull later"),
        Run("deferred collect"),
        Run("deferred prune --older-than-days 1"),
        Run("schedule add daily 'say: daily' --every 24h"),
        Run("schedule list"),
        Run("schedule remove daily"),
        Tool("fleet_hosts", "{}"),
        Tool("fleet_preflight", "{}"),
        Tool("fleet_collect", "{}"),
        Flat(&Tool("codex_folders", r#"{"host": "host1"}"#)),
        Tool("codex_job_start", r#"{"hosts": "all", "prompt": "say: hi", "requestId": "tool"}"#),
        Tool("codex_job_wait", r#"{"job": "tool"}"#),
        Tool(
            "codex_job_ask",
            r#"{"job": "sweep", "hosts": "host1", "question": "say: no", "requestId": "ask"}"#,
        ),
        Tool(
            "codex_job_reply",
            r#"{"job": "sweep", "prompt": "gate: never", "requestId": "reply"}"#,
        ),
        Tool("codex_job_steer", r#"{"job": "sweep", "prompt": "say: hi"}"#),
        Tool("codex_job_cancel", JOB),
        Tool(
            "delegate_start",
            r#"{"hosts": "all", "cwd": "@", "prompt": "say: hi", "requestId": "delegation"}"#,
        ),
        Tool("delegate_read", r#"{"id": "delegation"}"#),
        Tool("delegate_list", "{}"),
        View("/api/hosts"),
        View("/api/schedules"),
        View("/api/usage"),
        View("/api/deferred"),
        View("/api/jobs"),
        Run("job prune sweep --force"),
        Run("disconnect"),
    ];
    let set_up = |hosts| with_prompt(fleet(hosts, InstalledToybox::Builtin), "write: new.txt text");
    let steps = [&before[..], &JOB_READERS, &CHANGE_READERS, &after].concat();
    sweep(bench, report, "hosts", bench.size(2, 1), set_up, &steps);
}

/// Each job is one turn of the stand-in for Codex, on the same host.
pub fn jobs(bench: &BenchArgs, report: &mut BenchReport) {
    let set_up = |jobs: usize| {
        let fleet = fake_codex_fleet(1);
        let run = [paths::codex_fleet(), "-ni".into(), fleet.inventory.clone()]
            .map(paths::quote)
            .join(" ");
        fleet
            .controller
            .sh(&format!("seq {jobs} | xargs -P4 -I{{}} {run} turn run '1 {{}}' --wait"));
        fleet
    };
    let steps = [
        Flat(&Run("turn run '1 1' --wait --request-id sweep")),
        Flat(&Run("job show sweep")),
        Flat(&Run("job log sweep")),
        Flat(&Run("job diff sweep")),
        Flat(&Run("deferred collect")),
        Run("job list"),
        Run("-H all job list"),
        Run("job list --search done"),
        Run("overlap"),
        Flat(&Tool("codex_job_status", JOB)),
        Flat(&Tool("codex_job_start", r#"{"hosts": "all", "prompt": "1 1", "requestId": "tool"}"#)),
        Tool("fleet_overlap", "{}"),
        Flat(&View("/api/jobs/sweep")),
        View("/api/jobs"),
        View("/api/inbox"),
        Events("/api/events", r#""jobs""#),
        Run("job prune --dry-run"),
        Run("job prune"),
    ];
    sweep(bench, report, "jobs", bench.size(20, 2), set_up, &steps);
}

/// Each task has a worktree and the stand-in for Codex, on one of two hosts.
pub fn tasks(bench: &BenchArgs, report: &mut BenchReport) {
    let set_up = |tasks: usize| {
        let fleet = fake_codex_fleet(2);
        fleet
            .controller
            .write("tasks", String::from_iter((1..=tasks).map(|task| format!("1 {task}\n"))));
        fleet
    };
    let start =
        [Run("turn run --tasks ../tasks --wait --sandbox workspace-write --request-id sweep")];
    let end = [
        Run("exec --job sweep -- true"),
        Run("job reply sweep '1 1' --wait"),
        Run("job cancel sweep"),
        Run("job prune sweep --force"),
    ];
    let steps = [&start[..], &JOB_READERS, &CHANGE_READERS, &end].concat();
    sweep(bench, report, "tasks", bench.size(20, 2), set_up, &steps);
}

/// The agent streams an answer in that many pieces, after one of 100 bytes for each of them.
pub fn transcript(bench: &BenchArgs, report: &mut BenchReport) {
    let set_up = |pieces: usize| {
        let prompt = format!("huge: {}\nstream: {pieces}", 100 * pieces);
        with_prompt(fleet(1, InstalledToybox::Builtin), &prompt)
    };
    let end = [Run("usage"), View("/api/usage"), Run("job reply sweep 'say: again' --wait")];
    let steps = [&[WRITING_TURN][..], &JOB_READERS, &end].concat();
    sweep(bench, report, "pieces", bench.size(2000, 20), set_up, &steps);
}

/// The agent writes that many new files of 100 lines.
pub fn patch(bench: &BenchArgs, report: &mut BenchReport) {
    let set_up = |files: usize| {
        let prompt = format!("run: mkdir new && seq {} | split -a 4 -l 100 - new/", 100 * files);
        let fleet = with_prompt(fleet(1, InstalledToybox::Builtin), &prompt);
        fleet.hosts[0]
            .sh("git clone -q --bare repo remote; git -C repo remote add origin \"$PWD/remote\"");
        fleet
    };
    let end = [
        Run("job diff sweep --raw"),
        Run("job get sweep new --to ../got"),
        Run("job merge sweep --branch merged"),
        Run("job apply sweep"),
        Run("put new copies"),
        Run("get copies --to ../got"),
        Run("job commit sweep --branch sweep -m Sweep"),
        Run("job push sweep"),
        Run("turn run 'say: hi' --from . --wait"),
        Run("job prune sweep --force"),
    ];
    let steps = [&[WRITING_TURN][..], &JOB_READERS, &CHANGE_READERS, &end].concat();
    sweep(bench, report, "files", bench.size(200, 2), set_up, &steps);
}

pub fn queue(bench: &BenchArgs, report: &mut BenchReport) {
    let steps = [
        Run("deferred list"),
        Flat(&Run("deferred read intent-00001")),
        Flat(&Run("deferred pull intent-00001")),
        Flat(&Run("deferred create 'say: later' --at 2h --id later")),
        Flat(&Run("deferred cancel later")),
        Flat(&Run("turn run 'say: hi' --wait")),
        Run("deferred run-due"),
        Run("deferred collect --out ../results"),
        Run("deferred collect"),
        Tool("fleet_collect", "{}"),
        Tool("fleet_collect", "{}"),
        Flat(&View("/api/hosts/host1/deferred/intent-00001")),
        View("/api/deferred"),
        Run("deferred prune --older-than-days 1"),
    ];
    sweep(bench, report, "intents", bench.size(500, 5), finished_queue, &steps);
}

fn with_prompt(fleet: TestFleet, prompt: &str) -> TestFleet {
    fleet.controller.write("prompt", prompt);
    fleet
}

fn fake_codex_fleet(hosts: usize) -> TestFleet {
    let fleet = fleet(hosts, InstalledToybox::Builtin);
    use_fake_codex(&fleet);
    fleet
}
