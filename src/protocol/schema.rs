//! Compiles the JSON Schemas that a user or an MCP server gives us. No I/O.

use serde_json::Value;

/// Returns a function that checks a value. The schema may refer only to itself: no file or URL is
/// read.
pub fn compile_schema(
    schema: &Value,
) -> Result<impl Fn(&Value) -> Result<(), String> + use<>, String> {
    const NAME: &str = "urn:output-schema";
    let mut compiler = boon::Compiler::new();
    let mut schemas = boon::Schemas::new();
    compiler.use_loader(Box::new(boon::SchemeUrlLoader::new()));
    compiler.add_resource(NAME, schema.clone()).map_err(|error| format!("{error:#}"))?;
    let index = compiler.compile(NAME, &mut schemas).map_err(|error| format!("{error:#}"))?;
    Ok(move |value: &Value| {
        let causes = |error: boon::ValidationError| {
            error.causes.iter().map(ToString::to_string).collect::<Vec<_>>().join("; ")
        };
        schemas.validate(value, index).map_err(causes)
    })
}
