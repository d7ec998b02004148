//! How runners that know nothing of each other take turns: a slot is a lock on a file, so one that
//! dies gives its slot back.

use std::fs::{DirBuilder, File, TryLockError};
use std::io::{self, Seek, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;

use super::Home;
use crate::protocol::runner::Start;
use crate::protocol::{Code, Fault, Outcome, digest, rpc};
use crate::turn::{Brake, Marker};

/// The slots of one workspace on one machine, as one turn sees them.
pub(super) struct Slots {
    folder: PathBuf,
    count: usize,
    /// Each job has its own, so that a new job always tries at once.
    brake: Option<PathBuf>,
    queued_at: Timestamp,
}

impl Slots {
    pub fn new(home: &Home, marker: &Marker, start: &Start) -> Self {
        let workspace = marker.launch.cwd.as_deref().unwrap_or_default();
        let folder = home.state("slots").join(digest(&[&marker.machine, workspace]));
        let brake =
            start.origin.as_ref().map(|it| folder.join(format!("brake-{}", digest(&[&it.job]))));
        Self { folder, count: start.slots.max(1), brake, queued_at: marker.created_at }
    }

    /// Waits for a slot, which is held until the file is dropped.
    pub async fn take(&self) -> Result<File, Fault> {
        loop {
            let slot =
                self.next_free().await.map_err(|error| Fault::storage(&self.folder, error))?;
            let verdict = self.with_brake(false, |brake| match brake.refusal(self.queued_at) {
                Some(refusal) => Err(refusal),
                None => Ok(brake.admit(Timestamp::now())),
            });
            if verdict.transpose()?.is_none_or(|admitted| admitted.is_ok()) {
                return Ok(slot);
            }
            drop(slot);
            // Another turn's success can end the pause early.
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }

    pub fn learn(&self, outcome: &Outcome, started_at: Timestamp) {
        let is_bad = matches!(outcome.code(), Some(Code::RateLimited | Code::LoginRequired));
        self.with_brake(is_bad, |brake| brake.learn(outcome, started_at, Timestamp::now()));
    }

    pub fn forget_job(&self) {
        self.brake.as_ref().map(std::fs::remove_file);
    }

    /// Only the first in line looks for a slot. The others sleep in the kernel, on the line's lock.
    async fn next_free(&self) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        let line = File::create(self.folder.join("line"))?;
        let _line = tokio::task::spawn_blocking(move || line.lock().map(|()| line)).await??;
        loop {
            for number in 0..self.count {
                let slot = File::create(self.folder.join(number.to_string()))?;
                match slot.try_lock() {
                    Ok(()) => return Ok(slot),
                    Err(TryLockError::WouldBlock) => {}
                    Err(TryLockError::Error(error)) => return Err(error),
                }
            }
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
    }

    /// `None` if the job has no brake. One that cannot be read or written is no brake either.
    fn with_brake<T>(&self, create: bool, change: impl FnOnce(&mut Brake) -> T) -> Option<T> {
        let mut options = File::options();
        let mut file =
            options.read(true).write(true).create(create).open(self.brake.as_ref()?).ok()?;
        file.lock().ok()?;
        let mut brake = serde_json::from_str(&io::read_to_string(&file).ok()?).unwrap_or_default();
        let answer = change(&mut brake);
        let _ = file
            .set_len(0)
            .and_then(|()| file.rewind())
            .and_then(|()| file.write_all(&rpc::line(&brake)));
        Some(answer)
    }
}
