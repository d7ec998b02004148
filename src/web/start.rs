//! The routes that start a job, and that preview one. Both read the same body.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::Json;
use serde::Deserialize;
use serde_json::{Value, json};

use super::api::{ApiResult, JsonBody, job_response};
use super::state::{SharedState, WebState};
use crate::fleet::service::JobRequest;
use crate::inventory::fold_names;
use crate::protocol::{CheckoutSource, CodeSource, Fault, FaultCode, RequestId};
use crate::text::one_line;

/// No field can widen a sandbox or run a command outside it, and unknown fields are refused.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct StartBody {
    prompt: Arc<str>,
    hosts: Vec<String>,
    request_id: Option<RequestId>,
    title: Option<String>,
    cwd: Option<String>,
    worktree: Option<bool>,
    /// A checkout on this machine.
    from: Option<PathBuf>,
    #[serde(default)]
    repos: Vec<String>,
    model: Option<String>,
    effort: Option<String>,
    attempts: Option<NonZeroUsize>,
    #[serde(default)]
    spread: bool,
    #[serde(default)]
    first: bool,
    verify: Option<String>,
    #[serde(default)]
    repair: u32,
    max_tokens: Option<NonZeroU64>,
    #[serde(default)]
    wait_for_limit: bool,
}

pub async fn start(state: SharedState, JsonBody(body): JsonBody<StartBody>) -> ApiResult {
    let hosts = state.select_hosts(&body.hosts)?;
    let from = match body.from.as_deref().map(local_folder).transpose()? {
        Some(folder) => Some(Box::pin(crate::workspace::snapshot_checkout(&folder)).await?),
        None => None,
    };
    let started = Box::pin(state.service.start_request(body.into_request(from), &hosts)).await?;
    Ok(job_response(&started))
}

/// A form asks as it is being filled in, so a request that would be refused is a reply and not an error.
pub async fn plan(state: SharedState, JsonBody(body): JsonBody<StartBody>) -> Json<Value> {
    Json(preview(&state, body).unwrap_or_else(|problem| json!({"problem": problem})))
}

fn preview(state: &WebState, body: StartBody) -> Result<Value, Fault> {
    let hosts = state.select_hosts(&body.hosts)?;
    // A plan does not depend on the checkout's files, so no snapshot is taken.
    let folder = body.from.as_deref().map(local_folder).transpose()?;
    let from = folder.map(|path| CheckoutSource { path, ..CheckoutSource::default() });
    let job = state.service.job_spec(body.into_request(from), &hosts)?;
    Ok(json!({
        "tasks": job.plan(&hosts)?.len(),
        "hosts": one_line(&fold_names(hosts.iter().map(|host| host.name.as_str())), 200),
        "mayBeReadOnly": job.may_be_read_only(&hosts),
    }))
}

/// The real path of a folder, which must be the one in which the server runs or lie below it.
fn local_folder(folder: &Path) -> Result<String, Fault> {
    let root =
        Path::new(".").canonicalize().map_err(|error| Fault::storage(".".as_ref(), error))?;
    let path = folder.canonicalize().ok().filter(|path| path.starts_with(&root) && path.is_dir());
    path.and_then(|path| path.into_os_string().into_string().ok()).ok_or_else(|| {
        let name = one_line(&folder.to_string_lossy(), 200);
        Fault::new(FaultCode::BadRequest, format!("{name:?} is not a folder in {}", root.display()))
            .hint("the server sends only checkouts from the folder in which it was started")
    })
}

impl StartBody {
    fn into_request(self, from: Option<CheckoutSource>) -> JobRequest {
        JobRequest {
            prompt: Some(self.prompt),
            request_id: self.request_id,
            title: self.title,
            cwd: self.cwd,
            worktree: self.worktree,
            from: from.map(|checkout| Arc::new(CodeSource::Checkout(checkout))),
            repos: self.repos,
            model: self.model,
            effort: self.effort,
            attempts: self.attempts,
            spread: self.spread,
            first: self.first,
            verify: self.verify,
            repair: self.repair,
            max_tokens: self.max_tokens,
            wait_for_limit: self.wait_for_limit,
            ..JobRequest::default()
        }
    }
}
