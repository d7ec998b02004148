//! What users hand us beside flags: durations, files, prompts and JSON.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use clap::{Args, ValueHint};
use serde_json::Value;

use super::{Context, Error, output, stdin};
use crate::fleet::job::{check_prompt, literal_template};
use crate::protocol::{ApprovalPolicy, PROMPT_BYTES, Sandbox, TurnOptions};
use crate::text;

/// The largest file of params or schema, in bytes.
const JSON_LIMIT: u64 = 16 << 20;

#[derive(Args)]
pub struct Prompt {
    /// The prompt, or - to read it from stdin; text that is piped in is appended
    #[arg(value_name = "PROMPT")]
    words: Option<String>,
    /// The prompt, as an option
    #[arg(
        long = "prompt",
        value_name = "TEXT",
        conflicts_with = "words",
        hide = true,
        allow_hyphen_values = true
    )]
    text: Option<String>,
    /// Read the prompt from a file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["words", "text"], value_hint = ValueHint::FilePath)]
    prompt_file: Option<PathBuf>,
}

/// How a prompt is read. Text that is piped in beside a template is never filled in.
#[derive(Clone, Copy)]
pub enum PromptSyntax {
    Text,
    Template,
}

/// Whatever is left out, the inventory decides, and then the host's own Codex configuration.
#[derive(Args)]
pub struct Options {
    /// The model
    #[arg(long)]
    model: Option<String>,
    /// The reasoning effort, such as low or high
    #[arg(long)]
    effort: Option<String>,
    /// What the turn's commands may touch
    #[arg(long, value_name = "MODE")]
    sandbox: Option<Sandbox>,
    /// When Codex asks before it acts
    #[arg(long, value_name = "POLICY")]
    approval_policy: Option<ApprovalPolicy>,
    /// A permission profile of the hosts' configuration, in place of --sandbox
    #[arg(long, value_name = "PROFILE", conflicts_with = "sandbox")]
    permissions: Option<String>,
}

#[derive(Args)]
pub struct Params {
    /// The params as JSON [default: what is piped in, or {}]
    #[arg(value_name = "JSON")]
    text: Option<String>,
    /// The params, as an option
    #[arg(long, value_name = "JSON", conflicts_with = "text")]
    params_json: Option<String>,
    /// Read the params from a file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["text", "params_json"], value_hint = ValueHint::FilePath)]
    params_file: Option<PathBuf>,
}

impl Prompt {
    pub fn is_given(&self) -> bool {
        self.words.is_some() || self.text.is_some() || self.prompt_file.is_some()
    }

    /// The prompt, followed by whatever is piped in.
    pub fn read(&self, context: &Context) -> Result<Arc<str>, Error> {
        self.read_as(context, PromptSyntax::Text)
    }

    pub fn read_as(&self, context: &Context, syntax: PromptSyntax) -> Result<Arc<str>, Error> {
        let read = |path: &Path| read_text(path, PROMPT_BYTES as u64).map(|text| trimmed(&text));
        let given = match (self.words.as_deref().or(self.text.as_deref()), &self.prompt_file) {
            (Some("-"), _) => {
                Some(take_into_prompt(read_text(Path::new("-"), PROMPT_BYTES as u64)?))
            }
            (Some(words), _) => Some(words.to_owned()),
            (None, path) => path.as_deref().map(read).transpose()?,
        };
        let prompt = match given {
            Some(given) => {
                check_prompt(&given)?;
                given + &piped_appendix(context, syntax)?
            }
            None => piped_prompt(context)?.ok_or_else(|| {
                Error::usage("no prompt")
                    .hint("give it as an argument, with --prompt-file, or on stdin")
            })?,
        };
        check_prompt(&prompt)?;
        Ok(prompt.into())
    }
}

