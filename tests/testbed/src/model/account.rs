//! A stand-in for the ChatGPT account behind a login: its device codes, its single-use refresh tokens,
//! and its limit.

use std::time::{SystemTime, UNIX_EPOCH};

use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

use super::{Model, SharedState, hold};
use crate::host::TestHost;

#[derive(Default)]
pub(super) struct PlanAccount {
    /// The refresh tokens that have been presented, repeats included.
    refreshes: Vec<String>,
    denied_codes: Vec<String>,
    /// Refresh tokens that no longer work, and nor do the access tokens that came with them.
    revoked: Vec<String>,
    used_percent: u64,
    resets_at: u64,
}

pub(super) fn routes() -> Router<SharedState> {
    Router::new()
        .route("/oauth/token", post(refresh))
        .route("/backend-api/wham/usage", get(usage))
        .route("/backend-api/wham/accounts/check", get(check_account))
        .route("/{host}/api/accounts/deviceauth/usercode", post(device_code))
        .route("/{host}/api/accounts/deviceauth/token", post(await_code))
        .route("/{host}/oauth/token", post(first_tokens))
}

impl Model {
    /// Makes the host need a login, which this stand-in issues. Its device code is `CODE-` and its name,
    /// and releasing the gate of that name enters the code.
    pub fn require_login(&self, host: &TestHost) {
        let address = self.address;
        let config = (self.codex_config(&host.name))
            .replace("[features]\n", "[features]\napps = false\n")
            .replace("wire_api", "requires_openai_auth = true\nwire_api");
        // If the two had one origin, Codex would send turns to the backend that `check_account` names.
        let account_url = format!("http://localhost:{}/backend-api/", address.port());
        host.write(".codex/config.toml", format!("chatgpt_base_url = {account_url:?}\n{config}"));
        host.set_env("CODEX_REFRESH_TOKEN_URL_OVERRIDE", format!("http://{address}/oauth/token"));
        // Whatever else a Codex with a login might call goes to a closed port.
        host.set_env("HTTPS_PROXY", "http://127.0.0.1:1");
        host.set_env("CODEX_APP_SERVER_LOGIN_ISSUER", format!("http://{address}/{}", host.name));
    }

    /// Makes the issuer turn down this device code once it is entered.
    pub fn deny_code(&self, code: &str) {
        self.shared.send_modify(|state| state.account.denied_codes.push(code.to_owned()));
    }

    /// Logs the host in to a plan, with an access token that expires in so many seconds. A refresh
    /// waits at the gate `refresh`.
    pub fn log_in(&self, host: &TestHost, expires_in: i64) {
        self.require_login(host);
        let mut tokens = tokens(expires_in, &format!("first of {}", host.name));
        tokens["account_id"] = "account".into();
        let login = json!({"auth_mode": "chatgpt", "tokens": tokens, "last_refresh": "2026-01-01T00:00:00Z"});
        host.write(".codex/auth.json", format!("{login:#}"));
    }

    /// Ends the login that [`Self::log_in`] gave the host, as logging out of all devices does.
    pub fn revoke_login(&self, host: &TestHost) {
        let token = format!("first of {}", host.name);
        self.shared.send_modify(|state| state.account.revoked.push(token));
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

async fn device_code(Path(host): Path<String>) -> Json<Value> {
    Json(json!({"device_auth_id": host, "user_code": format!("CODE-{host}"), "interval": "1"}))
}

/// The real issuer answers 403 until the code is entered, and Codex asks again. This one holds the request.
async fn await_code(
    State(shared): State<SharedState>,
    Json(body): Json<Value>,
) -> (StatusCode, Json<Value>) {
    let code = body["user_code"].as_str().unwrap_or_default().to_owned();
    hold(&shared, code.clone()).await;
    let is_denied = shared.borrow().account.denied_codes.contains(&code);
    let grant = json!({"authorization_code": code, "code_challenge": "c", "code_verifier": "v"});
    (if is_denied { StatusCode::BAD_REQUEST } else { StatusCode::OK }, Json(grant))
}

async fn first_tokens(Path(host): Path<String>) -> Json<Value> {
    Json(tokens(86_400, &format!("issued to {host}")))
}

async fn refresh(
    State(shared): State<SharedState>,
    Json(body): Json<Value>,
) -> (StatusCode, Json<Value>) {
    let token = body["refresh_token"].as_str().unwrap_or_default().to_owned();
    let mut is_spent = false;
    shared.send_modify(|state| {
        is_spent =
            state.account.refreshes.contains(&token) || state.account.revoked.contains(&token);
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

/// Codex asks which backend serves the account, and takes only HTTPS. The answer is a closed port.
async fn check_account(
    State(shared): State<SharedState>,
    headers: HeaderMap,
) -> Result<Json<Value>, StatusCode> {
    let bearer = headers.get("authorization").ok_or(StatusCode::UNAUTHORIZED)?.as_bytes();
    let is_presented = |token: &String| bearer.ends_with(signature(token).as_bytes());
    if shared.borrow().account.revoked.iter().any(is_presented) {
        return Err(StatusCode::UNAUTHORIZED);
    }
    let account = json!({"id": "account", "workspace_backend_origin": "https://127.0.0.1:1", "account_routing_override": "NO_CONSTRAINT"});
    Ok(Json(json!({"accounts": [account]})))
}

/// Codex does not check an access token's signature, so that part names its refresh token.
fn signature(refresh_token: &str) -> String {
    data_encoding::BASE64URL_NOPAD.encode(refresh_token.as_bytes())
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
    let token =
        [encode(json!({"alg": "none"})), encode(claims), signature(refresh_token)].join(".");
    json!({"id_token": token, "access_token": token, "refresh_token": refresh_token})
}
