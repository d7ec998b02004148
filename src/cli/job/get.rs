//! `job get`: copies files from the folders of a job's tasks.

use std::path::PathBuf;

use super::JobSelectionArgs;
use crate::cli::files::describe;
use crate::cli::output::ResultPresentation;
use crate::cli::{CommandContext, CommandResult};
use crate::fleet::job::JobManager;
use crate::ops::transfer::FilePattern;

/// Copy files that a job's tasks have written, ignored ones too, into a folder for each task
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet job get last 'dist/*.whl' '**/junit.xml' --to out")]
pub struct JobGetArgs {
    #[command(flatten)]
    choice: JobSelectionArgs,
    /// A path in the task's folder; it may have *, ? and **, in quotes
    #[arg(value_name = "GLOB", required = true)]
    patterns: Vec<FilePattern>,
    /// The copies keep their paths below DIR/HOST, or DIR/HOST/TASK if the task has a name
    #[arg(long, value_name = "DIR")]
    to: PathBuf,
}

impl JobGetArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let Self { choice, patterns, to } = self;
        let names: Vec<_> = patterns.iter().map(FilePattern::to_string).collect();
        let action = format!("copy {} into {}", names.join(", "), to.display());
        let get = async |jobs: JobManager, selection| jobs.get(&selection, patterns, to).await;
        choice.act(context, &action, ResultPresentation::each_result(describe), get).await
    }
}
