//! What the hosts are doing now, in as many lines as the screen can spare.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use console::{Alignment, pad_str, style, truncate_str};

use super::summary::names;
use crate::fleet::Subject;
use crate::protocol::{Phase, Status, TurnEvent};
use crate::text::{duration, one_line};

const SPINNER: [char; 10] = ['⠋', '⠙', '⠹', '⠸', '⠼', '⠴', '⠦', '⠧', '⠇', '⠏'];

/// How much of the end of a message is kept to show.
const TAIL: usize = 240;

pub(super) struct Progress {
    began: Instant,
    pub job: Option<String>,
    pub total: usize,
    done: usize,
    failed: usize,
    active: BTreeMap<usize, Activity>,
}

struct Activity {
    subject: Subject,
    since: Instant,
    doing: String,
    detail: String,
}

impl Progress {
    pub fn new() -> Self {
        Self {
            began: Instant::now(),
            job: None,
            total: 0,
            done: 0,
            failed: 0,
            active: BTreeMap::new(),
        }
    }

    pub fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    pub fn start(&mut self, index: usize, subject: Subject) {
        let doing = if self.job.is_some() { "connecting" } else { "running" }.to_owned();
        self.active.insert(
            index,
            Activity { subject, since: Instant::now(), doing, detail: String::new() },
        );
    }

    pub fn update(&mut self, index: usize, event: &TurnEvent) {
        let Some(activity) = self.active.get_mut(&index) else { return };
        let (doing, detail) = match event {
            TurnEvent::Delta { text } => {
                let so_far =
                    if activity.doing == "writing" { activity.detail.as_str() } else { "" };
                let all = format!("{so_far}{text}");
                (
                    "writing".to_owned(),
                    all[all.ceil_char_boundary(all.len().saturating_sub(TAIL))..].to_owned(),
                )
            }
            TurnEvent::Phase { phase: Phase::Queued } => {
                ("queued".to_owned(), "for a free slot".to_owned())
            }
            TurnEvent::Phase { phase } => (phase.to_string(), String::new()),
            TurnEvent::MessageEnd | TurnEvent::Answered { .. } => {
                (Phase::Working.to_string(), String::new())
            }
            TurnEvent::Command { command } => ("running".to_owned(), command.clone()),
            TurnEvent::Edit { paths } => ("editing".to_owned(), paths.join(", ")),
            TurnEvent::Tool { name } => ("calling".to_owned(), name.clone()),
            TurnEvent::Retrying { message } => ("retrying".to_owned(), message.clone()),
            TurnEvent::Asked { request } => ("needs input".to_owned(), request.subject.clone()),
            TurnEvent::Other => return,
        };
        (activity.doing, activity.detail) = (doing, detail);
    }

    pub fn finish(&mut self, index: usize, status: Status) {
        self.active.remove(&index);
        self.done += 1;
        self.failed +=
            usize::from(status != Status::Ok && status != Status::Skipped && !status.is_live());
    }

    /// A line for each while they fit in half the screen, and then a line for each thing being done.
    pub fn render(&self, rows: usize, columns: usize, is_stopping: bool) -> String {
        let room = (rows / 2).max(2) - 1;
        let mut lines = vec![self.headline(is_stopping)];
        if self.active.len() <= room {
            let name = |it: &Activity| one_line(&it.subject.to_string(), columns / 3);
            let width = self
                .active
                .values()
                .map(|it| console::measure_text_width(&name(it)))
                .max()
                .unwrap_or(0);
            lines.extend(self.active.values().map(|it| {
                let (name, seconds) = (name(it), seconds(it.since.elapsed()));
                let space = columns.saturating_sub(width + 26);
                let detail = if it.doing == "writing" {
                    end_of(&it.detail, space)
                } else {
                    one_line(&it.detail, space)
                };
                let name = pad_str(&name, width, Alignment::Left, None);
                format!(
                    "  {name} {:>7}  {:<12} {}",
                    style(seconds).for_stderr().dim(),
                    it.doing,
                    style(detail).for_stderr().dim()
                )
            }));
        } else {
            let mut groups = BTreeMap::<_, Vec<_>>::new();
            for activity in self.active.values() {
                groups
                    .entry((activity.doing != "needs input", &activity.doing))
                    .or_default()
                    .push(&activity.subject);
            }
            lines.extend(groups.into_iter().take(room).map(|((_, doing), subjects)| {
                format!(
                    "  {:>5} {doing:<12} {}",
                    subjects.len(),
                    style(one_line(&names(subjects), columns)).for_stderr().dim()
                )
            }));
        }
        let fit = |line: &String| truncate_str(line, columns.saturating_sub(1), "…").into_owned();
        lines.iter().map(fit).collect::<Vec<_>>().join("\n")
    }

    fn headline(&self, is_stopping: bool) -> String {
        let spinner = SPINNER[(self.elapsed().as_millis() / 100) as usize % SPINNER.len()];
        let waiting = self.total.saturating_sub(self.done + self.active.len());
        let parts = [
            Some(format!("{}/{} done", self.done, self.total)),
            (self.failed > 0)
                .then(|| style(format!("{} not ok", self.failed)).for_stderr().red().to_string()),
            (waiting > 0).then(|| format!("{waiting} waiting")),
            Some(seconds(self.elapsed())),
            self.job.as_ref().map(|job| format!("job {job}")),
            is_stopping.then(|| "stopping; Ctrl-C again leaves at once".to_owned()),
        ];
        format!(
            "{} {}",
            style(spinner).for_stderr().cyan(),
            parts.into_iter().flatten().collect::<Vec<_>>().join(" · ")
        )
    }
}

fn seconds(time: Duration) -> String {
    duration(Duration::from_secs(time.as_secs())).replace("0ms", "0s")
}

/// The last `width` columns of the text, on one line.
fn end_of(text: &str, width: usize) -> String {
    let line = one_line(text, 2 * TAIL);
    let mut ends = line.char_indices().map(|(at, _)| &line[at..]);
    ends.find(|end| console::measure_text_width(end) <= width).unwrap_or_default().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn busy(hosts: usize) -> Progress {
        let mut progress = Progress::new();
        progress.total = hosts;
        for index in 0..hosts {
            progress.start(
                index,
                Subject { host: format!("gpu{index:03}").parse().unwrap(), task: None },
            );
            progress.update(
                index,
                &TurnEvent::Delta { text: "日本語\n\x1b[2J".repeat(50) + "the end" },
            );
        }
        progress.update(0, &TurnEvent::Command { command: "cargo test".into() });
        progress
    }

    #[test]
    fn it_fits_the_screen_for_any_number_of_hosts() {
        for (hosts, rows, columns) in [(3, 24, 80), (300, 24, 80), (11, 24, 20), (300, 3, 10)] {
            let text = busy(hosts).render(rows, columns, true);
            assert!(text.lines().count() <= (rows / 2).max(2), "{text}");
            assert!(text.lines().all(|line| console::measure_text_width(line) < columns), "{text}");
            assert!(!text.contains("\x1b[2J"));
        }
    }

    #[test]
    fn it_says_what_each_is_doing() {
        let plain =
            |hosts| console::strip_ansi_codes(&busy(hosts).render(24, 80, false)).into_owned();
        assert!(plain(3).contains("running      cargo test") && plain(3).ends_with("the end"));
        assert!(plain(300).contains("299 writing      gpu[001-299]"));
    }
}
