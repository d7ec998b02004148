//! Finds files that are being changed in more than one checkout of a repository. It receives each
//! host's checkouts, groups them by repository, and returns each host's share of the changes.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;
use std::path::Path;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::FleetReport;
use crate::inventory::HostName;
use crate::ops::overlap::{CheckoutChanges, CommitPrefix};
use crate::protocol::{Fault, FaultCode, JobId};

/// One host's changes to the files that are reported.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HostOverlap {
    pub changes: Vec<OverlapChange>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OverlapChange {
    pub repository: String,
    /// From the top of the repository.
    pub path: String,
    /// Numbers one file's distinct changes from 1. Hosts with the same change share a number.
    pub place: usize,
    pub state: OverlapState,
    /// The path of a job's worktree.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub worktree: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<OverlapTask>,
}

/// The task that has made a change, or means to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OverlapTask {
    pub job: JobId,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<String>,
    pub title: String,
}

impl fmt::Display for OverlapTask {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let task = self.task.as_ref().map(|task| format!(", task {task}")).unwrap_or_default();
        write!(formatter, "{}{task} ({})", self.job, crate::text::one_line(&self.title, 40))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum OverlapState {
    Uncommitted,
    Unpushed,
    /// A live task has named the path with `--files`.
    Planned,
}

/// One file, with every distinct change to it.
#[derive(Clone, Debug, Serialize)]
pub struct OverlapFile {
    pub repository: String,
    pub path: String,
    pub places: Vec<OverlapPlace>,
}

#[derive(Clone, Debug, Serialize)]
pub struct OverlapPlace {
    /// More than one if the hosts share the checkout or have the same commit.
    pub hosts: Vec<HostName>,
    pub state: OverlapState,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub worktree: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<OverlapTask>,
}

impl super::HostResult for HostOverlap {}

/// Every change on every host, each marked by whether it is to be reported.
pub(super) struct FleetChanges {
    /// If there are any, the changes under these paths are reported, and otherwise those that overlap.
    named: Vec<String>,
    found: Vec<FoundChange>,
    /// The repository of each host's workspace, by the host's index.
    workspaces: HashMap<usize, String>,
}

struct FoundChange {
    host: usize,
    change: OverlapChange,
    is_reported: bool,
}

impl FleetChanges {
    /// `checkouts` has those of each host, and `named` has passed [`repository_path`].
    pub fn compare(checkouts: &[Vec<CheckoutChanges>], named: Vec<String>) -> Self {
        let mut all = Vec::new();
        for (host, checkouts) in checkouts.iter().enumerate() {
            all.extend(checkouts.iter().map(|checkout| (host, checkout)));
        }
        let mut changes = Self { named, found: Vec::new(), workspaces: HashMap::new() };
        for (repository, members) in repositories(&all) {
            let workspaces = members.iter().filter(|(_, checkout)| !checkout.is_worktree);
            changes.workspaces.extend(workspaces.map(|(host, _)| (*host, repository.clone())));
            add_changes(&repository, &members, &changes.named, &mut changes.found);
        }
        changes
    }

    /// Each change, with the index of its host.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (usize, &mut OverlapChange)> {
        self.found.iter_mut().map(|found| (found.host, &mut found.change))
    }

    /// Adds that a task means to edit `path`. `source` describes its code, if that is not the workspace's.
    pub fn add_plan(&mut self, host: usize, task: OverlapTask, source: Option<&str>, path: &str) {
        let task = Some(task);
        let is_own = |found: &FoundChange| found.host == host && found.change.task == task;
        let edited = self.found.iter().find(|found| is_own(found));
        let edited = edited.map(|found| &*found.change.repository);
        let repository = edited.or(source).or(self.workspaces.get(&host).map(String::as_str));
        let repository = repository.unwrap_or_default().to_owned();
        let mut is_reported = self.named.iter().any(|named| paths_meet(named, path));
        let mut place = 1;
        for found in self.found.iter_mut().filter(|found| found.change.repository == repository) {
            if found.change.path == path {
                place = place.max(found.change.place + 1);
            }
            if self.named.is_empty() && !is_own(found) && paths_meet(&found.change.path, path) {
                found.is_reported = true;
                is_reported = true;
            }
        }
        let state = OverlapState::Planned;
        let change =
            OverlapChange { repository, path: path.to_owned(), place, state, worktree: None, task };
        self.found.push(FoundChange { host, change, is_reported });
    }

