//! Turns ssh_config's algorithm lists into the offer that russh makes to a host. The offer holds
//! only algorithms that russh has and that the lists allow.

use russh::keys::{Algorithm, HashAlg};
use russh::{AlgorithmKind, Preferred, cipher, compression, kex, mac};
use serde::{Deserialize, Serialize};

use super::pattern;

/// This and the next three lists are the defaults on a machine without `ssh`.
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

/// Algorithm names joined by commas, in order of preference.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AlgorithmList(String);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AlgorithmSettings {
    pub kex: AlgorithmList,
    pub ciphers: AlgorithmList,
    pub macs: AlgorithmList,
    pub host_keys: AlgorithmList,
    /// Whether the user chose the order of `host_keys`. OpenSSH then does not reorder the list.
    pub host_keys_ordered: bool,
    pub user_keys: AlgorithmList,
    pub authorities: AlgorithmList,
    pub compression: bool,
    pub min_rsa_bits: u32,
}

struct HostKeyOffer {
    algorithm: Algorithm,
    is_certificate: bool,
}

impl AlgorithmList {
    /// A setting that starts with `+` appends to the defaults, `^` prepends, and `-` removes.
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
        let first = patterns.clone().zip(self.names()).next();
        let covers_all = self.names().all(|name| pattern::list_matches(patterns.clone(), name));
        first.is_some_and(|(wanted, name)| pattern::matches(wanted, name))
            && (setting.starts_with('^') || covers_all)
    }

    /// Whether the list allows a signature algorithm for keys of this type.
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

    fn usable<T: for<'a> TryFrom<&'a str>>(&self, option: &str) -> Result<Vec<T>, String> {
        let usable: Vec<_> = self.names().filter_map(|name| name.try_into().ok()).collect();
        if usable.is_empty() { Err(nothing_usable(option)) } else { Ok(usable) }
    }
}

fn nothing_usable(option: &str) -> String {
    format!("the native client has none of ssh_config's {option}")
}

/// Whether the native client can sign and verify with keys of this type.
pub fn is_native(key_type: &Algorithm) -> bool {
    matches!(key_type, Algorithm::Ed25519 | Algorithm::Ecdsa { .. } | Algorithm::Rsa { .. })
}

impl AlgorithmSettings {
    /// Whether ssh_config allows one of `names`, so that `ssh` could agree on it.
    pub fn allows(&self, kind: &AlgorithmKind, names: &[String]) -> bool {
        let list = match kind {
            AlgorithmKind::Kex => &self.kex,
            AlgorithmKind::Key => &self.host_keys,
            AlgorithmKind::Cipher => &self.ciphers,
            AlgorithmKind::Mac => &self.macs,
            AlgorithmKind::Compression => return false,
        };
        names.iter().any(|name| list.has(name))
    }

    /// The host key algorithms in the order that `ssh` asks for them. A host shows only one of its
    /// keys, so the order decides which key is checked.
    fn host_key_order(&self, on_file: &[Algorithm], has_authority: bool) -> Vec<HostKeyOffer> {
        let rank =
            |name: &str| self.host_keys.names().position(|listed| pattern::matches(listed, name));
        let mut offers = Vec::new();
        for algorithm in Preferred::DEFAULT.key.iter() {
            let is_on_file = on_file.iter().any(|listed| match algorithm {
                Algorithm::Rsa { .. } => matches!(listed, Algorithm::Rsa { .. }),
                other => listed == other,
            });
            let names = [(algorithm.to_certificate_type(), true), (algorithm.to_string(), false)];
            for (name, is_certificate) in names {
                let is_wanted = is_on_file || (is_certificate && has_authority);
                let offer = HostKeyOffer { algorithm: algorithm.clone(), is_certificate };
                offers.extend(rank(&name).map(|rank| (is_wanted, rank, offer)));
            }
        }
        // `ssh` keeps the order if the user chose it, or if known_hosts has the first key type.
        offers.sort_by_key(|(_, rank, _)| *rank);
        let is_best_on_file =
            offers.first().is_some_and(|(_, _, best)| on_file.contains(&best.algorithm));
        if !self.host_keys_ordered && !is_best_on_file {
            offers.sort_by_key(|(is_wanted, _, _)| !is_wanted);
        }
        offers.into_iter().map(|(_, _, offer)| offer).collect()
    }

    /// `on_file` has the types of the host's keys in known_hosts. An error says why we need `ssh`.
    pub fn offer(&self, on_file: &[Algorithm], has_authority: bool) -> Result<Preferred, String> {
        let mut plain = Vec::new();
        let mut certified = Vec::new();
        let offers = self.host_key_order(on_file, has_authority);
        // russh asks for all certificates before any key, so one that follows a key is left out.
        for HostKeyOffer { algorithm, is_certificate } in offers {
            if !is_certificate {
                plain.push(algorithm);
            } else if plain.is_empty() {
                certified.push(algorithm);
            } else if has_authority && !plain.contains(&algorithm) {
                return Err("HostKeyAlgorithms puts a certificate after a plain key".to_owned());
            }
        }
        if plain.is_empty() && certified.is_empty() {
            return Err(nothing_usable("HostKeyAlgorithms"));
        }
        let mut kex = self.kex.usable("KexAlgorithms")?;
        kex.extend([kex::EXTENSION_SUPPORT_AS_CLIENT, kex::EXTENSION_OPENSSH_STRICT_KEX_AS_CLIENT]);
        let mut ciphers = self.ciphers.usable("Ciphers")?;
        // russh knows these names; OpenSSH would refuse them in ssh_config.
        ciphers.retain(|name| ![cipher::NONE, cipher::CLEAR].contains(name));
        kex.retain(|name| *name != kex::NONE);
        // The usual ciphers need no MAC, so an unusable list of MACs is not an error yet.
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
