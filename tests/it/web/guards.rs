//! Authentication, and the refusal of bad requests. None of these requests reaches a host.

use std::os::unix::fs::symlink;
use std::process::Command;

use serde_json::json;
use testbed::{FinishedCommand, HostSet, codex_fleet, eventually};

use super::ProxyProcess;

fn program(laptop: &HostSet) -> Command {
    laptop[0].command(codex_fleet())
}

fn serve(args: &[&str]) -> (ProxyProcess, HostSet) {
    let laptop = HostSet::new(1);
    (ProxyProcess::start(program(&laptop), args), laptop)
}

fn log_in(server: &ProxyProcess) -> String {
    let login = server.request("GET", &format!("/?token={}", server.token), &[]).is(303);
    assert_eq!(login.header("location"), Some("/"));
    let (cookie, attributes) = login.header("set-cookie").unwrap().split_once(';').unwrap();
    assert!(attributes.contains("HttpOnly") && attributes.contains("SameSite=Strict"));
    cookie.to_owned()
}

#[test]
fn every_route_needs_the_token() {
    let (server, laptop) = serve(&["--allow-rpc"]);
    let other = ProxyProcess::start(program(&laptop), &[]);
    assert!(server.origin.starts_with("http://127.0.0.1:") && server.token.len() >= 32);
    let wrong = [
        ("accept", "*/*".to_owned()),
        ("authorization", "Bearer ".to_owned()),
        ("authorization", other.bearer()),
        ("authorization", server.bearer()[..30].to_owned()),
        ("cookie", log_in(&other)),
        ("cookie", format!("codex-fleet-{}=", server.port())),
    ];
    for (method, path) in [
        ("GET", "/"),
        ("GET", "/main.js"),
        ("GET", "/nothing"),
        ("GET", "/?token="),
        ("GET", &format!("/?token={}", other.token)),
        ("GET", &format!("/api/hosts?token={}", server.token)),
        ("GET", "/api/events"),
        ("GET", "/api/status"),
        ("POST", "/api/jobs"),
        ("POST", "/api/hosts/local/rpc"),
    ] {
        for (name, value) in &wrong {
            server.request(method, path, &[(name, value)]).is(401).says("token");
        }
    }
    assert_eq!(server.get("/api/hosts").is(200).json()["hosts"][0]["name"], "local");
}

