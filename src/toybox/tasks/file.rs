//! Reads `.codex/workspace.toml`. Each entry is read by itself, so an invalid one harms no other.

use std::collections::HashSet;
use std::num::NonZeroUsize;

use jiff::tz::TimeZone;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::protocol::deferred::Recurrence;
use crate::protocol::tasks::WorkspaceSurface;
use crate::protocol::{Fault, FaultCode, SandboxMode};
use crate::text::closest_match;
use crate::toybox::workspace_files::{invalid_file, read_user_text};
use crate::toybox::workspace_root::{TASK_FILE, WorkspaceRoot};

/// The longest id. It is part of the names of files.
const ID_LIMIT: usize = 200;

#[derive(Default)]
pub(super) struct TaskFile {
    pub name: String,
    pub tasks: Vec<WorkspaceTask>,
    pub rules: Vec<ReactiveRule>,
    pub surfaces: Vec<WorkspaceSurface>,
    /// The entries that cannot be read, each with its id if it has one.
    pub invalid: Vec<(String, Fault)>,
}

#[derive(Clone, Deserialize)]
pub(super) struct WorkspaceTask {
    pub id: String,
    #[serde(default = "yes")]
    pub enabled: bool,
    pub schedule: Option<TaskSchedule>,
    pub model: Option<String>,
    pub sandbox: Option<SandboxMode>,
    pub timeout_ms: Option<u64>,
    #[serde(flatten)]
    pub work: TaskAction,
}

#[derive(Clone, Deserialize, strum::AsRefStr)]
#[serde(tag = "kind", rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub(super) enum TaskAction {
    Command {
        command: Vec<String>,
    },
    Automation {
        automation: String,
        #[serde(default)]
        event: Map<String, Value>,
        prompt: Option<String>,
        cwd: Option<String>,
    },
    Skill {
        skill: String,
        var: Option<String>,
    },
}

#[derive(Deserialize)]
pub(super) struct ReactiveRule {
    /// The id of the task that it watches, or `*`.
    pub task: String,
    pub consecutive_failures_gte: NonZeroUsize,
    #[serde(flatten)]
    pub repair: WorkspaceTask,
}

/// A cron expression, in UTC.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct TaskSchedule {
    pub text: String,
    pub times: Recurrence,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TaskDocument {
    workspace: WorkspaceTable,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WorkspaceTable {
    name: String,
    tasks: Vec<toml::Table>,
    reactive: Vec<toml::Table>,
    surfaces: Vec<toml::Table>,
}

impl TaskFile {
    pub fn read(root: &WorkspaceRoot) -> Result<Self, Fault> {
        let path = root.path().join(TASK_FILE);
        if path.symlink_metadata().is_err() {
            return Err(Fault::new(FaultCode::NotFound, format!("{} is missing", path.display()))
                .hint("it lists the workspace's tasks; --cwd names another folder"));
        }
        let document = toml::from_str::<TaskDocument>(&read_user_text(&path)?);
        let table = document.map_err(|error| invalid_file(&path, error))?.workspace;
        let mut invalid = Vec::new();
        let tasks = entries("tasks", table.tasks, &mut invalid, WorkspaceTask::check);
        let rules = entries("reactive", table.reactive, &mut invalid, |rule: &ReactiveRule| {
            match rule.repair.work {
                TaskAction::Skill { .. } => rule.repair.check(),
                _ => Err("its `kind` must be \"skill\""),
            }
        });
        let surfaces = entries("surfaces", table.surfaces, &mut invalid, |_| Ok(()));
        let invalid = invalid.into_iter().map(|(id, why)| (id, invalid_file(&path, why))).collect();
        let name = if table.name.is_empty() { Self::default_name(root) } else { table.name };
        Ok(Self { name, tasks, rules, surfaces, invalid })
    }

    pub fn default_name(root: &WorkspaceRoot) -> String {
        root.path().file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn task(&self, id: &str) -> Result<&WorkspaceTask, Fault> {
        self.find(id, self.tasks.iter())
    }

    /// What the reactive rule with this id runs.
    pub fn repair(&self, id: &str) -> Result<&WorkspaceTask, Fault> {
        self.find(id, self.rules.iter().map(|rule| &rule.repair))
    }

    pub fn faults(&self) -> impl Iterator<Item = Fault> {
        self.invalid.iter().map(|(_, fault)| fault.clone())
    }

    fn find<'a>(
        &self,
        id: &str,
        tasks: impl Iterator<Item = &'a WorkspaceTask> + Clone,
    ) -> Result<&'a WorkspaceTask, Fault> {
        if let Some(task) = tasks.clone().find(|task| task.id == id) {
            return Ok(task);
        } else if let Some((_, fault)) = self.invalid.iter().find(|(invalid, _)| invalid == id) {
            return Err(fault.clone());
        }
        let near = closest_match(id, tasks.map(|task| task.id.as_str()));
        let hint = near.map(|near| format!("did you mean {near}?").into());
        Err(Fault {
            code: FaultCode::NotFound,
            message: format!("Unknown workspace task: {id}"),
            hint,
        })
    }
}

