//! Reads a job's inventory again before a turn starts. A job stores its hosts' settings, but needs
//! the current file for `disabled`, and for the values of `env`, which are never stored.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use dashmap::DashMap;

use crate::inventory::{Host, Inventory};
use crate::journal::Journal;
use crate::protocol::{Fault, FaultCode, digest, hint};

/// The inventories that jobs name. One without sources is parsed once, however many jobs a command opens.
#[derive(Clone, Default)]
pub struct JobInventories(Arc<DashMap<PathBuf, Arc<CurrentInventory>>>);

pub(super) struct CurrentInventory {
    path: PathBuf,
    home: PathBuf,
    /// Holds an empty file for each host that was disabled when its inventory last listed it.
    revoked_folder: PathBuf,
    cache: Mutex<Option<CachedInventory>>,
}

struct CachedInventory {
    /// Changes when the file does.
    stamp: [i64; 3],
    inventory: Result<Inventory, String>,
}

impl JobInventories {
    pub(super) fn get(&self, path: &Path, home: &Path, journal: &Journal) -> Arc<CurrentInventory> {
        let new = || Arc::new(CurrentInventory::new(path, home, journal));
        let mut known = self.0.entry(path.to_owned()).or_insert_with(new);
        // A job adds to the inventory the hosts that a source once named for it.
        if known.has_sources() {
            *known = new();
        }
        known.clone()
    }
}

impl CurrentInventory {
    pub fn new(path: &Path, home: &Path, journal: &Journal) -> Self {
        let revoked_folder = journal.folder().join("revoked");
        Self { path: path.into(), home: home.into(), revoked_folder, cache: Mutex::default() }
    }

    /// Restores a stored host's `env`. Fails if its name is gone or points at another machine.
    pub fn restore_env(&self, host: &mut Host) -> Result<(), Fault> {
        let current = self.host(host)?.filter(|current| current.is_same_machine(host));
        let gone = || self.not_started("the host's `env` can no longer be read from");
        host.launch.env = current.ok_or_else(gone)?.launch.env;
        Ok(())
    }

    /// Why nothing may start on the host, if anything forbids it. Only an inventory that lists the
    /// host as enabled lifts a revocation; one that is broken, gone or without the host does not.
    pub fn revocation(&self, host: &Host) -> Option<Fault> {
        match self.host(host) {
            Err(fault) => Some(fault),
            Ok(Some(current)) if current.disabled => {
                self.remember_revocation(host);
                Some(self.not_started("the host is disabled in"))
            }
            Ok(Some(_)) => {
                let _ = fs::remove_file(self.revoked_file(host));
                None
            }
            Ok(None) => self.revoked_file(host).exists().then(|| {
                self.not_started("the host was disabled, and is no longer listed in")
                    .hint("to use it again, list it there without `disabled`")
            }),
        }
    }

    /// If this cannot be stored, the revocation lasts only while the inventory lists the host.
    pub fn remember_revocation(&self, host: &Host) {
        let folder = fs::create_dir_all(&self.revoked_folder);
        if let Err(error) = folder.and_then(|()| File::create(self.revoked_file(host))) {
            tracing::warn!(%error, "cannot store that the host is disabled");
        }
    }

    /// The host's current settings. An inventory that came through a pipe counts as missing.
    fn host(&self, host: &Host) -> Result<Option<Host>, Fault> {
        let metadata = match self.path.metadata() {
            Ok(metadata) if metadata.is_file() => metadata,
            Err(why) if why.kind() != ErrorKind::NotFound => return Err(self.unreadable(&why)),
            _ => return Ok(None),
        };
        let stamp = [metadata.ino().cast_signed(), metadata.ctime(), metadata.ctime_nsec()];
        let mut cache = self.cache.lock().expect("no holder panics");
        cache.take_if(|cached| cached.stamp != stamp);
        let cached = cache.get_or_insert_with(|| {
            let inventory = Inventory::load(&self.path, &self.home);
            CachedInventory { stamp, inventory: inventory.map_err(|error| error.to_string()) }
        });
        let inventory = cached.inventory.as_mut().map_err(|why| self.unreadable(why))?;
        Ok(inventory.current(host))
    }

    fn has_sources(&self) -> bool {
        let cache = self.cache.lock().expect("no holder panics");
        cache
            .as_ref()
            .is_none_or(|cached| cached.inventory.as_ref().is_ok_and(Inventory::has_sources))
    }

    fn revoked_file(&self, host: &Host) -> PathBuf {
        self.revoked_folder.join(digest(&[&self.path.to_string_lossy(), host.name.as_str()]))
    }

    fn unreadable(&self, why: &dyn std::fmt::Display) -> Fault {
        let message =
            format!("not started: the inventory may disable the host, and cannot be read\n{why}");
        let hint = hint![format!("fix {}; ", self.path.display()), JobRetry, " then starts it"];
        Fault::new(FaultCode::HostDisabled, message).hint(hint)
    }

    fn not_started(&self, why: &str) -> Fault {
        Fault::new(FaultCode::HostDisabled, format!("not started: {why} {}", self.path.display()))
    }
}
