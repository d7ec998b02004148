//! The state files of a workspace's tasks, as codex-toys 0.139 has them under
//! `.codex/workspace/MODE`: `runs/ID.json`, `outputs/ID.json` and `health/summary.json`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;

use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::protocol::Fault;
use crate::protocol::deferred::format_time;
use crate::protocol::tasks::{TaskRun, TaskRunStatus};
use crate::toybox::workspace_files::{IfMissing, NoFollowFolder, none_if_missing, storage_fault};
use crate::toybox::workspace_root::WorkspaceRoot;

/// The length of a time stamp at the start of a run's id, with the dash after it.
const STAMP_LENGTH: usize = "2027-01-01T00-00-00-000Z-".len();

/// Failures in a row are counted up to this number, so that reading them takes bounded time.
const STREAK_LIMIT: usize = 1000;

pub(super) struct TaskStateFiles<'a>(pub &'a WorkspaceRoot);

#[derive(Default)]
pub(super) struct RunHistory {
    pub latest: Option<TaskRun>,
    /// For each task whose last run failed, the runs since its last success, newest first.
    pub failures: BTreeMap<String, Vec<TaskRun>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct HealthSummary<'a> {
    updated_at: String,
    latest_run: &'a TaskRun,
    failing_tasks: BTreeMap<&'a str, usize>,
}

impl TaskStateFiles<'_> {
    /// Waits until no other process is changing the state. Drop the file to let them go on.
    pub fn lock(&self) -> Result<File, Fault> {
        let locked = self.open("state", IfMissing::Create).and_then(|folder| folder.lock("lock"));
        locked.map_err(|error| storage_fault(&self.path("state", "lock"), &error))
    }

    pub fn read<T: DeserializeOwned>(&self, folder: &str, name: &str) -> Result<Option<T>, Fault> {
        let read = self.open(folder, IfMissing::Fail).and_then(|folder| folder.read(name));
        none_if_missing(&self.path(folder, name), read)
    }

    pub fn write(&self, folder: &str, name: &str, record: &impl Serialize) -> Result<(), Fault> {
        let written = self.open(folder, IfMissing::Create).and_then(|it| it.replace(name, record));
        written.map_err(|error| storage_fault(&self.path(folder, name), &error))
    }

    /// Stores a run that has ended, with its output.
    pub fn record(&self, run: &mut TaskRun, output: &impl Serialize) -> Result<(), Fault> {
        let name = format!("{}.json", run.id);
        run.finished_at = format_time(Timestamp::now());
        run.output_path = Some(self.path("outputs", &name));
        self.write("outputs", &name, output)?;
        let _lock = self.lock()?;
        self.write("runs", &name, run)?;
        let failures = self.history()?.failures;
        let health = HealthSummary {
            updated_at: format_time(Timestamp::now()),
            latest_run: run,
            failing_tasks: failures.iter().map(|(task, runs)| (&**task, runs.len())).collect(),
        };
        self.write("health", "summary.json", &health)
    }

    /// The names of the files give each run's task and time, so few of them are read.
    pub fn history(&self) -> Result<RunHistory, Fault> {
        let path = self.path("runs", "");
        let mut history = RunHistory::default();
        let Some(folder) = none_if_missing(&path, self.open("runs", IfMissing::Fail))? else {
            return Ok(history);
        };
        let mut names = folder.names().map_err(|error| storage_fault(&path, &error))?;
        names.retain(|name| name.ends_with(".json"));
        names.sort_unstable_by(|left, right| right.cmp(left));
        let read = |name: &String| {
            let run = folder.read::<TaskRun>(name);
            run.inspect_err(|error| tracing::warn!(name, %error, "skipping a run's file")).ok()
        };
        history.latest = names.iter().find_map(read);
        let mut by_task = BTreeMap::<_, Vec<_>>::new();
        names.iter().for_each(|name| by_task.entry(task_part(name)).or_default().push(name));
        for names in by_task.into_values() {
            let runs = names.into_iter().filter_map(read).take(STREAK_LIMIT);
            for run in runs.take_while(|run| run.status == TaskRunStatus::Failed) {
                history.failures.entry(run.task_id.clone()).or_default().push(run);
            }
        }
        Ok(history)
    }

    fn path(&self, folder: &str, name: &str) -> std::path::PathBuf {
        self.0.state_folder(self.0.mode).join(folder).join(name)
    }

    fn open(&self, folder: &str, missing: IfMissing) -> io::Result<NoFollowFolder> {
        NoFollowFolder::open(self.0.path(), self.0.mode, &[folder], missing)
    }
}

/// What follows the stamp and the random digits in `STAMP-DIGITS-TASK` or `STAMP-RULE`.
fn task_part(name: &str) -> &str {
    let rest = name.get(STAMP_LENGTH..).unwrap_or_default();
    let is_random = |word: &str| word.len() == 8 && u32::from_str_radix(word, 16).is_ok();
    rest.split_once('-').filter(|(word, _)| is_random(word)).map_or(rest, |(_, task)| task)
}
