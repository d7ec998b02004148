//! What every command receives: the global options, the selected hosts, the journal and the
//! terminal. Its methods run a command's work on a [`Fleet`] and print the results.

use std::path::PathBuf;
use std::sync::{Arc, Once, OnceLock};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::global::GlobalOptions;
use super::output::{self, EntryText, EventPrinter, ResultPresentation, TerminalScreen};
use super::signals::{self, ShutdownSignal};
use super::{CommandResult, environment, usage_error};
use crate::fleet::job::JobManager;
use crate::fleet::{Fleet, FleetReport, HostResult, ReportEntry, ReportSubject, WorkContext};
use crate::inventory::{Host, HostSelection};
use crate::journal::Journal;
use crate::protocol::{Fault, HintContext, Outcome, Status};
use crate::session::{ConnectOptions, TURN_VARIABLE};
use crate::transport::ssh;

pub struct CommandContext {
    pub global: GlobalOptions,
    pub screen: Arc<TerminalScreen>,
    pub home: PathBuf,
    /// Canceled by a signal. Ctrl-C is caught only after the first call of [`Self::fleet`].
    pub interrupt: CancellationToken,
    pub shutdown: ShutdownSignal,
    process_setup: Once,
    local_only_notice: Once,
    ssh: OnceLock<ssh::SshClient>,
    /// Set by a command on a job, so that hints name that job and its hosts.
    pub job_hint_context: OnceLock<HintContext>,
}

#[derive(Clone, serde::Serialize)]
struct PlannedWork {
    would: String,
    batch: usize,
}

impl HostResult for PlannedWork {}

impl CommandContext {
    pub fn new(global: GlobalOptions, is_server: bool) -> Self {
        Self {
            // Progress is redrawn in place, which would erase log lines.
            screen: Arc::new(TerminalScreen::new(global.verbose == 0, is_server)),
            global,
            home: std::env::home_dir().unwrap_or_else(|| "/".into()),
            interrupt: CancellationToken::new(),
            shutdown: ShutdownSignal::default(),
            process_setup: Once::new(),
            local_only_notice: Once::new(),
            ssh: OnceLock::new(),
            job_hint_context: OnceLock::new(),
        }
    }

    pub fn hint_context(&self) -> HintContext {
        let chosen = || HintContext { hosts: self.global.host_args(), job: None };
        self.job_hint_context.get().cloned().unwrap_or_else(chosen)
    }

    pub fn selection(&self) -> CommandResult<HostSelection> {
        self.global.selection(&self.home)
    }

    /// The selected hosts. If none of an inventory was chosen, says that we act on this machine.
    pub fn hosts(&self) -> CommandResult<Vec<Host>> {
        if let Some(inventory) = self.global.unused_inventory(&self.home) {
            let path = inventory.display();
            let notice =
                format!("Acting on this machine only; -H all chooses the hosts in {path}.");
            self.local_only_notice.call_once(|| output::write_stderr(notice));
        }
        self.hosts_without_notice()
    }

    /// As [`Self::hosts`], for a command that may find its hosts in the journal instead.
    pub fn hosts_without_notice(&self) -> CommandResult<Vec<Host>> {
        let selection = self.selection()?;
        tracing::debug!(inventory = ?selection.inventory_path(), pattern = selection.pattern, "choosing hosts");
        Ok(selection.hosts()?.into_iter().map(Host::with_absolute_cwd).collect())
    }

    /// Refuses a forgotten `-H`, for a command that could do harm on this machine.
    pub fn require_chosen_hosts(&self) -> CommandResult<()> {
        let Some(inventory) = self.global.unused_inventory(&self.home) else { return Ok(()) };
        let path = inventory.display();
        let hint = format!("-H all chooses the hosts in {path}, and -H local chooses this machine");
        Err(usage_error("no host is chosen").hint(hint))
    }

    /// The absolute path of the inventory in use, which the journal stores with a job.
    pub fn inventory_path(&self) -> CommandResult<Option<PathBuf>> {
        Ok(self.selection()?.inventory_path().and_then(|path| std::path::absolute(path).ok()))
    }

    pub fn own_program(&self) -> CommandResult<PathBuf> {
        std::env::current_exe().map_err(|error| Fault::storage("this program".as_ref(), error))
    }

    /// A fleet that sends no events, and that Ctrl-C cancels.
    pub fn fleet(&self) -> Fleet {
        self.process_setup.call_once(|| {
            signals::cancel_on_interrupt(self.interrupt.clone(), self.screen.clone());
            raise_file_limit();
        });
        let connect_options = ConnectOptions {
            ssh: self.ssh().clone(),
            connect_timeout: self.global.connect_timeout(),
            own_program: self.own_program().ok(),
            cache_folder: Some(environment::cache_folder(&self.home)),
        };
        Fleet {
            limits: self.global.limits(),
            cancel: self.interrupt.child_token(),
            is_shutting_down: self.shutdown.has_come.clone(),
            ..Fleet::new(connect_options)
        }
    }

    pub fn ssh(&self) -> &ssh::SshClient {
        self.ssh.get_or_init(|| {
            let terminal = || self.screen.clone() as Arc<dyn ssh::QuestionAsker>;
            let screen = self.screen.clone();
            ssh::SshClient::new(ssh::SshClientSettings {
                env: environment::variables().collect(),
                prompter: self.screen.can_ask().then(terminal),
                notices: Some(Arc::new(move |lines| screen.print_notice(lines))),
                state_folder: Some(self.ssh_state_folder()),
                helper: self.helper_settings().ok(),
            })
        })
    }

