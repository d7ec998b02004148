//! The deferred queue of one host, with the same answers from the built-in toybox and from codex-toys.

mod collect;
mod create;
mod list;
mod prune;
mod run_due;
mod verdict;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub use self::collect::{Receipt, Taken};
pub use self::create::{Created, Draft, is_ours};
pub use self::prune::Pruning;
pub use self::run_due::Running;
use crate::protocol::deferred::{Intent, Mode, Run, State, file_name};
use crate::protocol::{Code, Fault, Hint, Outcome, STATE_PATH, ToyboxKind, hint};
use crate::session::{Folder, Script, Session, Site, minify};
use crate::text::{count, quote, quote_all};
use crate::turn::delegated::STATE_FUNCTIONS;

fn install_hint() -> Hint {
    hint![Install, " gives these hosts the built-in toybox"]
}

#[derive(Clone)]
pub struct Queue {
    site: Site,
    session: Session,
    mode: Mode,
}

/// What a visit learns from the queue's own folder. Both are `None` while there is no queue.
#[derive(Debug, Default)]
pub struct Identity {
    pub id: Option<String>,
    /// The ticket of the host through which this command first came to the queue.
    pub first: Option<String>,
}

/// Whether a visit makes the queue's folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Missing {
    Keep,
    Make,
}

impl Queue {
    /// It has a session of its own, which lasts as long as any clone of it.
    pub async fn open(site: Site, mode: Mode) -> Result<Self, Fault> {
        let session = site.open(&Folder::Workspace).await?;
        session.require("deferred.list")?;
        Ok(Self { site, session, mode })
    }

    pub fn is_builtin(&self) -> bool {
        self.session.kind() == ToyboxKind::Builtin
    }

    /// Leaves a host's `ticket` in the queue's folder under the command's `token`, unless another is there.
    /// Only that tells a shared workspace from a copy of one, such as a cloned disk has.
    pub async fn identify(
        &self,
        missing: Missing,
        token: Option<&str>,
        ticket: &str,
    ) -> Result<Identity, Fault> {
        let missing = if missing == Missing::Make { "make" } else { "keep" };
        let call = ["op_visit", missing, &token_for("queue"), token.unwrap_or_default(), ticket];
        let output = self.site.run(self.script(&call)).await?;
        let text = output.text();
        let mut lines = text.lines().map(|line| line.strip_prefix('=').map(str::to_owned));
        Ok(Identity { id: lines.next().flatten(), first: lines.next().flatten() })
    }

    pub async fn read(&self, id: &str, include_output: bool) -> Result<Run, Fault> {
        let mut run = self.read_stored(id, include_output).await?;
        self.judge(&mut run, Vec::new()).await?;
        Ok(explained(run))
    }

    async fn read_stored(&self, id: &str, include_output: bool) -> Result<Run, Fault> {
        self.call("read", json!({"id": id, "includeOutput": include_output})).await
    }

    /// One that is canceled already is no failure, so the command can be repeated.
    pub async fn cancel(&self, id: &str) -> Result<Intent, Fault> {
        #[derive(serde::Deserialize)]
        struct Reply {
            intent: Intent,
        }
        match self.call::<Reply>("cancel", json!({"id": id})).await {
            Ok(reply) => Ok(reply.intent),
            Err(fault) if !matches!(fault.code, Code::BadRequest | Code::CallFailed) => Err(fault),
            Err(fault) => match self.read(id, false).await?.intent {
                intent if intent.status == State::Canceled => Ok(intent),
                _ => Err(fault),
            },
        }
    }

    /// Cancels every intent that codex-fleet created and that can still be stopped, and says how many.
    pub async fn cancel_ours(&self) -> Result<usize, Fault> {
        let mut intents = self.list(None).await?.intents;
        intents.retain(|intent| is_ours(intent) && !intent.status.is_final());
        // The pending go first, or they would start in the slots of those that stop.
        intents.sort_by_key(|intent| intent.status == State::Running);
        let (mut canceled, mut trouble) = (0, None);
        for intent in intents {
            match self.cancel(&intent.id).await {
                Ok(_) => canceled += 1,
                Err(_) if self.read(&intent.id, false).await?.intent.status.is_final() => {}
                Err(fault) => trouble = trouble.or(Some(fault)),
            }
        }
        trouble.map_or(Ok(canceled), Err)
    }

