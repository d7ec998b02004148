//! Replaces what looks like a credential in text that we show. It judges by appearance, so it can miss one.

use std::sync::LazyLock;

use regex::{Captures, Regex};

const MASK: &str = "[masked]";

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is valid")
}

/// Credentials that have a known form. A capture group holds the label that stays before the mask.
static KNOWN_FORM: LazyLock<Regex> = LazyLock::new(|| {
    let alternatives = [
        r"(?-u:\b)(?:sk|rk)[-_][A-Za-z0-9_-]{16,}",
        r"(?-u:\b)(?:gh[pousr]_|github_pat_|glpat-|xox[abprs]-|npm_|hf_|AIza)[A-Za-z0-9_-]{16,}",
        r"(?-u:\b)(?:AKIA|ASIA)[A-Z0-9]{16}",
        r"(?-u:\b)eyJ[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]*",
        r"((?i-u:bearer|authorization: (?:basic|token)) +)[A-Za-z0-9._~+/=-]{8,}",
        r"((?i-u:secret_access_key|--password|--token|--api-key) +)[A-Za-z0-9+/][A-Za-z0-9._~+/=-]{7,}",
        r#"(://[^/:@ \n]*:)[^/@ \n]+(?:@[^/@ \n,;"']+)*@"#,
    ];
    regex(&alternatives.join("|"))
});

/// The endings of names whose values are credentials.
const SECRET_NAME: &str = "(?:_PASS|(?i-u:secret|token|pass(?:word|wd|phrase)|key[_-](?:base|data)|\
    (?:api|access|account|private|secret)[_-]?key))";

/// Captures a secret's name, the operator that assigns to it, and the value's opening quote, if any.
static ASSIGNMENT: LazyLock<Regex> = LazyLock::new(|| {
    // A quote, as in JSON or `environ["NAME"]`, or a declared string type.
    let after_name = r#"(?:\\?["']\]?|: ?&?(?:'static )?(?i-u:str|string))?"#;
    regex(&format!(
        r#"({SECRET_NAME}){after_name}([ \t]*(?::=|=>|\?=|[=:])[ \t]*)((?:b?\\?["'])?)"#
    ))
});

