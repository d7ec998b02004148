//! Runs the `codex app-server` behind the double, and simulates codex-toys reading a turn too
//! early.

use std::collections::{HashMap, HashSet};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::value::{Reply, items, without_nulls};
use crate::host::TestHost;
use crate::process::MARKER;

/// What Codex answers when a turn is read before it has been written down. The turn goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Race {
    /// "rollout at … is empty". Releases after 0.139 read again, and so survive it.
    EmptyRollout,
    /// A thread without the turn: "thread/read did not return turn".
    MissingTurn,
    /// "list_turns is not supported yet".
    NoTurnList,
}

const RACE_FILE: &str = ".testbed-race";

impl TestHost {
    /// Makes codex-toys' first read of each turn fail in this way. `None` makes every read succeed.
    pub fn set_race(&self, race: Option<Race>) {
        self.write(RACE_FILE, json!(race).to_string());
    }
}

impl Race {
    fn chosen() -> Option<Self> {
        let file = Path::new(&std::env::var_os(MARKER)?).join(RACE_FILE);
        serde_json::from_slice(&std::fs::read(file).ok()?).unwrap()
    }

    fn answer(self, thread: &str) -> Reply {
        match self {
            Self::EmptyRollout => {
                let codex = PathBuf::from(std::env::var_os("CODEX_HOME").unwrap_or_default());
                let file = format!("{}/sessions/rollout-{thread}.jsonl", codex.display());
                Err(format!(
                    "failed to read thread: thread-store internal error: failed to read session \
                     metadata {file}: rollout at {file} is empty"
                ))
            }
            Self::MissingTurn => Ok(json!({"thread": {"id": thread, "turns": []}})),
            Self::NoTurnList => Err("list_turns is not supported yet".into()),
        }
    }
}

/// A message or exit that no call asked for. It is reported on another thread, even during a call.
pub(super) enum AppServerEvent {
    Message(Value),
    Exit(ExitStatus),
}

pub(super) struct AppServer {
    /// The limit for each call.
    pub timeout: Duration,
    command: Command,
    on_event: fn(AppServerEvent),
    process: Option<AppServerProcess>,
    last_id: u64,
    /// Each thread's last turn.
    started: HashMap<String, Value>,
    /// Threads that have not been read since that turn started.
    unread: HashSet<String>,
    ended: HashSet<Value>,
}

struct AppServerProcess {
    pid: Pid,
    stdin: ChildStdin,
    events: Receiver<ReaderEvent>,
}

enum ReaderEvent {
    Reply(Value),
    TurnEnded(Value),
    Exit(ExitStatus),
}

