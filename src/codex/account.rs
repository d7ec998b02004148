//! Asks Codex which account it is logged in to, and how much of that account's plan is left.

use jiff::Timestamp;
use serde::Serialize;

use super::calls::{ReadAccount, ReadRateLimits, call};
use super::messages::LimitWindow;
use crate::protocol::Fault;
use crate::session::RpcSession;
use crate::text::one_line;

/// It has no windows if the login has no plan with limits, as with an API key.
#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AccountAllowance {
    pub email: Option<String>,
    pub plan: Option<String>,
    pub windows: Vec<AllowanceWindow>,
    pub used_up: bool,
    /// Turns go on past the limit, and spend the credits.
    pub has_credits: bool,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AllowanceWindow {
    pub percent_left: f64,
    pub minutes: Option<u64>,
    pub resets_at: Option<Timestamp>,
}

pub async fn read_allowance(session: &RpcSession) -> Result<AccountAllowance, Fault> {
    let account = call(session, ReadAccount {}).await?.account;
    let Some(account) = account.filter(|account| account.plan_type.is_some()) else {
        return Ok(AccountAllowance::default());
    };
    let limits = call(session, ReadRateLimits).await?.rate_limits;
    let window = |window: &LimitWindow| AllowanceWindow {
        percent_left: window.percent_left(),
        minutes: window.window_duration_mins,
        resets_at: window.reset(),
    };
    Ok(AccountAllowance {
        email: account.email.map(|email| one_line(&email, 200)),
        plan: account.plan_type.map(|plan| one_line(&plan, 40)),
        windows: limits.windows().map(window).collect(),
        used_up: limits.is_used_up(),
        has_credits: limits.has_credits(),
    })
}
