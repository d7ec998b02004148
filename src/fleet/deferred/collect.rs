//! Collects the new results of every host's queue. Each result goes into the journal, then to the
//! user, and only then is the host's cursor moved past it.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::join_all;

use super::dedup::{OpenQueue, QueueDedup, QueuePurpose, host_key};
use super::{FleetQueues, QueueReport, QueueResult, save};
use crate::clock;
use crate::fleet::job::JobAdopter;
use crate::fleet::{CALL_TIMEOUT, WorkContext};
use crate::inventory::{Host, HostName};
use crate::journal::{Journal, TurnScope};
use crate::ops::deferred::{CollectProgress, CursorAcknowledgement, outcome, unique_name};
use crate::protocol::deferred::{IntentBatch, PackedRun, check_cursor, file_stem};
use crate::protocol::runner::RunnerFilter;
use crate::protocol::{Fault, FaultCode, JobId, Outcome, Status};
use crate::text::{format_duration, pluralize};

const ACKNOWLEDGE_LIMIT: Duration = Duration::from_secs(20);

/// Results not yet shown to the user. The next collect repeats them unless this is confirmed.
#[must_use]
pub struct PendingDelivery {
    journal: Journal,
    deliveries: Vec<HostDelivery>,
    /// How many results in the journal were left out of the report.
    pub left_in_journal: usize,
    _cursor: File,
}

type CollectOutcome = Outcome<QueueResult<IntentBatch<PackedRun>>>;

struct HostDelivery {
    host: HostName,
    /// The results' rows in the journal.
    rows: Vec<i64>,
    /// The job of each of those results and the id of its turn, if it has a job.
    turns: Vec<Option<(JobId, String)>>,
    acknowledgement: Option<CursorAcknowledgement>,
}

/// Some of the journal's undelivered results: the hosts that they came from, and how many from each.
#[derive(Default)]
struct BacklogPage {
    hosts: Vec<Host>,
    counts: Vec<usize>,
    left: usize,
}

struct ResultCollector {
    journal: Journal,
    adopter: JobAdopter,
    dedup: Arc<QueueDedup>,
    cursor: String,
    out: Option<PathBuf>,
    /// Each host's time limit. Enforced here, not by the fleet, to deliver what arrived in time.
    limit: Duration,
    is_paged: bool,
    /// If no host is asked: how many results of each are taken from the journal.
    backlog_counts: Option<Vec<usize>>,
    deliveries: Mutex<Vec<HostDelivery>>,
}

impl FleetQueues {
    /// Fetches the new results. A host that fails can still return some. With `out`, each result is
    /// also written to a file in that folder. Confirm the delivery once the user has the report.
    ///
    /// A caller that can deliver only some gives a `page` size. While the journal has more undelivered
    /// results than that, no host is asked, and the report has one page of them and only their hosts.
    pub async fn collect(
        &self,
        journal: &Journal,
        hosts: &[Host],
        cursor: &str,
        out: Option<&Path>,
        page: Option<usize>,
    ) -> Result<(QueueReport<IntentBatch<PackedRun>>, PendingDelivery), Fault> {
        check_cursor(cursor)?;
        if let Some(folder) = out {
            std::fs::create_dir_all(folder).map_err(|error| Fault::storage(folder, error))?;
        }
        let cursor = file_stem(cursor);
        let lock = self.fleet.cancel.run_until_cancelled(journal.lock_cursor(&cursor)).await;
        let interrupted = "interrupted while another collect had the cursor";
        let lock = lock.ok_or_else(|| Fault::new(FaultCode::Canceled, interrupted))??;
        let backlog = match page {
            Some(size) => self.backlog_page(journal, hosts, &cursor, size).await?,
            None => None,
        };
        let hosts = backlog.as_ref().map_or(hosts, |backlog| &backlog.hosts);
        let left_in_journal = backlog.as_ref().map_or(0, |backlog| backlog.left);
        let collector = Arc::new(ResultCollector {
            journal: journal.clone(),
            adopter: self.adopter(journal, hosts),
            dedup: QueueDedup::new(
                self.mode,
                hosts,
                QueuePurpose::Collect { cursor: cursor.clone() },
            ),
            cursor,
            out: out.map(Path::to_owned),
            limit: self.fleet.limits.timeout_or(CALL_TIMEOUT).unwrap_or(Duration::MAX),
            is_paged: page.is_some(),
            backlog_counts: backlog.as_ref().map(|backlog| backlog.counts.clone()),
            deliveries: Mutex::default(),
        });
        let unlimited = self.with_timeout(Some(Duration::ZERO)).fleet;
        let report =
            unlimited.each_host(hosts, None, |context| collector.clone().collect(context)).await;
        let deliveries =
            std::mem::take(&mut *collector.deliveries.lock().expect("no holder panics"));
        Ok((
            report,
            PendingDelivery {
                journal: journal.clone(),
                deliveries,
                left_in_journal,
                _cursor: lock,
            },
        ))
    }

