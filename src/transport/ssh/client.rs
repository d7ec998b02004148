//! Makes connections: how many at once, when to try again, and which to share.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use dashmap::DashMap;
use futures::future::BoxFuture;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::Instant;

use super::auth::{Credentials, Login};
use super::clock::Clock;
use super::config::{Options, Proxy, Resolver};
use super::failure::{Failure, cannot_connect};
use super::stream::Stream;
use super::trust::Trust;
use super::wire::Wire;
use super::{Env, NewKey, Settings, Target, channel};
use crate::protocol::{Code, Fault};
use crate::transport::Process;

/// Under the 10 unfinished logins at which a default sshd starts dropping connections.
const HANDSHAKES_AN_ENDPOINT: usize = 8;
/// Many addresses can lead to one sshd, so all that were dropped go again in one narrow lane.
const RETRIES_AT_ONCE: usize = 3;
/// A host that is slower than this no longer keeps others out of that lane.
const LANE_LEASE: Duration = Duration::from_secs(2);
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(25))
    .with_max_delay(Duration::from_millis(500))
    .with_max_times(6)
    .with_jitter();
/// Each tunnel takes a descriptor in one process on the jump host, which often may have 1,024.
const TUNNELS_A_CONNECTION: usize = 500;
/// For so long after a jump host timed out, the hosts behind it fail without waiting for it again.
const JUMP_TIMEOUT_STANDS: Duration = Duration::from_secs(5);
/// How often a jump host is asked for a sign of life while a host behind it is on the clock.
const PING_INTERVAL: Duration = Duration::from_millis(500);
/// A jump host that is silent for so long is worth another login.
const STALL: Duration = Duration::from_secs(1);
const DESCRIBE_LIMIT: Duration = Duration::from_secs(15);

/// Shared by every connection of one command. Making one does no I/O.
#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    env: Arc<Env>,
    resolver: Resolver,
    trust: Trust,
    credentials: Credentials,
    endpoints: DashMap<Endpoint, Arc<Semaphore>>,
    retry_lane: Semaphore,
    handshakes_done: AtomicUsize,
    /// The key holds the jump host's own proxy, and so its whole route.
    jump_hosts: DashMap<Arc<Options>, Arc<Mutex<Option<Jump>>>>,
}

type Endpoint = (Option<Proxy>, String, u16);

enum Jump {
    Open(Arc<Wire>),
    /// Also the answer for all who asked before the instant.
    Failed(Failure, Instant),
}

#[derive(Clone, Copy, PartialEq)]
enum Goal {
    LogIn,
    CheckKey,
}

impl Client {
    pub fn new(settings: Settings) -> Self {
        let env = Arc::new(settings.env);
        Self(Arc::new(Shared {
            resolver: Resolver::new(env.clone()),
            env,
            trust: Trust::default(),
            credentials: Credentials::new(settings.prompter),
            endpoints: DashMap::new(),
            retry_lane: Semaphore::new(RETRIES_AT_ONCE),
            handshakes_done: AtomicUsize::new(0),
            jump_hosts: DashMap::new(),
        }))
    }

    /// `user@address:port`, and `via …` for a jump or proxy, once ssh_config has been applied.
    pub async fn describe(&self, target: &Target) -> Result<String, Fault> {
        let clock = Clock::new(DESCRIBE_LIMIT);
        Ok(clock.run(self.0.resolver.resolve(target, &clock)).await?.to_string())
    }

    /// Each hop has `timeout` to itself; zero lifts it.
    pub async fn connect(&self, target: &Target, timeout: Duration) -> Result<Connection, Fault> {
        let first = self.reach(target, timeout, Goal::LogIn).await?.logged_in();
        Ok(Connection { client: self.clone(), timeout, first, more: Arc::default() })
    }

    /// The first key on the way to `target` that is not on file; `None` if all are. Logs in to jump
    /// hosts that are trusted, and never to the target.
    pub async fn scan(&self, target: &Target, timeout: Duration) -> Result<Option<NewKey>, Fault> {
        match self.reach(target, timeout, Goal::CheckKey).await {
            Ok(_) => Ok(None),
            Err(Failure::Unknown(key)) => Ok(Some(*key)),
            Err(failure) => Err(failure.into()),
        }
    }

    /// Adds a scanned key to known_hosts, unless another has been listed for the host since.
    pub fn trust(&self, key: &NewKey) -> Result<(), Fault> {
        self.0.trust.record(key)
    }

    async fn reach(&self, target: &Target, limit: Duration, goal: Goal) -> Result<Wire, Failure> {
        let clock = Clock::new(limit);
        let work = async {
            let options = self.0.resolver.resolve(target, &clock).await?;
            self.0.dial(&options, &clock, goal).await
        };
        clock.run(work).await
    }
}

