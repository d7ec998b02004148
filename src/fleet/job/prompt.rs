//! Checks a prompt, and fills in a `--template` prompt for one host. No I/O.

use bytes::BufMut;
use minijinja::{Environment, ErrorKind, UndefinedBehavior};
use serde_json::json;

use crate::inventory::Host;
use crate::journal::TurnPlan;
use crate::protocol::{Fault, FaultCode, PROMPT_BYTES, PROMPT_LIMIT, TurnSpec};

const MAX_STEPS: u64 = 1_000_000;

pub fn check_prompt(prompt: &str) -> Result<(), Fault> {
    if prompt.trim().is_empty() {
        return Err(Fault::new(FaultCode::BadRequest, "the prompt is empty"));
    }
    let length = prompt.chars().count();
    if length > PROMPT_LIMIT {
        let message = format!("the prompt has {length} characters, and Codex takes {PROMPT_LIMIT}");
        return Err(Fault::new(FaultCode::TooLarge, message)
            .hint("put the long part in a file on the hosts, and name the file in the prompt"));
    }
    Ok(())
}

/// The plan's spec, with the host's default options and its template filled in.
pub fn spec_for(plan: &TurnPlan, host: &Host) -> Result<TurnSpec, Fault> {
    let mut spec = host.with_defaults(plan.spec.clone());
    if plan.is_template {
        spec.prompt = render_template(&spec.prompt, host, plan.task.as_deref())?.into();
    }
    Ok(spec)
}

/// The template sees `host`, `groups`, `task` and `vars`, and each of the vars by its own name too.
/// An undefined name is an error.
pub(super) fn render_template(
    template: &str,
    host: &Host,
    task: Option<&str>,
) -> Result<String, Fault> {
    let mut names = host.vars.clone();
    names.insert("host".to_owned(), json!(host.name));
    names.insert("groups".to_owned(), json!(host.groups));
    names.insert("vars".to_owned(), json!(host.vars));
    names.extend(task.map(|task| ("task".to_owned(), json!(task))));

    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_debug(true);
    environment.set_fuel(Some(MAX_STEPS));
    let mut prompt = Vec::new().limit(PROMPT_BYTES).writer();
    let names = minijinja::value::Serde(&names);
    let failed = |error| explain(&error, template, host);
    let parsed = environment.template_from_str(template).map_err(failed)?;
    parsed.render_captured_to(names, &mut prompt).map_err(failed)?;
    let prompt =
        String::from_utf8(prompt.into_inner().into_inner()).expect("a template renders text");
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
    Fault::new(FaultCode::BadRequest, format!("line {line} of the template: {what}"))
        .hint("a template has {{ host }}, {{ groups }}, {{ task }} and {{ vars.NAME }}")
}
