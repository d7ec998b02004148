//! faults

use crate::protocol::{Code, Fault, hint};

/// What sshd says, since 9.8, in place of its version to a connection that it drops.
const NOT_ALLOWED: &str = "Not allowed at this time";

/// Messages and hints leave out the host's name and address, so that equal failures fold.
pub fn cannot_connect(message: impl Into<String>) -> Fault {
    Fault::new(Code::ConnectFailed, message)
        .hint(hint![HostsList, " shows where the host leads; `ssh -v HOST true` shows each step"])
}

/// Whether `words` are what an sshd says when it drops a connection that it has just accepted.
pub fn is_drop_notice(words: &str) -> bool {
    words.contains(NOT_ALLOWED) || words.contains("Exceeded MaxStartups")
}

/// The host hung up before it gave its version, having said `words`.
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
    Fault::new(Code::SshConfig, message)
        .hint("mend ssh_config; `ssh -G HOST` shows how OpenSSH reads it")
}
