//! Reads the JSON bodies of requests, and writes reports and errors as JSON responses.

use axum::Json;
use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::extract::{FromRequest, Request};
use axum::http::{Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::fleet::service::{JobState, entry_with_approval};
use crate::fleet::{FleetReport, ReportEntry};
use crate::journal::JournalTurn;
use crate::protocol::{Fault, FaultCode};

/// Large enough for the longest prompt, even if every character is escaped.
pub const BODY_LIMIT: usize = 16 << 20;

pub type ApiResult = Result<Json<Value>, ApiError>;

/// Sent as `{"error": "…"}`, like codex-toys' errors, with a code and a hint beside it.
pub struct ApiError(StatusCode, Fault);

/// A JSON body of any content type. An empty one is `{}`.
pub struct JsonBody<T>(pub T);

/// A turn's entry, with the id and position by which a later request can name it.
#[derive(Serialize)]
pub struct TurnEntry {
    #[serde(flatten)]
    pub entry: ReportEntry,
    id: String,
    position: u32,
    supervised: bool,
}

impl TurnEntry {
    pub fn of(turn: &JournalTurn) -> Self {
        let id = turn.plan.spec.id.to_string();
        let supervised = turn.is_supervised();
        Self { entry: entry_with_approval(turn), id, position: turn.position, supervised }
    }
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let code = match status {
            StatusCode::NOT_FOUND => FaultCode::NotFound,
            StatusCode::PAYLOAD_TOO_LARGE => FaultCode::TooLarge,
            _ => FaultCode::BadRequest,
        };
        Self(status, Fault::new(code, message))
    }

    #[must_use]
    pub fn hint(self, hint: &str) -> Self {
        Self(self.0, self.1.hint(hint))
    }
}

impl From<Fault> for ApiError {
    fn from(fault: Fault) -> Self {
        let status = match fault.code {
            FaultCode::BadRequest => StatusCode::BAD_REQUEST,
            FaultCode::NotFound => StatusCode::NOT_FOUND,
            FaultCode::RequestConflict => StatusCode::CONFLICT,
            FaultCode::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            FaultCode::Unsupported => StatusCode::NOT_IMPLEMENTED,
            FaultCode::TimedOut => StatusCode::GATEWAY_TIMEOUT,
            FaultCode::Storage | FaultCode::NewerFormat | FaultCode::Internal => {
                StatusCode::INTERNAL_SERVER_ERROR
            }
            _ => StatusCode::BAD_GATEWAY,
        };
        Self(status, fault)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let Self(status, Fault { code, message, hint }) = self;
        (status, Json(json!({"error": message, "code": code, "hint": hint}))).into_response()
    }
}

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for JsonBody<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self, ApiError> {
        let refused = |rejection: BytesRejection| match rejection.status() {
            status @ StatusCode::PAYLOAD_TOO_LARGE => {
                ApiError::new(status, format!("the body is over {} MiB", BODY_LIMIT >> 20))
            }
            status => ApiError::new(status, rejection.body_text()),
        };
        let bytes = Bytes::from_request(request, state).await.map_err(refused)?;
        let text = if bytes.trim_ascii().is_empty() { b"{}" } else { &bytes[..] };
        serde_json::from_slice(text).map(Self).map_err(|error| {
            ApiError::new(StatusCode::BAD_REQUEST, format!("the body is not understood: {error}"))
        })
    }
}

/// A report in the shape that `--json` prints.
pub fn results<T: Serialize>(report: &FleetReport<T>) -> Json<Value> {
    Json(json!({"job": report.job, "results": report.entries}))
}

/// The reply to a request that has started turns.
pub fn job_response(job: &JobState) -> Json<Value> {
    let mut response = results(&job.report);
    response["endsWithServer"] = json!(job.hosts_without_runner());
    if job.may_be_read_only {
        response["mayBeReadOnly"] = true.into();
    }
    response
}

/// Converts axum's own errors, for a bad method, path or query, to our JSON shape.
pub async fn as_json_error(response: Response) -> Response {
    let status = response.status();
    let kind = response.headers().get(header::CONTENT_TYPE);
    if !status.is_client_error() || kind.is_some_and(|kind| kind == "application/json") {
        return response;
    }
    match axum::body::to_bytes(response.into_body(), BODY_LIMIT).await {
        Ok(text) if !text.is_empty() => ApiError::new(status, String::from_utf8_lossy(&text)),
        _ => ApiError::new(status, status.to_string()),
    }
    .into_response()
}

/// Runs a POST in its own task, so that closing the page cannot leave a change half made.
pub async fn finish_if_client_leaves(request: Request, next: Next) -> Response {
    if request.method() != Method::POST {
        return next.run(request).await;
    }
    tokio::spawn(next.run(request)).await.unwrap_or_else(|_| {
        let fault = Fault::new(FaultCode::Internal, "codex-fleet panicked; please report it");
        ApiError::from(fault).into_response()
    })
}
