//! Ranges such as `gpu[01-14,20]`: expanding them into names, and folding names into them.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use indexmap::{IndexMap, IndexSet};

use super::error::quoted;
use super::{InventoryError, MAX_HOSTS, MAX_NAME_BYTES};
use crate::transport::ssh::is_ipv6;

/// Returns a short pattern that selects exactly `names`, such as `gpu[01-14],web1`.
pub fn fold_names<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let names: IndexSet<&str> = names.into_iter().collect();
    let mut affix_counts: HashMap<(&str, &str), usize> = HashMap::new();
    for (affixes, _) in names.iter().flat_map(|name| numbers_in(name)) {
        *affix_counts.entry(affixes).or_default() += 1;
    }

    // A name with several numbers is folded on the one whose surrounding text most other names share.
    let mut numbers_by_affixes: IndexMap<(&str, Option<&str>), Vec<&str>> = IndexMap::new();
    for name in names {
        match numbers_in(name).max_by_key(|(affixes, _)| affix_counts[affixes]) {
            Some(((before, after), number)) => {
                numbers_by_affixes.entry((before, Some(after))).or_default().push(number);
            }
            None => drop(numbers_by_affixes.insert((name, None), Vec::new())),
        }
    }

    let terms = numbers_by_affixes.into_iter().map(|((before, after), numbers)| {
        let after = after.unwrap_or_default();
        match numbers.len() {
            0 | 1 => format!("{before}{}{after}", numbers.concat()),
            _ => format!("{before}[{}]{after}", fold_numbers(numbers)),
        }
    });
    terms.collect::<Vec<_>>().join(",")
}

/// Expands the ranges in `text`. Several ranges give every combination, with the last varying fastest.
pub(super) fn expand(text: &str) -> Result<Vec<String>, InventoryError> {
    if !text.contains(['[', ']']) {
        return Ok(vec![text.to_owned()]);
    }
    let bad = |error: InventoryError| {
        error.map_message(|why| format!("bad range {}: {why}", quoted(text)))
    };
    let parts = parse(text).map_err(bad)?;

    let count = parts.iter().map(RangePart::count).fold(1, u64::saturating_mul);
    if count > MAX_HOSTS as u64 {
        return Err(bad(format!("it stands for more than {MAX_HOSTS} names").into()));
    }
    if parts.iter().map(RangePart::longest).sum::<usize>() > MAX_NAME_BYTES {
        return Err(bad(format!("its names are longer than {MAX_NAME_BYTES} bytes").into()));
    }

    Ok(parts.iter().fold(vec![String::new()], |starts, part| {
        let ends = part.words();
        let extend = |start| ends.iter().map(move |end| format!("{start}{end}"));
        starts.iter().flat_map(extend).collect()
    }))
}

/// Like [`expand`], but drops an `ssh://` prefix: the results become host names, which cannot contain `/`.
pub(super) fn expand_destination(text: &str) -> Result<Vec<String>, InventoryError> {
    expand(text.strip_prefix("ssh://").unwrap_or(text))
}

/// Splits at the commas that are outside brackets.
pub(super) fn split_terms(pattern: &str) -> impl Iterator<Item = &str> {
    let mut inside = false;
    pattern.split(move |c| {
        inside = c == '[' || (inside && c != ']');
        c == ',' && !inside
    })
}

/// A longer run of digits might not fit a `u64`, and is treated as text.
const MAX_DIGITS: usize = 18;

enum RangePart<'a> {
    Text(&'a str),
    Numbers(Vec<NumberSpan>),
}

struct NumberSpan {
    values: RangeInclusive<u64>,
    /// Zeros pad each number to this many digits.
    width: usize,
}

