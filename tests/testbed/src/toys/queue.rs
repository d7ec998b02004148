//! The double's `deferred.*` methods, called `dispatch.*` from 0.140. Intents run only on `runDue`.

use std::path::Path;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::serve::ToysDouble;
use super::store::{self, QueueStore};
use super::value::{
    Reply, hex, items, now, one_of, pick, required, stamp, text, update, without_nulls,
};
use super::{Dialect, scripts, turn};

/// How many intents are looked at, unless `list` is given a limit.
const SCAN_LIMIT: usize = 500;

const STATUSES: &str = "pending running completed failed canceled";

struct ToysQueue<'a> {
    dialect: Dialect,
    mode: &'a str,
    store: QueueStore,
}

pub(super) fn answer(toybox: &mut ToysDouble, verb: &str, params: &Value) -> Reply {
    let dialect = toybox.dialect;
    let mode = one_of(params, "mode", "auto local actions")?.filter(|mode| *mode != "auto");
    let mode = mode.unwrap_or("local");
    let store = QueueStore(dialect.state(&toybox.workspace, mode).join(dialect.name("deferred")));
    let queue = ToysQueue { dialect, mode, store };
    match verb {
        "create" => Ok(json!({"intent": queue.create(params)?})),
        "list" => {
            let status = one_of(params, "status", STATUSES)?;
            Ok(json!({"intents": queue.earliest(status, limit(params, SCAN_LIMIT)?)}))
        }
        "read" => {
            let intent = queue.intent(required(params, "id")?)?;
            let mut history = queue.history(&intent);
            if params["includeOutput"] != true {
                update(&mut history, json!({"outputs": null}));
            }
            Ok(history)
        }
        "cancel" => Ok(json!({"intent": queue.cancel(required(params, "id")?)?})),
        "collect" => queue.collect(text(params, "cursor").unwrap_or("default")),
        "runDue" => queue.run_due(toybox, limit(params, 100)?),
        "prune" => queue.prune(params),
        _ => Err(format!("the double does not serve {verb}")),
    }
}

