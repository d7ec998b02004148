//! The bounds of a turn's rounds, how they are shown, and what a later prompt takes from an earlier one.

use std::time::Duration;

use clap::ValueEnum;

use super::{
    LimitAction, RoundKind, SandboxMode, TurnLimits, TurnOptions, TurnResult, TurnRound,
    VerifyResult,
};
use crate::text::format_utc;

/// The most that `--repair` takes.
pub const REPAIR_LIMIT: u32 = 20;

/// The longest that a turn waits for limits in all. A plan's longest window is a week.
pub const LONGEST_LIMIT_WAIT: Duration = Duration::from_hours(8 * 24);

impl TurnLimits {
    /// The timeout, and the waits that it does not count.
    pub fn longest_run_ms(&self) -> Option<u64> {
        let waits =
            if self.on_limit == LimitAction::Wait { LONGEST_LIMIT_WAIT } else { Duration::ZERO };
        Some(self.timeout_ms?.saturating_add(waits.as_millis() as u64))
    }
}

impl TurnResult {
    /// A line for each round if there are several, and one for a wait that is going on.
    pub fn round_lines(&self) -> impl Iterator<Item = String> {
        let rounds = if self.rounds.len() > 1 { &self.rounds[..] } else { &[] };
        let rounds = (1..).zip(rounds).map(|(number, round)| format!("round {number}: {round}"));
        let until = self.waiting_until.map(format_utc);
        rounds.chain(until.map(|time| format!("waits for the account's limit until {time}")))
    }

    pub fn repair_count(&self) -> u32 {
        self.rounds.iter().filter(|round| round.kind == RoundKind::Repair).count() as u32
    }

    /// Fills in the sandbox or the profile that this turn had, for a later prompt in its thread.
    pub fn rights_in_force(&self, mut options: TurnOptions) -> TurnOptions {
        // Keep the host's permission profile: a plain sandbox would lose its rules that deny reading.
        if options.sandbox.is_none() {
            options.permissions = options.permissions.or_else(|| self.permissions.clone());
        }
        if options.permissions.is_none() {
            let name = self.sandbox.as_deref().unwrap_or_default();
            options.sandbox = options.sandbox.or(SandboxMode::from_str(name, false).ok());
        }
        options
    }
}

impl std::fmt::Display for TurnRound {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.kind.fmt(f)?;
        if let Some(usage) = self.usage {
            write!(f, " · {} tokens", usage.total_tokens)?;
        }
        if self.changed == Some(false) {
            f.write_str(" · changed nothing")?;
        }
        match self.verify.as_ref().map(|verify| verify.exit_code) {
            Some(0) => f.write_str(" · verified"),
            Some(status) => write!(f, " · --verify exited with status {status}"),
            None => Ok(()),
        }
    }
}

impl VerifyResult {
    /// What the agent is told of `command`, if it has failed.
    pub fn failure_report(&self, command: &str) -> Option<String> {
        let Self { exit_code, output } = self;
        let command = fenced(command);
        let output = fenced(output);
        (*exit_code != 0).then(|| {
            format!(
                "This command checks your work, and it failed with exit status {exit_code}:\n\n\
                 {command}\n\nThe end of its output:\n\n{output}"
            )
        })
    }
}

/// A block of Markdown that no backquotes in `text` can close.
fn fenced(text: &str) -> String {
    let longest_run = text.split(|letter| letter != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest_run.max(2) + 1);
    format!("{fence}\n{text}\n{fence}")
}
