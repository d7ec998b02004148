//! `--attach`, which every command that sends a prompt with a turn's options takes.

use std::path::PathBuf;

use super::CommandResult;
use crate::ops::attachments;
use crate::protocol::Attachment;

#[derive(clap::Args)]
pub struct AttachArgs {
    /// Send this file with the prompt, outside the task's folder; an image is shown to the model; repeatable
    #[arg(long, value_name = "FILE")]
    attach: Vec<PathBuf>,
}

impl AttachArgs {
    pub fn read(&self) -> CommandResult<Vec<Attachment>> {
        attachments::read(&self.attach)
    }
}
