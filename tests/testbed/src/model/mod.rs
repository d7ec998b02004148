//! The scripted model: a Responses server for real Codex, and the record of what it was asked.

mod account;
mod refusal;
mod respond;
mod script;
mod tools;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::SocketAddr;

use axum::extract::{DefaultBodyLimit, Path, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::wait::{BackgroundServer, WAIT_LIMIT, block_on};

/// The crate's documentation describes the scripts that this model follows.
pub struct Model {
    pub address: SocketAddr,
    shared: SharedState,
    _service: BackgroundServer,
}

/// A prompt that the model received. Codex's retries and later requests in the same turn add no
/// entry.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Turn {
    pub host: String,
    pub prompt: String,
    pub thread_id: String,
    pub turn_id: String,
    pub model: String,
    pub effort: Option<String>,
    pub schema: Option<Value>,
    /// How many images came with the prompt.
    pub images: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Tokens {
    pub input: u64,
    pub cached: u64,
    pub output: u64,
    pub reasoning: u64,
    pub total: u64,
}

impl Tokens {
    /// Every response costs the same. A turn has one, and one more for each tool call.
    pub fn of_responses(n: u64) -> Self {
        Self { input: 100 * n, cached: 40 * n, output: 10 * n, reasoning: 4 * n, total: 110 * n }
    }
}

type SharedState = watch::Sender<ModelState>;

#[derive(Default)]
struct ModelState {
    turns: Vec<Turn>,
    seen: HashSet<(String, usize)>,
    requests: usize,
    /// Completed responses, by host and model.
    responses: BTreeMap<(String, String), u64>,
    waiting: HashMap<String, usize>,
    open: HashSet<String>,
    visits: HashMap<(String, String, usize), usize>,
    scripts: HashMap<String, String>,
    account: account::PlanAccount,
}

impl Model {
    /// On a free loopback port.
    pub fn start() -> Self {
        Self::listen(([127, 0, 0, 1], 0).into())
    }

    pub fn listen(address: SocketAddr) -> Self {
        let shared = SharedState::default();
        let router = Router::new()
            .route("/{host}/v1/responses", post(respond::respond))
            .route(
                "/turns",
                get(async |State::<SharedState>(shared)| Json(shared.borrow().turns.clone())),
            )
            .route("/tokens", get(tokens))
            .route("/gates/{name}", post(async |State(shared), Path(name)| release(&shared, name)))
            .route("/gates/{name}/{count}", get(waiting))
            .merge(account::routes())
            .layer(DefaultBodyLimit::disable())
            .with_state(shared.clone());
        let (address, _service) = BackgroundServer::start(address, async |listener| {
            use axum::serve::ListenerExt;
            let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
            axum::serve(listener, router).await.unwrap();
        });
        Self { address, shared, _service }
    }

    /// A `config.toml` with which Codex calls this model as `host`, and nothing else. Top-level
    /// keys can be put before it, and tables after. It names no model, so Codex picks its default.
    pub fn codex_config(&self, host: &str) -> String {
        let address = self.address;
        format!(
            r#"model_provider = "scripted"
suppress_unstable_features_warning = true
# The checkout, and with it this host's home, may be under /tmp.
sandbox_workspace_write.exclude_slash_tmp = true

[analytics]
enabled = false

[features]
plugins = false
shell_snapshot = false
default_mode_request_user_input = true

[model_providers.scripted]
name = "scripted"
base_url = "http://{address}/{host}/v1"
wire_api = "responses"
request_max_retries = 0
stream_max_retries = 0
"#
        )
    }

    /// Plays `script` for this exact prompt, so that the prompt can be plain words.
    pub fn script(&self, prompt: &str, script: &str) {
        self.shared.send_modify(|state| drop(state.scripts.insert(prompt.into(), script.into())));
    }

    /// In order of arrival.
    pub fn turns(&self) -> Vec<Turn> {
        self.shared.borrow().turns.clone()
    }

    /// The prompts that came from one host, in order.
    pub fn prompts(&self, host: &str) -> Vec<String> {
        self.turns().into_iter().filter(|turn| turn.host == host).map(|turn| turn.prompt).collect()
    }

    /// How many times this exact prompt arrived, from all hosts.
    pub fn count(&self, prompt: &str) -> usize {
        self.shared.borrow().turns.iter().filter(|turn| turn.prompt == prompt).count()
    }

    /// Totals by host and model.
    pub fn tokens(&self) -> BTreeMap<(String, String), Tokens> {
        let state = self.shared.borrow();
        state.responses.iter().map(|(key, n)| (key.clone(), Tokens::of_responses(*n))).collect()
    }

    /// Waits until at least `count` prompts have arrived.
    #[track_caller]
    pub fn wait_for_turns(&self, count: usize) {
        self.wait(&format!("{count} turns"), move |state| state.turns.len() >= count);
    }

    /// Waits until at least `count` requests are held at a gate.
    #[track_caller]
    pub fn wait_at(&self, gate: &str, count: usize) {
        let name = gate.to_owned();
        self.wait(&format!("{count} at gate {gate}"), move |state| state.at(&name) >= count);
    }

    /// Waits until no request is held at a gate: it was opened, or they were interrupted.
    #[track_caller]
    pub fn wait_until_empty(&self, gate: &str) {
        let name = gate.to_owned();
        self.wait(&format!("gate {gate} to empty"), move |state| state.at(&name) == 0);
    }

    /// How many requests are held at a gate now.
    pub fn waiting(&self, gate: &str) -> usize {
        self.shared.borrow().at(gate)
    }

    /// Opens a gate permanently.
    pub fn release(&self, gate: &str) {
        release(&self.shared, gate.into());
    }

    #[track_caller]
    fn wait(&self, what: &str, holds: impl FnMut(&ModelState) -> bool + Send + 'static) {
        let mut changes = self.shared.subscribe();
        let held = block_on(async move {
            tokio::time::timeout(WAIT_LIMIT, changes.wait_for(holds)).await.is_ok()
        });
        assert!(held, "gave up waiting for {what}; the model has had {:#?}", self.turns());
    }
}

impl ModelState {
    fn at(&self, gate: &str) -> usize {
        self.waiting.get(gate).copied().unwrap_or(0)
    }
}

/// Counts as waiting until the gate opens or the future is dropped.
async fn hold(shared: &SharedState, gate: String) {
    struct GateWaiter<'a>(&'a SharedState, &'a str);
    impl Drop for GateWaiter<'_> {
        fn drop(&mut self) {
            self.0.send_modify(|state| *state.waiting.get_mut(self.1).unwrap() -= 1);
        }
    }
    shared.send_modify(|state| *state.waiting.entry(gate.clone()).or_default() += 1);
    let _waiter = GateWaiter(shared, &gate);
    let _ = shared.subscribe().wait_for(|state| state.open.contains(&gate)).await;
}

fn release(shared: &SharedState, gate: String) {
    shared.send_if_modified(|state| state.open.insert(gate));
}

async fn waiting(
    State(shared): State<SharedState>,
    Path((gate, count)): Path<(String, usize)>,
) -> Json<usize> {
    Json(shared.subscribe().wait_for(|state| state.at(&gate) >= count).await.unwrap().at(&gate))
}

async fn tokens(State(shared): State<SharedState>) -> Json<Vec<Value>> {
    let row = |((host, model), n): (&(String, String), &u64)| json!({"host": host, "model": model, "tokens": Tokens::of_responses(*n)});
    Json(shared.borrow().responses.iter().map(row).collect())
}
