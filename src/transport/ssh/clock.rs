//! The time limit on connecting. It counts the host's time, and not time spent in our own queues or
//! waiting for a person.

use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use crate::protocol::{Code, Fault};

pub struct Clock {
    /// Zero for none.
    pub limit: Duration,
    pauses: watch::Sender<usize>,
    doing: Mutex<&'static str>,
}

impl Clock {
    pub fn new(limit: Duration) -> Self {
        Self { limit, pauses: watch::Sender::new(0), doing: Mutex::new("connecting") }
    }

    /// Names the step that a timeout would interrupt.
    pub fn doing(&self, step: &'static str) {
        *self.doing.lock().expect("no holder panics") = step;
    }

    /// Stops the clock while `work` runs.
    pub async fn paused<T>(&self, work: impl Future<Output = T>) -> T {
        struct Resume<'a>(&'a watch::Sender<usize>);
        impl Drop for Resume<'_> {
            fn drop(&mut self) {
                self.0.send_modify(|pauses| *pauses -= 1);
            }
        }
        self.pauses.send_modify(|pauses| *pauses += 1);
        let _resume = Resume(&self.pauses);
        work.await
    }

    pub async fn run<T, E: From<Fault>>(
        &self,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        tokio::select! {
            biased;
            done = work => done,
            () = self.expired(), if !self.limit.is_zero() => {
                let step = *self.doing.lock().expect("no holder panics");
                Err(Fault::new(Code::ConnectTimeout, format!("timed out after {:?} {step}", self.limit))
                    .hint("check that the host is up and on your network, or raise `--connect-timeout`")
                    .into())
            }
        }
    }

    async fn expired(&self) {
        let (mut pauses, mut left) = (self.pauses.subscribe(), self.limit);
        loop {
            let _ = pauses.wait_for(|pauses| *pauses == 0).await;
            let started = Instant::now();
            if tokio::time::timeout(left, pauses.wait_for(|pauses| *pauses > 0)).await.is_err() {
                return;
            }
            left = left.saturating_sub(started.elapsed());
        }
    }
}
