//! Injects faults at random points of starting, waiting and collecting. It then checks, at the model and
//! on the hosts, that no step was done twice, no result was lost and no status was false.
//!
//! `SOAK_FAULTS` sets the number of faults and `SOAK_SEED` the seed. `make soak` runs it at length.
//! By default there is one round of each kind.

mod faults;

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use serde_json::{Value, json};
use testbed::eventually;

use self::faults::{FaultyFleet, entries};
use crate::common::*;

const WITH_RUNNERS: [&str; 2] = ["-H", "host[1-2]"];

/// The key under which the moves of tasks are counted among the endings.
const MOVES: &str = "list: moves";

struct SoakRun {
    faulty: FaultyFleet,
    /// Names the round's job, intent or schedule, and is its answer.
    name: String,
    endings: BTreeMap<String, usize>,
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

#[test]
fn no_fault_breaks_a_promise() {
    let wanted = setting("SOAK_FAULTS", 0) as usize;
    // Starting Codex is most of a round's CPU, so a long run gives each turn more faults.
    let faulty = FaultyFleet::start(setting("SOAK_SEED", 1), if wanted > 0 { 4 } else { 1 });
    let mut soak = SoakRun { faulty, name: String::new(), endings: BTreeMap::new() };
    let kinds = [SoakRun::job, SoakRun::repair, SoakRun::list, SoakRun::intent, SoakRun::schedule];
    let mut round = 0;
    while soak.faulty.fault_count() < wanted || round < kinds.len() {
        soak.name = format!("round-{round}");
        kinds[round % kinds.len()](&mut soak);
        soak.faulty.fleet.wait_until_idle();
        round += 1;
    }
    println!("{round} rounds, {} faults", soak.faulty.fault_count());
    soak.faulty.print_faults();
    println!("endings: {:#?}", soak.endings);
    assert!(wanted < 500 || soak.endings[MOVES] > 0, "no task has moved");
}

impl SoakRun {
    fn job(&mut self) {
        let prompt = format!("stream: 5 20\nsay: {}", self.name);
        for last in self.repeat_request("job", 1, &[&prompt]) {
            let is_answered = last["result"]["finalMessage"] == self.name;
            assert!(is_answered || last["status"] != "ok", "{last}");
        }
    }

    /// The prompt meets a limit, the agent goes on after it, and `--verify` fails until a repair.
    fn repair(&mut self) {
        let name = self.name.clone();
        let prompt = format!("write: a {name}\nfail: plan=1000");
        let verify = format!(
            "echo >>checks; test -f b || {{ printf 'write: b x\\nsay: {name}\\n'; false; }}"
        );
        let options = ["--verify", &verify, "--repair", "2", "--on-limit", "wait"];
        for last in self.repeat_request("repair", 3, &[&[&*prompt][..], &options, &WRITE].concat())
        {
            let host = self.faulty.fleet.host(last["host"].as_str().unwrap());
            let checks = host.sh("cd repo; cat checks 2>/dev/null | wc -l; rm -f a b checks");
            assert!(["0", "1", "2"].contains(&&*checks), "--verify ran {checks} times: {last}");
            if last["status"] == "ok" {
                let rounds = last["result"]["rounds"].as_array().unwrap();
                let kinds: Vec<_> = rounds.iter().map(|round| &round["kind"]).collect();
                assert_eq!(json!(kinds), json!(["prompt", "resume", "repair"]), "{last}");
            } else if last["error"]["code"] == "verify_failed" {
                let cause = format!("repair: verify_failed, with {}", last["result"]["warnings"]);
                *self.endings.entry(cause).or_default() += 1;
            }
        }
    }

    /// Starts a job with a request id, and repeats the command as a user would after any trouble. Each
    /// host's task has `steps` prompts. Returns how the tasks ended.
    fn repeat_request(&mut self, kind: &'static str, steps: usize, options: &[&str]) -> Vec<Value> {
        let id = self.name.clone();
        let mut start = [&["turn", "run", "--request-id", &id], options].concat();
        start.extend(if self.faulty.random.bool() { &["--wait"][..] } else { &WITH_RUNNERS });
        let wait = ["job", "wait", &id];
        let turns_before = self.faulty.fleet.model.turns().len();
        let mut seen = Vec::new();
        for (args, turns) in [(&start[..], steps), (&wait, 1), (&start, 1)] {
            let earlier_turns = self.faulty.fleet.model.turns().len();
            let printed = self.faulty.run(kind, turns, args);
            let sent = self.faulty.fleet.model.turns().split_off(earlier_turns);
            for entry in printed.iter().filter(|entry| is_unsent(entry)) {
                let has_started =
                    sent.iter().any(|turn| entry["host"] == turn.host && turn.prompt == options[0]);
                assert!(!has_started, "it had started: {entry}");
            }
            seen.extend(printed);
        }
        let fleet = &self.faulty.fleet;
        fleet.run(&start);
        fleet.wait_until_idle();
        let ended = fleet.run([&wait[..], &["--json"]].concat()).results();
        let turns = fleet.model.turns().split_off(turns_before);
        for last in &ended {
            let sent = turns.iter().filter(|turn| last["host"] == turn.host);
            let sent: Vec<_> = sent.map(|turn| &turn.prompt).collect();
            let distinct = sent.iter().collect::<HashSet<_>>().len();
            assert_eq!(distinct, sent.len(), "a step was sent twice: {sent:#?}, {last}");
            assert!(sent.len() == steps || last["status"] != "ok", "{sent:#?}, {last}");
            let earlier = seen.iter().filter(|entry| entry["host"] == last["host"]);
            self.check_ending(kind, &id, last, earlier);
        }
        ended
    }

