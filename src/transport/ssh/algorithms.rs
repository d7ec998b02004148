//! ssh_config's algorithm lists, cut down to what russh has. We never offer what they leave out.

use russh::keys::{Algorithm, HashAlg};
use russh::{Preferred, cipher, compression, kex, mac};

use super::failure::unsupported;
use super::pattern;
use crate::protocol::Fault;

/// The defaults where no `ssh` gives its own.
pub const KEX: &str = "mlkem768x25519-sha256,sntrup761x25519-sha512,\
    sntrup761x25519-sha512@openssh.com,curve25519-sha256,curve25519-sha256@libssh.org,\
    ecdh-sha2-nistp256,ecdh-sha2-nistp384,ecdh-sha2-nistp521,diffie-hellman-group-exchange-sha256,\
    diffie-hellman-group16-sha512,diffie-hellman-group14-sha256";
pub const CIPHERS: &str = "chacha20-poly1305@openssh.com,aes128-gcm@openssh.com,\
    aes256-gcm@openssh.com,aes128-ctr,aes192-ctr,aes256-ctr";
pub const MACS: &str =
    "hmac-sha2-256-etm@openssh.com,hmac-sha2-512-etm@openssh.com,hmac-sha2-256,hmac-sha2-512";
pub const KEYS: &str = "ssh-ed25519-cert-v01@openssh.com,ecdsa-sha2-nistp256-cert-v01@openssh.com,\
    ecdsa-sha2-nistp384-cert-v01@openssh.com,ecdsa-sha2-nistp521-cert-v01@openssh.com,\
    sk-ssh-ed25519-cert-v01@openssh.com,sk-ecdsa-sha2-nistp256-cert-v01@openssh.com,\
    rsa-sha2-512-cert-v01@openssh.com,rsa-sha2-256-cert-v01@openssh.com,ssh-ed25519,\
    ecdsa-sha2-nistp256,ecdsa-sha2-nistp384,ecdsa-sha2-nistp521,sk-ssh-ed25519@openssh.com,\
    sk-ecdsa-sha2-nistp256@openssh.com,rsa-sha2-512,rsa-sha2-256";

pub const RSA_HASHES: [Option<HashAlg>; 3] = [Some(HashAlg::Sha512), Some(HashAlg::Sha256), None];

/// Names joined by commas, most wanted first.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct List(String);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Algorithms {
    pub kex: List,
    pub ciphers: List,
    pub macs: List,
    pub host_keys: List,
    /// Whether the user has put `host_keys` in order, which OpenSSH then keeps to.
    pub host_keys_ordered: bool,
    pub user_keys: List,
    pub authorities: List,
    pub compression: bool,
    pub least_rsa_bits: u32,
}

impl List {
    /// `+` adds to the defaults, `^` goes before them and `-` takes from them.
    pub fn new(setting: Option<&str>, defaults: &str) -> Self {
        Self(match setting.map(|setting| (setting, setting.split_at_checked(1))) {
            None => defaults.to_owned(),
            Some((_, Some(("+", more)))) => format!("{defaults},{more}"),
            Some((_, Some(("^", first)))) => format!("{first},{defaults}"),
            Some((_, Some(("-", out)))) => {
                let stays = |name: &&str| !pattern::list_matches(out.split(','), name);
                defaults.split(',').filter(stays).collect::<Vec<_>>().join(",")
            }
            Some((setting, _)) => setting.to_owned(),
        })
    }

    pub fn has(&self, name: &str) -> bool {
        pattern::list_matches(self.names(), name)
    }

    /// Whether `setting` gives an order, and would yield this list.
    pub fn is_ordered_by(&self, setting: &str) -> bool {
        let patterns = setting.trim_start_matches('^').split(',');
        let leads = patterns
            .clone()
            .zip(self.names())
            .next()
            .is_some_and(|(it, name)| pattern::matches(it, name));
        leads
            && (setting.starts_with('^')
                || self.names().all(|name| pattern::list_matches(patterns.clone(), name)))
    }

    /// Whether a key of this type could sign in some way that the list allows.
    pub fn has_key_type(&self, key_type: &Algorithm) -> bool {
        match key_type {
            Algorithm::Rsa { .. } => {
                RSA_HASHES.into_iter().any(|hash| self.has(Algorithm::Rsa { hash }.as_str()))
            }
            other => self.has(other.as_str()),
        }
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        self.0.split(',')
    }

    fn usable<T: for<'a> TryFrom<&'a str>>(&self, option: &str) -> Result<Vec<T>, Fault> {
        let usable: Vec<_> = self.names().filter_map(|name| name.try_into().ok()).collect();
        if usable.is_empty() {
            Err(unsupported(format!("{option} {}", self.0)))
        } else {
            Ok(usable)
        }
    }
}

impl Algorithms {
    /// Asks first for the key types `on_file`, since a host shows only one of its keys.
    pub fn offer(&self, on_file: &[Algorithm], has_authority: bool) -> Result<Preferred, Fault> {
        let on_file = if self.host_keys_ordered { &[] } else { on_file };
        let known = |offered: &Algorithm| match offered {
            Algorithm::Rsa { .. } => on_file.iter().any(|it| matches!(it, Algorithm::Rsa { .. })),
            other => on_file.contains(other),
        };
        let host_keys = |name_of: fn(&Algorithm) -> String| {
            let all = Preferred::DEFAULT.key.into_owned().into_iter();
            let place =
                |name: String| self.host_keys.names().position(|it| pattern::matches(it, &name));
            let mut all: Vec<_> = all.filter_map(|it| Some((place(name_of(&it))?, it))).collect();
            all.sort_by_key(|(place, algorithm)| (!known(algorithm), *place));
            all.into_iter().map(|(_, algorithm)| algorithm).collect::<Vec<_>>()
        };
        let plain = host_keys(Algorithm::to_string);
        let mut certified = host_keys(Algorithm::to_certificate_type);
        if !has_authority && plain.iter().any(known) {
            // Certificates go first on the wire, and one of another type would hide the key we know.
            certified.retain(|algorithm| plain.first() == Some(algorithm));
        }
        if plain.is_empty() && certified.is_empty() {
            return Err(unsupported(format!("HostKeyAlgorithms {}", self.host_keys.0)));
        }
        let mut kex = self.kex.usable("KexAlgorithms")?;
        kex.extend([kex::EXTENSION_SUPPORT_AS_CLIENT, kex::EXTENSION_OPENSSH_STRICT_KEX_AS_CLIENT]);
        let mut ciphers = self.ciphers.usable("Ciphers")?;
        // russh knows these names; OpenSSH would refuse them in ssh_config.
        ciphers.retain(|name| ![cipher::NONE, cipher::CLEAR].contains(name));
        kex.retain(|name| *name != kex::NONE);
        // The usual ciphers need no MAC, so a list that we cannot use is not yet a fault.
        let macs: Vec<mac::Name> = self.macs.usable("MACs").unwrap_or_default();
        let mut compression = vec![compression::NONE, compression::ZLIB_LEGACY];
        if self.compression {
            compression.reverse();
        }
        Ok(Preferred {
            kex: kex.into(),
            key: plain.into(),
            host_key_certificates: certified.into(),
            cipher: ciphers.into(),
            mac: macs.into(),
            compression: compression.into(),
        })
    }
}
