//! The dashboard, as a person uses it.

use serde_json::json;
use testbed::{Browser, InstalledToybox, Relay, Signal, TestFleet, eventually};

use super::{NO_ERRORS, ProxyProcess, SEND, card};

#[test]
fn a_job_goes_from_prompt_to_diff_by_keyboard() {
    let fleet = TestFleet::start(4, InstalledToybox::None);
    fleet.host("host1").install(InstalledToybox::Builtin);
    fleet.configure("[defaults]\nsandbox = 'workspace-write'\n[hosts.host4]\ncwd = '~/gone'");
    fleet.model.script(
        "Fix it",
        "say: {host} is looking\ngate: look\nescalate: touch ~/allowed\nwrite: notes.txt fixed\nsay: {host} has finished",
    );
    let server = ProxyProcess::start(fleet.command(), &[]);
    let page = server.browser();
    assert_eq!(page.eval("location.search"), "");
    page.sees("#view", "No jobs yet");
    page.press("1");
    page.sees(".chips", "Ready 3");
    page.sees("tr[data-host=host1]", "builtin");
    page.sees("tr[data-host=host4] .findings", "gone");

    let tab = Browser::TAB;
    let down = Browser::DOWN;
    page.press(format_args!("/{tab}{down} {down} nFix it{SEND}"));
    for host in ["host1", "host2"] {
        page.sees(&card(host), &format!("{host} is looking"));
    }
    assert_eq!(page.count(".card[data-status=running]"), 2);
    page.sees(".note", "no runners");

    fleet.model.release("look");
    page.sees(".ask", "Approve on 2");
    page.sees(".ask", "touch ~/allowed");
    page.until("document.title.startsWith('(2)') && !document.querySelector('[aria-disabled]')");
    page.press(format_args!("a{tab}\n"));
    page.sees(".chips", "Done 2");
    page.sees(&card("host2"), "host2 has finished");
    assert_eq!(page.text(&card("host2")).matches("has finished").count(), 1);
    assert!(page.text(&card("host1")).contains("edit\nnotes.txt"), "paths are relative");
    let allowed = fleet.hosts.iter().map(|host| host.home.join("allowed").exists());
    assert_eq!(allowed.collect::<Vec<_>>(), [true, true, false, false]);

    page.press("d");
    page.sees(".diff h2", "host1, host2");
    page.sees(".diff .plus", "+fixed");
    assert!(!fleet.hosts[0].workspace().join("notes.txt").exists(), "it is in a worktree");

    page.press("d");
    let filter = "document.querySelector('[type=search]')";
    page.until(&format!("{filter}.checkVisibility()"));
    page.sees(".composer", "Reply to 2");
    page.press(format_args!("/host2{}", Browser::ESCAPE));
    assert_eq!(page.eval(&format!("{filter}.value")), "host2", "leaving a filter keeps it");
    page.sees(".composer", "Reply to 1");
    page.press(format_args!("rAnd now?{SEND}"));
    page.sees(&card("host2"), "echo: And now?");
    assert_eq!(fleet.model.prompts("host1"), ["Fix it"]);

    page.press(format_args!("{}3", Browser::ESCAPE));
    let spent = fleet.run(["-H", "host1,host2", "usage", "--json"]).results();
    let total: u64 =
        spent.iter().map(|entry| entry["result"]["usage"]["totalTokens"].as_u64().unwrap()).sum();
    page.sees(".totals", "Total");
    assert_eq!(page.eval("+document.querySelector('.totals dd').title.replaceAll(',', '')"), total);
    page.until("document.querySelector('.day:last-child .series-output').offsetHeight > 0");

    let is_dark = "+getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0] < 64";
    assert_eq!(page.eval(is_dark), false);
    let dark = json!({"features": [{"name": "prefers-color-scheme", "value": "dark"}]});
    page.devtools("Emulation.setEmulatedMedia", dark);
    assert_eq!(page.eval(is_dark), true);
    page.press("tt");
    page.reload();
    assert_eq!(page.eval(is_dark), false);
    assert_eq!(page.errors(), NO_ERRORS);
}

#[test]
fn a_job_keeps_streaming_after_a_reload_a_lost_link_and_a_server_restart() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let mut server = ProxyProcess::start(fleet.command(), &[]);
    let link = Relay::start(server.origin["http://".len()..].parse().unwrap());
    let page = Browser::start();
    page.open(&format!("http://{}/?token={}", link.address, server.token));
    page.sees("#jobs", "None yet");

    let prompt = "say: one\ngate: a\nsay: two\ngate: b\nsay: three\ngate: c";
    fleet.run(["turn", "run", prompt]).ok();
    page.click("#jobs a");
    let shows = |text: &str| {
        page.until(&format!(
            "document.querySelector('.log')?.innerText.split(/\\s+/).join(' ').trim() === {text:?}"
        ))
    };
    shows("one");
    page.press("rA draft");
    page.reload();
    shows("one");
    assert_eq!(page.eval("document.querySelector('textarea').value"), "A draft");

    link.cut();
    page.sees("#link", "Offline");
    fleet.model.release("a");
    link.restore();
    shows("one two");

    server.process.signal(Signal::TERM);
    server.process.finish().ok();
    page.sees("#offline", "does not answer");
    fleet.model.release("b");
    let server = ProxyProcess::start(fleet.command(), &["--port", server.port()]);
    page.sees("#offline", "new token");
    page.eval(&format!("fetch('/?token={}')", server.token));
    shows("one two three");
    page.sees("#link", "Live");

    page.click("button.danger");
    page.click("dialog button.danger");
    page.sees(&card("host1"), "Canceled");
    page.sees("#jobs", "Canceled");
    fleet.model.wait_until_empty("c");

    page.eval("location.hash = '#/jobs/nothing'");
    page.sees("#view", "no job \"nothing\"");
}

