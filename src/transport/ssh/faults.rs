//! Builds the faults that several parts of the SSH client report. Their messages leave out the
//! host's name and address, so that the output can group hosts that failed in the same way.

use crate::protocol::{Fault, FaultCode, hint};

/// Since 9.8, sshd sends this in place of its version when it drops a connection.
const NOT_ALLOWED: &str = "Not allowed at this time";

pub fn cannot_connect(message: impl Into<String>) -> Fault {
    Fault::new(FaultCode::ConnectFailed, message)
        .hint(hint![HostsList, " shows where the host leads; `ssh -v HOST true` shows each step"])
}

/// Whether `words` are what sshd sends when it drops a new connection.
pub fn is_drop_notice(words: &str) -> bool {
    words.contains(NOT_ALLOWED) || words.contains("Exceeded MaxStartups")
}

/// The fault for a host that sent `words` and hung up before it sent its version.
pub fn dropped_fault(words: &str) -> Fault {
    if words.contains(NOT_ALLOWED) {
        let message = "the host's sshd is blocking this machine for now: it does so after failed \
            logins (PerSourcePenalties), or while it is too busy (MaxStartups)";
        return cannot_connect(message).hint(
            "a penalty ends by itself, in 15 s to 10 minutes, and blocks your own `ssh` until then; \
             sshd's log names the cause",
        );
    }
    cannot_connect("the host closed the connection before the SSH handshake ended").hint(
        "it may be busy or blocking this machine: lower `--parallel`, or see MaxStartups and \
         PerSourcePenalties in `sshd -T` on the host",
    )
}

pub fn bad_config(message: impl Into<String>) -> Fault {
    Fault::new(FaultCode::SshConfig, message)
        .hint("fix ssh_config; `ssh -G HOST` shows how OpenSSH reads it")
}
