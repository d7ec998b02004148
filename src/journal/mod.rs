//! The controller's record of jobs, results and cursors. Several commands may use it at once. What
//! cannot be learned again from the hosts is on disk before the call returns.

mod collected;
mod found;
mod jobs;
mod owner;
mod plan;
mod replies;
mod turns;

use std::fs::{DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rusqlite::backup::Backup;
use rusqlite::types::Type;
use rusqlite::{Connection, Row, Transaction, TransactionBehavior};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;

pub use self::collected::{Haul, History, Inbox};
pub use self::jobs::{Job, JobHost, JobSummary};
pub use self::owner::Owner;
pub use self::plan::{Placement, Plan, Stage, Turn};
pub use self::replies::Reply;
pub use self::turns::Reach;
use crate::protocol::{Code, Fault, hint};

/// The schema's version, which SQLite keeps as `user_version`.
const FORMAT: i64 = 1;

const FILE: &str = "journal.sqlite";

/// Clones share their connections. It needs tokio's multi-threaded runtime.
#[derive(Clone)]
pub struct Journal {
    folder: Arc<PathBuf>,
    writer: Arc<Mutex<Connection>>,
    /// So that no read waits behind a thousand writes.
    reader: Arc<Mutex<Connection>>,
    /// Why every write fails, if the journal is only a copy in memory.
    unwritable: Option<Fault>,
}

/// Differs from an earlier one if any command has written since.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Revision(i64);

/// What a change must outlive.
#[derive(Clone, Copy, PartialEq)]
enum Outlives {
    PowerCut,
    /// Enough for what can be learned again.
    Process,
}

impl Journal {
    /// Opens the journal in `folder`, making both if need be, private to the user.
    pub fn open(folder: &Path) -> Result<Self, Fault> {
        let path = folder.join(FILE);
        let make = || {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            // SQLite gives its other files the mode of this one. Closing a file that it has open
            // would drop its locks, so one that exists is left alone.
            if !path.exists() {
                File::options().append(true).create(true).mode(0o600).open(&path)?;
            }
            // Changing to WAL does not wait for others, so those who open it take turns.
            let turn = File::create(folder.join("journal.lock"))?;
            turn.lock().map(|()| turn)
        };
        let _turn = make().map_err(|error| Fault::storage(&path, error))?;
        let failed = |error| explain(&path, &error);

        let connect = || {
            let connection = Connection::open(&path)?;
            connection.busy_timeout(Duration::from_secs(60)).map(|()| connection)
        };
        let mut connection = connect().map_err(failed)?;
        let mut unwritable = None;
        let format = match format_of(&connection) {
            Err(error) if may_be_full_disk(&error) => {
                tracing::info!(%error, "the journal cannot be opened for writing, so we read a copy");
                drop(connection);
                connection = connect().and_then(copy_to_memory).map_err(failed)?;
                unwritable = Some(explain(&path, &error));
                format_of(&connection)
            }
            format => format,
        };
        let format = format.map_err(failed)?;
        if format > FORMAT {
            let message = format!("{} has format {format}; we read {FORMAT}", path.display());
            return Err(
                Fault::new(Code::NewerFormat, message).hint("use the later release that wrote it")
            );
        }
        let settings =
            "PRAGMA journal_mode = WAL; PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON;";
        connection.execute_batch(settings).map_err(failed)?;
        if format == 0 {
            let schema = include_str!("schema.sql");
            let script = format!("BEGIN; {schema} PRAGMA user_version = {FORMAT}; COMMIT;");
            connection.execute_batch(&script).map_err(failed)?;
        }
        let writer = Arc::new(Mutex::new(connection));
        let reader = match unwritable {
            Some(_) => writer.clone(),
            None => Arc::new(Mutex::new(connect().map_err(failed)?)),
        };
        Ok(Self { folder: Arc::new(folder.to_owned()), writer, reader, unwritable })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub async fn revision(&self) -> Result<Revision, Fault> {
        self.read(|db| db.pragma_query_value(None, "data_version", |row| row.get(0)).map(Revision))
            .await
    }

    async fn read<T>(
        &self,
        work: impl FnOnce(&Transaction) -> rusqlite::Result<T>,
    ) -> Result<T, Fault> {
        let mut reader = self.reader.lock().await;
        self.transact(|| finish(reader.transaction()?, work))
    }

    async fn write<T>(
        &self,
        work: impl FnOnce(&Transaction) -> rusqlite::Result<T>,
    ) -> Result<T, Fault> {
        self.write_to_outlive(Outlives::PowerCut, work).await
    }

    async fn write_to_outlive<T>(
        &self,
        outlives: Outlives,
        work: impl FnOnce(&Transaction) -> rusqlite::Result<T>,
    ) -> Result<T, Fault> {
        self.unwritable.clone().map_or(Ok(()), Err)?;
        let mut writer = self.writer.lock().await;
        self.transact(|| {
            writer.pragma_update(
                None,
                "synchronous",
                if outlives == Outlives::PowerCut { "FULL" } else { "NORMAL" },
            )?;
            finish(writer.transaction_with_behavior(TransactionBehavior::Immediate)?, work)
        })
    }

    fn transact<T>(&self, work: impl FnOnce() -> rusqlite::Result<T>) -> Result<T, Fault> {
        tokio::task::block_in_place(work).map_err(|error| explain(&self.folder.join(FILE), &error))
    }
}

fn format_of(connection: &Connection) -> rusqlite::Result<i64> {
    connection.pragma_query_value(None, "user_version", |row| row.get(0))
}

/// SQLite reports a quota, or an index file that cannot grow, as a failure of I/O.
fn may_be_full_disk(error: &rusqlite::Error) -> bool {
    use rusqlite::ErrorCode::{DiskFull, SystemIoFailure};
    matches!(error.sqlite_error_code(), Some(DiskFull | SystemIoFailure))
}

/// Even to read, SQLite needs room for an index file, unless it locks all others out. So it does
/// that only while it copies, and jobs can be followed and canceled on a full disk.
fn copy_to_memory(connection: Connection) -> rusqlite::Result<Connection> {
    connection.pragma_update(None, "locking_mode", "EXCLUSIVE")?;
    let mut copy = Connection::open_in_memory()?;
    Backup::new(&connection, &mut copy)?.run_to_completion(i32::MAX, Duration::ZERO, None)?;
    Ok(copy)
}

fn finish<T>(
    transaction: Transaction,
    work: impl FnOnce(&Transaction) -> rusqlite::Result<T>,
) -> rusqlite::Result<T> {
    let value = work(&transaction)?;
    transaction.commit().map(|()| value)
}

fn explain(path: &Path, error: &rusqlite::Error) -> Fault {
    use rusqlite::ErrorCode::{DatabaseCorrupt, NotADatabase};
    let fault = Fault::storage(path, error);
    let hint = match error.sqlite_error_code() {
        Some(DatabaseCorrupt | NotADatabase) => {
            hint![
                "move the file away; `codex-fleet -H all job list` then finds the jobs that the hosts hold"
            ]
        }
        _ if may_be_full_disk(error) => {
            hint!["free some space; ", JobWait, " then gets the results that the hosts hold"]
        }
        _ => return fault,
    };
    fault.hint(hint)
}

fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("our types have only text keys")
}

fn from_json<T: DeserializeOwned>(row: &Row, column: &str) -> rusqlite::Result<T> {
    let index = row.as_ref().column_index(column)?;
    serde_json::from_str(row.get_ref(index)?.as_str()?)
        .map_err(|error| rusqlite::Error::FromSqlConversionFailure(index, Type::Text, error.into()))
}
