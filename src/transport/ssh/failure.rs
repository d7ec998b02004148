//! Why one attempt at a connection failed, and so whether another is worth making.

use super::NewKey;
use crate::protocol::{Code, Fault};

#[derive(Clone, Debug)]
pub enum Failure {
    Final(Fault),
    /// The far side hung up without a reason, as a busy sshd does.
    Dropped(Fault),
    /// The host, or a jump host before it, has a key that is not on file.
    Unknown(Box<NewKey>),
}

impl Failure {
    /// This failure of the jump host `name`, as the hosts behind it report it.
    pub fn of_jump_host(self, name: &str) -> Self {
        match self {
            Self::Final(mut fault) | Self::Dropped(mut fault) => {
                fault.message = format!("jump host {name}: {}", fault.message);
                Self::Final(fault)
            }
            Self::Unknown(mut key) => {
                key.jump_host.get_or_insert_with(|| name.to_owned());
                Self::Unknown(key)
            }
        }
    }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::Final(fault)
    }
}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Final(fault) | Failure::Dropped(fault) => fault,
            Failure::Unknown(key) => key.fault(),
        }
    }
}

/// Messages and hints leave out the host's name and address, so that equal failures fold.
pub fn cannot_connect(message: impl Into<String>) -> Fault {
    Fault::new(Code::ConnectFailed, message).hint(
        "`codex-fleet hosts list` shows where the host leads; `ssh -v HOST true` shows each step",
    )
}

pub const USE_OPENSSH: &str =
    r#"to go through OpenSSH, give the host `connect = ["ssh", "-T", "HOST"]` in the inventory"#;

pub fn unsupported(what: impl std::fmt::Display) -> Fault {
    Fault::new(Code::SshConfig, format!("the native SSH client cannot honour {what}"))
        .hint(USE_OPENSSH)
}

pub fn bad_config(message: impl Into<String>) -> Fault {
    Fault::new(Code::SshConfig, message)
        .hint("mend ssh_config; `ssh -G HOST` shows how OpenSSH reads it")
}
