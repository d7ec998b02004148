//! The paths that a call names: a user's, and the folder in which the controller has left files for it.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::ToyboxConfig;
use super::workspace_files::resolve_path;
use crate::protocol::{Fault, FaultCode, INCOMING_FOLDER};

/// After this long, a folder's call will never come.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 60 * 60);

/// Dropping it removes the folder.
pub(super) struct IncomingFolder(pub PathBuf);

impl ToyboxConfig {
    pub(super) fn incoming(&self, name: &str) -> Result<IncomingFolder, Fault> {
        if name.is_empty() || !name.chars().all(|letter| letter.is_ascii_alphanumeric()) {
            return Err(Fault::new(FaultCode::BadRequest, "`incoming` is not a folder's name"));
        }
        Ok(IncomingFolder(self.home.state(INCOMING_FOLDER).join(name)))
    }

    /// A path that starts at the workspace or at `~`, and need not exist.
    pub(super) fn user_path(&self, path: &str) -> PathBuf {
        match path.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/')) {
            Some(rest) => resolve_path(&self.home.0, rest.trim_start_matches('/')),
            None => resolve_path(Path::new(self.workspace()), path),
        }
    }

    pub(super) fn codex_home_or(&self, given: Option<&str>) -> PathBuf {
        self.user_path(given.unwrap_or(&self.codex_home().to_string_lossy()))
    }
}

impl Drop for IncomingFolder {
    fn drop(&mut self) {
        let is_abandoned = |entry: &fs::DirEntry| {
            let modified = entry.metadata().and_then(|metadata| metadata.modified());
            modified.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > ABANDONED_AFTER))
        };
        let others = self.0.with_file_name("").read_dir().into_iter().flatten().flatten();
        for folder in others.filter(is_abandoned).map(|entry| entry.path()).chain([self.0.clone()])
        {
            // What stays is removed by a later call.
            let _ = fs::remove_dir_all(folder);
        }
    }
}
