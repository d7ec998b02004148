//! Plans a job: receives what the user asked for and the hosts, and journals one turn for each task.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use serde_json::json;

use super::prompt::{check_prompt, render_template};
use super::task_list::{TASK_LIMIT, TaskLine};
use super::{JobManager, JobSelection, RetryMode, new_request_id};
use crate::inventory::Host;
use crate::journal::{Job, JournalTurn, TaskPlacement, TurnPlan};
use crate::protocol::runner::Contest;
use crate::protocol::{
    Fault, FaultCode, RequestId, SandboxMode, TurnSpec, WorktreeCondition, WorktreeSpec, digest,
};
use crate::text::{closest_match, one_line, pluralize};

/// The most tasks that one job may leave on a host, where each waits as a process.
const QUEUE_LIMIT: usize = 1000;

pub struct JobSpec {
    pub prompts: JobPrompts,
    /// Everything but the prompt. A task's own `cwd` replaces the one here.
    pub spec: TurnSpec,
    pub is_template: bool,
    pub attempts: usize,
    /// Whether one prompt has `attempts` in all, and not that many on each host.
    pub is_spread: bool,
    /// Whether the first attempt at a prompt to succeed cancels the others.
    pub first_wins: bool,
    pub request_id: Option<RequestId>,
    /// Whether the request id need hold only in this journal, so that tasks can still change hosts.
    pub moves_despite_request_id: bool,
    pub waited: bool,
    /// What lists call the job, in place of the start of its prompt.
    pub title: Option<String>,
    /// The inventory that the hosts came from, as an absolute path.
    pub inventory: Option<PathBuf>,
}

pub enum JobPrompts {
    /// Every host gets this prompt.
    One(Arc<str>),
    /// Each task goes to one host.
    Tasks { file: String, tasks: Vec<TaskLine> },
}

impl JobSpec {
    /// A job of one prompt, with default options.
    pub fn of(prompt: impl Into<Arc<str>>) -> Self {
        Self {
            prompts: JobPrompts::One(prompt.into()),
            spec: TurnSpec::default(),
            is_template: false,
            attempts: 1,
            is_spread: false,
            first_wins: false,
            request_id: None,
            moves_despite_request_id: false,
            waited: false,
            title: None,
            inventory: None,
        }
    }

    /// Gives a worktree to every task that is in a git repository, unless the caller has said no.
    pub fn prefer_worktree(&mut self, choice: Option<bool>) {
        let worktree = WorktreeSpec { when: WorktreeCondition::InRepository, base: None };
        self.spec.workspace.worktree = choice.unwrap_or(true).then_some(worktree);
    }

    /// Checks the prompts, and gives each task a host. No I/O.
    pub fn plan(&self, hosts: &[Host]) -> Result<Vec<TurnPlan>, Fault> {
        let lines = match &self.prompts {
            JobPrompts::One(_) if self.is_spread => 1,
            JobPrompts::One(_) => hosts.len(),
            JobPrompts::Tasks { tasks, .. } => tasks.len(),
        };
        if lines.saturating_mul(self.attempts) > TASK_LIMIT {
            let message = format!("a job has at most {TASK_LIMIT} tasks");
            return Err(Fault::new(FaultCode::TooLarge, message));
        }
        let mut plans = match &self.prompts {
            JobPrompts::One(prompt) => self.for_every_host(prompt, hosts)?,
            JobPrompts::Tasks { file, tasks } => self.for_any_host(file, tasks, hosts)?,
        };
        let mut loads = HashMap::new();
        plans.iter().for_each(|plan| *loads.entry(&plan.host).or_insert(0) += 1);
        if !self.waited && loads.values().any(|load| *load > QUEUE_LIMIT) {
            let message =
                format!("without --wait, a job has at most {QUEUE_LIMIT} tasks for each host");
            let hint = "add --wait, or select more hosts";
            return Err(Fault::new(FaultCode::TooLarge, message).hint(hint));
        }
        self.add_worktrees(&mut plans, hosts);
        self.add_contests(&mut plans);
        Ok(plans)
    }

