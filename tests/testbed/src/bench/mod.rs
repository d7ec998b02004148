//! `make bench`: measures the release build beside its peers, and compares the figures with its goals.
//!
//! # Method
//!
//! Each benchmark starts a test fleet: real sshd and real Codex on loopback, and the scripted model.
//! The hosts therefore share the cores with the controller, and their work is part of the wall time.
//! Every measured command reads the same ssh_config, so all use curve25519-sha256 and one Ed25519 key,
//! and none keeps a connection from one run to the next.
//!
//! After one warm-up round, the commands run in rotation, each round starting with the next one. The
//! hosts are idle before each run. Figures are medians. Every run's output is checked, and one that did
//! not do the whole work ends the benchmarks with an error. A missed goal does not.
//!
//! CPU and memory are the controller's own, from GNU time. CPU is user and system time, with that of
//! the `ssh` processes that it starts. Memory is the peak resident size of its largest single
//! process, which favours the peers, since they have an `ssh` for each host too. A megabyte is 10⁶
//! bytes. Each benchmark's function describes its work.

mod files;
mod light;
mod measure;
mod peers;
mod report;
mod scale;
mod source;
mod work;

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
    /// One round on a few hosts, to see that the benchmarks work; judges no goal
    #[arg(long, conflicts_with = "runs")]
    small: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum BenchmarkName {
    /// A trivial turn on 16 hosts, beside pdsh with `codex exec`
    Turn,
    /// Preflight on 16 hosts, beside the codex-toys that CODEX_TOYS names
    Preflight,
    /// `true` on 200 hosts, beside pdsh, ClusterShell, pssh and Ansible
    Exec,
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
}

impl BenchArgs {
    /// Gives the report, in Markdown. Progress goes to stderr.
    pub fn run(&self) -> String {
        let mut report = BenchReport::new(self);
        for name in
            if self.names.is_empty() { BenchmarkName::value_variants() } else { &self.names }
        {
            eprintln!("{name:?}");
            let benchmark = match name {
                BenchmarkName::Turn => peers::turn,
                BenchmarkName::Preflight => peers::preflight,
                BenchmarkName::Exec => peers::exec,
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
            };
            benchmark(self, &mut report);
        }
        report.to_string()
    }

    fn size(&self, full: usize, small: usize) -> usize {
        if self.small { small } else { full }
    }

    fn rounds(&self) -> usize {
        self.size(self.runs.into(), 1)
    }
}

fn fleet(hosts: usize, toybox: InstalledToybox) -> TestFleet {
    // One sshd plays all the hosts, so its limit on handshakes must not count them together.
    let sshd = Sshd::builder().config("MaxStartups 2000\nLoginGraceTime 0");
    let fleet = FleetBuilder::new(TransportKind::Ssh, toybox).hosts(hosts).sshd(sshd).start();
    // Measured commands are given -F, so that none pays for the wrapper script around `ssh`.
    fleet.controller.sh("mkdir wrapped && mv bin/ssh wrapped");
    fleet
}
