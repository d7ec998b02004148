//! `exec`: runs a shell command on the selected hosts, or in the folders of a job's tasks.

use std::sync::Arc;

use super::job::{self, JobSelectionArgs, StatusFilter};
use super::output::{self, EntryText, OutputFormat, ResultPresentation, TerminalScreen};
use super::{CommandContext, CommandResult, stdin};
use crate::fleet::job::{JobManager, JobSelection};
use crate::fleet::{Fleet, SharedInput, WorkContext};
use crate::ops::exec::{ChunkUse, ExecResult, ExecSpec, exec};
use crate::protocol::{Fault, JobId, Outcome, Status};
use crate::session::LaunchFolder;

/// Run a shell command in each host's workspace, or in each task's folder
#[derive(clap::Args)]
#[command(after_help = "Examples:
  codex-fleet -i fleet.toml exec -- git status --short
  codex-fleet -i fleet.toml exec -- 'cat > .env' < dev.env
  codex-fleet exec --job last -- git push -u origin serde-2")]
#[command(mut_arg("status", |status| status.requires("job")))]
pub struct ExecArgs {
    /// Run it in the folder or worktree of each task of this job that ended ok; --status chooses other tasks
    #[arg(long, value_name = "ID")]
    #[arg(add = clap_complete::ArgValueCompleter::new(super::completions::jobs))]
    job: Option<String>,
    /// Only this task of the job; repeatable
    #[arg(long, value_name = "NAME", requires = "job")]
    task: Vec<String>,
    #[command(flatten)]
    status: StatusFilter,
    /// The command; its words are joined by spaces and run by sh
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

/// The command and its input, which all hosts and tasks share.
struct SharedCommand {
    shell_text: String,
    job: Option<JobId>,
    input: Option<Arc<SharedInput>>,
    format: OutputFormat,
    screen: Arc<TerminalScreen>,
}

impl ExecArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let shell_text = self.command.join(" ");
        let action = format!("run {shell_text}");
        // The output comes as events, so the results add no text.
        let presentation = ResultPresentation::each(|_| EntryText::default());
        let command = |job: Option<JobId>, readers: usize| {
            let input = stdin::piped(context).map(|stdin| SharedInput::new(stdin, readers));
            CommandResult::Ok(Arc::new(SharedCommand {
                shell_text,
                job,
                input: input.transpose()?,
                format: context.global.format(),
                screen: context.screen.clone(),
            }))
        };

        let Some(id) = self.job else {
            context.require_chosen_hosts()?;
            let on_hosts = async |fleet: Fleet, hosts: &[_]| {
                let command = command(None, hosts.len())?;
                let run = |work_context| command.clone().run(work_context, LaunchFolder::Workspace);
                Ok(fleet.each_host(hosts, None, run).await)
            };
            return context.run_on_hosts(&action, presentation, on_hosts).await;
        };
        let (jobs, mut selection) = JobSelectionArgs::new(id, self.task).open(context).await?;
        if self.status.is_given() {
            self.status.require_some(context, &jobs, &mut selection).await?;
        } else {
            let hint = "--status chooses other tasks, such as `--status failed` or `--status any`";
            let only_ok = StatusFilter::of(Status::Ok);
            let left_out = only_ok.require_some(context, &jobs, &mut selection).await;
            let left_out = left_out.map_err(|error| error.hint(hint))?;
            if !left_out.is_empty() {
                let tasks = job::by_status(&left_out);
                output::write_stderr(format_args!("Skipping {tasks}; {hint}."));
            }
        }
        let in_folders = async |jobs: JobManager, selection: JobSelection| {
            let command = command(Some(selection.job.id.clone()), selection.turns.len())?;
            let run = jobs.in_each_folder(&selection, None, move |work_context, location| {
                command.clone().run(work_context, location.folder)
            });
            run.await
        };
        job::act(context, jobs, selection, &action, presentation, in_folders).await
    }
}

impl SharedCommand {
    async fn run(
        self: Arc<Self>,
        work_context: WorkContext,
        folder: LaunchFolder,
    ) -> Result<Outcome<ExecResult>, Fault> {
        let mut variables = vec![("CODEX_FLEET_HOST", work_context.host.name.to_string())];
        if let Some(job) = &self.job {
            let task = work_context.subject.task.clone().unwrap_or_default();
            variables.extend([("CODEX_FLEET_JOB", job.to_string()), ("CODEX_FLEET_TASK", task)]);
        }
        let input = self.input.as_ref().map(SharedInput::reader);
        let input = input.map(|input| stdin::with_notice_if_silent(input, self.screen.clone()));
        let spec = ExecSpec { shell_text: self.shell_text.clone(), folder, variables, input };
        let offer = async |chunk| {
            work_context.output(chunk).await;
            // With stdout closed, output counts towards the size limit, so an endless command stops.
            let is_shown = self.format == OutputFormat::Text && output::is_stdout_open();
            if is_shown { ChunkUse::Shown } else { ChunkUse::Keep }
        };
        Box::pin(exec(&work_context.connection, spec, &offer)).await
    }
}
