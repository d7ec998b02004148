//! Makes text from a host safe to print on a terminal.

/// Removes escape sequences, and escapes every other character that could move the cursor or reorder
/// the line. Newlines and tabs stay.
pub fn printable(text: &str) -> String {
    escape_controls(&console::strip_ansi_codes(text).replace("\r\n", "\n"))
}

/// Like [`printable`], but escapes everything and removes nothing, for text a person must approve.
pub fn escape_controls(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if is_terminal_control(c) {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// `text` as one printable line of at most `width` columns.
pub fn one_line(text: &str, width: usize) -> String {
    let start = printable(super::truncate(text.trim_start(), width.saturating_mul(16)));
    let line = start.split_whitespace().collect::<Vec<_>>().join(" ");
    console::truncate_str(&line, width, "…").into_owned()
}

/// Whether `name` is free of control characters, invisible characters and non-ASCII spaces. A combining
/// accent may follow its letter. `escape_debug` escapes exactly those, and quotes and backslashes.
pub fn is_visible(name: &str) -> bool {
    let is_kept = |c: &char| *c != '\\';
    name.escape_debug().filter(is_kept).eq(name.chars().filter(is_kept))
}

pub fn is_terminal_control(c: char) -> bool {
    let reorders = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    reorders || (c.is_control() && c != '\n' && c != '\t')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn escape_sequences_are_removed_and_text_is_kept() {
        assert_eq!(printable("\x1b[31mred\x1b[0m\r\n日本\t語"), "red\n日本\t語");
        assert_eq!(printable("safe\rrm -rf \u{202e}"), "safe\\rrm -rf \\u{202e}");
    }

    proptest! {
        #![proptest_config(crate::seeded(512))]

        #[test]
        fn no_control_character_survives(text in "[\x00-\u{9f}\u{202e}\u{2066}語\\[\\]\x1b]{0,40}") {
            prop_assert!(!printable(&text).chars().any(is_terminal_control));
            let line = one_line(&text, 20);
            prop_assert!(!line.chars().any(char::is_control));
            prop_assert!(console::measure_text_width(&line) <= 20);
        }
    }
}
