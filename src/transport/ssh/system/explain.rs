//! Turns the stderr of a failed `ssh` into the failure that the native client would report. A
//! banner can imitate the words that we look for, but that changes only which failure is reported.

use super::{SshInvocation, THROUGH_SSH};
use crate::protocol::{Fault, FaultCode, Hint, hint};
use crate::text::quote;
use crate::transport::ssh::failure::ConnectFailure;
use crate::transport::ssh::faults::{cannot_connect, dropped_fault};

const QUOTED_LINES: usize = 8;

/// What `ssh -W` prints when the jump host does not open the tunnel.
pub const TUNNEL_REFUSED: &str = "Stdio forwarding request failed";

pub fn no_tunnel(port: u16) -> Fault {
    cannot_connect(format!("the jump host cannot reach the host's port {port}, or may not"))
        .hint("check that the host is up, and see AllowTcpForwarding in `sshd -T` on the jump host")
}

/// Whether `words` show that an `ssh` reached a server, and that one side refused the other.
pub fn is_refusal_by_ssh(words: &str) -> bool {
    is_refused_login(words) || words.contains("Host key verification failed")
}

fn is_refused_login(words: &str) -> bool {
    words.contains("Permission denied (") || words.contains("Too many authentication failures")
}

pub(super) fn failure(
    invocation: &SshInvocation,
    code: Option<i32>,
    words: &str,
) -> ConnectFailure {
    let lines: Vec<_> = words.lines().filter(|line| !line.starts_with('@')).collect();
    let last_lines = lines[lines.len().saturating_sub(QUOTED_LINES)..].join("\n");
    // Remove the host's name, so that the output can group hosts that failed in the same way.
    let host = &invocation.options.hostname;
    let last_lines = last_lines.replace(&format!("@{host}: "), "@HOST: ");
    let last_lines = last_lines.replace(&format!(" {host} port "), " HOST port ");
    let detailed = |fault: Fault| {
        let route = format!("we went {THROUGH_SSH}{}", invocation.reason);
        fault.quoting(&route).quoting(&last_lines)
    };
    let refused = |code, message: &str, hint: Hint| {
        ConnectFailure::Refused(detailed(Fault::new(code, message).hint(hint)))
    };
    let closing = ["_exchange_identification", "Connection closed by", "Connection reset by"];
    let is_of_closing = |line: &&str| closing.iter().any(|words| line.contains(words));
    // `ssh` never saw the host's version, so any other text comes from a proxy.
    let ended_early = words.contains("_exchange_identification: Connection ")
        || words.contains("_exchange_identification: read: ");
    if ended_early && lines.iter().all(is_of_closing) {
        ConnectFailure::Dropped(detailed(dropped_fault(words)))
    } else if ended_early && words.contains(TUNNEL_REFUSED) {
        ConnectFailure::Final(detailed(no_tunnel(invocation.options.port)))
    } else if ended_early {
        let fault = detailed(cannot_connect("ProxyCommand ended before the SSH handshake did"));
        if is_refusal_by_ssh(words) {
            ConnectFailure::ProxyRefused(fault)
        } else {
            ConnectFailure::Final(fault)
        }
    } else if words.contains("REVOKED HOST KEY") || words.contains(" revoked by file ") {
        let hint = hint!["give the host a new key, then run ", HostsTrust];
        refused(FaultCode::HostKeyRevoked, "the host's key, or its signer's, is revoked", hint)
    } else if words.contains("IDENTIFICATION HAS CHANGED") {
        let message = "the host's key has changed; someone may be intercepting the connection";
        let name = quote(&invocation.options.known_hosts_name()).to_string();
        let advice = format!("if you know why it changed, run `ssh-keygen -R {name}`, then ");
        refused(FaultCode::HostKeyChanged, message, hint![advice, HostsTrust])
    } else if words.contains("Error checking host key") {
        let hint = hint!["make sure that the RevokedHostKeys file exists and can be read"];
        refused(FaultCode::SshConfig, "the host's key could not be checked", hint)
    } else if words.contains("Host key verification failed") {
        let hint = hint!["run ", HostsTrust, " on these hosts, and check the fingerprints"];
        refused(FaultCode::HostKeyUnknown, "the host's key is not in known_hosts", hint)
    } else if is_refused_login(words) {
        let message = format!("the host did not let {} in", invocation.options.user);
        let hint = hint!["`ssh -v HOST true` shows which logins were tried"];
        refused(FaultCode::AuthFailed, &message, hint)
    } else if code.is_some_and(|code| code != 255) {
        let fault = cannot_connect("the account's shell ended as soon as we had logged in")
            .hint("`echo 'echo ok' | ssh HOST sh` must print ok");
        ConnectFailure::Final(detailed(fault))
    } else if words.contains("Connection closed by ") {
        let fault = cannot_connect("the host closed the connection before a login");
        ConnectFailure::Refused(detailed(fault))
    } else {
        ConnectFailure::Final(detailed(cannot_connect("`ssh` could not connect")))
    }
}
