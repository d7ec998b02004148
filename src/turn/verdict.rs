//! Decides a turn's outcome from what its steps have found. No I/O.

use super::checks::add_path_hint;
use super::workspace_steps::TurnWorkspace;
use crate::codex::TurnTracker;
use crate::protocol::{
    Fault, FaultCode, LimitAction, Outcome, TurnResult, TurnSpec, VerifyResult, compile_schema,
    hint,
};
use crate::text::pluralize;

/// `ending` is how the steps ended. `has_changed` is whether the checkout changed, if that is known.
pub(super) fn conclude(
    spec: &TurnSpec,
    mut result: TurnResult,
    workspace: &TurnWorkspace,
    tracker: Option<&TurnTracker>,
    has_changed: Option<bool>,
    ending: Result<(), Fault>,
) -> Outcome {
    let denials = tracker.map_or(&[][..], |tracker| &tracker.denials);
    let edits = tracker.map_or(Ok(()), |tracker| tracker.edits.check(has_changed));
    let is_declined_by_us = !result.declined.is_empty();
    result.declined.extend_from_slice(denials);
    let verdict = ending
        .and_then(|()| tracker.map_or(Ok(()), TurnTracker::check_programs))
        .and_then(|()| check_declined(&result, is_declined_by_us))
        .and_then(|()| check_changes(spec, &result, workspace, edits))
        .and_then(|()| check_output(spec, &mut result))
        .and_then(|()| check_verify(spec, &result));
    let code = verdict.as_ref().err().map(|fault| fault.code);
    if spec.limits.on_limit == LimitAction::Wait && code != Some(FaultCode::RateLimited) {
        // A limit in the result would keep the host's other tasks from starting, and they are to wait.
        result.usage_limit = None;
    }
    tracing::debug!(?code, ?has_changed, result.unsent, "reached the turn's verdict");
    match verdict.map_err(|fault| workspace.explain(fault)) {
        Ok(()) => Outcome::ok(result),
        Err(fault) if result == TurnResult::default() => fault.into(),
        Err(fault) => Outcome::failed(fault, result),
    }
}

fn check_declined(result: &TurnResult, is_declined_by_us: bool) -> Result<(), Fault> {
    let Some(approval) = result.declined.first() else { return Ok(()) };
    if is_declined_by_us {
        let message = format!("declined, with nobody to ask. {approval}");
        let hint =
            "run it on a terminal to be asked, or without --wait to answer with `job approve`";
        return Err(Fault::new(FaultCode::Declined, message).hint(hint));
    }
    let message = format!("Codex's automatic reviewer denied a request. {approval}");
    let setting = "set `approvals_reviewer = \"user\"` in the host's Codex configuration";
    Err(Fault::new(FaultCode::Declined, message)
        .quoting(approval.reason.as_deref().unwrap_or_default())
        .hint(hint!["allow it in a ", JobReply, ", or ", setting]))
}

fn check_changes(
    spec: &TurnSpec,
    result: &TurnResult,
    workspace: &TurnWorkspace,
    edits: Result<(), Fault>,
) -> Result<(), Fault> {
    let checked = match edits {
        Ok(()) if spec.checks.require_changes => workspace.require_changes(result),
        edits => edits,
    };
    checked.map_err(|fault| match (fault.code, result.sandbox.as_deref()) {
        (FaultCode::EditsFailed | FaultCode::NoChanges, Some("read-only")) => {
            fault.hint("the sandbox was read-only; add --sandbox workspace-write")
        }
        _ => fault,
    })
}

fn check_output(spec: &TurnSpec, result: &mut TurnResult) -> Result<(), Fault> {
    let Some(schema) = &spec.checks.output_schema else { return Ok(()) };
    let invalid = |why: String| Fault::new(FaultCode::InvalidOutput, why);
    let answer = serde_json::from_str(result.final_message.as_deref().unwrap_or_default())
        .map_err(|error| invalid(format!("the answer is not JSON: {error}")))?;
    let validate = compile_schema(schema).map_err(invalid)?;
    validate(&answer)
        .map_err(|why| invalid(format!("the answer does not fit the schema: {why}")))?;
    result.output = Some(answer);
    Ok(())
}

fn check_verify(spec: &TurnSpec, result: &TurnResult) -> Result<(), Fault> {
    match &result.verify {
        Some(VerifyResult { exit_code: 0, .. }) => Ok(()),
        Some(VerifyResult { exit_code, output }) => {
            let mut message = format!("--verify exited with status {exit_code}");
            if let repairs @ 1.. = result.repair_count() {
                message += &format!(" after {}", pluralize(repairs as usize, "repair"));
            }
            let fault = Fault::new(FaultCode::VerifyFailed, message).quoting(output);
            Err(add_path_hint(fault, *exit_code))
        }
        None if spec.checks.verify.is_some() => Err(Fault::new(
            FaultCode::TurnLost,
            "Codex finished, but the link was lost before --verify had a result",
        )),
        None => Ok(()),
    }
}
