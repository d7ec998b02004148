//! `workspace doctor`, `tick`, `run` and `init`, and `actions`: the commands for the tasks of
//! `.codex/workspace.toml`.

use clap::{Args, Subcommand};
use serde::Serialize;

use super::deferred::queues_and_journal;
use super::input::TurnOptionArgs;
use super::output::{EntryText, ResultPresentation};
use super::schedule::describe_added;
use super::{CommandContext, CommandResult};
use crate::fleet::Fleet;
use crate::fleet::scripts::{DoctorResult, tick_schedule, with_own_toybox};
use crate::protocol::ToyboxMethod;
use crate::protocol::deferred::QueueMode;
use crate::protocol::tasks::{
    CleanupParams, InitActionsParams, RequestedMode, TaskParams, TaskRun, TasksReply, WorkspaceCall,
};

#[derive(Subcommand)]
pub enum TaskCommand {
    /// Show each workspace's tasks, their state, and what is wrong with them
    #[command(after_help = "Example:\n  codex-fleet -i fleet.toml workspace doctor")]
    Doctor(WorkspaceChoiceArgs),
    /// Run the tasks and deferred runs that are due, and then the reactive rules
    #[command(after_help = "Example:\n  codex-fleet -i fleet.toml workspace tick")]
    Tick {
        /// Have the host's timer start the tasks and rules from now on; `schedule remove workspace` ends that
        #[arg(long, conflicts_with_all = ["workspace_root", "trust_found"])]
        keep: bool,
        /// As for `deferred run-due`
        #[arg(long)]
        trust_found: bool,
        #[command(flatten)]
        run: TaskRunArgs,
    },
    /// Run one task of .codex/workspace.toml now
    #[command(after_help = "Example:\n  codex-fleet -i fleet.toml workspace run nightly-report")]
    Run {
        /// The task's id
        task: String,
        #[command(flatten)]
        run: TaskRunArgs,
    },
    /// Add files to each workspace
    #[command(subcommand, after_help = "Example:\n  codex-fleet workspace init actions")]
    Init(InitCommand),
}

#[derive(Subcommand)]
pub enum InitCommand {
    /// Add a workflow that runs the workspace's tasks in GitHub's or Forgejo's Actions
    #[command(after_help = "Example:\n  codex-fleet workspace init actions --forgejo")]
    Actions {
        /// Write the workflow under .github; the default
        #[arg(long)]
        github: bool,
        /// Write the workflow under .forgejo
        #[arg(long)]
        forgejo: bool,
        /// Replace an existing workflow, and keep a backup of it
        #[arg(long)]
        overwrite: bool,
        #[command(flatten)]
        workspace: WorkspaceChoiceArgs,
    },
}

/// The steps before and after a workspace's tasks in an Actions job
#[derive(Subcommand)]
#[command(after_help = "Example:\n  codex-fleet actions prepare-auth")]
pub enum ActionsCommand {
    /// Write .codex/auth.json from the host's CODEX_AUTH_JSON_B64, CODEX_AUTH_JSON or OPENAI_API_KEY
    #[command(after_help = "Example:\n  codex-fleet actions prepare-auth")]
    PrepareAuth(WorkspaceChoiceArgs),
    /// Remove the login and Codex's temporary files from the workspace's .codex
    #[command(after_help = "Example:\n  codex-fleet actions cleanup")]
    Cleanup {
        /// In an Actions job, also commit the workspace's state
        #[arg(long)]
        commit: bool,
        #[command(flatten)]
        workspace: WorkspaceChoiceArgs,
    },
}

#[derive(Args)]
pub struct WorkspaceChoiceArgs {
    /// The workspace on each host [default: the nearest folder with .codex/workspace.toml]
    #[arg(long, value_name = "DIR")]
    workspace_root: Option<String>,
    /// Which state to use; auto is actions in an Actions job [default: the host's $CODEX_WORKSPACE_MODE, or auto]
    #[arg(long)]
    mode: Option<RequestedMode>,
}

#[derive(Args)]
pub struct TaskRunArgs {
    #[command(flatten)]
    workspace: WorkspaceChoiceArgs,
    #[command(flatten)]
    options: TurnOptionArgs,
}

impl TaskCommand {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        match self {
            Self::Doctor(workspace) => {
                let show = ResultPresentation::each_result(describe_workspace);
                let diagnose = async |fleet: Fleet, hosts: &[_]| {
                    Ok(fleet.diagnose_workspaces(hosts, workspace.call(())).await)
                };
                context.run_on_hosts("check the workspace", show, diagnose).await
            }
            Self::Tick { keep: true, run, .. } => run.keep(context).await,
            Self::Tick { trust_found, run, .. } => {
                let params = TaskParams { trust_found, ..TaskParams::default() };
                run.run(context, "run the tasks that are due", params).await
            }
            Self::Run { task, run } => {
                let action = format!("run the task {task}");
                let params = TaskParams { task_id: Some(task), ..TaskParams::default() };
                run.run(context, &action, params).await
            }
            Self::Init(InitCommand::Actions { github, forgejo, overwrite, workspace }) => {
                let call = workspace.call(InitActionsParams { github, forgejo, overwrite });
                let method = ToyboxMethod::WorkspaceInitActions;
                change(context, "add the files for Actions", method, call).await
            }
        }
    }
}

