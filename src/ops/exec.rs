//! `exec`: runs the user's shell command on a host, streams its output to the caller, and returns its
//! exit status with the output that the caller did not show.

use serde::Serialize;
use tokio::sync::mpsc;

use crate::protocol::{Fault, FaultCode, Outcome};
use crate::session::{
    HostConnection, InputStream, LaunchFolder, OUTPUT_LIMIT, OutputChunk, OutputStream,
    ShellScript, output_too_large,
};
use crate::text::{mask_secrets, quote};

#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ExecResult {
    pub exit_code: i32,
    pub stdout: String,
    /// The exact bytes of stdout, if they are not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stdout_base64: Option<String>,
    pub stderr: String,
}

pub struct ExecSpec {
    pub shell_text: String,
    pub folder: LaunchFolder,
    /// Exported to the command.
    pub variables: Vec<(&'static str, String)>,
    pub input: Option<InputStream>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ChunkUse {
    /// It has reached the user, so the result need not hold it.
    Shown,
    /// It goes into the result, where it counts towards [`OUTPUT_LIMIT`].
    Keep,
}

/// Runs the command, and gives each piece of its output to `offer` as it comes.
pub async fn exec<F: Future<Output = ChunkUse>>(
    connection: &HostConnection,
    spec: ExecSpec,
    offer: impl Fn(OutputChunk) -> F,
) -> Result<Outcome<ExecResult>, Fault> {
    let exports =
        spec.variables.iter().map(|(name, value)| format!("export {name}={}; ", quote(value)));
    let (sink, mut chunks) = mpsc::channel(1);
    let mut script = ShellScript::raw_shell(exports.collect::<String>() + &spec.shell_text)
        .in_folder(spec.folder)
        .output_to(sink);
    if let Some(input) = spec.input {
        script = script.input_stream(input);
    }
    let receive = async move {
        let mut stdout = Vec::new();
        let mut stderr = Vec::new();
        while let Some(chunk) = chunks.recv().await {
            match (offer(chunk.clone()).await, chunk.stream) {
                (ChunkUse::Shown, _) => {}
                (ChunkUse::Keep, OutputStream::Stdout) => stdout.extend(chunk.bytes),
                (ChunkUse::Keep, OutputStream::Stderr) => stderr.extend(chunk.bytes),
            }
            if stdout.len() + stderr.len() > OUTPUT_LIMIT {
                return Err(output_too_large(OUTPUT_LIMIT));
            }
        }
        Ok((stdout, stderr))
    };
    // Wrap the script's error in `Ok`, so that `try_join` offers all output before it returns that error.
    let (output, (stdout, stderr)) =
        tokio::try_join!(async { Ok(connection.run(script).await) }, receive)?;
    let exit_code = output?.code;
    let is_binary = str::from_utf8(&stdout).is_err();
    let result = ExecResult {
        exit_code,
        stdout: String::from_utf8_lossy(&stdout).into_owned(),
        stdout_base64: is_binary.then(|| data_encoding::BASE64.encode(&stdout)),
        stderr: mask_secrets(&String::from_utf8_lossy(&stderr)),
    };
    if exit_code == 0 {
        return Ok(Outcome::ok(result));
    }
    let fault = Fault::new(FaultCode::CommandFailed, format!("exited with status {exit_code}"));
    Ok(Outcome::failed(fault, result))
}
