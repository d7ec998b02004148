//! Pure functions that make text safe for a shell, terminal or message, or format counts and times.

mod secrets;
pub mod sheet;
mod shell;
mod terminal;

use std::time::Duration;

pub use secrets::{ends_in_private_key, mask_secrets};
pub use shell::{quote, quote_all, quote_path};
pub use terminal::{escape_controls, is_terminal_control, is_visible, one_line, printable};

#[derive(Debug, thiserror::Error)]
#[error("this is not UTF-8 text{}", if *.has_nul { ": it has a NUL" } else { "" })]
pub struct DecodeError {
    pub line: usize,
    has_nul: bool,
}

/// Decodes UTF-8, or UTF-16 with a byte-order mark. Drops the mark, and makes line ends `\n`.
pub fn decode(bytes: &[u8]) -> Result<String, DecodeError> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    match text.match_indices(|c| c == '\0' || (is_malformed && c == '\u{fffd}')).next() {
        Some((offset, bad)) => {
            Err(DecodeError { line: text[..offset].split('\n').count(), has_nul: bad == "\0" })
        }
        None => Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")),
    }
}

/// The candidate that `name` is most likely a typo of, if any is close.
pub fn closest_match<'a>(
    name: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    let name = name.to_lowercase();
    let allowed = (name.chars().count() / 3).max(1);
    candidates
        .into_iter()
        .filter(|candidate| candidate.len().abs_diff(name.len()) <= allowed * 4)
        .map(|candidate| (strsim::osa_distance(&name, &candidate.to_lowercase()), candidate))
        .filter(|(distance, _)| *distance <= allowed)
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, candidate)| candidate)
}

/// Formats `1 host` or `2 hosts`.
pub fn pluralize(n: usize, noun: &str) -> String {
    format!("{n} {noun}{}", if n == 1 { "" } else { "s" })
}

/// Formats a size as `12 B`, `1.5 KiB` or `200.0 MiB`.
pub fn format_bytes(bytes: u64) -> String {
    match (bytes.max(1).ilog2() / 10).min(4) as usize {
        0 => format!("{bytes} B"),
        power => {
            let unit = ["KiB", "MiB", "GiB", "TiB"][power - 1];
            format!("{:.1} {unit}", bytes as f64 / (1_u64 << (10 * power)) as f64)
        }
    }
}

/// Parses `90`, `90s`, `1h30m` or `2d`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let with_units = || {
        let span = text.parse::<jiff::Span>().ok()?;
        span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok()?.try_into().ok()
    };
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.or_else(with_units).ok_or("a duration looks like 90s, 15m or 1h30m")
}

/// Formats a duration as `850ms`, `8.1s`, `2m 5s` or `2h`.
pub fn format_duration(duration: Duration) -> String {
    match duration.as_millis() {
        millis @ ..1000 => format!("{millis}ms"),
        millis @ ..10_000 => format!("{}s", (millis / 100) as f64 / 10.0),
        _ => format!("{:#}", jiff::SignedDuration::from_secs(duration.as_secs().cast_signed())),
    }
}

/// Formats `2027-01-04 07:22 UTC`, for a message that may be read in any time zone.
pub fn format_utc(time: jiff::Timestamp) -> String {
    time.strftime("%F %R UTC").to_string()
}

/// The first `limit` bytes, or fewer so as to end on a character.
pub fn truncate(text: &str, limit: usize) -> &str {
    &text[..text.floor_char_boundary(limit)]
}
