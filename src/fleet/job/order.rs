//! From what the user asked for to the tasks of a job.

use std::borrow::Cow;
use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use super::retry::Rerun;
use super::{Jobs, TaskLine, View, new_request_id, template};
use crate::inventory::Host;
use crate::journal::{Job, Placement, Plan, Stage, Turn};
use crate::protocol::{
    Code, Fault, PROMPT_LIMIT, Sandbox, TurnSpec, Worktree, WorktreeWhen, digest,
};
use crate::text::{count, nearest, one_line};

/// The most tasks in one job.
pub(super) const TASK_LIMIT: usize = 100_000;

/// The most that one job leaves waiting on a host, where each is a process.
const QUEUE_LIMIT: usize = 1000;

pub struct Order {
    pub prompts: Prompts,
    /// All but the prompt. A task's `cwd` takes the place of this one.
    pub spec: TurnSpec,
    pub template: bool,
    pub attempts: usize,
    pub request_id: Option<String>,
    pub waited: bool,
    /// The inventory that the hosts came from, as an absolute path.
    pub inventory: Option<PathBuf>,
}

pub enum Prompts {
    /// For every host.
    One(Arc<str>),
    /// Each for one host.
    Tasks { file: String, tasks: Vec<TaskLine> },
}

pub fn check_prompt(prompt: &str) -> Result<(), Fault> {
    if prompt.trim().is_empty() {
        return Err(Fault::new(Code::BadRequest, "the prompt is empty"));
    }
    match prompt.chars().count() {
        ..=PROMPT_LIMIT => Ok(()),
        length => Err(Fault::new(
            Code::TooLarge,
            format!("the prompt has {length} characters, and Codex takes {PROMPT_LIMIT}"),
        )
        .hint("put the long part in a file on the hosts, and name the file in the prompt")),
    }
}

impl Order {
    /// One prompt with nothing else asked.
    pub fn of(prompt: impl Into<Arc<str>>) -> Self {
        Self {
            prompts: Prompts::One(prompt.into()),
            spec: TurnSpec::default(),
            template: false,
            attempts: 1,
            request_id: None,
            waited: false,
            inventory: None,
        }
    }

    /// Gives every task a worktree that starts from `base`, or else from HEAD. A task outside a git
    /// repository then fails.
    pub fn require_worktree(&mut self, base: Option<String>) {
        self.spec.workspace.worktree = Some(Worktree { when: WorktreeWhen::Always, base });
    }

    /// Gives a worktree to every task that is in a git repository, unless the caller has said no.
    pub fn prefer_worktree(&mut self, choice: Option<bool>) {
        let worktree = Worktree { when: WorktreeWhen::InRepository, base: None };
        self.spec.workspace.worktree = choice.unwrap_or(true).then_some(worktree);
    }

    /// Checks everything that can be checked here, and deals the tasks out. No I/O.
    pub fn plan(&self, hosts: &[Host]) -> Result<Vec<Plan>, Fault> {
        let lines = match &self.prompts {
            Prompts::One(_) => hosts.len(),
            Prompts::Tasks { tasks, .. } => tasks.len(),
        };
        if lines.saturating_mul(self.attempts) > TASK_LIMIT {
            return Err(Fault::new(
                Code::TooLarge,
                format!("a job has at most {TASK_LIMIT} tasks"),
            ));
        }
        let mut plans = match &self.prompts {
            Prompts::One(prompt) => self.for_every_host(prompt, hosts)?,
            Prompts::Tasks { file, tasks } => self.for_any_host(file, tasks, hosts)?,
        };
        let mut loads = HashMap::new();
        plans.iter().for_each(|plan| *loads.entry(&plan.host).or_insert(0) += 1);
        if !self.waited && loads.values().any(|load| *load > QUEUE_LIMIT) {
            return Err(Fault::new(
                Code::TooLarge,
                format!("without --wait, a job has at most {QUEUE_LIMIT} tasks for each host"),
            )
            .hint("add --wait, or select more hosts"));
        }
        self.keep_apart(&mut plans, hosts);
        Ok(plans)
    }

    fn for_every_host(&self, prompt: &Arc<str>, hosts: &[Host]) -> Result<Vec<Plan>, Fault> {
        check_prompt(prompt)?;
        let mut plans = Vec::new();
        for host in hosts {
            if self.template {
                template::render(prompt, host, None)?;
            }
            let spec = TurnSpec { prompt: prompt.clone(), ..self.spec.clone() };
            plans.extend(
                self.attempts_at(None).map(|task| self.draft(task, host, Placement::Pinned, &spec)),
            );
        }
        Ok(plans)
    }

