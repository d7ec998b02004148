//! `workspace.initActions`: adds the files that a workspace needs to run in Actions.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::Serialize;

use super::RUNTIME;
use crate::protocol::Fault;
use crate::protocol::tasks::{InitActionsParams, WorkspaceCall};
use crate::toybox::ToyboxServer;
use crate::toybox::workspace_files::{file_stamp, invalid_file, none_if_missing, read_user_text};
use crate::toybox::workspace_root::{TASK_FILE, WorkspaceRoot};

const CODEX_CONFIG: &str =
    "# Codex's settings for runs in Actions, where this folder is CODEX_HOME.\n";

/// The lines for `.gitignore`, beside those of [`RUNTIME`], each without its `.codex/`.
const IGNORED: [&str; 5] =
    ["workspace/local/", "**/*.sqlite", "**/*.sqlite3", "**/*.db", "**/*.sqlite-*"];

/// A job commits its threads, so this line of `.gitignore` is removed.
const NO_LONGER_IGNORED: &str = ".codex/sessions/";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct InitializedWorkspace {
    workspace_root: PathBuf,
    files: Vec<PlannedFile>,
}

#[serde_with::skip_serializing_none]
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PlannedFile {
    path: PathBuf,
    action: FileAction,
    backup_path: Option<PathBuf>,
    #[serde(skip)]
    text: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum FileAction {
    Created,
    Updated,
    Unchanged,
}

impl ToyboxServer {
    /// Every file is read before any is written. `overwrite` replaces only the workflows.
    pub fn init_actions(
        &self,
        call: WorkspaceCall<InitActionsParams>,
    ) -> Result<InitializedWorkspace, Fault> {
        let root = WorkspaceRoot::of_call(&self.config, &call)?;
        let root = root.path();
        let InitActionsParams { github, forgejo, overwrite } = call.params;
        let name = toml::Value::from(&*root.file_name().unwrap_or_default().to_string_lossy());
        let mut files = vec![
            PlannedFile::if_missing(
                root.join(TASK_FILE),
                &format!("[workspace]\nname = {name}\n"),
            )?,
            PlannedFile::if_missing(root.join(".codex/config.toml"), CODEX_CONFIG)?,
        ];
        let forges = [(".forgejo", forgejo), (".github", github || !forgejo)];
        for (folder, _) in forges.iter().filter(|(_, is_wanted)| *is_wanted) {
            let path = root.join(folder).join("workflows/codex-toys-actions.yml");
            let mut file = PlannedFile::if_missing(path, include_str!("workflow.yml"))?;
            let is_replaced = overwrite && file.action == FileAction::Unchanged;
            if is_replaced && read_user_text(&file.path)? != file.text {
                let ending = format!("backup-{}", file_stamp(Timestamp::now()));
                file.backup_path = Some(file.path.with_added_extension(ending));
                file.action = FileAction::Updated;
            }
            files.push(file);
        }
        files.push(PlannedFile::gitignore(root)?);
        for file in &files {
            file.write().map_err(|error| Fault::storage(&file.path, error))?;
        }
        Ok(InitializedWorkspace { workspace_root: root.to_owned(), files })
    }
}

impl PlannedFile {
    fn if_missing(path: PathBuf, text: &str) -> Result<Self, Fault> {
        let action = match none_if_missing(&path, path.symlink_metadata())? {
            None => FileAction::Created,
            Some(_) => FileAction::Unchanged,
        };
        Ok(Self { path, action, backup_path: None, text: text.to_owned() })
    }

    fn gitignore(root: &Path) -> Result<Self, Fault> {
        let mut file = Self::if_missing(root.join(".gitignore"), "")?;
        let old = none_if_missing(&file.path, fs::read(&file.path))?.unwrap_or_default();
        let old = String::from_utf8(old).map_err(|_| {
            invalid_file(&file.path, "it is not UTF-8 text, which git needs; save it as that")
        })?;
        file.text = with_our_lines(&old);
        if file.action == FileAction::Unchanged && file.text != old {
            file.action = FileAction::Updated;
        }
        Ok(file)
    }

    fn write(&self) -> io::Result<()> {
        match self.action {
            FileAction::Unchanged => Ok(()),
            FileAction::Created => {
                fs::create_dir_all(self.path.parent().expect("the file is in the workspace"))?;
                let written = File::create_new(&self.path)?.write_all(self.text.as_bytes());
                written.inspect_err(|_| drop(fs::remove_file(&self.path)))
            }
            FileAction::Updated => {
                self.backup_path.as_ref().map(|backup| fs::copy(&self.path, backup)).transpose()?;
                crate::atomic::replace(&self.path, self.text.as_bytes())
            }
        }
    }
}

/// Adds the lines that a `.gitignore` lacks, and keeps its blank lines and its line ends.
fn with_our_lines(old: &str) -> String {
    let is = |line: &str, wanted: &str| line.trim_start_matches('\u{feff}').trim_end() == wanted;
    let line_end = if old.contains("\r\n") { "\r\n" } else { "\n" };
    let mut text: String =
        old.split_inclusive('\n').filter(|line| !is(line, NO_LONGER_IGNORED)).collect();
    for wanted in RUNTIME.iter().chain(&IGNORED).map(|name| format!(".codex/{name}")) {
        if !old.lines().any(|line| is(line, &wanted)) {
            let gap = if text.is_empty() || text.ends_with('\n') { "" } else { line_end };
            text += &format!("{gap}{wanted}{line_end}");
        }
    }
    text
}
