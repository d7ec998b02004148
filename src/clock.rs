//! Time limits that count only the time in which this process runs.
//!
//! While a process is stopped, as by Ctrl-Z, the work that it waits for may well end. If that time
//! counted, every limit would expire when the process continues, before it had read the results.

use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

/// How often a background thread reads the clock.
const TICK: Duration = Duration::from_millis(200);

/// A longer gap between two readings means that the process did not run in between.
const MAX_RUNNING_GAP: Duration = Duration::from_millis(600);

/// The time limit passed before the work ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimeLimitPassed;

struct RunningClock {
    last_reading: Instant,
    stopped_for: Duration,
}

/// `None` if the system refused to start the thread. Then all time counts.
static CLOCK: LazyLock<Option<Mutex<RunningClock>>> = LazyLock::new(|| {
    let tick = || {
        loop {
            std::thread::sleep(TICK);
            now();
        }
    };
    std::thread::Builder::new().name("clock".to_owned()).spawn(tick).ok()?;
    Some(Mutex::new(RunningClock { last_reading: Instant::now(), stopped_for: Duration::ZERO }))
});

impl RunningClock {
    fn read(&mut self, real: Instant) -> Instant {
        let gap = real - std::mem::replace(&mut self.last_reading, real);
        if gap > MAX_RUNNING_GAP {
            self.stopped_for += gap;
        }
        real - self.stopped_for
    }
}

/// The time on a clock that stands still while this process is stopped. Compare it only with other
/// results of this function.
pub fn now() -> Instant {
    match &*CLOCK {
        Some(clock) => clock.lock().expect("no holder panics").read(Instant::now()),
        None => Instant::now(),
    }
}

/// Ends when this process has run for `duration`.
pub async fn sleep(duration: Duration) {
    let start = now();
    while let Some(left) = duration.checked_sub(now() - start).filter(|left| !left.is_zero()) {
        tokio::time::sleep(left).await;
    }
}

/// Runs `work` until it ends or this process has run for `limit`.
pub fn timeout<T>(
    limit: Duration,
    work: impl Future<Output = T>,
) -> impl Future<Output = Result<T, TimeLimitPassed>> {
    // An `async fn` would hold the work twice, and nested limits would then overflow the stack.
    let work = Box::pin(work);
    async move {
        tokio::select! {
            biased;
            output = work => Ok(output),
            () = sleep(limit) => Err(TimeLimitPassed),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_clock_stands_still_in_a_long_gap_between_readings() {
        let start = Instant::now();
        let mut clock = RunningClock { last_reading: start, stopped_for: Duration::ZERO };
        for (real_ms, running_ms) in [(200, 200), (700, 700), (60_000, 700), (60_200, 900)] {
            let reading = clock.read(start + Duration::from_millis(real_ms));
            assert_eq!(reading - start, Duration::from_millis(running_ms));
        }
    }

    #[tokio::test]
    async fn only_work_that_has_not_ended_times_out() {
        assert_eq!(timeout(Duration::ZERO, async { 7 }).await, Ok(7));
        assert_eq!(timeout(Duration::MAX, tokio::task::yield_now()).await, Ok(()));
        let endless = std::future::pending::<()>();
        assert_eq!(timeout(Duration::from_millis(1), endless).await, Err(TimeLimitPassed));
    }
}
