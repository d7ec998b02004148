//! The fleet as a front end that lives long has it: confined to the hosts that it was started with
//! and to their settings, with its jobs kept going between calls.

mod scope;
mod shift;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::scope::Scope;
use self::shift::{News, Work};
use super::job::{Jobs, Order, Until, View};
use super::{Entry, Event, Fleet, Report, TURN_TIMEOUT};
use crate::inventory::{self, Host, HostName, Selection};
use crate::journal::{Reach, Stage, Turn};
use crate::ops::folders::Subfolder;
use crate::protocol::{Code, Fault, Handling, Status, TurnOptions};

/// How long a call stays for the first word from its hosts.
const FIRST_WORD: Duration = Duration::from_secs(4);

/// How often the inventory is looked at for hosts that must go.
const INVENTORY_PERIOD: Duration = Duration::from_millis(250);

/// How often a wait reads the journal, which other processes write too.
const JOURNAL_PERIOD: Duration = Duration::from_millis(100);

/// Gets the events of every job that is followed, with the job's id. A job can be planned more than
/// once, so go by an event's subject and not by its index. Work waits while this is full.
pub type Sink = mpsc::Sender<(String, Event)>;

/// Clones share everything.
#[derive(Clone)]
pub struct Service(Arc<Inner>);

struct Inner {
    jobs: Jobs,
    scope: Scope,
    sink: Option<Sink>,
    tracker: TaskTracker,
    leases: Mutex<HashMap<HostName, CancellationToken>>,
    /// How many shifts are with each task, by its job and position.
    followed: Mutex<HashMap<(String, u32), usize>>,
}

/// How a job stands after a call.
pub struct Taken {
    /// An entry is the turn's, or says why the task took no reply.
    pub report: Report,
    pub view: View,
}

impl From<View> for Taken {
    fn from(view: View) -> Self {
        let entries = view.turns.iter().map(|turn| Arc::new(entry(turn))).collect();
        Self { report: Report { job: Some(view.job.id.clone()), entries }, view }
    }
}

impl Service {
    pub fn new(jobs: Jobs, selection: &Selection, sink: Option<Sink>) -> Result<Self, Fault> {
        let fleet = Fleet {
            cancel: jobs.fleet.cancel.child_token(),
            audience: jobs.fleet.audience,
            ..jobs.fleet.aside()
        };
        let service = Self(Arc::new(Inner {
            jobs: Jobs { fleet, ..jobs },
            scope: Scope::new(selection)?,
            sink,
            tracker: TaskTracker::new(),
            leases: Mutex::default(),
            followed: Mutex::default(),
        }));
        let (watcher, cancel) = (service.clone(), service.jobs().fleet.cancel.clone());
        tokio::spawn(cancel.run_until_cancelled_owned(watcher.watch_inventory()));
        Ok(service)
    }

    /// For work that ends within a call. Give it only what [`Self::hosts`] and [`Self::open`] gave.
    pub fn jobs(&self) -> &Jobs {
        &self.0.jobs
    }

    /// The server's hosts, or those of them that a pattern picks, with their settings as they are
    /// now. Without a pattern there may be none.
    pub fn hosts(&self, pattern: Option<&str>) -> Result<Vec<Host>, Fault> {
        let mut hosts = self.0.scope.now()?;
        let Some(pattern) = pattern else { return Ok(hosts) };
        // A pattern that worked before a host was dropped still picks the others.
        let mut known = hosts.clone();
        let present: HashSet<_> = hosts.iter().map(|host| host.name.clone()).collect();
        known.extend(self.0.scope.at_start().filter(|it| !present.contains(&it.name)).cloned());
        let picked = inventory::narrow(pattern, &known)?;
        let names: HashSet<_> = picked.iter().collect();
        hosts.retain(|host| names.contains(&host.name));
        if hosts.is_empty() {
            let names = inventory::fold(picked.iter().map(HostName::as_str));
            let message = format!("{names}: disabled, removed or moved since this server started");
            return Err(Fault::new(Code::BadRequest, message));
        }
        Ok(hosts)
    }

    /// The part of a job that is on the server's hosts, as the journal has it.
    pub async fn open(&self, job: &str) -> Result<View, Fault> {
        let mut view = self.jobs().open(job).await?;
        self.confine(&mut view)?;
        Ok(view)
    }