    /// The files of a run that could not be read. codex-toys passes over an attempt's in silence.
    pub fn damage(&self, run: &Run) -> Vec<Fault> {
        let is_lost = |id: &&String| !run.attempts.iter().any(|attempt| attempt["id"] == **id);
        let attempts =
            run.intent.attempt_ids.iter().filter(is_lost).map(|id| {
                self.damaged("attempts", &file_name(id), "the file is missing or damaged")
            });
        let outputs = run.outputs.iter().flatten().filter_map(|it| it["error"].as_str());
        attempts.chain(outputs.map(|error| Fault::new(Code::Storage, error))).collect()
    }

    async fn call<T: DeserializeOwned>(&self, verb: &str, mut params: Value) -> Result<T, Fault> {
        params["mode"] = json!(self.mode);
        params.as_object_mut().expect("params are an object").retain(|_, it| !it.is_null());
        self.session.call(&format!("deferred.{verb}"), params).await.map_err(|fault| {
            let says =
                |words: &str| fault.code == Code::CallFailed && fault.message.starts_with(words);
            if says("Unknown deferred run") || says("Unknown dispatch run") {
                Fault { code: Code::NotFound, ..fault }
            } else if says("EEXIST") {
                Fault { code: Code::RequestConflict, ..fault }
            } else {
                fault
            }
        })
    }

    /// Whether the toybox has the names that came with codex-toys 0.140.
    fn is_renamed(&self) -> bool {
        self.session.methods().iter().any(|method| method == "dispatch.list")
    }

    /// From `.codex`.
    fn folder(&self) -> String {
        match self.is_renamed() {
            true => format!("workbench/{}/dispatch", self.mode),
            false => format!("workspace/{}/deferred", self.mode),
        }
    }

    fn damaged(&self, shelf: &str, name: &str, cause: &str) -> Fault {
        let path =
            format!("{}/.codex/{}/{shelf}/{name}.json", self.session.facts().cwd, self.folder());
        Fault::storage(path.as_ref(), cause)
    }

    /// Replaces files of codex-toys in one of the queue's folders. Each line is a name and its JSON.
    async fn replace_records(&self, folder: &str, lines: String) -> Result<(), Fault> {
        let script = self.script(&["op_replace", folder]).input(lines.into());
        let failure = format!("cannot write the queue's {folder}");
        self.site.run(script).await?.checked(Code::Storage, &failure).map(drop)
    }

    fn script(&self, call: &[&str]) -> Script {
        Script::raw_shell(self.script_text(call))
    }

    fn script_text(&self, call: &[&str]) -> String {
        let (folder, functions) =
            (self.folder(), minify(STATE_FUNCTIONS) + &minify(include_str!("queue.sh")));
        format!("queue={} state=$HOME/{STATE_PATH}\n{functions}{}", quote(&folder), quote_all(call))
    }
}

/// `reply` as a host's result. The host has failed if there is any `trouble`.
pub fn outcome<T>(trouble: Vec<Fault>, reply: T) -> Outcome<T> {
    let others = trouble.len().saturating_sub(1);
    let Some(mut fault) = trouble.into_iter().next() else { return Outcome::ok(reply) };
    if others > 0 {
        fault.message += &format!("\nand {}; --json lists all", count(others, "other"));
    }
    Outcome::failed(fault, reply)
}

/// A name that nothing else has.
pub fn token_for(purpose: &str) -> String {
    format!("{purpose}-{:016x}", fastrand::u64(..))
}

/// Adds the cause and the cure of a failure that we know.
pub fn explained(mut run: Run) -> Run {
    let error = run.intent.error.as_deref().unwrap_or_default();
    let is_race = (error.contains("rollout") && error.contains("is empty"))
        || ["thread/read did not return turn", "list_turns is not supported", "not materialized"]
            .iter()
            .any(|sign| error.contains(sign));
    let turn = run.output().map_or(&Value::Null, |output| &output["turn"]);
    run.hint = if is_race {
        Some(hint![
            "codex-toys read the turn before Codex had written it, and gave up. The model may have \
             had the prompt, so it is not sent again. ",
            install_hint(),
            ", which has no such race"
        ])
    } else if turn["status"] == "interrupted" {
        Some(hint![
            "codex-toys read the turn as interrupted and still marked it completed, so the answer \
             may be missing. ",
            install_hint()
        ])
    } else {
        run.outcome().and_then(|outcome| outcome.error?.hint)
    };
    run
}
