//! Starts or resumes a turn's thread, and checks its sandbox and the plan's limit before the prompt.
//! It receives the turn's options, and returns an [`OpenThread`].

use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use futures::FutureExt;
use jiff::Timestamp;
use serde_json::json;

use super::calls::{
    CodexConfig, ForkThread, NameThread, RateLimitsReply, ReadConfig, ReadGoal, ReadRateLimits,
    ResumeThread, SetGoalStatus, StartThread, ThreadReply, ThreadSettings, call,
};
use super::messages::GoalStatus;
use super::sandbox::{SandboxTrial, ThreadSandbox};
use crate::clock::timeout;
use crate::protocol::{
    ApprovalPolicy, Fault, FaultCode, SandboxMode, ThreadSpec, TurnOptions, TurnResult, UsageLimit,
    hint,
};
use crate::session::{HostConnection, LaunchFolder, RpcSession, app_server_args};
use crate::text::{format_utc, quote};

/// How long a prompt waits for the account to say whether its limit is used up.
const LIMIT_READ_TIMEOUT: Duration = Duration::from_secs(2);

/// Codex's words for a thread that another Codex has open.
const OPEN_ELSEWHERE: &str = "active writer";

/// Each of the five pauses is twice the last.
const FIRST_RESUME_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
pub struct ThreadOpening {
    /// Sets the effort on the thread, for a prompt that cannot carry it.
    pub sets_effort: bool,
    /// Whether the sandbox has lately been seen to start. It is then tried only if the agent uses a tool.
    pub has_sandbox_started: bool,
}

/// A thread that is ready for a prompt.
pub struct OpenThread {
    pub id: String,
    pub sandbox: ThreadSandbox,
    pub sandbox_trial: SandboxTrial,
    /// Whether the agent can write files without asking us for approval first.
    pub can_write: bool,
    /// Set if the account has said that it would refuse the prompt until this time.
    limit_reset: Option<Timestamp>,
    pub(super) rollout: Option<String>,
    model: Option<String>,
    pub(super) cwd: Option<String>,
    warnings: Vec<String>,
}

impl OpenThread {
    pub fn report(&self, result: &mut TurnResult) {
        result.thread_id = Some(self.id.clone());
        result.model.clone_from(&self.model);
        result.cwd = self.cwd.clone().or(result.cwd.take());
        result.sandbox = self.sandbox.name();
        // Codex's built-in profiles start with a colon, and only repeat the sandbox mode.
        result.permissions =
            self.sandbox.profile().filter(|id| !id.starts_with(':')).map(str::to_owned);
        self.warnings.iter().for_each(|warning| result.warn(warning));
    }

    /// Fails if the plan's limit is known to be used up. An unsent task can go to another host.
    pub fn check_usage_limit(&self, result: &mut TurnResult) -> Result<(), Fault> {
        let Some(reset) = self.limit_reset else { return Ok(()) };
        result.usage_limit = Some(UsageLimit { resets_at: Some(reset) });
        let reason = "the host's account has used up its limit, which resets at";
        let message = format!("the prompt was not sent: {reason} {}", format_utc(reset));
        Err(Fault::new(FaultCode::RateLimited, message))
    }
}

/// Refuses an option that the host's Codex would reject or ignore. Codex is started only for the
/// policy `on-failure`, which some releases accept.
pub async fn check_options(
    connection: &HostConnection,
    options: &TurnOptions,
) -> Result<(), Fault> {
    connection.launch().check_codex_args()?;
    let sets_on_failure =
        |arg: &String| arg.starts_with("approval_policy") && arg.contains("on-failure");
    if options.approval_policy != Some(ApprovalPolicy::OnFailure)
        && !app_server_args(&connection.launch().codex_args).iter().any(sets_on_failure)
    {
        return Ok(());
    }
    let approval_policy = Some(json!(ApprovalPolicy::OnFailure));
    let settings = ThreadSettings { approval_policy, ..ThreadSettings::default() };
    let session = connection.open_session(&LaunchFolder::Workspace).await?;
    match call(&session, StartThread { settings, ephemeral: true }).await {
        Err(fault) if codex_says(&fault, "on-failure") => {
            let message = "this Codex no longer has the approval policy on-failure";
            Err(Fault::new(FaultCode::OptionRefused, message)
                .hint("choose on-request to be asked, or never"))
        }
        reply => reply.map(drop),
    }
}

