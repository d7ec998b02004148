//! Stages the attachments of one command's turns. It copies them once here, and sends them once to
//! each host, however many of the command's turns run there.

use std::sync::Arc;

use dashmap::DashMap;
use tokio::sync::OnceCell;

use super::WorkContext;
use crate::inventory::HostName;
use crate::ops::attachments::AttachmentCopies;
use crate::ops::transfer::blocking;
use crate::protocol::{Attachment, Fault};
use crate::session::TransferMeter;
use crate::workspace::CacheHolder;

#[derive(Default)]
pub(super) struct AttachmentSender(DashMap<Vec<Attachment>, Arc<StagedAttachments>>);

#[derive(Default)]
struct StagedAttachments {
    copies: OnceCell<AttachmentCopies>,
    sent: DashMap<(HostName, CacheHolder), Arc<OnceCell<()>>>,
}

impl AttachmentSender {
    pub async fn send(
        &self,
        context: &WorkContext,
        attachments: &[Attachment],
        holder: &CacheHolder,
    ) -> Result<(), Fault> {
        if attachments.is_empty() {
            return Ok(());
        }
        let staged = self.0.entry(attachments.to_vec()).or_default().clone();
        let to_copy = attachments.to_vec();
        let copy = || blocking(move || AttachmentCopies::make(to_copy));
        let copies = staged.copies.get_or_try_init(copy).await?;
        let sent =
            staged.sent.entry((context.host.name.clone(), holder.clone())).or_default().clone();
        let meter = &TransferMeter::default();
        let send =
            || context.showing_transfer(meter, copies.send(&context.connection, holder, meter));
        sent.get_or_try_init(send).await.copied()
    }
}
