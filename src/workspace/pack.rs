//! Carries blobs from a task's scratch folder on its host to a scratch folder on this machine.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Seek};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use futures::StreamExt;
use futures::future::try_join_all;
use tokio::io::AsyncWriteExt;

use super::change::{self, ChangeSet, GitFilter, ObjectId};
use super::diff::read_sized;
use super::git_shell::{GitShell, GitStep, with_context};
use super::parse;
use crate::protocol::{Fault, FaultCode, hint};

/// A pack that is larger than this is fetched in pieces of this size.
const PIECE_BYTES: usize = 4 << 20;
const PIECES_IN_FLIGHT: usize = 3;

#[derive(Default)]
pub(super) struct BlobPack {
    /// The pack, if it came in one piece.
    bytes: Bytes,
    /// A temporary file that has the pack, if it did not.
    spool: Option<std::fs::File>,
    size: usize,
    /// The limit on the total size of the blobs, in bytes.
    limit: usize,
}

/// The blobs of some changes as git stores them, and the content of the files that they add to LFS.
#[derive(Default)]
pub(super) struct StoredPack {
    pack: BlobPack,
    blobs: BTreeSet<ObjectId>,
    /// The blob that has each LFS pointer's content.
    lfs_content: BTreeMap<ObjectId, ObjectId>,
}

pub fn too_large(limit: usize) -> Fault {
    Fault::new(FaultCode::TooLarge, format!("the changes are over {} MiB", limit >> 20))
        .hint(hint![JobCommit, " puts them on a branch, which git can fetch"])
}

impl BlobPack {
    pub async fn fetch(
        host: &GitShell,
        blobs: impl IntoIterator<Item = &ObjectId>,
        limit: usize,
    ) -> Result<Self, Fault> {
        let step = GitStep::new("print_pack").arg(PIECE_BYTES.to_string()).input(blobs);
        let (size, bytes) = read_sized(host.run(step).await?, PIECE_BYTES)?;
        let spool = match bytes {
            _ if size > limit => return Err(too_large(limit)),
            Some(_) => None,
            None => Some(Box::pin(fetch_pieces(host, size)).await?),
        };
        Ok(Self { bytes: bytes.unwrap_or_default(), spool, size, limit })
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// Puts the blobs into the shell's scratch folder. It fails if one of `used` is missing, or if
    /// they exceed the limit once they are unpacked.
    pub async fn import(
        &self,
        local: &GitShell,
        used: impl IntoIterator<Item = &ObjectId>,
    ) -> Result<(), Fault> {
        if self.size == 0 {
            return Ok(());
        }
        // Several tasks can import into one shell at once.
        let name = format!("{:016x}.pack", fastrand::u64(..));
        let receive = GitStep::new("receive_pack").arg(&name).input(used);
        local.load(include_str!("sh/pack.sh"));
        let path = PathBuf::from(parse::text(&local.run("print_scratch").await?)).join(name);
        self.write_to(&path).await.map_err(|error| Fault::storage(&path, error))?;
        let sizes = parse::text(&local.run(receive).await?);
        let sizes: Result<Vec<usize>, _> = sizes.lines().map(str::parse).collect();
        let sizes = sizes.map_err(|_| parse::bad_reply())?;
        if sizes.into_iter().fold(0, usize::saturating_add) > self.limit {
            return Err(too_large(self.limit));
        }
        Ok(())
    }

    async fn write_to(&self, path: &Path) -> io::Result<()> {
        let Some(spool) = &self.spool else { return tokio::fs::write(path, &self.bytes).await };
        let mut spool = spool.try_clone()?;
        let path = path.to_owned();
        let copy = move || {
            spool.rewind()?;
            io::copy(&mut spool, &mut std::fs::File::create(path)?).map(drop)
        };
        tokio::task::spawn_blocking(copy).await?
    }
}

/// Copies the pack that `print_pack` has left on the host to a temporary file.
async fn fetch_pieces(host: &GitShell, size: usize) -> Result<std::fs::File, Fault> {
    let unwritable = |error: io::Error| Fault::storage(&std::env::temp_dir(), error);
    let mut spool = tokio::fs::File::from_std(tempfile::tempfile().map_err(unwritable)?);
    host.load(include_str!("sh/pack.sh"));
    let ask = |number: usize| {
        host.run(
            GitStep::new("print_pack_piece").args([PIECE_BYTES, number].map(|it| it.to_string())),
        )
    };
    let numbers = futures::stream::iter(0..size.div_ceil(PIECE_BYTES));
    let mut pieces = numbers.map(ask).buffered(PIECES_IN_FLIGHT);
    let mut left = size;
    while let Some(piece) = pieces.next().await {
        let piece = piece?;
        if piece.len() != left.min(PIECE_BYTES) {
            return Err(parse::bad_reply());
        }
        left -= piece.len();
        spool.write_all(&piece).await.map_err(unwritable)?;
    }
    spool.flush().await.map_err(unwritable)?;
    Ok(spool.into_std().await)
}

impl StoredPack {
    pub async fn fetch(host: &GitShell, sets: &[&ChangeSet], limit: usize) -> Result<Self, Fault> {
        let changes: Vec<_> = sets.iter().copied().flatten().collect();
        let mut blobs: BTreeSet<_> =
            sets.iter().copied().flat_map(change::blobs).cloned().collect();
        let befores = changes.iter().filter_map(|(_, change)| Some(&change.before.as_ref()?.id));
        let known: &BTreeSet<_> = &befores.collect();
        let mut smudging = Vec::new();
        for (path, change) in changes {
            let (Some(GitFilter::Lfs), Some(pointer)) = (change.filter, &change.after) else {
                continue;
            };
            smudging.push(async move {
                match host.smudge(path, pointer, GitFilter::Lfs).await {
                    Ok(content) => Ok((pointer.id.clone(), content.id)),
                    // The task has moved a file whose content was never on the host.
                    Err(_) if known.contains(&pointer.id) => {
                        Ok((pointer.id.clone(), pointer.id.clone()))
                    }
                    Err(fault) => Err(fault),
                }
            });
        }
        let mut lfs_content = BTreeMap::from_iter(try_join_all(smudging).await?);
        lfs_content.retain(|pointer, content| pointer != content);
        blobs.extend(lfs_content.values().cloned());
        Ok(Self { pack: BlobPack::fetch(host, &blobs, limit).await?, blobs, lfs_content })
    }

    /// Puts the blobs into the scratch folder, and the LFS content into the repository's LFS store.
    pub async fn import(&self, local: &GitShell) -> Result<(), Fault> {
        self.pack.import(local, &self.blobs).await?;
        if !self.lfs_content.is_empty() {
            let stored = local.run(GitStep::new("store_in_lfs").args(self.lfs_content.values()));
            stored
                .await
                .map_err(with_context("the task has files in LFS, which need git-lfs here"))?;
        }
        Ok(())
    }

    pub fn lfs_pointers(&self) -> impl ExactSizeIterator<Item = &ObjectId> {
        self.lfs_content.keys()
    }
}
