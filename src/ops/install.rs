//! Puts this program on a host as its toybox, or takes it off.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use sha2::Digest;

use super::facts::{self, Detail, HostFacts};
use crate::protocol::{
    Code, Fault, INSTALL_PATH, Outcome, PROTOCOL, SuggestedCommand, ToyboxChoice, ToyboxKind, hint,
};
use crate::session::{Folder, Script, Site, minify};
use crate::text::{count, quote_all};

/// The exit statuses of `install.sh` that have a meaning.
const DOES_NOT_RUN: i32 = 3;
const OTHER_PROTOCOL: i32 = 4;

const BINARY_LIMIT: u64 = 256 << 20;

/// A build of this program.
pub struct Binary {
    path: PathBuf,
    bytes: Bytes,
    sha256: String,
    /// Its Rust target, less the C library; `None` if its header does not say.
    platform: Option<Platform>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Platform {
    arch: &'static str,
    system: &'static str,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InstallResult {
    pub action: Action,
    pub path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sha256: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Installed,
    Updated,
    Current,
    Removed,
    Absent,
}

impl Binary {
    /// The builds to choose among, the preferred first: the one given, this program, and the
    /// `codex-fleet-<target>` files beside it.
    pub fn candidates(given: Option<&Path>, own: &Path) -> Result<Vec<Self>, Fault> {
        let folder = own.parent().and_then(|folder| folder.read_dir().ok());
        let is_build = |name: &str| {
            let target = name.strip_prefix("codex-fleet-").unwrap_or_default();
            !target.contains('.')
                && ["x86_64-", "aarch64-"].iter().any(|arch| target.starts_with(arch))
        };
        let files = folder
            .into_iter()
            .flatten()
            .flatten()
            .filter(|it| is_build(&it.file_name().to_string_lossy()));
        let mut beside: Vec<_> =
            files.map(|entry| entry.path()).filter(|path| path.is_file()).collect();
        beside.sort();
        let given = given.map(Self::read).transpose()?;
        let others: Vec<_> = [own.to_owned()]
            .iter()
            .chain(&beside)
            .map(|path| Self::read(path))
            .collect::<Result<_, _>>()?;
        // Where the one given applies, no other stands in for it.
        let is_other = |it: &Self| {
            given
                .as_ref()
                .is_none_or(|given| given.platform.is_some_and(|ours| Some(ours) != it.platform))
        };
        let others: Vec<_> = others.into_iter().filter(is_other).collect();
        Ok(given.into_iter().chain(others).collect())
    }

