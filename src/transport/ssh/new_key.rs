//! A key that a host has proved it holds, when known_hosts lists no key for that host.

use std::path::PathBuf;
use std::sync::Arc;

use russh::keys::HashAlg;
use russh::keys::ssh_key::public::KeyData;

use super::config::HopOptions;
use crate::protocol::{Fault, FaultCode, hint};

#[derive(Clone, Debug)]
pub struct NewHostKey {
    /// The name under which known_hosts will list the key.
    pub name: String,
    /// Set when the key is that of a jump host, which must be trusted before we can scan past it.
    pub jump_host: Option<String>,
    /// Why the certificate that came with the key is not valid for the host.
    pub bad_certificate: Option<String>,
    pub(super) key: KeyData,
    pub(super) options: Arc<HopOptions>,
}

impl NewHostKey {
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

    /// The file that the key would be added to. `None` under `UserKnownHostsFile none`.
    pub fn file(&self) -> Option<&PathBuf> {
        self.options.user_known_hosts.first()
    }

    pub fn fault(&self) -> Fault {
        let whose = match &self.jump_host {
            Some(name) => format!("the key of the jump host {name}"),
            None => "the host's key".into(),
        };
        let fault = Fault::new(FaultCode::HostKeyUnknown, format!("{whose} is not in known_hosts"));
        let Some(why) = &self.bad_certificate else {
            let advice = hint!["run ", HostsTrust, " on these hosts, and check the fingerprints"];
            return fault.hint(advice);
        };
        let advice = "have the certificate issued again, or check the key itself with ";
        Fault::new(fault.code, format!("{fault}, and its certificate {why}"))
            .hint(hint![advice, HostsTrust])
    }
}
