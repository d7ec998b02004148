//! The cell in which a connection keeps its link and its shared session.

use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::protocol::Fault;

/// A value that is made once for all callers that ask at the same time. They share a failure too,
/// so that four tasks wait for a dead host once and not four times.
pub(super) struct SharedOnce<T>(pub Mutex<Option<(Instant, Result<T, Fault>)>>);

impl<T: Clone> SharedOnce<T> {
    pub async fn get(
        &self,
        is_stale: impl Fn(&T) -> bool,
        make: impl Future<Output = Result<T, Fault>>,
    ) -> Result<T, Fault> {
        let asked = Instant::now();
        let mut slot = self.0.lock().await;
        match &*slot {
            Some((_, Ok(value))) if !is_stale(value) => Ok(value.clone()),
            Some((failed, Err(fault))) if *failed > asked => Err(fault.clone()),
            _ => {
                let made = Box::pin(make).await;
                *slot = Some((Instant::now(), made.clone()));
                made
            }
        }
    }

    /// The value, unless it is being made.
    pub fn peek(&self) -> Option<T> {
        self.0.try_lock().ok()?.as_ref()?.1.clone().ok()
    }

    pub fn take(&self) -> Option<T> {
        self.0.try_lock().ok()?.take()?.1.ok()
    }
}
