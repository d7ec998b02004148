//! A task's git checkout on a host: its worktree, its snapshots and its changes. `git.sh` does the
//! work there, so that it is the same on every kind of host.

mod listing;
mod review;

use std::sync::LazyLock;

pub use self::review::{Branching, Diff, Removal, commit, diff, remove};
use crate::protocol::{Changes, Code, Fault, STATE_PATH, TurnResult, Worktree};
use crate::session::{Folder, Output, Script, Site, minify};
use crate::text::{quote, quote_all};

/// Shell text that sets `worktrees` to the folder that holds the worktrees of this workspace.
pub fn worktrees_folder() -> String {
    format!(
        "worktrees=$(printf %s \"$CODEX_FLEET_WORKSPACE\" | cksum)\n\
         worktrees=\"$HOME/{STATE_PATH}/worktrees/${{worktrees%% *}}\"\n"
    )
}

/// Shell text that defines the functions of `git.sh`, among them a `git` that runs no hook.
pub fn git_functions() -> &'static str {
    static FUNCTIONS: LazyLock<String> = LazyLock::new(|| {
        format!(
            "large={}\n{}",
            quote(&minify(include_str!("large.awk"))),
            minify(include_str!("git.sh"))
        )
    });
    &FUNCTIONS
}

/// The exit statuses of `git.sh` that have a meaning.
const NO_REPOSITORY: i32 = 3;
const NO_RECORD: i32 = 4;
const UNSAVED: i32 = 5;

pub(super) struct WorktreePath {
    pub top: String,
    /// The task's folder within it.
    pub folder: String,
}

/// A checkout whose changes are being watched.
pub(super) struct Checkout {
    place: String,
    folder: Folder,
    base_commit: Option<String>,
    worktree: Option<String>,
    /// Why there is no snapshot from before the turn.
    trouble: Option<Fault>,
    /// Whether this turn has changed anything, once that has been looked at.
    pub is_changed: Option<bool>,
}

#[derive(Clone, Copy)]
pub(super) enum Since {
    /// What is changed from here to the end is not the task's.
    Pause,
    End,
}

/// `None` where the worktree is not wanted after all.
pub(super) async fn add_worktree(
    site: &Site,
    place: &str,
    folder: &Folder,
    wish: &Worktree,
) -> Result<Option<WorktreePath>, Fault> {
    let base = wish.base.as_deref().unwrap_or("HEAD");
    let script = script(place, &["op_worktree", &wish.when.to_string(), base]);
    let script = Script::raw_shell(worktrees_folder() + &script).in_folder(folder.clone());
    let output = checked(site.run(script).await?, "cannot make a worktree")?;
    let text = output.text();
    let mut paths = text.split_terminator('\0').map(str::to_owned);
    Ok(paths.next().zip(paths.next()).map(|(top, folder)| WorktreePath { top, folder }))
}

impl Checkout {
    /// Takes the snapshot from before the turn. `None` outside a repository.
    pub async fn begin(site: &Site, place: &str, folder: Folder) -> Result<Option<Self>, Fault> {
        let output = run(site, place, &folder, &["op_begin"]).await?;
        if output.code == NO_REPOSITORY {
            return Ok(None);
        }
        let field =
            |n| output.text().split('\0').nth(n).filter(|it| !it.is_empty()).map(str::to_owned);
        let (base_commit, worktree) = (field(0), field(1));
        let trouble = checked(output, "cannot take a snapshot of the checkout").err();
        Ok(Some(Self {
            place: place.to_owned(),
            folder,
            base_commit,
            worktree,
            trouble,
            is_changed: None,
        }))
    }

    /// The checkout of a turn that was lost before its changes were taken.
    pub fn resume(place: &str, known: &TurnResult) -> Option<Self> {
        let changes = known.changes.as_ref().filter(|changes| changes.is_unseen())?;
        Some(Self {
            place: place.to_owned(),
            folder: Folder::Path(known.cwd.clone()?),
            base_commit: changes.base_commit.clone(),
            worktree: known.worktree.clone(),
            trouble: None,
            is_changed: None,
        })
    }

    pub fn worktree(&self) -> Option<String> {
        self.worktree.clone()
    }

    pub fn trouble(&self) -> Option<Fault> {
        self.trouble.clone()
    }

    /// What a result says until the changes have been taken.
    pub fn unseen(&self) -> Changes {
        Changes::unseen(self.base_commit.clone())
    }

    /// All that the task has changed, in this turn and its earlier ones.
    pub async fn changes(&mut self, site: &Site, since: Since) -> Result<Changes, Fault> {
        let when = match since {
            Since::Pause => "pause",
            Since::End if self.is_changed.is_some() => "verified",
            Since::End => "end",
        };
        let output = run(site, &self.place, &self.folder, &["op_changes", when]).await?;
        if output.code == NO_RECORD {
            return Ok(self.unseen());
        }
        let output = checked(output, "cannot tell what the turn changed")?;
        let text = output.text();
        let (verdict, listed) = text.split_once('\n').unwrap_or_default();
        self.is_changed.get_or_insert(verdict == "changed");
        Ok(Changes { base_commit: self.base_commit.clone(), ..listing::changes(listed) })
    }
}

async fn run(site: &Site, place: &str, folder: &Folder, call: &[&str]) -> Result<Output, Fault> {
    site.run(Script::raw_shell(script(place, call)).in_folder(folder.clone())).await
}

fn script(place: &str, call: &[&str]) -> String {
    let place = quote(&crate::protocol::digest(&[place]));
    format!("place=\"$HOME/{STATE_PATH}/tasks/\"{place}\n{}{}", git_functions(), quote_all(call))
}

fn checked(output: Output, what: &str) -> Result<Output, Fault> {
    match output.code {
        NO_REPOSITORY => {
            let message = format!("{what}: {} is not in a git repository", output.facts.cwd);
            output.checked(Code::NotARepository, &message)
        }
        NO_RECORD => output.checked(Code::NotFound, what),
        _ => output.checked(Code::GitFailed, what),
    }
}
