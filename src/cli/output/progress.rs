//! Tracks what each host is doing from its events, and renders that as the progress display.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use console::{Alignment, StyledObject, measure_text_width, pad_str, style, truncate_str};

use super::labels::subject_names;
use crate::fleet::ReportSubject;
use crate::protocol::{JobId, Status, TransferProgress, TurnEvent, TurnPhase};
use crate::text::{format_bytes, format_duration, one_line};

const SPINNER: [char; 10] = ['⠋', '⠙', '⠹', '⠸', '⠼', '⠴', '⠦', '⠧', '⠇', '⠏'];

const MESSAGE_TAIL_BYTES: usize = 240;

const BAR_COLUMNS: u64 = 20;

pub(super) struct ProgressDisplay {
    began: Instant,
    pub job: Option<JobId>,
    pub total: usize,
    done: usize,
    failed: usize,
    active: BTreeMap<usize, SubjectActivity>,
}

struct SubjectActivity {
    subject: ReportSubject,
    since: Instant,
    doing: String,
    detail: String,
}

impl ProgressDisplay {
    pub fn new() -> Self {
        let active = BTreeMap::new();
        Self { began: Instant::now(), job: None, total: 0, done: 0, failed: 0, active }
    }

    pub fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    pub fn start(&mut self, index: usize, subject: ReportSubject) {
        let doing = if self.job.is_some() { "connecting" } else { "running" }.to_owned();
        let activity =
            SubjectActivity { subject, since: Instant::now(), doing, detail: String::new() };
        self.active.insert(index, activity);
    }

    pub fn update(&mut self, index: usize, event: &TurnEvent) {
        let Some(activity) = self.active.get_mut(&index) else { return };
        let (doing, detail) = match event {
            TurnEvent::Delta { text } => {
                let so_far = if activity.doing == "writing" { &*activity.detail } else { "" };
                let message = format!("{so_far}{text}");
                let start = message.len().saturating_sub(MESSAGE_TAIL_BYTES);
                ("writing".to_owned(), message[message.ceil_char_boundary(start)..].to_owned())
            }
            TurnEvent::Phase { phase: TurnPhase::Queued } => {
                ("queued".to_owned(), "for a free slot".to_owned())
            }
            TurnEvent::Phase { phase } => (phase.to_string(), String::new()),
            TurnEvent::MessageEnd | TurnEvent::Answered { .. } => {
                (TurnPhase::Working.to_string(), String::new())
            }
            TurnEvent::Command { command } => ("running".to_owned(), command.clone()),
            TurnEvent::Edit { paths } => ("editing".to_owned(), paths.join(", ")),
            TurnEvent::Tool { name } => ("calling".to_owned(), name.clone()),
            TurnEvent::Retrying { message } => ("retrying".to_owned(), message.clone()),
            TurnEvent::Asked { approval } => ("needs input".to_owned(), approval.subject.clone()),
            TurnEvent::Transfer(progress) => ("copying".to_owned(), transfer_bar(*progress)),
            TurnEvent::Repairing { number } => ("repairing".to_owned(), format!("try {number}")),
            TurnEvent::Waiting { until } => {
                ("waiting".to_owned(), format!("until {}", crate::text::format_utc(*until)))
            }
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

    /// A headline, and a line for each active host if those fit in half the screen. Otherwise the
    /// hosts are grouped by what they are doing.
    pub fn render(&self, rows: usize, columns: usize, is_stopping: bool) -> String {
        let room = (rows / 2).max(2) - 1;
        let mut lines = vec![self.headline(is_stopping)];
        lines.extend(match self.active.len() <= room {
            true => self.host_lines(columns),
            false => self.group_lines(room, columns),
        });
        let fit = |line: &String| truncate_str(line, columns.saturating_sub(1), "…").into_owned();
        lines.iter().map(fit).collect::<Vec<_>>().join("\n")
    }

    fn host_lines(&self, columns: usize) -> Vec<String> {
        let name =
            |activity: &SubjectActivity| one_line(&activity.subject.to_string(), columns / 3);
        let widths = self.active.values().map(|activity| measure_text_width(&name(activity)));
        let name_width = widths.max().unwrap_or(0);
        let line = |activity: &SubjectActivity| {
            let shorten = if activity.doing == "writing" { end_of } else { one_line };
            let detail = dim(shorten(&activity.detail, columns.saturating_sub(name_width + 26)));
            let name = pad_str(&name(activity), name_width, Alignment::Left, None).into_owned();
            let time = dim(seconds(activity.since.elapsed()));
            format!("  {name} {time:>7}  {:<12} {detail}", activity.doing)
        };
        self.active.values().map(line).collect()
    }

    /// Hosts that need input come first, so that they are never cut off.
    fn group_lines(&self, most_lines: usize, columns: usize) -> Vec<String> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for SubjectActivity { doing, subject, .. } in self.active.values() {
            groups.entry((doing != "needs input", doing)).or_default().push(subject);
        }
        let lines = groups.into_iter().take(most_lines).map(|((_, doing), subjects)| {
            let count = subjects.len();
            format!("  {count:>5} {doing:<12} {}", dim(one_line(&subject_names(subjects), columns)))
        });
        lines.collect()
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
            is_stopping.then(|| "stopping; Ctrl-C again exits at once".to_owned()),
        ];
        let parts: Vec<_> = parts.into_iter().flatten().collect();
        format!("{} {}", style(spinner).for_stderr().cyan(), parts.join(" · "))
    }
}

