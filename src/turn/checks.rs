//! Runs the user's `--setup`, `--verify` and `--notify` commands on the host, in the agent's environment.

use crate::codex::{ThreadSandbox, agent_path_entries};
use crate::protocol::{Fault, FaultCode, VerifyResult};
use crate::session::{HostConnection, LaunchFolder, RpcSession, ShellScript, minify_shell};
use crate::text::{mask_secrets, quote, quote_path};

/// The exit status of a shell that has not found a command.
const NOT_FOUND: i32 = 127;

/// `--setup` is not sandboxed, so it can reach the network. That is safe because it is the user's own
/// command, and runs before the agent has written anything.
pub(super) async fn setup(
    connection: &HostConnection,
    folder: &LaunchFolder,
    command: &str,
) -> Result<(), Fault> {
    // The command may be what makes Codex start, so it runs even if Codex cannot be asked.
    let agent_path = match connection.open_session_with(folder, &agent_path_entries).await {
        Ok((_session, entries)) => entries.await,
        Err(_) => Vec::new(),
    };
    let script = script(connection, &agent_path, "run_setup", command, &new_mark());
    let output = connection.run(ShellScript::raw_shell(script).in_folder(folder.clone())).await?;
    let exit_code = output.code;
    let what = format!("--setup exited with status {exit_code}");
    let checked = output.checked(FaultCode::SetupFailed, &what);
    checked.map(drop).map_err(|fault| add_path_hint(fault, exit_code))
}

/// Runs the command through Codex, with exactly the rights that the agent had.
pub(super) async fn verify(
    connection: &HostConnection,
    session: &RpcSession,
    agent_path: &[String],
    sandbox: &ThreadSandbox,
    command: &str,
) -> Result<VerifyResult, Fault> {
    let mark = new_mark();
    let failed = |words: &str| {
        Fault::new(FaultCode::VerifyFailed, "--verify could not be run").quoting(words)
    };
    let script = script(connection, agent_path, "run_verify", command, &mark);
    let reply = match sandbox.exec(session, &["sh", "-c", &script]).await {
        Err(fault) if fault.code != FaultCode::LinkLost => return Err(failed(&fault.message)),
        reply => reply?,
    };
    let (output, status) = reply.stdout.rsplit_once(&mark).ok_or_else(|| failed(&reply.stderr))?;
    let exit_code = status.trim().parse().map_err(|_| failed(&reply.stderr))?;
    Ok(VerifyResult { exit_code, output: mask_secrets(output.trim_end()) })
}

pub(super) fn notify_script(connection: &HostConnection, command: &str) -> String {
    script(connection, &[], "run_notify", command, &new_mark())
}

pub(super) fn add_path_hint(fault: Fault, exit_code: i32) -> Fault {
    if exit_code != NOT_FOUND {
        return fault;
    }
    fault.hint(
        "a program was not found on the PATH of the account's login shell; add its folder to the \
         host's `path_prepend`, or take the interactive shell's with `inherit_env = [\"PATH\"]`",
    )
}

fn script(
    connection: &HostConnection,
    agent_path: &[String],
    function: &str,
    command: &str,
    mark: &str,
) -> String {
    let from_inventory = connection.launch().path_prepend.iter().map(|folder| quote_path(folder));
    let from_codex = agent_path.iter().map(|entry| quote(entry));
    let prepend: String = from_codex.chain(from_inventory).map(|entry| entry + ":").collect();
    let functions = minify_shell(include_str!("checks.sh"));
    format!("{functions}cf_mark={mark} cf_prepend={prepend}\n{function} {}", quote(command))
}

/// A word that no command prints by chance.
fn new_mark() -> String {
    format!("codex-fleet-{:016x}", fastrand::u64(..))
}
