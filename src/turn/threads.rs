//! Codex's stored threads, apart from any turn of ours.

use serde_json::{Value, json};

use super::transcript::Transcript;
use crate::protocol::delegation::{Delegation, State, Turn};
use crate::protocol::{Code, Fault, TurnResult};
use crate::session::{Folder, Script, Session, Site};
use crate::text::quote;

/// Exits 1 if no process has the file `$1` open.
const IS_OPEN: &str = r#"[ -d /proc/self/fd ] || exec lsof -t -- "$1"
for fd in /proc/[0-9]*/fd/*; do [ "$fd" -ef "$1" ] && exit; done
exit 1"#;

/// Makes a thread in `folder` that any app-server can resume, and gives its id. `turn` marks the
/// processes. No `cwd` is sent, which could mark the repository trusted.
pub async fn create(site: &Site, turn: &str, folder: &Folder, name: &str) -> Result<String, Fault> {
    let site = site.for_turn(turn);
    let session = site.open(folder).await?;
    let started = session.app("thread/start", json!({})).await?;
    let id = started["thread"]["id"].as_str();
    let id = id.ok_or_else(|| Fault::new(Code::BadReply, "Codex gave the thread no id"))?;
    // Codex writes a thread down with its name, if not with its first prompt.
    session.app("thread/name/set", json!({"threadId": id, "name": name})).await?;
    session.close();
    site.settle().await;
    Ok(id.to_owned())
}

/// A delegation's turns, each with its last message. Codex reads another process's live turn as
/// interrupted; here it is `inProgress`.
pub async fn turns(site: &Site, session: &Session, of: &Delegation) -> Result<Vec<Turn>, Fault> {
    let Some(id) = of.thread() else { return Ok(Vec::new()) };
    let mut thread = read(session, id).await?;
    let (mut turns, is_cut) = list(&thread, of);
    if let Some(path) = thread["path"].as_str().filter(|_| is_cut) {
        let script = Script::raw_shell(format!("set -- {}\n{IS_OPEN}", quote(path)));
        if site.run(script.in_folder(Folder::Any)).await?.code == 0 {
            turns.last_mut().expect("a turn was cut").status = "inProgress".to_owned();
        } else {
            // It may have ended well since it was read.
            thread = read(session, id).await?;
            turns = list(&thread, of).0;
        }
    }
    Ok(turns)
}

/// A thread with its turns, or one with none if Codex has not written it down.
pub(super) async fn read(session: &Session, id: &str) -> Result<Value, Fault> {
    let params = json!({"threadId": id, "includeTurns": true});
    let is_unwritten = |fault: &Fault| {
        ["not loaded", "no rollout", "is empty"].iter().any(|it| fault.message.contains(it))
    };
    match session.app("thread/read", params).await {
        Err(fault) if is_unwritten(&fault) => Ok(json!({"turns": []})),
        reply => Ok(reply?.get_mut("thread").map(Value::take).unwrap_or_default()),
    }
}

/// The turns, and whether the last has no end on record. That may be one that Codex has taken and
/// not yet written down.
fn list(thread: &Value, of: &Delegation) -> (Vec<Turn>, bool) {
    let stored = thread["turns"].as_array().map_or(&[][..], Vec::as_slice);
    let mut turns: Vec<_> = stored.iter().map(brief).collect();
    let awaited = of.last_turn_id.clone().filter(|_| of.status == State::Active);
    if awaited.is_some() && turns.iter().all(|turn| turn.id != awaited) {
        turns.push(Turn { id: awaited, ..Turn::unbegun() });
        return (turns, true);
    }
    let is_cut = |turn: &Value| turn["status"] == "interrupted" && turn["completedAt"].is_null();
    (turns, stored.last().is_some_and(is_cut))
}

fn brief(turn: &Value) -> Turn {
    let mut result = TurnResult::default();
    Transcript::default().replay(turn, &mut result);
    Turn {
        id: turn["id"].as_str().map(str::to_owned),
        status: turn["status"].as_str().unwrap_or_default().to_owned(),
        answer: result.final_message,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turn_that_is_not_written_down_yet_is_not_taken_for_the_one_before() {
        let thread = json!({"turns": [{"id": "old", "status": "completed"}]});
        for (last, status, latest) in [
            ("new", State::Active, ("new", true)),
            ("old", State::Active, ("old", false)),
            ("new", State::Failed, ("old", false)),
        ] {
            let of = Delegation { last_turn_id: Some(last.into()), status, ..Default::default() };
            let (turns, is_cut) = list(&thread, &of);
            assert_eq!((turns.last().unwrap().id.as_deref().unwrap(), is_cut), latest);
        }
    }
}
