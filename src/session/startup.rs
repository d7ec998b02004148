//! Sends the launch script to a host's `sh` and waits for its report. Returns the process with the
//! login's output skipped, or a fault that explains why no report came.

use std::io::Cursor;
use std::time::Duration;

use bytes::BytesMut;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::process::{NOISE_LIMIT, masked_tail, read_more};
use super::report::{self, LaunchFacts};
use crate::protocol::{Fault, FaultCode};
use crate::transport::{ConnectNotices, HostLink, HostProcess, HostRoute, ProcessExit};

/// A login that prints something and then stalls this long may be waiting for the user.
const NOTICE_DELAY: Duration = Duration::from_secs(1);

/// A process whose launch script has reported. Its streams start after the login's output.
pub(super) struct LaunchedShell {
    pub process: HostProcess,
    pub facts: LaunchFacts,
}

/// A shell that has been started, and the launch script that it is still to be sent.
pub(super) struct PendingLaunch {
    pub process: HostProcess,
    pub script: String,
    pub marker: String,
    /// Whether a shell on this host has answered before, so that silence means a dead link.
    pub has_answered_before: bool,
    /// Whether the script goes on to do work that matters without waiting for us.
    pub starts_work: bool,
    pub link: HostLink,
}

enum StartupFailure {
    Silent,
    Noisy,
    Ended(ProcessExit),
}

pub(super) async fn start(
    launch: PendingLaunch,
    route: &HostRoute,
    limit: Duration,
    notices: ConnectNotices,
) -> Result<LaunchedShell, Fault> {
    let PendingLaunch { mut process, script, marker, has_answered_before, starts_work, link } =
        launch;
    let mut out = BytesMut::new();
    let mut err = BytesMut::new();
    let stderr_marker = format!("{marker}-stderr");
    let HostProcess { stdin, stdout, stderr, exit } = &mut process;
    let send = async {
        // A write fails only if the shell has ended, and then its output explains more.
        let _ = stdin.write_all(script.as_bytes()).await;
        let _ = stdin.flush().await;
        std::future::pending().await
    };
    let receive = async {
        let mut stdout_open = true;
        let mut stderr_open = true;
        while stdout_open || stderr_open {
            let already_shown = err.len();
            tokio::select! {
                more = read_more(stdout, &mut out), if stdout_open => stdout_open = more,
                more = read_more(stderr, &mut err), if stderr_open => stderr_open = more,
            }
            // Show only stderr: a terminal would echo our script and its `env` on stdout.
            if report::marker_end(&err, &stderr_marker).is_none() {
                notices.append(&err[already_shown..]);
            }
            // The stderr marker is printed first, but can arrive later, or merged into stdout.
            let has_stderr_marker =
                |bytes: &[u8]| report::marker_end(bytes, &stderr_marker).is_some();
            if let Some(found) = report::find(&out, &marker)
                && (!stderr_open || has_stderr_marker(&err) || has_stderr_marker(&out))
            {
                return Ok(found);
            }
            if out.len() + err.len() > NOISE_LIMIT {
                return Err(StartupFailure::Noisy);
            }
        }
        Err(StartupFailure::Ended(exit.await))
    };
    let found = tokio::select! {
        never = send => never,
        found = receive => found,
        never = notices.show_while_waiting(NOTICE_DELAY) => match never {},
        () = link.time_limit(limit) => Err(StartupFailure::Silent),
    };
    match found {
        Ok((facts, end)) => {
            let stderr_end = report::marker_end(&err, &stderr_marker).unwrap_or(0);
            process.stdout = Box::pin(Cursor::new(out[end..].to_vec()).chain(process.stdout));
            process.stderr =
                Box::pin(Cursor::new(err[stderr_end..].to_vec()).chain(process.stderr));
            Ok(LaunchedShell { process, facts: facts? })
        }
        Err(failure) => {
            let errors = masked_tail(&err);
            // The script reports before it starts the work, so an exit with no report shows that it has not.
            let may_have_started =
                starts_work && !matches!(failure, StartupFailure::Ended(ProcessExit::Code(_)));
            let fault = match route {
                _ if may_have_started => {
                    Fault::new(FaultCode::LinkLost, explain_login(failure, limit).message)
                }
                HostRoute::Command(_) => explain_command(failure, limit, &errors),
                // A session that was opened ahead of need shows only now that its link is dead.
                HostRoute::Ssh(_)
                    if has_answered_before && matches!(failure, StartupFailure::Silent) =>
                {
                    let message = format!("the host opened no session in {limit:?}");
                    Fault::new(FaultCode::ConnectTimeout, message)
                }
                HostRoute::Local | HostRoute::Ssh(_) => explain_login(failure, limit),
            };
            Err(fault.quoting(&masked_tail(&out)).quoting(&errors))
        }
    }
}

fn explain_login(failure: StartupFailure, limit: Duration) -> Fault {
    let message = match failure {
        StartupFailure::Ended(ProcessExit::Lost(reason)) => {
            let message = format!("the connection was lost: {reason}");
            return Fault::new(FaultCode::ConnectFailed, message);
        }
        StartupFailure::Noisy => "the login printed over 1 MiB before it ran anything".to_owned(),
        StartupFailure::Silent => format!("the shell did not run our script within {limit:?}"),
        StartupFailure::Ended(exit) => format!("the shell {exit} before it ran our script"),
    };
    Fault::new(FaultCode::LaunchFailed, message).hint(
        "`echo 'echo ok' | ssh HOST sh` must print ok; look at the account's login shell, its rc \
         files and any forced command",
    )
}

/// `errors` is what the `connect` command printed on stderr.
fn explain_command(failure: StartupFailure, limit: Duration, errors: &str) -> Fault {
    const TRY_IT: &str = "`echo 'echo ok' | COMMAND sh` must print ok, where COMMAND is the host's \
        `connect`";
    const NEEDS_STDIN: &str = "with `sh` added, the `connect` command must start a shell that \
        reads stdin (kubectl and docker need -i, and no -t)";
    let has_printed = !errors.trim().is_empty();
    let wants_terminal = errors.contains(" TTY");
    match failure {
        StartupFailure::Noisy | StartupFailure::Ended(ProcessExit::Lost(_)) => {
            explain_login(failure, limit)
        }
        StartupFailure::Silent => {
            let message = format!("the `connect` command gave no shell in {limit:?}");
            Fault::new(FaultCode::ConnectTimeout, message).hint(if has_printed {
                ConnectNotices::TIMEOUT_HINT.to_owned()
            } else {
                format!("raise `--connect-timeout` if it is only slow; {TRY_IT}")
            })
        }
        // 126 and 127 come from the host, so it was reached but cannot run `sh`.
        StartupFailure::Ended(exit @ ProcessExit::Code(code @ (0 | 126 | 127))) => {
            let message = format!("the `connect` command {exit} and ran nothing");
            Fault::new(FaultCode::LaunchFailed, message).hint(match code {
                0 => NEEDS_STDIN.to_owned(),
                _ => {
                    format!("a program that it runs is missing, perhaps the host's `sh`; {TRY_IT}")
                }
            })
        }
        StartupFailure::Ended(exit) => {
            let hint = match (wants_terminal, has_printed) {
                (true, _) => NEEDS_STDIN.to_owned(),
                (false, true) => format!("fix what the command reports above; then {TRY_IT}"),
                (false, false) => TRY_IT.to_owned(),
            };
            Fault::new(FaultCode::ConnectFailed, format!("the `connect` command {exit}")).hint(hint)
        }
    }
}
