//! Makes commits survive a power cut. SQLite would sync each one while it holds the write lock, which
//! takes some 20 ms on a laptop. Here all the commits that were made during one sync share the next.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::{Semaphore, SemaphorePermit};

/// How many commits may wait for a sync. Each blocks a thread.
const WAITING_LIMIT: usize = 8;

pub(super) struct LogSyncer {
    /// SQLite's write-ahead log. SQLite holds no lock on that file, so closing it drops none.
    log: PathBuf,
    places: Semaphore,
    requests: AtomicU64,
    /// How many requests had been made when the last sync began.
    served: Mutex<u64>,
}

impl LogSyncer {
    pub fn new(log: PathBuf) -> Self {
        let places = Semaphore::new(WAITING_LIMIT);
        Self { log, places, requests: AtomicU64::new(0), served: Mutex::new(0) }
    }

    /// Call it before a commit, and keep the permit until that is synced.
    pub async fn admit(&self) -> SemaphorePermit<'_> {
        self.places.acquire().await.expect("it is never closed")
    }

    /// Blocks until all that was committed before this call is on the disk. Whatever has left the log
    /// meanwhile, SQLite has synced in the database.
    pub fn sync(&self) -> io::Result<()> {
        self.sync_with(|| File::options().write(true).open(&self.log)?.sync_all())
    }

    fn sync_with(&self, sync: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let request = self.requests.fetch_add(1, Ordering::SeqCst) + 1;
        let mut served = self.served.lock().expect("no holder panics");
        if *served < request {
            let requests = self.requests.load(Ordering::SeqCst);
            sync()?;
            *served = requests;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_during_a_sync_share_the_next_one_and_a_failed_sync_serves_none() {
        let syncer = LogSyncer::new(PathBuf::new());
        let later_syncs = AtomicU64::new(0);
        let fail_once = || match later_syncs.fetch_add(1, Ordering::SeqCst) {
            0 => Err(io::ErrorKind::StorageFull.into()),
            _ => Ok(()),
        };
        let failures = std::thread::scope(|scope| {
            let mut others = Vec::new();
            let await_others = || {
                others.extend((0..8).map(|_| scope.spawn(|| syncer.sync_with(fail_once))));
                while syncer.requests.load(Ordering::SeqCst) < 9 {
                    std::thread::yield_now();
                }
                Ok(())
            };
            syncer.sync_with(await_others).unwrap();
            others.into_iter().filter_map(|other| other.join().unwrap().err()).count()
        });
        assert_eq!((later_syncs.into_inner(), failures), (2, 1));
    }
}
