//! Turns the start request of a server's client into a [`JobSpec`], or refuses it.
//!
//! A request cannot name a sandbox, an approval policy or a file of this machine. What it can name is
//! checked here: folders, repositories, and commands.

use std::collections::HashSet;
use std::num::{NonZeroU64, NonZeroUsize};
use std::sync::Arc;

use super::{FleetService, JobState};
use crate::fleet::job::{AttachedFile, JobPrompts, JobSpec, TaskFields, new_request_id, tasks_of};
use crate::fleet::overlap::repository_path;
use crate::inventory::{AllowedInputs, Host};
use crate::journal::Job;
use crate::ops::folders::SubfolderPath;
use crate::protocol::{
    CodeSource, Fault, FaultCode, LimitAction, REPAIR_LIMIT, RepositorySource, RequestId, TurnSpec,
    WorktreeCondition, WorktreeSpec,
};
use crate::text::one_line;

/// The fields mean what the options of `turn run` do.
#[derive(Default)]
pub struct JobRequest {
    /// A request has either a prompt or tasks.
    pub prompt: Option<Arc<str>>,
    pub tasks: Vec<TaskFields>,
    pub request_id: Option<RequestId>,
    pub title: Option<String>,
    pub cwd: Option<String>,
    /// True if absent.
    pub worktree: Option<bool>,
    pub repos: Vec<String>,
    /// A snapshot of a local checkout. The front end answers for its folder.
    pub from: Option<Arc<CodeSource>>,
    pub files: Vec<String>,
    pub attachments: Vec<AttachedFile>,
    pub model: Option<String>,
    pub effort: Option<String>,
    pub attempts: Option<NonZeroUsize>,
    pub spread: bool,
    pub first: bool,
    pub setup: Option<String>,
    pub verify: Option<String>,
    pub repair: u32,
    pub wait_for_limit: bool,
    pub max_tokens: Option<NonZeroU64>,
}

impl FleetService {
    /// Checks the request, journals its job and starts it.
    pub async fn start_request(
        &self,
        mut request: JobRequest,
        hosts: &[Host],
    ) -> Result<JobState, Fault> {
        let files = std::mem::take(&mut request.attachments);
        let mut job = self.job_spec(request, hosts)?;
        if files.is_empty() {
            return self.start(job, hosts).await;
        }
        let request_id = job.request_id.get_or_insert_with(new_request_id).clone();
        let started = async {
            job.spec.attachments = self.jobs.store_uploads(&request_id, files).await?;
            self.start(job, hosts).await
        };
        let started = Box::pin(started).await;
        if started.is_err() && self.jobs.journal.job_of_request(&request_id).await?.is_none() {
            self.jobs.remove_uploads(&Job::id_for(&request_id));
        }
        started
    }

    /// The job that the request asks for, without its attachments. No I/O.
    pub fn job_spec(&self, mut request: JobRequest, hosts: &[Host]) -> Result<JobSpec, Fault> {
        let prompts = request.take_prompts()?;
        let sources = request.sources()?;
        let mut job = JobSpec {
            prompts,
            spec: request.turn_spec()?,
            attempts: request.attempts.map_or(1, NonZeroUsize::get),
            is_spread: request.spread,
            first_wins: request.first,
            moves_despite_request_id: true,
            request_id: request.request_id,
            title: request.title.filter(|title| !title.trim().is_empty()),
            ..JobSpec::of("")
        };
        job.prefer_worktree(request.worktree);
        let mut job = job.start_from(sources)?;

        // The plans have what each task's line and the whole job ask for together.
        let plans = job.plan(hosts)?;
        let specs = || plans.iter().map(|plan| &plan.spec);
        if request.repair > 0 && specs().all(|spec| spec.checks.verify.is_none()) {
            return Err(refusal("`repair` needs a `verify` command"));
        }
        // A task can move, so every selected host must allow it.
        let allowed: HashSet<_> = hosts.iter().map(|host| &host.allowed).collect();
        for allowed in &allowed {
            specs().try_for_each(|spec| self.check_inputs(spec, allowed))?;
        }
        job.spec.limits.confined = specs().any(|spec| spec.workspace.cwd.is_some());
        if self.serves_agent() {
            let is_named =
                |command: &String| allowed.iter().all(|allowed| allowed.commands.contains(command));
            job.spec.checks.verify_needs_sandbox =
                !specs().filter_map(|spec| spec.checks.verify.as_ref()).all(is_named);
            if specs().any(|spec| spec.workspace.setup.is_some()) {
                specs().try_for_each(|spec| check_setup_folder(spec, request.worktree))?;
                job.spec.workspace.worktree =
                    Some(WorktreeSpec { when: WorktreeCondition::Always, base: None });
                job.spec.limits.omits_included_files = true;
            }
        }
        Ok(job)
    }

