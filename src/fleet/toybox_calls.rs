//! Calls the hosts' built-in toybox, and sends it the files that a call needs.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Fleet, FleetReport, HostResult, WorkContext};
use crate::inventory::Host;
use crate::ops::transfer::{LocalFiles, Upload, UploadTarget, blocking};
use crate::protocol::rpc::CallParams;
use crate::protocol::{Fault, INCOMING_FOLDER, Outcome, STATE_PATH, ToyboxMethod};
use crate::session::TransferMeter;

impl Fleet {
    pub(super) async fn call_each<T: HostResult + DeserializeOwned>(
        &self,
        hosts: &[Host],
        default_timeout: Option<Duration>,
        method: ToyboxMethod,
        params: impl Serialize,
    ) -> FleetReport<T> {
        let params = CallParams::of(params);
        let call = |WorkContext { connection, .. }: WorkContext| {
            let params = params.clone();
            async move {
                connection.shared_session().await?.call_with(method, params).await.map(Outcome::ok)
            }
        };
        self.each_host(hosts, default_timeout, call).await
    }
}

impl WorkContext {
    /// Each pair is a file here and its path in the folder. Returns the name of the folder, which only
    /// the host's account can read. The call that is given the name removes the folder.
    pub(super) async fn send_incoming(
        &self,
        paths: Vec<(PathBuf, PathBuf)>,
    ) -> Result<String, Fault> {
        let name = format!("{:016x}", fastrand::u64(..));
        let folder = PathBuf::from(&name);
        let list = move || {
            let mut files = LocalFiles::default();
            let add = |(file, path): (PathBuf, _)| files.add(&file, &Path::join(&folder, path));
            paths.into_iter().try_for_each(add).map(|()| files)
        };
        let files = &blocking(list).await?;
        let meter = &TransferMeter::default();
        let target = UploadTarget::Inside(format!("~/{STATE_PATH}/{INCOMING_FOLDER}"));
        let upload = Upload { files, target, compresses: true, meter };
        self.showing_transfer(meter, upload.send(&self.connection)).await.map(|_| name)
    }
}
