//! Sends files to a host. It takes two round trips after the shell has started, and one more each to
//! compare contents and to look at an [`UploadTarget::As`].

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::archive::UploadArchive;
use super::listing::{FileInfo, FileKind, FileListing, host_fingerprints, parse_listing};
use super::local_files::{LocalFiles, own_name};
use super::plan::{TransferPlan, TransferSummary};
use super::shell::{
    ShellText, TransferShell, checked, host_path_word, launch_folder, path_word, path_words,
};
use crate::protocol::Fault;
use crate::session::{HostConnection, ScriptOutput, TransferMeter};

/// The exit status of an upload that could not rename its files into place.
const NOT_MOVED: i32 = 10;

pub struct Upload<'a> {
    pub files: &'a LocalFiles,
    pub target: UploadTarget,
    /// Whether to compress the files, if the host has gzip.
    pub compresses: bool,
    pub meter: &'a TransferMeter,
}

/// A path on the host: absolute, under `~`, or relative to the workspace. Missing folders are made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum UploadTarget {
    /// The folder that gets the files, under their names.
    Inside(String),
    /// The path that the one file or folder gets. A file goes inside if that path is a folder.
    As(String),
}

pub enum CheckedUpload {
    Placed(TransferSummary),
    /// The check's exit status and output. Nothing was placed.
    Refused(Box<ScriptOutput>),
}

impl UploadTarget {
    /// Where `put SOURCES DESTINATION` copies to. Repeating the command gives the same result, which
    /// is not so for `cp -r`.
    pub fn for_put(sources: &[PathBuf], destination: &str) -> Self {
        let is_one_named = matches!(sources, [source] if own_name(source).is_some());
        let is_folder =
            destination == "~" || matches!(destination.rsplit('/').next(), Some("" | "." | ".."));
        match is_one_named && !is_folder {
            true => Self::As(destination.to_owned()),
            false => Self::Inside(destination.to_owned()),
        }
    }
}

impl Upload<'_> {
    pub async fn send(&self, connection: &HostConnection) -> Result<TransferSummary, Fault> {
        match self.send_checked(connection, ":").await? {
            CheckedUpload::Placed(summary) => Ok(summary),
            CheckedUpload::Refused(output) => Err(checked(*output).err().expect("it has failed")),
        }
    }

    /// Runs the shell text `check` once the files that differ have come, and before they are put in
    /// place. It finds them in the folder `$new`, and refuses them by exiting with a status from 3 to 9.
    pub async fn send_checked(
        &self,
        connection: &HostConnection,
        check: &str,
    ) -> Result<CheckedUpload, Fault> {
        let (mut summary, mut output) = self.try_to_send(connection, check).await?;
        if output.code == NOT_MOVED {
            // A host that shares this disk may have just made a folder that was to be new.
            (summary, output) = self.try_to_send(connection, check).await?;
        }
        match output.code {
            3..=9 => Ok(CheckedUpload::Refused(output.into())),
            _ => checked(output).map(|_| CheckedUpload::Placed(summary)),
        }
    }

    async fn try_to_send(
        &self,
        connection: &HostConnection,
        check: &str,
    ) -> Result<(TransferSummary, ScriptOutput), Fault> {
        let (UploadTarget::Inside(path) | UploadTarget::As(path)) = &self.target;
        let mut shell = TransferShell::start(connection, launch_folder(path));
        let mut step = ShellText::default();
        let (files, name) = match self.target {
            UploadTarget::Inside(_) => {
                step.line(format!("make_and_enter {}", host_path_word(path)));
                (self.files.clone(), PathBuf::new())
            }
            UploadTarget::As(_) => {
                let mut locate = ShellText::default();
                locate.line(format!("enter_nearest {}", host_path_word(path))).end_record();
                shell.send(locate).await;
                renamed(self.files, Path::new(OsStr::from_bytes(&shell.record().await?)))
            }
        };

        let mut source = files.listing();
        let folders_above = add_folders_above(&mut source);
        step.line("printf %s \"$PWD\"").end_record().line("! has gzip || echo gzip").end_record();
        step.batched("describe", &path_words(source.keys()), b"").end_record();
        shell.send(step).await;
        let folder = PathBuf::from(OsStr::from_bytes(&shell.record().await?));
        let has_gzip = !shell.record().await?.is_empty();
        let destination = parse_listing(&shell.record().await?)?;
        for folder in folders_above {
            // A folder that was not added keeps its mode.
            let existing = destination.get(&folder).filter(|info| info.kind == FileKind::Folder);
            source.extend(existing.map(|info| (folder, *info)));
        }

        let comparable = files.comparable_with(&destination);
        let entries = comparable.entries.iter().map(|(name, file)| (&**name, file.info.kind));
        let fingerprints = host_fingerprints(&mut shell, entries.collect());
        let (_, equal) = comparable.find_equal(fingerprints).await?;
        let plan = TransferPlan::new(&source, &destination, &equal)?;
        let path = folder.join(name).components().as_path().display().to_string();
        let summary = TransferSummary { path, ..plan.summary.clone() };
        if !plan.is_empty() {
            self.meter.expect(summary.bytes);
            let archive = UploadArchive {
                files,
                steps: placing_steps(&plan, check).0,
                staged: plan.staged,
                is_compressed: self.compresses && has_gzip,
                meter: self.meter.clone(),
            };
            let input = shell.take_input();
            tokio::task::spawn_blocking(move || archive.send(&input));
        }
        Ok((summary, shell.finish().await?))
    }
}

