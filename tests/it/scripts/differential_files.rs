//! As [`super::differential`], for the commands that copy files: `pack`, `memories` and `threads`.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};
use testbed::{Dialect, FinishedCommand, FleetBuilder, InstalledToybox, TransportKind};

use super::differential::{assert_listed, normalized};
use crate::packs::write_pack;

const ID: &str = "019e0000-0000-7000-8000-000000000001";

/// The commands, in order. A line that starts with `$` is shell text, and one with `<` reads a file.
const STEPS: &str = r#"pack inspect ../pack
$ printf '[pack]\nname = "twin"\nversion = "1"\n' >pack/codex-pack.toml
$ printf '[[pack.items]]\nkind = "%s"\nname = "%s"\npath = "%s"\n' skill tidy skills/tidy hook on-stop hooks/on-stop plugin policy plugins/folder automation nightly automations/nightly >>pack/codex-pack.toml
pack inspect ../pack
pack doctor
pack add ../pack
pack add ../pack --apply --exclude automation:nightly
pack add ../pack --apply --include nightly
< .codex/pack-lock.json
< .codex/hooks.json
< .agents/plugins/marketplace.json
pack list
pack doctor
$ echo edit >>repo/.agents/skills/tidy/a_b.md; rm -r repo/.codex/automations/nightly
pack doctor
pack add ../pack --apply --include tidy
pack add ../pack --apply --overwrite
$ echo new >>pack/skills/tidy/a_b.md
pack add ../pack --include skill:tidy
memories transplant global-to-workspace
memories transplant global-to-workspace --apply
$ echo other >repo/.codex/memories/MEMORY.md
memories transplant workspace-to-global
$ echo other >repo/.codex/memories/rollout_summaries/one.md
memories transplant workspace-to-global --apply --overwrite
threads inspect rollout-2026-05-18T15-12-25-ID.jsonl
threads locate ID
threads install-rollout rollout-2026-05-18T15-12-25-ID.jsonl
threads install-rollout rollout-2026-05-18T15-12-25-ID.jsonl
threads install-rollout rollout-2026-05-18T15-12-25-ID.jsonl --replace
threads locate ID
threads transplant ID --from-codex-home ../.codex --to-codex-home .codex
threads inspect ID --codex-home .codex
$ mv .codex/sessions .codex/archived_sessions
threads locate ID"#;

fn observe(
    program: &Path,
    reply_of: impl Fn(&FinishedCommand) -> Value,
) -> BTreeMap<(String, String), Value> {
    let fleet = FleetBuilder::new(TransportKind::Local, InstalledToybox::None).start();
    let host = &fleet.hosts[0];
    host.add_node();
    write_pack(host);
    // Without this folder, codex-toys would take the home for the workspace.
    host.write("repo/.codex/config.toml", "");
    for name in ["MEMORY.md", "other.md", "rollout_summaries/one.md", "skills/x.md"] {
        host.write(format!(".codex/memories/{name}"), name);
    }
    let meta = json!({"type": "session_meta", "payload": {"id": ID, "cwd": "/work"}});
    host.write(format!("repo/rollout-2026-05-18T15-12-25-{ID}.jsonl"), format!("{meta}\n"));

    let mut seen = BTreeMap::new();
    for (number, line) in STEPS.replace("ID", ID).lines().enumerate() {
        let case = format!("step {number}: {line}");
        if let Some(script) = line.strip_prefix("$ ") {
            host.sh(script);
        } else if let Some(file) = line.strip_prefix("< ") {
            let text = host.read(format!("repo/{file}"));
            seen.insert((file.to_owned(), case), normalized(host, &text));
        } else {
            let words: Vec<_> = line.split(' ').chain(["--json"]).collect();
            let mut command = host.command(program);
            let run = FinishedCommand::of(command.args(&words).current_dir(host.workspace()));
            let observed = json!({"exit": run.code, "reply": reply_of(&run)});
            seen.insert((words[..2].join(" "), case), normalized(host, &observed.to_string()));
        }
    }
    seen
}

#[test]
#[ignore = "needs real codex-toys 0.139 in CODEX_TOYS"]
fn packs_memories_and_threads_differ_from_codex_toys_only_as_the_manual_says() {
    let toys = Dialect::V139.real().expect("CODEX_TOYS names no codex-toys 0.139");
    let theirs = observe(toys, |run| serde_json::from_str(&run.stdout).unwrap_or_default());
    let ours = observe(&testbed::codex_fleet(), crate::common::result);
    assert_listed("## Packs, memories and threads", &theirs, &ours);
}
