//! Collects notices: an SSH banner or a command's stderr that arrives while we wait to connect. It
//! receives raw bytes and shows printable lines to the user, because they may hold a sign-in link
//! that the connection is waiting for. A notice's source is a host or a `connect` command.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use dashmap::DashMap;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::Child;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::text::{mask_secrets, one_line, printable};

const KEPT_BYTES: usize = 4096;
/// The most bytes that one wait may print on the user's terminal.
const SHOWN_BYTES: usize = 4 * KEPT_BYTES;
/// How many shown texts are remembered, so that a banner which all hosts share is shown once.
const REMEMBERED_TEXTS: usize = 1000;
const ROUTE_LIMIT: usize = 16;

/// Shows printable lines to the user. A call may block.
pub type NoticeSink = Arc<dyn Fn(&str) + Send + Sync>;

/// Creates the [`ConnectNotices`] of each wait, and keeps the latest notices of each source.
pub struct NoticeRegistry {
    output: Option<Arc<NoticeOutput>>,
    latest: Arc<LatestNotices>,
    jump_hosts: DashMap<String, String>,
}

/// The wait in which each source last sent a notice. One source can have many waits at once.
type LatestNotices = DashMap<String, watch::Sender<ReceivedBytes>>;

struct NoticeOutput {
    sink: NoticeSink,
    shown: Mutex<HashSet<String>>,
}

/// The notices of one wait. Clones share them. The default value shows nothing to the user.
#[derive(Clone, Default)]
pub struct ConnectNotices {
    source: Arc<str>,
    output: Option<Arc<NoticeOutput>>,
    received: watch::Sender<ReceivedBytes>,
    latest: Arc<LatestNotices>,
}

#[derive(Default)]
struct ReceivedBytes {
    bytes: Vec<u8>,
    /// How many bytes at the end have not been shown.
    unshown: usize,
    total_shown: usize,
}

impl NoticeRegistry {
    pub fn new(sink: Option<NoticeSink>) -> Self {
        let output = sink.map(|sink| Arc::new(NoticeOutput { sink, shown: Mutex::default() }));
        Self { output, latest: Arc::default(), jump_hosts: DashMap::new() }
    }

    pub fn start_wait(&self, source: &str) -> ConnectNotices {
        let output = self.output.clone();
        let latest = self.latest.clone();
        ConnectNotices { source: source.into(), output, received: watch::Sender::default(), latest }
    }

    pub fn set_jump_host(&self, source: impl ToString, jump_host: impl ToString) {
        self.jump_hosts.insert(source.to_string(), jump_host.to_string());
    }

    /// The latest notices of `source`, or else those of its nearest jump host that sent any.
    pub fn latest_text(&self, source: &str) -> String {
        let jump_host = |source: &String| Some(self.jump_hosts.get(source)?.clone());
        // The route can loop, since two ssh_config files can each put one host behind the other.
        let route = std::iter::successors(Some(source.to_owned()), jump_host).take(ROUTE_LIMIT);
        let mut words = route.filter_map(|source| Some(self.latest.get(&source)?.borrow().text()));
        words.find(|words| !words.is_empty()).unwrap_or_default()
    }
}

impl ConnectNotices {
    /// The hint for a timeout that quotes notices.
    pub const TIMEOUT_HINT: &str = "if those words ask you to do something, such as to sign in, \
        do it while we wait; `--connect-timeout` gives you longer";

    pub fn append(&self, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        self.latest.insert(self.source.to_string(), self.received.clone());
        self.received.send_modify(|received| {
            received.bytes.extend(bytes);
            received.bytes.drain(..received.bytes.len().saturating_sub(KEPT_BYTES));
            received.unshown = received.bytes.len().min(received.unshown + bytes.len());
        });
    }

    pub fn append_line(&self, text: &str) {
        if !text.trim().is_empty() {
            tracing::debug!(source = self.label(), text = one_line(text, 500), "notice");
            self.append(format!("{}\n", text.trim()).as_bytes());
        }
    }

    pub async fn append_stream(self, mut stream: impl AsyncRead + Unpin) {
        let mut buffer = [0; 512];
        while let Ok(count @ 1..) = stream.read(&mut buffer).await {
            let text = String::from_utf8_lossy(&buffer[..count]);
            tracing::debug!(source = self.label(), text = one_line(&text, 512), "notice");
            self.append(&buffer[..count]);
        }
    }

