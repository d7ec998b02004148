//! The dashboard while many hosts stream at once. Setting `DASHBOARD_HOSTS` chooses their number,
//! and prints the page's CPU time.

use serde_json::json;
use testbed::{Browser, HostSet, codex_fleet};

use super::ProxyProcess;

#[test]
fn many_hosts_stream_side_by_side() {
    let asked = std::env::var("DASHBOARD_HOSTS").ok().map(|count| count.parse::<usize>().unwrap());
    let count = asked.unwrap_or(50);
    let machines = HostSet::new(2);
    let [laptop, host] = &machines[..] else { unreachable!() };
    host.write("talker.sh", include_str!("talker.sh"));
    host.script("bin/codex", "exec bash ~/talker.sh");
    let connect = json!(host.connect());
    let inventory = format!("[hosts.'box[001-{count:03}]']\nconnect = {connect}\ntoybox = 'none'");
    let mut program = laptop.command(codex_fleet());
    program.arg("-i").arg(laptop.write("fleet.toml", inventory));
    program.args(["--connect-timeout", "2m"]);
    let server = ProxyProcess::start(program, &[]);

    let page = Browser::start();
    let start = json!({"prompt": "Talk", "hosts": ["all"], "worktree": false});
    let job = server.post("/api/jobs", start).is(200).json()["job"].take();
    page.open(&format!("{}#/jobs/{}", server.url(), job.as_str().unwrap()));
    page.sees(".chips", "Running");
    page.sees(".chips", &format!("Running {count}"));
    page.sees(".card", "sentence 2.");
    assert_eq!(page.count(".card"), count);
    assert!(page.count(".card .message") < 30, "only cards near the screen are drawn");

    page.devtools("Performance.enable", json!({"timeDomain": "threadTicks"}));
    let measure = |what, each_frame| asked.map(|_| measure(&page, what, each_frame));
    let scroll = "document.querySelector('.scroll').scrollBy(0, 40)";
    measure("answers stream", "");
    measure("answers stream and scroll", scroll);

    page.eval("document.querySelector('.card:last-child').scrollIntoView()");
    page.sees(".card:last-child", "These are words of sentence 1. These are words of sentence 2.");
    host.write("enough", "");
    page.sees(".chips", &format!("Done {count}"));
    page.eval("document.querySelector('.card:last-child').scrollIntoView()");
    page.sees(".card:last-child", "That is all.");

    page.press("1");
    page.sees("#view", "box001");
    measure("preflights come in and scroll", scroll);
    page.until("!document.querySelector('.chip.running')");
    assert_eq!(page.count("tbody td[title*='ssh: ']"), count);
    assert_eq!(page.errors(), [""; 0]);
}

/// Prints the CPU time of the page's main thread, which other load on the machine does not inflate.
fn measure(page: &Browser, what: &str, each_frame: &str) {
    let busy = || {
        let reply = page.devtools("Performance.getMetrics", json!({}));
        let metrics = reply["metrics"].as_array().unwrap();
        metrics.iter().find(|metric| metric["name"] == "TaskDuration").unwrap()["value"]
            .as_f64()
            .unwrap()
    };
    let before = busy();
    let frames = page.eval(&format!(
        "(async () => {{
            let frames = 0;
            for (const end = Date.now() + 10000; Date.now() < end; frames++) {{
                {each_frame};
                await new Promise(requestAnimationFrame);
            }}
            return frames;
        }})()"
    ));
    let each = (busy() - before) * 1000.0 / frames.as_f64().unwrap();
    println!("{what}: {each:.1} ms of CPU a frame, {frames} frames in 10 s");
}
