//! `job diff`, `job apply` and `job commit`.

use std::fmt::Write;
use std::io::IsTerminal;
use std::sync::Arc;

use super::{Choice, act, words};
use crate::cli::output::{self, Format, Show, Shown, names};
use crate::cli::{Context, Error, Exit};
use crate::fleet::job::{DISPLAY_LIMIT, DiffResult, Endings, Jobs, Patches, View};
use crate::fleet::{Entry, Report};
use crate::ops::apply::apply;
use crate::protocol::{Fault, Launch, Outcome, Status};
use crate::session::Site;
use crate::text::printable;

/// Show what a job's tasks have changed, with equal patches folded and secrets masked
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  codex-fleet job diff last\n  codex-fleet job diff last -H gpu01 --raw"
)]
pub struct Diff {
    #[command(flatten)]
    choice: Choice,
    /// Only the files, without the patches
    #[arg(long)]
    stat: bool,
    /// One patch exactly as it is, for `git apply`; with --json, every task's
    #[arg(long, conflicts_with = "stat")]
    raw: bool,
}

/// Merge one task's changes into the checkout here, three-way; your index and edits stay
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet job apply last -H gpu01")]
pub struct Apply {
    #[command(flatten)]
    choice: Choice,
}

/// Commit each task's changes, and nothing else, to a new branch on its host
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  codex-fleet job commit last --branch serde-2 -m \"Upgrade to serde 2\""
)]
pub struct Commit {
    #[command(flatten)]
    choice: Choice,
    /// The branch; where a host has several tasks, each one's name is added to it
    #[arg(long, value_name = "NAME")]
    branch: String,
    /// The commit's message
    #[arg(short, long, value_name = "TEXT")]
    message: String,
    /// Also commit the tasks that did not end well, such as those that failed --verify
    #[arg(long)]
    force: bool,
}

impl Diff {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        if self.raw && context.global.format() == Format::Text && !context.global.dry_run {
            let (jobs, view) = self.choice.open(context).await?;
            let (_, diff) = one_patch(&jobs, view).await?;
            let bytes = diff.bytes().unwrap_or_default();
            match std::io::stdout().is_terminal() {
                true => output::out(printable(&String::from_utf8_lossy(&bytes))),
                false => output::out(bytes),
            }
            return Ok(Exit::Ok);
        }
        let patches = if self.raw { Patches::Exact } else { Patches::ForDisplay(DISPLAY_LIMIT) };
        let is_stat = self.stat;
        let show = Show::each(move |entry| Shown {
            body: describe(entry, is_stat),
            note: standing(entry) + &left_out(entry),
        })
        .patches()
        .and_table(|_| String::new())
        .advice(overlaps);
        self.choice
            .act(context, "read its changes", show, async |jobs, view| {
                Ok(jobs.diff(&view, patches).await?)
            })
            .await
    }
}

impl Apply {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        let show = Show::each(|entry| {
            match (entry.outcome.status, entry.outcome.result_as::<DiffResult>()) {
                (Status::Ok, Some(diff)) if diff.files.is_empty() => {
                    Shown::body("nothing to apply: the task changed no file")
                }
                (Status::Ok, Some(diff)) => {
                    let changed = words::changed(diff.files.len(), diff.added, diff.removed);
                    Shown { body: format!("applied: {changed}"), note: standing(entry) }
                }
                _ => Shown::default(),
            }
        });
        let (jobs, view) = self.choice.open(context).await?;
        act(context, jobs, view, "apply its changes here", show.unsummed(), async |jobs, view| {
            let job = Some(view.job.id.clone());
            let (entry, diff) = one_patch(&jobs, view).await?;
            let applied = match diff.bytes().filter(|bytes| !bytes.is_empty()) {
                Some(patch) => apply(&Site::here(Launch::default()), patch.into()).await,
                None => Ok(()),
            };
            let outcome = applied.map_or_else(Outcome::from, |()| Status::Ok.into());
            let outcome =
                outcome.with_result(DiffResult { patch: None, patch_base64: None, ..diff });
            let entry = Entry { subject: entry.subject.clone(), outcome, duration_ms: None };
            Ok(jobs.fleet.replay(Report { job, entries: vec![Arc::new(entry)] }).await)
        })
        .await
    }
}

