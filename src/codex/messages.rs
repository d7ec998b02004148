//! The notifications and JSON-RPC requests that the app-server sends. Fields come and go between
//! releases, so each type has only those that we use. A test checks them against the schemas of the
//! supported releases.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::protocol::TokenUsage;

/// Declares structs of the app-server, whose fields are in camel case on the wire.
macro_rules! wire_structs {
    ($($(#[$attribute:meta])* $name:ident { $($fields:tt)* })*) => {$(
        #[derive(Clone, Debug, Serialize, Deserialize)]
        #[serde(rename_all = "camelCase")]
        $(#[$attribute])*
        pub struct $name { $($fields)* }
    )*};
}
pub(super) use wire_structs;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all_fields = "camelCase")]
pub enum CodexNotification {
    #[serde(rename = "turn/started")]
    TurnStarted { thread_id: String, turn: CodexTurn },
    #[serde(rename = "turn/completed")]
    TurnCompleted { thread_id: String, turn: CodexTurn },
    #[serde(rename = "item/started")]
    ItemStarted { thread_id: String, item: ThreadItem },
    #[serde(rename = "item/completed")]
    ItemCompleted { thread_id: String, item: ThreadItem },
    #[serde(rename = "item/agentMessage/delta")]
    MessageDelta { thread_id: String, delta: String },
    #[serde(rename = "item/autoApprovalReview/completed")]
    ReviewCompleted { thread_id: String, action: ReviewedAction, review: AutomaticReview },
    #[serde(rename = "thread/tokenUsage/updated")]
    TokenUsage { thread_id: String, turn_id: String, token_usage: ThreadUsage },
    #[serde(rename = "thread/goal/updated")]
    GoalUpdated { thread_id: String, goal: ThreadGoal },
    #[serde(rename = "thread/goal/cleared")]
    GoalCleared { thread_id: String },
    #[serde(rename = "thread/closed")]
    ThreadClosed { thread_id: String },
    #[serde(rename = "account/rateLimits/updated")]
    RateLimits { rate_limits: RateLimits },
    #[serde(rename = "serverRequest/resolved")]
    RequestResolved { request_id: Value },
    #[serde(rename = "error")]
    Error { error: TurnError, will_retry: bool },
    #[serde(rename = "warning")]
    Warning { message: String },
    #[serde(rename = "guardianWarning")]
    ReviewerWarning { message: String },
    #[serde(rename = "configWarning")]
    ConfigWarning { summary: String, details: Option<String> },
    #[serde(rename = "deprecationNotice")]
    Deprecation { summary: String, details: Option<String> },
    #[serde(rename = "model/rerouted")]
    ModelRerouted { from_model: String, to_model: String },
    #[serde(rename = "mcpServer/startupStatus/updated")]
    McpServerStatus { error: Option<String> },
    #[serde(rename = "hook/completed")]
    HookCompleted { run: HookRun },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all_fields = "camelCase")]
pub enum ServerRequest {
    #[serde(rename = "item/commandExecution/requestApproval")]
    Command {
        command: Option<String>,
        cwd: Option<String>,
        reason: Option<String>,
        network_approval_context: Option<Value>,
        additional_permissions: Option<Value>,
    },
    #[serde(rename = "item/fileChange/requestApproval")]
    Edit { thread_id: String, item_id: String, reason: Option<String>, grant_root: Option<String> },
    #[serde(rename = "item/permissions/requestApproval")]
    Permissions { permissions: Value, cwd: Option<String>, reason: Option<String> },
    #[serde(rename = "item/tool/requestUserInput")]
    Questions { questions: Vec<BlockingQuestion> },
    #[serde(rename = "mcpServer/elicitation/request")]
    Elicitation {
        server_name: String,
        mode: String,
        message: Option<String>,
        requested_schema: Option<Value>,
        url: Option<String>,
        #[serde(rename = "_meta")]
        meta: Option<Value>,
    },
}

/// A notification or a request from its method and params. `None` if we do not handle the method.
pub fn parse<T: DeserializeOwned>(method: &str, params: Value) -> serde_json::Result<Option<T>> {
    let tagged = Value::Object([(method.to_owned(), params)].into_iter().collect());
    let is_unhandled = |error: String| error.starts_with(&format!("unknown variant `{method}`"));
    match serde_json::from_value(tagged) {
        Err(error) if is_unhandled(error.to_string()) => Ok(None),
        parsed => parsed.map(Some),
    }
}

