//! Shares one stdin among many hosts. Each host gets a stream of the whole input, which it can
//! start at any time and read at its own pace.

use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use futures::StreamExt;
use tokio::sync::Mutex;
use tokio_util::io::ReaderStream;

use crate::protocol::{Fault, FaultCode};
use crate::session::InputStream;

const CHUNK_BYTES: usize = 64 << 10;

/// A pipe is read only as fast as its fastest reader needs. What has been read is spooled to an
/// unnamed temporary file for the other readers, so memory does not grow with the input.
pub struct SharedInput {
    /// The part of a pipe that no reader has reached, or the fault that ended reading or spooling.
    unread: Mutex<Result<InputStream, Fault>>,
    spool: OnceLock<File>,
    spooled_bytes: AtomicU64,
    /// Whether the pipe has only one reader, so that nothing needs to be spooled.
    passes_through: bool,
}

impl SharedInput {
    /// A regular file is copied whole here, before any command starts. One of the hosts may have
    /// that same file, and `cat > FILE` would empty it before we had read it.
    pub fn new(mut source: File, readers: usize) -> Result<Arc<Self>, Fault> {
        if source.metadata().map_err(unreadable)?.is_file() {
            let mut copy = tempfile::tempfile().map_err(cannot_spool)?;
            io::copy(&mut source, &mut copy).map_err(cannot_spool)?;
            return Ok(Arc::new(Self {
                unread: Mutex::new(Ok(futures::stream::empty().boxed())),
                spooled_bytes: copy.stream_position().map_err(cannot_spool)?.into(),
                spool: copy.into(),
                passes_through: false,
            }));
        }
        let chunks = ReaderStream::with_capacity(tokio::fs::File::from_std(source), CHUNK_BYTES);
        Ok(Arc::new(Self {
            unread: Mutex::new(Ok(chunks.map(|chunk| chunk.map_err(unreadable)).boxed())),
            spool: OnceLock::new(),
            spooled_bytes: AtomicU64::new(0),
            passes_through: readers == 1,
        }))
    }

    /// The whole input, for one reader.
    pub fn reader(self: &Arc<Self>) -> InputStream {
        let next = async |(input, offset): (Arc<Self>, u64)| {
            let Some(chunk) = input.chunk_at(offset).await? else { return Ok(None) };
            let offset = offset + chunk.len() as u64;
            Ok(Some((chunk, (input, offset))))
        };
        futures::stream::try_unfold((self.clone(), 0), next).boxed()
    }

    async fn chunk_at(&self, offset: u64) -> Result<Option<Bytes>, Fault> {
        if let Some(chunk) = self.spooled_chunk_at(offset)? {
            return Ok(Some(chunk));
        }
        let mut unread = self.unread.lock().await;
        // Another reader may have read on while this one waited for the lock.
        if let Some(chunk) = self.spooled_chunk_at(offset)? {
            return Ok(Some(chunk));
        }
        let next = unread.as_mut().map_err(|fault| fault.clone())?.next().await.transpose();
        let next =
            next.and_then(|chunk| chunk.map(|chunk| self.spool_chunk(chunk, offset)).transpose());
        next.inspect_err(|fault| *unread = Err(fault.clone()))
    }

    fn spooled_chunk_at(&self, offset: u64) -> Result<Option<Bytes>, Fault> {
        let length = self.spooled_bytes.load(Ordering::Acquire).saturating_sub(offset);
        let Some(spool) = self.spool.get().filter(|_| length > 0) else { return Ok(None) };
        let mut chunk = vec![0; length.min(CHUNK_BYTES as u64) as usize];
        spool.read_exact_at(&mut chunk, offset).map_err(cannot_spool)?;
        Ok(Some(chunk.into()))
    }

    /// The caller holds the lock on `unread`.
    fn spool_chunk(&self, chunk: Bytes, offset: u64) -> Result<Bytes, Fault> {
        if self.passes_through {
            return Ok(chunk);
        }
        let spool = match self.spool.get() {
            Some(spool) => spool,
            None => {
                let file = tempfile::tempfile().map_err(cannot_spool)?;
                self.spool.get_or_init(|| file)
            }
        };
        spool.write_all_at(&chunk, offset).map_err(cannot_spool)?;
        self.spooled_bytes.store(offset + chunk.len() as u64, Ordering::Release);
        Ok(chunk)
    }
}

fn unreadable(error: io::Error) -> Fault {
    Fault::new(FaultCode::Storage, format!("cannot read stdin: {error}"))
}

fn cannot_spool(error: io::Error) -> Fault {
    let message = format!("cannot keep a copy of stdin in a temporary file: {error}");
    Fault::new(FaultCode::Storage, message)
        .hint("TMPDIR chooses the folder; -n leaves stdin unread")
}