/// What to append to a prompt for the text that is piped in, in the form that `codex exec` uses.
/// It is empty if there is none.
pub fn piped_appendix(context: &Context, syntax: PromptSyntax) -> Result<String, Error> {
    let Some(piped) = piped_prompt(context)? else { return Ok(String::new()) };
    let appendix = format!("\n\n<stdin>\n{piped}\n</stdin>");
    Ok(match syntax {
        PromptSyntax::Text => appendix,
        PromptSyntax::Template => literal_template(&appendix),
    })
}

fn piped_prompt(context: &Context) -> Result<Option<String>, Error> {
    Ok(stdin::piped_text(context, PROMPT_BYTES as u64)?.map(take_into_prompt))
}

/// Trims text from stdin, and says on stderr how much there was.
fn take_into_prompt(piped: String) -> String {
    let bytes = text::count(piped.len(), "byte");
    let piped = trimmed(&piped);
    let lines = text::count(piped.lines().count(), "line");
    output::err(format_args!("Took {bytes} ({lines}) from stdin into the prompt."));
    piped
}

fn trimmed(prompt: &str) -> String {
    prompt.trim_end().trim_start_matches('\n').to_owned()
}

impl From<Options> for TurnOptions {
    fn from(Options { model, effort, sandbox, approval_policy, permissions }: Options) -> Self {
        Self { model, effort, sandbox, approval_policy, permissions }
    }
}

impl Params {
    /// An empty object if none are given or piped in.
    pub fn read(&self, context: &Context) -> Result<Value, Error> {
        match (self.text.as_deref().or(self.params_json.as_deref()), &self.params_file) {
            (Some("-"), _) => read_json(Path::new("-")),
            (Some(text), _) => parse_json("the params", text),
            (None, Some(path)) => read_json(path),
            (None, None) => match stdin::piped_text(context, JSON_LIMIT)? {
                Some(piped) => parse_json("stdin", &piped)
                    .map_err(|error| error.hint("stdin gives the params; -n leaves it unread")),
                None => Ok(serde_json::json!({})),
            },
        }
    }
}

/// `90`, `90s`, `1h30m`, `2d`.
pub fn duration(text: &str) -> Result<Duration, String> {
    let span = || {
        text.parse::<jiff::Span>()
            .ok()?
            .to_duration(jiff::SpanRelativeTo::days_are_24_hours())
            .ok()?
            .try_into()
            .ok()
    };
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.or_else(span).ok_or_else(|| "a duration looks like 90s, 15m or 1h30m".to_owned())
}

/// A UTF-8 file of at most `limit` bytes; `-` is stdin.
pub fn read_text(path: &Path, limit: u64) -> Result<String, Error> {
    let name = name_of(path);
    stdin::mark_read(path);
    if path == "-" {
        return stdin::read_for_dash(|stdin| read_text_from(stdin, &name, limit));
    }
    let file = std::fs::File::open(path).map_err(|error| unreadable(&name, &error))?;
    read_text_from(file, &name, limit)
}

pub fn read_text_from(source: impl Read, name: &str, limit: u64) -> Result<String, Error> {
    let mut bytes = Vec::new();
    source.take(limit + 1).read_to_end(&mut bytes).map_err(|error| unreadable(name, &error))?;
    if bytes.len() as u64 > limit {
        return Err(Error::usage(format!("{name} is too large: the limit is {} MiB", limit >> 20)));
    }
    text::decode(&bytes)
        .map_err(|why| Error::usage(format!("{name}:{}: {why}", why.line)).hint("save it as UTF-8"))
}

fn unreadable(name: &str, error: &std::io::Error) -> Error {
    Error::usage(format!("cannot read {name}: {error}"))
}

pub fn read_json(path: &Path) -> Result<Value, Error> {
    parse_json(&name_of(path), &read_text(path, JSON_LIMIT)?)
}

pub fn parse_json(name: &str, text: &str) -> Result<Value, Error> {
    serde_json::from_str(text).map_err(|error| Error::usage(format!("{name}: not JSON: {error}")))
}

pub fn name_of(path: &Path) -> String {
    if path == "-" { "stdin".to_owned() } else { path.display().to_string() }
}
