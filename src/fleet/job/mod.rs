//! Jobs: prompts that are sent to hosts, journaled, and followed by this command or a later one.
//!
//! A `JobSpec` is planned and journaled, which gives a `JobSelection`. Every job command takes a
//! selection, works on each of its tasks through `task`, and returns a report with an entry for each.

mod adopt;
mod control;
mod delegate;
mod first_hosts;
mod job_spec;
mod listed;
mod plan_limit;
mod prompt;
mod prune;
mod reply;
mod retry;
mod review;
mod selection;
mod task;
mod task_list;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

pub use self::adopt::AdoptedJobs;
pub use self::control::ClearedHost;
pub use self::delegate::{FoundDelegation, Sent, Sought};
pub use self::job_spec::{JobPrompts, Order};
use self::listed::Listed;
use self::plan_limit::KnownPlanLimits;
pub use self::prompt::{check_prompt, literal_template, spec_for};
pub use self::prune::PrunedTask;
pub use self::reply::FollowUp;
pub use self::retry::RetryMode;
pub use self::review::{CommitResult, DISPLAY_LIMIT, DiffResult, Endings, PATCH_LIMIT, Patches};
pub(super) use self::selection::Served;
pub use self::selection::View;
use self::task::Task;
pub use self::task_list::{TASK_FILE_LIMIT, TaskLine, TaskList, parse_tasks};
use super::run::Done;
use super::{Audience, Entry, Fleet, Report, Visit};
use crate::inventory::HostName;
use crate::journal::{Job, JobHost, Journal, Owner, Plan, Reach, TaskEvent, Turn};
use crate::protocol::{Fault, Outcome};
use crate::text::head;

/// A fleet with a journal, which together carry out the job commands.
#[derive(Clone)]
pub struct Jobs {
    pub fleet: Fleet,
    pub journal: Journal,
    /// What `~` means in an inventory's own paths.
    pub home: PathBuf,
}

/// How long a command follows each turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Until {
    /// Until the host has taken the turn, or has said once how it stands.
    Now,
    /// Until the turn ends or needs input.
    Input,
    /// Until the turn ends. Another command answers its approvals.
    End,
    /// Until the turn ends. Its approvals go to the front end.
    EndAsking,
}

/// What the tasks of one command share.
struct Shared {
    journal: Journal,
    job: Job,
    task_count: usize,
    until: Until,
    inventory: Option<Listed>,
    unusable: HashMap<HostName, Fault>,
    plan_limits: KnownPlanLimits,
    owner: Option<Arc<Owner>>,
    server: Option<Arc<Served>>,
    /// For each host, how many slots are held by turns that this command has left in `needs_input`.
    blocked_slots: Mutex<HashMap<HostName, usize>>,
    has_warned_of_old_toybox: AtomicBool,
}

impl Jobs {
    /// Selects all of a job, by its id, a unique prefix of its id, its request id, or `last`.
    pub async fn open(&self, name: &str) -> Result<View, Fault> {
        self.select_all(self.journal.find_job(name).await?).await
    }

    /// Sends the turns that this command has planned, and follows all of the selection's turns.
    pub async fn run(&self, selection: View, until: Until) -> Report {
        self.show_each_task(selection, until, async |mut task| {
            task::start_or_follow(&mut task).await
        })
        .await
    }

    /// Asks the hosts how the selection's turns stand, and updates the selection.
    pub async fn refresh(&self, selection: &mut View) -> Result<(), Fault> {
        let report = self.without_reporting().run(selection.clone(), Until::Now).await;
        for (turn, entry) in selection.turns.iter_mut().zip(&report.entries) {
            if !turn.has_ended() {
                self.journal.reload(turn).await?;
            }
            // A journal on a full disk has not stored what the host said.
            if turn.has_runner() && turn.outcome.status.is_live() {
                let outcome = match entry.outcome.status {
                    status if status.is_live() => Outcome { status, ..turn.outcome.clone() },
                    _ => entry.outcome.clone(),
                };
                turn.apply(TaskEvent::Inferred(outcome));
            }
        }
        // The scheduler may have moved a task to a host that is not selected.
        selection.keep_hosts(&selection.hosts.iter().map(|host| host.name.clone()).collect());
        Ok(())
    }

    /// Updates the selection's turns from the journal.
    pub async fn reload(&self, selection: &mut View) -> Result<(), Fault> {
        selection.replace_turns(self.journal.turns(&selection.job.id).await?);
        Ok(())
    }