    fn for_every_host(&self, prompt: &Arc<str>, hosts: &[Host]) -> Result<Vec<TurnPlan>, Fault> {
        check_prompt(prompt)?;
        for host in hosts.iter().filter(|_| self.is_template) {
            render_template(prompt, host, None)?;
        }
        let spec = TurnSpec { prompt: prompt.clone(), ..self.spec.clone() };
        // Spread attempts are not pooled, since the hosts that connect first would take them all.
        let is_movable = self.is_spread && self.pinning_request().is_none();
        let placement = if is_movable { TaskPlacement::Assigned } else { TaskPlacement::Pinned };
        let plan = |(task, host)| self.plan_task(task, host, placement, &spec);
        if self.is_spread {
            return Ok(self.attempt_names(None).zip(self.host_rotation(hosts)).map(plan).collect());
        }
        let attempts_on = |host| self.attempt_names(None).map(move |task| (task, host));
        Ok(hosts.iter().flat_map(attempts_on).map(plan).collect())
    }

    /// The request id, if a repeat from another machine must find each task on the same host.
    fn pinning_request(&self) -> Option<&RequestId> {
        self.request_id.as_ref().filter(|_| !self.moves_despite_request_id)
    }

    /// Whether the job chooses the host of any task.
    pub fn divides_tasks(&self) -> bool {
        match &self.prompts {
            JobPrompts::One(_) => self.is_spread,
            JobPrompts::Tasks { tasks, .. } => tasks.iter().any(|task| task.host.is_none()),
        }
    }

    /// Makes a contest of the attempts at each prompt, whatever their hosts.
    fn add_contests(&self, plans: &mut [TurnPlan]) {
        let is_one_prompt = matches!(self.prompts, JobPrompts::One(_));
        for (index, plan) in plans.iter_mut().enumerate() {
            let number = if is_one_prompt { 0 } else { (index / self.attempts) as u32 };
            let contest = Contest { number, first_wins: self.first_wins };
            plan.contest = (self.attempts > 1 || self.first_wins).then_some(contest);
        }
    }

    fn for_any_host(
        &self,
        file: &str,
        tasks: &[TaskLine],
        hosts: &[Host],
    ) -> Result<Vec<TurnPlan>, Fault> {
        let by_name: HashMap<_, _> = hosts.iter().map(|host| (host.name.as_str(), host)).collect();
        // A template needs checking for only one of the hosts that have the same variable names.
        let samples: HashMap<Vec<_>, _> =
            hosts.iter().rev().map(|host| (host.vars.keys().collect(), host)).collect();
        let samples: Vec<_> = samples.into_values().collect();
        let mut rotation = self.host_rotation(hosts);
        let placement = match (self.pinning_request(), self.waited) {
            (Some(_), _) => TaskPlacement::Pinned,
            (None, true) => TaskPlacement::Pooled,
            (None, false) => TaskPlacement::Assigned,
        };
        let mut plans = Vec::new();
        for line in tasks {
            let at_line =
                |fault: Fault| Fault { message: format!("{file}:{}: {fault}", line.line), ..fault };
            let find_host =
                |name| by_name.get(name).copied().ok_or_else(|| not_selected(name, hosts));
            let named = line.host.as_deref().map(find_host).transpose().map_err(at_line)?;
            if self.is_template {
                for host in named.as_ref().map_or(&samples[..], std::slice::from_ref) {
                    render_template(&line.prompt, host, Some(&line.id)).map_err(at_line)?;
                }
            }
            let spec = line.spec(&self.spec).map_err(at_line)?;
            let placement = if named.is_some() { TaskPlacement::Pinned } else { placement };
            for task in self.attempt_names(Some(&line.id)) {
                let host = named.or_else(|| rotation.next()).expect("some host has a slot");
                plans.push(self.plan_task(task, host, placement, &spec));
            }
        }
        Ok(plans)
    }

