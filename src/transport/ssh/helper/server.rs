//! The helper's main loop. It takes the requests of commands from its socket, and ends when it has
//! neither a command nor a login.

use std::collections::HashSet;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use dashmap::DashMap;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tracing::instrument::WithSubscriber;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;

use super::logins::{KeptLogins, LoginUse, answers};
use super::wire::{
    self, CommandEvent, CommandProfile, FrameReader, FrameWriter, HEARTBEAT, HelperRequest,
    LeaseEvent, LeaseGrant, LeaseRequest, ShellEvent, ShellSource,
};
use super::{relay, waiting};
use crate::protocol::Fault;
use crate::transport::HostProcess;
use crate::transport::ssh::connector::HopConnector;
use crate::transport::ssh::faults::cannot_connect;
use crate::transport::ssh::file_cache::FileStamp;
use crate::transport::ssh::{AnswerEcho, QuestionAsker, SshClientSettings, SshConnection};

/// Shells are replaced when their command ends, so that starting them does not compete with its work.
/// For a command that goes on, they are replaced this long after it has finished with the host.
const REFILL_DELAY: Duration = Duration::from_secs(2);
/// For this long after a host has answered on a lease, a new shell needs no proof that the link is alive.
const PROOF_LIFETIME: Duration = Duration::from_secs(5);
const NOTICE_INTERVAL: Duration = Duration::from_millis(200);

struct HelperState {
    state_folder: PathBuf,
    logins: KeptLogins,
    commands: DashMap<u64, Arc<AttachedCommand>>,
    leases: DashMap<u64, Arc<GrantedLease>>,
}

struct AttachedCommand {
    /// Holds the command's environment, and the passwords that it has been given.
    connector: Arc<HopConnector>,
    is_logging: bool,
    ended: CancellationToken,
}

struct GrantedLease {
    login_use: LoginUse,
    connection: SshConnection,
    proved_alive: Mutex<Option<Instant>>,
    ended: CancellationToken,
}

/// Passes a question to the command, which asks its own user.
struct RelayedAsker {
    events: mpsc::Sender<CommandEvent>,
    answers: Mutex<std::sync::mpsc::Receiver<Option<String>>>,
}

/// Sends each line of the log to the command that has asked for the login.
struct RelayedLog(mpsc::UnboundedSender<String>);

/// Serves until nothing is left to keep. `state_folder` is that of [`SshClientSettings`].
pub async fn serve(listener: UnixListener, state_folder: PathBuf) -> io::Result<()> {
    let address = listener.local_addr()?;
    let path = address.as_pathname().ok_or_else(|| io::Error::other("the socket has no path"))?;
    let stamp = FileStamp::of(path)?;
    // A command that finds us frozen starts another helper at our path.
    let is_reachable = || FileStamp::of(path).is_ok_and(|current| current == stamp);
    let helper = Arc::new(HelperState {
        state_folder,
        logins: KeptLogins::default(),
        commands: DashMap::new(),
        leases: DashMap::new(),
    });
    let mut tasks = JoinSet::new();
    let mut sweeps = tokio::time::interval_at(tokio::time::Instant::now() + HEARTBEAT, HEARTBEAT);
    sweeps.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            biased;
            accepted = listener.accept() => match accepted {
                Ok((socket, _)) => drop(tasks.spawn(helper.clone().answer(socket))),
                // We may be out of descriptors until another request ends.
                Err(_) => tokio::time::sleep(NOTICE_INTERVAL).await,
            },
            Some(_) = tasks.join_next() => {}
            _ = sweeps.tick() => {
                let is_replaced = !is_reachable();
                tasks.spawn(helper.logins.remove("", move |_| is_replaced).1);
            }
        }
        if tasks.is_empty() && helper.logins.is_empty() {
            return if is_reachable() { std::fs::remove_file(path) } else { Ok(()) };
        }
    }
}

