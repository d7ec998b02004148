//! `hosts revoke`: disables one host in the inventory, and then stops its turns and deferred runs.

use crate::cli::output::{EntryText, ResultPresentation};
use crate::cli::{CommandContext, CommandError, CommandExit};
use crate::fleet::job::ClearedHost;
use crate::fleet::{Fleet, ReportSubject};
use crate::inventory::{self, HostName, HostSelection};
use crate::text::pluralize;

/// Mark a host disabled in the inventory, and stop the work that codex-fleet runs on it
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet -i fleet.toml hosts revoke gpu03")]
pub struct HostsRevokeArgs {
    /// The host's name
    #[arg(add = clap_complete::ArgValueCompleter::new(crate::cli::completions::hosts))]
    name: HostName,
}

impl HostsRevokeArgs {
    pub async fn run(self, context: &CommandContext) -> Result<CommandExit, CommandError> {
        let file = super::inventory_file(context);
        let selection = HostSelection {
            inventory: Some(file.clone()),
            pattern: Some(self.name.to_string()),
            ssh: Vec::new(),
            ..context.selection()?
        };
        let host = selection.all_hosts()?.into_iter().find(|host| host.name == self.name);
        let host = host.ok_or_else(|| {
            CommandError::usage(format!("{} is a group; revoke takes one host", self.name))
        })?;
        if context.global.dry_run {
            let action = format!("disable it in {}, and stop our work on it", file.display());
            let subject = ReportSubject { host: host.name, task: None };
            return context.dry_run(std::iter::once((subject, action))).await;
        }
        // Disable first, so that nothing new starts, even if the host turns out to be unreachable.
        inventory::disable_host(&file, &self.name)?;
        let inventory = std::path::absolute(&file).ok();
        let presentation =
            ResultPresentation::each_result(move |&ClearedHost { stopped, canceled }| {
                let mut text = format!(
                    "disabled in {}; stopped {}",
                    file.display(),
                    pluralize(stopped, "turn")
                );
                text.extend(
                    (canceled > 0).then(|| format!("; canceled {}", pluralize(canceled, "intent"))),
                );
                EntryText::stdout(text)
            });
        let clear =
            async |fleet: Fleet| Ok(context.jobs(fleet)?.clear_host(host, inventory).await?);
        context.run_and_print(presentation, clear).await
    }
}