    pub fn by_host(self, host_count: usize) -> Vec<HostOverlap> {
        let mut results = vec![HostOverlap::default(); host_count];
        for found in self.found.into_iter().filter(|found| found.is_reported) {
            results[found.host].changes.push(found.change);
        }
        results
    }
}

/// Regroups a report of [`JobManager::overlap`](super::job::JobManager::overlap) by repository and path.
pub fn files_in_report(report: &FleetReport<HostOverlap>) -> Vec<OverlapFile> {
    let mut files = BTreeMap::<_, BTreeMap<usize, OverlapPlace>>::new();
    for entry in &report.entries {
        let HostOverlap { changes } = entry.result().cloned().unwrap_or_default();
        for OverlapChange { repository, path, place, state, worktree, task } in changes {
            let place = files.entry((repository, path)).or_default().entry(place);
            let hosts = &mut place
                .or_insert(OverlapPlace { hosts: Vec::new(), state, worktree, task })
                .hosts;
            if hosts.last() != Some(&entry.subject.host) {
                hosts.push(entry.subject.host.clone());
            }
        }
    }
    let files = files.into_iter().map(|(key, places)| (key, places.into_values().collect()));
    files.map(|((repository, path), places)| OverlapFile { repository, path, places }).collect()
}

/// A checkout, and the index of its host.
type HostCheckout<'a> = (usize, &'a CheckoutChanges);

/// Identifies a change, so that two hosts which see the same one count it once.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum EditIdentity<'a> {
    Uncommitted { inode: &'a str, stamp: &'a str },
    Unpushed(CommitPrefix),
}

/// Groups checkouts by repository, with union-find. Two belong together if they have the same
/// origin, or if one has the other's first commit.
fn repositories<'a>(all: &[HostCheckout<'a>]) -> IndexMap<String, Vec<HostCheckout<'a>>> {
    fn find_root(parents: &mut [usize], mut index: usize) -> usize {
        while parents[index] != index {
            parents[index] = parents[parents[index]];
            index = parents[index];
        }
        index
    }
    let checkouts = || all.iter().map(|(_, checkout)| *checkout).zip(0..);
    let roots: HashMap<_, _> =
        checkouts().filter_map(|(checkout, index)| Some((checkout.root?, index))).collect();
    let origins: HashMap<_, _> = checkouts()
        .filter_map(|(checkout, index)| Some((checkout.origin.as_ref()?, index)))
        .collect();
    let mut parents: Vec<_> = (0..all.len()).collect();
    for (checkout, index) in checkouts() {
        let by_root =
            checkout.history.iter().chain(&checkout.root).filter_map(|commit| roots.get(commit));
        for other in by_root.chain(checkout.origin.iter().map(|origin| &origins[origin])) {
            let joined = find_root(&mut parents, index);
            parents[joined] = find_root(&mut parents, *other);
        }
    }
    let mut groups = IndexMap::<_, Vec<HostCheckout>>::new();
    for (index, member) in all.iter().enumerate() {
        groups.entry(find_root(&mut parents, index)).or_default().push(*member);
    }
    let mut named = IndexMap::new();
    for members in groups.into_values() {
        let folder = || members[0].1.top.rsplit('/').next().unwrap_or_default().to_owned();
        let mut name =
            members.iter().find_map(|(_, checkout)| checkout.origin.clone()).unwrap_or_else(folder);
        while named.contains_key(&name) {
            name = format!("{name} ({})", named.len() + 1);
        }
        named.insert(name, members);
    }
    named
}

