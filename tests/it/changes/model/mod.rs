//! A model test of the workspace module: random repositories, random edits by an agent and by users,
//! and failures injected into git. Every edit is also made to plain folders, which give the expected
//! results.
//!
//! | folder | |
//! |---|---|
//! | `repo`, `laptop` | the checkouts on the host and on the user's own machine |
//! | `base` | plain: what has been committed by others |
//! | `task` | plain: `base` with the agent's edits, which a patch and a commit must give |
//! | `merged` | plain: `laptop` with the agent's edits, which `job apply` must give |
//!
//! `MODEL_CASES` says how many cases to run, and `SOAK_SEED` the seed of the first.

mod edits;
mod folder;
mod machine;

use std::collections::BTreeSet;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use codex_fleet::protocol::{
    CheckoutId, Fault, FaultCode, FileChange, LeftOutPaths, WorktreeCondition, WorktreeSpec,
};
use codex_fleet::session::{HostConnection, LaunchFolder};
use codex_fleet::workspace::{
    self, BranchSwitch, ChangeOrigin, ChangePackage, CheckoutWatch, CommitSpec, PatchForm,
    PruneMode, TaskAddress,
};

use self::edits::{EditKind, RepoFeatures, SECRET};
use self::folder::FolderContents;
use self::machine::{FailureMode, ModelMachine};

static TASK: LazyLock<CheckoutId> = LazyLock::new(|| "task".into());
const LIMIT: usize = 1 << 20;

#[test]
fn nothing_is_lost_leaked_or_misreported_in_random_cases() {
    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let first = number("SOAK_SEED", 0);
    let seeds = first..first + number("MODEL_CASES", 12);
    let next = AtomicU64::new(seeds.start);
    let injected = AtomicUsize::new(0);
    let work = || {
        let mut failed = Vec::new();
        while let Some(seed) =
            Some(next.fetch_add(1, Ordering::Relaxed)).filter(|seed| seeds.contains(seed))
        {
            let failures = if seed % 200 == 199 { FailureMode::Every } else { FailureMode::Random };
            let thread = std::thread::Builder::new().name(format!("seed {seed}"));
            match thread.spawn(move || run_case(seed, failures, None)).unwrap().join() {
                Ok(count) => drop(injected.fetch_add(count, Ordering::Relaxed)),
                Err(_) => failed.push(seed),
            }
            if seed % 100 == 99 {
                println!("reached seed {seed}");
            }
        }
        failed
    };
    let failed = std::thread::scope(|scope| {
        [scope.spawn(work), scope.spawn(work)].map(|worker| worker.join().unwrap()).concat()
    });
    let injected = injected.into_inner();
    println!("{} cases, with {injected} failures of git", seeds.count());
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}

#[test]
fn every_git_call_can_fail_in_a_shared_checkout() {
    assert!(run_case(1, FailureMode::Every, Some(CheckoutKind::Shared)) > 60);
}

#[test]
fn every_git_call_can_fail_in_a_worktree() {
    assert!(run_case(2, FailureMode::Every, Some(CheckoutKind::Worktree)) > 60);
}

#[derive(Clone, Copy, PartialEq)]
enum CheckoutKind {
    Shared,
    Worktree,
}

struct ModelCase {
    machine: ModelMachine,
    connection: HostConnection,
    features: RepoFeatures,
    kind: CheckoutKind,
    /// Where the agent works.
    folder: String,
    /// What each result must name as left out.
    left_out: LeftOutPaths,
    has_agent_committed: bool,
    /// The plain `task` folder when it was last committed.
    committed: Option<FolderContents>,
}

/// Returns the number of injected failures. If `kind` is given, the repository has every feature.
fn run_case(seed: u64, failures: FailureMode, kind: Option<CheckoutKind>) -> usize {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let mut case = ModelCase::new(ModelMachine::new(seed, failures), kind).await;
        let turns =
            if kind.is_some() { 1 } else { case.machine.rng.choice([1, 1, 1, 2, 2, 3]).unwrap() };
        for turn in 1..=turns {
            if !case.run_turn(&format!("turn-{turn}")).await {
                return case.machine.injected;
            }
            case.let_others_work();
            if kind.is_some() || case.machine.rng.u8(..3) == 0 {
                case.check_diff().await;
            }
            if kind.is_some() || case.machine.rng.u8(..3) > 0 {
                case.check_apply().await;
            }
            if kind.is_some() || case.machine.rng.bool() {
                case.check_commit().await;
            }
        }
        case.check_prune().await;
        case.machine.injected
    })
}

