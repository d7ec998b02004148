//! `hosts import`: adds the hosts of another file to the inventory, and prints what it added.

use std::path::PathBuf;

use crate::cli::output::{self, OutputFormat};
use crate::cli::{CommandContext, CommandExit, CommandResult, stdin};
use crate::inventory::import::HostImport;
use crate::inventory::{HostName, fold_names};
use crate::text::{pluralize, printable};

/// Make or extend an inventory from ssh_config, a list or table of hosts, or `ansible-inventory --list`
#[derive(clap::Args)]
#[command(after_help = "Examples:
  codex-fleet hosts import ~/.ssh/config -H 'dev*' --group dev
  ansible-inventory -i site.ini --list | codex-fleet -i fleet.toml hosts import -")]
pub struct HostsImportArgs {
    /// The file to read, or - for stdin; -H takes only some of its hosts
    source: PathBuf,
    /// Put the hosts in this group
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
}

impl HostsImportArgs {
    pub fn run(self, context: &CommandContext) -> CommandResult {
        let home = &context.home;
        let file = super::inventory_file(context);
        let mut import = match self.source.to_str() {
            Some("-") => stdin::read_for_dash(|stdin| HostImport::from_stdin(stdin, home))?,
            _ => HostImport::from_file(&self.source, home)?,
        };
        if let Some(pattern) = &context.global.pattern {
            import = import.matching(pattern)?;
        }
        if let Some(group) = &self.group {
            import = import.in_group(group)?;
        }
        let is_dry = context.global.dry_run;
        let report =
            if is_dry { import.preview(&file, home)? } else { import.write(&file, home)? };

        let names = |hosts: &[HostName]| fold_names(hosts.iter().map(HostName::as_str));
        let document = serde_json::json!({"ok": true, "inventory": file, "result": report});
        match context.global.format() {
            OutputFormat::Json => output::print_json(&document),
            OutputFormat::Jsonl => output::print_json_line(&document),
            OutputFormat::Text if is_dry => output::write_stdout(printable(&report.toml)),
            OutputFormat::Text if report.added.is_empty() => {
                output::write_stdout(format!("added no hosts to {}\n", file.display()))
            }
            OutputFormat::Text => {
                let hosts = pluralize(report.added.len(), "host");
                let added = names(&report.added);
                output::write_stdout(format!("added {hosts} to {}: {added}\n", file.display()))
            }
        }
        if !report.kept.is_empty() {
            output::write_stderr(format_args!("left as they were: {}", names(&report.kept)));
        }
        report.notes.iter().for_each(|note| output::write_stderr(format_args!("note: {note}")));
        Ok(CommandExit::Ok)
    }
}