fn add_changes<'a>(
    repository: &str,
    members: &[HostCheckout<'a>],
    named: &[String],
    found: &mut Vec<FoundChange>,
) {
    let prefixes: HashSet<_> =
        members.iter().map(|(_, checkout)| &*checkout.prefix).chain([""]).collect();
    let within = |prefix: &'a str| {
        named.iter().map(move |path| match path.as_str() {
            "." => prefix.to_owned(),
            path => format!("{prefix}/{path}"),
        })
    };
    let wanted: HashSet<_> = prefixes.into_iter().flat_map(within).collect();

    let mut files = BTreeMap::<_, IndexMap<_, Vec<HostCheckout>>>::new();
    for &(host, checkout) in members {
        for (path, edit) in latest_edit_by_file(checkout, members) {
            files.entry(path).or_default().entry(edit).or_default().push((host, checkout));
        }
    }
    for (path, places) in files {
        let is_reported =
            if named.is_empty() { edits_diverge(&places) } else { is_under_any(path, &wanted) };
        for ((edit, members), place) in places.into_iter().zip(1..) {
            let state = match edit {
                EditIdentity::Uncommitted { .. } => OverlapState::Uncommitted,
                EditIdentity::Unpushed(_) => OverlapState::Unpushed,
            };
            for (host, checkout) in members {
                let repository = repository.to_owned();
                let worktree = checkout.is_worktree.then(|| checkout.top.clone());
                let change = OverlapChange {
                    repository,
                    path: path.into(),
                    place,
                    state,
                    worktree,
                    task: None,
                };
                found.push(FoundChange { host, change, is_reported });
            }
        }
    }
}

fn latest_edit_by_file<'a>(
    checkout: &'a CheckoutChanges,
    members: &[HostCheckout],
) -> HashMap<&'a str, EditIdentity<'a>> {
    let mut unpushed = &checkout.unpushed[..];
    // Without a remote, a commit counts as pushed once another clone has it.
    if !checkout.has_remote && !checkout.is_worktree {
        let is_other = |other: &&CheckoutChanges| {
            !other.is_worktree && (&other.inode, other.head) != (&checkout.inode, checkout.head)
        };
        let others: Vec<_> = members.iter().map(|(_, other)| *other).filter(is_other).collect();
        let is_shared = |commit| others.iter().any(|other| other.history.contains(commit));
        let own = unpushed.iter().position(|(commit, _)| is_shared(commit));
        unpushed = &unpushed[..own.unwrap_or(0)];
    }
    let mut edits = HashMap::new();
    for (commit, paths) in unpushed.iter().rev() {
        edits.extend(paths.iter().map(|path| (&**path, EditIdentity::Unpushed(*commit))));
    }
    for (path, stamp) in &checkout.uncommitted {
        edits.insert(path, EditIdentity::Uncommitted { inode: &checkout.inode, stamp });
    }
    edits
}

/// Whether two edits conflict. A commit does not conflict with an edit that is based on it.
fn edits_diverge(places: &IndexMap<EditIdentity, Vec<HostCheckout>>) -> bool {
    let is_built_on = |edit: &EditIdentity| {
        let EditIdentity::Unpushed(commit) = edit else { return false };
        let mut others = places.iter().filter(|(other, _)| *other != edit);
        others.any(|(_, members)| members[0].1.history.contains(commit))
    };
    places.keys().filter(|edit| !is_built_on(edit)).nth(1).is_some()
}

fn is_under_any(path: &str, wanted: &HashSet<String>) -> bool {
    let path = format!("/{path}/");
    path.match_indices('/').any(|(end, _)| wanted.contains(&path[..end]))
}

/// Whether the paths are the same, or one is a folder above the other.
fn paths_meet(left: &str, right: &str) -> bool {
    let is_within = |inner: &str, outer: &str| outer == "." || Path::new(inner).starts_with(outer);
    is_within(left, right) || is_within(right, left)
}

/// Turns `./a//b/` into `a/b`. The top of the repository is `.`.
pub fn repository_path(path: &str) -> Result<String, Fault> {
    if path.is_empty() || path.starts_with('/') || path.split('/').any(|part| part == "..") {
        let message = format!("{path:?} is not a path in a repository");
        let hint = "write it from the top of the repository, as in src/main.rs";
        return Err(Fault::new(FaultCode::BadRequest, message).hint(hint));
    }
    let parts: Vec<_> = path.split('/').filter(|part| !["", "."].contains(part)).collect();
    Ok(if parts.is_empty() { ".".to_owned() } else { parts.join("/") })
}