impl ActionsCommand {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        match self {
            Self::PrepareAuth(workspace) => {
                let action = "write the workspace's .codex/auth.json";
                change(context, action, ToyboxMethod::ActionsPrepareAuth, workspace.call(())).await
            }
            Self::Cleanup { commit, workspace } => {
                let action = "remove the login and Codex's temporary files from the workspace";
                let call = workspace.call(CleanupParams { commit });
                change(context, action, ToyboxMethod::ActionsCleanup, call).await
            }
        }
    }
}

impl WorkspaceChoiceArgs {
    fn call<T>(self, params: T) -> WorkspaceCall<T> {
        WorkspaceCall { workspace_root: self.workspace_root, mode: self.mode, params }
    }
}

impl TaskRunArgs {
    async fn run(
        self,
        context: &CommandContext,
        action: &str,
        mut params: TaskParams,
    ) -> CommandResult {
        params.settings.options = self.options.into();
        let call = self.workspace.call(params);
        let run = async |fleet: Fleet, hosts: &[_]| Ok(fleet.run_tasks(hosts, call).await);
        context.run_on_hosts(action, ResultPresentation::each_result(describe_runs), run).await
    }

    async fn keep(self, context: &CommandContext) -> CommandResult {
        let is_actions = self.workspace.mode == Some(RequestedMode::Actions);
        let mode = if is_actions { QueueMode::Actions } else { QueueMode::Local };
        let draft = tick_schedule(self.options.into())?;
        let hints = context.hint_context();
        let show = ResultPresentation::each_result(move |added| describe_added(added, &hints));
        let add = async |fleet, hosts: &[_]| {
            let (queues, journal) = queues_and_journal(context, fleet, mode)?;
            let hosts: Vec<_> = hosts.iter().map(with_own_toybox).collect();
            Ok(queues.add_schedule(&journal, &hosts, draft).await)
        };
        context.run_on_hosts("have the timer start the workspace's tasks", show, add).await
    }
}

async fn change(
    context: &CommandContext,
    action: &str,
    method: ToyboxMethod,
    call: WorkspaceCall<impl Serialize>,
) -> CommandResult {
    let change =
        async |fleet: Fleet, hosts: &[_]| Ok(fleet.change_workspaces(hosts, method, call).await);
    context.run_on_hosts(action, ResultPresentation::replies(), change).await
}

fn describe_runs(reply: &TasksReply) -> EntryText {
    let describe = |run: &TaskRun| {
        let output = run.output_path.clone().unwrap_or_default();
        format!("{:9}  {}  {}", run.status, run.task_id, output.display())
    };
    let lines: Vec<_> = reply.runs.iter().flatten().chain(&reply.run).map(describe).collect();
    let held = reply.held.iter().map(|held| format!("{} was not run: {}", held.id, held.reason));
    let mut notes: Vec<_> = held.collect();
    notes.extend((lines.is_empty() && reply.due.is_some()).then(|| "no task is due".to_owned()));
    notes.extend(reply.actions_commit.committed.then(|| "committed the state".to_owned()));
    EntryText { stdout: lines.join("\n"), stderr: notes.join("\n") }
}

fn describe_workspace(DoctorResult { workspace: it, .. }: &DoctorResult) -> EntryText {
    let missing = if it.config_exists { "" } else { " (missing)" };
    let latest = it.latest_run.as_ref().map_or("none".to_owned(), |run| {
        format!("{} {} at {}", run.task_id, run.status, run.finished_at)
    });
    let deferred = format!(
        "{} in all, {} due, {} running, {} failed",
        it.deferred_count,
        it.deferred_due_count,
        it.deferred_running_count,
        it.deferred_failed_count
    );
    let rows = [
        ("config", format!("{}{missing}", it.config_path.display())),
        ("state", it.state_root.display().to_string()),
        ("CODEX_HOME", it.runtime_codex_home.display().to_string()),
        (
            "tasks",
            format!("{} in all, {} due, {} failing", it.task_count, it.due_count, it.failing_count),
        ),
        ("latest run", latest),
        ("deferred", deferred),
    ];
    let warnings: Vec<_> = it.warnings.iter().map(|text| format!("warning: {text}")).collect();
    let stdout = rows.map(|(label, value)| format!("{label:10}  {value}")).join("\n");
    EntryText { stdout, stderr: warnings.join("\n") }
}