impl Commit {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        let show = Show::each(|entry| {
            match entry.outcome.result.as_ref().map(|it| it["branch"].as_str()) {
                Some(Some(branch)) => {
                    Shown { body: format!("committed to {branch}"), note: left_out(entry) }
                }
                Some(None) => Shown { body: "nothing to commit".to_owned(), note: left_out(entry) },
                None => Shown::default(),
            }
        });
        let endings = if self.force { Endings::Any } else { Endings::Ok };
        let what = format!("commit its changes to {}", self.branch);
        self.choice
            .act(context, &what, show, async |jobs, view| {
                Ok(jobs.commit(&view, &self.branch, &self.message, endings).await?)
            })
            .await
    }
}

/// The exact patch that all the chosen tasks have.
async fn one_patch(jobs: &Jobs, view: View) -> Result<(Arc<Entry>, DiffResult), Error> {
    let jobs = Jobs { fleet: jobs.fleet.aside(), ..jobs.clone() };
    let report = jobs.diff(&view, Patches::Exact).await?;
    let choose = "choose one with -H or --task; `codex-fleet job diff` shows them all";
    if let Some((entry, fault)) =
        report.entries.iter().find_map(|entry| Some((entry, entry.outcome.error.clone()?)))
    {
        let hint =
            if report.entries.len() > 1 { Some(choose.to_owned()) } else { fault.hint.clone() };
        return Err(Fault {
            message: format!("{}: {fault}", entry.subject),
            hint,
            code: fault.code,
        }
        .into());
    }
    let first = &report.entries[0];
    let patch = |entry: &Entry| {
        entry.outcome.result.as_ref().map(|it| (it["patch"].clone(), it["patchBase64"].clone()))
    };
    if report.entries[1..].iter().any(|entry| patch(entry) != patch(first)) {
        let names = names(report.entries.iter().map(|entry| &entry.subject));
        return Err(Error::usage(format!("the changes of {names} differ")).hint(choose));
    }
    Ok((first.clone(), first.outcome.result_as().unwrap_or_default()))
}

fn standing(entry: &Entry) -> String {
    let status = entry.outcome.result.as_ref().and_then(|it| it["turnStatus"].as_str());
    status.map(|status| format!("its turn's status is {status}\n")).unwrap_or_default()
}

fn left_out(entry: &Entry) -> String {
    let paths = entry.outcome.result.as_ref().and_then(|it| it["unwatched"].as_array());
    let line = |path: &serde_json::Value| {
        format!("left out, as too large: {}\n", path.as_str().unwrap_or_default())
    };
    paths.into_iter().flatten().map(line).collect()
}

fn describe(entry: &Entry, is_stat: bool) -> String {
    let Some(diff) = entry.outcome.result_as::<DiffResult>() else { return String::new() };
    if diff.files.is_empty() {
        return "no changes".to_owned();
    }
    let mut text = words::changed(diff.files.len(), diff.added, diff.removed) + "\n";
    match diff.patch.filter(|_| !is_stat) {
        Some(patch) => text += &without_binary_data(&patch),
        None => {
            text.extend(diff.files.iter().map(|file| format!("  {}\n", file.escape_debug())));
            if !is_stat {
                let _ = write!(
                    text,
                    "The patch is over {} MiB and is not shown; --raw fetches it.",
                    DISPLAY_LIMIT >> 20
                );
            }
        }
    }
    text
}

fn without_binary_data(patch: &str) -> String {
    let mut is_binary = false;
    let lines = patch.split_inclusive('\n').filter(|line| {
        let was_binary = is_binary && !line.starts_with("diff --git ");
        is_binary = was_binary || *line == "GIT binary patch\n";
        !was_binary
    });
    lines.collect()
}

fn overlaps(report: &Report) -> Vec<String> {
    let line = |(file, by): (String, Vec<usize>)| {
        format!(
            "overlap: {} is changed differently by {}",
            file.escape_debug(),
            names(by.iter().map(|n| &report.entries[*n].subject))
        )
    };
    report.overlaps().into_iter().map(line).collect()
}
