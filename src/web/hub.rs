//! What the server knows at this moment. It follows every live job on its hosts, whoever began it,
//! and each stream takes from here what its page lacks.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::transcript::{Transcripts, TurnKey};
use crate::fleet::job::View;
use crate::fleet::service::Service;
use crate::fleet::{Entry, Event, Subject};
use crate::inventory::{Host, HostName, fold};
use crate::journal::{Revision, Stage, Turn};
use crate::ops::preflight::Preflight;
use crate::protocol::{Code, Fault, Outcome, Status};
use crate::session::Site;

/// How many of the journal's jobs are looked at, newest first.
const JOB_LIMIT: usize = 200;

/// How often the journal and the inventory are looked at for changes.
const PERIOD: Duration = Duration::from_millis(200);
const INVENTORY_PERIOD: Duration = Duration::from_secs(1);

/// How often live jobs are looked at though nothing has changed: a command may have died.
const PATROL_PERIOD: Duration = Duration::from_secs(10);

pub struct Hub {
    pub service: Service,
    state: Mutex<State>,
    survey: tokio::sync::Mutex<Survey>,
    sites: Mutex<HashMap<HostName, (Host, Site)>>,
}

/// A value behind an `Arc` is replaced only when it changes.
#[derive(Default)]
pub struct State {
    pub hosts: Arc<Vec<HostLine>>,
    pub jobs: Arc<Vec<JobLine>>,
    pub revision: Option<Revision>,
    pub checks: HashMap<HostName, Arc<Checked>>,
    pub transcripts: Transcripts,
}

#[derive(PartialEq, Serialize)]
pub struct HostLine {
    pub name: HostName,
    groups: Vec<String>,
    cwd: Option<String>,
}

/// A job, as far as it is on the server's hosts.
#[derive(Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct JobLine {
    id: String,
    title: String,
    created_at: Timestamp,
    hosts: String,
    statuses: BTreeMap<Status, usize>,
}

/// A host's latest preflight. While one runs, its status is `running`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Checked {
    #[serde(flatten)]
    entry: Arc<Entry<Preflight>>,
    checked_at: Timestamp,
}

/// For each job of the journal, how all its tasks stood, and what we made of that.
type Survey = HashMap<String, (BTreeMap<Status, usize>, Option<JobLine>)>;