    pub fn ssh_state_folder(&self) -> PathBuf {
        environment::state_folder(&self.home).join("ssh")
    }

    pub fn helper_settings(&self) -> CommandResult<ssh::HelperSettings> {
        let folder = environment::state_folder(&self.home).join("helpers");
        Ok(ssh::HelperSettings {
            program: self.own_program()?,
            folder,
            withheld_variable: TURN_VARIABLE,
        })
    }

    pub fn jobs(&self, fleet: Fleet) -> CommandResult<JobManager> {
        let journal = Journal::open(&environment::state_folder(&self.home))?;
        Ok(JobManager { fleet, journal, home: self.home.clone(), inventories: Default::default() })
    }

    /// Runs `work` on a fleet, prints its events as they come, and then prints its report.
    pub async fn run_and_print<T: HostResult>(
        &self,
        presentation: ResultPresentation<T>,
        work: impl AsyncFnOnce(Fleet) -> CommandResult<FleetReport<T>>,
    ) -> CommandResult {
        let work_ended = CancellationToken::new();
        let (fleet, printing) = self.start_printing(presentation, work_ended.clone());
        let end_guard = work_ended.drop_guard();
        let report = Box::pin(work(fleet)).await;
        drop(end_guard);
        let printer = printing.await.expect("the printer does not panic");
        Ok(printer.finish(&report?, self.interrupt.is_cancelled()))
    }

    /// Returns a fleet whose events are printed until `work_ended`, and the task that prints them.
    fn start_printing<T: HostResult>(
        &self,
        presentation: ResultPresentation<T>,
        work_ended: CancellationToken,
    ) -> (Fleet, tokio::task::JoinHandle<EventPrinter<T>>) {
        self.shutdown.listen(&self.interrupt, &self.screen);
        let (sender, events) = mpsc::channel(64);
        let format = self.global.format();
        let streaming = !presentation.needs_results(format);
        let fleet = Fleet { events: Some(sender), streaming, ..self.fleet() };
        let printer =
            EventPrinter::new(presentation, self.hint_context(), format, self.screen.clone());
        let printing = printer.print_events(events, work_ended, fleet.cancel.clone());
        // A write can block, so printing has its own thread and cannot delay the work or Ctrl-C.
        let runtime = tokio::runtime::Handle::current();
        (fleet, tokio::task::spawn_blocking(move || runtime.block_on(printing)))
    }

    /// Runs `operation` on each selected host. With `--dry-run`, prints "would `action`" instead.
    pub async fn run_on_each_host<T: HostResult, F>(
        &self,
        action: &str,
        default_timeout: Option<Duration>,
        presentation: ResultPresentation<T>,
        operation: impl Fn(WorkContext) -> F + Sync,
    ) -> CommandResult
    where
        F: Future<Output = Result<Outcome<T>, Fault>> + Send + 'static,
    {
        let work = async |fleet: Fleet, hosts: &[Host]| {
            Ok(fleet.each_host(hosts, default_timeout, operation).await)
        };
        self.run_on_hosts(action, presentation, work).await
    }

    /// As [`Self::run_on_each_host`], for work that takes all the selected hosts together.
    pub async fn run_on_hosts<T: HostResult>(
        &self,
        action: &str,
        presentation: ResultPresentation<T>,
        work: impl AsyncFnOnce(Fleet, &[Host]) -> CommandResult<FleetReport<T>>,
    ) -> CommandResult {
        let hosts = self.hosts()?;
        if self.global.dry_run {
            return self.dry_run_on_hosts(&hosts, action).await;
        }
        self.run_and_print(presentation, async |fleet| work(fleet, &hosts).await).await
    }

    pub async fn dry_run_on_hosts(&self, hosts: &[Host], action: &str) -> CommandResult {
        let subject = |host: &Host| ReportSubject { host: host.name.clone(), task: None };
        self.dry_run(hosts.iter().map(|host| (subject(host), action.to_owned())).collect()).await
    }

    /// Prints the action that would be taken for each subject, and in which batch.
    pub async fn dry_run(&self, plan: Vec<(ReportSubject, String)>) -> CommandResult {
        let sizes = self.global.limits().batches(plan.len());
        let batches = (1..).zip(&sizes).flat_map(|(batch, size)| std::iter::repeat_n(batch, *size));
        let entries = plan.into_iter().zip(batches).map(|((subject, would), batch)| {
            let outcome = Outcome::from(Status::Skipped).with_result(PlannedWork { would, batch });
            Arc::new(ReportEntry { subject, outcome, duration_ms: None })
        });
        let report = FleetReport { job: None, entries: entries.collect() };
        let is_rollout = sizes.len() > 1;
        let describe = move |PlannedWork { would, batch }: &PlannedWork| match is_rollout {
            true => EntryText::stdout(format!("in batch {batch}, would {would}")),
            false => EntryText::stdout(format!("would {would}")),
        };
        let presentation = ResultPresentation::each_result(describe).listing().without_summary();
        self.run_and_print(presentation, async |fleet| Ok(fleet.replay(report).await)).await
    }
}

/// Each host needs a socket or three pipes, and macOS allows 256 open files by default. It also
/// refuses values below the hard limit that it reports, so a lower target is tried second.
pub fn raise_file_limit() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let targets = [65_536, 10_240].map(|target| target.min(maximum.unwrap_or(u64::MAX)));
    let mut higher = targets.into_iter().filter(|target| *target > current.unwrap_or(u64::MAX));
    higher.any(|soft| setrlimit(Resource::Nofile, Rlimit { current: Some(soft), maximum }).is_ok());
}
