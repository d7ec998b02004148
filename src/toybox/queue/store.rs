//! The timer's store: the runs and the schedules that this machine keeps for a workspace. A scheduled
//! run is a copy of an intent in the account's state, where no sandboxed turn can create or change
//! it. Only these copies are ever run.

use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::owner::{self, QueueOwner};
use super::state::StateFolder;
use crate::machine::hostname;
use crate::protocol::deferred::{DeferredJob, Intent, OPTIONS_KEY, REQUEST_KEY, RunLimits};
use crate::protocol::{Fault, LaunchSettings, digest};
use crate::toybox::AccountHome;

/// An intent to run. It stays in the store until its result is in the queue.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ScheduledRun {
    pub intent: Intent,
    pub due: Timestamp,
    /// When the user last asked for the run, with `create` or `run-due`.
    #[serde(default)]
    pub requested_at: Timestamp,
    pub launch: LaunchSettings,
    pub executor: String,
    /// Whether its folder must lie in the workspace, wherever links lead by the time it starts.
    #[serde(default)]
    pub is_confined: bool,
    /// Why the timer's last try to start the run failed.
    #[serde(rename = "trouble")]
    pub start_failure: Option<Fault>,
    #[serde(flatten)]
    pub limits: RunLimits,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job: Option<DeferredJob>,
    /// The name of the file of the schedule that has queued the run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schedule: Option<String>,
}

/// The scheduled runs and the schedules of one workspace on this machine, and their lock files.
pub(super) struct TimerStore {
    folder: PathBuf,
    pub runs: StateFolder,
    pub schedules: StateFolder,
}

impl ScheduledRun {
    pub fn name_for(intent: &Intent) -> String {
        digest(&[&intent.mode.to_string(), &intent.id, &intent.created_at])
    }

    /// The id under which an intent's result is kept when another intent has taken its own.
    pub fn displaced_id(intent: &Intent) -> String {
        format!("{}-{}", Self::name_for(intent), intent.id)
    }

    pub fn name(&self) -> String {
        Self::name_for(&self.intent)
    }

    /// Makes the run part of `job`, and says so in its intent.
    #[must_use]
    pub fn with_job(mut self, job: Option<DeferredJob>) -> Self {
        if let Some(job) = &job {
            let source = self.intent.rest.entry("source").or_insert(Value::Null);
            source[REQUEST_KEY] = job.request_id.to_string().into();
            if let Some(fingerprint) = job.options_fingerprint() {
                source[OPTIONS_KEY] = fingerprint.into();
            }
        }
        Self { job, ..self }
    }

    pub fn workspace(&self) -> &str {
        self.launch.cwd.as_deref().unwrap_or("/")
    }

    /// The attempt that this one is a rerun of.
    pub fn replaces(&self) -> Option<&str> {
        self.intent.lease.as_ref().map(|lease| lease.attempt_id.as_str())
    }

    /// The id of the attempt and of its runner. It derives from the intent, so an intent whose file
    /// is reset to `pending` finds its earlier turn and does not run twice.
    pub fn attempt(&self) -> String {
        let replaces = self.replaces().unwrap_or_default();
        format!("deferred-{}", digest(&[&self.executor, self.workspace(), &self.name(), replaces]))
    }
}

impl TimerStore {
    pub fn new(home: &AccountHome, workspace: &str) -> Self {
        Self::in_folder(owner::folder_for(home, workspace))
    }

    fn in_folder(folder: PathBuf) -> Self {
        let runs = StateFolder(folder.join("orders"));
        Self { runs, schedules: StateFolder(folder.join("schedules")), folder }
    }

    pub fn all(home: &AccountHome) -> Result<Vec<Self>, Fault> {
        Ok(owner::all_folders(home)?.into_iter().map(Self::in_folder).collect())
    }

    pub fn get(&self, name: &str) -> Result<Option<ScheduledRun>, Fault> {
        self.runs.get(name)
    }

    pub fn put(&self, scheduled: &ScheduledRun) -> Result<(), Fault> {
        self.runs.put(&scheduled.name(), scheduled)
    }

    /// The runs that can be read.
    pub fn readable_runs(&self) -> Result<impl Iterator<Item = ScheduledRun>, Fault> {
        Ok(self.runs.names()?.into_iter().filter_map(move |name| self.get(&name).ok()?))
    }

    /// The first readable run that `is_wanted`.
    pub fn find(
        &self,
        is_wanted: impl Fn(&ScheduledRun) -> bool,
    ) -> Result<Option<ScheduledRun>, Fault> {
        Ok(self.readable_runs()?.find(is_wanted))
    }

    /// Whether a timer is needed.
    pub fn has_work(&self) -> Result<bool, Fault> {
        Ok(!self.runs.names()?.is_empty() || !self.schedules.names()?.is_empty())
    }

    /// The launch settings of any run or schedule, which name the workspace.
    pub fn launch(&self) -> Result<Option<LaunchSettings>, Fault> {
        #[derive(Deserialize)]
        struct AnyWork {
            launch: LaunchSettings,
        }
        for folder in [&self.schedules, &self.runs] {
            if let Some(AnyWork { launch }) =
                folder.names()?.iter().find_map(|name| folder.get(name).ok()?)
            {
                return Ok(Some(launch));
            }
        }
        Ok(None)
    }

    /// Stores which machine and workspace own the store, so that it is found after a change of
    /// hostname. If that fails, it is found by the weaker rule for the folders of release 0.1.0.
    pub fn record_owner(&self, workspace: &str) {
        if self.folder.exists()
            && let Err(error) = QueueOwner::record(&self.folder, workspace.as_ref())
        {
            tracing::warn!(%error, "cannot store the owner of the queue's state");
        }
    }

    /// The hostname under which this machine first used the queue.
    pub fn first_hostname(&self) -> String {
        QueueOwner::read(&self.folder)
            .map_or_else(|| hostname().to_owned(), |owner| owner.first_hostname)
    }

    /// Locks out this machine's other writers of the queue, until the file is dropped. Other
    /// machines and codex-toys are kept away from an intent by its claim.
    pub fn lock(&self) -> Result<File, Fault> {
        let file = self.file("lock")?;
        file.lock().map(|()| file).map_err(|error| Fault::storage(&self.folder.join("lock"), error))
    }

    pub fn file(&self, name: &str) -> Result<File, Fault> {
        let path = self.folder.join(name);
        let open = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
            File::options().read(true).write(true).create(true).truncate(false).open(&path)
        };
        open().map_err(|error| Fault::storage(&path, error))
    }

    pub fn subfolder(&self, name: &str) -> StateFolder {
        StateFolder(self.folder.join(name))
    }
}