impl Shared {
    /// Boxed because it recurses through jump hosts, and so that a caller's future stays small.
    fn dial<'a>(
        &'a self,
        options: &'a Arc<Options>,
        clock: &'a Clock,
        goal: Goal,
    ) -> BoxFuture<'a, Result<Wire, Failure>> {
        Box::pin(async move {
            let endpoint = (options.proxy.clone(), options.hostname.clone(), options.port);
            let gate = || Arc::new(Semaphore::new(HANDSHAKES_AN_ENDPOINT));
            let gate = self.endpoints.entry(endpoint).or_insert_with(gate).clone();
            let mut login = Login::new(&self.credentials, options, clock);
            let (mut delays, mut done, mut lane) = (BACKOFF.build(), 0, None);
            let mut detour: Option<Arc<Wire>> = None;
            loop {
                detour.take_if(|wire| wire.handle.is_closed());
                let shared = match &options.proxy {
                    Some(Proxy::Jump(jump)) if detour.is_none() => {
                        Some(clock.paused(self.jump(jump, clock.limit)).await?)
                    }
                    _ => None,
                };
                let turn = clock.paused(gate.acquire()).await;
                let lease = match lane {
                    Some(lane) => Some(clock.paused(Semaphore::acquire(lane)).await),
                    None => None,
                };
                let lease = async {
                    tokio::time::sleep(LANE_LEASE).await;
                    drop(lease);
                    pending().await
                };
                let jump = detour.clone().or_else(|| shared.clone());
                let attempt = tokio::select! {
                    wire = excuse_stalls(shared, clock, |jump| self.detour(jump, clock.limit)) => {
                        detour = Some(wire);
                        continue;
                    }
                    attempt = self.attempt(options, jump, &mut login, clock, goal) => attempt,
                    never = lease => never,
                };
                drop(turn);
                let fault = match attempt {
                    Ok(Some(wire)) => {
                        if let Some(detour) = detour {
                            self.share(detour);
                        }
                        return Ok(wire);
                    }
                    Ok(None) => continue,
                    Err(Failure::Dropped(fault)) => fault,
                    Err(failure) => return Err(failure),
                };
                // While others get through, the server may well be busy and not broken.
                let done_now = self.handshakes_done.load(Ordering::Relaxed);
                if std::mem::replace(&mut done, done_now) != done_now {
                    delays = BACKOFF.build();
                }
                let Some(delay) = delays.next() else { return Err(fault.into()) };
                tracing::debug!(host = %options, ?delay, "trying again: {fault}");
                clock.doing("trying again after the host closed the connection");
                tokio::time::sleep(delay).await;
                lane = Some(&self.retry_lane);
            }
        })
    }

    /// `None` when the login can go on only over a new connection.
    async fn attempt(
        &self,
        options: &Arc<Options>,
        jump: Option<Arc<Wire>>,
        login: &mut Login<'_>,
        clock: &Clock,
        goal: Goal,
    ) -> Result<Option<Wire>, Failure> {
        tracing::debug!(host = %options, "connecting");
        let listing = self.trust.listing(options);
        let offer = listing.offer()?;
        clock.doing("connecting");
        let stream = match (jump, &options.proxy) {
            (Some(jump), _) => Stream::tunnel(jump, options).await?,
            (_, Some(Proxy::Command(command))) => Stream::command(command, options, &self.env)?,
            _ => Stream::socket(options).await?,
        };
        clock.doing("waiting for the SSH handshake");
        let mut wire = Wire::handshake(stream, options.clone(), offer).await?;
        self.handshakes_done.fetch_add(1, Ordering::Relaxed);
        if goal == Goal::CheckKey {
            listing.check(wire.host_key(), wire.address)?;
            return Ok(Some(wire));
        }
        listing.admit(wire.host_key(), wire.address)?;
        clock.doing("logging in");
        Ok(login.run(&mut wire).await?.then_some(wire))
    }

    /// The shared connection to a jump host. One caller makes it while the others wait.
    async fn jump(&self, options: &Arc<Options>, limit: Duration) -> Result<Arc<Wire>, Failure> {
        let asked = Instant::now();
        let slot = self.jump_hosts.entry(options.clone()).or_default().clone();
        let mut slot = slot.lock().await;
        match &*slot {
            Some(Jump::Open(wire))
                if !wire.handle.is_closed()
                    && Arc::strong_count(wire) <= TUNNELS_A_CONNECTION
                    && self.still_trusts(wire) =>
            {
                return Ok(wire.clone());
            }
            Some(Jump::Failed(failure, until)) if asked < *until => return Err(failure.clone()),
            _ => {}
        }
        let clock = Clock::new(limit);
        match clock.run(self.dial(options, &clock, Goal::LogIn)).await {
            Ok(wire) => {
                let wire = wire.logged_in();
                *slot = Some(Jump::Open(wire.clone()));
                Ok(wire)
            }
            Err(failure) => {
                let stands = match &failure {
                    Failure::Final(fault) if fault.code == Code::ConnectTimeout => {
                        JUMP_TIMEOUT_STANDS
                    }
                    _ => Duration::ZERO,
                };
                let failure = failure.of_jump_host(&options.alias);
                *slot = Some(Jump::Failed(failure.clone(), Instant::now() + stands));
                Err(failure)
            }
        }
    }

    /// A way round a stalled connection, for one host alone: any of those caught in the stall may be
    /// its cause. Never comes where a login would trouble the user or fails, so the host waits on.
    async fn detour(&self, stalled: Arc<Wire>, limit: Duration) -> Arc<Wire> {
        if !stalled.took_a_person {
            tokio::time::sleep(STALL).await;
            tracing::debug!(host = %stalled.options, "the jump host is silent; going round");
            let clock = Clock::new(limit);
            if let Ok(wire) = clock.run(self.dial(&stalled.options, &clock, Goal::LogIn)).await {
                return wire.logged_in();
            }
        }
        pending().await
    }

    /// Sends later hosts through a detour that has worked. A busy slot is left to the next one.
    fn share(&self, detour: Arc<Wire>) {
        if let Some(slot) = self.jump_hosts.get(&detour.options)
            && let Ok(mut slot) = slot.try_lock()
        {
            *slot = Some(Jump::Open(detour));
        }
    }

    /// known_hosts can change while a jump host's connection, or one that carries it, stays open.
    fn still_trusts(&self, wire: &Wire) -> bool {
        self.trust.listing(&wire.options).admit(wire.host_key(), wire.address).is_ok()
            && wire.through.as_ref().is_none_or(|jump| self.still_trusts(jump))
    }
}

