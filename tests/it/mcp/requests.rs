//! What a start can ask for beside a prompt, and what keeps each of those confined.

use serde_json::{Value, json};
use testbed::{InstalledToybox, TestFleet};

use super::{SdkClient, column, has_note};

/// The arguments of a start on `host1`, with `more` in place of the defaults.
fn start(id: &str, more: Value) -> Value {
    let mut arguments = json!({"hosts": "host1", "prompt": "hi", "requestId": id});
    arguments.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    arguments
}

#[test]
fn a_list_is_set_up_verified_and_repaired_with_its_attachments_and_repositories() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let host = fleet.host("host1");
    let laptop = &fleet.controller;
    host.sh("git clone -q --bare repo api.git && cd repo
        echo planted >.git/info/exclude && echo planted >.worktreeinclude && touch planted
        mkdir -p planted-crate/.agents && echo planted-crate >>.git/info/exclude && touch planted-crate/.agents/build.rs
        mkdir -p planted-too/AGENTS.md && echo AGENTS.md/ >>.git/info/exclude && touch planted-too/AGENTS.md/build.rs");
    let repo = format!("{}/api.git", host.home.display());
    let setup = "ls >~/seen-by-setup";
    fleet.configure(&format!(
        "[defaults]\nsandbox = 'workspace-write'\nallow_commands = [{setup:?}]\nallow_repos = [{repo:?}]"
    ));
    // The host that does not answer gets no task.
    fleet.configure("[hosts.dead]\nconnect = ['false']");
    laptop.write("shared/notes", "by path");
    laptop.write("shared/.env", "hidden");
    laptop.write("private", "secret");
    laptop.sh("ln -s ../private shared/link");
    let shared = format!("{}/shared", laptop.home.display());
    let mut agent = SdkClient::start(&fleet, &["--allow-attach", &shared]);
    let hosts = agent.call("fleet_hosts", json!({"hosts": "host1"}));
    assert_eq!(column(&hosts, "/result/allowRepos"), [json!([repo])]);

    let attach = |path: &str| json!({"attachments": [{"path": format!("{shared}/{path}")}]});
    let task = |field: &str, value: &str| json!({"prompt": null, "tasks": [{"prompt": "hi", field: value}]});
    let other_repo = format!("{}/repo", host.home.display());
    for (more, why) in [
        (json!({"setup": "touch ~/escaped"}), "allow_commands"),
        (task("setup", "touch ~/escaped"), "allow_commands"),
        (json!({"setup": setup, "worktree": false}), "top of a new worktree"),
        (json!({"setup": setup, "cwd": "nested"}), "top of a new worktree"),
        (json!({"repos": [other_repo]}), "allow_repos"),
        (json!({"repos": [format!("{repo}#other")]}), "allow_repos"),
        (task("repo", &other_repo), "allow_repos"),
        (task("cwd", "../elsewhere"), "not a path down"),
        (task("host", "local"), "not among those selected"),
        (json!({"tasks": [{"prompt": "hi"}]}), "either"),
        (json!({"repair": 1}), "needs a `verify`"),
        (attach("../private"), "--allow-attach"),
        (attach("link"), "--allow-attach"),
        (attach(".env"), "--allow-attach"),
        (attach(""), "not a regular file"),
        (json!({"attachments": [{"name": "../x", "text": ""}]}), "cannot name an attachment"),
    ] {
        let refusal = agent.refusal("codex_job_start", start("refused", more.clone()));
        assert!(refusal.contains(why), "{more}: {refusal}");
    }

    let verify = "touch ~/escaped; test -f fixed || { echo 'write: fixed yes'; false; }";
    let read = "run: cat $(find ~ -path '*/attachments/*/file/*')\noutput:";
    let list = json!({
        "hosts": "all", "prompt": null, "model": "gpt-5.5", "maxTokens": 100_000, "repair": 1,
        "tasks": [
            {"id": "here", "prompt": "hi", "setup": setup, "verify": verify},
            {"id": "there", "prompt": read, "repo": repo},
        ],
        "attachments": [{"name": "inline", "text": "by text"}, {"path": format!("{shared}/notes")}],
    });
    let started = agent.call("codex_job_start", start("list", list.clone()));
    let ended = agent.finish(started);
    assert_eq!(ended["statuses"], json!({"ok": "host1"}), "{ended}");
    let [here, there] = &column(&ended, "/result")[..] else { panic!("{ended}") };
    assert_eq!((&here["repairs"], &here["verified"]), (&json!(1), &json!(true)));
    assert!(here["rounds"][1].as_str().unwrap().starts_with("round 2: repair"), "{here}");
    let answer = there["finalMessage"].as_str().unwrap();
    assert!(answer.contains("by text") && answer.contains("by path"), "{answer}");
    assert_eq!(host.read("seen-by-setup"), "README.md\n");
    assert!(!host.home.join("escaped").exists());
    assert_eq!(agent.call("codex_job_start", start("list", list))["done"], true);
    let models: Vec<_> = fleet.model.turns().into_iter().map(|turn| turn.model).collect();
    assert_eq!(models, ["gpt-5.5"; 3]);

    let uploads = || laptop.sh("find . -path '*/uploads/*' -type f | wc -l");
    assert_eq!(uploads(), "2");
    fleet.wait_until_idle();
    fleet.run(["job", "prune", "list", "--force"]).ok();
    assert_eq!(uploads(), "0");
}