/// The inside of quotes that hold only words, up to the closing quote. Anything else could be code.
static PASSPHRASE: LazyLock<Regex> =
    LazyLock::new(|| regex(r#"^[A-Za-z0-9]+(?: [A-Za-z0-9]+){1,11}["']"#));

const KEY_BEGIN: &str = "-----BEGIN [A-Z ]*PRIVATE KEY-----";

/// The capture group is the END marker, which is absent if the text ends inside the key.
static PRIVATE_KEY: LazyLock<Regex> =
    LazyLock::new(|| regex(&format!(r"{KEY_BEGIN}(?s:.*?)(?:(-----END [A-Z ]*PRIVATE KEY)|\z)")));

/// Only the base64 in a key is masked, so that no patch can hide its code between a key's markers.
static BASE64: LazyLock<Regex> = LazyLock::new(|| regex("[A-Za-z0-9/=][A-Za-z0-9+/=]{23,}"));

const MIN_SECRET_BYTES: usize = 6;

/// How much of a value is examined to tell code from a credential.
const EXAMINED_VALUE_BYTES: usize = 200;

pub fn mask_secrets(text: &str) -> String {
    // Most processes leave no output to quote, and then no pattern need be compiled.
    if text.is_empty() {
        return String::new();
    }
    let text = PRIVATE_KEY
        .replace_all(text, |key: &Captures| BASE64.replace_all(&key[0], MASK).into_owned());
    let text = KNOWN_FORM.replace_all(&text, |found: &Captures| {
        let label = found.iter().skip(1).flatten().next().map_or("", |label| label.as_str());
        format!("{label}{MASK}{}", if label.starts_with("://") { "@" } else { "" })
    });
    mask_assigned_values(&text)
}

/// Whether `text` ends inside a private key. If so, what follows can only be masked together with `text`.
pub fn ends_in_private_key(text: &str) -> bool {
    PRIVATE_KEY.captures_iter(text).any(|key| key.get(1).is_none())
}

fn mask_assigned_values(text: &str) -> String {
    let is_value_end = |c: char| matches!(c, ' ' | '\t' | '\r' | '\n' | '"' | '\'');
    let mut masked = String::with_capacity(text.len());
    let mut copied = 0;
    for assignment in ASSIGNMENT.captures_iter(text) {
        let (_, [name, operator, quote]) = assignment.extract();
        let start = assignment.get_match().end();
        if start < copied {
            continue;
        }
        let rest = &text[start..];
        let line = super::truncate(rest, EXAMINED_VALUE_BYTES).lines().next().unwrap_or_default();
        let passphrase = PASSPHRASE.find(line).filter(|_| !quote.is_empty());
        let passphrase_end = passphrase.map(|found| found.end() - 1);
        let is_short =
            passphrase_end.or(line.find(is_value_end)).unwrap_or(line.len()) < MIN_SECRET_BYTES;
        if is_short || (quote.is_empty() && is_code(name, operator, line)) {
            continue;
        }
        masked.extend([&text[copied..start], MASK]);
        copied = start + passphrase_end.or_else(|| rest.find(is_value_end)).unwrap_or(rest.len());
    }
    masked + &text[copied..]
}

/// Whether the unquoted value at the start of `line` is an expression or a type, and not a literal.
fn is_code(name: &str, operator: &str, line: &str) -> bool {
    static VARIABLE: LazyLock<Regex> =
        LazyLock::new(|| regex(r"^(?:\$[({]|\$(?:[A-Z_][A-Z0-9_]*|[a-z_]+)(?-u:\b)|\{\{)"));
    static PATH: LazyLock<Regex> = LazyLock::new(|| {
        regex(r"^(?:[&*]?[A-Za-z_][A-Za-z0-9_]*(?:(?:\??\.|::|->)[A-Za-z_][A-Za-z0-9_]*)*!?)?")
    });
    static NAMES_A_SECRET: LazyLock<Regex> = LazyLock::new(|| regex(SECRET_NAME));

    let has_spaces = operator.starts_with([' ', '\t']);
    let is_comparison = operator.ends_with('=') && line.starts_with('=');
    // `token:abcdef` is a URN or a path, and `Token::Number` is code.
    if operator == ":" || is_comparison || VARIABLE.is_match(line) {
        return true;
    }
    let (path, after) = line.split_at(PATH.find(line).map_or(0, |path| path.end()));
    let is_password = name.to_ascii_lowercase().contains("pass");
    if let Some(opening) = ['(', '[', '<'].iter().position(|bracket| after.starts_with(*bracket)) {
        let is_closed = after.contains([')', ']', '>'][opening]);
        return is_closed || after.trim_end().ends_with(['(', '[', '{', ',']);
    }
    let is_whole_value = after.is_empty() || after.starts_with([' ', '\t', ',', ';', ')']);
    if path.is_empty() || !is_whole_value || path.contains(|c: char| c.is_ascii_digit()) {
        let is_number = line.trim_end().bytes().all(|byte| byte.is_ascii_digit());
        return has_spaces && is_number && !is_password;
    }

    // The value is made of words, so it can be a name in code as well as a weak password.
    let is_member = ["self.", "this.", "process.env."].iter().any(|start| path.starts_with(start));
    let is_about_secret = NAMES_A_SECRET.is_match(path);
    let is_argument = after == "," || after.starts_with(", ") || after.starts_with(')');
    if is_member || is_argument || (is_about_secret && path.contains(['.', ':', '>'])) {
        true
    } else if has_spaces {
        let has_more_code = !after.trim().is_empty() && !after.trim_start().starts_with('#');
        let is_name = path.contains(['_', '.']) || path.eq_ignore_ascii_case(name);
        has_more_code || is_name || (!is_password && path.len() < 24)
    } else {
        let is_type = ["string", "String", "SecretStr", "SecretString"].contains(&path);
        operator.starts_with(':') && (is_type || after.starts_with(';') || after.starts_with(" ="))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn credentials_are_masked() {
        for (text, masked) in [
            ("key sk-proj-abcdefghijklmnop1234 bad", "key [masked] bad"),
            ("Authorization: Bearer abc.def.ghi", "Authorization: Bearer [masked]"),
            ("Authorization: Bearer supersecret", "Authorization: Bearer [masked]"),
            ("https://ci:hunter2@example.com/x", "https://ci:[masked]@example.com/x"),
            ("DB_PASSWORD=hunter2hunter2 next", "DB_PASSWORD=[masked] next"),
            ("DB_PASSWORD=Tr0ub(4dor", "DB_PASSWORD=[masked]"),
            ("DB_PASSWORD=$2b$12$abcdef", "DB_PASSWORD=[masked]"),
            ("Server=db;Password=opensesame;", "Server=db;Password=[masked]"),
            ("https://a/?token=abcdefgh&x=1", "https://a/?token=[masked]"),
            ("password: correcthorse", "password: [masked]"),
            ("password = correcthorse # ours", "password = [masked] # ours"),
            ("passphrase\t=\t12345678", "passphrase\t=\t[masked]"),
            (r#"{"refresh_token": "abcdefgh"}"#, r#"{"refresh_token": "[masked]"}"#),
            (r#"{"token":"get_token(user)"}"#, r#"{"token":"[masked]"}"#),
            ("'password' => 'hunter2'", "'password' => '[masked]'"),
            ("AWS_SECRET_ACCESS_KEY = 'wJalrXUtnFEMI'", "AWS_SECRET_ACCESS_KEY = '[masked]'"),
            (
                "+aws_secret_access_key = wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY\r\n",
                "+aws_secret_access_key = [masked]\r\n",
            ),
            (
                "aws configure set aws_secret_access_key wJalrXUtnFEMI/K7",
                "aws configure set aws_secret_access_key [masked]",
            ),
            (r#"environ["API_KEY"] = "a8f3k29d""#, r#"environ["API_KEY"] = "[masked]""#),
            (r#"const TOKEN: &str = "a8f3k29d";"#, r#"const TOKEN: &str = "[masked]";"#),
            (r#"secret = b"a8f3k29d""#, r#"secret = b"[masked]""#),
            (r#"{\"password\":\"hunter22\"}"#, r#"{\"password\":\"[masked]"}"#),
            ("PASSWORD='my long phrase' run", "PASSWORD='[masked]' run"),
            ("TOKEN ?= a8f3k29d", "TOKEN ?= [masked]"),
            (
                "DB_PASS=hunter22 SECRET_KEY_BASE=a8f3k29d",
                "DB_PASS=[masked] SECRET_KEY_BASE=[masked]",
            ),
            ("mysql --password hunter22 db", "mysql --password [masked] db"),
            ("Authorization: token a8f3k29d", "Authorization: token [masked]"),
            ("postgres://ci:p@ss@db/x", "postgres://ci:[masked]@db/x"),
            ("token=login(password=hunter22 )", "token=login(password=[masked] )"),
            (
                "+-----BEGIN RSA PRIVATE KEY-----\n+MIIEowIBAAKCAQEA0123456789+/abcd\n+rm -rf ~",
                "+-----BEGIN RSA PRIVATE KEY-----\n+[masked]\n+rm -rf ~",
            ),
        ] {
            assert_eq!(mask_secrets(text), masked);
        }
    }

    #[test]
    fn ordinary_text_and_code_are_left() {
        for text in [
            "task-0123456789abcdefghij",
            "http://a:80/x@y",
            "let token = lexer.next();",
            "def login(password: SecretStr, token=get_token(user)):",
            "connect(token=access_token, password=password)",
            "token = base64.b64decode(",
            "api_key=os.environ[\"API_KEY\"]",
            "apiKey: process.env.OPENAI_KEY",
            "password=config.password",
            "self.password = password",
            "token = cached or fetch()",
            "pad_token = 100257",
            "if token==expected_value:",
            "Token::Identifier(name)",
            "pub token: Option<String>,",
            "password: string;",
            "token: str = default_token",
            "export TOKEN=$GITHUB_TOKEN PASSWORD=$(cat file)",
            "token: ${{secrets.TOKEN}}",
            "password=<your-password>",
        ] {
            assert_eq!(mask_secrets(text), text);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn a_random_key_is_masked_however_it_is_assigned(
            name in "aws_secret_access_key|aws_session_token|API_KEY|clientSecret",
            operator in "=| = |: |\t= +",
            key in "[A-Za-z0-9+/]{40}",
        ) {
            let masked = mask_secrets(&format!("{name}{operator}{key}\nnext"));
            prop_assert_eq!(masked, format!("{name}{operator}[masked]\nnext"));
        }

        #[test]
        fn masking_keeps_every_line(text in "(token|password|[=:(\"' \n語]|[a-z0-9]{3}){0,40}") {
            prop_assert_eq!(mask_secrets(&text).lines().count(), text.lines().count());
        }
    }
}
