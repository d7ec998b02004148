//! `hosts revoke`: disables one host in the inventory, and then stops its turns and deferred runs.

use crate::cli::connections::disconnect;
use crate::cli::output::{EntryText, ResultPresentation};
use crate::cli::{CommandContext, CommandResult, usage_error};
use crate::fleet::Fleet;
use crate::fleet::job::{ClearedHost, LiveTasks};
use crate::inventory::{self, HostName, HostSelection};
use crate::text::pluralize;
use crate::transport::HostRoute;

/// Mark a host disabled in the inventory, and stop the work that codex-fleet runs on it
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet -i fleet.toml hosts revoke gpu03")]
pub struct HostsRevokeArgs {
    /// The host's name
    #[arg(add = clap_complete::ArgValueCompleter::new(crate::cli::completions::hosts))]
    name: HostName,
}

impl HostsRevokeArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let file = super::inventory_file(context);
        let selection = HostSelection {
            inventory: Some(file.clone()),
            pattern: Some(self.name.to_string()),
            ssh: Vec::new(),
            ..context.selection()?
        };
        let host = selection.all_hosts()?.into_iter().find(|host| host.name == self.name);
        let Some(host) = host else {
            return Err(usage_error(format!("{} is a group; revoke takes one host", self.name)));
        };
        if context.global.dry_run {
            let action = format!("disable it in {}, and stop our work on it", file.display());
            return context.dry_run_on_hosts(&[host], &action).await;
        }
        // A journal that cannot be read must not keep the host from being disabled.
        let live = match context.jobs(context.fleet()) {
            Ok(jobs) => jobs.live_tasks(&host).await.unwrap_or_default(),
            Err(_) => LiveTasks::new(),
        };
        // Disable first, so that nothing new starts, even if the host turns out to be unreachable.
        inventory::declare_host(&file, &host)?;
        inventory::disable_host(&file, &self.name)?;
        let inventory = std::path::absolute(&file).ok();
        let show = ResultPresentation::each_result(move |&ClearedHost { stopped, canceled }| {
            let turns = pluralize(stopped, "turn");
            let mut text = format!("disabled in {}; stopped {turns}", file.display());
            if canceled > 0 {
                text += &format!("; canceled {}", pluralize(canceled, "intent"));
            }
            EntryText::stdout(text)
        });
        let route = host.route.clone();
        let clear =
            async |fleet: Fleet| context.jobs(fleet)?.clear_host(host, inventory, live).await;
        let cleared = context.run_and_print(show, clear).await;
        if let HostRoute::Ssh(target) = route {
            disconnect(context, Some(vec![target])).await?;
        }
        cleared
    }
}
