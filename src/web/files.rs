//! Serves the dashboard's built-in files, and the folder of `--static`.

use std::path::{Path, PathBuf};

use axum::Router;
use axum::extract::{self, Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;
use tower_http::services::ServeFile;

use super::api::ApiError;
use crate::protocol::{Fault, FaultCode};

macro_rules! assets {
    ($($content_type:literal: $($name:literal)*;)*) => {
        &[$($(($name, $content_type, include_str!(concat!("assets/", $name))),)*)*]
    };
}

/// Name, content type and text.
const ASSETS: &[(&str, &str, &str)] = assets! {
    "text/html; charset=utf-8": "index.html";
    "image/svg+xml": "icon.svg";
    "text/css; charset=utf-8":
        "base.css" "frame.css" "inbox.css" "job.css" "review.css" "views.css" "widgets.css";
    "text/javascript; charset=utf-8":
        "accounts.js" "actions.js" "answers.js" "api.js" "approvals.js" "card.js" "changes.js"
        "compare.js" "composer.js" "deferred.js" "dom.js" "fleet.js" "format.js" "inbox.js"
        "job.js" "keys.js" "main.js" "modal.js" "notifications.js" "patch.js" "pulls.js"
        "reading.js" "review.js" "schedules.js" "search.js" "sidebar.js" "start.js" "task.js"
        "tokens.js" "transcript.js" "widgets.js";
};

/// With a folder at `/`, the dashboard moves to `/fleet/`.
pub fn routes(folder: Option<&Path>) -> Result<Router, Fault> {
    let Some(folder) = folder else { return Ok(dashboard("").fallback(async || not_found())) };
    let root = folder.read_dir().and_then(|_| folder.canonicalize()).map_err(|error| {
        Fault::new(FaultCode::BadRequest, format!("cannot serve {}: {error}", folder.display()))
    })?;
    let files = Router::new().route("/", get(file)).route("/{*path}", get(file));
    let to_dashboard = get(async || Redirect::temporary("/fleet/"));
    Ok(dashboard("/fleet").route("/fleet", to_dashboard).merge(files.with_state(root)))
}

fn dashboard(prefix: &str) -> Router {
    ASSETS.iter().fold(Router::new(), |router, &(name, content_type, text)| {
        let path = format!("{prefix}/{}", name.trim_end_matches("index.html"));
        router.route(&path, get(async move || ([(header::CONTENT_TYPE, content_type)], text)))
    })
}

async fn file(
    State(root): State<PathBuf>,
    path: Option<extract::Path<String>>,
    request: Request,
) -> Result<Response, ApiError> {
    let mut path = root.join(path.as_ref().map_or("", |path| path.as_str()));
    let is_folder = path.is_dir();
    if is_folder {
        path.push("index.html");
    }
    // `ServeDir` would follow a link out of the folder.
    let path = path.canonicalize().ok().filter(|path| path.starts_with(&root) && path.is_file());
    let path = path.ok_or_else(not_found)?;
    let last_part = request.uri().path().rsplit('/').next().unwrap_or_default();
    if is_folder && !last_part.is_empty() {
        // A page's relative links need the slash. The target is relative, so it cannot name another server.
        let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
        return Ok(Redirect::temporary(&format!("./{last_part}/{query}")).into_response());
    }
    let served = ServeFile::new(path).try_call(request).await;
    let mut response = served.map_err(|_| not_found())?.into_response();
    // These pages are the user's own, and may have inline scripts.
    let policy = HeaderValue::from_static("frame-ancestors 'self'");
    response.headers_mut().insert(header::CONTENT_SECURITY_POLICY, policy);
    Ok(response)
}

fn not_found() -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, "not found")
}
