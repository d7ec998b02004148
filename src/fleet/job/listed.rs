//! What a job's inventory says now. A job keeps its hosts as they were, but for two things that
//! must be read again: the values of `env`, which are never stored, and `disabled`.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crate::inventory::{Host, Inventory};
use crate::journal::Journal;
use crate::protocol::{Code, Fault, digest, hint};

pub(super) struct Listed {
    path: PathBuf,
    home: PathBuf,
    /// Holds an empty file for each host that was disabled when its inventory last listed it.
    revoked_folder: PathBuf,
    last_read: Mutex<Option<Reading>>,
}

struct Reading {
    /// Changes when the file does.
    stamp: [i64; 3],
    inventory: Result<Inventory, String>,
}

impl Listed {
    pub fn new(path: &Path, home: &Path, journal: &Journal) -> Self {
        Self {
            path: path.to_owned(),
            home: home.to_owned(),
            revoked_folder: journal.folder().join("revoked"),
            last_read: Mutex::default(),
        }
    }

    /// Gives a stored host its `env` again, unless its name has gone to another destination.
    pub fn restore_env(&self, host: &mut Host) -> Result<(), Fault> {
        let now = self.host(host)?.filter(|now| now.is_same_machine(host));
        host.launch.env = now
            .ok_or_else(|| self.refusal("the host's `env` can no longer be read from"))?
            .launch
            .env;
        Ok(())
    }

    /// Why nothing may start on the host at this moment. Only an inventory that lists the host as
    /// enabled lifts a revocation: one that is broken, gone or without the host does not.
    pub fn revocation(&self, host: &Host) -> Option<Fault> {
        match self.host(host) {
            Err(fault) => Some(fault),
            Ok(Some(now)) if now.disabled => {
                self.remember_revocation(host);
                Some(self.refusal("the host is disabled in"))
            }
            Ok(Some(_)) => {
                let _ = fs::remove_file(self.revoked_file(host));
                None
            }
            Ok(None) => self.revoked_file(host).exists().then(|| {
                self.refusal("the host was disabled, and is no longer listed in")
                    .hint("to use it again, list it there without `disabled`")
            }),
        }
    }

    /// If this cannot be stored, the revocation lasts as long as the inventory lists the host.
    pub fn remember_revocation(&self, host: &Host) {
        let folder = fs::create_dir_all(&self.revoked_folder);
        if let Err(error) = folder.and_then(|()| File::create(self.revoked_file(host))) {
            tracing::warn!(%error, "cannot store that the host is disabled");
        }
    }

    /// The host as the file has it now. An inventory that came through a pipe counts as gone.
    fn host(&self, host: &Host) -> Result<Option<Host>, Fault> {
        let about = match self.path.metadata() {
            Ok(about) if about.is_file() => about,
            Err(error) if error.kind() != ErrorKind::NotFound => {
                return Err(self.unreadable(&error));
            }
            _ => return Ok(None),
        };
        let stamp = [about.ino().cast_signed(), about.ctime(), about.ctime_nsec()];
        let mut last_read = self.last_read.lock().expect("no holder panics");
        last_read.take_if(|reading| reading.stamp != stamp);
        let reading = last_read.get_or_insert_with(|| {
            let inventory = Inventory::load(&self.path, &self.home);
            Reading { stamp, inventory: inventory.map_err(|error| error.to_string()) }
        });
        match &reading.inventory {
            Ok(inventory) => Ok(inventory.host(host.name.as_str())),
            Err(why) => Err(self.unreadable(why)),
        }
    }

    fn revoked_file(&self, host: &Host) -> PathBuf {
        self.revoked_folder.join(digest(&[&self.path.to_string_lossy(), host.name.as_str()]))
    }

    fn unreadable(&self, why: &dyn std::fmt::Display) -> Fault {
        let message =
            format!("not started: the inventory may disable the host, and cannot be read\n{why}");
        Fault::new(Code::HostDisabled, message).hint(hint![
            format!("mend {}; ", self.path.display()),
            JobRetry,
            " then starts it"
        ])
    }

    fn refusal(&self, why: &str) -> Fault {
        Fault::new(Code::HostDisabled, format!("not started: {why} {}", self.path.display()))
    }
}