    /// A list on a slow host and a fast one, with two followers. Unless the first command waits, the
    /// slow host finishes nothing until the followers have had their faults.
    fn list(&mut self) {
        let name = self.name.clone();
        let waits = self.faulty.random.u8(..4) == 0;
        let delay = match waits {
            true => format!("sleep: {}", 3 * self.faulty.turn_time.as_millis()),
            false => format!("gate: {name}"),
        };
        let prompts: Vec<_> = (1..=5).map(|task| format!("{name}-task-{task}")).collect();
        for prompt in &prompts {
            self.faulty.fleet.model.script(prompt, &format!("@host1 {delay}\nsay: {prompt}"));
        }
        self.faulty.fleet.controller.write("tasks", prompts.join("\n"));
        let title = format!("list {name}.");
        let mut start = vec!["turn", "run", "--tasks", "tasks", "--title", &title];
        start.extend(WITH_RUNNERS.into_iter().chain(waits.then_some("--wait")));
        let mut seen = self.faulty.run("list", 0, &start);
        let listed = self.faulty.fleet.run(["job", "list", "--json", "--search", &title]).json();
        // The command may have died before it journaled the job.
        let Some(id) = listed["jobs"][0]["id"].as_str() else { return };
        let wait = ["job", "wait", id];
        let followers = [self.faulty.spawn(&wait), self.faulty.spawn(&wait)];
        // A turn moves once it has been seen queued for a second, so this aims the faults at the moves.
        std::thread::sleep(Duration::from_millis(800));
        self.faulty.disturb("list", 4, &followers[0]);
        self.faulty.fleet.model.release(&name);
        seen.extend(followers.into_iter().flat_map(entries));

        let fleet = &self.faulty.fleet;
        fleet.run(wait);
        fleet.run(["job", "retry", id]);
        let ended = fleet.run(["job", "wait", id, "--json"]).results();
        let history = fleet.run(["job", "show", id, "--history", "--json"]);
        let moves = each(&history, "/result/movedTo").into_iter().filter(|to| !to.is_empty());
        *self.endings.entry(MOVES.to_owned()).or_default() += moves.count();
        assert_eq!(ended.len(), prompts.len(), "{history:?}");
        for (last, prompt) in ended.iter().zip(&prompts) {
            let sent = self.faulty.fleet.model.count(prompt);
            assert!(sent <= 1, "{prompt} was sent twice: {history:?}");
            let is_answered = sent == 1 && last["result"]["finalMessage"] == **prompt;
            assert!(is_answered || last["status"] != "ok", "{history:?}");
            let earlier = seen.iter().filter(|entry| entry["task"] == last["task"]);
            self.check_ending("list", prompt, last, earlier);
        }
        self.faulty.fleet.wait_until_idle();
        self.faulty.fleet.run(["job", "prune", id]).ok();
    }

    fn intent(&mut self) {
        let id = self.name.clone();
        let prompt = format!("stream: 5 20\nsay: {id}");
        let create = [&WITH_RUNNERS[..], &["deferred", "create", &prompt, "--id", &id]].concat();
        self.faulty.run("intent", 1, &create);
        self.faulty.fleet.run(create).ok();
        self.collect("intent", &prompt, Vec::new());
    }

    fn schedule(&mut self) {
        let name = self.name.clone();
        let prompt = format!("stream: 5 20\nsay: {name}");
        let add = ["schedule", "add", &name, &prompt, "--every", "2s", "--sandbox", "read-only"];
        let add = [&WITH_RUNNERS[..], &add].concat();
        self.faulty.run("schedule", 1, &add);
        self.faulty.fleet.run(add).ok();
        let seen = self.faulty.run("schedule", 2, &queue_command("collect"));
        eventually("each host has had a run", || self.runs().iter().all(|runs| !runs.is_empty()));
        self.faulty.fleet.run([&WITH_RUNNERS[..], &["schedule", "remove", &name]].concat()).ok();
        self.collect("schedule", &prompt, seen);
    }