    fn check_inputs(&self, spec: &TurnSpec, allowed: &AllowedInputs) -> Result<(), Fault> {
        let workspace = &spec.workspace;
        if let Some(setup) = workspace.setup.as_ref().filter(|it| !allowed.commands.contains(it)) {
            let command = one_line(setup, 200);
            return Err(refusal(format!("`setup` has no sandbox, and {command:?} is not allowed"))
                .hint("the user can add it to the hosts' `allow_commands` in the inventory"));
        }
        if let Some(CodeSource::Repository(repository)) = workspace.source.as_deref()
            && !allowed.repos.iter().any(|pattern| pattern.matches(repository))
            && (self.serves_agent() || !is_on_a_server(repository))
        {
            let name = one_line(&repository.to_string(), 200);
            return Err(refusal(format!("the repository {name} is not allowed"))
                .hint("the user can add it to the hosts' `allow_repos` in the inventory"));
        }
        if workspace.worktree.as_ref().is_some_and(|worktree| worktree.base.is_some()) {
            return Err(refusal("a task takes a base only with a repository"));
        }
        Ok(())
    }
}

impl JobRequest {
    fn take_prompts(&mut self) -> Result<JobPrompts, Fault> {
        let mut tasks = std::mem::take(&mut self.tasks);
        for task in &mut tasks {
            task.cwd = subfolder(task.cwd.as_deref())?;
        }
        match (self.prompt.take(), tasks.is_empty()) {
            (Some(prompt), true) => Ok(JobPrompts::One(prompt)),
            (None, false) => {
                let file = "the list".to_owned();
                Ok(JobPrompts::Tasks { tasks: tasks_of(&file, tasks)?, file })
            }
            _ => Err(refusal("give either `prompt` or `tasks`")),
        }
    }

    fn sources(&self) -> Result<Vec<Arc<CodeSource>>, Fault> {
        if self.from.is_some() && !self.repos.is_empty() {
            return Err(refusal("give either a local checkout or `repos`"));
        }
        let parse = |text: &String| match RepositorySource::parse(text) {
            Ok(repository) => Ok(Arc::new(CodeSource::Repository(repository))),
            Err(why) => Err(refusal(format!("`repos`: {why}"))),
        };
        self.from.clone().map(Ok).into_iter().chain(self.repos.iter().map(parse)).collect()
    }

    fn turn_spec(&self) -> Result<TurnSpec, Fault> {
        if self.repair > REPAIR_LIMIT {
            return Err(refusal(format!("`repair` is at most {REPAIR_LIMIT}")));
        }
        let given = |text: &Option<String>| text.clone().filter(|text| !text.trim().is_empty());
        let mut spec = TurnSpec::default();
        spec.workspace.cwd = subfolder(self.cwd.as_deref())?;
        spec.workspace.setup = given(&self.setup);
        spec.workspace.expected_files =
            self.files.iter().map(|path| repository_path(path)).collect::<Result<_, _>>()?;
        spec.options.model = given(&self.model);
        spec.options.effort = given(&self.effort);
        spec.checks.verify = given(&self.verify);
        spec.checks.repair_rounds = self.repair;
        spec.limits.max_tokens = self.max_tokens.map(NonZeroU64::get);
        if self.wait_for_limit {
            spec.limits.on_limit = LimitAction::Wait;
        }
        Ok(spec)
    }
}

/// A command such as `npm ci` runs what the folder's files say, so an agent's setup must find only
/// committed files. An earlier job may have edited the checkout, or made a repository inside it.
fn check_setup_folder(spec: &TurnSpec, worktree: Option<bool>) -> Result<(), Fault> {
    let workspace = &spec.workspace;
    let may_have_been_written = worktree == Some(false) || workspace.cwd.is_some();
    if workspace.setup.is_some() && workspace.source.is_none() && may_have_been_written {
        return Err(refusal("`setup` runs only at the top of a new worktree, or in a repository")
            .hint("leave out `cwd` and `worktree`"));
    }
    Ok(())
}

/// Whether git fetches it over HTTPS or SSH, and not from a disk or through a helper program.
fn is_on_a_server(repository: &RepositorySource) -> bool {
    let forms = regex::regex!(r"^(https://|ssh://)\w|^(\w[\w.-]*@)?\w[\w.-]*:[\w~]");
    forms.is_match(repository.url.as_str())
}

/// `None` for the workspace itself.
fn subfolder(path: Option<&str>) -> Result<Option<String>, Fault> {
    let folder: SubfolderPath = path.unwrap_or_default().parse()?;
    Ok(Some(folder.as_str().to_owned()).filter(|folder| !folder.is_empty()))
}

fn refusal(message: impl Into<String>) -> Fault {
    Fault::new(FaultCode::BadRequest, message)
}
