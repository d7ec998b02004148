//! `job get`: fetches files from the folder of each selected task, whether or not git ignores them.

use std::path::PathBuf;
use std::sync::Arc;

use super::{JobManager, JobSelection};
use crate::fleet::FleetReport;
use crate::fleet::files::WantedFiles;
use crate::ops::transfer::{FilePattern, NamedLinks, TransferSummary};
use crate::protocol::Fault;
use crate::session::LaunchFolder;

impl JobManager {
    /// The matches go to `to/HOST`, or to `to/HOST/TASK` for a task that has a name.
    pub async fn get(
        &self,
        selection: &JobSelection,
        patterns: Vec<FilePattern>,
        to: PathBuf,
    ) -> Result<FleetReport<TransferSummary>, Fault> {
        // The agent may have made a link to a file that is not the task's.
        let wanted = Arc::new(WantedFiles { patterns, named_links: NamedLinks::Kept, to });
        self.in_each_folder(selection, None, move |context, task| {
            let LaunchFolder::Path(folder) = task.folder else {
                unreachable!("a task's folder is a path")
            };
            wanted.clone().fetch(context, folder)
        })
        .await
    }
}
