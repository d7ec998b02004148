//! Parses the text of a task list: JSON Lines of `{id, prompt, cwd?, host?, repo?, base?, setup?,
//! verify?}`, a spreadsheet's table with those columns, or one prompt on each line.

use std::collections::HashMap;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use super::prompt::check_prompt;
use crate::protocol::{
    CodeSource, Fault, FaultCode, RepositorySource, TurnSpec, WorktreeCondition, WorktreeSpec,
};
use crate::text::sheet::{
    ColumnHeadings, SheetError, SheetRow, SheetTable, is_sheet_name, is_tab_separated,
};
use crate::text::{one_line, printable};

pub(super) const TASK_LIMIT: usize = 100_000;

/// The largest task file, in bytes.
pub const TASK_FILE_LIMIT: u64 = 64 << 20;

#[derive(Debug)]
pub struct TaskList {
    pub tasks: Vec<TaskLine>,
    pub ignored_columns: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TaskLine {
    pub line: usize,
    pub id: String,
    pub prompt: Arc<str>,
    pub cwd: Option<String>,
    pub host: Option<String>,
    pub source: Option<Arc<CodeSource>>,
    pub base: Option<String>,
    pub setup: Option<String>,
    pub verify: Option<String>,
}

impl TaskLine {
    /// The job's spec, with whatever this line sets in place of the job's own values.
    pub(super) fn spec(&self, job: &TurnSpec) -> Result<TurnSpec, Fault> {
        let bad = |why: &str| Fault::new(FaultCode::BadRequest, why);
        let mut spec = TurnSpec { prompt: self.prompt.clone(), ..job.clone() };
        spec.checks.verify = self.verify.clone().or(spec.checks.verify);
        let workspace = &mut spec.workspace;
        workspace.cwd = self.cwd.clone().or(workspace.cwd.take());
        workspace.setup = self.setup.clone().or(workspace.setup.take());
        let job_base =
            job.workspace.worktree.as_ref().and_then(|worktree| worktree.base.as_deref());
        match (self.source.as_deref().or(job.workspace.source.as_deref()), self.base.as_deref()) {
            (Some(CodeSource::Repository(repository)), base) => {
                let reference = repository.reference.clone().filter(|_| base.is_none());
                let repository = RepositorySource { reference, ..repository.clone() };
                let repository = repository.or_at(base.or(job_base)).map_err(bad)?;
                workspace.start_from(Arc::new(CodeSource::Repository(repository)));
            }
            (Some(CodeSource::Checkout(_)), Some(_)) => {
                return Err(bad("--from sends the checkout as it is, so a task takes no base"));
            }
            (None, Some(base)) => {
                let base = Some(base.to_owned());
                workspace.worktree = Some(WorktreeSpec { when: WorktreeCondition::Always, base });
            }
            (_, None) => {}
        }
        let leaves_source =
            |cwd: &str| cwd.starts_with(['/', '~']) || cwd.split('/').any(|name| name == "..");
        if workspace.source.is_some() && workspace.cwd.as_deref().is_some_and(leaves_source) {
            return Err(bad("the task's cwd must be a relative path within its repository"));
        }
        Ok(spec)
    }
}

/// A task as it was written, before it is checked.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TaskFields {
    #[serde(default)]
    pub id: Value,
    pub prompt: String,
    pub cwd: Option<String>,
    pub host: Option<String>,
    pub repo: Option<String>,
    pub base: Option<String>,
    pub setup: Option<String>,
    pub verify: Option<String>,
}

const PROMPT_COLUMN: ColumnHeadings = &["prompt", "prompts"];

const COLUMNS: [ColumnHeadings; 8] = [
    &["id", "taskid"],
    PROMPT_COLUMN,
    &["cwd"],
    &["host", "hostname"],
    &["repo", "repository"],
    &["base"],
    &["setup"],
    &["verify"],
];

const ID_RULE: &str = "an id is a number, or up to 100 printable characters on one line";

const HEADER_HINT: &str = "a table starts with a header such as `id,prompt,cwd,host`; \
    a plain list is a .txt file with one sentence a line; JSON Lines can hold any prompt";

