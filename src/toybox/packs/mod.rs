//! Packs: folders of skills, plugins, hooks and automations that are copied into a workspace.
//!
//! The controller reads a pack with [`inspect_pack`], and asks each host for a plan. It then sends the
//! items that the host lacks, and has the host plan again and write.

mod add;
mod contents;
mod doctor;
mod hooks;
mod inspect;
mod records;

use std::path::PathBuf;

pub use self::inspect::{InspectedPack, inspect_pack};
use self::records::{LOCK_FILE, PackLock};
use super::{ToyboxServer, on_disk};
use crate::protocol::Fault;
use crate::protocol::packs::{
    PackAddCall, PackDiagnosis, PackListing, PackPlan, PackWorkspaceCall,
};

impl ToyboxServer {
    pub async fn add_pack(&self, call: PackAddCall) -> Result<PackPlan, Fault> {
        let incoming =
            call.incoming.as_deref().map(|name| self.config.incoming(name)).transpose()?;
        let root = self.pack_root(call.options.workspace_root.as_deref())?;
        on_disk(move || add::add_pack(&root, &call, incoming.as_ref().map(|it| &*it.0))).await
    }

    pub async fn diagnose_packs(&self, call: PackWorkspaceCall) -> Result<PackDiagnosis, Fault> {
        let root = self.pack_root(call.workspace_root.as_deref())?;
        on_disk(move || Ok(doctor::diagnose(&root))).await
    }

    pub fn list_packs(&self, call: PackWorkspaceCall) -> Result<PackListing, Fault> {
        let root = self.pack_root(call.workspace_root.as_deref())?;
        let items = PackLock::read(&root)?.items;
        Ok(PackListing { lock_path: root.join(LOCK_FILE), workspace_root: root, items })
    }

    fn pack_root(&self, given: Option<&str>) -> Result<PathBuf, Fault> {
        Ok(self.config.at_root(given)?.workspace().into())
    }
}
