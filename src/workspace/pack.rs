//! Carries blobs from a task's scratch folder on its host to a scratch folder on this machine.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use bytes::Bytes;
use futures::future::try_join_all;

use super::change::{self, ChangeSet, GitFilter, ObjectId};
use super::diff::read_sized;
use super::git_shell::{GitShell, GitStep, with_context};
use super::parse;
use crate::protocol::{Fault, FaultCode, hint};

#[derive(Default)]
pub(super) struct BlobPack {
    bytes: Bytes,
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
        let step = GitStep::new("print_pack").arg(limit.to_string()).input(blobs);
        let (_, bytes) = read_sized(host.run(step.allow(limit)).await?, limit)?;
        Ok(Self { bytes: bytes.ok_or_else(|| too_large(limit))?, limit })
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// Puts the blobs into the shell's scratch folder. It fails if one of `used` is missing, or if
    /// they exceed the limit once they are unpacked.
    pub async fn import(
        &self,
        local: &GitShell,
        used: impl IntoIterator<Item = &ObjectId>,
    ) -> Result<(), Fault> {
        if self.bytes.is_empty() {
            return Ok(());
        }
        // Several tasks can import into one shell at once.
        let name = format!("{:016x}.pack", fastrand::u64(..));
        let receive = GitStep::new("receive_pack").arg(&name).input(used);
        local.load(include_str!("sh/pack.sh"));
        let path = PathBuf::from(parse::text(&local.run("print_scratch").await?)).join(name);
        tokio::fs::write(&path, &self.bytes).await.map_err(|error| Fault::storage(&path, error))?;
        let sizes = parse::text(&local.run(receive).await?);
        let sizes: Result<Vec<usize>, _> = sizes.lines().map(str::parse).collect();
        let sizes = sizes.map_err(|_| parse::bad_reply())?;
        if sizes.into_iter().fold(0, usize::saturating_add) > self.limit {
            return Err(too_large(self.limit));
        }
        Ok(())
    }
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
