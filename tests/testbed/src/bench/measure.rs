//! Runs the commands of a benchmark, checks their output, and returns their time and memory.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use serde_json::Value;

use super::BenchArgs;
use crate::{TestFleet, paths};

/// A command on a fleet's controller.
pub(super) struct TimedCommand<'a> {
    pub name: String,
    fleet: &'a TestFleet,
    words: Vec<OsString>,
    exit: i32,
    pause: Duration,
    before: Box<dyn Fn() + 'a>,
    checks: Vec<OutputCheck<'a>>,
}

/// Decides from stdout whether the command did the whole work.
type OutputCheck<'a> = Box<dyn FnMut(&str) -> bool + 'a>;

#[derive(Clone, Copy)]
pub(super) struct Measurement {
    /// In seconds, as is `cpu`.
    pub wall: f64,
    pub cpu: f64,
    pub megabytes: f64,
}

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Ends the benchmarks before their next run, by a panic that takes their hosts down.
pub fn interrupt() {
    INTERRUPTED.store(true, Ordering::Relaxed);
}

impl<'a> TimedCommand<'a> {
    pub fn new(name: &str, fleet: &'a TestFleet, words: &[impl AsRef<OsStr>]) -> Self {
        Self {
            name: name.into(),
            fleet,
            words: words.iter().map(Into::into).collect(),
            exit: 0,
            pause: Duration::ZERO,
            before: Box::new(|| {}),
            checks: Vec::new(),
        }
    }

    /// `codex-fleet` on the whole fleet.
    pub fn ours(name: &str, fleet: &'a TestFleet, args: &[&str]) -> Self {
        let program = paths::codex_fleet();
        let start = [program.as_os_str(), "-i".as_ref(), fleet.inventory.as_os_str()];
        let words: Vec<_> = start.into_iter().chain(args.iter().map(OsStr::new)).collect();
        Self::new(name, fleet, &words)
    }

    pub fn exits(self, exit: i32) -> Self {
        Self { exit, ..self }
    }

    /// Waits this long after each read of its stdout, which gives at most 64 KiB.
    pub fn read_slowly(self, pause: Duration) -> Self {
        Self { pause, ..self }
    }

    /// Sets untimed work to do before each run.
    pub fn before(self, before: impl Fn() + 'a) -> Self {
        Self { before: Box::new(before), ..self }
    }

    pub fn check(mut self, check: impl FnMut(&str) -> bool + 'a) -> Self {
        self.checks.push(Box::new(check));
        self
    }

    /// Checks that `--json` has this many results, all `ok`.
    pub fn all_ok(self, count: usize) -> Self {
        self.check(move |stdout| {
            let results = results(stdout);
            results.len() == count && results.iter().all(|entry| entry["status"] == "ok")
        })
    }

    pub fn measure(&mut self) -> Measurement {
        assert!(!INTERRUPTED.load(Ordering::Relaxed), "interrupted");
        (self.before)();
        let controller = &self.fleet.controller;
        let mut command = controller.command(paths::system("time"));
        command.args(["--quiet", "--format=%U %S %M", "--output=usage"]).args(&self.words);
        command.stdin(Stdio::null()).stdout(Stdio::piped());
        command.stderr(File::create(controller.home.join("stderr")).unwrap());

        let start = Instant::now();
        let mut child = command.spawn().unwrap();
        let mut pipe = child.stdout.take().unwrap();
        let mut stdout = Vec::new();
        let mut buffer = vec![0; 1 << 16];
        while let count @ 1.. = pipe.read(&mut buffer).unwrap() {
            stdout.extend(&buffer[..count]);
            std::thread::sleep(self.pause);
        }
        let status = child.wait().unwrap();
        let wall = start.elapsed().as_secs_f64();

        let name = &self.name;
        let stdout = String::from_utf8_lossy(&stdout);
        assert!(
            status.code() == Some(self.exit) && self.checks.iter_mut().all(|check| check(&stdout)),
            "{name} did not do the work; {status}\n{:?}\n{stdout:.4000}\n{:.4000}",
            self.words,
            controller.read("stderr"),
        );
        self.fleet.wait_until_idle();
        let usage = controller.read("usage");
        let usage: Vec<f64> =
            usage.split_whitespace().map(|figure| figure.parse().unwrap()).collect();
        eprintln!("  {wall:8.3} s  {name}");
        Measurement { wall, cpu: usage[0] + usage[1], megabytes: megabytes(usage[2]) }
    }
}

/// Runs the commands in rotation, and returns the medians of each, in their order.
pub(super) fn compare(bench: &BenchArgs, commands: &mut [TimedCommand]) -> Vec<Measurement> {
    let count = commands.len();
    let mut samples = vec![Vec::new(); count];
    for round in 0..=bench.rounds() {
        for index in (0..count).map(|place| (place + round) % count) {
            samples[index].push(commands[index].measure());
        }
    }
    let medians = |samples: &Vec<Measurement>| {
        let of =
            |figure: fn(&Measurement) -> f64| median(samples[1..].iter().map(figure).collect());
        Measurement {
            wall: of(|run| run.wall),
            cpu: of(|run| run.cpu),
            megabytes: of(|run| run.megabytes),
        }
    };
    samples.iter().map(medians).collect()
}

/// The `results` of a `--json` document; none if it is not one.
pub(super) fn results(stdout: &str) -> Vec<Value> {
    let mut document: Value = serde_json::from_str(stdout).unwrap_or_default();
    serde_json::from_value(document["results"].take()).unwrap_or_default()
}

/// A check that each run adds exactly `step` to a count.
pub(super) fn grows_by<'a>(
    step: usize,
    count: impl Fn() -> usize + 'a,
    last: &'a std::cell::Cell<usize>,
) -> impl FnMut(&str) -> bool + 'a {
    move |_| {
        let now = count();
        now == last.replace(now) + step
    }
}

pub(super) fn megabytes(kibibytes: f64) -> f64 {
    kibibytes * 1024.0 / 1e6
}

fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2].midpoint(figures[(figures.len() - 1) / 2])
}

#[test]
fn a_median_is_the_middle_or_between_the_two() {
    assert_eq!(median(vec![9.0, 1.0, 2.0]), 2.0);
    assert_eq!(median(vec![9.0, 1.0, 2.0, 3.0]), 2.5);
}