#[test]
fn dashboard_serves_the_inventory_and_gives_the_browser_a_code_that_works_once() {
    let laptop = HostSet::new(1);
    laptop[0].write(".config/codex-fleet/fleet.toml", "[hosts.box]\nconnect = ['false']");
    laptop[0].script("bin/browser", r#"echo "$1" >~/url.new; mv ~/url.new ~/url"#);
    laptop[0].set_env("BROWSER", "browser");
    let server = ProxyProcess::run(program(&laptop).args(["dashboard", "--port", "0"]));
    eventually("the browser has started", || laptop[0].home.join("url").exists());
    let url = laptop[0].read("url");
    let (origin, code) = url.trim().split_once("/?token=").unwrap();
    assert!(origin == server.origin && code != server.token);
    server.request("GET", "/api/hosts", &[("authorization", &format!("Bearer {code}"))]).is(401);
    server.request("GET", &format!("/?token={code}"), &[]).is(303);
    server.request("GET", &format!("/?token={code}"), &[]).is(401);
    assert_eq!(server.get("/api/hosts").json()["hosts"][0]["name"], "box");
}

#[test]
fn a_host_or_origin_that_is_not_loopback_is_refused_even_with_the_token() {
    let (server, _laptop) = serve(&[]);
    let bearer = server.bearer();
    let with = |name, value| {
        server.request("GET", "/api/hosts", &[("authorization", &bearer), (name, value)])
    };
    for host in [
        "example.test",
        "localhost.example.test",
        "127.0.0.1.example.test",
        "0.0.0.0",
        "x@localhost",
    ] {
        with("host", host).is(403).says("Host");
    }
    for origin in
        ["http://example.test", "null", "http://localhost.example.test", "ftp://localhost", ""]
    {
        let refused = with("origin", origin).is(403).says("Origin");
        assert_eq!(refused.header("access-control-allow-origin"), None);
    }
    for host in ["localhost:9", "LOCALHOST", "[::1]:9", "app.localhost"] {
        with("host", host).is(200);
    }
    let asking = |origin| [("origin", origin), ("access-control-request-method", "POST")];
    server.request("OPTIONS", "/api/jobs", &asking("http://example.test")).is(403);
    let allowed = server.request("OPTIONS", "/api/jobs", &asking("http://localhost:5173")).is(200);
    assert_eq!(allowed.header("access-control-allow-origin"), Some("http://localhost:5173"));
    assert_eq!(allowed.header("access-control-allow-credentials"), None);
    with("origin", "http://localhost:5173").is(200);
}

#[test]
fn the_cookie_is_accepted_only_from_our_own_origin() {
    let (server, _laptop) = serve(&[]);
    let cookie = log_in(&server);
    let cookies = format!("other=1; {cookie}");
    let with =
        |method, header| server.request(method, "/api/jobs", &[("cookie", &cookies), header]);
    with("GET", ("origin", &server.origin)).is(200);
    with("GET", ("sec-fetch-site", "same-origin")).is(200);
    for method in ["GET", "POST"] {
        with(method, ("origin", "http://127.0.0.1:5173")).is(403).says("bearer");
        with(method, ("sec-fetch-site", "same-site")).is(403);
    }
    // Browsers send the cookie to servers on other ports too, so it must not work as a bearer.
    let bearer = format!("Bearer {}", cookie.split_once('=').unwrap().1);
    server.request("GET", "/api/jobs", &[("authorization", &bearer)]).is(401);
}

#[test]
fn raw_calls_need_allow_rpc() {
    let (server, _laptop) = serve(&[]);
    for prefix in ["/api", "/api/hosts/local"] {
        for route in ["rpc", "app/thread/list", "app/thread%2Flist", "workspace/toybox.status"] {
            server.post(&format!("{prefix}/{route}"), "{}").is(403).says("--allow-rpc");
        }
    }
}

#[test]
fn a_bad_body_is_refused_with_its_cause() {
    let (server, _laptop) = serve(&[]);
    let limit = 16 << 20;
    server.post("/api/jobs", " ".repeat(limit + 1)).is(413).says("over 16 MiB");
    server.post("/api/jobs", " ".repeat(limit)).is(400).says("missing field `prompt`");
    server.post("/api/jobs", "{").is(400).says("line 1");
    for (body, cause) in [
        (json!({"prompt": "hi", "hosts": ["local"], "sandbox": "danger-full-access"}), "sandbox"),
        (json!({"prompt": "hi", "hosts": ["local"], "setup": "true"}), "setup"),
        (json!({"prompt": "hi", "hosts": ["local"], "cwd": "../other"}), "down from"),
        (json!({"prompt": "hi", "hosts": ["local"], "from": ".."}), "is not a folder in"),
        (json!({"prompt": "hi", "hosts": ["local"], "repos": ["/srv/git"]}), "not allowed"),
        (json!({"prompt": "hi", "hosts": ["local"], "repair": 1}), "verify"),
        (json!({"prompt": " ", "hosts": ["local"]}), "empty"),
        (json!({"prompt": "hi", "hosts": ["local"], "requestId": ""}), "requestId"),
        (json!({"prompt": "hi", "hosts": []}), "no host"),
        (json!({"prompt": "hi", "hosts": ["elsewhere"]}), "elsewhere"),
    ] {
        server.post("/api/jobs", body).is(400).says(cause);
    }
    assert_eq!(server.get("/api/jobs").json(), json!({"jobs": []}));
    server.get("/api/jobs/abc").is(404).says("no job");
    server.get("/api/nothing").is(404).says("no such route");
}

#[test]
fn the_dashboard_has_a_strict_policy() {
    let (server, _laptop) = serve(&[]);
    for response in
        [server.get("/").is(200), server.get("/api/hosts"), server.request("GET", "/", &[])]
    {
        let policy = response.header("content-security-policy").unwrap();
        assert!(policy.contains("default-src 'none'") && policy.contains("frame-ancestors 'none'"));
        assert!(!policy.contains("unsafe") && !policy.contains('*') && !policy.contains("http"));
        assert_eq!(response.header("x-content-type-options"), Some("nosniff"));
    }
}

#[test]
fn static_files_stay_in_their_folder() {
    let laptop = HostSet::new(1);
    let secret = laptop[0].write("site-secret/index.html", "secret");
    let site = laptop[0].write("site/index.html", "home").parent().unwrap().to_owned();
    laptop[0].write("site/my app/é.js", "script");
    laptop[0].write("site/a/my docs/index.html", "docs");
    symlink(&secret, site.join("file")).unwrap();
    symlink(secret.parent().unwrap(), site.join("folder")).unwrap();
    symlink("index.html", site.join("inside")).unwrap();
    let server = ProxyProcess::start(program(&laptop), &["--static", "site"]);

    assert_eq!(server.get("/").body, "home");
    assert_eq!(server.get("/inside").body, "home");
    let script = server.get("/my%20app/%C3%A9.js").says("script");
    assert_eq!(script.header("content-type"), Some("text/javascript"));
    server.get("/fleet/").is(200).says("main.js");
    server.get("/fleet/main.js").is(200);
    for (path, target) in [("/fleet", "/fleet/"), ("/a/my%20docs?page=2", "./my%20docs/?page=2")] {
        assert_eq!(server.get(path).is(307).header("location"), Some(target));
    }
    assert_eq!(server.get("/a/my%20docs/").body, "docs");
    server.get("/api/nothing").is(404).says("no such route");
    server.request("GET", "/index.html", &[]).is(401);
    for path in [
        "/../site-secret/index.html",
        "/%2e%2e/site-secret/index.html",
        "/my%20app/..%2f..%2fsite-secret/",
        &format!("/{}", secret.display()),
        "/file",
        "/folder",
        "/folder/",
        "/folder/index.html",
        "/my%20app/",
        "/index.html%00",
    ] {
        server.get(path).is(404);
    }
}

#[test]
fn a_server_that_cannot_start_says_why() {
    let (server, laptop) = serve(&[]);
    let run =
        |args: &[&str]| FinishedCommand::of(program(&laptop).args(["proxy", "serve"]).args(args));
    run(&["--port", server.port()]).exits(2).warns("in use").warns("--port 0");
    run(&["--port", "0", "--static", "nowhere"]).exits(2).warns("cannot serve nowhere");
    run(&["--port", server.port(), "--dry-run"]).ok().prints("would be served");
}
