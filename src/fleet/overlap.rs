//! Files that are being changed in more than one place, among hosts that have the same repository.

use std::collections::{BTreeMap, HashMap, HashSet};

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::{CALL_TIMEOUT, Fleet, Report};
use crate::inventory::{Host, HostName};
use crate::ops::overlap::{Checkout, Commit, checkouts};
use crate::protocol::{Code, Fault};

/// A host's result: its own part in each file that is reported.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HostOverlap {
    pub changes: Vec<Change>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    pub repository: String,
    /// From the top of the repository.
    pub path: String,
    /// Counts from 1 for each file. Hosts that have one and the same change have the same number.
    pub place: usize,
    pub state: State,
    /// The path of a job's worktree.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub worktree: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Uncommitted,
    Unpushed,
}

/// One file, with all that the hosts say of it.
#[derive(Clone, Debug, Serialize)]
pub struct File {
    pub repository: String,
    pub path: String,
    pub places: Vec<Place>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Place {
    /// Several, if they share the checkout or have the same commit.
    pub hosts: Vec<HostName>,
    pub state: State,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub worktree: Option<String>,
}

impl super::HostResult for HostOverlap {}

impl Fleet {
    /// The files that overlap; or, if files or folders are `named`, every change to those. Each
    /// result is a [`HostOverlap`], and [`files`] puts them together.
    pub async fn overlap(
        &self,
        hosts: &[Host],
        named: &[String],
    ) -> Result<Report<HostOverlap>, Fault> {
        let named = named.iter().map(|path| tidy(path)).collect::<Result<Vec<_>, _>>()?;
        let (report, found) = self
            .gather(hosts, CALL_TIMEOUT, |visit| async move { checkouts(&visit.site).await })
            .await;
        let by_host = found.iter().enumerate();
        let all: Vec<_> =
            by_host.flat_map(|(host, it)| it.iter().flatten().map(move |it| (host, it))).collect();
        let mut results = vec![HostOverlap::default(); hosts.len()];
        for (repository, members) in repositories(&all) {
            compare(&repository, &members, &named, &mut results);
        }
        Ok(self.conclude(report, results).await)
    }
}

/// A report of [`Fleet::overlap`] by repository and path.
pub fn files(report: &Report<HostOverlap>) -> Vec<File> {
    let mut files = BTreeMap::<_, BTreeMap<usize, Place>>::new();
    for entry in &report.entries {
        let HostOverlap { changes } = entry.result().cloned().unwrap_or_default();
        for Change { repository, path, place, state, worktree } in changes {
            let place = files.entry((repository, path)).or_default().entry(place);
            let hosts = &mut place.or_insert(Place { hosts: Vec::new(), state, worktree }).hosts;
            if hosts.last() != Some(&entry.subject.host) {
                hosts.push(entry.subject.host.clone());
            }
        }
    }
    let file = |((repository, path), places): (_, BTreeMap<_, _>)| File {
        repository,
        path,
        places: places.into_values().collect(),
    };
    files.into_iter().map(file).collect()
}

impl std::fmt::Display for State {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// A checkout, and the index of its host.
type Member<'a> = (usize, &'a Checkout);

/// What makes a change one and the same, wherever it is seen from.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Edit<'a> {
    Uncommitted { inode: &'a str, stamp: &'a str },
    Unpushed(Commit),
}

/// Checkouts are of one repository if they have the same origin, or one has the other's first commit.
fn repositories<'a>(all: &[Member<'a>]) -> IndexMap<String, Vec<Member<'a>>> {
    fn leader(leaders: &mut [usize], mut index: usize) -> usize {
        while leaders[index] != index {
            leaders[index] = leaders[leaders[index]];
            index = leaders[index];
        }
        index
    }
    let checkouts = || all.iter().map(|(_, it)| *it).zip(0..);
    let roots: HashMap<_, _> = checkouts().filter_map(|(it, at)| Some((it.root?, at))).collect();
    let origins: HashMap<_, _> =
        checkouts().filter_map(|(it, at)| Some((it.origin.as_ref()?, at))).collect();
    let mut leaders: Vec<_> = (0..all.len()).collect();
    for (it, index) in checkouts() {
        let by_root = it.history.iter().chain(&it.root).filter_map(|commit| roots.get(commit));
        for other in by_root.chain(it.origin.iter().map(|origin| &origins[origin])) {
            let joined = leader(&mut leaders, index);
            leaders[joined] = leader(&mut leaders, *other);
        }
    }
    let mut groups = IndexMap::<_, Vec<Member>>::new();
    for (index, member) in all.iter().enumerate() {
        groups.entry(leader(&mut leaders, index)).or_default().push(*member);
    }
    let mut named = IndexMap::new();
    for members in groups.into_values() {
        let folder = || members[0].1.top.rsplit('/').next().unwrap_or_default().to_owned();
        let mut name = members.iter().find_map(|(_, it)| it.origin.clone()).unwrap_or_else(folder);
        while named.contains_key(&name) {
            name = format!("{name} ({})", named.len() + 1);
        }
        named.insert(name, members);
    }
    named
}

