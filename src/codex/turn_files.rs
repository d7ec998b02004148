//! Finds the facts about a turn that Codex sends no notification about, in its log and on its host:
//! edits that it refused, the automatic reviewer's tokens, and the time at which a limit resets.
//! It receives a connection to the host, and adds what it finds to the turn's [`TurnTracker`].

use jiff::civil::{Date, Time};
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use super::tracker::TurnTracker;
use crate::protocol::{Fault, FaultCode, TokenUsage};
use crate::session::{HostConnection, LaunchFolder, ShellScript, minify_shell};
use crate::text::quote_all;

/// How Codex begins a tool's error when it refuses an edit, and when a patch does not fit.
const EDIT_ERRORS: [&str; 2] = ["patch rejected: ", "apply_patch verification failed: "];

/// How Codex begins a tool's error when `codex-code-mode-host` exists and does not run.
const BROKEN_PROGRAM_ERROR: &str = "gRPC code-mode session opening failed";

/// Finds out whether every edit failed. Call it once Codex has exited.
///
/// `stderr` is that of Codex, if we have it. Unlike the rollout, it has the errors of sub-agents and
/// those that a script caught. `has_changed` is whether the checkout changed, or `None` if unknown.
pub async fn find_failed_edits(
    connection: &HostConnection,
    tracker: &mut TurnTracker,
    stderr: Option<&str>,
    has_changed: Option<bool>,
) -> Result<(), Fault> {
    if !tracker.ran_tools || tracker.edits.has_applied_patch {
        return Ok(());
    }
    let error = last_tool_error(connection, tracker, stderr.unwrap_or_default()).await?;
    match error.as_deref().map(super::quoted) {
        Some(error) if error.starts_with(BROKEN_PROGRAM_ERROR) => {
            tracker.missing_program = Some(error)
        }
        Some(error) => tracker.edits.patch_error = Some(error),
        None => {}
    }
    let cause = tracker.edits.patch_error.as_ref();
    let Some(cause) = cause.filter(|_| tracker.edits.check(has_changed).is_ok()) else {
        return Ok(());
    };
    // Every patch failed, and the agent may have done the same work with commands.
    let since = start_time(tracker).unwrap_or_default().to_string();
    let folder = LaunchFolder::from_workspace(tracker.cwd.as_deref());
    let listing = match run(connection, folder, &["changed_since", &since]).await {
        Err(fault) if matches!(fault.code, FaultCode::FolderMissing | FaultCode::TooLarge) => None,
        listing => listing?,
    };
    let is_unchanged = listing.is_some_and(|listing| {
        // If git saw a change and `find` saw none, the file server's clock differs from the host's.
        let is_plausible = has_changed.is_none() || listing.contains("by-product ");
        is_plausible && has_only_by_products(&listing, tracker.edits.may_have_deleted)
    });
    tracing::debug!(is_unchanged, "every patch failed; looked for files that commands wrote");
    tracker.edits.wrote_only_by_products = is_unchanged;
    if !is_unchanged {
        let warning = format!("every patch failed, so any change comes from a command: {cause}");
        tracker.warn(warning.trim_end_matches([':', ' ']));
    }
    Ok(())
}

/// The automatic reviewer works in a thread of its own, about which Codex sends nothing. Call this
/// once Codex has exited.
pub async fn count_reviewer_tokens(
    connection: &HostConnection,
    tracker: &mut TurnTracker,
) -> Result<(), Fault> {
    let threads = Vec::from_iter(tracker.tokens.reviewed_threads.iter().cloned()).join("|");
    let Some(rollout) = &tracker.rollout else { return Ok(()) };
    let Some(start) = start_time(tracker).filter(|_| !threads.is_empty()) else { return Ok(()) };
    let call = ["reviewer_token_counts", rollout, &start.as_second().to_string(), &threads];
    let listing = run(connection, LaunchFolder::Any, &call).await?.unwrap_or_default();
    let mut counts: Vec<_> = listing.lines().map(|line| token_count(line, start)).collect();
    // Codex repeats a count. The empty line before each reviewer keeps their counts apart.
    counts.dedup();
    let spent = counts.into_iter().flatten().map(|(_total, last)| last);
    tracker.tokens.spent_by_reviewer = spent.reduce(TokenUsage::plus);
    Ok(())
}

/// A reset time that is only in the body of the provider's refusal reaches us only in Codex's
/// message, in the host's time zone.
pub async fn find_limit_reset(
    connection: &HostConnection,
    tracker: &mut TurnTracker,
) -> Result<(), Fault> {
    let lacks_reset = tracker.usage_limit().is_some_and(|limit| limit.resets_at.is_none());
    let error = tracker.error().filter(|_| lacks_reset);
    let Some((date, time)) = error.and_then(|error| parse_reset(&error.message)) else {
        return Ok(());
    };
    let local = format!("{} {time}", date.map(|date| date.to_string()).unwrap_or_default());
    let printed = run(connection, LaunchFolder::Any, &["local_date", local.trim()]).await?;
    let reset = printed.and_then(|printed| {
        let (today, offset) = printed.trim().split_once(' ')?;
        let date = date.or_else(|| today.parse().ok())?;
        let minute: Timestamp = format!("{date}T{time}{offset}").parse().ok()?;
        // The message leaves out the seconds.
        minute.checked_add(SignedDuration::from_mins(1)).ok()
    });
    tracing::debug!(?reset, "read the limit's reset time from Codex's message");
    tracker.stated_reset = reset;
    Ok(())
}