wire_structs! {
    /// A turn in Codex's sense. One of our turns can span several: a goal's and those of sub-agents.
    #[derive(Default)]
    #[serde(default)]
    CodexTurn {
        pub id: String,
        pub status: TurnStatus,
        pub error: Option<TurnError>,
        pub completed_at: Option<i64>,
        pub items: Vec<ThreadItem>,
    }
    #[derive(Default)]
    #[serde(default)]
    TurnError {
        pub message: String,
        pub additional_details: Option<String>,
        /// The kind's name, or an object whose one key is the name.
        pub codex_error_info: Value,
    }
    UserInput { pub text: Option<String> }
    FileUpdate { pub path: String, pub kind: FileUpdateKind }
    ThreadUsage {
        /// All that the thread has ever spent.
        pub total: TokenUsage,
        /// What the thread's last response cost.
        pub last: TokenUsage,
    }
    ThreadGoal { pub objective: String, pub status: GoalStatus }
    #[derive(Default)]
    RateLimits {
        pub primary: Option<LimitWindow>,
        pub secondary: Option<LimitWindow>,
        pub credits: Option<AccountCredits>,
        /// Set when the account is refused, which can happen before any window is at 100%.
        pub rate_limit_reached_type: Option<String>,
    }
    LimitWindow {
        pub used_percent: f64,
        pub window_duration_mins: Option<u64>,
        /// In seconds since 1970.
        pub resets_at: Option<i64>,
    }
    AccountCredits { pub has_credits: bool, pub unlimited: bool }
    AutomaticReview { pub status: String, pub rationale: Option<String> }
    HookRun { pub event_name: String, pub status: String, pub entries: Vec<HookOutput> }
    HookOutput { pub kind: String, pub text: String }
    BlockingQuestion { pub id: String, pub question: String, pub options: Option<Vec<QuestionOption>> }
    QuestionOption { pub label: String }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum TurnStatus {
    InProgress,
    Completed,
    Interrupted,
    Failed,
    #[default]
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum ThreadItem {
    /// The prompt, or the user's steering.
    UserMessage { content: Vec<UserInput> },
    AgentMessage {
        text: String,
        phase: Option<MessagePhase>,
        /// Set on a message that a tool call sent to the user while the turn went on.
        delivery: Option<String>,
        questions: Option<Vec<Value>>,
    },
    CommandExecution {
        command: String,
        #[serde(default)]
        command_actions: Vec<CommandAction>,
        status: ItemStatus,
    },
    /// A patch. Files that a command writes raise no such item.
    FileChange { id: String, changes: Vec<FileUpdate>, status: ItemStatus },
    /// A call of an MCP server's tool, which may write files.
    McpToolCall { tool: String },
    /// A call of a tool that the app-server's client provides.
    DynamicToolCall { tool: String },
    /// Only the fact of the search is shown.
    WebSearch {},
    /// How Codex 0.136 reports that it has started or addressed sub-agents.
    CollabAgentToolCall { tool: String, receiver_thread_ids: Vec<String> },
    /// How later releases report the same.
    SubAgentActivity { kind: String, agent_thread_id: String, agent_path: String },
    #[serde(other)]
    Ignored,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MessagePhase {
    Commentary,
    /// `partial_answer` and `final_answer`, and whatever a later release adds.
    #[serde(other)]
    Answer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum ItemStatus {
    Completed,
    Failed,
    Declined,
    #[serde(other)]
    Unfinished,
}

/// How Codex classifies one part of a command line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum CommandAction {
    Read,
    ListFiles,
    Search,
    #[serde(other)]
    Unknown,
}

/// Its field is in snake case, unlike all others.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FileUpdateKind {
    pub move_path: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum GoalStatus {
    /// Codex starts turns by itself while the goal has this status.
    Active,
    Paused,
    Blocked,
    UsageLimited,
    BudgetLimited,
    Complete,
    #[serde(other)]
    Unknown,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum ReviewedAction {
    /// A shell's command line.
    Command { command: String, cwd: String },
    /// A program that is started without a shell.
    Execve { argv: Vec<String>, cwd: String },
    /// Input for a command that is running.
    WriteStdin { stdin: String, cwd: String },
    /// An edit of these files.
    ApplyPatch { files: Vec<String> },
    /// A connection out of the sandbox.
    NetworkAccess { target: String },
    /// A call of an MCP server's tool.
    McpToolCall { server: String, tool_name: String },
    /// More rights than the sandbox gives.
    RequestPermissions { permissions: Value },
    #[serde(other)]
    Unknown,
}

impl RateLimits {
    pub fn windows(&self) -> impl Iterator<Item = &LimitWindow> {
        self.primary.iter().chain(&self.secondary)
    }

    pub fn is_used_up(&self) -> bool {
        self.rate_limit_reached_type.is_some() || self.windows().any(LimitWindow::is_used_up)
    }

    pub fn has_credits(&self) -> bool {
        self.credits.as_ref().is_some_and(|credits| credits.has_credits || credits.unlimited)
    }

    /// When the last of the windows that are used up resets.
    pub fn resets_at(&self) -> Option<jiff::Timestamp> {
        self.windows().filter(|window| window.is_used_up()).filter_map(LimitWindow::reset).max()
    }
}

impl LimitWindow {
    pub fn is_used_up(&self) -> bool {
        self.used_percent >= 100.0
    }

    pub fn percent_left(&self) -> f64 {
        (100.0 - self.used_percent).clamp(0.0, 100.0)
    }

    pub fn reset(&self) -> Option<jiff::Timestamp> {
        jiff::Timestamp::from_second(self.resets_at?).ok()
    }
}
