//! `--notify`: receives a turn's record and its outcome, and runs the user's command on the host when
//! the turn needs a person and when it ends. A failure of the command becomes a warning in the result.

use std::convert::Infallible;
use std::time::Duration;

use futures::StreamExt;
use serde::Serialize;

use super::{RecordWriter, TurnRecord, checks};
use crate::clock::timeout;
use crate::protocol::runner::TurnOrigin;
use crate::protocol::{Fault, FaultCode, JobId, Outcome, Status, TurnSpec, rpc};
use crate::session::{HostConnection, LaunchFolder, ShellScript};
use crate::text::{format_duration, one_line};

/// The command is stopped after this time, or once it has printed so many bytes on stderr.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(20);
const STDERR_LIMIT: usize = 1 << 20;

/// The most notices of questions and alerts in a turn. The agent can send those without end.
const MESSAGE_NOTICE_LIMIT: usize = 10;

const STATUS_POLL: Duration = Duration::from_millis(250);

pub struct Notifier {
    connection: HostConnection,
    command: Option<String>,
    subject: NoticeSubject,
    failures: Vec<Fault>,
}

/// The task that notices are about. A turn that belongs to no job has none of these.
#[serde_with::skip_serializing_none]
#[derive(Default, Serialize)]
pub struct NoticeSubject {
    pub job: Option<JobId>,
    pub title: Option<String>,
    pub host: Option<String>,
    pub task: Option<String>,
}

/// What the command reads on stdin, as one line.
#[derive(Serialize)]
struct Notice<'a> {
    event: NoticeKind,
    /// One line for a person. It has no words of the agent's, since it is likely to leave the host.
    text: String,
    #[serde(flatten)]
    subject: &'a NoticeSubject,
    #[serde(flatten)]
    outcome: &'a Outcome,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
enum NoticeKind {
    NeedsInput,
    /// The agent has asked a question or raised an alert, and goes on.
    Message,
    Ended,
}

impl From<TurnOrigin> for NoticeSubject {
    fn from(TurnOrigin { job, title, host, task, .. }: TurnOrigin) -> Self {
        Self { job: Some(job), title: Some(title), host: Some(host), task }
    }
}

impl Notifier {
    pub fn new(host: &HostConnection, spec: &TurnSpec, subject: NoticeSubject) -> Self {
        let command = spec.notify.clone().filter(|command| !command.is_empty());
        Self { connection: host.for_turn(&spec.id), command, subject, failures: Vec::new() }
    }

    /// Awaits `turn`, and meanwhile sends a notice whenever its record shows that it needs a person.
    pub async fn during<T>(
        &mut self,
        record: &TurnRecord,
        turn: impl Future<Output = T> + Unpin,
    ) -> T {
        if self.command.is_none() {
            return turn.await;
        }
        tokio::select! {
            biased;
            output = turn => output,
            never = Box::pin(self.watch(record)) => match never {},
        }
    }

    /// Sends the notice of the turn's end, and returns `outcome` with a warning for each failed notice.
    pub async fn announce_end(mut self, writer: &RecordWriter, mut outcome: Outcome) -> Outcome {
        // A turn whose status is unknown may not have ended, and its host is out of reach.
        if self.command.is_none() || outcome.status == Status::Unknown {
            return outcome;
        }
        writer.save_ending(&outcome);
        self.send(NoticeKind::Ended, &outcome).await;
        self.connection.wait_for_exits().await;
        for fault in self.failures {
            outcome.result.get_or_insert_default().warn(&format!("a notice failed: {fault}"));
        }
        outcome
    }

    /// Sends the notice of the end of a turn whose runner has died. No result is left to take a warning.
    pub async fn announce_loss(mut self, outcome: &Outcome) {
        self.send(NoticeKind::Ended, outcome).await;
        self.connection.wait_for_exits().await;
    }

    async fn watch(&mut self, record: &TurnRecord) -> Infallible {
        let mut last_approval = None;
        let mut seen_messages = 0;
        let mut message_notices = 0;
        loop {
            tokio::time::sleep(STATUS_POLL).await;
            let Ok(outcome) = record.outcome() else { continue };
            let Some(result) = &outcome.result else { continue };
            if let Some(approval) = &result.approval
                && last_approval.replace(approval.number) != Some(approval.number)
            {
                self.send(NoticeKind::NeedsInput, &outcome).await;
            } else if result.messages.len() > seen_messages
                && message_notices < MESSAGE_NOTICE_LIMIT
            {
                // The status of a running turn has only its questions and alerts.
                seen_messages = result.messages.len();
                message_notices += 1;
                self.send(NoticeKind::Message, &outcome).await;
            }
        }
    }

    async fn send(&mut self, event: NoticeKind, outcome: &Outcome) {
        let text = self.summary(event, outcome);
        let line = rpc::line(&Notice { event, text, subject: &self.subject, outcome });
        let command = self.command.as_deref().unwrap_or_default();
        let script = ShellScript::raw_shell(checks::notify_script(&self.connection, command))
            .in_folder(LaunchFolder::Any)
            .input_stream(futures::stream::iter([Ok(line.into())]).boxed())
            .limit(STDERR_LIMIT);
        let sent = match timeout(COMMAND_TIMEOUT, self.connection.run(script)).await {
            Ok(output) => output.and_then(|output| {
                let what = format!("its command exited with status {}", output.code);
                output.checked(FaultCode::CommandFailed, &what).map(drop)
            }),
            Err(_) => {
                let message =
                    format!("its command was stopped after {}", format_duration(COMMAND_TIMEOUT));
                Err(Fault::new(FaultCode::TimedOut, message))
            }
        };
        tracing::debug!(?event, ?sent, "ran the command for notices");
        self.failures.extend(sent.err());
    }

    /// As in `gpu01/t3: failed (verify_failed) · job 7kq2 · Upgrade to serde 2`.
    fn summary(&self, event: NoticeKind, outcome: &Outcome) -> String {
        let NoticeSubject { job, title, host, task } = &self.subject;
        let host = host.as_deref().unwrap_or(crate::machine::hostname());
        let task = task.as_ref().map(|task| format!("/{task}")).unwrap_or_default();
        let news = match (event, outcome.code()) {
            (NoticeKind::NeedsInput, _) => "waits for your answer".to_owned(),
            (NoticeKind::Message, _) => "has a message for you".to_owned(),
            (NoticeKind::Ended, Some(code)) if outcome.status == Status::Failed => {
                format!("failed ({code})")
            }
            (NoticeKind::Ended, _) => outcome.status.to_string(),
        };
        let job = job.as_ref().map(|job| format!("job {job}"));
        let parts = [Some(format!("{host}{task}: {news}")), job, title.clone()];
        one_line(&parts.into_iter().flatten().collect::<Vec<_>>().join(" · "), 400)
    }
}