/// The caller must keep reading the session's notifications, or no reply can arrive.
pub(super) async fn open(
    session: &RpcSession,
    thread: &ThreadSpec,
    options: &TurnOptions,
    ThreadOpening { sets_effort, has_sandbox_started }: ThreadOpening,
) -> Result<OpenThread, Fault> {
    // The probe and the configuration's query run while the thread opens, so they cost no round trip.
    let needs_probe =
        !has_sandbox_started && options.sandbox != Some(SandboxMode::DangerFullAccess);
    let early_probe = needs_probe.then(|| ThreadSandbox::read_only().probe(session));
    let config = call(session, ReadConfig {});
    let effort = options.effort.clone().filter(|_| sets_effort);
    let settings = ThreadSettings {
        cwd: None,
        model: options.model.clone(),
        sandbox: options.sandbox,
        permissions: options.permissions.clone(),
        approval_policy: options.approval_policy.map(|policy| json!(policy)),
        config: effort.map(|effort| ("model_reasoning_effort", effort)).into_iter().collect(),
    };
    let mut warnings = Vec::new();
    let reply = async {
        match thread.id() {
            None if let ThreadSpec::Fork { of } = thread => fork(session, of, settings).await,
            None => call(session, StartThread { settings, ephemeral: false }).await,
            Some(id) => {
                resume(session, id, with_configured_defaults(session, settings), &mut warnings)
                    .await
            }
        }
    };
    // The thread nearly always has the configured provider, so its limit is asked for meanwhile.
    let config = config.map(|read| {
        let config = read.ok().map(|read| read.config);
        let has_limit = config.as_ref().is_some_and(|config| {
            uses_login(config.model_provider.as_deref().unwrap_or("openai"), config)
        });
        Ok((config, has_limit.then(|| call(session, ReadRateLimits))))
    });
    let (reply, (config, limits)) = tokio::try_join!(reply, config)?;
    let sandbox = ThreadSandbox::of(&reply);
    if let Some(early_probe) = early_probe {
        sandbox.confirm(session, early_probe).await?;
    } else if !has_sandbox_started && sandbox.is_enforced() {
        sandbox.probe(session).await?;
    }
    if let (Some(asked), Some(given)) = (options.sandbox, sandbox.mode())
        && given < asked
    {
        let cause = "the host's managed requirements";
        warnings.push(format!("{cause} narrowed the sandbox from {asked} to {given}"));
    }
    if let ThreadSpec::New { name: Some(name) } = thread {
        call(session, NameThread { thread_id: reply.thread.id.clone(), name: name.clone() })
            .await?;
    }
    let limit_reset = match (&reply.model_provider, config) {
        (Some(provider), Some(config)) if uses_login(provider, &config) => {
            read_limit_reset(limits.unwrap_or_else(|| call(session, ReadRateLimits))).await
        }
        _ => None,
    };
    let has_reviewer = reply.approvals_reviewer.is_some_and(|reviewer| reviewer != "user");
    Ok(OpenThread {
        id: reply.thread.id,
        can_write: has_reviewer || sandbox.mode() != Some(SandboxMode::ReadOnly),
        sandbox_trial: match (sandbox.is_enforced(), has_sandbox_started) {
            (false, _) => SandboxTrial::NotNeeded,
            (true, false) => SandboxTrial::Passed,
            (true, true) => SandboxTrial::PutOff,
        },
        sandbox,
        limit_reset,
        rollout: reply.thread.path,
        model: reply.model,
        cwd: reply.cwd,
        warnings,
    })
}

fn uses_login(provider: &str, config: &CodexConfig) -> bool {
    let custom = config.model_providers.as_ref().and_then(|providers| providers.get(provider));
    provider == "openai" || custom.is_some_and(|custom| custom.requires_openai_auth == Some(true))
}

/// When the plan's limit resets, if the account is certain to refuse every model until then.
pub async fn certain_limit_reset(session: &RpcSession) -> Option<Timestamp> {
    read_limit_reset(call(session, ReadRateLimits)).await
}

async fn read_limit_reset(
    reply: impl Future<Output = Result<RateLimitsReply, Fault>>,
) -> Option<Timestamp> {
    let limits = timeout(LIMIT_READ_TIMEOUT, reply).await.ok()?.ok()?;
    let by_model = limits.rate_limits_by_limit_id.unwrap_or_default().into_values();
    let allowances = by_model.chain([limits.rate_limits]);
    // `None` sorts first, so any allowance with room left makes the result `None`.
    let resets = allowances.map(|limit| limit.resets_at().filter(|_| !limit.has_credits()));
    resets.min()?.filter(|reset| *reset > Timestamp::now())
}

