//! A remote repository, as this machine reaches it with the user's own git and credentials. It
//! receives a URL, and reports the remote's branches, fetches their history and pushes commits.
//!
//! The history is kept in a private repository of the job's, without the files' content.

use std::collections::{HashMap, HashSet};
use std::fs::{File, TryLockError};
use std::path::PathBuf;
use std::time::Duration;

use super::change::ObjectId;
use super::git_shell::{GitShell, GitStep, with_context};
use super::pack::StoredPack;
use super::{checkout, parse};
use crate::protocol::{Fault, FaultCode, JobId, RepositoryUrl, digest};
use crate::session::{HostConnection, LaunchFolder};

pub(super) struct RemoteRepository {
    pub shell: GitShell,
    url: RepositoryUrl,
    folder: PathBuf,
}

pub(super) struct RemoteBranch {
    pub name: String,
    pub tip: ObjectId,
}

/// The two branches of the remote that matter to a push.
pub(super) struct FetchedBranches {
    /// The branch on which the pushed one is to rest.
    pub base: RemoteBranch,
    /// The pushed branch, if it exists already.
    pub tip: Option<ObjectId>,
}

/// Which of the remote's branches a pushed branch rests on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum BaseChoice {
    Named(String),
    /// The first of these that the remote has, or else its default branch.
    FirstOf(Vec<String>),
}

impl RemoteRepository {
    /// `checkout` is the user's own clone of the remote, whose settings then apply.
    pub async fn open(
        local: &HostConnection,
        job: &JobId,
        url: &RepositoryUrl,
        checkout: Option<&str>,
    ) -> Result<Self, Fault> {
        let shell = GitShell::start(local, &LaunchFolder::Any).await?;
        shell.load(include_str!("sh/remote.sh"));
        shell.load(&format!("task=$state/remotes/{}/{}", digest(&[job]), digest(&[url.as_str()])));
        if let Some(checkout) = checkout {
            shell.run_in_shell(&GitStep::new("adopt_settings").arg(checkout));
        }
        let folder = parse::text(&shell.run("make_mirror_folder").await?).into();
        Ok(Self { shell, url: url.clone(), folder })
    }

    /// Fetches `branch` and its base. It refuses a `branch` that is the default one. The repository
    /// gets the same kind of object ids as `sample`.
    pub async fn fetch(
        &self,
        branch: &str,
        base: &BaseChoice,
        sample: &ObjectId,
    ) -> Result<FetchedBranches, Fault> {
        let shell = &self.shell;
        let _lock = self.lock().await?;
        let format = if sample.as_ref().len() == 64 { "sha256" } else { "sha1" };
        shell.start_step(GitStep::new("make_mirror").arg(self.url.as_str()).arg(format));
        let folder = self.folder.join("mirror").to_string_lossy().into_owned();
        checkout::enter(shell, &folder).await?.require(&folder)?;
        shell.use_scratch(None);

        let candidates = match base {
            BaseChoice::Named(name) => std::slice::from_ref(name),
            BaseChoice::FirstOf(names) => names,
        };
        let listing = shell.run(GitStep::new("list_branches").arg(branch).args(candidates)).await;
        let listing = parse::text(&listing.map_err(self.explain("cannot read"))?);
        let refs: HashMap<_, _> =
            listing.lines().filter_map(|line| line.split_once('\t')).map(|(a, b)| (b, a)).collect();
        let has = |name: &str| refs.contains_key(format!("refs/heads/{name}").as_str());
        let default = listing
            .lines()
            .find_map(|line| line.strip_prefix("ref: refs/heads/")?.strip_suffix("\tHEAD"));
        // A bare repository's HEAD often names a branch that was never pushed.
        if ["main", "master"]
            .into_iter()
            .chain(default)
            .any(|name| name.eq_ignore_ascii_case(branch))
        {
            let message = format!("not pushed: {branch} is the name of a default branch");
            let hint = "commit the task to another branch";
            return Err(Fault::new(FaultCode::BadRequest, message).hint(hint));
        }
        let found = candidates.iter().map(String::as_str).find(|name| *name != branch && has(name));
        let fallback = || default.or(["main", "master"].into_iter().find(|name| has(name)));
        let Some(base) =
            found.or_else(|| fallback().filter(|_| !matches!(base, BaseChoice::Named(_))))
        else {
            let wanted = candidates.first().map_or("to start from", String::as_str);
            let message = format!("not pushed: {} has no branch {wanted}", self.url);
            let hint = "--base names the branch that the work is meant for";
            return Err(Fault::new(FaultCode::BadRequest, message).hint(hint));
        };
        let names = [base].into_iter().chain(has(branch).then_some(branch));
        let tips = shell.run(GitStep::new("fetch_branches").args(names)).await;
        let mut tips =
            ObjectId::parse_all(&tips.map_err(self.explain("cannot fetch"))?)?.into_iter();
        let base =
            RemoteBranch { name: base.into(), tip: tips.next().ok_or_else(parse::bad_reply)? };
        Ok(FetchedBranches { base, tip: tips.next() })
    }

    /// Those of `commits` that are `tip` or its ancestors.
    pub async fn find_ancestors(
        &self,
        tip: &ObjectId,
        commits: impl Iterator<Item = &ObjectId>,
    ) -> Result<HashSet<ObjectId>, Fault> {
        let found = self.shell.run(GitStep::new("find_ancestors").arg(tip).input(commits));
        Ok(ObjectId::parse_all(&found.await?)?.into_iter().collect())
    }

    /// The commits that the pushed branch has beyond its base, and those of which they are copies.
    pub async fn list_unmerged(
        &self,
        fetched: &FetchedBranches,
    ) -> Result<HashSet<ObjectId>, Fault> {
        let Some(tip) = &fetched.tip else { return Ok(HashSet::new()) };
        let listed = self.shell.run(GitStep::new("list_unmerged").args([tip, &fetched.base.tip]));
        let listed = listed.await?;
        let words = listed.split(u8::is_ascii_whitespace);
        Ok(words.filter_map(|word| ObjectId::parse(word).ok()).collect())
    }

    /// Sends the pack's LFS content, and then moves the branch forward to the commit.
    pub async fn push(
        &self,
        branch: &str,
        commit: &ObjectId,
        base: &ObjectId,
        pack: &StoredPack,
    ) -> Result<(), Fault> {
        if pack.lfs_pointers().len() > 0 {
            let uploaded =
                self.shell.run(GitStep::new("upload_lfs").arg(base).args(pack.lfs_pointers()));
            uploaded.await.map_err(self.explain("cannot send the LFS content to"))?;
        }
        let pushed = self.shell.run(GitStep::new("push_branch").arg(commit).arg(branch)).await;
        pushed.map(drop).map_err(with_context(&format!("cannot push {branch} to {}", self.url)))
    }

    /// Keeps other tasks and commands from setting up the repository or fetching into it.
    async fn lock(&self) -> Result<File, Fault> {
        let path = self.folder.join("lock");
        let file = File::create(&path).map_err(|error| Fault::storage(&path, error))?;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(file),
                Err(TryLockError::WouldBlock) => {
                    tokio::time::sleep(Duration::from_millis(50)).await
                }
                Err(TryLockError::Error(error)) => return Err(Fault::storage(&path, error)),
            }
        }
    }

    fn explain(&self, failure: &str) -> impl Fn(Fault) -> Fault {
        let what = format!("{failure} {}", self.url);
        move |fault| {
            with_context(&what)(fault).hint(
                "git on this machine must reach it without a prompt, as with an SSH agent or \
                 `gh auth setup-git`; --remote names another URL",
            )
        }
    }
}