fn transfer_bar(TransferProgress { bytes, total_bytes }: TransferProgress) -> String {
    let Some(total) = total_bytes.filter(|total| *total > 0) else { return format_bytes(bytes) };
    // A file that grows during its transfer takes the count past the total.
    let bytes = bytes.min(total);
    let filled = bytes.saturating_mul(BAR_COLUMNS) / total;
    let cells = (0..BAR_COLUMNS).map(|column| if column < filled { '█' } else { '░' });
    format!("{} {} of {}", String::from_iter(cells), format_bytes(bytes), format_bytes(total))
}

fn dim(text: String) -> StyledObject<String> {
    style(text).for_stderr().dim()
}

fn seconds(time: Duration) -> String {
    format_duration(Duration::from_secs(time.as_secs())).replace("0ms", "0s")
}

/// The last `width` columns of the text, on one line.
fn end_of(text: &str, width: usize) -> String {
    let line = one_line(text, 2 * MESSAGE_TAIL_BYTES);
    let mut ends = line.char_indices().map(|(at, _)| &line[at..]);
    ends.find(|end| measure_text_width(end) <= width).unwrap_or_default().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn busy(hosts: usize) -> ProgressDisplay {
        let mut progress = ProgressDisplay::new();
        progress.total = hosts;
        for index in 0..hosts {
            let host = format!("gpu{index:03}").parse().unwrap();
            let text = "日本語\n\x1b[2J".repeat(50) + "the end";
            progress.start(index, ReportSubject { host, task: None });
            progress.update(index, &TurnEvent::Delta { text });
        }
        progress.update(0, &TurnEvent::Command { command: "cargo test".into() });
        progress
    }

    #[test]
    fn progress_fits_the_screen_for_any_number_of_hosts() {
        for (hosts, rows, columns) in [(3, 24, 80), (300, 24, 80), (11, 24, 20), (300, 3, 10)] {
            let text = busy(hosts).render(rows, columns, true);
            assert!(text.lines().count() <= (rows / 2).max(2), "{text}");
            assert!(text.lines().all(|line| measure_text_width(line) < columns), "{text}");
            assert!(!text.contains("\x1b[2J"));
        }
    }

    #[test]
    fn a_transfer_has_a_bar_once_its_total_is_known() {
        let bar = |bytes, total_bytes| transfer_bar(TransferProgress { bytes, total_bytes });
        assert_eq!(bar(1536, None), "1.5 KiB");
        assert_eq!(bar(50 << 20, Some(200 << 20)), "█████░░░░░░░░░░░░░░░ 50.0 MiB of 200.0 MiB");
        assert_eq!(bar(12, Some(10)), "████████████████████ 10 B of 10 B");
    }

    #[test]
    fn progress_says_what_each_host_is_doing() {
        let plain =
            |hosts| console::strip_ansi_codes(&busy(hosts).render(24, 80, false)).into_owned();
        assert!(plain(3).contains("running      cargo test") && plain(3).ends_with("the end"));
        assert!(plain(300).contains("299 writing      gpu[001-299]"));
    }
}
