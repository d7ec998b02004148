//! Waiting for things to happen, with a limit that only a broken test reaches.

use std::io::Read;
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

/// How long anything is waited for before the test fails.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Waits for a condition that gives no event of its own, such as a file or a process.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// All that a stream has given so far. A thread keeps reading, so the writer never blocks.
#[derive(Clone)]
pub(crate) struct Capture(Arc<(Mutex<Captured>, Condvar)>);

#[derive(Default)]
struct Captured {
    bytes: Vec<u8>,
    ended: bool,
}

impl Capture {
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

    /// The offset just past the first `needle` at or after `from`; `None` if it never comes.
    pub fn find(&self, from: usize, needle: &str) -> Option<usize> {
        let (mut searched, mut found) = (from, None);
        self.wait(|captured| {
            let mut windows = captured.bytes[searched..].windows(needle.len());
            found = windows.position(|it| it == needle.as_bytes()).map(|at| searched + at);
            searched = searched.max(captured.bytes.len().saturating_sub(needle.len()));
            found.is_some()
        });
        found.map(|at| at + needle.len())
    }

    /// Returns when `enough` says so, the stream ends, or patience does.
    fn wait(&self, mut enough: impl FnMut(&Captured) -> bool) {
        let (captured, changed) = &*self.0;
        let more = |captured: &mut Captured| !enough(captured) && !captured.ended;
        drop(changed.wait_timeout_while(captured.lock().unwrap(), PATIENCE, more).unwrap());
    }
}
