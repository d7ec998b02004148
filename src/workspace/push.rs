//! `job push` for one task: receives the task's address and a remote, and moves a branch there.
//!
//! The host sends no history, only each commit's text and its changes. This machine makes each commit
//! again, on top of the latest commit that the remote has. So nothing else that lies beneath the task's
//! commits can be published. Where nothing does, and the user does not sign, the commits come out the
//! same as the host's.

use std::collections::{HashMap, HashSet};

use bytes::Bytes;
use futures::future::try_join_all;

use super::change::{ChangeSet, ObjectId};
use super::git_shell::{GitShell, GitStep, git_fault, with_context};
use super::pack::StoredPack;
use super::path::{PathSet, RepoPath};
use super::record::TaskWork;
use super::remote::{BaseChoice, RemoteRepository};
use super::task::{OpenTask, TaskAddress};
use super::url_check::{self, RemoteOrigin};
use super::{merge, parse, path, summary};
use crate::protocol::{Fault, FaultCode, JobId, LeftOutPaths, RepositoryUrl, hint};
use crate::session::HostConnection;

/// How far back a commit that the remote has is looked for.
const HISTORY_LIMIT: usize = 1000;

#[derive(Clone, Debug)]
pub struct PushSpec {
    pub job: JobId,
    pub remote: RepositoryUrl,
    pub origin: RemoteOrigin,
    /// The checkout on this machine that `--from` has sent.
    pub checkout: Option<String>,
    pub branch: String,
    pub base: BaseChoice,
    /// The commit that `job commit` made, and the fingerprint of the task's changes at that time.
    pub commit: String,
    pub fingerprint: String,
    /// Whether the task works in a cache. That can have too little history to meet the remote's, and
    /// `job prune` must learn of the push.
    pub is_in_cache: bool,
    /// The limit on the size of the changes, in bytes.
    pub limit: usize,
}

pub struct PushOutcome {
    /// The remote's branch on which the pushed one rests.
    pub base: String,
    /// The branch's commit on the remote. `None` if the base has all of the changes already.
    pub commit: Option<String>,
    pub has_moved: bool,
    /// The messages of the task's commits, oldest first.
    pub messages: Vec<String>,
    /// The subjects of the commits beneath the task's that the remote lacks.
    pub unpublished: Vec<String>,
    pub left_out: LeftOutPaths,
}

/// A commit of `job commit`.
struct HostCommit {
    id: ObjectId,
    /// The commit as git stores it.
    text: Bytes,
    /// What it adds to its parent. For the last one, all of the task's changes.
    changes: ChangeSet,
}

/// The task's branch on its host.
struct HostBranch {
    work: TaskWork,
    /// The old and the new path of each file that `job diff` shows as renamed.
    renames: Vec<[RepoPath; 2]>,
    /// The latest commits with their subjects, newest first.
    history: Vec<(ObjectId, String)>,
    /// Oldest first.
    commits: Vec<HostCommit>,
}

pub async fn push(
    address: TaskAddress<'_>,
    local: &HostConnection,
    spec: &PushSpec,
) -> Result<PushOutcome, Fault> {
    let mut task = OpenTask::open(address).await?;
    let pushed = async {
        url_check::check(&task.shell, &spec.remote, spec.origin).await?;
        let branch = HostBranch::read(&mut task, spec).await;
        let branch = branch.map_err(with_context("cannot read the task's commits"))?;
        let checkout = spec.checkout.as_deref();
        let remote = RemoteRepository::open(local, &spec.job, &spec.remote, checkout).await?;
        let pushed = Box::pin(branch.push(&task.shell, &remote, spec)).await;
        remote.shell.close().await;
        pushed
    };
    let pushed = pushed.await;
    if pushed.is_ok() && spec.is_in_cache {
        let name = format!("refs/remotes/pushed/{}", spec.commit);
        // If this fails, `job prune` only keeps the task until the next push.
        let _ =
            task.close_after(GitStep::new("git").args(["update-ref", &name, &spec.commit])).await;
    } else {
        task.close().await;
    }
    pushed
}

