//! The arguments of `job diff`, `job apply` and `job commit`, and the text that shows their results.

use std::io::IsTerminal;

use super::{JobSelectionArgs, turn_text};
use crate::cli::output::{self, EntryText, OutputFormat, ResultPresentation, subject_names};
use crate::cli::{CommandContext, CommandExit, CommandResult};
use crate::fleet::FleetReport;
use crate::fleet::job::{
    CommitPolicy, CommitResult, DISPLAY_LIMIT, DiffResult, JobManager, PatchDetail,
};
use crate::protocol::{LeftOutPaths, Status};
use crate::text::printable;

/// Show what a job's tasks have changed, with equal patches folded and secrets masked
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  codex-fleet job diff last\n  codex-fleet job diff last -H gpu01 --raw"
)]
pub struct JobDiffArgs {
    #[command(flatten)]
    choice: JobSelectionArgs,
    /// Only the files, without the patches; verified attempts come first
    #[arg(long)]
    stat: bool,
    /// One patch exactly as it is, for `git apply`; with --json, every task's
    #[arg(long, conflicts_with = "stat")]
    raw: bool,
}

/// Commit each task's changes, and nothing else, to a new branch on its host
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  codex-fleet job commit last --branch serde-2 -m \"Upgrade to serde 2\""
)]
pub struct JobCommitArgs {
    #[command(flatten)]
    choice: JobSelectionArgs,
    /// The branch; where several tasks share a repository on a host, each one's name is added to it
    #[arg(long, value_name = "NAME")]
    branch: String,
    /// The commit's message
    #[arg(short, long, value_name = "TEXT")]
    message: String,
    /// Also commit the tasks that did not end well, such as those that failed --verify
    #[arg(long)]
    force: bool,
}

impl JobDiffArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        if self.raw && context.global.format() == OutputFormat::Text && !context.global.dry_run {
            let (jobs, selection) = self.choice.open(context).await?;
            let diff = jobs.single_patch(selection).await?;
            describe_left_out(&diff.left_out).lines().map(printable).for_each(output::write_stderr);
            let bytes = diff.into_bytes().unwrap_or_default();
            match std::io::stdout().is_terminal() {
                true => output::write_stdout(printable(&String::from_utf8_lossy(&bytes))),
                false => output::write_stdout(bytes),
            }
            return Ok(CommandExit::Ok);
        }
        let detail =
            if self.raw { PatchDetail::Exact } else { PatchDetail::ForDisplay(DISPLAY_LIMIT) };
        let is_stat = self.stat;
        let text =
            move |diff: &_| EntryText { stdout: describe(diff, is_stat), stderr: diff_note(diff) };
        let show = ResultPresentation::each_result(text).colour_patches();
        let show = show.and_table(|_| String::new()).advice(overlaps);
        let diff = async |jobs: JobManager, selection| match is_stat {
            true => jobs.ranked_diff(selection, detail).await,
            false => jobs.diff(&selection, detail).await,
        };
        self.choice.act(context, "read its changes", show, diff).await
    }
}

pub async fn apply(context: &CommandContext, choice: &JobSelectionArgs) -> CommandResult {
    let show = ResultPresentation::<DiffResult>::each(|entry| {
        let Some(diff) = entry.result() else { return EntryText::default() };
        let stderr = describe_left_out(&diff.left_out);
        if entry.outcome.status != Status::Ok {
            EntryText::stderr(stderr)
        } else if diff.files.is_empty() {
            let note = "nothing to apply: the task changed no file that a patch can hold";
            EntryText { stdout: note.to_owned(), stderr }
        } else {
            let changed = turn_text::changed(diff.files.len(), diff.added, diff.removed);
            EntryText { stdout: format!("applied: {changed}"), stderr: diff_note(diff) }
        }
    });
    let apply = async |jobs: JobManager, selection| jobs.apply(selection).await;
    choice.act(context, "apply its changes here", show.without_summary(), apply).await
}

impl JobCommitArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let show = ResultPresentation::each_result(|result: &CommitResult| {
            let CommitResult { branch, unwatched, nested, ignored, .. } = result.clone();
            let committed = branch.map(|name| format!("committed to {name}"));
            let stderr = describe_left_out(&LeftOutPaths { unwatched, nested, ignored });
            EntryText { stdout: committed.unwrap_or("nothing to commit".to_owned()), stderr }
        });
        let policy = if self.force { CommitPolicy::AnyEnded } else { CommitPolicy::OnlyOk };
        let action = format!("commit its changes to {}", self.branch);
        let commit = async |jobs: JobManager, selection| {
            jobs.commit(selection, &self.branch, &self.message, policy).await
        };
        self.choice.act(context, &action, show, commit).await
    }
}

fn diff_note(diff: &DiffResult) -> String {
    let status = diff.turn_status.map(|status| format!("its turn's status is {status}\n"));
    status.unwrap_or_default() + &describe_left_out(&diff.left_out)
}

pub(super) fn describe_left_out(left_out: &LeftOutPaths) -> String {
    let line =
        |(kind, paths): (&str, &[String])| format!("left out, {kind}: {}\n", paths.join(", "));
    left_out.kinds().map(line).collect()
}

fn describe(diff: &DiffResult, is_stat: bool) -> String {
    if diff.files.is_empty() {
        let qualifier = if diff.left_out.is_empty() { "" } else { " that a patch can hold" };
        return format!("no changes{qualifier}");
    }
    let mut text = turn_text::changed(diff.files.len(), diff.added, diff.removed);
    let marks = [(diff.verified, " · verified"), (diff.won, " · won")];
    text.extend(marks.into_iter().filter(|(holds, _)| is_stat && *holds).map(|(_, mark)| mark));
    text.push('\n');
    match diff.patch.as_ref().filter(|_| !is_stat) {
        Some(patch) => text += &without_binary_data(patch),
        None => {
            text.extend(diff.files.iter().map(|file| format!("  {}\n", file.escape_debug())));
            if !is_stat {
                let mib = DISPLAY_LIMIT >> 20;
                text += &format!("The patch is over {mib} MiB and is not shown; --raw fetches it.");
            }
        }
    }
    text
}

/// Drops the encoded content of binary files, and keeps their headers.
fn without_binary_data(patch: &str) -> String {
    let mut is_binary = false;
    let lines = patch.split_inclusive('\n').filter(|line| {
        let was_binary = is_binary && !line.starts_with("diff --git ");
        is_binary = was_binary || *line == "GIT binary patch\n";
        !was_binary
    });
    lines.collect()
}

fn overlaps(report: &FleetReport<DiffResult>) -> Vec<String> {
    let line = |(file, indexes): (String, Vec<usize>)| {
        let tasks = subject_names(indexes.iter().map(|index| &report.entries[*index].subject));
        format!("overlap: {} is changed differently by {tasks}", file.escape_debug())
    };
    report.overlaps().into_iter().map(line).collect()
}
