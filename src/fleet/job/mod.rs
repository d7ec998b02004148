//! Jobs: prompts sent to hosts, journaled, and followed to their end by this command or a later one.

mod adopt;
mod claim;
mod deal;
mod delegate;
mod follow;
mod keeper;
mod listed;
mod missing;
mod order;
mod plan_limit;
mod prune;
mod reply;
mod retry;
mod review;
mod served;
mod start;
mod steer;
mod stop;
mod task;
mod task_list;
mod template;
mod view;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

pub use self::adopt::AdoptedJobs;
pub use self::delegate::{FoundDelegation, Sent, Sought};
use self::listed::Listed;
pub use self::order::{Order, Prompts, check_prompt};
use self::plan_limit::KnownPlanLimits;
pub use self::prune::PrunedTask;
pub use self::reply::FollowUp;
pub use self::retry::Rerun;
pub use self::review::{CommitResult, DISPLAY_LIMIT, DiffResult, Endings, PATCH_LIMIT, Patches};
pub(super) use self::served::Served;
pub use self::steer::ClearedHost;
use self::task::Task;
pub use self::task::spec_for;
pub use self::task_list::{TASK_FILE_LIMIT, TaskLine, TaskList, parse_tasks};
pub use self::template::literal_template;
pub use self::view::View;
use super::run::Done;
use super::{Audience, Entry, Fleet, Report, Visit};
use crate::inventory::HostName;
use crate::journal::{Job, JobHost, Journal, Owner, Plan, Reach, Stage, Turn};
use crate::protocol::Fault;
use crate::text::head;
use crate::turn::{Durability, Records};

/// A fleet with a journal.
#[derive(Clone)]
pub struct Jobs {
    pub fleet: Fleet,
    pub journal: Journal,
    /// What `~` means in an inventory's own paths.
    pub home: PathBuf,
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
    plan_limits: KnownPlanLimits,
    owner: Option<Arc<Owner>>,
    served: Option<Arc<Served>>,
    /// For each host, the slots held by turns that this command has left waiting for input.
    stalled: Mutex<HashMap<HostName, usize>>,
    has_warned_of_old_toybox: AtomicBool,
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
        let report = aside.run(view.clone(), Until::Now).await;
        for (turn, entry) in view.turns.iter_mut().zip(&report.entries) {
            if !turn.outcome.status.is_final() {
                self.journal.reload(turn).await?;
            }
            // A journal on a full disk has not taken what the host said.
            if turn.plan.stage == Stage::Taken && turn.outcome.status.is_live() {
                match entry.outcome.status {
                    status if status.is_live() => turn.outcome.status = status,
                    _ => turn.outcome = entry.outcome.clone(),
                }
            }
        }
        // The pool may have moved a task to a host that the view leaves out.
        view.keep_hosts(&view.hosts.iter().map(|host| host.name.clone()).collect());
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
        let entry = |turn: Turn| {
            let mut entry = Entry::of(&turn);
            let prompt = head(&turn.plan.spec.prompt, 2000);
            if let Some(result) = &mut entry.outcome.result {
                result.prompt = (!prompt.is_empty()).then(|| prompt.to_owned());
            }
            Arc::new(entry)
        };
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
            rerun: Rerun::No,
            owner: None,
            served: None,
        })
    }

    fn listed(&self, job: &Job) -> Option<Listed> {
        job.inventory.as_ref().map(|path| Listed::new(path, &self.home, &self.journal))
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
            plan_limits: match view.rerun {
                Rerun::No => KnownPlanLimits::for_hosts(&view.hosts),
                Rerun::Yes => KnownPlanLimits::default(),
            },
            owner: view.owner.clone(),
            served: view.served.clone(),
            stalled: Mutex::default(),
            has_warned_of_old_toybox: AtomicBool::new(false),
        })
    }
}

impl Shared {
    /// Where this machine keeps the turns that its commands supervise.
    fn records(&self) -> Records {
        Records::new(self.journal.folder().join("supervised"), Durability::Cached)
    }
}

fn new_request_id() -> String {
    format!("{:032x}", fastrand::u128(..) ^ jiff::Timestamp::now().as_nanosecond().cast_unsigned())
}
