//! Runs the commands of a benchmark, checks their output, and returns their time and memory.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::panic::AssertUnwindSafe;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use serde_json::Value;

use super::usage::{KeptProcesses, UsageMeter, megabytes, settle};
use crate::{TestFleet, paths};

/// A command on a fleet's controller.
pub(super) struct TimedCommand<'a> {
    pub name: String,
    fleet: &'a TestFleet,
    words: Vec<OsString>,
    exit: i32,
    pause: Duration,
    time_limit: Duration,
    kept: KeptProcesses,
    /// The least time from the end of one run to the start of the next.
    rest: Duration,
    last_end: Option<Instant>,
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

impl Measurement {
    /// Stands for work that has failed. Every figure that is computed from it is NaN too.
    pub const FAILED: Self = Self { wall: f64::NAN, cpu: f64::NAN, megabytes: f64::NAN };

    pub fn has_failed(&self) -> bool {
        self.wall.is_nan()
    }
}

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Ends the benchmarks before their next run, by a panic that takes their hosts down.
pub fn interrupt() {
    INTERRUPTED.store(true, Ordering::Relaxed);
}

/// Returns `None` if the work panics, unless the benchmarks have been interrupted.
pub(super) fn attempt<T>(work: impl FnOnce() -> T) -> Option<T> {
    let result = std::panic::catch_unwind(AssertUnwindSafe(work)).ok();
    assert!(!INTERRUPTED.load(Ordering::Relaxed), "interrupted");
    result
}

impl<'a> TimedCommand<'a> {
    pub fn new(name: &str, fleet: &'a TestFleet, words: &[impl AsRef<OsStr>]) -> Self {
        Self {
            name: name.into(),
            fleet,
            words: words.iter().map(Into::into).collect(),
            exit: 0,
            pause: Duration::ZERO,
            time_limit: Duration::from_mins(2),
            kept: KeptProcesses::None,
            rest: Duration::ZERO,
            last_end: None,
            before: Box::new(|| {}),
            checks: Vec::new(),
        }
    }

    /// `codex-fleet` on the whole fleet.
    pub fn ours(name: &str, fleet: &'a TestFleet, args: &[&str]) -> Self {
        let program = paths::codex_fleet();
        let start = [program.as_os_str(), "-i".as_ref(), fleet.inventory.as_os_str()];
        let words: Vec<_> = start.into_iter().chain(args.iter().map(OsStr::new)).collect();
        Self::new(name, fleet, &words).keeps(KeptProcesses::Ours)
    }

    /// Adds what these processes use to the command's own figures.
    pub fn keeps(self, kept: KeptProcesses) -> Self {
        Self { kept, ..self }
    }

    /// Runs in this folder of the controller's home.
    pub fn in_folder(mut self, folder: &str) -> Self {
        self.words.splice(..0, ["env", "-C", folder].map(OsString::from));
        self
    }

    pub fn time_limit(self, time_limit: Duration) -> Self {
        Self { time_limit, ..self }
    }

    pub fn rests(self, rest: Duration) -> Self {
        Self { rest, ..self }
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

    /// Runs the command once. If it did not do the work, says why on stderr and returns `FAILED`.
    pub fn measure(&mut self) -> Measurement {
        attempt(|| self.run()).unwrap_or(Measurement::FAILED)
    }

    fn run(&mut self) -> Measurement {
        (self.before)();
        settle(self.fleet);
        if let Some(last_end) = self.last_end {
            std::thread::sleep(self.rest.saturating_sub(last_end.elapsed()));
        }
        let controller = &self.fleet.controller;
        let mut command = controller.command("timeout");
        command.args(["-k5", &self.time_limit.as_secs().to_string()]).arg(paths::system("time"));
        command.args(["--quiet", "--format=%U %S %M", "--output=usage"]).args(&self.words);
        command.stdin(Stdio::null()).stdout(Stdio::piped());
        command.stderr(File::create(controller.home.join("stderr")).unwrap());

        let meter = UsageMeter::start(self.fleet, self.kept);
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
        self.last_end = Some(Instant::now());
        settle(self.fleet);
        let (kept_cpu, kept_megabytes) = meter.finish();

        let name = &self.name;
        let stdout = String::from_utf8_lossy(&stdout);
        assert!(
            status.code() == Some(self.exit) && self.checks.iter_mut().all(|check| check(&stdout)),
            "{name} did not do the work; {status}\n{:?}\n{stdout:.4000}\n{:.4000}",
            self.words,
            controller.read("stderr"),
        );
        let usage = controller.read("usage");
        let usage: Vec<f64> =
            usage.split_whitespace().map(|figure| figure.parse().unwrap()).collect();
        eprintln!("  {wall:8.3} s  {name}");
        Measurement {
            wall,
            cpu: usage[0] + usage[1] + kept_cpu,
            megabytes: megabytes(usage[2]) + kept_megabytes,
        }
    }
}

/// Runs the commands in rotation, after a round that is not counted, and returns the medians of each,
/// in their order. A command that has failed is not run again.
pub(super) fn compare(rounds: usize, commands: &mut [TimedCommand]) -> Vec<Measurement> {
    let count = commands.len();
    let mut samples = vec![Vec::new(); count];
    for round in 0..=rounds {
        for index in (0..count).map(|place| (place + round) % count) {
            if !samples[index].iter().any(Measurement::has_failed) {
                samples[index].push(commands[index].measure());
            }
        }
    }
    let medians = |samples: &Vec<Measurement>| {
        if samples.iter().any(Measurement::has_failed) {
            return Measurement::FAILED;
        }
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

fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2].midpoint(figures[(figures.len() - 1) / 2])
}

#[test]
fn a_median_is_the_middle_or_between_the_two() {
    assert_eq!(median(vec![9.0, 1.0, 2.0]), 2.0);
    assert_eq!(median(vec![9.0, 1.0, 2.0, 3.0]), 2.5);
}
