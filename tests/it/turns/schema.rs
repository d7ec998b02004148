//! Checks our types for the app-server's messages against the schema that each release of Codex
//! prints.

use std::collections::{BTreeMap, BTreeSet};

use codex_fleet::codex::ErrorKind;
use codex_fleet::codex::messages::{self, CodexNotification, ServerRequest, ThreadItem, TurnError};
use serde_json::{Map, Value, json};
use testbed::{CODEX, FleetBuilder, HostSet, InstalledToybox, OLD_CODEX, TransportKind};

use crate::common::*;

/// Codex sends these only to a client that has asked for them, or that speaks its first protocol.
const IGNORED_REQUESTS: &[&str] = &[
    "item/tool/call",
    "account/chatgptAuthTokens/refresh",
    "attestation/generate",
    "applyPatchApproval",
    "execCommandApproval",
];

/// These items send the user no message, change no file, and start no work that outlasts them.
const IGNORED_ITEMS: &[&str] = &[
    "hookPrompt",
    "functionCallOutput",
    "plan",
    "reasoning",
    "imageView",
    "sleep",
    "imageGeneration",
    "enteredReviewMode",
    "exitedReviewMode",
    "contextCompaction",
];

/// These end as `turn_failed` with Codex's message, unless their HTTP status says more.
const IGNORED_ERRORS: &[&str] = &[
    "contextWindowExceeded",
    "sessionBudgetExceeded",
    "cyberPolicy",
    "bioPolicy",
    "misalignmentPolicyViolation",
    "inferenceHookDenied",
    "internalServerError",
    "badRequest",
    "threadRollbackFailed",
    "other",
    "httpConnectionFailed",
    "responseStreamConnectionFailed",
    "responseStreamDisconnected",
    "responseTooManyFailedAttempts",
    "activeTurnNotSteerable",
];

struct CodexSchema(Value);

#[derive(Clone, Copy, PartialEq)]
enum FieldChoice {
    Required,
    All,
}

impl CodexSchema {
    fn of(release: &str) -> Self {
        let hosts = HostSet::new(1);
        let generate = "app-server generate-json-schema --experimental --out schema";
        hosts[0].sh(&format!("mkdir .codex; {:?} {generate}", testbed::codex(release)));
        Self(
            serde_json::from_str(&hosts[0].read("schema/codex_app_server_protocol.schemas.json"))
                .unwrap(),
        )
    }

    fn definition(&self, name: &str) -> &Value {
        let definitions = &self.0["definitions"];
        definitions.get(name).unwrap_or(&definitions["v2"][name])
    }

    /// Values that fit the schema, and that together cover each of its alternatives.
    fn examples(&self, schema: &Value, fields: FieldChoice, depth: usize) -> Vec<Value> {
        if let Some(target) = schema["$ref"].as_str() {
            return self.examples(self.0.pointer(&target[1..]).unwrap(), fields, depth);
        }
        let alternatives =
            ["oneOf", "anyOf", "allOf"].iter().filter_map(|key| schema[key].as_array()).flatten();
        let alternatives = alternatives.filter(|alternative| alternative["type"] != "null");
        let variants: Vec<_> = alternatives
            .flat_map(|alternative| self.examples(alternative, fields, depth))
            .collect();
        let kind = schema["type"].as_str().or(schema["type"][0].as_str());
        match (kind, schema["enum"].as_array()) {
            (_, Some(values)) => values.clone(),
            (Some("object"), _) => self.objects(schema, variants, fields, depth),
            _ if !variants.is_empty() => variants,
            (Some("array"), _) if depth > 8 => vec![json!([])],
            (Some("array"), _) => vec![self.examples(&schema["items"], fields, depth + 1).into()],
            (Some("integer" | "number"), _) => vec![json!(1)],
            (Some("boolean"), _) => vec![json!(true)],
            _ => vec![json!("text")],
        }
    }

    fn objects(
        &self,
        schema: &Value,
        variants: Vec<Value>,
        fields: FieldChoice,
        depth: usize,
    ) -> Vec<Value> {
        let is_required = |name: &str| {
            schema["required"].as_array().is_some_and(|names| names.contains(&json!(name)))
        };
        let properties = schema["properties"].as_object().into_iter().flatten();
        let properties = properties
            .filter(|(name, _)| is_required(name) || (fields == FieldChoice::All && depth <= 8));
        let choices: Vec<_> = properties
            .map(|(name, schema)| (name, self.examples(schema, fields, depth + 1)))
            .collect();
        let count = choices
            .iter()
            .map(|(_, values)| values.len())
            .chain([variants.len(), 1])
            .max()
            .unwrap();
        let object = |index: usize| {
            let variant = variants.get(index % variants.len().max(1)).and_then(Value::as_object);
            let mut object: Map<_, _> = variant.cloned().unwrap_or_default();
            object.extend(
                choices
                    .iter()
                    .map(|(name, values)| ((*name).clone(), values[index % values.len()].clone())),
            );
            Value::Object(object)
        };
        (0..count).map(object).collect()
    }
}

/// The path of every field in `value`. Items are told apart by their type.
fn paths(prefix: &str, value: &Value, found: &mut BTreeSet<String>) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| paths(prefix, item, found)),
        Value::Object(fields) => {
            let kind = fields
                .get("type")
                .and_then(Value::as_str)
                .filter(|_| prefix.ends_with(".item") || prefix.ends_with(".items"));
            if kind == Some("ignored") {
                return;
            }
            for (name, field) in fields {
                let path = format!(
                    "{prefix}{}.{name}",
                    kind.map(|kind| format!("({kind})")).unwrap_or_default()
                );
                paths(&path, field, found);
                found.insert(path);
            }
        }
        _ => {}
    }
}

