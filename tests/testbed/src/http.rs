//! A plain HTTP client, for servers that a test has started.

use serde_json::Value;
use ureq::http::{HeaderMap, Request};

/// A whole response, of any status.
#[derive(Debug)]
pub struct HttpResponse {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
}

/// Sends the path as it is, follows no redirect and uses no proxy.
#[track_caller]
pub fn http(method: &str, url: &str, headers: &[(&str, &str)], body: &str) -> HttpResponse {
    send(method, url, headers, body).unwrap_or_else(|error| panic!("{method} {url}: {error}"))
}

pub(crate) fn send(
    method: &str,
    url: &str,
    headers: &[(&str, &str)],
    body: &str,
) -> Result<HttpResponse, ureq::Error> {
    assert!(url.starts_with("http://127.0.0.1:"), "{url} is not on loopback");
    let config = ureq::Agent::config_builder().proxy(None).max_redirects(0);
    let config = config.http_status_as_error(false).timeout_global(Some(crate::WAIT_LIMIT));
    let agent = ureq::Agent::from(config.build());
    let request = Request::builder().method(method).uri(url);
    let request =
        headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    let (head, mut body) = match method {
        "POST" => agent.run(request.body(body)?),
        _ => agent.run(request.body(())?),
    }?
    .into_parts();
    Ok(HttpResponse {
        status: head.status.as_u16(),
        headers: head.headers,
        body: body.read_to_string()?,
    })
}

impl HttpResponse {
    /// Asserts the status.
    #[track_caller]
    pub fn is(self, status: u16) -> Self {
        assert!(self.status == status, "expected status {status}: {self:?}");
        self
    }

    /// Asserts that the body contains `text`.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.body.contains(text), "expected {text:?}: {self:?}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }
}
