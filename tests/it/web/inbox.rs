//! The dashboard with jobs that the command line has started: the inbox, the fleet, and older jobs.

use serde_json::json;
use testbed::{Browser, FinishedCommand, InstalledToybox, TestFleet, eventually};

use super::{NO_ERRORS, ProxyProcess, SEND, card};

/// Makes the page believe that it is in the background and may notify, and keeps what it tells.
const RECORD_NOTIFICATIONS: &str = "void (document.hasFocus = () => false, window.told = [],
    window.Notification = class extends EventTarget {
        static permission = 'granted';
        constructor(title, { body }) { super(); told.push(`${title}: ${body}`); }
    })";

#[test]
fn the_inbox_gathers_what_needs_a_person_across_jobs() {
    let fleet = TestFleet::start(2, InstalledToybox::Builtin);
    fleet.model.log_in(fleet.host("host2"), 86_400);
    fleet.model.set_limit(63, 2_000_000_000);
    let server = ProxyProcess::start(fleet.command(), &[]);
    let page = server.browser();
    page.sees("#view", "No jobs yet");
    page.eval(RECORD_NOTIFICATIONS);
    let start = |title: &str, more: &[&str]| {
        let command = ["-H", "host1", "turn", "run", "--title", title];
        fleet.run(command.iter().chain(more)).ok();
    };

    start("Check", &["say: Checked.", "--verify", "test -e ~/passes"]);
    page.sees(".row", "Failed verification");
    start("Deploy", &["question: Which region?\ngate: asked\nescalate: touch ~/deployed"]);
    page.sees(".question", "Which region?");
    fleet.model.release("asked");
    page.sees(".ask", "touch ~/deployed");
    page.until("document.title === '(2) codex-fleet' && told.length === 3");
    let told = page.eval("told.map(text => text.split(':', 2).join(':'))");
    assert_eq!(
        told,
        json!(["Check: host1 failed", "Deploy: host1 asks", "Deploy: host1 waits for you"])
    );

    page.press("1");
    page.sees("tr[data-host=host1] .work", "Deploy");
    page.sees("tr[data-host=host2] .work", "Idle");
    page.sees(".account", "test@example.com");
    page.sees(".account", "37% left of 5 hours");
    page.sees("tr[data-host=host2]", "37%");

    page.press("i");
    page.click(".ask:not(.question) .primary");
    eventually("it has been approved", || fleet.hosts[0].home.join("deployed").exists());
    page.until(
        "!document.querySelector('.ask:not(.question), .status.running, .status.needs_input')",
    );
    page.click(".question input");
    page.press("Europe\n");
    page.sees(".row", "echo: Europe");
    page.click(".row:has(.ok) > button");
    page.until("!document.querySelector('.row .ok')");

    // A prompt that has been sent is sent again only by choice.
    fleet.hosts[0].write("passes", "");
    page.press(format_args!("{}\n", Browser::DOWN));
    page.sees(".job > header", "Retry 1");
    server.post("/api/jobs/last/retry", "").is(400).says("nothing was retried");
    page.click(".job > header .actions button");
    page.click("dialog .primary");
    assert_eq!(fleet.model.count("say: Checked."), 1);
    page.click("dialog input");
    page.click("dialog .primary");
    page.sees(&card("host1"), "Verified");
    page.until(
        "!document.querySelector('.modal') && !document.querySelector('#inbox-count').innerText",
    );

    page.press("sEUROPE");
    page.until("document.querySelectorAll('.search .row').length === 1");
    page.click(".row a");
    page.sees(".composer", "Reply to 1");
    fleet.model.script("Wait", "gate: steer\nrun: true");
    page.press(format_args!("rWait{SEND}"));
    fleet.model.wait_at("steer", 1);
    page.sees(".composer", "Steer 1");
    page.until("!document.querySelector('textarea').value");
    page.press(format_args!("say: Steered.{SEND}"));
    page.sees(".note", "Sent to host1");
    fleet.model.release("steer");
    page.sees(".answer", "Steered.");
    assert_eq!(page.errors(), NO_ERRORS);
}

#[test]
fn a_task_list_in_another_folder_is_shown_whole_and_not_continued() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    fleet.hosts[0].sh("mkdir other");
    let long = format!("Second {} the end", "word ".repeat(500));
    let tasks = fleet.controller.write("tasks.txt", format!("First\n{long}\n"));
    let tasks = tasks.to_str().unwrap();
    fleet.run(["--cwd", "~/other", "turn", "run", "--tasks", tasks, "--wait"]).ok();
    let server = ProxyProcess::start(fleet.command(), &[]);
    let page = server.browser();
    page.sees("#view", "Nothing needs you");

    page.press("j");
    page.sees(".note", "outside this server's workspace");
    page.sees(".card .said", "First");
    assert_eq!(page.count(".composer:not([hidden])"), 0);
    let commit = json!({"branch": "b", "message": "m"});
    for (route, body) in
        [("commit", commit), ("retry", json!({})), ("steer", json!({"prompt": "p"}))]
    {
        server.post(&format!("/api/jobs/last/{route}"), body).is(400).says("outside");
    }
    page.click(".about button");
    page.sees("dialog", &long);
    page.sees("dialog", "First");
    page.press(Browser::ESCAPE);
    page.until("!document.querySelector('.modal')");

    page.press("3");
    page.sees(".gaps", "220 tokens of 1 job");
    let other_laptop = fleet.another_controller();
    let add = ["schedule", "add", "leap", "Tidy up", "--cron", "0 2 29 2 *", "--now"];
    FinishedCommand::of(fleet.command_on(&other_laptop[0]).args(add)).ok();
    fleet.model.wait_for_turns(3);
    page.press("4");
    page.sees(".schedules summary", "Tidy up");
    page.sees(".schedules summary", "0 2 29 2 *");
    page.click(".schedules summary");
    page.click(".outcome .link");
    page.click(".search .row a");
    page.sees(&card("host1"), "echo: Tidy up");
    assert_eq!(page.errors(), NO_ERRORS);

    fleet.run(["--cwd", "~/other", "turn", "run", "question: Which one?"]).ok();
    page.open(&format!("{}/#/", server.origin));
    page.sees(".question", "Answer it with");
    assert_eq!(page.count(".question input"), 0);
}
