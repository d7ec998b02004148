//! Edits an inventory file as text, so that comments and layout outside the edit are kept.

use std::io;
use std::ops::Range;
use std::path::Path;

use toml::de::DeTable;

use super::error::quoted;
use super::source::{MAX_MIB, SourceFile, line_around, open, read_bytes, read_up_to};
use super::{Host, HostName, Inventory, InventoryError};
use crate::atomic;

/// Marks the host `disabled` in the file at `path`. Returns false if it was disabled already.
///
/// A host that only a range names gets a table of its own, which overrides the range.
pub fn disable_host(path: &Path, name: &HostName) -> Result<bool, InventoryError> {
    // Fail on a missing file before taking the lock, which would create its folders.
    open(path)?;
    // The home only affects paths in the settings, which this edit does not read.
    let mut draft = InventoryDraft::open(path, Path::new("/"))?;
    let changed = draft.disable(name)?;
    if changed {
        draft.save()?;
    }
    Ok(changed)
}

/// An inventory's text while it is edited, with its byte-order mark and line ends intact.
pub(super) struct InventoryDraft<'a> {
    path: &'a Path,
    home: &'a Path,
    text: String,
    _lock: Option<std::fs::File>,
}

impl<'a> InventoryDraft<'a> {
    pub fn open(path: &'a Path, home: &'a Path) -> Result<Self, InventoryError> {
        let lock = atomic::lock(path).map_err(|error| unwritable(path, &error))?;
        Ok(Self { _lock: Some(lock), ..Self::preview(path, home)? })
    }

    /// Reads the file without locking it or creating its folders. A missing file reads as empty.
    pub fn preview(path: &'a Path, home: &'a Path) -> Result<Self, InventoryError> {
        let missing = matches!(path.try_exists(), Ok(false));
        let bytes = if missing { Vec::new() } else { read_bytes(path)? };
        SourceFile::decode(path, &bytes)?;
        let not_utf8 = |_| format!("cannot edit {}: save it as UTF-8 first", path.display());
        Ok(Self { path, home, text: String::from_utf8(bytes).map_err(not_utf8)?, _lock: None })
    }

    pub fn parse(&self) -> Result<Inventory, InventoryError> {
        let bytes = read_up_to(MAX_MIB, self.text.as_bytes(), self.path)?;
        Inventory::parse(&SourceFile::decode(self.path, &bytes)?, self.home)
    }

    /// Adds `tables` at the end, after a blank line.
    pub fn append(&mut self, tables: &str) {
        let (_, more) = self.append_edit(tables);
        self.text += &more.replace('\n', self.newline());
    }

    pub fn save(self) -> Result<(), InventoryError> {
        atomic::replace(self.path, self.text.as_bytes())
            .map_err(|error| unwritable(self.path, &error))
    }

    fn disable(&mut self, name: &HostName) -> Result<bool, InventoryError> {
        let before = self.parse()?;
        let path = self.path.display();
        let host = before.host(name.as_str()).ok_or_else(|| {
            InventoryError::new(format!("no host {} in {path}", quoted(name.as_str())))
                .suggest(name.as_str(), before.host_names().map(HostName::as_str))
        })?;
        if host.disabled {
            return Ok(false);
        }

        let old = self.text.clone();
        let newline = self.newline();
        let wanted = Some(Host { disabled: true, ..host });
        for (span, text) in self.candidate_edits(name.as_str()).unwrap_or_default() {
            self.text.clone_from(&old);
            self.text.replace_range(span, &text.replace('\n', newline));
            if self.parse().is_ok_and(|after| after.host(name.as_str()) == wanted) {
                return Ok(true);
            }
        }
        Err(InventoryError::new(format!("cannot mark {name} disabled in {path}"))
            .with_hint(format!("add `{DISABLED_FLAG}` to its settings by hand")))
    }

    /// The edits that may add the flag, depending on which TOML form the host's table has.
    fn candidate_edits(&self, name: &str) -> Option<Vec<TextEdit>> {
        let text = &self.text;
        let document = DeTable::parse(text).ok()?;
        let hosts = document.get_ref().get("hosts")?;
        let all_inline = text[hosts.span()].starts_with('{');
        let insert = |at, text| (at..at, text);
        let key = toml_edit::Key::new(name);

        let Some((written_key, value)) = hosts.get_ref().as_table()?.get_key_value(name) else {
            return Some(if all_inline {
                // hosts = { … }, with or without a last comma
                let brace = hosts.span().end - 1;
                let edit = |comma| insert(brace, format!("{comma}{key}.{DISABLED_FLAG} "));
                vec![edit(""), edit(", ")]
            } else {
                vec![self.append_edit(&format!("[hosts.{key}]\n{DISABLED_FLAG}\n"))]
            });
        };
        let table = value.get_ref().as_table()?;
        let start = value.span().start;
        let line = line_around(text, start);
        let line_start = line.end - text[line.clone()].trim_start_matches(BOM).len();

        Some(vec![if let Some(flag) = table.get("disabled") {
            (flag.span(), "true".to_owned())
        } else if text[start..].starts_with('{') {
            // dev = { cwd = "…" }
            let separator = if table.is_empty() { " " } else { "," };
            insert(start + 1, format!(" {DISABLED_FLAG}{separator}"))
        } else if text[start..].starts_with('[') {
            // [hosts.dev]
            let line_end = line.start + text[line].trim_end_matches('\r').len();
            insert(line_end, format!("\n{DISABLED_FLAG}"))
        } else if all_inline {
            // hosts = { dev.cwd = "…" }
            insert(written_key.span().start, format!("{key}.{DISABLED_FLAG}, "))
        } else if text[line_start..].trim_start().starts_with('[') {
            // [hosts.dev.env]
            insert(line_start, format!("[hosts.{key}]\n{DISABLED_FLAG}\n\n"))
        } else {
            // dev.cwd = "…"
            let dotted_key = text.get(line_start..written_key.span().end)?;
            insert(line_start, format!("{dotted_key}.{DISABLED_FLAG}\n"))
        }])
    }

