//! Columns that line up.

use std::io::Write;

use console::style;
use indexmap::IndexMap;

use super::names;
use crate::fleet::{Entry, Report, Subject};
use crate::protocol::Status;
use crate::text::one_line;

/// The widest that a cell gets.
const CELL_WIDTH: usize = 120;

/// Text that is safe to put in a table.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Cell(String);

impl Cell {
    /// Names folded into ranges.
    pub fn hosts<'a>(subjects: impl IntoIterator<Item = &'a Subject>) -> Self {
        Self(names(subjects))
    }

    /// In the colour of a status.
    pub fn painted(status: Status, text: &str) -> Self {
        Self(super::summary::paint(status, Self::from(text).0).to_string())
    }
}

impl<T: AsRef<str>> From<T> for Cell {
    fn from(text: T) -> Self {
        Self(
            Some(one_line(text.as_ref(), CELL_WIDTH))
                .filter(|text| !text.is_empty())
                .unwrap_or_else(|| "-".to_owned()),
        )
    }
}

/// Nothing, if there are no rows.
pub fn render(headings: &[&str], rows: impl IntoIterator<Item = Vec<Cell>>) -> String {
    let mut rows = rows.into_iter().peekable();
    if rows.peek().is_none() {
        return String::new();
    }
    let headings = headings
        .iter()
        .map(|heading| Cell(style(Cell::from(heading.to_uppercase()).0).bold().to_string()));
    let mut table = tabwriter::TabWriter::new(Vec::new()).ansi(true);
    for row in std::iter::once(headings.collect()).chain(rows) {
        let cells: Vec<_> = row.into_iter().map(|cell| cell.0).collect();
        writeln!(table, "{}", cells.join("\t")).expect("a Vec takes any bytes");
    }
    String::from_utf8_lossy(&table.into_inner().expect("a Vec takes any bytes")).into_owned()
}

/// A first column of hosts, with a row for each entry that has cells. Equal rows are folded.
pub fn by_host<T>(
    report: &Report<T>,
    headings: &[&str],
    cells: impl Fn(&Entry<T>) -> Option<Vec<Cell>>,
) -> String {
    let mut rows = IndexMap::<_, Vec<_>>::new();
    for entry in &report.entries {
        if let Some(cells) = cells(entry) {
            rows.entry(cells).or_default().push(&entry.subject);
        }
    }
    let rows =
        rows.into_iter().map(|(cells, subjects)| [vec![Cell::hosts(subjects)], cells].concat());
    render(&[&["host"], headings].concat(), rows)
}