    /// Reports every turn that the selection's tasks have had, oldest first.
    pub async fn history(&self, mut selection: View) -> Result<Report, Fault> {
        self.add_superseded(&mut selection).await?;
        self.refresh(&mut selection).await?;
        let job = selection.job.id;
        let positions: HashSet<_> = selection.turns.iter().map(|turn| turn.position).collect();
        let mut turns = self.journal.history(&job).await?;
        turns.retain(|turn| positions.contains(&turn.position));
        self.journal.mark_shown(&job, &Vec::from_iter(positions), Reach::Every).await?;
        let entry = |turn: &Turn| {
            let mut entry = Entry::of(turn);
            let prompt = head(&turn.plan.spec.prompt, 2000);
            if let Some(result) = &mut entry.outcome.result {
                result.prompt = (!prompt.is_empty()).then(|| prompt.to_owned());
            }
            Arc::new(entry)
        };
        let entries = turns.iter().map(entry).collect();
        Ok(self.fleet.replay(Report { job: Some(job), entries }).await)
    }

    /// Adds the turns that a rerun has replaced, and that have not been seen to end.
    async fn add_superseded(&self, selection: &mut View) -> Result<(), Fault> {
        let current: HashMap<_, _> =
            selection.turns.iter().map(|turn| (turn.position, &turn.plan)).collect();
        let hosts: HashSet<_> = selection.hosts.iter().map(|host| &host.name).collect();
        let mut earlier = self.journal.history(&selection.job.id).await?;
        earlier.retain(|turn| {
            let replaces_it = |plan: &&Plan| {
                plan.round != turn.plan.round || plan.try_number > turn.plan.try_number
            };
            current.get(&turn.position).is_some_and(replaces_it)
                && !turn.has_ended()
                && hosts.contains(&turn.plan.host)
        });
        selection.turns.splice(..0, earlier);
        selection.turns.sort_by_key(|turn| turn.position);
        Ok(())
    }

    async fn select_all(&self, job: Job) -> Result<View, Fault> {
        let inventory = self.current_inventory(&job);
        let turns = self.journal.turns(&job.id).await?;
        let mut selection = View::new(job, Vec::new(), turns);
        for JobHost { mut host, has_env } in self.journal.hosts(&selection.job.id).await? {
            if let Some(inventory) = inventory.as_ref().filter(|_| has_env)
                && let Err(fault) = inventory.restore_env(&mut host)
            {
                selection.unusable.insert(host.name.clone(), fault);
            }
            selection.hosts.push(host);
        }
        Ok(selection)
    }

    fn current_inventory(&self, job: &Job) -> Option<Listed> {
        job.inventory.as_ref().map(|path| Listed::new(path, &self.home, &self.journal))
    }

    /// The same journal, with a fleet that sends no events to the front end.
    fn without_reporting(&self) -> Self {
        Self { fleet: self.fleet.aside(), ..self.clone() }
    }

    async fn each_task<F>(&self, selection: View, until: Until, work: impl Fn(Task) -> F) -> Report
    where
        F: Future<Output = Done> + Send + 'static,
    {
        let mut work_list = selection.roster();
        work_list.turns = true;
        for (item, turn) in work_list.items.iter_mut().zip(&selection.turns) {
            item.placement = selection.is_ours_to_start(turn).then_some(turn.plan.placement);
        }
        let command = self.shared(&selection, until);
        let task = |context: Visit| {
            Task::new(command.clone(), selection.turns[context.index].clone(), context)
        };
        self.fleet.run(work_list, |context| work(task(context))).await
    }

    /// As [`Self::each_task`], for work that reports the turns' results, which then count as shown.
    async fn show_each_task<F>(
        &self,
        selection: View,
        until: Until,
        work: impl Fn(Task) -> F,
    ) -> Report
    where
        F: Future<Output = Done> + Send + 'static,
    {
        let job = selection.job.id.clone();
        let mut positions: Vec<_> = selection.turns.iter().map(|turn| turn.position).collect();
        let report = self.each_task(selection, until, work).await;
        let mut entries = report.entries.iter();
        positions.retain(|_| entries.next().is_some_and(|entry| entry.outcome.status.is_final()));
        if self.fleet.audience != Audience::Nobody && !positions.is_empty() {
            // If this fails, `job prune` only keeps the job for longer.
            let _ = self.journal.mark_shown(&job, &positions, Reach::Current).await;
        }
        report
    }

    fn shared(&self, selection: &View, until: Until) -> Arc<Shared> {
        let limited_hosts = if selection.is_rerun { &[][..] } else { &selection.hosts };
        Arc::new(Shared {
            journal: self.journal.clone(),
            job: selection.job.clone(),
            task_count: selection.turns.len(),
            until,
            inventory: self.current_inventory(&selection.job),
            unusable: selection.unusable.clone(),
            plan_limits: KnownPlanLimits::for_hosts(limited_hosts),
            owner: selection.owner.clone(),
            server: selection.served.clone(),
            blocked_slots: Mutex::default(),
            has_warned_of_old_toybox: AtomicBool::new(false),
        })
    }
}

fn new_request_id() -> String {
    format!("{:032x}", fastrand::u128(..) ^ jiff::Timestamp::now().as_nanosecond().cast_unsigned())
}
