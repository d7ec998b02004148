//! Keeps Codex's database in step with files that were put into its home. Codex fills the database
//! from a file when it resumes the thread, and assumes that the file only ever grows.

use std::fs;
use std::path::{Path, PathBuf};

use super::rollout::{Rollout, may_be_sub_agent};
use super::store::RolloutStore;
use crate::codex;
use crate::protocol::{Fault, LaunchSettings};
use crate::session::{HostConnection, LaunchFolder, RpcSession};
use crate::toybox::ToyboxConfig;
use crate::toybox::file_batch::backup_beside;

/// How to start the Codex of one home.
pub(super) struct HomeCodex(LaunchSettings);

/// Each is a file, and a second name for it. Dropping this puts back the files that have gone.
struct HeldFiles(Vec<(PathBuf, PathBuf)>);

impl HomeCodex {
    pub fn own(config: &ToyboxConfig) -> Self {
        Self(config.launch.clone())
    }

    /// `None` for another home that has no such database, since Codex would fill it with its files.
    pub fn of(config: &ToyboxConfig, home: &Path) -> Option<Self> {
        let mut codex = Self::own(config);
        if home.canonicalize().ok() == config.codex_home_or(None).canonicalize().ok() {
            return Some(codex);
        }
        let variables = ["CODEX_HOME", "CODEX_SQLITE_HOME"];
        codex.0.env.extend(variables.map(|name| (name.into(), home.to_string_lossy().into())));
        let mut names = home.read_dir().ok()?.flatten().map(|entry| entry.file_name());
        names.any(|name| name.to_string_lossy().starts_with("thread_history_")).then_some(codex)
    }

    /// Returns Codex's warnings.
    pub async fn reopen(&self, rollout: &Rollout, cwd: Option<&str>) -> Result<Vec<String>, Fault> {
        let id = &rollout.name.thread_id;
        let has_ancestors = rollout.meta.history_base.is_some();
        self.run(async |session| codex::reopen_thread(session, id, cwd, has_ancestors).await).await
    }

    /// Removes the thread from the database. The only call that does so also deletes the files of the
    /// thread and of its sub-agents, so those are held meanwhile.
    pub async fn forget(&self, store: &RolloutStore, thread_id: &str) -> Result<(), Fault> {
        let mut held = HeldFiles(Vec::new());
        for (name, path) in &store.files {
            if name.thread_id == thread_id
                || (*name.thread_id > *thread_id && may_be_sub_agent(path))
            {
                let second_name = backup_beside(path);
                fs::hard_link(path, &second_name).map_err(|error| Fault::storage(path, error))?;
                held.0.push((path.clone(), second_name));
            }
        }
        let deleted = self.run(async |session| codex::delete_thread(session, thread_id).await);
        deleted.await.map_err(|fault| {
            let message = format!("Codex will not let its copy be replaced: {}", fault.message);
            Fault { message, ..fault }
        })
    }

    /// Codex has exited when this returns, so it holds no thread's lock.
    async fn run<T>(
        &self,
        work: impl AsyncFnOnce(&RpcSession) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let connection = HostConnection::on_this_machine(self.0.clone());
        let session = connection.open_session(&LaunchFolder::Workspace).await?;
        let result = work(&session).await;
        session.close();
        connection.wait_for_exits().await;
        result
    }
}

impl Drop for HeldFiles {
    fn drop(&mut self) {
        for (path, second_name) in &self.0 {
            // After a failure, the second name stays as a backup.
            let _ = match path.exists() {
                true => fs::remove_file(second_name),
                false => fs::rename(second_name, path),
            };
        }
    }
}
