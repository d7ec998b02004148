//! The lines of ssh_config that apply to one host, as text, from `ssh -G` or from our own parser.

use std::str::FromStr;

use super::account::LocalAccount;
use super::release::OpenSshRelease;
use crate::protocol::Fault;
use crate::transport::ssh::faults::bad_config;
use crate::transport::ssh::pattern;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ResolvedConfig {
    /// Where a keyword takes one value, its first line wins.
    pub lines: Vec<SshConfigLine>,
    pub account: LocalAccount,
    /// The release of the `ssh` that printed the lines.
    pub release: Option<OpenSshRelease>,
    /// Whether tokens in the paths of sockets and known_hosts files have been replaced.
    pub expanded: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct SshConfigLine {
    /// In lower case.
    pub key: String,
    pub args: Vec<String>,
}

impl SshConfigLine {
    pub fn new(key: &str, value: impl ToString) -> Self {
        Self { key: key.to_owned(), args: vec![value.to_string()] }
    }

    pub fn value(&self) -> &str {
        self.args.first().map_or("", String::as_str)
    }

    /// Whether a `Host` line applies to `name`.
    pub fn matches(&self, name: &str) -> bool {
        pattern::list_matches(self.args.iter().map(String::as_str), name)
    }
}

impl ResolvedConfig {
    pub fn line(&self, key: &str) -> Option<&SshConfigLine> {
        self.lines.iter().find(|line| line.key == key)
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.line(key).map(SshConfigLine::value)
    }

    /// All values of a keyword whose lines accumulate, such as IdentityFile.
    pub fn all(&self, key: &str) -> impl Iterator<Item = &str> {
        let lines = self.lines.iter().filter(move |line| line.key == key);
        lines.flat_map(|line| &line.args).map(String::as_str)
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>, Fault> {
        match self.get(key).map(str::to_lowercase).as_deref() {
            None => Ok(None),
            Some("yes" | "true") => Ok(Some(true)),
            Some("no" | "false") => Ok(Some(false)),
            Some(other) => {
                Err(bad_config(format!("in ssh_config, {key} is {other:?}, not yes or no")))
            }
        }
    }

    pub fn parse<T: FromStr>(&self, key: &str) -> Result<Option<T>, Fault> {
        let bad = |value| bad_config(format!("in ssh_config, {key} cannot be {value:?}"));
        self.get(key).map(|value| value.parse().map_err(|_| bad(value))).transpose()
    }
}
