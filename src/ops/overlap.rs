//! What is being changed on a host: in the workspace's checkout, and in our worktrees.

use std::collections::{HashMap, HashSet};

use crate::protocol::{Code, Fault};
use crate::session::{Script, Site, minify};
use crate::workspace::{git_functions, worktrees_folder};

/// The start of a commit's hash.
pub type Commit = u64;

pub struct Checkout {
    pub is_worktree: bool,
    pub top: String,
    /// The workspace within it: empty, or with a leading `/`.
    pub prefix: String,
    /// That of its `.git`. Machines that were started from one image have the same.
    pub inode: String,
    pub head: Option<Commit>,
    /// The first commit; in a shallow clone, the earliest that it has.
    pub root: Option<Commit>,
    /// `host/path`, however the URL is spelled.
    pub origin: Option<String>,
    /// Whether it knows of any commit as pushed.
    pub has_remote: bool,
    /// The latest commits.
    pub history: HashSet<Commit>,
    /// Each path, with a stamp that differs from that of any other copy of the file.
    pub uncommitted: Vec<(String, String)>,
    /// The latest first.
    pub unpushed: Vec<(Commit, Vec<String>)>,
}

/// How many commits back we look.
const DEPTH: usize = 1000;
const OUTPUT_LIMIT: usize = 64 << 20;
const NO_CHECKOUT: i32 = 3;

pub async fn checkouts(site: &Site) -> Result<Vec<Checkout>, Fault> {
    let script = minify(include_str!("overlap.sh"));
    let script = format!("{}{}set -- {DEPTH}\n{script}", worktrees_folder(), git_functions());
    let output = site.run(Script::raw_shell(script).limit(OUTPUT_LIMIT)).await?;
    let output = if output.code == NO_CHECKOUT {
        let message = format!("{} is not in a git repository", output.facts.cwd);
        output.checked(Code::NotARepository, &message)?
    } else {
        output.checked(Code::GitFailed, "cannot tell what is being changed")?
    };
    let text = output.text();
    let (mut fields, mut checkouts) = (text.split_terminator('\0').peekable(), Vec::new());
    let garbled = || Fault::new(Code::BadReply, "the host's list of changes is not understood");
    while fields.peek().is_some() {
        checkouts.push(parse(&mut fields).ok_or_else(garbled)?);
    }
    Ok(checkouts)
}

fn parse<'a>(fields: &mut impl Iterator<Item = &'a str>) -> Option<Checkout> {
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
    let mut unpushed = Vec::<(Commit, Vec<String>)>::new();
    loop {
        match fields.next()? {
            "" => break,
            status if status.len() == 1 => unpushed.last_mut()?.1.push(fields.next()?.to_owned()),
            hash => unpushed.push((commit(hash)?, Vec::new())),
        }
    }
    Some(Checkout {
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

fn commit(hash: &str) -> Option<Commit> {
    Commit::from_str_radix(hash.get(..16)?, 16).ok()
}

/// `None` for a path, which means another thing on each machine.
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
