//! Reads CSV or TSV as a spreadsheet saves it. [`SheetTable::find`] receives the text and the wanted columns
//! and locates the header; [`SheetTable::rows`] returns the wanted cells of each row.

use csv::{ReaderBuilder, StringRecord};
use regex::Regex;

/// Spreadsheets save CSV with semicolons where the decimal mark is a comma.
const DELIMITERS: [char; 4] = [',', '\t', ';', '|'];

/// How many lines of titles and notes may stand above the header.
const MAX_TITLE_LINES: usize = 20;

/// A column's headings, its own name first, in lower case and without spaces or punctuation.
pub type ColumnHeadings = &'static [&'static str];

/// A table of which `N` columns are wanted.
pub struct SheetTable<'a, const N: usize> {
    /// The line of the header, counted from 1.
    pub header_line: usize,
    columns: [ColumnHeadings; N],
    header: StringRecord,
    delimiter: char,
    /// The text below the header.
    body: &'a str,
}

pub struct SheetRow<const N: usize> {
    /// The line on which the row starts.
    pub line: usize,
    /// A cell for each wanted column, trimmed. An empty one is `None`.
    pub cells: [Option<String>; N],
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct SheetError {
    pub line: usize,
    message: String,
}

pub fn is_sheet_name(file: &str) -> bool {
    let file = file.to_ascii_lowercase();
    [".csv", ".tsv", ".tab"].iter().any(|ending| file.ends_with(ending))
}

/// Whether `text` is tab-separated, whatever its headings: its first rows have the same number of
/// cells, and more than one. Spreadsheets save that form as `.txt`, and put it on the clipboard.
pub fn is_tab_separated(text: &str) -> bool {
    let widths: Vec<_> = records(text, '\t').take(MAX_TITLE_LINES).map(|row| row.len()).collect();
    let has_two_headings =
        text.trim_start().lines().next().is_some_and(|line| line.trim().contains('\t'));
    has_two_headings && widths.len() > 1 && widths.iter().all(|width| *width == widths[0])
}

impl<'a, const N: usize> SheetTable<'a, N> {
    /// Finds the table in `text` by its header. Unless `file` has a table's extension, a line that
    /// could also be an item of a plain list is not taken as the header.
    pub fn find(file: &str, text: &'a str, columns: [ColumnHeadings; N]) -> Option<Self> {
        let mut candidates = Vec::new();
        let mut offset = 0;
        for (header_line, line) in (1..=MAX_TITLE_LINES + 1).zip(text.split_inclusive('\n')) {
            let is_first = text[..offset].trim().is_empty();
            offset += line.len();
            for delimiter in DELIMITERS {
                let header = records(line, delimiter).next().unwrap_or_default();
                let sheet = Self { header_line, columns, header, delimiter, body: &text[offset..] };
                let is_header = match sheet.known_columns() {
                    0 => false,
                    _ if is_sheet_name(file) => true,
                    1 => is_first && sheet.has_own_name() && !sheet.reads_as_sentence(),
                    _ => !sheet.reads_as_sentence(),
                };
                candidates.extend(is_header.then_some(sheet));
            }
        }
        // The first line with several known columns wins, since a title can equal one heading.
        candidates.into_iter().min_by_key(|sheet| (sheet.known_columns() < 2, sheet.header_line))
    }

    pub fn known_columns(&self) -> usize {
        self.columns.iter().filter(|column| self.has_column(column)).count()
    }

    pub fn has_column(&self, column: ColumnHeadings) -> bool {
        self.positions(column).next().is_some()
    }

    pub fn other_headings(&self) -> Vec<&str> {
        let is_wanted = |heading: &str| {
            self.columns.iter().any(|column| column.contains(&normalized(heading).as_str()))
        };
        let headings = self.header.iter().map(str::trim);
        headings.filter(|heading| !heading.is_empty() && !is_wanted(heading)).collect()
    }

