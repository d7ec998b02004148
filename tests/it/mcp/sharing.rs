//! Agents that share a repository: `--files`, questions to a task, and the rules in `AGENTS.md`.

use serde_json::json;
use testbed::{InstalledToybox, TestFleet};

use super::{SdkClient, column, has_note};

#[test]
fn a_start_is_warned_of_others_and_an_agent_can_question_one_without_disturbing_it() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let host = fleet.host("host1");
    let prompt = "write: src/a.rs first\ngate: hold\nsay: finished";
    let options = ["--sandbox", "workspace-write", "--worktree", "--files", "./src/", "--json"];
    let first =
        fleet.run([&["turn", "run", prompt, "--title", "Parser"], &options[..]].concat()).ok();
    assert!(!first.stderr.contains("warning"), "{}", first.stderr);
    let job = first.json()["job"].as_str().unwrap().to_owned();
    fleet.model.wait_at("hold", 1);
    host.sh("echo mine >>repo/README.md");

    // This controller knows of the first job only from the host.
    let laptop = fleet.another_controller();
    let args = ["turn", "run", "hi", "--files", "src/b.rs", "--files", "README.md"];
    let second = testbed::FinishedCommand::of(fleet.command_on(&laptop[0]).args(args)).ok();
    second
        .warns(&format!("host1: job {job} (Parser) also means to edit src"))
        .warns("host1: the checkout has uncommitted changes to README.md");
    fleet
        .run(["turn", "run", "hi", "--files", "../x"])
        .exits(2)
        .warns("not a path in a repository");

    let mut agent = SdkClient::start(&fleet, &[]);
    let overlap = agent.call("fleet_overlap", json!({"files": ["src/a.rs"]}));
    let changes = overlap["results"][0]["result"]["changes"].as_array().unwrap();
    let found: Vec<_> =
        changes.iter().map(|it| json!([it["path"], it["state"], it["task"]["job"]])).collect();
    assert_eq!(found, [json!(["src/a.rs", "uncommitted", job]), json!(["src", "planned", job])]);

    let question = "\nrun: cat src/a.rs; echo second >src/a.rs\noutput:";
    let asked =
        agent.call("codex_job_ask", json!({"job": job, "question": question, "requestId": "q"}));
    let answer = agent.finish(asked);
    let text = column(&answer, "/result/finalMessage")[0].to_string();
    assert!(text.contains("first") && text.contains("Read-only"), "{answer}");

    let start = json!({"hosts": "all", "prompt": "hi", "requestId": "s", "files": ["src/a.rs"]});
    assert!(has_note(&agent.call("codex_job_start", start), "has changed src/a.rs"));

    fleet.model.release("hold");
    fleet.run(["job", "wait", &job]).ok().prints("finished");
    fleet.run(["job", "diff", &job]).ok().prints("+first");
    assert!(!fleet.run(["job", "log", &job]).ok().stdout.contains("second"));
}

#[test]
fn the_rules_are_added_once_and_the_users_text_stays() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let controller = &fleet.controller;
    controller.write(".codex/config.toml", "");
    controller.write(".codex/AGENTS.md", "\u{feff}# Mine\r\nBe brief.");
    let install = || fleet.run(["mcp", "install", "--agent-rules", "--json"]);
    assert_eq!(install().ok().json()["agentRules"]["changed"], true);
    let text = controller.read(".codex/AGENTS.md");
    assert!(text.starts_with("\u{feff}# Mine\r\nBe brief.\r\n\r\n<!-- codex-fleet:begin -->\r\n"));
    assert!(text.contains("`fleet_overlap`") && !text.replace("\r\n", "").contains('\n'));
    assert_eq!(install().ok().json()["agentRules"]["changed"], false);

    controller.write(".codex/AGENTS.md", text.replace("fleet_overlap", "old") + "More.");
    install().ok();
    assert_eq!(controller.read(".codex/AGENTS.md"), text.clone() + "More.");

    let broken = text.replace("<!-- codex-fleet:end -->", "Mine too.");
    controller.write(".codex/AGENTS.md", &broken);
    install().exits(2);
    assert_eq!(controller.read(".codex/AGENTS.md"), broken);
}
