//! Prompts and params from arguments, files and stdin, and the refusal of bad usage.

use testbed::{FinishedCommand, InstalledToybox, RunningCommand, TestFleet};

use crate::common::*;

#[test]
fn a_prompt_is_the_same_from_an_argument_a_file_and_stdin() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let saved = "\u{feff}\r\n  première\r\n\rligne\r\n\r\n";
    let file = fleet.controller.write("prompt.txt", saved);
    fleet.run(["turn", "run", "  première\n\nligne", "--wait"]).ok();
    fleet.run(["turn", "run", "--prompt-file", file.to_str().unwrap(), "--wait"]).ok();
    let utf16: Vec<_> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let file = fleet.controller.write("utf16.txt", utf16);
    fleet.run(["turn", "run", "--prompt-file", file.to_str().unwrap(), "--wait"]).ok();
    let mut piped = fleet.spawn(["turn", "run", "-", "--wait"]);
    piped.expect_stderr("Waiting for stdin to end, since an argument is -");
    piped.send(saved).close_stdin().finish().ok();
    assert_eq!(fleet.model.prompts("host1"), ["  première\n\nligne"; 4]);
}

#[test]
fn bad_usage_is_refused_before_any_host_is_contacted() {
    let fleet = testbed::FleetBuilder::new(testbed::TransportKind::Ssh, InstalledToybox::None)
        .relays()
        .start();
    let file =
        |name: &str, bytes: &[u8]| fleet.controller.write(name, bytes).to_str().unwrap().to_owned();
    let long = file("long", "語".repeat((1 << 20) + 1).as_bytes());
    let unmarked = file("unmarked", b"h\0i\0");
    let latin = file("latin", b"one\ncaf\xe9");
    let schema = file("schema", br#"{"type": "objekt"}"#);
    let remote = file("remote", br#"{"$ref": "file:///etc/hostname"}"#);
    let broken = file("broken", b"{\n\"type\": }");
    let tasks = file("tasks", b"{\"prompt\": \"a\"}\n{\"prompt\": \"b\", \"host\": \"hots1\"}");
    for (args, words) in [
        (&["turn", "run"][..], "no prompt"),
        (&["turn", "run", " \n"], "empty"),
        (&["turn", "run", "--prompt-file", &long], "Codex takes 1048576"),
        (&["turn", "run", "--prompt-file", "/dev/zero"], "too large"),
        (&["turn", "run", "--prompt-file", &latin], "save it as UTF-8"),
        (&["turn", "run", "--prompt-file", &unmarked], "it has a NUL"),
        (&["turn", "run", "--tasks", &latin], "latin:2: this is not UTF-8"),
        (&["job", "prune", "--force"], "--older-than-days"),
        (&["turn", "run", "--prompt-file", "missing"], "cannot read missing"),
        (&["turn", "run", "hi", "--output-schema", &schema], "not a JSON Schema"),
        (&["turn", "run", "hi", "--output-schema", &remote], "not a JSON Schema"),
        (&["turn", "run", "hi", "--output-schema", &broken], "line 2"),
        (
            &["turn", "run", "a\n{{ vars.team }}", "--template"],
            "line 2 of the template: vars.team is not defined for host1",
        ),
        (&["turn", "run", "{% if", "--template"], "line 1 of the template: syntax error"),
        (&["turn", "run", "--tasks", &tasks], "tasks:2: the host \"hots1\""),
        (&["turn", "run", "hi", "--tasks", &tasks], "not both"),
        (&["turn", "run", "hi", "--attempts", "99999999999"], "at most"),
        (&["turn", "run", "hi", "--attempts", "1001"], "1000 tasks for each host"),
        (&["turn", "run", "hi", "--batch", "1"], "need --wait"),
        (&["turn", "run", "hi", "--timeout", "soon"], "a duration looks like"),
        (&["turn", "run", "hi", "-H", "host7"], "did you mean \"host1\""),
        (&["turn", "run", "hi", "--verify", ""], "--verify is empty"),
        (&["--cwd", "", "exec", "true"], "--cwd is empty"),
        (&["job", "cancel", "last", "-H", ""], "--hosts is empty"),
        (&["-H", "!host1", "exec", "-H", "all", "true"], "cannot be used multiple times"),
        (&["--cwd", "a", "turn", "--cwd", "b", "run", "hi"], "cannot be used multiple times"),
        (&["--json", "hosts", "list", "--jsonl"], "cannot be used with"),
        (&["app", "config/read", "{"], "not JSON"),
        (&["job", "wait", "nosuch"], "no job \"nosuch\""),
    ] {
        fleet.run(args).exits(2).warns(words);
    }
    // Values that equal the names of subcommands must not be taken for them.
    let spread = "--ssh turn turn --ssh run run hi --ssh hi --dry-run".split(' ');
    FinishedCommand::of(fleet.bare_command().args(spread)).ok().prints("turn,run,hi");
    fleet
        .run(["turn", "run", "say: {{ host }}", "--template", "--dry-run"])
        .ok()
        .prints("would send: say: host1");
    fleet.run(["exec", "--dry-run", "--", "rm", "x"]).ok();
    assert_eq!(fleet.link("host1").connections(), 0);
    assert_eq!(fleet.run(["--json", "turn", "run"]).json()["ok"], false);
}

#[test]
fn piped_text_joins_the_prompt_and_gives_the_params() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let piped = |args: &[&str], text: &str| {
        RunningCommand::start(fleet.command().args(args)).send(text).close_stdin().finish()
    };
    let mut waiting =
        RunningCommand::start(fleet.command().args(["turn", "run", "explain", "--wait"]));
    waiting.expect_stderr("Waiting for stdin to end");
    waiting.send("boom\n").close_stdin().finish().ok().warns("Took 5 bytes (1 line) from stdin");
    piped(&["turn", "run", "--wait"], "only this\n").ok();
    piped(&["turn", "run", "{{ host }}", "--template", "--wait"], "{{{ host }} {% if {#").ok();
    let tasks =
        fleet.controller.write("tasks.csv", "\u{feff}id;prompt;owner\r\nt;\"a;\r\nb\";me\r\n");
    piped(&["turn", "run", "--tasks", tasks.to_str().unwrap(), "--wait"], "log")
        .ok()
        .warns("owner");
    piped(&["turn", "run", "--tasks", "/dev/stdin", "--wait"], "listed\n").ok();
    fleet.spawn(["turn", "run", "with -n", "--wait"]).finish().ok();
    assert_eq!(
        fleet.model.prompts("host1"),
        [
            "explain\n\n<stdin>\nboom\n</stdin>",
            "only this",
            "host1\n\n<stdin>\n{{{ host }} {% if {#\n</stdin>",
            "a;\nb\n\n<stdin>\nlog\n</stdin>",
            "listed",
            "with -n",
        ]
    );

    let listed = piped(&["app", "thread/list", "--json"], r#"{"limit": 2, "sourceKinds": []}"#);
    assert_eq!(result(&listed.ok())["data"].as_array().unwrap().len(), 2);
    piped(&["app", "thread/list"], "host2\n").exits(2).warns("stdin: not JSON").warns("-n");
}

#[test]
fn a_forgotten_choice_of_hosts_is_refused_or_pointed_out() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let bare = |args: &[&str]| FinishedCommand::of(fleet.bare_command().args(args));
    bare(&["exec", "--", "touch before"]).ok();
    let inventory = std::fs::read(&fleet.inventory).unwrap();
    fleet.controller.write(".config/codex-fleet/fleet.toml", inventory);

    for args in [&["exec", "--", "touch after"][..], &["install"], &["uninstall"]] {
        bare(args).exits(2).warns("-H all").warns("-H local");
    }
    assert_eq!(fleet.controller.sh("ls before after 2>/dev/null || true"), "before");
    bare(&["-H", "local", "exec", "--", "true"]).ok();
    bare(&["turn", "run", "hi", "--dry-run"]).ok().warns("this machine only");
    assert_eq!(each(&bare(&["hosts", "trust", "--json"]).ok(), "/host"), ["host1"]);
}
