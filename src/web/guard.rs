//! Who is served. Loopback alone keeps out neither other accounts nor the pages that a browser has
//! open, so every request must come by a loopback name and show a secret.

use std::net::IpAddr;
use std::sync::Arc;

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

use super::api::Refusal;

/// Only our own files run or load, and no string can become markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

/// On every response that has not set its own.
const HEADERS: [(&str, &str); 6] = [
    ("content-security-policy", POLICY),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "same-origin"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cache-control", "no-store"),
];

pub struct Guard {
    token: String,
    /// Browsers send it to every port of this address, so its value is not the token, and its name
    /// has the port.
    cookie: Cookie<'static>,
}

#[derive(serde::Deserialize)]
struct Login {
    token: String,
}

impl Guard {
    pub fn new(port: u16) -> Self {
        let cookie = Cookie::build((format!("codex-fleet-{port}"), secret()));
        let cookie = cookie.path("/").http_only(true).same_site(SameSite::Strict).build();
        Self { token: secret(), cookie }
    }

    pub fn token(&self) -> &str {
        &self.token
    }

    pub fn protect(self, router: Router) -> Router {
        // A page on another loopback port may call with the token, and never with the cookie.
        let cors = CorsLayer::new()
            .allow_origin(AllowOrigin::mirror_request())
            .allow_methods([Method::GET, Method::POST])
            .allow_headers([header::AUTHORIZATION, header::CONTENT_TYPE]);
        let router = router
            .layer(from_fn_with_state(Arc::new(self), authenticate))
            .layer(cors)
            .layer(from_fn(keep_to_loopback));
        HEADERS.into_iter().fold(router, |router, (name, value)| {
            let (name, value) =
                (header::HeaderName::from_static(name), HeaderValue::from_static(value));
            router.layer(SetResponseHeaderLayer::if_not_present(name, value))
        })
    }

    fn is_login(&self, request: &Request) -> bool {
        (request.method(), request.uri().path()) == (&Method::GET, "/")
            && Query::<Login>::try_from_uri(request.uri())
                .is_ok_and(|login| is_same(&login.token, &self.token))
    }

    fn has_bearer(&self, headers: &HeaderMap) -> bool {
        text(headers, "authorization").and_then(|it| it.split_once(' ')).is_some_and(
            |(scheme, token)| scheme.eq_ignore_ascii_case("bearer") && is_same(token, &self.token),
        )
    }

    fn has_cookie(&self, headers: &HeaderMap) -> bool {
        let lines = headers.get_all(header::COOKIE).iter();
        lines
            .flat_map(|line| Cookie::split_parse(String::from_utf8_lossy(line.as_bytes())))
            .flatten()
            .any(|it| it.name() == self.cookie.name() && is_same(it.value(), self.cookie.value()))
    }
}

async fn keep_to_loopback(request: Request, next: Next) -> Result<Response, Refusal> {
    let headers = request.headers();
    let refuse = |name| Refusal::new(StatusCode::FORBIDDEN, format!("the {name} is not loopback"));
    if !text(headers, "host").is_some_and(is_loopback) {
        return Err(refuse("Host"));
    }
    let origin = text(headers, "origin")
        .map(|it| it.strip_prefix("http://").or_else(|| it.strip_prefix("https://")));
    if origin.is_some_and(|authority| !authority.is_some_and(is_loopback)) {
        return Err(refuse("Origin"));
    }
    Ok(next.run(request).await)
}

async fn authenticate(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    if guard.is_login(&request) {
        return ([(header::SET_COOKIE, guard.cookie.to_string())], Redirect::to("/"))
            .into_response();
    }
    let headers = request.headers();
    if guard.has_bearer(headers) {
        return next.run(request).await;
    }
    if !guard.has_cookie(headers) {
        let refusal = Refusal::new(StatusCode::UNAUTHORIZED, "the token is missing or wrong").hint(
            "open the URL that `codex-fleet proxy serve` printed, or send its token as a bearer",
        );
        return ([(header::WWW_AUTHENTICATE, "Bearer")], refusal).into_response();
    }
    if !is_from_our_page(headers) {
        return Refusal::new(StatusCode::FORBIDDEN, "the cookie serves only this server's pages")
            .hint("from another origin, send the token as a bearer")
            .into_response();
    }
    next.run(request).await
}

/// Images and scripts are fetched with no Origin, and then only `Sec-Fetch-Site` tells.
fn is_from_our_page(headers: &HeaderMap) -> bool {
    text(headers, "origin").is_none_or(|it| it.strip_prefix("http://") == text(headers, "host"))
        && text(headers, "sec-fetch-site").is_none_or(|it| matches!(it, "same-origin" | "none"))
}

fn is_loopback(authority: &str) -> bool {
    let Ok(parsed) = authority.parse::<Authority>() else { return false };
    let host = parsed.host().to_ascii_lowercase();
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    !authority.contains('@')
        && (host == "localhost"
            || host.ends_with(".localhost")
            || address.is_ok_and(|it| it.is_loopback()))
}

/// A header that is not text is there, and matches nothing.
fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

fn is_same(given: &str, secret: &str) -> bool {
    given.as_bytes().ct_eq(secret.as_bytes()).into()
}

fn secret() -> String {
    let mut bytes = [0; 24];
    getrandom::fill(&mut bytes).expect("the system has a source of randomness");
    data_encoding::HEXLOWER.encode(&bytes)
}
