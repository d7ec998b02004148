//! `memories transplant`.

use testbed::{InstalledToybox, TestFleet};

use super::{run, tree};
use crate::common::codes;

#[test]
fn memories_are_copied_merged_by_the_model_or_left_as_they_were() {
    let fleet = TestFleet::start(2, InstalledToybox::Builtin);
    let [first, second] = &fleet.hosts[..] else { unreachable!() };
    for host in [first, second] {
        host.write(".codex/memories/MEMORY.md", "say: merged");
        host.write(".codex/memories/rollout_summaries/one.md", &host.name);
        host.write(".codex/memories/auth/token.md", "secret");
        host.sh("ln -s gone .codex/memories/raw_memories.md");
    }
    second.write("repo/.codex/memories/MEMORY.md", "fail: 400");
    let transplant =
        |more: &str| run(&fleet, &format!("memories transplant global-to-workspace{more}"));

    let before = [tree(first, "repo"), tree(second, "repo")];
    assert_eq!(codes(&transplant("")), ["", "copies_differ"]);
    assert_eq!([tree(first, "repo"), tree(second, "repo")], before);

    transplant(" --apply --merge codex").exits(1).prints("cannot merge MEMORY.md");
    assert_eq!(tree(second, "repo"), before[1]);
    assert_eq!(
        first.sh("cd repo/.codex/memories; ls -A; cat */*"),
        "MEMORY.md\nrollout_summaries\nhost1"
    );

    second.write("repo/.codex/memories/MEMORY.md", "mine");
    let merged = transplant(" --apply --merge codex").ok();
    assert_eq!(merged.host("host1")["result"]["estimatedBytes"], 0);
    assert_eq!(second.sh("cat repo/.codex/memories/MEMORY.md*"), "merged\nmine");

    run(&fleet, "memories transplant workspace-to-global --apply --overwrite --no-backup").ok();
    assert_eq!(second.sh("cat .codex/memories/MEMORY.md*"), "merged");

    first.sh("cd repo/.codex/memories; rm MEMORY.md; ln -s ~/.gitconfig MEMORY.md");
    transplant(" --apply --overwrite -H host1").exits(1).prints("leads out of the workspace");
    assert!(first.read(".gitconfig").starts_with("[user]"));
}