/// A task without an id is named by its number in the list, from 1.
pub fn parse_tasks(file: &str, text: &str) -> Result<TaskList, Fault> {
    let lines = || (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty());
    let is_json_name = [".jsonl", ".ndjson", ".json"].iter().any(|end| file.ends_with(end));
    // Any line that starts like an object makes the file JSON, so that a typing error in the first
    // line does not turn the other lines into prompts.
    let is_object = |line: &str| {
        let rest = line.trim_start_matches('[').strip_prefix('{').map(str::trim_start);
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('"'))
    };
    let may_be_table = !is_json_name && !lines().next().is_some_and(|(_, line)| is_object(line));

    if may_be_table && let Some(sheet) = SheetTable::find(file, text, COLUMNS) {
        tasks_of_sheet(file, &sheet)
    } else if (is_sheet_name(file) && lines().next().is_some())
        || (may_be_table && (is_tab_separated(text) || starts_with_headings(text)))
    {
        let message = format!("{file} has no header with a `prompt` column");
        Err(Fault::new(FaultCode::BadRequest, message).hint(HEADER_HINT))
    } else if is_json_name || lines().take(TASK_LIMIT).any(|(_, line)| is_object(line)) {
        let hint = r#"each line is one task: {"id": "a", "prompt": "…"}"#;
        let fields =
            |line, text| parse_object(text).map_err(|why| bad_line(file, line, why).hint(hint));
        checked_tasks(file, lines().map(|(line, text)| Ok((line, fields(line, text)?))))
    } else {
        let fields =
            |prompt: &str| TaskFields { prompt: prompt.to_owned(), ..TaskFields::default() };
        checked_tasks(file, lines().map(|(line, text)| Ok((line, fields(text)))))
    }
}

/// Checks tasks that came from no file. An error names the task as `name`, and its number from 1.
pub(in crate::fleet) fn tasks_of(
    name: &str,
    tasks: Vec<TaskFields>,
) -> Result<Vec<TaskLine>, Fault> {
    Ok(checked_tasks(name, (1..).zip(tasks).map(Ok))?.tasks)
}

/// Whether the first line reads as the headings of a table, and the second line as its first row.
/// A heading has up to three plain words, and no space comes after the separator as in a sentence.
fn starts_with_headings(text: &str) -> bool {
    let mut lines = text.lines().filter(|line| !line.trim().is_empty());
    let (Some(header), Some(row)) = (lines.next(), lines.next()) else { return false };
    let is_heading = |cell: &str| {
        let cell = cell.trim_matches('"');
        cell.starts_with(char::is_alphabetic)
            && cell.split(' ').count() <= 3
            && cell.chars().all(|letter| letter.is_alphanumeric() || " _-".contains(letter))
    };
    ['\t', ',', ';'].into_iter().any(|separator| {
        header.contains(separator)
            && row.contains(separator)
            && header.split(separator).all(is_heading)
    })
}

fn tasks_of_sheet(file: &str, sheet: &SheetTable<8>) -> Result<TaskList, Fault> {
    let located = |error: SheetError| bad_line(file, error.line, error);
    let rows = sheet.rows().map_err(located)?;
    if !sheet.has_column(PROMPT_COLUMN) {
        let others = one_line(&sheet.other_headings().join(", "), 200);
        let why = format!("the header has no `prompt` column; its other columns are: {others}");
        return Err(bad_line(file, sheet.header_line, why).hint(HEADER_HINT));
    }
    let fields = |SheetRow { line, cells: [id, prompt, cwd, host, repo, base, setup, verify] }| {
        let id = Value::from(id);
        let prompt = prompt.unwrap_or_default();
        (line, TaskFields { id, prompt, cwd, host, repo, base, setup, verify })
    };
    let list = checked_tasks(file, rows.map(|row| row.map(fields).map_err(located)))?;
    let ignored_columns = sheet.other_headings().into_iter().map(str::to_owned).collect();
    Ok(TaskList { ignored_columns, ..list })
}

/// Checks the rows, each of which comes with the number of its first line.
fn checked_tasks(
    file: &str,
    rows: impl Iterator<Item = Result<(usize, TaskFields), Fault>>,
) -> Result<TaskList, Fault> {
    let mut tasks = Vec::new();
    let mut lines_by_id = HashMap::new();
    for row in rows {
        let (line, TaskFields { id, prompt, cwd, host, repo, base, setup, verify }) = row?;
        let bad = |why: String| bad_line(file, line, why);
        if tasks.len() == TASK_LIMIT {
            return Err(bad(format!("a job has at most {TASK_LIMIT} tasks")));
        }
        let id = match id {
            Value::Null => (tasks.len() + 1).to_string(),
            Value::Number(number) => number.to_string(),
            Value::String(id) if is_name(&id) => id,
            _ => return Err(bad(ID_RULE.to_owned())),
        };
        if let Some(first) = lines_by_id.insert(id.clone(), line) {
            return Err(bad(format!("the id {id:?} is on line {first} too")));
        }
        check_prompt(&prompt).map_err(|fault| Fault { hint: fault.hint, ..bad(fault.message) })?;
        let repository = repo.as_deref().map(RepositorySource::parse).transpose();
        let repository = repository.map_err(|why| bad(why.to_owned()))?;
        if base.is_some() && repository.as_ref().is_some_and(|named| named.reference.is_some()) {
            return Err(bad(
                "give the base after the # of `repo` or in `base`, not both".to_owned()
            ));
        }
        let source = repository.map(|repository| Arc::new(CodeSource::Repository(repository)));
        let prompt = prompt.into();
        tasks.push(TaskLine { line, id, prompt, cwd, host, source, base, setup, verify });
    }
    if tasks.is_empty() {
        return Err(Fault::new(FaultCode::BadRequest, format!("{file} has no tasks")));
    }
    Ok(TaskList { tasks, ignored_columns: Vec::new() })
}

