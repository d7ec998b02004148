//! `pack`: installs skills, plugins, hooks and automations in each workspace, and checks them.

use std::sync::Arc;

use super::output::{EntryText, ResultPresentation};
use super::{CommandContext, CommandResult};
use crate::fleet::packs::LocalPack;
use crate::fleet::{Fleet, FleetReport, ReportEntry, ReportSubject};
use crate::protocol::packs::{
    LockedItem, PackAddOptions, PackDiagnosis, PackInspection, PackListing, PackPlan,
    PackWorkspaceCall,
};
use crate::protocol::{Fault, FaultCode, Outcome};
use crate::text::{escape_controls, format_bytes, pluralize, truncate};

/// Install skills, plugins, hooks and automations in each workspace
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  codex-fleet -i fleet.toml pack add ./team-pack --apply")]
pub enum PackCommand {
    /// Check a pack on this machine, and list its items
    #[command(after_help = "Example:\n  codex-fleet pack inspect ./team-pack")]
    Inspect(PackSourceArgs),
    /// Show what a pack would change in each workspace; --apply installs it
    #[command(after_help = "Examples:
  codex-fleet -i fleet.toml pack add ./team-pack --apply
  codex-fleet -i fleet.toml pack add file:///srv/git/team-pack.git --ref v2 --include skill:review")]
    Add {
        #[command(flatten)]
        source: PackSourceArgs,
        /// Write the files
        #[arg(long)]
        apply: bool,
        /// Also replace items that were edited or came from elsewhere, and keep a backup
        #[arg(long)]
        overwrite: bool,
        /// Take only this item; repeatable
        #[arg(long, value_name = "[KIND:]NAME")]
        include: Vec<String>,
        /// Leave out this item; repeatable
        #[arg(long, value_name = "[KIND:]NAME")]
        exclude: Vec<String>,
        #[command(flatten)]
        workspace: PackWorkspaceArgs,
    },
    /// Find items that were edited or removed, and hosts that differ from the others
    #[command(after_help = "Example:\n  codex-fleet -i fleet.toml pack doctor")]
    Doctor(PackWorkspaceArgs),
    /// List the items that packs have installed
    #[command(after_help = "Example:\n  codex-fleet -i fleet.toml pack list")]
    List(PackWorkspaceArgs),
}

#[derive(clap::Args)]
pub struct PackSourceArgs {
    /// A folder on this machine, a git URL, or owner/name on GitHub
    source: String,
    /// The repository's branch, tag or commit
    #[arg(long = "ref", value_name = "REF")]
    reference: Option<String>,
}

#[derive(clap::Args)]
pub struct PackWorkspaceArgs {
    /// The workspace on each host [default: the nearest folder with .codex]
    #[arg(long, value_name = "DIR")]
    workspace_root: Option<String>,
}

impl PackCommand {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        match self {
            Self::Inspect(source) => {
                let pack = source.open(context).await?;
                let host = "local".parse().expect("the name is valid");
                let entry = ReportEntry {
                    subject: ReportSubject { host, task: None },
                    outcome: Outcome::ok(pack.contents.inspection.clone()),
                    duration_ms: None,
                };
                let report = FleetReport { job: None, entries: vec![Arc::new(entry)] };
                let show = ResultPresentation::each_result(describe_pack).without_summary();
                context.run_and_print(show, async |fleet| Ok(fleet.replay(report).await)).await
            }
            Self::Add { source, apply, overwrite, include, exclude, workspace } => {
                let PackWorkspaceArgs { workspace_root } = workspace;
                let options = PackAddOptions { workspace_root, apply, overwrite, include, exclude };
                let pack = Arc::new(source.open(context).await?);
                pack.check_choice(&options)?;
                let verb = if apply { "install" } else { "plan to install" };
                let action = format!("{verb} the pack {}", pack.contents.inspection.pack.name);
                let add = async |fleet: Fleet, hosts: &[_]| {
                    Ok(fleet.add_pack(hosts, pack, &options).await)
                };
                let show = ResultPresentation::each_result(describe_plan);
                context.run_on_hosts(&action, show, add).await
            }
            Self::Doctor(PackWorkspaceArgs { workspace_root }) => {
                let call = PackWorkspaceCall { workspace_root };
                let diagnose =
                    async |fleet: Fleet, hosts: &[_]| Ok(fleet.diagnose_packs(hosts, call).await);
                let show = ResultPresentation::each_result(describe_diagnosis);
                context.run_on_hosts("check the installed packs", show, diagnose).await
            }
            Self::List(PackWorkspaceArgs { workspace_root }) => {
                let call = PackWorkspaceCall { workspace_root };
                let list =
                    async |fleet: Fleet, hosts: &[_]| Ok(fleet.list_packs(hosts, call).await);
                let show = ResultPresentation::each_result(describe_listing);
                context.run_on_hosts("list the installed packs", show, list).await
            }
        }
    }
}