#[test]
fn every_request_item_and_error_is_handled_or_listed_as_ignored() {
    let mut unhandled = BTreeMap::<_, BTreeSet<_>>::new();
    for release in [CODEX, OLD_CODEX] {
        let schema = CodexSchema::of(release);
        let examples = |name| schema.examples(schema.definition(name), FieldChoice::Required, 0);
        let mut note =
            |list, name: &str| unhandled.entry(list).or_default().insert(name.to_owned());
        for request in examples("ServerRequest") {
            let method = request["method"].as_str().unwrap();
            if messages::parse::<ServerRequest>(method, request["params"].clone())
                .unwrap()
                .is_none()
            {
                note("requests", method);
            }
        }
        for item in examples("ThreadItem") {
            if let ThreadItem::Ignored = serde_json::from_value(item.clone()).unwrap() {
                note("items", item["type"].as_str().unwrap());
            }
        }
        // The newer schema also allows any string, for which our example is "text".
        for info in examples("CodexErrorInfo").into_iter().filter(|info| info != "text") {
            let error = TurnError { codex_error_info: info.clone(), ..TurnError::default() };
            if error.kind() == ErrorKind::Unclassified {
                note(
                    "errors",
                    info.as_str()
                        .unwrap_or_else(|| info.as_object().unwrap().keys().next().unwrap()),
                );
            }
        }
    }
    for (list, ignored) in
        [("requests", IGNORED_REQUESTS), ("items", IGNORED_ITEMS), ("errors", IGNORED_ERRORS)]
    {
        assert_eq!(
            unhandled[list],
            ignored.iter().map(|name| (*name).to_owned()).collect(),
            "{list}"
        );
    }
}

#[test]
fn every_message_that_fits_a_schema_is_read_and_we_read_no_field_that_none_has() {
    let mut offered = BTreeSet::new();
    let mut read = BTreeSet::new();
    for schema in [CODEX, OLD_CODEX].map(CodexSchema::of) {
        for (list, fields) in ["ServerNotification", "ServerRequest"]
            .into_iter()
            .flat_map(|list| [(list, FieldChoice::Required), (list, FieldChoice::All)])
        {
            for message in schema.examples(schema.definition(list), fields, 0) {
                let method = message["method"].as_str().unwrap();
                let params = message["params"].clone();
                let parsed = match list {
                    "ServerRequest" => {
                        messages::parse::<ServerRequest>(method, params).map(|parsed| json!(parsed))
                    }
                    _ => messages::parse::<CodexNotification>(method, params)
                        .map(|parsed| json!(parsed)),
                };
                paths("", &parsed.unwrap_or_else(|error| panic!("{message}: {error}")), &mut read);
                paths("", &json!({method: message["params"]}), &mut offered);
            }
        }
    }
    assert!(read.contains(".item/completed.item(agentMessage).questions"), "{read:#?}");
    assert_eq!(read.difference(&offered).collect::<Vec<_>>(), Vec::<&String>::new());
}

/// Codex rejects a field of the wrong type, and ignores one that it does not know.
#[test]
fn every_field_that_we_send_is_in_the_schema() {
    for release in [CODEX, OLD_CODEX] {
        let fleet =
            FleetBuilder::new(TransportKind::Ssh, InstalledToybox::None).codex(release).start();
        let host = &fleet.hosts[0];
        let codex = testbed::codex(release);
        let log_calls = format!(
            "case \"$*\" in *app-server) tee -a ~/sent.$$ | {codex:?} \"$@\" ;; *) exec {codex:?} \"$@\" ;; esac"
        );
        host.script("bin/codex", &log_calls);
        fleet.run(["preflight"]).ok();
        let schema = host.write("schema.json", "{}");
        let options = [
            "--model",
            "gpt-5.5",
            "--effort",
            "low",
            "--permissions",
            ":workspace",
            "--verify",
            "true",
        ];
        turn(
            &fleet,
            "say: {}",
            &[&options[..], &["--output-schema", schema.to_str().unwrap()]].concat(),
        )
        .ok();
        let goal = "call: create_goal {\"objective\": \"wait\"}\ngate: never";
        let mut reply = fleet.spawn(["job", "reply", "last", goal, "--wait"]);
        fleet.model.wait_at("never", 1);
        reply.signal(testbed::Signal::INT);
        reply.finish().exits(130);

        let schema = CodexSchema::of(release);
        let mut known = BTreeSet::new();
        for request in schema.examples(schema.definition("ClientRequest"), FieldChoice::All, 0) {
            paths(
                request["method"].as_str().unwrap(),
                &json!({"params": request["params"]}),
                &mut known,
            );
        }
        let mut sent = BTreeSet::new();
        for line in host.sh("cat sent.*").lines() {
            let call: Value = serde_json::from_str(line).unwrap();
            if call.get("id").is_some() {
                paths(
                    call["method"].as_str().unwrap(),
                    &json!({"params": call["params"]}),
                    &mut sent,
                );
            }
        }
        assert!(
            sent.contains("thread/goal/set.params.status")
                && sent.contains("turn/interrupt.params.turnId"),
            "{sent:#?}"
        );
        assert_eq!(sent.difference(&known).collect::<Vec<_>>(), Vec::<&String>::new(), "{release}");
    }
}