impl RangePart<'_> {
    fn count(&self) -> u64 {
        let Self::Numbers(spans) = self else { return 1 };
        let counts = spans.iter().map(|span| span.values.end() - span.values.start() + 1);
        counts.fold(0, u64::saturating_add)
    }

    fn longest(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Numbers(spans) => {
                let lengths = spans.iter().map(|span| pad(*span.values.end(), span.width).len());
                lengths.fold(0, usize::max)
            }
        }
    }

    fn words(&self) -> Vec<String> {
        match self {
            Self::Text(text) => vec![(*text).to_owned()],
            Self::Numbers(spans) => {
                let padded = |span: &NumberSpan| {
                    span.values.clone().map(|n| pad(n, span.width)).collect::<Vec<_>>()
                };
                spans.iter().flat_map(padded).collect()
            }
        }
    }
}

fn parse(mut text: &str) -> Result<Vec<RangePart<'_>>, InventoryError> {
    let mut parts = Vec::new();
    while let Some(open) = text.find(['[', ']']) {
        let inside = text[open..].strip_prefix('[').and_then(|rest| rest.split_once(']'));
        let (inside, rest) =
            inside.ok_or_else(|| InventoryError::new("its brackets do not pair"))?;
        if is_ipv6(inside) {
            parts.push(RangePart::Text(&text[..text.len() - rest.len()]));
        } else {
            let spans = inside.split(',').map(parse_span).collect::<Result<_, _>>()?;
            parts.extend([RangePart::Text(&text[..open]), RangePart::Numbers(spans)]);
        }
        text = rest;
    }
    parts.push(RangePart::Text(text));
    Ok(parts)
}

fn parse_span(span: &str) -> Result<NumberSpan, InventoryError> {
    let (first, last) = span.split_once('-').unwrap_or((span, span));
    let [first, last] = [first, last].map(str::trim);
    let (Some(low), Some(high)) = (number(first), number(last)) else {
        let message = format!("{} is not a number or a span of numbers", quoted(span));
        let hint = "a range looks like gpu[01-16] or gpu[1,3,8-12]";
        return Err(InventoryError::new(message).with_hint(hint));
    };
    if low > high {
        return Err(format!("{first}-{last} runs backwards").into());
    }
    if pad(high, first.len()) != last {
        return Err(format!("{first} and {last} are padded differently").into());
    }
    Ok(NumberSpan { values: low..=high, width: first.len() })
}

fn number(digits: &str) -> Option<u64> {
    let plain = digits.len() <= MAX_DIGITS && digits.bytes().all(|byte| byte.is_ascii_digit());
    digits.parse().ok().filter(|_| plain)
}

fn pad(number: u64, width: usize) -> String {
    format!("{number:0width$}")
}

/// Each number in `name` that a range could stand for, with the text before and after it.
fn numbers_in(name: &str) -> impl Iterator<Item = ((&str, &str), &str)> {
    // Skip the numbers in a bracketed IPv6 address, because brackets do not nest. Skip all those of an
    // overlong name, because `expand` would refuse the range.
    let mut at =
        if name.len() > MAX_NAME_BYTES { name.len() } else { name.rfind(']').unwrap_or(0) };
    std::iter::from_fn(move || {
        let start = at + name[at..].find(|c: char| c.is_ascii_digit())?;
        at = start + name[start..].bytes().take_while(u8::is_ascii_digit).count();
        Some(((&name[..start], &name[at..]), &name[start..at]))
    })
    .filter(|(_, digits)| digits.len() <= MAX_DIGITS)
}

