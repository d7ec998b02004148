//! What went wrong for one host, in the form that is stored, sent and printed.

use serde::{Deserialize, Serialize};

use super::{Hint, Status, hint};

/// A code that scripts can match on, a message for a person, and a hint if we know the remedy.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    pub code: FaultCode,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hint: Option<Hint>,
}

impl Fault {
    pub fn new(code: FaultCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), hint: None }
    }

    /// A file of ours that could not be read or written.
    pub fn storage(path: &std::path::Path, cause: impl std::fmt::Display) -> Self {
        Self::new(FaultCode::Storage, format!("{}: {cause}", path.display()))
    }

    /// `other` begins the message, as in "the host has".
    pub fn protocol_mismatch(other: &str, version: &str, protocol: impl std::fmt::Display) -> Self {
        let ours = format!("{} (protocol {})", env!("CARGO_PKG_VERSION"), super::PROTOCOL);
        let message =
            format!("{other} codex-fleet {version} (protocol {protocol}), and this is {ours}");
        Self::new(FaultCode::ProtocolMismatch, message)
    }

    pub fn other_toybox() -> Self {
        let message =
            "the request has been sent to this host before, when it had another kind of toybox";
        let hint = hint!["ask the machine that sent it, with ", JobShow, "; or choose a new id"];
        Self::new(FaultCode::RequestConflict, message).hint(hint)
    }

    pub fn pruned() -> Self {
        Self::new(FaultCode::Pruned, "the turn ran before, and its record was pruned")
    }

    pub fn request_conflict() -> Self {
        Self::new(FaultCode::RequestConflict, "the request id was used before, for another request")
            .hint("repeat the first request exactly to attach to it, or choose a new id")
    }

    #[must_use]
    pub fn hint(mut self, hint: impl Into<Hint>) -> Self {
        self.hint = Some(hint.into());
        self
    }

    /// Appends what the host printed, with secrets masked.
    #[must_use]
    pub fn quoting(mut self, words: &str) -> Self {
        let words = words.trim();
        if !words.is_empty() {
            self.message = format!("{}\n{}", self.message, crate::text::mask_secrets(words));
        }
        self
    }
}

/// Declares each code once: its name, the status it implies, and its line in `docs/errors.md`.
macro_rules! codes {
    ($($status:ident { $($name:ident = $meaning:literal,)* })*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display)]
        #[serde(rename_all = "snake_case")]
        #[strum(serialize_all = "snake_case")]
        pub enum FaultCode {
            $($(#[doc = $meaning] $name,)*)*
            /// Sent by a later release.
            #[serde(other)]
            Other,
        }

        impl FaultCode {
            pub const ALL: &[(FaultCode, &str)] = &[$($((FaultCode::$name, $meaning),)*)*];

            /// The status of a host that ends with this code.
            pub fn status(self) -> Status {
                match self {
                    $($(FaultCode::$name => Status::$status,)*)*
                    FaultCode::Other => Status::Failed,
                }
            }
        }
    };
}

