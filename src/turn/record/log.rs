//! Writes and reads a turn's events, one line of JSON each. An event's number is its line's offset.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::protocol::{TurnEvent, rpc};

/// Once the log has so many bytes, only approvals and their answers are added.
const LOG_LIMIT: u64 = 64 << 20;

/// The first page ends with the event that takes it past so many bytes. A later one may be as large as
/// all before it, up to the second size, so that a long log takes few round trips.
pub(super) const PAGE_BYTES: u64 = 64 << 10;
const LARGEST_PAGE_BYTES: u64 = 1 << 20;

pub(super) struct EventLogWriter {
    file: File,
    length: u64,
}

#[derive(Default)]
pub(super) struct EventPage {
    pub events: Vec<TurnEvent>,
    pub next: u64,
    /// There may be more events already.
    pub more: bool,
}

impl EventLogWriter {
    pub fn create(path: &Path) -> io::Result<Self> {
        Ok(Self { file: File::create(path)?, length: 0 })
    }

    /// An event that does not fit on the disk is left out whole.
    pub fn append(&mut self, event: &TurnEvent) {
        let needed = matches!(event, TurnEvent::Asked { .. } | TurnEvent::Answered { .. });
        if needed || self.length < LOG_LIMIT {
            let line = rpc::line(event);
            match self.file.write_all_at(&line, self.length) {
                Ok(()) => self.length += line.len() as u64,
                Err(_) => drop(self.file.set_len(self.length)),
            }
        }
    }
}

/// A line that is still being written is left for the next call, and a damaged line is skipped.
pub(super) fn read(path: &Path, from: u64) -> io::Result<EventPage> {
    let mut reader = BufReader::new(File::open(path)?);
    reader.seek(SeekFrom::Start(from))?;
    let mut page = EventPage { next: from, ..EventPage::default() };
    let mut line = Vec::new();
    while !page.more && reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
        page.events.extend(serde_json::from_slice(&line).ok());
        page.next += line.len() as u64;
        page.more = page.next - from >= from.clamp(PAGE_BYTES, LARGEST_PAGE_BYTES);
        line.clear();
    }
    Ok(page)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read_all(path: &Path, mut from: u64) -> (Vec<TurnEvent>, u64) {
        let mut events = Vec::new();
        loop {
            let page = read(path, from).unwrap();
            events.extend(page.events);
            from = page.next;
            if !page.more {
                return (events, from);
            }
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(64))]

        #[test]
        fn a_reader_gets_each_event_once_wherever_the_writer_has_got_to(
            texts in prop::collection::vec(("(\\PC|\n|\0){0,8}", 1..4000usize), 0..12),
            cuts in prop::collection::vec(any::<prop::sample::Index>(), 0..6),
        ) {
            let delta = |(text, times): &(String, usize)| TurnEvent::Delta { text: text.repeat(*times) };
            let events: Vec<_> = texts.iter().map(delta).collect();
            let file = tempfile::NamedTempFile::new().unwrap();
            let mut writer = EventLogWriter::create(file.path()).unwrap();
            events.iter().for_each(|event| writer.append(event));

            let bytes = std::fs::read(file.path()).unwrap();
            let mut cuts: Vec<_> = cuts.iter().map(|cut| cut.index(bytes.len() + 1)).collect();
            cuts.sort_unstable();
            let mut seen = Vec::new();
            let mut from = 0;
            for cut in cuts.into_iter().chain([bytes.len()]) {
                std::fs::write(file.path(), &bytes[..cut]).unwrap();
                let (new, next) = read_all(file.path(), from);
                seen.extend(new);
                from = next;
            }
            prop_assert_eq!(seen, events);
        }

        #[test]
        fn damage_costs_only_its_own_line(damage in prop::collection::vec(any::<u8>(), 0..200)) {
            let file = tempfile::NamedTempFile::new().unwrap();
            let line = rpc::line(&TurnEvent::MessageEnd);
            std::fs::write(file.path(), [&line[..], &damage, b"\n", &line].concat()).unwrap();
            prop_assert_eq!(read_all(file.path(), 0).0, vec![TurnEvent::MessageEnd; 2]);
        }
    }
}
