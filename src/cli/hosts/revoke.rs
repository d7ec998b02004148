//! `hosts revoke`.

use crate::cli::output::{Show, Shown};
use crate::cli::{Context, Error, Exit};
use crate::fleet::Subject;
use crate::fleet::job::ClearedHost;
use crate::inventory::{self, HostName, Selection};
use crate::text::count;

/// Mark a host disabled in the inventory, and stop our work on it
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet -i fleet.toml hosts revoke gpu03")]
pub struct Args {
    /// The host's name
    #[arg(add = clap_complete::ArgValueCompleter::new(crate::cli::completions::hosts))]
    name: HostName,
}

impl Args {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        let file = super::inventory_file(context);
        let selection = Selection {
            inventory: Some(file.clone()),
            pattern: Some(self.name.to_string()),
            ssh: Vec::new(),
            ..context.selection()?
        };
        let host = selection.all_hosts()?.into_iter().find(|host| host.name == self.name);
        let host = host.ok_or_else(|| {
            Error::usage(format!("{} is a group; revoke takes one host", self.name))
        })?;
        if context.global.dry_run {
            let what = format!("disable it in {}, and stop our work on it", file.display());
            return context
                .dry_run(std::iter::once((Subject { host: host.name, task: None }, what)))
                .await;
        }
        // First, so that nothing new starts, and so that it holds even if the host is out of reach.
        inventory::disable(&file, &self.name)?;
        let place = file.display().to_string();
        let show = Show::each_result(move |&ClearedHost { stopped, canceled }| {
            let queued =
                (canceled > 0).then(|| format!("; canceled {}", count(canceled, "intent")));
            Shown::body(format!(
                "disabled in {place}; stopped {}{}",
                count(stopped, "turn"),
                queued.unwrap_or_default()
            ))
        });
        context
            .show(show, async |fleet| {
                Ok(context.jobs(fleet)?.clear_host(host, std::path::absolute(&file).ok()).await?)
            })
            .await
    }
}
