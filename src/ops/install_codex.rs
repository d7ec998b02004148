//! `install --codex`: copies a package of Codex into a folder of our own on a host, beside the earlier
//! ones, and then makes it the one that the launch script puts on PATH.

use serde::Serialize;

use super::codex_package::CodexPackages;
use super::transfer::{Upload, UploadTarget};
use crate::protocol::{CODEX_PATH, Fault, FaultCode};
use crate::session::{HostConnection, LaunchFolder, ShellScript, TransferMeter, minify_shell};
use crate::text::quote;

/// The exit status of `op_switch_codex` for a Codex that cannot be started.
const DOES_NOT_RUN: i32 = 3;

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct InstalledCodex {
    pub version: String,
    /// The version that an earlier `install --codex` had left in use.
    pub previous_version: Option<String>,
    /// How many files were copied. With the same version as before, these were damaged or missing.
    pub copied: usize,
    /// The host's own Codex. It is untouched, and codex-fleet no longer runs it.
    pub hides: Option<String>,
    /// The host's `codex_command`, which codex-fleet runs in place of this Codex.
    pub overridden_by: Option<String>,
}

/// The shell text that defines the functions of `install_codex.sh`.
pub(super) fn functions() -> String {
    format!("versions=\"$HOME/{CODEX_PATH}\"\n{}", minify_shell(include_str!("install_codex.sh")))
}

/// `target` is the host's platform, as OpenAI's releases name it.
pub(super) async fn install(
    connection: &HostConnection,
    packages: &CodexPackages,
    target: &str,
    meter: &TransferMeter,
) -> Result<InstalledCodex, Fault> {
    meter.reset();
    let package = packages.for_target(target, meter).await?;
    meter.reset();
    let folder = UploadTarget::Inside(format!("~/{CODEX_PATH}"));
    let upload = Upload { files: &package.files, target: folder, compresses: true, meter };
    let copied = upload.send(connection).await?.copied;

    let version = package.version.clone();
    let switch = format!("{}op_switch_codex {}", functions(), quote(&version));
    let output =
        connection.run(ShellScript::raw_shell(switch).in_folder(LaunchFolder::Any)).await?;
    let output = match output.code {
        DOES_NOT_RUN => {
            output.checked(FaultCode::StartFailed, &format!("Codex {version} does not run"))
        }
        _ => output.checked(FaultCode::Storage, &format!("cannot write ~/{CODEX_PATH}")),
    }?;
    let text = output.text();
    let line = |number| text.lines().nth(number).filter(|line| !line.is_empty()).map(str::to_owned);
    let overridden_by = connection.launch().codex_command.clone().filter(|name| name != "codex");
    let hides = line(1).filter(|_| overridden_by.is_none());
    Ok(InstalledCodex { version, previous_version: line(0), copied, hides, overridden_by })
}
