//! `install --codex`: copies a package of Codex into a folder of our own on a host, beside the earlier
//! ones, and then makes it the one that the launch script puts on PATH.

use serde::Serialize;

use super::codex_package::{CodexPackages, parse_version};
use super::transfer::{Upload, UploadTarget};
use crate::protocol::{CODEX_PATH, Fault, FaultCode};
use crate::session::{
    HostConnection, LaunchFolder, ScriptOutput, ShellScript, TransferMeter, minify_shell,
};
use crate::text::quote_all;

/// The exit status of `op_switch_codex` for a Codex that cannot be started.
const DOES_NOT_RUN: i32 = 3;

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct InstalledCodex {
    /// The version that is now in use.
    pub version: String,
    /// The version that an earlier `install --codex` had left in use.
    pub previous_version: Option<String>,
    /// How many files were copied. With the same version as before, these were damaged or missing.
    pub copied: usize,
    /// The version that was not installed, because the host has a newer one.
    pub passed_over: Option<String>,
    /// The host's own Codex. It is untouched, and codex-fleet no longer runs it.
    pub hides: Option<String>,
    /// The host's `codex_command`, which codex-fleet runs in place of this Codex.
    pub overridden_by: Option<String>,
}

/// The shell text that defines the functions of `install_codex.sh`.
pub(super) fn functions() -> String {
    format!("versions=\"$HOME/{CODEX_PATH}\"\n{}", minify_shell(include_str!("install_codex.sh")))
}

/// `target` is the host's platform, as OpenAI's releases name it. Unless the user has chosen the
/// version, a host that has a newer Codex keeps it.
pub(super) async fn install(
    connection: &HostConnection,
    packages: &CodexPackages,
    target: &str,
    meter: &TransferMeter,
) -> Result<InstalledCodex, Fault> {
    meter.reset();
    let package = packages.for_target(target, meter).await?;
    let inspected = run(connection, &["op_inspect_codex"]).await?;
    let text = inspected.text();
    let line = |number| text.lines().nth(number).filter(|line| !line.is_empty());
    let own_version = line(2).and_then(|line| parse_version(line.rsplit(' ').next()?).ok());
    let overridden_by = connection.launch().codex_command.clone().filter(|name| name != "codex");
    let mut installed = InstalledCodex {
        version: package.version.clone(),
        previous_version: line(0).and_then(|version| parse_version(version).ok()),
        copied: 0,
        passed_over: None,
        hides: line(1).filter(|_| overridden_by.is_none()).map(str::to_owned),
        overridden_by,
    };

    // Of two equal versions, `max_by_key` takes the later, which is ours.
    let on_host = own_version.iter().chain(&installed.previous_version);
    if let Some(newest) = on_host.max_by_key(|version| release_order(version)).cloned()
        && release_order(&newest) > release_order(&package.version)
        && !packages.is_version_chosen
    {
        if installed.previous_version.as_ref() != Some(&newest) {
            run(connection, &["op_use_own_codex"]).await?;
            installed.hides = None;
        }
        let passed_over = Some(package.version.clone());
        return Ok(InstalledCodex { version: newest, passed_over, ..installed });
    }

    meter.reset();
    let folder = UploadTarget::Inside(format!("~/{CODEX_PATH}"));
    let upload = Upload { files: &package.files, target: folder, compresses: true, meter };
    installed.copied = upload.send(connection).await?.copied;
    run(connection, &["op_switch_codex", &package.version]).await?;
    Ok(installed)
}

/// Calls one function of `install_codex.sh`.
async fn run(connection: &HostConnection, call: &[&str]) -> Result<ScriptOutput, Fault> {
    let script = ShellScript::raw_shell(functions() + &quote_all(call));
    let output = connection.run(script.in_folder(LaunchFolder::Any)).await?;
    match output.code {
        DOES_NOT_RUN => output.checked(FaultCode::StartFailed, "the new Codex does not run"),
        _ => output.checked(FaultCode::Storage, &format!("cannot write ~/{CODEX_PATH}")),
    }
}

/// Sorts versions by their numbers, and a pre-release such as `1.0.0-alpha.1` before its release.
fn release_order(version: &str) -> (Vec<u64>, bool) {
    let numbers = version.split(['-', '+']).next().unwrap_or_default().split('.');
    (numbers.flat_map(str::parse).collect(), !version.contains('-'))
}
