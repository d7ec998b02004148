//! Quoting for POSIX `sh`.

/// Quotes `word` as one shell word. A shell word cannot contain a NUL, so each becomes U+FFFD.
pub fn quote(word: &str) -> String {
    let word = word.replace('\0', "\u{fffd}");
    shlex::try_quote(&word).expect("only a NUL cannot be quoted").into_owned()
}

pub fn quote_all(words: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let words: Vec<_> = words.into_iter().map(|word| quote(word.as_ref())).collect();
    words.join(" ")
}

/// Like [`quote`], but a leading `~` expands to `$HOME` where the script runs.
pub fn quote_path(path: &str) -> String {
    match path.strip_prefix('~') {
        Some("" | "/") => "\"$HOME\"".to_owned(),
        Some(rest) if rest.starts_with('/') => format!("\"$HOME\"{}", quote(rest)),
        _ => quote(path),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(64))]

        #[test]
        fn a_real_shell_reads_back_the_same_words(
            words in prop::collection::vec("([ -~]|[\n\t\r\x1b]|\\PC){0,12}", 1..8),
        ) {
            let script = format!("printf '%s\\0' {}", quote_all(&words));
            let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
            let printed = String::from_utf8(output.stdout).unwrap();
            prop_assert_eq!(printed.split_terminator('\0').collect::<Vec<_>>(), words);
        }
    }

    #[test]
    fn only_a_leading_tilde_is_the_home() {
        assert_eq!(quote_path("~"), r#""$HOME""#);
        assert_eq!(quote_path("~/a b"), r#""$HOME"'/a b'"#);
        assert_eq!(quote_path("~root"), "'~root'");
    }
}
