//! `exec`.

use std::sync::Arc;

use super::job::{self, Choice, StatusFilter};
use super::output::{self, Format, Screen, Show};
use super::{Context, Error, Exit, stdin};
use crate::fleet::{SharedInput, Visit};
use crate::ops::exec::{ChunkUse, ExecSpec, exec};
use crate::protocol::{Fault, Outcome, Status};
use crate::session::Folder;

/// Run a shell command in each host's workspace, or in each task's folder
#[derive(clap::Args)]
#[command(after_help = "Examples:
  codex-fleet -i fleet.toml exec -- git status --short
  codex-fleet -i fleet.toml exec -- 'cat > .env' < dev.env
  codex-fleet exec --job last -- git push -u origin serde-2")]
#[command(mut_arg("status", |status| status.requires("job")))]
pub struct Args {
    /// Run it in the folder or worktree of each of this job's tasks that ended ok, or that --status takes
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    /// Only this task of the job; repeatable
    #[arg(long, value_name = "NAME", requires = "job")]
    task: Vec<String>,
    #[command(flatten)]
    status: StatusFilter,
    /// The words are joined by spaces and run by sh
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

/// What is the same for every host and task.
struct Command {
    shell_text: String,
    job: Option<String>,
    input: Option<Arc<SharedInput>>,
    format: Format,
    screen: Arc<Screen>,
}

impl Args {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        let shell_text = self.command.join(" ");
        let what = format!("run {shell_text}");
        let show = Show::command_output();
        let command = |job: Option<String>, readers: usize| {
            let input = stdin::piped(context).map(|stdin| SharedInput::new(stdin, readers));
            Ok::<_, Error>(Arc::new(Command {
                shell_text,
                job,
                input: input.transpose()?,
                format: context.global.format(),
                screen: context.screen.clone(),
            }))
        };

        let Some(id) = self.job else {
            context.require_chosen_hosts()?;
            let on_hosts = async |fleet: crate::fleet::Fleet, hosts: &[_]| {
                let command = command(None, hosts.len())?;
                let op = |visit| command.clone().run(visit, Folder::Workspace);
                Ok(fleet.each(hosts, None, op).await)
            };
            return context.survey(&what, show, on_hosts).await;
        };
        let (jobs, mut view) = Choice::new(id, self.task).open(context).await?;
        if self.status.is_given() {
            self.status.require_some(context, &jobs, &mut view).await?;
        } else {
            let hint = "--status takes others, such as `--status failed` or `--status any`";
            let only_ok = StatusFilter::of(Status::Ok);
            let left_out = only_ok.require_some(context, &jobs, &mut view).await;
            let left_out = left_out.map_err(|error| error.hint(hint))?;
            if !left_out.is_empty() {
                output::err(format_args!("Passing over {}; {hint}.", job::by_status(&left_out)));
            }
        }
        job::act(context, jobs, view, &what, show, async |jobs, view| {
            let command = command(Some(view.job.id.clone()), view.turns.len())?;
            let in_folders = jobs.in_each_folder(&view, None, move |visit, place| {
                command.clone().run(visit, place.folder)
            });
            Ok(in_folders.await?)
        })
        .await
    }
}

impl Command {
    async fn run(
        self: Arc<Self>,
        visit: Visit,
        folder: Folder,
    ) -> Result<Outcome<crate::ops::exec::ExecResult>, Fault> {
        let mut variables = vec![("CODEX_FLEET_HOST", visit.host.name.to_string())];
        if let Some(job) = &self.job {
            variables.push(("CODEX_FLEET_JOB", job.clone()));
            variables.push(("CODEX_FLEET_TASK", visit.subject.task.clone().unwrap_or_default()));
        }
        let input = self.input.as_ref().map(SharedInput::reader);
        let input = input.map(|input| stdin::with_notice_if_silent(input, self.screen.clone()));
        let spec = ExecSpec { shell_text: self.shell_text.clone(), folder, variables, input };
        let offer = async |chunk| {
            visit.output(chunk).await;
            // Output that nobody reads counts towards the limit, so that an endless command ends.
            let is_shown = self.format == Format::Text && output::is_whole();
            if is_shown { ChunkUse::Shown } else { ChunkUse::Keep }
        };
        Box::pin(exec(&visit.site, spec, &offer)).await
    }
}
