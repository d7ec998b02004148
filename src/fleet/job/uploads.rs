//! Keeps the files that a server's client has sent for attaching, until their job is pruned. A retry or
//! a move sends them again, so they must outlive the call.

use std::path::PathBuf;

use super::JobManager;
use crate::journal::Job;
use crate::ops::attachments;
use crate::ops::transfer::{blocking, sha256_of};
use crate::protocol::{Attachment, Fault, FaultCode, JobId, RequestId, digest};
use crate::text::{printable, truncate};

/// A file to attach, by its contents, so that a client names no path of this machine.
pub struct AttachedFile {
    pub name: String,
    pub bytes: Vec<u8>,
}

impl JobManager {
    pub(in crate::fleet) async fn store_uploads(
        &self,
        request_id: &RequestId,
        files: Vec<AttachedFile>,
    ) -> Result<Vec<Attachment>, Fault> {
        let folder = self.uploads_folder(&Job::id_for(request_id));
        let store = move |AttachedFile { name, bytes }| {
            check_name(&name)?;
            let unwritable = |error: std::io::Error| Fault::storage(&folder, error);
            let path = folder.join(sha256_of(&bytes[..]).map_err(unwritable)?).join(name);
            crate::atomic::replace(&path, &bytes).map_err(unwritable)?;
            Ok::<_, Fault>(path)
        };
        blocking(move || {
            attachments::read(&files.into_iter().map(store).collect::<Result<Vec<_>, _>>()?)
        })
        .await
    }

    pub(in crate::fleet) fn remove_uploads(&self, job: &JobId) {
        // Most jobs have no such folder, and one that stays costs only space.
        let _ = std::fs::remove_dir_all(self.uploads_folder(job));
    }

    /// The id is hashed, since that of a found job is a host's text.
    fn uploads_folder(&self, job: &JobId) -> PathBuf {
        self.journal.folder().join("uploads").join(digest(&[job]))
    }
}

fn check_name(name: &str) -> Result<(), Fault> {
    let is_special = matches!(name, "" | "." | "..") || name.contains(['/', '\n', '\t']);
    if is_special || name.len() > 255 || printable(name) != name {
        let message = format!("{:?} cannot name an attachment", truncate(name, 255));
        return Err(Fault::new(FaultCode::BadRequest, message)
            .hint("give a file's name without a folder, such as \"error.log\""));
    }
    Ok(())
}
