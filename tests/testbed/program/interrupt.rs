//! Turns the signals that would end the program into a return, so that it can clean up.

use std::process::{Command, ExitCode};

use tokio::runtime::Runtime;
use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Interrupt {
    runtime: Runtime,
    signals: [Signal; 3],
}

impl Interrupt {
    /// Signals are kept from here on, so call it before making anything that needs cleaning up.
    pub fn catch() -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];
        let signals = runtime.block_on(async { kinds.map(|kind| signal(kind).unwrap()) });
        Self { runtime, signals }
    }

    pub fn wait(mut self) {
        self.runtime.block_on(any(&mut self.signals));
    }

    /// Runs a command on our stdio until it ends, or until a signal, which ends it.
    pub fn run(&mut self, command: Command) -> ExitCode {
        let program = command.get_program().to_owned();
        let mut command = tokio::process::Command::from(command);
        self.runtime.block_on(async {
            tokio::select! {
                biased;
                () = any(&mut self.signals) => 130,
                status = command.kill_on_drop(true).status() => match status {
                    Ok(status) => status.code().map_or(1, |code| code as u8),
                    Err(error) => {
                        eprintln!("error: cannot run {}: {error}", program.display());
                        127
                    }
                },
            }
            .into()
        })
    }
}

async fn any(signals: &mut [Signal]) {
    futures::future::select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
}
