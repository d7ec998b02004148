//! The error for a bad inventory, import or host selection.

use super::MAX_NAME_BYTES;
use crate::protocol::{Fault, FaultCode};
use crate::text;

/// A message, which may have several lines, and a hint. Both are safe to print on a terminal.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct InventoryError {
    message: String,
    hint: Option<String>,
}

impl InventoryError {
    pub fn hint(&self) -> Option<&str> {
        self.hint.as_deref()
    }

    pub(super) fn new(message: impl AsRef<str>) -> Self {
        Self { message: text::printable(message.as_ref()), hint: None }
    }

    pub(super) fn with_hint(self, hint: impl AsRef<str>) -> Self {
        Self { hint: Some(text::printable(hint.as_ref())), ..self }
    }

    /// Sets a "did you mean" hint if `name` looks like a typo of one of the candidates.
    pub(super) fn suggest<'a>(
        self,
        name: &str,
        candidates: impl IntoIterator<Item = &'a str>,
    ) -> Self {
        let near = (name.len() <= MAX_NAME_BYTES).then(|| text::closest_match(name, candidates));
        let Some(near) = near.flatten() else { return self };
        self.with_hint(format!("did you mean {near:?}?"))
    }

    pub(super) fn map_message(self, message: impl FnOnce(&str) -> String) -> Self {
        Self { hint: self.hint, ..Self::new(message(&self.message)) }
    }
}

impl From<InventoryError> for Fault {
    fn from(InventoryError { message, hint }: InventoryError) -> Self {
        Self { code: FaultCode::BadRequest, message, hint: hint.map(Into::into) }
    }
}

impl From<String> for InventoryError {
    fn from(message: String) -> Self {
        Self::new(message)
    }
}

/// A user's text in quotes, cut to 80 bytes.
pub(super) fn quoted(word: &str) -> String {
    let start = text::truncate(word, 80);
    format!("{start:?}{}", if start.len() < word.len() { "…" } else { "" })
}
