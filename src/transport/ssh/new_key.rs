//! new key

use std::path::PathBuf;
use std::sync::Arc;

use russh::keys::HashAlg;
use russh::keys::ssh_key::public::KeyData;

use super::config::HopOptions;
use crate::protocol::{Code, Fault, hint};

/// A key that a host has shown it holds, when known_hosts has none for it.
#[derive(Clone, Debug)]
pub struct NewKey {
    /// What known_hosts will list it under.
    pub name: String,
    /// Set when the key is that of a jump host, which must be trusted before we can look past it.
    pub jump_host: Option<String>,
    /// Why the certificate that came with the key does not vouch for it.
    pub bad_certificate: Option<String>,
    pub(super) key: KeyData,
    pub(super) options: Arc<HopOptions>,
}

impl NewKey {
    pub(super) fn new(key: KeyData, options: Arc<HopOptions>) -> Self {
        let name = options.known_hosts_name();
        Self { name, jump_host: None, bad_certificate: None, key, options }
    }

    pub fn algorithm(&self) -> String {
        self.key.algorithm().to_string()
    }

    pub fn fingerprint(&self) -> String {
        self.key.fingerprint(HashAlg::Sha256).to_string()
    }

    /// Where it would be recorded; `None` under `UserKnownHostsFile none`.
    pub fn file(&self) -> Option<&PathBuf> {
        self.options.user_known_hosts.first()
    }

    pub fn fault(&self) -> Fault {
        let whose = match &self.jump_host {
            Some(name) => format!("the key of the jump host {name}"),
            None => "the host's key".into(),
        };
        let fault = Fault::new(Code::HostKeyUnknown, format!("{whose} is not in known_hosts"));
        let Some(why) = &self.bad_certificate else {
            return fault.hint(hint![
                "run ",
                HostsTrust,
                " on these hosts, and check the fingerprints"
            ]);
        };
        let advice = "have the certificate issued again, or check the key itself with ";
        Fault::new(fault.code, format!("{fault}, and its certificate {why}"))
            .hint(hint![advice, HostsTrust])
    }
}
