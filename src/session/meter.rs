//! Counts the bytes of a transfer to or from a host, for whoever shows its progress.

use futures::{StreamExt, TryStreamExt};
use tokio::sync::watch;

use super::script::InputStream;
use crate::protocol::TransferProgress;

/// Clones share the count. Counting never waits, and works whether or not anybody watches.
#[derive(Clone, Default)]
pub struct TransferMeter(watch::Sender<TransferProgress>);

impl TransferMeter {
    /// Adds to the total. Without a total, the progress is shown as a count and not as a bar.
    pub fn expect(&self, bytes: u64) {
        self.0.send_modify(|progress| {
            progress.total_bytes = Some(progress.total_bytes.unwrap_or(0).saturating_add(bytes));
        });
    }

    /// Starts the count of another transfer.
    pub fn reset(&self) {
        self.0.send_if_modified(|progress| std::mem::take(progress) != TransferProgress::default());
    }

    pub fn advance(&self, bytes: u64) {
        self.0.send_modify(|progress| progress.bytes += bytes);
    }

    /// The same stream, which advances this meter as it is read.
    pub fn counting(&self, input: InputStream) -> InputStream {
        let meter = self.clone();
        input.inspect_ok(move |chunk| meter.advance(chunk.len() as u64)).boxed()
    }

    pub fn watch(&self) -> watch::Receiver<TransferProgress> {
        self.0.subscribe()
    }
}
