//! Jobs: prompts sent to hosts, journaled, and followed to their end by this command or a later one.

mod adopt;
mod claim;
mod delegate;
mod follow;
mod keeper;
mod listed;
mod order;
mod prune;
mod reply;
mod review;
mod served;
mod start;
mod steer;
mod tasks;
mod template;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

pub use self::delegate::{Sent, Sought};
use self::follow::Task;
use self::listed::Listed;
pub use self::order::{Order, Prompts, check_prompt};
pub use self::reply::FollowUp;
pub use self::review::{DISPLAY_LIMIT, DiffResult, PATCH_LIMIT, Patches};
pub(super) use self::served::Served;
pub use self::start::request_for;
pub use self::steer::Rerun;
pub use self::tasks::{TASK_FILE_LIMIT, TaskLine, parse_tasks};
use super::board::Item;
use super::run::{Done, Roster};
use super::{Audience, Entry, Fleet, Report, Visit};
use crate::inventory::{self, Host, HostName};
use crate::journal::{Job, JobHost, Journal, Owner, Plan, Reach, Stage, Turn};
use crate::protocol::{Code, Fault, Status};
use crate::turn::{Durability, Records};

/// A fleet with a journal.
#[derive(Clone)]
pub struct Jobs {
    pub fleet: Fleet,
    pub journal: Journal,
    /// What `~` means in an inventory's own paths.
    pub home: PathBuf,
}

/// A job, and the current turn of each task that a command is about.
#[derive(Clone)]
pub struct View {
    pub job: Job,
    pub hosts: Vec<Host>,
    pub turns: Vec<Turn>,
    /// Hosts on which nothing new may start, and why.
    unusable: HashMap<HostName, Fault>,
    /// The turns that name this owner are ours to start.
    owner: Option<Arc<Owner>>,
    pub(super) served: Option<Arc<Served>>,
}

/// How long a command stays with each turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Until {
    /// One look, or until the host has taken the work.
    Now,
    /// Until it ends or needs input.
    Input,
    /// Until it ends; somebody else answers its requests.
    End,
    /// Until it ends, putting its requests to the front end.
    EndAsking,
}

/// What the tasks of one command share.
struct Shared {
    journal: Journal,
    job: Job,
    tasks: usize,
    until: Until,
    listed: Option<Listed>,
    unusable: HashMap<HostName, Fault>,
    owner: Option<Arc<Owner>>,
    served: Option<Arc<Served>>,
    /// For each host, the slots held by turns that this command has left waiting for input.
    stalled: Mutex<HashMap<HostName, usize>>,
}

impl Jobs {
    /// A job by its id, a unique prefix of it, its request id, or `last`.
    pub async fn open(&self, name: &str) -> Result<View, Fault> {
        self.view(self.journal.find_job(name).await?).await
    }

    /// Starts the turns that `view` has planned, and follows the others.
    pub async fn run(&self, view: View, until: Until) -> Report {
        self.show_each_task(view, until, async |mut task| task.start_or_follow().await).await
    }

    /// As [`Self::run`], keeping what was learned in the view.
    pub async fn refresh(&self, view: &mut View) -> Result<(), Fault> {
        let aside = Self { fleet: self.fleet.aside(), ..self.clone() };
        aside.run(view.clone(), Until::Now).await;
        for turn in view.turns.iter_mut().filter(|turn| !turn.outcome.status.is_final()) {
            self.journal.reload(turn).await?;
        }
        Ok(())
    }

    /// An entry for every turn that the view's tasks have had, oldest first.
    pub async fn history(&self, mut view: View) -> Result<Report, Fault> {
        self.add_superseded(&mut view).await?;
        self.refresh(&mut view).await?;
        let positions: HashSet<_> = view.turns.iter().map(|turn| turn.position).collect();
        let turns = self
            .journal
            .history(&view.job.id)
            .await?
            .into_iter()
            .filter(|turn| positions.contains(&turn.position));
        self.journal
            .mark_shown(&view.job.id, &Vec::from_iter(positions.clone()), Reach::Every)
            .await?;
        let entry = |turn: Turn| Arc::new(Entry::of(&turn));
        Ok(self
            .fleet
            .replay(Report { job: Some(view.job.id), entries: turns.map(entry).collect() })
            .await)
    }

    /// Adds the turns that a rerun has taken the place of, and that have not been seen to end.
    async fn add_superseded(&self, view: &mut View) -> Result<(), Fault> {
        let current: HashMap<_, _> =
            view.turns.iter().map(|turn| (turn.position, &turn.plan)).collect();
        let hosts: HashSet<_> = view.hosts.iter().map(|host| &host.name).collect();
        let mut earlier = self.journal.history(&view.job.id).await?;
        earlier.retain(|Turn { position, plan, outcome, .. }| {
            let is_earlier = |now: &&Plan| now.round != plan.round || now.retry > plan.retry;
            current.get(position).is_some_and(is_earlier)
                && !outcome.status.is_final()
                && hosts.contains(&plan.host)
        });
        view.turns.splice(..0, earlier);
        view.turns.sort_by_key(|turn| turn.position);
        Ok(())
    }

