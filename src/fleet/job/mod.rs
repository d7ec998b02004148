//! Jobs: prompts that are sent to hosts, journaled, and followed by this command or a later one.
//!
//! A `JobSpec` is planned and journaled, which gives a `JobSelection`. Every job command takes a
//! selection, works on each of its tasks through `task`, and returns a report with an entry for each.

mod adopt;
mod commit;
mod control;
mod current_inventory;
mod delegate;
mod first_hosts;
mod get;
mod job_spec;
mod list_role;
mod merge;
mod overlapping;
mod plan_limit;
mod prompt;
mod prune;
mod publish;
mod reply;
mod reply_message;
mod repositories;
mod retry;
mod review;
mod selection;
mod source_placement;
mod step_in;
mod task;
mod task_list;
mod uploads;
mod winners;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

pub use self::adopt::AdoptedJobs;
pub(super) use self::adopt::JobAdopter;
pub use self::commit::{CommitPolicy, CommitResult};
pub use self::control::{ClearedHost, LiveTasks};
use self::current_inventory::CurrentInventory;
pub use self::current_inventory::JobInventories;
pub use self::delegate::{DelegationLookup, DelegationSendReport, FoundDelegation};
pub use self::job_spec::{JobPrompts, JobSpec};
pub use self::merge::MergedTask;
use self::plan_limit::KnownPlanLimits;
pub use self::prompt::{check_prompt, literal_template, spec_for};
pub use self::prune::PrunedTask;
pub use self::publish::{
    CheckCounts, PublishedTask, PullRequest, PullRequestAction, PullRequestKind, PullRequestState,
    PushPlan, PushTarget,
};
pub use self::reply::PreparedReply;
pub use self::reply_message::ReplyMessage;
pub use self::repositories::parse_repositories;
pub use self::retry::RetryMode;
pub use self::review::{DISPLAY_LIMIT, DiffResult, PatchDetail};
pub use self::selection::JobSelection;
pub(super) use self::selection::ServerPolicy;
pub use self::step_in::TaskLog;
use self::task::{ActiveTask, TaskHandovers};
pub(super) use self::task_list::tasks_of;
pub use self::task_list::{TASK_FILE_LIMIT, TaskFields, TaskLine, TaskList, parse_tasks};
pub use self::uploads::AttachedFile;
use super::run::FinishedWork;
use super::{Fleet, FleetReport, ReportEntry, ResultAudience, WorkContext};
use crate::inventory::{Host, HostName};
use crate::journal::{
    Job, JobHost, Journal, JournalTurn, TaskEvent, TurnOwner, TurnPlan, TurnScope,
};
use crate::protocol::{Fault, Outcome, RequestId};
use crate::text::truncate;

/// A fleet with a journal, which together carry out the job commands.
#[derive(Clone)]
pub struct JobManager {
    pub fleet: Fleet,
    pub journal: Journal,
    /// What `~` means in an inventory's own paths.
    pub home: PathBuf,
    pub inventories: JobInventories,
}

/// How long a command follows each turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FollowUntil {
    /// Until the host has taken the turn, or has said once how it stands.
    FirstStatus,
    /// Until the turn ends or needs input.
    Input,
    /// Until the turn ends. Another command answers its approvals.
    End,
    /// Until the turn ends. Its approvals go to the front end.
    EndAsking,
}

/// What the tasks of one command share.
struct CommandState {
    journal: Journal,
    job: Job,
    task_count: usize,
    until: FollowUntil,
    inventory: Option<Arc<CurrentInventory>>,
    unusable: HashMap<HostName, Fault>,
    plan_limits: KnownPlanLimits,
    stager: super::Stager,
    races: task::RaceSignals,
    owner: Option<Arc<TurnOwner>>,
    server: Option<Arc<ServerPolicy>>,
    /// For each host, how many slots are held by turns that this command has left in `needs_input`.
    blocked_slots: Mutex<HashMap<HostName, usize>>,
    has_warned_of_old_toybox: AtomicBool,
    handovers: TaskHandovers,
}

impl CommandState {
    /// Why nothing may start on the host, if the inventory or the selection forbids it.
    fn host_refusal(&self, host: &Host) -> Option<Fault> {
        self.unusable.get(&host.name).cloned().or_else(|| self.inventory.as_ref()?.revocation(host))
    }
}

impl JobManager {
    /// Selects all of a job, by its id, a unique prefix of its id, its request id, or `last`.
    pub async fn open(&self, name: &str) -> Result<JobSelection, Fault> {
        self.select_all(self.journal.find_job(name).await?).await
    }

    /// Sends the turns that this command has planned, and follows all of the selection's turns.
    /// While it waits for a task list, it moves queued tasks and sends those that were left unsent.
    pub async fn run(&self, mut selection: JobSelection, until: FollowUntil) -> FleetReport {
        self.choose_list_role(&mut selection, until);
        let work = async |mut task: ActiveTask| task::start_or_follow(&mut task).await;
        self.show_each_task(selection, until, work).await
    }

