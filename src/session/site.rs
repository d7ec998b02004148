//! A host as seen from here: one connection, made when first needed and again when it is lost, and
//! the processes that we start over it.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::future::BoxFuture;
use tokio::sync::{Mutex, oneshot};
use tokio::time::Instant;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use super::launch::{Action, Folder, Plan, Search, Wanted};
use super::peer::Peer;
use super::shell::{self, Shell};
use super::{CommandShell, Output, Script, Session, command_shell, script};
use crate::clock;
use crate::protocol::{Code, Fault, Launch, ToyboxChoice, ToyboxKind};
use crate::transport::{Exit, Link, Route, ssh};

/// What it takes to reach any host.
#[derive(Clone)]
pub struct Dialer {
    pub ssh: ssh::Client,
    pub connect_timeout: Duration,
    /// This program, which is the toybox of `local`.
    pub own_program: Option<PathBuf>,
}

/// Clones share everything; see [`Site::for_turn`] for less.
#[derive(Clone)]
pub struct Site {
    host: Arc<Host>,
    processes: Arc<Processes>,
    turn: Option<Arc<str>>,
}

struct Host {
    route: Route,
    launch: Launch,
    dialer: Dialer,
    link: Memo<Link>,
    session: Memo<Session>,
    /// What the first launch found, and the first toybox to answer.
    path: OnceLock<String>,
    workspace: OnceLock<String>,
    kind: OnceLock<ToyboxKind>,
    /// codex-toys 0.140.15 renamed the `toybox` subcommand.
    says_runtime: AtomicBool,
}

#[derive(Default)]
struct Processes {
    tracker: TaskTracker,
    started: AtomicBool,
    lost: AtomicBool,
}

impl Site {
    /// Does no I/O.
    pub fn new(route: Route, launch: Launch, dialer: Dialer) -> Self {
        let host = Host {
            route,
            launch,
            dialer,
            link: Memo(Mutex::default()),
            session: Memo(Mutex::default()),
            path: OnceLock::new(),
            workspace: OnceLock::new(),
            kind: OnceLock::new(),
            says_runtime: AtomicBool::new(false),
        };
        Self { host: Arc::new(host), processes: Arc::default(), turn: None }
    }

    /// This machine, as a toybox or a runner sees it: with nothing in front of Codex.
    pub fn here(launch: Launch) -> Self {
        let launch = Launch { toybox: ToyboxChoice::Only(ToyboxKind::None), ..launch };
        let ssh = ssh::Client::new(ssh::Settings::default());
        let dialer = Dialer { ssh, connect_timeout: Duration::from_secs(60), own_program: None };
        Self::new(Route::Local, launch, dialer)
    }

    /// The same connection, for processes that are marked as the turn's and settled on their own.
    #[must_use]
    pub fn for_turn(&self, id: &str) -> Self {
        Self { host: self.host.clone(), processes: Arc::default(), turn: Some(id.into()) }
    }

    /// The same connection, for a process that must outlive the turn's own.
    #[must_use]
    pub fn outside_turn(&self) -> Self {
        match self.turn {
            Some(_) => Self { host: self.host.clone(), processes: Arc::default(), turn: None },
            None => self.clone(),
        }
    }

    pub fn route(&self) -> &Route {
        &self.host.route
    }

    pub fn launch(&self) -> &Launch {
        &self.host.launch
    }

    pub fn dialer(&self) -> &Dialer {
        &self.host.dialer
    }

    pub async fn connect(&self) -> Result<Link, Fault> {
        let Host { route, dialer, link, .. } = &*self.host;
        // The state of an SSH login is large, and would be a part of every caller's.
        let connect = async { Box::pin(route.connect(&dialer.ssh, dialer.connect_timeout)).await };
        link.get(Link::is_closed, connect).await
    }

    /// The session in the workspace, which all callers share.
    pub async fn session(&self) -> Result<Session, Fault> {
        self.host.session.get(Session::is_ended, self.open(&Folder::Workspace)).await
    }

    /// The shared session if the host has the built-in toybox. No other kind is started to find out.
    pub async fn builtin(&self) -> Result<Option<Session>, Fault> {
        let Host { launch, kind, session, .. } = &*self.host;
        if let (ToyboxChoice::Only(chosen @ (ToyboxKind::None | ToyboxKind::CodexToys)), None) =
            (launch.toybox, &launch.toybox_command)
        {
            kind.get_or_init(|| chosen);
        }
        if kind.get().is_some_and(|kind| *kind != ToyboxKind::Builtin) {
            return self.connect().await.map(|_| None);
        }
        match session
            .get(Session::is_ended, self.open_if(&Folder::Workspace, Wanted::Builtin))
            .await
        {
            Err(fault) if fault.code == Code::Unsupported => Ok(None),
            opened => Ok(Some(opened?).filter(|session| session.kind() == ToyboxKind::Builtin)),
        }
    }

