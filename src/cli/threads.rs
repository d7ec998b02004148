//! `threads`: finds Codex's stored threads, and copies them between Codex homes and between hosts.

use std::path::PathBuf;

use super::output::{EntryText, ResultPresentation};
use super::pack::warning_lines;
use super::source::snapshot_folder;
use super::{CommandContext, CommandResult, usage_error};
use crate::fleet::Fleet;
use crate::fleet::threads::{MovedThread, ThreadMove};
use crate::inventory::{Host, HostSelection};
use crate::protocol::HintContext;
use crate::protocol::threads::{
    InstalledThread, PlacedRollout, RolloutFile, ThreadInstallNotes, ThreadLookup,
    ThreadTransplantCall, TransplantedThread, parse_thread_id,
};
use crate::text::{format_bytes, pluralize, quote};
use crate::transport::HostRoute;

/// Find Codex's stored threads, and move them between hosts
#[derive(clap::Subcommand)]
#[command(after_help = MOVE_EXAMPLES)]
pub enum ThreadsCommand {
    /// Show the file in which each host stores a thread
    #[command(after_help = "Example:
  codex-fleet -i fleet.toml threads locate 019e3654-1492-70d0-9b01-46b17d6444a9")]
    Locate {
        #[arg(value_name = "ID", value_parser = parse_thread_id)]
        thread: String,
        #[command(flatten)]
        home: CodexHomeArgs,
    },
    /// As locate, for a thread's id or for a rollout file on each host
    #[command(after_help = "Example:\n  codex-fleet threads inspect saved.jsonl")]
    Inspect {
        #[arg(value_name = "ID|FILE")]
        thread: String,
        #[command(flatten)]
        home: CodexHomeArgs,
    },
    /// Put a rollout file of this machine into each host's Codex home
    #[command(
        after_help = "Example:\n  codex-fleet -i fleet.toml threads install-rollout saved.jsonl"
    )]
    InstallRollout {
        file: PathBuf,
        #[command(flatten)]
        home: CodexHomeArgs,
        /// Replace the host's copy of the thread, and keep a backup
        #[arg(long)]
        replace: bool,
    },
    /// Copy a thread from one Codex home to another, on each host
    #[command(after_help = "Example:
  codex-fleet threads transplant 019e3654-1492-70d0-9b01-46b17d6444a9 --from-codex-home '~/.codex' --to-codex-home .codex")]
    Transplant {
        #[arg(value_name = "ID", value_parser = parse_thread_id)]
        thread_id: String,
        /// The Codex home that has the thread
        #[arg(long, value_name = "DIR")]
        from_codex_home: String,
        /// The Codex home that gets it
        #[arg(long, value_name = "DIR")]
        to_codex_home: String,
        /// Replace that home's copy of the thread, and keep a backup
        #[arg(long)]
        replace: bool,
    },
    /// Copy a thread to another host, to go on with it there; -H says where it is now
    #[command(after_help = MOVE_EXAMPLES)]
    Move(ThreadMoveArgs),
}

const MOVE_EXAMPLES: &str = "Examples:
  codex-fleet threads move 019e3654-1492-70d0-9b01-46b17d6444a9 --to gpu01 --from .
  codex-fleet -H gpu01 threads move 019e3654-1492-70d0-9b01-46b17d6444a9 --to local";

#[derive(clap::Args)]
pub struct CodexHomeArgs {
    /// The Codex home on each host [default: $CODEX_HOME, or ~/.codex]
    #[arg(long, value_name = "DIR")]
    codex_home: Option<String>,
}

#[derive(clap::Args)]
pub struct ThreadMoveArgs {
    #[arg(value_name = "ID", value_parser = parse_thread_id)]
    thread_id: String,
    /// The host that gets the thread; local is this machine
    #[arg(long, value_name = "HOST")]
    to: String,
    /// Also send this local checkout as it is now, and go on in it [default: go on in the host's workspace]
    #[arg(long, value_name = "DIR")]
    from: Option<PathBuf>,
    /// Replace a copy there that has gone on separately, and keep a backup
    #[arg(long)]
    replace: bool,
}

impl ThreadsCommand {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        match self {
            Self::Locate { thread, home } | Self::Inspect { thread, home } => {
                let action = format!("look for {thread}");
                let call = ThreadLookup { thread, codex_home: home.codex_home };
                let inspect =
                    async |fleet: Fleet, hosts: &[_]| Ok(fleet.inspect_thread(hosts, call).await);
                let show = ResultPresentation::each_result(describe_file);
                context.run_on_hosts(&action, show, inspect).await
            }
            Self::InstallRollout { file, home, replace } => {
                let path = std::path::absolute(&file).ok();
                let path = path.filter(|path| path.is_file() && path.to_str().is_some());
                let path = path.ok_or_else(|| usage_error(format!("{file:?} is not a file")))?;
                let install = async |fleet: Fleet, hosts: &[_]| {
                    Ok(fleet.install_rollout(hosts, path, home.codex_home, replace).await)
                };
                let show = ResultPresentation::each_result(|it: &InstalledThread| {
                    describe_placed(&it.installed, &it.notes)
                });
                context.run_on_hosts(&format!("install {}", file.display()), show, install).await
            }
            Self::Transplant { thread_id, from_codex_home, to_codex_home, replace } => {
                let action = format!("copy thread {thread_id} to {to_codex_home}");
                let call =
                    ThreadTransplantCall { thread_id, from_codex_home, to_codex_home, replace };
                let transplant = async |fleet: Fleet, hosts: &[_]| {
                    Ok(fleet.transplant_thread(hosts, call).await)
                };
                let show = ResultPresentation::each_result(|it: &TransplantedThread| {
                    describe_placed(&it.transplanted, &it.notes)
                });
                context.run_on_hosts(&action, show, transplant).await
            }
            Self::Move(args) => args.run(context).await,
        }
    }
}

