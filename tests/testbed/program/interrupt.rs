//! Catches SIGINT, SIGTERM and SIGHUP, so that the program can clean up before it exits.

use std::process::{Command, ExitCode};

use tokio::runtime::Runtime;
use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct StopSignals {
    runtime: Runtime,
    signals: [Signal; 3],
}

impl StopSignals {
    /// Catches the signals from here on. Call it before creating anything that needs cleaning up.
    pub fn catch() -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];
        let signals = runtime.block_on(async { kinds.map(|kind| signal(kind).unwrap()) });
        Self { runtime, signals }
    }

    pub fn wait(mut self) {
        self.runtime.block_on(any_signal(&mut self.signals));
    }

    /// Runs a command on our stdio until it exits. A signal kills it and gives status 130.
    pub fn run(&mut self, command: Command) -> ExitCode {
        let program = command.get_program().to_owned();
        let mut command = tokio::process::Command::from(command);
        self.runtime.block_on(async {
            tokio::select! {
                biased;
                () = any_signal(&mut self.signals) => 130,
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

async fn any_signal(signals: &mut [Signal]) {
    futures::future::select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
}
