//! Measures and cuts JSON by what it costs a model to read.
//!
//! Codex's default model may read 10,000 tokens of a result, which Codex counts as 40,000 bytes. It gets
//! each result twice: as `structuredContent`, and as the text of `content`, which is escaped once more.
//! A cost is the bytes of both copies. A character that is a whole token or more counts for more.

use serde::Serialize;
use serde_json::Value;

/// The most that one result may cost. The rest is for what the protocol and Codex put around it.
pub const RESULT_COST: usize = 37_000;

/// A list keeps one item for each this much of the cost to which texts are cut.
const ITEM_COST: usize = 64;

pub fn cost(value: &impl Serialize) -> usize {
    let text = serde_json::to_string(value).expect("a result is JSON");
    text.chars().map(|c| if matches!(c, '"' | '\\') { 3 } else { plain_cost(c) }).sum()
}

fn plain_cost(c: char) -> usize {
    match c.len_utf8() {
        1 => 2,
        2 => 4,
        3 => 8,
        _ => 16,
    }
}

/// The longest start of `text` that costs at most `limit` inside a JSON string.
pub fn start_within(text: &str, limit: usize) -> &str {
    let mut total = 0;
    let end = text.find(|c| {
        total += match c {
            '"' | '\\' => 6,
            '\n' | '\r' | '\t' => 5,
            '\0'..' ' => 13,
            _ => plain_cost(c),
        };
        total > limit
    });
    &text[..end.unwrap_or(text.len())]
}

pub fn shorten(text: &str, limit: usize) -> String {
    let start = start_within(text, limit);
    if start.len() < text.len() { format!("{start}…") } else { text.to_owned() }
}

/// Cuts each text to a cost of `limit`, and each list in proportion.
pub fn clip(value: &Value, limit: usize, clipped: &mut bool) -> Value {
    match value {
        Value::String(text) => {
            let short = shorten(text, limit);
            *clipped |= short != *text;
            short.into()
        }
        Value::Array(items) => {
            let most = limit / ITEM_COST;
            *clipped |= items.len() > most;
            items.iter().take(most).map(|item| clip(item, limit, clipped)).collect()
        }
        Value::Object(fields) => {
            fields.iter().map(|(name, field)| (name.clone(), clip(field, limit, clipped))).collect()
        }
        small => small.clone(),
    }
}
