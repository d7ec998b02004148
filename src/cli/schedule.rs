//! The `schedule` commands: parses the arguments, calls the fleet's queues and prints the results.

use std::time::Duration;

use indexmap::IndexMap;
use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::input::PromptArgs;
use super::output::table::{self, TableCell};
use super::output::{EntryText, ResultPresentation};
use super::turn::{JobArgs, warn_of_unfollowed_race};
use super::turn_spec::TurnSpecArgs;
use super::{CommandContext, CommandResult, deferred};
use crate::fleet::FleetReport;
use crate::fleet::deferred::{FleetQueues, RunPlanner};
use crate::fleet::job::JobSpec;
use crate::ops::deferred::{RunDraft, ScheduleDraft};
use crate::protocol::deferred::{
    AddedSchedule, QueueMode, Recurrence, ScheduleListing, ScheduleName, ScheduleStatus,
    check_schedule_name, target_title,
};
use crate::protocol::{HintContext, Refetch, TurnSpec};
use crate::text::{one_line, parse_duration, pluralize};

/// Run a prompt again and again on the hosts, with no controller alive
#[derive(clap::Args)]
#[command(after_help = "Examples:
  codex-fleet -i fleet.toml schedule add deps \"Update the dependencies\" --cron '0 2 * * *'
  codex-fleet -i fleet.toml schedule list")]
pub struct ScheduleArgs {
    #[command(subcommand)]
    command: Option<ScheduleCommand>,
}

#[derive(clap::Subcommand)]
enum ScheduleCommand {
    Add(Box<ScheduleAddArgs>),
    /// List the schedules, with their last and next runs
    #[command(alias = "ls", after_help = "Example:\n  codex-fleet -i fleet.toml schedule list")]
    List,
    /// Remove a schedule; a run that has started goes on, and earlier runs keep their results
    #[command(
        alias = "rm",
        after_help = "Example:\n  codex-fleet -i fleet.toml schedule remove deps"
    )]
    Remove {
        /// The schedule's name
        name: String,
    },
}

/// Give every host a schedule; each of its times is a job, in a worktree if it can write
#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("times").args(["cron", "every"]).required(true)))]
#[command(after_help = "Examples:
  codex-fleet -i fleet.toml schedule add lint \"Fix the warnings\" --cron '0 2 * * MON-FRI' --sandbox workspace-write
  codex-fleet -i fleet.toml schedule add disk \"How full is the disk?\" --every 6h --now")]
struct ScheduleAddArgs {
    /// Its name, which job commands take for its latest run
    name: String,
    #[command(flatten)]
    prompt: PromptArgs,
    /// When to run: minute, hour, day, month and weekday, or a word such as @daily
    #[arg(long, value_name = "EXPR")]
    cron: Option<String>,
    /// Run at each multiple of this duration, such as 30m; 1h is on the hour, in UTC
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    every: Option<Duration>,
    /// The time zone of --cron, such as Europe/Berlin [default: this machine's]
    #[arg(long, value_name = "ZONE", value_parser = TimeZone::get)]
    time_zone: Option<TimeZone>,
    /// Also run it once at once
    #[arg(long)]
    now: bool,
    /// Replace a different schedule that has this name
    #[arg(long)]
    replace: bool,
    #[command(flatten)]
    spec: TurnSpecArgs,
    #[command(flatten)]
    job: JobArgs,
}

impl ScheduleArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        match self.command.unwrap_or(ScheduleCommand::List) {
            ScheduleCommand::Add(add) => add.run(context).await,
            ScheduleCommand::List => {
                let list = async |fleet, hosts: &[_]| {
                    Ok(FleetQueues::new(fleet).list_schedules(hosts).await)
                };
                context.run_on_hosts("list the schedules", listed(), list).await
            }
            ScheduleCommand::Remove { name } => {
                check_schedule_name(&name)?;
                let show = ResultPresentation::each_result(|ScheduleName { name }| {
                    EntryText::stdout(format!("removed {name}"))
                });
                let remove = async |fleet, hosts: &[_]| {
                    Ok(FleetQueues::new(fleet).remove_schedule(hosts, &name).await)
                };
                context.run_on_hosts(&format!("remove the schedule {name}"), show, remove).await
            }
        }
    }
}

