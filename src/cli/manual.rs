//! The hidden `manual` command, for `make docs`: the command and error references, and man pages.

use std::fmt::Write;
use std::path::PathBuf;

use clap::{Arg, Command, CommandFactory, Subcommand};
use clap_mangen::generate_to;

use super::{CommandExit, CommandLine, CommandResult, output};
use crate::protocol::{Fault, FaultCode};

#[derive(clap::Args)]
pub struct ManualArgs {
    #[command(subcommand)]
    page: ManualPage,
}

#[derive(Subcommand)]
enum ManualPage {
    /// Print docs/commands.md
    Commands,
    /// Print docs/errors.md
    Errors,
    /// Write the man pages to a folder
    Man { folder: PathBuf },
}

const NOTICE: &str = "<!-- Made from the code by `make docs`. -->";

impl ManualArgs {
    pub fn run(self) -> CommandResult {
        match self.page {
            ManualPage::Commands => output::write_stdout(commands_page()),
            ManualPage::Errors => output::write_stdout(errors_page()),
            ManualPage::Man { folder } => {
                let root = CommandLine::command().disable_help_subcommand(true);
                generate_to(root, &folder).map_err(|error| Fault::storage(&folder, error))?
            }
        }
        Ok(CommandExit::Ok)
    }
}

fn commands_page() -> String {
    let mut root = CommandLine::command();
    root.build();
    let mut page = format!(
        "# Commands\n\n{NOTICE}\n\nEvery command takes these options, before or after its name.\n\n"
    );
    write_options(&mut page, root.get_arguments().filter(|arg| arg.is_global_set()));
    root.get_subcommands().for_each(|command| write_command(&mut page, command));
    page.trim_end().to_owned() + "\n"
}

fn write_command(page: &mut String, command: &Command) {
    if command.is_hide_set() || command.get_name() == "help" {
        return;
    }
    let is_own = |arg: &&Arg| !arg.is_global_set() && arg.get_id() != "help";
    let own_args: Vec<_> = command.get_arguments().filter(is_own).collect();
    if !command.has_subcommands() || !own_args.is_empty() {
        let name = command.get_bin_name().unwrap_or_default().trim_start_matches("codex-fleet ");
        let _ = writeln!(page, "## {name}\n\n{}.\n", command.get_about().unwrap_or_default());
        let examples = command.get_after_help().unwrap_or_default().to_string();
        let examples: Vec<_> = examples.lines().skip(1).map(str::trim).collect();
        let _ = writeln!(page, "```sh\n{}\n```\n", examples.join("\n"));
        write_options(page, own_args.into_iter());
    }
    command.get_subcommands().for_each(|command| write_command(page, command));
}

fn write_options<'a>(page: &mut String, args: impl Iterator<Item = &'a Arg>) {
    let row = |arg: &Arg| {
        let short = arg.get_short().map(|short| format!("-{short}, ")).unwrap_or_default();
        let mut help = arg.get_help().unwrap_or_default().to_string().replace('|', "\\|");
        if arg.get_action().takes_values() {
            let values = arg.get_possible_values().into_iter();
            let values: Vec<_> = values.map(|value| format!("`{}`", value.get_name())).collect();
            help.extend((!values.is_empty()).then(|| format!(": {}", values.join(", "))));
            let default = arg.get_default_values().first();
            help.extend(default.map(|value| format!(" [default: {}]", value.display())));
        }
        format!("| `{short}{}` | {help} |\n", arg.to_string().trim_end_matches("..."))
    };
    let rows: String = args.filter(|arg| !arg.is_hide_set()).map(row).collect();
    if !rows.is_empty() {
        let _ = writeln!(page, "| option | meaning |\n|---|---|\n{rows}");
    }
}

fn errors_page() -> String {
    let mut rows = String::new();
    for (code, meaning) in FaultCode::ALL {
        rows += &format!("| `{code}` | `{}` | {meaning} |\n", code.status());
    }
    format!(
        "# Error codes\n\n{NOTICE}\n\nAn entry's `error` has a `code` for scripts, a `message`, and often a `hint` with the next command.\n\
         When a turn's record cannot be read, its status is `unknown` whatever the code.\n\n\
         | code | status | meaning |\n|---|---|---|\n{rows}"
    )
}
