//! A host's `sh` that is started before any command needs it, and the ticket that it must claim before
//! it runs anything. Sending it a script then costs no round trip of its own, and no login shell.

use std::time::{Duration, Instant, SystemTime};

use bytes::BytesMut;
use futures::FutureExt;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

use crate::clock;
use crate::protocol::STATE_PATH;
use crate::text::quote;
use crate::transport::HostProcess;
use crate::transport::ssh::hop::HopConnection;
use crate::transport::ssh::timer::ConnectTimer;

/// The most bytes that a login may print before a shell's answer.
const NOISE_LIMIT: u64 = 1 << 20;
/// How long a shell that is no longer needed has to remove its ticket.
const DISMISS_LIMIT: Duration = Duration::from_secs(2);
/// Allows for the time in which a new shell starts and reads its first line.
const START_ALLOWANCE: Duration = Duration::from_secs(15);

pub struct WaitingShell {
    process: HostProcess,
    ticket: String,
    /// The first of these clocks stands still while this machine sleeps.
    ready_at: (Instant, SystemTime),
}

impl WaitingShell {
    /// `None` if the host allows no more sessions, or cannot store a ticket.
    pub async fn start(hop: HopConnection, limit: Duration, prunes: bool) -> Option<Self> {
        let mut process = hop.exec("sh", &ConnectTimer::new(limit)).await.ok()??;
        let ticket = format!("{:016x}", fastrand::u64(..));
        let path = ticket_path(&ticket);
        let prune = if prunes { format!("cf_prune {path}; ") } else { String::new() };
        send(&mut process, &with_functions(&format!("{prune}cf_issue {path}"))).await;
        let HostProcess { stdout, stderr, .. } = &mut process;
        let issued = clock::timeout(limit, read_answer(stdout, stderr, &ticket)).await;
        let ready_at = (Instant::now(), SystemTime::now());
        matches!(issued, Ok(Some((true, _)))).then_some(Self { process, ticket, ready_at })
    }

    pub fn has_slept(&self) -> bool {
        let (running, wall) = self.ready_at;
        wall.elapsed().is_ok_and(|passed| passed > running.elapsed() + Duration::from_secs(1))
    }

    /// Tells the shell to claim its ticket, and returns both. `None` if the shell has ended.
    pub async fn claim(mut self) -> Option<(HostProcess, String)> {
        if (&mut self.process.exit).now_or_never().is_some() {
            return None;
        }
        send(&mut self.process, &format!("cf_claim {}\n", ticket_path(&self.ticket))).await;
        Some((self.process, self.ticket))
    }

    pub async fn dismiss(mut self, last_script: &str) {
        send(
            &mut self.process,
            &format!("{last_script}\nexec rm -f {}\n", ticket_path(&self.ticket)),
        )
        .await;
        let _ = clock::timeout(DISMISS_LIMIT, self.process.exit).await;
    }
}

/// Tells a new shell to claim the ticket that another was told to claim at the time `asked`.
pub async fn claim_instead(process: &mut HostProcess, ticket: &str, asked: SystemTime) {
    let seconds = (asked.elapsed().unwrap_or_default() + START_ALLOWANCE).as_secs();
    let call = format!("cf_claim_instead {} {seconds}", ticket_path(ticket));
    send(process, &with_functions(&call)).await;
}

/// The shell's answer about `ticket`, and the output that followed it. `None` if no answer comes. The
/// shell answers before it runs anything, so what came on stdout before that is the login's noise.
pub async fn read_answer(
    stdout: &mut (impl AsyncRead + Unpin),
    stderr: &mut (impl AsyncRead + Unpin),
    ticket: &str,
) -> Option<(bool, BytesMut)> {
    let mut stdout = stdout.take(NOISE_LIMIT);
    let find = async {
        let mut bytes = BytesMut::new();
        while stdout.read_buf(&mut bytes).await.ok()? > 0 {
            for (sign, is_granted) in [('+', true), ('-', false)] {
                let answer = format!("{ticket}{sign}\0");
                if let Some(start) = memchr::memmem::find(&bytes, answer.as_bytes()) {
                    return Some((is_granted, bytes.split_off(start + answer.len())));
                }
            }
        }
        None
    };
    let discard = async {
        let _ = tokio::io::copy(stderr, &mut tokio::io::sink()).await;
        std::future::pending().await
    };
    tokio::select! {
        answer = find => answer,
        never = discard => never,
    }
}

/// A write fails only if the shell has ended, and then it gives no answer.
async fn send(process: &mut HostProcess, text: &str) {
    let _ = process.stdin.write_all(text.as_bytes()).await;
}

/// Starts with blank lines, in case a `read` in an rc file consumes some.
fn with_functions(call: &str) -> String {
    format!("{}{}{call}\n", "\n".repeat(8), include_str!("waiting.sh"))
}

/// One shell word. The folder is in the home, so that a ticket outlasts a reboot.
fn ticket_path(ticket: &str) -> String {
    format!("\"$HOME/{STATE_PATH}/tickets/\"{}", quote(ticket))
}