impl ScheduleAddArgs {
    async fn run(self, context: &CommandContext) -> CommandResult {
        context.require_chosen_hosts()?;
        let zone = self.time_zone.unwrap_or_else(TimeZone::system);
        let times = match self.every {
            Some(interval) => Recurrence::every(interval, zone)?,
            None => Recurrence::cron(&self.cron.unwrap_or_default(), zone)?,
        };
        let sources = self.spec.sources().await?;
        let spec = self.spec.into_spec()?;
        let spec = TurnSpec { prompt: self.prompt.read_as(context, self.job.syntax())?, ..spec };
        let now = Timestamp::now();
        let next = describe_times(&times, times.times_after(now).take(3));
        let mut draft = ScheduleDraft::new(self.name.clone(), times, RunDraft::of_turn(spec)?)?;
        draft.replace = self.replace;
        draft.run_now_as = self.now.then_some(now);
        let options = self.job.add_to(JobSpec::of(""));
        let is_race = options.first_wins;
        let hosts = context.hosts()?;
        RunPlanner::new(&self.name, &mut draft.run, options, sources, Refetch::Always)?
            .plan(&mut draft.run, &hosts)?;
        if context.global.dry_run {
            let action = format!("schedule {} for {next}", self.name);
            return context.dry_run(deferred::preview(&draft.run, &hosts, &action)).await;
        } else if is_race {
            warn_of_unfollowed_race();
        }

        let hints = context.hint_context();
        let collect = hints.on_hosts("deferred collect");
        let mut advice = vec![format!("{collect} brings the results of its runs.")];
        advice.extend(
            self.now.then(|| format!("`codex-fleet job wait {}` follows the first.", self.name)),
        );
        let show = ResultPresentation::each_result(move |added| describe_added(added, &hints));
        let show = show.advice(move |report| {
            let is_added = report.entries.iter().any(|entry| entry.outcome.error.is_none());
            if is_added { advice.clone() } else { Vec::new() }
        });
        let add = async |fleet| {
            let (queues, journal) = deferred::queues_and_journal(context, fleet, QueueMode::Local)?;
            Ok(queues.add_schedule(&journal, &hosts, draft).await)
        };
        context.run_and_print(show, add).await
    }
}

pub(super) fn describe_added(added: &AddedSchedule, hints: &HintContext) -> EntryText {
    let ScheduleStatus { schedule, next, tasks, .. } = &added.schedule;
    let next = describe_times(&schedule.times, next.iter().copied());
    let mut notes = Vec::new();
    for warning in &added.warnings {
        notes.push(format!("warning: {warning}"));
        notes.extend(warning.hint.iter().map(|hint| format!("hint: {}", hint.completed(hints))));
    }
    let tasks = match tasks.as_deref() {
        None => String::new(),
        Some([]) => "\ntasks: none, since the other hosts have them all".to_owned(),
        Some(names) => format!("\ntasks: {}", one_line(&names.join(", "), 400)),
    };
    let stdout =
        format!("{} {}: {}\nnext: {next}{tasks}", added.action, schedule.name, schedule.times);
    EntryText { stdout, stderr: notes.join("\n") }
}

/// One row for each schedule and state, with the hosts that share them.
fn listed() -> ResultPresentation<ScheduleListing> {
    let table = |report: &FleetReport<ScheduleListing>| {
        let mut rows = IndexMap::<_, Vec<_>>::new();
        for (subject, listing) in report.results() {
            for ScheduleStatus { schedule, next, last_run, tasks } in &listing.schedules {
                let tasks = tasks.as_ref().map(|names| pluralize(names.len(), "task") + ": ");
                let cells = [
                    schedule.times.to_string(),
                    last_run.as_ref().map_or("none".to_owned(), |run| run.status.to_string()),
                    describe_times(&schedule.times, next.first().copied()),
                    tasks.unwrap_or_default() + &one_line(&target_title(&schedule.target), 50),
                ];
                rows.entry((schedule.name.clone(), cells)).or_default().push(subject);
            }
        }
        rows.sort_keys();
        let rows = rows.into_iter().map(|((name, cells), hosts)| {
            [name.into(), TableCell::hosts(hosts)]
                .into_iter()
                .chain(cells.map(TableCell::from))
                .collect()
        });
        table::render(&["name", "host", "when", "last run", "next", "prompt"], rows)
    };
    let note = |listing: &ScheduleListing| {
        EntryText::stderr(if listing.schedules.is_empty() { "no schedules" } else { "" })
    };
    ResultPresentation::each_result(note).and_table(table)
}

fn describe_times(rule: &Recurrence, times: impl IntoIterator<Item = Timestamp>) -> String {
    let describe = |time: Timestamp| {
        let local = time.to_zoned_datetime(rule.time_zone().clone());
        local.strftime(if local.second() == 0 { "%a %F %R %Z" } else { "%a %F %T %Z" }).to_string()
    };
    let times: Vec<_> = times.into_iter().map(describe).collect();
    if times.is_empty() { "never".to_owned() } else { times.join(", ") }
}