    fn append_edit(&self, tables: &str) -> TextEdit {
        let gap = match self.text.trim_start_matches(BOM) {
            "" => "",
            text if text.ends_with("\n\n") || text.ends_with("\n\r\n") => "",
            text if text.ends_with('\n') => "\n",
            _ => "\n\n",
        };
        (self.text.len()..self.text.len(), format!("{gap}{tables}"))
    }

    fn newline(&self) -> &'static str {
        if self.text.contains("\r\n") { "\r\n" } else { "\n" }
    }
}

/// The bytes to replace, and their replacement, whose line ends are `\n`.
type TextEdit = (Range<usize>, String);

const DISABLED_FLAG: &str = "disabled = true";

const BOM: char = '\u{feff}';

fn unwritable(path: &Path, error: &io::Error) -> InventoryError {
    InventoryError::new(format!("cannot write {}: {error}", path.display()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const KEYS: &[&str] = &["a", "n2", "\"n[1-3]\"", "'n[2-4]'", "\"é.lab\"", "'n3'"];
    const SETTINGS: &[&str] =
        &["cwd = '[x]'", "disabled = false", "env.A = '{'", "groups = ['off']", "ssh = 'b'"];

    /// An inventory in one of TOML's styles, whose tables may overlap.
    fn inventories() -> impl Strategy<Value = String> {
        let keys = prop::sample::subsequence(KEYS, 1..=KEYS.len()).prop_shuffle();
        let tables = prop::collection::vec((0..3, prop::sample::select(SETTINGS)), KEYS.len());
        let saved = ("\u{feff}?", "\r?\n", "(\n| # \\[hosts\\.a\\]|\n\n)?");
        (keys, tables, 0..4, saved).prop_map(|(keys, tables, style, (bom, newline, end))| {
            let lines = keys.iter().zip(tables).map(|(key, (form, setting))| match (style, form) {
                (0, 0) => format!("[hosts.{key}.vars]\nx = 1"),
                (0, _) => format!("  [ hosts . {key} ] # {{\n{setting}"),
                (_, 0) => format!("{key} = {{}}"),
                (_, 1) => format!("{key} = {{ {setting} }}"),
                _ => format!("{key} . {setting}"),
            });
            let lines: Vec<_> = lines.collect();
            let hosts = match style {
                0 => lines.join("\n"),
                1 => format!("[hosts]\n{}", lines.join("\n")),
                2 => format!("hosts.{}", lines.join("\nhosts.")),
                _ => format!("hosts = {{ {}{} }}", lines.join(", "), [",", ""][lines.len() % 2]),
            };
            format!("{bom}{hosts}\n[groups.off]\ndisabled = true{end}").replace('\n', &newline)
        })
    }

    fn hosts(draft: &InventoryDraft) -> Vec<Host> {
        let inventory = draft.parse().unwrap();
        inventory.host_names().filter_map(|name| inventory.host(name.as_str())).collect()
    }

    proptest! {
        #![proptest_config(crate::seeded(512))]

        #[test]
        fn disabling_changes_one_flag_of_one_host(old in inventories(), pick: prop::sample::Index) {
            let path = Path::new("/fleet.toml");
            let mut draft = InventoryDraft { path, home: path, text: old.clone(), _lock: None };
            let mut wanted = hosts(&draft);
            let host = pick.get_mut(&mut wanted);
            prop_assert_eq!(draft.disable(&host.name), Ok(!host.disabled));
            host.disabled = true;
            prop_assert_eq!(hosts(&draft), wanted);

            let same = |(a, b): &(u8, u8)| a == b;
            let head = old.bytes().zip(draft.text.bytes()).take_while(same).count();
            let tail = old.bytes().rev().zip(draft.text.bytes().rev()).take_while(same).count();
            let lost = old.as_bytes().get(head..old.len() - tail).unwrap_or_default();
            prop_assert!(lost.is_empty() || lost == b"fals", "{}", draft.text);
            if old.contains('\r') {
                prop_assert!(!draft.text.replace("\r\n", "").contains(['\r', '\n']));
            }
        }
    }
}
