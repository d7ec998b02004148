//! The methods of the toybox protocol. Clients name a method by this enum, and the built-in toybox
//! derives both its dispatch and its advertised list from it.

/// A method, under its name in codex-toys 0.139. The `dispatch.*` names, which the clients of later
/// releases send, parse too. The built-in toybox advertises each doc comment as the description.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    strum::AsRefStr,
    strum::Display,
    strum::EnumIter,
    strum::EnumMessage,
    strum::EnumString,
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
    #[strum(to_string = "automation.list")]
    AutomationList,
    #[strum(to_string = "automation.run")]
    AutomationRun,
    #[strum(to_string = "functions.call")]
    FunctionsCall,
    #[strum(to_string = "functions.describe")]
    FunctionsDescribe,
    #[strum(to_string = "functions.list")]
    FunctionsList,
    /// Move a cursor past results that have been delivered.
    #[strum(to_string = "deferred.acknowledge", serialize = "dispatch.acknowledge")]
    DeferredAcknowledge,
    /// Cancel an intent, and stop its turn if it has begun.
    #[strum(to_string = "deferred.cancel", serialize = "dispatch.cancel")]
    DeferredCancel,
    /// Give the results that a cursor has not passed.
    #[strum(to_string = "deferred.collect", serialize = "dispatch.collect")]
    DeferredCollect,
    /// Queue an intent, whose turn runs when it falls due.
    #[strum(to_string = "deferred.create", serialize = "dispatch.create")]
    DeferredCreate,
    /// List the intents, earliest first.
    #[strum(to_string = "deferred.list", serialize = "dispatch.list")]
    DeferredList,
    /// Remove old results that have been collected.
    #[strum(to_string = "deferred.prune", serialize = "dispatch.prune")]
    DeferredPrune,
    /// Give an intent with its attempts.
    #[strum(to_string = "deferred.read", serialize = "dispatch.read")]
    DeferredRead,
    /// Give the intents that did not fit in a reply.
    #[strum(to_string = "deferred.readMany", serialize = "dispatch.readMany")]
    DeferredReadMany,
    /// Run the intents that are due, those found in the workspace too.
    #[strum(to_string = "deferred.runDue", serialize = "dispatch.runDue")]
    DeferredRunDue,
    /// Give the delegations that have ended.
    #[strum(to_string = "delegation.flushResults")]
    DelegationFlushResults,
    /// List the delegations, and folders to delegate to.
    #[strum(to_string = "delegation.list")]
    DelegationList,
    /// Count the delegations of each group.
    #[strum(to_string = "delegation.listGroups")]
    DelegationListGroups,
    /// Give a delegation's latest turn and its answer.
    #[strum(to_string = "delegation.read")]
    DelegationRead,
    /// Put a stored thread on record as a delegation.
    #[strum(to_string = "delegation.resume")]
    DelegationResume,
    /// Start a delegation's next turn in a detached runner.
    #[strum(to_string = "delegation.send")]
    DelegationSend,
    /// Set the return mode of a delegation or a group.
    #[strum(to_string = "delegation.setPolicy")]
    DelegationSetPolicy,
    /// Start a thread in a folder, and its turn in a detached runner.
    #[strum(to_string = "delegation.start")]
    DelegationStart,
    /// Answer the request that a turn waits on.
    #[strum(to_string = "runner.answer")]
    RunnerAnswer,
    /// Stop a turn, or keep it from ever starting.
    #[strum(to_string = "runner.cancel")]
    RunnerCancel,
    /// Read a turn's events from a number on, and its outcome.
    #[strum(to_string = "runner.events")]
    RunnerEvents,
    /// List the turns of fleet jobs in this workspace.
    #[strum(to_string = "runner.list")]
    RunnerList,
    /// Replace the record of a finished turn with a tombstone.
    #[strum(to_string = "runner.prune")]
    RunnerPrune,
    /// Give the request that a turn was started with.
    #[strum(to_string = "runner.read")]
    RunnerRead,
    /// Give a turn's outcome, and if there is no such turn, bar its id.
    #[strum(to_string = "runner.seal")]
    RunnerSeal,
    /// Start a turn in a detached runner, once for each id.
    #[strum(to_string = "runner.start")]
    RunnerStart,
    /// Add the user's words to a running turn.
    #[strum(to_string = "runner.steer")]
    RunnerSteer,
    /// Describe this toybox.
    #[strum(to_string = "toybox.status")]
    ToyboxStatus,
}
