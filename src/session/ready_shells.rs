//! Shells that have been started on a host for launches that are about to follow. sshd takes no input
//! for a command until it has answered the request to run it, so each saves its launch a round trip.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::oneshot;

use crate::protocol::Fault;
use crate::transport::{HostLink, HostProcess};

/// After this long, a shell that no launch has taken is closed.
const LIFETIME: Duration = Duration::from_secs(10);

/// Asks the task that holds a shell to hand it over.
type ShellRequest = oneshot::Sender<oneshot::Sender<HostProcess>>;

#[derive(Default)]
pub(super) struct ReadyShells(Mutex<VecDeque<ShellRequest>>);

impl ReadyShells {
    pub fn count(&self) -> usize {
        let mut shells = self.0.lock().expect("no holder panics");
        shells.retain(|request| !request.is_closed());
        shells.len()
    }

    /// If `starting` fails, the launch starts a shell of its own, and reports its own failure.
    pub fn add(
        &self,
        link: HostLink,
        starting: impl Future<Output = Result<HostProcess, Fault>> + Send + 'static,
    ) {
        let (request, requested): (ShellRequest, _) = oneshot::channel();
        self.0.lock().expect("no holder panics").push_back(request);
        tokio::spawn(async move {
            let wanted = async { tokio::time::timeout(LIFETIME, requested).await.ok()?.ok() };
            let (shell, taker) = tokio::try_join!(async { starting.await.map_err(drop) }, async {
                wanted.await.ok_or(())
            },)
            .ok()?;
            (!link.is_closed()).then(|| taker.send(shell).is_ok())
        });
    }

    pub async fn take(&self) -> Option<HostProcess> {
        loop {
            let request = self.0.lock().expect("no holder panics").pop_front()?;
            let (taker, shell) = oneshot::channel();
            if request.send(taker).is_ok()
                && let Ok(shell) = shell.await
            {
                return Some(shell);
            }
        }
    }
}
