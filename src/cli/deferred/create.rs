//! `deferred create`: builds an intent from a prompt or JSON params, and queues it on every host.

use std::path::{Path, PathBuf};

use jiff::ZonedDateTime;
use serde::Deserialize;
use serde_json::json;

use super::{display, due_time, preview};
use crate::cli::input::{self, PromptArgs};
use crate::cli::turn::{JobArgs, warn_of_unfollowed_race};
use crate::cli::turn_spec::TurnSpecArgs;
use crate::cli::{CommandContext, CommandResult, usage_error};
use crate::fleet::Fleet;
use crate::fleet::deferred::{FleetQueues, RunPlanner};
use crate::fleet::job::JobSpec;
use crate::ops::deferred::IntentDraft;
use crate::protocol::Refetch;
use crate::protocol::deferred::{QueueMode, format_time};
use crate::text::quote;

/// Queue a prompt on every host, under one id; its turns are a job
#[derive(clap::Args)]
#[command(after_help = "Examples:
  codex-fleet -i fleet.toml deferred create \"Summarize last night's CI\" --at 09:00
  codex-fleet -i fleet.toml deferred create --params-json '{\"target\": {\"kind\": \"automation\", \"automation\": \"audit\"}}'")]
pub struct DeferredCreateArgs {
    #[command(flatten)]
    prompt: PromptArgs,
    /// When to run it: 2h, 09:00, or a date with or without an offset [default: now]
    #[arg(long, value_name = "WHEN")]
    at: Option<String>,
    /// Its id; the same one again creates it only where it is missing [default: a random one]
    #[arg(long)]
    id: Option<String>,
    /// The params of deferred.create, or - to read them from stdin, in place of a prompt
    #[arg(long, value_name = "JSON")]
    params_json: Option<String>,
    /// Read the params from a file
    #[arg(long, value_name = "FILE", conflicts_with = "params_json")]
    params_file: Option<PathBuf>,
    #[command(flatten)]
    spec: TurnSpecArgs,
    #[command(flatten)]
    job: JobArgs,
}

impl DeferredCreateArgs {
    pub async fn run(self, context: &CommandContext, mode: Option<QueueMode>) -> CommandResult {
        let now = ZonedDateTime::now();
        let sources = self.spec.sources().await?;
        let options = self.job.add_to(JobSpec::of(""));
        let is_race = options.first_wins;
        let (mut draft, named) = self.into_draft(context, &now)?;
        let id = draft.id().to_owned();
        let planner = RunPlanner::new(&id, &mut draft.run, options, sources, Refetch::IfPossible)?;
        let hosts = context.hosts()?;
        planner.plan(&mut draft.run, &hosts)?;
        let due = draft.run_at().map_or("now".to_owned(), |time| due_time::describe(time, &now));
        if context.global.dry_run {
            return context
                .dry_run(preview(&draft.run, &hosts, &format!("queue, due {due}")))
                .await;
        } else if is_race {
            warn_of_unfollowed_race();
        }
        let id = quote(&id).to_string();
        let pull = match draft.run.has_many_tasks() {
            true => format!("`codex-fleet job wait {id}`"),
            false => context.hint_context().on_hosts(&format!("deferred pull {id}")),
        };
        let show = display::created(due).advice(move |report| {
            let made = report.entries.iter().filter(|entry| entry.outcome.error.is_none()).count();
            let mut lines = Vec::from_iter((made > 0).then(|| format!("{pull} gets the answers.")));
            if made > 0 && made < report.entries.len() {
                lines.push(format!(
                    "The same command with `--id {id}` adds it where it is missing."
                ));
            }
            lines
        });
        let mode = mode.or(named).unwrap_or_default();
        let create = async |fleet: Fleet| {
            let jobs = context.jobs(fleet.without_reporting())?;
            let queues = FleetQueues { fleet, mode, inventory: context.inventory_path()? };
            queues.create(&jobs, &hosts, draft, &planner).await
        };
        context.run_and_print(show, create).await
    }

    /// Also returns the mode that the params name.
    fn into_draft(
        self,
        context: &CommandContext,
        now: &ZonedDateTime,
    ) -> CommandResult<(IntentDraft, Option<QueueMode>)> {
        let spec = self.spec.into_spec()?;
        let given: Option<serde_json::Value> =
            match (self.params_json.as_deref(), &self.params_file) {
                (Some("-"), _) => Some(input::read_json(Path::new("-"))?),
                (Some(text), _) => Some(input::parse_json("the params", text)?),
                (None, path) => path.as_deref().map(input::read_json).transpose()?,
            };
        let mut params = match given {
            Some(_) if self.prompt.is_given() => {
                return Err(usage_error("give a prompt or the params, not both"));
            }
            Some(params) if params["target"].is_object() => params,
            Some(_) => return Err(usage_error("the params need a `target` object")),
            None => {
                let prompt = self.prompt.read_as(context, self.job.syntax())?;
                json!({"target": {"kind": "turn", "prompt": prompt}})
            }
        };
        let at = self.at.filter(|at| at.trim() != "now");
        if let Some(at) = &at {
            params["runAt"] = format_time(due_time::parse(at, now).map_err(usage_error)?).into();
        }
        if let Some(id) = self.id {
            params["id"] = id.into();
        }
        let mode = params.get("mode").filter(|mode| !mode.is_null()).map(QueueMode::deserialize);
        let mode = mode.transpose().map_err(|error| usage_error(format!("mode: {error}")))?;
        let mut draft = IntentDraft::new(params, spec, now.time_zone())?;
        if let Some(at) = at {
            draft = draft.by_our_clock(due_time::delay(&at).map(|span| span.to_string()));
        }
        Ok((draft, mode))
    }
}
