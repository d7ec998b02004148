//! Parses and validates an SSH destination as the user wrote it, before ssh_config applies.

use std::ffi::OsString;
use std::net::Ipv6Addr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SshTarget {
    pub user: Option<String>,
    pub host: String,
    pub port: Option<u16>,
    pub config: SshConfigSource,
    pub identity_file: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SshConfigSource {
    /// The files that `ssh` reads by itself.
    #[default]
    Usual,
    None,
    Path(PathBuf),
}

impl SshTarget {
    /// The words that name this destination to `ssh`, with `config` for its ssh_config.
    pub(super) fn ssh_arguments(&self, config: &SshConfigSource) -> Vec<OsString> {
        let mut words: Vec<OsString> = match config {
            SshConfigSource::Usual => Vec::new(),
            SshConfigSource::None => vec!["-F".into(), "none".into()],
            SshConfigSource::Path(path) => vec!["-F".into(), path.into()],
        };
        words.extend(self.user.iter().flat_map(|user| ["-l".into(), user.into()]));
        words.extend(self.port.iter().map(|port| format!("-p{port}").into()));
        words.extend(self.identity_file.iter().flat_map(|path| ["-i".into(), path.into()]));
        words.push(self.host.clone().into());
        words
    }

    /// Rejects names that `ssh` could read as an option, or a ProxyCommand's shell as syntax.
    pub(super) fn check(&self) -> Result<(), String> {
        let names =
            [("host", Some(&self.host), "._-+:%/=~^"), ("user", self.user.as_ref(), "._-+:%/=@\\")];
        for (part, name, punctuation) in names {
            let Some(name) = name else { continue };
            if name.is_empty() {
                return Err(format!("the {part} name is empty"));
            }
            if name.starts_with('-') {
                return Err(format!("a {part} name cannot start with \"-\""));
            }
            let is_forbidden =
                |c: &char| c.is_ascii() && !c.is_alphanumeric() && !punctuation.contains(*c);
            if let Some(c) = name.chars().find(is_forbidden) {
                return Err(format!("a {part} name cannot hold {c:?}"));
            }
            if !name.is_ascii() && !crate::text::is_visible(name) {
                return Err(format!("a {part} name cannot hold a character that does not print"));
            }
        }
        Ok(())
    }
}

impl std::str::FromStr for SshTarget {
    type Err = String;

    /// `[ssh://][user@]host[:port]`. An IPv6 address needs brackets only before a port.
    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.strip_prefix("ssh://").map_or(text, |rest| rest.trim_end_matches('/'));
        let (user, rest) =
            text.rsplit_once('@').map_or((None, text), |(user, rest)| (Some(user), rest));
        let (host, port) = match rest.strip_prefix('[') {
            Some(rest) => match (rest.strip_suffix(']'), rest.split_once("]:")) {
                (Some(host), _) => (host, None),
                (_, Some((host, port))) => (host, Some(port)),
                _ => return Err("expected [address] or [address]:port".into()),
            },
            None if is_ipv6(rest) => (rest, None),
            None => rest.split_once(':').map_or((rest, None), |(host, port)| (host, Some(port))),
        };
        if host.contains(':') && !is_ipv6(host) {
            return Err(format!("{host:?} is not an IPv6 address"));
        }
        let number = |port: &str| {
            let number = port.parse().ok().filter(|number| *number != 0);
            number.ok_or_else(|| format!("the port {port:?} is not a number from 1 to 65535"))
        };
        let target = Self {
            user: user.map(str::to_owned),
            host: host.to_owned(),
            port: port.map(number).transpose()?,
            ..Self::default()
        };
        target.check().map(|()| target)
    }
}

impl std::fmt::Display for SshTarget {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if let Some(user) = &self.user {
            write!(f, "{user}@")?;
        }
        match self.port {
            Some(port) => f.write_str(&with_port(&self.host, port)),
            None => f.write_str(&self.host),
        }
    }
}

/// Also accepts an address with a zone, such as `fe80::1%eth0`.
pub fn is_ipv6(text: &str) -> bool {
    text.split_once('%').map_or(text, |(address, _zone)| address).parse::<Ipv6Addr>().is_ok()
}

pub(super) fn with_port(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn destinations_are_read_and_written_back() {
        for (text, user, host, port) in [
            ("devbox", None, "devbox", None),
            ("ci@build.example.com:2222", Some("ci"), "build.example.com", Some(2222)),
            ("ssh://ci@build:22/", Some("ci"), "build", Some(22)),
            ("me@corp.example@box", Some("me@corp.example"), "box", None),
            ("CORP\\zoe\u{308}@cafe\u{301}", Some("CORP\\zoe\u{308}"), "cafe\u{301}", None),
            ("::1", None, "::1", None),
            ("fe80::1%eth0", None, "fe80::1%eth0", None),
            ("[::1]", None, "::1", None),
            ("ci@[2001:db8::1]:2222", Some("ci"), "2001:db8::1", Some(2222)),
        ] {
            let target: SshTarget = text.parse().unwrap();
            assert_eq!((target.user.as_deref(), &*target.host, target.port), (user, host, port));
            assert_eq!(target.to_string().parse(), Ok(target));
        }
    }

    #[test]
    fn a_destination_is_never_an_option_or_a_command() {
        for text in [
            "",
            "@a",
            "a:",
            "a:0",
            "a:65536",
            "[::1",
            "[a::b::1]",
            "-oX=y",
            "-l@a",
            "a;b",
            "a\u{202e}",
            "a\u{a0}b",
            "$(a)@b",
        ] {
            assert!(text.parse::<SshTarget>().is_err(), "{text}");
        }
    }
}