impl ModelCase {
    async fn new(mut machine: ModelMachine, kind: Option<CheckoutKind>) -> Self {
        let features =
            kind.map_or_else(|| RepoFeatures::random(&mut machine.rng), |_| RepoFeatures::all());
        let kind = kind.unwrap_or_else(|| {
            machine.rng.choice([CheckoutKind::Shared, CheckoutKind::Worktree]).unwrap()
        });
        machine.edit(&["."], "git init -q -b main repo; mkdir base");
        machine.edit(&["repo", "base"], &features.first_files());
        if features.has_submodule {
            machine.edit(
                &["."],
                "git init -q lib; cd lib; echo code >code; git add .; git commit -qm lib",
            );
            machine.edit(&["repo"], "git submodule -q add ~/lib; cp .gitmodules ~/base");
        }
        machine.edit(&["repo"], "git add .; git commit -qm first; git clone -q . ~/laptop");
        // The laptop cannot get content from the host, as it could not over a network.
        machine.edit(&["laptop"], "git remote remove origin");
        for checkout in ["repo", "laptop"] {
            let mut commands =
                vec![edits::random_settings(&mut machine.rng), format!("echo {SECRET} >.env")];
            commands.extend((0..machine.rng.u8(..4)).map(|_| edits::user_edit(&mut machine.rng)));
            commands.extend(
                machine.rng.bool().then(|| "echo staged >staged; git add staged".to_owned()),
            );
            commands
                .extend(machine.rng.bool().then(|| "echo soon >soon; git add -N soon".to_owned()));
            commands.extend(machine.rng.bool().then(|| "mkdir out; echo old >out/old".to_owned()));
            machine.edit(&[checkout], &commands.join("\n"));
        }
        machine.edit(&["."], "cp -a base task; cp -a laptop merged; rm -rf merged/.git");

        let connection = machine.connection("repo");
        let mut folder = machine.path("repo").to_str().unwrap().to_owned();
        if kind == CheckoutKind::Worktree {
            let options = WorktreeSpec { when: WorktreeCondition::Always, base: None };
            let add = async || {
                workspace::add_worktree(
                    &connection,
                    &TASK,
                    &LaunchFolder::Workspace,
                    &options,
                    true,
                )
                .await
            };
            let before = machine.files("repo");
            folder = machine
                .run_with_failures("worktree", add, |_, _| {})
                .await
                .unwrap()
                .unwrap()
                .folder;
            machine.files("repo").assert_equals(&before, "the checkout, after a worktree was made");
            assert_eq!(machine.path(&folder).join("lib/code").exists(), features.has_submodule);
        }
        let left_out = LeftOutPaths::default();
        Self {
            machine,
            connection,
            features,
            kind,
            folder,
            left_out,
            has_agent_committed: false,
            committed: None,
        }
    }

    /// Returns whether the turn had a snapshot.
    async fn run_turn(&mut self, id: &str) -> bool {
        let mut watch = self.open(&TASK, id).await;
        if self.kind == CheckoutKind::Shared
            && self.machine.failures == FailureMode::Random
            && self.machine.rng.u8(..12) == 0
        {
            let call = self.machine.rng.u32(..8);
            let reason = self.machine.fail_at("start", call, watch.start()).await.0.unwrap_err();
            watch.record_missing_snapshot(&reason).await.unwrap();
            self.let_agent_work();
            watch.close().await;
            let diff = workspace::diff(self.address(), PatchForm::None).await;
            assert!(diff.unwrap_err().message.contains("was not watched"));
            return false;
        }
        self.machine
            .run_with_failures("start", async || watch.start().await, |_, _| {})
            .await
            .unwrap();
        self.let_agent_work();

        match self.machine.rng.u8(..6) {
            0 if self.kind == CheckoutKind::Shared => {
                self.machine.log.push("the turn dies, and another job's turn writes".to_owned());
                watch.close().await;
                let mut other = self.open("other", "other-turn").await;
                other.start().await.unwrap();
                self.machine.edit(&["repo"], "echo other >>other-job");
                let changes = other.finish().await.unwrap();
                assert_eq!(paths_of(&changes.files), BTreeSet::from(["other-job".to_owned()]));
                other.close().await;
                return true;
            }
            1 => {
                self.machine
                    .run_with_failures("pause", async || watch.pause().await, |_, _| {})
                    .await
                    .unwrap();
                self.machine.edit(&[&self.folder], "echo verify >>coverage");
            }
            _ => {}
        }
        let changes = self
            .machine
            .run_with_failures("finish", async || watch.finish().await, |_, _| {})
            .await;
        let changes = changes.unwrap();
        watch.close().await;
        self.check_report(&changes.files, &changes.left_out);
        true
    }

    async fn open(&self, task: &str, turn: &str) -> CheckoutWatch {
        let folder = LaunchFolder::Path(self.folder.clone());
        CheckoutWatch::open(&self.connection, &task.into(), &turn.into(), &folder)
            .await
            .unwrap()
            .unwrap()
    }

