//! `make bench`: measures the release build beside its peers, and compares the figures with its goals.
//!
//! # Method
//!
//! Each benchmark starts a test fleet: real sshd and real Codex on loopback, and the scripted model.
//! The hosts therefore share the cores with the controller, and their work is part of the wall time.
//! Every measured command uses curve25519-sha256, where it can be told to, and one Ed25519 key. A host
//! that is "80 ms away" is behind a relay, which delays everything but TCP's own handshake.
//!
//! A **warm** command follows another: codex-fleet has its default `persist`, and OpenSSH has
//! ControlPersist. For a **first** command nothing is kept. Rows are warm unless they say otherwise.
//!
//! After one round that is not counted, the commands run in rotation, each round starting with the next
//! one. The hosts are quiet before each run, and where there are peers, a command rests for some seconds
//! between its runs. Figures are medians. Every run's output is checked. A command that did not do the
//! whole work is reported as failed, and the others go on; the exit status is then 1. A missed goal is
//! only reported.
//!
//! CPU and memory are the controller's. CPU is the user and system time of the command and its children,
//! and of what is kept for it: our helper, or OpenSSH's masters. Memory is the peak resident size of the
//! command's largest process, which favours the peers, plus the peak of each kept process without the
//! pages of its program. A megabyte is 10⁶ bytes. Each benchmark's function describes its work.

mod files;
mod large;
mod light;
mod measure;
mod peers;
mod report;
mod scale;
mod source;
mod ssh_peers;
mod sweep;
mod usage;
mod work;

use std::time::{Duration, Instant};

use clap::ValueEnum;
pub use light::fake_app_server;
pub use measure::interrupt;

use self::report::BenchReport;
use crate::{FleetBuilder, InstalledToybox, Sshd, TestFleet, TransportKind};

