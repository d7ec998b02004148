//! Renders rows of cells as aligned columns.

use std::io::Write;

use console::style;
use indexmap::IndexMap;

use super::labels::{paint, subject_names};
use crate::fleet::{FleetReport, ReportEntry, ReportSubject};
use crate::protocol::Status;
use crate::text::one_line;

/// Longer text is truncated.
const CELL_WIDTH: usize = 120;

/// One line of printable text.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TableCell(String);

impl TableCell {
    pub fn hosts<'a>(subjects: impl IntoIterator<Item = &'a ReportSubject>) -> Self {
        Self(subject_names(subjects))
    }

    pub fn painted(status: Status, text: &str) -> Self {
        Self(paint(status, Self::from(text).0).to_string())
    }
}

impl<T: AsRef<str>> From<T> for TableCell {
    fn from(text: T) -> Self {
        let line = one_line(text.as_ref(), CELL_WIDTH);
        Self(if line.is_empty() { "-".to_owned() } else { line })
    }
}

/// The result is empty, without headings, if there are no rows.
pub fn render(headings: &[&str], rows: impl IntoIterator<Item = Vec<TableCell>>) -> String {
    let mut rows = rows.into_iter().peekable();
    if rows.peek().is_none() {
        return String::new();
    }
    let headings = headings.iter().map(|heading| {
        TableCell(style(TableCell::from(heading.to_uppercase()).0).bold().to_string())
    });
    let mut table = tabwriter::TabWriter::new(Vec::new()).ansi(true);
    for row in std::iter::once(headings.collect()).chain(rows) {
        let cells: Vec<_> = row.into_iter().map(|cell| cell.0).collect();
        writeln!(table, "{}", cells.join("\t")).expect("a Vec takes any bytes");
    }
    String::from_utf8_lossy(&table.into_inner().expect("a Vec takes any bytes")).into_owned()
}

/// A table with the host in its first column. Hosts whose cells are equal share a row, and an entry
/// for which `cells` gives `None` has no row.
pub fn by_host<T>(
    report: &FleetReport<T>,
    headings: &[&str],
    cells: impl Fn(&ReportEntry<T>) -> Option<Vec<TableCell>>,
) -> String {
    let mut rows = IndexMap::<_, Vec<_>>::new();
    for entry in &report.entries {
        if let Some(cells) = cells(entry) {
            rows.entry(cells).or_default().push(&entry.subject);
        }
    }
    let rows = rows.into_iter().map(|(row, hosts)| [vec![TableCell::hosts(hosts)], row].concat());
    render(&[&["host"], headings].concat(), rows)
}
