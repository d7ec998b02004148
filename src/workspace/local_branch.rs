//! `job merge`: builds a branch in a checkout on this machine, with a commit for each task. It receives
//! the tasks' changes, and touches neither the user's files nor their index. The commits are made in a
//! scratch folder, and the branch moves once, at the end.

use super::change::{ChangeSet, ObjectId};
use super::commit::{BranchFacts, make_commit};
use super::git_shell::{GitShell, GitStep, with_context};
use super::pack::StoredPack;
use super::summary::{self, TaskDiff};
use super::task::{OpenTask, TaskAddress};
use super::{checkout, merge, parse, path};
use crate::protocol::{CheckoutId, Fault, FaultCode, JobId, digest, hint};
use crate::session::{HostConnection, LaunchFolder};

/// Ends each commit's message, followed by the task's checkout id and its changes' fingerprint.
const TRAILER: &str = "Codex-Fleet-Task";

pub struct LocalBranch {
    shell: GitShell,
    name: String,
    facts: BranchFacts,
    /// The commits that an earlier `job merge` has made, oldest first.
    earlier: Vec<MergedCommit>,
}

/// A task's changes, whose blobs a [`LocalBranch`] has received.
#[derive(Default)]
pub struct ReceivedChanges {
    pub diff: TaskDiff,
    changes: ChangeSet,
    has_lfs_content: bool,
}

/// The commits that have been added to a [`LocalBranch`], and that the branch does not have yet.
#[derive(Default)]
pub struct AddedCommits {
    tip: Option<ObjectId>,
    has_lfs_content: bool,
}

struct MergedCommit {
    id: ObjectId,
    parent: Option<ObjectId>,
    checkout_id: String,
    fingerprint: String,
}

impl LocalBranch {
    /// A new branch starts from HEAD. One that exists must be at HEAD, or be from an earlier `job merge`.
    pub async fn open(local: &HostConnection, job: &JobId, name: &str) -> Result<Self, Fault> {
        let shell = GitShell::start(local, &LaunchFolder::Workspace).await?;
        checkout::enter(&shell, ".")
            .await?
            .require(&format!("{}, on this machine,", shell.cwd()))?;
        shell.load(include_str!("sh/commit.sh"));
        shell.load(&format!("task=$state/applied/{}/merge", digest(&[job])));
        let facts = shell.run(GitStep::new("describe_branch").arg(name)).await?;
        let facts = BranchFacts::parse(&facts, name)?;
        let refuse = |reason: String, hint| {
            Err(Fault::new(FaultCode::BadRequest, format!("the branch {name} {reason}")).hint(hint))
        };
        if !facts.used_by.is_empty() {
            let reason = format!("is checked out in {}", facts.used_by);
            return refuse(reason, "name a new branch, or switch away from this one first");
        }
        let mut earlier = Vec::new();
        if let Some(tip) = facts.tip.as_ref().filter(|tip| Some(*tip) != facts.head.as_ref()) {
            let format = format!("--format=%H,%P,%(trailers:key={TRAILER},valueonly)");
            let step = GitStep::new("git").args(["rev-list", "--reverse", &format]).arg(tip);
            let step = step.args(facts.head.iter().map(|head| format!("^{head}"))).arg("--");
            earlier.extend(
                parse::text(&shell.run(step).await?).lines().filter_map(MergedCommit::parse),
            );
            if earlier.is_empty() {
                return refuse(
                    "exists already, and has other work".to_owned(),
                    "name a new branch",
                );
            }
        }
        shell.use_scratch(None);
        Ok(Self { shell, name: name.to_owned(), facts, earlier })
    }