    /// The host's settings, with the workspace and the toybox that they have turned out to mean.
    pub fn settled_launch(&self) -> Launch {
        let Host { launch, workspace, kind, .. } = &*self.host;
        let toybox = kind.get().map_or(launch.toybox, |kind| ToyboxChoice::Only(*kind));
        let cwd = workspace.get().or(launch.cwd.as_ref()).cloned();
        let written_cwd = Some(launch.cwd_as_written().to_owned());
        Launch { toybox, cwd, written_cwd, ..launch.clone() }
    }

    /// Gives up on a session that no longer answers, so that the next use makes a new connection.
    pub fn hang_up(&self, session: &Session) {
        if !session.is_ended() {
            session.close();
            self.host.link.take();
        }
    }

    /// A session of its own, with Codex started in `folder`.
    pub async fn open(&self, folder: &Folder) -> Result<Session, Fault> {
        self.open_if(folder, Wanted::Any).await
    }

    async fn open_if(&self, folder: &Folder, wanted: Wanted) -> Result<Session, Fault> {
        let mut tries = 0;
        loop {
            tries += 1;
            let fault = match Box::pin(self.try_open(folder, wanted)).await {
                Err(fault) if fault.code == Code::ProcessEnded => fault,
                Err(fault) => return Err(before_ready(fault)),
                Ok(session) => return Ok(session),
            };
            if fault.message.contains("Unknown command: toybox") && tries == 1 {
                self.host.says_runtime.store(true, Ordering::Relaxed);
            } else if tries < 4 {
                // Codex 0.136 often dies when several start at once in a new home.
                tokio::time::sleep(Duration::from_millis(fastrand::u64(20..150) * tries)).await;
            } else {
                return Err(before_ready(fault));
            }
        }
    }

    /// Dropping the future stops the script, and all of its process group.
    pub async fn run(&self, script: Script) -> Result<Output, Fault> {
        let shell = Box::pin(self.start(&script.folder, script.action())).await?;
        let (done, output) = oneshot::channel();
        self.processes.started.store(true, Ordering::Relaxed);
        let driving = script::drive(self.clone(), shell, script, self.witness(), done);
        self.processes.tracker.spawn(driving.in_current_span());
        output.await.unwrap_or_else(|_| Err(Fault::new(Code::Internal, "a script went unwatched")))
    }

