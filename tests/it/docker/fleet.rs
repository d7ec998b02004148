//! Starts the containers of docker/compose.yaml for one test, and runs commands in them.

use std::process::Command;

use serde_json::Value;
use testbed::{FinishedCommand, RunningCommand, eventually};

use super::{docker, docker_stdout, unique_name};

pub const DEVBOXES: [&str; 4] = ["devbox1", "devbox2", "devbox3", "devbox4"];

/// Dropping it removes its containers, networks and volumes.
pub struct ComposeFleet {
    project: String,
}

impl ComposeFleet {
    /// `devbox1` and `devbox2` have the built-in toybox, and the other two only Codex.
    pub fn up() -> Self {
        let fleet = Self { project: unique_name() };
        FinishedCommand::of(fleet.compose().args(["up", "-d"])).ok();
        fleet.wait_until_reachable();
        eventually("the model listens", || {
            FinishedCommand::of(&mut fleet.model("turns")).code == Some(0)
        });
        fleet.run("devbox[1-2]", &["install"]).ok();
        fleet
    }

    /// Runs `codex-fleet --json` on the laptop.
    #[track_caller]
    pub fn run(&self, hosts: &str, args: &[&str]) -> FinishedCommand {
        FinishedCommand::of(self.exec("laptop", &["codex-fleet", "--json", "-H", hosts]).args(args))
    }

    /// Starts `codex-fleet --jsonl` on the laptop, with a waited turn on every devbox, and returns
    /// when all four are held at the model's gate.
    pub fn hold_turns(&self, gate: &str) -> RunningCommand {
        let args =
            ["codex-fleet", "-n", "--jsonl", "-H", "all", "turn", "run", "--wait", &held(gate)];
        let running = RunningCommand::start(&mut self.exec("laptop", &args));
        self.wait_at(gate, DEVBOXES.len());
        running
    }

    pub fn wait_at(&self, gate: &str, count: usize) {
        FinishedCommand::of(&mut self.model(&format!("gates/{gate}/{count}"))).ok();
    }

    pub fn release(&self, gate: &str) {
        FinishedCommand::of(self.model(&format!("gates/{gate}")).args(["-X", "POST"])).ok();
    }

    /// The sorted names of the hosts that sent this prompt to the model, once for each sending.
    pub fn prompted(&self, prompt: &str) -> Vec<String> {
        let turns = FinishedCommand::of(&mut self.model("turns")).ok().json();
        let turns = turns.as_array().unwrap().iter().filter(|turn| turn["prompt"] == prompt);
        let mut hosts: Vec<String> =
            turns.map(|turn| turn["host"].as_str().unwrap().into()).collect();
        hosts.sort();
        hosts
    }

    /// Disconnects a devbox from the bastion without notifying either. It can still reach the
    /// model.
    pub fn partition(&self, devbox: &str) {
        docker_stdout(["network", "disconnect", &self.network("private"), &self.container(devbox)]);
    }

    pub fn heal(&self, devbox: &str) {
        let network = self.network("private");
        let container = self.container(devbox);
        docker_stdout(["network", "connect", "--alias", devbox, &network, &container]);
    }

    /// Simulates a power cut: no process is warned, and the disk is kept.
    pub fn stop(&self, services: &[&str]) {
        self.each("kill", services);
        self.each("wait", services);
    }

    pub fn start(&self, services: &[&str]) {
        self.each("start", services);
    }

    pub fn wait_until_reachable(&self) {
        eventually("every devbox answers", || {
            let run = self.run("all", &["exec", "--", "true"]);
            if run.code != Some(0) {
                eprintln!("{run:?}");
            }
            run.code == Some(0)
        });
    }

    pub fn exec(&self, service: &str, args: &[&str]) -> Command {
        // A host that loses power may leave a kept link silent, which would make its status a race.
        let mut command = docker(["exec", "-e", "CODEX_FLEET_PERSIST=0", &self.container(service)]);
        command.args(args);
        command
    }

    pub fn container(&self, service: &str) -> String {
        let labels = [("project", self.project.as_str()), ("service", service)]
            .map(|(key, value)| format!("--filter=label=com.docker.compose.{key}={value}"));
        docker_stdout(["ps", "--all", "--quiet", &labels[0], &labels[1]]).trim().to_owned()
    }

    pub fn network(&self, name: &str) -> String {
        format!("{}_{name}", self.project)
    }

    fn each(&self, action: &str, services: &[&str]) {
        FinishedCommand::of(
            docker([action]).args(services.iter().map(|service| self.container(service))),
        )
        .ok();
    }

    fn model(&self, path: &str) -> Command {
        self.exec("model", &["curl", "-fsS", &format!("http://127.0.0.1:8080/{path}")])
    }

    fn compose(&self) -> Command {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/docker/compose.sh"));
        command.env("COMPOSE_PROJECT_NAME", &self.project);
        command.env("PROGRAMS", testbed::testbed().ancestors().nth(2).unwrap());
        command
    }
}

impl Drop for ComposeFleet {
    fn drop(&mut self) {
        if std::thread::panicking()
            && let Ok(logs) = self.compose().args(["logs", "--no-color", "--tail=10"]).output()
        {
            eprintln!("{}", String::from_utf8_lossy(&logs.stdout));
        }
        let _ = self.compose().args(["down", "--volumes", "--timeout", "0"]).output();
    }
}

/// A prompt that waits at a gate, then answers with the host's name.
pub fn held(gate: &str) -> String {
    format!("gate: {gate}\nsay: {{host}}")
}

/// Each entry of `--json` or `--jsonl`, by host: its status, then its error code or its answer.
pub fn endings(run: &FinishedCommand) -> Vec<String> {
    let mut entries = match serde_json::from_str::<Value>(&run.stdout) {
        Ok(_) => run.results(),
        Err(_) => run.jsonl().into_iter().filter(|event| event["type"] == "result").collect(),
    };
    entries.sort_by_key(|entry| entry["host"].to_string());
    let ending = |entry: &Value| {
        let words = [&entry["status"], &entry["error"]["code"]];
        let answer = Some(&entry["result"]["finalMessage"]).filter(|_| entry["status"] == "ok");
        words.into_iter().chain(answer).filter_map(Value::as_str).collect::<Vec<_>>().join(" ")
    };
    entries.iter().map(ending).collect()
}
