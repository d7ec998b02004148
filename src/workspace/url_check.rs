//! Decides whether git on this machine may be given a remote's URL that a host has named.

use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;

use regex::Regex;

use super::git_shell::{GitShell, GitStep};
use super::parse;
use crate::protocol::{Fault, FaultCode, RepositoryUrl};
use crate::text::one_line;

/// Who has named a remote.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RemoteOrigin {
    User,
    Host,
}

/// A host may name a server, or a folder that it shares with this machine. It may not name one of
/// git's remote helpers, which can run any command, nor any other folder here, whose hooks would run.
pub(super) async fn check(
    host: &GitShell,
    url: &RepositoryUrl,
    origin: RemoteOrigin,
) -> Result<(), Fault> {
    if origin == RemoteOrigin::User || names_a_server(url.as_str()) {
        return Ok(());
    }
    let path = url.as_str().strip_prefix("file://").unwrap_or(url.as_str());
    let is_plain = path.starts_with('/') && !(path.contains('%') && path != url.as_str());
    if is_plain && let Ok(here) = std::fs::metadata(path) {
        let there = host.run(GitStep::new("ls").args(["-diL", path])).await.unwrap_or_default();
        if parse::text(&there).split_whitespace().next() == Some(&here.ino().to_string()) {
            return Ok(());
        }
    }
    let reason = "is neither a server's URL nor a folder that this machine shares";
    let message =
        format!("not pushed: the host's remote, {}, {reason}", one_line(url.as_str(), 200));
    Err(Fault::new(FaultCode::BadRequest, message).hint("--remote names where to push"))
}

fn names_a_server(url: &str) -> bool {
    static FORMS: LazyLock<Regex> = LazyLock::new(|| {
        let server = r"(\w[\w.+-]*@)?(\w[\w.-]*|\[[0-9a-fA-F:.]+\])";
        let path = r"[\w.~%+@-]*(/[\w.~%+@-]*)*";
        let forms = format!(r"(https?|ssh|git)://{server}(:\d+)?/|{server}:/?[\w.~]");
        Regex::new(&format!("(?-u)^({forms}){path}$")).expect("the pattern is valid")
    });
    FORMS.is_match(url)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_plain_urls_name_a_server() {
        for (url, is_server) in [
            ("https://github.com/a/b.git", true),
            ("ssh://git@[::1]:2222/~a/b", true),
            ("git@github-work:a/b.git", true),
            ("server:/srv/git/b.git", true),
            ("https://dev.azure.com/org/My%20Project/_git/b", true),
            ("ext::sh -c date", false),
            ("fd::3", false),
            ("helper://server/b", false),
            ("file:///srv/git/b.git", false),
            ("--upload-pack=date:b", false),
            ("ssh://-oProxyCommand=date/b", false),
            ("server:-option", false),
            ("https://server/b\nother", false),
            ("../origin", false),
        ] {
            assert_eq!(names_a_server(url), is_server, "{url}");
        }
    }
}
