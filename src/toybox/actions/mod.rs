//! A workspace that runs in GitHub's or Forgejo's Actions, with its `.codex` as Codex's home: the
//! login that a job gets, what it must remove, and the commit of what it keeps.

mod init;

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::{Map, Value};

use super::ToyboxServer;
use super::workspace_files::none_if_missing;
use super::workspace_root::WorkspaceRoot;
use crate::protocol::deferred::QueueMode;
use crate::protocol::tasks::{CleanupParams, StateCommit, WorkspaceCall};
use crate::protocol::{Fault, FaultCode};
use crate::session::{HostConnection, ShellScript, minify_shell};
use crate::text::quote_all;

/// What a job's Codex leaves in `.codex` that is secret or belongs to one machine.
const RUNTIME: [&str; 8] = [
    "auth.json",
    "install_id",
    "install-id",
    "installation_id",
    "shell_snapshots/",
    "shell-snapshots/",
    "tmp/",
    "temp/",
];

/// Codex's working files for its memories. Git would commit `memories` as a submodule.
const MEMORY_SCRATCH: [&str; 3] =
    ["memories/.git", "memories/phase2_workspace_diff.md", "phase2_workspace_diff.md"];

/// The folders in `.codex` that a job commits.
const KEPT: [&str; 3] = ["memories", "workspace/actions", "sessions"];

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PreparedLogin {
    codex_home: PathBuf,
    auth_path: PathBuf,
    /// The variable that held the login, or `none`.
    source: &'static str,
    wrote: bool,
}

#[serde_with::skip_serializing_none]
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CleanedHome {
    codex_home: PathBuf,
    removed: Vec<String>,
    actions_commit: Option<StateCommit>,
}

impl ToyboxServer {
    /// The login comes from this host's own variables, and so never crosses a connection.
    pub(super) fn prepare_login(&self, call: WorkspaceCall<()>) -> Result<PreparedLogin, Fault> {
        let codex_home = WorkspaceRoot::of_call(&self.config, &call)?.codex_folder();
        let auth_path = codex_home.join("auth.json");
        let sources = ["CODEX_AUTH_JSON_B64", "CODEX_AUTH_JSON", "OPENAI_API_KEY"].into_iter();
        let mut found = sources.filter_map(|name| Some((name, (self.config.variable)(name)?)));
        let Some((source, text)) = found.next() else {
            return Ok(PreparedLogin { codex_home, auth_path, source: "none", wrote: false });
        };
        let login = parse_login(source, &text).ok_or_else(|| {
            let encoding = if source.ends_with("B64") { ", in base64" } else { "" };
            let message = format!("{source} must hold the JSON object of an auth.json{encoding}");
            Fault::new(FaultCode::BadRequest, message)
        })?;
        // The rename replaces a link, which could lead to the account's own login.
        let write = || {
            fs::create_dir_all(&codex_home)?;
            let mut draft = tempfile::NamedTempFile::new_in(&codex_home)?;
            writeln!(draft, "{:#}", Value::from(login))?;
            draft.persist(&auth_path).map_err(io::Error::from)
        };
        write().map_err(|error| Fault::storage(&auth_path, error))?;
        Ok(PreparedLogin { codex_home, auth_path, source, wrote: true })
    }

    pub(super) async fn clean_up_home(
        &self,
        call: WorkspaceCall<CleanupParams>,
    ) -> Result<CleanedHome, Fault> {
        let root = WorkspaceRoot::of_call(&self.config, &call)?;
        let codex_home = root.codex_folder();
        let entries = none_if_missing(&codex_home, codex_home.read_dir())?;
        let names = entries.into_iter().flatten().flatten().map(|entry| entry.file_name());
        let mut removed: Vec<_> = names.filter_map(|name| name.into_string().ok()).collect();
        removed.retain(|name| is_codex_database(name));
        let fixed = RUNTIME.iter().chain(&MEMORY_SCRATCH).map(|name| name.trim_end_matches('/'));
        // The login goes first, so that a later failure cannot leave it behind.
        let mut removed = remove_all(&codex_home, fixed.chain(removed.iter().map(String::as_str)))?;
        removed.sort();
        let mut actions_commit = None;
        if call.params.commit {
            let (commit, fault) = commit_state(&root, "Update Codex workspace state").await;
            actions_commit = Some(fault.map_or(Ok(commit), Err)?);
        }
        Ok(CleanedHome { codex_home, removed, actions_commit })
    }
}

/// Commits the folders that a job keeps, if this is a job and the mode is `actions`.
pub(super) async fn commit_state(
    root: &WorkspaceRoot,
    message: &str,
) -> (StateCommit, Option<Fault>) {
    let paths = KEPT.map(|name| root.codex_folder().join(name)).into();
    let attempted = root.mode == QueueMode::Actions && root.config.is_in_actions();
    let commit = async {
        if !attempted {
            return Ok(None);
        }
        remove_all(&root.codex_folder(), MEMORY_SCRATCH)?;
        let words = [message.to_owned()].into_iter().chain(KEPT.map(|it| format!(".codex/{it}")));
        let script =
            format!("set -- {}\n{}", quote_all(words), minify_shell(include_str!("commit.sh")));
        let connection = HostConnection::on_this_machine(root.config.launch.clone());
        let output = connection.run(ShellScript::raw_shell(script)).await?;
        let output = output.checked(FaultCode::GitFailed, "cannot commit the workspace's state")?;
        Ok(Some(output.text().into_owned()).filter(|text| !text.is_empty()))
    };
    let (output, fault) = commit.await.map_or_else(|fault| (None, Some(fault)), |it| (it, None));
    (StateCommit { attempted, committed: output.is_some(), paths, output }, fault)
}

/// `None` if the text is not a login. No error may quote it.
fn parse_login(source: &str, text: &str) -> Option<Map<String, Value>> {
    let json = match source {
        "OPENAI_API_KEY" => return Some(Map::from_iter([(source.into(), text.trim().into())])),
        "CODEX_AUTH_JSON" => text.into(),
        _ => {
            let letters = text.replace(|letter: char| letter.is_whitespace() || letter == '=', "");
            data_encoding::BASE64_NOPAD.decode(letters.as_bytes()).ok()?
        }
    };
    serde_json::from_str(&crate::text::decode(&json).ok()?).ok()
}

/// Whether this is one of Codex's databases, such as `state_5.sqlite`, or a journal of one.
fn is_codex_database(name: &str) -> bool {
    let Some((stem, ending)) = name.split_once(".sqlite") else { return false };
    ["", "-wal", "-shm", "-journal"].contains(&ending)
        && stem.rsplit_once('_').is_some_and(|(_, version)| version.parse::<u32>().is_ok())
}

/// Removes files and folders, and returns the names of those that existed. No link is followed.
fn remove_all<'a>(
    codex_home: &Path,
    names: impl IntoIterator<Item = &'a str>,
) -> Result<Vec<String>, Fault> {
    let mut removed = Vec::new();
    for name in names {
        let path = codex_home.join(name);
        let is_behind_link = path.parent().is_some_and(|it| it != codex_home && it.is_symlink());
        let Some(metadata) = path.symlink_metadata().ok().filter(|_| !is_behind_link) else {
            continue;
        };
        let removal = if metadata.is_dir() { fs::remove_dir_all } else { fs::remove_file };
        removal(&path).map_err(|error| Fault::storage(&path, error))?;
        removed.push(name.to_owned());
    }
    Ok(removed)
}
