//! A job in the browser, from its form to its pull request.

use serde_json::json;
use testbed::{Browser, GitHub, InstalledToybox, TestFleet};

use super::{NO_ERRORS, ProxyProcess, SEND, card};

fn fill_in(page: &Browser, field: &str, text: &str) {
    page.click(&format!("[name={field}]"));
    page.press(text);
}

#[test]
fn of_two_equal_patches_only_the_verified_one_becomes_a_pull_request() {
    let fleet = TestFleet::start(2, InstalledToybox::Builtin);
    let github = GitHub::start(&fleet);
    github.import("acme/api", &fleet.hosts[0].workspace());
    fleet.controller.sh("git clone -q git@github.com:acme/api.git api");
    fleet.host("host2").write("passes", "");
    fleet.model.script("Fix the limit", "write: limit.txt 30\nsay: It is 30 on {host}.");
    let server = ProxyProcess::start(fleet.command(), &[]);
    let page = server.browser();

    page.press("nFix the limit");
    fill_in(&page, "hosts", "host9");
    page.sees(".summary .problem", "host9");
    page.click(".chips .chip");
    page.click("[value=from]");
    fill_in(&page, "from", "api");
    page.sees(".summary", "Codex can only read this code");
    fleet.configure("[defaults]\nsandbox = 'workspace-write'");
    fill_in(&page, "verify", "test -e ~/passes || { echo 'say: No idea.'; exit 3; }");
    fill_in(&page, "repair", "1");
    fill_in(&page, "model", "gpt-5.5");
    page.until("!document.querySelector('.summary .note')");
    page.sees(".composer", "Start 2 tasks");
    page.press(SEND);

    page.sees(&card("host2"), "Verified");
    page.sees(&card("host1"), "Failed verification");
    page.sees(&card("host1"), "round 2: repair");
    assert_eq!(server.task("last", |_| true)["result"]["model"], "gpt-5.5");
    page.click(&format!("{} footer button", card("host1")));
    page.sees("dialog", "exit 3");
    page.sees("dialog", "It is 30 on host1.");
    page.press(Browser::ESCAPE);
    page.until("!document.querySelector('.modal')");

    page.press("d");
    page.sees(".diff[data-status=unverified]", "exited with status 3");
    let headings = "[...document.querySelectorAll('.diff .heading')].map(node => node.textContent)";
    assert_eq!(page.eval(headings), json!(["host2✓ Verified", "host1✕ Failed verification"]));
    page.press("v");
    page.sees(".compare summary", "the same in each");
    assert_eq!(page.count(".heads header"), 2);

    page.press("c");
    page.sees("dialog", "Commit 1 task");
    page.press("\n");
    page.sees("dialog", "host2 committed to fix-limit");
    page.click("dialog .actions button");
    page.sees(".job > header", "Push 1");
    page.press("p");
    page.sees("dialog", "would push fix-limit to git@github.com:acme/api.git");
    assert_eq!(github.git("acme/api", "branch --list fix-limit"), "");
    page.click("dialog .primary");
    page.sees("dialog a", "acme/api/pull/1");
    assert_eq!(github.git("acme/api", "show fix-limit:limit.txt"), "30");
    page.click("dialog .actions button");
    github.set(1, "state", "MERGED");
    page.click(".tabs a[href$=pulls]");
    page.sees(".pull", "Merged");
    assert_eq!(github.pull_requests().len(), 1);

    let commit = json!({"branch": "unverified", "message": "No", "positions": [0]});
    server.post("/api/jobs/last/commit", commit).is(200).says("not committed");
    assert_eq!(page.errors(), NO_ERRORS);
}
