//! What every command is handed: the user's choice of hosts, the journal, and the terminal.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once, OnceLock};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::global::{self, Global};
use super::output::{self, Screen, Show, Shown};
use super::signals::{self, SignalState};
use super::{Error, Exit};
use crate::fleet::job::Jobs;
use crate::fleet::{Entry, Fleet, HostResult, Report, Subject, Visit};
use crate::inventory::{Host, Selection};
use crate::journal::Journal;
use crate::protocol::{Fault, HintContext, Outcome, Status};
use crate::session::Dialer;
use crate::transport::ssh;

pub struct Context {
    pub global: Global,
    pub screen: Arc<Screen>,
    pub home: PathBuf,
    /// Canceled by the first Ctrl-C, once a fleet has been made.
    pub interrupt: CancellationToken,
    pub signals: SignalState,
    is_listening: AtomicBool,
    has_told_of_inventory: Once,
    ssh: OnceLock<ssh::Client>,
    /// Set where a job, and not the command line, says which hosts are meant.
    pub job_aim: OnceLock<HintContext>,
}

/// What `--dry-run` says of one host or task.
#[derive(Clone, serde::Serialize)]
struct PlannedWork {
    would: String,
    batch: usize,
}

impl HostResult for PlannedWork {}

impl Context {
    pub fn new(global: Global, is_server: bool) -> Self {
        let screen = Arc::new(Screen::new(&global, is_server));
        let home = std::env::home_dir().unwrap_or_else(|| "/".into());
        Self {
            global,
            screen,
            home,
            interrupt: CancellationToken::new(),
            signals: SignalState::default(),
            is_listening: AtomicBool::new(false),
            has_told_of_inventory: Once::new(),
            ssh: OnceLock::new(),
            job_aim: OnceLock::new(),
        }
    }

    pub fn aim(&self) -> HintContext {
        let chosen = || HintContext { hosts: self.global.choosing_args(), job: None };
        self.job_aim.get().cloned().unwrap_or_else(chosen)
    }

    pub fn selection(&self) -> Result<Selection, Error> {
        self.global.selection(&self.home)
    }

    /// The selected hosts. If that is this machine only because none was chosen, the user is told.
    pub fn hosts(&self) -> Result<Vec<Host>, Error> {
        if let Some(inventory) = self.global.unused_inventory(&self.home) {
            self.has_told_of_inventory.call_once(|| {
                let inventory = inventory.display();
                output::err(format_args!(
                    "Acting on this machine only; -H all chooses the hosts in {inventory}."
                ));
            });
        }
        self.hosts_without_notice()
    }

    /// As [`Self::hosts`], for a command that may find its hosts in the journal instead.
    pub fn hosts_without_notice(&self) -> Result<Vec<Host>, Error> {
        Ok(self.selection()?.hosts()?.into_iter().map(Host::anchored).collect())
    }

    /// For a command that would do harm if it ran on this machine because `-H` was forgotten.
    pub fn require_chosen_hosts(&self) -> Result<(), Error> {
        let Some(inventory) = self.global.unused_inventory(&self.home) else { return Ok(()) };
        Err(Error::usage("no host is chosen").hint(format!(
            "-H all chooses the hosts in {}, and -H local chooses this machine",
            inventory.display()
        )))
    }

    /// The inventory in effect, for a job to remember.
    pub fn inventory_path(&self) -> Result<Option<PathBuf>, Error> {
        Ok(self.selection()?.file().and_then(|path| std::path::absolute(path).ok()))
    }

    pub fn own_program(&self) -> Result<PathBuf, Error> {
        std::env::current_exe()
            .map_err(|error| Fault::storage("this program".as_ref(), error).into())
    }

    /// A fleet that reports to nobody. From here on, Ctrl-C cancels it, and a second one exits.
    pub fn fleet(&self) -> Fleet {
        if !self.is_listening.swap(true, Ordering::Relaxed) {
            signals::cancel_on_interrupt(self.interrupt.clone(), self.screen.clone());
            raise_file_limit();
        }
        let dialer = Dialer {
            ssh: self.ssh().clone(),
            connect_timeout: self.global.connect_timeout(),
            own_program: self.own_program().ok(),
        };
        Fleet {
            limits: self.global.limits(),
            cancel: self.interrupt.child_token(),
            is_shutting_down: self.signals.is_shutting_down.clone(),
            ..Fleet::new(dialer)
        }
    }