impl WorkspaceTask {
    fn check(&self) -> Result<(), &'static str> {
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "_.-".contains(letter);
        let id = &self.id;
        if !id.starts_with(char::is_alphanumeric)
            || !id.chars().all(is_plain)
            || id.len() > ID_LIMIT
        {
            Err("an id is up to 200 letters, digits, `_`, `.` and `-`, the first a letter or digit")
        } else if matches!(&self.work, TaskAction::Command { command } if command.is_empty()) {
            Err("its `command` is empty")
        } else {
            Ok(())
        }
    }
}

impl TryFrom<String> for TaskSchedule {
    type Error = Fault;

    /// As in codex-toys, a day must match both the day of the month and the weekday. A `+` before
    /// the weekday asks the cron library for that.
    fn try_from(text: String) -> Result<Self, Fault> {
        let expression = match text.split_whitespace().collect::<Vec<_>>()[..] {
            [minute, hour, day, month, weekday] if day != "*" && weekday != "*" => {
                format!("{minute} {hour} {day} {month} +{}", weekday.trim_start_matches('+'))
            }
            _ => text.clone(),
        };
        Ok(Self { times: Recurrence::cron(&expression, TimeZone::UTC)?, text })
    }
}

/// Reads the tables of `[[workspace.LIST]]`, and adds the id and the cause of each bad one to
/// `invalid`. An empty string counts as absent.
fn entries<T: DeserializeOwned>(
    list: &str,
    tables: Vec<toml::Table>,
    invalid: &mut Vec<(String, String)>,
    check: impl Fn(&T) -> Result<(), &'static str>,
) -> Vec<T> {
    let mut ids = HashSet::new();
    let mut valid = Vec::new();
    for (number, mut table) in (1..).zip(tables) {
        table.retain(|_, value| value.as_str() != Some(""));
        let id = table.get("id").and_then(toml::Value::as_str).unwrap_or_default().to_owned();
        let read = || {
            if !id.is_empty() && !ids.insert(id.clone()) {
                return Err("an earlier entry has this id".to_owned());
            }
            let entry = table.try_into().map_err(|error| error.to_string().replace('\n', " "))?;
            check(&entry).map(|()| entry).map_err(str::to_owned)
        };
        match read() {
            Ok(entry) => valid.push(entry),
            Err(why) => {
                let name =
                    if id.is_empty() { format!("number {number}") } else { format!("{id:?}") };
                invalid.push((id, format!("[[workspace.{list}]] {name}: {}", why.trim_end())));
            }
        }
    }
    valid
}

fn yes() -> bool {
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_schedule_takes_full_cron_syntax_and_needs_both_of_its_days() {
        // This is a Friday.
        let start = "2027-01-01T00:00:00Z".parse().unwrap();
        for (text, next) in [
            ("*/20 5-23 * * *", "2027-01-01T05:00:00Z"),
            ("0 9 * * MON", "2027-01-04T09:00:00Z"),
            ("0 9 * * 0", "2027-01-03T09:00:00Z"),
            ("@daily", "2027-01-02T00:00:00Z"),
            ("0 9 13 * 5", "2027-08-13T09:00:00Z"),
        ] {
            let schedule = TaskSchedule::try_from(text.to_owned()).unwrap();
            assert_eq!(schedule.times.after(start).unwrap().to_string(), next, "{text}");
        }
        for text in ["soon", "61 * * * *", "0 0 30 2 *"] {
            assert!(TaskSchedule::try_from(text.to_owned()).is_err(), "{text}");
        }
    }
}