fn fold_numbers(mut numbers: Vec<&str>) -> String {
    numbers.sort_unstable_by_key(|digits| (digits.len(), *digits));
    let mut spans: Vec<(&str, &str)> = Vec::new();
    for digits in numbers {
        let continues = |(first, last): &&mut (&str, &str)| {
            number(last).is_some_and(|last| pad(last + 1, first.len()) == digits)
        };
        match spans.last_mut().filter(continues) {
            Some((_, last)) => *last = digits,
            None => spans.push((digits, digits)),
        }
    }
    let show = |(first, last): (&str, &str)| {
        if first == last { first.to_owned() } else { format!("{first}-{last}") }
    };
    spans.into_iter().map(show).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn ranges_expand() {
        for (text, names) in [
            ("gpu", "gpu"),
            ("gpu[08-11]", "gpu08 gpu09 gpu10 gpu11"),
            ("gpu[9-10]", "gpu9 gpu10"),
            ("n[099-100]", "n099 n100"),
            ("n[7, 01-02,0]", "n7 n01 n02 n0"),
            ("r[1-2]n[1-2].lab", "r1n1.lab r1n2.lab r2n1.lab r2n2.lab"),
            ("東京[1-2]", "東京1 東京2"),
            ("[::1]:22", "[::1]:22"),
            ("ci@[fe80::1%eth0]:[22-23]", "ci@[fe80::1%eth0]:22 ci@[fe80::1%eth0]:23"),
        ] {
            assert_eq!(expand(text).unwrap().join(" "), names);
        }
    }

    #[test]
    fn bad_ranges_are_refused() {
        let long = format!("{}[1-2]", "x".repeat(MAX_NAME_BYTES));
        for (text, why) in [
            ("a[1-2", "its brackets do not pair"),
            ("a]1[", "its brackets do not pair"),
            ("a[]", r#""" is not a number or a span of numbers"#),
            ("a[01:16]", r#""01:16" is not a number or a span of numbers"#),
            ("a[+1-2]", r#""+1-2" is not a number or a span of numbers"#),
            ("a[3-1]", "3-1 runs backwards"),
            ("a[1-016]", "1 and 016 are padded differently"),
            ("a[001-16]", "001 and 16 are padded differently"),
            ("a[0-100000]", "it stands for more than 100000 names"),
            ("a[0-999999999999999999][0-999999999999999999]", "more than 100000 names"),
            (&long, "its names are longer than 255 bytes"),
        ] {
            let message = expand(text).unwrap_err().to_string();
            assert!(message.ends_with(why), "{message}");
        }
    }

    #[test]
    fn names_fold() {
        for (names, folded) in [
            ("", ""),
            ("gpu02 web1 gpu01 gpu03 gpu05 gpu01", "gpu[01-03,05],web1"),
            ("n9 n10 n11 n", "n[9-11],n"),
            ("n1 n01 n2 n02", "n[1-2,01-02]"),
            ("gpu1.dc2.lab gpu2.dc2.lab", "gpu[1-2].dc2.lab"),
            ("ci@10.0.0.1:22 ci@10.0.0.2:22", "ci@10.0.0.[1-2]:22"),
            ("r1n1 r1n2 r2n1 r2n2", "r1n[1-2],r2n[1-2]"),
            ("[::1]:22 [::2]:22 [::2]:23", "[::1]:22,[::2]:[22-23]"),
        ] {
            assert_eq!(fold_names(names.split_whitespace()), folded);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(512))]

        #[test]
        fn a_fold_expands_to_the_same_names(
            names in prop::collection::btree_set(
                "(a|é-|\\[::[12]\\]:|0)[019]{0,3}(\\.[01]{1,2}|x|9{17})?",
                1..40,
            ),
        ) {
            let folded = fold_names(names.iter().map(String::as_str));
            let mut back: Vec<_> = split_terms(&folded).flat_map(|term| expand(term).unwrap()).collect();
            back.sort();
            prop_assert_eq!(back, Vec::from_iter(names), "{}", folded);
        }

        #[test]
        fn a_span_folds_back_to_itself(low in 0..1200_u64, more in 1..200_u64, width in 0..5_usize) {
            let text = format!("n[{}-{}].lab", pad(low, width), pad(low + more, width));
            let names = expand(&text).unwrap();
            prop_assert_eq!(names.len() as u64, more + 1);
            prop_assert_eq!(fold_names(names.iter().map(String::as_str)), text);
        }

        #[test]
        fn what_expands_needs_no_more_expanding(text in "([aé:,0-3\\[\\]-]|\\[::1\\]|\\[0-2\\]){0,8}") {
            for name in expand(&text).unwrap_or_default() {
                prop_assert_eq!(expand(&name), Ok(vec![name]));
            }
        }
    }
}
