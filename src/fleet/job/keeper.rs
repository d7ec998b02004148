//! Whoever holds a turn's record: a runner on the host, or a command on this machine.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::clock;
use crate::fleet::Visit;
use crate::protocol::runner::{Events, Id, Poll, Reply, Steer};
use crate::protocol::{Answer, Code, Fault, Phase, TurnEvent, hint};
use crate::turn::{Control, Record};

/// How long a poll waits for news. Its reply shows that the link is alive.
pub(super) const HEARTBEAT: Duration = Duration::from_secs(5);

pub(super) enum Keeper {
    Runner,
    Here(Record),
}

/// How long a host that does not answer is tried again.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Patience {
    None,
    /// For one `--connect-timeout`.
    Short,
    /// For eight. The clock stands still while the laptop sleeps.
    Long,
}

impl Keeper {
    pub async fn poll(
        &self,
        visit: &Visit,
        poll: Poll,
        patience: Patience,
    ) -> Result<Events, Fault> {
        match self {
            Self::Runner => call(visit, "runner.events", &poll, patience).await,
            Self::Here(record) => record.poll(poll.from, Duration::from_millis(poll.wait_ms)).await,
        }
    }

    pub async fn cancel(&self, visit: &Visit, id: &str) -> Result<(), Fault> {
        match self {
            Self::Runner => {
                call::<Value>(visit, "runner.cancel", &Id { id: id.to_owned() }, Patience::Short)
                    .await
                    .map(drop)
            }
            Self::Here(record) => record.cancel(),
        }
    }

    /// Gives a running turn more words. A repeat after a lost link is not delivered twice.
    pub async fn steer(&self, visit: &Visit, id: &str, text: &str) -> Result<(), Fault> {
        let message_id = jiff::Timestamp::now().as_microsecond().cast_unsigned();
        match self {
            Self::Runner => {
                visit.site.session().await?.require("runner.steer")?;
                let steer = Steer { id: id.to_owned(), message_id, text: text.to_owned() };
                call::<Value>(visit, "runner.steer", &steer, Patience::Short).await.map(drop)
            }
            Self::Here(record) => {
                record.send(&Control::Steer { id: message_id, text: text.to_owned() })
            }
        }
    }

    pub async fn answer(
        &self,
        visit: &Visit,
        id: &str,
        request_id: u64,
        answer: Answer,
    ) -> Result<(), Fault> {
        match self {
            Self::Runner => {
                let reply = Reply { id: id.to_owned(), request_id, answer };
                call::<Value>(visit, "runner.answer", &reply, Patience::Short).await.map(drop)
            }
            Self::Here(record) => record.send(&Control::Answer { request_id, answer }),
        }
    }
}

/// Calls a method that is safe to repeat, connecting again as often as it takes. If the host stays
/// out of reach, the code is `link_lost`.
pub(super) async fn call<T: DeserializeOwned>(
    visit: &Visit,
    method: &str,
    params: &impl Serialize,
    patience: Patience,
) -> Result<T, Fault> {
    let connect_timeout = visit.site.dialer().connect_timeout;
    let window = connect_timeout * [0, 1, 8][patience as usize];
    let (mut limit, mut pause) = (HEARTBEAT + connect_timeout, Duration::from_millis(100));
    let mut lost_at = None;
    loop {
        let fault = match visit.site.session().await {
            Err(fault) => fault,
            Ok(session) => match clock::timeout(limit, session.call(method, params)).await {
                Ok(Err(fault)) if matches!(fault.code, Code::LinkLost | Code::ProcessEnded) => {
                    fault
                }
                Ok(reply) => return reply,
                Err(_) => {
                    visit.site.hang_up(&session);
                    // The link may only be slow, and the reply large.
                    limit *= 2;
                    Fault::new(Code::LinkLost, "the host stopped answering")
                }
            },
        };
        let may_pass = matches!(
            fault.code,
            Code::LinkLost
                | Code::ProcessEnded
                | Code::ConnectFailed
                | Code::ConnectTimeout
                | Code::StartFailed
                | Code::LaunchFailed
        );
        let is_first = lost_at.is_none();
        if !may_pass || clock::now() - *lost_at.get_or_insert_with(clock::now) >= window {
            let hint = hint!["the turn goes on if the host does; ", JobWait, " gets its result"];
            return Err(Fault::new(Code::LinkLost, fault.message)
                .hint(fault.hint.filter(|_| !may_pass).unwrap_or(hint)));
        }
        tracing::info!(why = fault.message, "reconnecting");
        if is_first {
            visit.progress(TurnEvent::Phase { phase: Phase::Reconnecting }).await;
        }
        tokio::time::sleep(pause.mul_f32(0.5 + fastrand::f32())).await;
        pause = (pause * 2).min(Duration::from_secs(3));
    }
}
