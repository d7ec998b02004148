//! The figures and the goals, as two Markdown tables.

use std::fmt::{self, Write};

use super::BenchArgs;
use super::measure::{Measurement, TimedCommand, compare};

pub(super) struct BenchReport {
    rounds: usize,
    /// Goals are for the release build at full size.
    judges_goals: bool,
    figures: String,
    goals: String,
}

#[derive(Clone, Copy)]
pub(super) enum BenchGoal {
    /// A ratio.
    AtMost(f64),
    UnderSeconds(f64),
    UnderMegabytes(f64),
    Exactly(usize),
}

impl BenchReport {
    pub fn new(bench: &BenchArgs) -> Self {
        let judges_goals = !bench.small && !cfg!(debug_assertions);
        Self { rounds: bench.rounds(), judges_goals, figures: String::new(), goals: String::new() }
    }

    /// Measures the commands, adds their medians to the report, and returns them in the same order.
    pub fn compare(
        &mut self,
        bench: &BenchArgs,
        work: &str,
        mut commands: Vec<TimedCommand>,
    ) -> Vec<Measurement> {
        let medians = compare(bench, &mut commands);
        for (index, (command, sample)) in commands.iter().zip(&medians).enumerate() {
            self.figure(if index == 0 { work } else { "" }, &command.name, *sample);
        }
        medians
    }

    pub fn figure(
        &mut self,
        work: &str,
        name: &str,
        Measurement { wall, cpu, megabytes }: Measurement,
    ) {
        let row = format!("{work} | {name} | {wall:.3} s | {cpu:.2} s | {megabytes:.1} MB");
        writeln!(self.figures, "| {row} |").unwrap();
    }

    pub fn goal(&mut self, what: &str, measured: f64, goal: BenchGoal) {
        let (figure, is_met) = match goal {
            BenchGoal::AtMost(limit) => (format!("{measured:.2}×"), measured <= limit),
            BenchGoal::UnderSeconds(limit) => (format!("{measured:.3} s"), measured < limit),
            BenchGoal::UnderMegabytes(limit) => (format!("{measured:.1} MB"), measured < limit),
            BenchGoal::Exactly(count) => (measured.to_string(), measured == count as f64),
        };
        let verdict = match (self.judges_goals, is_met) {
            (false, _) => "not judged",
            (true, true) => "met",
            (true, false) => "**missed**",
        };
        writeln!(self.goals, "| {what} | {goal} | {figure} | {verdict} |").unwrap();
    }

    pub fn not_run(&mut self, what: &str, goal: BenchGoal, why: &str) {
        writeln!(self.goals, "| {what} | {goal} | | not run: {why} |").unwrap();
    }
}

impl fmt::Display for BenchGoal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtMost(limit) => write!(f, "at most {limit}×"),
            Self::UnderSeconds(limit) => write!(f, "under {limit} s"),
            Self::UnderMegabytes(limit) => write!(f, "under {limit} MB"),
            Self::Exactly(count) => write!(f, "{count}"),
        }
    }
}

impl fmt::Display for BenchReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rounds, figures, goals, .. } = self;
        let cpus = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        let model = model.map_or(std::env::consts::ARCH, |(_, model)| model);
        let cores = std::thread::available_parallelism().unwrap();
        let build = if cfg!(debug_assertions) { "Debug" } else { "Release" };
        writeln!(
            f,
            "{build} build and Codex {}, on {cores} cores of {model}. Medians of {rounds}.\n\n\
             | work | by | wall time | controller's CPU | controller's peak memory |\n\
             |---|---|--:|--:|--:|\n{figures}\n\
             | figure | goal | measured | |\n|---|---|--:|---|\n{}",
            crate::CODEX,
            goals.trim_end(),
        )
    }
}
