//! What is asked of one turn. Jobs, replies, delegations and deferred runs all embed a [`TurnSpec`].

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::delegation::DelegatedTurn;
use super::source::CodeSource;
use super::{ApprovalHandling, CheckoutId, RecordId, TurnOptions};

/// Codex's limit, in characters.
pub const PROMPT_LIMIT: usize = 1 << 20;

/// The most bytes that such a prompt can take: four for a character, or two for a line end.
pub const PROMPT_BYTES: usize = 4 * PROMPT_LIMIT;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "StoredSpec", into = "StoredSpec")]
pub struct TurnSpec {
    /// Names this turn on the host: its runner, and its processes.
    pub id: RecordId,
    pub workspace: WorkspaceSpec,
    pub thread: ThreadSpec,
    pub prompt: Arc<str>,
    pub attachments: Vec<super::Attachment>,
    pub options: TurnOptions,
    pub checks: TurnChecks,
    pub limits: TurnLimits,
    /// A shell command that the host runs when the turn ends or needs a person. An empty one
    /// overrides the inventory's, and is not run.
    pub notify: Option<String>,
}

/// Where a turn works, and how that folder is prepared.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct WorkspaceSpec {
    /// Names the snapshots and the worktree on the host, which a task's turns share.
    pub checkout_id: CheckoutId,
    /// The task's code, if it is not the host's workspace. A reply keeps this, and has no `worktree`.
    pub source: Option<Arc<CodeSource>>,
    /// The folder, relative to the host's workspace, or to the source if there is one.
    pub cwd: Option<String>,
    pub worktree: Option<WorktreeSpec>,
    /// A shell command that runs in the folder before Codex starts.
    pub setup: Option<String>,
    /// The files and folders that the turn means to edit, from the top of the repository.
    pub expected_files: Vec<String>,
}

/// The Codex thread that gets the prompt.
#[derive(Clone, Debug, PartialEq)]
pub enum ThreadSpec {
    /// `name` is the thread's name in Codex's own lists.
    New { name: Option<String> },
    /// A thread that Codex has stored.
    Resume { id: String },
    /// A new thread that begins as a copy of a stored one, which may be in use and is left as it is.
    Fork { of: String },
    /// The delegation's record decides the thread and the folder, unless `id` names the thread.
    Delegated { delegate: DelegatedTurn, id: Option<String> },
}

/// What must hold once Codex has answered, for the turn to be `ok`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TurnChecks {
    /// A shell command that must pass, with the agent's rights.
    pub verify: Option<String>,
    /// Whether `verify` may also use the network.
    pub verify_network: bool,
    /// Whether an agent chose `verify`, so that it may run only where a sandbox holds it unasked.
    pub verify_needs_sandbox: bool,
    /// How many times the agent gets the output of a failed `verify`, to mend its work.
    pub repair_rounds: u32,
    pub require_changes: bool,
    pub output_schema: Option<Value>,
}

/// The limits of a turn, apart from its sandbox. A reply inherits all of them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TurnLimits {
    pub timeout_ms: Option<u64>,
    pub on_limit: LimitAction,
    /// The tokens that the turn may spend. A reply gets what its task has left.
    pub max_tokens: Option<u64>,
    /// What happens when Codex asks for approval or for an answer.
    pub approval_handling: ApprovalHandling,
    /// Whether the turn's folder must lie in the workspace, wherever links lead.
    pub confined: bool,
    /// Whether a delegation's original options are narrowed to what this turn's options allow.
    pub caps_delegation: bool,
    /// Whether the worktree goes without the files of `.worktreeinclude`, which an agent may have written.
    pub omits_included_files: bool,
}

/// What a turn does when the provider refuses it over a limit that passes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum LimitAction {
    /// End as rate_limited
    #[default]
    Fail,
    /// Sleep until the limit resets, and go on in the same thread; --timeout does not count the wait
    Wait,
}

impl TurnSpec {
    /// Whether the turn continues in the thread and the folder of an earlier turn of its task.
    pub fn is_reply(&self) -> bool {
        self.thread.id().is_some() && *self.workspace.checkout_id != *self.id
    }

    /// A hash of the work that is asked for. It ignores the timeout, notices and who answers approvals.
    pub fn fingerprint(&self) -> String {
        let mut work = self.clone();
        work.limits.approval_handling = ApprovalHandling::Decline;
        work.limits.timeout_ms = None;
        work.notify = None;
        super::digest(&[&serde_json::json!(work).to_string()])
    }
}

impl WorkspaceSpec {
    /// Makes the turn work in a new worktree of `source`.
    pub fn start_from(&mut self, source: Arc<CodeSource>) {
        self.source = Some(source);
        self.worktree = Some(WorktreeSpec { when: WorktreeCondition::Always, base: None });
    }

    /// The source, unless an earlier turn of the task has made its worktree.
    pub fn source_to_check_out(&self) -> Option<&CodeSource> {
        self.source.as_deref().filter(|_| self.worktree.is_some())
    }
}

impl Default for ThreadSpec {
    fn default() -> Self {
        Self::New { name: None }
    }
}

impl From<Option<String>> for ThreadSpec {
    /// The thread with this id, or else a new one.
    fn from(id: Option<String>) -> Self {
        id.map_or_else(Self::default, |id| Self::Resume { id })
    }
}

impl From<super::delegation::DelegationStep> for ThreadSpec {
    fn from(step: super::delegation::DelegationStep) -> Self {
        Self::Delegated { delegate: DelegatedTurn { step, sender: None }, id: None }
    }
}

