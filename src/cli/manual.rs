//! The references that are made from the code: commands, error codes and man pages.

use std::fmt::Write;
use std::path::PathBuf;

use clap::{Arg, Command, CommandFactory, Subcommand};

use super::{Cli, Error, Exit, output};
use crate::protocol::{Code, Fault};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    page: Page,
}

#[derive(Subcommand)]
enum Page {
    /// Print docs/commands.md
    Commands,
    /// Print docs/errors.md
    Errors,
    /// Write the man pages to a folder
    Man { folder: PathBuf },
}

const NOTICE: &str = "<!-- Made from the code by `make docs`. -->";

impl Args {
    pub fn run(self) -> Result<Exit, Error> {
        match self.page {
            Page::Commands => output::out(commands()),
            Page::Errors => output::out(errors()),
            Page::Man { folder } => {
                clap_mangen::generate_to(Cli::command().disable_help_subcommand(true), &folder)
                    .map_err(|error| Fault::storage(&folder, error))?
            }
        }
        Ok(Exit::Ok)
    }
}

fn commands() -> String {
    let mut root = Cli::command();
    root.build();
    let mut page = format!(
        "# Commands\n\n{NOTICE}\n\nEvery command takes these options, before or after its name.\n\n"
    );
    options(&mut page, root.get_arguments().filter(|arg| arg.is_global_set()));
    root.get_subcommands().for_each(|command| describe(&mut page, command));
    page.trim_end().to_owned() + "\n"
}

fn describe(page: &mut String, command: &Command) {
    if command.is_hide_set() || command.get_name() == "help" {
        return;
    }
    let own: Vec<_> = command
        .get_arguments()
        .filter(|arg| !arg.is_global_set() && arg.get_id() != "help")
        .collect();
    if !command.has_subcommands() || !own.is_empty() {
        let name = command.get_bin_name().unwrap_or_default().trim_start_matches("codex-fleet ");
        let _ = writeln!(page, "## {name}\n\n{}.\n", command.get_about().unwrap_or_default());
        let examples = command.get_after_help().unwrap_or_default().to_string();
        let _ = writeln!(
            page,
            "```sh\n{}\n```\n",
            examples.lines().skip(1).map(str::trim).collect::<Vec<_>>().join("\n")
        );
        options(page, own.into_iter());
    }
    command.get_subcommands().for_each(|command| describe(page, command));
}

fn options<'a>(page: &mut String, args: impl Iterator<Item = &'a Arg>) {
    let row = |arg: &Arg| {
        let short = arg.get_short().map(|short| format!("-{short}, ")).unwrap_or_default();
        let mut help = arg.get_help().unwrap_or_default().to_string().replace('|', "\\|");
        if arg.get_action().takes_values() {
            let values: Vec<_> = arg
                .get_possible_values()
                .iter()
                .map(|value| format!("`{}`", value.get_name()))
                .collect();
            help.extend((!values.is_empty()).then(|| format!(": {}", values.join(", "))));
            help.extend(
                arg.get_default_values()
                    .first()
                    .map(|value| format!(" [default: {}]", value.display())),
            );
        }
        format!("| `{short}{}` | {help} |\n", arg.to_string().trim_end_matches("..."))
    };
    let rows: String = args.filter(|arg| !arg.is_hide_set()).map(row).collect();
    if !rows.is_empty() {
        let _ = writeln!(page, "| option | meaning |\n|---|---|\n{rows}");
    }
}

fn errors() -> String {
    let rows: String = Code::ALL
        .iter()
        .map(|(code, meaning)| format!("| `{code}` | `{}` | {meaning} |\n", code.status()))
        .collect();
    format!(
        "# Error codes\n\n{NOTICE}\n\nAn entry's `error` has a `code` for scripts, a `message`, and often a `hint` with the next command.\n\
         When a turn's record cannot be read, its status is `unknown` whatever the code.\n\n\
         | code | status | meaning |\n|---|---|---|\n{rows}"
    )
}
