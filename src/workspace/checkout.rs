//! Finds the git checkout that a folder on the host is in, or the reason why there is none.

use super::change::ObjectId;
use super::git_shell::{GitShell, GitStep, git_fault};
use super::parse;
use crate::protocol::Fault;
use crate::protocol::FaultCode::{FolderMissing, NotARepository};

pub(super) struct GitCheckout {
    pub top: String,
    /// The folder's path below `top`: empty, or with a leading `/`.
    pub prefix: String,
    /// `None` before the repository's first commit.
    pub head: Option<ObjectId>,
}

pub(super) enum FolderKind {
    Found(GitCheckout),
    /// The folder is in a repository that git will not open. The fault has git's reason.
    Refused(Fault),
    NoRepository,
    MissingFolder,
}

impl FolderKind {
    /// The checkout, or a fault that says why `folder` has none.
    pub fn require(&self, folder: &str) -> Result<&GitCheckout, Fault> {
        let (code, message) = match self {
            Self::Found(checkout) => return Ok(checkout),
            Self::Refused(fault) => return Err(fault.clone()),
            Self::NoRepository => (NotARepository, format!("{folder} is not in a git repository")),
            Self::MissingFolder => (FolderMissing, format!("the folder {folder} is gone")),
        };
        Err(Fault::new(code, message))
    }
}

/// Finds the checkout of `folder`. The shell's later steps run at its top.
pub(super) fn enter<'a>(
    shell: &'a GitShell,
    folder: &str,
) -> impl Future<Output = Result<FolderKind, Fault>> + use<'a> {
    let located = shell.run(GitStep::new("locate").arg(folder));
    async move {
        let located = located.await?;
        let fields: Vec<_> = parse::fields(&located).collect();
        match fields[..] {
            [b"checkout", top, prefix, git_dir, common_dir, index, objects, head] => {
                shell.set("top", top);
                shell.set("git_dir", git_dir);
                shell.set("common_dir", common_dir);
                shell.set("index", index);
                shell.set("objects", objects);
                shell.load("cd \"$top\" || exit");
                let head = ObjectId::parse_optional(head)?;
                let checkout =
                    GitCheckout { top: parse::text(top), prefix: parse::text(prefix), head };
                Ok(FolderKind::Found(checkout))
            }
            [b"refused", reason, top] => {
                shell.set("top", top);
                shell.set("git_dir", [top, b"/.git"].concat());
                let message = format!("git refuses the checkout at {}", parse::text(top));
                Ok(FolderKind::Refused(git_fault(message).quoting(&parse::text(reason))))
            }
            [b"none", _] => Ok(FolderKind::NoRepository),
            [b"missing"] => Ok(FolderKind::MissingFolder),
            _ => Err(parse::bad_reply()),
        }
    }
}
