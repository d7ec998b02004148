//! `job commit` when HEAD has moved, git is busy, or the user's own work is in the way.

use serde_json::json;
use testbed::{InstalledToybox, TestFleet};

use super::{COMMIT, UNSANDBOXED, WORKTREE, diff_files};
use crate::common::*;

#[test]
fn a_merge_a_rebase_and_a_held_lock_are_left_alone() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let host = &fleet.hosts[0];
    host.sh("cd repo; git checkout -qb topic; echo topic >README.md; git commit -qam topic
        git checkout -q main; echo main >README.md; git commit -qam main");
    turn(&fleet, "write: a x", &WRITE).ok();
    let state = || host.sh("cd repo; git show-ref --head; git ls-files --stage; cat .git/HEAD");
    for (begin, words, end) in [
        ("git merge topic", "a merge", "git merge --abort"),
        ("git rebase topic", "a rebase", "git rebase --abort"),
        ("git cherry-pick topic", "a cherry-pick", "git cherry-pick --abort"),
        ("touch .git/index.lock", "index.lock", "rm .git/index.lock"),
        ("touch .git/HEAD.lock", "HEAD.lock", "rm .git/HEAD.lock"),
    ] {
        host.sh(&format!("cd repo; {begin} >/dev/null 2>&1 || :"));
        let before = state();
        job(&fleet, "commit", &COMMIT).exits(1).prints(words).prints("othing was changed");
        assert_eq!(state(), before, "{begin}");
        host.sh(&format!("cd repo; {end}"));
    }
    job(&fleet, "commit", &COMMIT).ok();
    assert_eq!(host.sh("git -C repo status --short --branch"), "## result");
}

#[test]
fn the_agents_own_commits_count_as_changes_and_are_not_on_the_branch() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let host = &fleet.hosts[0];
    host.sh("cd repo; echo .env >.gitignore; echo mine >mine; git add .; git commit -qm mine; echo secret >.env");
    let script = "run: echo key >key; echo 1 >a; : >.gitignore; git add .; git commit -q --amend -m wip; rm key; echo 2 >a";
    turn(&fleet, script, &UNSANDBOXED).ok();
    let reply = job(&fleet, "reply", &["run: echo more >>.env", "--wait"]).ok();
    assert_eq!(result(&reply)["changes"]["ignored"], json!([".env"]));
    assert_eq!(diff_files(&fleet), json!([".gitignore", "a"]));

    job(&fleet, "commit", &COMMIT).ok();
    assert_eq!(
        host.sh("cd repo; echo $(git log --format=%s --name-only -2 result; git show result:a)"),
        "Result .gitignore a mine .gitignore mine 2"
    );
}

#[test]
fn commits_that_a_moved_head_brings_are_not_the_tasks() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let host = &fleet.hosts[0];
    host.sh(
        "cd repo; git checkout -qb feature; echo x >feature; git add .; git commit -qm feature",
    );
    let script =
        "run: git checkout -qb fix main; echo x >a; git add a; git commit -qm a; echo x >b";
    turn(&fleet, script, &[UNSANDBOXED[0], UNSANDBOXED[1], "--worktree"]).ok();
    assert_eq!(diff_files(&fleet), json!(["a", "b"]));

    host.sh("cd repo; git checkout -q main; echo x >upstream; git add .; git commit -qm upstream");
    fleet.run(["exec", "--job", "last", "--", "git rebase -q main"]).ok();
    assert_eq!(diff_files(&fleet), json!(["a", "b"]));
    job(&fleet, "commit", &COMMIT).ok();
    assert_eq!(
        host.sh("cd repo; echo $(git log --format=%s --name-only main..result)"),
        "Result a b"
    );
}

#[test]
fn what_the_user_has_staged_or_hidden_in_the_same_file_stays_so() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let host = &fleet.hosts[0];
    host.sh("cd repo; seq 9 >staged; seq 9 >hidden; git add .; git commit -qm more; sed -i s/9/mine/ staged hidden
        git add staged; git update-index --skip-worktree hidden");
    turn(&fleet, "run: sed -i s/1/task/ staged hidden", &WRITE).ok();
    job(&fleet, "commit", &COMMIT).ok();
    let shown = "cd repo; echo $(git show -U0 | grep '^+[^+]'; git diff --cached -U0 | grep '^+[^+]'; git ls-files -v hidden)";
    assert_eq!(host.sh(shown), "+task +task +mine S hidden");
}

#[test]
fn a_task_has_the_same_branch_when_it_is_chosen_alone() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    turn(&fleet, "run: pwd >a", &[WORKTREE[0], WORKTREE[1], "--attempts", "2"]).ok();
    let alone = job(&fleet, "commit", &[&COMMIT[..], &["--task", "2"]].concat()).ok();
    let all = job(&fleet, "commit", &COMMIT).ok();
    assert_eq!(each(&all, "/result/branch"), ["result-1", "result-2"]);
    assert_eq!(result(&alone), all.results()[1]["result"]);
}

#[test]
fn a_rerun_includes_the_changes_of_the_first_try_that_remain() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let script = "run: if [ -e kept ]; then echo x >second; else echo x >kept; echo x >undone; fi";
    turn(&fleet, script, &[WRITE[0], WRITE[1], "--verify", "test -e second"]).exits(1);
    fleet.hosts[0].sh("rm repo/undone; echo x >repo/mine");
    job(&fleet, "retry", &["--rerun", "--wait"]).ok();
    assert_eq!(diff_files(&fleet), json!(["kept", "second"]));
}

#[test]
fn what_the_user_had_ignored_stays_out_when_the_agent_moves_it() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let host = &fleet.hosts[0];
    host.sh("cd repo; printf '%s\\n' /app/.env /app/keys /deleted >.gitignore; mkdir -p app/keys
        echo x >app/code; echo x >tracked.env; git add .; git commit -qm app; touch app/.env app/keys/key deleted");
    let script = "run: mv app web; rm deleted; echo x >new; git rm -q --cached tracked.env; echo tracked.env >>.gitignore";
    turn(&fleet, script, &UNSANDBOXED).ok();
    job(&fleet, "reply", &["run: echo more >>web/.env", "--wait"]).ok();
    job(&fleet, "commit", &COMMIT).ok();
    assert_eq!(
        host.sh("cd repo; echo $(git ls-files; git status --short --branch)"),
        ".gitignore README.md new web/code ## result ?? web/.env ?? web/keys/"
    );
}

#[test]
fn the_backup_that_an_editor_leaves_of_an_ignored_file_stays_out() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    fleet.hosts[0].sh("cd repo; echo .env >.git/info/exclude; echo key=secret >.env");
    let edited = turn(&fleet, "run: sed -i.bak s/key/token/ .env; echo x >new", &WRITE).ok();
    assert_eq!(result(&edited)["changes"]["ignored"], json!([".env", ".env.bak"]));
    assert_eq!(diff_files(&fleet), json!(["new"]));
}

#[test]
fn a_push_of_a_repositorys_first_lfs_file_sends_its_content() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let host = &fleet.hosts[0];
    host.sh("git lfs install --skip-repo; git init -q --bare origin; git -C repo remote add origin file://$HOME/origin");
    let script = "run: echo '*.bin filter=lfs -text' >.gitattributes; echo content >a.bin";
    turn(&fleet, script, &WORKTREE).ok();
    job(&fleet, "commit", &COMMIT).ok();
    host.sh("git -C repo push -q origin result 2>&1");
    assert_eq!(host.sh("cat origin/lfs/objects/*/*/*"), "content");
}
