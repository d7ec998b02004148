//! `--template`: a prompt filled in for one host.

use bytes::BufMut;
use minijinja::{Environment, ErrorKind, UndefinedBehavior};
use serde_json::json;

use super::check_prompt;
use crate::inventory::Host;
use crate::protocol::{Code, Fault, PROMPT_BYTES, PROMPT_LIMIT};

const MAX_STEPS: u64 = 1_000_000;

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
    environment.set_fuel(Some(MAX_STEPS));
    let mut prompt = Vec::new().limit(PROMPT_BYTES).writer();
    let names = minijinja::value::Serde(&names);
    let filled = environment.template_from_str(template);
    if let Err(error) = filled.and_then(|it| it.render_captured_to(names, &mut prompt)) {
        return Err(explain(&error, template, host));
    }
    let prompt = String::from_utf8(prompt.into_inner().into_inner()).expect("it was given text");
    check_prompt(&prompt).map(|()| prompt)
}

/// A template that gives exactly `text`.
pub fn literal_template(text: &str) -> String {
    let openings = regex::Regex::new(r"\{[{%#]").expect("the pattern is valid");
    openings.replace_all(text, r#"{{ "$0" }}"#).into_owned()
}

fn explain(error: &minijinja::Error, template: &str, host: &Host) -> Fault {
    let part = error.range().and_then(|range| template.get(range)).unwrap_or_default();
    let what = match error.kind() {
        ErrorKind::UndefinedError => format!("{part} is not defined for {}", host.name),
        ErrorKind::OutOfFuel => format!("it takes more than {MAX_STEPS} steps"),
        ErrorKind::WriteFailure => format!("it makes more than {PROMPT_LIMIT} characters"),
        kind => format!("{kind}: {}", error.detail().unwrap_or(part)),
    };
    let line = error.line().unwrap_or(1);
    Fault::new(Code::BadRequest, format!("line {line} of the template: {what}"))
        .hint("a template has {{ host }}, {{ groups }}, {{ task }} and {{ vars.NAME }}")
}