    /// The rows that are not empty, and that do not repeat the header.
    pub fn rows(
        &self,
    ) -> Result<impl Iterator<Item = Result<SheetRow<N>, SheetError>>, SheetError> {
        self.check_header()?;
        self.check_quotes()?;
        let positions = self.columns.map(|column| self.positions(column).next());
        let width = self.header.len();
        let is_data = |record: &StringRecord| {
            record.iter().any(|cell| !cell.trim().is_empty()) && *record != self.header
        };
        let row = move |record: StringRecord| {
            let position = record.position().expect("a record that was read has a position");
            // The csv crate reports the position of any empty lines before the record.
            let rest = &self.body.as_bytes()[position.byte() as usize..];
            let empty_lines = rest.iter().take_while(|byte| **byte == b'\n').count();
            let line = self.header_line + position.line() as usize + empty_lines;
            if record.iter().skip(width).any(|cell| !cell.trim().is_empty()) {
                let message = format!(
                    "the row has {} cells and the header has {width}; put quotes around a cell \
                     that contains {:?}",
                    record.len(),
                    self.delimiter
                );
                return Err(SheetError { line, message });
            }
            let cell = |position: Option<usize>| {
                let cell = record.get(position?)?.trim();
                (!cell.is_empty()).then(|| cell.to_owned())
            };
            Ok(SheetRow { line, cells: positions.map(cell) })
        };
        Ok(records(self.body, self.delimiter).filter(is_data).map(row))
    }

    fn positions(&self, column: ColumnHeadings) -> impl Iterator<Item = usize> {
        let headings = self.header.iter().map(normalized).enumerate();
        headings.filter(move |(_, heading)| column.contains(&heading.as_str())).map(|(at, _)| at)
    }

    /// Whether a heading is a column's own name or plural. Others (`server`) could be list items.
    fn has_own_name(&self) -> bool {
        let is_own_name = |heading: &str| {
            let singular = heading.trim().trim_end_matches(['s', 'S']);
            let mut own_names = self.columns.iter().map(|column| column[0].trim_end_matches('s'));
            own_names.any(|name| singular.eq_ignore_ascii_case(name))
        };
        self.header.iter().any(is_own_name)
    }

    /// Whether the header looks like prose: spaces follow commas, and its first word is no heading.
    fn reads_as_sentence(&self) -> bool {
        let is_first = |column: &ColumnHeadings| self.positions(column).next() == Some(0);
        self.header.iter().any(|heading| heading.starts_with(' '))
            && !self.columns.iter().any(is_first)
    }

    fn check_header(&self) -> Result<(), SheetError> {
        let error = |message| Err(SheetError { line: self.header_line, message });
        if let Some(column) = self.columns.iter().find(|column| self.positions(column).count() > 1)
        {
            return error(format!("the header has more than one `{}` column", column[0]));
        }
        // Refuse a likely typo, since its column would be ignored. Names as short as `id` are exempt,
        // because too many headings resemble them.
        let missing = self.columns.iter().filter(|column| !self.has_column(column));
        let missing: Vec<_> =
            missing.map(|column| column[0]).filter(|name| name.len() > 3).collect();
        for heading in self.other_headings() {
            if let Some(name) = super::closest_match(heading, missing.iter().copied())
                && name.starts_with(super::truncate(&heading.to_ascii_lowercase(), 1))
            {
                return error(format!("there is a column {heading:?}; did you mean {name:?}?"));
            }
        }
        Ok(())
    }

