//! Reads a user's text file within a size limit, and keeps it so that an error can quote its line.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use regex::Regex;

use super::InventoryError;
use crate::text;

/// The largest inventory, host list or ssh_config.
pub const MAX_MIB: u64 = 8;

/// Large, because Ansible's cloud sources print about 10 kB for each host.
pub const MAX_JSON_MIB: u64 = 128;

pub struct SourceFile {
    pub path: PathBuf,
    pub text: String,
}

impl SourceFile {
    pub fn read(path: &Path) -> Result<Self, InventoryError> {
        Self::decode(path, &read_bytes(path)?)
    }

    pub fn decode(path: &Path, bytes: &[u8]) -> Result<Self, InventoryError> {
        let text = text::decode(bytes).map_err(|error| {
            InventoryError::new(format!("{}:{}: {error}", path.display(), error.line))
                .with_hint("save the file as UTF-8")
        })?;
        Ok(Self { path: path.to_owned(), text })
    }

    pub fn line_at(&self, offset: usize) -> &str {
        &self.text[line_around(&self.text, offset)]
    }

    /// Prefixes `error` with the file and line number, and appends that line with `span` underlined.
    pub fn locate(&self, span: Range<usize>, error: InventoryError) -> InventoryError {
        let start = self.text.floor_char_boundary(span.start);
        let line = line_around(&self.text, start);
        let end = self.text.floor_char_boundary(span.end.clamp(start, line.end));
        let number = self.text[..start].split('\n').count().to_string();

        let hidden_from = self.env_values_start(line.clone());
        let show = |end: usize| {
            let shown = text::mask_secrets(&self.text[line.start..end.min(hidden_from)]);
            text::printable(&shown) + if end > hidden_from { "…" } else { "" }
        };
        let width = |end| console::measure_text_width(&show(end).replace('\t', " "));
        let shown = show(line.end).replace('\t', " ");
        let shown = console::truncate_str(&shown, SHOWN_COLUMNS, "…");
        let column = width(start);
        let mut snippet = format!("  {number} | {shown}");
        if column < SHOWN_COLUMNS {
            let marks = "^".repeat(width(end).min(SHOWN_COLUMNS).saturating_sub(column).max(1));
            snippet += &format!("\n  {} | {}{marks}", " ".repeat(number.len()), " ".repeat(column));
        }
        error.map_message(|message| {
            format!("{}:{number}: {message}\n{snippet}", self.path.display())
        })
    }

    /// The offset on `line` from which text must not be shown, because it holds values of `env`, which
    /// may be secrets. This uses regular expressions, since the file may not parse.
    fn env_values_start(&self, line: Range<usize>) -> usize {
        let regex = |pattern| Regex::new(pattern).expect("the pattern is valid");
        let headers = regex(r#"(?m)^\s*\[\s*["']?(?:hosts|groups|defaults)\b.*"#);
        let section =
            headers.find_iter(&self.text[..line.end]).last().map_or(0, |header| header.start());
        // Matches an `env` table to its end, or an `env` key's line. If that line opens a table or a
        // multi-line string, it matches the rest of the text too.
        let env = regex(
            r#"(?m)\benv["']?\s*(?:\](?s:.*)|=\s*\{.*\}\s*(?:#.*)?$|[.=].*(?:\{|"""|''')(?s:.*)|[.=].*)"#,
        );
        let Some(env) = env.find_iter(&self.text[section..line.end]).last() else {
            return line.end;
        };
        if section + env.end() <= line.start
            || (section == line.start && !self.text[line.clone()].contains('='))
        {
            return line.end;
        }
        let from = line.start.max(section + env.start());
        let key = regex(r#"^\s*(?:env["']?\s*=\s*\{\s*)?[\w."'-]+\s*=\s"#);
        from + key.find(&self.text[from..line.end]).map_or(0, |key| key.end())
    }
}

pub fn read_bytes(path: &Path) -> Result<Vec<u8>, InventoryError> {
    read_up_to(MAX_MIB, open(path)?, path)
}

pub fn open(path: &Path) -> Result<File, InventoryError> {
    File::open(path).map_err(|error| unreadable(path, &error))
}

pub fn read_up_to(mib: u64, input: impl Read, path: &Path) -> Result<Vec<u8>, InventoryError> {
    let mut bytes = Vec::new();
    let read = input.take((mib << 20) + 1).read_to_end(&mut bytes);
    read.map_err(|error| unreadable(path, &error))?;
    if bytes.len() as u64 > mib << 20 {
        return Err(too_large(path, mib));
    }
    Ok(bytes)
}

pub fn too_large(path: &Path, mib: u64) -> InventoryError {
    InventoryError::new(format!("{} is larger than the limit of {mib} MiB", path.display()))
}

/// The line of `text` that holds the byte at `offset`, without its `\n`.
pub fn line_around(text: &str, offset: usize) -> Range<usize> {
    let offset = text.floor_char_boundary(offset);
    let start = text[..offset].rfind('\n').map_or(0, |newline| newline + 1);
    start..text[offset..].find('\n').map_or(text.len(), |newline| offset + newline)
}

const SHOWN_COLUMNS: usize = 120;

fn unreadable(path: &Path, error: &io::Error) -> InventoryError {
    InventoryError::new(format!("cannot read {}: {error}", path.display()))
}
