//! Streams LFS content from this machine's storage as a tar archive, for `sh/receive.sh`.

use std::path::{Path, PathBuf};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use tokio_util::io::ReaderStream;

use crate::protocol::Fault;
use crate::session::InputStream;

const BLOCK_BYTES: usize = 512;

/// The archive of those `ids` that one of the `folders` has, and the size of their content.
pub(super) fn lfs_archive(folders: &[String], ids: &[String]) -> (InputStream, u64) {
    let find = |id: &String| {
        folders.iter().find_map(|folder| {
            let path = Path::new(folder).join(&id[..2]).join(&id[2..4]).join(id);
            Some((id.clone(), path.metadata().ok()?.len(), path))
        })
    };
    let files: Vec<_> = ids.iter().filter_map(find).collect();
    let total = files.iter().map(|(_, size, _)| size).sum();
    let entries = stream::iter(files).flat_map(|(id, size, path)| {
        let padding = size.next_multiple_of(BLOCK_BYTES as u64) - size;
        header(&id, size).chain(read_file(path)).chain(literal(vec![0; padding as usize]))
    });
    (entries.chain(header("end", 0)).chain(literal(vec![0; 2 * BLOCK_BYTES])).boxed(), total)
}

pub(super) fn read_file(path: PathBuf) -> InputStream {
    let opened = stream::once(tokio::fs::File::open(path.clone()));
    let chunks = opened.map_ok(|file| ReaderStream::with_capacity(file, 64 << 10)).try_flatten();
    chunks.map_err(move |error| Fault::storage(&path, error)).boxed()
}

fn header(name: &str, size: u64) -> InputStream {
    let mut header = tar::Header::new_gnu();
    header.set_path(name).expect("an id is a short name");
    header.set_size(size);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(tar::DETERMINISTIC_TIMESTAMP);
    header.set_cksum();
    literal(header.as_bytes().to_vec())
}

fn literal(bytes: Vec<u8>) -> InputStream {
    stream::iter([Ok(Bytes::from(bytes))]).boxed()
}