    fn for_any_host(
        &self,
        file: &str,
        tasks: &[TaskLine],
        hosts: &[Host],
    ) -> Result<Vec<Plan>, Fault> {
        let by_name: HashMap<_, _> = hosts.iter().map(|host| (host.name.as_str(), host)).collect();
        // A template that fills in for one host does for any other with the same variables.
        let kinds: HashMap<Vec<_>, _> =
            hosts.iter().rev().map(|host| (host.vars.keys().collect(), host)).collect();
        // Each host gets a share that follows its slots; but a request that another machine may
        // repeat must come out the same there, whatever the order and slots of its inventory.
        let share = |host: &Host| if self.request_id.is_some() { 1 } else { host.slots };
        let mut seats: Vec<_> = hosts.iter().collect();
        if self.request_id.is_some() {
            seats.sort_by_key(|host| &host.name);
        }
        let rounds = 0..hosts.iter().map(share).max().unwrap_or(1);
        let mut deck = rounds
            .flat_map(|round| seats.iter().copied().filter(move |host| share(host) > round))
            .cycle();
        let free = match (&self.request_id, self.waited) {
            (Some(_), _) => Placement::Pinned,
            (None, true) => Placement::Pooled,
            (None, false) => Placement::Dealt,
        };
        let mut plans = Vec::new();
        for line in tasks {
            let at_line =
                |fault: Fault| Fault { message: format!("{file}:{}: {fault}", line.line), ..fault };
            let named = line
                .host
                .as_deref()
                .map(|name| by_name.get(name).copied().ok_or_else(|| not_selected(name, hosts)));
            let named = named.transpose().map_err(at_line)?;
            if self.template {
                for host in
                    named.into_iter().chain(kinds.values().copied().filter(|_| named.is_none()))
                {
                    template::render(&line.prompt, host, Some(&line.id)).map_err(at_line)?;
                }
            }
            let cwd = line.cwd.clone().or_else(|| self.spec.workspace.cwd.clone());
            let mut spec = TurnSpec { prompt: line.prompt.clone(), ..self.spec.clone() };
            spec.workspace.cwd = cwd;
            for task in self.attempts_at(Some(&line.id)) {
                plans.push(match named {
                    Some(host) => self.draft(task, host, Placement::Pinned, &spec),
                    None => {
                        self.draft(task, deck.next().expect("some host has a slot"), free, &spec)
                    }
                });
            }
        }
        Ok(plans)
    }

    /// The names of the attempts at one prompt.
    fn attempts_at(&self, id: Option<&str>) -> impl Iterator<Item = Option<String>> {
        (1..=self.attempts).map(move |attempt| match (id, self.attempts) {
            (id, 1) => id.map(str::to_owned),
            (None, _) => Some(attempt.to_string()),
            (Some(id), _) => Some(format!("{id}.{attempt}")),
        })
    }

    fn draft(
        &self,
        task: Option<String>,
        host: &Host,
        placement: Placement,
        spec: &TurnSpec,
    ) -> Plan {
        Plan {
            task,
            host: host.name.clone(),
            placement,
            round: String::new(),
            retry: 0,
            spec: spec.clone(),
            template: self.template,
            stage: Stage::Planned,
            owner: None,
        }
    }

    /// Gives worktrees to the tasks that could write to one checkout at the same time.
    fn keep_apart(&self, plans: &mut [Plan], hosts: &[Host]) {
        let can_write = |host: &&Host| {
            self.spec.options.clone().or(&host.turn).sandbox != Some(Sandbox::ReadOnly)
        };
        // Attempts must not see each other's work, even one after another.
        let is_crowded = |host: &&Host| host.slots > 1 || self.attempts > 1;
        let risky: std::collections::HashSet<_> =
            hosts.iter().filter(can_write).filter(is_crowded).map(|it| &it.name).collect();

        let folder = |plan: &Plan| -> PathBuf {
            let path = Path::new(plan.spec.workspace.cwd.as_deref().unwrap_or_default());
            path.components().filter(|part| *part != Component::CurDir).collect()
        };
        // How many tasks there are for a host, in a folder, both or neither. `None` is any.
        let (mut pinned, mut free) = (HashMap::<_, usize>::new(), HashMap::<_, usize>::new());
        for plan in plans.iter() {
            for folder in [Some(folder(plan)), None] {
                if plan.placement == Placement::Pinned {
                    *pinned.entry((Some(plan.host.clone()), folder.clone())).or_default() += 1;
                    *pinned.entry((None, folder)).or_default() += 1;
                } else {
                    *free.entry(folder).or_default() += 1;
                }
            }
        }
        for plan in plans.iter_mut().filter(|plan| plan.spec.workspace.worktree.is_none()) {
            let host = (plan.placement == Placement::Pinned).then(|| plan.host.clone());
            let has_company = |folder: Option<PathBuf>| {
                free.get(&folder).unwrap_or(&0) + pinned.get(&(host.clone(), folder)).unwrap_or(&0)
                    > 1
            };
            let when = match host.as_ref().map_or(!risky.is_empty(), |host| risky.contains(host)) {
                true if has_company(Some(folder(plan))) => WorktreeWhen::InRepository,
                true if has_company(None) => WorktreeWhen::InSubfolder,
                _ => continue,
            };
            plan.spec.workspace.worktree = Some(Worktree { when, base: None });
        }
    }

