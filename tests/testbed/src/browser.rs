//! Headless Chromium, driven over WebDriver. It can reach 127.0.0.1 and nothing else.

use std::cell::RefCell;

use serde_json::{Value, json};

use crate::host::HostSet;
use crate::run::RunningCommand;
use crate::{http, paths, wait};

/// Chromium drops its requests, on loopback too, whenever a container adds a network interface.
const NETWORK_CHANGED: &str = "ERR_NETWORK_CHANGED";

/// Every method that takes a CSS selector, except `count`, waits until an element matches it.
pub struct Browser {
    session: String,
    errors: RefCell<Vec<String>>,
    _driver: RunningCommand,
    _home: HostSet,
}

impl Browser {
    pub const TAB: char = '\u{e004}';
    pub const ENTER: char = '\u{e007}';
    /// Control stays pressed for the rest of the keys.
    pub const CONTROL: char = '\u{e009}';
    pub const ESCAPE: char = '\u{e00c}';
    pub const DOWN: char = '\u{e015}';

    pub fn start() -> Self {
        let home = HostSet::named(["browser".into()]);
        // The driver takes a port that is free for IPv6, and exits if that one is in use for IPv4.
        let start = r#"for try in 1 2 3 4 5; do "$0" --port=0 && break; done"#;
        let mut driver = RunningCommand::start(
            home[0].command("sh").args(["-c", start]).arg(paths::system("chromedriver")),
        );
        driver.expect("started successfully on port ");
        let url = format!("http://127.0.0.1:{}/session", driver.line().trim_end_matches('.'));
        let profile = format!("--user-data-dir={}", home[0].home.join("profile").display());
        let mut args = vec![
            "--headless",
            "--window-size=1440,900",
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--disable-component-update",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            &profile,
        ];
        // Chromium's own sandbox does not start for root, as whom containers run the tests.
        args.extend(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        let capabilities = json!({"capabilities": {"alwaysMatch": {
            "goog:chromeOptions": {"binary": paths::system("chromium"), "args": args},
            "timeouts": {"script": crate::WAIT_LIMIT.as_millis()},
            "goog:loggingPrefs": {"browser": "SEVERE"},
        }}});
        let reply = http::http("POST", &url, &[], &capabilities.to_string()).is(200).json();
        let session = format!("{url}/{}", reply["value"]["sessionId"].as_str().unwrap());
        Self { session, errors: RefCell::default(), _driver: driver, _home: home }
    }

    #[track_caller]
    pub fn open(&self, url: &str) {
        self.post("url", json!({"url": url}));
        self.finish_loading();
    }

    #[track_caller]
    pub fn reload(&self) {
        self.post("refresh", json!({}));
        self.finish_loading();
    }

    /// The value of a JavaScript expression, awaited.
    #[track_caller]
    pub fn eval(&self, expression: &str) -> Value {
        self.post("execute/sync", json!({"script": format!("return {expression}"), "args": []}))
    }

    /// Waits until an expression is truthy.
    #[track_caller]
    pub fn until(&self, expression: &str) {
        if !wait::poll(|| self.eval(&format!("Boolean({expression})")) == true) {
            let page = self.eval("document.body.innerText");
            panic!("gave up waiting for {expression}\n{page:.4000}\n{:?}", self.errors());
        }
    }

    /// Waits until an element that matches shows `text`.
    #[track_caller]
    pub fn sees(&self, selector: &str, text: &str) {
        self.until(&format!(
            "{}.some(node => node.innerText.includes({}))",
            matching_elements(selector),
            json!(text)
        ));
    }

    /// What the first match shows.
    #[track_caller]
    pub fn text(&self, selector: &str) -> String {
        self.until(&format!("{}.length", matching_elements(selector)));
        self.eval(&format!("{}[0].innerText", matching_elements(selector)))
            .as_str()
            .unwrap()
            .to_owned()
    }

    /// How many elements match at this moment.
    #[track_caller]
    pub fn count(&self, selector: &str) -> usize {
        self.eval(&format!("{}.length", matching_elements(selector))).as_u64().unwrap() as usize
    }

    /// Clicks the first match that is shown and enabled, as a mouse would.
    #[track_caller]
    pub fn click(&self, selector: &str) {
        let ready = "node => node.checkVisibility() && !node.matches(':disabled, [aria-disabled]')";
        let find = format!("{}.find({ready})", matching_elements(selector));
        self.until(&find);
        let element = self.eval(&find);
        let id = element.as_object().and_then(|fields| fields.values().next()?.as_str()).unwrap();
        self.post(&format!("element/{id}/click"), json!({}));
    }

    /// Types into whatever has the focus.
    #[track_caller]
    pub fn press(&self, keys: impl std::fmt::Display) {
        let mut actions = Vec::new();
        for key in keys.to_string().chars() {
            let key = if key == '\n' { Self::ENTER } else { key };
            actions.push(json!({"type": "keyDown", "value": key}));
            actions.extend((key != Self::CONTROL).then(|| json!({"type": "keyUp", "value": key})));
        }
        actions.push(json!({"type": "keyUp", "value": Self::CONTROL}));
        self.post(
            "actions",
            json!({"actions": [{"type": "key", "id": "keys", "actions": actions}]}),
        );
    }

    /// Calls a method of the DevTools protocol.
    #[track_caller]
    pub fn devtools(&self, method: &str, params: Value) -> Value {
        self.post("goog/cdp/execute", json!({"cmd": method, "params": params}))
    }

    /// The exceptions, policy violations and failed requests since the last call.
    #[track_caller]
    pub fn errors(&self) -> Vec<String> {
        let mut errors = self.errors.take();
        errors.extend(self.take_log());
        errors.retain(|error| !error.contains(NETWORK_CHANGED));
        errors
    }

    fn finish_loading(&self) {
        let log = self.take_log();
        match log.iter().any(|error| error.contains(NETWORK_CHANGED)) {
            true => self.reload(),
            false => self.errors.borrow_mut().extend(log),
        }
    }

    #[track_caller]
    fn take_log(&self) -> Vec<String> {
        let log = self.post("se/log", json!({"type": "browser"}));
        log.as_array().unwrap().iter().map(|entry| entry["message"].to_string()).collect()
    }

    #[track_caller]
    fn post(&self, path: &str, body: Value) -> Value {
        let url = format!("{}/{path}", self.session);
        http::http("POST", &url, &[], &body.to_string()).is(200).json()["value"].take()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = http::send("DELETE", &self.session, &[], "");
    }
}

fn matching_elements(selector: &str) -> String {
    format!("[...document.querySelectorAll({})]", json!(selector))
}
