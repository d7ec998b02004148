//! Runs `overlap.sh` on a host, and returns the uncommitted and unpushed changes of the workspace's
//! checkout and of each job's worktree. `fleet::overlap` compares them across hosts.

use std::collections::{HashMap, HashSet};

use crate::protocol::{Fault, FaultCode};
use crate::session::{HostConnection, ShellScript, minify_shell};
use crate::workspace::{git_functions, worktrees_folder};

/// The first 64 bits of a commit's hash.
pub type CommitPrefix = u64;

pub struct CheckoutChanges {
    pub is_worktree: bool,
    pub top: String,
    /// The workspace's path inside the checkout: empty, or with a leading `/`.
    pub prefix: String,
    /// The inode of its `.git`. Machines that were started from one image have the same one.
    pub inode: String,
    pub head: Option<CommitPrefix>,
    /// The first commit; in a shallow clone, the earliest that it has.
    pub root: Option<CommitPrefix>,
    /// `host/path`, however the URL is spelled.
    pub origin: Option<String>,
    /// Whether it has a remote-tracking ref, without which no commit is known to be pushed.
    pub has_remote: bool,
    /// The latest commits.
    pub history: HashSet<CommitPrefix>,
    /// Each path, with a stamp that differs from that of any other copy of the file.
    pub uncommitted: Vec<(String, String)>,
    /// Each unpushed commit and the paths that it changes, the latest first.
    pub unpushed: Vec<(CommitPrefix, Vec<String>)>,
}

const MAX_COMMITS: usize = 1000;
const OUTPUT_LIMIT: usize = 64 << 20;
const NO_CHECKOUT: i32 = 3;

pub async fn list_changes(connection: &HostConnection) -> Result<Vec<CheckoutChanges>, Fault> {
    let script = minify_shell(include_str!("overlap.sh"));
    let script = format!("{}{}set -- {MAX_COMMITS}\n{script}", worktrees_folder(), git_functions());
    let output =
        connection.run(ShellScript::raw_shell(script).at_once().limit(OUTPUT_LIMIT)).await?;
    let output = if output.code == NO_CHECKOUT {
        let message = format!("{} is not in a git repository", output.facts.cwd);
        output.checked(FaultCode::NotARepository, &message)?
    } else {
        output.checked(FaultCode::GitFailed, "cannot tell what is being changed")?
    };
    let text = output.text();
    let mut fields = text.split_terminator('\0').peekable();
    let mut checkouts = Vec::new();
    let bad_reply =
        || Fault::new(FaultCode::BadReply, "the host's list of changes is not understood");
    while fields.peek().is_some() {
        checkouts.push(parse_checkout(&mut fields).ok_or_else(bad_reply)?);
    }
    Ok(checkouts)
}

fn parse_checkout<'a>(fields: &mut impl Iterator<Item = &'a str>) -> Option<CheckoutChanges> {
    let header: Vec<_> = fields.take(9).collect();
    let [kind, top, prefix, inode, root, url, remote, history, stamps] = header[..] else {
        return None;
    };
    let stamps = stamps.lines().filter_map(|line| line.split_once(" ./"));
    let stamps: HashMap<_, _> = stamps.map(|(stamp, path)| (path, stamp)).collect();
    let mut uncommitted = Vec::new();
    for entry in fields.take_while(|entry| !entry.is_empty()) {
        let path = entry.get(3..)?;
        let stamp = stamps.get(path).copied().unwrap_or_default();
        uncommitted.push((path.to_owned(), stamp.to_owned()));
    }
    let mut unpushed = Vec::<(CommitPrefix, Vec<String>)>::new();
    loop {
        match fields.next()? {
            "" => break,
            status if status.len() == 1 => unpushed.last_mut()?.1.push(fields.next()?.to_owned()),
            hash => unpushed.push((commit(hash)?, Vec::new())),
        }
    }
    Some(CheckoutChanges {
        is_worktree: kind == "worktree",
        top: top.to_owned(),
        prefix: prefix.to_owned(),
        inode: inode.to_owned(),
        head: commit(history),
        root: commit(root),
        origin: origin(url),
        has_remote: !remote.is_empty(),
        history: history.lines().filter_map(commit).collect(),
        uncommitted,
        unpushed,
    })
}

fn commit(hash: &str) -> Option<CommitPrefix> {
    CommitPrefix::from_str_radix(hash.get(..16)?, 16).ok()
}

/// Normalizes a remote's URL to `host/path`. `None` for a local path, which differs by machine.
fn origin(url: &str) -> Option<String> {
    let (authority, path) = match url.split_once("://") {
        Some((_, rest)) => rest.split_once('/')?,
        None => url.split_once(':').filter(|(host, _)| !host.contains('/'))?,
    };
    let host = authority.rsplit('@').next()?;
    let port = host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
    let host = port.map_or(host, |(host, _)| host);
    let path = path.split('?').next()?.trim_matches('/').trim_end_matches(".git");
    (!host.is_empty()).then(|| format!("{host}/{path}").to_lowercase())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remote_is_the_same_however_it_is_spelled() {
        for url in [
            "git@example.com:team/app.git",
            "example.com:/team/app",
            "ssh://git@example.com:2222/team/app.git/",
            "https://me:secret@Example.com/Team/App?token=secret",
        ] {
            assert_eq!(origin(url).as_deref(), Some("example.com/team/app"), "{url}");
        }
        for url in ["", "/srv/app.git", "../a:b", "file:///srv/app.git"] {
            assert_eq!(origin(url), None, "{url}");
        }
    }
}
