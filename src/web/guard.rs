//! Authenticates requests. Listening on loopback does not keep out other accounts, or other pages
//! in the user's browser, so every request must use a loopback name and carry the token or cookie.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::{Query, Request, State};
use axum::http::header::{self, HeaderMap, HeaderValue};
use axum::http::uri::Authority;
use axum::http::{Method, StatusCode};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Redirect, Response};
use cookie::{Cookie, SameSite};
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowOrigin, CorsLayer};
use tower_http::set_header::SetResponseHeaderLayer;

use super::api::ApiError;

/// Only our own files run or load, and no string can become markup.
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

/// Added to every response that has not set the header itself.
const DEFAULT_HEADERS: [(&str, &str); 6] = [
    ("content-security-policy", CONTENT_POLICY),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "same-origin"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cache-control", "no-store"),
];

/// How long a browser has to start, and to present its single-use code.
const CODE_LIFETIME: Duration = Duration::from_mins(2);

pub struct AccessGuard {
    pub token: String,
    /// Browsers send a cookie to every port of an address. So its value is not the token, and its
    /// name includes the port.
    cookie: Cookie<'static>,
    /// A code that gives the cookie once, and when it was made.
    single_use: Mutex<Option<(String, Instant)>>,
}

#[derive(serde::Deserialize)]
struct LoginQuery {
    token: String,
}

impl AccessGuard {
    pub fn new(port: u16) -> Self {
        let cookie = Cookie::build((format!("codex-fleet-{port}"), random_secret()));
        let cookie = cookie.path("/").http_only(true).same_site(SameSite::Strict).build();
        Self { token: random_secret(), cookie, single_use: Mutex::default() }
    }

    pub fn new_single_use_code(&self) -> String {
        self.single_use.lock().unwrap().insert((random_secret(), Instant::now())).0.clone()
    }

    pub fn protect(self: Arc<Self>, router: Router) -> Router {
        // A page on another loopback port may call with the token, and never with the cookie.
        let cors = CorsLayer::new()
            .allow_origin(AllowOrigin::mirror_request())
            .allow_methods([Method::GET, Method::POST])
            .allow_headers([header::AUTHORIZATION, header::CONTENT_TYPE]);
        let router = router
            .layer(from_fn_with_state(self, authenticate))
            .layer(cors)
            .layer(from_fn(require_loopback));
        DEFAULT_HEADERS.into_iter().fold(router, |router, (name, value)| {
            let name = header::HeaderName::from_static(name);
            let value = HeaderValue::from_static(value);
            router.layer(SetResponseHeaderLayer::if_not_present(name, value))
        })
    }

    fn is_login(&self, request: &Request) -> bool {
        (request.method(), request.uri().path()) == (&Method::GET, "/")
            && Query::<LoginQuery>::try_from_uri(request.uri()).is_ok_and(|login| {
                equals_in_constant_time(&login.token, &self.token) || self.spend_code(&login.token)
            })
    }

    fn spend_code(&self, given: &str) -> bool {
        let mut code = self.single_use.lock().unwrap();
        let spent = code.take_if(|(code, _)| equals_in_constant_time(given, code));
        spent.is_some_and(|(_, made)| made.elapsed() < CODE_LIFETIME)
    }

    fn has_bearer(&self, headers: &HeaderMap) -> bool {
        let value = header_text(headers, "authorization").unwrap_or_default();
        let Some((scheme, token)) = value.split_once(' ') else { return false };
        scheme.eq_ignore_ascii_case("bearer") && equals_in_constant_time(token, &self.token)
    }

    fn has_cookie(&self, headers: &HeaderMap) -> bool {
        let lines = headers.get_all(header::COOKIE).iter();
        let texts = lines.map(|line| String::from_utf8_lossy(line.as_bytes()));
        texts.flat_map(Cookie::split_parse).flatten().any(|cookie| {
            cookie.name() == self.cookie.name()
                && equals_in_constant_time(cookie.value(), self.cookie.value())
        })
    }
}

async fn require_loopback(request: Request, next: Next) -> Result<Response, ApiError> {
    let headers = request.headers();
    let refuse = |name| ApiError::new(StatusCode::FORBIDDEN, format!("the {name} is not loopback"));
    if !header_text(headers, "host").is_some_and(is_loopback) {
        return Err(refuse("Host"));
    }
    let origin = header_text(headers, "origin")
        .map(|origin| origin.strip_prefix("http://").or_else(|| origin.strip_prefix("https://")));
    if origin.is_some_and(|authority| !authority.is_some_and(is_loopback)) {
        return Err(refuse("Origin"));
    }
    Ok(next.run(request).await)
}

async fn authenticate(guard: State<Arc<AccessGuard>>, request: Request, next: Next) -> Response {
    if guard.is_login(&request) {
        return ([(header::SET_COOKIE, guard.cookie.to_string())], Redirect::to("/"))
            .into_response();
    }
    let headers = request.headers();
    if guard.has_bearer(headers) {
        return next.run(request).await;
    }
    if !guard.has_cookie(headers) {
        let error = ApiError::new(StatusCode::UNAUTHORIZED, "the token is missing or wrong").hint(
            "open the URL that the server printed when it started, or send its token as a bearer",
        );
        return ([(header::WWW_AUTHENTICATE, "Bearer")], error).into_response();
    }
    if !is_from_our_page(headers) {
        return ApiError::new(StatusCode::FORBIDDEN, "the cookie serves only this server's pages")
            .hint("from another origin, send the token as a bearer")
            .into_response();
    }
    next.run(request).await
}

/// Images and scripts are fetched with no Origin, so `Sec-Fetch-Site` must be checked too.
fn is_from_our_page(headers: &HeaderMap) -> bool {
    header_text(headers, "origin")
        .is_none_or(|origin| origin.strip_prefix("http://") == header_text(headers, "host"))
        && header_text(headers, "sec-fetch-site")
            .is_none_or(|fetch_site| matches!(fetch_site, "same-origin" | "none"))
}

fn is_loopback(authority: &str) -> bool {
    let Ok(parsed) = authority.parse::<Authority>() else { return false };
    let host = parsed.host().to_ascii_lowercase();
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    !authority.contains('@')
        && (host == "localhost"
            || host.ends_with(".localhost")
            || address.is_ok_and(|address| address.is_loopback()))
}

/// A header that is not ASCII reads as empty, so it counts as present and matches nothing.
fn header_text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

fn equals_in_constant_time(given: &str, secret: &str) -> bool {
    given.as_bytes().ct_eq(secret.as_bytes()).into()
}

fn random_secret() -> String {
    let mut bytes = [0; 24];
    getrandom::fill(&mut bytes).expect("the system has a source of randomness");
    data_encoding::HEXLOWER.encode(&bytes)
}