    fn let_agent_work(&mut self) {
        let count =
            if self.machine.failures == FailureMode::Every { 12 } else { self.machine.rng.u8(..7) };
        for _ in 0..count {
            let (kind, command) = edits::agent_edit(&mut self.machine.rng, &self.features);
            match kind {
                EditKind::Change => {
                    self.machine.edit(&[&self.folder, "task", "merged"], &command);
                    continue;
                }
                // On the branch of `job commit`, the agent's own commit would stay in the history.
                EditKind::Commit if self.committed.is_some() => continue,
                EditKind::Commit => self.has_agent_committed = true,
                EditKind::Ignored => {
                    let has_users_files = self.machine.path(&self.folder).join("out/old").exists();
                    self.left_out.ignored =
                        vec![if has_users_files { "out/report" } else { "out/" }.to_owned()];
                }
                EditKind::InSubmodule => self.left_out.nested = vec!["lib/".to_owned()],
                EditKind::Cache => {}
            }
            self.machine.edit(&[&self.folder], &command);
        }
    }

    fn let_others_work(&mut self) {
        let machine = &mut self.machine;
        for folders in [&["repo"][..], &["laptop", "merged"]] {
            if machine.rng.bool() {
                let command = edits::user_edit(&mut machine.rng);
                machine.edit(folders, &command);
            }
        }
        if machine.rng.u8(..3) > 0 {
            return;
        }
        let add = format!("echo {} >>upstream", machine.rng.u32(..));
        match self.kind {
            // A user who commits on top of the agent's commit has made that commit their own.
            CheckoutKind::Shared if self.has_agent_committed => {}
            CheckoutKind::Shared => {
                machine.edit(&["repo", "base", "task"], &add);
                machine.edit(&["repo"], "git add upstream; git commit -qm user upstream");
            }
            CheckoutKind::Worktree => {
                machine.edit(
                    &["repo"],
                    "[ -d ~/upstream ] || git worktree add -q -b upstream ~/upstream",
                );
                machine.edit(&["upstream", "base", "task"], &add);
                // git merges into a file only once its edits have been committed, and it does not
                // merge at all while a tracked folder has become a link.
                let has_link = machine.path("task/data").is_symlink();
                if has_link || (self.committed.is_none() && machine.rng.bool()) {
                    let command = edits::upstream_edit(&mut machine.rng);
                    machine.edit(&["upstream", "base", "task"], &command);
                    machine.edit(&[&self.folder], "git add -A");
                    if self.committed.is_some() {
                        // The worktree is on our branch, so this commit keeps all that it holds.
                        machine.edit(&[&self.folder], "git reset -q -- .env");
                        self.committed = Some(machine.files("task"));
                    }
                    machine.edit(&[&self.folder], "git commit -q --allow-empty -m wip");
                    self.has_agent_committed = true;
                }
                machine.edit(&["upstream"], "git add -A; git commit -qm upstream");
                machine.edit(&[&self.folder], "git merge -q --no-edit upstream");
            }
        }
    }

    #[track_caller]
    fn check_report(&self, files: &[FileChange], left_out: &LeftOutPaths) {
        let expected = self.machine.files("base").differing_paths(&self.machine.files("task"));
        assert_eq!((paths_of(files), left_out), (expected, &self.left_out));
    }

    async fn check_diff(&mut self) {
        let before = self.host_state();
        let address =
            TaskAddress { connection: &self.connection, checkout_id: &TASK, folder: None };
        let diff = async || workspace::diff(address, PatchForm::Complete(LIMIT)).await;
        let diff = self.machine.run_with_failures("diff", diff, |_, _| {}).await.unwrap();
        assert!(self.host_state() == before, "the diff has changed the checkout");
        self.check_report(&diff.files, &diff.left_out);

        let patch = diff.patch.unwrap();
        assert!(!String::from_utf8_lossy(&patch).contains(SECRET));
        if !patch.is_empty() {
            std::fs::write(self.machine.path("patch"), patch).unwrap();
            let apply = "rm -rf patched; cp -a base patched; cd patched; git init -q; git apply ~/patch 2>&1";
            self.machine.edit(&["."], apply);
            self.machine
                .files("patched")
                .assert_equals(&self.machine.files("task"), "the patch's result");
        }
    }

