//! Starts processes on a host that we are logged in to, and logs in again when sessions run out.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::sync::Mutex;

use super::connector::HopConnector;
use super::faults::cannot_connect;
use super::hop::HopConnection;
use crate::protocol::Fault;
use crate::transport::HostProcess;

/// A login on a host. Clones share it, and it ends when all clones and processes are gone.
#[derive(Clone)]
pub struct SshConnection {
    connector: Arc<HopConnector>,
    pub(super) timeout: Duration,
    first: HopConnection,
    /// Opened when sshd's MaxSessions allowed no more sessions on the earlier logins.
    extra_logins: Arc<Mutex<Vec<HopConnection>>>,
}

impl SshConnection {
    pub(super) fn new(
        connector: Arc<HopConnector>,
        timeout: Duration,
        first: HopConnection,
    ) -> Self {
        Self { connector, timeout, first, extra_logins: Arc::default() }
    }

    /// Runs `command` in the account's shell. After an error, nothing has started.
    pub async fn exec(&self, command: &str) -> Result<HostProcess, Fault> {
        let options = self.first.options();
        let timer = self.connector.timer(&options.target, self.timeout);
        let work = async {
            if let Some(process) = self.first.exec(command, &timer).await? {
                return Ok(process);
            }
            let mut extra_logins = timer.paused(self.extra_logins.lock()).await;
            extra_logins.retain(|hop| !hop.is_closed());
            for index in (0..extra_logins.len()).rev() {
                if let Some(process) = extra_logins[index].exec(command, &timer).await? {
                    return Ok(process);
                }
            }
            tracing::debug!(host = %options, "the host refused a session; logging in again");
            let hop = self.connector.log_in_anew(options, &timer, None).boxed().await;
            let hop = hop.map_err(|failure| no_second_login(failure.into()))?;
            let process = hop.exec(command, &timer).await?.ok_or_else(|| {
                cannot_connect("the host lets us log in but allows no session")
                    .hint("see MaxSessions in `sshd -T` on the host")
            })?;
            extra_logins.push(hop);
            Ok(process)
        };
        Box::pin(timer.run(work)).await
    }

    pub fn is_closed(&self) -> bool {
        self.first.is_closed()
    }
}

fn no_second_login(fault: Fault) -> Fault {
    let message = format!("the login has no free session, and another login failed: {fault}");
    Fault::new(fault.code, message)
        .hint("lower `--parallel`, or raise MaxSessions in the host's sshd_config")
}