impl ToysQueue<'_> {
    fn create(&self, params: &Value) -> Reply {
        self.store.make_folders()?;
        let now = now();
        let run_at = text(params, "runAt").unwrap_or(&now);
        if run_at.parse::<Timestamp>().is_err() && run_at.parse::<jiff::civil::Date>().is_err() {
            return Err(format!("runAt is not a date: {run_at}"));
        }
        let fresh = format!("{}-{}", self.dialect.name("deferred"), unique(&now));
        let id = text(params, "id").unwrap_or(&fresh);
        let intent = json!({
            "id": id,
            "status": "pending",
            "mode": self.mode,
            "runAt": run_at,
            "target": self.target(&params["target"])?,
            "createdAt": now,
            "updatedAt": now,
            "createdBy": text(params, "createdBy"),
            "reason": text(params, "reason"),
            "source": params["source"].as_object(),
            "attemptIds": [],
        });
        let intent = without_nulls(intent);
        store::create(&self.store.file("intents", id), &intent)?;
        Ok(intent)
    }

    fn cancel(&self, id: &str) -> Reply {
        let mut intent = self.intent(id)?;
        if intent["status"] != "pending" {
            return Err(self.dialect.name("Only pending deferred runs can be canceled: ") + id);
        }
        let now = now();
        update(&mut intent, json!({"status": "canceled", "updatedAt": now, "canceledAt": now}));
        self.save("intents", &intent)?;
        Ok(intent)
    }

    fn collect(&self, cursor: &str) -> Reply {
        self.store.make_folders()?;
        let allowed = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
        if !cursor.chars().all(allowed) || cursor.starts_with(['_', '.', '-']) {
            return Err(format!("not a name for a cursor: {cursor}"));
        }
        let file = self.store.file("collect-cursors", cursor);
        let previous = store::read(&file)?.unwrap_or_default();
        let place =
            |record: &Value, keys: [&str; 2]| keys.map(|key| text(record, key).map(String::from));
        let order = |intent: &Value| place(intent, ["updatedAt", "id"]);
        let passed = place(&previous, ["lastUpdatedAt", "lastIntentId"]);
        let mut fresh = self.earliest(None, SCAN_LIMIT);
        fresh.retain(|intent| is_finished(intent) && order(intent) > passed);
        fresh.sort_by_key(order);
        let ([time, id], now) = (fresh.last().map_or(passed, order), now());
        let state = without_nulls(
            json!({"cursor": cursor, "updatedAt": now, "lastUpdatedAt": time, "lastIntentId": id}),
        );
        store::replace(&file, &state)?;
        Ok(without_nulls(json!({
            "mode": self.mode,
            "cursor": cursor,
            "collectedAt": now,
            "previousCursor": previous,
            "cursorState": state,
            "intents": fresh.iter().map(|intent| self.history(intent)).collect::<Value>(),
        })))
    }

    /// The clock is read once, so in a long batch the later leases have ended before they begin.
    fn run_due(&self, toybox: &mut ToysDouble, limit: usize) -> Reply {
        self.store.make_folders()?;
        let start = Timestamp::now();
        let now = stamp(start);
        let expiry = stamp(start + turn::LIMIT);
        let mut due = self.earliest(None, SCAN_LIMIT);
        due.retain(|intent| is_due(intent, &now));
        let mut executions = Vec::new();
        for listed in due.iter().take(limit) {
            let id = required(listed, "id")?;
            let mut intent = self.intent(id)?;
            if !is_due(&intent, &now) {
                continue;
            }
            let Some(attempt) = self.claim(&mut intent, &now, &expiry)? else { continue };
            let outcome = self.execute(toybox, &intent);
            executions.push(self.finish(intent, attempt, outcome)?);
            store::remove(self.store.file("claims", id));
        }
        Ok(json!({"mode": self.mode, "executions": executions}))
    }

    /// Marks an intent as running and gives its new attempt, unless another holds a live claim.
    fn claim(&self, intent: &mut Value, now: &str, expiry: &str) -> Reply<Option<Value>> {
        let id = required(intent, "id")?.to_owned();
        let attempt = format!("{}-{:.48}", unique(now), store::file_name(&id));
        let executor = format!("{}:{}", std::process::id(), [8, 4, 4, 4, 12].map(hex).join("-"));
        let lease = json!({"attemptId": attempt, "claimedAt": now, "executorId": executor});
        let mut claim = lease.clone();
        let mut lease = lease;
        update(&mut claim, json!({"intentId": id, "leaseExpiresAt": expiry}));
        lease["expiresAt"] = expiry.into();

        let file = self.store.file("claims", &id);
        let held = store::read(&file).ok().flatten().unwrap_or_default();
        if text(&held, "leaseExpiresAt").is_some_and(|end| end <= now) {
            store::remove(&file);
        }
        if store::create(&file, &claim).is_err() {
            return Ok(None);
        }
        update(intent, json!({"status": "running", "updatedAt": now, "lease": lease}));
        let attempt =
            json!({"id": attempt, "status": "running", "mode": self.mode, "startedAt": now});
        let attempt = pick(&claim, "intentId executorId leaseExpiresAt", attempt);
        self.save("intents", intent)?;
        self.save("attempts", &attempt)?;
        Ok(Some(attempt))
    }

    fn execute(&self, toybox: &mut ToysDouble, intent: &Value) -> Reply {
        let target = &intent["target"];
        match required(target, "kind")? {
            "turn" => Ok(json!({"turn": turn::run(toybox, target, turn::LIMIT)?})),
            "automation" | "workflow" => scripts::run_queued(toybox, intent),
            kind => Err(format!("the double does not run a {kind}")),
        }
    }

    /// Stores the result. The intent's `attemptIds` gets the attempt only at this point.
    fn finish(&self, mut intent: Value, mut attempt: Value, outcome: Reply) -> Reply {
        let (status, output, error) = match outcome {
            Ok(output) => ("completed", output, None),
            Err(error) => ("failed", json!({"error": error}), Some(error)),
        };
        let file = self.store.0.join(format!("outputs/{}.json", required(&attempt, "id")?));
        store::replace(&file, &output)?;
        let now = now();
        let ended =
            json!({"status": status, "finishedAt": now, "outputPath": file, "error": error});
        update(&mut attempt, ended);
        let attempts = [items(&intent["attemptIds"]), &[attempt["id"].clone()]].concat();
        let ended = json!({
            "status": status,
            "updatedAt": now,
            "attemptIds": attempts,
            "lease": null,
            "completedAt": error.is_none().then_some(&now),
            "error": error,
        });
        update(&mut intent, ended);
        self.save("attempts", &attempt)?;
        self.save("intents", &intent)?;
        Ok(json!({"intent": intent, "attempt": attempt, "output": output}))
    }

    /// Removes old results, whether or not they have been collected.
    fn prune(&self, params: &Value) -> Reply {
        let days = params["olderThanDays"].as_i64().filter(|days| (1..1_000_000).contains(days));
        let days = days.ok_or("olderThanDays is not a whole number above 0")?;
        let cutoff = stamp(Timestamp::now() - SignedDuration::from_hours(24 * days));
        let seen = self.earliest(None, SCAN_LIMIT);
        let dry_run = params["dryRun"] == true;
        let mut pruned = Vec::new();
        for intent in &seen {
            if !is_finished(intent) || required(intent, "updatedAt")? >= cutoff.as_str() {
                continue;
            }
            let attempts = self.attempts(intent);
            let all =
                |key| attempts.iter().filter_map(|record| text(record, key)).collect::<Vec<_>>();
            let id = required(intent, "id")?;
            let outputs = all("outputPath");
            let attempts = all("id");
            if !dry_run {
                outputs.iter().for_each(store::remove);
                attempts.iter().for_each(|id| store::remove(self.store.file("attempts", id)));
                store::remove(self.store.file("claims", id));
                store::remove(self.store.file("intents", id));
            }
            let files = json!({"attemptIds": attempts, "outputPaths": outputs});
            pruned.push(pick(intent, "id status updatedAt", files));
        }
        Ok(json!({
            "mode": self.mode,
            "cutoff": cutoff,
            "dryRun": dry_run,
            "inspected": seen.len(),
            "pruned": pruned.len(),
            "intents": pruned,
        }))
    }

    /// Files that are not valid intents are passed over in silence.
    fn earliest(&self, status: Option<&str>, count: usize) -> Vec<Value> {
        let files = store::entries(&self.store.0.join("intents"));
        let files =
            files.iter().filter(|file| file.extension().is_some_and(|suffix| suffix == "json"));
        let mut intents: Vec<_> = files.filter_map(|file| self.load(file).ok()?).collect();
        intents.retain(|intent| status.is_none_or(|status| intent["status"] == status));
        intents
            .sort_by_cached_key(|intent| ["runAt", "createdAt"].map(|key| intent[key].to_string()));
        intents.truncate(count);
        intents
    }

    fn intent(&self, id: &str) -> Reply {
        let intent = self.load(&self.store.file("intents", id))?;
        intent.ok_or_else(|| self.dialect.name("Unknown deferred run: ") + id)
    }

    /// Members that this release does not know are dropped, and so lost at the next write.
    fn load(&self, file: &Path) -> Reply<Option<Value>> {
        let Some(stored) = store::read(file)? else { return Ok(None) };
        let needed = "id status mode runAt createdAt updatedAt";
        needed.split(' ').try_for_each(|key| required(&stored, key).map(drop))?;
        one_of(&stored, "status", STATUSES)?;
        one_of(&stored, "mode", "local actions")?;
        let lease = stored.get("lease").filter(|lease| lease.is_object());
        for key in ["attemptId", "claimedAt", "expiresAt", "executorId"] {
            lease.map(|lease| required(lease, key)).transpose()?;
        }
        let target = self.target(&stored["target"])?;
        let parts = json!({"target": target, "attemptIds": items(&stored["attemptIds"])});
        let optional = "createdBy reason source lease completedAt canceledAt error";
        Ok(Some(pick(&stored, optional, pick(&stored, needed, parts))))
    }

    fn target(&self, target: &Value) -> Reply {
        let kind = required(target, "kind")?;
        let name = |text| self.dialect.name(text);
        let (needed, own) = match kind {
            "turn" => ("prompt", "threadId serviceTier responsesapiClientMetadata outputSchema"),
            _ if kind == name("automation") => (kind, "event prompt"),
            _ if kind == name("workspace-task") => ("taskId", "taskId"),
            _ => return Err(format!("no target is of the kind {kind}")),
        };
        turn::check_options(target)?;
        let kept = pick(target, own, json!({"kind": kind, needed: required(target, needed)?}));
        let mut kept = pick(target, "cwd model sandbox approvalPolicy permissions", kept);
        if kind == "turn" && self.dialect != Dialect::V139 {
            let effort = one_of(target, "effort", "none minimal low medium high xhigh")?;
            update(&mut kept, json!({"effort": effort}));
        }
        Ok(kept)
    }

    fn attempts(&self, intent: &Value) -> Vec<Value> {
        let read = |id: &Value| store::read(&self.store.file("attempts", id.as_str()?)).ok()?;
        let is_whole = |attempt: &Value| {
            let needed = "id intentId status mode startedAt executorId leaseExpiresAt";
            needed.split(' ').all(|key| text(attempt, key).is_some())
                && one_of(attempt, "status", "running completed failed").is_ok()
        };
        items(&intent["attemptIds"]).iter().filter_map(read).filter(is_whole).collect()
    }

    fn history(&self, intent: &Value) -> Value {
        let output = |attempt: &Value| {
            let file = text(attempt, "outputPath")?;
            let missing = format!("ENOENT: no such file or directory, open '{file}'");
            let (key, value) = match store::read(Path::new(file)) {
                Ok(Some(output)) => ("output", output),
                other => ("error", other.err().unwrap_or(missing).into()),
            };
            Some(json!({"attemptId": attempt["id"], "outputPath": file, key: value}))
        };
        let attempts = self.attempts(intent);
        let outputs: Value = attempts.iter().filter_map(output).collect();
        json!({"intent": intent, "attempts": attempts, "outputs": outputs})
    }

    fn save(&self, kind: &str, record: &Value) -> Reply<()> {
        store::replace(&self.store.file(kind, required(record, "id")?), record)
    }
}

/// Times are compared as text, whatever their offset.
fn is_due(intent: &Value, now: &str) -> bool {
    let from = match intent["status"].as_str() {
        Some("pending") => text(intent, "runAt"),
        Some("running") => text(&intent["lease"], "expiresAt"),
        _ => None,
    };
    from.is_some_and(|from| from <= now)
}

fn is_finished(intent: &Value) -> bool {
    intent["status"] != "pending" && intent["status"] != "running"
}

fn limit(params: &Value, default: usize) -> Reply<usize> {
    let Some(limit) = params.get("limit") else { return Ok(default) };
    let limit = limit.as_f64().filter(|limit| *limit > 0.0).ok_or("limit is not above 0")?;
    Ok((limit as usize).clamp(1, 1000))
}

fn unique(time: &str) -> String {
    format!("{}-{}", time.replace([':', '.'], "-"), hex(8))
}
