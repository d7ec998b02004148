//! OpenSSH's patterns: `*`, `?`, and in a list `!`.

use wildmatch::WildMatch;

pub fn matches(pattern: &str, name: &str) -> bool {
    if pattern.bytes().any(|byte| matches!(byte, b'*' | b'?')) {
        // To OpenSSH, `?` is one byte.
        let bytes = |text: &str| text.bytes().map(char::from).collect::<String>();
        WildMatch::new(&bytes(pattern)).matches(&bytes(name))
    } else {
        pattern == name
    }
}

/// True if a pattern matches and no negated one does.
pub fn list_matches<'a>(patterns: impl IntoIterator<Item = &'a str>, name: &str) -> bool {
    let mut matched = false;
    for pattern in patterns {
        match pattern.strip_prefix('!') {
            Some(negated) if matches(negated, name) => return false,
            Some(_) => {}
            None => matched = matched || matches(pattern, name),
        }
    }
    matched
}
