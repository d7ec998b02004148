//! What the user says in a `job reply`.

use std::sync::Arc;

use crate::protocol::{Attachment, digest};

pub struct ReplyMessage {
    pub prompt: Arc<str>,
    pub attachments: Vec<Attachment>,
}

impl From<Arc<str>> for ReplyMessage {
    fn from(prompt: Arc<str>) -> Self {
        Self { prompt, attachments: Vec::new() }
    }
}

impl ReplyMessage {
    /// Tells a repeat of this reply from another one with the same request id.
    pub(super) fn fingerprint(&self) -> String {
        let ids: Vec<_> = self.attachments.iter().map(Attachment::id).collect();
        digest(&Vec::from_iter([&*self.prompt].into_iter().chain(ids.iter().map(String::as_str))))
    }
}
