//! `threads`: finds a thread's files on the hosts, and copies them between hosts through this machine.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;

use super::scripts::{for_files_only, with_own_toybox};
use super::{CALL_TIMEOUT, Fleet, FleetEvent, FleetReport, HostResult, Stager, WorkContext};
use crate::inventory::{Host, HostName, fold_names};
use crate::ops::transfer::{Download, NamedLinks};
use crate::protocol::threads::{
    InstalledThread, PlacedRollout, ReopenedThread, RolloutFile, RolloutInstallCall, ThreadHistory,
    ThreadInstallNotes, ThreadLookup, ThreadOpenCall, ThreadReceiveCall, ThreadTransplantCall,
    TransplantedThread,
};
use crate::protocol::{
    CodeSource, Fault, FaultCode, HintContext, Outcome, ToyboxMethod, TurnResult, TurnSpec,
};
use crate::session::{HostConnection, TransferMeter};
use crate::transport::HostRoute;
use crate::workspace::{CacheHolder, check_out_source};

impl HostResult for RolloutFile {}
impl HostResult for InstalledThread {}
impl HostResult for TransplantedThread {}
impl HostResult for MovedThread {}

#[derive(Clone)]
pub struct ThreadMove {
    pub thread_id: String,
    /// The thread goes on in a new worktree of this code; on this machine, in the checkout itself.
    pub code: Option<Arc<CodeSource>>,
    /// Whether to replace a copy that has gone on separately. A newer copy is never replaced.
    pub replace: bool,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MovedThread {
    pub thread_id: String,
    pub from: HostName,
    /// The folder in which the thread goes on.
    pub cwd: String,
    pub installed: PlacedRollout,
    #[serde(flatten)]
    pub notes: ThreadInstallNotes,
}

impl Fleet {
    pub async fn inspect_thread(
        &self,
        hosts: &[Host],
        call: ThreadLookup,
    ) -> FleetReport<RolloutFile> {
        let hosts: Vec<_> = hosts.iter().map(for_files_only).collect();
        self.call_each(&hosts, CALL_TIMEOUT, ToyboxMethod::ThreadsInspect, call).await
    }

    pub async fn transplant_thread(
        &self,
        hosts: &[Host],
        call: ThreadTransplantCall,
    ) -> FleetReport<TransplantedThread> {
        let hosts: Vec<_> = hosts.iter().map(with_own_toybox).collect();
        self.call_each(&hosts, None, ToyboxMethod::ThreadsTransplant, call).await
    }

    /// `path` is the absolute path of a file on this machine.
    pub async fn install_rollout(
        &self,
        hosts: &[Host],
        path: PathBuf,
        codex_home: Option<String>,
        replace: bool,
    ) -> FleetReport<InstalledThread> {
        let install = async move |context: WorkContext| {
            let session = context.connection.shared_session().await?;
            session.require(ToyboxMethod::ThreadsInstallRollout)?;
            let name = path.file_name().unwrap_or_default().into();
            let incoming = context.send_incoming(vec![(path.clone(), name)]).await?;
            let call = RolloutInstallCall { incoming, path, codex_home, replace };
            session.call(ToyboxMethod::ThreadsInstallRollout, call).await.map(Outcome::ok)
        };
        let hosts: Vec<_> = hosts.iter().map(with_own_toybox).collect();
        self.each_host(&hosts, None, |context| install.clone()(context)).await
    }

    /// Takes the copy that went on last among `sources`. The report's one entry is the destination's,
    /// whose `cwd` is the thread's new folder. It is safe to repeat after any failure.
    pub async fn move_thread(
        &self,
        sources: &[Host],
        destination: &Host,
        request: ThreadMove,
    ) -> Result<FleetReport<MovedThread>, Fault> {
        let (source, history) = self.find_latest_copy(sources, &request.thread_id).await?;
        if history.has_running_turn {
            let message =
                format!("thread {} has a running turn on {}", request.thread_id, source.name);
            return Err(Fault::new(FaultCode::ThreadUnavailable, message)
                .hint("move it once the turn has ended"));
        }
        let work = |context| request.clone().run(context, source.clone(), history.clone());
        Ok(self.each_host(&[with_own_toybox(destination)], None, work).await)
    }

