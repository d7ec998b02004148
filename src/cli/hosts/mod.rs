//! `hosts`: the inventory, and whom we trust.

mod import;
mod list;
mod revoke;
mod trust;

use super::{Context, Error, Exit};

/// List, import, trust and revoke hosts
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet -i fleet.toml hosts")]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    List(list::Args),
    Import(import::Args),
    Trust(trust::Args),
    Revoke(revoke::Args),
}

impl Args {
    /// Whether choosing no host means all of the default inventory. These commands run nothing.
    pub fn takes_whole_inventory(&self) -> bool {
        matches!(self.command, None | Some(Command::List(_) | Command::Trust(_)))
    }

    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        match self.command.unwrap_or(Command::List(list::Args {})) {
            Command::List(args) => args.run(context).await,
            Command::Import(args) => args.run(context),
            Command::Trust(args) => args.run(context).await,
            Command::Revoke(args) => args.run(context).await,
        }
    }
}

/// The inventory that a command which edits one is for.
fn inventory_file(context: &Context) -> std::path::PathBuf {
    context
        .global
        .inventory
        .clone()
        .unwrap_or_else(|| super::global::default_inventory(&context.home))
}