    /// As [`Self::run`], for the task that drives another script. The box ends the recursion of types.
    pub(super) fn run_boxed(&self, script: Script) -> BoxFuture<'_, Result<Output, Fault>> {
        Box::pin(self.run(script))
    }

    pub async fn command_shell(&self, folder: &Folder) -> Result<CommandShell, Fault> {
        let shell = Box::pin(self.start(folder, Action::Feed(command_shell::SCRIPT))).await?;
        self.processes.started.store(true, Ordering::Relaxed);
        let (shell, driving) = CommandShell::new(shell, self.witness());
        self.processes.tracker.spawn(driving.in_current_span());
        Ok(shell)
    }

    /// Whether a shell has ever answered.
    pub fn is_connected(&self) -> bool {
        self.host.path.get().is_some()
    }

    /// Whether any script or session got far enough to do something.
    pub fn has_started(&self) -> bool {
        self.processes.started.load(Ordering::Relaxed)
    }

    /// Waits a few seconds at most for the scripts and sessions that have been dropped to end, and
    /// says whether every process was seen to.
    pub async fn settle(&self) -> bool {
        if self.turn.is_none() {
            self.host.session.take().inspect(Session::close);
        }
        self.processes.tracker.close();
        let waited = clock::timeout(2 * shell::GRACE, self.processes.tracker.wait()).await;
        waited.is_ok() && !self.processes.lost.load(Ordering::Relaxed)
    }

    async fn try_open(&self, folder: &Folder, wanted: Wanted) -> Result<Session, Fault> {
        let says_runtime = self.host.says_runtime.load(Ordering::Relaxed);
        let subcommand = if says_runtime { "runtime" } else { "toybox" };
        let Shell { process, facts } =
            self.start(folder, Action::Serve { subcommand, wanted }).await?;
        if let Some(kind) =
            facts.kind.filter(|kind| wanted == Wanted::Builtin && *kind != ToyboxKind::Builtin)
        {
            self.host.kind.get_or_init(|| kind);
            return Err(Fault::new(Code::Unsupported, "the host has no built-in toybox"));
        }
        let name = match facts.kind {
            Some(ToyboxKind::None) => "codex app-server".to_owned(),
            _ => facts.toybox.clone(),
        };
        let (peer, serving) = Peer::new(process, name.clone(), self.witness());
        self.processes.tracker.spawn(serving.in_current_span());

        // A turn has no use for these, and they can be megabytes. A pass-through relays everything.
        let quiet: &[&str] = match self.turn {
            Some(_) => &["item/commandExecution/outputDelta", "turn/diff/updated"],
            None => &[],
        };
        let limit = 4 * self.host.dialer.connect_timeout;
        let ready = clock::timeout(limit, Session::initialize(peer, facts, quiet)).await;
        let silent = || Fault::new(Code::StartFailed, format!("{name} was silent for {limit:?}"));
        let session = ready.map_err(|_| silent())??;
        self.host.kind.get_or_init(|| session.kind());
        self.processes.started.store(true, Ordering::Relaxed);
        Ok(session)
    }

    async fn start(&self, folder: &Folder, action: Action<'_>) -> Result<Shell, Fault> {
        let Host { route, launch, dialer, path, .. } = &*self.host;
        let link = self.connect().await?;
        let mark = format!("codex-fleet-{:016x}", fastrand::u64(..));
        let (search, own_program) = match (route, path.get()) {
            (Route::Local, _) => (Search::Inherited, dialer.own_program.as_deref()),
            (_, Some(path)) => (Search::Known(path), None),
            (_, None) => (Search::AskShell, None),
        };
        let turn = self.turn.as_deref();
        let script =
            Plan { launch, mark: &mark, search, own_program, folder, turn, action }.script();

        let limit = dialer.connect_timeout;
        let process = clock::timeout(limit, Box::pin(link.shell())).await.map_err(|_| {
            self.host.link.take();
            Fault::new(Code::ConnectTimeout, format!("the host opened no session in {limit:?}"))
        })??;
        let remarks = dialer.ssh.announcer().listen_to(&route.speaker());
        let shell = shell::start(process, route, &script, &mark, limit, remarks).await?;
        tracing::debug!(cwd = shell.facts.cwd, toybox = shell.facts.toybox, "launched");
        path.get_or_init(|| shell.facts.path.clone());
        if *folder == Folder::Workspace {
            self.host.workspace.get_or_init(|| shell.facts.cwd.clone());
        }
        Ok(shell)
    }

    fn witness(&self) -> Witness {
        let by_command = matches!(self.host.route, Route::Command(_));
        Witness { processes: self.processes.clone(), by_command, seen: false }
    }
}

/// A failure to open a session. Whatever its cause, no work was asked of the host.
fn before_ready(fault: Fault) -> Fault {
    match fault.code {
        Code::LinkLost => Fault { code: Code::ConnectFailed, ..fault },
        Code::ProcessEnded | Code::BadReply | Code::TooLarge | Code::CallFailed => {
            Fault { code: Code::StartFailed, ..fault }
                .hint("`codex-fleet preflight` on these hosts checks each step of the start")
        }
        _ => fault,
    }
}

/// Records whether one process was seen to end.
pub(super) struct Witness {
    processes: Arc<Processes>,
    by_command: bool,
    seen: bool,
}

impl Witness {
    /// The exit, as far as it can be believed: a `connect` command that is killed, or that exits as
    /// `ssh` does when its link fails, says nothing of the process at the far end.
    pub fn saw(&mut self, exit: Exit) -> Exit {
        let exit = match exit {
            Exit::Code(255) | Exit::Signal(_) if self.by_command => {
                Exit::Lost(format!("the `connect` command {exit}"))
            }
            exit => exit,
        };
        self.seen = !matches!(exit, Exit::Lost(_));
        exit
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        self.processes.lost.fetch_or(!self.seen, Ordering::Relaxed);
    }
}

/// A value that is made once for all who want it at the same time. They share a failure too, so
/// that four tasks wait out a dead host once and not four times.
struct Memo<T>(Mutex<Option<(Instant, Result<T, Fault>)>>);

impl<T: Clone> Memo<T> {
    async fn get(
        &self,
        is_stale: impl Fn(&T) -> bool,
        make: impl Future<Output = Result<T, Fault>>,
    ) -> Result<T, Fault> {
        let asked = Instant::now();
        let mut slot = self.0.lock().await;
        match &*slot {
            Some((_, Ok(value))) if !is_stale(value) => Ok(value.clone()),
            Some((failed, Err(fault))) if *failed > asked => Err(fault.clone()),
            _ => {
                let made = Box::pin(make).await;
                *slot = Some((Instant::now(), made.clone()));
                made
            }
        }
    }

    fn take(&self) -> Option<T> {
        self.0.try_lock().ok()?.take()?.1.ok()
    }
}
