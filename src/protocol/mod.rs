//! Wire types for both sides of a session, and for `--json`. No I/O.

mod approval;
mod attachment;
mod changes;
pub mod deferred;
pub mod delegation;
mod fault;
mod hint;
mod ids;
mod json_text;
mod launch;
pub mod memories;
mod methods;
mod options;
mod outcome;
pub mod packs;
mod repository_url;
mod round;
pub mod rpc;
pub mod runner;
mod schema;
pub mod scripts;
mod source;
mod spec;
mod status;
pub mod tasks;
pub mod threads;
mod turn;

pub(crate) use self::hint::hint;
pub use self::hint::{Hint, HintContext, SuggestedCommand};
pub use approval::{Approval, ApprovalAnswer, ApprovalHandling, ApprovalKind};
pub use attachment::{ATTACHMENTS_FOLDER, Attachment};
pub use changes::{FileChange, LeftOutPaths, TaskChanges};
pub use fault::{Fault, FaultCode};
pub use ids::{CheckoutId, JobId, RecordId, RequestId};
pub use json_text::JsonText;
pub use launch::{LaunchSettings, ToyboxChoice, ToyboxKind};
pub use methods::ToyboxMethod;
pub use options::{ApprovalPolicy, SandboxMode, TurnOptions};
pub use outcome::Outcome;
pub use repository_url::RepositoryUrl;
pub use round::{LONGEST_LIMIT_WAIT, REPAIR_LIMIT};
pub use schema::compile_schema;
pub use source::{CheckoutSource, CodeSource, Refetch, RepositorySource};
pub use spec::*;
pub use status::Status;
pub use turn::*;

/// The version of the built-in toybox's own methods, which both ends must share. A release that adds
/// to them declares a [`runner::Feature`] and keeps this number, so that results can always be read.
pub const PROTOCOL: u32 = 1;

/// Where `install` puts this program, under the home of the account on a host.
pub const INSTALL_PATH: &str = ".local/share/codex-fleet/bin/codex-fleet";

/// Where `install --codex` puts the versions of Codex. The link `current` there names the one in use.
pub const CODEX_PATH: &str = ".local/share/codex-fleet/codex";

/// Where a host keeps runners, snapshots and worktrees, under the home of the account.
pub const STATE_PATH: &str = ".local/state/codex-fleet";

/// Where the controller leaves the files for a call of the built-in toybox, under [`STATE_PATH`].
pub const INCOMING_FOLDER: &str = "incoming";

/// A short, stable name for these parts, safe in a path.
pub fn digest(parts: &[&str]) -> String {
    use sha2::Digest;
    let mut hash = sha2::Sha256::new();
    for part in parts {
        hash.update((part.len() as u64).to_be_bytes());
        hash.update(part);
    }
    data_encoding::BASE32_NOPAD.encode(&hash.finalize()[..10]).to_lowercase()
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