impl Hub {
    pub async fn start(
        service: Service,
        events: mpsc::Receiver<(String, Event)>,
    ) -> Result<Arc<Self>, Fault> {
        let cancel = service.jobs().fleet.cancel.clone();
        let (state, survey, sites) = Default::default();
        let hub = Arc::new(Self { service, state, survey, sites });
        hub.read_hosts().await?;
        hub.refresh().await?;
        tokio::spawn(cancel.clone().run_until_cancelled_owned(hub.clone().watch()));
        tokio::spawn(cancel.run_until_cancelled_owned(hub.clone().listen(events)));
        Ok(hub)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The hosts that any of these names or patterns picks.
    pub fn pick(&self, patterns: &[String]) -> Result<Vec<Host>, Fault> {
        if patterns.is_empty() {
            return Err(Fault::new(Code::BadRequest, "`hosts` names no host"));
        }
        self.service.hosts(Some(&patterns.join(",")))
    }

    /// The host of this name, or without one the only host.
    pub fn host(&self, name: Option<&str>) -> Result<Host, Fault> {
        let mut hosts = self.service.hosts(None)?;
        hosts.retain(|host| name.is_none_or(|name| host.name.as_str() == name));
        match (hosts.pop(), name) {
            (Some(host), _) if hosts.is_empty() => Ok(host),
            (Some(host), _) => Err(Fault::new(Code::BadRequest, "this server has several hosts")
                .hint(format!("name one, as in /api/hosts/{}/status", host.name))),
            (None, Some(name)) => {
                Err(Fault::new(Code::NotFound, format!("this server has no host {name:?}")))
            }
            (None, None) => Err(Fault::new(Code::NotFound, "this server has no host left")),
        }
    }

    /// A connection that is kept for as long as the host's settings stay as they are.
    pub fn site(&self, host: Host) -> Site {
        let mut sites = self.sites.lock().unwrap();
        if let Some((_, site)) = sites.get(&host.name).filter(|(known, _)| *known == host) {
            return site.clone();
        }
        let dialer = self.service.jobs().fleet.dialer.clone();
        let site = Site::new(host.route.clone(), host.launch.clone(), dialer);
        sites.insert(host.name.clone(), (host, site.clone()));
        site
    }

    pub fn begin_checks(&self, hosts: &[Host]) {
        for Host { name, .. } in hosts {
            let last = self.state().checks.get(name).and_then(|it| it.entry.outcome.result.clone());
            let outcome = Outcome { result: last, ..Status::Running.into() };
            let subject = Subject { host: name.clone(), task: None };
            self.end_check(Arc::new(Entry { subject, outcome, duration_ms: None }));
        }
    }

    pub fn end_check(&self, entry: Arc<Entry<Preflight>>) {
        let name = entry.subject.host.clone();
        self.state().checks.insert(name, Arc::new(Checked { entry, checked_at: Timestamp::now() }));
    }

    /// Reads the jobs again if the journal has changed, and follows the turns that are new.
    pub async fn refresh(&self) -> Result<(), Fault> {
        let journal = &self.service.jobs().journal;
        let mut survey = self.survey.lock().await;
        let revision = Some(journal.revision().await?);
        if revision == self.state().revision && !survey.is_empty() {
            return Ok(());
        }
        let (mut next, mut lines) = (Survey::new(), Vec::new());
        for summary in journal.jobs(JOB_LIMIT).await? {
            let is_live = summary.statuses.keys().any(|status| status.is_live());
            let line = match survey.get(&summary.job.id) {
                Some((statuses, line)) if *statuses == summary.statuses && !is_live => line.clone(),
                _ => self.take_up(&summary.job.id).await?,
            };
            lines.extend(line.clone());
            next.insert(summary.job.id, (summary.statuses, line));
        }
        *survey = next;
        let mut state = self.state();
        state.revision = revision;
        if *state.jobs != lines {
            state.jobs = Arc::new(lines);
        }
        Ok(())
    }

    /// Has the service follow these turns, if it does not yet.
    pub fn follow(&self, mut view: View) {
        if !view.turns.is_empty() {
            let service = self.service.clone();
            tokio::spawn(async move { service.follow(&mut view).await });
        }
    }

    /// `None` if the job is not on the server's hosts.
    async fn take_up(&self, job: &str) -> Result<Option<JobLine>, Fault> {
        let mut view = match self.service.open(job).await {
            Err(fault) if fault.code == Code::NotFound => return Ok(None),
            view => view?,
        };
        let line = JobLine::of(&view);
        // Following costs a session, so a turn waits for that until it may have something to say.
        let mut room: HashMap<_, _> =
            view.hosts.iter().map(|host| (host.name.clone(), host.slots)).collect();
        view.turns.retain(|turn| {
            if !turn.outcome.status.is_live() || self.is_yet_to_be_sent(turn) {
                return false;
            }
            let room = room.entry(turn.plan.host.clone()).or_default();
            std::mem::replace(room, room.saturating_sub(1)) > 0
                || turn.outcome.status != Status::Queued
        });
        self.follow(view);
        Ok(Some(line))
    }

    fn is_yet_to_be_sent(&self, turn: &Turn) -> bool {
        let journal = &self.service.jobs().journal;
        turn.plan.stage == Stage::Planned && journal.has_live_owner(turn)
    }

    async fn read_hosts(&self) -> Result<(), Fault> {
        let hosts: Vec<_> = self.service.hosts(None)?.iter().map(HostLine::of).collect();
        if *self.state().hosts != hosts {
            let names: HashSet<_> = hosts.iter().map(|host| &host.name).collect();
            self.sites.lock().unwrap().retain(|name, _| names.contains(name));
            let mut survey = self.survey.lock().await;
            survey.clear();
            self.state().hosts = Arc::new(hosts);
        }
        Ok(())
    }

    /// A file that cannot be read now changes nothing here, and the next request reports it.
    async fn watch(self: Arc<Self>) {
        let (mut hosts_read, mut patrolled) = (Instant::now(), Instant::now());
        loop {
            let began = Instant::now();
            if hosts_read.elapsed() >= INVENTORY_PERIOD {
                hosts_read = began;
                let _ = self.read_hosts().await;
            }
            if patrolled.elapsed() >= PATROL_PERIOD {
                patrolled = began;
                self.state().revision = None;
            }
            let _ = self.refresh().await;
            rest(began, PERIOD).await;
        }
    }

    /// Files each event under its turn.
    async fn listen(self: Arc<Self>, mut events: mpsc::Receiver<(String, Event)>) {
        // A task's latest turn, and how many endings are still to come: a reply can be planned
        // before we hear that the turn before it has ended.
        let mut turns = HashMap::<_, (TurnKey, usize)>::new();
        while let Some((job, event)) = events.recv().await {
            match event {
                Event::Planned { subjects, .. } => {
                    let subjects: HashSet<_> = subjects.into_iter().collect();
                    let current = self.service.jobs().journal.turns(&job).await.unwrap_or_default();
                    for turn in current.iter().filter(|it| subjects.contains(&Subject::of(it))) {
                        let task = (job.clone(), Subject::of(turn));
                        let open = turns.get(&task).map_or(0, |(_, open)| *open);
                        turns.insert(task, (TurnKey::of(&job, turn), open + 1));
                    }
                }
                Event::Started { subject, .. } => {
                    if let Some((key, _)) = turns.get(&(job, subject)) {
                        self.state().transcripts.restart(key);
                    }
                }
                Event::Progress { subject, event, .. } => {
                    if let Some((key, _)) = turns.get(&(job, subject)) {
                        self.state().transcripts.add(key, event);
                    }
                }
                Event::Finished { entry, .. } => {
                    let task = (job, entry.typed::<crate::protocol::TurnResult>().subject.clone());
                    if let Some((key, open @ 2..)) = turns.remove(&task) {
                        turns.insert(task, (key, open - 1));
                    }
                }
                Event::Output { .. } | Event::Ask { .. } | Event::Warning { .. } => {}
            }
        }
    }
}

impl HostLine {
    pub fn of(host: &Host) -> Self {
        Self { name: host.name.clone(), groups: host.groups.clone(), cwd: host.launch.cwd.clone() }
    }
}

impl JobLine {
    fn of(view: &View) -> Self {
        let mut statuses = BTreeMap::new();
        view.turns.iter().for_each(|turn| *statuses.entry(turn.outcome.status).or_default() += 1);
        Self {
            id: view.job.id.clone(),
            title: view.job.title.clone(),
            created_at: view.job.created_at,
            hosts: fold(view.hosts.iter().map(|host| host.name.as_str())),
            statuses,
        }
    }
}

/// Pauses a loop for `period`, or for longer if it would else be busy a third of the time.
pub async fn rest(began: Instant, period: Duration) {
    tokio::time::sleep((began.elapsed() * 2).clamp(period, Duration::from_secs(2))).await;
}
