//! Starts the turn of a script or of a skill task in a runner, as a job of its own.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::protocol::deferred::{DeferredJob, RunLimits};
use crate::protocol::runner::RunnerStart;
use crate::protocol::{
    ApprovalHandling, Fault, FaultCode, TurnChecks, TurnLimits, TurnOptions, TurnSpec,
    WorkspaceSpec,
};
use crate::toybox::queue::origin_of;
use crate::toybox::{ToyboxConfig, ToyboxServer};
use crate::turn::TurnRecord;

#[derive(Default)]
pub struct ScriptTurn {
    /// The automation's or the task's name, which job commands take for its newest turn.
    pub name: String,
    pub prompt: String,
    pub thread_id: Option<String>,
    pub cwd: Option<String>,
    pub service_tier: Option<String>,
    pub output_schema: Option<Value>,
    pub options: TurnOptions,
    pub limits: RunLimits,
}

impl ScriptTurn {
    /// Its approvals are declined, since nobody is there to answer them.
    pub async fn start(self, config: &ToyboxConfig) -> Result<TurnRecord, Fault> {
        if self.options.sandbox.is_some() && self.options.permissions.is_some() {
            let message = "a turn takes `sandbox` or `permissions`, not both";
            return Err(Fault::new(FaultCode::BadRequest, message));
        }
        let mut config = config.clone();
        if let Some(tier) = self.service_tier {
            let setting = format!("service_tier={}", Value::from(tier));
            config.launch.codex_args.extend(["-c".to_owned(), setting]);
        }
        let id = format!("script-{:032x}", fastrand::u128(..));
        let origin = origin_of(DeferredJob::new(&self.name, &id, &self.prompt));
        let checkout_id = id.as_str().into();
        let spec = TurnSpec {
            id: id.into(),
            workspace: WorkspaceSpec { checkout_id, cwd: self.cwd, ..WorkspaceSpec::default() },
            thread: self.thread_id.into(),
            prompt: self.prompt.into(),
            options: self.options,
            checks: TurnChecks { output_schema: self.output_schema, ..TurnChecks::default() },
            limits: TurnLimits {
                timeout_ms: Some(self.limits.timeout_ms).filter(|limit| *limit > 0),
                approval_handling: ApprovalHandling::Decline,
                ..TurnLimits::default()
            },
            ..TurnSpec::default()
        };
        let server = ToyboxServer::without_client(config);
        let record = server.record(&spec.id)?;
        let start =
            RunnerStart { spec, slots: self.limits.slots, origin: Some(origin), spare_ms: 0 };
        server.start_turn(start).await?;
        Ok(record)
    }
}

/// The words by which a prompt makes Codex load the skill in the folder of this name.
pub fn find_skill(config: &ToyboxConfig, name: &str) -> Result<String, Fault> {
    let workspace = Path::new(config.workspace());
    let folders: [PathBuf; 4] = [
        workspace.join(".agents/skills"),
        workspace.join(".codex/skills"),
        config.codex_home().join("skills"),
        config.home.0.join(".agents/skills"),
    ];
    let mut files = folders.iter().map(|folder| folder.join(name).join("SKILL.md"));
    let file = files.find(|file| file.is_file()).ok_or_else(|| {
        let folders = folders.iter().map(|folder| folder.display().to_string());
        let folders = folders.collect::<Vec<_>>().join(", ");
        let message = format!("Skill not found: {name}/SKILL.md is in none of {folders}");
        Fault::new(FaultCode::NotFound, message)
    })?;
    Ok(format!("[${name}]({})", file.display()))
}
