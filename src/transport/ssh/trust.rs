//! Checks the key that a host shows against the user's known_hosts files, and records new keys.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use russh::Preferred;
use russh::keys::ssh_key::certificate::CertType;
use russh::keys::ssh_key::public::KeyData;
use russh::keys::{Certificate, HashAlg, PublicKeyOrCertificate};

use super::config::{HopOptions, NewKeyPolicy};
use super::failure::{ConnectFailure, ConnectResult};
use super::faults::bad_config;
use super::file_cache::FileCache;
use super::known_hosts::{self, KnownHosts, KnownHostsEntry, LineMarker};
use super::{NewHostKey, pattern};
use crate::protocol::{Fault, FaultCode, hint};
use crate::text::quote;

/// Every known_hosts file that a client has read.
#[derive(Default)]
pub struct HostKeyStore {
    files: FileCache<KnownHosts>,
    writing: Mutex<()>,
}

/// The lines of those files that apply to one host.
pub struct HostKeyListing<'a> {
    trust: &'a HostKeyStore,
    options: &'a Arc<HopOptions>,
    name: String,
    /// The name without the port, if the port is not 22. OpenSSH also looks up this name.
    bare_name: Option<String>,
    /// The lines for `name`, then the authorities and revocations for `bare_name`.
    entries: Vec<(&'a PathBuf, KnownHostsEntry)>,
    /// How many of `entries` are for `name`.
    own_entries: usize,
}

struct ListedKey<'a> {
    file: &'a PathBuf,
    line: usize,
    key: &'a KeyData,
}

impl HostKeyStore {
    pub fn listing<'a>(&'a self, options: &'a Arc<HopOptions>) -> HostKeyListing<'a> {
        let bare = options.key_name().to_ascii_lowercase();
        let name = options.known_hosts_name();
        let bare_name = (bare != name).then_some(bare);
        let mut entries = self.find(options, &name, &LineMarker::ALL);
        let own_entries = entries.len();
        if let Some(bare) = &bare_name {
            entries.extend(self.find(options, bare, &[LineMarker::Authority, LineMarker::Revoked]));
        }
        HostKeyListing { trust: self, options, name, bare_name, entries, own_entries }
    }

    /// Reads the files again first, since another key may have been added after `new` was scanned.
    pub fn record(&self, new: &NewHostKey) -> Result<(), Fault> {
        let _writing = self.writing.lock().expect("no holder panics");
        let listing = self.listing(&new.options);
        listing.refuse_revoked(&new.key)?;
        if listing.lists_key(&new.key)? {
            return Ok(());
        }
        let unrecorded = |why: String| {
            Fault::new(FaultCode::HostKeyUnknown, format!("cannot record the host's key: {why}"))
                .hint("set UserKnownHostsFile in ssh_config to a file that you can write")
        };
        let file = new.file().ok_or_else(|| unrecorded("UserKnownHostsFile is none".into()))?;
        let host = new.options.key_name();
        if host.contains(|c: char| c.is_whitespace() || "*?!,#|@".contains(c)) {
            return Err(unrecorded(format!("known_hosts would read {host:?} as a pattern")));
        }
        let hashed = new.options.hash_known_hosts.then(|| known_hosts::hashed(&new.name));
        known_hosts::append(file, hashed.as_ref().unwrap_or(&new.name), &new.key)
            .map_err(|error| unrecorded(format!("{}: {error}", file.display())))?;
        match self.listing(&new.options).lists_key(&new.key)? {
            true => Ok(()),
            false => Err(unrecorded(format!("{} does not keep what is written", file.display()))),
        }
    }

    fn find<'a>(
        &self,
        options: &'a HopOptions,
        name: &str,
        markers: &[LineMarker],
    ) -> Vec<(&'a PathBuf, KnownHostsEntry)> {
        let mut found = Vec::new();
        for path in options.user_known_hosts.iter().chain(&options.global_known_hosts) {
            // To OpenSSH too, a file that cannot be read lists nothing.
            if let Ok(file) = self.files.get(path, KnownHosts::parse) {
                found.extend(file.find(name, markers).map(|entry| (path, entry)));
            }
        }
        found
    }
}