    /// Discards the notices of an attempt that has ended.
    pub fn clear(&self) {
        self.received.send_modify(|received| {
            received.bytes.clear();
            received.unshown = 0;
        });
    }

    pub fn text(&self) -> String {
        self.received.borrow().text()
    }

    /// Shows each notice if we are still waiting `delay` after it came. The delay keeps an ordinary
    /// legal banner, which asks nothing of the user, off the terminal.
    pub async fn show_while_waiting(&self, delay: Duration) -> Infallible {
        let mut changes = self.received.subscribe();
        loop {
            let _ = changes.wait_for(|received| received.unshown > 0).await;
            let cleared = changes.wait_for(|received| received.unshown == 0);
            if tokio::time::timeout(delay, cleared).await.is_err() {
                self.show().await;
            }
        }
    }

    /// Shows the notices not yet shown. Secrets are not masked, since a sign-in link holds one.
    pub async fn show(&self) {
        let mut text = String::new();
        self.received.send_modify(|received| {
            let start = received.bytes.len() - std::mem::take(&mut received.unshown);
            if received.total_shown < SHOWN_BYTES {
                text = printable(&String::from_utf8_lossy(&received.bytes[start..]));
                received.total_shown += text.len();
            }
        });
        let Some(output) = self.output.clone() else { return };
        if text.trim().is_empty() || !output.is_new(&text) {
            return;
        }
        // Each line names its source, so that a host cannot imitate us or another host.
        let label = self.label();
        let lines = text.lines().filter(|line| !line.trim().is_empty());
        let lines: Vec<_> = lines.map(|line| format!("({label}) {}", line.trim_end())).collect();
        let _ = tokio::task::spawn_blocking(move || (output.sink)(&lines.join("\n"))).await;
    }

    fn label(&self) -> String {
        one_line(&mask_secrets(&self.source), 60)
    }
}

/// Copies a child's stderr into the notices of a connection attempt.
pub struct StderrReader {
    notices: ConnectNotices,
    task: JoinHandle<()>,
}

impl StderrReader {
    pub fn start(child: &mut Child, notices: &ConnectNotices) -> Self {
        let stderr = child.stderr.take().expect("stderr is piped");
        Self { task: tokio::spawn(notices.clone().append_stream(stderr)), notices: notices.clone() }
    }

    /// Waits up to a second for the rest of stderr, and returns all the notices.
    pub async fn finish(self) -> String {
        let _ = tokio::time::timeout(Duration::from_secs(1), self.task).await;
        self.notices.text()
    }
}

impl ReceivedBytes {
    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes).trim().replace("\r\n", "\n")
    }
}

impl NoticeOutput {
    fn is_new(&self, text: &str) -> bool {
        let mut shown = self.shown.lock().expect("no holder panics");
        if shown.len() >= REMEMBERED_TEXTS {
            shown.clear();
        }
        shown.insert(text.to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_text_is_shown_once_as_printable_lines_and_a_flood_is_cut_off() {
        let shown = Arc::new(Mutex::new(Vec::new()));
        let seen = shown.clone();
        let sink = move |text: &str| seen.lock().unwrap().push(text.to_owned());
        let notice_registry = NoticeRegistry::new(Some(Arc::new(sink)));
        for source in ["one", "two"] {
            let notices = notice_registry.start_wait(source);
            notices.append(b"\x1b[2JOpen\r\n\nhttps://a.test/?token=abcdefgh\rf\xfcr\n");
            notices.show().await;
        }
        let expected = "(one) Open\n(one) https://a.test/?token=abcdefgh\\rf\u{fffd}r";
        assert_eq!(*shown.lock().unwrap(), [expected]);

        let flood = notice_registry.start_wait("flood");
        for number in 0..100 {
            flood.append(format!("{number} ").repeat(KEPT_BYTES).as_bytes());
            flood.show().await;
        }
        assert_eq!(shown.lock().unwrap().len(), 1 + SHOWN_BYTES / KEPT_BYTES);
        assert!(notice_registry.latest_text("flood").ends_with("99 99"));
    }
}
