//! `completions`. The shell asks this program each time, so host and group names are current.

use std::ffi::OsStr;
use std::path::PathBuf;

use clap_complete::CompletionCandidate;
use clap_complete::env::Shells;

use super::{Error, Exit, global, output};
use crate::inventory::Inventory;

/// Set by the shell when it asks.
pub const VARIABLE: &str = "CODEX_FLEET_COMPLETE";

/// Print the script that makes a shell complete commands, hosts and groups
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  codex-fleet completions bash > ~/.local/share/bash-completion/completions/codex-fleet"
)]
pub struct Args {
    /// The shell
    #[arg(value_parser = ["bash", "zsh", "fish", "elvish"])]
    shell: String,
}

impl Args {
    pub fn run(self) -> Result<Exit, Error> {
        let (shells, mut script) = (Shells::builtins(), Vec::new());
        let shell = shells.completer(&self.shell).expect("clap has checked the name");
        shell
            .write_registration(VARIABLE, "codex-fleet", "codex-fleet", "codex-fleet", &mut script)
            .expect("a Vec takes any bytes");
        output::out(script);
        Ok(Exit::Ok)
    }
}

/// Completes the last name in a pattern, from the inventory that the line being typed names.
pub fn hosts(typed: &OsStr) -> Vec<CompletionCandidate> {
    let home = std::env::home_dir().unwrap_or_default();
    let words: Vec<_> = std::env::args_os().map(|it| it.to_string_lossy().into_owned()).collect();
    // bash hands over the `=` of an option as a word, and fish does not.
    let words = words.iter().flat_map(|word| match word.split_once('=') {
        Some((option @ "--inventory", path)) => vec![option, path],
        _ => vec![&**word],
    });
    let words: Vec<_> = words.filter(|word| *word != "=").collect();
    let named =
        words.windows(2).rfind(|pair| ["-i", "--inventory"].contains(&pair[0])).map(|pair| pair[1]);
    let expand = |path: &str| {
        path.strip_prefix("~/").map_or_else(|| PathBuf::from(path), |rest| home.join(rest))
    };
    let Ok(inventory) =
        Inventory::load(&named.map_or_else(|| global::default_inventory(&home), expand), &home)
    else {
        return Vec::new();
    };
    let typed = typed.to_string_lossy();
    let (before, start) = typed.split_at(typed.rfind([',', '&', '!']).map_or(0, |at| at + 1));
    let names = ["all"]
        .into_iter()
        .chain(inventory.group_names())
        .chain(inventory.host_names().map(|name| name.as_str()));
    names
        .filter(|name| name.starts_with(start))
        .map(|name| CompletionCandidate::new(format!("{before}{name}")))
        .collect()
}