    fn title(&self) -> String {
        match &self.prompts {
            Prompts::One(prompt) => one_line(prompt, 100),
            Prompts::Tasks { file, tasks } => {
                format!("{} from {}", count(tasks.len(), "task"), one_line(file, 80))
            }
        }
    }
}

impl Jobs {
    /// Journals the job; [`Jobs::run`] starts it. The same request again gives the same job, with
    /// whatever never started planned anew.
    pub async fn submit(&self, order: &Order, hosts: &[Host]) -> Result<View, Fault> {
        let mut plans = order.plan(hosts)?;
        let mut hosts = Cow::Borrowed(hosts);
        if let (Some(request_id), Prompts::Tasks { tasks, .. }) =
            (&order.request_id, &order.prompts)
            && tasks.iter().any(|task| task.host.is_none())
        {
            hosts = self.hosts_of_deal(request_id, &hosts).await?.into();
            plans = order.plan(&hosts)?;
        }
        let hosts = &*hosts;
        let request_id = order.request_id.clone().unwrap_or_else(new_request_id);
        let job = Job {
            id: Job::id_for(&request_id),
            repeatable: order.request_id.is_some(),
            fingerprint: order.request_id.is_some().then(|| fingerprint(&plans, hosts)),
            title: order.title(),
            created_at: jiff::Timestamp::now(),
            waited: order.waited,
            inventory: order.inventory.clone(),
            request_id,
        };
        let owner = self.journal.new_owner()?;
        let own = |(position, plan)| {
            Turn::new(
                position,
                Plan { round: job.request_id.clone(), owner: Some(owner.name()), ..plan },
            )
        };
        let mut turns: Vec<_> = (0..).zip(plans).map(own).collect();
        let stored = self.journal.add_job(job.clone(), hosts, &mut turns).await?;
        if stored.created_at == job.created_at {
            let (hosts, unusable) = (hosts.to_vec(), HashMap::new());
            return Ok(View {
                job: stored,
                hosts,
                turns,
                unusable,
                rerun: Rerun::No,
                owner: Some(Arc::new(owner)),
                served: None,
            });
        }
        match stored.fingerprint {
            Some(_) if stored.fingerprint != job.fingerprint => {
                return Err(Fault::request_conflict());
            }
            Some(_) => {}
            // It was found on its hosts, which know what was asked and will say so if this differs.
            None => self.journal.complete(&stored.id, hosts, &mut turns).await?,
        }
        self.journal.make_last(&stored.id).await?;
        let mut view = self.view(stored).await?;
        self.replan(&mut view, Rerun::No).await?;
        Ok(view)
    }
}

fn fingerprint(plans: &[Plan], hosts: &[Host]) -> String {
    let places =
        hosts.iter().map(|host| serde_json::json!([host.name, host.launch.cwd]).to_string());
    let tasks = plans.iter().map(|plan| {
        serde_json::json!([plan.task, plan.template, plan.spec.fingerprint()]).to_string()
    });
    let parts: Vec<_> = places.chain(tasks).collect();
    digest(&parts.iter().map(String::as_str).collect::<Vec<_>>())
}

fn not_selected(name: &str, hosts: &[Host]) -> Fault {
    let fault =
        Fault::new(Code::BadRequest, format!("the host {name:?} is not among those selected"));
    match nearest(name, hosts.iter().map(|host| host.name.as_str())) {
        Some(near) => fault.hint(format!("did you mean {near:?}?")),
        None => fault,
    }
}
