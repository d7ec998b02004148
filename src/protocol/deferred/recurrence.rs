//! The times at which a schedule runs. Every host derives the same ones from the same rule.

use std::fmt;
use std::num::NonZeroU32;
use std::str::FromStr;
use std::time::Duration;

use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};
use serde_with::{DeserializeFromStr, SerializeDisplay};

use crate::protocol::{Fault, FaultCode};
use crate::text::format_duration;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Recurrence {
    #[serde(flatten)]
    rule: RecurrenceRule,
    /// Sent by name. The program carries a time zone database, for hosts that have none.
    #[serde(with = "jiff::fmt::serde::tz::required")]
    time_zone: TimeZone,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum RecurrenceRule {
    Cron(CronExpression),
    /// Counted from 1970, so that hosts which get the schedule at different times still agree.
    EverySeconds(NonZeroU32),
}

#[derive(Clone, Debug, PartialEq, SerializeDisplay, DeserializeFromStr)]
struct CronExpression {
    text: String,
    parsed: Box<Cron>,
}

impl Recurrence {
    pub fn cron(expression: &str, zone: TimeZone) -> Result<Self, Fault> {
        let times =
            Self { rule: RecurrenceRule::Cron(expression.parse()?), time_zone: portable(zone)? };
        match times.after(Timestamp::now()) {
            Some(_) => Ok(times),
            None => Err(bad(format!("the cron expression {expression:?} matches no future time"))),
        }
    }

    /// The zone serves only to show the times.
    pub fn every(interval: Duration, zone: TimeZone) -> Result<Self, Fault> {
        let seconds = u32::try_from(interval.as_secs()).ok().and_then(NonZeroU32::new);
        let seconds = seconds.filter(|_| interval.subsec_nanos() == 0);
        let seconds = seconds.ok_or_else(|| {
            bad("an interval is a whole number of seconds, from 1s to 136 years".to_owned())
        })?;
        let time_zone = portable(zone).unwrap_or(TimeZone::UTC);
        Ok(Self { rule: RecurrenceRule::EverySeconds(seconds), time_zone })
    }

    pub fn time_zone(&self) -> &TimeZone {
        &self.time_zone
    }

    /// The first time that is later than `time`.
    pub fn after(&self, time: Timestamp) -> Option<Timestamp> {
        match &self.rule {
            RecurrenceRule::Cron(cron) => {
                let next = cron.parsed.find_next_occurrence(&self.local(time)?, false);
                Some(next.ok()?.timestamp())
            }
            RecurrenceRule::EverySeconds(step) => {
                Timestamp::from_second(round_down(time, *step) + i64::from(step.get())).ok()
            }
        }
    }

    /// Every time that is later than `time`, in order.
    pub fn times_after(&self, time: Timestamp) -> impl Iterator<Item = Timestamp> {
        std::iter::successors(self.after(time), |time| self.after(*time))
    }

    /// The last time that is later than `since` and no later than `now`.
    pub fn latest(&self, since: Timestamp, now: Timestamp) -> Option<Timestamp> {
        self.after(since).filter(|first| *first <= now)?;
        match &self.rule {
            RecurrenceRule::Cron(cron) => {
                let last = cron.parsed.find_previous_occurrence(&self.local(now)?, true);
                Some(last.ok()?.timestamp())
            }
            RecurrenceRule::EverySeconds(step) => {
                Timestamp::from_second(round_down(now, *step)).ok()
            }
        }
    }

    fn local(&self, time: Timestamp) -> Option<jiff::ZonedDateTime> {
        let whole = Timestamp::from_second(time.as_second()).ok()?;
        Some(whole.to_zoned_datetime(self.time_zone.clone()))
    }
}

impl fmt::Display for Recurrence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.rule {
            RecurrenceRule::Cron(cron) => {
                write!(f, "{cron} ({})", zone_name(&self.time_zone).unwrap_or_default())
            }
            RecurrenceRule::EverySeconds(step) => {
                write!(f, "every {}", format_duration(Duration::from_secs(step.get().into())))
            }
        }
    }
}

impl FromStr for CronExpression {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self, Fault> {
        let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
        // As in Vixie cron, `30 2,14 * * *` runs twice on the day of a clock change too.
        let parser = CronParser::builder().fixed_time_rule(FixedTimeRule::NoWildcard);
        let parsed = parser.sloppy_ranges(true).build().parse(&text).map_err(|error| {
            bad(format!("{text:?} is not a cron expression: {error}"))
                .hint("give minute, hour, day, month and weekday in quotes: '0 2 * * MON-FRI'")
        })?;
        Ok(Self { text, parsed: Box::new(parsed) })
    }
}

impl fmt::Display for CronExpression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

