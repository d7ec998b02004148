//! One host's connection (made on first use, and after a loss) and what is started over it.

mod shared_once;
mod warm;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use tokio::sync::{Mutex, OnceCell, oneshot};
use tracing::Instrument;

use self::shared_once::SharedOnce;
use super::assumed::ToyboxAssumption;
use super::command_shell::CommandShell;
use super::dialect;
use super::launch::{LaunchAction, LaunchFolder, LaunchPlan, PathSource, WantedToybox};
use super::peer::RpcPeer;
use super::process::{EXIT_GRACE, ExitObserver, ProcessSet};
use super::ready_shells::ReadyShells;
use super::recall::{self, HostNote, PathNote};
use super::rpc_session::{FirstCalls, RpcSession};
use super::script::{self, ScriptOutput, ShellScript};
use super::startup::{self, LaunchedShell, PendingLaunch};
use crate::clock;
use crate::protocol::{Fault, FaultCode, LaunchSettings, ToyboxChoice, ToyboxKind, hint};
use crate::transport::{HostLink, HostProcess, HostRoute, ssh};

#[derive(Clone)]
pub struct ConnectOptions {
    pub ssh: ssh::SshClient,
    pub connect_timeout: Duration,
    /// This program, which is the toybox of `local`.
    pub own_program: Option<PathBuf>,
    /// Where this machine keeps what it has learned of hosts and could learn again.
    pub cache_folder: Option<PathBuf>,
}

/// Clones share the connection and the set of started processes.
#[derive(Clone)]
pub struct HostConnection {
    state: Arc<ConnectionState>,
    processes: Arc<ProcessSet>,
    turn: Option<Arc<str>>,
    /// Arguments for Codex, after those of the host's settings.
    more_codex_args: Vec<String>,
}

struct ConnectionState {
    route: HostRoute,
    launch: LaunchSettings,
    options: ConnectOptions,
    link: SharedOnce<HostLink>,
    session: SharedOnce<RpcSession>,
    ready_shells: ReadyShells,
    /// These three are set by the first launch or handshake that reveals them.
    path: OnceLock<String>,
    workspace: OnceLock<String>,
    kind: OnceLock<ToyboxKind>,
    /// Set when the toybox has refused the `toybox` subcommand.
    has_runtime_subcommand: AtomicBool,
    can_detach: OnceCell<bool>,
    has_sandbox_failed: AtomicBool,
    /// The latest session in the workspace was assumed, if this is set.
    assumption: std::sync::Mutex<Option<ToyboxAssumption>>,
}

impl HostConnection {
    /// Does no I/O.
    pub fn new(route: HostRoute, launch: LaunchSettings, options: ConnectOptions) -> Self {
        let state = ConnectionState {
            route,
            launch,
            options,
            link: SharedOnce(Mutex::default()),
            session: SharedOnce(Mutex::default()),
            ready_shells: ReadyShells::default(),
            path: OnceLock::new(),
            workspace: OnceLock::new(),
            kind: OnceLock::new(),
            has_runtime_subcommand: AtomicBool::new(false),
            can_detach: OnceCell::new(),
            has_sandbox_failed: AtomicBool::new(false),
            assumption: Default::default(),
        };
        let more_codex_args = Vec::new();
        Self { state: Arc::new(state), processes: Arc::default(), turn: None, more_codex_args }
    }

    /// This machine, for use by a toybox or a runner. Its sessions go straight to Codex.
    pub fn on_this_machine(launch: LaunchSettings) -> Self {
        let launch = LaunchSettings { toybox: ToyboxChoice::Only(ToyboxKind::None), ..launch };
        let ssh = ssh::SshClient::new(ssh::SshClientSettings::default());
        let connect_timeout = Duration::from_secs(60);
        let options =
            ConnectOptions { ssh, connect_timeout, own_program: None, cache_folder: None };
        Self::new(HostRoute::Local, launch, options)
    }

    /// Shares the connection. Its processes carry the turn's mark, and are waited for separately.
    #[must_use]
    pub fn for_turn(&self, id: &str) -> Self {
        Self { processes: Arc::default(), turn: Some(id.into()), ..self.clone() }
    }

