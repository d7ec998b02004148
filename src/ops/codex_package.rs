//! Finds a package of Codex for a platform: the one that the user named, this machine's own, or else
//! OpenAI's release, which is downloaded once, checked against its published SHA-256, and cached.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;

use serde::Deserialize;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{Mutex, OnceCell};

use super::transfer::{LocalFiles, blocking, sha256_of};
use crate::protocol::{Fault, FaultCode};
use crate::session::TransferMeter;

pub const RELEASES_URL: &str = "https://github.com/openai/codex/releases";

const MANIFEST: &str = "codex-package.json";
const SUMS: &str = "codex-package_SHA256SUMS";

/// A package from PyPI lies among Python's files, which a host does not need.
const PARTS: [&str; 4] = [MANIFEST, "bin", "codex-path", "codex-resources"];

const DOWNLOAD_LIMIT: u64 = 2 << 30;

/// Where a package is looked for, from the folder of the real `codex` program. The last three are
/// the layouts of npm, whose `codex` is a launcher.
const OWN_PACKAGE_PATTERNS: [&str; 4] =
    ["..", "../vendor/*", "../node_modules/@openai/codex-*/vendor/*", "../../codex-*/vendor/*"];

pub struct CodexPackage {
    pub version: String,
    pub target: String,
    /// All of them lie in a folder that is named after the version.
    pub files: LocalFiles,
    _unpacked: Option<TempDir>,
}

/// What the user has said of the Codex to install.
pub struct CodexChoice {
    /// A package's archive or folder. On its platform, no other is used.
    pub package: Option<PathBuf>,
    /// If `None`, the version of the named package, or of this machine's Codex, or else the latest.
    pub version: Option<String>,
    pub releases_url: String,
    /// This machine's PATH, on which its `codex` is looked for.
    pub search_path: OsString,
    pub cache_folder: PathBuf,
}

type SharedPackage = Arc<OnceCell<Result<Arc<CodexPackage>, Fault>>>;

/// Gives all the hosts of a platform the same package.
pub struct CodexPackages {
    /// Whether the user named a version or a package, which may then replace a newer Codex.
    pub is_version_chosen: bool,
    choice: CodexChoice,
    at_hand: Vec<Arc<CodexPackage>>,
    downloads: Mutex<HashMap<String, SharedPackage>>,
}

#[derive(Deserialize)]
struct PackageManifest {
    version: String,
    target: String,
}

impl CodexPackage {
    fn read(folder: &Path) -> Result<Self, Fault> {
        let invalid =
            |why: String| Fault::storage(folder, format!("not a package of Codex: {why}"));
        let text = fs::read(folder.join(MANIFEST));
        let manifest = text.and_then(|text| Ok(serde_json::from_slice(&text)?));
        let PackageManifest { version, target } =
            manifest.map_err(|error| invalid(format!("{MANIFEST}: {error}")))?;
        let version = parse_version(&version).map_err(invalid)?;
        if !folder.join("bin/codex").is_file() {
            return Err(invalid("it has no bin/codex".to_owned()));
        }
        let mut files = LocalFiles::default();
        for part in PARTS.iter().filter(|part| folder.join(part).exists()) {
            files.add(&folder.join(part), &Path::new(&version).join(part))?;
        }
        Ok(Self { version, target, files, _unpacked: None })
    }

    /// `path` is a package's folder or its archive.
    fn open(path: &Path, cache_folder: &Path) -> Result<Self, Fault> {
        if path.is_dir() {
            return Self::read(path);
        }
        let unpacked = unpack(path, cache_folder)?;
        let package = Self::read(unpacked.path()).map_err(|fault| {
            let folder = unpacked.path().display().to_string();
            Fault { message: fault.message.replace(&folder, &path.display().to_string()), ..fault }
        })?;
        Ok(Self { _unpacked: Some(unpacked), ..package })
    }

    /// The package of the first `codex` on `search_path`, if it is part of one.
    fn find_own(search_path: &OsString) -> Option<Self> {
        let mut programs = std::env::split_paths(search_path).map(|folder| folder.join("codex"));
        let program = programs.find(|path| path.is_file())?.canonicalize().ok()?;
        let start = glob::Pattern::escape(program.parent()?.to_str()?);
        let found = OWN_PACKAGE_PATTERNS.map(|pattern| glob::glob(&format!("{start}/{pattern}")));
        found.into_iter().flatten().flatten().flatten().find_map(|folder| Self::read(&folder).ok())
    }
}

/// Takes `0.173.0`, also with a leading `v` or `rust-v`. The result is safe in a path and in a URL.
pub fn parse_version(text: &str) -> Result<String, String> {
    let version = text.trim_start_matches("rust-").trim_start_matches('v');
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || ".-+".contains(c);
    match version.starts_with(|c: char| c.is_ascii_digit()) && version.chars().all(is_allowed) {
        true => Ok(version.to_owned()),
        false => Err(format!("{text:?} is not a version such as 0.173.0")),
    }
}

impl CodexPackages {
    /// Fails if the named package cannot be read. Nothing is downloaded until a host needs it.
    pub fn new(mut choice: CodexChoice) -> Result<Self, Fault> {
        let open = |path| CodexPackage::open(path, &choice.cache_folder);
        let named = choice.package.as_deref().map(open).transpose()?;
        let is_version_chosen = named.is_some() || choice.version.is_some();
        let own = CodexPackage::find_own(&choice.search_path);
        let at_hand: Vec<_> = named.into_iter().chain(own).map(Arc::new).collect();
        choice.version = choice.version.or_else(|| Some(at_hand.first()?.version.clone()));
        Ok(Self { is_version_chosen, choice, at_hand, downloads: Mutex::default() })
    }

