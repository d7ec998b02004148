//! The `threads.*` methods: find the files in which Codex stores a thread, and put them into a Codex
//! home so that Codex lists, shows and resumes the thread there.

mod index;
mod install;
mod rollout;
mod store;

use std::path::{Path, PathBuf};

use self::index::HomeCodex;
use self::install::{ExistingThread, StagedThread, stage_thread};
use self::rollout::Rollout;
use self::store::RolloutStore;
use super::file_batch::FileBatch;
use super::workspace_files::invalid_file;
use super::{ToyboxServer, on_disk};
use crate::protocol::Fault;
use crate::protocol::threads::{
    InstalledThread, ReopenedThread, RolloutFile, RolloutInstallCall, ThreadHistory, ThreadLookup,
    ThreadOpenCall, ThreadReceiveCall, ThreadTransplantCall, TransplantedThread, parse_thread_id,
};

impl ToyboxServer {
    pub async fn inspect_thread(&self, call: ThreadLookup) -> Result<RolloutFile, Fault> {
        let home = self.config.codex_home_or(call.codex_home.as_deref());
        let path = self.config.user_path(&call.thread);
        let read = move || match parse_thread_id(&call.thread) {
            Ok(id) => RolloutStore::open(home)?.current(&id),
            Err(_) => Rollout::read(&path),
        };
        Ok(on_disk(read).await?.file)
    }

    pub async fn thread_history(&self, call: ThreadLookup) -> Result<ThreadHistory, Fault> {
        let home = self.config.codex_home_or(call.codex_home.as_deref());
        on_disk(move || {
            let store = RolloutStore::open(home)?;
            let history = store.history(&call.thread)?;
            let current = history.last().expect("a thread has a file");
            let paths = history.iter().map(|rollout| rollout.file.relative_path.display());
            Ok(ThreadHistory {
                codex_home: store.home.display().to_string(),
                files: paths.map(|path| path.to_string()).collect(),
                updated_at: current.body.updated_at,
                has_running_turn: current.body.ends_within_turn
                    && store.is_open(&current.name.thread_id),
            })
        })
        .await
    }

    pub async fn install_rollout(
        &self,
        call: RolloutInstallCall,
    ) -> Result<InstalledThread, Fault> {
        let incoming = self.config.incoming(&call.incoming)?;
        let home = self.config.codex_home_or(call.codex_home.as_deref());
        let path = incoming.0.join(call.path.file_name().unwrap_or_default());
        let sent = path.display().to_string();
        let stage = move || {
            let rollout = Rollout::read(&path)?;
            if let Some(line) = rollout.body.damaged_line {
                return Err(invalid_file(&path, format!("line {line} is not a record in JSON")));
            }
            RolloutStore::open(home.clone())?.base_of(&rollout).map_err(|fault| {
                fault.hint("`threads move` and `threads transplant` bring a fork's ancestors too")
            })?;
            stage_thread(&[rollout], home, refuse_unless(call.replace))
        };
        // The user knows the file by its path on the machine that sent it.
        let mut staged = on_disk(stage).await.map_err(|fault| {
            let message = fault.message.replace(&sent, &call.path.to_string_lossy());
            Fault { message, ..fault }
        })?;
        staged.reply.source.path = call.path;
        self.commit_and_index(staged).await
    }

    pub async fn transplant_thread(
        &self,
        call: ThreadTransplantCall,
    ) -> Result<TransplantedThread, Fault> {
        let from = self.config.user_path(&call.from_codex_home);
        let to = self.config.user_path(&call.to_codex_home);
        if from.canonicalize().is_ok_and(|from| to.canonicalize().is_ok_and(|to| to == from)) {
            return Err(invalid_file(&to, "it is both the source and the destination"));
        }
        let staged = stage_from(from.clone(), call.thread_id, to, refuse_unless(call.replace));
        let reply = self.commit_and_index(staged.await?).await?;
        Ok(TransplantedThread {
            thread_id: reply.source.thread_id.clone(),
            from_codex_home: from,
            to_codex_home: reply.codex_home,
            source: reply.source,
            transplanted: reply.installed,
            notes: reply.notes,
        })
    }

    /// The caller goes on with [`Self::reopen_thread`].
    pub async fn receive_thread(&self, call: ThreadReceiveCall) -> Result<InstalledThread, Fault> {
        let incoming = self.config.incoming(&call.incoming)?;
        let rule =
            if call.replace { ExistingThread::UpdateOrReplace } else { ExistingThread::Update };
        let home = self.config.codex_home_or(None);
        self.commit_thread(stage_from(incoming.0.clone(), call.thread_id, home, rule).await?).await
    }

    pub async fn reopen_thread(&self, call: ThreadOpenCall) -> Result<ReopenedThread, Fault> {
        let home = self.config.codex_home_or(None);
        let rollout = on_disk(move || RolloutStore::open(home)?.current(&call.thread_id)).await?;
        let file = &rollout.file;
        let folder = call.cwd.or(file.cwd.clone().filter(|folder| Path::new(folder).is_dir()));
        let cwd = self.config.in_workspace(folder.as_deref())?.workspace().to_owned();
        let warnings = HomeCodex::own(&self.config).reopen(&rollout, Some(&cwd)).await?;
        if let Some(contents) = Rollout::read(&file.path)?.moved_to(&cwd)? {
            let mut batch = FileBatch::new(&file.path.with_file_name(""))?;
            batch.stage_file(&file.path, None, contents, 0o600)?;
            batch.commit()?;
        }
        Ok(ReopenedThread { cwd, warnings })
    }

    async fn commit_thread(&self, staged: StagedThread) -> Result<InstalledThread, Fault> {
        let StagedThread { store, outdated, batch, reply, lock: _lock } = staged;
        if let Some(codex) = HomeCodex::of(&self.config, &store.home) {
            for thread_id in &outdated {
                codex.forget(&store, thread_id).await?;
            }
        }
        batch.commit().map(|()| reply)
    }

    async fn commit_and_index(&self, staged: StagedThread) -> Result<InstalledThread, Fault> {
        let mut reply = self.commit_thread(staged).await?;
        let rollout = Rollout::read(&reply.installed.path)?;
        let codex = HomeCodex::of(&self.config, &reply.codex_home);
        if let Some(codex) = codex.filter(|_| rollout.is_indexed()) {
            let reopened = codex.reopen(&rollout, None).await;
            let cannot_open = |fault| vec![format!("Codex cannot open the thread here: {fault}")];
            reply.notes.warnings.extend(reopened.unwrap_or_else(cannot_open));
        }
        Ok(reply)
    }
}

async fn stage_from(
    from: PathBuf,
    thread_id: String,
    to: PathBuf,
    rule: ExistingThread,
) -> Result<StagedThread, Fault> {
    on_disk(move || stage_thread(&RolloutStore::open(from)?.history(&thread_id)?, to, rule)).await
}

fn refuse_unless(replace: bool) -> ExistingThread {
    if replace { ExistingThread::Replace } else { ExistingThread::Refuse }
}
