//! Merges a task's patch into a checkout.

use bytes::Bytes;

use crate::protocol::{Code, Fault};
use crate::session::{Script, Site, minify};

/// Either nothing changes, or all of the patch goes in, with conflict markers around what clashes.
pub async fn apply(site: &Site, patch: Bytes) -> Result<(), Fault> {
    let output = site.run(Script::raw_shell(minify(include_str!("apply.sh"))).input(patch)).await?;
    match output.code {
        2 => Err(Fault::new(Code::Conflict, "applied, with conflicts in:")
            .quoting(&output.text())
            .hint("both versions are in each file, between markers; a binary file has kept yours")),
        3 => {
            let message =
                format!("{}, on this machine, is not in a git repository", output.facts.cwd);
            output.checked(Code::NotARepository, &message).map(drop)
        }
        _ => {
            let hint = "fetch the task's base commit; or save the patch with \
                        `codex-fleet job diff --raw`";
            let message = "the patch does not apply here, and nothing was changed";
            output.checked(Code::GitFailed, message).map(drop).map_err(|fault| fault.hint(hint))
        }
    }
}
