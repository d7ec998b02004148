//! `--template`: a prompt filled in for one host.

use minijinja::{Environment, ErrorKind, UndefinedBehavior};
use serde_json::json;

use super::check_prompt;
use crate::inventory::Host;
use crate::protocol::{Code, Fault};

/// The template sees `host`, `groups`, `task` and `vars`, and each of the vars by its own name too.
/// A name that is not there is an error.
pub(super) fn render(template: &str, host: &Host, task: Option<&str>) -> Result<String, Fault> {
    let mut names = host.vars.clone();
    let ours =
        [("host", json!(host.name)), ("groups", json!(host.groups)), ("vars", json!(host.vars))];
    names.extend(
        ours.into_iter()
            .chain(task.map(|task| ("task", json!(task))))
            .map(|(name, value)| (name.to_owned(), value)),
    );

    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_debug(true);
    let prompt =
        environment.render_str(template, minijinja::value::Serde(&names)).map_err(|error| {
            let line = error.line().unwrap_or(1);
            let part = error.range().and_then(|range| template.get(range)).unwrap_or_default();
            let what = match error.kind() {
                ErrorKind::UndefinedError => format!("{part} is not defined for {}", host.name),
                kind => format!("{kind}: {}", error.detail().unwrap_or(part)),
            };
            Fault::new(Code::BadRequest, format!("line {line} of the template: {what}"))
                .hint("a template has {{ host }}, {{ groups }}, {{ task }} and {{ vars.NAME }}")
        })?;
    check_prompt(&prompt).map(|()| prompt)
}
