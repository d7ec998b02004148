//! What users hand us beside flags: durations, files, prompts and JSON.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use clap::{Args, ValueHint};
use serde_json::Value;

use super::Error;
use crate::fleet::job::check_prompt;
use crate::protocol::{ApprovalPolicy, PROMPT_BYTES, Sandbox, TurnOptions};
use crate::text;

/// The largest file of params or schema, in bytes.
const JSON_LIMIT: u64 = 16 << 20;

#[derive(Args)]
pub struct Prompt {
    /// The prompt, or - to read it from stdin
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
    /// The params as JSON, or - to read them from stdin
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

    pub fn read(&self) -> Result<Arc<str>, Error> {
        let read = |path: &Path| {
            read_text(path, PROMPT_BYTES as u64)
                .map(|text| text.trim_end().trim_start_matches('\n').to_owned())
        };
        let prompt = match (self.words.as_deref().or(self.text.as_deref()), &self.prompt_file) {
            (Some("-"), _) => read(Path::new("-"))?,
            (Some(words), _) => words.to_owned(),
            (None, Some(path)) => read(path)?,
            (None, None) => {
                return Err(Error::usage("no prompt")
                    .hint("give it as an argument, with --prompt-file, or as - on stdin"));
            }
        };
        check_prompt(&prompt)?;
        Ok(prompt.into())
    }
}

impl From<Options> for TurnOptions {
    fn from(Options { model, effort, sandbox, approval_policy, permissions }: Options) -> Self {
        Self { model, effort, sandbox, approval_policy, permissions }
    }
}

impl Params {
    /// An empty object if none are given.
    pub fn read(&self) -> Result<Value, Error> {
        match (self.text.as_deref().or(self.params_json.as_deref()), &self.params_file) {
            (Some("-"), _) => read_json(Path::new("-")),
            (Some(text), _) => parse_json("the params", text),
            (None, Some(path)) => read_json(path),
            (None, None) => Ok(serde_json::json!({})),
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
    let mut bytes = Vec::new();
    let read = match path.to_str() {
        Some("-") => std::io::stdin().take(limit + 1).read_to_end(&mut bytes),
        _ => {
            std::fs::File::open(path).and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
        }
    };
    read.map_err(|error| Error::usage(format!("cannot read {name}: {error}")))?;
    if bytes.len() as u64 > limit {
        return Err(Error::usage(format!("{name} is too large: the limit is {} MiB", limit >> 20)));
    }
    text::decode(&bytes)
        .map_err(|why| Error::usage(format!("{name}:{}: {why}", why.line)).hint("save it as UTF-8"))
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
