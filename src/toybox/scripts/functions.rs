//! The `functions.*` methods. Each call loads `.codex/functions.ts` in a new process, so an edit
//! takes effect at once, and a handler that crashes harms no other call.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::node::{NodeScript, ScriptKind, ScriptStep, within};
use crate::protocol::scripts::FunctionCall;
use crate::protocol::{Fault, FaultCode, JsonText, compile_schema};
use crate::text::closest_match;
use crate::toybox::ToyboxServer;
use crate::toybox::workspace_files::invalid_file;

/// How long the module may take to load.
const LOAD_LIMIT_MS: u64 = 60_000;

#[serde_with::skip_serializing_none]
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct FunctionDefinition {
    name: String,
    #[serde(default)]
    description: String,
    input_schema: Option<Value>,
    output_schema: Option<Value>,
    examples: Option<Value>,
    tags: Option<Vec<String>>,
    #[serde(default)]
    side_effects: SideEffects,
    timeout_ms: Option<u64>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum SideEffects {
    None,
    #[default]
    ReadOnly,
    WritesLocal,
    ExternalWrite,
}

#[derive(Default, Serialize)]
pub struct FunctionListing {
    functions: Vec<FunctionDefinition>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    unreadable: Vec<Fault>,
}

#[derive(Serialize)]
pub struct FunctionDescription {
    function: FunctionDefinition,
}

#[derive(Serialize)]
pub struct FunctionResult {
    result: Value,
}

/// The module, loaded in a process that waits to be told which function to call.
struct LoadedFunctions {
    file: PathBuf,
    script: NodeScript,
    call_id: u64,
    /// Each function's members, with its `name`, and with the type of its handler as `handler`.
    entries: Vec<Value>,
}

#[serde_with::skip_serializing_none]
#[derive(Serialize)]
struct HandlerArguments<'a> {
    params: Option<&'a JsonText>,
    context: HandlerContext<'a>,
}

#[derive(Serialize)]
struct HandlerContext<'a> {
    cwd: &'a str,
    name: &'a str,
}

impl ToyboxServer {
    pub async fn list_functions(&self) -> Result<FunctionListing, Fault> {
        let mut listing = FunctionListing::default();
        let Some(loaded) = self.load_functions().await? else { return Ok(listing) };
        for entry in &loaded.entries {
            match loaded.parse(entry) {
                Ok(function) => listing.functions.push(function),
                Err(fault) => listing.unreadable.push(fault),
            }
        }
        listing.functions.sort_by_cached_key(|function| function.name.to_lowercase());
        Ok(listing)
    }

    pub async fn describe_function(
        &self,
        call: FunctionCall,
    ) -> Result<FunctionDescription, Fault> {
        Ok(FunctionDescription { function: self.find_function(&call.name).await?.1 })
    }

    pub async fn call_function(&self, call: FunctionCall) -> Result<FunctionResult, Fault> {
        let FunctionCall { name, params } = &call;
        let (LoadedFunctions { mut script, call_id, .. }, function) =
            self.find_function(name).await?;
        if let Some(schema) = &function.input_schema {
            let params = params.as_ref().map_or_else(|| Ok(json!({})), JsonText::parse);
            let params = params.map_err(|error| error.to_string());
            params.and_then(|params| check(Some(schema), &params)).map_err(|why| {
                let message = format!("the params do not fit the inputSchema of {name}: {why}");
                Fault::new(FaultCode::BadRequest, message)
            })?;
        }
        let context = HandlerContext { cwd: self.config.workspace(), name };
        let run = async {
            script.reply(call_id, Ok(HandlerArguments { params: params.as_ref(), context })).await;
            let ScriptStep::Returned(Some(result)) = script.next().await? else {
                let message = format!("{name} returned `undefined`, which is not JSON");
                return Err(Fault::new(FaultCode::InvalidOutput, message));
            };
            check(function.output_schema.as_ref(), &result).map_err(|why| {
                let message = format!("{name} ran, but its result fails its outputSchema: {why}");
                Fault::new(FaultCode::InvalidOutput, message)
            })?;
            Ok(FunctionResult { result })
        };
        let ending = within(function.timeout_ms.unwrap_or(0), &self.closing, run).await;
        Ok(script.end(ending).await?.0)
    }

    async fn find_function(
        &self,
        name: &str,
    ) -> Result<(LoadedFunctions, FunctionDefinition), Fault> {
        let missing =
            Fault::new(FaultCode::NotFound, format!("Workspace function not found: {name}"));
        let Some(loaded) = self.load_functions().await? else {
            return Err(missing.hint("the workspace has no .codex/functions.ts, .js or .mjs"));
        };
        let Some(entry) = loaded.entries.iter().find(|entry| entry["name"] == name) else {
            let names = loaded.entries.iter().filter_map(|entry| entry["name"].as_str());
            let hint =
                closest_match(name, names).map(|near| format!("did you mean {near}?").into());
            return Err(Fault { hint, ..missing });
        };
        let function = loaded.parse(entry)?;
        Ok((loaded, function))
    }

    async fn load_functions(&self) -> Result<Option<LoadedFunctions>, Fault> {
        let workspace = Path::new(self.config.workspace());
        let files = ["ts", "js", "mjs"].map(|ending| format!(".codex/functions.{ending}"));
        let file = files.iter().map(|name| workspace.join(name)).find(|file| file.exists());
        let Some(file) = file else { return Ok(None) };
        let mut script =
            NodeScript::start(&self.config, ScriptKind::Functions, &file, workspace).await?;
        match within(LOAD_LIMIT_MS, &self.closing, script.next()).await {
            Ok(ScriptStep::Call(call)) => {
                Ok(Some(LoadedFunctions { file, script, call_id: call.id, entries: call.args }))
            }
            ending => script.end(ending).await.map(|_| None),
        }
    }
}

impl LoadedFunctions {
    fn parse(&self, entry: &Value) -> Result<FunctionDefinition, Fault> {
        let name = entry["name"].as_str().unwrap_or_default();
        let invalid = |why: &str| invalid_file(&self.file, format!("the function {name:?} {why}"));
        let is_letter = |letter: char| letter.is_ascii_alphabetic() || "_$".contains(letter);
        let is_inner = |letter: char| is_letter(letter) || matches!(letter, '0'..='9' | '.' | '-');
        if !name.starts_with(is_letter) || !name.chars().all(is_inner) {
            return Err(invalid("needs a name like a JavaScript variable's, or with `.` and `-`"));
        } else if entry["handler"] != "function" {
            return Err(invalid("is neither a function nor an object with a `handler`"));
        }
        let function = FunctionDefinition::deserialize(entry)
            .map_err(|error| invalid(&format!("has an invalid member: {error}")))?;
        for schema in function.input_schema.iter().chain(&function.output_schema) {
            let compiled = compile_schema(schema).map(drop);
            compiled.map_err(|why| invalid(&format!("has an invalid schema: {why}")))?;
        }
        Ok(function)
    }
}

fn check(schema: Option<&Value>, value: &Value) -> Result<(), String> {
    schema.map_or(Ok(()), |schema| compile_schema(schema)?(value))
}