    /// The endless order in which hosts get tasks, in proportion to their slots. A repeatable request
    /// must come out the same from any inventory, so its hosts get equal shares, in order of name.
    fn host_rotation<'a>(&self, hosts: &'a [Host]) -> impl Iterator<Item = &'a Host> + use<'a> {
        let mut rotation: Vec<_> = hosts.iter().collect();
        if self.pinning_request().is_some() {
            rotation.sort_by_key(|host| &host.name);
        } else {
            for slot in 1..hosts.iter().map(|host| host.slots).max().unwrap_or(1) {
                rotation.extend(hosts.iter().filter(|host| host.slots > slot));
            }
        }
        rotation.into_iter().cycle()
    }

    fn attempt_names(&self, id: Option<&str>) -> impl Iterator<Item = Option<String>> {
        (1..=self.attempts).map(move |attempt| match (id, self.attempts) {
            (id, 1) => id.map(str::to_owned),
            (None, _) => Some(attempt.to_string()),
            (Some(id), _) => Some(format!("{id}.{attempt}")),
        })
    }

    fn plan_task(
        &self,
        task: Option<String>,
        host: &Host,
        placement: TaskPlacement,
        spec: &TurnSpec,
    ) -> TurnPlan {
        TurnPlan {
            task,
            host: host.name.clone(),
            placement,
            request_id: RequestId::default(),
            try_number: 0,
            spec: spec.clone(),
            is_template: self.is_template,
            is_confined_reply: false,
            owner: None,
            contest: None,
            notes: Default::default(),
        }
    }

    /// Gives worktrees to the tasks that could write to one checkout at the same time.
    fn add_worktrees(&self, plans: &mut [TurnPlan], hosts: &[Host]) {
        let can_write = |host: &&Host| {
            self.spec.options.clone().or(&host.turn).sandbox != Some(SandboxMode::ReadOnly)
        };
        // Attempts must not see each other's work, even if they run one after another.
        let can_overlap = |host: &&Host| host.slots > 1 || self.attempts > 1;
        let risky: HashSet<_> =
            hosts.iter().filter(can_write).filter(can_overlap).map(|host| &host.name).collect();

        let folder = |plan: &TurnPlan| -> PathBuf {
            let path = Path::new(plan.spec.workspace.cwd.as_deref().unwrap_or_default());
            path.components().filter(|part| *part != Component::CurDir).collect()
        };
        // Pinned tasks are counted by host and folder, and movable ones by folder. `None` counts all.
        let mut pinned = HashMap::<_, usize>::new();
        let mut movable = HashMap::<_, usize>::new();
        for plan in plans.iter() {
            for folder in [Some(folder(plan)), None] {
                if plan.placement == TaskPlacement::Pinned {
                    *pinned.entry((Some(plan.host.clone()), folder.clone())).or_default() += 1;
                    *pinned.entry((None, folder)).or_default() += 1;
                } else {
                    *movable.entry(folder).or_default() += 1;
                }
            }
        }
        for plan in plans.iter_mut().filter(|plan| plan.spec.workspace.worktree.is_none()) {
            let host = (plan.placement == TaskPlacement::Pinned).then(|| plan.host.clone());
            let is_shared = |folder: Option<PathBuf>| {
                let movable = movable.get(&folder).unwrap_or(&0);
                movable + pinned.get(&(host.clone(), folder)).unwrap_or(&0) > 1
            };
            let when = match host.as_ref().map_or(!risky.is_empty(), |host| risky.contains(host)) {
                true if is_shared(Some(folder(plan))) => WorktreeCondition::InRepository,
                true if is_shared(None) => WorktreeCondition::InSubfolder,
                _ => continue,
            };
            tracing::debug!(task = ?plan.task, %when, "the task could share a checkout, so it gets a worktree");
            plan.spec.workspace.worktree = Some(WorktreeSpec { when, base: None });
        }
    }

    fn title(&self) -> String {
        if let Some(title) = &self.title {
            return one_line(title, 100);
        }
        match &self.prompts {
            JobPrompts::One(prompt) => one_line(prompt, 100),
            // One prompt for many repositories.
            JobPrompts::Tasks { tasks, .. }
                if let [first, ..] = &tasks[..]
                    && tasks
                        .iter()
                        .all(|task| task.source.is_some() && task.prompt == first.prompt) =>
            {
                one_line(&first.prompt, 100)
            }
            JobPrompts::Tasks { file, tasks } => {
                format!("{} from {}", pluralize(tasks.len(), "task"), one_line(file, 80))
            }
        }
    }
}

