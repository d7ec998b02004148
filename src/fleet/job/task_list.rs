//! A task list: JSON Lines of `{id, prompt, cwd?, host?}`, or a prompt on each line.

use std::collections::HashMap;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use super::order::{TASK_LIMIT, check_prompt};
use crate::protocol::{Code, Fault};
use crate::text::printable;

/// The largest task file, in bytes.
pub const TASK_FILE_LIMIT: u64 = 64 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct TaskLine {
    pub line: usize,
    pub id: String,
    pub prompt: Arc<str>,
    pub cwd: Option<String>,
    pub host: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields {
    #[serde(default)]
    id: Value,
    prompt: String,
    cwd: Option<String>,
    host: Option<String>,
}

/// A task without an id is named by its place among the tasks.
pub fn parse_tasks(file: &str, text: &str) -> Result<Vec<TaskLine>, Fault> {
    let lines = || (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty());
    // One such line is enough, so that a slip in the first does not send the rest as prompts.
    let is_object = |line: &str| {
        let rest = line.strip_prefix('{').map(str::trim_start);
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('"'))
    };
    let is_json = [".jsonl", ".ndjson", ".json"].iter().any(|end| file.ends_with(end))
        || lines().take(TASK_LIMIT).any(|(_, line)| is_object(line.trim_start_matches('[')));

    let (mut tasks, mut seen) = (Vec::new(), HashMap::new());
    for (line, text) in lines() {
        let bad = |why: String| Fault::new(Code::BadRequest, format!("{file}:{line}: {why}"));
        if tasks.len() == TASK_LIMIT {
            return Err(bad(format!("a job has at most {TASK_LIMIT} tasks")));
        }
        let Fields { id, prompt, cwd, host } = match is_json {
            true => object(text).map_err(|why| {
                bad(why).hint(r#"each line is one task: {"id": "a", "prompt": "…"}"#)
            })?,
            false => Fields { prompt: text.to_owned(), ..Fields::default() },
        };
        let id = match id {
            Value::Null => (tasks.len() + 1).to_string(),
            Value::Number(number) => number.to_string(),
            Value::String(id) if is_name(&id) => id,
            _ => {
                return Err(bad(
                    "an id is a number, or up to 100 printable characters on one line".to_owned(),
                ));
            }
        };
        if let Some(first) = seen.insert(id.clone(), line) {
            return Err(bad(format!("the id {id:?} is on line {first} too")));
        }
        check_prompt(&prompt).map_err(|fault| Fault { hint: fault.hint, ..bad(fault.message) })?;
        tasks.push(TaskLine { line, id, prompt: prompt.into(), cwd, host });
    }
    if tasks.is_empty() {
        return Err(Fault::new(Code::BadRequest, format!("{file} has no tasks")));
    }
    Ok(tasks)
}

fn object(line: &str) -> Result<Fields, String> {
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
        let tasks = parse_tasks("t.txt", "\n{{ host }} first\n\n #2 second \n").unwrap();
        let named: Vec<_> =
            tasks.iter().map(|task| (task.id.as_str(), &*task.prompt, task.line)).collect();
        assert_eq!(named, [("1", "{{ host }} first", 2), ("2", "#2 second", 4)]);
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
            (" \n", "t has no tasks"),
        ] {
            let fault = parse_tasks("t", text).unwrap_err();
            assert!(fault.message.starts_with(message), "{fault}");
        }
    }
}
