//! What went wrong for one host, in the form that is stored, sent and printed.

use serde::{Deserialize, Serialize};

use super::Status;

/// A cause that scripts can match on, words for a person, and the cure when we know it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    pub code: Code,
    pub message: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
}

impl Fault {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), hint: None }
    }

    #[must_use]
    pub fn hint(mut self, hint: impl Into<String>) -> Self {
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
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum Code {
            $($(#[doc = $meaning] $name,)*)*
            /// Sent by a later release.
            #[serde(other)]
            Other,
        }

        impl Code {
            pub const ALL: &[(Code, &str)] = &[$($((Code::$name, $meaning),)*)*];

            /// The status of a host that ends with this code.
            pub fn status(self) -> Status {
                match self {
                    $($(Code::$name => Status::$status,)*)*
                    Code::Other => Status::Failed,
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
        SshConfig = "ssh_config is invalid, or has an option that the native client cannot honour.",
    }
    Failed {
        LaunchFailed = "The account's shell did not run the launch script.",
        Internal = "A bug in codex-fleet.",
    }
    Unknown {
        LinkLost = "Contact was lost after the work may have started.",
    }
}

impl std::fmt::Display for Code {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}
