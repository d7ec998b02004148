//! The arguments that several commands share (a prompt, turn options and JSON params), and how
//! their text is read from the command line, a file or stdin.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::{Args, ValueHint};
use serde::de::DeserializeOwned;

use super::{CommandContext, CommandResult, output, stdin, usage_error};
use crate::fleet::job::{check_prompt, literal_template};
use crate::protocol::{ApprovalPolicy, Fault, JsonText, PROMPT_BYTES, SandboxMode, TurnOptions};
use crate::text;

const JSON_LIMIT: u64 = 16 << 20;

#[derive(Args)]
pub struct PromptArgs {
    /// The prompt, or - to read it from stdin; text that is piped in is appended
    #[arg(value_name = "PROMPT")]
    positional: Option<String>,
    /// The prompt, as codex-toys takes it
    #[arg(long, value_name = "TEXT", conflicts_with = "positional")]
    #[arg(hide = true, allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Read the prompt from a file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["positional", "prompt"], value_hint = ValueHint::FilePath)]
    prompt_file: Option<PathBuf>,
}

/// Whether a prompt is a template. Text that is piped in after a template is never filled in.
#[derive(Clone, Copy)]
pub enum PromptSyntax {
    Text,
    Template,
}

/// An option that is not given comes from the inventory, or else the host's Codex configuration.
#[derive(Args)]
pub struct TurnOptionArgs {
    /// The model to use
    #[arg(long)]
    model: Option<String>,
    /// The reasoning effort, such as low or high
    #[arg(long)]
    effort: Option<String>,
    /// What the turn's commands may read and write
    #[arg(long, value_name = "MODE")]
    sandbox: Option<SandboxMode>,
    /// When Codex asks for approval before it acts
    #[arg(long, value_name = "POLICY")]
    approval_policy: Option<ApprovalPolicy>,
    /// A permission profile of the hosts' configuration, in place of --sandbox
    #[arg(long, value_name = "PROFILE", conflicts_with = "sandbox")]
    permissions: Option<String>,
}

#[derive(Args)]
pub struct ParamsArgs {
    /// The params as JSON [default: what is piped in, or {}]
    #[arg(value_name = "JSON")]
    text: Option<String>,
    /// The params as JSON, given as an option
    #[arg(long, value_name = "JSON", conflicts_with = "text")]
    params_json: Option<String>,
    /// Read the params from a file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["text", "params_json"], value_hint = ValueHint::FilePath)]
    params_file: Option<PathBuf>,
}

impl PromptArgs {
    pub fn is_given(&self) -> bool {
        self.positional.is_some() || self.prompt.is_some() || self.prompt_file.is_some()
    }

    /// The prompt, followed by whatever is piped in.
    pub fn read(&self, context: &CommandContext) -> CommandResult<Arc<str>> {
        self.read_as(context, PromptSyntax::Text)
    }

    pub fn read_as(
        &self,
        context: &CommandContext,
        syntax: PromptSyntax,
    ) -> CommandResult<Arc<str>> {
        let read = |path: &Path| read_text(path, PROMPT_BYTES as u64);
        let argument = self.positional.as_deref().or(self.prompt.as_deref());
        let given = match (argument, &self.prompt_file) {
            (Some("-"), _) => Some(take_into_prompt(read(Path::new("-"))?)),
            (Some(text), _) => Some(text.to_owned()),
            (None, path) => path.as_deref().map(read).transpose()?.as_deref().map(trimmed),
        };
        let hint = "give it as an argument, with --prompt-file, or on stdin";
        let prompt = match given {
            Some(given) => {
                check_prompt(&given)?;
                given + &piped_appendix(context, syntax)?
            }
            None => piped_prompt(context)?.ok_or_else(|| usage_error("no prompt").hint(hint))?,
        };
        check_prompt(&prompt)?;
        Ok(prompt.into())
    }
}

/// The piped text between `<stdin>` tags, as `codex exec` appends it. Empty if nothing is piped in.
pub fn piped_appendix(context: &CommandContext, syntax: PromptSyntax) -> CommandResult<String> {
    let Some(piped) = piped_prompt(context)? else { return Ok(String::new()) };
    let appendix = format!("\n\n<stdin>\n{piped}\n</stdin>");
    Ok(match syntax {
        PromptSyntax::Text => appendix,
        PromptSyntax::Template => literal_template(&appendix),
    })
}

