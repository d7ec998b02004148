//! Expands `~`, `%h` and `${NAME}` in ssh_config values, which `ssh -G` mostly leaves unexpanded.

use std::path::PathBuf;

use sha1::{Digest, Sha1};

use super::ResolvedConfig;
use super::account::LocalAccount;
use crate::protocol::Fault;
use crate::transport::ssh::faults::bad_config;
use crate::transport::ssh::{ControllerEnv, SshTarget};

pub struct TokenValues<'a> {
    alias: &'a str,
    pub hostname: &'a str,
    pub user: &'a str,
    pub port: u16,
    pub key_alias: Option<String>,
    jump: &'a str,
    account: &'a LocalAccount,
    env: &'a ControllerEnv,
}

#[derive(Clone, Copy, PartialEq)]
enum ExpansionKind {
    Path,
    Command,
}

/// Expands a path as `ssh -G` would have for `target`.
pub fn expand_path(
    target: &SshTarget,
    resolved: &ResolvedConfig,
    path: &str,
    env: &ControllerEnv,
) -> Result<PathBuf, Fault> {
    let jump = resolved.get("proxyjump").unwrap_or_default();
    TokenValues::new(&target.host, resolved, jump, env)?.path(path)
}

impl<'a> TokenValues<'a> {
    pub fn new(
        alias: &'a str,
        resolved: &'a ResolvedConfig,
        jump: &'a str,
        env: &'a ControllerEnv,
    ) -> Result<Self, Fault> {
        Ok(Self {
            alias,
            hostname: resolved.get("hostname").unwrap_or(alias),
            user: resolved.get("user").unwrap_or(&resolved.account.user),
            port: resolved.parse("port")?.unwrap_or(22),
            key_alias: resolved.get("hostkeyalias").map(str::to_ascii_lowercase),
            jump,
            account: &resolved.account,
            env,
        })
    }

    pub fn tilde(&self, path: &str) -> PathBuf {
        self.account.tilde(path).into()
    }

    pub fn path(&self, path: &str) -> Result<PathBuf, Fault> {
        Ok(self.tilde(&self.expand(path, ExpansionKind::Path)?))
    }

    pub fn command(&self, command: &str) -> Result<String, Fault> {
        self.expand(command, ExpansionKind::Command)
    }

    fn expand(&self, text: &str, purpose: ExpansionKind) -> Result<String, Fault> {
        let bad = |why: String| bad_config(format!("in ssh_config, {text:?} {why}"));
        let mut expanded = String::new();
        let mut chars = text.chars();
        while let Some(c) = chars.next() {
            if c == '%' {
                let value = chars.next().and_then(|token| self.token(token));
                let value = value.ok_or_else(|| bad("has an unknown % token".into()))?;
                let is_shell_safe =
                    |c: char| !c.is_ascii() || c.is_alphanumeric() || "._-+:%/=@,^~\\".contains(c);
                if purpose == ExpansionKind::Command && !value.chars().all(is_shell_safe) {
                    return Err(bad(format!("would hand {value:?} to a shell")));
                }
                expanded += &value;
            } else if c == '$'
                && purpose == ExpansionKind::Path
                && let Some((name, rest)) =
                    chars.as_str().strip_prefix('{').and_then(|rest| rest.split_once('}'))
            {
                let unset = || bad(format!("needs {name}, which is not set"));
                expanded += self.env.get(name).ok_or_else(unset)?;
                chars = rest.chars();
            } else {
                expanded.push(c);
            }
        }
        Ok(expanded)
    }

    fn token(&self, token: char) -> Option<String> {
        let machine = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        let last_jump = || Some(self.jump.rsplit(',').next()?.parse::<SshTarget>().ok()?.host);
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
                let parts = "lhprj".chars().map(|token| self.token(token));
                data_encoding::HEXLOWER.encode(&Sha1::digest(parts.collect::<Option<String>>()?))
            }
            _ => return None,
        })
    }
}
