//! The built-in toybox, which `codex-fleet toybox serve` runs on a host. It receives JSON-RPC calls
//! on stdin and replies on stdout. It lives only as long as its connection, so each turn runs in a
//! detached runner, and all state is in files.

mod actions;
mod agent_link;
mod app;
mod delegations;
mod file_batch;
mod incoming;
mod memories;
mod methods;
mod outbox;
mod packs;
mod queue;
mod reaper;
pub mod runner;
mod runners;
mod scripts;
mod server;
mod slots;
mod spare;
mod tasks;
mod threads;
mod workspace_files;
mod workspace_root;

use std::path::PathBuf;

use tokio_util::sync::CancellationToken;

pub use self::packs::{InspectedPack, inspect_pack};
pub use self::queue::{TimerEnvironment, WaitingWork, run_attempt, wait, waiting_work, wake_all};
pub use self::runners::live_turns;
pub use self::server::serve;
use crate::protocol::{Fault, FaultCode, LaunchSettings, STATE_PATH};
use crate::turn::{RecordDurability, RecordStore};

#[derive(Clone, Debug)]
pub struct ToyboxConfig {
    /// How Codex is started. Its `cwd` is the workspace, as an absolute path.
    pub launch: LaunchSettings,
    pub home: AccountHome,
    /// This program, for starting runners.
    pub program: PathBuf,
    /// The socket of the SSH agent that came with our connection.
    pub agent: Option<PathBuf>,
    /// Reads a variable of this process. An empty one counts as unset.
    pub variable: fn(&str) -> Option<String>,
}

/// The account's home, under which runners keep their state.
#[derive(Clone, Debug)]
pub struct AccountHome(pub PathBuf);

struct ToyboxServer {
    config: ToyboxConfig,
    app: app::AppPassThrough,
    delegations: delegations::DelegationStore,
    queue: queue::QueueSessionState,
    /// Tasks can share a checkout or a repository, whose locks their removal takes.
    task_removal: tokio::sync::Mutex<()>,
    /// Canceled when the client closes our stdin. Calls then stop waiting on its behalf.
    closing: CancellationToken,
    /// Canceled by `workspace.stop`.
    task_stop: CancellationToken,
}

impl ToyboxServer {
    fn new(config: ToyboxConfig, outbox: outbox::ClientOutbox) -> Self {
        Self {
            app: app::AppPassThrough::new(config.launch.clone(), outbox),
            delegations: delegations::DelegationStore::new(&config.home, config.workspace()),
            queue: queue::QueueSessionState::default(),
            task_removal: Default::default(),
            closing: CancellationToken::new(),
            task_stop: CancellationToken::new(),
            config,
        }
    }

    /// A toybox that a script or a task calls in this process. Its notifications go nowhere.
    fn without_client(config: ToyboxConfig) -> Self {
        Self::new(config, outbox::ClientOutbox(tokio::sync::mpsc::channel(1).0))
    }
}

impl ToyboxConfig {
    fn workspace(&self) -> &str {
        self.launch.cwd.as_deref().unwrap_or("/")
    }
}

impl AccountHome {
    fn state(&self, name: &str) -> PathBuf {
        self.0.join(STATE_PATH).join(name)
    }

    fn runners(&self) -> RecordStore {
        RecordStore::new(self.state("runners"), RecordDurability::Synced)
    }
}

/// Runs blocking file work on another thread, so that it holds up no other call.
async fn on_disk<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Fault> + Send + 'static,
) -> Result<T, Fault> {
    let done = tokio::task::spawn_blocking(work).await;
    done.unwrap_or_else(|panic| Err(Fault::new(FaultCode::Internal, panic.to_string())))
}