fn compare(repository: &str, members: &[Member], named: &[String], results: &mut [HostOverlap]) {
    let prefixes: HashSet<_> = members.iter().map(|(_, it)| &*it.prefix).chain([""]).collect();
    let within = |prefix| named.iter().map(move |path| format!("{prefix}{path}"));
    let wanted: HashSet<_> = prefixes.into_iter().flat_map(within).collect();

    let mut files = BTreeMap::<_, IndexMap<_, Vec<Member>>>::new();
    for &(host, checkout) in members {
        for (path, edit) in edits(checkout, members) {
            files.entry(path).or_default().entry(edit).or_default().push((host, checkout));
        }
    }
    for (path, places) in files {
        if !(if named.is_empty() { diverge(&places) } else { is_among(path, &wanted) }) {
            continue;
        }
        for ((edit, members), place) in places.into_iter().zip(1..) {
            for (host, checkout) in members {
                results[host].changes.push(Change {
                    repository: repository.to_owned(),
                    path: path.to_owned(),
                    place,
                    state: match edit {
                        Edit::Uncommitted { .. } => State::Uncommitted,
                        Edit::Unpushed(_) => State::Unpushed,
                    },
                    worktree: checkout.is_worktree.then(|| checkout.top.clone()),
                });
            }
        }
    }
}

/// The latest edit of each file.
fn edits<'a>(checkout: &'a Checkout, members: &[Member]) -> HashMap<&'a str, Edit<'a>> {
    let mut unpushed = &checkout.unpushed[..];
    // With no remote to go by, a commit is as good as pushed once another clone has it.
    if !checkout.has_remote && !checkout.is_worktree {
        let is_other = |it: &&Checkout| {
            !it.is_worktree && (&it.inode, it.head) != (&checkout.inode, checkout.head)
        };
        let others: Vec<_> = members.iter().map(|(_, it)| *it).filter(is_other).collect();
        let is_shared = |commit| others.iter().any(|other| other.history.contains(commit));
        let own = unpushed.iter().position(|(commit, _)| is_shared(commit));
        unpushed = &unpushed[..own.unwrap_or(0)];
    }
    let mut edits = HashMap::new();
    for (commit, paths) in unpushed.iter().rev() {
        edits.extend(paths.iter().map(|path| (&**path, Edit::Unpushed(*commit))));
    }
    for (path, stamp) in &checkout.uncommitted {
        edits.insert(path, Edit::Uncommitted { inode: &checkout.inode, stamp });
    }
    edits
}

/// A commit that another place has built on is not at odds with it.
fn diverge(places: &IndexMap<Edit, Vec<Member>>) -> bool {
    let is_built_on = |edit: &Edit| {
        let Edit::Unpushed(commit) = edit else { return false };
        let mut others = places.iter().filter(|(other, _)| *other != edit);
        others.any(|(_, members)| members[0].1.history.contains(commit))
    };
    places.keys().filter(|edit| !is_built_on(edit)).nth(1).is_some()
}

fn is_among(path: &str, wanted: &HashSet<String>) -> bool {
    let path = format!("/{path}/");
    path.match_indices('/').any(|(end, _)| wanted.contains(&path[..end]))
}

/// `/a/b` for `./a//b/`.
fn tidy(path: &str) -> Result<String, Fault> {
    if path.is_empty() || path.starts_with('/') || path.split('/').any(|part| part == "..") {
        return Err(Fault::new(
            Code::BadRequest,
            format!("{path:?} is not a path in a repository"),
        )
        .hint("write it from the top of the repository or from the workspace, as in src/main.rs"));
    }
    Ok(path.split('/').filter(|part| !["", "."].contains(part)).flat_map(|it| ["/", it]).collect())
}
