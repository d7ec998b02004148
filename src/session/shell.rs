//! A host's `sh`, from its start to the launch marker.

use std::time::Duration;

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

use super::marker::{self, Facts};
use crate::protocol::{Code, Fault};
use crate::transport::{Exit, Process, Remarks, Route};

/// How much a login may print before the marker, or a toybox between two messages.
pub(super) const NOISE_LIMIT: usize = 1 << 20;

/// How long a process gets to end once it has been told to.
pub(super) const GRACE: Duration = Duration::from_secs(5);

/// A start that is still going on so long after it printed something may be waiting for the user.
const REMARK_DELAY: Duration = Duration::from_secs(1);

/// A process whose launch script has reported. Its streams are past the login's noise.
pub(super) struct Shell {
    pub process: Process,
    pub facts: Facts,
}

enum Trouble {
    Silent,
    Noisy,
    Ended(Exit),
}

pub(super) async fn start(
    mut process: Process,
    route: &Route,
    script: &str,
    mark: &str,
    limit: Duration,
    remarks: Remarks,
) -> Result<Shell, Fault> {
    let (mut out, mut err) = (BytesMut::new(), BytesMut::new());
    let stderr_mark = format!("{mark}-stderr");
    let Process { stdin, stdout, stderr, exit } = &mut process;
    let send = async {
        // If this fails the shell has ended, and what it printed says more than the error would.
        let _ = stdin.write_all(script.as_bytes()).await;
        let _ = stdin.flush().await;
        std::future::pending().await
    };
    let receive = async {
        let (mut out_open, mut err_open) = (true, true);
        while out_open || err_open {
            let heard = err.len();
            tokio::select! {
                more = fill(stdout, &mut out), if out_open => out_open = more,
                more = fill(stderr, &mut err), if err_open => err_open = more,
            }
            // Not stdout: a terminal would echo our script there, with the host's `env` in it.
            if marker::after(&err, &stderr_mark).is_none() {
                remarks.hear(&err[heard..]);
            }
            // The mark on stderr is printed first, but may still be in its pipe, or in the other.
            if let Some(found) = marker::find(&out, mark)
                && (!err_open
                    || [&err, &out].iter().any(|b| marker::after(b, &stderr_mark).is_some()))
            {
                return Ok(found);
            }
            if out.len() + err.len() > NOISE_LIMIT {
                return Err(Trouble::Noisy);
            }
        }
        Err(Trouble::Ended(exit.await))
    };
    let found = tokio::select! {
        never = send => never,
        found = receive => found,
        never = remarks.show_while_waiting(REMARK_DELAY) => match never {},
        () = crate::clock::sleep(limit) => Err(Trouble::Silent),
    };
    match found {
        Ok((facts, end)) => {
            out.advance(end);
            err.advance(marker::after(&err, &stderr_mark).unwrap_or(0));
            process.stdout =
                Box::pin(AsyncReadExt::chain(std::io::Cursor::new(out.to_vec()), process.stdout));
            process.stderr =
                Box::pin(AsyncReadExt::chain(std::io::Cursor::new(err.to_vec()), process.stderr));
            Ok(Shell { process, facts: facts? })
        }
        Err(trouble) => {
            let errors = tail(&err);
            let fault = match route {
                Route::Command(_) => explain_command(trouble, limit, &errors),
                Route::Local | Route::Ssh(_) => explain_login(trouble, limit),
            };
            Err(fault.quoting(&tail(&out)).quoting(&errors))
        }
    }
}

/// Reads some more, and says whether there may be more still.
pub(super) async fn fill(stream: &mut (impl AsyncRead + Unpin), bytes: &mut BytesMut) -> bool {
    bytes.reserve(1024);
    stream.read_buf(bytes).await.is_ok_and(|read| read > 0)
}

/// The end of what a process printed: enough to explain a failure.
pub(super) fn tail(bytes: &[u8]) -> String {
    // Masked before it is cut, lest the cut part a secret from what gives it away.
    let text = String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(8192)..]);
    let text = crate::text::mask_secrets(&text);
    text[text.ceil_char_boundary(text.len().saturating_sub(2048))..].to_owned()
}

fn explain_login(trouble: Trouble, limit: Duration) -> Fault {
    let message = match trouble {
        Trouble::Ended(Exit::Lost(reason)) => {
            return Fault::new(Code::ConnectFailed, format!("the connection was lost: {reason}"));
        }
        Trouble::Noisy => "the login printed over 1 MiB before it ran anything".to_owned(),
        Trouble::Silent => format!("the shell did not run our script within {limit:?}"),
        Trouble::Ended(exit) => format!("the shell {exit} before it ran our script"),
    };
    Fault::new(Code::LaunchFailed, message).hint(
        "`echo 'echo ok' | ssh HOST sh` must print ok; look at the account's login shell, its rc \
         files and any forced command",
    )
}

/// `errors` is what the `connect` command printed on stderr.
fn explain_command(trouble: Trouble, limit: Duration, errors: &str) -> Fault {
    const TRY_IT: &str = "`echo 'echo ok' | COMMAND sh` must print ok, where COMMAND is the host's \
        `connect`";
    const NEEDS_STDIN: &str = "with `sh` added, the `connect` command must start a shell that \
        reads stdin (kubectl and docker need -i, and no -t)";
    let has_spoken = !errors.trim().is_empty();
    let wants_terminal = errors.contains(" TTY");
    match trouble {
        Trouble::Noisy | Trouble::Ended(Exit::Lost(_)) => explain_login(trouble, limit),
        Trouble::Silent => {
            let message = format!("the `connect` command gave no shell in {limit:?}");
            Fault::new(Code::ConnectTimeout, message).hint(if has_spoken {
                Remarks::TIMEOUT_HINT.to_owned()
            } else {
                format!("raise `--connect-timeout` if it is only slow; {TRY_IT}")
            })
        }
        // 126 and 127 come from the far side: it was reached, and cannot run `sh`.
        Trouble::Ended(exit @ Exit::Code(code @ (0 | 126 | 127))) => {
            let message = format!("the `connect` command {exit} and ran nothing");
            Fault::new(Code::LaunchFailed, message).hint(match code {
                0 => NEEDS_STDIN.to_owned(),
                _ => {
                    format!("a program that it runs is missing, perhaps the host's `sh`; {TRY_IT}")
                }
            })
        }
        Trouble::Ended(exit) => {
            let fault = Fault::new(Code::ConnectFailed, format!("the `connect` command {exit}"));
            fault.hint(match (wants_terminal, has_spoken) {
                (true, _) => NEEDS_STDIN.to_owned(),
                (false, true) => format!("mend what the command reports above; then {TRY_IT}"),
                (false, false) => TRY_IT.to_owned(),
            })
        }
    }
}