impl HostBranch {
    async fn read(task: &mut OpenTask, spec: &PushSpec) -> Result<Self, Fault> {
        let tip = ObjectId::parse(spec.commit.as_bytes())?;
        let count = format!("--max-count={HISTORY_LIMIT}");
        let step = GitStep::new("git").args(["rev-list", "--pretty=oneline", &count, &spec.commit]);
        let listed = task.shell.run(step.arg("--"));
        let work = task.complete_work().await?;
        if summary::fingerprint(&work.changes) != spec.fingerprint {
            let message = "not pushed: the task has changes since its last commit";
            let hint = hint![JobDiff, " shows them all, and ", JobCommit, " adds a commit"];
            return Err(Fault::new(FaultCode::NotStarted, message).hint(hint));
        }
        let shell = &task.shell;
        let mut history = Vec::new();
        for line in parse::text(&listed.await?).lines() {
            let (id, subject) = line.split_once(' ').unwrap_or((line, ""));
            history.push((ObjectId::parse(id.as_bytes())?, subject.to_owned()));
        }
        let made = task.stored.commits.iter().map(|commit| &commit.id);
        let earlier =
            made.filter(|id| **id != tip && history.iter().any(|(known, _)| known == *id));
        let mut reading = Vec::new();
        for id in earlier {
            reading.push(HostCommit::read(shell, id, None));
        }
        reading.push(HostCommit::read(shell, &tip, Some(&work.changes)));
        let described = summary::describe(shell, &task.stored.record, &work);
        let (commits, diff) = tokio::try_join!(try_join_all(reading), described)?;
        let paths: HashMap<_, _> =
            work.changes.keys().map(|path| (parse::text(path.as_ref()), path)).collect();
        let find = |name: &str| paths.get(name).copied().cloned();
        let renames = diff
            .files
            .iter()
            .filter_map(|file| Some([find(file.renamed_from.as_deref()?)?, find(&file.path)?]));
        let renames = renames.collect();
        Ok(Self { work, renames, history, commits })
    }

    async fn push(
        &self,
        host: &GitShell,
        remote: &RemoteRepository,
        spec: &PushSpec,
    ) -> Result<PushOutcome, Fault> {
        let ids = || self.history.iter().map(|(id, _)| id);
        let fetched = remote.fetch(&spec.branch, &spec.base, &self.commits[0].id).await?;
        let base = &fetched.base;
        let (merged, unmerged) = tokio::try_join!(
            remote.find_ancestors(&base.tip, ids()),
            remote.list_unmerged(&fetched)
        )?;
        let fork = ids().find(|id| merged.contains(id)).or(spec.is_in_cache.then_some(&base.tip));
        let start = match (&fetched.tip, fork) {
            (Some(tip), _) if ids().any(|id| unmerged.contains(id)) => tip,
            (_, Some(fork)) if unmerged.is_empty() => fork,
            (_, Some(_)) => {
                let message = format!(
                    "not pushed: {} has other work on its branch {}",
                    spec.remote, spec.branch
                );
                let hint = "commit the task to a branch with another name";
                return Err(Fault::new(FaultCode::Conflict, message).hint(hint));
            }
            (_, None) => {
                let reason =
                    format!("has no commit in common with {} of {}", base.name, spec.remote);
                let hint = "--remote and --base say where the work is meant to go";
                return Err(git_fault(format!("not pushed: the task {reason}")).hint(hint));
            }
        };
        let published = &merged | &unmerged;
        let sent = self.commits.iter().rposition(|commit| published.contains(&commit.id));
        let pending = sent.map_or(0, |index| index + 1);
        tracing::debug!(%start, pending, base = base.name, "pushing");

        let mut tip = start.clone();
        let mut has_moved = false;
        if pending < self.commits.len() {
            self.check_renames(&remote.shell, fork.unwrap_or(&base.tip), start).await?;
            let sets: Vec<_> = self.commits.iter().map(|commit| &commit.changes).collect();
            let pack = StoredPack::fetch(host, &sets, spec.limit).await?;
            pack.import(&remote.shell).await?;
            tip = self.rebuild(&remote.shell, pending, tip, &base.name).await?;
            has_moved = tip != *start && Some(&tip) != fetched.tip.as_ref();
            if has_moved {
                remote.push(&spec.branch, &tip, &base.tip, &pack).await?;
            }
        }
        let is_on_branch = has_moved || Some(&tip) == fetched.tip.as_ref();
        Ok(PushOutcome {
            base: base.name.clone(),
            commit: is_on_branch.then(|| tip.to_string()),
            has_moved,
            messages: self.commits.iter().map(|commit| parse::text(commit.parts().1)).collect(),
            unpublished: self.list_unpublished(&published),
            left_out: self.work.left_out(),
        })
    }

    /// Refuses a renamed file that the remote has never had, such as an untracked one of the user's.
    /// `job diff` shows none of its content, and a push would publish all of it.
    async fn check_renames(
        &self,
        shell: &GitShell,
        fork: &ObjectId,
        start: &ObjectId,
    ) -> Result<(), Fault> {
        let paths: PathSet = self.renames.iter().flatten().cloned().collect();
        let (at_fork, at_start) = tokio::try_join!(
            shell.versions_in(Some(fork), &paths),
            shell.versions_in(Some(start), &paths)
        )?;
        let is_published =
            |path: &RepoPath| at_fork.contains_key(path) || at_start.contains_key(path);
        let private = self.renames.iter().filter(|paths| !paths.iter().any(is_published));
        let private: Vec<_> = private.map(|[old, _]| old).collect();
        if private.is_empty() {
            return Ok(());
        }
        let message = "not pushed: the task has renamed files that the remote lacks:";
        let hint = hint!["push those files first, or bring the changes here with ", JobApply];
        Err(Fault::new(FaultCode::Conflict, message).quoting(&path::list(private)).hint(hint))
    }