    async fn view(&self, job: Job) -> Result<View, Fault> {
        let listed = self.listed(&job);
        let (mut hosts, mut unusable) = (Vec::new(), HashMap::new());
        for JobHost { mut host, has_env } in self.journal.hosts(&job.id).await? {
            if let Some(Err(fault)) =
                listed.as_ref().filter(|_| has_env).map(|it| it.restore_env(&mut host))
            {
                unusable.insert(host.name.clone(), fault);
            }
            hosts.push(host);
        }
        Ok(View {
            turns: self.journal.turns(&job.id).await?,
            job,
            hosts,
            unusable,
            owner: None,
            served: None,
        })
    }

    fn listed(&self, job: &Job) -> Option<Listed> {
        job.inventory.as_ref().map(|path| Listed::new(path, &self.home))
    }

    async fn each_task<F>(&self, view: View, until: Until, work: impl Fn(Task) -> F) -> Report
    where
        F: Future<Output = Done> + Send + 'static,
    {
        let mut roster = view.roster();
        roster.turns = true;
        for (item, turn) in roster.items.iter_mut().zip(&view.turns) {
            item.placement = view.is_ours_to_start(turn).then_some(turn.plan.placement);
        }
        let shared = self.shared(&view, until);
        let task = |visit: Visit| Task::new(shared.clone(), view.turns[visit.index].clone(), visit);
        self.fleet.run(roster, |visit| work(task(visit))).await
    }

    /// As [`Self::each_task`], for work whose entries have the turns' results.
    async fn show_each_task<F>(&self, view: View, until: Until, work: impl Fn(Task) -> F) -> Report
    where
        F: Future<Output = Done> + Send + 'static,
    {
        let (job, positions) =
            (view.job.id.clone(), view.turns.iter().map(|turn| turn.position).collect::<Vec<_>>());
        let report = self.each_task(view, until, work).await;
        let ended = positions
            .into_iter()
            .zip(&report.entries)
            .filter(|(_, entry)| entry.outcome.status.is_final());
        let ended: Vec<_> = ended.map(|(position, _)| position).collect();
        if self.fleet.audience != Audience::Nobody && !ended.is_empty() {
            // If this fails, the job is only kept for longer.
            let _ = self.journal.mark_shown(&job, &ended, Reach::Current).await;
        }
        report
    }

    fn shared(&self, view: &View, until: Until) -> Arc<Shared> {
        Arc::new(Shared {
            journal: self.journal.clone(),
            job: view.job.clone(),
            tasks: view.turns.len(),
            until,
            listed: self.listed(&view.job),
            unusable: view.unusable.clone(),
            owner: view.owner.clone(),
            served: view.served.clone(),
            stalled: Mutex::default(),
        })
    }
}

impl View {
    /// Keeps the tasks that are on these hosts and, if any are named, have one of these names.
    pub fn narrow(&mut self, pattern: Option<&str>, tasks: &[String]) -> Result<(), Fault> {
        let usage = |message: String| Fault::new(Code::BadRequest, message);
        if let Some(pattern) = pattern {
            let names = inventory::narrow(pattern, &self.hosts).map_err(Fault::from);
            let names = names
                .map_err(|it| Fault { message: format!("job {}: {it}", self.job.id), ..it })?;
            self.keep_hosts(&names.into_iter().collect());
        }
        let known: HashSet<_> =
            self.turns.iter().filter_map(|turn| turn.plan.task.as_deref()).collect();
        if let Some(unknown) = tasks.iter().find(|task| !known.contains(task.as_str())) {
            return Err(usage(format!(
                "job {} has no task {unknown:?} on these hosts",
                self.job.id
            ))
            .hint(format!("`codex-fleet job show {}` lists its tasks", self.job.id)));
        }
        self.turns.retain(|turn| {
            tasks.is_empty() || turn.plan.task.as_ref().is_some_and(|it| tasks.contains(it))
        });
        if self.turns.is_empty() {
            return Err(usage(format!("job {} has no task on these hosts", self.job.id)));
        }
        Ok(())
    }

    pub fn keep_hosts(&mut self, names: &HashSet<HostName>) {
        self.hosts.retain(|host| names.contains(&host.name));
        self.turns.retain(|turn| names.contains(&turn.plan.host));
    }

    /// Whether its answers must fit a schema.
    pub fn is_structured(&self) -> bool {
        self.turns.iter().any(|turn| turn.plan.request.output_schema.is_some())
    }

    pub(super) fn is_ours_to_start(&self, turn: &Turn) -> bool {
        is_planned(turn)
            && self.owner.as_ref().is_some_and(|owner| turn.plan.owner == Some(owner.name()))
    }

    fn roster(&self) -> Roster {
        let places: HashMap<_, _> =
            self.hosts.iter().enumerate().map(|(n, host)| (&host.name, n)).collect();
        let item = |turn: &Turn| Item {
            task: turn.plan.task.clone(),
            ..Item::pinned(places[&turn.plan.host])
        };
        let hosts = self.hosts.iter().cloned().map(Arc::new).collect();
        Roster {
            job: Some(self.job.id.clone()),
            ..Roster::new(hosts, self.turns.iter().map(item).collect())
        }
    }
}

impl Shared {
    /// Where this machine keeps the turns that its commands supervise.
    fn records(&self) -> Records {
        Records::new(self.journal.folder().join("supervised"), Durability::Cached)
    }
}

/// It waits for its owner to send it.
fn is_planned(turn: &Turn) -> bool {
    turn.plan.stage == Stage::Planned && turn.outcome.status == Status::Queued
}

fn new_request_id() -> String {
    format!("{:032x}", fastrand::u128(..) ^ jiff::Timestamp::now().as_nanosecond().cast_unsigned())
}