impl PackSourceArgs {
    async fn open(self, context: &CommandContext) -> CommandResult<LocalPack> {
        let patience = 4 * context.global.connect_timeout();
        let opening = LocalPack::open(&self.source, self.reference.as_deref(), patience);
        let opened = context.fleet().cancel.run_until_cancelled_owned(opening).await;
        opened.unwrap_or_else(|| Err(Fault::new(FaultCode::Canceled, "interrupted")))
    }
}

fn line(label: impl std::fmt::Display, text: impl AsRef<str>) -> String {
    format!("{label:10}  {}\n", escape_controls(text.as_ref()))
}

pub(super) fn warning_lines(warnings: &[String]) -> String {
    warnings.iter().map(|text| format!("warning: {text}\n")).collect()
}

fn short_hash(hash: &str) -> &str {
    truncate(hash.trim_start_matches("sha256:"), 8)
}

fn describe_pack(PackInspection { pack, items, warnings, .. }: &PackInspection) -> EntryText {
    let words = [Some(&pack.name), pack.version.as_ref()].into_iter().flatten();
    let mut stdout = line("pack", words.cloned().collect::<Vec<_>>().join(" "));
    stdout.extend(pack.description.iter().map(|text| line("", text)));
    for item in items {
        let size = format_bytes(item.bytes);
        stdout +=
            &line(item.kind, format!("{} ({}, {size})", item.name, item.source_relative_path));
    }
    EntryText { stdout, stderr: warning_lines(warnings) }
}

fn describe_plan(plan: &PackPlan) -> EntryText {
    let mut stdout = String::new();
    for planned in &plan.items {
        let reason = planned.reason.as_ref().map(|text| format!(" ({text})")).unwrap_or_default();
        stdout += &line(planned.action, format!("{}{reason}", planned.destination_relative_path));
    }
    let mut stderr = warning_lines(&plan.warnings);
    if plan.apply && plan.backup_root.is_some() {
        stderr += "what was replaced is in .codex/pack-backups";
    } else if !plan.apply && plan.conflicts().next().is_none() {
        stderr += "nothing was written; --apply does that";
    }
    EntryText { stdout, stderr }
}

fn describe_listing(listing: &PackListing) -> EntryText {
    let describe = |item: &LockedItem| {
        let LockedItem { name, source, content_hash, .. } = item;
        let reference = source.reference.as_ref().map(|it| format!("#{it}")).unwrap_or_default();
        line(
            item.kind,
            format!("{name}  {}  {}{reference}", short_hash(content_hash), source.input),
        )
    };
    match listing.items.is_empty() {
        true => EntryText::stderr("no pack is installed"),
        false => EntryText::stdout(listing.items.iter().map(describe).collect::<String>()),
    }
}

fn describe_diagnosis(found: &PackDiagnosis) -> EntryText {
    let mut text = line("installed", pluralize(found.installed_items, "item"));
    text.extend(found.missing_destinations.iter().map(|it| line("missing", &it.destination_path)));
    for changed in &found.changed_destinations {
        text += &line("changed", format!("{} ({})", changed.item.destination_path, changed.reason));
    }
    for drift in &found.drift {
        let [own, usual] = [&drift.content_hash, &drift.usual_hash].map(|hash| {
            hash.as_deref()
                .map_or("absent".to_owned(), |hash| format!("version {}", short_hash(hash)))
        });
        let hosts = pluralize(drift.usual_hosts, "host");
        let item = format!("{}:{}", drift.kind, drift.name);
        text += &line("drift", format!("{item} is {own} here, and {usual} on {hosts}"));
    }
    let errors = found.errors.iter().chain(&found.marketplace.error).chain(&found.hooks.error);
    text.extend(errors.map(|error| line("error", error)));
    EntryText::stdout(text)
}
