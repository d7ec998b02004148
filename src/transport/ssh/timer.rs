//! Enforces the time limit on connecting to one hop, and explains a timeout. The timer pauses while
//! we wait in our own queues or for the user.

use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use tokio::sync::watch;

use super::faults::is_drop_notice;
use crate::protocol::{Fault, FaultCode};
use crate::transport::ConnectNotices;

/// A login that continues this long after a notice may be waiting for the user.
const NOTICE_DELAY: Duration = Duration::from_millis(500);

pub struct ConnectTimer {
    /// Zero means no limit.
    pub limit: Duration,
    pauses: watch::Sender<usize>,
    step: Mutex<&'static str>,
    pub notices: ConnectNotices,
    /// Why the latest attempt failed, if we are trying again.
    last_failure: Mutex<Option<Fault>>,
    /// Set once the time has run out, before the work is dropped.
    pub timeout: OnceLock<Fault>,
}

impl ConnectTimer {
    pub fn new(limit: Duration) -> Self {
        Self {
            limit,
            pauses: watch::Sender::new(0),
            step: Mutex::new("connecting"),
            notices: ConnectNotices::default(),
            last_failure: Mutex::default(),
            timeout: OnceLock::new(),
        }
    }

    /// Sets the step to "trying again". A timeout then also quotes `last_failure`.
    pub fn set_retrying(&self, last_failure: Fault) {
        self.set_step("trying again");
        *self.last_failure.lock().expect("no holder panics") = Some(last_failure);
    }

    /// Names the step that a timeout would interrupt.
    pub fn set_step(&self, step: &'static str) {
        *self.step.lock().expect("no holder panics") = step;
    }

    pub async fn paused<T>(&self, work: impl Future<Output = T>) -> T {
        struct ResumeOnDrop<'a>(&'a watch::Sender<usize>);
        impl Drop for ResumeOnDrop<'_> {
            fn drop(&mut self) {
                self.0.send_modify(|pauses| *pauses -= 1);
            }
        }
        self.pauses.send_modify(|pauses| *pauses += 1);
        let _resume = ResumeOnDrop(&self.pauses);
        work.await
    }

    pub async fn run<T, E: From<Fault>>(
        &self,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        tokio::select! {
            biased;
            done = work => done,
            fault = self.expired(), if !self.limit.is_zero() => Err(fault.into()),
            never = self.notices.show_while_waiting(NOTICE_DELAY) => match never {},
        }
    }

    async fn expired(&self) -> Fault {
        let mut pauses = self.pauses.subscribe();
        let mut left = self.limit;
        loop {
            let _ = pauses.wait_for(|pauses| *pauses == 0).await;
            let started = crate::clock::now();
            let paused = async { pauses.wait_for(|pauses| *pauses > 0).await.map(drop) };
            if crate::clock::timeout(left, paused).await.is_err() {
                return self.timeout.get_or_init(|| self.explain_timeout()).clone();
            }
            left = left.saturating_sub(crate::clock::now() - started);
        }
    }

    fn explain_timeout(&self) -> Fault {
        let step = *self.step.lock().expect("no holder panics");
        let message = format!("timed out after {:?} {step}", self.limit);
        let fault = Fault::new(FaultCode::ConnectTimeout, message);
        let words = self.notices.text();
        match self.last_failure.lock().expect("no holder panics").take() {
            Some(last_failure) if words.is_empty() || is_drop_notice(&words) => {
                Fault { hint: last_failure.hint, ..fault.quoting(&last_failure.message) }
            }
            None if words.is_empty() => fault.hint(
                "check that the host is up and on your network, or raise `--connect-timeout`",
            ),
            _ => fault.hint(ConnectNotices::TIMEOUT_HINT),
        }
        .quoting(&words)
    }
}
