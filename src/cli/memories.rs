//! `memories transplant`: copies Codex's memories between each host's Codex home and its workspace.

use super::output::{EntryText, ResultPresentation};
use super::{CommandContext, CommandResult};
use crate::fleet::Fleet;
use crate::protocol::memories::{MemoryDirection, MemoryFile, MemoryPlan, MemoryTransplantCall};
use crate::text::escape_controls;

/// Copy Codex's memories between each host's Codex home and its workspace
#[derive(clap::Subcommand)]
#[command(after_help = EXAMPLE)]
pub enum MemoriesCommand {
    /// Show which memory files would be copied; --apply copies them
    #[command(after_help = EXAMPLE)]
    Transplant(MemoryTransplantArgs),
}

const EXAMPLE: &str =
    "Example:\n  codex-fleet -i fleet.toml memories transplant global-to-workspace";

#[derive(clap::Args)]
pub struct MemoryTransplantArgs {
    direction: MemoryDirection,
    /// Write the files
    #[arg(long)]
    apply: bool,
    /// Replace the files that differ
    #[arg(long)]
    overwrite: bool,
    /// Have the model merge the two versions of MEMORY.md and memory_summary.md
    #[arg(long, value_name = "HOW", value_parser = ["codex"])]
    merge: Option<String>,
    /// Keep no copy of a file that is replaced
    #[arg(long)]
    no_backup: bool,
    /// The workspace on each host [default: the nearest folder with .codex]
    #[arg(long, value_name = "DIR")]
    workspace_root: Option<String>,
    /// The account's Codex home on each host [default: $CODEX_HOME, or ~/.codex]
    #[arg(long, value_name = "DIR")]
    global_codex_home: Option<String>,
    /// The workspace's Codex home [default: .codex]
    #[arg(long, value_name = "DIR")]
    workspace_codex_home: Option<String>,
}

impl MemoriesCommand {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let Self::Transplant(args) = self;
        let call = MemoryTransplantCall {
            direction: args.direction,
            workspace_root: args.workspace_root,
            global_codex_home: args.global_codex_home,
            workspace_codex_home: args.workspace_codex_home,
            apply: args.apply,
            overwrite: args.overwrite,
            merge: args.merge.is_some(),
            no_backup: args.no_backup,
            settings: Default::default(),
        };
        let action = if call.apply { "copy the memories" } else { "compare the memories" };
        let transplant =
            async |fleet: Fleet, hosts: &[_]| Ok(fleet.transplant_memories(hosts, call).await);
        context.run_on_hosts(action, ResultPresentation::each_result(describe), transplant).await
    }
}

fn describe(plan: &MemoryPlan) -> EntryText {
    let line = |action: &str, path: &str, note: &str| {
        format!("{action:9}  {}{note}", escape_controls(path))
    };
    let file = |file: &MemoryFile| {
        let note = if file.backup_path.is_some() { " (with a backup beside it)" } else { "" };
        line(&file.action.to_string(), &file.relative_path, note)
    };
    let mut lines: Vec<_> = plan.files_to_add.iter().chain(&plan.conflicts).map(file).collect();
    let note = match lines.is_empty() {
        true => "there is nothing to copy",
        false if plan.apply => "",
        false => "nothing was written; --apply does that",
    };
    let skipped = plan.skipped.iter();
    lines.extend(skipped.map(|it| line("skip", &it.relative_path, &format!(" ({})", it.reason))));
    EntryText { stdout: lines.join("\n"), stderr: note.to_owned() }
}
