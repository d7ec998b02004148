//! Parses known_hosts, finds the lines for a host, and appends new keys. We do not use russh's
//! reader, which accepts revoked keys and negated hosts.

use std::fs::{DirBuilder, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::Path;

use data_encoding::BASE64;
use hmac::{Hmac, KeyInit, Mac};
use russh::keys::ssh_key::public::KeyData;
use russh::keys::{Algorithm, Certificate, PublicKey};
use sha1::Sha1;

use super::{algorithms, pattern};

const SALT_BYTES: usize = 20;

pub struct KnownHosts(Vec<KnownHostsLine>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LineMarker {
    Plain,
    Authority,
    Revoked,
    /// A plain line that follows a byte-order mark, so that `ssh` does not apply it. It trusts no
    /// key, but it shows that another key is a changed one.
    Hidden,
}

impl LineMarker {
    pub const ALL: [Self; 4] = [Self::Plain, Self::Authority, Self::Revoked, Self::Hidden];
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KnownHostsEntry {
    pub line: usize,
    pub marker: LineMarker,
    /// `None` if we cannot read the key, though some release of OpenSSH may.
    pub key: Option<KeyData>,
    /// Whether the line names a type of key that a host could show to the native client.
    pub has_native_type: bool,
    /// Whether a byte-order mark keeps `ssh` from applying the line.
    pub is_hidden: bool,
}

struct KnownHostsLine {
    number: usize,
    marker: LineMarker,
    is_hidden: bool,
    hosts: HostField,
    key_type: String,
    /// Decoded only for a line that matches.
    base64: String,
}

enum HostField {
    Patterns(String),
    Hashed { salted: Box<Hmac<Sha1>>, digest: Vec<u8> },
}

impl KnownHosts {
    /// Skips the lines that no release of OpenSSH applies to any host.
    pub fn parse(text: &str) -> Self {
        let lines =
            text.lines().zip(1..).filter_map(|(line, number)| KnownHostsLine::parse(line, number));
        Self(lines.chain(KnownHostsLine::hidden_by_byte_order_mark(text)).collect())
    }

    pub fn find(
        &self,
        name: &str,
        markers: &[LineMarker],
    ) -> impl Iterator<Item = KnownHostsEntry> {
        let lines = self.0.iter().filter(|line| markers.contains(&line.marker));
        lines.filter(move |line| line.hosts.matches(name)).map(KnownHostsLine::entry)
    }
}

impl KnownHostsLine {
    fn parse(line: &str, number: usize) -> Option<Self> {
        let line = line.split('\0').next()?.trim_start_matches([' ', '\t']);
        let mut words = line.split([' ', '\t']).filter(|word| !word.is_empty());
        let (marker, hosts) = match words.next()? {
            // OpenSSH ends a marker at a tab only on a line that has no space.
            "@cert-authority" if line.starts_with("@cert-authority ") || !line.contains(' ') => {
                (LineMarker::Authority, words.next()?)
            }
            // We accept this marker even where OpenSSH would miss it, since it can only refuse.
            "@revoked" => (LineMarker::Revoked, words.next()?),
            other if other.starts_with(['@', '#']) => return None,
            hosts => (LineMarker::Plain, hosts),
        };
        let hosts = match hosts.strip_prefix('|') {
            Some(hashed) => {
                let (salt, digest) = hashed.strip_prefix("1|")?.split_once('|')?;
                let salt = decode_base64(salt).filter(|salt| salt.len() == SALT_BYTES)?;
                let digest = decode_base64(digest)?;
                HostField::Hashed { salted: Box::new(salted(&salt)), digest }
            }
            // A byte that is not UTF-8 must stay one byte, since a pattern's length counts.
            None => HostField::Patterns(hosts.to_ascii_lowercase().replace('\u{fffd}', "\x01")),
        };
        let key_type = words.next()?.to_owned();
        let base64 = words.next()?.trim_end_matches('\r').to_owned();
        Some(Self { number, marker, is_hidden: false, hosts, key_type, base64 })
    }

    /// `ssh` reads the mark as part of the first word. We still let that line refuse a key.
    fn hidden_by_byte_order_mark(text: &str) -> Option<Self> {
        let line = Self::parse(text.strip_prefix('\u{feff}')?.lines().next()?, 1)?;
        let marker = match line.marker {
            LineMarker::Plain | LineMarker::Hidden => LineMarker::Hidden,
            LineMarker::Revoked => LineMarker::Revoked,
            LineMarker::Authority => return None,
        };
        Some(Self { marker, is_hidden: true, ..line })
    }

    fn entry(&self) -> KnownHostsEntry {
        let has_native_type =
            self.key_type.parse().is_ok_and(|key_type| algorithms::is_native(&key_type));
        let Self { number: line, marker, is_hidden, .. } = *self;
        KnownHostsEntry { line, marker, key: self.key(), has_native_type, is_hidden }
    }

    /// Returns the key only if every release of OpenSSH reads the line as that same key.
    fn key(&self) -> Option<KeyData> {
        let blob = decode_base64(&self.base64)?;
        if self.marker == LineMarker::Revoked
            && let Ok(certificate) = Certificate::from_bytes(&blob)
        {
            return Some(certificate.public_key().clone());
        }
        let key = PublicKey::from_bytes(&blob).ok()?;
        // A line may name an RSA key by one of its signature algorithms.
        let named = match self.key_type.as_str() {
            "rsa-sha2-256" | "rsa-sha2-512" => "ssh-rsa",
            other => other,
        };
        let algorithm = key.algorithm();
        let is_security_key =
            matches!(algorithm, Algorithm::SkEd25519 | Algorithm::SkEcdsaSha2NistP256);
        // A security key can sign a host's certificate, but we cannot take it as a host's own key.
        let is_usable = algorithms::is_native(&algorithm)
            || (is_security_key && self.marker != LineMarker::Plain);
        (is_usable && algorithm.as_str() == named && key.to_bytes().ok()? == blob)
            .then(|| key.into())
    }
}

pub fn key_of_line(line: &str) -> Option<KeyData> {
    KnownHostsLine::parse(line, 1)?.key()
}

/// Rejects padding in the middle, which the library accepts and OpenSSH does not.
fn decode_base64(text: &str) -> Option<Vec<u8>> {
    BASE64.decode(text.as_bytes()).ok().filter(|bytes| BASE64.encode(bytes) == text)
}

impl HostField {
    fn matches(&self, name: &str) -> bool {
        match self {
            Self::Patterns(patterns) => pattern::list_matches(patterns.split(','), name),
            Self::Hashed { salted, digest } => {
                Hmac::clone(salted).chain_update(name).verify_slice(digest).is_ok()
            }
        }
    }
}

/// The name that a host is listed under.
pub fn name(host: &str, port: u16) -> String {
    let host = host.to_ascii_lowercase();
    if port == 22 { host } else { format!("[{host}]:{port}") }
}

/// `name` as HashKnownHosts writes it.
pub fn hashed(name: &str) -> String {
    let mut salt = [0; SALT_BYTES];
    fastrand::fill(&mut salt);
    let digest = salted(&salt).chain_update(name).finalize().into_bytes();
    format!("|1|{}|{}", BASE64.encode(&salt), BASE64.encode(&digest))
}

/// Adds a line in one write, so that it cannot be mixed with a line that `ssh` is adding.
pub fn append(path: &Path, hosts: &str, key: &KeyData) -> io::Result<()> {
    if let Some(folder) = path.parent() {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    }
    let mut file = OpenOptions::new().read(true).append(true).create(true).open(path)?;
    let mut last = [b'\n'];
    if let Some(end) = file.metadata()?.len().checked_sub(1) {
        file.read_exact_at(&mut last, end)?;
    }
    let key = PublicKey::from(key.clone()).to_openssh().map_err(io::Error::other)?;
    let newline = if last == [b'\n'] { "" } else { "\n" };
    file.write_all(format!("{newline}{hosts} {key}\n").as_bytes())
}

fn salted(salt: &[u8]) -> Hmac<Sha1> {
    Hmac::new_from_slice(salt).expect("HMAC takes a key of any length")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const KEY: &str =
        "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8g";
    const ALL: &[LineMarker] = &LineMarker::ALL;

    fn line() -> impl Strategy<Value = String> {
        let pattern = r"!?([abéA.*?]{1,3}|\[[ab*]{1,2}\]:[2*])";
        let hosts = prop_oneof![
            4 => prop::collection::vec(pattern, 1..4).prop_map(|patterns| patterns.join(",")),
            1 => "[ab]{1,2}".prop_map(|name| hashed(&name)),
        ];
        ("(@revoked |@cert-authority |# | |||)", hosts, "[ \t]{1,2}", "( note)?\r?\n")
            .prop_map(|(marker, hosts, gap, end)| format!("{marker}{hosts}{gap}{KEY}{end}"))
    }

    proptest! {
        #![proptest_config(crate::seeded(128))]

        #[test]
        fn a_name_matches_the_lines_that_ssh_keygen_finds(
            lines in prop::collection::vec(line(), 1..24),
            host in "[abé]{1,2}(\\.a)?",
            port in prop::sample::select(&[22, 2][..]),
        ) {
            let text = lines.concat();
            let name = name(&host, port);
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, &text).unwrap();
            let mut keygen = std::process::Command::new("ssh-keygen");
            let found = keygen.args(["-F", &name, "-f"]).arg(file.path()).output().unwrap().stdout;
            let found = String::from_utf8(found).unwrap();
            let theirs = found.lines().filter_map(|line| Some(line.split_once(" found: line ")?.1.trim()));
            let ours = KnownHosts::parse(&text);
            let ours = ours.find(&name, ALL).map(|entry| match entry.marker {
                LineMarker::Plain => entry.line.to_string(),
                LineMarker::Authority => format!("{} CA", entry.line),
                LineMarker::Revoked => format!("{} REVOKED", entry.line),
                LineMarker::Hidden => unreachable!("no line has a byte-order mark"),
            });
            prop_assert_eq!(ours.collect::<Vec<_>>(), theirs.collect::<Vec<_>>());
        }

        #[test]
        fn an_added_key_is_found_whatever_came_before(before in "(\\PC|[|@=\r\n\t ]|\\|1\\|){0,60}", hash: bool) {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, &before).unwrap();
            let key = PublicKey::from_openssh(KEY).unwrap().into();
            append(file.path(), &if hash { hashed("box") } else { "box".into() }, &key).unwrap();
            let after = std::fs::read_to_string(&file).unwrap();
            prop_assert!(after.starts_with(&before));
            let after = KnownHosts::parse(&after);
            prop_assert_eq!(after.find("box", ALL).map(|entry| entry.key).collect::<Vec<_>>(), [Some(key)]);
            prop_assert_eq!(after.find("boxer", ALL).count(), 0);
        }
    }
}