fn piped_prompt(context: &CommandContext) -> CommandResult<Option<String>> {
    Ok(piped_text(context, PROMPT_BYTES as u64)?.map(take_into_prompt))
}

/// Trims text from stdin, and says on stderr how much there was.
fn take_into_prompt(piped: String) -> String {
    let bytes = text::pluralize(piped.len(), "byte");
    let piped = trimmed(&piped);
    let lines = text::pluralize(piped.lines().count(), "line");
    output::write_stderr(format_args!("Took {bytes} ({lines}) from stdin into the prompt."));
    piped
}

fn trimmed(prompt: &str) -> String {
    prompt.trim_end().trim_start_matches('\n').to_owned()
}

impl From<TurnOptionArgs> for TurnOptions {
    fn from(args: TurnOptionArgs) -> Self {
        let TurnOptionArgs { model, effort, sandbox, approval_policy, permissions } = args;
        Self { model, effort, sandbox, approval_policy, permissions }
    }
}

impl ParamsArgs {
    /// The params, or an empty object if none are given or piped in.
    pub fn read(&self, context: &CommandContext) -> CommandResult<JsonText> {
        Ok(self.read_if_given(context)?.unwrap_or_else(|| JsonText::of(serde_json::json!({}))))
    }

    pub fn read_if_given(&self, context: &CommandContext) -> CommandResult<Option<JsonText>> {
        let params = match (self.text.as_deref().or(self.params_json.as_deref()), &self.params_file)
        {
            (Some("-"), _) => read_json(Path::new("-")),
            (Some(text), _) => parse_json("the params", text),
            (None, Some(path)) => read_json(path),
            (None, None) => match piped_text(context, JSON_LIMIT)? {
                Some(piped) => parse_json("stdin", &piped)
                    .map_err(|error| error.hint("stdin gives the params; -n leaves it unread")),
                None => return Ok(None),
            },
        };
        params.map(Some)
    }
}

/// The text that is piped in, of at most `limit` bytes. `None` if there is none, or it is blank.
fn piped_text(context: &CommandContext, limit: u64) -> CommandResult<Option<String>> {
    let Some(piped) = stdin::piped(context) else { return Ok(None) };
    let notice = "Waiting for stdin to end, since it is a pipe; -n leaves it unread.";
    let text = stdin::with_notice_if_slow(notice, || read_text_from(piped, "stdin", limit))
        .map_err(|error| error.hint("stdin is read as UTF-8 text; -n leaves it unread"))?;
    Ok(Some(text).filter(|text| !text.trim().is_empty()))
}

/// Reads a text file of at most `limit` bytes. The path `-` means stdin.
pub fn read_text(path: &Path, limit: u64) -> CommandResult<String> {
    let name = display_name(path);
    stdin::mark_read(path);
    if path == "-" {
        return stdin::read_for_dash(|stdin| read_text_from(stdin, &name, limit));
    }
    let file = std::fs::File::open(path).map_err(|error| unreadable(&name, &error))?;
    read_text_from(file, &name, limit)
}

fn read_text_from(source: impl Read, name: &str, limit: u64) -> CommandResult<String> {
    let mut bytes = Vec::new();
    source.take(limit + 1).read_to_end(&mut bytes).map_err(|error| unreadable(name, &error))?;
    if bytes.len() as u64 > limit {
        return Err(usage_error(format!("{name} is too large: the limit is {} MiB", limit >> 20)));
    }
    text::decode(&bytes)
        .map_err(|why| usage_error(format!("{name}:{}: {why}", why.line)).hint("save it as UTF-8"))
}

fn unreadable(name: &str, error: &std::io::Error) -> Fault {
    usage_error(format!("cannot read {name}: {error}"))
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> CommandResult<T> {
    parse_json(&display_name(path), &read_text(path, JSON_LIMIT)?)
}

pub fn parse_json<T: DeserializeOwned>(name: &str, text: &str) -> CommandResult<T> {
    serde_json::from_str(text).map_err(|error| usage_error(format!("{name}: not JSON: {error}")))
}

pub fn display_name(path: &Path) -> String {
    if path == "-" { "stdin".to_owned() } else { path.display().to_string() }
}