    /// Shares the connection and its processes. For [`Self::open_session`] only.
    #[must_use]
    pub fn with_codex_args(&self, more_codex_args: Vec<String>) -> Self {
        Self { more_codex_args, ..self.clone() }
    }

    /// Shares the connection. Its processes carry no turn's mark, so they can outlive the turn.
    #[must_use]
    pub fn outside_turn(&self) -> Self {
        match self.turn {
            Some(_) => Self { processes: Arc::default(), turn: None, ..self.clone() },
            None => self.clone(),
        }
    }

    pub fn route(&self) -> &HostRoute {
        &self.state.route
    }

    pub fn launch(&self) -> &LaunchSettings {
        &self.state.launch
    }

    pub fn options(&self) -> &ConnectOptions {
        &self.state.options
    }

    pub async fn connect(&self) -> Result<HostLink, Fault> {
        let ConnectionState { route, launch, options, link, .. } = &*self.state;
        // Boxed, because the future of an SSH login is large and would enlarge every caller's.
        let connect = async {
            Box::pin(route.connect(&options.ssh, options.connect_timeout, launch.persist())).await
        };
        link.get(HostLink::is_closed, connect).await
    }

    /// The session in the workspace, which all callers share.
    pub async fn shared_session(&self) -> Result<RpcSession, Fault> {
        let open = self.open_session(&LaunchFolder::Workspace);
        self.state.session.get(RpcSession::is_ended, open).await
    }

    /// The shared session, if the host has the built-in toybox. No other kind of toybox is started.
    pub async fn builtin_session(&self) -> Result<Option<RpcSession>, Fault> {
        let ConnectionState { launch, kind, session, .. } = &*self.state;
        if let (ToyboxChoice::Only(chosen @ (ToyboxKind::None | ToyboxKind::CodexToys)), None) =
            (launch.toybox, &launch.toybox_command)
        {
            kind.get_or_init(|| chosen);
        }
        if kind.get().is_some_and(|kind| *kind != ToyboxKind::Builtin) {
            return self.connect().await.map(|_| None);
        }
        // Variables that one launch has set could change what the next one does.
        let can_reuse_shell =
            self.is_over_ssh() && launch.env.is_empty() && launch.inherit_env.is_empty();
        let wanted =
            if can_reuse_shell { WantedToybox::BuiltinOrStay } else { WantedToybox::Builtin };
        let open = self.open_if(&LaunchFolder::Workspace, wanted, &no_calls);
        let open = open.map_ok(|(session, ())| session);
        match session.get(RpcSession::is_ended, open).await {
            Err(fault) if fault.code == FaultCode::Unsupported => Ok(None),
            opened => Ok(Some(opened?).filter(|session| session.kind() == ToyboxKind::Builtin)),
        }
    }

    /// The host's launch settings, with the workspace and the toybox as the host resolved them.
    pub fn resolved_launch(&self) -> LaunchSettings {
        let ConnectionState { launch, workspace, kind, .. } = &*self.state;
        let assumed = self.assumed_facts();
        let kind = kind.get().or(assumed.as_ref().and_then(|facts| facts.kind.as_ref()));
        let toybox = kind.map_or(launch.toybox, |kind| ToyboxChoice::Only(*kind));
        let assumed_cwd = assumed.as_ref().map(|facts| &facts.cwd);
        let cwd = workspace.get().or(assumed_cwd).or(launch.cwd.as_ref()).cloned();
        let written_cwd = Some(launch.cwd_as_written().to_owned());
        LaunchSettings { toybox, cwd, written_cwd, ..launch.clone() }
    }

    /// Closes a session that has stopped answering, and makes the next use connect again.
    pub fn abandon_session(&self, session: &RpcSession) {
        if !session.is_ended() {
            tracing::debug!("dropping the connection, because its session stopped answering");
            session.close();
            self.state.link.take();
        }
    }

    /// Opens a session that is not shared, with Codex started in `folder`.
    pub async fn open_session(&self, folder: &LaunchFolder) -> Result<RpcSession, Fault> {
        Ok(self.open_session_with(folder, &no_calls).await?.0)
    }

