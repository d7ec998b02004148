//! Finds a delegated turn's folder, opens its thread, and registers the delegation with codex-toys.
//!
//! `delegation.start` is never called, because it gives Codex a `cwd`. With a writable sandbox, even
//! the host's default one, Codex then permanently marks the repository as trusted. Instead we create
//! the thread in its folder, resume it in the workspace's toybox, and pass its id to
//! `delegation.resume`.

use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};

use crate::codex::{ActiveTurn, OpenThread, threads};
use crate::protocol::delegation::{
    self, ALLOW_ABSOLUTE_VARIABLE, DelegatedTurn, DelegationListing, DelegationStart,
    DelegationStep, TargetFolder,
};
use crate::protocol::{Fault, FaultCode, ToyboxMethod, TurnSpec};
use crate::session::{
    HostConnection, LaunchFolder, RpcSession, STATE_FUNCTIONS, ShellScript, minify_shell,
};

/// A delegation's folder and its workspace, with all links resolved.
pub struct DelegationFolders {
    pub workspace: String,
    pub cwd: String,
}

/// Finds the folder on the host. Refuses one outside the workspace, unless the user has allowed that.
pub async fn locate(
    connection: &HostConnection,
    start: &DelegationStart,
) -> Result<DelegationFolders, Fault> {
    let target = TargetFolder::parse(&start.cwd)?;
    let path = match target {
        TargetFolder::Inside(path) => format!("./{path}"),
        TargetFolder::Absolute(path) => path.to_owned(),
    };
    let script = format!(r#"printf '%s\0' "$CODEX_FLEET_WORKSPACE" "${ALLOW_ABSOLUTE_VARIABLE}""#);
    let script = ShellScript::raw_shell(script).in_folder(LaunchFolder::Path(path));
    let output = connection.run(script).await.map_err(|fault| match fault.code {
        FaultCode::FolderMissing => {
            Fault::new(fault.code, format!("{} is not a folder", start.cwd))
        }
        _ => fault,
    })?;
    let text = output.text();
    let mut words = text.split('\0');
    let (Some(workspace), Some(allowed)) = (words.next(), words.next()) else {
        return Err(Fault::new(FaultCode::BadReply, "the host did not name its workspace"));
    };
    let cwd = output.facts.cwd.clone();
    let allows_absolute = start.allow_absolute_cwd || delegation::is_yes(allowed);
    match target {
        TargetFolder::Inside(_) if !Path::new(&cwd).starts_with(workspace) => {
            Err(delegation::outside_workspace(&start.cwd))
        }
        TargetFolder::Absolute(path) if !allows_absolute => {
            Err(Fault::new(FaultCode::BadRequest, format!("{path} is an absolute path"))
                .hint("write it as @/PATH, from the workspace, or add --allow-absolute-cwd"))
        }
        _ => Ok(DelegationFolders { workspace: workspace.to_owned(), cwd }),
    }
}

/// Opens the delegation's thread. `codex` must have a session with codex-toys in the workspace.
pub(super) async fn open(
    connection: &HostConnection,
    codex: &mut ActiveTurn,
    spec: &TurnSpec,
    delegate: &DelegatedTurn,
) -> Result<OpenThread, Fault> {
    let session = codex.session().clone();
    session.require(ToyboxMethod::DelegationStart)?;
    let record = match &delegate.step {
        DelegationStep::Start(start) => {
            let DelegationFolders { workspace, cwd } = locate(connection, start).await?;
            let mut record = start.record(spec, &workspace, &cwd);
            let folder = match spec.limits.confined {
                true => LaunchFolder::Within(cwd),
                false => LaunchFolder::Path(cwd),
            };
            let name = record.thread_name();
            record.codex_thread_id = threads::create(connection, &spec.id, &folder, &name).await?;
            record
        }
        DelegationStep::Send { name, .. } => {
            let list = session.call(ToyboxMethod::DelegationList, json!({"includeTargets": false}));
            let DelegationListing { mut delegations, .. } = codex.listen_during(list).await?;
            let sender = delegate.sender.as_ref().map(|sender| sender.host.as_str());
            let mut record =
                delegations.swap_remove(delegation::find_index(&delegations, name, sender)?);
            let last =
                codex.listen_during(threads::turns(connection, &session, &record)).await?.pop();
            record.update_from_turn(last.unwrap_or_else(delegation::TurnSummary::never_started));
            record.refuse_if_active()?;
            record
        }
    };
    hide_state(connection, &session).await?;
    let mut directed = spec.clone();
    record.apply_to_spec(&mut directed);
    // `delegation.send` takes no effort, so the thread gets it.
    let thread = codex.open_thread(&directed, true).await?;
    if !delegate.step.is_send() {
        let params = json!({
            "threadId": record.codex_thread_id,
            "id": record.id,
            "title": record.title,
            "groupId": record.group_id,
            "returnMode": record.return_mode,
            "metadata": record.metadata,
        });
        codex.listen_during(session.call::<Value>(ToyboxMethod::DelegationResume, params)).await?;
    }
    Ok(thread)
}

/// Sends the prompt. The thread has its options already.
pub(super) async fn send(codex: &mut ActiveTurn, spec: &TurnSpec) -> Result<(), Fault> {
    #[derive(serde::Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct SendReply {
        turn_id: String,
    }
    let session = codex.session().clone();
    let params = json!({"threadId": codex.tracker.activity.thread_id, "prompt": spec.prompt});
    let sent = session.call::<SendReply>(ToyboxMethod::DelegationSend, params);
    codex.follow_prompt(async { Ok(sent.await?.turn_id) }).await
}

/// codex-toys notices a turn's end only when the delegation is read or listed.
pub(super) async fn refresh_delegation(codex: &mut ActiveTurn) {
    let thread_id = codex.tracker.activity.thread_id.clone();
    let session = codex.session().clone();
    let read = session.call::<Value>(ToyboxMethod::DelegationRead, json!({"threadId": thread_id}));
    let _ = crate::clock::timeout(Duration::from_secs(5), codex.listen_during(read)).await;
}

/// Makes git ignore codex-toys' state, which would otherwise be among the turn's changes.
async fn hide_state(connection: &HostConnection, session: &RpcSession) -> Result<(), Fault> {
    let name = session.state_folder();
    let script =
        format!("{}enter make {name}/local && hide_from_git", minify_shell(STATE_FUNCTIONS));
    let failure = format!(".codex/{name}/local cannot be written to, or its path has a link");
    let output = connection.run(ShellScript::raw_shell(script)).await?;
    output.checked(FaultCode::Storage, &failure).map(drop)
}
