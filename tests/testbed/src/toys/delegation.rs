//! The double's `delegation.*` methods. Threads run in its own app-server, and the records are in
//! one file that has no lock.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use serde_json::{Value, json};

use super::serve::ToysDouble;
use super::value::{Reply, items, now, one_of, pick, required, text, update, without_nulls};
use super::{store, turn};

struct DelegationRecords<'a> {
    toybox: &'a mut ToysDouble,
    records: Vec<Value>,
}

pub(super) fn answer(toybox: &mut ToysDouble, verb: &str, params: &Value) -> Reply {
    let file = toybox.dialect.state(&toybox.workspace, "local").join("delegations.json");
    let records = items(&store::read(&file)?.unwrap_or_default()["delegations"]).to_vec();
    let mut all = DelegationRecords { toybox, records };
    turn::check_options(params)?;
    one_of(params, "returnMode", "detached record_only wake_on_done wake_on_group manual")?;
    let reply = match verb {
        "list" => return Ok(all.list(params)),
        "listGroups" => return Ok(json!({"groups": all.groups()})),
        "start" => all.start(params),
        "resume" => all.resume(params),
        "send" => all.send(all.find(params)?, params),
        "read" => all.read(all.find(params)?),
        "setPolicy" => all.set_policy(params),
        _ => all.flush(params),
    }?;
    store::replace(&file, &json!({"delegations": all.records}))?;
    Ok(reply)
}

