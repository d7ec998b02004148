//! Finds a scheduled run by the id of its attempt. A client may poll thousands of pending runs at once,
//! and those polls share one reading of the timer's store.

use std::collections::HashMap;

use tokio::sync::Mutex;
use tokio::time::Instant;

use super::handle::QueueHandle;
use super::store::ScheduledRun;
use crate::protocol::Fault;

#[derive(Default)]
pub(super) struct AttemptIndex(Mutex<IndexedStore>);

#[derive(Default)]
struct IndexedStore {
    read_at: Option<Instant>,
    /// The name in the store of each attempt's run.
    names: HashMap<String, String>,
}

impl AttemptIndex {
    /// `None` means that the run was not in the store at some time after this call began.
    pub async fn find(
        &self,
        queue: &QueueHandle,
        attempt: &str,
    ) -> Result<Option<ScheduledRun>, Fault> {
        let asked_at = Instant::now();
        let mut index = self.0.lock().await;
        loop {
            if let Some(name) = index.names.get(attempt).cloned()
                && let Ok(Some(run)) = queue.with(move |queue| queue.store.get(&name)).await
                && run.attempt() == attempt
            {
                return Ok(Some(run));
            }
            if index.read_at >= Some(asked_at) {
                return Ok(None);
            }
            let read_at = Some(Instant::now());
            let names = queue.with(|queue| {
                Ok(queue.store.readable_runs()?.map(|run| (run.attempt(), run.name())).collect())
            });
            *index = IndexedStore { read_at, names: names.await? };
        }
    }
}