#[test]
fn a_reload_does_not_resend_a_prompt_and_a_reply_goes_to_the_job_shown() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let server = ProxyProcess::start(fleet.command(), &[]);
    let page = server.browser();
    page.press("n");
    page.sees(".composer", "Start 1 task");
    // Let the request reach the server, but never give the page its response.
    page.eval("void (fetch = (real => (...all) => new Promise(() => real(...all)))(fetch))");
    page.press(format_args!("First{SEND}"));
    page.sees("#jobs", "Done");
    page.reload();
    page.sees(".composer", "Start 1 task");
    page.press(SEND);
    page.sees(&card("host1"), "echo: First");
    assert_eq!(fleet.model.count("First"), 1);

    page.open(&format!("{}/#/tokens", server.origin));
    page.sees("h1", "Tokens");
    page.eval("location.hash = '#/jobs/last'");
    page.sees(".composer", "Reply to 1");
    fleet.run(["turn", "run", "Second", "--wait"]).ok();
    page.press(format_args!("rMore{SEND}"));
    page.sees(&card("host1"), "echo: More");

    // A reply whose response is lost does not become steering of its own turn.
    fleet.model.script("Slow", "gate: slow\nsay: Finished");
    page.sees(".composer", "Reply to 1");
    page.eval("void (fetch = (real => (...all) => new Promise(() => real(...all)))(fetch))");
    page.press(format_args!("{}rSlow{SEND}", Browser::ESCAPE));
    fleet.model.wait_at("slow", 1);
    page.reload();
    page.sees(".composer", "Steer 1");
    page.press(format_args!("r{SEND}"));
    page.until("!document.querySelector('textarea').value");
    assert_eq!(
        page.eval("performance.getEntries().some(({name}) => name.endsWith('/steer'))"),
        false
    );
    fleet.model.release("slow");
    page.sees(&card("host1"), "Finished");
    assert_eq!(fleet.model.count("Slow"), 1);
}

#[test]
fn markup_from_hosts_is_shown_as_text() {
    let markup = "<img src=x onerror=alert(1)><script>alert(2)</script>";
    let fleet = TestFleet::start(1, InstalledToybox::None);
    fleet.configure("[defaults]\nsandbox = 'workspace-write'");
    let server = ProxyProcess::start(fleet.command(), &[]);
    let page = server.browser();
    let prompt = format!(
        "{markup}\nwrite: <i>.txt {markup}\nescalate: touch ~/\u{202e}txt.sh # {markup}\nask: {markup}?\noutput:"
    );
    let job = server.post("/api/jobs", json!({"prompt": prompt, "hosts": ["all"]})).is(200).json();
    page.click("#jobs a");
    page.sees("h1", markup);
    page.sees(".ask", &format!("touch ~/\\u{{202e}}txt.sh # {markup}"));
    page.click(".ask button:not(.primary)");

    page.sees(".ask", &format!("{markup}?"));
    page.click(".ask input");
    page.press("<u>yes</u>\n");
    page.sees(".answer", "<u>yes</u>");
    server.task(job["job"].as_str().unwrap(), |task| task["status"] == "ok");
    assert_eq!(fleet.hosts[0].sh("ls | grep -c txt.sh || true"), "0");

    page.click(".tabs a[href$=changes]");
    page.sees(".diff summary", "<i>.txt");
    page.sees(".diff .plus", markup);
    assert_eq!(page.count("body :is(img:not(.brand img), script, i, u)"), 0);
    assert_eq!(page.errors(), NO_ERRORS);
    let forced =
        "{ try { document.body.innerHTML = '<i>'; } catch (error) { return error.name; } }";
    assert_eq!(page.eval(&format!("(() => {forced})()")), "TypeError");
}

#[test]
fn looking_at_deferred_results_moves_no_cursor() {
    let fleet = TestFleet::start(2, InstalledToybox::Builtin);
    let server = ProxyProcess::start(fleet.command(), &[]);
    let page = server.browser();
    page.press("2");
    page.sees("#view", "Nothing is deferred");

    fleet
        .model
        .script("Nightly", "@host2 fail: 429\nalert: The disk is full\nsay: all is well on {host}");
    fleet.run(["deferred", "create", "Nightly"]).ok();
    eventually("both have run", || {
        let list = server.get("/api/deferred").is(200).body;
        list.contains(r#""status":"completed""#) && list.contains(r#""status":"failed""#)
    });
    page.click("section > header button");
    page.click("summary:has(.completed)");
    page.sees(".outcome", "all is well on host1");
    page.sees(".outcome", "Codex alerts you: The disk is full");
    page.click("summary:has(.failed)");
    page.sees(".outcome .problem", "429");
    assert_eq!(page.errors(), NO_ERRORS);

    for result in fleet.run(["deferred", "collect", "--json"]).ok().results() {
        assert_eq!(result["result"]["intents"].as_array().unwrap().len(), 1, "{result}");
    }
}
