//! `usage`, compared with the scripted model's own totals, and run over made-up session files.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use testbed::{
    CODEX, FinishedCommand, FleetBuilder, InstalledToybox, OLD_CODEX, RpcClient, RunningCommand,
    Signal, TestFleet, TestHost, Tokens, TransportKind,
};

/// The tokens that `usage --json` reports, by host and model.
fn counted(run: &FinishedCommand) -> BTreeMap<(String, String), Tokens> {
    let mut sums = BTreeMap::<_, Tokens>::new();
    for entry in run.results() {
        for day in entry["result"]["days"].as_array().unwrap() {
            let [host, model] =
                [&entry["host"], &day["model"]].map(|text| text.as_str().unwrap().to_owned());
            let sum = sums.entry((host, model)).or_default();
            let count = |key| day[key].as_u64().unwrap();
            sum.input += count("inputTokens");
            sum.cached += count("cachedInputTokens");
            sum.output += count("outputTokens");
            sum.reasoning += count("reasoningOutputTokens");
            sum.total += count("totalTokens");
        }
    }
    sums
}

/// Makes the host's `sh`, `awk` and other tools those of busybox.
pub fn use_busybox(host: &TestHost) {
    host.sh("for tool in sh awk grep cut sed find xargs tr stat date mktemp cksum cat; do
        ln -sf $(command -v busybox) bin/$tool
    done");
}

#[test]
fn usage_equals_the_models_totals_on_the_latest_codex() {
    assert_usage_equals_the_models_totals(
        FleetBuilder::new(TransportKind::Ssh, InstalledToybox::Builtin).codex(CODEX).start(),
    );
}

#[test]
fn usage_equals_the_models_totals_on_the_oldest_codex() {
    assert_usage_equals_the_models_totals(
        FleetBuilder::new(TransportKind::Connect, InstalledToybox::None).codex(OLD_CODEX).start(),
    );
}

fn assert_usage_equals_the_models_totals(fleet: TestFleet) {
    let host = fleet.host("host1");
    let mut watching = fleet.spawn(["usage", "--watch", "--jsonl"]);
    fleet.run(["turn", "run", "run: true", "--wait", "--worktree"]).ok();
    wait_for_total(&mut watching, 220);
    fleet.run(["job", "reply", "last", "say: again", "--wait"]).ok();
    fleet.run(["job", "prune", "last", "--force"]).ok();

    // The remaining turns go straight to Codex, as a user's own work would.
    let start = |folder| RpcClient::app_server(host, folder);
    let work = |codex: &mut RpcClient, method, params| {
        codex.call(method, params);
        codex.next("turn/completed");
    };
    let say = |thread: &Value, model| {
        let input = json!([{"type": "text", "text": "say: hi"}]);
        json!({"threadId": thread, "model": model, "input": input})
    };
    let mut codex = start(host.workspace());
    let thread = codex.call("thread/start", json!({}))["thread"]["id"].take();
    work(&mut codex, "turn/start", say(&thread, "first"));
    codex.process.close_stdin().finish();

    let mut codex = start(host.workspace());
    codex.call("thread/resume", json!({"threadId": thread}));
    work(&mut codex, "turn/start", say(&thread, "second"));
    let fork = codex.call("thread/fork", json!({"threadId": thread, "model": "second"}))["thread"]
        ["id"]
        .take();
    work(&mut codex, "thread/compact/start", json!({"threadId": fork}));
    work(&mut codex, "turn/start", say(&fork, "third"));
    let target = json!({"type": "custom", "instructions": "say: fine"});
    work(&mut codex, "review/start", json!({"threadId": thread, "target": target}));
    codex.process.close_stdin().finish();

    // A review's own thread can outlive the review's turn, and Codex archives no thread that is in use.
    let mut codex = start(host.workspace());
    codex.call("thread/archive", json!({"threadId": thread}));

    let wanted = fleet.model.tokens();
    assert_eq!(
        wanted.values().map(|tokens| tokens.total).sum::<u64>(),
        Tokens::of_responses(8).total
    );
    let elsewhere = codex.call("thread/start", json!({"cwd": host.home}))["thread"]["id"].take();
    work(&mut codex, "turn/start", say(&elsewhere, "first"));
    codex.process.close_stdin().finish();

    assert_eq!(counted(&fleet.run(["usage", "--json"]).ok()), wanted);
    assert_eq!(counted(&fleet.run(["usage", "--json", "--since", "1h"]).ok()), wanted);
    wait_for_total(&mut watching, 880);
}

/// Waits until `usage --watch --jsonl` reports this total, which must never be exceeded.
fn wait_for_total(watching: &mut RunningCommand, wanted: u64) {
    let total = |event: &Value| event["result"]["usage"]["totalTokens"].as_u64();
    assert_eq!(total(&watching.event(|event| total(event) >= Some(wanted))), Some(wanted));
}

/// A session's file, made up line by line.
struct SessionFile {
    text: String,
    total: u64,
}

impl SessionFile {
    fn new(meta: Value) -> Self {
        let mut session = Self { text: String::new(), total: 0 };
        session.line("2026-03-01T10:00", "session_meta", meta);
        session
    }

    fn line(&mut self, time: &str, kind: &str, payload: Value) {
        let line =
            json!({"timestamp": format!("{time}:00.000Z"), "type": kind, "payload": payload});
        self.text += &format!("{line}\n");
    }

    /// One response, whose count is then repeated.
    fn turn(mut self, time: &str, context: Value, input: u64) -> Self {
        self.total += input;
        let tokens =
            |input| json!({"input_tokens": input, "output_tokens": 0, "total_tokens": input});
        let info =
            json!({"total_token_usage": tokens(self.total), "last_token_usage": tokens(input)});
        self.line(time, "turn_context", context);
        for info in [&Value::Null, &info, &info] {
            self.line(time, "event_msg", json!({"type": "token_count", "info": info}));
        }
        self
    }

    fn simple(folder: &std::path::Path, input: u64) -> String {
        let session = Self::new(json!({"id": "a", "cwd": folder}));
        session.turn("2026-03-01T10:00", json!({"cwd": folder, "model": "m"}), input).text
    }
}

fn totals(run: &FinishedCommand) -> Vec<u64> {
    let total = |entry: &Value| entry["result"]["usage"]["totalTokens"].as_u64().unwrap();
    run.results().iter().map(total).collect()
}

#[test]
fn unusual_session_files_are_summed_alike_by_every_awk() {
    let fleet = FleetBuilder::new(TransportKind::Connect, InstalledToybox::None).start();
    let host = fleet.host("host1");
    let name = "it's \"東京\" \\n $(x)";
    let workspace = host.home.join(name);
    std::fs::rename(host.workspace(), &workspace).unwrap();
    host.sh("ln -s it* link && git -C link worktree add -q ../linked");
    let at = |folder: &std::path::Path, model: &str| json!({"cwd": folder, "model": model});

    let mut long = SessionFile::new(
        json!({"id": "a", "cwd": workspace, "text": "x".repeat(3 << 20)}),
    )
    .turn("2026-03-01T18:29", at(&workspace.join("gone"), "big one"), 5_000_000_000);
    let forged = SessionFile::simple(&workspace, 7);
    long.line("2026-03-01T18:29", "response_item", json!({"text": forged.repeat(10_000)}));
    let long = long
        .turn("2026-03-01T18:30", at(&host.home.join("link"), "m"), 1)
        .turn("2026-03-01T18:31", at(&host.home.join(format!("{name}2")), "m"), 9000)
        .turn("2026-03-02T01:00", at(&host.home.join("linked"), "m"), 20)
        .turn("2026-03-02T02:00", at(&workspace, "m"), 9000);
    // Codex is still writing the last count, and its repeat is yet to come.
    let unfinished = long.text.rmatch_indices("9000,").nth(1).unwrap().0;
    host.write(".codex/sessions/2026/03/01/rollout-a.jsonl", &long.text[..unfinished]);
    // A fork from a Codex release whose turns had no ids.
    let fork = SessionFile::new(json!({"id": "b", "forked_from_id": "a", "cwd": workspace}))
        .turn("2026-03-01T10:00", at(&workspace, "m"), 9000)
        .turn("2026-03-02T03:00", at(&workspace, "m"), 300);
    host.write(".codex/archived_sessions/rollout-b.jsonl", &fork.text);
    host.write(".codex/sessions/rollout-b.jsonl", &fork.text);
    host.write(".codex/sessions/rollout-c.jsonl", SessionFile::simple(&workspace, 4000));
    host.write(".codex/sessions/rollout-d.jsonl", b"\0\xff\n");
    host.sh("zstd -q --rm .codex/sessions/rollout-c.jsonl");

    fleet.controller.set_env("TZ", "IST-5:30");
    let usage =
        |more: &[&str]| fleet.run([&["usage", "--cwd", &format!("~/{name}")], more].concat());
    for awk in ["mawk", "gawk", "original-awk", "busybox"] {
        host.sh(&format!("ln -sf $(command -v {awk}) bin/awk"));
        if awk == "busybox" {
            use_busybox(host);
        }
        let table = "\
HOST   DAY         MODEL    INPUT          CACHED  OUTPUT  REASONING  TOTAL
host1  2026-03-01  big one  5,000,000,000  0       0       0          5,000,000,000
host1  2026-03-01  m        4,000          0       0       0          4,000
host1  2026-03-02  m        321            0       0       0          321
all    -           -        5,000,004,321  0       0       0          5,000,004,321
";
        assert_eq!(usage(&[]).ok().stdout, table, "{awk}");
        assert_eq!(totals(&usage(&["--since", "2026-03-02", "--json"]).ok()), [321], "{awk}");
    }
    usage(&["--since", "soon"]).exits(2).warns("\"soon\" is not a time");

    // A damaged file fails the host, because a total that is too low would look correct.
    host.write(".codex/sessions/rollout-e.jsonl.zst", "damaged");
    usage(&[]).exits(1).warns("cannot read Codex's session files").warns("rollout-e");
}

#[test]
fn what_hosts_share_is_counted_once() {
    let fleet = FleetBuilder::new(TransportKind::Connect, InstalledToybox::None).hosts(5).start();
    let home = &fleet.host("host1").home;
    for (name, folder, input) in [("a", "repo", 1), ("b", "other", 20)] {
        let session = SessionFile::simple(&home.join(folder), input);
        fleet.host("host1").write(format!(".codex/sessions/rollout-{name}.jsonl"), session);
    }
    for name in ["host2", "host3"] {
        fleet.host(name).set_env("HOME", home);
        fleet.host(name).set_env("CODEX_HOME", home.join(".codex"));
    }
    fleet.host("host4").sh("rm -r .codex");
    fleet.configure("hosts.host1.cwd = '~'\nhosts.host5.connect = ['false']");

    assert_eq!(totals(&fleet.run(["usage", "--json", "-H", "!host5"]).ok()), [20, 1, 0, 0]);
    assert_eq!(totals(&fleet.run(["usage", "--json", "-H", "host1"]).ok()), [21]);
    fleet
        .run(["usage"])
        .exits(3)
        .warns("host[1,3]: sessions shared with host2 are counted there")
        .warns("host4: no tokens spent");
}

#[test]
fn a_watch_reads_only_whole_new_lines_with_every_awk() {
    let fleet = FleetBuilder::new(TransportKind::Ssh, InstalledToybox::None).start();
    let host = fleet.host("host1");
    let context = json!({"cwd": host.workspace(), "model": "m"});
    let mut session = SessionFile::new(json!({"id": "a", "cwd": host.workspace()}));
    let mut path = ".codex/sessions/rollout-a.jsonl";
    host.write(".codex/sessions/rollout-old.jsonl", SessionFile::simple(&host.workspace(), 5000));
    host.sh(
        "touch -d 2026-03-01 .codex/sessions/rollout-old.jsonl; mkdir .codex/archived_sessions",
    );
    host.write(path, std::mem::take(&mut session.text));
    let mut watching = fleet.spawn(["usage", "--watch"]);
    watching.expect("host1  5,000 tokens\n");

    let append = |path: &str, text: &str| {
        let mut file = std::fs::File::options().append(true).open(host.home.join(path)).unwrap();
        std::io::Write::write_all(&mut file, text.as_bytes()).unwrap();
    };
    // Each part starts with a repeat of the count before it, or with the rest of a line.
    let mut rest = String::new();
    for (number, awk) in (1..).zip(["mawk", "gawk", "original-awk", "busybox"]) {
        host.sh(&format!("ln -s $(command -v {awk}) bin/next; mv bin/next bin/awk"));
        session = session.turn("2026-03-01T10:00", context.clone(), 1);
        let text = std::mem::take(&mut session.text);
        let (whole, repeat) = text.split_at(text.trim_end().rfind('\n').unwrap() + 1);
        append(path, &(rest + whole));
        watching.expect(&format!("host1  5,00{number} tokens (+1)\n"));
        let (start, end) = repeat.split_at(repeat.len() / 2);
        append(path, start);
        rest = end.to_owned();
        if number == 1 {
            // The total would fall if these bytes were read again.
            host.sh(&format!(
                "sed 's/token_count/xxxxxxxxxxx/' {path} | dd of={path} conv=notrunc 2>/dev/null"
            ));
        } else if number == 2 {
            host.sh(&format!("mv {path} .codex/archived_sessions"));
            path = ".codex/archived_sessions/rollout-a.jsonl";
        }
    }
    watching.signal(Signal::INT);
    watching.finish().exits(130).prints("5,004\n");
}