/// sshd serves none of a connection's tunnels while it looks up the name for one of them. That time is
/// not this host's, so its clock stands whenever the jump host owes us an answer. Ends only if
/// `meanwhile` does before that answer comes.
async fn excuse_stalls<F: Future>(
    jump: Option<Arc<Wire>>,
    clock: &Clock,
    meanwhile: impl Fn(Arc<Wire>) -> F,
) -> F::Output {
    let Some(jump) = jump else { return pending().await };
    loop {
        tokio::time::sleep(PING_INTERVAL).await;
        tokio::select! {
            _ = clock.paused(jump.handle.send_ping()) => {}
            done = meanwhile(jump.clone()) => return done,
        }
    }
}

/// A login on a host. Clones share it, and it ends with the last clone and the last process.
#[derive(Clone)]
pub struct Connection {
    client: Client,
    timeout: Duration,
    first: Arc<Wire>,
    /// Opened when sshd's MaxSessions allowed no more channels on the others.
    more: Arc<Mutex<Vec<Arc<Wire>>>>,
}

impl Connection {
    /// Has the account's shell run `command`. After an error, nothing has started.
    pub async fn exec(&self, command: &str) -> Result<Process, Fault> {
        let clock = Clock::new(self.timeout);
        let open = async |wire: &Arc<Wire>| {
            clock.doing("opening a session");
            let opened = tokio::select! {
                opened = wire.handle.channel_open_session() => opened,
                never = excuse_stalls(wire.through.clone(), &clock, |_| pending()) => never,
            };
            match opened {
                Ok(channel) => Ok(Some(channel::start(wire.clone(), channel, command))),
                Err(russh::Error::ChannelOpenFailure(_)) => Ok(None),
                Err(_) => Err(cannot_connect(wire.end.reason().await)),
            }
        };
        let work = async {
            if let Some(process) = open(&self.first).await? {
                return Ok(process);
            }
            let mut more = clock.paused(self.more.lock()).await;
            more.retain(|wire| !wire.handle.is_closed());
            for index in (0..more.len()).rev() {
                if let Some(process) = open(&more[index]).await? {
                    return Ok(process);
                }
            }
            let wire =
                self.client.0.dial(&self.first.options, &clock, Goal::LogIn).await?.logged_in();
            let process = open(&wire).await?.ok_or_else(|| {
                cannot_connect("the host lets us log in but allows no session")
                    .hint("see MaxSessions in `sshd -T` on the host")
            })?;
            more.push(wire);
            Ok(process)
        };
        clock.run(work).await
    }

    pub fn is_closed(&self) -> bool {
        self.first.handle.is_closed()
    }
}
