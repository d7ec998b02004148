//! `~`, `%h` and `${NAME}` in ssh_config values, which `ssh -G` mostly leaves as they are.

use std::path::PathBuf;

use sha1::{Digest, Sha1};

use super::Answer;
use super::account::Account;
use crate::protocol::Fault;
use crate::transport::ssh::faults::bad_config;
use crate::transport::ssh::{Env, Target};

pub struct Tokens<'a> {
    alias: &'a str,
    pub hostname: &'a str,
    pub user: &'a str,
    pub port: u16,
    pub key_alias: Option<String>,
    jump: &'a str,
    account: &'a Account,
    env: &'a Env,
}

#[derive(Clone, Copy, PartialEq)]
enum Use {
    Path,
    Command,
}

/// Expands a path as `ssh -G` would have for `target`.
pub fn expand_path(
    target: &Target,
    answer: &Answer,
    path: &str,
    env: &Env,
) -> Result<PathBuf, Fault> {
    let jump = answer.get("proxyjump").unwrap_or_default();
    Tokens::new(&target.host, answer, jump, env)?.path(path)
}

impl<'a> Tokens<'a> {
    pub fn new(
        alias: &'a str,
        answer: &'a Answer,
        jump: &'a str,
        env: &'a Env,
    ) -> Result<Self, Fault> {
        Ok(Self {
            alias,
            hostname: answer.get("hostname").unwrap_or(alias),
            user: answer.get("user").unwrap_or(&answer.account.user),
            port: answer.parse("port")?.unwrap_or(22),
            key_alias: answer.get("hostkeyalias").map(str::to_ascii_lowercase),
            jump,
            account: &answer.account,
            env,
        })
    }

    pub fn tilde(&self, path: &str) -> PathBuf {
        self.account.tilde(path).into()
    }

    pub fn path(&self, path: &str) -> Result<PathBuf, Fault> {
        Ok(self.tilde(&self.expand(path, Use::Path)?))
    }

    pub fn command(&self, command: &str) -> Result<String, Fault> {
        self.expand(command, Use::Command)
    }

    fn expand(&self, text: &str, purpose: Use) -> Result<String, Fault> {
        let bad = |why: String| bad_config(format!("in ssh_config, {text:?} {why}"));
        let mut expanded = String::new();
        let mut chars = text.chars();
        while let Some(c) = chars.next() {
            if c == '%' {
                let value = chars.next().and_then(|token| self.token(token));
                let value = value.ok_or_else(|| bad("has an unknown % token".into()))?;
                let inert =
                    |c: char| !c.is_ascii() || c.is_alphanumeric() || "._-+:%/=@,^~\\".contains(c);
                if purpose == Use::Command && !value.chars().all(inert) {
                    return Err(bad(format!("would hand {value:?} to a shell")));
                }
                expanded += &value;
            } else if c == '$'
                && purpose == Use::Path
                && let Some((name, rest)) =
                    chars.as_str().strip_prefix('{').and_then(|rest| rest.split_once('}'))
            {
                expanded += self
                    .env
                    .get(name)
                    .ok_or_else(|| bad(format!("needs {name}, which is not set")))?;
                chars = rest.chars();
            } else {
                expanded.push(c);
            }
        }
        Ok(expanded)
    }

    fn token(&self, token: char) -> Option<String> {
        let machine = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        let last_jump = || {
            let hop = self.jump.rsplit(',').next()?.parse::<Target>();
            hop.ok().map(|hop| hop.host)
        };
        Some(match token {
            '%' => "%".into(),
            'h' => self.hostname.into(),
            'n' => self.alias.into(),
            'p' => self.port.to_string(),
            'r' => self.user.into(),
            'k' => self.key_alias.as_deref().unwrap_or(self.alias).into(),
            'j' => last_jump().unwrap_or_default(),
            'd' => self.account.home.clone(),
            'u' => self.account.user.clone(),
            'i' => rustix::process::getuid().as_raw().to_string(),
            'l' => machine(),
            'L' => machine().split('.').next()?.into(),
            'C' => {
                let parts: Option<String> =
                    "lhprj".chars().map(|token| self.token(token)).collect();
                data_encoding::HEXLOWER.encode(&Sha1::digest(parts?))
            }
            _ => return None,
        })
    }
}