pub(super) fn bad_line(file: &str, line: usize, why: impl std::fmt::Display) -> Fault {
    Fault::new(FaultCode::BadRequest, format!("{file}:{line}: {why}"))
}

fn parse_object(line: &str) -> Result<TaskFields, String> {
    if !line.starts_with('{') {
        return Err("the line is not a JSON object".to_owned());
    }
    serde_json::from_str(line)
        .map_err(|error| error.to_string().replace("at line 1 column", "at column"))
}

fn is_name(id: &str) -> bool {
    (1..=100).contains(&id.chars().count()) && !id.contains(['\n', '\t']) && printable(id) == id
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blank_lines_do_not_change_the_names() {
        let tasks = parse_tasks("t.txt", "\n{{ host }} first\n\n #2 second \n").unwrap().tasks;
        let named: Vec<_> =
            tasks.iter().map(|task| (task.id.as_str(), &*task.prompt, task.line)).collect();
        assert_eq!(named, [("1", "{{ host }} first", 2), ("2", "#2 second", 4)]);
    }

    #[test]
    fn a_table_gives_the_same_tasks_as_json_lines() {
        let json = r#"
            {"id": "docs", "prompt": "Document it, briefly", "host": "h1", "repo": "a/b", "base": "v1", "setup": "make", "verify": "make test"}
            {"prompt": "Use this:\n{\"a\": 1}", "cwd": "lib"}"#;
        let csv = "ID,Prompt,Owner,Host,cwd,Repository,base,setup,verify\n\
                   docs,\"Document it, briefly\",me,h1,,a/b,v1,make,make test\n\
                   ,\"Use this:\n{\"\"a\"\": 1}\",,,lib\n,,,,\n";
        for file in ["t.csv", "stdin"] {
            let list = parse_tasks(file, csv).unwrap();
            assert_eq!(list.tasks, parse_tasks("t.jsonl", json).unwrap().tasks);
            assert_eq!(list.ignored_columns, ["Owner"]);
        }
    }

    #[test]
    fn a_header_without_a_known_heading_is_refused_and_a_sentence_is_not() {
        for (file, text) in [
            ("t.csv", "Task\nFix it"),
            ("t.txt", "Task\tOwner\r\nFix it\tme\r\n"),
            ("t.txt", "What is to be done?\tWho\nFix it\tme\n"),
            ("stdin", "Title,Long description\nFix it,now\n"),
        ] {
            let fault = parse_tasks(file, text).unwrap_err();
            assert_eq!(fault.message, format!("{file} has no header with a `prompt` column"));
        }
        for text in ["Fix it, now\nTest it, later", "Count the lines of a,b\nSort c,d"] {
            assert_eq!(parse_tasks("t.txt", text).unwrap().tasks.len(), 2);
        }
    }

    #[test]
    fn a_bad_line_is_named() {
        for (text, message) in [
            ("{id: 1}\n{\"prompt\": \"a\"}", "t:1: key must be a string at column 2"),
            ("{\"prompt\": \"a\"}\nplain", "t:2: the line is not a JSON object"),
            ("[{\"prompt\": \"a\"}]", "t:1: the line is not a JSON object"),
            ("{\n  \"prompt\": \"a\"\n}", "t:1: EOF while parsing"),
            ("{\"promt\": \"a\"}", "t:1: unknown field `promt`"),
            ("{\"prompt\": \" \"}", "t:1: the prompt is empty"),
            (
                "{\"prompt\": \"a\"}\n\n{\"id\": 1, \"prompt\": \"b\"}",
                "t:3: the id \"1\" is on line 1 too",
            ),
            ("{\"id\": \"\\u001b[2J\", \"prompt\": \"a\"}", "t:1: an id is"),
            ("id,task,host\n1,a,h", "t:1: the header has no `prompt` column"),
            ("id,prompt\n1,a\n2,", "t:3: the prompt is empty"),
            ("id,prompt\n", "t has no tasks"),
            (" \n", "t has no tasks"),
        ] {
            let fault = parse_tasks("t", text).unwrap_err();
            assert!(fault.message.starts_with(message), "{fault}");
        }
    }
}
