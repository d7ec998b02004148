//! A stand-in for GitHub. The real `gh` reaches its API over a Unix socket, and the real git reaches
//! its bare repositories through the fleet's sshd. Only the controller has access.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::UnixListener;
use tokio::task::JoinHandle;

use crate::paths::{self, quote};
use crate::{TestFleet, TestHost, wait};

pub struct GitHub {
    state: Arc<Mutex<GitHubState>>,
    controller: TestHost,
    server: JoinHandle<()>,
    _socket_folder: TempDir,
}

#[derive(Default)]
struct GitHubState {
    repositories: PathBuf,
    /// As GraphQL gives them, with `repositoryName` added. A number is an index plus one.
    pull_requests: Vec<Value>,
    /// Once there are this many pull requests, the next is refused, for this many seconds.
    limit: Option<(usize, u64)>,
    limited_until: Option<Instant>,
    refusals: usize,
}

impl GitHub {
    pub fn start(fleet: &TestFleet) -> Self {
        let controller = fleet.controller.clone();
        let repositories = controller.home.join("github");
        let state = Arc::new(Mutex::new(GitHubState {
            repositories: repositories.clone(),
            ..Default::default()
        }));
        // A socket's path must be short.
        let socket_folder = tempfile::tempdir().unwrap();
        let socket = socket_folder.path().join("api");
        let settings = format!("version: \"1\"\nhttp_unix_socket: {}\n", socket.display());
        let router = Router::new().route("/graphql", post(answer)).with_state(state.clone());
        let server = wait::block_on(async move {
            let listener = UnixListener::bind(socket).unwrap();
            Some(tokio::spawn(async { axum::serve(listener, router).await.unwrap() }))
        });

        controller.write(".config/gh/config.yml", settings);
        std::os::unix::fs::symlink(paths::tool("gh/bin/gh"), controller.home.join("bin/gh"))
            .unwrap();
        for (name, value) in
            [("GH_TOKEN", "made-up"), ("GH_TELEMETRY", "0"), ("GH_NO_UPDATE_NOTIFIER", "1")]
        {
            controller.set_env(name, value);
        }
        let redirect = |host: &TestHost, place: String| {
            let key = quote(format!("url.{place}/.insteadOf"));
            host.sh(&format!("for url in https://github.com/ git@github.com:; do git config --global --add {key} $url; done"));
        };
        redirect(&controller, format!("{}:{}", fleet.hosts[0].name, repositories.display()));
        fleet.hosts.iter().for_each(|host| redirect(host, "/no-access".to_owned()));
        Self { state, controller, server: server.unwrap(), _socket_folder: socket_folder }
    }

    /// Makes the repository `OWNER/NAME` as a copy of another.
    pub fn import(&self, name: &str, from: &Path) {
        self.controller.sh(&format!("git clone -q --bare {} github/{name}.git", quote(from)));
        self.git(name, "config uploadpack.allowFilter true");
        self.git(name, "config uploadpack.allowAnySHA1InWant true");
    }

    /// Runs git in the repository `OWNER/NAME`.
    #[track_caller]
    pub fn git(&self, name: &str, arguments: &str) -> String {
        self.controller.sh(&format!("git -C github/{name}.git {arguments}"))
    }

    pub fn pull_requests(&self) -> Vec<Value> {
        self.state.lock().unwrap().pull_requests.clone()
    }

    /// Sets one of a pull request's GraphQL fields.
    pub fn set(&self, number: usize, field: &str, value: impl Into<Value>) {
        self.state.lock().unwrap().pull_requests[number - 1][field] = value.into();
    }

    /// Imposes a secondary rate limit once there are `count` pull requests, in place of any earlier one.
    pub fn limit_after(&self, count: usize, seconds: u64) {
        let mut state = self.state.lock().unwrap();
        state.limit = Some((count, seconds));
        state.limited_until = None;
    }

    /// How many requests the rate limits have refused.
    pub fn refusals(&self) -> usize {
        self.state.lock().unwrap().refusals
    }
}

impl Drop for GitHub {
    fn drop(&mut self) {
        self.server.abort();
    }
}

async fn answer(
    State(state): State<Arc<Mutex<GitHubState>>>,
    Json(request): Json<Value>,
) -> Response {
    let mut state = state.lock().unwrap();
    let variables = &request["variables"];
    let is =
        |operation: &str| request["query"].as_str().unwrap().contains(&format!(" {operation}("));
    let name = variables.get("repo").unwrap_or(&variables["name"]);
    let repository = format!("{}/{}", text(&variables["owner"]), text(name));
    let data = if is("PullRequestCreate") {
        return state.create(&variables["input"]);
    } else if is("PullRequestUpdate") {
        let index =
            variables["input"]["pullRequestId"].as_str().unwrap().parse::<usize>().unwrap() - 1;
        state.pull_requests[index]["body"] = variables["input"]["body"].clone();
        json!({"updatePullRequest": {"__typename": "UpdatePullRequestPayload"}})
    } else if is("RepositoryInfo") {
        json!({"repository": {
            "id": repository, "name": name, "owner": {"login": variables["owner"]},
            "viewerPermission": "WRITE", "defaultBranchRef": {"name": "main"},
        }})
    } else if is("PullRequestList") || is("PullRequestForBranch") {
        let head = variables.get("headBranch").unwrap_or(&variables["headRefName"]);
        let states = variables.get("state").unwrap_or(&variables["states"]).as_array().unwrap();
        let nodes = state.pull_requests.iter().rev().filter(|found| {
            found["repositoryName"] == repository
                && found["headRefName"] == *head
                && states.contains(&found["state"])
        });
        json!({"repository": {"pullRequests": {"nodes": nodes.collect::<Vec<_>>()}}})
    } else if is("PullRequestByNumber") {
        let index = variables["pr_number"].as_u64().unwrap() as usize - 1;
        json!({"repository": {"pullRequest": state.pull_requests[index]}})
    } else if is("PullRequestProjectItems") {
        json!({"repository": {"pullRequest": {"projectItems": {"nodes": []}}}})
    } else {
        return refuse(&format!("the stand-in cannot answer {}", request["query"]));
    };
    Json(json!({"data": data})).into_response()
}

impl GitHubState {
    fn create(&mut self, input: &Value) -> Response {
        if let Some((_, seconds)) =
            self.limit.filter(|(count, _)| *count == self.pull_requests.len())
        {
            let now = Instant::now();
            if now < *self.limited_until.get_or_insert(now + Duration::from_secs(seconds)) {
                self.refusals += 1;
                let message = Json(json!({"message": "You have exceeded a secondary rate limit."}));
                return (StatusCode::FORBIDDEN, [("Retry-After", seconds.to_string())], message)
                    .into_response();
            }
        }
        let repository = text(&input["repositoryId"]);
        let head = format!("{repository}.git/refs/heads/{}", text(&input["headRefName"]));
        if !self.repositories.join(head).exists() {
            return refuse("Head ref must be a branch");
        }
        let number = self.pull_requests.len() + 1;
        let created = json!({
            "repositoryName": repository, "id": number.to_string(), "number": number, "state": "OPEN",
            "url": format!("https://github.com/{repository}/pull/{number}"),
            "title": input["title"], "body": input["body"], "isDraft": input["draft"] == true,
            "baseRefName": input["baseRefName"], "headRefName": input["headRefName"],
        });
        let reply = json!({"data": {"createPullRequest": {"pullRequest": created}}});
        self.pull_requests.push(created);
        Json(reply).into_response()
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn refuse(message: &str) -> Response {
    Json(json!({"errors": [{"message": message}]})).into_response()
}
