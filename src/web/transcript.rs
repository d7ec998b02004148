//! Keeps the latest events of each turn that the server follows, so that a page which connects in
//! the middle of a turn can show them. It receives events, and returns those that a reader lacks.

use std::collections::VecDeque;

use indexmap::IndexMap;
use serde::Serialize;

use crate::fleet::FleetEvent;
use crate::fleet::service::TurnKey;
use crate::protocol::TurnEvent;

/// About how many bytes are kept of a turn.
pub const KEPT_BYTES: usize = 32 << 10;

/// Past this many turns, the oldest is forgotten. Its answer is still in the journal.
const TURN_LIMIT: usize = 4096;

#[derive(Default)]
pub struct TranscriptStore(IndexMap<TurnKey, TurnTranscript>);

/// Consecutive deltas are merged. Offsets count each byte of a delta, and each other event, as one.
#[derive(Default)]
struct TurnTranscript {
    events: VecDeque<TurnEvent>,
    start: usize,
    end: usize,
    bytes: usize,
    is_cut: bool,
}

#[derive(Serialize)]
pub struct TranscriptUpdate {
    turn: String,
    /// These events replace all that the reader has.
    restart: bool,
    /// The turn had earlier events than those kept.
    cut: bool,
    events: Vec<TurnEvent>,
}

impl TranscriptStore {
    pub fn record(&mut self, key: &TurnKey, event: FleetEvent) {
        match event {
            FleetEvent::Started { .. } => self.restart(key),
            FleetEvent::Progress { event, .. } => self.add(key, event),
            _ => {}
        }
    }

    /// Clears a turn's transcript, because its events are about to be sent again from the first.
    fn restart(&mut self, key: &TurnKey) {
        if let Some(old) = self.0.get_mut(key) {
            let start = old.end + 1;
            *old = TurnTranscript { start, end: start, ..TurnTranscript::default() };
        }
    }

    fn add(&mut self, key: &TurnKey, event: TurnEvent) {
        self.0.entry(key.clone()).or_default().add(event);
        if self.0.len() > TURN_LIMIT {
            self.0.shift_remove_index(0);
        }
    }

    /// The events that a reader at `offset` lacks, if any. Moves `offset` to the end.
    pub fn since(
        &self,
        key: &TurnKey,
        turn_id: &str,
        offset: &mut Option<usize>,
    ) -> Option<TranscriptUpdate> {
        let known = self.0.get(key)?;
        if known.events.is_empty() || *offset == Some(known.end) {
            return None;
        }
        let from =
            offset.replace(known.end).filter(|offset| (known.start..known.end).contains(offset));
        let mut left = known.end - from.unwrap_or(known.start);
        let mut events = Vec::new();
        for event in known.events.iter().rev() {
            match event {
                _ if left == 0 => break,
                TurnEvent::Delta { text } if text.len() > left => {
                    let text = text[text.floor_char_boundary(text.len() - left)..].to_owned();
                    events.push(TurnEvent::Delta { text });
                }
                _ => events.push(event.clone()),
            }
            left = left.saturating_sub(offset_length(event));
        }
        events.reverse();
        let turn = turn_id.to_owned();
        Some(TranscriptUpdate { turn, restart: from.is_none(), cut: known.is_cut, events })
    }
}

impl TurnTranscript {
    fn add(&mut self, event: TurnEvent) {
        self.end += offset_length(&event);
        self.bytes += byte_size(&event);
        match (self.events.back_mut(), event) {
            (Some(TurnEvent::Delta { text }), TurnEvent::Delta { text: more }) => *text += &more,
            (_, event) => self.events.push_back(event),
        }
        if self.bytes > 2 * KEPT_BYTES {
            self.trim();
        }
    }

    fn trim(&mut self) {
        let sizes = |event| (offset_length(&event), byte_size(&event));
        self.is_cut = true;
        while self.bytes > KEPT_BYTES {
            let excess = self.bytes - KEPT_BYTES;
            let (offsets, bytes) = match self.events.front_mut() {
                Some(TurnEvent::Delta { text }) if text.len() > excess => {
                    let cut = text.ceil_char_boundary(excess);
                    *text = text[cut..].to_owned();
                    (cut, cut)
                }
                _ => self.events.pop_front().map_or((0, excess), sizes),
            };
            self.start += offsets;
            self.bytes -= bytes;
        }
    }
}

fn offset_length(event: &TurnEvent) -> usize {
    if let TurnEvent::Delta { text } = event { text.len() } else { 1 }
}

fn byte_size(event: &TurnEvent) -> usize {
    match event {
        TurnEvent::Delta { text } => text.len(),
        other => crate::protocol::rpc::line(other).len(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn as_text(event: &TurnEvent) -> &str {
        if let TurnEvent::Delta { text } = event { text } else { "|" }
    }

    proptest! {
        #![proptest_config(crate::seeded(64))]

        #[test]
        fn a_reader_always_has_a_suffix_of_the_turn(
            steps in prop::collection::vec((0..10, "[aé語]{1,3}", 1..6000usize, any::<bool>()), 1..60),
        ) {
            let mut all = TranscriptStore::default();
            let key = TurnKey("job".into(), 0, "request".into());
            let mut whole = String::new();
            let mut read = String::new();
            let mut offset = None;
            let mut is_cut = false;
            for (kind, text, times, reads) in steps {
                if kind == 0 {
                    all.restart(&key);
                    whole.clear();
                }
                let event = if kind < 7 { TurnEvent::Delta { text: text.repeat(times) } } else { TurnEvent::MessageEnd };
                whole += as_text(&event);
                all.add(&key, event);
                prop_assert!(all.0[&key].events.iter().map(byte_size).sum::<usize>() <= 2 * KEPT_BYTES);
                if reads {
                    let update = all.since(&key, "id", &mut offset).unwrap();
                    if update.restart {
                        read.clear();
                        is_cut = update.cut;
                    }
                    read.extend(update.events.iter().map(as_text));
                    prop_assert!(whole.ends_with(&read) && is_cut == (read != whole));
                    prop_assert!(!is_cut || read.len() > KEPT_BYTES / 2);
                    prop_assert!(all.since(&key, "id", &mut offset).is_none());
                }
            }
        }
    }
}
