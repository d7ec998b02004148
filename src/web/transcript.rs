//! The latest events of the turns that the server has followed, for pages that come at any time.

use std::collections::VecDeque;

use indexmap::IndexMap;
use serde::Serialize;

use crate::journal::Turn;
use crate::protocol::TurnEvent;

/// About how many bytes are kept of a turn.
pub const KEPT: usize = 32 << 10;

/// Past this many turns, the oldest is forgotten. Its answer is still in the journal.
const TURN_LIMIT: usize = 4096;

/// A job, a task's position in it, and the prompt or reply that the turn is for.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct TurnKey(String, u32, String);

#[derive(Default)]
pub struct Transcripts(IndexMap<TurnKey, Transcript>);

/// Deltas that follow each other are one event. A place counts their bytes, and one for any other.
#[derive(Default)]
struct Transcript {
    events: VecDeque<TurnEvent>,
    start: usize,
    end: usize,
    bytes: usize,
    is_cut: bool,
}

#[derive(Serialize)]
pub struct News {
    /// These events take the place of all before them.
    restart: bool,
    /// The turn had earlier events than those kept.
    cut: bool,
    events: Vec<TurnEvent>,
}

impl TurnKey {
    pub fn of(job: &str, turn: &Turn) -> Self {
        Self(job.to_owned(), turn.position, turn.plan.round.clone())
    }
}

impl Transcripts {
    /// The turn's events are about to come again from the first.
    pub fn restart(&mut self, key: &TurnKey) {
        if let Some(old) = self.0.get_mut(key) {
            *old = Transcript { start: old.end + 1, end: old.end + 1, ..Transcript::default() };
        }
    }

    pub fn add(&mut self, key: &TurnKey, event: TurnEvent) {
        self.0.entry(key.clone()).or_default().add(event);
        if self.0.len() > TURN_LIMIT {
            self.0.shift_remove_index(0);
        }
    }

    /// What a reader at `place` lacks, if anything. Moves it to the end.
    pub fn since(&self, key: &TurnKey, place: &mut Option<usize>) -> Option<News> {
        let known = self.0.get(key).filter(|it| !it.events.is_empty() && *place != Some(it.end))?;
        let from = place.replace(known.end).filter(|it| (known.start..known.end).contains(it));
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
            left = left.saturating_sub(length(event));
        }
        events.reverse();
        Some(News { restart: from.is_none(), cut: known.is_cut, events })
    }
}

impl Transcript {
    fn add(&mut self, event: TurnEvent) {
        self.end += length(&event);
        self.bytes += size(&event);
        match (self.events.back_mut(), event) {
            (Some(TurnEvent::Delta { text }), TurnEvent::Delta { text: more }) => *text += &more,
            (_, event) => self.events.push_back(event),
        }
        if self.bytes > 2 * KEPT {
            self.trim();
        }
    }

    fn trim(&mut self) {
        self.is_cut = true;
        while self.bytes > KEPT {
            let excess = self.bytes - KEPT;
            let (places, bytes) = match self.events.front_mut() {
                Some(TurnEvent::Delta { text }) if text.len() > excess => {
                    let cut = text.ceil_char_boundary(excess);
                    *text = text[cut..].to_owned();
                    (cut, cut)
                }
                _ => self.events.pop_front().map_or((0, excess), |it| (length(&it), size(&it))),
            };
            (self.start, self.bytes) = (self.start + places, self.bytes - bytes);
        }
    }
}

fn length(event: &TurnEvent) -> usize {
    if let TurnEvent::Delta { text } = event { text.len() } else { 1 }
}

fn size(event: &TurnEvent) -> usize {
    match event {
        TurnEvent::Delta { text } => text.len(),
        other => crate::protocol::rpc::line(other).len(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn spell(event: &TurnEvent) -> &str {
        if let TurnEvent::Delta { text } = event { text } else { "|" }
    }

    proptest! {
        #![proptest_config(crate::seeded(64))]

        #[test]
        fn a_reader_has_the_end_of_the_turn_whenever_it_looks(
            steps in prop::collection::vec((0..10, "[aé語]{1,3}", 1..6000usize, any::<bool>()), 1..60),
        ) {
            let (mut all, key) = (Transcripts::default(), TurnKey("job".into(), 0, "round".into()));
            let (mut whole, mut read, mut place, mut is_cut) = (String::new(), String::new(), None, false);
            for (kind, text, times, looks) in steps {
                if kind == 0 {
                    all.restart(&key);
                    whole.clear();
                }
                let event = if kind < 7 { TurnEvent::Delta { text: text.repeat(times) } } else { TurnEvent::MessageEnd };
                whole += spell(&event);
                all.add(&key, event);
                prop_assert!(all.0[&key].events.iter().map(size).sum::<usize>() <= 2 * KEPT);
                if looks {
                    let news = all.since(&key, &mut place).unwrap();
                    if news.restart {
                        (read, is_cut) = (String::new(), news.cut);
                    }
                    read.extend(news.events.iter().map(spell));
                    prop_assert!(whole.ends_with(&read) && is_cut == (read != whole));
                    prop_assert!(!is_cut || read.len() > KEPT / 2);
                    prop_assert!(all.since(&key, &mut place).is_none());
                }
            }
        }
    }
}