    async fn check_apply(&mut self) {
        let address =
            TaskAddress { connection: &self.connection, checkout_id: &TASK, folder: None };
        let laptop = self.machine.connection("laptop");
        let apply = async || {
            let package = ChangePackage::fetch(address, LIMIT).await?;
            workspace::apply(
                &laptop,
                ChangeOrigin { job: &"job".into(), checkout_id: &TASK },
                &package,
            )
            .await
        };
        let before = self.machine.files("laptop");
        let index = self.machine.output_of("laptop", "cksum .git/index");
        let is_untouched = |machine: &ModelMachine, fault: &Fault| {
            assert_ne!(fault.code, FaultCode::Conflict, "{fault}");
            machine.files("laptop").assert_equals(&before, "the laptop, after a failed apply");
        };
        self.machine.run_with_failures("apply", apply, is_untouched).await.unwrap();
        self.machine.files("laptop").assert_equals(&self.machine.files("merged"), "the laptop");
        assert_eq!(self.machine.output_of("laptop", "cksum .git/index"), index);
    }

    async fn check_commit(&mut self) {
        let address =
            TaskAddress { connection: &self.connection, checkout_id: &TASK, folder: None };
        let spec = CommitSpec {
            branch: "result",
            message: "Result",
            branching: BranchSwitch::Switch,
            identity: &Default::default(),
        };
        let before = self.host_state();
        let is_untouched = |machine: &ModelMachine, fault: &Fault| {
            assert!(
                host_state(machine, &self.folder) == before,
                "a failed commit has left a trace: {fault}"
            );
        };
        let commit = async || workspace::commit(address, spec).await;
        let committed =
            self.machine.run_with_failures("commit", commit, is_untouched).await.unwrap();
        self.machine.files(&self.folder).assert_equals(&before.0, "the checkout, after a commit");
        assert_eq!(committed.left_out, self.left_out);

        let expected = self.machine.files("task");
        if committed.commit.is_none() {
            return expected
                .assert_equals(&self.machine.files("base"), "a task with nothing to commit");
        }
        let export = "rm -rf ~/export; export GIT_INDEX_FILE=~/export.index; mkdir ~/export
            git -c core.splitIndex=false -c core.ignoreCase=false --work-tree ~/export read-tree --reset -u result
            rm ~/export.index; git log -p --text result >~/history";
        self.machine.edit(&["repo"], export);
        self.machine.files("export").assert_equals(&expected, "the branch");
        let history =
            String::from_utf8_lossy(&std::fs::read(self.machine.path("history")).unwrap())
                .into_owned();
        assert!(!history.contains(SECRET));
        self.committed = Some(expected);
    }

    async fn check_prune(&mut self) {
        let address =
            TaskAddress { connection: &self.connection, checkout_id: &TASK, folder: None };
        let task = self.machine.files("task");
        let changed = task.differing_paths(&self.machine.files("base"));
        let is_committed = changed.is_empty()
            || self
                .committed
                .as_ref()
                .is_some_and(|files| files.differing_paths(&task).is_disjoint(&changed));
        let before = self.machine.files(&self.folder);
        let request = workspace::PruneRequest {
            checkout_id: address.checkout_id.clone(),
            folder: address.folder.map(str::to_owned),
            mode: PruneMode::UnlessUnsaved,
            dry_run: false,
        };
        let prune = async || request.run(address.connection).await;
        let is_untouched = |machine: &ModelMachine, _: &Fault| {
            machine.files(&self.folder).assert_equals(&before, "kept")
        };
        let pruned = self.machine.run_with_failures("prune", prune, is_untouched).await;

        if self.kind == CheckoutKind::Shared {
            pruned.unwrap();
            return self
                .machine
                .files("repo")
                .assert_equals(&before, "the checkout, after pruning");
        }
        assert_eq!(self.machine.path(&self.folder).exists(), pruned.is_err());
        match pruned {
            Ok(()) => assert!(self.left_out.is_empty() && is_committed),
            Err(fault) => {
                assert_eq!(fault.code, FaultCode::UnsavedChanges, "{fault}");
                let has_loose_commit = fault.message.contains("which is on no branch");
                let is_all_saved = self.left_out.is_empty() && is_committed;
                assert!(!is_all_saved || (has_loose_commit && self.committed.is_none()), "{fault}");
            }
        }
    }

    fn address(&self) -> TaskAddress<'_> {
        TaskAddress { connection: &self.connection, checkout_id: &TASK, folder: None }
    }

    fn host_state(&self) -> (FolderContents, String) {
        host_state(&self.machine, &self.folder)
    }
}

/// The checkout's files, and its branches, HEAD and index.
fn host_state(machine: &ModelMachine, folder: &str) -> (FolderContents, String) {
    let command = "git show-ref --head; git symbolic-ref -q HEAD || :; git -c core.quotePath=true ls-files -v --stage";
    (machine.files(folder), machine.output_of(folder, command))
}

fn paths_of(files: &[FileChange]) -> BTreeSet<String> {
    files
        .iter()
        .flat_map(|file| [&file.path].into_iter().chain(&file.renamed_from))
        .cloned()
        .collect()
}
