//! A stand-in for `codex app-server` that is light enough to run a thousand times on one machine.

use std::fs::File;
use std::io::{self, BufRead, BufWriter, Write};
use std::path::Path;

use serde_json::{Value, json};

/// Serves turns whose prompt is `COUNT SIZE`: it streams that many deltas of that many bytes, then
/// answers `done`.
///
/// After its first delta, a turn adds a byte to the file `gate` and waits for a shared lock on it.
/// Whoever holds the lock can so count the live turns, and let them all go at once.
pub fn fake_app_server(gate: &Path) -> io::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    for line in io::stdin().lock().lines() {
        let request: Value = serde_json::from_str(&line?)?;
        let Some(id) = request.get("id") else { continue };
        let result = json!({"thread": {"id": "thread", "turns": []}, "turn": {"id": "turn"}});
        writeln!(out, "{}", json!({"id": id, "result": result}))?;
        if request["method"] == "turn/start" {
            let prompt = request["params"]["input"][0]["text"].as_str().unwrap_or_default();
            let (count, size) = prompt.split_once(' ').expect("the prompt is COUNT SIZE");
            stream(&mut out, gate, count.parse().unwrap(), size.parse().unwrap())?;
        }
        out.flush()?;
    }
    Ok(())
}

fn stream(out: &mut impl Write, gate: &Path, count: usize, size: usize) -> io::Result<()> {
    let mut notify = |line: &str| out.write_all(line.as_bytes()).and_then(|()| out.flush());
    let line = |method: &str, key: &str, value: Value| {
        let params = json!({"threadId": "thread", "turnId": "turn", key: value});
        format!("{}\n", json!({"method": method, "params": params}))
    };
    let delta = line("item/agentMessage/delta", "delta", "x".repeat(size).into());
    notify(&line("turn/started", "turn", json!({"id": "turn"})))?;
    notify(&delta)?;

    let mut gate = File::options().create(true).append(true).open(gate)?;
    gate.write_all(b".")?;
    gate.lock_shared()?;

    (1..count).try_for_each(|_| notify(&delta))?;
    notify(&line("item/completed", "item", json!({"type": "agentMessage", "text": "done"})))?;
    notify(&line("turn/completed", "turn", json!({"id": "turn", "status": "completed"})))
}