    /// Journals the job and keeps it going. Its turns get their options from their hosts alone.
    pub async fn start(&self, mut order: Order, hosts: &[Host]) -> Result<Taken, Fault> {
        check_request_id(order.request_id.as_deref())?;
        let timeout = self.jobs().fleet.limits.timeout_or(TURN_TIMEOUT);
        order.spec.options = TurnOptions::default();
        order.spec.limits.handling = Handling::Hold;
        order.spec.limits.timeout_ms = timeout.map(|limit| limit.as_millis() as u64);
        (order.waited, order.inventory) = (false, self.0.scope.inventory());
        let mut view = self.jobs().submit(&order, hosts).await?;
        self.confine(&mut view)?;
        Ok(self.take_up(Work::Run(view)).await?.0)
    }

    /// Answers the question that each task waits on, or starts its next turn. However the job was
    /// begun, that turn has no more than its host's settings allow.
    pub async fn reply(
        &self,
        mut view: View,
        prompt: Arc<str>,
        request_id: Option<String>,
    ) -> Result<Taken, Fault> {
        check_request_id(request_id.as_deref())?;
        self.check_workspace(&mut view).await?;
        self.follow(&mut view).await?;
        let rounds = view.turns.iter().map(|turn| (turn.position, turn.plan.round.clone()));
        let earlier: HashMap<_, _> =
            rounds.filter(|(_, round)| Some(round) != request_id.as_ref()).collect();
        let reply = self.jobs().reply(view, prompt, request_id, Until::End).await?;
        let (mut taken, silent) = self.take_up(Work::Reply(reply)).await?;
        // Such a task may yet refuse the reply, and its next answer would pass for the reply's.
        for (turn, entry) in taken.view.turns.iter().zip(&mut taken.report.entries) {
            if silent.contains(&turn.position)
                && earlier.get(&turn.position) == Some(&turn.plan.round)
            {
                let fault = Fault::new(Code::LinkLost, "the host has not taken the reply yet")
                    .hint("repeat the call with the same `requestId`, which sends nothing twice");
                Arc::make_mut(entry).outcome.error = Some(fault);
            }
        }
        Ok(taken)
    }

    /// Brings the view up to date, and from now on keeps the journal so until its turns end. Only
    /// turns that nothing here follows yet cost a connection.
    pub async fn follow(&self, view: &mut View) -> Result<(), Fault> {
        let mut news = view.clone();
        news.turns.retain(|turn| !turn.outcome.status.is_final());
        self.begin_shift(Work::Run(news)).first_word().await;
        self.jobs().reload(view).await
    }

    /// As [`Self::follow`], and stays until no turn can go on by itself, or for `limit`.
    pub async fn wait(&self, view: &mut View, limit: Duration) -> Result<(), Fault> {
        let deadline = Instant::now() + limit;
        tokio::time::timeout_at(deadline, self.follow(view)).await.unwrap_or(Ok(()))?;
        let is_busy = |turn: &Turn| matches!(turn.outcome.status, Status::Queued | Status::Running);
        loop {
            self.jobs().reload(view).await?;
            if !view.turns.iter().any(is_busy) || Instant::now() >= deadline {
                return self.confine(view).map(drop);
            }
            tokio::time::sleep_until(deadline.min(Instant::now() + JOURNAL_PERIOD)).await;
        }
    }

    /// For a front end that gives out the view's endings. Until then, `job prune` keeps them.
    pub async fn mark_shown(&self, view: &View, reach: Reach) {
        let ended = view.turns.iter().filter(|turn| turn.outcome.status.is_final());
        let ended: Vec<_> = ended.map(|turn| turn.position).collect();
        if !ended.is_empty() {
            // If this fails, the job is only kept for longer.
            let _ = self.jobs().journal.mark_shown(&view.job.id, &ended, reach).await;
        }
    }

    /// Stops the turns that the server supervises, and journals how they ended. Runners go on.
    pub async fn shutdown(&self) {
        self.jobs().fleet.cancel.cancel();
        self.0.tracker.close();
        self.0.tracker.wait().await;
    }

    /// Keeps the view to the server's hosts, and gives it their settings for Codex. The workspace
    /// and the toybox stay the job's own. Returns the hosts as the inventory has them.
    fn confine(&self, view: &mut View) -> Result<HashMap<HostName, Host>, Fault> {
        let now: HashMap<_, _> =
            self.hosts(None)?.into_iter().map(|host| (host.name.clone(), host)).collect();
        let is_ours = |host: &&Host| now.get(&host.name).is_some_and(|it| it.is_same_machine(host));
        view.keep_hosts(&view.hosts.iter().filter(is_ours).map(|it| it.name.clone()).collect());
        if view.turns.is_empty() {
            let job = &view.job.id;
            return Err(Fault::new(
                Code::NotFound,
                format!("job {job} has no task on the hosts of this server"),
            )
            .hint(format!("a person can see it with `codex-fleet job show {job}`")));
        }
        for host in &mut view.hosts {
            let Host { turn, launch, .. } = now[&host.name].clone();
            (host.turn, host.launch.env) = (turn, launch.env);
            host.launch.codex_command = launch.codex_command;
            host.launch.codex_args = launch.codex_args;
        }
        Ok(now)
    }

