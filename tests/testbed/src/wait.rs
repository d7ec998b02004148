//! Waits for conditions and for output, with a limit that only a broken test reaches. It also holds the
//! runtime on which the test bed's servers run.

use std::io::Read;
use std::net::SocketAddr;
use std::sync::{Arc, Condvar, LazyLock, Mutex};
use std::time::{Duration, Instant};

use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;

/// How long any wait lasts before the test fails.
pub const WAIT_LIMIT: Duration = Duration::from_secs(120);

/// Polls a condition that has no event to wait on, such as the existence of a file or a process.
#[track_caller]
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    assert!(poll(condition), "gave up waiting until {what}");
}

pub(crate) fn poll(mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + WAIT_LIMIT;
    while !condition() {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    true
}

/// The servers have threads of their own, so a test may block, or be async itself.
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

pub(crate) fn block_on<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    let (sender, receiver) = std::sync::mpsc::channel();
    RUNTIME.spawn(async move { sender.send(work.await) });
    receiver.recv().unwrap()
}

/// A TCP server that listens until it is dropped.
pub(crate) struct BackgroundServer(JoinHandle<()>);

impl BackgroundServer {
    pub fn start<F>(address: SocketAddr, serve: impl FnOnce(TcpListener) -> F) -> (SocketAddr, Self)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let listener = block_on(TcpListener::bind(address));
        let listener =
            listener.unwrap_or_else(|error| panic!("cannot listen on {address}: {error}"));
        (listener.local_addr().unwrap(), Self(RUNTIME.spawn(serve(listener))))
    }
}

impl Drop for BackgroundServer {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// All that a stream has given so far. A thread keeps reading, so the writer never blocks.
#[derive(Clone)]
pub(crate) struct StreamCapture(Arc<(Mutex<CapturedBytes>, Condvar)>);

#[derive(Default)]
struct CapturedBytes {
    bytes: Vec<u8>,
    ended: bool,
}

impl StreamCapture {
    pub fn start(mut stream: impl Read + Send + 'static) -> Self {
        let capture = Self(Arc::default());
        let shared = capture.0.clone();
        std::thread::spawn(move || {
            let mut buffer = vec![0; 1 << 16];
            loop {
                let count = stream.read(&mut buffer).unwrap_or(0);
                let mut captured = shared.0.lock().unwrap();
                captured.bytes.extend(&buffer[..count]);
                captured.ended = count == 0;
                shared.1.notify_all();
                if count == 0 {
                    break;
                }
            }
        });
        capture
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.0.0.lock().unwrap().bytes).into_owned()
    }

    pub fn slice(&self, range: std::ops::Range<usize>) -> String {
        String::from_utf8_lossy(&self.0.0.lock().unwrap().bytes[range]).into_owned()
    }

    pub fn wait_for_end(&self) -> bool {
        self.wait(|_| false);
        self.0.0.lock().unwrap().ended
    }

    /// The offset just past the first `needle` at or after `from`; `None` if it never comes.
    pub fn find(&self, from: usize, needle: &str) -> Option<usize> {
        let mut searched = from;
        let mut found = None;
        self.wait(|captured| {
            let mut windows = captured.bytes[searched..].windows(needle.len());
            found = windows.position(|window| window == needle.as_bytes()).map(|at| searched + at);
            searched = searched.max(captured.bytes.len().saturating_sub(needle.len()));
            found.is_some()
        });
        found.map(|at| at + needle.len())
    }

    /// Returns when `is_done` is true, the stream ends, or the wait limit passes.
    fn wait(&self, mut is_done: impl FnMut(&CapturedBytes) -> bool) {
        let (captured, changed) = &*self.0;
        let needs_more = |captured: &mut CapturedBytes| !is_done(captured) && !captured.ended;
        drop(changed.wait_timeout_while(captured.lock().unwrap(), WAIT_LIMIT, needs_more).unwrap());
    }
}