impl AppServer {
    /// The process starts with the first message, and restarts with the first message after its
    /// death.
    pub fn new(mut command: Command, timeout: Duration, on_event: fn(AppServerEvent)) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let (started, unread, ended) = Default::default();
        Self { timeout, command, on_event, process: None, last_id: 0, started, unread, ended }
    }

    pub fn send(&mut self, message: Value) -> Reply<()> {
        while self.next(Instant::now()).is_some() {}
        let process = match &mut self.process {
            Some(process) => process,
            dead => dead.insert(AppServerProcess::start(&mut self.command, self.on_event)?),
        };
        // If the process has just died, its exit status is the better error.
        let _ = process.stdin.write_all(format!("{message}\n").as_bytes());
        Ok(())
    }

    pub fn call(&mut self, method: &str, params: Value) -> Reply {
        self.last_id += 1;
        let thread = params["threadId"].as_str().unwrap_or_default().to_owned();
        self.send(without_nulls(json!({"id": self.last_id, "method": method, "params": params})))?;
        let deadline = Instant::now() + self.timeout;
        let mut reply = loop {
            match self.next(deadline) {
                Some(ReaderEvent::Reply(reply)) if reply["id"] == self.last_id => break reply,
                Some(ReaderEvent::Exit(status)) => {
                    let how =
                        status.code().map_or_else(|| signal(status), |code| Some(code.to_string()));
                    return Err(format!("codex app-server exited with {}", how.unwrap()));
                }
                Some(_) => {}
                None => return Err(format!("JSON-RPC request timed out: {method}")),
            }
        };
        if let Some(message) = reply["error"]["message"].as_str() {
            return Err(message.into());
        }
        if method == "turn/start" {
            self.started.insert(thread.clone(), reply["result"]["turn"]["id"].clone());
            self.unread.insert(thread);
        }
        Ok(reply["result"].take())
    }

    /// Reads a thread with its turns. The read comes too early only if the test has asked for that.
    pub fn read_thread(&mut self, thread: &str) -> Reply {
        if let Some(race) = self.unread.take(thread).and_then(|_| Race::chosen()) {
            return race.answer(thread);
        }
        let deadline = Instant::now() + Duration::from_secs(10);
        loop {
            let read = self.call("thread/read", json!({"threadId": thread, "includeTurns": true}));
            if !self.lags(thread, &read) || Instant::now() > deadline {
                return read;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// Returns false if the deadline passed before the turn or the app-server ended.
    pub fn wait_for_end(&mut self, turn: &Value, deadline: Instant) -> bool {
        while !self.ended.contains(turn) && self.process.is_some() {
            if self.next(deadline).is_none() {
                return false;
            }
        }
        true
    }

    pub fn wait_for_exit(&mut self) {
        while self.next(Instant::now() + Duration::from_hours(24)).is_some() {}
    }

    /// Ends the app-server's process group, by force after a second.
    pub fn close(&mut self) {
        for signal in [Signal::TERM, Signal::KILL] {
            let Some(process) = &self.process else { return };
            let _ = kill_process_group(process.pid, signal);
            let deadline = Instant::now() + Duration::from_secs(1);
            while self.next(deadline).is_some() {}
        }
    }

    /// Whether a read disagrees with the notifications about the thread's last turn.
    fn lags(&self, thread: &str, read: &Reply) -> bool {
        let Some(id) = self.started.get(thread) else { return false };
        let turns = read.as_ref().map_or(&[][..], |read| items(&read["thread"]["turns"]));
        let turn = turns.iter().find(|turn| turn["id"] == *id);
        turn.is_none_or(|turn| (turn["status"] == "inProgress") == self.ended.contains(id))
    }

    fn next(&mut self, deadline: Instant) -> Option<ReaderEvent> {
        let left = deadline.saturating_duration_since(Instant::now());
        let event = match self.process.as_ref()?.events.recv_timeout(left) {
            Err(RecvTimeoutError::Timeout) => return None,
            event => event.unwrap(),
        };
        match &event {
            ReaderEvent::Reply(_) => {}
            ReaderEvent::TurnEnded(turn) => drop(self.ended.insert(turn.clone())),
            ReaderEvent::Exit(_) => (self.process, self.started) = (None, HashMap::new()),
        }
        Some(event)
    }
}

impl AppServerProcess {
    fn start(command: &mut Command, on_event: fn(AppServerEvent)) -> Reply<Self> {
        let mut child = command.spawn().map_err(|error| {
            let missing = error.kind() == std::io::ErrorKind::NotFound;
            let code = if missing { "ENOENT" } else { "EACCES" };
            format!("spawn {} {code}", command.get_program().display())
        })?;
        let pid = Pid::from_child(&child);
        let stdin = child.stdin.take().unwrap();
        let (sender, events) = mpsc::channel();
        std::thread::spawn(move || listen(child, &sender, on_event));
        Ok(Self { pid, stdin, events })
    }
}

fn listen(mut child: Child, events: &Sender<ReaderEvent>, on_event: fn(AppServerEvent)) {
    let lines = BufReader::new(child.stdout.take().unwrap()).split(b'\n').map_while(Result::ok);
    for message in lines.filter_map(|line| serde_json::from_slice::<Value>(&line).ok()) {
        if message.get("method").is_none() {
            let _ = events.send(ReaderEvent::Reply(message));
            continue;
        }
        let ended = message["method"] == "turn/completed";
        let turn = ended.then(|| message["params"]["turn"]["id"].clone());
        on_event(AppServerEvent::Message(message));
        if let Some(turn) = turn {
            let _ = events.send(ReaderEvent::TurnEnded(turn));
        }
    }
    let status = child.wait().unwrap();
    // Send this first, so that a client that reacts to the exit gets a new process.
    let _ = events.send(ReaderEvent::Exit(status));
    on_event(AppServerEvent::Exit(status));
}

/// The name of the signal that ended a process.
pub(super) fn signal(status: ExitStatus) -> Option<String> {
    Some(match status.signal()? {
        9 => "SIGKILL".into(),
        15 => "SIGTERM".into(),
        number => format!("signal {number}"),
    })
}
