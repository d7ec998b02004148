//! The controller's SQLite database of jobs, turns and collected results.
//!
//! Several commands may use it at once. Whatever cannot be learned again from the hosts is synced to
//! disk before the call that stores it returns.

mod branches;
mod collected;
mod found;
mod host_use;
mod jobs;
mod moved;
mod notes;
mod owner;
mod plan;
mod replies;
mod search;
mod state;
mod sync;
mod turns;
mod working;

use std::fs::{DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use rusqlite::backup::Backup;
use rusqlite::types::Type;
use rusqlite::{Connection, Row, Transaction, TransactionBehavior};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;

pub use self::branches::{CommittedBranch, PushedBranch};
pub use self::collected::{CollectBatch, CollectHistory, QueueCursor};
pub use self::host_use::HostUse;
pub use self::jobs::{Job, JobHost, JobSummary};
pub use self::owner::TurnOwner;
pub use self::plan::{TaskNotes, TaskPlacement, TurnPlan};
pub use self::replies::ReplyRecord;
pub use self::search::{JobCursor, JobSearch};
pub use self::state::{ExecutorKind, JournalTurn, TaskEvent, TaskState};
use self::sync::LogSyncer;
pub use self::turns::TurnScope;
pub use self::working::WorkingTurn;
use crate::protocol::{Fault, FaultCode, JobId, hint};

/// The schema's version, which SQLite keeps as `user_version`.
const FORMAT: i64 = 1;

const FILE: &str = "journal.sqlite";

/// Clones share their connections. It needs tokio's multi-threaded runtime.
#[derive(Clone)]
pub struct Journal {
    folder: Arc<PathBuf>,
    writer: Arc<Mutex<Connection>>,
    /// A second connection, so that a read does not wait behind a queue of writes.
    reader: Arc<Mutex<Connection>>,
    /// `None` if the file system allows no write-ahead log, and SQLite syncs each commit itself.
    syncer: Option<Arc<LogSyncer>>,
    /// The fault that every write gets, if the disk is full and this is only a copy in memory.
    unwritable: Option<Fault>,
}

/// Two revisions differ if any command has written to the journal between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JournalRevision(i64);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum SyncLevel {
    /// The write survives only the end of the process, which suffices for what can be learned again.
    Normal,
    /// The write survives a power cut.
    Full,
}

impl Journal {
    /// Opens the journal in `folder`, and creates both, private to the user, if needed.
    pub fn open(folder: &Path) -> Result<Self, Fault> {
        let path = folder.join(FILE);
        let make = || {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            // SQLite gives its other files the mode of this one. An existing file is not opened here,
            // because closing it would drop the locks that SQLite holds on it.
            if !path.exists() {
                File::options().append(true).create(true).mode(0o600).open(&path)?;
            }
            // The switch to WAL mode ignores the busy timeout, so commands open the journal one by one.
            let lock = File::create(folder.join("journal.lock"))?;
            lock.lock().map(|()| lock)
        };
        let _lock = make().map_err(|error| Fault::storage(&path, error))?;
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
            return Err(Fault::new(FaultCode::NewerFormat, message)
                .hint("use the later release that wrote it"));
        }
        let mode = connection.query_row("PRAGMA journal_mode = WAL", [], |row| row.get(0));
        let has_log = mode.map(|mode: String| mode == "wal").map_err(failed)?;
        let mut syncer = None;
        if let Some(database) = connection.path().filter(|_| has_log) {
            syncer = Some(Arc::new(LogSyncer::new(format!("{database}-wal").into())));
            connection.pragma_update(None, "synchronous", "NORMAL").map_err(failed)?;
        }
        let settings = "PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON;";
        connection.execute_batch(settings).map_err(failed)?;
        // A plain fsync on macOS leaves the data in the drive's cache. Other systems ignore this.
        connection.pragma_update(None, "fullfsync", true).map_err(failed)?;
        if format == 0 {
            let schema = include_str!("schema.sql");
            let script = format!("BEGIN; {schema} PRAGMA user_version = {FORMAT}; COMMIT;");
            connection.execute_batch(&script).map_err(failed)?;
        }
        // Lists of jobs read this index, which a journal of 0.1.0 lacks. They work without it too.
        let _ = connection
            .execute_batch("CREATE INDEX IF NOT EXISTS jobs_by_age ON jobs (created_ms, id)");
        let writer = Arc::new(Mutex::new(connection));
        let reader = match unwritable {
            Some(_) => writer.clone(),
            None => Arc::new(Mutex::new(connect().map_err(failed)?)),
        };
        Ok(Self { folder: Arc::new(folder.to_owned()), writer, reader, syncer, unwritable })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub async fn revision(&self) -> Result<JournalRevision, Fault> {
        let version = self.read(|db| db.pragma_query_value(None, "data_version", |row| row.get(0)));
        version.await.map(JournalRevision)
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
        self.write_with_sync(SyncLevel::Full, work).await
    }

    async fn write_with_sync<T>(
        &self,
        sync: SyncLevel,
        work: impl FnOnce(&Transaction) -> rusqlite::Result<T>,
    ) -> Result<T, Fault> {
        self.unwritable.clone().map_or(Ok(()), Err)?;
        let syncer = self.syncer.as_ref().filter(|_| sync == SyncLevel::Full);
        let _place = OptionFuture::from(syncer.map(|syncer| syncer.admit())).await;
        let mut writer = self.writer.lock().await;
        let behavior = TransactionBehavior::Immediate;
        let value = self.transact(|| finish(writer.transaction_with_behavior(behavior)?, work))?;
        drop(writer);
        // There is no await after the commit, so a caller that is dropped has written nothing.
        if let Some(syncer) = syncer {
            let synced = tokio::task::block_in_place(|| syncer.sync());
            synced.map_err(|error| Fault::storage(&self.folder.join(FILE), error))?;
        }
        Ok(value)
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

/// Lets jobs be followed and canceled on a full disk. Even a read needs room for an index file unless
/// it holds an exclusive lock, so we hold that lock just long enough to copy the database.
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
    if matches!(error.sqlite_error_code(), Some(DatabaseCorrupt | NotADatabase)) {
        fault.hint("move the file away; `codex-fleet -H all job list` then finds the jobs that the hosts hold")
    } else if may_be_full_disk(error) {
        let hint =
            hint!["free some space; ", JobWait, " then gets the results that the hosts hold"];
        fault.hint(hint)
    } else {
        fault
    }
}

impl rusqlite::ToSql for JobId {
    fn to_sql(&self, assign: rusqlite::types::Assign) -> rusqlite::Result<()> {
        (**self).to_sql(assign)
    }
}

fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("our types have only text keys")
}

fn from_json<T: DeserializeOwned>(row: &Row, column: &str) -> rusqlite::Result<T> {
    let index = row.as_ref().column_index(column)?;
    serde_json::from_str(row.get_ref(index)?.as_str()?)
        .map_err(|error| rusqlite::Error::FromSqlConversionFailure(index, Type::Text, error.into()))
}
