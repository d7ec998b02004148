//! `install` and `uninstall`: copies the build for a host's platform to it, or removes it.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::codex_package::CodexPackages;
use super::facts::{self, FactScope};
use super::install_codex::{self, InstalledCodex};
use super::service::{ServiceKind, add_service, remove_service};
use super::transfer::{CheckedUpload, LocalFiles, Upload, UploadTarget, sha256_of};
use crate::protocol::runner::drop_spares_command;
use crate::protocol::{
    CODEX_PATH, Fault, FaultCode, INSTALL_PATH, Outcome, PROTOCOL, SuggestedCommand, ToyboxChoice,
    ToyboxKind, hint,
};
use crate::session::{HostConnection, LaunchFolder, ShellScript, TransferMeter, minify_shell};
use crate::text::{pluralize, quote_all};

/// The exit status of `op_check` for a build of another protocol.
const OTHER_PROTOCOL: i32 = 4;

const MAX_BINARY_BYTES: u64 = 256 << 20;

/// What `install` puts on every host.
pub struct InstallParts {
    /// The candidates for the toybox, in order of preference.
    pub builds: Vec<ProgramBuild>,
    pub codex: Option<CodexPackages>,
    pub has_service: bool,
}

pub struct ProgramBuild {
    path: PathBuf,
    files: LocalFiles,
    sha256: String,
    /// The target triple, or `None` if the file's header is not one that we know.
    platform: Option<&'static str>,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize)]
pub struct InstallResult {
    pub action: InstallAction,
    pub path: String,
    pub sha256: Option<String>,
    pub codex: Option<InstalledCodex>,
    pub service: Option<ServiceKind>,
    /// The folder of the Codex that `uninstall` has removed.
    #[serde(rename = "removedCodex")]
    pub removed_codex: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum UninstallScope {
    All,
    Codex,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum InstallAction {
    Installed,
    Updated,
    Current,
    Removed,
    Absent,
    /// Only Codex was installed or removed.
    Kept,
}

impl ProgramBuild {
    /// The builds that may be installed, in order of preference: `given` (from `--binary`), this
    /// program, and the `codex-fleet-<target>` files beside it.
    pub fn candidates(given: Option<&Path>, own: &Path) -> Result<Vec<Self>, Fault> {
        let is_build = |name: &str| {
            let target = name.strip_prefix("codex-fleet-").unwrap_or_default();
            !target.contains('.')
                && ["x86_64-", "aarch64-"].iter().any(|arch| target.starts_with(arch))
        };
        let entries = own.parent().into_iter().flat_map(Path::read_dir).flatten().flatten();
        let builds = entries.filter(|entry| is_build(&entry.file_name().to_string_lossy()));
        let mut paths: Vec<_> = builds.map(|entry| entry.path()).collect();
        paths.retain(|path| path.is_file());
        paths.sort();
        paths.insert(0, own.to_owned());

        let given = given.map(Self::read).transpose()?;
        let mut others =
            paths.iter().map(|path| Self::read(path)).collect::<Result<Vec<_>, _>>()?;
        // Never fall back to another build on a platform that the given one may be for.
        if let Some(given) = &given {
            others.retain(|other| given.platform.is_some() && given.platform != other.platform);
        }
        Ok(given.into_iter().chain(others).collect())
    }

    fn read(path: &Path) -> Result<Self, Fault> {
        let files = LocalFiles::program(path, install_location().1)?;
        if files.bytes() > MAX_BINARY_BYTES {
            return Err(Fault::storage(path, format!("it is over {} MiB", MAX_BINARY_BYTES >> 20)));
        } else if !path.is_file() {
            return Err(Fault::storage(path, "it is not a regular file"));
        }
        let mut header = Vec::new();
        let sha256 = File::open(path).and_then(|file| {
            (&file).take(20).read_to_end(&mut header)?;
            sha256_of(header.chain(file))
        });
        let sha256 = sha256.map_err(|error| Fault::storage(path, error))?;
        Ok(Self { path: path.to_owned(), files, sha256, platform: platform_of_header(&header) })
    }
}

/// The program's folder below the home, and its name.
fn install_location() -> (&'static str, &'static str) {
    INSTALL_PATH.rsplit_once('/').expect("the path has a folder")
}

fn platform_of_header(bytes: &[u8]) -> Option<&'static str> {
    match (bytes.get(..8)?, bytes.get(18..20)?) {
        ([0x7f, b'E', b'L', b'F', ..], [0x3e, 0]) => Some("x86_64-unknown-linux-gnu"),
        ([0x7f, b'E', b'L', b'F', ..], [0xb7, 0]) => Some("aarch64-unknown-linux-gnu"),
        ([0xcf, 0xfa, 0xed, 0xfe, 7, 0, 0, 1], _) => Some("x86_64-apple-darwin"),
        ([0xcf, 0xfa, 0xed, 0xfe, 12, 0, 0, 1], _) => Some("aarch64-apple-darwin"),
        _ => None,
    }
}

fn platform_of_uname(uname: &str) -> Option<&'static str> {
    match uname.split_once(' ')? {
        ("Linux", "x86_64" | "amd64") => Some("x86_64-unknown-linux-gnu"),
        ("Linux", "aarch64" | "arm64") => Some("aarch64-unknown-linux-gnu"),
        ("Darwin", "x86_64" | "amd64") => Some("x86_64-apple-darwin"),
        ("Darwin", "aarch64" | "arm64") => Some("aarch64-apple-darwin"),
        _ => None,
    }
}

/// Installs the toybox, and then the other parts that are asked for.
pub async fn install(
    connection: &HostConnection,
    parts: &InstallParts,
    meter: &TransferMeter,
) -> Result<Outcome<InstallResult>, Fault> {
    let output = connection.run(script(&["op_inspect"])).await?;
    let output = output.checked(FaultCode::CommandFailed, "cannot inspect the host")?;
    let text = output.text();
    let uname = text.lines().next().unwrap_or_default();
    let installed_sha256 = text.lines().nth(1);
    let toybox = install_toybox(connection, &parts.builds, uname, installed_sha256, meter).await;
    let has_no_build =
        |fault: &Fault| matches!(fault.code, FaultCode::Unsupported | FaultCode::StartFailed);
    let mut result = match &toybox {
        // Codex is of use by itself, since turns with `--wait` need no toybox.
        Err(fault) if parts.codex.is_some() && has_no_build(fault) => {
            result(InstallAction::Kept, None)
        }
        _ => toybox.clone()?,
    };
    let add_other_parts = async {
        if let Some(packages) = &parts.codex {
            let message = format!("Codex has no release for {uname}");
            let platform =
                platform_of_uname(uname).ok_or(Fault::new(FaultCode::Unsupported, message))?;
            // Codex's builds for Linux are static.
            let target = platform.replace("-gnu", "-musl");
            result.codex =
                Some(install_codex::install(connection, packages, &target, meter).await?);
        }
        toybox?;
        if parts.has_service {
            result.service = Some(add_service(connection).await?);
        }
        Ok(())
    };
    Ok(match add_other_parts.await {
        Ok(()) => Outcome::ok(result),
        Err(fault) => Outcome::failed(fault, result),
    })
}

async fn install_toybox(
    connection: &HostConnection,
    candidates: &[ProgramBuild],
    uname: &str,
    installed_sha256: Option<&str>,
    meter: &TransferMeter,
) -> Result<InstallResult, Fault> {
    let platform = platform_of_uname(uname);
    let may_run = |build: &&ProgramBuild| build.platform.is_none() || build.platform == platform;
    let matching = candidates.iter().filter(may_run);
    if let Some(current) = matching.clone().find(|build| Some(&*build.sha256) == installed_sha256) {
        return Ok(result(InstallAction::Current, Some(current)));
    }
    if installed_sha256.is_none() {
        refuse_to_hide_toys_queue(connection).await?;
    }

    let hint = match platform {
        Some(platform) => format!(
            "put codex-fleet-{platform} from the release's archive beside this program; or run \
             `make dist` on such a host, and name the codex-fleet in its archive with --binary"
        ),
        None => "run `cargo build --release` on such a host, and name the result with --binary"
            .to_owned(),
    };
    let message = format!("no build of codex-fleet for {uname} was found");
    let mut fault = Fault::new(FaultCode::Unsupported, message).hint(hint.as_str());
    for build in matching {
        meter.reset();
        let target = UploadTarget::Inside(format!("~/{}", install_location().0));
        let upload = Upload { files: &build.files, target, compresses: true, meter };
        let check = shell_text(&["op_check", &build.sha256, &PROTOCOL.to_string()]);
        let CheckedUpload::Refused(output) = upload.send_checked(connection, &check).await? else {
            let action =
                installed_sha256.map_or(InstallAction::Installed, |_| InstallAction::Updated);
            return Ok(result(action, Some(build)));
        };
        let path = build.path.display();
        tracing::debug!(%path, uname, status = output.code, "the host refused a build");
        fault = if output.code == OTHER_PROTOCOL {
            let about = output.text();
            let (protocol, version) = about.trim().split_once(' ').unwrap_or(("?", "?"));
            Fault::protocol_mismatch(&format!("{path} is"), version, protocol)
                .hint("use a build of this same release")
        } else {
            let message = format!("{path} does not run on {uname}");
            let fault = output.checked(FaultCode::StartFailed, &message).err();
            fault.expect("its status is not 0").hint(hint.as_str())
        };
    }
    Err(fault)
}

/// Keeps the records of finished turns, so that they can be read after a later `install`.
pub async fn uninstall(
    connection: &HostConnection,
    scope: UninstallScope,
) -> Result<Outcome<InstallResult>, Fault> {
    let output = connection.run(script(&["op_remove", &scope.to_string()])).await?;
    let output = output.checked(FaultCode::CommandFailed, "cannot uninstall")?;
    let text = output.text();
    let counts: Vec<usize> = text.split_whitespace().flat_map(str::parse).collect();
    let (users, list_command) = match counts[..] {
        [] | [0] | [0, 0] => {
            if scope == UninstallScope::All {
                remove_service(connection).await?;
            }
            let was_removed = |part| text.lines().any(|line| line == part);
            let action = match scope {
                UninstallScope::Codex => InstallAction::Kept,
                UninstallScope::All if was_removed("toybox") => InstallAction::Removed,
                UninstallScope::All => InstallAction::Absent,
            };
            let removed_codex = was_removed("codex").then(|| format!("~/{CODEX_PATH}"));
            return Ok(Outcome::ok(InstallResult { removed_codex, ..result(action, None) }));
        }
        [0, 0, schedules, ..] => (pluralize(schedules, "schedule"), SuggestedCommand::ScheduleList),
        [0, waiting, ..] => (pluralize(waiting, "pending intent"), SuggestedCommand::DeferredList),
        [live, ..] => (pluralize(live, "live turn"), SuggestedCommand::JobList),
    };
    let message = format!("not removed: it is still needed by {users}");
    let hint = hint!["wait for them, or cancel them; ", list_command, " on these hosts shows them"];
    Err(Fault::new(FaultCode::BadRequest, message).hint(hint))
}

/// Fails if the host has a codex-toys queue that the built-in toybox cannot read. With `toybox =
/// "auto"` the built-in one would be chosen after the install, and that queue would go unseen.
async fn refuse_to_hide_toys_queue(connection: &HostConnection) -> Result<(), Fault> {
    if connection.launch().toybox != ToyboxChoice::Auto {
        return Ok(());
    }
    match facts::gather(connection, FactScope::Readiness).await {
        Ok(facts) if facts.toybox != Some(ToyboxKind::Builtin) => {
            let Some(file) = facts.state_files.unread_by_builtin() else { return Ok(()) };
            let message = format!(
                "passed over: codex-toys has queue files that the built-in toybox does not read, \
                 such as {file}"
            );
            Err(Fault::new(FaultCode::NotStarted, message).hint(
                "collect them first; then set `toybox = \"builtin\"` for the host, and install again",
            ))
        }
        Err(fault) if fault.code != FaultCode::CwdMissing => Err(fault),
        _ => Ok(()),
    }
}

fn shell_text(call: &[&str]) -> String {
    let functions = install_codex::functions() + &minify_shell(include_str!("install.sh"));
    let drop_spares = format!("drop_spares() {{ {}; }}", drop_spares_command());
    format!("program=\"$HOME/{INSTALL_PATH}\"\n{drop_spares}\n{functions}{}", quote_all(call))
}

fn script(call: &[&str]) -> ShellScript {
    ShellScript::raw_shell(shell_text(call)).in_folder(LaunchFolder::Any)
}

fn result(action: InstallAction, build: Option<&ProgramBuild>) -> InstallResult {
    let sha256 = build.map(|build| build.sha256.clone());
    let path = format!("~/{INSTALL_PATH}");
    InstallResult { action, path, sha256, codex: None, service: None, removed_codex: None }
}
