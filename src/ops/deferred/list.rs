//! Lists all the intents of one queue, including those beyond the limits of a toybox's reply.

use std::collections::HashSet;
use std::num::NonZeroUsize;

use futures::StreamExt;
use jiff::Timestamp;
use serde_json::json;

use super::{QueueClient, install_hint};
use crate::protocol::deferred::{
    DeferredRun, Intent, IntentBatch, IntentStatus, ReadManyParams, file_stem,
};
use crate::protocol::{Fault, FaultCode, ToyboxMethod};

/// How many of the earliest intents codex-toys looks at when it collects, runs or prunes.
pub(super) const TOYS_SCAN_LIMIT: usize = 500;

/// The most intents that codex-toys' `list` returns.
const LIST_LIMIT: usize = 1000;

pub(super) struct QueueListing {
    /// The first intents, up to codex-toys' limit, are in its own order.
    pub intents: Vec<Intent>,
    pub unreadable: Vec<Fault>,
    /// The host's time, rounded down to a second.
    pub now: Timestamp,
}

impl QueueClient {
    /// Lists the intents, earliest first.
    pub async fn list(&self, status: Option<IntentStatus>) -> Result<IntentBatch<Intent>, Fault> {
        if !self.is_builtin() {
            let QueueListing { mut intents, unreadable, .. } = self.list_toys_queue().await?;
            intents.retain(|intent| status.is_none_or(|status| intent.status == status));
            return Ok(IntentBatch { intents, unreadable, ..IntentBatch::default() });
        }
        let mut batch: IntentBatch<Intent> =
            self.call(ToyboxMethod::DeferredList, json!({"status": status})).await?;
        let rest = self.read_many(std::mem::take(&mut batch.more), false).await?;
        batch.intents.extend(rest.intents.into_iter().map(|run| run.intent));
        batch.unreadable.extend(rest.unreadable);
        Ok(batch)
    }

    /// Reads as many of `ids` as the built-in toybox fits in one reply, and at least one.
    pub(super) async fn read_page(
        &self,
        ids: &[String],
        include_output: bool,
        page_bytes: Option<NonZeroUsize>,
    ) -> Result<IntentBatch<DeferredRun>, Fault> {
        let params = ReadManyParams { ids: ids.to_vec(), include_output, page_bytes };
        let page: IntentBatch<DeferredRun> =
            self.call(ToyboxMethod::DeferredReadMany, params).await?;
        if page.more.len() >= ids.len() {
            return Err(Fault::new(FaultCode::BadReply, "deferred.readMany returned no intent"));
        }
        Ok(page)
    }

    /// Reads these intents, leaving out any that have been pruned meanwhile.
    pub(super) async fn read_many(
        &self,
        mut ids: Vec<String>,
        include_output: bool,
    ) -> Result<IntentBatch<DeferredRun>, Fault> {
        let mut all = IntentBatch::default();
        while self.is_builtin() && !ids.is_empty() {
            let page = self.read_page(&ids, include_output, None).await?;
            ids = page.more;
            all.intents.extend(page.intents);
            all.unreadable.extend(page.unreadable);
        }
        let read = |id: String| async move { (self.read_stored(&id, include_output).await, id) };
        let mut replies = futures::stream::iter(ids).map(read).buffered(32);
        while let Some((reply, id)) = replies.next().await {
            match reply {
                Ok(run) => all.intents.push(run),
                Err(fault) if fault.code == FaultCode::NotFound => {}
                Err(fault) if matches!(fault.code, FaultCode::CallFailed | FaultCode::BadReply) => {
                    all.unreadable.push(self.damaged_file("intents", &id, &fault.message));
                }
                Err(fault) => return Err(fault),
            }
        }
        Ok(all)
    }

    /// codex-toys silently omits damaged files, and intents beyond its limit, from its list. This
    /// finds them in the folder and reads each one, since `read` accepts a file's name as an id.
    pub(super) async fn list_toys_queue(&self) -> Result<QueueListing, Fault> {
        let script = self.script(&["op_names"]).at_once();
        let text = self.run_checked(script, "cannot list the queue's folder").await?;
        let mut lines = text.lines();
        let now = host_time(lines.next())?;
        let names: Vec<_> = lines.filter_map(|line| line.strip_suffix(".json")).collect();

        let listed: IntentBatch<Intent> =
            self.call(ToyboxMethod::DeferredList, json!({"limit": LIST_LIMIT})).await?;
        let mut intents = listed.intents;
        let known: HashSet<_> = intents.iter().map(|intent| file_stem(&intent.id)).collect();
        let unlisted = names.iter().filter(|name| !known.contains(**name));
        let rest = self.read_many(unlisted.map(|name| name.to_string()).collect(), false).await?;
        let mut unreadable = rest.unreadable;
        if intents.len() >= LIST_LIMIT && names.is_empty() {
            let message = format!(
                "this may not be all: codex-toys lists only {LIST_LIMIT} intents, and its files \
                 are not in .codex/{}",
                self.folder()
            );
            unreadable.push(Fault::new(FaultCode::TooLarge, message).hint(install_hint()));
        }
        let mut rest: Vec<_> = rest.intents.into_iter().map(|run| run.intent).collect();
        rest.retain(|intent| !known.contains(&file_stem(&intent.id)));
        rest.sort_by_cached_key(|intent| (intent.run_at.clone(), intent.created_at.clone()));
        intents.extend(rest);
        Ok(QueueListing { intents, unreadable, now })
    }
}

pub(super) fn host_time(line: Option<&str>) -> Result<Timestamp, Fault> {
    let seconds = line.and_then(|line| line.parse::<u32>().ok());
    let time = seconds.and_then(|seconds| Timestamp::from_second(seconds.into()).ok());
    time.ok_or_else(|| Fault::new(FaultCode::BadReply, "the host did not give its time"))
}
