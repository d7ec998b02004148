//! Typed steps that read and make git objects. They work in a scratch folder, which borrows the
//! repository's objects and never writes to the repository.

use super::change::{self, ChangeSet, FileMode, FileVersion, GitFilter, ObjectId, VersionMap};
use super::git_shell::{GitShell, GitStep, with_context};
use super::parse;
use super::path::{PathSet, RepoPath};
use crate::protocol::Fault;

pub struct BuiltTree {
    pub id: ObjectId,
    /// How it really differs from the tree that it was built on.
    pub changes: ChangeSet,
}

impl GitShell {
    /// Gives later steps a new scratch folder, and returns its name. It is removed when the shell
    /// exits, unless the task's record names it. `start` is the snapshot to compare with.
    pub fn use_scratch(&self, start: Option<&str>) -> String {
        let name = format!("snapshot.{:016x}", fastrand::u64(..));
        self.remove_at_exit(&name);
        self.load(&format!("scratch=$task/{name}"));
        self.set("start", start.unwrap_or_default());
        self.load("start=${start:+$task/$start}");
        self.start_step(GitStep::new("make_scratch").args(start));
        name
    }

    /// Removes this snapshot folder when the shell exits, unless the task's record names it by then.
    pub fn remove_at_exit(&self, snapshot: &str) {
        self.run_in_shell(&GitStep::new("remove_at_exit").arg(snapshot));
    }

    /// `None` stands for the empty tree.
    pub async fn diff_trees(
        &self,
        old: Option<&ObjectId>,
        new: Option<&ObjectId>,
    ) -> Result<ChangeSet, Fault> {
        if old == new {
            return Ok(ChangeSet::new());
        }
        let step = GitStep::new("diff_trees").args([old, new].map(ObjectId::or_empty));
        parse::raw_diff(&self.run(step).await?)
    }

    pub async fn versions_in(
        &self,
        tree: Option<&ObjectId>,
        paths: &PathSet,
    ) -> Result<VersionMap, Fault> {
        let Some(tree) = tree.filter(|_| !paths.is_empty()) else { return Ok(VersionMap::new()) };
        let listed = self.run(GitStep::new("list_tree").arg(tree).input(paths)).await?;
        parse::versions(parse::fields(&listed))
    }

    /// The versions that git would store for these paths of the working folder, ignored or not.
    pub async fn working_versions(&self, paths: &PathSet) -> Result<VersionMap, Fault> {
        if paths.is_empty() {
            return Ok(VersionMap::new());
        }
        let listed = self.run(GitStep::new("list_working_files").input(paths)).await?;
        let mut fields = parse::fields(&listed);
        let present = fields.by_ref().take_while(|field| !field.is_empty());
        let present: PathSet = present.map(RepoPath::new).collect();
        let mut versions = parse::versions(fields)?;
        // A submodule that has not been filled is at the commit that the index names.
        versions.retain(|path, version| {
            present.contains(path) || (version.mode == FileMode::Submodule && paths.contains(path))
        });
        Ok(versions)
    }

    /// The tree that results from making the changes to `base`.
    pub async fn build_tree(
        &self,
        base: Option<&ObjectId>,
        changes: &ChangeSet,
    ) -> Result<BuiltTree, Fault> {
        let step = GitStep::new("build_and_compare").arg(ObjectId::or_empty(base));
        let printed = self.run(step.input(change::index_entries(changes))).await?;
        let [id, diff] = parse::split(&printed);
        Ok(BuiltTree { id: ObjectId::parse(id)?, changes: parse::raw_diff(diff)? })
    }

    /// Sets each change's filter. This must happen while the checkout still has the attributes that
    /// name the filter.
    pub async fn record_filters(&self, changes: &mut ChangeSet) -> Result<(), Fault> {
        if changes.is_empty() {
            return Ok(());
        }
        let listed = self.run(GitStep::new("list_filters").input(changes.keys())).await?;
        let fields: Vec<_> = parse::fields(&listed).collect();
        let attributes = fields.chunks(3).take_while(|chunk| !chunk[0].is_empty());
        let settings = fields.get(attributes.clone().count() * 3..).unwrap_or_default();
        let is_defined = |name: &[u8]| {
            let prefix = [b"filter.", name, b"."].concat();
            settings.iter().any(|setting| setting.starts_with(&prefix))
        };
        for attribute in attributes {
            let (path, filter) = match *attribute {
                [path, _, b"lfs"] => (path, GitFilter::Lfs),
                [path, _, name] if is_defined(name) => (path, GitFilter::Other),
                _ => continue,
            };
            changes.entry(RepoPath::new(path)).and_modify(|change| change.filter = Some(filter));
        }
        Ok(())
    }

    /// Runs the smudge filter, and returns a version whose blob is the file's content.
    pub async fn smudge(
        &self,
        path: &RepoPath,
        version: &FileVersion,
        filter: GitFilter,
    ) -> Result<FileVersion, Fault> {
        if !version.mode.is_file() {
            return Ok(version.clone());
        }
        let function = if filter == GitFilter::Lfs { "smudge_lfs" } else { "smudge" };
        let smudged = self.run(GitStep::new(function).arg(&version.id).arg(path)).await;
        let what = format!("cannot get the content of {path}");
        Ok(FileVersion { id: ObjectId::parse(&smudged.map_err(with_context(&what))?)?, ..*version })
    }
}