    /// The csv crate accepts any quoting. It would join the rows after an unclosed quote into one
    /// cell, and drop the quotes from a cell that only starts with a quotation.
    fn check_quotes(&self) -> Result<(), SheetError> {
        let delimiter = regex::escape(&self.delimiter.to_string());
        let cell = format!(r#"(?:"(?:[^"]|"")*" *| *(?:[^" \n{delimiter}][^\n{delimiter}]*)?)"#);
        let cells = Regex::new(&format!(r"^(?:{cell}(?:[\n{delimiter}]|\z))*"));
        let valid =
            cells.expect("the pattern is valid").find(self.body).map_or(0, |found| found.end());
        if valid == self.body.len() {
            return Ok(());
        }
        let message = "a cell's quotes are unbalanced or do not enclose all of it; put the whole \
                       cell in quotes, with no space before them, and double each quote inside";
        let line = self.header_line + self.body[..valid].split('\n').count();
        Err(SheetError { line, message: message.to_owned() })
    }
}

fn records(text: &str, delimiter: char) -> impl Iterator<Item = StringRecord> {
    let mut builder = ReaderBuilder::new();
    builder.has_headers(false).flexible(true).delimiter(delimiter as u8);
    let records = builder.from_reader(text.as_bytes()).into_records();
    records.map(|record| record.expect("the text is UTF-8, and rows may have any length"))
}

fn normalized(heading: &str) -> String {
    heading.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const COLUMNS: [ColumnHeadings; 2] = [&["prompt"], &["host", "hostname"]];

    /// Each row as `LINE:PROMPT@HOST`, or the error; `None` if the text is no table.
    fn read(file: &str, text: &str) -> Option<String> {
        let sheet = SheetTable::find(file, text, COLUMNS)?;
        let describe = |SheetRow { line, cells }| {
            let [prompt, host] = cells.map(Option::unwrap_or_default);
            format!("{line}:{prompt}@{host}")
        };
        let rows: Result<Vec<_>, _> =
            sheet.rows().and_then(|rows| rows.map(|row| row.map(describe)).collect());
        Some(rows.map_or_else(|error| format!("{}: {error}", error.line), |rows| rows.join(" ")))
    }

    #[test]
    fn a_table_is_read_however_it_was_saved() {
        for (text, rows) in [
            ("prompt,host\n\"a, \"\"b\"\"\nc\",x\n\n,,\nd\n", "2:a, \"b\"\nc@x 6:d@"),
            ("Host Name\tNotes\tPROMPT\nx\tn\tsay \"hi\", twice", "2:say \"hi\", twice@x"),
            ("sep=;\nBacklog;;\n;;\n;prompt;host\n;a,b;x\n", "5:a,b@x"),
            ("prompt, host\na , x\nprompt, host\n\nb,y,,\n", "2:a@x 5:b@y"),
            ("\nPrompt\n\"a, b\"\n", "3:a, b@"),
            ("prompt, notes\na, b\n", "2:a@"),
        ] {
            assert_eq!(read("stdin", text).as_deref(), Some(rows), "{text:?}");
        }
    }

    #[test]
    fn a_plain_list_is_no_table() {
        for text in [
            "Fix the lexer, prompt, and parser\nb",
            "a\nList options: model, prompt, host",
            "a\nprompt\nb",
            "hostname\nb",
            "",
        ] {
            assert_eq!(read("t.txt", text), None, "{text:?}");
        }
    }

    #[test]
    fn tab_separated_text_is_recognized_without_a_known_heading() {
        assert!(is_tab_separated("Task\tOwner\n\"Fix\nit\"\tme\nTest it\t\n"));
        for text in ["a\tb", "a\tb\nc\n", "\ta\n\tb\n", "a,b\nc,d\n"] {
            assert!(!is_tab_separated(text), "{text:?}");
        }
    }

    #[test]
    fn an_ambiguous_table_is_refused_at_its_line() {
        for (text, error) in [
            ("prompt,host\na,x\nb, c,y\n", "3: the row has 3 cells"),
            ("prompt\nb, c\n", "2: the row has 2 cells"),
            ("prompt,host\na,x\n\"b,y\nc,z\n", "3: a cell's quotes"),
            ("prompt\thost\n\"Save\" is broken\tx\n", "2: a cell's quotes"),
            ("prompt,host,Prompt\na,x,b\n", "1: the header has more than one `prompt`"),
            ("prompt,hots\na,x\n", "1: there is a column \"hots\"; did you mean \"host\"?"),
        ] {
            let read = read("t.csv", text).unwrap();
            assert!(read.starts_with(error), "{text:?}: {read}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(64))]

        #[test]
        fn what_a_csv_writer_wrote_is_read_back(
            rows in prop::collection::vec(["x[,;\t\"\n |a語]{0,6}x"; 2], 1..6),
            delimiter in prop::sample::select(&DELIMITERS[..]),
        ) {
            let mut writer = csv::WriterBuilder::new().delimiter(delimiter as u8).from_writer(Vec::new());
            writer.write_record(["prompt", "host"]).unwrap();
            rows.iter().for_each(|row| writer.write_record(row).unwrap());
            let text = String::from_utf8(writer.into_inner().unwrap()).unwrap();
            let sheet = SheetTable::find("stdin", &text, COLUMNS).unwrap();
            let read = sheet.rows().unwrap().map(|row| row.unwrap().cells.map(Option::unwrap));
            prop_assert_eq!(read.collect::<Vec<_>>(), rows);
        }
    }
}
