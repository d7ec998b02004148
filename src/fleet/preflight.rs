//! `preflight` on many hosts: runs each host's checks, and then warns of the hosts whose Codex or
//! settings differ from most others'.

use std::sync::Arc;

use indexmap::IndexMap;

use super::{CALL_TIMEOUT, Fleet, FleetEvent, FleetReport, WorkContext};
use crate::codex::account::{AccountAllowance, read_allowance};
use crate::codex::readiness::CheckFinding;
use crate::inventory::{Host, fold_names};
use crate::ops::preflight::{PreflightResult, preflight};
use crate::protocol::{Fault, FaultCode, Outcome, hint};
use crate::text::one_line;

impl super::HostResult for AccountAllowance {}

impl Fleet {
    /// What is left of the plan of each host's account, without the other checks.
    pub async fn allowances(&self, hosts: &[Host]) -> FleetReport<AccountAllowance> {
        let read = async |context: WorkContext| {
            read_allowance(&context.connection.shared_session().await?).await.map(Outcome::ok)
        };
        self.each_host(hosts, CALL_TIMEOUT, read).await
    }

    pub async fn preflight(&self, hosts: &[Host]) -> FleetReport<PreflightResult> {
        let check =
            async |context: WorkContext| Ok(preflight(&context.connection, &context.host).await);
        let keeping_results = Self { streaming: false, ..self.clone() };
        let mut report = keeping_results.each_host(hosts, CALL_TIMEOUT, check).await;
        let usual = usual_settings(&report);
        for entry in &mut report.entries {
            let Some(fault) = entry.result().and_then(|result| differences(result, &usual)) else {
                continue;
            };
            // A front end that takes results from the events has had this one already.
            if self.streaming {
                let host = entry.subject.host.clone();
                self.emit(FleetEvent::Warning { host, fault: fault.clone() }).await;
            }
            if let Some(result) = &mut Arc::make_mut(entry).outcome.result {
                result.record("fleet", CheckFinding::Warning(fault));
            }
        }
        report
    }
}

/// The value of a setting that most hosts have. Of equally common ones, it is the first host's.
struct UsualSetting {
    value: String,
    hosts: String,
}

fn usual_settings(report: &FleetReport<PreflightResult>) -> IndexMap<&'static str, UsualSetting> {
    let mut holders = IndexMap::<_, IndexMap<_, Vec<_>>>::new();
    for (subject, result) in report.results() {
        for (name, value) in &result.settings {
            holders.entry(*name).or_default().entry(value).or_default().push(subject.host.as_str());
        }
    }
    let most_common = |(name, values): (_, IndexMap<&String, Vec<_>>)| {
        let (value, hosts) = values.into_iter().rev().max_by_key(|(_, hosts)| hosts.len())?;
        Some((name, UsualSetting { value: value.clone(), hosts: one_line(&fold_names(hosts), 60) }))
    };
    holders.into_iter().filter_map(most_common).collect()
}

fn differences(result: &PreflightResult, usual: &IndexMap<&str, UsualSetting>) -> Option<Fault> {
    let unusual = result.settings.iter().filter(|(name, value)| usual[**name].value != **value);
    let lines = unusual.map(|(name, value)| {
        let UsualSetting { value: other, hosts } = &usual[*name];
        format!("{name} is {value}, and {other} on {hosts}")
    });
    let message = lines.reduce(|lines, line| lines + "\n" + &line)?;
    Some(Fault::new(FaultCode::NotReady, message).hint(hint![
        "one prompt may give different results; ",
        InstallCodex,
        " with --codex-version gives hosts the same Codex, and a setting in the inventory overrides each host's own"
    ]))
}
