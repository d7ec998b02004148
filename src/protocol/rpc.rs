//! JSON-RPC, one message a line, as toyboxes and the Codex app-server speak it.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Fault, FaultCode, JsonText};

/// The longest line that either side reads.
pub const LINE_LIMIT: usize = 64 << 20;

pub const METHOD_NOT_FOUND: i64 = -32601;
pub const INTERNAL_ERROR: i64 = -32603;

/// Unparsed JSON. A result can be many megabytes, and ten times that as a `Value`.
pub type RawJson = Box<serde_json::value::RawValue>;

/// A call has a method and an id, a notification only a method, and a reply only an id.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RpcMessage {
    pub id: Option<Value>,
    pub method: Option<String>,
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub params: Value,
    #[serde(default, skip_serializing)]
    pub result: Option<RawJson>,
    #[serde(default, skip_serializing)]
    pub error: Option<RpcError>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RpcError {
    pub code: i64,
    pub message: String,
    /// The built-in toybox puts the whole [`Fault`] here.
    #[serde(skip_serializing_if = "Value::is_null")]
    pub data: Value,
}

impl From<Fault> for RpcError {
    fn from(fault: Fault) -> Self {
        let code =
            if fault.code == FaultCode::Unsupported { METHOD_NOT_FOUND } else { INTERNAL_ERROR };
        Self { code, data: json!(fault), message: fault.message }
    }
}

impl From<RpcError> for Fault {
    fn from(error: RpcError) -> Self {
        Fault::deserialize(&error.data).unwrap_or_else(|_| {
            let known = error.code != METHOD_NOT_FOUND;
            let code = if known { FaultCode::CallFailed } else { FaultCode::Unsupported };
            Fault::new(code, crate::text::mask_secrets(&error.message))
        })
    }
}

/// A call's params as text in several parts, so that the calls to many hosts share their large members.
#[derive(Clone)]
pub struct CallParams(Vec<Bytes>);

impl CallParams {
    /// A line up to this long is sent in one write.
    const JOINED_BYTES: usize = 64 << 10;

    pub fn of(value: impl Serialize) -> Self {
        Self::from(&JsonText::of(value))
    }

    /// Adds a member, unless `value` is `None`. These params must be an object that has other members.
    #[must_use]
    pub fn with(mut self, key: &'static str, value: Option<impl Into<Self>>) -> Self {
        let Some(value) = value else { return self };
        let last = self.0.last_mut().expect("params have a part");
        last.truncate(last.len() - "}".len());
        self.0.push(format!(",\"{key}\":").into());
        self.0.extend(value.into().0);
        self.0.push(Bytes::from_static(b"}"));
        self
    }

    /// The parts of the line for a call, or for a notification if there is no id. Null params are left
    /// out, as Codex requires.
    pub fn into_request(self, id: Option<u64>, method: &str) -> Vec<Bytes> {
        let mut message = json!({"jsonrpc": "2.0", "method": method});
        if let Some(id) = id {
            message["id"] = id.into();
        }
        let params = (self.0[0] != "null").then_some(self);
        let Self(mut parts) = Self::of(message).with("params", params);
        parts.push(Bytes::from_static(b"\n"));
        let is_short = parts.iter().map(Bytes::len).sum::<usize>() <= Self::JOINED_BYTES;
        if is_short { vec![parts.concat().into()] } else { parts }
    }
}

impl From<&JsonText> for CallParams {
    fn from(text: &JsonText) -> Self {
        Self(vec![text.to_bytes()])
    }
}

/// As [`CallParams::into_request`], in one piece.
pub fn request(id: Option<u64>, method: &str, params: Value) -> Vec<u8> {
    CallParams::of(params).into_request(id, method).concat()
}

pub fn reply(id: Value, answer: Result<impl Serialize, RpcError>) -> Vec<u8> {
    #[serde_with::skip_serializing_none]
    #[derive(Serialize)]
    struct RpcReply<'a, T> {
        jsonrpc: &'static str,
        id: Value,
        result: Option<&'a T>,
        error: Option<&'a RpcError>,
    }
    let result = answer.as_ref().ok();
    line(&RpcReply { jsonrpc: "2.0", id, result, error: answer.as_ref().err() })
}

pub fn raw(value: impl Serialize) -> RawJson {
    serde_json::value::to_raw_value(&value).expect("our types have only text keys")
}

/// `value` as one line of JSON.
pub fn line(value: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(value).expect("our types have only text keys");
    line.push(b'\n');
    line
}
