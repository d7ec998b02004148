//! Classifies a failed connection attempt, which decides whether we retry, share or fall back.

use super::NewHostKey;
use crate::protocol::{Fault, FaultCode};

pub type ConnectResult<T> = Result<T, ConnectFailure>;

#[derive(Clone, Debug)]
pub enum ConnectFailure {
    Final(Fault),
    /// The host refused us, or we refused its key. Its sshd may penalise this machine for that.
    Refused(Fault),
    /// The `ssh` in a ProxyCommand was refused by its bastion, or refused the bastion's key.
    ProxyRefused(Fault),
    /// The server hung up before it sent its version, as a busy sshd does. There is no penalty.
    Dropped(Fault),
    /// The host, or one of its jump hosts, has a key that known_hosts lacks.
    UnknownKey(Box<NewHostKey>),
    /// The system's `ssh` may succeed. We have not refused any key of the host.
    NeedsSsh {
        /// Completes "through the system's ssh, because …".
        reason: String,
        /// What to report on a machine that has no `ssh`.
        otherwise: Fault,
        /// Whether the cause lies in the handshake, which is the same at all addresses of an sshd.
        at_any_address: bool,
    },
}

impl ConnectFailure {
    /// The failure for a setting that the native client does not support.
    pub fn unsupported(reason: String) -> Self {
        Self::needs_ssh(FaultCode::SshConfig, reason)
    }

    /// `code` is that of the fault on a machine that has no `ssh`.
    pub fn needs_ssh(code: FaultCode, reason: String) -> Self {
        let otherwise = Fault::new(code, format!("{reason}, and `ssh` is not on PATH"))
            .hint("install OpenSSH's client; codex-fleet then goes through it by itself");
        Self::NeedsSsh { reason, otherwise, at_any_address: false }
    }

    /// Marks a need for `ssh` that the handshake has shown.
    #[must_use]
    pub fn in_handshake(mut self) -> Self {
        if let Self::NeedsSsh { at_any_address, .. } = &mut self {
            *at_any_address = true;
        }
        self
    }

    /// Whether the same attempt would fail again and be penalised.
    pub fn is_refusal(&self) -> bool {
        match self {
            Self::Refused(_) | Self::ProxyRefused(_) => true,
            Self::UnknownKey(key) => key.jump_host.is_none(),
            Self::Final(_) | Self::Dropped(_) | Self::NeedsSsh { .. } => false,
        }
    }

    /// Converts a failure of the jump host `name` into the failure of a host behind it.
    pub fn of_jump_host(self, name: &str) -> Self {
        match self {
            Self::UnknownKey(mut key) => {
                key.jump_host.get_or_insert_with(|| name.to_owned());
                Self::UnknownKey(key)
            }
            other => {
                let fault = Fault::from(other);
                Self::Final(Fault { message: format!("jump host {name}: {fault}"), ..fault })
            }
        }
    }
}

impl From<Fault> for ConnectFailure {
    fn from(fault: Fault) -> Self {
        Self::Final(fault)
    }
}

impl From<ConnectFailure> for Fault {
    fn from(failure: ConnectFailure) -> Self {
        match failure {
            ConnectFailure::Final(fault)
            | ConnectFailure::Refused(fault)
            | ConnectFailure::ProxyRefused(fault)
            | ConnectFailure::Dropped(fault) => fault,
            ConnectFailure::NeedsSsh { otherwise, .. } => otherwise,
            ConnectFailure::UnknownKey(key) => key.fault(),
        }
    }
}
