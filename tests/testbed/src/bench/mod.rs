//! `make bench`: the release build beside the tools that people use now, and against its goals.
//!
//! # Method
//!
//! Each benchmark starts a test fleet: real sshd and real Codex on loopback, and the scripted model.
//! The hosts therefore share the cores with the controller, and their work is part of the wall time.
//! Every contender reads the same ssh_config, so all use curve25519-sha256 and one Ed25519 key, and
//! none keeps a connection from one run to the next.
//!
//! After a round that is not counted, the contenders take turns, each round starting with the next
//! one, and the hosts come to rest between runs. Figures are medians. Every run's output is checked,
//! and one that did not do the whole work ends the benchmarks with an error. A missed goal does not.
//!
//! CPU and memory are the controller's own, from GNU time. CPU is user and system time, with that of
//! the `ssh` processes that it starts. Memory is the peak resident size of its largest single
//! process, which favours the peers, since they have an `ssh` for each host too. A megabyte is 10⁶
//! bytes. Each benchmark's function describes its work.

mod light;
mod measure;
mod peers;
mod report;
mod scale;
mod work;

use clap::ValueEnum;
pub use light::light_codex;
pub use measure::interrupt;

use self::report::Report;
use crate::{Fleet, Setup, Sshd, Toybox, Transport};

#[derive(clap::Args)]
pub struct Bench {
    /// Which benchmarks to run [default: all]
    names: Vec<Name>,
    /// Counted rounds
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    runs: u8,
    /// One round on a few hosts, to see that the benchmarks work; judges no goal
    #[arg(long, conflicts_with = "runs")]
    small: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Name {
    /// A trivial turn on 16 hosts, beside pdsh with `codex exec`
    Turn,
    /// Preflight on 16 hosts, beside the codex-toys that CODEX_TOYS names
    Preflight,
    /// `true` on 200 hosts, beside pdsh, ClusterShell, pssh and Ansible
    Exec,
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
    /// An inventory of 10,000 hosts
    Inventory,
}

impl Bench {
    /// Gives the report, in Markdown. Progress goes to stderr.
    pub fn run(&self) -> String {
        let mut report = Report::new(self);
        for name in if self.names.is_empty() { Name::value_variants() } else { &self.names } {
            eprintln!("{name:?}");
            let benchmark = match name {
                Name::Turn => peers::turn,
                Name::Preflight => peers::preflight,
                Name::Exec => peers::exec,
                Name::Sessions => scale::sessions,
                Name::Flood => scale::flood,
                Name::Once => work::once,
                Name::Collect => work::collect,
                Name::Resident => work::resident,
                Name::Schedule => work::schedule,
                Name::Inventory => scale::inventory,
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

fn fleet(hosts: usize, toybox: Toybox) -> Fleet {
    // One sshd plays all the hosts, so its limit on handshakes must not count them together.
    let sshd = Sshd::builder().config("MaxStartups 2000\nLoginGraceTime 0");
    let fleet = Setup::new(Transport::Ssh, toybox).hosts(hosts).sshd(sshd).start();
    // Contenders are given -F, so that none pays for a script in front of `ssh`.
    fleet.controller.sh("mkdir wrapped && mv bin/ssh wrapped");
    fleet
}