    /// The intents of this round, for each host with runners.
    fn runs(&self) -> Vec<Vec<Value>> {
        let listed = self.faulty.fleet.run([&queue_command("list")[..], &["--json"]].concat()).ok();
        let is_ours = |intent: &&Value| {
            let rest = intent["id"].as_str().unwrap().strip_prefix(&self.name);
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
        };
        let runs = |entry: Value| {
            entry["result"]["intents"].as_array().unwrap().iter().filter(is_ours).cloned().collect()
        };
        listed.results().into_iter().map(runs).collect()
    }

    /// Collects the round's runs. `seen` has the entries of earlier collects.
    fn collect(&mut self, kind: &'static str, prompt: &str, mut seen: Vec<Value>) {
        let collect = queue_command("collect");
        seen.extend(self.faulty.run(kind, 1, &collect));
        let mut runs = Vec::new();
        eventually("the runs have ended", || {
            runs = self.runs();
            runs.iter()
                .flatten()
                .all(|run| run["status"] != "pending" && run["status"] != "running")
        });
        seen.extend(self.faulty.run(kind, 0, &collect));
        let fleet = &self.faulty.fleet;
        fleet.wait_until_idle();
        seen.extend(fleet.run([&collect[..], &["--json"]].concat()).ok().results());

        for (host, runs) in ["host1", "host2"].into_iter().zip(runs) {
            let sent = fleet.model.prompts(host).iter().filter(|sent| *sent == prompt).count();
            let completed = runs.iter().filter(|run| run["status"] == "completed").count();
            assert!((completed..=runs.len()).contains(&sent), "sent {sent} times: {runs:#?}");
            let times: HashSet<_> = runs.iter().map(|run| &run["runAt"]).collect();
            assert_eq!(times.len(), runs.len(), "one time had two runs: {runs:#?}");
            let entries = seen.iter().filter(|entry| entry["host"] == host);
            let collected = entries.filter_map(|entry| entry["result"]["intents"].as_array());
            let collected: Vec<_> = collected.flatten().map(|run| &run["intent"]).collect();
            for run in runs {
                let mut copies = collected.iter().filter(|copy| copy["id"] == run["id"]).peekable();
                assert!(copies.peek().is_some(), "{host} never gave {run}: {seen:#?}");
                assert!(copies.all(|copy| copy["status"] == run["status"]), "{run}: {seen:#?}");
                *self.endings.entry(format!("{kind}: {}", run["status"])).or_default() += 1;
            }
        }
    }

    /// Checks a task's last entry against the hosts' records and the entries that were printed earlier.
    fn check_ending<'a>(
        &mut self,
        kind: &str,
        answer: &str,
        last: &Value,
        earlier: impl Iterator<Item = &'a Value>,
    ) {
        let earlier: Vec<_> = earlier.collect();
        let context = format!("{answer} ended as {last}, after {earlier:#?}");
        let has_ended = |entry: &Value| entry["status"] == "ok" || entry["status"] == "failed";
        assert!(has_ended(last), "with the host in reach and idle, it must have ended: {context}");
        let is_ours = |host: &&testbed::TestHost| kind == "list" || last["host"] == host.name;
        let recorded = format!(
            "cat .local/state/codex-fleet/runners/*/result.json 2>/dev/null | grep '\"status\":\"ok\"' | grep -c '\"{answer}\"' || true"
        );
        let mut hosts = self.faulty.fleet.hosts.iter().filter(is_ours);
        assert!(
            last["status"] == "ok" || hosts.all(|host| host.sh(&recorded) == "0"),
            "a recorded result was lost: {context}"
        );
        for entry in earlier.into_iter().filter(|entry| has_ended(entry) && !is_unsent(entry)) {
            assert_eq!(entry["status"], last["status"], "a status was false: {context}");
        }
        let ending = format!("{kind}: {} {}", last["status"], last["error"]["code"]);
        *self.endings.entry(ending).or_default() += 1;
    }
}

fn queue_command(verb: &str) -> [&str; 4] {
    [WITH_RUNNERS[0], WITH_RUNNERS[1], "deferred", verb]
}

/// Whether an entry says that its prompt was not sent, so that a repeat may send it.
fn is_unsent(entry: &Value) -> bool {
    let could_not_be_recorded = entry["error"]["code"] == "storage" && entry["result"].is_null();
    entry["status"] == "unreachable"
        || entry["status"] == "skipped"
        || entry["result"]["unsent"] == true
        || could_not_be_recorded
}
