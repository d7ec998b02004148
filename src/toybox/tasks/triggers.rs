//! Decides which tasks and reactive rules are due, and queues each of them once.
//!
//! `state/triggers.json` has the time up to which each has been served. So a tick can come at any
//! minute, and a task that has missed several times runs once.

use std::collections::BTreeMap;
use std::fs::File;

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::file::{ReactiveRule, TaskFile, TaskSchedule, WorkspaceTask};
use super::history::{RunHistory, TaskStateFiles};
use super::queue::{ScheduleSource, TaskIntent, TaskQueue, TaskTarget, intent_id};
use crate::protocol::Fault;
use crate::protocol::tasks::{TaskRun, TaskSettings};
use crate::toybox::on_disk;
use crate::toybox::workspace_root::WorkspaceRoot;

const FILE: &str = "triggers.json";

#[serde_with::skip_serializing_none]
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct TriggerMarks {
    tasks: BTreeMap<String, TriggerMark>,
    rules: BTreeMap<String, TriggerMark>,
    /// What the timer's last tick found wrong, so that it is not reported every minute.
    reported: Option<String>,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct TriggerMark {
    /// A task's schedule. If that is edited, the task starts afresh.
    schedule: Option<String>,
    /// For a task, the last of its times that was queued. For a rule, the last failure that it saw.
    served_until: Timestamp,
    last_intent: Option<String>,
}

/// The marks of a workspace, locked against other ticks.
pub(super) struct LockedTriggers<'a> {
    root: &'a WorkspaceRoot,
    stored: TriggerMarks,
    marks: TriggerMarks,
    queue: TaskQueue,
    /// The intents that have been added, in the order in which they run.
    queued: Vec<TaskIntent>,
    _lock: File,
}

impl TriggerMarks {
    pub fn read(root: &WorkspaceRoot) -> Result<Self, Fault> {
        Ok(TaskStateFiles(root).read("state", FILE)?.unwrap_or_default())
    }

    pub fn due_count(&self, file: &TaskFile, now: Timestamp) -> usize {
        let is_due = |(task, schedule): &(&WorkspaceTask, &TaskSchedule)| {
            schedule.times.latest(self.of_task(task, schedule, now).served_until, now).is_some()
        };
        scheduled(file).filter(is_due).count()
    }

    /// A task that no tick has seen is served until the start of this minute.
    fn of_task(
        &self,
        task: &WorkspaceTask,
        schedule: &TaskSchedule,
        now: Timestamp,
    ) -> TriggerMark {
        let mut mark = self.tasks.get(&task.id).cloned().unwrap_or_default();
        if mark.schedule.as_ref() != Some(&schedule.text) {
            let into_minute = SignedDuration::new(now.as_second() % 60, now.subsec_nanosecond());
            mark.served_until = now - into_minute - SignedDuration::from_secs(1);
            mark.schedule = Some(schedule.text.clone());
        }
        mark
    }
}

impl<'a> LockedTriggers<'a> {
    pub async fn open(root: &'a WorkspaceRoot) -> Result<Self, Fault> {
        let owned = root.clone();
        let lock = on_disk(move || TaskStateFiles(&owned).lock()).await?;
        let stored = TriggerMarks::read(root)?;
        let queue = TaskQueue::of(root);
        Ok(Self { root, marks: stored.clone(), stored, queue, queued: Vec::new(), _lock: lock })
    }

    pub async fn queue_tasks(
        &mut self,
        file: &TaskFile,
        settings: &TaskSettings,
    ) -> Result<(), Fault> {
        let now = Timestamp::now();
        // An entry that is invalid for now keeps its mark, and so catches up once it is mended.
        self.marks.tasks.retain(|id, _| file.invalid.iter().any(|(invalid, _)| invalid == id));
        for (task, schedule) in scheduled(file) {
            let mut mark = self.stored.of_task(task, schedule, now);
            if let Some(time) = schedule.times.latest(mark.served_until, now) {
                let intent = TaskIntent {
                    id: intent_id("scheduled", &task.id, time),
                    target: target(task, settings),
                    created_by: "workspace-schedule",
                    reason: format!("Scheduled workspace task {}", task.id),
                    source: Some(ScheduleSource {
                        task_id: task.id.clone(),
                        schedule: schedule.text.clone(),
                        date: TimeZone::UTC.to_datetime(time).date(),
                    }),
                };
                self.serve(&mut mark, time, intent).await?;
            }
            self.marks.tasks.insert(task.id.clone(), mark);
        }
        self.save()
    }

