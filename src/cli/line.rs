//! Reads the command line, so that no option is lost or empty without a word.

use std::ffi::{OsStr, OsString};

use clap::error::ErrorKind;
use clap::{Arg, ArgMatches, Args, Command, CommandFactory, FromArgMatches};

use super::{Cli, Global};

pub(super) fn parse() -> Cli {
    let mut command = Cli::command();
    let args = names_first(&command, std::env::args_os().collect());
    let matches = command.try_get_matches_from_mut(args).unwrap_or_else(|error| error.exit());
    match empty_option(&command, &matches) {
        None => Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()),
        Some(name) => {
            let message = format!("--{name} is empty; is a variable unset?");
            command.error(ErrorKind::InvalidValue, message).exit()
        }
    }
}

/// Moves the subcommands' names ahead of the options. Of an option on both sides of a name, clap
/// would drop the first; on one side, it adds them up or refuses.
fn names_first(mut command: &Command, mut args: Vec<OsString>) -> Vec<OsString> {
    let options = Command::new("").no_binary_name(true).allow_external_subcommands(true);
    let (mut options, mut named) = (Global::augment_args(options), 1);
    while command.has_subcommands()
        && let Ok(matches) = options.try_get_matches_from_mut(args.iter().skip(named))
        && let Some((name, rest)) = matches.subcommand()
        && let Some(inner) = command.find_subcommand(name)
    {
        let end = args.len() - rest.get_raw("").map_or(0, |rest| rest.len());
        args[named..end].rotate_right(1);
        (command, named) = (inner, named + 1);
    }
    args
}

/// `--cwd "$UNSET"` must not come to mean the home, nor `--verify "$UNSET"` pass.
fn empty_option(command: &Command, matches: &ArgMatches) -> Option<String> {
    let is_empty = |arg: &&Arg| {
        let values = matches.try_get_raw(arg.get_id().as_str()).ok().flatten();
        values.is_some_and(|mut values| values.all(OsStr::is_empty))
    };
    let here = command.get_arguments().filter(is_empty).find_map(Arg::get_long);
    here.map(str::to_owned).or_else(|| {
        let (name, matches) = matches.subcommand()?;
        empty_option(command.find_subcommand(name)?, matches)
    })
}