impl HelperState {
    async fn answer(self: Arc<Self>, socket: UnixStream) {
        let uid = rustix::process::geteuid().as_raw();
        if !socket.peer_cred().is_ok_and(|peer| peer.uid() == uid) {
            return;
        }
        let (mut reader, writer) = wire::split(socket);
        let lease = |id| self.leases.get(&id).map(|lease| lease.clone());
        let Some(request) = reader.message().await else { return };
        match request {
            HelperRequest::Attach(profile) => Box::pin(self.attach(profile, reader, writer)).await,
            HelperRequest::Lease(request) => Box::pin(self.lease(*request, reader, writer)).await,
            HelperRequest::Shell { lease: id, source } => {
                let Some(lease) = lease(id) else { return };
                let serving = Box::pin(self.serve_shell(&lease, source, reader, writer));
                lease.ended.run_until_cancelled(serving).await;
            }
            HelperRequest::Probe { lease: id } => {
                let Some(lease) = lease(id) else { return };
                let _ = writer.message(&Box::pin(self.probe(&lease)).await).await;
            }
            HelperRequest::Disconnect { targets, last_script } => {
                let targets: Option<HashSet<_>> = targets.map(HashSet::from_iter);
                // Logins that had ended anyway do not count as closed by this request.
                let (_, expiring) = self.logins.remove(&last_script, |_| false);
                let (removed, closing) = self.logins.remove(&last_script, move |login| {
                    let target = &login.hop.options().target;
                    targets.as_ref().is_none_or(|targets| targets.contains(target))
                });
                tokio::join!(expiring, closing);
                let closed: Vec<_> = removed.iter().map(|options| &options.target).collect();
                let _ = writer.message(&closed).await;
            }
        }
    }

    async fn attach(&self, profile: CommandProfile, mut reader: FrameReader, writer: FrameWriter) {
        let (events, mut queued_events) = mpsc::channel(1);
        let (answer_sender, answers) = std::sync::mpsc::channel();
        let asker = RelayedAsker { events: events.clone(), answers: Mutex::new(answers) };
        let show = move |text: &str| drop(events.blocking_send(CommandEvent::Notice(text.into())));
        let connector = Arc::new(HopConnector::new(SshClientSettings {
            env: profile.env,
            prompter: profile.can_ask.then(|| Arc::new(asker) as Arc<dyn QuestionAsker>),
            notices: Some(Arc::new(show)),
            state_folder: Some(self.state_folder.clone()),
            helper: None,
        }));
        let ended = CancellationToken::new();
        let _end = ended.clone().drop_guard();
        let command = AttachedCommand { connector, is_logging: profile.is_logging, ended };
        self.commands.insert(profile.id, Arc::new(command));
        let send = async {
            let mut event = CommandEvent::Alive;
            while writer.message(&event).await.is_ok() {
                let next = tokio::time::timeout(HEARTBEAT, queued_events.recv()).await;
                event = next.ok().flatten().unwrap_or(CommandEvent::Alive);
            }
        };
        let receive = async {
            while let Some(answer) = reader.message().await {
                let _ = answer_sender.send(answer);
            }
        };
        tokio::select! {
            () = send => {}
            () = receive => {}
        }
        self.commands.remove(&profile.id);
    }

    async fn lease(&self, request: LeaseRequest, mut reader: FrameReader, writer: FrameWriter) {
        let Some(command) = self.commands.get(&request.command).map(|found| found.clone()) else {
            return;
        };
        let acquired = tokio::select! {
            acquired = Box::pin(self.acquire(&request, &command, &writer)) => acquired,
            _ = reader.frame() => return,
        };
        let login_use = match acquired {
            Ok(login_use) => login_use,
            Err(fault) => return drop(writer.message(&LeaseEvent::Refused(fault)).await),
        };
        let login = login_use.login.clone();
        let id = fastrand::u64(..);
        let is_reused = login_use.is_reused;
        let grant =
            LeaseGrant { id, is_reused, fallback: login.hop.fallback(), notes: login.notes() };
        let lease = Arc::new(GrantedLease {
            login_use,
            connection: SshConnection::new(
                command.connector.clone(),
                request.timeout,
                login.hop.clone(),
            ),
            proved_alive: Mutex::default(),
            ended: CancellationToken::new(),
        });
        self.leases.insert(id, lease.clone());
        let _ = writer.message(&LeaseEvent::Granted(grant)).await;
        while let Some((key, value)) = reader.message().await {
            lease.login_use.remember(key, value);
        }
        self.leases.remove(&id);
        lease.ended.cancel();
        drop((lease, reader, writer));
        let _ = tokio::time::timeout(REFILL_DELAY, command.ended.cancelled()).await;
        login.start_shells(request.timeout);
    }

    /// Gets a login, and meanwhile sends the command its log and what the host says.
    async fn acquire(
        &self,
        request: &LeaseRequest,
        command: &AttachedCommand,
        writer: &FrameWriter,
    ) -> Result<LoginUse, Fault> {
        let (log, mut lines) = mpsc::unbounded_channel();
        let log =
            if command.is_logging { RelayedLog::dispatch(log) } else { tracing::Dispatch::none() };
        let acquiring = self.logins.acquire(request, &command.connector);
        let mut acquiring = std::pin::pin!(acquiring.with_subscriber(log));
        let source = request.options.target.to_string();
        let mut sent_notices = String::new();
        let acquired = loop {
            let event = tokio::select! {
                acquired = &mut acquiring => break acquired,
                Some(line) = lines.recv() => LeaseEvent::Log(line),
                () = tokio::time::sleep(NOTICE_INTERVAL) => {
                    let notices = command.connector.notice_registry.latest_text(&source);
                    if notices == std::mem::replace(&mut sent_notices, notices.clone()) {
                        continue;
                    }
                    LeaseEvent::Notices(notices)
                }
            };
            let _ = writer.message(&event).await;
        };
        while let Ok(line) = lines.try_recv() {
            let _ = writer.message(&LeaseEvent::Log(line)).await;
        }
        acquired
    }