    async fn find_latest_copy(
        &self,
        hosts: &[Host],
        thread_id: &str,
    ) -> Result<(Host, ThreadHistory), Fault> {
        let mut hosts: Vec<_> = hosts.iter().map(for_files_only).collect();
        // A thread belongs to the account, so the workspace need not exist.
        hosts.iter_mut().for_each(|host| host.launch.cwd = None);
        let call = ThreadLookup { thread: thread_id.to_owned(), codex_home: None };
        let ask = async move |WorkContext { connection, .. }: WorkContext| {
            let session = connection.shared_session().await?;
            session.call::<ThreadHistory>(ToyboxMethod::ThreadsHistory, call).await
        };
        let quiet = self.without_reporting();
        let (report, found) =
            quiet.gather(&hosts, CALL_TIMEOUT, |context| ask.clone()(context)).await;
        let mut failures = report.entries.iter().filter_map(|entry| {
            let fault = entry.outcome.error.clone().filter(|it| it.code != FaultCode::NotFound)?;
            let host = entry.subject.host.clone();
            // The front end would complete a hint's command with the destination.
            let this_host = HintContext { hosts: vec!["-H".into(), host.to_string()], job: None };
            let hint = fault.hint.as_ref().map(|hint| hint.completed(&this_host).into());
            Some((host, Fault { hint, ..fault }))
        });
        let copies =
            hosts.iter().zip(found).filter_map(|(host, found)| Some((host.clone(), found?)));
        let Some(latest) = copies.rev().max_by_key(|(_, history)| history.updated_at) else {
            let first =
                failures.next().map(|(host, fault)| with_context(&format!("on {host}"), fault));
            return Err(first.unwrap_or_else(|| {
                let names = fold_names(hosts.iter().map(|host| host.name.as_str()));
                Fault::new(FaultCode::NotFound, format!("thread {thread_id} is not on {names}"))
                    .hint("-H chooses the hosts on which to look")
            }));
        };
        for (host, fault) in failures.collect::<Vec<_>>() {
            let fault = with_context("it may have a later copy of the thread", fault);
            self.emit(FleetEvent::Warning { host, fault }).await;
        }
        Ok(latest)
    }
}

impl ThreadMove {
    async fn run(
        self,
        context: WorkContext,
        source: Host,
        history: ThreadHistory,
    ) -> Result<Outcome<MovedThread>, Fault> {
        let session = context.connection.shared_session().await?;
        session.require(ToyboxMethod::ThreadsReceive)?;
        let scratch =
            tempfile::tempdir().map_err(|error| Fault::storage("TMPDIR".as_ref(), error))?;
        let fetched = fetch_history(&context, &source, &history, scratch.path()).await;
        let cannot_fetch = format!("cannot fetch the thread from {}", source.name);
        let paths = fetched.map_err(|fault| with_context(&cannot_fetch, fault))?;
        let call = ThreadReceiveCall {
            thread_id: self.thread_id.clone(),
            incoming: context.send_incoming(paths).await?,
            replace: self.replace,
        };
        let InstalledThread { installed, mut notes, .. } =
            session.call(ToyboxMethod::ThreadsReceive, call).await?;

        let unfinished = |fault| with_context("the thread was copied, but cannot go on yet", fault);
        let cwd = self.prepare_folder(&context, &mut notes).await.map_err(unfinished)?;
        let call = ThreadOpenCall { thread_id: self.thread_id.clone(), cwd };
        let ReopenedThread { cwd, warnings } =
            session.call(ToyboxMethod::ThreadsOpen, call).await.map_err(unfinished)?;
        notes.warnings.extend(warnings);
        let Self { thread_id, .. } = self;
        Ok(Outcome::ok(MovedThread { thread_id, from: source.name, cwd, installed, notes }))
    }

    async fn prepare_folder(
        &self,
        context: &WorkContext,
        notes: &mut ThreadInstallNotes,
    ) -> Result<Option<String>, Fault> {
        let code = match &self.code {
            None => return Ok(context.host.launch.cwd.as_ref().map(|_| ".".to_owned())),
            Some(code) if context.host.route == HostRoute::Local => {
                return Ok(Some(code.to_string()));
            }
            Some(code) => code,
        };
        // Each move has a worktree of its own, so that none resets the files of an earlier one.
        let name = format!("thread-{:016x}", fastrand::u64(..));
        let mut spec = TurnSpec::default();
        spec.workspace.start_from(code.clone());
        Stager::new([&spec]).stage(context, &spec, &CacheHolder::Job(name.as_str().into())).await?;
        let mut result = TurnResult::default();
        let worktree =
            check_out_source(&context.connection, &name.into(), code, None, &mut result).await?;
        notes.warnings.extend(result.remarks());
        Ok(Some(worktree.folder))
    }
}

/// Returns each file's path in `folder`, with its path in a Codex home.
async fn fetch_history(
    context: &WorkContext,
    source: &Host,
    history: &ThreadHistory,
    folder: &Path,
) -> Result<Vec<(PathBuf, PathBuf)>, Fault> {
    let patterns: Result<Vec<_>, String> = history.files.iter().map(|path| path.parse()).collect();
    let meter = &TransferMeter::default();
    let download = Download {
        folder: &history.codex_home,
        patterns: &patterns.map_err(|why| Fault::new(FaultCode::BadReply, why))?,
        named_links: NamedLinks::Followed,
        to: folder,
        subfolder: Path::new(""),
        meter,
    };
    let options = context.connection.options().clone();
    let connection = HostConnection::new(source.route.clone(), source.launch.clone(), options);
    context.showing_transfer(meter, download.fetch(&connection)).await?;
    // A link from the host would send a file of this machine on to the destination.
    let real_folder = folder.canonicalize().map_err(|error| Fault::storage(folder, error))?;
    let pair = |path: &String| {
        let file = real_folder.join(path);
        match file.canonicalize().is_ok_and(|real| real == file && real.is_file()) {
            true => Ok((file, path.into())),
            false => Err(Fault::new(FaultCode::TransferFailed, format!("{path} did not come"))),
        }
    };
    history.files.iter().map(pair).collect()
}

fn with_context(context: &str, fault: Fault) -> Fault {
    Fault { message: format!("{context}: {}", fault.message), ..fault }
}