pub(super) async fn resume(
    session: &RpcSession,
    id: &str,
    settings: impl Future<Output = Result<ThreadSettings, Fault>>,
    warnings: &mut Vec<String>,
) -> Result<ThreadReply, Fault> {
    let thread_id = id.to_owned();
    let goal = call(session, ReadGoal { thread_id: thread_id.clone() });
    let settings = settings.await?;
    // If the goal cannot be read, resuming the thread fails too, and gives the clearer error.
    let goal = goal.await.ok().and_then(|reply| reply.goal);
    // Codex continues an active goal as soon as the thread is resumed, before the prompt and perhaps
    // without end.
    let active_goal = goal.filter(|goal| goal.status == GoalStatus::Active);
    let set_status = |status| call(session, SetGoalStatus { thread_id: id.to_owned(), status });
    if let Some(goal) = &active_goal {
        set_status(GoalStatus::Paused).await.map_err(|fault| explain_resume_failure(id, fault))?;
        let objective = super::quoted(&goal.objective);
        warnings.push(format!("the thread's unfinished goal was paused: {objective}"));
    }
    let request = ResumeThread { thread_id, settings, exclude_turns: true };
    let pauses = ExponentialBuilder::new().with_min_delay(FIRST_RESUME_PAUSE).with_max_times(5);
    // The Codex of the thread's last turn may still be exiting.
    let resumed = (|| call(session, request.clone()))
        .retry(pauses)
        .when(|fault| codex_says(fault, OPEN_ELSEWHERE))
        .await;
    if resumed.is_err() && active_goal.is_some() {
        // Another program may have the thread open, and be working on that goal.
        set_status(GoalStatus::Active).await?;
    }
    resumed.map_err(|fault| explain_resume_failure(id, fault))
}

/// A fork is given its sandbox by name, which would drop the rules of a permission profile.
async fn fork(
    session: &RpcSession,
    id: &str,
    settings: ThreadSettings,
) -> Result<ThreadReply, Fault> {
    let configured = ThreadSandbox::of(&configured_thread(session).await?);
    if let Some(profile) = configured.profile().filter(|id| !id.starts_with(':')) {
        return Err(fork_would_drop(profile));
    }
    let fork = ForkThread { thread_id: id.to_owned(), settings, exclude_turns: true };
    call(session, fork).await.map_err(|fault| explain_resume_failure(id, fault))
}

pub fn fork_would_drop(profile: &str) -> Fault {
    let message =
        format!("not asked: a read-only copy would lack the rules of the profile {profile}");
    Fault::new(FaultCode::OptionRefused, message).hint("reply to the task once it has ended")
}

/// Fills in the host's configured sandbox and approval policy. A resumed thread would otherwise keep
/// its last sandbox, which may have been widened for that turn alone.
pub(super) async fn with_configured_defaults(
    session: &RpcSession,
    mut settings: ThreadSettings,
) -> Result<ThreadSettings, Fault> {
    let has_sandbox = settings.sandbox.is_some() || settings.permissions.is_some();
    if has_sandbox && settings.approval_policy.is_some() {
        return Ok(settings);
    }
    let configured = configured_thread(session).await?;
    if !has_sandbox {
        let sandbox = ThreadSandbox::of(&configured);
        settings.permissions = sandbox.profile().map(str::to_owned);
        settings.sandbox =
            settings.permissions.is_none().then(|| sandbox.mode().unwrap_or(SandboxMode::ReadOnly));
    }
    settings.approval_policy = settings.approval_policy.or(configured.approval_policy);
    Ok(settings)
}

/// Starts a thread that is never stored, to learn which settings the host's configuration gives.
pub(super) async fn configured_thread(session: &RpcSession) -> Result<ThreadReply, Fault> {
    call(session, StartThread { settings: ThreadSettings::default(), ephemeral: true }).await
}

/// Whether Codex answered a call with an error that has these words.
fn codex_says(fault: &Fault, words: &str) -> bool {
    fault.code == FaultCode::CallFailed && fault.message.contains(words)
}

fn explain_resume_failure(id: &str, fault: Fault) -> Fault {
    let (state, hint) = if codex_says(&fault, OPEN_ELSEWHERE) {
        ("is open in another Codex", super::CLOSE_ADVICE.into())
    } else if codex_says(&fault, "is archived") {
        ("is archived", hint!["run `codex unarchive ", quote(id), "` on the host, and try again"])
    } else if codex_says(&fault, "no rollout found") {
        ("is not on this host", hint![AppThreadList, " shows the threads that each host has"])
    } else {
        return fault;
    };
    let message = format!("the prompt was not sent: thread {id} {state}");
    Fault::new(FaultCode::ThreadUnavailable, message).hint(hint)
}