/// Gives the one file or folder of `files` the name `name`, and returns the name that it then has.
/// An empty name says that the target is a folder, which takes the file or the folder's contents.
fn renamed(files: &LocalFiles, name: &Path) -> (LocalFiles, PathBuf) {
    let name = match files.entries.first_key_value() {
        Some((own, top)) if top.info.kind != FileKind::Folder && name == Path::new("") => own,
        _ => name,
    };
    let rename = |path: &PathBuf| name.components().chain(path.components().skip(1)).collect();
    let entries = files.entries.iter().map(|(path, file)| (rename(path), file.clone()));
    let mut files = LocalFiles { entries: entries.collect() };
    files.entries.remove(Path::new(""));
    (files, name.to_owned())
}

/// Adds a private folder for each that lies above an entry and is not listed, and returns those.
fn add_folders_above(listing: &mut FileListing) -> Vec<PathBuf> {
    let mut added = Vec::new();
    for path in Vec::from_iter(listing.keys().cloned()) {
        for folder in path.ancestors().skip(1) {
            if folder == Path::new("") || listing.contains_key(folder) {
                break;
            }
            let info = FileInfo { kind: FileKind::Folder, mode: 0o700, size: 0 };
            listing.insert(folder.to_owned(), info);
            added.push(folder.to_owned());
        }
    }
    added
}

fn placing_steps(plan: &TransferPlan, check: &str) -> ShellText {
    const OR_EXIT: &[u8] = b"|| exit 1";
    let mut steps = ShellText::default();
    steps.line(format!("(trap - HUP PIPE TERM; unset IFS; {check}\n) </dev/null || exit"));
    steps.batched("chmod u+w", &path_words(&plan.unlocked), OR_EXIT);
    steps.batched("require_writable", &path_words(plan.moves.keys()), b"");
    for (folder, paths) in &plan.moves {
        let staged = paths.iter().map(|path| [&b"\"$new\"/"[..], &path_word(path)].concat());
        let into_folder = [path_word(folder), format!("|| exit {NOT_MOVED}").into()].join(&b' ');
        steps.batched("mv -f", &staged.collect::<Vec<_>>(), &into_folder);
    }
    for (mode, paths) in &plan.modes {
        steps.batched(&format!("chmod {mode:o}"), &path_words(paths), OR_EXIT);
    }
    steps
}
