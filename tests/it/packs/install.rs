//! `pack`.

use serde_json::{Value, json};
use testbed::{
    FinishedCommand, FleetBuilder, InstalledToybox, RpcClient, TestFleet, TransportKind,
};

use super::{hook_file, run, tree, write_pack};
use crate::common::{codes, configure_codex, result, turn};

fn actions(run: &FinishedCommand, host: &str) -> String {
    let items = run.host(host)["result"]["items"].take();
    let actions = items.as_array().unwrap().iter().map(|item| item["action"].as_str().unwrap());
    actions.collect::<Vec<_>>().join(" ")
}

#[test]
fn a_pack_is_installed_loaded_by_codex_updated_and_checked_across_the_fleet() {
    let fleet = TestFleet::start(3, InstalledToybox::Builtin);
    let laptop = &fleet.controller;
    let [first, second, third] = &fleet.hosts[..] else { unreachable!() };
    write_pack(laptop);
    laptop.script("pack/common/run.sh", "echo shared");
    laptop.sh("ln -s ../../common/run.sh pack/skills/tidy/run.sh");
    let own_hooks = hook_file("own");
    first.write("repo/.codex/hooks.json", format!("\u{feff}{own_hooks}\r\n"));

    let before = tree(second, "repo");
    assert_eq!(actions(&run(&fleet, "pack add pack").ok(), "host2"), "add add add add");
    assert_eq!(tree(second, "repo"), before);
    run(&fleet, "pack add pack --apply").ok();
    assert_eq!(second.sh("repo/.agents/skills/tidy/run.sh"), "shared");
    assert_eq!(second.sh("ls -A .local/state/codex-fleet/incoming"), "");
    let installed = tree(second, "repo");
    run(&fleet, "pack add pack --apply").ok();
    assert_eq!(tree(second, "repo"), installed);
    run(&fleet, "pack doctor").ok();

    // Codex finds the skill, and runs the hook once the user has approved it.
    let workspace = first.workspace();
    configure_codex(first, "", &format!("[projects.{workspace:?}]\ntrust_level = \"trusted\""));
    let mut codex = RpcClient::app_server(first, &workspace);
    let skills = codex.call("skills/list", json!({"cwds": [workspace]})).to_string();
    assert!(skills.contains("repo/.agents/skills/tidy/SKILL.md"), "{skills}");
    let hooks = codex.call("hooks/list", json!({"cwds": [workspace]}))["data"][0]["hooks"].take();
    assert_eq!(hooks.as_array().unwrap().len(), 4, "{hooks}");
    for hook in hooks.as_array().unwrap().iter().filter(|hook| hook["command"] == "touch stopped") {
        let approval =
            format!("[hooks.state.{}]\ntrusted_hash = {}", hook["key"], hook["currentHash"]);
        configure_codex(first, "", &approval);
    }
    turn(&fleet, "say: hi", &["-H", "host1"]).ok();
    assert!(workspace.join("stopped").exists() && !workspace.join("own").exists());

    // A new version comes from git. It replaces what nobody has edited, and otherwise nothing.
    laptop.write("pack/hooks/on-stop/hooks.json", hook_file("newer"));
    laptop.sh("cd pack; rm skills/tidy/a_b.md; git init -q; git add .
        git -c user.name=T -c user.email=t@example.com commit -qm Two; git tag v2");
    third.write("repo/.agents/skills/tidy/notes.md", "mine");
    let edited = tree(third, "repo");
    let add = format!("pack add file://{}/pack --ref v2 --apply", laptop.home.display());
    let updated = run(&fleet, &add).exits(1);
    assert_eq!(codes(&updated), ["", "", "copies_differ"]);
    assert_eq!(actions(&updated, "host1"), "unchanged overwrite unchanged overwrite");
    assert_eq!(result(&updated)["source"]["commit"], laptop.sh("git -C pack rev-parse HEAD"));
    assert_eq!(tree(third, "repo"), edited);
    assert!(!workspace.join(".agents/skills/tidy/a_b.md").exists());
    let merged: Value = serde_json::from_str(&first.read("repo/.codex/hooks.json")).unwrap();
    let commands = merged["hooks"]["Stop"].as_array().unwrap().iter();
    let commands: Vec<_> = commands.map(|group| &group["hooks"][0]["command"]).collect();
    assert_eq!(commands, ["touch own", "touch newer"]);

    second.sh("cd repo; rm -r plugins/policy .codex/hooks.json");
    let doctor = fleet.run(["pack", "doctor"]).exits(1);
    for words in ["missing     plugins/policy", "lacks a group of hook:on-stop", "hash differs"] {
        doctor.clone().prints(words);
    }
    let doctor = run(&fleet, "pack doctor");
    assert_eq!(codes(&doctor), ["", "pack_drift", "pack_drift"]);
    let drift = doctor.host("host3")["result"]["drift"].take();
    assert_eq!((&drift[1]["name"], &drift[1]["usualHosts"]), (&json!("tidy"), &json!(2)));

    run(&fleet, &format!("{add} --overwrite")).ok();
    assert_eq!(third.sh("cat repo/.codex/pack-backups/*/.agents/skills/tidy/notes.md"), "mine");
    run(&fleet, "pack doctor").ok();
    fleet.run(["pack", "list"]).ok().prints("/pack#v2");
}

#[test]
fn a_bad_pack_or_workspace_is_named_and_nothing_is_written() {
    let fleet = FleetBuilder::new(TransportKind::Local, InstalledToybox::None).start();
    let host = &fleet.hosts[0];
    host.write("elsewhere/SKILL.md", "---\n---\n");
    let manifest = |name: &str, path: &str| {
        let item = format!("{{name = {name:?}, kind = \"skill\", path = {path:?}}}");
        format!("echo 'pack.items = [{item}]' >pack/codex-pack.toml")
    };
    for (damage, status, words) in [
        (&*manifest("../../x", "skills/tidy"), 2, "cannot name a skill"),
        (&manifest("x", "../elsewhere"), 2, "leads out of the pack"),
        (&manifest("x", "skills"), 2, "skills/SKILL.md"),
        ("echo '[pack' >pack/codex-pack.toml", 2, "codex-pack.toml"),
        ("ln -s ~/elsewhere pack/skills/tidy/more", 2, "leads out of the pack"),
        ("ln -s gone pack/skills/tidy/more", 2, "leads nowhere"),
        ("sed -i s/command/odd/g pack/hooks/on-stop/hooks.json", 2, "on-stop/hooks.json"),
        ("ln -s ~/elsewhere repo/plugins", 1, "leads out of the workspace"),
        ("ln -s ~/elsewhere/new repo/.codex/hooks.json", 1, "cannot be followed"),
        ("echo '{' >repo/.codex/hooks.json", 1, "repo/.codex/hooks.json"),
        ("echo '[]' >repo/.codex/pack-lock.json", 1, "pack-lock.json"),
        // The backup of the skill fails only after the other items are in place.
        (
            "mkdir -p repo/.agents/skills/tidy; touch repo/.codex/pack-backups",
            1,
            "nothing was changed",
        ),
    ] {
        host.sh("rm -rf pack repo/.codex repo/.agents repo/plugins; mkdir repo/.codex");
        write_pack(host);
        host.sh(damage);
        let before = [tree(host, "repo"), tree(host, "elsewhere")];
        run(&fleet, "pack add ../pack --apply --overwrite").exits(status).prints(words);
        assert_eq!([tree(host, "repo"), tree(host, "elsewhere")], before, "{damage}");
    }
    host.sh("rm -r repo/.agents");
    run(&fleet, "pack add ../pack --apply --include tidi").exits(2).prints("skill:tidy");
    run(&fleet, "pack add ../pack --apply --cwd ~").exits(1).prints("is no workspace");
    assert!(!host.home.join(".agents").exists());

    // The record that codex-toys leaves in hooks.json says which groups to replace, and then goes.
    let mut old: Value = serde_json::from_str(&hook_file("old")).unwrap();
    old["codexPack"] = json!({"hooks": {"on-stop": {"events": old["hooks"]}}});
    host.write("repo/.codex/hooks.json", old.to_string());
    run(&fleet, "pack doctor").exits(1).prints("Codex ignores the file");
    let text =
        "\u{feff}[[pack.items]]\r\nname = 'on-stop'\r\nkind = 'hook'\r\npath = 'hooks/on-stop'\r\n";
    host.write(
        "pack/codex-pack.toml",
        Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes)),
    );
    run(&fleet, "pack add ../pack --apply").ok();
    let merged: Value = serde_json::from_str(&host.read("repo/.codex/hooks.json")).unwrap();
    assert_eq!(merged.to_string(), hook_file("stopped"));
}