impl ThreadSpec {
    pub fn id(&self) -> Option<&str> {
        match self {
            Self::New { .. } | Self::Fork { .. } => None,
            Self::Resume { id } => Some(id),
            Self::Delegated { id, .. } => id.as_deref(),
        }
    }

    pub fn delegate(&self) -> Option<&DelegatedTurn> {
        match self {
            Self::Delegated { delegate, .. } => Some(delegate),
            Self::New { .. } | Self::Resume { .. } | Self::Fork { .. } => None,
        }
    }

    pub fn may_have_earlier_turns(&self) -> bool {
        matches!(self, Self::Fork { .. })
            || self.id().is_some()
            || self.delegate().is_some_and(|delegate| delegate.step.is_send())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WorktreeSpec {
    pub when: WorktreeCondition,
    /// HEAD, if `None`.
    pub base: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum WorktreeCondition {
    /// Fail outside a repository.
    Always,
    InRepository,
    /// Only if the folder is below the top of a checkout, since another task may share that checkout.
    InSubfolder,
}

/// A [`TurnSpec`] as it is stored and sent. Fingerprints are hashes of this text, so the order of
/// the fields is part of the format, and a new field must be left out while it has its default.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct StoredSpec {
    id: RecordId,
    #[serde(rename = "place")]
    checkout_id: CheckoutId,
    prompt: Arc<str>,
    options: TurnOptions,
    thread_id: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    resets: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    thread_name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    delegation: Option<DelegatedTurn>,
    cwd: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    confined: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    source: Option<Arc<CodeSource>>,
    worktree: Option<WorktreeSpec>,
    setup: Option<String>,
    verify: Option<String>,
    require_changes: bool,
    output_schema: Option<Value>,
    handling: ApprovalHandling,
    timeout_ms: Option<u64>,
    #[serde(skip_serializing_if = "super::is_default")]
    verify_network: bool,
    #[serde(skip_serializing_if = "super::is_default")]
    repair_rounds: u32,
    #[serde(skip_serializing_if = "super::is_default")]
    on_limit: LimitAction,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_tokens: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    notify: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    attachments: Vec<super::Attachment>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    expected_files: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    fork_of: Option<String>,
    #[serde(skip_serializing_if = "super::is_default")]
    verify_needs_sandbox: bool,
    #[serde(skip_serializing_if = "super::is_default")]
    omits_included_files: bool,
}

impl From<StoredSpec> for TurnSpec {
    fn from(stored: StoredSpec) -> Self {
        let thread = match (stored.delegation, stored.thread_id) {
            (Some(delegate), id) => ThreadSpec::Delegated { delegate, id },
            (None, Some(id)) => ThreadSpec::Resume { id },
            (None, None) if let Some(of) = stored.fork_of => ThreadSpec::Fork { of },
            (None, None) => ThreadSpec::New { name: stored.thread_name },
        };
        Self {
            id: stored.id,
            workspace: WorkspaceSpec {
                checkout_id: stored.checkout_id,
                source: stored.source,
                cwd: stored.cwd,
                worktree: stored.worktree,
                setup: stored.setup,
                expected_files: stored.expected_files,
            },
            thread,
            prompt: stored.prompt,
            attachments: stored.attachments,
            options: stored.options,
            checks: TurnChecks {
                verify: stored.verify,
                verify_network: stored.verify_network,
                verify_needs_sandbox: stored.verify_needs_sandbox,
                repair_rounds: stored.repair_rounds,
                require_changes: stored.require_changes,
                output_schema: stored.output_schema,
            },
            notify: stored.notify,
            limits: TurnLimits {
                timeout_ms: stored.timeout_ms,
                on_limit: stored.on_limit,
                max_tokens: stored.max_tokens,
                approval_handling: stored.handling,
                confined: stored.confined,
                caps_delegation: stored.resets,
                omits_included_files: stored.omits_included_files,
            },
        }
    }
}

impl From<TurnSpec> for StoredSpec {
    /// Every field is named, so that a new one cannot be left out of storage by mistake.
    fn from(spec: TurnSpec) -> Self {
        let TurnSpec {
            id,
            workspace,
            thread,
            prompt,
            attachments,
            options,
            checks,
            limits,
            notify,
        } = spec;
        let WorkspaceSpec { checkout_id, source, cwd, worktree, setup, expected_files } = workspace;
        let TurnChecks {
            verify,
            verify_network,
            verify_needs_sandbox,
            repair_rounds,
            require_changes,
            output_schema,
        } = checks;
        let TurnLimits {
            timeout_ms,
            on_limit,
            max_tokens,
            approval_handling: handling,
            confined,
            caps_delegation,
            omits_included_files,
        } = limits;
        let (thread_id, thread_name, delegation, fork_of) = match thread {
            ThreadSpec::New { name } => (None, name, None, None),
            ThreadSpec::Resume { id } => (Some(id), None, None, None),
            ThreadSpec::Delegated { delegate, id } => (id, None, Some(delegate), None),
            ThreadSpec::Fork { of } => (None, None, None, Some(of)),
        };
        Self {
            id,
            checkout_id,
            prompt,
            options,
            thread_id,
            resets: caps_delegation,
            thread_name,
            delegation,
            cwd,
            confined,
            source,
            worktree,
            setup,
            expected_files,
            fork_of,
            verify,
            require_changes,
            output_schema,
            handling,
            timeout_ms,
            verify_network,
            repair_rounds,
            on_limit,
            max_tokens,
            notify,
            attachments,
            verify_needs_sandbox,
            omits_included_files,
        }
    }
}
