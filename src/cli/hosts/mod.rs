//! `hosts`: the commands that show and edit the inventory, and that trust the hosts' keys.

mod import;
mod list;
mod revoke;
mod trust;

use super::{CommandContext, CommandResult, environment};

/// List, import, trust and revoke hosts
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet -i fleet.toml hosts")]
pub struct HostsArgs {
    #[command(subcommand)]
    command: Option<HostsCommand>,
}

#[derive(clap::Subcommand)]
enum HostsCommand {
    List(list::HostsListArgs),
    Import(import::HostsImportArgs),
    Trust(trust::HostsTrustArgs),
    Revoke(revoke::HostsRevokeArgs),
}

impl HostsArgs {
    /// Whether the command takes the whole default inventory when no host is chosen. That is safe
    /// for the commands that run nothing on the hosts.
    pub fn takes_whole_inventory(&self) -> bool {
        matches!(self.command, None | Some(HostsCommand::List(_) | HostsCommand::Trust(_)))
    }

    pub async fn run(self, context: &CommandContext) -> CommandResult {
        match self.command.unwrap_or(HostsCommand::List(list::HostsListArgs {})) {
            HostsCommand::List(args) => args.run(context).await,
            HostsCommand::Import(args) => args.run(context),
            HostsCommand::Trust(args) => args.run(context).await,
            HostsCommand::Revoke(args) => args.run(context).await,
        }
    }
}

fn inventory_file(context: &CommandContext) -> std::path::PathBuf {
    let chosen = context.global.inventory.clone();
    chosen.unwrap_or_else(|| environment::default_inventory(&context.home))
}
