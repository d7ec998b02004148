//! `put` and `get`: copies the same files to many hosts, or fetches each host's into its own folder.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Fleet, FleetReport, HostResult, ReportSubject, WorkContext};
use crate::inventory::Host;
use crate::ops::transfer::{
    Download, FilePattern, LocalFiles, NamedLinks, TransferSummary, Upload, UploadTarget,
};
use crate::protocol::{Fault, Outcome};
use crate::session::TransferMeter;

impl HostResult for TransferSummary {}

impl Fleet {
    pub async fn put(
        &self,
        hosts: &[Host],
        files: Arc<LocalFiles>,
        target: &UploadTarget,
    ) -> FleetReport<TransferSummary> {
        let send = |context: WorkContext| {
            let files = files.clone();
            let target = target.clone();
            async move {
                let meter = &TransferMeter::default();
                let upload = Upload { files: &files, target, compresses: false, meter };
                let sent = context.showing_transfer(meter, upload.send(&context.connection));
                sent.await.map(Outcome::ok)
            }
        };
        self.each_host(hosts, None, send).await
    }

    /// Fetches the matches of `pattern` in each host's `folder` into `to/HOST`.
    pub async fn get(
        &self,
        hosts: &[Host],
        folder: &str,
        pattern: &FilePattern,
        to: &Path,
    ) -> FleetReport<TransferSummary> {
        let wanted = Arc::new(WantedFiles {
            patterns: vec![pattern.clone()],
            named_links: NamedLinks::Followed,
            to: to.to_owned(),
        });
        self.each_host(hosts, None, |context| wanted.clone().fetch(context, folder.to_owned()))
            .await
    }
}

/// What is fetched from every host or task of a command.
pub(super) struct WantedFiles {
    pub patterns: Vec<FilePattern>,
    pub named_links: NamedLinks,
    pub to: PathBuf,
}

impl WantedFiles {
    pub async fn fetch(
        self: Arc<Self>,
        context: WorkContext,
        folder: String,
    ) -> Result<Outcome<TransferSummary>, Fault> {
        let ReportSubject { host, task } = &context.subject;
        let meter = &TransferMeter::default();
        let download = Download {
            folder: &folder,
            patterns: &self.patterns,
            named_links: self.named_links,
            to: &self.to,
            subfolder: &Path::new(host.as_str()).join(task.as_deref().unwrap_or_default()),
            meter,
        };
        context.showing_transfer(meter, download.fetch(&context.connection)).await.map(Outcome::ok)
    }
}
