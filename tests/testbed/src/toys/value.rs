//! JSON, times and ids as codex-toys writes them.

use jiff::Timestamp;
use serde_json::Value;

/// The error is the message that the client sees.
pub(super) type Reply<T = Value> = Result<T, String>;

/// An empty string counts as absent.
pub(super) fn text<'a>(object: &'a Value, key: &str) -> Option<&'a str> {
    object[key].as_str().filter(|text| !text.is_empty())
}

pub(super) fn required<'a>(object: &'a Value, key: &str) -> Reply<&'a str> {
    text(object, key).ok_or_else(|| format!("{key} is missing"))
}

/// A member that may be left out, though not be null.
pub(super) fn one_of<'a>(object: &'a Value, key: &str, choices: &str) -> Reply<Option<&'a str>> {
    let Some(value) = object.get(key) else { return Ok(None) };
    let choice = value.as_str().filter(|value| choices.split(' ').any(|choice| choice == *value));
    choice.map(Some).ok_or_else(|| format!("{key} is not one of: {choices}"))
}

/// The items of an array, or none for any other value.
pub(super) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The members of `object` with these keys, and those of `more`, without the nulls.
pub(super) fn pick(object: &Value, keys: &str, mut more: Value) -> Value {
    keys.split(' ').for_each(|key| more[key] = object[key].clone());
    without_nulls(more)
}

/// Overwrites members. A null removes one.
pub(super) fn update(object: &mut Value, changes: Value) {
    for (key, value) in changes.as_object().unwrap() {
        object[key] = value.clone();
    }
    *object = without_nulls(object.take());
}

pub(super) fn without_nulls(mut object: Value) -> Value {
    object.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    object
}

pub(super) fn now() -> String {
    stamp(Timestamp::now())
}

pub(super) fn stamp(time: Timestamp) -> String {
    format!("{time:.3}")
}

/// Random hexadecimal digits.
pub(super) fn hex(count: usize) -> String {
    std::iter::repeat_with(|| fastrand::digit(16)).take(count).collect()
}
