//! Prints the figures and the goals as Markdown tables. A row of figures is printed as soon as it is
//! known. A goal goes to stderr at once, and to its table at the end.

use std::fmt;

use super::BenchArgs;
use super::measure::{Measurement, TimedCommand, compare};
use crate::paths;

const FIGURES_HEADING: &str =
    "| work | by | runs | wall time | CPU | memory |\n|---|---|--:|--:|--:|--:|";

pub(super) struct BenchReport {
    /// Goals are for the release build at full size.
    judges_goals: bool,
    /// The heading of the table that the last row went to.
    heading: &'static str,
    goals: Vec<String>,
    /// What did not do its work.
    pub failures: Vec<String>,
}

#[derive(Clone, Copy)]
pub(super) enum BenchGoal {
    /// A ratio.
    AtMost(f64),
    UnderSeconds(f64),
    UnderMegabytes(f64),
    Exactly(usize),
    /// At most this many, once the figure is rounded.
    RoundTrips(usize),
}

impl BenchReport {
    /// Prints what is measured, and on what.
    pub fn start(bench: &BenchArgs) -> Self {
        let cpus = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        let model = model.map_or(std::env::consts::ARCH, |(_, model)| model);
        let cores = std::thread::available_parallelism().unwrap();
        let build = if paths::is_release() { "Release" } else { "Debug" };
        println!("{build} build and Codex {}, on {cores} cores of {model}.", crate::CODEX);
        let judges_goals = !bench.small && paths::is_release();
        Self { judges_goals, heading: "", goals: Vec::new(), failures: Vec::new() }
    }

    pub fn finish(&mut self) {
        for goal in std::mem::take(&mut self.goals) {
            self.row("| figure | goal | measured | |\n|---|---|--:|---|", &goal);
        }
        if !self.failures.is_empty() {
            println!("\nThese failed, and stderr says why: {}.", self.failures.join("; "));
        }
    }

    /// Starts a new table, unless the last row had this heading too.
    pub fn row(&mut self, heading: &'static str, cells: &str) {
        if std::mem::replace(&mut self.heading, heading) != heading {
            println!("\n{heading}");
        }
        println!("| {cells} |");
    }

    /// Measures the commands, adds their medians to the report, and returns them in the same order.
    pub fn compare(
        &mut self,
        bench: &BenchArgs,
        work: &str,
        mut commands: Vec<TimedCommand>,
    ) -> Vec<Measurement> {
        let medians = compare(bench.rounds(), &mut commands);
        for (command, sample) in commands.iter().zip(&medians) {
            self.figure(work, &command.name, bench.rounds(), *sample);
        }
        medians
    }

    /// For work that is long, or whose memory matters and not its time: one run, with none before it.
    pub fn once(&mut self, work: &str, mut command: TimedCommand) -> Measurement {
        let sample = command.measure();
        self.figure(work, &command.name, 1, sample);
        sample
    }

    fn figure(&mut self, work: &str, name: &str, runs: usize, sample: Measurement) {
        let Measurement { wall, cpu, megabytes } = sample;
        let mut figures = format!("{wall:.3} s | {cpu:.2} s | {megabytes:.1} MB");
        if sample.has_failed() {
            self.failures.push(format!("{work}, by {name}"));
            figures = "failed | |".into();
        }
        self.row(FIGURES_HEADING, &format!("{work} | {name} | {runs} | {figures}"));
    }

    pub fn goal(&mut self, what: &str, measured: f64, goal: BenchGoal) {
        if measured.is_nan() {
            return self.not_run(what, goal, "a command failed");
        }
        let (figure, is_met) = match goal {
            BenchGoal::AtMost(limit) => (format!("{measured:.2}×"), measured <= limit),
            BenchGoal::UnderSeconds(limit) => (format!("{measured:.3} s"), measured < limit),
            BenchGoal::UnderMegabytes(limit) => (format!("{measured:.1} MB"), measured < limit),
            BenchGoal::Exactly(count) => (measured.to_string(), measured == count as f64),
            BenchGoal::RoundTrips(count) => {
                (format!("{measured:.1}"), measured.round() <= count as f64)
            }
        };
        let verdict = match (self.judges_goals, is_met) {
            (false, _) => "not judged",
            (true, true) => "met",
            (true, false) => "**missed**",
        };
        self.add_goal(format!("{what} | {goal} | {figure} | {verdict}"));
    }

    pub fn not_run(&mut self, what: &str, goal: BenchGoal, why: &str) {
        self.add_goal(format!("{what} | {goal} | | not run: {why}"));
    }

    fn add_goal(&mut self, cells: String) {
        eprintln!("  goal: {cells}");
        self.goals.push(cells);
    }
}

impl fmt::Display for BenchGoal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtMost(limit) => write!(f, "at most {limit}×"),
            Self::UnderSeconds(limit) => write!(f, "under {limit} s"),
            Self::UnderMegabytes(limit) => write!(f, "under {limit} MB"),
            Self::Exactly(count) => write!(f, "{count}"),
            Self::RoundTrips(count) => write!(f, "at most {count}"),
        }
    }
}
