//! Scans the keys of the given hosts, passes the new ones to a confirmation callback, and adds the
//! confirmed keys to known_hosts. Returns one [`HostTrust`] for each host.

use std::path::PathBuf;
use std::sync::Arc;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::{Fleet, FleetReport, ReportEntry, WorkContext};
use crate::inventory::{Host, HostName};
use crate::protocol::{Fault, FaultCode};
use crate::transport::HostRoute;
use crate::transport::ssh::NewHostKey;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HostTrust {
    /// The keys on the route to the host that known_hosts lacked, with those of jump hosts first.
    pub keys: Vec<ScannedKey>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ScannedKey {
    /// The name under which known_hosts lists the key.
    pub name: String,
    pub algorithm: String,
    pub fingerprint: String,
    pub file: Option<PathBuf>,
    /// Set when the key is that of a jump host.
    pub jump_host: Option<String>,
    /// Why the certificate that came with the key is not valid for the host.
    pub bad_certificate: Option<String>,
    pub added: bool,
}

/// A new key, and the hosts whose routes need it.
pub type KeyProposal = (ScannedKey, Vec<HostName>);

impl super::HostResult for HostTrust {}

impl Fleet {
    /// Calls `confirm` once for all new keys. A host behind a new jump host can be scanned only
    /// after that jump host is trusted, so each layer of jump hosts needs another call.
    pub async fn trust(
        &self,
        hosts: &[Host],
        confirm: impl AsyncFn(&[KeyProposal]) -> bool,
    ) -> FleetReport<HostTrust> {
        let mut results = vec![HostTrust::default(); hosts.len()];
        let mut entries = vec![None; hosts.len()];
        let mut pending: Vec<_> = (0..hosts.len()).collect();
        while !pending.is_empty() {
            let batch: Vec<_> = pending.iter().map(|index| hosts[*index].clone()).collect();
            let (report, found) = self.gather(&batch, None, scan).await;
            let found: Vec<_> = found.into_iter().map(Option::flatten).collect();
            let proposals = propose(&batch, &found);
            let is_confirmed = !proposals.is_empty()
                && !self.cancel.is_cancelled()
                && self.cancel.run_until_cancelled(confirm(&proposals)).await == Some(true);

            let scanned = std::mem::take(&mut pending).into_iter().zip(report.entries).zip(found);
            for ((index, entry), new) in scanned {
                let mut entry = Arc::unwrap_or_clone(entry);
                if let Some(new) = new {
                    let recorded = match is_confirmed {
                        true => self.pool.options.ssh.trust(&new),
                        false => Err(unconfirmed(&new)),
                    };
                    let key = ScannedKey { added: recorded.is_ok(), ..ScannedKey::from(&new) };
                    results[index].keys.push(key);
                    match recorded {
                        Ok(()) => pending.extend(new.jump_host.map(|_| index)),
                        Err(fault) => entry.outcome = fault.into(),
                    }
                }
                entries[index] = Some(entry);
            }
        }
        let finish = |(entry, result): (ReportEntry<()>, HostTrust)| {
            Arc::new(entry.with_outcome(entry.outcome.replace_result(Some(result))))
        };
        let entries = entries.into_iter().flatten().zip(results).map(finish).collect();
        self.replay(FleetReport { job: None, entries }).await
    }
}

impl From<&NewHostKey> for ScannedKey {
    fn from(new: &NewHostKey) -> Self {
        Self {
            name: new.name.clone(),
            algorithm: new.algorithm(),
            fingerprint: new.fingerprint(),
            file: new.file().cloned(),
            jump_host: new.jump_host.clone(),
            bad_certificate: new.bad_certificate.clone(),
            added: false,
        }
    }
}

async fn scan(context: WorkContext) -> Result<Option<NewHostKey>, Fault> {
    let HostRoute::Ssh(target) = &context.host.route else { return Ok(None) };
    let options = context.connection.options();
    options.ssh.scan(target, options.connect_timeout).await
}

fn propose(hosts: &[Host], found: &[Option<NewHostKey>]) -> Vec<KeyProposal> {
    let mut proposals = IndexMap::<_, KeyProposal>::new();
    for (host, new) in hosts.iter().zip(found) {
        let Some(key) = new.as_ref().map(ScannedKey::from) else { continue };
        let proposal = proposals.entry((key.name.clone(), key.fingerprint.clone()));
        proposal.or_insert((key, Vec::new())).1.push(host.name.clone());
    }
    proposals.into_values().collect()
}

fn unconfirmed(new: &NewHostKey) -> Fault {
    Fault::new(FaultCode::HostKeyUnknown, new.fault().message)
        .hint("nothing was written for it; check the fingerprint, then confirm on a terminal or with --yes")
}
