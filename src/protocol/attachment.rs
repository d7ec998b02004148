//! A file that is sent with a prompt.

use serde::{Deserialize, Serialize};

use super::digest;

/// The folder of the attachments, under [`STATE_PATH`](super::STATE_PATH) on a host. Each has a folder
/// there, with the file in `file` and an empty file in `holds` for each job or schedule that needs it.
pub const ATTACHMENTS_FOLDER: &str = "attachments";

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attachment {
    /// The file's absolute path on the controller. Its copy on a host has the same name.
    pub path: String,
    /// The attachment is this many bytes from the file's start, so a log may go on growing.
    pub bytes: u64,
    pub sha256: String,
    #[serde(default, skip_serializing_if = "super::is_default")]
    pub is_image: bool,
}

impl Attachment {
    pub fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    /// The name of its folder on a host, which depends on the file's name and contents.
    pub fn id(&self) -> String {
        digest(&[self.name(), &self.sha256])
    }

    /// The path of its copy, from [`ATTACHMENTS_FOLDER`].
    pub fn stored_path(&self) -> String {
        format!("{}/file/{}", self.id(), self.name())
    }
}
