//! `completions`, and the completion of host names and job ids. The shell runs this program at each
//! Tab, so they come from the current inventory and journal.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use clap_complete::CompletionCandidate;
use clap_complete::env::Shells;

use super::{CommandExit, CommandResult, environment, output};
use crate::inventory::Inventory;
use crate::journal::Journal;
use crate::text::one_line;

/// The shell sets this variable when it runs us to get completions.
pub const VARIABLE: &str = "CODEX_FLEET_COMPLETE";

/// More ids than these would scroll the newest off the screen.
const MOST_JOBS: u32 = 20;

/// Print the script that makes a shell complete commands, hosts, groups and job ids
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  codex-fleet completions bash > ~/.local/share/bash-completion/completions/codex-fleet"
)]
pub struct CompletionsArgs {
    /// The shell to write the script for
    #[arg(value_parser = ["bash", "zsh", "fish", "elvish"])]
    shell: String,
}

impl CompletionsArgs {
    pub fn run(self) -> CommandResult {
        let shells = Shells::builtins();
        let mut script = Vec::new();
        let shell = shells.completer(&self.shell).expect("clap has checked the name");
        // The name of the script, the command that it completes, and the program that it runs.
        let name = "codex-fleet";
        let written = shell.write_registration(VARIABLE, name, name, name, &mut script);
        written.expect("a Vec takes any bytes");
        output::write_stdout(script);
        Ok(CommandExit::Ok)
    }
}

pub fn hosts(typed: &OsStr) -> Vec<CompletionCandidate> {
    let home = std::env::home_dir().unwrap_or_default();
    let path = typed_inventory(&home).unwrap_or_else(|| environment::default_inventory(&home));
    let Ok(inventory) = Inventory::load(&path, &home) else { return Vec::new() };
    let typed = typed.to_string_lossy();
    let (before, last_name) = typed.split_at(typed.rfind([',', '&', '!']).map_or(0, |at| at + 1));
    let hosts = inventory.host_names().map(|name| name.as_str());
    let names = ["all"].into_iter().chain(inventory.group_names()).chain(hosts);
    let matching = names.filter(|name| name.starts_with(last_name));
    matching.map(|name| CompletionCandidate::new(format!("{before}{name}"))).collect()
}

/// `last`, and the newest jobs whose ids start with what was typed. Each has its title as its help.
pub fn jobs(typed: &OsStr) -> Vec<CompletionCandidate> {
    let typed = typed.to_string_lossy();
    let read_journal = || {
        let folder = environment::state_folder(&std::env::home_dir()?);
        let journal = folder.exists().then(|| Journal::open(&folder))?.ok()?;
        let runtime = tokio::runtime::Runtime::new().ok()?;
        runtime.block_on(journal.jobs_with_id_prefix(&typed, MOST_JOBS)).ok()
    };
    let last = "last".starts_with(&*typed).then(|| CompletionCandidate::new("last"));
    let ids = read_journal()
        .into_iter()
        .flatten()
        .map(|job| CompletionCandidate::new(&*job.id).help(Some(one_line(&job.title, 60).into())));
    last.into_iter().chain(ids).collect()
}

/// The value of `-i` in the line being typed, which the shell passes as our arguments.
fn typed_inventory(home: &Path) -> Option<PathBuf> {
    let args: Vec<_> = std::env::args_os().map(|arg| arg.to_string_lossy().into_owned()).collect();
    // bash passes the `=` of an option as a separate word, and fish does not.
    let words = args.iter().flat_map(|word| match word.split_once('=') {
        Some((option @ "--inventory", path)) => vec![option, path],
        _ => vec![&**word],
    });
    let words: Vec<_> = words.filter(|word| *word != "=").collect();
    let path = words.windows(2).rfind(|pair| ["-i", "--inventory"].contains(&pair[0]))?[1];
    Some(path.strip_prefix("~/").map_or_else(|| PathBuf::from(path), |rest| home.join(rest)))
}
