//! `login`: prints a table of the hosts' device codes, a row as each comes, and then the results.

use console::{Alignment, measure_text_width, pad_str};
use tokio::sync::mpsc;

use super::output::{self, OutputFormat, ResultPresentation, table};
use super::{CommandContext, CommandResult};
use crate::fleet::login::HostLoginCode;
use crate::fleet::{Fleet, FleetReport};
use crate::inventory::Host;
use crate::ops::login::{LoginAction, LoginResult};
use crate::text::one_line;

/// Log Codex in on the hosts that need it, each with a code that you enter in a browser
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet -i fleet.toml -H all login")]
pub struct LoginArgs {
    /// Log in again on hosts that have a login, as for another account
    #[arg(long)]
    force: bool,
}

impl LoginArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        context.require_chosen_hosts()?;
        let log_in = async |fleet: Fleet, hosts: &[Host]| {
            let (codes, mut received) = mpsc::unbounded_channel();
            let widths = hosts.iter().map(|host| measure_text_width(host.name.as_str()));
            let mut table =
                CodeTable { host_width: widths.fold(4, usize::max), has_heading: false };
            let is_jsonl = context.global.format() == OutputFormat::Jsonl;
            let screen = context.screen.clone();
            let printing = tokio::task::spawn_blocking(move || {
                while let Some(code) = received.blocking_recv() {
                    match is_jsonl {
                        true => output::print_event("login_code", code),
                        false => screen.print_notice(&table.lines_for(&code)),
                    }
                }
            });
            let report = fleet.login(hosts, self.force, codes).await;
            printing.await.expect("printing does not panic");
            Ok(report)
        };
        context.run_on_hosts("log in if need be", ResultPresentation::table(results), log_in).await
    }
}

/// Its columns have fixed widths, since a row is printed before the later ones are known.
struct CodeTable {
    host_width: usize,
    has_heading: bool,
}

impl CodeTable {
    fn lines_for(&mut self, HostLoginCode { host, code }: &HostLoginCode) -> String {
        let row = |host: &str, code: &str, page: &str| {
            let host = pad_str(host, self.host_width, Alignment::Left, None);
            format!("{host}  {:10}  {}", one_line(code, 40), one_line(page, 200))
        };
        let line = row(host.as_str(), &code.user_code, &code.verification_url);
        if std::mem::replace(&mut self.has_heading, true) {
            return line;
        }
        let heading = row("HOST", "CODE", "PAGE");
        format!("Open the page and enter each code. A code lasts 15 minutes.\n{heading}\n{line}")
    }
}

fn results(report: &FleetReport<LoginResult>) -> String {
    table::by_host(report, &["login"], |entry| {
        let LoginResult { action, detail } = entry.result()?;
        let already = if *action == LoginAction::Current { "already " } else { "" };
        Some(vec![format!("{already}{detail}").into()])
    })
}
