//! How a job stands, in words that tell an agent what to do next.

use rmcp::Json;
use rmcp::schemars::{self, JsonSchema};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Server;
use super::answer::{Answer, Call, is_routine, names};
use super::hosts::Hosts;
use crate::fleet::service::{Taken, tied};
use crate::fleet::{Entry, Report};
use crate::inventory::HostName;
use crate::journal::Reach;
use crate::protocol::{MessageKind, RequestKind, Status, TurnResult};

/// With more results than this, the room goes to the answers and not to ids and paths.
const DETAILED: usize = 10;

/// A job, or some of it.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Part {
    /// The job's id, or the requestId that started it.
    pub job: String,
    /// Only these hosts of the job: names, groups, globs or ranges.
    pub hosts: Option<Hosts>,
    /// Only this task, in a job whose results have `task`.
    pub task: Option<String>,
}

pub struct Standing {
    report: Report,
    tied: Vec<HostName>,
    done: bool,
}

/// When the answers of the hosts that have finished are given.
#[derive(Clone, Copy, PartialEq)]
pub enum Answers {
    Now,
    /// So that a long wait does not fill the agent's context with the same ones again and again.
    AtTheEnd,
}

impl Server {
    pub(super) async fn tell(&self, taken: Taken, part: Part, answers: Answers) -> Json<Answer> {
        let Taken { report, view } = taken;
        // A reply that was refused has failed, while the turn that refused it goes on.
        let done = view.turns.iter().all(|turn| turn.outcome.status.is_final());
        let standing = Standing { report, tied: tied(&view), done };
        if !standing.withholds(answers) {
            self.service.mark_shown(&view, Reach::Current).await;
        }
        Json(standing.answer(part, answers))
    }
}

impl From<Report> for Standing {
    fn from(report: Report) -> Self {
        let done = report.entries.iter().all(|entry| entry.outcome.status.is_final());
        Self { report, tied: Vec::new(), done }
    }
}

impl Standing {
    pub fn answer(&self, part: Part, answers: Answers) -> Answer {
        let entries = &self.report.entries;
        let statuses = || entries.iter().map(|entry| entry.outcome.status);
        let withholds = self.withholds(answers);
        let mut answer = Answer::of(&self.report, |entry| {
            let is_withheld = withholds && is_routine(entry.outcome.status);
            Some(digest(entry.result()?.clone(), entries.len())).filter(|_| !is_withheld)
        });

        let job = self.report.job.clone().unwrap_or_default();
        answer.notes.extend(self.advice(&job));
        if withholds && statuses().any(|status| status == Status::Ok) {
            answer = answer.note("Answers come at the end. codex_job_status has those so far.");
        }
        let done = self.done && statuses().all(Status::is_final);
        let next = (!done).then(|| Call::new("codex_job_wait", Part { job, ..part }));
        Answer { done: Some(done), next, ..answer }
    }

    fn withholds(&self, answers: Answers) -> bool {
        let mut statuses = self.report.entries.iter().map(|entry| entry.outcome.status);
        answers == Answers::AtTheEnd
            && statuses.any(|status| matches!(status, Status::Queued | Status::Running))
    }

    fn advice(&self, job: &str) -> Vec<String> {
        let mut notes = Vec::new();
        let mut note = |applies: &dyn Fn(&Entry) -> bool, words: &str| {
            let entries = self.report.entries.iter().filter(|entry| applies(entry));
            let hosts: indexmap::IndexSet<_> = entries.map(|it| it.subject.host.as_str()).collect();
            if !hosts.is_empty() {
                notes.push(format!("{}: {words}", names(hosts)));
            }
        };
        let kind = |entry: &Entry| Some(entry.result()?.request.as_ref()?.kind);
        note(
            &|entry| kind(entry) == Some(RequestKind::Question),
            "Codex has asked a question. Answer it with codex_job_reply, giving that host as `hosts`.",
        );
        note(
            &|entry| kind(entry).is_some_and(|kind| kind != RequestKind::Question),
            &format!(
                "Codex waits for permission, which only a person may give. Ask the user to read the \
                 request with `codex-fleet job show {job}`, and to run `codex-fleet job approve {job}` \
                 or `codex-fleet job deny {job}`. Do not run these yourself. Wait again afterwards."
            ),
        );
        note(
            &|entry| entry.outcome.status == Status::Unknown,
            "contact was lost, and the turn may have run. Do not start it again. Another wait asks \
             the host anew; if that does not help, tell the user.",
        );
        note(
            &|entry| entry.outcome.status == Status::Unreachable,
            "nothing was started. The same call with the same requestId tries only these again.",
        );
        let tied: std::collections::HashSet<_> = self.tied.iter().collect();
        note(
            &|entry| tied.contains(&entry.subject.host),
            "no runner holds the turn, so it will not outlive the server or command that started \
             it. Wait for its end before you finish.",
        );
        notes
    }
}

/// What an agent needs of one turn among `total`.
fn digest(result: TurnResult, total: usize) -> Value {
    let changes = result.changes.as_ref().filter(|changes| !changes.is_unseen());
    let messages: Vec<_> =
        result.messages.iter().filter(|message| message.kind != MessageKind::Commentary).collect();
    let mut digest = json!({
        "finalMessage": result.final_message,
        "messages": Some(messages).filter(|messages| !messages.is_empty()),
        "warnings": Some(&result.warnings).filter(|warnings| !warnings.is_empty()),
        "request": result.request,
        "declined": Some(&result.declined).filter(|declined| !declined.is_empty()),
        "filesChanged": changes.map(|changes| changes.files.len() + changes.more_files),
        "leftOut": changes.map(|changes| &changes.left_out).filter(|left_out| !left_out.is_empty()),
    });
    if total <= DETAILED {
        for (key, value) in [
            ("verify", json!(result.verify)),
            ("sandbox", json!(result.sandbox)),
            ("threadId", json!(result.thread_id)),
            ("worktree", json!(result.worktree)),
            ("usage", json!(result.usage)),
        ] {
            digest[key] = value;
        }
    }
    digest
}