fn round_down(time: Timestamp, step: NonZeroU32) -> i64 {
    time.as_second() - time.as_second().rem_euclid(step.get().into())
}

fn zone_name(zone: &TimeZone) -> Option<String> {
    jiff::fmt::temporal::DateTimePrinter::new().time_zone_to_string(zone).ok()
}

/// The zone in a form that can be sent. A copied /etc/localtime has rules and no name.
fn portable(zone: TimeZone) -> Result<TimeZone, Fault> {
    let now = Timestamp::now();
    if !zone.is_unknown() && zone_name(&zone).is_some() {
        Ok(zone)
    } else if zone.following(now).next().is_none() {
        Ok(TimeZone::fixed(zone.to_offset(now)))
    } else {
        Err(bad("this machine's time zone has no name to give the hosts".to_owned())
            .hint("name it, as in `--time-zone Europe/Berlin`"))
    }
}

fn bad(message: String) -> Fault {
    Fault::new(FaultCode::BadRequest, message)
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;
    use jiff::civil::time;
    use proptest::prelude::*;

    use super::*;

    /// Their clocks change at 02:00, at midnight, by half an hour, and at a quarter to the hour.
    const ZONES: [&str; 6] = [
        "Europe/Berlin",
        "America/New_York",
        "America/Santiago",
        "America/Havana",
        "Australia/Lord_Howe",
        "Pacific/Chatham",
    ];

    /// A zone, and a time from one to three days before its clocks change.
    fn before_a_change() -> impl Strategy<Value = (TimeZone, Timestamp)> {
        (0..ZONES.len(), 0..20_usize, 86_400_000..259_200_000_i64).prop_map(|(zone, change, ms)| {
            let zone = TimeZone::get(ZONES[zone]).unwrap();
            let start = "2025-01-01T00:00Z".parse().unwrap();
            let change = zone.following(start).nth(change).unwrap().timestamp();
            (zone, change - SignedDuration::from_millis(ms))
        })
    }

    /// The rule as a host gets it.
    fn sent(expression: &str, zone: &TimeZone) -> Recurrence {
        let times = Recurrence::cron(expression, zone.clone()).unwrap();
        serde_json::from_value(serde_json::json!(times)).unwrap()
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn a_time_of_day_comes_once_a_day(
            (zone, start) in before_a_change(), hour in 0..5_i8, minute in 0..60_i8,
        ) {
            let times = sent(&format!("{minute} {hour} * * *"), &zone);
            let mut day = zone.to_datetime(times.after(start).unwrap()).date();
            for run in times.times_after(start).take(5) {
                let wanted = day.to_datetime(time(hour, minute, 0, 0));
                // A repeated time runs on its first pass, and a skipped one when the gap ends.
                let first_pass = zone.to_ambiguous_timestamp(wanted).earlier().unwrap();
                let expected = match zone.to_datetime(first_pass) == wanted {
                    true => first_pass,
                    false => zone.following(first_pass).next().unwrap().timestamp(),
                };
                prop_assert_eq!(run, expected);
                day = day.tomorrow().unwrap();
            }
        }

        #[test]
        fn a_step_keeps_its_pace((zone, start) in before_a_change()) {
            let runs: Vec<_> = sent("*/30 * * * *", &zone).times_after(start).take(160).collect();
            for pair in runs.windows(2) {
                prop_assert_eq!(pair[0].duration_until(pair[1]), SignedDuration::from_mins(30));
            }
        }

        #[test]
        fn a_host_that_was_down_catches_up_with_the_time_that_the_others_ran_last(
            (zone, since) in before_a_change(), rule in 0..5_usize, minutes in -180..180_i64,
        ) {
            let times = match ["30 2 * * *", "15 0-3 * * *", "0 0 * * *", "*/20 1,2 * * *"].get(rule) {
                Some(expression) => sent(expression, &zone),
                None => Recurrence::every(Duration::from_mins(100), zone.clone()).unwrap(),
            };
            let change = zone.following(since).next().unwrap().timestamp();
            let now = change + SignedDuration::from_mins(minutes);
            let last = times.times_after(since).take_while(|time| *time <= now).last();
            prop_assert_eq!(times.latest(since, now), last);
            prop_assert_eq!(times.latest(last.unwrap_or(since), now), None);
        }
    }

    #[test]
    fn rules_that_would_never_run_are_refused() {
        for expression in ["", "0 2 * *", "61 * * * *", "0 0 30 2 *", "0 0 0 1 1 * 2020", "@reboot"]
        {
            assert!(Recurrence::cron(expression, TimeZone::UTC).is_err(), "{expression}");
        }
        for millis in [0, 1500, u64::MAX] {
            assert!(Recurrence::every(Duration::from_millis(millis), TimeZone::UTC).is_err());
        }
    }
}
