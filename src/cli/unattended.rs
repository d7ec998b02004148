//! The options with which a turn finishes by itself: repairs, limits and notices.

use std::num::NonZeroU64;

use crate::protocol::{LimitAction, REPAIR_LIMIT, TurnSpec};

const UNATTENDED: &str = "Unattended work";

/// The options that can give a task a command to verify it.
pub const VERIFIABLE: &str = "verifiable";

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new(VERIFIABLE).arg("verify").multiple(true))]
pub struct UnattendedArgs {
    /// When --verify fails, give its output to the agent and verify again, up to N times
    #[arg(long, value_name = "N", requires = VERIFIABLE, help_heading = UNATTENDED)]
    #[arg(value_parser = clap::value_parser!(u32).range(0..=i64::from(REPAIR_LIMIT)))]
    repair: Option<u32>,
    /// Let --verify use the network; the rest of its sandbox, and the agent's, stay as they are
    #[arg(long, requires = VERIFIABLE, help_heading = UNATTENDED)]
    verify_network: bool,
    /// What a task does when its account's rate limit or plan's limit is used up
    #[arg(long, value_name = "ACTION", default_value = "fail", help_heading = UNATTENDED)]
    on_limit: LimitAction,
    /// Stop a task once it has spent N tokens, counting its sub-agents, repairs and replies
    #[arg(long, value_name = "N", help_heading = UNATTENDED)]
    max_tokens: Option<NonZeroU64>,
    /// A shell command that the host runs when a task ends or needs a person, with the event as JSON on stdin [default: the inventory's `notify`]
    #[arg(long, value_name = "CMD", help_heading = UNATTENDED)]
    notify: Option<String>,
}

impl UnattendedArgs {
    pub fn add_to(self, mut spec: TurnSpec) -> TurnSpec {
        spec.checks.repair_rounds = self.repair.unwrap_or(0);
        spec.checks.verify_network = self.verify_network;
        spec.limits.on_limit = self.on_limit;
        spec.limits.max_tokens = self.max_tokens.map(NonZeroU64::get);
        spec.notify = self.notify;
        spec
    }
}
