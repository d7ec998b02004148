//! `testbed up`: a fleet that lasts until Ctrl-C, or for one command.

use std::ffi::OsString;
use std::process::{Command, ExitCode};
use std::time::Duration;

use clap::ValueEnum;
use testbed::{Dialect, FleetBuilder, InstalledToybox, TestHost, TransportKind};

use crate::interrupt::StopSignals;

#[derive(clap::Args)]
pub struct UpArgs {
    /// How many hosts
    #[arg(default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=10_000))]
    hosts: u16,
    /// What they have beside Codex: none, builtin, or codex-toys 0.139, 0.140.13 or 0.140.15
    #[arg(long, default_value = "none", value_parser = toybox)]
    toybox: InstalledToybox,
    /// Reach them with a `connect` command, and start no sshd
    #[arg(long)]
    connect: bool,
    /// Put them this many milliseconds away
    #[arg(long, value_name = "MS", conflicts_with = "connect")]
    round_trip: Option<u64>,
    /// Run this with CODEX_FLEET_INVENTORY set and a journal of its own, then clean up
    #[arg(last = true)]
    command: Vec<OsString>,
}

impl UpArgs {
    pub fn run(self) -> ExitCode {
        let mut interrupt = StopSignals::catch();
        let transport = if self.connect { TransportKind::Connect } else { TransportKind::Ssh };
        let setup = FleetBuilder::new(transport, self.toybox).hosts(self.hosts.into());
        let fleet = if self.round_trip.is_some() { setup.relays() } else { setup }.start();
        if let Some(time) = self.round_trip {
            fleet.set_round_trip(Duration::from_millis(time));
        }
        if let InstalledToybox::Toys(_) = self.toybox {
            fleet.hosts.iter().for_each(TestHost::add_toys_scripts);
        }
        if let [program, args @ ..] = &self.command[..] {
            let mut command = Command::new(program);
            command.args(args).env("CODEX_FLEET_INVENTORY", &fleet.inventory);
            command.env("XDG_STATE_HOME", fleet.controller.home.join(".local/state"));
            return interrupt.run(command);
        }
        let inventory = fleet.inventory.display();
        let program = testbed::codex_fleet();
        print!("# {inventory}\n{}", std::fs::read_to_string(&fleet.inventory).unwrap());
        eprintln!(
            "\nThe hosts are up until Ctrl-C. Their model is scripted, at http://{}. Try:\n\n  \
             {} -i {inventory} turn run 'say: I am {{host}}' --wait",
            fleet.model.address,
            program.display(),
        );
        interrupt.wait();
        ExitCode::SUCCESS
    }
}

fn toybox(name: &str) -> Result<InstalledToybox, &'static str> {
    match name {
        "none" => Ok(InstalledToybox::None),
        "builtin" => Ok(InstalledToybox::Builtin),
        release => Dialect::from_str(release, false)
            .map(InstalledToybox::Toys)
            .or(Err("expected none, builtin, 0.139, 0.140.13 or 0.140.15")),
    }
}