    /// Asks the hosts how the selection's turns stand, and updates the selection.
    pub async fn refresh(&self, selection: &mut JobSelection) -> Result<(), Fault> {
        let report =
            self.without_reporting().run(selection.clone(), FollowUntil::FirstStatus).await;
        for (turn, entry) in selection.turns.iter_mut().zip(&report.entries) {
            if !turn.has_ended() {
                self.journal.reload(turn).await?;
            }
            if turn.has_moved() {
                *turn = self.journal.latest_turn(&selection.job.id, turn).await?;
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
    pub async fn reload(&self, selection: &mut JobSelection) -> Result<(), Fault> {
        selection.replace_turns(self.journal.turns(&selection.job.id).await?);
        Ok(())
    }

    /// Reports every turn that the selection's tasks have had, oldest first.
    pub async fn history(&self, mut selection: JobSelection) -> Result<FleetReport, Fault> {
        self.add_superseded(&mut selection).await?;
        self.refresh(&mut selection).await?;
        let job = selection.job.id;
        let positions: HashSet<_> = selection.turns.iter().map(|turn| turn.position).collect();
        let mut turns = self.journal.history(&job).await?;
        turns.retain(|turn| positions.contains(&turn.position));
        self.journal.mark_shown(&job, &Vec::from_iter(positions), TurnScope::All).await?;
        let entry = |turn: &JournalTurn| {
            let mut entry = ReportEntry::of(turn);
            let prompt = truncate(&turn.plan.spec.prompt, 2000);
            if let Some(result) = &mut entry.outcome.result {
                result.prompt = (!prompt.is_empty()).then(|| prompt.to_owned());
            }
            Arc::new(entry)
        };
        let entries = turns.iter().map(entry).collect();
        Ok(self.fleet.replay(FleetReport { job: Some(job), entries }).await)
    }

    /// Adds the turns that a rerun has replaced, and that have not been seen to end.
    async fn add_superseded(&self, selection: &mut JobSelection) -> Result<(), Fault> {
        let current: HashMap<_, _> =
            selection.turns.iter().map(|turn| (turn.position, &turn.plan)).collect();
        let hosts: HashSet<_> = selection.hosts.iter().map(|host| &host.name).collect();
        let mut earlier = self.journal.history(&selection.job.id).await?;
        earlier.retain(|turn| {
            let replaces_it = |plan: &&TurnPlan| {
                plan.request_id != turn.plan.request_id || plan.try_number > turn.plan.try_number
            };
            current.get(&turn.position).is_some_and(replaces_it)
                && !turn.has_ended()
                && hosts.contains(&turn.plan.host)
        });
        selection.turns.splice(..0, earlier);
        selection.turns.sort_by_key(|turn| turn.position);
        Ok(())
    }

    async fn select_all(&self, job: Job) -> Result<JobSelection, Fault> {
        let inventory = self.current_inventory(&job);
        let mut turns = self.journal.turns(&job.id).await?;
        if job.was_found() && turns.iter().any(JournalTurn::has_moved) {
            self.journal.forget_moved(&job.id).await?;
            turns = self.journal.turns(&job.id).await?;
        }
        let mut selection = JobSelection::new(job, Vec::new(), turns);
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

    fn current_inventory(&self, job: &Job) -> Option<Arc<CurrentInventory>> {
        Some(self.inventories.get(job.inventory.as_ref()?, &self.home, &self.journal))
    }

    fn without_reporting(&self) -> Self {
        Self { fleet: self.fleet.without_reporting(), ..self.clone() }
    }

    async fn each_task<F: Future<Output = FinishedWork> + Send + 'static>(
        &self,
        selection: JobSelection,
        until: FollowUntil,
        work: impl Fn(ActiveTask) -> F + Sync,
    ) -> FleetReport {
        let mut work_list = selection.work_list();
        work_list.items_are_turns = true;
        work_list.items_send_code = selection.sends_code_at_once();
        for (item, placement) in work_list.items.iter_mut().zip(selection.placements()) {
            item.placement = placement;
        }
        let command = self.command_state(&selection, until);
        let task = |context: WorkContext| {
            ActiveTask::new(command.clone(), selection.turns[context.index].clone(), context)
        };
        self.fleet.run(work_list, |context| work(task(context))).await
    }

    /// As [`Self::each_task`], for work that reports the turns' results, which then count as shown.
    async fn show_each_task<F: Future<Output = FinishedWork> + Send + 'static>(
        &self,
        selection: JobSelection,
        until: FollowUntil,
        work: impl Fn(ActiveTask) -> F + Sync,
    ) -> FleetReport {
        let job = selection.job.id.clone();
        let mut positions: Vec<_> = selection.turns.iter().map(|turn| turn.position).collect();
        let races = selection.is_race().then(|| selection.clone());
        let mut report = self.each_task(selection, until, work).await;
        if let Some(selection) = races {
            Box::pin(self.settle_races(selection, &mut report)).await;
        }
        let mut entries = report.entries.iter();
        positions.retain(|_| entries.next().is_some_and(|entry| entry.outcome.status.is_final()));
        if self.fleet.audience != ResultAudience::Nobody && !positions.is_empty() {
            // If this fails, `job prune` only keeps the job for longer.
            let _ = self.journal.mark_shown(&job, &positions, TurnScope::Current).await;
        }
        report
    }

    fn command_state(&self, selection: &JobSelection, until: FollowUntil) -> Arc<CommandState> {
        let limited_hosts = if selection.is_rerun { &[][..] } else { &selection.hosts };
        Arc::new(CommandState {
            journal: self.journal.clone(),
            job: selection.job.clone(),
            task_count: selection.turns.len(),
            until,
            inventory: self.current_inventory(&selection.job),
            unusable: selection.unusable.clone(),
            plan_limits: KnownPlanLimits::for_hosts(limited_hosts),
            stager: super::Stager::new(selection.turns.iter().map(|turn| &turn.plan.spec)),
            owner: selection.owner.clone(),
            server: selection.server_policy.clone(),
            races: task::RaceSignals::default(),
            blocked_slots: Mutex::default(),
            has_warned_of_old_toybox: AtomicBool::new(false),
            handovers: TaskHandovers::new(selection),
        })
    }
}

pub(super) fn new_request_id() -> RequestId {
    let now = jiff::Timestamp::now().as_nanosecond().cast_unsigned();
    format!("{:032x}", fastrand::u128(..) ^ now).into()
}