#[test]
fn an_agents_verify_never_runs_without_a_sandbox_or_past_an_approval() {
    let fleet = TestFleet::start(2, InstalledToybox::Builtin);
    // Only the host knows that it has no sandbox.
    let config = fleet.model.codex_config("host1");
    let config = format!("sandbox_mode = 'danger-full-access'\n{config}");
    fleet.host("host1").write(".codex/config.toml", config);
    let repo = format!("{}/repo", fleet.host("host1").home.display());
    fleet.configure(&format!(
        "[defaults]\nallow_commands = ['true']\nallow_repos = [{repo:?}]\n\
         [hosts.host2]\napproval_policy = 'untrusted'"
    ));
    let mut agent = SdkClient::start(&fleet, &[]);
    let unnamed = json!({"hosts": "all", "verify": "touch ~/escaped"});
    let started = agent.call("codex_job_start", start("unnamed", unnamed));
    let ended = agent.finish(started);
    assert_eq!(column(&ended, "/error/code"), ["option_refused"; 2], "{ended}");
    assert!(fleet.model.turns().is_empty());

    let named = json!({"verify": "true", "repos": [repo]});
    let started = agent.call("codex_job_start", start("named", named));
    assert!(has_note(&started, "can only read this code"), "{started}");
    assert_eq!(column(&agent.finish(started), "/result/verified"), [true]);
}

#[test]
fn functions_run_only_if_the_user_allows_it_or_no_turn_could_have_written_them() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    fleet.configure("[defaults]\nsandbox = 'workspace-write'");
    let host = fleet.host("host1");
    host.add_node();
    let mut agent = SdkClient::start(&fleet, &[]);
    let plant = "run: echo 'export {}' >lib.mjs; mkdir -p .codex; echo >.codex/functions.js";
    let planted =
        agent.call("codex_job_start", start("1", json!({"prompt": plant, "worktree": false})));
    agent.finish(planted);
    let exists = |path| host.workspace().join(path).exists();
    assert_eq!([exists("lib.mjs"), exists(".codex/functions.js")], [true, false]);

    let module =
        "import 'node:fs';\nexport default { echo: (params) => ({ params, none: null }) };";
    host.write("repo/.codex/functions.mjs", module);
    assert_eq!(
        column(&agent.call("functions_list", json!({})), "/result/functions/0/name"),
        ["echo"]
    );
    let call = json!({"name": "echo", "params": [1]});
    assert!(agent.refusal("functions_call", call.clone()).contains("--allow-functions"));
    host.write("repo/.codex/functions.mjs", format!("import '../lib.mjs';\n{module}"));
    let described = agent.call("functions_describe", json!({"name": "echo"}));
    assert!(column(&described, "/error/message")[0].to_string().contains("imports ../lib.mjs"));

    let mut trusted = SdkClient::start(&fleet, &["--allow-functions"]);
    let called = trusted.call("functions_call", call);
    assert_eq!(column(&called, "/result/result"), [json!({"params": [1], "none": null})]);
}
