//! Reads what was said and run in a stored thread, by our turns and by anyone who has opened it since.

use serde::{Deserialize, Serialize};

use super::calls::{AppServerCall, ReadThread, call};
use super::messages::{FileUpdate, UserInput};
use crate::protocol::Fault;
use crate::session::RpcSession;
use crate::text::mask_secrets;

/// How much of the end of a command's output is kept, in bytes.
const OUTPUT_BYTES: usize = 4000;

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "type", rename_all = "snake_case", rename_all_fields = "camelCase")]
pub enum LogEntry {
    /// A prompt, or steering.
    Prompt {
        text: String,
    },
    Message {
        text: String,
    },
    /// It has no exit code if it was declined or has not ended.
    Command {
        command: String,
        exit_code: Option<i32>,
        output: String,
    },
    Edit {
        paths: Vec<String>,
        status: String,
    },
    Tool {
        name: String,
    },
    /// The turn has failed.
    Error {
        message: String,
    },
}

/// `thread/read`, with the parts of the reply that only a log needs.
#[derive(Serialize)]
struct ReadThreadLog(ReadThread);

impl AppServerCall for ReadThreadLog {
    const METHOD: &str = ReadThread::METHOD;
    type Reply = LogReply;
}

#[derive(Deserialize)]
struct LogReply {
    thread: LoggedThread,
}

#[derive(Deserialize)]
struct LoggedThread {
    turns: Vec<LoggedTurn>,
}

#[derive(Deserialize)]
struct LoggedTurn {
    items: Vec<LoggedItem>,
    error: Option<LoggedError>,
}

#[derive(Deserialize)]
struct LoggedError {
    message: String,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "camelCase", rename_all_fields = "camelCase")]
enum LoggedItem {
    UserMessage {
        content: Vec<UserInput>,
    },
    AgentMessage {
        text: String,
    },
    CommandExecution {
        command: String,
        exit_code: Option<i32>,
        aggregated_output: Option<String>,
    },
    FileChange {
        changes: Vec<FileUpdate>,
        status: String,
    },
    #[serde(alias = "dynamicToolCall", alias = "collabAgentToolCall")]
    McpToolCall {
        tool: String,
    },
    WebSearch {},
    SubAgentActivity {
        agent_path: String,
    },
    #[serde(other)]
    Other,
}

/// The thread's entries, oldest first. Secrets in commands and their output are masked.
pub async fn read_log(session: &RpcSession, thread_id: &str) -> Result<Vec<LogEntry>, Fault> {
    let read = ReadThread { thread_id: thread_id.to_owned(), include_turns: true };
    let turns = call(session, ReadThreadLog(read)).await?.thread.turns;
    let entries = |LoggedTurn { items, error }| {
        let error = error.map(|LoggedError { message }| LogEntry::Error { message });
        items.into_iter().filter_map(LoggedItem::into_entry).chain(error)
    };
    Ok(turns.into_iter().flat_map(entries).collect())
}

impl LoggedItem {
    fn into_entry(self) -> Option<LogEntry> {
        Some(match self {
            Self::UserMessage { content } => {
                let parts: Vec<_> = content.into_iter().filter_map(|part| part.text).collect();
                LogEntry::Prompt { text: parts.join("\n") }
            }
            Self::AgentMessage { text } => LogEntry::Message { text },
            Self::CommandExecution { command, exit_code, aggregated_output } => {
                let output = mask_secrets(&aggregated_output.unwrap_or_default());
                let start = output.ceil_char_boundary(output.len().saturating_sub(OUTPUT_BYTES));
                let output = format!("{}{}", if start > 0 { "…" } else { "" }, &output[start..]);
                LogEntry::Command { command: mask_secrets(&command), exit_code, output }
            }
            Self::FileChange { changes, status } => LogEntry::Edit {
                paths: changes.into_iter().map(|file| file.path).collect(),
                status,
            },
            Self::McpToolCall { tool } => LogEntry::Tool { name: tool },
            Self::WebSearch {} => LogEntry::Tool { name: "web search".to_owned() },
            Self::SubAgentActivity { agent_path } => {
                LogEntry::Tool { name: format!("sub-agent {agent_path}") }
            }
            Self::Other => return None,
        })
    }
}
