//! Finds the edits that Codex refuses outright, or whose patch does not fit. It sends no notification
//! of these: it tells the model, and writes a line to its log.

use super::tracker::TurnTracker;
use crate::protocol::Fault;
use crate::session::{Folder, Script, Site, minify};
use crate::text::quote_all;

/// How Codex begins the error of such an edit.
const SIGNS: [&str; 2] = ["patch rejected: ", "apply_patch verification failed: "];

/// `log` is Codex's stderr, which has even the errors of sub-agents and those that a script caught.
/// codex-toys does not pass it on and `RUST_LOG` can silence it, so the thread's rollout file is read too.
pub(super) async fn count(
    host: &Site,
    log: &str,
    rollout: Option<&str>,
    tracker: &mut TurnTracker,
) -> Result<(), Fault> {
    let mut cause = log
        .lines()
        .filter(|line| line.contains("tools::router"))
        .filter_map(refusal_in)
        .next_back();
    if let (None, Some(rollout), Some(turn_id)) = (&cause, rollout, tracker.turn_id()) {
        let arguments = quote_all([rollout, turn_id, &SIGNS.join("|")]);
        let script = format!("set -- {arguments}\n{}", minify(include_str!("refused_edits.sh")));
        cause = refusal_in(
            host.run(Script::raw_shell(script).in_folder(Folder::Any)).await?.text().trim_end(),
        );
    }
    cause.inspect(|cause| tracker.count_failed_edit(cause));
    Ok(())
}

fn refusal_in(line: &str) -> Option<String> {
    SIGNS.iter().find_map(|sign| line.find(sign)).map(|start| line[start..].to_owned())
}