    /// As [`Self::open_session`]. A bare app-server gets the calls that `first_calls` sends right behind
    /// the handshake, which saves a round trip. They are sent again if Codex dies as it starts.
    pub async fn open_session_with<T: Send>(
        &self,
        folder: &LaunchFolder,
        first_calls: &FirstCalls<'_, T>,
    ) -> Result<(RpcSession, T), Fault> {
        self.open_if(folder, WantedToybox::Any, first_calls).await
    }

    async fn open_if<T: Send>(
        &self,
        folder: &LaunchFolder,
        wanted: WantedToybox,
        first_calls: &FirstCalls<'_, T>,
    ) -> Result<(RpcSession, T), Fault> {
        let mut tries = 0;
        loop {
            tries += 1;
            let fault = match Box::pin(self.try_open(folder, wanted, first_calls)).await {
                Err(fault) if fault.code == FaultCode::ProcessEnded => fault,
                Err(fault) => return Err(as_start_failure(fault)),
                Ok(opened) => return Ok(opened),
            };
            tracing::debug!(tries, "the toybox or Codex exited before its handshake");
            if fault.message.contains("Unknown command: toybox") && tries == 1 {
                self.state.has_runtime_subcommand.store(true, Ordering::Relaxed);
            } else if tries < 4 {
                // Codex 0.136 often dies when several start at once in a new home.
                tokio::time::sleep(Duration::from_millis(fastrand::u64(20..150) * tries)).await;
            } else {
                return Err(as_start_failure(fault));
            }
        }
    }

    /// Dropping the future stops the script, and all of its process group.
    pub async fn run(&self, mut script: ShellScript) -> Result<ScriptOutput, Fault> {
        // A kept login has run scripts before, and its shells never run one twice. So no start line is needed.
        let is_warm = self.connect().await?.kept().is_some_and(ssh::KeptConnection::is_reused);
        let starts_work = is_warm && script.skip_start_line();
        let launch = Box::pin(self.begin_launch(&script.folder, script.action())).await?;
        let connection = self.clone();
        let folder = script.folder.clone();
        let launch = PendingLaunch { starts_work, ..launch };
        let mut launched = async move { connection.finish_launch(launch, &folder).await }.boxed();
        if !starts_work {
            launched = std::future::ready(Ok(launched.await?)).boxed();
        }
        let (done, output) = oneshot::channel();
        self.processes.has_started.store(true, Ordering::Relaxed);
        let connection = self.clone();
        let kill = move |script| connection.run_kill_script(script);
        let driving =
            script::drive_once_launched(launched, script, self.exit_observer(), done, kill);
        self.processes.tracker.spawn(driving.in_current_span());
        let panicked = |_| Err(Fault::new(FaultCode::Internal, "a script's task panicked"));
        output.await.unwrap_or_else(panicked)
    }