    /// Fetches a task's changes from its host. Any number of tasks may do so at once.
    pub async fn receive(
        &self,
        address: TaskAddress<'_>,
        limit: usize,
    ) -> Result<ReceivedChanges, Fault> {
        let mut task = OpenTask::open(address).await?;
        let fetched = async {
            let work = task.complete_work().await?;
            let sets = [&work.changes];
            let (diff, pack) = tokio::try_join!(
                summary::describe(&task.shell, &task.stored.record, &work),
                StoredPack::fetch(&task.shell, &sets, limit),
            )?;
            Ok((work.changes, diff, pack))
        };
        let fetched = fetched.await.map_err(with_context("cannot read the task's changes"));
        task.close().await;
        let (changes, diff, pack) = fetched?;
        pack.import(&self.shell).await?;
        Ok(ReceivedChanges { diff, changes, has_lfs_content: pack.lfs_pointers().len() > 0 })
    }

    /// Adds a commit with what the branch lacks of the task's changes. Returns the task's latest commit
    /// on the branch, or `None` if it needs none.
    pub async fn add(
        &self,
        added: &mut AddedCommits,
        checkout_id: &CheckoutId,
        received: &ReceivedChanges,
        message: &str,
    ) -> Result<Option<String>, Fault> {
        let shell = &self.shell;
        let fingerprint = &received.diff.fingerprint;
        let own: Vec<_> =
            self.earlier.iter().filter(|commit| commit.checkout_id == **checkout_id).collect();
        let latest = own.last().map(|commit| commit.id.to_string());
        if own.last().is_some_and(|commit| commit.fingerprint == *fingerprint) {
            return Ok(latest);
        }
        let mut delivered = ChangeSet::new();
        for commit in own {
            let changes = shell.diff_trees(commit.parent.as_ref(), Some(&commit.id)).await?;
            merge::append(shell, &mut delivered, &changes).await?;
        }
        let parent = added.tip.as_ref().or(self.start());
        let tree = merge::deliver_to_tree(shell, parent, &received.changes, &delivered).await?;
        let tree = tree.map_err(|conflicting| {
            let message = format!("left out, since it conflicts with {} in:", self.name);
            let hint =
                hint!["switch to the branch, and ", JobApply, " with --task marks the conflicts"];
            Fault::new(FaultCode::Conflict, message).quoting(&path::list(&conflicting)).hint(hint)
        })?;
        if tree.changes.is_empty() {
            return Ok(latest);
        }
        let message = format!("{message}\n\n{TRAILER}: {checkout_id} {fingerprint}");
        let commit = make_commit(shell, &tree.id, &message, parent).await?;
        added.has_lfs_content |= received.has_lfs_content;
        Ok(Some(added.tip.insert(commit).to_string()))
    }

    /// Moves the branch to the last added commit, unless another program has moved it meanwhile.
    pub async fn finish(&self, added: AddedCommits) -> Result<(), Fault> {
        let Some(tip) = added.tip else { return Ok(()) };
        let shell = &self.shell;
        shell.run(GitStep::new("copy_commit").arg(&tip).args(self.start())).await?;
        if added.has_lfs_content {
            shell.start_step("install_lfs_hooks");
        }
        let step = GitStep::new("git").args(["update-ref", "-m", "codex-fleet job merge"]);
        let step = step.arg(format!("refs/heads/{}", self.name)).arg(&tip);
        shell.run(step.arg(ObjectId::or_empty(self.facts.tip.as_ref()))).await.map(drop)
    }

    /// Waits until the scratch folder is removed.
    pub async fn close(self) {
        self.shell.close().await;
    }

    fn start(&self) -> Option<&ObjectId> {
        self.facts.tip.as_ref().or(self.facts.head.as_ref())
    }
}

impl MergedCommit {
    /// Reads `ID,PARENT,CHECKOUT FINGERPRINT`.
    fn parse(line: &str) -> Option<Self> {
        let mut fields = line.splitn(3, ',');
        let id = ObjectId::parse(fields.next()?.as_bytes()).ok()?;
        let parent = ObjectId::parse_optional(fields.next()?.as_bytes()).ok()?;
        let (checkout_id, fingerprint) = fields.next()?.split_once(' ')?;
        Some(Self { id, parent, checkout_id: checkout_id.into(), fingerprint: fingerprint.into() })
    }
}