codes! {
    Unreachable {
        ConnectFailed = "The name did not resolve, the port refused, or a proxy or `connect` command failed.",
        ConnectTimeout = "No connection within `--connect-timeout`.",
        HostKeyUnknown = "No known_hosts file lists the host.",
        HostKeyChanged = "The host's key differs from the one on file.",
        HostKeyRevoked = "The host's key, or the authority that signed it, is revoked.",
        AuthFailed = "The host accepted none of the keys or passwords.",
        SshConfig = "ssh_config is invalid, or needs the system's `ssh`, which is not installed.",
    }
    Failed {
        LaunchFailed = "The account's shell did not run the launch script.",
        CwdMissing = "The host's `cwd` is not a folder that the account can enter.",
        CodexMissing = "Codex is on neither the non-interactive nor the interactive PATH.",
        CodexIncomplete = "Codex lacks a program that ships beside it, so its model can run no tool.",
        OptionRefused = "The host's Codex would reject or ignore an option, so nothing was started.",
        ToyboxMissing = "The toybox that the host is set to use is not installed.",
        StartFailed = "The toybox or Codex ended, or stayed silent, before it was ready.",
        ProtocolMismatch = "The host's codex-fleet speaks another protocol version.",
        Unsupported = "This kind of host cannot do what was asked.",
        NotReady = "A program that the toybox needs is missing or too old.",
        BadReply = "The host sent something other than the protocol.",
        TooLarge = "A line, an output or a patch is past its limit.",
        ProcessEnded = "The toybox or Codex ended in the middle of the work.",
        CallFailed = "The toybox or Codex answered with an error.",
        BadRequest = "The request cannot be carried out as it stands.",
        NotFound = "The host has no such record or file.",
        CommandFailed = "The command's exit status was not 0.",
        TransferFailed = "Files could not be copied to or from the host.",
        CopiesDiffer = "The destination has its own copy of a thread, a memory or a pack's item, which was not replaced.",
        PackDrift = "What packs have installed differs from the host's lock file, or from the other hosts.",
        FolderMissing = "The task's own folder is not on the host.",
        NotARepository = "The work needs a git repository, and the folder is not in one.",
        GitFailed = "A git command failed.",
        UnsavedChanges = "`job prune` kept a task that has work which is nowhere else.",
        Conflict = "`job apply` left conflict markers or kept your version of a file; or `job merge` or `job push` left out a task that conflicts.",
        GhFailed = "GitHub's `gh` is missing, is not logged in to the remote's server, or failed.",
        SetupFailed = "The `--setup` command failed, so the prompt was not sent.",
        TurnFailed = "Codex reported that the turn failed.",
        ThreadUnavailable = "The thread is open in another Codex, archived, or not on the host.",
        RateLimited = "The model provider refused the turn over a rate limit or a plan's limit, which passes; or GitHub has asked for a long wait.",
        NoQuota = "The account has no quota or credit for Codex, and waiting will not help.",
        ModelNotFound = "The provider has no such model, or not for this account.",
        ModelAtCapacity = "The model is at capacity for now.",
        ProviderUnreachable = "Preflight could not reach the model provider from the host.",
        LoginRequired = "The model provider did not accept the host's login or key.",
        SandboxFailed = "Codex's sandbox does not start on the host, so no command could run.",
        EditsFailed = "Codex tried to edit files, and every edit failed.",
        NoChanges = "The turn changed nothing, and `--require-changes` was given.",
        InvalidOutput = "The answer does not fit `--output-schema`, or a script's result is not of the form that it must have.",
        VerifyFailed = "The `--verify` command failed.",
        BudgetSpent = "The task was stopped at `--max-tokens`. Its changes stay.",
        RunnerLost = "The turn's runner died without a result. The turn is not run again.",
        TurnLost = "The turn died with its connection. It is not run again.",
        RequestConflict = "The request id was used before, for another request.",
        Pruned = "The host has pruned the turn's record.",
        StateUnwritable = "The host could not record the turn, so nothing was started.",
        Storage = "A state file could not be read or written.",
        NewerFormat = "A state file was written by a later release, and was left untouched.",
        Internal = "A bug in codex-fleet.",
    }
    Blocked {
        Declined = "Codex asked for approval or an answer, and nobody could give one, or its automatic reviewer said no.",
    }
    TimedOut {
        TimedOut = "The work was stopped at `--timeout`.",
    }
    Canceled {
        Canceled = "The work was stopped by Ctrl-C or `job cancel`.",
    }
    Skipped {
        HostDisabled = "The job's inventory has disabled the host, or no longer has its `env`.",
        NotStarted = "A rollout stopped, or the command ended, before this work was started.",
    }
    Unknown {
        LinkLost = "Contact was lost after the work may have started.",
        StopUnconfirmed = "We told the work to stop, and did not see it stop.",
    }
}

impl FaultCode {
    /// Whether the host can run no task at all. Such a code also means that no prompt was sent.
    pub fn is_unfit_host(self) -> bool {
        use FaultCode::*;
        self.status() == Status::Unreachable
            || matches!(self, LaunchFailed | CwdMissing | CodexMissing | ToyboxMissing)
            || matches!(self, StartFailed | ProtocolMismatch | Unsupported | HostDisabled)
            || matches!(self, OptionRefused | StateUnwritable)
    }
}
