//! Matches names against OpenSSH's patterns, which have `*` and `?`, and `!` in a list.

use wildmatch::WildMatch;

/// In OpenSSH, a list that has a pattern of this length matches nothing.
const TOO_LONG: usize = 1023;

pub fn matches(pattern: &str, name: &str) -> bool {
    if let Some((start, _)) = pattern.split_once(['*', '?']) {
        // To OpenSSH, `?` is one byte.
        let bytes = |text: &str| text.bytes().map(char::from).collect::<String>();
        name.starts_with(start) && WildMatch::new(&bytes(pattern)).matches(&bytes(name))
    } else {
        pattern == name
    }
}

/// True if a pattern matches and no negated one does.
pub fn list_matches<'a>(patterns: impl IntoIterator<Item = &'a str>, name: &str) -> bool {
    let mut matched = false;
    for pattern in patterns {
        match pattern.strip_prefix('!') {
            negated if negated.unwrap_or(pattern).len() >= TOO_LONG => return false,
            Some(negated) if matches(negated, name) => return false,
            Some(_) => {}
            None => matched = matched || matches(pattern, name),
        }
    }
    matched
}
