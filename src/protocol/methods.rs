//! The methods of the toybox protocol. Clients name a method by this enum, and the built-in toybox
//! derives both its dispatch and its advertised list from it.

use strum::{AsRefStr, Display, EnumIter, EnumMessage, EnumProperty, EnumString};

/// A method, under its name in codex-toys 0.139. The built-in toybox advertises those that have
/// `effects`, with the doc comment as the description.
#[derive(
    Clone, Copy, Debug, AsRefStr, Display, EnumIter, EnumMessage, EnumProperty, EnumString,
)]
pub enum ToyboxMethod {
    #[strum(to_string = "toybox.initialize")]
    ToyboxInitialize,
    #[strum(to_string = "app.call")]
    AppCall,
    #[strum(to_string = "app.notify")]
    AppNotify,
    #[strum(to_string = "app.respond")]
    AppRespond,
    #[strum(to_string = "app.respondError")]
    AppRespondError,
    /// Remove the login and Codex's temporary files from the workspace's `.codex`.
    #[strum(to_string = "actions.cleanup", props(effects = "writes-local"))]
    ActionsCleanup,
    /// Write the workspace's `.codex/auth.json` from this host's variables.
    #[strum(to_string = "actions.prepareAuth", props(effects = "writes-local"))]
    ActionsPrepareAuth,
    /// List the workspace's automations.
    #[strum(to_string = "automation.list", props(effects = "read-only"))]
    AutomationList,
    /// Run an automation's script.
    #[strum(to_string = "automation.run", props(effects = "external-write"))]
    AutomationRun,
    /// Call a function of the workspace.
    #[strum(to_string = "functions.call", props(effects = "external-write"))]
    FunctionsCall,
    /// Give a function's description and schemas.
    #[strum(to_string = "functions.describe", props(effects = "read-only"))]
    FunctionsDescribe,
    /// List the workspace's functions.
    #[strum(to_string = "functions.list", props(effects = "read-only"))]
    FunctionsList,
    /// Move a cursor past results that have been delivered.
    #[strum(to_string = "deferred.acknowledge", props(effects = "writes-local"))]
    DeferredAcknowledge,
    /// Cancel an intent, and stop its turn if it has begun.
    #[strum(to_string = "deferred.cancel", props(effects = "writes-local"))]
    DeferredCancel,
    /// Give the results that a cursor has not passed.
    #[strum(to_string = "deferred.collect", props(effects = "writes-local"))]
    DeferredCollect,
    /// Queue an intent, whose turn runs when it falls due.
    #[strum(to_string = "deferred.create", props(effects = "external-write"))]
    DeferredCreate,
    /// List the intents, earliest first.
    #[strum(to_string = "deferred.list", props(effects = "read-only"))]
    DeferredList,
    /// Remove old results that have been collected.
    #[strum(to_string = "deferred.prune", props(effects = "writes-local"))]
    DeferredPrune,
    /// Give an intent with its attempts.
    #[strum(to_string = "deferred.read", props(effects = "read-only"))]
    DeferredRead,
    /// Give the intents that did not fit in a reply.
    #[strum(to_string = "deferred.readMany", props(effects = "read-only"))]
    DeferredReadMany,
    /// Run the intents that are due, those found in the workspace too.
    #[strum(to_string = "deferred.runDue", props(effects = "external-write"))]
    DeferredRunDue,
    /// Say which queue this is, and whether the client has reached it through another host.
    #[strum(to_string = "deferred.visit", props(effects = "writes-local"))]
    DeferredVisit,
    /// Give the delegations that have ended.
    #[strum(to_string = "delegation.flushResults", props(effects = "read-only"))]
    DelegationFlushResults,
    /// List the delegations, and folders to delegate to.
    #[strum(to_string = "delegation.list", props(effects = "read-only"))]
    DelegationList,
    /// Count the delegations of each group.
    #[strum(to_string = "delegation.listGroups", props(effects = "read-only"))]
    DelegationListGroups,
    /// Give a delegation's latest turn and its answer.
    #[strum(to_string = "delegation.read", props(effects = "read-only"))]
    DelegationRead,
    /// Put a stored thread on record as a delegation.
    #[strum(to_string = "delegation.resume", props(effects = "writes-local"))]
    DelegationResume,
    /// Start a delegation's next turn in a detached runner.
    #[strum(to_string = "delegation.send", props(effects = "external-write"))]
    DelegationSend,
    /// Set the return mode of a delegation or a group.
    #[strum(to_string = "delegation.setPolicy", props(effects = "writes-local"))]
    DelegationSetPolicy,
    /// Start a thread in a folder, and its turn in a detached runner.
    #[strum(to_string = "delegation.start", props(effects = "external-write"))]
    DelegationStart,
    /// Copy memories between the account's Codex home and the workspace's.
    #[strum(to_string = "memories.transplant", props(effects = "external-write"))]
    MemoriesTransplant,
    /// Plan a pack's changes to the workspace, or make them.
    #[strum(to_string = "pack.add", props(effects = "writes-local"))]
    PackAdd,
    /// Compare the workspace with its record of installed packs.
    #[strum(to_string = "pack.doctor", props(effects = "read-only"))]
    PackDoctor,
    /// List the items that packs have installed.
    #[strum(to_string = "pack.list", props(effects = "read-only"))]
    PackList,
    /// Answer the approval that a turn waits for.
    #[strum(to_string = "runner.answer", props(effects = "external-write"))]
    RunnerAnswer,
    /// Stop a turn, or keep it from ever starting.
    #[strum(to_string = "runner.cancel", props(effects = "writes-local"))]
    RunnerCancel,
    /// Give a task's changed files, and its patch if that is small.
    #[strum(to_string = "runner.diff", props(effects = "read-only"))]
    RunnerDiff,
    /// Read a turn's events from a number on, and its outcome.
    #[strum(to_string = "runner.events", props(effects = "read-only"))]
    RunnerEvents,
    /// List the turns of fleet jobs in this workspace.
    #[strum(to_string = "runner.list", props(effects = "read-only"))]
    RunnerList,
    /// Replace the record of a finished turn with a tombstone.
    #[strum(to_string = "runner.prune", props(effects = "writes-local"))]
    RunnerPrune,
    /// Give the params that a turn was started with.
    #[strum(to_string = "runner.read", props(effects = "read-only"))]
    RunnerRead,
    /// Remove a task's worktree and snapshots, unless they have work that is nowhere else.
    #[strum(to_string = "runner.removeTask", props(effects = "writes-local"))]
    RunnerRemoveTask,
    /// Give a turn's outcome, or write a tombstone if there is no such turn.
    #[strum(to_string = "runner.seal", props(effects = "writes-local"))]
    RunnerSeal,
    /// Start a turn in a detached runner, once for each id.
    #[strum(to_string = "runner.start", props(effects = "external-write"))]
    RunnerStart,
    /// Add the user's words to a running turn.
    #[strum(to_string = "runner.steer", props(effects = "external-write"))]
    RunnerSteer,
    /// Give up a turn that still waits for a slot, so that another host can run it.
    #[strum(to_string = "runner.withdraw", props(effects = "writes-local"))]
    RunnerWithdraw,
    /// Keep a schedule, which queues an intent at each of its times.
    #[strum(to_string = "schedule.add", props(effects = "external-write"))]
    ScheduleAdd,
    /// List the schedules, with their last and next runs.
    #[strum(to_string = "schedule.list", props(effects = "read-only"))]
    ScheduleList,
    /// Remove a schedule, and cancel its run if that has not started.
    #[strum(to_string = "schedule.remove", props(effects = "writes-local"))]
    ScheduleRemove,
    /// List the files that Codex needs to resume a thread.
    #[strum(to_string = "threads.history", props(effects = "read-only"))]
    ThreadsHistory,
    /// Describe a thread's rollout file.
    #[strum(to_string = "threads.inspect", props(effects = "read-only"))]
    ThreadsInspect,
    /// Put a rollout file that was sent into a Codex home.
    #[strum(to_string = "threads.installRollout", props(effects = "writes-local"))]
    ThreadsInstallRollout,
    /// Have Codex open a thread in a folder of this host, without a prompt.
    #[strum(to_string = "threads.open", props(effects = "writes-local"))]
    ThreadsOpen,
    /// Take a thread's files from another host, unless this host's copy is newer.
    #[strum(to_string = "threads.receive", props(effects = "writes-local"))]
    ThreadsReceive,
    /// Copy a thread from one Codex home to another.
    #[strum(to_string = "threads.transplant", props(effects = "writes-local"))]
    ThreadsTransplant,
    /// Describe this toybox.
    #[strum(to_string = "toybox.status", props(effects = "read-only"))]
    ToyboxStatus,
    /// Describe the workspace's tasks and their state.
    #[strum(to_string = "workspace.doctor", props(effects = "read-only"))]
    WorkspaceDoctor,
    /// Add the files with which the workspace runs in Actions.
    #[strum(to_string = "workspace.initActions", props(effects = "writes-local"))]
    WorkspaceInitActions,
    /// Run one task, and wait for it.
    #[strum(to_string = "workspace.run", props(effects = "external-write"))]
    WorkspaceRun,
    /// Cancel the tasks that this connection has started.
    #[strum(to_string = "workspace.stop", props(effects = "writes-local"))]
    WorkspaceStop,
    /// Run the tasks, deferred runs and reactive rules that are due, and wait for them.
    #[strum(to_string = "workspace.tick", props(effects = "external-write"))]
    WorkspaceTick,
}
