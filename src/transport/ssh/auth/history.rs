//! Which keys an sshd has taken and refused. It is kept only for a server that has hung up on too
//! many keys, so that the next command gets in with one connection, or goes on to other keys.

use serde::{Deserialize, Serialize};

use crate::transport::ssh::state_store::StateEntry;

/// More than any agent holds, so only keys that are long gone are forgotten.
const REFUSED_LIMIT: usize = 256;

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

    /// Sorts first the keys that worked here, then those that `worked_elsewhere`, then the untried.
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
