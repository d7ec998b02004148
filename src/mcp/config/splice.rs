//! Puts our table into the text of a TOML file. `toml_edit` would change the file's line endings.

use std::ops::Range;

use toml::de::{DeTable, DeValue};
use toml::{Spanned, Table, Value};

use super::{NAME, SERVERS};

/// Returns the new text. The caller must check that it parses to the intended document.
pub fn put(text: &str, table: &Table) -> Option<String> {
    let body = text.trim_start_matches('\u{feff}');
    let document = DeTable::parse(body).ok()?;
    let servers = document.get_ref().get(SERVERS);
    let ours = servers.and_then(|servers| servers.get_ref().as_table()?.get(NAME));
    let is_inline = |value: &&Spanned<DeValue>| body[value.span()].starts_with('{');
    let newline = if body.contains("\r\n") { "\r\n" } else { "\n" };
    let inline = || inline_value(&Value::Table(table.clone()));

    let mut new = body.to_owned();
    if let Some(ours) = ours.filter(is_inline) {
        new.replace_range(ours.span(), &inline());
    } else if let Some(servers) = servers.filter(is_inline) {
        let comma = if servers.get_ref().as_table()?.is_empty() { " " } else { "," };
        new.insert_str(servers.span().start + 1, &format!(" {NAME} = {}{comma}", inline()));
    } else {
        let mut lines = Vec::new();
        if let Some(ours) = ours {
            collect_lines(body, ours, &mut lines);
        }
        lines.sort_by_key(|line| line.start);
        lines.iter().rev().for_each(|line| new.replace_range(line.clone(), ""));
        let section = sections(&format!("{SERVERS}.{NAME}"), table).replace('\n', newline);
        // A header cannot go where a dotted key was: the keys after it would join its table.
        match lines.first().filter(|line| body[line.start..].trim_start().starts_with('[')) {
            Some(header) => new.insert_str(header.start, &section),
            None => new += &(newline.repeat(newlines_before_table(&new)) + &section),
        }
    }
    Some(format!("{}{new}", &text[..text.len() - body.len()]))
}

/// Adds to `lines` the whole lines of each header and key that belong to `value`.
fn collect_lines(text: &str, value: &Spanned<DeValue>, lines: &mut Vec<Range<usize>>) {
    let Range { start, end } = value.span();
    let whole_lines = |end: usize| {
        let start = text[..start].rfind('\n').map_or(0, |newline| newline + 1);
        start..text[end..].find('\n').map_or(text.len(), |newline| end + newline + 1)
    };
    match value.get_ref() {
        DeValue::Table(table) if !text[start..].starts_with('{') => {
            lines.extend(text[start..].starts_with('[').then(|| whole_lines(start)));
            table.values().for_each(|value| collect_lines(text, value, lines));
        }
        _ => lines.push(whole_lines(end)),
    }
}

/// Nested tables get headers too, because Codex could not add a tool's header to an inline table.
fn sections(name: &str, table: &Table) -> String {
    let mut pairs = String::new();
    let mut inner = String::new();
    for (key, value) in table {
        match value {
            Value::Table(table) => {
                inner += &sections(&format!("{name}.{}", toml_edit::Key::new(key)), table);
            }
            _ => pairs += &(pair(key, value) + "\n"),
        }
    }
    if pairs.is_empty() && !inner.is_empty() { inner } else { format!("[{name}]\n{pairs}{inner}") }
}

/// The number of newlines to append so that one blank line follows `text`.
fn newlines_before_table(text: &str) -> usize {
    let end = &text[text.trim_end_matches(['\r', '\n']).len()..];
    if text.is_empty() { 0 } else { 2_usize.saturating_sub(end.matches('\n').count()) }
}

fn pair(key: &str, value: &Value) -> String {
    format!("{} = {}", toml_edit::Key::new(key), inline_value(value))
}

/// Escapes newlines, since a multi-line string would change with the file's line endings.
fn inline_value(value: &Value) -> String {
    match value {
        Value::String(text) if text.contains('\n') => serde_json::json!(text).to_string(),
        Value::Array(items) => {
            format!("[{}]", items.iter().map(inline_value).collect::<Vec<_>>().join(", "))
        }
        Value::Table(table) => {
            let pairs: Vec<_> = table.iter().map(|(key, value)| pair(key, value)).collect();
            format!("{{ {} }}", pairs.join(", "))
        }
        other => other.to_string(),
    }
}
