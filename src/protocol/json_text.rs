//! JSON that we only pass on: a user's params, or a host's reply. It is kept as text, since a
//! `serde_json::Value` takes 8 to 40 times the memory.

use std::cell::Cell;
use std::fmt;

use bytes::Bytes;
use serde::de::{self, DeserializeOwned, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde::ser::{self, SerializeMap, SerializeSeq};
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
        Transcoder::of(&mut serde_json::Deserializer::from_slice(&self.0)).serialize(to)
    }
}

impl<'de> Deserialize<'de> for JsonText {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Self::try_of(Transcoder::of(from)).map_err(de::Error::custom)
    }
}

/// Serializes whatever its deserializer reads, with nothing kept in between.
struct Transcoder<D>(Cell<Option<D>>);

impl<D> Transcoder<D> {
    fn of(from: D) -> Self {
        Self(Cell::new(Some(from)))
    }
}

impl<'de, D: Deserializer<'de>> Serialize for Transcoder<D> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let from = self.0.take().expect("it is serialized once");
        from.deserialize_any(ValueCopier(to)).map_err(ser::Error::custom)
    }
}

struct ValueCopier<S>(S);

macro_rules! copy_scalars {
    ($($visit:ident($type:ty) => $serialize:ident,)*) => {$(
        fn $visit<E: de::Error>(self, value: $type) -> Result<S::Ok, E> {
            self.0.$serialize(value).map_err(E::custom)
        }
    )*};
}

impl<'de, S: Serializer> Visitor<'de> for ValueCopier<S> {
    type Value = S::Ok;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any JSON value")
    }

    copy_scalars! {
        visit_bool(bool) => serialize_bool,
        visit_i64(i64) => serialize_i64,
        visit_u64(u64) => serialize_u64,
        visit_f64(f64) => serialize_f64,
        visit_str(&str) => serialize_str,
    }

    fn visit_unit<E: de::Error>(self) -> Result<S::Ok, E> {
        self.0.serialize_unit().map_err(E::custom)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut from: A) -> Result<S::Ok, A::Error> {
        let mut to = self.0.serialize_seq(None).map_err(de::Error::custom)?;
        while from.next_element_seed(ElementCopier(&mut to))?.is_some() {}
        to.end().map_err(de::Error::custom)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut from: A) -> Result<S::Ok, A::Error> {
        let mut to = self.0.serialize_map(None).map_err(de::Error::custom)?;
        while from.next_key_seed(MemberCopier::Key(&mut to))?.is_some() {
            from.next_value_seed(MemberCopier::Value(&mut to))?;
        }
        to.end().map_err(de::Error::custom)
    }
}

struct ElementCopier<'a, S>(&'a mut S);

impl<'de, S: SerializeSeq> DeserializeSeed<'de> for ElementCopier<'_, S> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        self.0.serialize_element(&Transcoder::of(from)).map_err(de::Error::custom)
    }
}

enum MemberCopier<'a, S> {
    Key(&'a mut S),
    Value(&'a mut S),
}

impl<'de, S: SerializeMap> DeserializeSeed<'de> for MemberCopier<'_, S> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        let copied = match self {
            Self::Key(to) => to.serialize_key(&Transcoder::of(from)),
            Self::Value(to) => to.serialize_value(&Transcoder::of(from)),
        };
        copied.map_err(de::Error::custom)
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