impl HostKeyListing<'_> {
    /// Requires the system's `ssh` if a line that we cannot read could make `ssh` refuse a key that
    /// we would accept. If the host has a readable plain line, only a revocation could do that.
    pub fn require_readable(&self) -> ConnectResult<()> {
        let has_plain_key = self.marked(LineMarker::Plain).next().is_some();
        self.find_unreadable(|entry| entry.marker == LineMarker::Revoked || !has_plain_key)
    }

    /// Requires the system's `ssh` if such a line could make it accept a key that we would refuse.
    pub fn prefer_readable(&self) -> ConnectResult<()> {
        self.find_unreadable(|entry| entry.marker == LineMarker::Authority || entry.has_native_type)
    }

    /// Fails if a line that `ssh` cannot see might refuse the host's key. When `ssh` connects, we
    /// never see that key, so we cannot apply the line ourselves.
    pub fn require_visible_to_ssh(&self) -> Result<(), Fault> {
        let has_plain_key = self.marked(LineMarker::Plain).next().is_some();
        let matters = |entry: &KnownHostsEntry| {
            entry.is_hidden && (entry.marker == LineMarker::Revoked || !has_plain_key)
        };
        let Some((file, _)) = self.entries.iter().find(|(_, entry)| matters(entry)) else {
            return Ok(());
        };
        let file = file.display();
        let message =
            format!("the host needs the system's ssh, which cannot see its line at {file}:1");
        Err(bad_config(message).hint("save that file without a byte-order mark"))
    }

    fn find_unreadable(&self, matters: impl Fn(&KnownHostsEntry) -> bool) -> ConnectResult<()> {
        let mut entries = self.entries.iter();
        match entries.find(|(_, entry)| entry.key.is_none() && matters(entry)) {
            Some((file, KnownHostsEntry { line, .. })) => Err(ConnectFailure::unsupported(
                format!("the native client cannot read the key at {}:{line}", file.display()),
            )),
            None => Ok(()),
        }
    }

    /// The listed key that the host is most likely to show. It tells us, without a connection,
    /// which other hosts share this sshd.
    pub fn likely_key(&self) -> Option<KeyData> {
        let keys = self.marked(LineMarker::Plain).map(|listed| listed.key);
        keys.min_by_key(|key| (!key.is_ed25519(), !key.is_ecdsa())).cloned()
    }

    /// The marker and key of each line, without its file and line number.
    pub fn keys(&self) -> Vec<(LineMarker, Option<KeyData>)> {
        self.entries.iter().map(|(_, entry)| (entry.marker, entry.key.clone())).collect()
    }

    /// The algorithms to offer. As in `ssh`, only the lines for the host's own port choose the key
    /// type, and of those only the first line of each type.
    pub fn offer(&self) -> ConnectResult<Preferred> {
        let entries = self.entries[..self.own_entries].to_vec();
        let own = HostKeyListing { name: self.name.clone(), bare_name: None, entries, ..*self };
        let mut first_keys: Vec<&KeyData> = Vec::new();
        // A hidden line must not make us ask for another key than the one that `ssh` would refuse.
        let is_all_hidden =
            self.entries.iter().all(|(_, entry)| entry.marker == LineMarker::Hidden);
        let marker = if is_all_hidden { LineMarker::Hidden } else { LineMarker::Plain };
        for ListedKey { key, .. } in own.marked(marker) {
            if first_keys.iter().all(|first| first.algorithm() != key.algorithm()) {
                first_keys.push(key);
            }
        }
        let unrevoked = first_keys.into_iter().filter(|key| own.refuse_revoked(key).is_ok());
        let on_file: Vec<_> = unrevoked.map(KeyData::algorithm).collect();
        let has_authority = own.marked(LineMarker::Authority).next().is_some();
        self.options.algorithms.offer(&on_file, has_authority).map_err(ConnectFailure::unsupported)
    }

    /// Like [`check`](Self::check), but records a new key where ssh_config says to.
    pub fn check_or_record(
        &self,
        host_key: &PublicKeyOrCertificate,
        address: Option<IpAddr>,
    ) -> ConnectResult<()> {
        match self.check(host_key, address) {
            Err(ConnectFailure::UnknownKey(new))
                if self.options.new_keys == NewKeyPolicy::Accept && new.file().is_some() =>
            {
                match self.trust.record(&new) {
                    // A file that cannot be written does not stop OpenSSH either.
                    Err(fault) if fault.code == FaultCode::HostKeyUnknown => {
                        tracing::warn!(host = new.name, "{fault}");
                        Ok(())
                    }
                    recorded => recorded.map_err(ConnectFailure::Refused),
                }
            }
            verdict => verdict,
        }
    }

    /// `address` is the server's address, when there is no proxy.
    pub fn check(
        &self,
        host_key: &PublicKeyOrCertificate,
        address: Option<IpAddr>,
    ) -> ConnectResult<()> {
        // The files may have changed since the connection was begun.
        self.require_readable().map_err(|failure| ConnectFailure::Refused(failure.into()))?;
        match self.verify(host_key, address).map_err(ConnectFailure::Refused)? {
            Some(new) => Err(ConnectFailure::UnknownKey(new.into())),
            None => Ok(()),
        }
    }

    /// Returns the key if it is new, and `None` if it is trusted.
    fn verify(
        &self,
        host_key: &PublicKeyOrCertificate,
        address: Option<IpAddr>,
    ) -> Result<Option<NewHostKey>, Fault> {
        let options = self.options;
        let key = KeyData::from(host_key.public_key());
        let min_bits = options.algorithms.min_rsa_bits;
        if let Some(bits) = key.rsa().map(|rsa| rsa.key_size()).filter(|bits| *bits < min_bits) {
            let message =
                format!("the host's RSA key has {bits} bits; RequiredRSASize is {min_bits}");
            let hint = "give the host a longer key with `ssh-keygen -t ed25519`";
            return Err(Fault::new(FaultCode::ConnectFailed, message).hint(hint));
        }
        let local = address.is_some_and(|address| address.is_loopback());
        if local && options.trust_localhost && options.host_key_alias.is_none() {
            return Ok(None);
        }
        self.refuse_revoked(&key)?;
        let mut bad_certificate = None;
        if let Some(certificate) = host_key.certificate() {
            self.refuse_revoked(certificate.signature_key())?;
            let Err(why) = self.check_certificate(certificate) else { return Ok(None) };
            if !options.algorithms.host_keys.has_key_type(&key.algorithm()) {
                let message = format!("the host's certificate {why}");
                let hint = "HostKeyAlgorithms allows only certificates: have a good one issued";
                return Err(Fault::new(FaultCode::HostKeyUnknown, message).hint(hint));
            }
            bad_certificate = Some(why);
        }
        if let Some(address) = address.filter(|_| options.check_host_ip && !local) {
            let name = known_hosts::name(&address.to_string(), options.port);
            let entries = self.trust.find(options, &name, &[LineMarker::Plain, LineMarker::Hidden]);
            let own_entries = entries.len();
            let at_address =
                HostKeyListing { name, bare_name: None, entries, own_entries, ..*self };
            at_address.require_readable()?;
            at_address.lists_key(&key)?;
        }
        if self.lists_key(&key)? {
            return Ok(None);
        }
        Ok(Some(NewHostKey { bad_certificate, ..NewHostKey::new(key, options.clone()) }))
    }

    /// Fails if the host is listed only with other keys, whatever their type.
    fn lists_key(&self, key: &KeyData) -> Result<bool, Fault> {
        if let Some(listed) = self.marked(LineMarker::Plain).find(|listed| listed.key == key) {
            tracing::debug!(file = ?listed.file, listed.line, "known_hosts lists the host's key");
            return Ok(true);
        }
        let visible = self.marked(LineMarker::Plain).next();
        let is_visible = visible.is_some();
        let hidden = || self.marked(LineMarker::Hidden).find(|listed| listed.key != key);
        if let Some(ListedKey { file, line, .. }) = visible.or_else(hidden) {
            let name = quote(&self.name);
            let file = file.to_string_lossy();
            let message = format!(
                "the host's key is now {} {}, not the one at {file}:{line}; someone may be intercepting the connection",
                key.algorithm(),
                key.fingerprint(HashAlg::Sha256),
            );
            let removal = match is_visible {
                true => format!("run `ssh-keygen -R {name} -f {}`", quote(&file)),
                false => "delete that line, which a byte-order mark hides from `ssh`".to_owned(),
            };
            let hint = hint![format!("if you know why it changed, {removal}, then "), HostsTrust];
            return Err(Fault::new(FaultCode::HostKeyChanged, message).hint(hint));
        }
        let bare = self.bare_name.iter();
        let mut entries =
            bare.flat_map(|name| self.trust.find(self.options, name, &[LineMarker::Plain]));
        Ok(entries.any(|(_, entry)| entry.key.as_ref() == Some(key)))
    }

    fn refuse_revoked(&self, key: &KeyData) -> Result<(), Fault> {
        let mut revoked = self.marked(LineMarker::Revoked);
        let Some(ListedKey { file, line, .. }) = revoked.find(|listed| listed.key == key) else {
            return Ok(());
        };
        let file = file.display();
        let message = format!("the host's key, or its signer's, is revoked at {file}:{line}");
        Err(Fault::new(FaultCode::HostKeyRevoked, message)
            .hint(hint!["give the host a new key, then run ", HostsTrust]))
    }

    /// The error completes "its certificate …". The library's own check passes a certificate that
    /// was issued to another host, or to a user.
    fn check_certificate(&self, certificate: &Certificate) -> Result<(), String> {
        let options = self.options;
        let signer = certificate.signature_key();
        let now = u64::try_from(jiff::Timestamp::now().as_second()).unwrap_or_default();
        let name = options.key_name();
        let principals = certificate.valid_principals();
        let names_host = if options.wildcard_principals {
            principals.iter().any(|principal| pattern::matches(principal, name))
        } else {
            principals.is_empty() || principals.iter().any(|principal| principal == name)
        };
        let algorithm = certificate.signature().algorithm();
        Err(if !self.marked(LineMarker::Authority).any(|listed| listed.key == signer) {
            "is from an authority that known_hosts does not list for it".into()
        } else if certificate
            .validate_at(certificate.valid_after(), [&signer.fingerprint(HashAlg::Sha256)])
            .is_err()
        {
            "has a bad signature".into()
        } else if certificate.cert_type() != CertType::Host {
            "is a user's".into()
        } else if now < certificate.valid_after() {
            "is not valid yet".into()
        } else if now >= certificate.valid_before() {
            "has expired".into()
        } else if !names_host {
            format!("does not name {name}")
        } else if !certificate.critical_options().is_empty() {
            "has critical options".into()
        } else if !options.algorithms.authorities.has(algorithm.as_str()) {
            format!("is signed with {algorithm}, which CASignatureAlgorithms leaves out")
        } else {
            return Ok(());
        })
    }

    /// The keys that we can read on the lines with this marker.
    fn marked(&self, marker: LineMarker) -> impl Iterator<Item = ListedKey<'_>> {
        let entries = self.entries.iter().filter(move |(_, entry)| entry.marker == marker);
        entries.filter_map(|(file, entry)| {
            Some(ListedKey { file, line: entry.line, key: entry.key.as_ref()? })
        })
    }
}

