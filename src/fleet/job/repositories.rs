//! Parses a list of repositories, and makes a job's tasks from the sources that the user has named.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::job_spec::{JobPrompts, JobSpec};
use super::task_list::{TASK_LIMIT, TaskLine, bad_line};
use crate::inventory::Host;
use crate::protocol::{CodeSource, Fault, FaultCode, RepositorySource};
use crate::session::app_server_args;

/// One repository on each line. Blank lines and comments are skipped.
pub fn parse_repositories(file: &str, text: &str) -> Result<Vec<RepositorySource>, Fault> {
    let comment = regex::Regex::new(r"(^|\s)#.*").expect("the pattern is valid");
    let mut repositories = Vec::new();
    for (number, line) in (1..).zip(text.lines()) {
        let line = comment.replace(line, "");
        // A spreadsheet may put quotes around a cell, and separators after it.
        let line = line.trim().trim_end_matches([',', ';']).trim_matches('"');
        if line.is_empty() {
            continue;
        } else if repositories.len() == TASK_LIMIT {
            return Err(bad_line(file, number, format!("a job has at most {TASK_LIMIT} tasks")));
        }
        repositories
            .push(RepositorySource::parse(line).map_err(|why| bad_line(file, number, why))?);
    }
    if repositories.is_empty() {
        return Err(Fault::new(FaultCode::BadRequest, format!("{file} has no repositories")));
    }
    Ok(repositories)
}

impl JobSpec {
    /// Makes the job work on these sources. With one prompt, each repository becomes one task for any
    /// host. A checkout, or the one repository of a task list, is where every task starts.
    pub fn start_from(mut self, mut sources: Vec<Arc<CodeSource>>) -> Result<Self, Fault> {
        // A repository that is named twice would get two tasks that push to one branch.
        let mut seen = HashSet::new();
        sources
            .retain(|source| seen.insert((source.cache_name(), source.base().map(str::to_owned))));
        match (&self.prompts, &sources[..]) {
            (_, []) => {}
            (JobPrompts::One(prompt), [first, ..])
                if matches!(**first, CodeSource::Repository(_)) =>
            {
                let names = task_names(&sources);
                let task = |(line, (source, id))| TaskLine {
                    line,
                    id,
                    prompt: prompt.clone(),
                    source: Some(source),
                    ..TaskLine::default()
                };
                let tasks = (1..).zip(sources.into_iter().zip(names)).map(task).collect();
                self.prompts = JobPrompts::Tasks { file: "repositories".to_owned(), tasks };
            }
            (_, [source]) => self.spec.workspace.start_from(source.clone()),
            _ => {
                let message = "a list of tasks takes only one --repo";
                let hint = "give each task its repository in the field `repo`";
                return Err(Fault::new(FaultCode::BadRequest, message).hint(hint));
            }
        }
        Ok(self)
    }

    /// Whether a task has a source, and some host is told of no sandbox. Codex does not trust a
    /// source's worktree, so it then only reads there unless its own configuration says otherwise.
    pub fn may_be_read_only(&self, hosts: &[Host]) -> bool {
        let has_source = self.spec.workspace.source.is_some()
            || matches!(&self.prompts, JobPrompts::Tasks { tasks, .. }
                if tasks.iter().any(|task| task.source.is_some()));
        let names_none = |host: &Host| {
            let options = self.spec.options.clone().or(&host.turn);
            let arguments = app_server_args(&host.launch.codex_args);
            options.sandbox.is_none()
                && options.permissions.is_none()
                && !arguments.iter().any(|argument| argument.starts_with("sandbox_mode"))
        };
        has_source && hosts.iter().any(names_none)
    }
}

/// The shortest names that tell the repositories apart: `name`, `owner-name`, or that with a number.
fn task_names(sources: &[Arc<CodeSource>]) -> Vec<String> {
    let names = |source: &Arc<CodeSource>| {
        let identity = source.push_url().map(|url| url.identity()).unwrap_or_default();
        let is_odd = |letter: char| !letter.is_ascii_alphanumeric() && !"-_.".contains(letter);
        let mut parts = identity.rsplit('/').map(|part| part.replace(is_odd, "-"));
        let name = parts.next().unwrap_or_default();
        [format!("{name:.45}"), format!("{:.45}-{name:.45}", parts.next().unwrap_or_default())]
    };
    let choices: Vec<_> = sources.iter().map(names).collect();
    let mut uses = HashMap::<_, usize>::new();
    choices.iter().flatten().for_each(|name| *uses.entry(name).or_default() += 1);
    // No repository's own name has a `+`.
    let choose = |(number, names): (usize, &[String; 2])| {
        let unique = names.iter().find(|name| !name.is_empty() && uses[name] == 1);
        unique.cloned().unwrap_or_else(|| format!("{}+{number}", names[0]))
    };
    (1..).zip(&choices).map(choose).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_gives_one_named_task_for_each_repository() {
        let text = "# services\nacme/api\n\n\"acme/web#next\",  # soon\ngit@example.com:other/api.git\n\
                    https://me:secret@example.com/x/y#v1\nexample.com/x/y#v2\n/srv/my git/z.git/\n";
        let source = |repository| Arc::new(CodeSource::Repository(repository));
        let sources: Vec<_> =
            parse_repositories("r", text).unwrap().into_iter().map(source).collect();
        let tasks: Vec<_> = task_names(&sources)
            .iter()
            .zip(&sources)
            .map(|(name, url)| format!("{name} {url}"))
            .collect();
        let expected = [
            "acme-api https://github.com/acme/api.git",
            "web https://github.com/acme/web.git#next",
            "other-api git@example.com:other/api.git",
            "y+4 https://example.com/x/y#v1",
            "y+5 https://example.com/x/y#v2",
            "z /srv/my git/z.git/",
        ];
        assert_eq!(tasks, expected);
    }

    #[test]
    fn a_bad_line_is_named_and_never_repeated() {
        for line in [
            "secret",
            "./secret",
            "--upload-pack=secret:x",
            "a/b secret",
            "a/b#secret:refs/heads/x",
            "https://me:secret#1@example.com/a",
            "https://example.com/a?token=secret",
        ] {
            let message = parse_repositories("r", &format!("a/b\n{line}")).unwrap_err().message;
            assert!(message.starts_with("r:2: ") && !message.contains("secret"), "{message}");
        }
    }
}
