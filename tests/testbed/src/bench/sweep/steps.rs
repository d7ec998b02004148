//! Runs the steps of a sweep on a small input and on one ten times larger, and flags each step whose
//! time or memory grows faster than its work.

use std::io::{BufRead, BufReader};
use std::time::Instant;

use serde_json::{Value, json};

use crate::bench::BenchArgs;
use crate::bench::measure::{Measurement, TimedCommand, attempt};
use crate::bench::report::{BenchGoal, BenchReport};
use crate::bench::usage::{KeptProcesses, UsageMeter, settle};
use crate::{RpcClient, RunningCommand, TestFleet, WAIT_LIMIT, http, paths};

const HEADING: &str =
    "| input | step | wall time | CPU | memory | grows too fast |\n|---|---|--:|--:|--:|---|";

/// A figure may grow by this much more than the work does, for noise.
const MARGIN: f64 = 1.5;

/// The system counts CPU time in steps of this many seconds, so a small input can seem to take none.
const CPU_RESOLUTION: f64 = 0.01;

/// Less growth than this is never flagged.
const NOTICEABLE: Measurement = Measurement { wall: 0.2, cpu: 0.05, megabytes: 10.0 };

#[derive(Clone, Copy)]
pub(super) enum SweepStep {
    /// Arguments of `codex-fleet`, as in a shell. It runs in a clone of the hosts' repository.
    Run(&'static str),
    /// The same, with the exit status that it must have.
    Exits(i32, &'static str),
    /// An MCP tool, and its arguments as JSON.
    Tool(&'static str, &'static str),
    /// A path of the dashboard's API.
    View(&'static str),
    /// A path that streams events, which is read up to the first one that has this text.
    Events(&'static str, &'static str),
    /// A step whose work does not grow with this input.
    Flat(&'static SweepStep),
}

/// A fleet, and the servers that its steps have needed. A server's figures are its own, without the pages
/// of the program.
struct SweepTarget {
    mcp: Option<RpcClient>,
    dashboard: Option<DashboardServer>,
    fleet: TestFleet,
}

struct DashboardServer {
    origin: String,
    authorization: String,
    _process: RunningCommand,
}

/// Each step runs once on each fleet, in order, and may use what the steps before it have left.
pub(super) fn sweep(
    bench: &BenchArgs,
    report: &mut BenchReport,
    unit: &str,
    small: usize,
    set_up: impl Fn(usize) -> TestFleet,
    steps: &[SweepStep],
) {
    let factor = bench.size(10, 2);
    let input = format!("{small} → {} {unit}", factor * small);
    let mut targets = [small, factor * small].map(|size| SweepTarget::new(set_up(size)));
    let mut flagged = 0;
    for step in steps {
        let name = step.name();
        let [few, many] = targets.each_mut().map(|target| target.measure(*step));
        if few.has_failed() || many.has_failed() {
            report.failures.push(format!("{name} on {input}"));
            report.row(HEADING, &format!("{input} | {name} | failed | | |"));
            continue;
        }
        let work = if matches!(step, SweepStep::Flat(_)) { 1.0 } else { factor as f64 };
        let flags = too_fast(few, many, work);
        flagged += usize::from(!flags.is_empty());
        let wall = format!("{:.2} → {:.2} s", few.wall, many.wall);
        let cpu = format!("{:.2} → {:.2} s", few.cpu, many.cpu);
        let memory = format!("{:.0} → {:.0} MB", few.megabytes, many.megabytes);
        let flags = flags.join(", ");
        report.row(HEADING, &format!("{input} | {name} | {wall} | {cpu} | {memory} | {flags}"));
    }
    let what = format!("steps that grow faster than their work, from {input}");
    report.goal(&what, flagged as f64, BenchGoal::Exactly(0));
}

/// The names of the figures that have grown faster than the `work` has.
fn too_fast(few: Measurement, many: Measurement, work: f64) -> Vec<&'static str> {
    let few = Measurement { cpu: few.cpu.max(CPU_RESOLUTION), ..few };
    let figures = |it: Measurement| [it.wall, it.cpu, it.megabytes];
    let [few, many, noticeable] = [few, many, NOTICEABLE].map(figures);
    let has_grown = |index: &usize| many[*index] > few[*index] * work * MARGIN + noticeable[*index];
    (0..3).filter(has_grown).map(|index| ["time", "CPU", "memory"][index]).collect()
}

impl SweepStep {
    fn name(self) -> String {
        match self {
            Self::Run(line) | Self::Exits(_, line) => format!("`{line:.50}`"),
            Self::Tool(name, _) => format!("the tool `{name}`"),
            Self::View(path) | Self::Events(path, _) => format!("`GET {path}`"),
            Self::Flat(step) => format!("{}, which should not grow", step.name()),
        }
    }
}

impl SweepTarget {
    fn new(fleet: TestFleet) -> Self {
        let repository = paths::quote(fleet.hosts[0].workspace());
        fleet.controller.write(".gitconfig", "[user]\nname = Test\nemail = test@example.com\n");
        fleet.controller.sh(&format!("git clone -q {repository} project"));
        Self { mcp: None, dashboard: None, fleet }
    }

    /// Only the server that the step uses is left running, so that no other's memory counts.
    fn measure(&mut self, step: SweepStep) -> Measurement {
        let mcp = self.mcp.take();
        let dashboard = self.dashboard.take();
        let fleet = &self.fleet;
        let measured = match step {
            SweepStep::Flat(step) => {
                self.mcp = mcp;
                self.dashboard = dashboard;
                return self.measure(*step);
            }
            SweepStep::Run(line) => {
                drop((mcp, dashboard));
                return self.measure(SweepStep::Exits(0, line));
            }
            SweepStep::Exits(exit, line) => {
                drop((mcp, dashboard));
                let words = shlex::split(line).unwrap();
                let args = Vec::from_iter(words.iter().map(String::as_str));
                return TimedCommand::ours(line, fleet, &args)
                    .in_folder("project")
                    .exits(exit)
                    .measure();
            }
            SweepStep::Tool(name, arguments) => attempt(|| {
                drop(dashboard);
                let client = self.mcp.insert(mcp.unwrap_or_else(|| start_mcp(fleet)));
                let arguments: Value = serde_json::from_str(arguments).unwrap();
                measure_server(fleet, || {
                    let reply =
                        client.call("tools/call", json!({"name": name, "arguments": arguments}));
                    assert!(reply["isError"] != true, "{name}: {reply}");
                })
            }),
            SweepStep::View(path) | SweepStep::Events(path, _) => attempt(|| {
                drop(mcp);
                let server = self
                    .dashboard
                    .insert(dashboard.unwrap_or_else(|| DashboardServer::start(fleet)));
                measure_server(fleet, || match step {
                    SweepStep::Events(_, text) => server.read_events(path, text),
                    _ => server.get(path),
                })
            }),
        };
        measured.unwrap_or(Measurement::FAILED)
    }
}

fn measure_server(fleet: &TestFleet, request: impl FnOnce()) -> Measurement {
    settle(fleet);
    let meter = UsageMeter::start(fleet, KeptProcesses::Ours);
    let start = Instant::now();
    request();
    let wall = start.elapsed().as_secs_f64();
    let (cpu, megabytes) = meter.finish();
    Measurement { wall, cpu, megabytes }
}

fn start_mcp(fleet: &TestFleet) -> RpcClient {
    let mut client = RpcClient::start(fleet.command().args(["mcp", "serve"]));
    let name = json!({"name": "bench", "version": "0"});
    client.call(
        "initialize",
        json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": name}),
    );
    client.send(json!({"jsonrpc": "2.0", "method": "notifications/initialized"}));
    client
}

impl DashboardServer {
    fn start(fleet: &TestFleet) -> Self {
        let mut process = fleet.spawn(["proxy", "serve", "--port=0"]);
        let url = process.line();
        let (origin, token) = url.split_once("/?token=").unwrap();
        Self { origin: origin.into(), authorization: format!("Bearer {token}"), _process: process }
    }

    fn get(&self, path: &str) {
        let url = format!("{}{path}", self.origin);
        http("GET", &url, &[("authorization", &self.authorization)], "").is(200);
    }

    fn read_events(&self, path: &str, text: &str) {
        let request = ureq::get(format!("{}{path}", self.origin));
        let request = request.header("authorization", &self.authorization).config();
        let response = request.proxy(None).timeout_global(Some(WAIT_LIMIT)).build().call().unwrap();
        let mut lines = BufReader::new(response.into_body().into_reader()).lines();
        assert!(lines.any(|line| line.unwrap().contains(text)), "{path} ended without {text}");
    }
}

#[test]
fn growth_is_flagged_when_it_is_noticeable_and_faster_than_the_work() {
    let few = Measurement { wall: 0.001, cpu: 0.1, megabytes: 30.0 };
    let many = Measurement { wall: 0.1, cpu: 2.0, megabytes: 300.0 };
    assert_eq!(too_fast(few, many, 10.0), ["CPU"]);
    assert_eq!(too_fast(few, many, 1.0), ["CPU", "memory"]);
}