impl DelegationRecords<'_> {
    fn start(&mut self, params: &Value) -> Reply {
        let cwd = self.resolve(required(params, "cwd")?, params)?;
        let options = options(params, json!(cwd));
        let prompt = text(params, "prompt");
        let opening = prompt.and_then(|prompt| prompt.lines().next()).map(str::trim);
        let title = text(params, "title").or(opening).filter(|title| !title.is_empty());
        let title = title.map_or_else(|| untitled(cwd.to_str().unwrap()), Into::into);

        let app = &mut self.toybox.app;
        let thread = turn::start_thread(app, &options)?;
        let name = format!("[delegated] {title}");
        app.call("thread/name/set", json!({"threadId": thread, "name": name}))?;
        let turn = prompt.map(|_| turn::start(app, &thread, &options)).transpose()?;

        let mode = if text(params, "groupId").is_some() { "wake_on_group" } else { "wake_on_done" };
        let record = self.note(&thread, &cwd, params, &title, mode);
        if turn.is_some() {
            update(record, json!({"status": "active", "lastTurnId": turn}));
        }
        Ok(without_nulls(json!({"delegation": record, "turnId": turn})))
    }

    /// As in codex-toys, labels that the call leaves out are reset.
    fn resume(&mut self, params: &Value) -> Reply {
        let thread = required(params, "threadId")?;
        let cwd = text(params, "cwd").map(|cwd| self.resolve(cwd, params)).transpose()?;
        let call = json!({"threadId": thread, "excludeTurns": true});
        let call = pick(&options(params, json!(cwd)), turn::THREAD, call);
        let resumed = self.toybox.app.call("thread/resume", call)?;
        let cwd = cwd.unwrap_or(required(&resumed, "cwd")?.into());
        let title = text(params, "title").map_or_else(|| untitled(thread), Into::into);
        let record = self.note(thread, &cwd, params, &title, "manual");
        if let Some(id) = text(params, "id") {
            record["id"] = id.into();
        }
        Ok(json!({"delegation": record}))
    }

    fn send(&mut self, index: usize, params: &Value) -> Reply {
        let record = &mut self.records[index];
        let options = options(params, record["cwd"].clone());
        let turn = turn::start(&mut self.toybox.app, required(record, "codexThreadId")?, &options)?;
        update(record, pick(params, "groupId returnMode", json!({})));
        let changes = json!({
            "status": "active",
            "updatedAt": now(),
            "lastTurnId": turn,
            "lastStatus": null,
            "lastFinal": null,
            "completedAt": null,
        });
        update(record, changes);
        Ok(json!({"delegation": record, "turnId": turn}))
    }

    /// Only this call updates a record's status. The answer may be an earlier turn's.
    fn read(&mut self, index: usize) -> Reply {
        let record = &mut self.records[index];
        let read = self.toybox.app.read_thread(required(record, "codexThreadId")?)?;
        let turns = items(&read["thread"]["turns"]);
        let last = turns.last().unwrap_or(&Value::Null);
        let answer = turns.iter().rev().find_map(|turn| {
            Some(json!({"turnId": turn["id"], "text": turn::answers(turn).pop()?.trim()}))
        });
        let status = text(last, "status").map(|status| match status {
            "inProgress" => "active",
            "completed" => "complete",
            _ => "failed",
        });
        let just_ended =
            status.is_some_and(|status| status != "active") && record["completedAt"].is_null();
        let changes = json!({
            "status": status,
            "updatedAt": now(),
            "lastTurnId": last["id"],
            "lastStatus": last["status"],
            "lastFinal": answer.as_ref().map(|answer| &answer["text"]),
            "completedAt": just_ended.then(now),
        });
        update(record, without_nulls(changes));
        let ended = turns.iter().filter(|turn| turn["status"] != "inProgress");
        Ok(without_nulls(json!({
            "delegation": record,
            "latestTurnId": last["id"],
            "latestStatus": last["status"],
            "lastFinal": answer,
            "terminalTurnIds": ended.map(|turn| turn["id"].clone()).collect::<Value>(),
        })))
    }

    fn set_policy(&mut self, params: &Value) -> Reply {
        let changes = json!({"returnMode": required(params, "returnMode")?, "updatedAt": now()});
        let chosen = self.choose(params)?;
        if chosen.is_empty() {
            return Err("the group has no delegations".into());
        }
        let change = |index: usize| {
            update(&mut self.records[index], changes.clone());
            self.records[index].clone()
        };
        Ok(json!({"delegations": chosen.into_iter().map(change).collect::<Value>()}))
    }

    /// Lists the ended delegations and changes nothing, so the next call lists them again.
    fn flush(&self, params: &Value) -> Reply {
        let named = ["groupId", "id", "threadId"].iter().any(|key| text(params, key).is_some());
        let chosen = if named { self.choose(params)? } else { (0..self.records.len()).collect() };
        let chosen = chosen.into_iter().map(|index| self.records[index].clone());
        Ok(json!({"flushed": chosen.filter(has_ended).collect::<Value>()}))
    }

    fn list(&self, params: &Value) -> Value {
        let mut targets = BTreeMap::new();
        let mut add = |cwd: &Path, kind: &str, source: &str| {
            let label = cwd.file_name().unwrap_or_default().to_str();
            let id = self.alias(cwd);
            let target = json!({"id": id, "cwd": cwd, "label": label, "kind": kind, "source": source, "exists": cwd.is_dir()});
            targets.entry(id).or_insert(target);
        };
        for names in [["workspaces", "workspace"], ["repos", "repo"]] {
            let [parent, kind] = names.map(|name| self.toybox.dialect.name(name));
            for folder in store::entries(&self.toybox.workspace.join(parent)) {
                if folder.is_dir()
                    && !folder.file_name().unwrap().to_string_lossy().starts_with('.')
                {
                    add(&folder, &kind, "discovered");
                }
            }
        }
        for cwd in self.records.iter().filter_map(|record| text(record, "cwd")) {
            add(Path::new(cwd), "recent", "recent");
        }
        let targets = (params["includeTargets"] != false).then(|| Vec::from_iter(targets.values()));
        without_nulls(json!({"delegations": self.records, "targets": targets}))
    }

    fn groups(&self) -> Vec<Value> {
        let mut seen = std::collections::HashSet::new();
        let names = self.records.iter().filter_map(|record| text(record, "groupId"));
        let describe = |name| {
            let members = || self.records.iter().filter(|record| record["groupId"] == name);
            json!({
                "groupId": name,
                "total": members().count(),
                "active": members().filter(|record| record["status"] == "active").count(),
                "terminal": members().filter(|record| has_ended(record)).count(),
                "pendingWake": false,
            })
        };
        names.filter(|name| seen.insert(*name)).map(describe).collect()
    }

    /// Stores a thread as an idle delegation, overwriting any record that it has.
    fn note(
        &mut self,
        thread: &str,
        cwd: &Path,
        params: &Value,
        title: &str,
        default_mode: &str,
    ) -> &mut Value {
        let name = |text| self.toybox.dialect.name(text);
        let mut metadata = json!(params["metadata"].as_object().cloned().unwrap_or_default());
        let origin =
            json!({name("workspaceRoot"): self.toybox.workspace, "requestedCwd": params["cwd"]});
        update(&mut metadata, origin);
        let changes = json!({
            "id": format!("delegation-{}", &thread[thread.len() - 8..]),
            "codexThreadId": thread,
            "title": title,
            "status": "idle",
            "cwd": cwd,
            name("workspaceKey"): Some(self.alias(cwd)).filter(|alias| alias.starts_with("@/")),
            "groupId": text(params, "groupId"),
            "returnMode": text(params, "returnMode").unwrap_or(default_mode),
            "metadata": metadata,
            "updatedAt": now(),
        });
        let index = self.find(&json!({"threadId": thread})).unwrap_or_else(|_| {
            self.records.push(json!({"createdAt": changes["updatedAt"]}));
            self.records.len() - 1
        });
        update(&mut self.records[index], changes);
        &mut self.records[index]
    }

    fn find(&self, params: &Value) -> Reply<usize> {
        let keys = [("id", "id"), ("delegationId", "id"), ("threadId", "codexThreadId")];
        let is_named = |record: &Value| {
            keys.iter()
                .any(|(param, key)| params[param].is_string() && params[param] == record[key])
        };
        let found = self.records.iter().position(is_named);
        found.ok_or_else(|| self.toybox.dialect.name("Unknown workspace delegation."))
    }

    /// The indexes of the named group's delegations, or else of the named delegation.
    fn choose(&self, params: &Value) -> Reply<Vec<usize>> {
        let Some(group) = text(params, "groupId") else { return Ok(vec![self.find(params)?]) };
        Ok((0..self.records.len()).filter(|at| self.records[*at]["groupId"] == group).collect())
    }

    /// Checks only the text of the path, so a link can lead out of the workspace.
    fn resolve(&self, asked: &str, params: &Value) -> Reply<PathBuf> {
        let path = Path::new(if asked == "@" { "" } else { asked.trim_start_matches("@/") });
        let mut cwd = self.toybox.workspace.clone();
        for part in path.components() {
            match part {
                Component::CurDir => {}
                Component::ParentDir => drop(cwd.pop()),
                part => cwd.push(part),
            }
        }
        if asked.starts_with('/') {
            if params["allowAbsoluteCwd"] != true {
                return Err("an absolute cwd needs allowAbsoluteCwd".into());
            }
        } else if !cwd.starts_with(&self.toybox.workspace) {
            let rule = "must stay inside workspace root when using @/ or a relative path";
            return Err(format!("Delegation cwd {}: {asked}", self.toybox.dialect.name(rule)));
        }
        if !cwd.is_dir() {
            return Err(format!("Delegation cwd is not a directory: {asked}"));
        }
        Ok(cwd)
    }

    fn alias(&self, cwd: &Path) -> String {
        match cwd.strip_prefix(&self.toybox.workspace) {
            Ok(inner) if inner == Path::new("") => "@".into(),
            Ok(inner) => format!("@/{}", inner.display()),
            Err(_) => cwd.display().to_string(),
        }
    }
}

/// codex-toys silently ignores `effort` and `outputSchema` in a delegated turn.
fn options(params: &Value, cwd: Value) -> Value {
    pick(params, "prompt model serviceTier sandbox approvalPolicy permissions", json!({"cwd": cwd}))
}

fn has_ended(record: &Value) -> bool {
    record["status"] != "active" && record["status"] != "idle"
}

fn untitled(name: &str) -> String {
    let tail = name.floor_char_boundary(name.len().saturating_sub(6));
    format!("Delegated {name:.6}...{}", &name[tail..])
}