impl JobManager {
    /// Journals the job, which [`JobManager::run`] then starts. A repeated request id gives the same job,
    /// in which the tasks that never started are planned again.
    pub async fn submit(&self, job_spec: &JobSpec, hosts: &[Host]) -> Result<JobSelection, Fault> {
        let mut plans = job_spec.plan(hosts)?;
        let mut hosts = Cow::Borrowed(hosts);
        if let Some(request_id) = job_spec.pinning_request().filter(|_| job_spec.divides_tasks()) {
            hosts = self.first_hosts(request_id, &hosts).await?.into();
            plans = job_spec.plan(&hosts)?;
        }
        let hosts = &*hosts;
        let request_id = job_spec.request_id.clone().unwrap_or_else(new_request_id);
        let job = Job {
            id: Job::id_for(&request_id),
            repeatable: job_spec.request_id.is_some(),
            fingerprint: job_spec.request_id.is_some().then(|| fingerprint(&plans, hosts)),
            title: job_spec.title(),
            created_at: jiff::Timestamp::now(),
            waited: job_spec.waited,
            inventory: job_spec.inventory.clone(),
            request_id,
        };
        self.prepare_sources(&job.id, &mut plans, hosts).await?;
        let owner = self.new_owner(matches!(job_spec.prompts, JobPrompts::Tasks { .. }))?;
        let new_turn = |(position, plan)| {
            let request_id = job.request_id.clone();
            JournalTurn::new(position, TurnPlan { request_id, owner: Some(owner.name()), ..plan })
        };
        let mut turns: Vec<_> = (0..).zip(plans).map(new_turn).collect();
        let stored = self.journal.add_job(job.clone(), hosts, &mut turns).await?;
        if stored.created_at == job.created_at {
            let owner = Some(Arc::new(owner));
            return Ok(JobSelection { owner, ..JobSelection::new(stored, hosts.to_vec(), turns) });
        }
        tracing::debug!(job = %stored.id, "the journal has this request id, so the command attaches");
        if stored.fingerprint.is_none() {
            // The job was found on its hosts. They know what was asked, and refuse another request.
            self.journal.add_missing_tasks(&stored.id, hosts, &mut turns).await?;
        } else if stored.fingerprint != job.fingerprint {
            return Err(Fault::request_conflict());
        }
        self.journal.make_last(&stored.id).await?;
        let mut selection = self.select_all(stored).await?;
        self.replan(&mut selection, RetryMode::Unsent).await?;
        Ok(selection)
    }
}

fn fingerprint(plans: &[TurnPlan], hosts: &[Host]) -> String {
    let workspaces = hosts.iter().map(|host| json!([host.name, host.launch.cwd]));
    let tasks =
        plans.iter().map(|plan| json!([plan.task, plan.is_template, plan.spec.fingerprint()]));
    let races = plans.iter().filter_map(|plan| Some(json!(plan.race()?)));
    let parts: Vec<_> = workspaces.chain(tasks).chain(races).map(|part| part.to_string()).collect();
    digest(&parts.iter().map(String::as_str).collect::<Vec<_>>())
}

fn not_selected(name: &str, hosts: &[Host]) -> Fault {
    let fault =
        Fault::new(FaultCode::BadRequest, format!("the host {name:?} is not among those selected"));
    match closest_match(name, hosts.iter().map(|host| host.name.as_str())) {
        Some(near) => fault.hint(format!("did you mean {near:?}?")),
        None => fault,
    }
}
