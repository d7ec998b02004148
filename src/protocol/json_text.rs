//! JSON that we only pass on: a user's params, or a host's reply. It is kept as text, since a
//! `serde_json::Value` takes 8 to 40 times the memory.

use bytes::Bytes;
use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Any JSON value, on one line. It is read and written as a `Value` is, and clones share its memory.
#[derive(Clone, Debug)]
pub struct JsonText(Bytes);

impl JsonText {
    pub fn of(value: impl Serialize) -> Self {
        Self::try_of(value).expect("our types have only text keys")
    }

    fn try_of(value: impl Serialize) -> serde_json::Result<Self> {
        Ok(Self(serde_json::to_vec(&value)?.into_boxed_slice().into()))
    }

    pub fn parse<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        serde_json::from_slice(&self.0)
    }

    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.0).expect("serde_json writes UTF-8")
    }

    pub fn is_null(&self) -> bool {
        self.0 == "null"
    }

    pub fn to_bytes(&self) -> Bytes {
        self.0.clone()
    }
}

/// The default is `null`.
impl Default for JsonText {
    fn default() -> Self {
        Self::of(())
    }
}

impl Serialize for JsonText {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        serde_transcode::transcode(&mut serde_json::Deserializer::from_str(self.as_str()), to)
    }
}

impl<'de> Deserialize<'de> for JsonText {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Self::try_of(serde_transcode::Transcoder::new(from)).map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn text_is_read_and_written_as_a_value_is() {
        let deep = "[".repeat(200) + &"]".repeat(200);
        for input in [
            "{\n  \"b\": [1, -2, 3.5, 1e3, true, null, [], {}],\r\n  \"a\\n\": {\"é\": \"\\u0041\\\"\"}\n}",
            " null ",
            "18446744073709551615",
            "[1,\n 1e999]",
            "{\"a\": [\"\\ud800\"]}",
            "{\"a\": 1,}",
            "1 2",
            &deep,
        ] {
            let text = serde_json::from_str::<JsonText>(input).map_err(|error| error.to_string());
            let value = serde_json::from_str::<Value>(input).map_err(|error| error.to_string());
            let forms = |text: JsonText| {
                (text.as_str().to_owned(), serde_json::to_string_pretty(&text).unwrap())
            };
            assert_eq!(text.map(forms), value.map(|it| (it.to_string(), format!("{it:#}"))));
        }
    }
}
