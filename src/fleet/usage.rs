//! Adds up the hosts' token records by host, model and day. A Codex session that several hosts can
//! see, as on a shared home, is counted for only one of them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use jiff::civil::{Date, DateTime};
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp, ZonedDateTime};
use serde::{Deserialize, Serialize};

use super::{CALL_TIMEOUT, Fleet, FleetReport, WorkContext};
use crate::inventory::{Host, HostName};
use crate::ops::usage::{SessionUsage, read_usage};
use crate::protocol::{Fault, FaultCode, TokenUsage};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HostUsage {
    /// The sum of `days`.
    pub usage: TokenUsage,
    /// By day, then model.
    pub days: Vec<DayUsage>,
    /// The other hosts under which some of the sessions that this host can see are counted.
    pub counted_under: Vec<HostName>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DayUsage {
    pub day: Date,
    pub model: String,
    #[serde(flatten)]
    pub usage: TokenUsage,
}

impl super::HostResult for HostUsage {}

impl Fleet {
    /// Each host's tokens, by day in `zone`. The hosts' results can be added up.
    pub async fn usage(
        &self,
        hosts: &[Host],
        since: Option<Timestamp>,
        zone: &TimeZone,
    ) -> FleetReport<HostUsage> {
        let read =
            move |context: WorkContext| async move { read_usage(&context.connection, since).await };
        let (report, found) = self.gather(hosts, CALL_TIMEOUT, read).await;
        let found: Vec<_> = found.into_iter().map(Option::unwrap_or_default).collect();
        self.report_combined(report, attribute_to_hosts(hosts, &found, zone)).await
    }
}

/// Parses `7d`, `12h`, `today`, `yesterday`, a date, or a date and time, by default in `now`'s zone.
pub fn parse_since(text: &str, now: &ZonedDateTime) -> Result<Timestamp, Fault> {
    let zoned = || match (text, text.parse::<Span>()) {
        ("today", _) => now.start_of_day().ok(),
        ("yesterday", _) => now.yesterday().ok()?.start_of_day().ok(),
        (_, Ok(span)) => now.checked_sub(span.abs()).ok(),
        _ => text.parse::<DateTime>().ok()?.to_zoned_datetime(now.time_zone().clone()).ok(),
    };
    text.parse().ok().or_else(|| Some(zoned()?.timestamp())).ok_or_else(|| {
        Fault::new(FaultCode::BadRequest, format!("{text:?} is not a time"))
            .hint("write 7d, 12h, today, yesterday, 2026-03-01 or 2026-03-01T09:00")
    })
}

/// Counts each record for the first host whose workspace is nearest to the session's folder.
fn attribute_to_hosts(
    hosts: &[Host],
    found: &[Vec<SessionUsage>],
    zone: &TimeZone,
) -> Vec<HostUsage> {
    fn key(spending: &SessionUsage) -> (&str, Timestamp, &str) {
        (&spending.source, spending.time, &spending.model)
    }
    let all = || {
        let by_host = found.iter().enumerate();
        by_host.flat_map(|(host, spent)| spent.iter().map(move |spending| (host, spending)))
    };
    let mut owners = HashMap::new();
    for (host, spending) in all() {
        let rank = (spending.closeness, Reverse(host));
        let (best, usage) = owners.entry(key(spending)).or_insert((rank, spending.usage));
        *best = rank.max(*best);
        // A live session grows between one host's reading and the next.
        *usage = std::cmp::max_by_key(*usage, spending.usage, |usage| usage.total_tokens);
    }

    let mut days = BTreeMap::<_, TokenUsage>::new();
    for (&(_, time, model), &((_, Reverse(host)), usage)) in &owners {
        if usage.total_tokens > 0 {
            let sum = days.entry((host, zone.to_datetime(time).date(), model)).or_default();
            *sum = sum.plus(usage);
        }
    }
    let mut results = vec![HostUsage::default(); hosts.len()];
    for ((host, day, model), usage) in days {
        results[host].usage = results[host].usage.plus(usage);
        results[host].days.push(DayUsage { day, model: model.to_owned(), usage });
    }
    let mut counted_elsewhere = BTreeSet::new();
    for (host, spending) in all() {
        let ((_, Reverse(owner)), _) = owners[&key(spending)];
        counted_elsewhere.extend((owner != host).then_some((host, owner)));
    }
    for (host, owner) in counted_elsewhere {
        results[host].counted_under.push(hosts[owner].name.clone());
    }
    results
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_in_the_users_zone() {
        let now: ZonedDateTime = "2026-03-10T01:30+05:30[+05:30]".parse().unwrap();
        for (text, wanted) in [
            ("today", "2026-03-09T18:30:00Z"),
            ("yesterday", "2026-03-08T18:30:00Z"),
            ("7d", "2026-03-02T20:00:00Z"),
            ("2 hours ago", "2026-03-09T18:00:00Z"),
            ("2026-03-01", "2026-02-28T18:30:00Z"),
            ("2026-03-01 09:00", "2026-03-01T03:30:00Z"),
            ("2026-03-01T09:00-01:00", "2026-03-01T10:00:00Z"),
        ] {
            assert_eq!(parse_since(text, &now).unwrap().to_string(), wanted, "{text}");
        }
        for text in ["", "7", "soon", "2026-02-30", "19000y"] {
            assert!(parse_since(text, &now).is_err(), "{text}");
        }
    }
}
