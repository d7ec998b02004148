//! What earlier logins have shown about a host, for the logins of later commands.

use serde::{Deserialize, Serialize};

use crate::transport::ssh::state_store::StateEntry;

/// More keys than any agent holds, so we forget only keys that are no longer in use.
const REFUSED_LIMIT: usize = 256;

/// Whether the last login to a host offered a key first and succeeded. The next one then saves the
/// round trip in which it would ask for the host's methods.
#[derive(Default, Serialize, Deserialize)]
pub struct TakesKeyFirst(pub bool);

impl StateEntry for TakesKeyFirst {
    const KIND: &str = "methods";
}

/// The keys that an sshd has accepted and refused. We keep this only for an sshd that hung up at
/// MaxAuthTries, so that the next command starts with the right key, or with untried ones.
///
/// A key is named by its [`KeyOffer::id`](super::keys::KeyOffer::id).
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KeyHistory {
    worked: Vec<String>,
    /// The most recently refused key is last.
    refused: Vec<String>,
}

impl StateEntry for KeyHistory {
    const KIND: &str = "keys";
}

impl KeyHistory {
    pub fn is_empty(&self) -> bool {
        self.worked.is_empty() && self.refused.is_empty()
    }

    pub fn has_refused(&self, key: &String) -> bool {
        self.refused.contains(key)
    }

    /// A sort key: keys that worked here, then `worked_elsewhere`, then untried, then refused.
    pub fn rank(&self, key: &String, worked_elsewhere: &[String]) -> impl Ord + use<> {
        let refused_at = self.refused.iter().position(|refused| refused == key);
        (!self.worked.contains(key), refused_at, !worked_elsewhere.contains(key))
    }

    /// The history after one more login.
    pub fn after(&self, accepted: &[String], refused: &[String]) -> Self {
        let is_untouched = |key: &&String| !accepted.contains(key) && !refused.contains(key);
        let earlier = self.refused.iter().filter(is_untouched);
        let mut refused: Vec<_> = earlier.chain(refused).cloned().collect();
        refused.drain(..refused.len().saturating_sub(REFUSED_LIMIT));
        let worked = self.worked.iter().filter(is_untouched).chain(accepted);
        Self { worked: worked.cloned().collect(), refused }
    }
}
