//! A double of codex-toys' toybox, written from its observed behaviour.

use crate::host::Host;
use crate::paths::{self, quote};

/// A release of codex-toys whose protocol differs from the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Dialect {
    #[value(name = "0.139")]
    V139,
    #[value(name = "0.140.13")]
    V140_13,
    #[value(name = "0.140.15")]
    V140_15,
}

pub(crate) fn install(host: &Host, dialect: Dialect) {
    let release = clap::ValueEnum::to_possible_value(&dialect).unwrap();
    let double = format!("{} codex-toys {}", quote(paths::testbed()), release.get_name());
    host.script("bin/codex-toys", &format!(r#"exec {double} "$@""#));
    host.script("bin/node", "echo v24.16.0");
}
