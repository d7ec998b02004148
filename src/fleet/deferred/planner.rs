//! Divides the turn of a deferred run or a schedule into tasks, as `turn run` would, and gives each
//! task a host. The same request and hosts always give the same division.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::json;

use crate::fleet::job::{JobPrompts, JobSpec, spec_for};
use crate::inventory::Host;
use crate::ops::deferred::{RunDraft, TaskDraft};
use crate::protocol::deferred::{file_stem, task_intent_id};
use crate::protocol::{CodeSource, Fault, FaultCode, Refetch, RequestId};

/// The most tasks that one run may have on a host.
const HOST_TASK_LIMIT: usize = 1000;

pub struct RunPlanner {
    /// The intent's id or the schedule's name.
    name: String,
    /// `None` if the target is not a turn.
    job: Option<JobSpec>,
}

impl RunPlanner {
    /// `options` has the title and the options that divide a job. `run` supplies the turn, and takes
    /// note of the rest, so that another division is another request.
    pub fn new(
        name: &str,
        run: &mut RunDraft,
        options: JobSpec,
        mut sources: Vec<Arc<CodeSource>>,
        refetch: Refetch,
    ) -> Result<Self, Fault> {
        let name = name.to_owned();
        let flags = [options.is_template, options.is_spread, options.first_wins];
        let Some(spec) = run.turn_spec()? else {
            if options.attempts > 1 || flags.contains(&true) || !sources.is_empty() {
                let message = "options such as --attempts and --repo need a target that is a turn";
                return Err(Fault::new(FaultCode::BadRequest, message));
            }
            return Ok(Self { name, job: None });
        };
        for source in &mut sources {
            if let CodeSource::Repository(repository) = Arc::make_mut(source) {
                repository.refetch = refetch;
            }
        }
        run.title.clone_from(&options.title);
        run.division = json!([options.attempts, flags, sources]);
        let job = JobSpec {
            prompts: JobPrompts::One(spec.prompt.clone()),
            spec,
            // Any request id pins the tasks, in equal shares and in order of the hosts' names.
            request_id: Some(RequestId::default()),
            // The limit on tasks that nobody waits for is for runners, which wait as processes.
            waited: true,
            ..options
        };
        Ok(Self { name, job: Some(job.start_from(sources)?) })
    }

    /// Whether each task goes to only one of the hosts.
    pub(super) fn divides_tasks(&self) -> bool {
        self.job.as_ref().is_some_and(JobSpec::divides_tasks)
    }

    /// Sets each host's tasks in `run`.
    pub fn plan(&self, run: &mut RunDraft, hosts: &[Host]) -> Result<(), Fault> {
        let Some(job) = &self.job else { return Ok(()) };
        let by_name: HashMap<_, _> = hosts.iter().map(|host| (&host.name, host)).collect();
        let mut files = HashMap::new();
        run.tasks.clear();
        for plan in job.plan(hosts)? {
            let prompt = spec_for(&plan, by_name[&plan.host])?.prompt;
            let mut task = TaskDraft { name: plan.task, contest: plan.contest, spec: plan.spec };
            task.spec.prompt = prompt;
            if let Some(name) = &task.name {
                // The name of an intent's file ignores case, and has a limited length.
                let id = task_intent_id(&format!("{}-YYYYMMDD-HHMMSS", self.name), Some(name));
                let other = files.entry(file_stem(&id)).or_insert_with(|| name.clone());
                if *other != *name {
                    let message =
                        format!("the tasks {other} and {name} would share a queue's file");
                    return Err(Fault::new(FaultCode::BadRequest, message)
                        .hint("use a shorter id or name, or queue them separately"));
                }
            }
            run.tasks.entry(plan.host).or_default().push(task);
        }
        if run.tasks.values().any(|tasks| tasks.len() > HOST_TASK_LIMIT) {
            let message = format!("a run has at most {HOST_TASK_LIMIT} tasks for each host");
            return Err(Fault::new(FaultCode::TooLarge, message).hint("select more hosts"));
        }
        Ok(())
    }
}
