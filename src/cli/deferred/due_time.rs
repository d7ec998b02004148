//! Parses the value of `--at` into an instant, and describes that instant to the user.

use jiff::civil::{DateTime, Time};
use jiff::{Span, Timestamp, ZonedDateTime};

/// Accepts a span from `now`, a time of day (its next occurrence), or a date. A value without an
/// offset is in the time zone of `now`.
pub fn parse(text: &str, now: &ZonedDateTime) -> Result<Timestamp, String> {
    let text = text.trim();
    let is_made_of = |marks: &str| text.chars().all(|c| c.is_ascii_digit() || marks.contains(c));
    let time = if is_made_of("") {
        // 0900 could be a time or a number of seconds.
        None
    } else if is_made_of(":") {
        time_of_day(text, now)
    } else {
        date(text, now).or_else(|| Some(now.checked_add(delay(text)?).ok()?.timestamp()))
    };
    time.ok_or_else(|| {
        format!("--at {text:?} is not a time such as 2h, 09:00, 2027-03-01 09:00 or 2027-03-01T09:00+01:00")
    })
}

/// The span that `text` gives, unless it is a time of day or a date.
pub fn delay(text: &str) -> Option<Span> {
    let text = text.trim();
    let span: Span = text.strip_prefix("in ").unwrap_or(text).parse().ok()?;
    // `09:00:30` would pass for nine hours.
    (!span.is_negative() && text.contains(|c: char| c.is_alphabetic())).then_some(span)
}

/// Formats `time` in the user's time zone and in UTC, with its distance from `now`.
pub fn describe(time: Timestamp, now: &ZonedDateTime) -> String {
    let local = time.to_zoned_datetime(now.time_zone().clone());
    let distance = match std::time::Duration::try_from(time.duration_since(now.timestamp())) {
        Ok(wait) if !wait.is_zero() => format!("in {}", crate::text::format_duration(wait)),
        _ => "which has passed, so at once".to_owned(),
    };
    format!("{} ({time:.0}), {distance}", local.strftime("%a %Y-%m-%d %H:%M:%S %Z"))
}

fn time_of_day(text: &str, now: &ZonedDateTime) -> Option<Timestamp> {
    let time: Time = text.parse().or_else(|_| format!("0{text}").parse()).ok()?;
    let days = [now.date(), now.date().tomorrow().ok()?];
    let mut times =
        days.into_iter().filter_map(|day| now.time_zone().to_timestamp(day.to_datetime(time)).ok());
    times.find(|time| *time > now.timestamp())
}

fn date(text: &str, now: &ZonedDateTime) -> Option<Timestamp> {
    // Parsed as a civil time, a value with an unknown time zone would silently lose the zone.
    if text.contains('[') {
        return Some(text.parse::<ZonedDateTime>().ok()?.timestamp());
    }
    text.parse().ok().or_else(|| now.time_zone().to_timestamp(text.parse::<DateTime>().ok()?).ok())
}

#[cfg(test)]
mod tests {
    use jiff::tz::TimeZone;

    use super::*;

    #[test]
    fn times_are_read_in_the_users_zone_across_a_change_of_clocks() {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let now = "2027-03-27T11:00:00Z".parse::<Timestamp>().unwrap().to_zoned_datetime(zone);
        for (text, time) in [
            ("2h", "2027-03-27T13:00:00Z"),
            ("in 1h30m", "2027-03-27T12:30:00Z"),
            ("1d", "2027-03-28T10:00:00Z"),
            ("12:01", "2027-03-27T11:01:00Z"),
            ("12:00", "2027-03-28T10:00:00Z"),
            ("9:00", "2027-03-28T07:00:00Z"),
            ("09:00:30", "2027-03-28T07:00:30Z"),
            ("2027-04-01", "2027-03-31T22:00:00Z"),
            ("2027-04-01 09:00", "2027-04-01T07:00:00Z"),
            ("2027-04-01T09:00-08:00", "2027-04-01T17:00:00Z"),
            ("2027-04-01T09:00:00Z", "2027-04-01T09:00:00Z"),
        ] {
            assert_eq!(parse(text, &now).unwrap().to_string(), time, "{text}");
        }
        for text in [
            "",
            "0900",
            "25:00",
            "2h ago",
            "09:00+02:00",
            "2027-02-30",
            "2027-04-01T09:00[Nowhere]",
        ] {
            assert!(parse(text, &now).is_err(), "{text}");
        }
    }
}
