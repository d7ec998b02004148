//! Five hundred hosts that all talk at once. With `--nocapture` it prints what that costs the page.

use std::time::Instant;

use serde_json::json;
use testbed::{Browser, Hosts, codex_fleet};

use super::Server;

const HOSTS: usize = 500;

#[test]
fn five_hundred_hosts_stream_side_by_side() {
    let machines = Hosts::new(2);
    let [laptop, host] = &machines[..] else { unreachable!() };
    host.write("talker.sh", include_str!("talker.sh"));
    host.script("bin/codex", "exec bash ~/talker.sh");
    let connect = json!(host.connect());
    let inventory = format!("[hosts.'box[001-{HOSTS}]']\nconnect = {connect}\ntoybox = 'none'");
    let mut program = laptop.command(codex_fleet());
    program.arg("-i").arg(laptop.write("fleet.toml", inventory));
    program.args(["--connect-timeout", "2m"]);
    let server = Server::start(program, &[]);

    let page = Browser::start();
    let start = json!({"prompt": "Talk", "hosts": ["all"], "worktree": false});
    let job = server.post("/api/jobs", start).is(200).json()["job"].take();
    page.open(&format!("{}#/jobs/{}", server.url(), job.as_str().unwrap()));
    page.sees(".chips", &format!("Running {HOSTS}"));
    page.sees(".card", "sentence 2.");
    assert_eq!(page.count(".card"), HOSTS);
    assert!(page.count(".card .message") < HOSTS / 10, "only cards near the screen are drawn");

    let each_frame = |work: &str| {
        format!(
            "new Promise(done => {{ let n = 0; (function next() {{ {work}; ++n < 300 ? requestAnimationFrame(next) : done(); }})(); }})"
        )
    };
    page.devtools("Performance.enable", json!({"timeDomain": "threadTicks"}));
    measure(&page, "streaming", &each_frame(""));
    measure(&page, "scrolling", &each_frame("document.querySelector('.answers').scrollBy(0, 40)"));

    page.eval("document.querySelector('.card:last-child').scrollIntoView()");
    page.sees(".card:last-child", "These are words of sentence 1. These are words of sentence 2.");
    host.write("enough", "");
    page.sees(".chips", &format!("Done {HOSTS}"));
    page.sees(".card:last-child", "That is all.");
    assert_eq!(page.errors(), [""; 0]);
}

/// The CPU time of the page's main thread, which other work on the machine does not add to.
fn measure(page: &Browser, what: &str, three_hundred_frames: &str) {
    let busy = || {
        let reply = page.devtools("Performance.getMetrics", json!({}));
        let metrics = reply["metrics"].as_array().unwrap();
        metrics.iter().find(|it| it["name"] == "TaskDuration").unwrap()["value"].as_f64().unwrap()
    };
    let (before, began) = (busy(), Instant::now());
    page.eval(three_hundred_frames);
    let (spent, rate) = (busy() - before, 300.0 / began.elapsed().as_secs_f64());
    println!("{what}: {:.1} ms of CPU a frame, {rate:.0} frames a second", spent * 1000.0 / 300.0);
}
