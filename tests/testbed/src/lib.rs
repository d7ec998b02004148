//! The test fleet: real OpenSSH and real Codex on loopback, with a scripted model.
//!
//! Everything here is synchronous, panics when it cannot do its job, and cleans up when dropped.
//! It needs Linux and `make setup`.
//!
//! ```no_run
//! use testbed::{TestFleet, InstalledToybox};
//!
//! let fleet = TestFleet::start(3, InstalledToybox::None);
//! let run = fleet.run(["turn", "run", "@host2 fail: 429\nsay: hi", "--wait", "--json"]).exits(1);
//! assert_eq!(run.statuses(), ["ok", "failed", "ok"]);
//! assert_eq!(run.host("host1")["result"]["finalMessage"], "hi");
//! assert_eq!(fleet.model.turns().len(), 3);
//! fleet.wait_until_idle();
//! ```
//!
//! | for | see |
//! |---|---|
//! | one test over every transport and toybox | [`matrix!`], [`FleetBuilder`] |
//! | running `codex-fleet`: to its end, in the background, on a terminal | [`TestFleet`], [`FinishedCommand`], [`RunningCommand`] |
//! | a host's files, shell, variables and processes | [`TestHost`] |
//! | what reached the model; holding a turn | [`Model`] |
//! | a link that is cut or frozen | [`FleetBuilder::relays`], [`Relay`] |
//! | a reboot, a new hostname, a full disk | [`IsolatedHost`] |
//! | hosts with codex-toys: its faults, its scripts, real releases | [`toys`] |
//! | SSH without Codex; OpenSSH 10 and its penalties | [`Sshd`]; [`OpenSsh`] |
//! | a server with fixed ports, such as Slurm | [`in_own_namespaces`] |
//! | remotes and pull requests, for the real git and `gh` | [`GitHub`] |
//! | a web page; an HTTP server | [`Browser`]; [`http()`] |
//! | speaking JSON-RPC to a toybox or to Codex | [`RpcClient`] |
//!
//! # Scripts
//!
//! The model reads a prompt as a script, one directive a line.
//!
//! | directive | the model |
//! |---|---|
//! | `say: TEXT` | sends a message; the last is the answer |
//! | `unphased: TEXT` | the same, without marking it as commentary or the final answer |
//! | `partial: TEXT` | sends the first part of an answer |
//! | `question: TEXT`, `alert: TEXT` | asks or tells the user, and goes on; only the default model can. Each line of a question is asked separately |
//! | `output:` | says what the last tool call gave |
//! | `stream: N [MS]` | says `1 2 … N ` in N deltas, MS apart |
//! | `huge: N` | says N times `x` |
//! | `run: COMMAND` | runs a command in bash, in the turn's sandbox, to its end |
//! | `escalate: COMMAND` | asks to run one outside the sandbox, which raises an approval |
//! | `write: PATH TEXT` | adds or replaces a file with `apply_patch` |
//! | `patch: BODY` | applies any patch: `"*** Delete File: README.md"` |
//! | `ask: QUESTION` | asks the user; the question's id is `q` |
//! | `spawn: SCRIPT` | starts a sub-agent with this prompt, and does not wait for it |
//! | `javascript: SOURCE` | runs a script as it is, as the default model does |
//! | `call: [NAMESPACE/]TOOL JSON` | calls any other tool |
//! | `gate: NAME` | holds until [`Model::release`] |
//! | `sleep: MS` | waits; for benchmarks, never for tests |
//! | `fail: STATUS [N]` | fails with an HTTP status, or only the first N times for this host and prompt |
//! | `fail: quota`, `model`, `capacity`, `plan=TIME` | refuses as the provider does; a plan's limit resets at TIME, in seconds since 1970 |
//! | `fail: plan-in-body=TIME` | as `plan=TIME`, with the reset time in the body and in no header |
//!
//! Hosts use Codex's default model, which calls its tools from JavaScript, unless a test asks for
//! [`FleetBuilder::direct_tools`]. The prompts that Codex writes itself, for a goal's next turn and for its automatic
//! reviewer, are `goal` and `review` to [`Model::script`].
//!
//! `@host2 ` before a directive limits it to that host, and `{host}` is the host's name. Text may be a
//! JSON string, to hold newlines or escapes. If a script does not end with a message, the answer is
//! `echo: ` followed by the lines that are not directives, or `done` if there are none.

pub mod bench;
mod browser;
mod databases;
mod fleet;
mod github;
mod host;
mod http;
mod machine;
mod matrix;
mod model;
mod namespaces;
mod paths;
mod process;
mod relay;
mod rpc;
mod run;
mod setup;
mod sshd;
pub mod toys;
mod wait;

pub use browser::Browser;
pub use fleet::{InstalledToybox, TestFleet, TransportKind};
pub use github::GitHub;
pub use host::{HostSet, TestHost};
pub use http::{HttpResponse, http};
pub use machine::IsolatedHost;
pub use model::{Model, Tokens, Turn};
pub use namespaces::in_own_namespaces;
pub use paths::{CODEX, OLD_CODEX, codex, codex_fleet, scratch, testbed, tool};
pub use process::{LiveProcess, Signal};
pub use relay::Relay;
pub use rpc::RpcClient;
pub use run::{FinishedCommand, RunningCommand};
pub use setup::FleetBuilder;
pub use sshd::{OpenSsh, Sshd, SshdBuilder, keygen};
pub use toys::{Dialect, Race};
pub use wait::{WAIT_LIMIT, eventually};