/// Whether any process on the host has the rollout file open.
pub(super) async fn is_open(connection: &HostConnection, rollout: &str) -> Result<bool, Fault> {
    Ok(run(connection, LaunchFolder::Any, &["is_open", rollout]).await?.is_some())
}

async fn last_tool_error(
    connection: &HostConnection,
    tracker: &TurnTracker,
    stderr: &str,
) -> Result<Option<String>, Fault> {
    let starts = [&EDIT_ERRORS[..], &[BROKEN_PROGRAM_ERROR]].concat();
    let error_in = |line: &str| {
        starts.iter().find_map(|start| line.find(start)).map(|at| line[at..].to_owned())
    };
    let mut logged = stderr.lines().rev().filter(|line| line.contains("tools::router"));
    match (logged.find_map(error_in), &tracker.rollout, &tracker.activity.turn_id) {
        (None, Some(rollout), Some(turn_id)) => {
            let call = ["last_tool_error", rollout, turn_id, &starts.join("|")];
            let line = run(connection, LaunchFolder::Any, &call).await?;
            Ok(line.and_then(|line| error_in(line.trim_end())))
        }
        (error, ..) => Ok(error),
    }
}

/// Calls a function of `turn_files.sh`, and returns what it printed if it succeeded.
async fn run(
    connection: &HostConnection,
    folder: LaunchFolder,
    call: &[&str],
) -> Result<Option<String>, Fault> {
    let script = minify_shell(include_str!("turn_files.sh")) + &quote_all(call);
    let output = connection.run(ShellScript::raw_shell(script).in_folder(folder).at_once()).await?;
    Ok((output.code == 0).then(|| output.text().to_string()))
}

/// When the turn began, by the host's clock. Its id is a UUID of version 7, which starts with that time.
fn start_time(tracker: &TurnTracker) -> Option<Timestamp> {
    let (digits, rest) = tracker.activity.turn_id.as_ref()?.split_at_checked(13)?;
    let milliseconds = i64::from_str_radix(&digits.replace('-', ""), 16).ok()?;
    Timestamp::from_millisecond(milliseconds).ok().filter(|_| rest.starts_with("-7"))
}

/// Whether a listing of `changed_since` shows no work. A folder changes when a file in it is deleted,
/// but also when a by-product appears in it, and the top folder whenever Codex's sandbox starts.
fn has_only_by_products(listing: &str, may_have_deleted: bool) -> bool {
    let by_products = listing.lines().filter_map(|line| line.strip_prefix("by-product "));
    let parents: Vec<_> = by_products.filter_map(|path| Some(path.rsplit_once('/')?.0)).collect();
    let mut others = listing.lines().filter_map(|line| line.strip_prefix("other "));
    others.all(|path| !may_have_deleted && (path == "." || parents.contains(&path)))
}

/// The running total and the last response's tokens in a line of a rollout file, unless the line is
/// older than `start`.
fn token_count(line: &str, start: Timestamp) -> Option<(Value, TokenUsage)> {
    let line: Value = serde_json::from_str(line).ok()?;
    let info = &line["payload"]["info"];
    let count = |name: &str| info["last_token_usage"][name].as_u64();
    let last = TokenUsage {
        input_tokens: count("input_tokens")?,
        cached_input_tokens: count("cached_input_tokens")?,
        output_tokens: count("output_tokens")?,
        reasoning_output_tokens: count("reasoning_output_tokens")?,
        total_tokens: count("total_tokens")?,
    };
    let written: Timestamp = line["timestamp"].as_str()?.parse().ok()?;
    (written >= start).then(|| (info["total_token_usage"].clone(), last))
}

/// Reads `try again at Jan 5th, 2027 12:14 AM.` Codex leaves out the date if it is today's.
fn parse_reset(message: &str) -> Option<(Option<Date>, Time)> {
    let text = message.rsplit_once("ry again at ")?.1.split('.').next()?;
    let words: Vec<_> = text.split(' ').collect();
    let (date, time) = words.split_at_checked(words.len().checked_sub(2)?)?;
    let date = match date {
        [] => None,
        [month, day, year] => {
            let day = day.trim_end_matches(|letter: char| !letter.is_ascii_digit());
            Some(Date::strptime("%b %d %Y", format!("{month} {day} {year}")).ok()?)
        }
        _ => return None,
    };
    Some((date, Time::strptime("%I:%M %p", time.join(" ")).ok()?))
}

#[cfg(test)]
mod tests {
    use jiff::civil::{date, time};

    use super::*;

    #[test]
    fn a_reset_time_is_read_with_or_without_its_date() {
        let dated = parse_reset("Upgrade (https://a.b/c) or try again at Jan 2nd, 2027 12:14 AM.");
        assert_eq!(dated, Some((Some(date(2027, 1, 2)), time(0, 14, 0, 0))));
        assert_eq!(parse_reset("Try again at 3:05 PM."), Some((None, time(15, 5, 0, 0))));
        assert_eq!(parse_reset("Try again later."), None);
    }
}
