//! `install` and `uninstall`: copies the build that matches a host's platform there as its built-in
//! toybox, or removes it. Both return what was done.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use serde::Serialize;
use sha2::Digest;

use super::facts::{self, FactScope};
use crate::protocol::{
    Fault, FaultCode, INSTALL_PATH, Outcome, PROTOCOL, SuggestedCommand, ToyboxChoice, ToyboxKind,
    hint,
};
use crate::session::{HostConnection, LaunchFolder, ShellScript, minify_shell};
use crate::text::{pluralize, quote_all};

/// The exit statuses of `install.sh` that have a meaning.
const DOES_NOT_RUN: i32 = 3;
const OTHER_PROTOCOL: i32 = 4;

const MAX_BINARY_BYTES: u64 = 256 << 20;

/// A build of this program.
pub struct ProgramBuild {
    path: PathBuf,
    bytes: Bytes,
    sha256: String,
    /// `None` if the file's header is not one that we know.
    platform: Option<BuildPlatform>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct BuildPlatform {
    arch: &'static str,
    system: &'static str,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize)]
pub struct InstallResult {
    pub action: InstallAction,
    pub path: String,
    pub sha256: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum InstallAction {
    Installed,
    Updated,
    Current,
    Removed,
    Absent,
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
        let mut paths: Vec<_> =
            builds.map(|entry| entry.path()).filter(|path| path.is_file()).collect();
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
        let mut bytes = Vec::new();
        let read = File::open(path)
            .and_then(|file| file.take(MAX_BINARY_BYTES + 1).read_to_end(&mut bytes));
        if read.map_err(|error| Fault::storage(path, error))? as u64 > MAX_BINARY_BYTES {
            return Err(Fault::storage(path, format!("it is over {} MiB", MAX_BINARY_BYTES >> 20)));
        }
        let sha256 = data_encoding::HEXLOWER.encode(&sha2::Sha256::digest(&bytes));
        let platform = BuildPlatform::of_header(&bytes);
        Ok(Self { path: path.to_owned(), bytes: bytes.into(), sha256, platform })
    }
}

impl BuildPlatform {
    fn of_header(bytes: &[u8]) -> Option<Self> {
        let (arch, system) = match (bytes.get(..8)?, bytes.get(18..20)?) {
            ([0x7f, b'E', b'L', b'F', ..], [0x3e, 0]) => ("x86_64", "unknown-linux-gnu"),
            ([0x7f, b'E', b'L', b'F', ..], [0xb7, 0]) => ("aarch64", "unknown-linux-gnu"),
            ([0xcf, 0xfa, 0xed, 0xfe, 7, 0, 0, 1], _) => ("x86_64", "apple-darwin"),
            ([0xcf, 0xfa, 0xed, 0xfe, 12, 0, 0, 1], _) => ("aarch64", "apple-darwin"),
            _ => return None,
        };
        Some(Self { arch, system })
    }

    fn of_uname(uname: &str) -> Option<Self> {
        let (system, arch) = uname.split_once(' ')?;
        let system = match system {
            "Linux" => "unknown-linux-gnu",
            "Darwin" => "apple-darwin",
            _ => return None,
        };
        let arch = match arch {
            "x86_64" | "amd64" => "x86_64",
            "aarch64" | "arm64" => "aarch64",
            _ => return None,
        };
        Some(Self { arch, system })
    }
}

pub async fn install(
    connection: &HostConnection,
    candidates: &[ProgramBuild],
) -> Result<Outcome<InstallResult>, Fault> {
    let output = connection.run(script(&["op_inspect"])).await?;
    let output = output.checked(FaultCode::CommandFailed, "cannot inspect the host")?;
    let text = output.text();
    let uname = text.lines().next().unwrap_or_default();
    let installed_sha256 = text.lines().nth(1);
    let platform = BuildPlatform::of_uname(uname);
    let matching: Vec<_> = candidates
        .iter()
        .filter(|binary| binary.platform.is_none() || binary.platform == platform)
        .collect();
    if let Some(current) =
        matching.iter().find(|binary| Some(binary.sha256.as_str()) == installed_sha256)
    {
        return Ok(outcome(InstallAction::Current, Some(current)));
    }
    if installed_sha256.is_none() {
        refuse_to_hide_toys_queue(connection).await?;
    }

    let hint = match platform {
        Some(BuildPlatform { arch, system }) => format!(
            "put codex-fleet-{arch}-{system} from the release's archive beside this program; or run \
             `make dist` on such a host, and name the codex-fleet in its archive with --binary"
        ),
        None => "run `cargo build --release` on such a host, and name the result with --binary"
            .to_owned(),
    };
    let mut fault = Fault::new(
        FaultCode::Unsupported,
        format!("no build of codex-fleet for {uname} was found"),
    )
    .hint(hint.as_str());
    for binary in matching {
        let upload = script(&["op_install", &binary.sha256, &PROTOCOL.to_string()])
            .input(binary.bytes.clone());
        let output = connection.run(upload).await?;
        let path = binary.path.display();
        tracing::debug!(%path, uname, status = output.code, "tried to install a build");
        fault = match output.code {
            DOES_NOT_RUN => {
                let message = format!("{path} does not run on {uname}");
                let fault = output.checked(FaultCode::StartFailed, &message).err();
                fault.expect("its status is not 0").hint(hint.as_str())
            }
            OTHER_PROTOCOL => {
                let about = output.text();
                let (protocol, version) = about.trim().split_once(' ').unwrap_or(("?", "?"));
                Fault::protocol_mismatch(&format!("{path} is"), version, protocol)
                    .hint("use a build of this same release")
            }
            _ => {
                output.checked(FaultCode::Storage, &format!("cannot write ~/{INSTALL_PATH}"))?;
                let action =
                    installed_sha256.map_or(InstallAction::Installed, |_| InstallAction::Updated);
                return Ok(outcome(action, Some(binary)));
            }
        };
    }
    Err(fault)
}

/// Keeps the records of finished turns, so that they can be read after a later `install`.
pub async fn uninstall(connection: &HostConnection) -> Result<Outcome<InstallResult>, Fault> {
    let output = connection
        .run(script(&["op_remove"]))
        .await?
        .checked(FaultCode::CommandFailed, "cannot uninstall")?;
    let counts: Vec<usize> = output.text().split_whitespace().flat_map(str::parse).collect();
    let (users, list_command) = match counts[..] {
        [] => return Ok(outcome(InstallAction::Absent, None)),
        [0] | [0, 0] => return Ok(outcome(InstallAction::Removed, None)),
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

fn script(call: &[&str]) -> ShellScript {
    let functions = minify_shell(include_str!("install.sh"));
    ShellScript::raw_shell(format!(
        "program=\"$HOME/{INSTALL_PATH}\"\n{functions}{}",
        quote_all(call)
    ))
    .in_folder(LaunchFolder::Any)
}

fn outcome(action: InstallAction, binary: Option<&ProgramBuild>) -> Outcome<InstallResult> {
    let sha256 = binary.map(|binary| binary.sha256.clone());
    Outcome::ok(InstallResult { action, path: format!("~/{INSTALL_PATH}"), sha256 })
}