    /// Refuses a job whose workspace, or the folder of one of whose tasks, we would not work in.
    async fn check_workspace(&self, view: &mut View) -> Result<(), Fault> {
        let now = self.confine(view)?;
        let (job, positions) = (&view.job, view.turns.iter().map(|turn| turn.position));
        let positions: HashSet<_> = positions.collect();
        let history = self.jobs().journal.history(&job.id).await?;
        // A reply's `cwd` is wherever the first turn's has turned out to be.
        let strays = history.iter().filter(|Turn { position, plan, .. }| {
            positions.contains(position)
                && plan.round == job.request_id
                && plan
                    .spec
                    .workspace
                    .cwd
                    .as_ref()
                    .is_some_and(|cwd| cwd.parse::<Subfolder>().is_err())
        });
        let hosts = view.hosts.iter();
        let elsewhere = hosts.filter(|it| !it.launch.has_workspace_of(&now[&it.name].launch));
        let mut names = elsewhere.map(|it| &it.name).chain(strays.map(|it| &it.plan.host));
        let (Some(name), job) = (names.next(), &job.id) else { return Ok(()) };
        let message = format!("job {job} works outside this server's workspace on {name}");
        Err(Fault::new(Code::BadRequest, message)
            .hint(format!("a person can reply with `codex-fleet job reply {job}`")))
    }

    /// Also gives the positions of the tasks that there is no word of yet.
    async fn take_up(&self, work: Work) -> Result<(Taken, HashSet<u32>), Fault> {
        let mut view = work.view().clone();
        let News { silent, mut ended } = self.begin_shift(work).first_word().await;
        self.jobs().reload(&mut view).await?;
        let mut taken = Taken::from(view);
        for (turn, entry) in taken.view.turns.iter().zip(&mut taken.report.entries) {
            if let Some(ending) = ended.remove(&turn.position) {
                *entry = ending;
            }
        }
        Ok((taken, silent))
    }

    /// An inventory that cannot be read, or has only just changed, may be half saved. It stops nothing.
    async fn watch_inventory(self) {
        let Some(file) = self.0.scope.file() else { return };
        let look = || file.metadata().ok().map(|it| (it.modified().ok(), it.len()));
        let (mut seen, mut heeded) = (None, None);
        loop {
            tokio::time::sleep(INVENTORY_PERIOD).await;
            let stamp = look();
            if std::mem::replace(&mut seen, stamp) == stamp
                && std::mem::replace(&mut heeded, stamp) != stamp
                && let Ok(hosts) = self.hosts(None)
                && look() == stamp
            {
                let names: HashSet<_> = hosts.into_iter().map(|host| host.name).collect();
                let mut leases = self.0.leases.lock().unwrap();
                leases.extract_if(|name, _| !names.contains(name)).for_each(|(_, it)| it.cancel());
            }
        }
    }
}

/// The turn as a front end gives it out: with its request, though no command has shown that yet.
pub fn entry(turn: &Turn) -> Entry {
    let mut entry = Entry::of(turn);
    if turn.outcome.status == Status::NeedsInput
        && let mut result = turn.result()
        && let Some(request) = result.unshown.take()
    {
        result.request = Some(request);
        entry.outcome = entry.outcome.with_result(result);
    }
    entry
}

/// The hosts whose turns end with the process that started them: those without runners, and those
/// that have not been reached yet.
pub fn tied(view: &View) -> Vec<HostName> {
    let is_tied = |turn: &&Turn| {
        turn.outcome.status.is_live()
            && matches!(turn.plan.stage, Stage::Planned | Stage::Supervised)
    };
    let names: HashSet<_> = view.turns.iter().filter(is_tied).map(|it| &it.plan.host).collect();
    view.hosts.iter().map(|host| &host.name).filter(|it| names.contains(it)).cloned().collect()
}

fn check_request_id(id: Option<&str>) -> Result<(), Fault> {
    if id.is_some_and(|id| id.trim().is_empty() || id.len() > 200) {
        return Err(Fault::new(Code::BadRequest, "`requestId` must have 1 to 200 bytes")
            .hint("give a new, unique name, such as a UUID"));
    }
    Ok(())
}