    fn read(path: &Path) -> Result<Self, Fault> {
        let mut bytes = Vec::new();
        let read =
            File::open(path).and_then(|it| it.take(BINARY_LIMIT + 1).read_to_end(&mut bytes));
        if read.map_err(|error| Fault::storage(path, error))? as u64 > BINARY_LIMIT {
            return Err(Fault::storage(path, format!("it is over {} MiB", BINARY_LIMIT >> 20)));
        }
        let sha256 = data_encoding::HEXLOWER.encode(&sha2::Sha256::digest(&bytes));
        Ok(Self {
            path: path.to_owned(),
            platform: Platform::of_header(&bytes),
            bytes: bytes.into(),
            sha256,
        })
    }
}

impl Platform {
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

pub async fn install(site: &Site, candidates: &[Binary]) -> Result<Outcome<InstallResult>, Fault> {
    let look = site
        .run(script(&["op_look"]))
        .await?
        .checked(Code::CommandFailed, "cannot look at the host")?;
    let text = look.text();
    let (uname, installed) = (text.lines().next().unwrap_or_default(), text.lines().nth(1));
    let platform = Platform::of_uname(uname);
    let fitting: Vec<_> =
        candidates.iter().filter(|it| it.platform.is_none() || it.platform == platform).collect();
    if let Some(current) = fitting.iter().find(|it| Some(it.sha256.as_str()) == installed) {
        return Ok(done(Action::Current, Some(current)));
    }
    if installed.is_none() {
        spare_queue(site).await?;
    }

    let cure = match platform {
        Some(Platform { arch, system }) => format!(
            "put codex-fleet-{arch}-{system} from the release's archive beside this program; or run \
             `make dist` on such a host, and name the codex-fleet in its archive with --binary"
        ),
        None => "run `cargo build --release` on such a host, and name the result with --binary"
            .to_owned(),
    };
    let mut fault =
        Fault::new(Code::Unsupported, format!("no build of codex-fleet for {uname} is at hand"))
            .hint(cure.as_str());
    for binary in fitting {
        let put =
            script(&["op_put", &binary.sha256, &PROTOCOL.to_string()]).input(binary.bytes.clone());
        let output = site.run(put).await?;
        let path = binary.path.display();
        fault = match output.code {
            DOES_NOT_RUN => {
                let fault = output
                    .checked(Code::StartFailed, &format!("{path} does not run on {uname}"))
                    .err();
                fault.expect("its status is not 0").hint(cure.as_str())
            }
            OTHER_PROTOCOL => {
                let about = output.text();
                let (protocol, version) = about.trim().split_once(' ').unwrap_or(("?", "?"));
                Fault::protocol_mismatch(&format!("{path} is"), version, protocol)
                    .hint("use a build of this same release")
            }
            _ => {
                output.checked(Code::Storage, &format!("cannot write ~/{INSTALL_PATH}"))?;
                return Ok(done(
                    if installed.is_some() { Action::Updated } else { Action::Installed },
                    Some(binary),
                ));
            }
        };
    }
    Err(fault)
}

/// The records of finished turns stay, for a later `install` to find.
pub async fn uninstall(site: &Site) -> Result<Outcome<InstallResult>, Fault> {
    let output =
        site.run(script(&["op_remove"])).await?.checked(Code::CommandFailed, "cannot uninstall")?;
    let counts: Vec<usize> = output.text().split_whitespace().flat_map(str::parse).collect();
    let (needers, lister) = match counts[..] {
        [] => return Ok(done(Action::Absent, None)),
        [0] | [0, 0] => return Ok(done(Action::Removed, None)),
        [0, waiting, ..] => (count(waiting, "pending intent"), SuggestedCommand::DeferredList),
        [live, ..] => (count(live, "live turn"), SuggestedCommand::JobList),
    };
    let message = format!("not removed: it is still needed by {needers}");
    let hint = hint!["wait for them, or cancel them; ", lister, " on these hosts shows them"];
    Err(Fault::new(Code::BadRequest, message).hint(hint))
}

/// Once installed, the built-in toybox would be chosen over a codex-toys whose queue it cannot read.
async fn spare_queue(site: &Site) -> Result<(), Fault> {
    if site.launch().toybox != ToyboxChoice::Auto {
        return Ok(());
    }
    match facts::gather(site, Detail::Readiness).await {
        Ok(HostFacts { workbench_file: Some(file), toybox, .. })
            if toybox != Some(ToyboxKind::Builtin) =>
        {
            let message = format!(
                "passed over: codex-toys has queue files that the built-in toybox does not read, \
                 such as {file}"
            );
            Err(Fault::new(Code::NotStarted, message).hint(
                "collect them first; then set `toybox = \"builtin\"` for the host, and install again",
            ))
        }
        Err(fault) if fault.code != Code::CwdMissing => Err(fault),
        _ => Ok(()),
    }
}

fn script(call: &[&str]) -> Script {
    let functions = minify(include_str!("install.sh"));
    Script::raw_shell(format!("program=\"$HOME/{INSTALL_PATH}\"\n{functions}{}", quote_all(call)))
        .in_folder(Folder::Any)
}

fn done(action: Action, binary: Option<&Binary>) -> Outcome<InstallResult> {
    Outcome::ok(InstallResult {
        action,
        path: format!("~/{INSTALL_PATH}"),
        sha256: binary.map(|it| it.sha256.clone()),
    })
}
