//! What a job's inventory says now. A job keeps its hosts as they were, but for two things that
//! must be read again: the values of `env`, which are never stored, and `disabled`.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crate::inventory::{Host, Inventory};
use crate::protocol::{Code, Fault};

pub(super) struct Listed {
    path: PathBuf,
    home: PathBuf,
    /// The file as it was last read, and how to tell that it has changed.
    read: Mutex<(Option<[i64; 3]>, Option<Inventory>)>,
}

impl Listed {
    pub fn new(path: &Path, home: &Path) -> Self {
        Self { path: path.to_owned(), home: home.to_owned(), read: Mutex::default() }
    }

    /// Gives a stored host its `env` again, unless its name has gone to another destination.
    pub fn restore_env(&self, host: &mut Host) -> Result<(), Fault> {
        let now = self.host(host).filter(|now| now.is_same_machine(host));
        host.launch.env = now
            .ok_or_else(|| self.refusal("the host's `env` can no longer be read from"))?
            .launch
            .env;
        Ok(())
    }

    /// Why nothing may start on the host at this moment.
    pub fn revocation(&self, host: &Host) -> Option<Fault> {
        self.host(host).filter(|now| now.disabled).map(|_| self.refusal("the host is disabled in"))
    }

    fn host(&self, host: &Host) -> Option<Host> {
        let stamp = self
            .path
            .metadata()
            .ok()
            .map(|it| [it.ino().cast_signed(), it.ctime(), it.ctime_nsec()]);
        let mut read = self.read.lock().unwrap();
        if read.0 != stamp {
            *read = (stamp, Inventory::load(&self.path, &self.home).ok());
        }
        read.1.as_ref()?.host(host.name.as_str())
    }

    fn refusal(&self, why: &str) -> Fault {
        Fault::new(Code::HostDisabled, format!("not started: {why} {}", self.path.display()))
    }
}