    /// A rule fires when a task has failed often enough in a row since the rule last fired.
    pub async fn queue_rules(
        &mut self,
        file: &TaskFile,
        settings: &TaskSettings,
    ) -> Result<(), Fault> {
        let mut rules = file.rules.iter().filter(|rule| rule.repair.enabled).peekable();
        if rules.peek().is_none() {
            return Ok(());
        }
        let history = TaskStateFiles(self.root).history()?;
        for rule in rules {
            let id = &rule.repair.id;
            let mut mark = self.marks.rules.get(id).cloned().unwrap_or_default();
            let failed = last_failures(rule, file, &history, mark.served_until);
            let Some(time) = failed.iter().map(|run| end_of(run)).max() else { continue };
            let describe = |run: &&TaskRun| {
                let output = run.output_path.clone().unwrap_or_default();
                format!(
                    "\n\nThe task {} failed. Its output is in {}.",
                    run.task_id,
                    output.display()
                )
            };
            let details: String = failed.iter().map(describe).collect();
            let repairs = Some(format!("repair failures for {}{details}", rule.task));
            let intent = TaskIntent {
                id: intent_id("reactive", id, time),
                target: TaskTarget { repairs, ..target(&rule.repair, settings) },
                created_by: "workspace-reactive",
                reason: format!("Reactive rule {id}"),
                source: None,
            };
            self.serve(&mut mark, time, intent).await?;
            self.marks.rules.insert(id.clone(), mark);
        }
        self.save()
    }

    /// Returns the intents that have been added.
    pub fn unlock(self) -> Vec<TaskIntent> {
        self.queued
    }

    /// Stores what is wrong now, and returns whether that differs from the last time.
    pub fn is_news(&mut self, problem: Option<&Fault>) -> Result<bool, Fault> {
        self.marks.reported = problem.map(|fault| fault.message.clone());
        let is_news = self.marks.reported != self.stored.reported;
        self.save().map(|()| is_news)
    }

    /// Queues the intent, unless the last one has not ended; the mark then stays, for a later tick.
    async fn serve(
        &mut self,
        mark: &mut TriggerMark,
        time: Timestamp,
        mut intent: TaskIntent,
    ) -> Result<(), Fault> {
        // In Actions, an intent that has not ended belongs to an earlier job, whose machine is gone.
        if let Some(last) = mark.last_intent.as_ref().filter(|_| !self.root.config.is_in_actions())
            && !self.queue.has_ended(last).await
        {
            return Ok(());
        }
        intent.target.after = self.queued.last().map(|earlier| earlier.id.clone());
        // The id derives from the time, so a tick that died before it saved its marks did no harm.
        let is_new = self.queue.add(&intent).await?;
        mark.served_until = time;
        mark.last_intent = Some(intent.id.clone());
        self.queued.extend(is_new.then_some(intent));
        Ok(())
    }

    /// Writes only a change, so that an idle tick in Actions has nothing to commit.
    fn save(&mut self) -> Result<(), Fault> {
        if self.marks != self.stored {
            TaskStateFiles(self.root).write("state", FILE, &self.marks)?;
            self.stored = self.marks.clone();
        }
        Ok(())
    }
}

fn scheduled(file: &TaskFile) -> impl Iterator<Item = (&WorkspaceTask, &TaskSchedule)> {
    let enabled = file.tasks.iter().filter(|task| task.enabled);
    enabled.filter_map(|task| Some((task, task.schedule.as_ref()?)))
}

fn target(task: &WorkspaceTask, settings: &TaskSettings) -> TaskTarget {
    TaskTarget { task_id: task.id.clone(), settings: settings.clone(), ..TaskTarget::default() }
}

/// The last run of each watched task that has failed often enough after `since`.
fn last_failures<'a>(
    rule: &ReactiveRule,
    file: &TaskFile,
    history: &'a RunHistory,
    since: Timestamp,
) -> Vec<&'a TaskRun> {
    let watched = file.tasks.iter().filter(|task| rule.task == "*" || rule.task == task.id);
    let streaks = watched.filter_map(|task| history.failures.get(&task.id));
    let is_enough = |runs: &&Vec<TaskRun>| {
        runs.iter().filter(|run| end_of(run) > since).count() >= rule.consecutive_failures_gte.get()
    };
    streaks.filter(is_enough).map(|runs| &runs[0]).collect()
}

fn end_of(run: &TaskRun) -> Timestamp {
    run.finished_at.parse().unwrap_or_default()
}