    /// `None` if all of the journal's undelivered results fit in `size`.
    async fn backlog_page(
        &self,
        journal: &Journal,
        hosts: &[Host],
        cursor: &str,
        mut size: usize,
    ) -> Result<Option<BacklogPage>, Fault> {
        let mut page = BacklogPage::default();
        for host in hosts {
            let count = journal.count_undelivered(&host_key(host, self.mode), cursor).await?;
            let taken = count.min(size);
            if taken > 0 {
                page.hosts.push(host.clone());
                page.counts.push(taken);
            }
            size -= taken;
            page.left += count - taken;
        }
        Ok((page.left > 0).then_some(page))
    }
}

impl PendingDelivery {
    /// Delivers only the first `given` results of each host. The next collect has the rest.
    pub fn limit(&mut self, given: impl Fn(&HostName) -> usize) {
        for delivery in &mut self.deliveries {
            let given = given(&delivery.host);
            delivery.acknowledgement.take_if(|_| given < delivery.rows.len());
            delivery.rows.truncate(given);
            delivery.turns.truncate(given);
        }
    }

    /// Marks the results as delivered and moves the cursors. Returns the hosts whose cursor did not
    /// move; the next collect from this journal moves it, without repeating the results.
    pub async fn confirm(self) -> Result<Vec<(HostName, Fault)>, Fault> {
        let send = async |delivery: &HostDelivery| {
            let Some(acknowledgement) = &delivery.acknowledgement else { return Ok(()) };
            let silent = |_| Err(Fault::new(FaultCode::LinkLost, "the host did not answer"));
            clock::timeout(ACKNOWLEDGE_LIMIT, acknowledgement.send()).await.unwrap_or_else(silent)
        };
        let mut sending = Vec::new();
        for delivery in &self.deliveries {
            sending.push(send(delivery));
        }
        // The user has the results, so the hosts and the journal may learn that in any order.
        let (sent, marked) = tokio::join!(biased; join_all(sending), self.mark_delivered());
        marked?;
        let mut unmoved = Vec::new();
        for (HostDelivery { host, acknowledgement, .. }, sent) in self.deliveries.iter().zip(sent) {
            let moved = match (acknowledgement, sent) {
                (Some(acknowledgement), Ok(())) => acknowledgement.forget_keys(&self.journal).await,
                (_, sent) => sent,
            };
            unmoved.extend(moved.err().map(|fault| (host.clone(), fault)));
        }
        Ok(unmoved)
    }

    async fn mark_delivered(&self) -> Result<(), Fault> {
        let rows: Vec<_> =
            self.deliveries.iter().flat_map(|delivery| &delivery.rows).copied().collect();
        self.journal.mark_delivered(&rows).await?;
        for HostDelivery { host, turns, .. } in &self.deliveries {
            let mut by_job = HashMap::<_, HashSet<_>>::new();
            for (job, id) in turns.iter().flatten() {
                by_job.entry(job).or_default().insert(id.clone());
            }
            for (job, ids) in by_job {
                // If this fails, `job prune` only keeps the job for longer.
                let _ = mark_shown(&self.journal, job, host, ids).await;
            }
        }
        Ok(())
    }
}

/// A collected run counts as shown, unless a reply has followed it.
async fn mark_shown(
    journal: &Journal,
    job: &JobId,
    host: &HostName,
    ids: HashSet<String>,
) -> Result<(), Fault> {
    let history = journal.history_on(job, host).await?;
    let mut latest: HashMap<_, _> =
        history.into_iter().map(|turn| (turn.position, turn.plan.spec.id.to_string())).collect();
    latest.retain(|_, id| ids.contains(id));
    let positions: Vec<_> = latest.into_keys().collect();
    journal.mark_shown(job, &positions, TurnScope::Current).await
}