    /// Makes the commits from the index `pending` on again, on top of `tip`, and returns the last.
    async fn rebuild(
        &self,
        shell: &GitShell,
        pending: usize,
        mut tip: ObjectId,
        base: &str,
    ) -> Result<ObjectId, Fault> {
        let user_signs = shell.run("print_signing").await?.starts_with(b"true");
        let mut earlier = ChangeSet::new();
        for (index, commit) in self.commits.iter().enumerate() {
            let is_last = index + 1 == self.commits.len();
            if index >= pending {
                let delivered =
                    if is_last { std::mem::take(&mut earlier) } else { ChangeSet::new() };
                let tree = merge::deliver_to_tree(shell, Some(&tip), &commit.changes, &delivered);
                let tree = tree.await?.map_err(|conflicting| {
                    let message = format!(
                        "not pushed: the task's changes rest on work that the remote's {base} lacks, \
                         or conflict with later commits there:"
                    );
                    let hint = "push that work first, and name its branch with --base";
                    Fault::new(FaultCode::Conflict, message).quoting(&path::list(&conflicting)).hint(hint)
                })?;
                if !tree.changes.is_empty() {
                    tip = commit.store(shell, &tree.id, &tip, user_signs).await?;
                }
            }
            if !is_last {
                merge::append(shell, &mut earlier, &commit.changes).await?;
            }
        }
        Ok(tip)
    }

    fn list_unpublished(&self, published: &HashSet<ObjectId>) -> Vec<String> {
        let is_own = |id: &ObjectId| {
            self.work.commits.0.contains_key(id) || self.commits.iter().any(|own| own.id == *id)
        };
        let others = self.history.iter().filter(|(id, _)| !published.contains(id) && !is_own(id));
        others.map(|(_, subject)| subject.clone()).collect()
    }
}

impl HostCommit {
    async fn read(
        shell: &GitShell,
        id: &ObjectId,
        changes: Option<&ChangeSet>,
    ) -> Result<Self, Fault> {
        let text = shell.run(GitStep::new("git").args(["cat-file", "commit"]).arg(id)).await?;
        let mut commit =
            Self { id: id.clone(), text, changes: changes.cloned().unwrap_or_default() };
        if changes.is_none() {
            let parent = commit.headers().find_map(|line| line.strip_prefix(b"parent "));
            let parent = parent.map(ObjectId::parse).transpose()?;
            commit.changes = shell.diff_trees(parent.as_ref(), Some(id)).await?;
            shell.record_filters(&mut commit.changes).await?;
        }
        Ok(commit)
    }

    /// The headers and the message.
    fn parts(&self) -> (&[u8], &[u8]) {
        let end = memchr::memmem::find(&self.text, b"\n\n").unwrap_or(self.text.len());
        (&self.text[..end], self.text[end..].trim_ascii())
    }

    fn headers(&self) -> impl Iterator<Item = &[u8]> {
        self.parts().0.split(|byte| *byte == b'\n')
    }

    /// Stores the commit itself if it has exactly this tree and parent, and needs no signature of the
    /// user's. Otherwise stores a copy.
    async fn store(
        &self,
        shell: &GitShell,
        tree: &ObjectId,
        parent: &ObjectId,
        user_signs: bool,
    ) -> Result<ObjectId, Fault> {
        let start = format!("tree {tree}\nparent {parent}\n");
        let rest = self.text.strip_prefix(start.as_bytes());
        let is_exact = !user_signs && rest.is_some_and(|rest| rest.starts_with(b"author "));
        let text = if is_exact { self.text.to_vec() } else { self.copy_text(&start) };
        let stored = ObjectId::parse(&shell.run(GitStep::new("store_commit").arg(text)).await?)?;
        if !user_signs {
            return Ok(stored);
        }
        let signed = shell.run(GitStep::new("sign_commit").arg(&stored)).await;
        let what = "not pushed: commit.gpgSign is set, and git cannot sign without a prompt";
        ObjectId::parse(&signed.map_err(with_context(what))?)
    }

    /// The text of a copy that begins with `start`. It names the original, so that a later push knows
    /// that the remote has it.
    fn copy_text(&self, start: &str) -> Vec<u8> {
        let is_kept = |line: &&[u8]| {
            [&b"author "[..], b"committer ", b"encoding "].iter().any(|key| line.starts_with(key))
        };
        let headers = self.headers().filter(is_kept).collect::<Vec<_>>().join(&b'\n');
        // Trailers such as `Co-authored-by` count only in the last paragraph, so ours joins them.
        let has_trailers =
            parse::text(self.parts().1).rsplit_once("\n\n").is_some_and(|(_, last)| {
                last.lines()
                    .all(|line| line.split_once(": ").is_some_and(|(key, _)| !key.contains(' ')))
            });
        let gap = if has_trailers { "" } else { "\n" };
        let trailer = format!("\n{gap}Codex-Fleet-Copy-Of: {}\n", self.id);
        [start.as_bytes(), &headers, b"\n\n", self.parts().1, trailer.as_bytes()].concat()
    }
}
