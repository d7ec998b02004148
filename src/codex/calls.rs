//! The app-server's methods that we call, each with its params and its reply.

use std::collections::HashMap;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::messages::{CodexTurn, GoalStatus, RateLimits, ThreadGoal, wire_structs};
use crate::protocol::{Fault, SandboxMode};
use crate::session::{RpcSession, parse_reply};

pub(super) trait AppServerCall: Serialize {
    const METHOD: &str;
    type Reply: DeserializeOwned;
}

/// The call is sent at once, whether or not the reply is awaited.
pub(super) fn call<C: AppServerCall>(
    session: &RpcSession,
    params: C,
) -> impl Future<Output = Result<C::Reply, Fault>> + use<C> {
    let reply = session.call_app(C::METHOD, serde_json::json!(params));
    async { parse_reply(C::METHOD, reply.await?) }
}

/// Declares each method once: its name, its params and the type of its reply.
macro_rules! calls {
    ($($(#[$attribute:meta])* $method:literal: $name:ident { $($fields:tt)* } -> $reply:ty;)*) => {$(
        $(#[$attribute])*
        #[derive(Serialize)]
        #[serde(rename_all = "camelCase")]
        pub(super) struct $name { $($fields)* }

        impl AppServerCall for $name {
            const METHOD: &str = $method;
            type Reply = $reply;
        }
    )*};
}

calls! {
    "thread/start": StartThread {
        #[serde(flatten)]
        pub settings: ThreadSettings,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        pub ephemeral: bool,
    } -> ThreadReply;
    #[derive(Clone)]
    "thread/resume": ResumeThread {
        pub thread_id: String,
        #[serde(flatten)]
        pub settings: ThreadSettings,
        pub exclude_turns: bool,
    } -> ThreadReply;
    "thread/fork": ForkThread {
        pub thread_id: String,
        #[serde(flatten)]
        pub settings: ThreadSettings,
        pub exclude_turns: bool,
    } -> ThreadReply;
    "thread/name/set": NameThread { pub thread_id: String, pub name: String } -> IgnoredAny;
    "thread/read": ReadThread { pub thread_id: String, pub include_turns: bool } -> ReadReply;
    "thread/delete": DeleteThread { pub thread_id: String } -> IgnoredAny;
    "thread/unsubscribe": LeaveThread { pub thread_id: String } -> IgnoredAny;
    "thread/goal/get": ReadGoal { pub thread_id: String } -> GoalReply;
    "thread/goal/set": SetGoalStatus { pub thread_id: String, pub status: GoalStatus } -> IgnoredAny;
    "turn/start": StartTurn {
        pub thread_id: String,
        pub input: Vec<PromptPart>,
        pub effort: Option<String>,
        pub output_schema: Option<Value>,
    } -> TurnReply;
    "turn/steer": SteerTurn {
        pub thread_id: String,
        pub expected_turn_id: String,
        pub input: Vec<PromptPart>,
    } -> IgnoredAny;
    "turn/interrupt": InterruptTurn { pub thread_id: String, pub turn_id: String } -> IgnoredAny;
    #[serde_with::skip_serializing_none]
    "command/exec": ExecCommand {
        pub command: Vec<String>,
        pub cwd: Option<String>,
        pub permission_profile: Option<String>,
        pub sandbox_policy: Option<Value>,
        pub disable_timeout: bool,
    } -> ExecReply;
    "fs/readDirectory": ReadDirectory { pub path: String } -> DirectoryReply;
    "config/read": ReadConfig {} -> ConfigReply;
    "config/read": ReadWholeConfig {} -> Value;
    "account/read": ReadAccount {} -> AccountReply;
    "account/login/start": StartLogin { pub r#type: &'static str } -> DeviceCode;
    "experimentalFeature/list": ListFeatures { pub limit: u32 } -> FeaturesReply;
}

/// This method takes no params, not even an empty object.
#[derive(Serialize)]
pub(super) struct ReadRateLimits;

impl AppServerCall for ReadRateLimits {
    const METHOD: &str = "account/rateLimits/read";
    type Reply = RateLimitsReply;
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ThreadSettings {
    /// Never set it for a new thread: with a writable sandbox, Codex would permanently mark the
    /// repository as trusted. A new thread works in the folder in which the app-server was started.
    pub cwd: Option<String>,
    pub model: Option<String>,
    pub sandbox: Option<SandboxMode>,
    pub permissions: Option<String>,
    /// A name, or the object of a granular policy.
    pub approval_policy: Option<Value>,
    #[serde(skip_serializing_if = "HashMap::is_empty")]
    pub config: HashMap<&'static str, String>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub(super) enum PromptPart {
    Text { text: String, text_elements: [(); 0] },
    LocalImage { path: String },
}

impl PromptPart {
    /// The attachments must have their paths on Codex's host.
    pub fn all(text: &str, attachments: &[crate::protocol::Attachment]) -> Vec<Self> {
        let images = attachments.iter().filter(|attachment| attachment.is_image);
        let images = images.map(|image| Self::LocalImage { path: image.path.clone() });
        [Self::Text { text: text.to_owned(), text_elements: [] }]
            .into_iter()
            .chain(images)
            .collect()
    }
}

wire_structs! {
    ThreadReply {
        pub thread: CodexThread,
        pub model: Option<String>,
        pub model_provider: Option<String>,
        pub cwd: Option<String>,
        #[serde(default)]
        pub sandbox: Value,
        pub active_permission_profile: Option<ProfileName>,
        pub approval_policy: Option<Value>,
        pub approvals_reviewer: Option<String>,
    }
    #[derive(Default)]
    CodexThread {
        pub id: String,
        /// The rollout file, in which Codex keeps the thread.
        pub path: Option<String>,
        pub cwd: Option<String>,
        #[serde(default)]
        pub turns: Vec<CodexTurn>,
    }
    ProfileName { pub id: String }
    #[derive(Default)]
    #[serde(default)]
    ExecReply { pub exit_code: i32, pub stdout: String, pub stderr: String }
    ReadReply { pub thread: CodexThread }
    TurnReply { pub turn: CodexTurn }
    GoalReply { pub goal: Option<ThreadGoal> }
    ConfigReply { pub config: CodexConfig }
    AccountReply { pub account: Option<CodexAccount>, #[serde(default)] pub requires_openai_auth: bool }
    CodexAccount { pub r#type: String, pub email: Option<String>, pub plan_type: Option<String> }
    /// What a person enters in a browser to log one host in.
    DeviceCode { pub verification_url: String, pub user_code: String }
    FeaturesReply { pub data: Vec<CodexFeature> }
    CodexFeature { pub name: String, pub enabled: bool }
    RateLimitsReply {
        pub rate_limits: RateLimits,
        /// Some models have an allowance of their own.
        pub rate_limits_by_limit_id: Option<HashMap<String, RateLimits>>,
    }
    DirectoryReply { pub entries: Vec<DirectoryEntry> }
    DirectoryEntry { pub file_name: String }
}

/// The part of config.toml that we read. Its keys are in snake case.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CodexConfig {
    pub model: Option<String>,
    pub model_provider: Option<String>,
    pub model_reasoning_effort: Option<String>,
    pub model_providers: Option<HashMap<String, ProviderConfig>>,
    pub sandbox_mode: Option<String>,
    pub sqlite_home: Option<String>,
    pub shell_environment_policy: Option<EnvironmentPolicy>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EnvironmentPolicy {
    pub set: Option<HashMap<String, String>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProviderConfig {
    pub env_key: Option<String>,
    pub requires_openai_auth: Option<bool>,
}
