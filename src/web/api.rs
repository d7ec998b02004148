//! What all routes share: how a body is read, and how a report or a refusal is sent.

use axum::Json;
use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::{Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::fleet::Report;
use crate::protocol::{Code, Fault};

/// Room for the longest prompt, however it is escaped.
pub const BODY_LIMIT: usize = 16 << 20;

pub type Reply = Result<Json<Value>, Refusal>;

/// Sent as `{"error": "…"}`, like codex-toys' errors, with a code and a hint beside it.
pub struct Refusal(StatusCode, Fault);

/// A JSON body of any content type. An empty one is `{}`.
pub struct Body<T>(pub T);

impl Refusal {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let code = match status {
            StatusCode::NOT_FOUND => Code::NotFound,
            StatusCode::PAYLOAD_TOO_LARGE => Code::TooLarge,
            _ => Code::BadRequest,
        };
        Self(status, Fault::new(code, message))
    }

    #[must_use]
    pub fn hint(self, hint: &str) -> Self {
        Self(self.0, self.1.hint(hint))
    }
}

impl From<Fault> for Refusal {
    fn from(fault: Fault) -> Self {
        let status = match fault.code {
            Code::BadRequest => StatusCode::BAD_REQUEST,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::RequestConflict => StatusCode::CONFLICT,
            Code::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Code::Unsupported => StatusCode::NOT_IMPLEMENTED,
            Code::TimedOut => StatusCode::GATEWAY_TIMEOUT,
            Code::Storage | Code::NewerFormat | Code::Internal => StatusCode::INTERNAL_SERVER_ERROR,
            _ => StatusCode::BAD_GATEWAY,
        };
        Self(status, fault)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let Self(status, Fault { code, message, hint }) = self;
        (status, Json(json!({"error": message, "code": code, "hint": hint}))).into_response()
    }
}

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Body<T> {
    type Rejection = Refusal;

    async fn from_request(request: Request, state: &S) -> Result<Self, Refusal> {
        let bytes = Bytes::from_request(request, state).await.map_err(|it| match it.status() {
            status @ StatusCode::PAYLOAD_TOO_LARGE => {
                Refusal::new(status, format!("the body is over {} MiB", BODY_LIMIT >> 20))
            }
            status => Refusal::new(status, it.body_text()),
        })?;
        let text = if bytes.trim_ascii().is_empty() { b"{}" } else { &bytes[..] };
        serde_json::from_slice(text).map(Self).map_err(|error| {
            Refusal::new(StatusCode::BAD_REQUEST, format!("the body is not understood: {error}"))
        })
    }
}

/// The shape of `--json`.
pub fn results<T: serde::Serialize>(report: &Report<T>) -> Json<Value> {
    Json(json!({"job": report.job, "results": report.entries}))
}

/// Gives axum's own refusals, of a method, a path or a query, the shape of ours.
pub async fn reword(response: Response) -> Response {
    let (status, kind) = (response.status(), response.headers().get(header::CONTENT_TYPE));
    if !status.is_client_error() || kind.is_some_and(|kind| kind == "application/json") {
        return response;
    }
    match axum::body::to_bytes(response.into_body(), BODY_LIMIT).await {
        Ok(words) if !words.is_empty() => Refusal::new(status, String::from_utf8_lossy(&words)),
        _ => Refusal::new(status, status.to_string()),
    }
    .into_response()
}

/// A request that changes something is carried out whole, though its page be closed meanwhile.
pub async fn see_through(request: Request, next: Next) -> Response {
    if request.method() != Method::POST {
        return next.run(request).await;
    }
    tokio::spawn(next.run(request)).await.unwrap_or_else(|_| {
        let fault = Fault::new(Code::Internal, "codex-fleet panicked; please report it");
        Refusal::from(fault).into_response()
    })
}
