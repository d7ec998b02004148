//! What a connection takes from the notes of a kept login, and leaves there, about the host.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::HostConnection;
use crate::protocol::{Fault, ToyboxKind};
use crate::session::assumed::{ToyboxAssumption, toybox_changed};
use crate::session::launch::{LaunchAction, LaunchFolder};
use crate::session::recall::{self, GreetingNote, HostNote, SandboxNote, WorkspaceNote};
use crate::session::report::LaunchFacts;
use crate::session::rpc_session::RpcSession;
use crate::session::startup::PendingLaunch;
use crate::transport::HostLink;

impl HostConnection {
    /// Makes the shared session an assumed one, if it can be and is not open yet.
    pub async fn assume_same_toybox(&self) -> Result<(), Fault> {
        let Some(assumption) = self.recall_toybox().await? else { return Ok(()) };
        let assume = async {
            let session = self.assumed_session(&assumption);
            let greeting = serde_json::Value::Null;
            *self.state.assumption.lock().unwrap() =
                Some(ToyboxAssumption { greeting, ..assumption });
            session
        };
        self.state.session.get(RpcSession::is_ended, assume).await.map(drop)
    }

    /// Makes a session in the workspace from an earlier command's notes, if there are any, so that its
    /// first call needs no round trip before it. That call may fail with [`toybox_changed`].
    pub async fn open_assumed_session(&self) -> Result<Option<RpcSession>, Fault> {
        self.recall_toybox().await?.map(|assumption| self.assumed_session(&assumption)).transpose()
    }

    async fn recall_toybox(&self) -> Result<Option<ToyboxAssumption>, Fault> {
        Ok(ToyboxAssumption::recall(&self.connect().await?, &self.state.launch))
    }

    fn assumed_session(&self, assumption: &ToyboxAssumption) -> Result<RpcSession, Fault> {
        // The connection may hold the session, which must not keep it alive in turn.
        let state = Arc::downgrade(&self.state);
        let processes = self.processes.clone();
        let facts = assumption.facts.clone();
        let process = assumption.process(move |first_call| async move {
            let state = state.upgrade().ok_or_else(toybox_changed)?;
            let connection = Self { state, processes, turn: None, more_codex_args: Vec::new() };
            let action = LaunchAction::ServeAssumed { facts: &facts, first_call: &first_call };
            let launch =
                Box::pin(connection.begin_launch(&LaunchFolder::Workspace, action)).await?;
            connection.processes.has_started.store(true, Ordering::Relaxed);
            let launch = PendingLaunch { starts_work: true, ..launch };
            Box::pin(connection.finish_launch(launch, &LaunchFolder::Workspace)).await
        });
        let ToyboxAssumption { facts, greeting, verdict } = assumption;
        let peer = self.serve_peer(process, facts.toybox.clone());
        RpcSession::greeted(peer, facts.clone(), greeting.clone(), Some(verdict.clone()))
    }

    /// Whether the login outlasts this command.
    pub fn is_login_kept(&self) -> bool {
        self.state.link.peek().is_some_and(|link| link.kept().is_some())
    }

    /// Whether an earlier command on this login has seen Codex's sandbox start, and this one not seen it fail.
    pub fn has_sandbox_started(&self) -> bool {
        let note =
            self.state.link.peek().and_then(|link| SandboxNote::recall(&link, &self.state.launch));
        note == Some(SandboxNote(true)) && !self.state.has_sandbox_failed.load(Ordering::Relaxed)
    }

    pub async fn remember_sandbox(&self, has_started: bool) {
        self.state.has_sandbox_failed.fetch_or(!has_started, Ordering::Relaxed);
        if let Some(link) = self.state.link.peek() {
            recall::remember(&link, &self.state.launch, SandboxNote(has_started)).await;
        }
    }

    /// The facts that an assumed session stands on, unless the host has refuted them.
    pub(super) fn assumed_facts(&self) -> Option<LaunchFacts> {
        let assumption = self.state.assumption.lock().unwrap();
        let standing = assumption.as_ref().filter(|one| one.verdict.get() != Some(&false));
        standing.map(|assumption| assumption.facts.clone())
    }

    /// Leaves the notes from which the next command can assume this session.
    pub(super) async fn remember_toybox(
        &self,
        link: &HostLink,
        session: &RpcSession,
        folder: &LaunchFolder,
    ) {
        let launch = &self.state.launch;
        let facts = LaunchFacts { pid: None, ..session.facts().clone() };
        if session.kind() == ToyboxKind::Builtin && !facts.stamp.is_empty() {
            let greeting = GreetingNote::new(facts.stamp.clone(), session.initialize_reply());
            recall::remember(link, launch, greeting).await;
            if *folder == LaunchFolder::Workspace {
                recall::remember(link, launch, WorkspaceNote(facts)).await;
            }
        }
    }
}
