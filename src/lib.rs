//! Runs OpenAI's Codex on many hosts over SSH and brings the results back.
//!
//! `docs/architecture.md` maps the modules. The library serves the `codex-fleet` binary and makes
//! no promise of a stable API.

// An unoptimised build copies a future at each level of `await`, so a large one can overflow a stack.
#![warn(clippy::large_futures)]

pub mod atomic;
pub mod cli;
pub mod clock;
pub mod codex;
pub mod fleet;
pub mod inventory;
pub mod journal;
pub mod machine;
pub mod mcp;
pub mod ops;
pub mod protocol;
pub mod session;
pub mod text;
pub mod toybox;
pub mod transport;
pub mod turn;
pub mod web;
pub mod workspace;

/// Property tests draw the same cases on every run. `PROPTEST_CASES` asks for more of them.
#[cfg(test)]
pub(crate) fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    let asked = std::env::var("PROPTEST_CASES").ok().and_then(|cases| cases.parse().ok());
    Config {
        cases: asked.unwrap_or(cases),
        rng_seed: RngSeed::Fixed(0x5eed),
        failure_persistence: None,
        ..Config::default()
    }
}
