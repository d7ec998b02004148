//! `exec`.

use std::sync::Arc;

use super::job::Choice;
use super::output::{Show, Shown};
use super::{Context, Error, Exit};
use crate::fleet::Visit;
use crate::ops::exec::{ExecResult, exec};
use crate::session::Folder;

/// Run a shell command in each host's workspace, or in each task's folder
#[derive(clap::Args)]
#[command(after_help = "Examples:
  codex-fleet -i fleet.toml exec -- git status --short
  codex-fleet exec --job last -- 'git push -u origin HEAD && gh pr create --fill'")]
pub struct Args {
    /// Run it in the folder or worktree of each of this job's tasks
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    /// Only this task of the job; repeatable
    #[arg(long, value_name = "NAME", requires = "job")]
    task: Vec<String>,
    /// The words are joined by spaces and run by sh
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

impl Args {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        let command = Arc::<str>::from(self.command.join(" "));
        let what = format!("run {command}");
        let show = Show::each(|entry| {
            let ExecResult { stdout, stderr, .. } = entry.outcome.result_as().unwrap_or_default();
            Shown { body: stdout, note: stderr }
        });
        let op = move |visit: Visit, folder| {
            let command = command.clone();
            async move { exec(&visit.site, folder, &command).await }
        };
        let Some(id) = self.job else {
            return context.fan_out(&what, None, show, |visit| op(visit, Folder::Workspace)).await;
        };
        Choice { id, task: self.task }
            .act(context, &what, show, async |jobs, view| {
                Ok(jobs
                    .in_each_folder(&view, None, move |visit, place| op(visit, place.folder))
                    .await?)
            })
            .await
    }
}
