//! The test fleet as a program: for the demo, for trying things by hand, and for benchmarks.

mod demo;
mod interrupt;
mod up;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use testbed::{Dialect, Model, bench, toys};

use crate::interrupt::StopSignals;

/// Hosts on loopback with real sshd and real Codex, and a scripted model
#[derive(Parser)]
#[command(name = "testbed")]
enum TestbedCommand {
    /// Run a preflight and a fan-out over a few hosts
    Demo,
    /// Bring up hosts and print their inventory; remove them at Ctrl-C
    Up(up::UpArgs),
    /// Measure codex-fleet beside its peers, and print the figures and goals in Markdown
    Bench(bench::BenchArgs),
    /// Serve the scripted model and print a config.toml for Codex, until Ctrl-C
    ///
    /// Codex calls /HOST/v1. GET /turns and /tokens give the record, POST /gates/NAME opens a
    /// gate, and GET /gates/NAME/COUNT waits until that many are held at it.
    Model {
        #[arg(default_value = "127.0.0.1:0")]
        address: SocketAddr,
        /// The host's name in the printed configuration
        #[arg(long, default_value = "host1")]
        host: String,
    },
    /// Play codex-toys, with its arguments after `--`
    CodexToys { dialect: Dialect, args: Vec<String> },
    /// Run Codex for a real codex-toys, with its arguments after `--`
    #[command(hide = true)]
    Steady { codex: PathBuf, args: Vec<String> },
    /// Play `codex app-server` for the benchmarks
    #[command(hide = true)]
    LightCodex { gate: PathBuf, args: Vec<String> },
}

fn main() -> ExitCode {
    let result = match TestbedCommand::parse() {
        TestbedCommand::Demo => return demo::run(),
        TestbedCommand::Up(up) => return up.run(),
        TestbedCommand::Bench(bench) => {
            let interrupt = StopSignals::catch();
            std::thread::spawn(move || {
                interrupt.wait();
                bench::interrupt();
            });
            return if bench.run() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
        }
        TestbedCommand::LightCodex { gate, .. } => {
            bench::fake_app_server(&gate).map_err(|error| error.to_string())
        }
        TestbedCommand::Model { address, host } => {
            let interrupt = StopSignals::catch();
            let model = Model::listen(address);
            print!("# http://{}\n{}", model.address, model.codex_config(&host));
            interrupt.wait();
            Ok(())
        }
        TestbedCommand::CodexToys { dialect, args } => toys::double(dialect, &args),
        TestbedCommand::Steady { codex, args } => toys::steady(&codex, &args),
    };
    result.inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| 0.into())
}
