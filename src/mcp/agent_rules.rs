//! The block of an `AGENTS.md` that tells agents to look for overlap before they edit.

use std::io::{self, ErrorKind};
use std::path::Path;

use crate::atomic;
use crate::protocol::{Fault, FaultCode};

const BEGIN: &str = "<!-- codex-fleet:begin -->";
const END: &str = "<!-- codex-fleet:end -->";

const RULES: &str = "
<!-- `codex-fleet mcp install --agent-rules` rewrites this block. -->
## Other agents share this repository

If you have codex-fleet's tools:

- Before you edit files or give out work, call `fleet_overlap` with those files.
- If a change there has a `task`, put your question to it with `codex_job_ask`. Otherwise tell the user.
  Never undo or overwrite work that is not yours.
- When you start a job, name in `files` what it will edit, and give a `verify` command that tests it.
- Wait for a job with a long `waitSeconds`. If it goes astray, read `codex_job_log` and use
  `codex_job_steer`. Steer or cancel only your own jobs, unless the user asks.
";

/// Adds the block to the file, or renews it, and returns whether the file lacked it as it is now.
pub fn install(path: &Path, is_dry_run: bool) -> Result<bool, Fault> {
    let unusable = |error: io::Error| Fault::storage(path, error);
    let _lock = (!is_dry_run).then(|| atomic::lock(path)).transpose().map_err(unusable)?;
    let old = match std::fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
        read => read.map_err(unusable)?,
    };
    let new = with_block(&old).ok_or_else(|| {
        let message = format!("{} must have one {BEGIN} and then one {END}", path.display());
        Fault::new(FaultCode::BadRequest, message)
            .hint("remove the rest of the block, and try again")
    })?;
    if new != old && !is_dry_run {
        atomic::replace(path, new.as_bytes()).map_err(unusable)?;
    }
    Ok(new != old)
}

/// `None` if the markers do not pair, since the user's own text might then be replaced.
fn with_block(text: &str) -> Option<String> {
    let newline = if text.contains("\r\n") { "\r\n" } else { "\n" };
    let block = format!("{BEGIN}{RULES}{END}").replace('\n', newline);
    match (text.matches(BEGIN).count(), text.matches(END).count()) {
        (0, 0) if text.is_empty() => Some(block + newline),
        (0, 0) => {
            let gap = newline.repeat(if text.ends_with('\n') { 1 } else { 2 });
            Some(format!("{text}{gap}{block}{newline}"))
        }
        (1, 1) => {
            let (before, rest) = text.split_once(BEGIN)?;
            Some(format!("{before}{block}{}", rest.split_once(END)?.1))
        }
        _ => None,
    }
}
