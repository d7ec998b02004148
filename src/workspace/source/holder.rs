//! What keeps objects in a cache. A cache that nothing holds is removed by `job prune`.

use crate::protocol::{ATTACHMENTS_FOLDER, JobId, STATE_PATH, digest};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum CacheHolder {
    /// Holds until the job is pruned. A task's worktree has a hold of its own.
    Job(JobId),
    /// A deferred run or a schedule, by any name that is unique on the host. Holds until it is released.
    Stored(String),
}

impl CacheHolder {
    /// The name of the hold's file in a cache's `holds` folder.
    pub fn name(&self) -> String {
        match self {
            Self::Job(job) => format!("job-{}", digest(&[job])),
            Self::Stored(name) => format!("stored-{}", digest(&[name])),
        }
    }

    /// Ends the hold on every cache and attachment of the account whose home is `home`, on this machine.
    pub fn release(&self, home: &std::path::Path) {
        let folders = ["repos", ATTACHMENTS_FOLDER].map(|name| home.join(STATE_PATH).join(name));
        let caches = folders.iter().flat_map(std::fs::read_dir);
        for cache in caches.flatten().flatten() {
            // A hold that stays only keeps its cache for longer.
            let _ = std::fs::remove_file(cache.path().join("holds").join(self.name()));
        }
    }
}
