//! The options of `install --codex`, and the text for its result.

use std::path::PathBuf;

use super::output::EntryText;
use super::{CommandContext, CommandResult, environment, usage_error};
use crate::ops::codex_package::{CodexChoice, CodexPackages, RELEASES_URL, parse_version};
use crate::ops::install_codex::InstalledCodex;
use crate::text::{escape_controls, pluralize};

#[derive(clap::Args)]
pub struct InstallCodexArgs {
    /// Also install or upgrade Codex, in a folder of codex-fleet's own; the hosts need no internet
    #[arg(long)]
    codex: bool,
    /// The release of Codex, even where a host has a newer one [default: that of this machine's Codex, or else the latest]
    #[arg(long, value_name = "VERSION", requires = "codex", value_parser = parse_version)]
    codex_version: Option<String>,
    /// A codex-package-TARGET.tar.gz, or its unpacked folder, for the hosts of its platform
    #[arg(long, value_name = "FILE", requires = "codex", conflicts_with = "codex_version")]
    codex_package: Option<PathBuf>,
    /// Where this machine downloads Codex, for a mirror of GitHub's releases
    #[arg(long, value_name = "URL", env = "CODEX_FLEET_CODEX_RELEASES", default_value = RELEASES_URL)]
    codex_releases: String,
}

impl InstallCodexArgs {
    /// `None` without `--codex`.
    pub fn packages(self, context: &CommandContext) -> CommandResult<Option<CodexPackages>> {
        let choice = self.codex.then(|| CodexChoice {
            package: self.codex_package,
            version: self.codex_version,
            releases_url: self.codex_releases,
            search_path: std::env::var_os("PATH").unwrap_or_default(),
            cache_folder: environment::cache_folder(&context.home).join("codex"),
        });
        choice.map(CodexPackages::new).transpose().map_err(|fault| usage_error(fault.message))
    }
}

/// What `--dry-run` adds to its action.
pub(super) fn action(packages: Option<&CodexPackages>) -> String {
    match packages.map(CodexPackages::version) {
        None => String::new(),
        Some(None) => " and the latest Codex".to_owned(),
        Some(Some(version)) => format!(" and Codex {version}"),
    }
}

pub(super) fn add_to(text: &mut EntryText, codex: &InstalledCodex) {
    let InstalledCodex { version, previous_version, copied, passed_over, hides, overridden_by } =
        codex;
    text.stdout += &match (passed_over, previous_version) {
        (Some(older), _) => format!(
            "\nthe host uses its newer Codex {version} (--codex-version {older} installs the older one)"
        ),
        (_, None) => format!("\ninstalled Codex {version}"),
        (_, Some(old)) if old != version => format!("\nreplaced Codex {old} with {version}"),
        _ if *copied > 0 => {
            format!("\nreplaced {} of Codex {version}", pluralize(*copied, "file"))
        }
        _ => format!("\nCodex {version} is current already"),
    };
    if let Some(own) = hides {
        text.stdout +=
            &format!("; it is used in place of {}, which is untouched", escape_controls(own));
    }
    if let Some(command) = overridden_by {
        text.stderr +=
            &format!("warning: it is not used while the host's codex_command is {command}");
    }
}
