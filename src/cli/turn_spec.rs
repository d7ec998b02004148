//! The options of one turn, which every command that starts or plans turns takes.

use std::path::{Path, PathBuf};

use serde_json::Value;
use std::sync::Arc;

use super::input::{self, TurnOptionArgs};
use super::{CommandResult, usage_error};
use crate::fleet::overlap::repository_path;
use crate::protocol::{
    CodeSource, TurnChecks, TurnSpec, WorkspaceSpec, WorktreeCondition, WorktreeSpec,
};

pub const CHANGES: &str = "Changes";
pub const MANY: &str = "Many prompts and answers";

#[derive(clap::Args)]
pub struct TurnSpecArgs {
    /// Continue the Codex thread that has this id, instead of starting a new one
    #[arg(long, value_name = "ID", conflicts_with_all = ["worktree", "base"])]
    thread_id: Option<String>,
    #[command(flatten)]
    options: TurnOptionArgs,
    #[command(flatten)]
    source: super::source::SourceArgs,
    #[command(flatten)]
    attach: super::attach::AttachArgs,

    /// Work in a git worktree of the task's own, leaving the checkout untouched
    #[arg(long, help_heading = CHANGES)]
    worktree: bool,
    /// The commit that the worktree starts from, fetched first if it is REMOTE/BRANCH; implies --worktree [default: HEAD]
    #[arg(long, value_name = "REF", help_heading = CHANGES)]
    base: Option<String>,
    /// A shell command that prepares the folder first; not sandboxed
    #[arg(long, value_name = "CMD", help_heading = CHANGES)]
    setup: Option<String>,
    /// A shell command that must pass afterwards, in the turn's sandbox
    #[arg(long, value_name = "CMD", help_heading = CHANGES)]
    verify: Option<String>,
    /// Fail a turn that changes no file
    #[arg(long, help_heading = CHANGES)]
    require_changes: bool,
    /// A file or folder that the task means to edit, which `overlap` then shows; the start warns of who else is changing it. Repeatable
    #[arg(long, value_name = "PATH", help_heading = CHANGES)]
    files: Vec<String>,
    #[command(flatten)]
    unattended: super::unattended::UnattendedArgs,

    /// A JSON Schema that each answer must fit; the answers are shown as one table
    #[arg(long, value_name = "FILE", help_heading = MANY)]
    output_schema: Option<PathBuf>,
}

impl TurnSpecArgs {
    /// The code that `--from`, `--repo` and `--repos` name. [`Self::into_spec`] leaves it out, since
    /// each source needs a turn of its own. Call this before the prompt is read.
    pub async fn sources(&self) -> CommandResult<Vec<Arc<CodeSource>>> {
        self.source.read(self.base.as_deref()).await
    }

    /// A spec with no prompt. Call this before the prompt is read, since the schema may come from stdin.
    pub fn into_spec(self) -> CommandResult<TurnSpec> {
        let output_schema = self.output_schema.as_deref().map(read_schema).transpose()?;
        let expected_files =
            self.files.iter().map(|path| repository_path(path)).collect::<Result<_, _>>()?;
        let worktree = (self.worktree || self.base.is_some())
            .then_some(WorktreeSpec { when: WorktreeCondition::Always, base: self.base });
        Ok(self.unattended.add_to(TurnSpec {
            options: self.options.into(),
            attachments: self.attach.read()?,
            thread: self.thread_id.into(),
            workspace: WorkspaceSpec {
                worktree,
                setup: self.setup,
                expected_files,
                ..WorkspaceSpec::default()
            },
            checks: TurnChecks {
                verify: self.verify,
                require_changes: self.require_changes,
                output_schema,
                ..TurnChecks::default()
            },
            ..TurnSpec::default()
        }))
    }
}

fn read_schema(path: &Path) -> CommandResult<Value> {
    let schema = input::read_json(path)?;
    let Err(why) = crate::protocol::compile_schema(&schema) else { return Ok(schema) };
    Err(usage_error(format!("{} is not a JSON Schema: {why}", input::display_name(path))))
}
