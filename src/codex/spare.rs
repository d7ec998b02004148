//! An app-server on this machine that is started before its turn is known. It opens no thread until
//! then, so it stores nothing, runs no MCP server or hook, and reads AGENTS.md when the turn begins.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::calls::{ReadWholeConfig, call};
use super::sandbox::ThreadSandbox;
use super::start_inputs::{ProcessVariables, StartInputs};
use crate::protocol::{Fault, FaultCode};
use crate::session::{HostConnection, LaunchFolder, RpcSession, login_expiry};

/// Codex refreshes a login five minutes before it expires, with a token that works only once. A spare
/// has passed the point at which starts take turns for that, so it must be gone by then.
const LOGIN_MARGIN: SignedDuration = SignedDuration::from_mins(10);

/// At 0, Codex closes a thread as soon as its client has left it. Older releases lack the setting.
const UNLOAD_DELAY: &str = "thread_unload_delay_secs";

pub struct SpareCodex {
    /// The connection that started it, and that can wait for its exit.
    pub connection: HostConnection,
    pub session: RpcSession,
    pub has_sandbox_started: bool,
    pub can_close_thread: bool,
    inputs: [StartInputs; 2],
    usable_until: Timestamp,
}

impl SpareCodex {
    /// Starts Codex in the workspace, for use within `lifetime`. `variables` are this process's.
    pub async fn start(
        connection: HostConnection,
        variables: &ProcessVariables,
        lifetime: Duration,
    ) -> Result<Self, Fault> {
        let refuse = |reason| Err(Fault::new(FaultCode::Unsupported, reason));
        let inputs = StartInputs::before_start(connection.launch(), variables);
        if !inputs.is_plain_codex() {
            return refuse("Codex is started by a wrapper");
        }
        if inputs.may_use_keyring(&connection.launch().codex_args) {
            return refuse("the login is in a keyring");
        }
        let expiry = login_expiry(&connection).await?.unwrap_or(Timestamp::MAX);
        let usable_until = (Timestamp::now() + lifetime).min(expiry - LOGIN_MARGIN);
        if usable_until <= Timestamp::now() {
            return refuse("the login is about to be refreshed");
        }

        let closing = connection.with_codex_args(vec!["-c".into(), format!("{UNLOAD_DELAY}=0")]);
        let mut session = closing.open_session(&LaunchFolder::Workspace).await?;
        let config = call(&session, ReadWholeConfig {}).await?["config"].take();
        let can_close_thread = config[UNLOAD_DELAY] == 0;
        if !can_close_thread {
            // This Codex might warn the turn of a setting that it does not know.
            session.close();
            session = connection.open_session(&LaunchFolder::Workspace).await?;
        }
        let inputs = [inputs, StartInputs::named_in(&config)];
        let has_sandbox_started = ThreadSandbox::read_only().probe(&session).await.is_ok();
        Ok(Self {
            connection,
            session,
            has_sandbox_started,
            can_close_thread,
            inputs,
            usable_until,
        })
    }

    /// Whether it is still as good as a Codex that is started now.
    pub fn is_current(&self) -> bool {
        self.has_time_left() && self.inputs.iter().all(StartInputs::are_unchanged)
    }

    /// The part of [`Self::is_current`] that reads no file.
    pub fn has_time_left(&self) -> bool {
        self.is_running() && Timestamp::now() < self.usable_until
    }

    /// Whether it can stand in for a Codex that is started now in `folder`.
    pub fn is_current_in(&self, folder: &LaunchFolder) -> bool {
        let is_its_folder = match folder {
            LaunchFolder::Workspace => true,
            LaunchFolder::Path(path) => *path == self.session.facts().cwd,
            LaunchFolder::Within(_) | LaunchFolder::Any => false,
        };
        is_its_folder && self.is_current()
    }

    pub fn is_running(&self) -> bool {
        !self.session.is_ended()
    }

    /// Tells it to exit.
    pub fn close(&self) {
        self.session.close();
    }
}
