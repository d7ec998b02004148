//! Runs an intent whose target is not a turn, in a detached process: `toybox attempt`. Its record
//! keeps it from running twice, takes a cancel, and holds the result until the queue has it.

use std::fs::File;
use std::time::Duration;

use super::store::TimerStore;
use crate::clock;
use crate::protocol::{Fault, FaultCode, Outcome, Status, TurnResult};
use crate::session::HostConnection;
use crate::text::format_duration;
use crate::toybox::ToyboxConfig;
use crate::toybox::tasks::run_target;
use crate::turn::{RecordWriter, kill_processes};

/// Runs the scheduled run `name`. The timer has handed over the `lock` of its record.
pub async fn run_attempt(config: ToyboxConfig, name: &str, lock: File) -> Result<(), Fault> {
    // This fails only if we already lead a process group, which is detached enough.
    let _ = rustix::process::setsid();
    let gone = || Fault::new(FaultCode::NotFound, format!("no run {name} is scheduled"));
    let scheduled =
        TimerStore::new(&config.home, config.workspace()).get(name)?.ok_or_else(gone)?;
    let config = ToyboxConfig { launch: scheduled.launch.clone(), ..config };
    let id = scheduled.attempt().into();
    let writer = RecordWriter::new(config.home.runners().get(&id)?, lock);
    let limit = match scheduled.limits.timeout_ms {
        0 => Duration::MAX,
        limit => Duration::from_millis(limit),
    };
    let timed_out = |_| {
        Fault::new(FaultCode::TimedOut, format!("stopped after {}", format_duration(limit))).into()
    };
    let Outcome { status, result, error } = tokio::select! {
        biased;
        () = writer.inbox().canceled() => Fault::new(FaultCode::Canceled, "canceled").into(),
        ending = clock::timeout(limit, run_target(&config, &scheduled.intent, &id)) => ending.unwrap_or_else(timed_out),
    };
    if matches!(status, Status::Canceled | Status::TimedOut) {
        let _ = kill_processes(&HostConnection::on_this_machine(config.launch), &id).await;
    }
    let result = Some(TurnResult { output: result, ..TurnResult::default() });
    writer.finish_when_there_is_room(Outcome { status, result, error }).await;
    Ok(())
}
