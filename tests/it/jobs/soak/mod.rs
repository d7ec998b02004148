//! Injects faults at random points of starting, waiting and collecting. It then checks, at the model and
//! on the hosts, that no prompt was sent twice, no result was lost and no status was false.
//!
//! `SOAK_FAULTS` sets the number of faults and `SOAK_SEED` the seed. `make soak` runs it at length.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde_json::Value;
use testbed::{
    FleetBuilder, InstalledToybox, IsolatedHost, RunningCommand, Signal, TestFleet, TestHost,
    TransportKind, eventually,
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
}

use InjectedFault::*;

const FAULTS: [InjectedFault; 11] = [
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
];

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

struct SoakRun {
    fleet: TestFleet,
    /// One for each host.
    machines: Vec<IsolatedHost>,
    laptop: IsolatedHost,
    random: fastrand::Rng,
    /// How long a round takes without faults. Faults are spread over this time.
    round_time: Duration,
    /// How many faults of each kind hit a live target, in each step.
    injected: BTreeMap<(&'static str, InjectedFault), usize>,
    endings: BTreeMap<String, usize>,
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

#[test]
fn no_fault_breaks_a_promise() {
    let fleet =
        FleetBuilder::new(TransportKind::Ssh, InstalledToybox::Builtin).hosts(3).relays().start();
    fleet.configure("[hosts.host3]\ntoybox = 'none'");
    let machines = fleet.hosts.iter().map(IsolatedHost::of).collect();
    let laptop = IsolatedHost::of(&fleet.controller);
    let began = Instant::now();
    turn(&fleet, "stream: 5 20", &[]).ok();
    let random = fastrand::Rng::with_seed(setting("SOAK_SEED", 1));
    let mut soak = SoakRun {
        fleet,
        machines,
        laptop,
        random,
        round_time: began.elapsed(),
        injected: BTreeMap::new(),
        endings: BTreeMap::new(),
    };

    let mut round = 0;
    while soak.injected.values().sum::<usize>() < setting("SOAK_FAULTS", 20) as usize || round < 3 {
        round += 1;
        if round % 3 == 0 { soak.queue(round) } else { soak.job(round) }
    }
    println!("{round} rounds");
    for ((step, fault), count) in &soak.injected {
        println!("{fault:?} during {step}: {count}");
    }
    println!("endings: {:#?}", soak.endings);
}

impl SoakRun {
    fn job(&mut self, round: usize) {
        let id = format!("round-{round}");
        let prompt = format!("stream: 5 20\nsay: round {round}");
        let mut start = vec!["turn", "run", &prompt, "--request-id", &id];
        start.extend(if self.random.bool() { &["--wait"][..] } else { &["-H", "host[1-2]"] });
        let mut seen = self.run_with_faults("start", &start);
        seen.extend(self.run_with_faults("wait", &["job", "wait", &id]));
        // After any trouble, a user runs the same command again.
        seen.extend(self.run_with_faults("start", &start));
        seen.extend(self.run_with_faults("wait", &["job", "wait", &id]));
        self.fleet.run(&start);

        self.fleet.wait_until_idle();
        let last = self.fleet.run(["job", "wait", &id, "--json"]);
        for entry in last.results() {
            let host = self.fleet.host(entry["host"].as_str().unwrap());
            self.check_promises(host, &prompt, &entry, &seen);
            let ending = format!("{} {}", entry["status"], entry["error"]["code"]);
            *self.endings.entry(ending).or_default() += 1;
        }
        self.fleet.wait_until_idle();
    }

    fn queue(&mut self, round: usize) {
        let id = format!("round-{round}");
        let prompt = format!("stream: 5 20\nsay: round {round}");
        let create = ["-H", "host[1-2]", "deferred", "create", &prompt, "--id", &id];
        let collect = ["-H", "host[1-2]", "deferred", "collect"];
        self.run_with_faults("start", &create);
        self.fleet.run(create).ok();
        let mut seen = self.run_with_faults("collect", &collect);
        let read = ["-H", "host[1-2]", "deferred", "read", &id, "--json"];
        let has_ended = |status: &String| status == "completed" || status == "failed";
        eventually("the intents have ended", || {
            each(&self.fleet.run(read), "/result/intent/status").iter().all(has_ended)
        });
        seen.extend(self.run_with_faults("collect", &collect));
        seen.extend(self.run_with_faults("collect", &collect));
        self.fleet.wait_until_idle();
        seen.extend(self.fleet.run([&collect[..], &["--json"]].concat()).ok().results());

        for last in self.fleet.run(read).ok().results() {
            let host = last["host"].as_str().unwrap();
            let status = &last["result"]["intent"]["status"];
            let sent =
                self.fleet.model.prompts(host).iter().filter(|sent| **sent == prompt).count();
            assert!(
                sent == 1 || (sent == 0 && status == "failed"),
                "{id} was sent {sent} times: {last}"
            );
            let collected = seen
                .iter()
                .filter(|entry| entry["host"] == host)
                .filter_map(|entry| entry["result"]["intents"].as_array());
            let copies: Vec<_> =
                collected.flatten().filter(|run| run["intent"]["id"] == id).collect();
            assert!(!copies.is_empty(), "{id} of {host} was never collected: {seen:#?}");
            assert!(
                copies.iter().all(|run| run["intent"]["status"] == *status),
                "a status was false: {copies:#?}"
            );
            *self.endings.entry(format!("intent {status}")).or_default() += 1;
        }
    }

    fn check_promises(&self, host: &TestHost, prompt: &str, last: &Value, seen: &[Value]) {
        let context = format!("{prompt:?} ended as {last}, after {seen:#?}");
        let sent =
            self.fleet.model.prompts(&host.name).iter().filter(|sent| *sent == prompt).count();
        assert!(sent <= 1, "a prompt was sent twice: {context}");
        let answer = prompt.rsplit("say: ").next().unwrap();
        match last["status"].as_str().unwrap() {
            "ok" => assert!(sent == 1 && last["result"]["finalMessage"] == answer, "{context}"),
            "failed" => {}
            _ => panic!("with the host in reach and idle, it must have ended: {context}"),
        }
        let recorded = format!(
            "cat .local/state/codex-fleet/runners/*/result.json 2>/dev/null | grep '\"status\":\"ok\"' | grep -c '\"{answer}\"' || true"
        );
        assert!(
            host.sh(&recorded) == "0" || last["status"] == "ok",
            "a recorded result was lost: {context}"
        );
        for earlier in seen.iter().filter(|entry| entry["host"] == host.name && !is_unsent(entry)) {
            let has_ended = earlier["status"] == "ok" || earlier["status"] == "failed";
            assert!(
                !has_ended || earlier["status"] == last["status"],
                "a status was false: {context}"
            );
        }
    }

    /// Runs a command and injects faults while it runs. Returns the entries that it printed.
    fn run_with_faults(&mut self, step: &'static str, args: &[&str]) -> Vec<Value> {
        let turns_before = self.fleet.model.turns();
        let limit = CONNECT_TIMEOUT.as_secs().to_string();
        let mut running =
            self.fleet.spawn([args, &["--jsonl", "--connect-timeout", &limit]].concat());
        for _ in 0..2 {
            // This sleep chooses the random point of the fault.
            std::thread::sleep(self.round_time.mul_f64(self.random.f64().powi(2) / 2.0));
            for _ in 0..3 {
                let fault = FAULTS[self.random.usize(..FAULTS.len())];
                let host = self.random.usize(..self.fleet.hosts.len());
                if self.inject(fault, host, &running) {
                    *self.injected.entry((step, fault)).or_default() += 1;
                    break;
                }
            }
        }
        let run = running.finish();
        assert!(!run.stderr.contains("panicked"), "{run:?}");
        let events = run.stdout.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let entries: Vec<_> = events.filter(|event| event["type"] == "result").collect();
        // The deferred queue starts turns by itself, so they cannot be blamed on this command.
        let turns = if args.contains(&"deferred") {
            turns_before.clone()
        } else {
            self.fleet.model.turns()
        };
        let new_turns = &turns[turns_before.len()..];
        for entry in entries.iter().filter(|entry| is_unsent(entry)) {
            assert!(
                new_turns.iter().all(|turn| entry["host"] != turn.host),
                "it had started: {entry}"
            );
        }
        entries
    }

    fn inject(&mut self, fault: InjectedFault, host: usize, controller: &RunningCommand) -> bool {
        let machine = &mut self.machines[host];
        let host = &self.fleet.hosts[host];
        let link = self.fleet.link(&host.name);
        let is_running =
            self.fleet.controller.processes().iter().any(|process| process.pid == controller.pid());
        let kill = |words: &str| {
            let victims: Vec<_> = host
                .processes()
                .into_iter()
                .filter(|process| process.command.contains(words))
                .collect();
            victims.iter().for_each(|victim| victim.signal(Signal::KILL));
            !victims.is_empty()
        };
        match fault {
            KillToybox => return kill("toybox serve") | kill("toybox wait"),
            KillRunner => return kill("toybox run"),
            KillCodex => return kill("app-server"),
            Reboot => return machine.reboot(),
            Rename | FillHostDisk if host.processes().is_empty() => return false,
            Rename => {
                if self.random.bool() {
                    machine.reboot();
                }
                machine.rename(&format!("renamed-{}", self.random.u32(..)));
            }
            FillHostDisk => fill_for_a_while(machine, self.round_time.mul_f64(self.random.f64())),
            _ if !is_running => return false,
            FillControllerDisk => {
                fill_for_a_while(&mut self.laptop, self.round_time.mul_f64(self.random.f64()))
            }
            StopController => {
                controller.signal(Signal::STOP);
                // A third of the stops are longer than the limit on connecting.
                std::thread::sleep(CONNECT_TIMEOUT.mul_f64(1.5 * self.random.f64()));
                controller.signal(Signal::CONT);
            }
            KillController => controller.signal(Signal::KILL),
            CutLink => link.cut(),
            FreezeLink => {
                link.freeze();
                std::thread::sleep(self.round_time.mul_f64(self.random.f64()));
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

/// Whether an entry says that its prompt was not sent, so that a repeat may send it.
fn is_unsent(entry: &Value) -> bool {
    let could_not_be_recorded = entry["error"]["code"] == "storage" && entry["result"].is_null();
    entry["status"] == "unreachable"
        || entry["status"] == "skipped"
        || entry["result"]["unsent"] == true
        || could_not_be_recorded
}

fn fill_for_a_while(machine: &mut IsolatedHost, time: Duration) {
    machine.fill_disk();
    std::thread::sleep(time);
    machine.free_disk();
}
