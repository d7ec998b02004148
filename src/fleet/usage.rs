//! Adds up the hosts' token records by host, model and day. A Codex session that several hosts can
//! see, as on a shared home, is counted for only one of them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use jiff::civil::{Date, DateTime};
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp, ZonedDateTime};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::pool::ConnectionKey;
use super::{CALL_TIMEOUT, Fleet, FleetReport, ReportEntry, ReportSubject, WorkContext};
use crate::clock;
use crate::inventory::{Host, HostName};
use crate::ops::usage::{SessionUsage, UsageFollower, read_usage};
use crate::protocol::{Fault, FaultCode, Outcome, Status, TokenUsage};
use crate::session::HostConnection;

/// The time between two looks at a host. It doubles after each failure, up to about a minute.
const WATCH_PAUSE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HostUsage {
    /// The sum of `days`.
    pub usage: TokenUsage,
    /// By day, then model.
    pub days: Vec<DayUsage>,
    /// The other hosts under which some of the sessions that this host can see are counted.
    pub counted_under: Vec<HostName>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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

    /// Calls `show` whenever the tokens or the status of a host change, until the fleet is canceled or
    /// its timeout passes. A host that has not answered yet is `running`. Returns the last report, and
    /// sends no events.
    pub async fn watch_usage(
        &self,
        hosts: &[Host],
        since: Option<Timestamp>,
        zone: &TimeZone,
        mut show: impl FnMut(&FleetReport<HostUsage>),
    ) -> FleetReport<HostUsage> {
        let pool = self.pool.new_client();
        let (sender, mut readings) = mpsc::unbounded_channel();
        let mut followers = JoinSet::new();
        for (index, host) in hosts.iter().enumerate() {
            let connection = pool.acquire(ConnectionKey::Index(index), &Arc::new(host.clone()));
            let sender = sender.clone();
            let send = move |reading| drop(sender.send((index, reading)));
            followers.spawn(follow_host(connection, since, send));
        }
        drop(sender);
        let mut found = vec![Vec::new(); hosts.len()];
        let mut outcomes = vec![Outcome::<()>::from(Status::Running); hosts.len()];
        let mut batch = Vec::new();
        let limit = self.limits.timeout_or(None).unwrap_or(Duration::MAX);
        let mut end = std::pin::pin!(clock::timeout(limit, self.cancel.cancelled()));
        let report = loop {
            for (index, reading) in batch.drain(..) {
                let reading: Result<_, Fault> = reading;
                outcomes[index] =
                    reading.map(|rows| found[index] = rows).map_or_else(Outcome::from, Outcome::ok);
            }
            let entry = |((host, outcome), usage): ((&Host, &Outcome<()>), _)| {
                let subject = ReportSubject { host: host.name.clone(), task: None };
                let outcome = outcome.replace_result(outcome.result.map(|()| usage));
                Arc::new(ReportEntry { subject, outcome, duration_ms: None })
            };
            let entries = hosts.iter().zip(&outcomes).zip(attribute_to_hosts(hosts, &found, zone));
            let report = FleetReport { job: None, entries: entries.map(entry).collect() };
            show(&report);
            tokio::select! {
                biased;
                _ = &mut end => break report,
                // No reading comes any more once every host has failed for good.
                count = readings.recv_many(&mut batch, usize::MAX) => if count == 0 { break report },
            }
        };
        followers.shutdown().await;
        pool.close().await;
        report
    }
}

/// Sends all of a host's tokens whenever they have grown, and each fault. A host that fails at first
/// is not asked again, since repeated logins that fail can lock its user out.
async fn follow_host(
    connection: HostConnection,
    since: Option<Timestamp>,
    send: impl Fn(Result<Vec<SessionUsage>, Fault>),
) {
    let mut follower = match in_time(UsageFollower::start(&connection, since)).await {
        Ok(follower) => follower,
        Err(fault) => return send(Err(fault)),
    };
    send(Ok(follower.rows()));
    let mut failures = 0;
    loop {
        tokio::time::sleep(WATCH_PAUSE * 2_u32.pow(failures.min(5))).await;
        match in_time(follower.update(&connection)).await {
            Ok(false) if failures == 0 => {}
            Ok(_) => {
                failures = 0;
                send(Ok(follower.rows()));
            }
            Err(fault) => {
                failures += 1;
                send(Err(fault));
            }
        }
    }
}

async fn in_time<T>(work: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
    let silent = |_| Fault::new(FaultCode::TimedOut, "the host has stopped answering");
    clock::timeout(CALL_TIMEOUT.unwrap_or_default(), work).await.map_err(silent)?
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
    let all = || {
        let by_host = found.iter().enumerate();
        by_host.flat_map(|(host, spent)| spent.iter().map(move |spending| (host, spending)))
    };
    let mut owners = HashMap::new();
    for (host, spending) in all() {
        let rank = (spending.closeness, Reverse(host));
        let (best, usage) = owners.entry(spending.key()).or_insert((rank, spending.usage));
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
        let ((_, Reverse(owner)), _) = owners[&spending.key()];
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