/// Tests the rules that a loopback server, or the installed `ssh`, cannot exercise.
#[cfg(test)]
mod tests {
    use std::time::Duration;

    use russh::keys::PrivateKey;
    use russh::keys::ssh_key::certificate::Builder;
    use russh::keys::ssh_key::private::Ed25519Keypair;

    use super::*;
    use crate::transport::ssh::config::ConfigResolver;
    use crate::transport::ssh::timer::ConnectTimer;
    use crate::transport::ssh::{SshConfigSource, SshTarget};

    fn key(seed: u8) -> PrivateKey {
        Ed25519Keypair::from_seed(&[seed; 32]).into()
    }

    /// The verdict on the host `box` at 192.0.2.1. Each known_hosts line is a pattern and a key
    /// seed.
    async fn refusal(
        setting: &str,
        known: &[(&str, u8)],
        host_key: &PublicKeyOrCertificate,
    ) -> Option<FaultCode> {
        let folder = tempfile::tempdir().unwrap();
        let config = folder.path().join("config");
        let file = folder.path().join("known");
        for (hosts, seed) in known {
            known_hosts::append(&file, hosts, key(*seed).public_key().key_data()).unwrap();
        }
        let text = format!("{setting}\nUserKnownHostsFile {file:?}\nGlobalKnownHostsFile none");
        std::fs::write(&config, text).unwrap();
        let target = SshTarget { config: SshConfigSource::Path(config), .."box".parse().unwrap() };
        let options = ConfigResolver::new(Arc::default())
            .resolve(&target, &ConnectTimer::new(Duration::ZERO))
            .await
            .unwrap();
        let verdict =
            HostKeyStore::default().listing(&options).check(host_key, Some([192, 0, 2, 1].into()));
        verdict.err().map(|failure| Fault::from(failure).code)
    }