    /// Runs a script that kills another. The box keeps the type of [`Self::run`] from being recursive.
    fn run_kill_script(self, script: ShellScript) -> BoxFuture<'static, ()> {
        async move { drop(self.run(script).await) }.boxed()
    }

    /// Returns before the launch script has reported, so a failed launch is the fault of each command.
    /// The commands that are sent before the first reply may run all the same, and must do no harm.
    pub async fn command_shell(&self, folder: &LaunchFolder) -> Result<CommandShell, Fault> {
        let mut launch = Box::pin(self.begin_launch(folder, LaunchAction::Stay)).await?;
        let stdin = std::mem::replace(&mut launch.process.stdin, Box::pin(tokio::io::sink()));
        let script = std::mem::take(&mut launch.script);
        let connection = self.clone();
        let folder = folder.clone();
        let launched = async move {
            let shell = connection.finish_launch(launch, &folder).await?;
            connection.processes.has_started.store(true, Ordering::Relaxed);
            Ok(shell)
        };
        let (shell, driving) =
            CommandShell::new(stdin, script, launched.boxed(), self.exit_observer());
        self.processes.tracker.spawn(driving.in_current_span());
        Ok(shell)
    }

    /// Says that this many scripts, sessions or command shells are about to be started. Their shells
    /// then start while the caller waits for something else. It does nothing before the first login.
    pub fn expect_launches(&self, count: usize) {
        let Some(link) = self.state.link.peek().filter(|_| self.is_over_ssh()) else { return };
        for _ in self.state.ready_shells.count()..count {
            let link = link.clone();
            self.state.ready_shells.add(link.clone(), async move { link.shell().await });
        }
    }

    fn is_over_ssh(&self) -> bool {
        matches!(self.state.route, HostRoute::Ssh(_))
    }

    /// Whether a detached process outlives the shell that started it, once that has been tried.
    pub(super) fn can_detach(&self) -> &OnceCell<bool> {
        &self.state.can_detach
    }

    /// Whether a shell has ever answered.
    pub fn is_connected(&self) -> bool {
        self.state.path.get().is_some()
    }

    /// Whether any script or session has started, and so may have changed something.
    pub fn has_started(&self) -> bool {
        self.processes.has_started.load(Ordering::Relaxed)
    }

    /// As [`Self::wait_for_exits`], for the end of a command. Over SSH, it saves the round trip of waiting
    /// for a toybox that has only served runners. That one holds no thread, and exits when its stdin ends.
    pub async fn close(&self) -> bool {
        if self.is_over_ssh()
            && self.processes.tracker.len() == 1
            && let Some(session) = self.state.session.peek()
            && session.has_only_served_runners()
        {
            session.close();
            return true;
        }
        self.wait_for_exits().await
    }

    /// Waits up to 10 s for dropped scripts and sessions to exit. Returns whether all did.
    pub async fn wait_for_exits(&self) -> bool {
        if self.turn.is_none() {
            self.state.session.take().inspect(RpcSession::close);
        }
        self.processes.tracker.close();
        let waited = clock::timeout(2 * EXIT_GRACE, self.processes.tracker.wait()).await;
        waited.is_ok() && !self.processes.has_unseen_exit.load(Ordering::Relaxed)
    }

    async fn try_open<T: Send>(
        &self,
        folder: &LaunchFolder,
        wanted: WantedToybox,
        first_calls: &FirstCalls<'_, T>,
    ) -> Result<(RpcSession, T), Fault> {
        let subcommand =
            dialect::subcommand(self.state.has_runtime_subcommand.load(Ordering::Relaxed));
        let link = self.connect().await?;
        let LaunchedShell { process, facts } =
            self.start(folder, LaunchAction::Serve { subcommand, wanted }).await?;
        if wanted != WantedToybox::Any
            && let Some(kind) = facts.kind
            && kind != ToyboxKind::Builtin
        {
            self.state.kind.get_or_init(|| kind);
            if let (WantedToybox::BuiltinOrStay, Some(link)) = (wanted, self.state.link.peek()) {
                self.state.ready_shells.add(link, std::future::ready(Ok(process)));
            }
            return Err(Fault::new(FaultCode::Unsupported, "the host has no built-in toybox"));
        }
        let name = match facts.kind {
            Some(ToyboxKind::None) => "codex app-server".to_owned(),
            _ => facts.toybox.clone(),
        };
        let peer = self.serve_peer(process, name.clone());

        // A turn does not use these, and they can be megabytes. A toybox relays them anyway.
        let muted: &[&str] = match self.turn {
            Some(_) => &["item/commandExecution/outputDelta", "turn/diff/updated"],
            None => &[],
        };
        let limit = 4 * self.state.options.connect_timeout;
        let ready =
            clock::timeout(limit, RpcSession::initialize(peer, facts, muted, first_calls)).await;
        let silent =
            || Fault::new(FaultCode::StartFailed, format!("{name} was silent for {limit:?}"));
        let (session, replies) = ready.map_err(|_| silent())??;
        self.state.kind.get_or_init(|| session.kind());
        self.processes.has_started.store(true, Ordering::Relaxed);
        self.remember_toybox(&link, &session, folder).await;
        Ok((session, replies))
    }

    fn serve_peer(&self, process: HostProcess, name: String) -> RpcPeer {
        let (peer, serving) = RpcPeer::new(process, name, self.exit_observer());
        self.processes.tracker.spawn(serving.in_current_span());
        peer
    }

    async fn start(
        &self,
        folder: &LaunchFolder,
        action: LaunchAction<'_>,
    ) -> Result<LaunchedShell, Fault> {
        let launch = self.begin_launch(folder, action).await?;
        self.finish_launch(launch, folder).await
    }

    async fn begin_launch(
        &self,
        folder: &LaunchFolder,
        action: LaunchAction<'_>,
    ) -> Result<PendingLaunch, Fault> {
        let ConnectionState { route, launch, options, path, .. } = &*self.state;
        let link = self.connect().await?;
        let marker = format!("codex-fleet-{:016x}", fastrand::u64(..));
        let path_note = PathNote::recall(&link, launch);
        let (path_source, own_program) = match (route, path.get()) {
            (HostRoute::Local, _) => (PathSource::Inherited, options.own_program.as_deref()),
            (_, Some(path)) => (PathSource::Known(path), None),
            (_, None) => {
                (path_note.as_ref().map_or(PathSource::AskShell, PathSource::Recalled), None)
            }
        };
        let turn = self.turn.as_deref();
        let codex_args = [&launch.codex_args[..], &self.more_codex_args].concat();
        let launch = &LaunchSettings { codex_args, ..launch.clone() };
        let is_kept = link.kept().is_some();
        let script = LaunchPlan {
            launch,
            marker: &marker,
            path_source,
            own_program,
            folder,
            turn,
            action,
            is_kept,
        }
        .script();

        let limit = options.connect_timeout;
        let shell = async {
            match self.state.ready_shells.take().await {
                Some(shell) => Ok(shell),
                None => link.shell().await,
            }
        };
        let process = tokio::select! {
            biased;
            process = Box::pin(shell) => process?,
            () = link.time_limit(limit) => {
                self.state.link.take();
                let message = format!("the host opened no session in {limit:?}");
                return Err(Fault::new(FaultCode::ConnectTimeout, message));
            }
        };
        let has_answered_before = self.is_connected();
        Ok(PendingLaunch { process, script, marker, has_answered_before, starts_work: false, link })
    }

    async fn finish_launch(
        &self,
        launch: PendingLaunch,
        folder: &LaunchFolder,
    ) -> Result<LaunchedShell, Fault> {
        let ConnectionState { route, options, path, link, .. } = &*self.state;
        let notices = options.ssh.notice_registry().start_wait(&route.notice_source());
        let used_link = launch.link.clone();
        let shell = startup::start(launch, route, options.connect_timeout, notices).await;
        if shell.as_ref().is_err_and(|fault| {
            matches!(fault.code, FaultCode::ConnectTimeout | FaultCode::LinkLost)
        }) {
            link.take();
        }
        let shell = shell?;
        tracing::debug!(cwd = shell.facts.cwd, toybox = shell.facts.toybox, "launched");
        if matches!(route, HostRoute::Command(_)) && shell.facts.has_forwarded_agent {
            options.ssh.note_forwarded_agent();
        }
        if path.set(shell.facts.path.clone()).is_ok() {
            let note =
                PathNote { login: shell.facts.login_path.clone(), found: shell.facts.path.clone() };
            recall::remember(&used_link, &self.state.launch, note).await;
        }
        if *folder == LaunchFolder::Workspace {
            self.state.workspace.get_or_init(|| shell.facts.cwd.clone());
        }
        Ok(shell)
    }

    fn exit_observer(&self) -> ExitObserver {
        let uses_connect_command = matches!(self.state.route, HostRoute::Command(_));
        let processes = self.processes.clone();
        ExitObserver { processes, uses_connect_command, has_seen_exit: false }
    }
}

fn no_calls(_: &RpcSession) {}

/// Gives a failure to open a session a code which says that no work was sent to the host.
fn as_start_failure(fault: Fault) -> Fault {
    use FaultCode::*;
    match fault.code {
        LinkLost => Fault { code: ConnectFailed, ..fault },
        ProcessEnded | BadReply | TooLarge | CallFailed => Fault { code: StartFailed, ..fault }
            .hint(hint![Preflight, " on these hosts checks each step of the start"]),
        _ => fault,
    }
}
