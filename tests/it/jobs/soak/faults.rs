//! Runs commands on a fleet, and injects faults into it at random points.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde_json::Value;
use testbed::{
    FleetBuilder, InstalledToybox, IsolatedHost, RunningCommand, Signal, TestFleet, TransportKind,
};

use crate::common::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum InjectedFault {
    KillController,
    CutLink,
    FreezeLink,
    KillToybox,
    KillRunner,
    KillCodex,
    StopController,
    FillHostDisk,
    FillControllerDisk,
    Reboot,
    Rename,
    KillHelper,
    StopHelper,
}

use InjectedFault::*;

const FAULTS: [InjectedFault; 13] = [
    KillController,
    CutLink,
    FreezeLink,
    KillToybox,
    KillRunner,
    KillCodex,
    StopController,
    FillHostDisk,
    FillControllerDisk,
    Reboot,
    Rename,
    KillHelper,
    StopHelper,
];

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

pub struct FaultyFleet {
    pub fleet: TestFleet,
    pub random: fastrand::Rng,
    /// How long a turn takes without faults.
    pub turn_time: Duration,
    /// Multiplies the faults that each command gets.
    density: usize,
    /// One for each host.
    machines: Vec<IsolatedHost>,
    laptop: IsolatedHost,
    /// How many faults of each kind hit a live target, in each step.
    injected: BTreeMap<(&'static str, InjectedFault), usize>,
}

impl FaultyFleet {
    /// Two hosts with runners, and a third without.
    pub fn start(seed: u64, density: usize) -> Self {
        let fleet = FleetBuilder::new(TransportKind::Ssh, InstalledToybox::Builtin)
            .hosts(3)
            .relays()
            .warm()
            .start();
        fleet.configure("[defaults]\nslots = 1\n[hosts.host3]\ntoybox = 'none'");
        let machines = fleet.hosts.iter().map(IsolatedHost::of).collect();
        let laptop = IsolatedHost::of(&fleet.controller);
        let began = Instant::now();
        turn(&fleet, "stream: 5 20", &[]).ok();
        let random = fastrand::Rng::with_seed(seed);
        Self {
            fleet,
            random,
            turn_time: began.elapsed(),
            density,
            machines,
            laptop,
            injected: BTreeMap::new(),
        }
    }

    pub fn fault_count(&self) -> usize {
        self.injected.values().sum()
    }

    pub fn print_faults(&self) {
        for ((step, fault), count) in &self.injected {
            println!("{fault:?} during {step}: {count}");
        }
    }

    pub fn spawn(&self, args: &[&str]) -> RunningCommand {
        let limit = CONNECT_TIMEOUT.as_secs().to_string();
        self.fleet.spawn([args, &["--jsonl", "--connect-timeout", &limit]].concat())
    }

    /// Runs a command under [`Self::disturb`], and returns the entries that it printed.
    pub fn run(&mut self, step: &'static str, turns: usize, args: &[&str]) -> Vec<Value> {
        let running = self.spawn(args);
        self.disturb(step, turns, &running);
        entries(running)
    }

    /// Injects faults for about as long as `turns` turns take, also once the command has left its work
    /// to the hosts.
    pub fn disturb(&mut self, step: &'static str, turns: usize, running: &RunningCommand) {
        for number in 1..=self.density * (turns + self.random.usize(1..=2)) {
            // This sleep chooses the random point of the fault.
            let share = self.random.f64().powi(2) * turns.max(1) as f64 / 3.0;
            std::thread::sleep(self.turn_time.mul_f64(share / self.density as f64));
            // The further faults of a dense run leave the work alive, so that later steps are reached.
            let faults = FAULTS.into_iter().filter(|fault| {
                let is_fatal = matches!(
                    fault,
                    KillController | KillHelper | KillRunner | KillCodex | Reboot | Rename
                );
                !is_fatal || number.is_multiple_of(self.density)
            });
            let mut faults: Vec<_> = faults.collect();
            let mut hosts: Vec<_> = (0..self.fleet.hosts.len()).collect();
            self.random.shuffle(&mut faults);
            self.random.shuffle(&mut hosts);
            let hits = |fault: &InjectedFault| {
                hosts.iter().any(|host| self.inject(*fault, *host, running))
            };
            if let Some(fault) = faults.into_iter().find(hits) {
                *self.injected.entry((step, fault)).or_default() += 1;
            }
        }
    }

    fn inject(&mut self, fault: InjectedFault, host: usize, controller: &RunningCommand) -> bool {
        let machine = &mut self.machines[host];
        let host = &self.fleet.hosts[host];
        let link = self.fleet.link(&host.name);
        let is_running = || {
            self.fleet.controller.processes().iter().any(|process| process.pid == controller.pid())
        };
        let kill = |words: &str| {
            let victims: Vec<_> = host
                .processes()
                .into_iter()
                .filter(|process| process.command.contains(words))
                .collect();
            victims.iter().for_each(|victim| victim.signal(Signal::KILL));
            !victims.is_empty()
        };
        // One stop in eight is longer than the limit on connecting.
        let stop_time = CONNECT_TIMEOUT.mul_f64(1.5 * self.random.f64().powi(3));
        match fault {
            KillToybox => return kill("toybox serve") | kill("toybox wait"),
            KillRunner => return kill("toybox run"),
            KillCodex => return kill("app-server"),
            Reboot => return machine.reboot(),
            KillHelper | StopHelper => {
                let helpers = self.fleet.helpers();
                let signal_all = |signal| helpers.iter().for_each(|helper| helper.signal(signal));
                signal_all(if fault == KillHelper { Signal::KILL } else { Signal::STOP });
                if fault == StopHelper && !helpers.is_empty() {
                    std::thread::sleep(stop_time);
                    signal_all(Signal::CONT);
                }
                return !helpers.is_empty();
            }
            Rename | FillHostDisk if host.processes().is_empty() => return false,
            Rename => {
                if self.random.bool() {
                    machine.reboot();
                }
                machine.rename(&format!("renamed-{}", self.random.u32(..)));
            }
            FillHostDisk => fill_for_a_while(machine, self.turn_time.mul_f64(self.random.f64())),
            _ if !is_running() => return false,
            FillControllerDisk => {
                fill_for_a_while(&mut self.laptop, self.turn_time.mul_f64(self.random.f64()))
            }
            StopController => {
                controller.signal(Signal::STOP);
                std::thread::sleep(stop_time);
                controller.signal(Signal::CONT);
            }
            KillController => controller.signal(Signal::KILL),
            CutLink | FreezeLink if host.processes().is_empty() => return false,
            CutLink => link.cut(),
            FreezeLink => {
                link.freeze();
                std::thread::sleep(self.turn_time.mul_f64(self.random.f64()));
                // Half the time the link resumes, and half the time the delayed data is lost.
                if self.random.bool() {
                    link.cut();
                }
            }
        }
        link.restore();
        true
    }
}

/// Waits for a command that prints `--jsonl`, and returns its entries.
pub fn entries(mut running: RunningCommand) -> Vec<Value> {
    let run = running.finish();
    assert!(!run.stderr.contains("panicked") && !run.stdout.contains("panicked"), "{run:?}");
    let events = run.stdout.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    events.filter(|event| event["type"] == "result").collect()
}

fn fill_for_a_while(machine: &mut IsolatedHost, time: Duration) {
    machine.fill_disk();
    std::thread::sleep(time);
    machine.free_disk();
}
