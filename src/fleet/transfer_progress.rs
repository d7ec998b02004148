//! Turns the count of a [`TransferMeter`] into progress events, a few times a second.

use std::time::Duration;

use super::WorkContext;
use crate::protocol::TurnEvent;
use crate::session::TransferMeter;

const REPORT_INTERVAL: Duration = Duration::from_millis(200);

impl WorkContext {
    /// Runs `work`, and reports what it counts on `meter`. Work that is quick reports nothing.
    pub async fn showing_transfer<T>(
        &self,
        meter: &TransferMeter,
        work: impl Future<Output = T>,
    ) -> T {
        let mut counts = meter.watch();
        let report = async {
            loop {
                tokio::time::sleep(REPORT_INTERVAL).await;
                counts.changed().await.expect("the meter outlives this future");
                let progress = *counts.borrow_and_update();
                self.progress(TurnEvent::Transfer(progress)).await;
            }
        };
        tokio::select! {
            result = Box::pin(work) => result,
            never = report => never,
        }
    }
}