#[derive(clap::Args)]
pub struct BenchArgs {
    /// Which benchmarks to run [default: all]
    names: Vec<BenchmarkName>,
    /// Counted rounds
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    runs: u8,
    /// The least time between two runs of a command that has peers, in seconds
    #[arg(long, default_value_t = 3)]
    rest: u8,
    /// One round on a few hosts, to see that the benchmarks work; judges no goal
    #[arg(long, conflicts_with = "runs")]
    small: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum BenchmarkName {
    /// A trivial turn on 4 hosts that are 80 ms away, first and warm, beside `codex exec`
    Turn,
    /// The same on 16 hosts with no delay
    TurnNear,
    /// A turn with a worktree and --verify on 4 hosts that have no toybox and are 80 ms away
    Worktree,
    /// A warm start, diff and empty collect, in round trips
    WarmCalls,
    /// Preflight on 16 hosts, beside the codex-toys that CODEX_TOYS names
    Preflight,
    /// `true` on 200 hosts, first and warm, beside pdsh and bssh
    Exec,
    /// The same on 4 hosts that are 80 ms away
    ExecFar,
    /// `true` on 200 warm hosts, beside ClusterShell, pssh and Ansible
    ExecOthers,
    /// 200 MB to 8 hosts that are 80 ms away, beside scp
    Put,
    /// 100 and 1,000 live sessions
    Sessions,
    /// Memory under a host that floods, and a slow stdout
    Flood,
    /// 200 trivial turns over 20 hosts
    Once,
    /// A queue of 1,000 and of 10,000 intents
    Collect,
    /// The memory of a runner, and of the queue's waiting process
    Resident,
    /// 200 tasks of uneven length on 10 hosts
    Schedule,
    /// 200 tasks of uneven length on 10 hosts, one of them ten times slower
    Rebalance,
    /// `--from` to 8 hosts that are 80 ms away, beside git push and rsync, on the repository that BENCH_REPOSITORY names
    From,
    /// An inventory of 10,000 hosts
    Inventory,
    /// A call with 16 MiB of params
    Params,
    /// `job apply` of 245 MiB
    Apply,
    /// A trivial turn in a dirty checkout of 100,000 files
    Dirty,
    /// Commands, MCP tools and the dashboard's views, on 2 hosts and on 20
    SweepHosts,
    /// The same, with 20 jobs in the journal and with 200
    SweepJobs,
    /// The same, on a job of 20 tasks and of 200
    SweepTasks,
    /// The same, on a transcript of 2,000 pieces and of 20,000
    SweepTranscript,
    /// The same, on a patch of 200 files and of 2,000
    SweepPatch,
    /// The same, on a queue of 500 intents and of 5,000
    SweepQueue,
}

impl BenchArgs {
    /// Prints the report in Markdown, and progress on stderr. Returns whether all the work was done.
    pub fn run(&self) -> bool {
        let mut report = BenchReport::start(self);
        for name in
            if self.names.is_empty() { BenchmarkName::value_variants() } else { &self.names }
        {
            eprintln!("{name:?}");
            let benchmark = match name {
                BenchmarkName::Turn => peers::turn_far,
                BenchmarkName::TurnNear => peers::turn_near,
                BenchmarkName::Worktree => peers::worktree,
                BenchmarkName::WarmCalls => peers::warm_calls,
                BenchmarkName::Preflight => peers::preflight,
                BenchmarkName::Exec => peers::exec_many,
                BenchmarkName::ExecFar => peers::exec_far,
                BenchmarkName::ExecOthers => peers::exec_others,
                BenchmarkName::Put => files::put,
                BenchmarkName::Sessions => scale::sessions,
                BenchmarkName::Flood => scale::flood,
                BenchmarkName::Once => work::once,
                BenchmarkName::Collect => work::collect,
                BenchmarkName::Resident => work::resident,
                BenchmarkName::Schedule => work::schedule,
                BenchmarkName::Rebalance => work::rebalance,
                BenchmarkName::From => source::from,
                BenchmarkName::Inventory => scale::inventory,
                BenchmarkName::Params => large::params,
                BenchmarkName::Apply => large::apply,
                BenchmarkName::Dirty => large::dirty_checkout,
                BenchmarkName::SweepHosts => sweep::hosts,
                BenchmarkName::SweepJobs => sweep::jobs,
                BenchmarkName::SweepTasks => sweep::tasks,
                BenchmarkName::SweepTranscript => sweep::transcript,
                BenchmarkName::SweepPatch => sweep::patch,
                BenchmarkName::SweepQueue => sweep::queue,
            };
            let start = Instant::now();
            if measure::attempt(|| benchmark(self, &mut report)).is_none() {
                report.failures.push(format!("{name:?}"));
            }
            eprintln!("{name:?} took {:.0?}", start.elapsed());
        }
        report.finish();
        report.failures.is_empty()
    }

    fn size(&self, full: usize, small: usize) -> usize {
        if self.small { small } else { full }
    }

    fn rounds(&self) -> usize {
        self.size(self.runs.into(), 1)
    }

    fn rest(&self) -> Duration {
        Duration::from_secs(self.size(self.rest.into(), 0) as u64)
    }
}

const ROUND_TRIP: Duration = Duration::from_millis(80);

fn fleet(hosts: usize, toybox: InstalledToybox) -> TestFleet {
    start(FleetBuilder::new(TransportKind::Ssh, toybox).hosts(hosts))
}

/// Hosts that are [`ROUND_TRIP`] away.
fn far_fleet(hosts: usize, toybox: InstalledToybox) -> TestFleet {
    let fleet = start(FleetBuilder::new(TransportKind::Ssh, toybox).hosts(hosts).relays());
    fleet.set_round_trip(ROUND_TRIP);
    fleet
}

fn start(fleet: FleetBuilder) -> TestFleet {
    // One sshd plays all the hosts, so its limit on handshakes must not count them together.
    let sshd = Sshd::builder().config("MaxStartups 2000\nLoginGraceTime 0");
    let fleet = fleet.sshd(sshd).warm().start();
    // Measured commands are given -F, so that none pays for the wrapper script around `ssh`.
    fleet.controller.sh("mkdir wrapped && mv bin/ssh wrapped");
    ssh_peers::configure(&fleet);
    fleet
}

/// Closes all that codex-fleet keeps, so that its next command is a first one.
fn disconnect(fleet: &TestFleet) {
    fleet.run(["disconnect"]);
    fleet.wait_until_idle();
}
