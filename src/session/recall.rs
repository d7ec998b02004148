//! What one command learns about a host and leaves with its kept login, so that the next need not ask.
//! A note is only a guess, and is checked on the host before a result depends on it.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::report::LaunchFacts;
use crate::protocol::{LaunchSettings, digest};
use crate::transport::HostLink;

pub(super) trait HostNote: Serialize + DeserializeOwned + PartialEq {
    /// Names the note, and has the settings on which it depends.
    fn scope(launch: &LaunchSettings) -> Value;

    fn recall(link: &HostLink, launch: &LaunchSettings) -> Option<Self> {
        serde_json::from_str(link.kept()?.note(&key::<Self>(launch))?).ok()
    }
}

/// The PATH that was found for a login shell that starts with the PATH `login`.
#[derive(Serialize, Deserialize, PartialEq)]
pub(super) struct PathNote {
    pub login: String,
    pub found: String,
}

/// How the built-in toybox with this [stamp](LaunchFacts::stamp) replies to `toybox.initialize`.
#[derive(Serialize, Deserialize, PartialEq)]
pub(super) struct GreetingNote {
    pub stamp: String,
    pub greeting: Value,
}

/// What the launch of the workspace's built-in toybox has reported.
#[derive(Serialize, Deserialize, PartialEq)]
pub(super) struct WorkspaceNote(pub LaunchFacts);

/// Whether Codex's sandbox started when it was last tried.
#[derive(Serialize, Deserialize, PartialEq)]
pub(super) struct SandboxNote(pub bool);

impl HostNote for SandboxNote {
    fn scope(launch: &LaunchSettings) -> Value {
        json!(["sandbox", launch.codex_command, launch.codex_args, launch.path_prepend, launch.env])
    }
}

impl HostNote for PathNote {
    fn scope(launch: &LaunchSettings) -> Value {
        json!(["path", launch.codex_command, launch.path_prepend, launch.env])
    }
}

impl HostNote for GreetingNote {
    fn scope(_: &LaunchSettings) -> Value {
        json!("greeting")
    }
}

impl HostNote for WorkspaceNote {
    fn scope(launch: &LaunchSettings) -> Value {
        json!(["workspace", launch.cwd, launch.toybox, launch.toybox_command, launch.env])
    }
}

impl GreetingNote {
    /// Leaves out the descriptions of the methods, which are most of a greeting.
    pub fn new(stamp: String, greeting: &Value) -> Self {
        let mut greeting = greeting.clone();
        if let Some(Value::Object(capabilities)) = greeting.get_mut("capabilities") {
            capabilities.remove("toyboxMethodMetadata");
        }
        Self { stamp, greeting }
    }
}

/// An unchanged note is not sent again, so that it expires and is then learned anew.
pub(super) async fn remember<T: HostNote>(link: &HostLink, launch: &LaunchSettings, note: T) {
    if let Some(connection) = link.kept()
        && T::recall(link, launch).as_ref() != Some(&note)
    {
        connection.remember(&key::<T>(launch), &json!(note).to_string()).await;
    }
}

fn key<T: HostNote>(launch: &LaunchSettings) -> String {
    digest(&[&T::scope(launch).to_string()])
}