impl ThreadMoveArgs {
    async fn run(self, context: &CommandContext) -> CommandResult {
        let selection = context.selection()?;
        let (destination, choice) = self.destination(&selection)?;
        let sources = sources(&selection, &destination)?;
        if context.global.dry_run {
            let code = self.from.map(|folder| format!(", with the code in {}", folder.display()));
            let action = format!("get thread {}{}", self.thread_id, code.unwrap_or_default());
            return context.dry_run_on_hosts(&[destination], &action).await;
        }
        let code = match &self.from {
            Some(folder) => Some(snapshot_folder(folder).await?),
            None => None,
        };
        let inventory = selection.inventory.iter().map(|path| path.display().to_string());
        let hosts = inventory.flat_map(|path| ["-i".to_owned(), path]).chain(choice).collect();
        let there = HintContext { hosts, job: None };
        let _ = context.job_hint_context.set(there.clone());
        let is_local = destination.route == HostRoute::Local;
        let show = ResultPresentation::each_result(move |it| describe_move(it, is_local, &there));
        let request = ThreadMove { thread_id: self.thread_id, code, replace: self.replace };
        let work = async |fleet: Fleet| fleet.move_thread(&sources, &destination, request).await;
        context.run_and_print(show, work).await
    }

    /// The host, and the arguments that choose it. Without an inventory, `--to` is an SSH destination.
    fn destination(&self, selection: &HostSelection) -> CommandResult<(Host, [String; 2])> {
        let mut chosen = by_pattern(selection, &self.to);
        let has_inventory = chosen.inventory_path().is_some_and(|path| path.exists());
        let mut option = "-H";
        if selection.ssh.contains(&self.to) || (!has_inventory && self.to != "local") {
            chosen = HostSelection { pattern: None, ssh: vec![self.to.clone()], ..chosen };
            chosen.inventory = None;
            option = "--ssh";
        }
        let Ok([host]) = <[Host; 1]>::try_from(chosen.hosts()?) else {
            return Err(usage_error(format!("--to {} names more than one host", self.to)));
        };
        let choice = [option.to_owned(), host.name.to_string()];
        Ok((host, choice))
    }
}

fn by_pattern(selection: &HostSelection, pattern: &str) -> HostSelection {
    HostSelection { pattern: Some(pattern.to_owned()), ssh: Vec::new(), ..selection.clone() }
}

/// Where to look for the thread: on the hosts of `-H` and `--ssh`. Without those, on this machine and
/// the hosts of `-i`; and for a move to this machine, on those of the default inventory.
fn sources(selection: &HostSelection, destination: &Host) -> CommandResult<Vec<Host>> {
    let is_named = selection.pattern.is_some() || !selection.ssh.is_empty();
    let whole = by_pattern(selection, "all");
    let is_taken_back = destination.route == HostRoute::Local
        && whole.inventory_path().is_some_and(|path| path.exists());
    let mut hosts = if is_taken_back && !is_named { whole.hosts()? } else { selection.hosts()? };
    hosts.retain(|host| host.name != destination.name);
    let has_local = hosts.iter().chain([destination]).any(|host| host.route == HostRoute::Local);
    if !has_local && (!is_named || hosts.is_empty()) {
        hosts.splice(..0, by_pattern(selection, "local").hosts()?);
    }
    if hosts.is_empty() {
        return Err(usage_error("the thread would move from this machine to itself")
            .hint("-H or --ssh names the host that has the thread"));
    }
    Ok(hosts)
}

fn describe_file(file: &RolloutFile) -> EntryText {
    let rows = [
        ("thread", file.thread_id.clone()),
        ("file", file.path.display().to_string()),
        ("size", format_bytes(file.bytes)),
        ("sha256", file.sha256.clone()),
        ("began in", file.cwd.clone().unwrap_or_else(|| "-".to_owned())),
    ];
    EntryText::stdout(rows.map(|(label, value)| format!("{label:8}  {value}")).join("\n"))
}

fn describe_placed(placed: &PlacedRollout, notes: &ThreadInstallNotes) -> EntryText {
    let verb = if placed.unchanged { "already has" } else { "installed" };
    let mut stdout = format!("{verb} {} ({})", placed.path.display(), format_bytes(placed.bytes));
    if !notes.ancestors.is_empty() {
        stdout +=
            &format!(", with {} of earlier history", pluralize(notes.ancestors.len(), "file"));
    }
    let backups = notes.ancestors.iter().chain([placed]).flat_map(|file| &file.backup_path);
    stdout.extend(backups.map(|path| format!("\nthe earlier copy is {}", path.display())));
    EntryText { stdout, stderr: warning_lines(&notes.warnings) }
}

fn describe_move(moved: &MovedThread, is_local: bool, there: &HintContext) -> EntryText {
    let MovedThread { thread_id: id, from, cwd, .. } = moved;
    let mut text = describe_placed(&moved.installed, &moved.notes);
    text.stdout += &format!("\nthe thread came from {from}, and goes on in {cwd}");
    text.stderr += &if is_local {
        format!("Go on with `cd {} && codex resume {id}`.", quote(cwd))
    } else {
        let turn = there.on_hosts(&format!("turn run --thread-id {id} --wait PROMPT"));
        let back = there.on_hosts(&format!("threads move {id} --to {}", quote(from.as_str())));
        format!(
            "Go on with {turn}.\nThen `codex-fleet job apply last` brings that turn's changes here.\n\
             Take the thread back with {back}."
        )
    };
    text
}
