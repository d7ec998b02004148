//! What the user asked to hold before and after the prompt, and the outcome that follows.

use serde_json::Value;

use super::talk::Talk;
use super::transcript::Transcript;
use super::workspace_steps::TurnWorkspace;
use crate::protocol::{Code, Fault, Outcome, Status, TurnResult, TurnSpec, Verify};
use crate::session::{Folder, Script, Site};
use crate::text::{mask_secrets, quote};

/// Runs `$1`, and prints the end of its output and then its status. The output goes through a file,
/// since a server that it leaves running would hold a pipe open.
const SETUP: &str = r#"log=$(mktemp) || exit
sh -c "$1" >"$log" 2>&1; status=$?
tail -c 8192 "$log" >&2; rm -f "$log"; exit $status"#;

/// A sandbox may have nowhere to write, so here the status follows the output down a pipe. `sed`
/// quits at it, whoever else still holds the pipe.
const VERIFY: &str = r#"{ sh -c "$1" </dev/null 2>&1; printf '\n%s %s\n' "$2" $?; } |
LC_ALL=C sed "/^$2 /q" | tail -c 8192"#;

/// Prints the last refused edit and the last broken sandbox of the turn `$2`, from the rollout file `$1`.
const UNTOLD_FAILURES: &str = r#"for sign in '"output":"(patch rejected|apply_patch verification failed): ' '[^0]\\nOriginal token count: [0-9]+\\nOutput:\\n(bwrap|sandbox-exec): '; do
printf '%s\n' "$(sed -n "/$2/,\$p" "$1" | grep -F _call_output\" | grep -oE "$sign"'[^"\]*' | tail -n 1 | cut -c -2000)"
done"#;

/// Codex tells only the model of an edit that it refuses outright, or of a command that the sandbox
/// stops. So where a turn has called tools and changed nothing, this looks in Codex's own record.
pub(super) async fn find_untold_failures(site: &Site, talk: &mut Talk<'_>) {
    let changed = talk.transcript.changed_files == Some(true);
    let (Some(rollout), Some(turn)) = (&talk.rollout, &talk.result.turn_id) else { return };
    let is_plain = turn.chars().all(|c| c.is_alphanumeric() || c == '-');
    if changed || !talk.transcript.ran_tools || !is_plain {
        return;
    }
    let script = Script::raw_shell(format!("set -- {} {turn}\n{UNTOLD_FAILURES}", quote(rollout)));
    if let Ok(output) = site.run(script.in_folder(Folder::Any)).await {
        let text = output.text();
        let mut causes = text
            .lines()
            .zip(["\"output\":\"", "Output:\\n"])
            .map(|(line, lead)| Some(line.split_once(lead)?.1));
        talk.transcript.add_failures(causes.next().flatten(), causes.next().flatten());
    }
}

/// It is the user's own command and runs before the agent has written anything, so it is not
/// sandboxed: it can reach the network.
pub(super) async fn setup(site: &Site, folder: &Folder, command: &str) -> Result<(), Fault> {
    let script = Script::raw_shell(format!("set -- {}\n{SETUP}", quote(command)));
    let output = site.run(script.in_folder(folder.clone())).await?;
    let what = format!("--setup exited with status {}", output.code);
    output.checked(Code::SetupFailed, &what).map(drop)
}

pub(super) async fn verify(talk: &mut Talk<'_>, command: &str) -> Result<Verify, Fault> {
    let mark = format!("codex-fleet-{:016x}", fastrand::u64(..));
    let failed =
        |words: &str| Fault::new(Code::VerifyFailed, "--verify could not be run").quoting(words);
    let reply = match talk.exec(&["sh", "-c", VERIFY, "sh", command, &mark]).await {
        Err(fault) if fault.code != Code::LinkLost => return Err(failed(&fault.message)),
        reply => reply?,
    };
    let [stdout, stderr] = ["stdout", "stderr"].map(|key| reply[key].as_str().unwrap_or_default());
    let (output, status) = stdout.rsplit_once(&mark).ok_or_else(|| failed(stderr))?;
    let exit_code = status.trim().parse().map_err(|_| failed(stderr))?;
    Ok(Verify { exit_code, output: mask_secrets(output.trim_end()) })
}

/// A schema that may refer only to itself: no file or URL is read.
pub fn compile_schema(schema: &Value) -> Result<impl Fn(&Value) -> Result<(), String>, String> {
    const NAME: &str = "urn:output-schema";
    let (mut compiler, mut schemas) = (boon::Compiler::new(), boon::Schemas::new());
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

pub(super) fn conclude(
    spec: &TurnSpec,
    mut result: TurnResult,
    transcript: &Transcript,
    workspace: &TurnWorkspace,
    ending: Result<(), Fault>,
) -> Outcome {
    match ending
        .and_then(|()| judge(spec, &mut result, transcript, workspace))
        .map_err(|fault| workspace.explain(fault))
    {
        Ok(()) => Outcome::from(Status::Ok).with_result(result),
        Err(fault) if result == TurnResult::default() => fault.into(),
        Err(fault) => Outcome::from(fault).with_result(result),
    }
}

/// Of a turn that Codex completed.
fn judge(
    spec: &TurnSpec,
    result: &mut TurnResult,
    transcript: &Transcript,
    workspace: &TurnWorkspace,
) -> Result<(), Fault> {
    if let Some(declined) = result.declined.first() {
        return Err(Fault::new(
            Code::Declined,
            format!("declined, with nobody to ask. {declined}"),
        )
        .hint("run it on a terminal to be asked, or without --wait to answer with `job approve`"));
    }
    let widen = |fault: Fault| match result.sandbox.as_deref() {
        Some("read-only") => fault.hint("the sandbox was read-only; add --sandbox workspace-write"),
        _ => fault,
    };
    if let Some(cause) = transcript.failed_edits() {
        let fault =
            Fault::new(Code::EditsFailed, "Codex tried to edit files, and every edit failed");
        return Err(widen(fault.quoting(cause)));
    }
    if spec.checks.require_changes {
        workspace.require_changes(result).map_err(widen)?;
    }
    if let Some(schema) = &spec.checks.output_schema {
        let invalid = |why: String| Fault::new(Code::InvalidOutput, why);
        let answer = serde_json::from_str(result.final_message.as_deref().unwrap_or_default())
            .map_err(|error| invalid(format!("the answer is not JSON: {error}")))?;
        compile_schema(schema).map_err(invalid)?(&answer)
            .map_err(|why| invalid(format!("the answer does not fit the schema: {why}")))?;
        result.output = Some(answer);
    }
    match &result.verify {
        Some(Verify { exit_code: 0, .. }) => Ok(()),
        Some(Verify { exit_code, output }) => {
            let message = format!("--verify exited with status {exit_code}");
            Err(Fault::new(Code::VerifyFailed, message).quoting(output))
        }
        None if spec.checks.verify.is_some() => Err(Fault::new(
            Code::TurnLost,
            "Codex finished, but the link was lost before --verify had a result",
        )),
        None => Ok(()),
    }
}