    async fn serve_shell(
        &self,
        lease: &GrantedLease,
        source: ShellSource,
        mut reader: FrameReader,
        writer: FrameWriter,
    ) {
        let login = &lease.login_use.login;
        let opened = tokio::select! {
            opened = Box::pin(self.open_shell(lease, source)) => opened,
            // The command sends nothing before our reply, so this means that it has given up.
            _ = reader.frame() => return,
        };
        let ending = match opened {
            Err((fault, is_silent)) => {
                ShellEvent::Refused { fault, is_login_closed: is_silent || login.hop.is_closed() }
            }
            Ok((process, ticket)) => {
                let _ = writer.message(&ShellEvent::Opened { ticket: ticket.clone() }).await;
                let on_claim = |is_claimed: bool| {
                    lease.note_proof();
                    if !is_claimed {
                        login.expire_notes();
                    }
                };
                let socket = (&mut reader, &writer);
                let relaying = relay::offer(process, socket, ticket.as_deref(), on_claim);
                let Some(exit) = relaying.await else { return };
                ShellEvent::Exited { exit, is_login_closed: login.hop.is_closed() }
            }
        };
        let _ = writer.message(&ending).await;
    }

    /// Returns a shell, with the ticket that it is claiming. A shell without one is on a link that has
    /// just answered. The error says whether the link was silent.
    async fn open_shell(
        &self,
        lease: &GrantedLease,
        source: ShellSource,
    ) -> Result<(HostProcess, Option<String>), (Fault, bool)> {
        let require_answer = async || {
            let silent = || (cannot_connect("the kept connection stopped answering"), true);
            if lease.is_proved_alive() || self.probe(lease).await { Ok(()) } else { Err(silent()) }
        };
        while matches!(source, ShellSource::Any)
            && let Some(shell) = lease.login_use.login.take_shell().await
        {
            // After a sleep the host may well be out of reach, and then no shell could settle the claim.
            if shell.has_slept() {
                require_answer().await?;
            }
            if let Some((process, ticket)) = shell.claim().await {
                return Ok((process, Some(ticket)));
            }
        }
        let open = async { lease.connection.exec("sh").await.map_err(|fault| (fault, false)) };
        let (mut process, ()) = tokio::try_join!(open, require_answer())?;
        let ShellSource::InPlaceOf(ticket, asked) = source else { return Ok((process, None)) };
        waiting::claim_instead(&mut process, &ticket, asked).await;
        Ok((process, Some(ticket)))
    }

    async fn probe(&self, lease: &GrantedLease) -> bool {
        let hop = &lease.login_use.login.hop;
        let is_alive = answers(hop, lease.connection.timeout).await;
        match is_alive {
            true => lease.note_proof(),
            false => self.logins.forsake(&lease.login_use.login),
        }
        is_alive
    }
}

impl GrantedLease {
    fn note_proof(&self) {
        *self.proved_alive.lock().expect("no holder panics") = Some(Instant::now());
    }

    /// A login that was made for this lease is trusted as a command's own would be.
    fn is_proved_alive(&self) -> bool {
        let proved = *self.proved_alive.lock().expect("no holder panics");
        !self.login_use.is_reused || proved.is_some_and(|time| time.elapsed() < PROOF_LIFETIME)
    }
}

impl QuestionAsker for RelayedAsker {
    fn ask(&self, question: &str, echo: AnswerEcho) -> Option<String> {
        self.events.blocking_send(CommandEvent::Question(question.to_owned(), echo)).ok()?;
        self.answers.lock().expect("no holder panics").recv().ok()?
    }
}

impl RelayedLog {
    fn dispatch(lines: mpsc::UnboundedSender<String>) -> tracing::Dispatch {
        let log = tracing_subscriber::fmt::layer().with_writer(move || Self(lines.clone()));
        let log = log.with_target(false).with_level(false).with_ansi(false).without_time();
        let filter = Targets::new().with_target("codex_fleet", tracing::Level::DEBUG);
        tracing_subscriber::registry().with(log).with(filter).into()
    }
}

impl io::Write for RelayedLog {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let _ = self.0.send(String::from_utf8_lossy(line).trim().to_owned());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
