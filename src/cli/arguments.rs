//! Parses the command line with clap, and adds two checks: a global option is never silently
//! dropped, and no option has an empty value.

use std::ffi::{OsStr, OsString};

use clap::error::ErrorKind;
use clap::{Arg, ArgMatches, Args, Command, CommandFactory, FromArgMatches};

use super::{CommandLine, GlobalOptions, help};

pub(super) fn parse() -> CommandLine {
    let mut command = CommandLine::command();
    let mut args = move_subcommands_first(&command, std::env::args_os().collect());
    respell_target_cwd(&mut args);
    let matches =
        command.try_get_matches_from_mut(&args).unwrap_or_else(|error| match error.kind() {
            // The lists of commands are laid out only when they are to be shown.
            ErrorKind::DisplayHelp | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
                help::with_grouped_commands(CommandLine::command()).get_matches_from(args)
            }
            _ => error.exit(),
        });
    match empty_option(&command, &matches) {
        None => CommandLine::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()),
        Some(name) => {
            let message = format!("--{name} is empty; is a variable unset?");
            command.error(ErrorKind::InvalidValue, message).exit()
        }
    }
}

/// If a global option is given both before and after a subcommand's name, clap drops the first.
/// With all options after the names, clap combines repeated options or refuses them.
fn move_subcommands_first(mut command: &Command, mut args: Vec<OsString>) -> Vec<OsString> {
    let options = Command::new("").no_binary_name(true).allow_external_subcommands(true);
    let mut options = GlobalOptions::augment_args(options);
    let mut options_start = 1;
    while command.has_subcommands()
        && let Ok(matches) = options.try_get_matches_from_mut(args.iter().skip(options_start))
        && let Some((name, rest)) = matches.subcommand()
        && let Some(inner) = command.find_subcommand(name)
    {
        let end = args.len() - rest.get_raw("").map_or(0, |rest| rest.len());
        args[options_start..end].rotate_right(1);
        command = inner;
        options_start += 1;
    }
    args
}

/// As in codex-toys, `delegate start --cwd @/x` names the delegation's folder and not the workspace.
fn respell_target_cwd(args: &mut [OsString]) {
    let words: Vec<_> = args.iter().map(|word| word.to_string_lossy().into_owned()).collect();
    let names = words.iter().skip(1).skip_while(|word| *word == "workspace").take(2);
    if !matches!(
        names.map(String::as_str).collect::<Vec<_>>()[..],
        ["delegate" | "delegation", "start"]
    ) {
        return;
    }
    for (index, word) in words.iter().enumerate() {
        let value = match word.strip_prefix("--cwd") {
            Some("") => words.get(index + 1).map(String::as_str),
            joined => joined.and_then(|joined| joined.strip_prefix('=')),
        };
        if value.is_some_and(|value| value == "@" || value.starts_with("@/")) {
            args[index] = word.replacen("--cwd", "--target-cwd", 1).into();
        }
    }
}

/// The name of an option whose value is empty. Otherwise `--cwd "$UNSET"` would mean the home
/// folder, and `--verify "$UNSET"` would always pass.
fn empty_option(command: &Command, matches: &ArgMatches) -> Option<String> {
    let is_empty = |arg: &&Arg| {
        let values = matches.try_get_raw(arg.get_id().as_str()).ok().flatten();
        values.is_some_and(|mut values| values.len() > 0 && values.all(OsStr::is_empty))
    };
    let here = command.get_arguments().filter(is_empty).find_map(Arg::get_long);
    here.map(str::to_owned).or_else(|| {
        let (name, matches) = matches.subcommand()?;
        empty_option(command.find_subcommand(name)?, matches)
    })
}