    /// `None` stands for the latest release.
    pub fn version(&self) -> Option<&str> {
        self.choice.version.as_deref()
    }

    /// `target` is a triple as OpenAI's releases have it. The first caller's meter shows a download.
    pub async fn for_target(
        &self,
        target: &str,
        meter: &TransferMeter,
    ) -> Result<Arc<CodexPackage>, Fault> {
        let fits = |package: &&Arc<CodexPackage>| {
            package.target == target && Some(&*package.version) == self.version()
        };
        if let Some(package) = self.at_hand.iter().find(fits) {
            return Ok(package.clone());
        }
        let shared = self.downloads.lock().await.entry(target.to_owned()).or_default().clone();
        let download = async || self.download(target, meter).await.map(Arc::new);
        shared.get_or_init(download).await.clone()
    }

    async fn download(&self, target: &str, meter: &TransferMeter) -> Result<CodexPackage, Fault> {
        let base = self.choice.releases_url.trim_end_matches('/');
        let release = match self.version() {
            Some(version) => format!("{base}/download/rust-v{version}"),
            None => format!("{base}/latest/download"),
        };
        let name = format!("codex-package-{target}.tar.gz");
        let cache = self.choice.cache_folder.join(target);
        let scratch = scratch_folder(&cache)?;
        let sums = scratch.path().join(SUMS);
        fetch(&format!("{release}/{SUMS}"), &sums, &TransferMeter::default()).await?;
        let sums = fs::read(&sums).map_err(|error| Fault::storage(&sums, error))?;
        let sha256 = find_sum(&String::from_utf8_lossy(&sums), &name)
            .ok_or_else(|| cannot_download(format!("{release}/{SUMS} does not list {name}")))?;

        let folder = cache.join(&sha256);
        if let Ok(package) = CodexPackage::read(&folder) {
            return Ok(package);
        }
        let url = format!("{release}/{name}");
        let archive = scratch.path().join(name);
        fetch(&url, &archive, meter).await?;
        blocking(move || {
            let actual = File::open(&archive).and_then(sha256_of);
            if actual.map_err(|error| Fault::storage(&archive, error))? != sha256 {
                return Err(cannot_download(format!("{url} does not have the SHA-256 in {SUMS}")));
            }
            let unpacked = unpack(&archive, &cache)?;
            // The cache keeps one release for each platform.
            for old in cache.read_dir().into_iter().flatten().flatten() {
                let is_whole = old.path() == folder && CodexPackage::read(&folder).is_ok();
                if !is_whole && !old.file_name().as_encoded_bytes().starts_with(b".") {
                    let _ = fs::remove_dir_all(old.path());
                }
            }
            // This fails if another command has just cached the same release.
            let _ = fs::rename(unpacked.path(), &folder);
            CodexPackage::read(&folder)
        })
        .await
    }
}

fn find_sum(sums: &str, name: &str) -> Option<String> {
    let mut lines = sums.lines().filter_map(|line| line.trim().split_once(' '));
    let (sum, _) = lines.find(|(_, file)| file.trim_start_matches([' ', '*']) == name)?;
    (sum.len() == 64 && sum.bytes().all(|byte| byte.is_ascii_hexdigit()))
        .then(|| sum.to_lowercase())
}

fn scratch_folder(parent: &Path) -> Result<TempDir, Fault> {
    let made = fs::create_dir_all(parent).and_then(|()| tempfile::tempdir_in(parent));
    made.map_err(|error| Fault::storage(parent, error))
}

fn unpack(archive: &Path, parent: &Path) -> Result<TempDir, Fault> {
    let file = File::open(archive).map_err(|error| Fault::storage(archive, error))?;
    let folder = scratch_folder(parent)?;
    let unpacked = tar::Archive::new(flate2::read::MultiGzDecoder::new(file)).unpack(folder.path());
    unpacked.map_err(|error| {
        let cause =
            std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
        Fault::storage(archive, format!("cannot unpack it as a .tar.gz: {cause}"))
    })?;
    Ok(folder)
}

/// Downloads with `curl`, which has the user's proxy and certificates.
async fn fetch(url: &str, path: &Path, meter: &TransferMeter) -> Result<(), Fault> {
    let copy = async {
        let mut curl = tokio::process::Command::new("curl");
        curl.args(["--fail", "--silent", "--show-error", "--location", "--globoff"]);
        curl.args(["--proto-redir", "=https", "--connect-timeout", "30", "--speed-time", "60"]);
        curl.args(["--url", url]).stdin(Stdio::null()).stdout(Stdio::piped());
        let spawned = curl.stderr(Stdio::piped()).kill_on_drop(true).spawn();
        let mut curl = spawned.map_err(|error| io::Error::other(format!("curl: {error}")))?;
        let mut body = curl.stdout.take().expect("stdout is piped").take(DOWNLOAD_LIMIT);
        let mut file = tokio::fs::File::create(path).await?;
        let mut buffer = vec![0; 64 << 10];
        while let length @ 1.. = body.read(&mut buffer).await? {
            file.write_all(&buffer[..length]).await?;
            meter.advance(length as u64);
        }
        drop(body);
        file.flush().await?;
        curl.wait_with_output().await
    };
    let failed = format!("cannot download {url}");
    match copy.await {
        Ok(curl) if curl.status.success() => Ok(()),
        Ok(curl) => Err(cannot_download(failed).quoting(&String::from_utf8_lossy(&curl.stderr))),
        Err(error) => Err(cannot_download(format!("{failed}: {error}"))),
    }
}

fn cannot_download(message: String) -> Fault {
    Fault::new(FaultCode::TransferFailed, message).hint(
        "--codex-version chooses another release, --codex-releases a mirror, and --codex-package \
         an archive that you have",
    )
}
