//! What this machine has undertaken to run. An order is our own copy of an intent, in the account's
//! state, where no sandboxed turn can write one or change it. Nothing runs without an order, and
//! what runs is the copy.

use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::protocol::deferred::Intent;
use crate::protocol::{Fault, Launch, digest, rpc};
use crate::toybox::Home;
use crate::turn::this_machine;

/// It lasts until the intent's result is in the queue.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Order {
    pub intent: Intent,
    pub due: Timestamp,
    pub launch: Launch,
    pub executor: String,
    /// Whether its folder must lie in the workspace, wherever links lead by the time it starts.
    #[serde(default)]
    pub is_confined: bool,
    /// Why the waiter could not start it when it last tried.
    pub trouble: Option<Fault>,
    #[serde(flatten)]
    pub terms: Terms,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct Terms {
    /// Turns at once on the host.
    pub slots: usize,
    /// The limit of a turn; 0 lifts it.
    pub timeout_ms: u64,
}

/// The orders of one workspace on this machine, and the locks that go with them.
#[derive(Clone)]
pub(super) struct Orders(PathBuf);

impl Default for Terms {
    fn default() -> Self {
        Self { slots: 4, timeout_ms: 2 * 60 * 60 * 1000 }
    }
}

impl Order {
    pub fn name_for(intent: &Intent) -> String {
        digest(&[&intent.mode.to_string(), &intent.id, &intent.created_at])
    }

    pub fn name(&self) -> String {
        Self::name_for(&self.intent)
    }

    pub fn workspace(&self) -> &str {
        self.launch.cwd.as_deref().unwrap_or("/")
    }

    /// The attempt that this one is a rerun of.
    pub fn replaces(&self) -> Option<&str> {
        self.intent.lease.as_ref().map(|lease| lease.attempt_id.as_str())
    }

    /// The id of the attempt and of its runner. It follows from the intent, so an intent whose file
    /// is put back to `pending` finds the turn that it has had.
    pub fn attempt(&self) -> String {
        let replaces = self.replaces().unwrap_or_default();
        format!("deferred-{}", digest(&[&self.executor, self.workspace(), &self.name(), replaces]))
    }
}

impl Orders {
    pub fn new(home: &Home, workspace: &str) -> Self {
        Self(Self::of_machine(home).join(digest(&[workspace])))
    }

    /// Those of every workspace.
    pub fn all(home: &Home) -> Result<Vec<Self>, Fault> {
        let folder = Self::of_machine(home);
        Ok(entries(&folder)?.iter().map(|name| Self(folder.join(name))).collect())
    }

    pub fn folder(&self) -> PathBuf {
        self.0.join("orders")
    }

    pub fn names(&self) -> Result<Vec<String>, Fault> {
        let names = entries(&self.folder())?;
        Ok(names.iter().filter_map(|name| name.strip_suffix(".json")).map(str::to_owned).collect())
    }

    pub fn get(&self, name: &str) -> Result<Option<Order>, Fault> {
        let path = self.path(name);
        match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(Fault::storage(&path, error)),
            Ok(bytes) => serde_json::from_slice(&bytes)
                .map_err(|error| Fault::storage(&path, format!("the file is damaged: {error}"))),
        }
    }

    pub fn put(&self, order: &Order) -> Result<(), Fault> {
        let path = self.path(&order.name());
        crate::atomic::replace(&path, &rpc::line(order))
            .map_err(|error| Fault::storage(&path, error))
    }

    pub fn remove(&self, name: &str) -> Result<(), Fault> {
        let path = self.path(name);
        match fs::remove_file(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(Fault::storage(&path, error)),
            _ => Ok(()),
        }
    }

    /// Keeps this machine's other writers of the queue waiting until the result is dropped. Other
    /// machines, and codex-toys, are kept off an intent by its claim.
    pub fn lock(&self) -> Result<File, Fault> {
        let file = self.file("lock")?;
        file.lock().map(|()| file).map_err(|error| Fault::storage(&self.0.join("lock"), error))
    }

    /// A file beside the orders, made if need be.
    pub fn file(&self, name: &str) -> Result<File, Fault> {
        let path = self.0.join(name);
        let open = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
            File::options().read(true).write(true).create(true).truncate(false).open(&path)
        };
        open().map_err(|error| Fault::storage(&path, error))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder().join(format!("{name}.json"))
    }

    fn of_machine(home: &Home) -> PathBuf {
        home.state("queues").join(digest(&[&this_machine()]))
    }
}

fn entries(folder: &Path) -> Result<Vec<String>, Fault> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) => Err(Fault::storage(folder, error)),
        Ok(all) => Ok(all.flatten().filter_map(|it| it.file_name().into_string().ok()).collect()),
    }
}
