//! `dashboard` and `proxy serve`: the guards, the routes, and the dashboard in a real browser.

mod dashboard;
mod guards;
mod inbox;
mod review;
mod routes;
mod scale;

use std::process::Command;

use serde_json::Value;
use testbed::{Browser, HttpResponse, RunningCommand, eventually, http};

/// Control and Enter.
const SEND: &str = "\u{e009}\u{e007}";
const NO_ERRORS: [&str; 0] = [];

fn card(host: &str) -> String {
    format!(".card[data-host={host}]")
}

struct ProxyProcess {
    process: RunningCommand,
    origin: String,
    token: String,
}

impl ProxyProcess {
    /// `program` is `codex-fleet` with its hosts selected. It takes a free port unless `args` name
    /// one.
    fn start(mut program: Command, args: &[&str]) -> Self {
        program.args(["proxy", "serve"]).args(args);
        if !args.contains(&"--port") {
            program.args(["--port", "0"]);
        }
        Self::run(&mut program)
    }

    fn run(server: &mut Command) -> Self {
        let mut process = RunningCommand::start(server);
        let url = process.line();
        let (origin, token) = url.split_once("/?token=").unwrap();
        Self { process, origin: origin.into(), token: token.into() }
    }

    fn port(&self) -> &str {
        self.origin.rsplit(':').next().unwrap()
    }

    fn url(&self) -> String {
        format!("{}/?token={}", self.origin, self.token)
    }

    fn browser(&self) -> Browser {
        let browser = Browser::start();
        browser.open(&self.url());
        browser
    }

    /// Sends a request with only these headers, and so without the token.
    #[track_caller]
    fn request(&self, method: &str, path: &str, headers: &[(&str, &str)]) -> HttpResponse {
        http(method, &format!("{}{path}", self.origin), headers, "")
    }

    #[track_caller]
    fn get(&self, path: &str) -> HttpResponse {
        self.request("GET", path, &[("authorization", &self.bearer())])
    }

    #[track_caller]
    fn post(&self, path: &str, body: impl ToString) -> HttpResponse {
        let url = format!("{}{path}", self.origin);
        http("POST", &url, &[("authorization", &self.bearer())], &body.to_string())
    }

    fn bearer(&self) -> String {
        format!("Bearer {}", self.token)
    }

    /// Waits until the job's first task satisfies `wanted`, and returns that task.
    #[track_caller]
    fn task(&self, job: &str, wanted: impl Fn(&Value) -> bool) -> Value {
        let mut task = Value::Null;
        eventually("the task is as wanted", || {
            task = self.get(&format!("/api/jobs/{job}")).is(200).json()["results"][0].take();
            wanted(&task)
        });
        task
    }
}
