//! `put` and `get`: copy files and folders to the hosts and from them.

use std::path::PathBuf;
use std::sync::Arc;

use clap::builder::NonEmptyStringValueParser;

use super::output::{EntryText, ResultPresentation};
use super::{CommandContext, CommandResult, usage_error};
use crate::fleet::Fleet;
use crate::ops::transfer::{FilePattern, LocalFiles, TransferSummary, UploadTarget};
use crate::text::{escape_controls, format_bytes, pluralize};

/// Copy files or folders to the hosts; unchanged files are passed over, and nothing is removed
#[derive(clap::Args)]
#[command(after_help = "Examples:
  codex-fleet -i fleet.toml put dev.env .env
  codex-fleet -i fleet.toml put fixtures tests/fixtures
  codex-fleet -i fleet.toml put model.bin tokenizer.json '~/models/'")]
pub struct PutArgs {
    /// The files or folders here; FOLDER/. is what the folder holds
    #[arg(value_name = "SRC", required = true)]
    sources: Vec<PathBuf>,
    /// The copy's path on each host, from its workspace; with a final /, or several SRC, the folder that gets them
    #[arg(value_name = "DEST", value_parser = NonEmptyStringValueParser::new())]
    destination: String,
}

/// Copy a file or folder from the hosts, into a folder for each host
#[derive(clap::Args)]
#[command(after_help = "Examples:
  codex-fleet -i fleet.toml get coverage --to reports
  codex-fleet -i fleet.toml get '~/logs/*.log' --to logs")]
pub struct GetArgs {
    /// The path on each host, from its workspace; it may have *, ? and **, in quotes
    #[arg(value_name = "SRC")]
    source: String,
    /// The copies go to DIR/HOST
    #[arg(long, value_name = "DIR")]
    to: PathBuf,
}

impl PutArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        context.require_chosen_hosts()?;
        let files = LocalFiles::of(&self.sources).map_err(|fault| usage_error(fault.message))?;
        let target = UploadTarget::for_put(&self.sources, &self.destination);
        let names: Vec<_> = self.sources.iter().map(|path| path.display().to_string()).collect();
        let size = format_bytes(files.bytes());
        let action = format!("copy {} ({size}) to {}", names.join(", "), self.destination);
        let show = ResultPresentation::each_result(describe);
        let put =
            async |fleet: Fleet, hosts: &[_]| Ok(fleet.put(hosts, Arc::new(files), &target).await);
        context.run_on_hosts(&action, show, put).await
    }
}

impl GetArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let Self { source, to } = self;
        let invalid = |why| usage_error(format!("cannot get {source:?}: {why}"));
        let (folder, pattern) = FilePattern::split(&source).map_err(invalid)?;
        let action = format!("copy {source} into {}", to.display());
        let show = ResultPresentation::each_result(describe);
        let get =
            async |fleet: Fleet, hosts: &[_]| Ok(fleet.get(hosts, &folder, &pattern, &to).await);
        context.run_on_hosts(&action, show, get).await
    }
}

pub(super) fn describe(summary: &TransferSummary) -> EntryText {
    let TransferSummary { path, copied, unchanged, bytes, skipped, unmatched } = summary;
    let copy = format!("copied {} ({})", pluralize(*copied, "file"), format_bytes(*bytes));
    let counts = match (copied, unchanged) {
        (_, 0) => copy,
        (0, _) => format!("{} unchanged", pluralize(*unchanged, "file")),
        _ => format!("{copy}, {unchanged} unchanged"),
    };
    let skipped = skipped.iter().map(|path| {
        format!(
            "warning: {} is a device, socket or pipe, and was left out\n",
            escape_controls(path)
        )
    });
    let unmatched = unmatched.iter().map(|pattern| format!("warning: nothing matches {pattern}\n"));
    let stdout = format!("{}: {counts}", escape_controls(path));
    EntryText { stdout, stderr: skipped.chain(unmatched).collect() }
}