    /// The one SSH client of this command.
    pub fn ssh(&self) -> &ssh::Client {
        self.ssh.get_or_init(|| {
            let env = std::env::vars_os()
                .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
            let terminal = || self.screen.clone() as Arc<dyn ssh::Prompter>;
            let screen = self.screen.clone();
            ssh::Client::new(ssh::Settings {
                env: env.collect(),
                prompter: self.screen.can_ask().then(terminal),
                notices: Some(Arc::new(move |lines| screen.tell(lines))),
                state_folder: Some(self.state_folder().join("ssh")),
            })
        })
    }

    fn state_folder(&self) -> PathBuf {
        global::xdg("XDG_STATE_HOME", &self.home, ".local/state")
    }

    pub fn jobs(&self, fleet: Fleet) -> Result<Jobs, Error> {
        let journal = Journal::open(&self.state_folder())?;
        Ok(Jobs { fleet, journal, home: self.home.clone() })
    }

    /// Does `work` with a fleet whose events are shown as they come, and then shows its report.
    pub async fn show<T: HostResult>(
        &self,
        show: Show<T>,
        work: impl AsyncFnOnce(Fleet) -> Result<Report<T>, Error>,
    ) -> Result<Exit, Error> {
        self.signals.cancel_on_shutdown(&self.interrupt, &self.screen);
        let (events, stream) = mpsc::channel(64);
        let format = self.global.format();
        let fleet =
            Fleet { events: Some(events), streaming: !show.needs_results(format), ..self.fleet() };
        let display = output::Display::new(
            show,
            self.aim(),
            format,
            self.screen.clone(),
            fleet.cancel.clone(),
        );
        // Writing can block, and must not hold up the work or an interruption.
        let runtime = tokio::runtime::Handle::current();
        let ended = CancellationToken::new();
        let ending = ended.clone().drop_guard();
        let display =
            tokio::task::spawn_blocking(move || runtime.block_on(display.watch(stream, ended)));
        let report = Box::pin(work(fleet)).await;
        drop(ending);
        let display = display.await.expect("the display does not panic");
        Ok(display.close(&report?, self.interrupt.is_cancelled()))
    }

    /// Runs `op` on each selected host. `what` says what that is, for `--dry-run`.
    pub async fn fan_out<T: HostResult, F>(
        &self,
        what: &str,
        usual: Option<Duration>,
        show: Show<T>,
        op: impl Fn(Visit) -> F,
    ) -> Result<Exit, Error>
    where
        F: Future<Output = Result<Outcome<T>, Fault>> + Send + 'static,
    {
        self.survey(what, show, async |fleet, hosts| Ok(fleet.each(hosts, usual, op).await)).await
    }

    /// As [`fan_out`](Self::fan_out), for work that takes the selected hosts all together.
    pub async fn survey<T: HostResult>(
        &self,
        what: &str,
        show: Show<T>,
        work: impl AsyncFnOnce(Fleet, &[Host]) -> Result<Report<T>, Error>,
    ) -> Result<Exit, Error> {
        let hosts = self.hosts()?;
        if self.global.dry_run {
            return self
                .dry_run(
                    hosts.iter().map(|host| {
                        (Subject { host: host.name.clone(), task: None }, what.to_owned())
                    }),
                )
                .await;
        }
        self.show(show, async |fleet| work(fleet, &hosts).await).await
    }

    /// Says what would be done for each subject, and in which batch.
    pub async fn dry_run(
        &self,
        plan: impl ExactSizeIterator<Item = (Subject, String)>,
    ) -> Result<Exit, Error> {
        let sizes = self.global.limits().batches(plan.len());
        let batches = (1..).zip(&sizes).flat_map(|(batch, size)| std::iter::repeat_n(batch, *size));
        let entries = plan.zip(batches).map(|((subject, would), batch)| {
            let outcome = Outcome::from(Status::Skipped).with_result(PlannedWork { would, batch });
            Arc::new(Entry { subject, outcome, duration_ms: None })
        });
        let report = Report { job: None, entries: entries.collect() };
        let is_rollout = sizes.len() > 1;
        let show = Show::each_result(move |PlannedWork { would, batch }| match is_rollout {
            true => Shown::body(format!("in batch {batch}, would {would}")),
            false => Shown::body(format!("would {would}")),
        });
        self.show(show.listing().unsummed(), async |fleet| Ok(fleet.replay(report).await)).await
    }
}

/// A host takes a socket or three pipes, and the usual limit is 256 on macOS. macOS also refuses
/// more than it has, whatever it says the most is.
fn raise_file_limit() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wishes = [65_536, 10_240].map(|wish| maximum.map_or(wish, |most| most.min(wish)));
    let mut higher = wishes.into_iter().filter(|wish| current.is_some_and(|now| *wish > now));
    higher.any(|wish| setrlimit(Resource::Nofile, Rlimit { current: Some(wish), maximum }).is_ok());
}
