//! A stand-in for the ChatGPT account behind a login: its single-use refresh tokens, and its limit.

use std::time::{SystemTime, UNIX_EPOCH};

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

use super::{Model, SharedState, hold};
use crate::host::TestHost;

#[derive(Default)]
pub(super) struct PlanAccount {
    /// The refresh tokens that have been presented, repeats included.
    refreshes: Vec<String>,
    used_percent: u64,
    resets_at: u64,
}

pub(super) fn routes() -> Router<SharedState> {
    Router::new().route("/oauth/token", post(refresh)).route("/backend-api/wham/usage", get(usage))
}

impl Model {
    /// Logs the host in to a plan, with an access token that expires in so many seconds. A refresh
    /// waits at the gate `refresh`.
    pub fn log_in(&self, host: &TestHost, expires_in: i64) {
        let address = self.address;
        let config = (self.codex_config(&host.name))
            .replace("[features]\n", "[features]\napps = false\n")
            .replace("wire_api", "requires_openai_auth = true\nwire_api");
        host.write(
            ".codex/config.toml",
            format!("chatgpt_base_url = \"http://{address}/backend-api/\"\n{config}"),
        );
        host.set_env("CODEX_REFRESH_TOKEN_URL_OVERRIDE", format!("http://{address}/oauth/token"));
        // Whatever else a Codex with a login might call goes to a closed port.
        host.set_env("HTTPS_PROXY", "http://127.0.0.1:1");
        let mut tokens = tokens(expires_in, &format!("first of {}", host.name));
        tokens["account_id"] = "account".into();
        let login = json!({"auth_mode": "chatgpt", "tokens": tokens, "last_refresh": "2026-01-01T00:00:00Z"});
        host.write(".codex/auth.json", format!("{login:#}"));
    }

    /// The refresh tokens that have been presented, in order.
    pub fn refreshes(&self) -> Vec<String> {
        self.shared.borrow().account.refreshes.clone()
    }

    /// `resets_at` is in seconds since 1970.
    pub fn set_limit(&self, used_percent: u64, resets_at: u64) {
        self.shared.send_modify(|state| {
            state.account.used_percent = used_percent;
            state.account.resets_at = resets_at;
        });
    }
}

async fn refresh(
    State(shared): State<SharedState>,
    Json(body): Json<Value>,
) -> (StatusCode, Json<Value>) {
    let token = body["refresh_token"].as_str().unwrap_or_default().to_owned();
    let mut is_spent = false;
    shared.send_modify(|state| {
        is_spent = state.account.refreshes.contains(&token);
        state.account.refreshes.push(token.clone());
    });
    hold(&shared, "refresh".to_owned()).await;
    match is_spent {
        true => {
            (StatusCode::UNAUTHORIZED, Json(json!({"error": {"code": "refresh_token_reused"}})))
        }
        false => (StatusCode::OK, Json(tokens(86_400, &format!("after {token}")))),
    }
}

async fn usage(State(shared): State<SharedState>) -> Json<Value> {
    let PlanAccount { used_percent, resets_at, .. } = shared.borrow().account;
    let window = json!({"used_percent": used_percent, "limit_window_seconds": 18_000, "reset_after_seconds": 1, "reset_at": resets_at});
    let limit = json!({"allowed": used_percent < 100, "limit_reached": used_percent >= 100, "primary_window": window});
    Json(json!({"plan_type": "plus", "rate_limit": limit}))
}

fn tokens(expires_in: i64, refresh_token: &str) -> Value {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs().cast_signed();
    let plan = json!({"chatgpt_plan_type": "plus", "chatgpt_account_id": "account", "chatgpt_user_id": "user"});
    let claims = json!({"exp": now + expires_in, "email": "test@example.com", "https://api.openai.com/auth": plan});
    let encode = |part: Value| data_encoding::BASE64URL_NOPAD.encode(part.to_string().as_bytes());
    let token = format!("{}.{}.unsigned", encode(json!({"alg": "none"})), encode(claims));
    json!({"id_token": token, "access_token": token, "refresh_token": refresh_token})
}