    #[tokio::test]
    async fn check_host_ip_refuses_another_key_at_the_address() {
        let known = [("box", 1), ("192.0.2.1", 2)];
        let host_key = key(1).public_key().clone().into();
        assert_eq!(
            refusal("CheckHostIP yes", &known, &host_key).await,
            Some(FaultCode::HostKeyChanged)
        );
        assert_eq!(refusal("CheckHostIP yes", &known[..1], &host_key).await, None);
        assert_eq!(refusal("CheckHostIP no", &known, &host_key).await, None);
        let local_only = "NoHostAuthenticationForLocalhost yes";
        assert_eq!(refusal(local_only, &[], &host_key).await, Some(FaultCode::HostKeyUnknown));
    }

    #[tokio::test]
    async fn a_user_certificate_is_not_valid_for_a_host() {
        let certificate = |kind| {
            let mut builder = Builder::new([0; 16], key(1).public_key(), 0, u64::MAX).unwrap();
            builder.cert_type(kind).unwrap().valid_principal("box").unwrap();
            builder.sign(&key(2)).unwrap().into()
        };
        let hosts = certificate(CertType::Host);
        let users = certificate(CertType::User);
        let authority = [("@cert-authority *", 2)];
        let plain = [("box", 1)];
        assert_eq!(refusal("", &authority, &hosts).await, None);
        assert_eq!(refusal("", &authority, &users).await, Some(FaultCode::HostKeyUnknown));
        assert_eq!(refusal("", &plain, &users).await, None);
        let only_certificates = "HostKeyAlgorithms ssh-ed25519-cert-v01@openssh.com";
        assert_eq!(
            refusal(only_certificates, &plain, &users).await,
            Some(FaultCode::HostKeyUnknown)
        );
    }
}
