//! Masks what looks like a credential in text that we show. A net, not a proof.

use std::sync::LazyLock;

use regex::{Captures, Regex};

/// Each alternative's group, if it has one, is the label to keep before the mask.
static SECRET: LazyLock<Regex> = LazyLock::new(|| {
    let alternatives = [
        r"(?-u:\b)(?:sk|rk)[-_][A-Za-z0-9_-]{16,}",
        r"(?-u:\b)(?:gh[pousr]_|github_pat_|glpat-|xox[abprs]-|npm_|hf_|AIza)[A-Za-z0-9_-]{16,}",
        r"(?-u:\b)(?:AKIA|ASIA)[A-Z0-9]{16}",
        r"(?-u:\b)eyJ[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]*",
        r"((?i-u:bearer|authorization: basic) +)[A-Za-z0-9._~+/=-]{8,}",
        r"(://[^/:@ \n]*:)[^/@ \n]+@",
        r#"((?i-u:secret|token|password|passwd|(?:api|access|private|secret)[_-]?key)["']?(?:=["']?|: +["']?| *[:=] *["']))[^ \t\r\n"']{6,}"#,
    ];
    Regex::new(&alternatives.join("|")).expect("the pattern is valid")
});

/// Only the base64 in it is masked, so that no patch can hide its code between a key's markers.
static PRIVATE_KEY: LazyLock<(Regex, Regex)> = LazyLock::new(|| {
    let block = r"-----BEGIN [A-Z ]*PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]*PRIVATE KEY|\z)";
    let base64 = r"[A-Za-z0-9/=][A-Za-z0-9+/=]{23,}";
    [block, base64].map(|pattern| Regex::new(pattern).expect("the pattern is valid")).into()
});

pub fn mask_secrets(text: &str) -> String {
    let (block, base64) = &*PRIVATE_KEY;
    let text = block
        .replace_all(text, |key: &Captures| base64.replace_all(&key[0], "[masked]").into_owned());
    let masked = SECRET.replace_all(&text, |found: &Captures| {
        let label = found.iter().skip(1).flatten().next().map_or("", |label| label.as_str());
        format!("{label}[masked]{}", if label.starts_with("://") { "@" } else { "" })
    });
    masked.into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_masked() {
        for (text, masked) in [
            ("key sk-proj-abcdefghijklmnop1234 bad", "key [masked] bad"),
            ("Authorization: Bearer abc.def.ghi", "Authorization: Bearer [masked]"),
            ("https://ci:hunter2@example.com/x", "https://ci:[masked]@example.com/x"),
            ("DB_PASSWORD=hunter2hunter2 next", "DB_PASSWORD=[masked] next"),
            (r#"{"refresh_token": "abcdefgh"}"#, r#"{"refresh_token": "[masked]"}"#),
            ("AWS_SECRET_ACCESS_KEY = 'wJalrXUtnFEMI'", "AWS_SECRET_ACCESS_KEY = '[masked]'"),
            (
                "+-----BEGIN RSA PRIVATE KEY-----\n+MIIEowIBAAKCAQEA0123456789+/abcd\n+rm -rf ~",
                "+-----BEGIN RSA PRIVATE KEY-----\n+[masked]\n+rm -rf ~",
            ),
        ] {
            assert_eq!(mask_secrets(text), masked);
        }
    }

    #[test]
    fn ordinary_text_is_left() {
        for text in ["task-0123456789abcdefghij", "let token = lexer.next();", "http://a:80/x@y"] {
            assert_eq!(mask_secrets(text), text);
        }
    }
}