impl ResultCollector {
    async fn collect(self: Arc<Self>, context: WorkContext) -> Result<CollectOutcome, Fault> {
        let mut progress = CollectProgress { is_paged: self.is_paged, ..Default::default() };
        let limit = self.backlog_counts.as_ref().map(|counts| counts[context.index]);
        let mut outcome = match limit {
            Some(_) => Status::Ok.into(),
            None => Outcome::from(self.fetch(&context, &mut progress).await),
        };

        // Results that an earlier collect did not deliver are returned even if the host is down.
        let host = &context.host;
        let CollectProgress { runs: mut new, acknowledgement, .. } = progress;
        let first_row = new.first().map(|(row, _)| *row);
        let key = host_key(host, self.dedup.mode);
        let older = self.journal.undelivered(&key, &self.cursor, first_row, limit).await?;
        new.sort_by(|(_, one), (_, other)| one.updated_at.cmp(&other.updated_at));
        let (rows, runs): (Vec<_>, Vec<_>) = older.into_iter().chain(new).unzip();
        if let Some(folder) = &self.out {
            tokio::task::block_in_place(|| save::save(folder, &host.name, &runs))?;
        }
        self.adopt_jobs(&context, &runs).await;
        let turns =
            runs.iter().map(|run| run.job.clone().zip(run.last_attempt_id.clone())).collect();
        if outcome.result.is_some() || !runs.is_empty() {
            let result =
                outcome.result.get_or_insert(QueueResult { shared_with: None, reply: None });
            result.reply.get_or_insert_default().intents = runs;
        }
        let delivery = HostDelivery { host: host.name.clone(), rows, turns, acknowledgement };
        self.deliveries.lock().expect("no holder panics").push(delivery);
        Ok(outcome)
    }

    /// Journals the jobs of `runs`. A failure costs no result, since `job list` finds the jobs too.
    async fn adopt_jobs(&self, context: &WorkContext, runs: &[PackedRun]) {
        let jobs: HashSet<_> = runs.iter().filter_map(|run| run.job.clone()).collect();
        if !jobs.is_empty() && context.connection.is_connected() {
            let adopt = self.adopter.adopt(context, RunnerFilter { jobs: Some(jobs) });
            if let Ok(Err(fault)) = clock::timeout(self.limit, adopt).await {
                let message = format!("the results' jobs are not in the journal: {fault}");
                context.warn(Fault { message, ..fault }).await;
            }
        }
    }

    /// Adds the host's new results to `progress`, until all have arrived or the time is up.
    async fn fetch(
        &self,
        context: &WorkContext,
        progress: &mut CollectProgress,
    ) -> Result<CollectOutcome, Fault> {
        // The session must outlive this host's work, since it sends the acknowledgement later.
        let connection = context.connection.for_turn(&unique_name("collect"));
        let so_far = &mut *progress;
        let collect = |open: OpenQueue| async move {
            let cursor = open.queue_cursor(&self.cursor);
            open.queue.collect(&self.journal, cursor, open.first_page, so_far).await?;
            let unreadable = std::mem::take(&mut so_far.unreadable);
            let rest = std::mem::take(&mut so_far.rest);
            let batch = IntentBatch::<PackedRun> { rest, unreadable, ..IntentBatch::default() };
            Ok(outcome(batch.unreadable.clone(), batch))
        };
        let fetching =
            async { self.dedup.open_queue(context, connection).await?.run_once(collect).await };
        if let Ok(fetched) = clock::timeout(self.limit, fetching).await {
            return fetched;
        }
        let limit = format_duration(self.limit);
        if !context.connection.is_connected() {
            let message = format!("not connected after {limit}");
            return Err(Fault::new(FaultCode::ConnectTimeout, message));
        }
        let mut message = format!("stopped after {limit}");
        if progress.remaining > 0 {
            message += &format!(", with {} still to come", pluralize(progress.remaining, "result"));
        }
        Err(Fault::new(FaultCode::TimedOut, message)
            .hint("the next collect goes on from here; --timeout sets the limit, and 0 lifts it"))
    }
}
