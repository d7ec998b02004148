//! The ways in which the provider refuses a request.

use axum::Json;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

#[derive(Clone)]
pub(super) struct ProviderRefusal {
    status: u16,
    pub error: Value,
    /// When the plan's limit resets, in seconds since 1970.
    resets_at: Option<u64>,
}

impl ProviderRefusal {
    pub fn status(status: u16) -> Self {
        Self {
            status,
            error: json!({"message": format!("scripted failure {status}")}),
            resets_at: None,
        }
    }

    /// An HTTP status, `quota`, `model`, `capacity`, or `plan=SECONDS` with the time of the reset.
    /// With `plan-in-body=SECONDS`, no header repeats that time.
    pub fn named(name: &str) -> Option<Self> {
        let coded = |status, code: &str, message: &str| Self {
            status,
            error: json!({"type": code, "code": code, "message": message}),
            resets_at: None,
        };
        Some(match (name, name.split_once('=')) {
            ("quota", _) => coded(429, "insufficient_quota", "You exceeded your current quota"),
            ("model", _) => coded(404, "model_not_found", "The model does not exist"),
            ("capacity", _) => coded(503, "server_is_overloaded", "The server is overloaded"),
            (_, Some((kind, time))) => {
                let resets_at = time.parse().ok()?;
                let error = json!({"type": "usage_limit_reached", "plan_type": "plus", "resets_at": resets_at});
                Self { status: 429, error, resets_at: (kind == "plan").then_some(resets_at) }
            }
            (status, None) => Self::status(status.parse().ok()?),
        })
    }
}

impl IntoResponse for ProviderRefusal {
    fn into_response(self) -> Response {
        let mut headers = HeaderMap::new();
        if let Some(resets_at) = self.resets_at {
            headers.insert("x-codex-primary-used-percent", 100.into());
            headers.insert("x-codex-primary-window-minutes", 10_080.into());
            headers.insert("x-codex-primary-reset-at", resets_at.into());
        }
        let status = StatusCode::from_u16(self.status).unwrap_or(StatusCode::BAD_REQUEST);
        (status, headers, Json(json!({"error": self.error}))).into_response()
    }
}
