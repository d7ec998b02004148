//! One turn, whole: worktree, setup, prompt, approvals, changes and verification. A controller runs
//! it over SSH, and a runner over a child process.

mod asks;
mod brake;
pub mod checkout;
mod checks;
pub mod delegated;
mod lost;
mod record;
mod talk;
pub mod threads;
mod transcript;
mod workspace_steps;

use std::time::Duration;

use tokio::time::timeout;

pub use self::brake::Brake;
pub use self::checks::compile_schema;
pub use self::lost::{recover, sweep};
pub use self::record::{Durability, Holder, Marker, Record, Records, this_machine};
use self::talk::Talk;
use self::workspace_steps::{Access, TurnWorkspace};
use crate::protocol::{Code, Fault, Outcome, Phase, Sandbox, ToyboxKind, TurnSpec};
use crate::session::{Folder, Site};

/// How long Codex gets to confirm an interruption.
const INTERRUPT_LIMIT: Duration = Duration::from_secs(5);

/// How long the last look at the checkout may take. It runs past the turn's own timeout.
const WIND_UP_LIMIT: Duration = Duration::from_secs(300);

/// Runs the turn until it ends, times out, or is canceled through its record.
pub async fn run(site: &Site, spec: &TurnSpec, holder: &mut Holder) -> Outcome {
    let canceled = holder.canceled();
    let limit = spec.limits.timeout_ms.map_or(Duration::MAX, Duration::from_millis);
    let mut turn = Turn {
        host: site,
        site: site.for_turn(&spec.id),
        spec,
        talk: Talk::new(spec, holder),
        workspace: TurnWorkspace::new(spec),
        kind: None,
        is_setting_up: false,
    };
    let ending = tokio::select! {
        biased;
        () = canceled => Err(Fault::new(Code::Canceled, "the turn was canceled")),
        ending = timeout(limit, turn.work()) => ending.unwrap_or_else(|_| {
            let limit = crate::text::duration(limit);
            Err(Fault::new(Code::TimedOut, format!("the turn was stopped after {limit}")))
        }),
    };
    let ending = turn.wind_up(ending).await;
    checks::conclude(spec, turn.talk.result, &turn.talk.transcript, &turn.workspace, ending)
}

struct Turn<'a> {
    host: &'a Site,
    /// The same host, for the processes that end with the turn.
    site: Site,
    spec: &'a TurnSpec,
    talk: Talk<'a>,
    workspace: TurnWorkspace<'a>,
    kind: Option<ToyboxKind>,
    /// A lost link does not stop `--setup`.
    is_setting_up: bool,
}

impl Turn<'_> {
    async fn work(&mut self) -> Result<(), Fault> {
        self.talk.phase(Phase::Starting)?;
        let spec = self.spec;
        let folder = self.workspace.prepare(&self.site, &mut self.talk.result).await?;
        if let Some(command) = &spec.workspace.setup {
            self.talk.phase(Phase::Setup)?;
            self.is_setting_up = true;
            checks::setup(&self.site, &folder, command).await?;
            self.is_setting_up = false;
        }

        let (site, talk, kind) = (&self.site, &mut self.talk, &mut self.kind);
        let mut open = async || {
            // codex-toys keeps its delegations where it is started.
            let start_in =
                if spec.thread.delegate().is_some() { &Folder::Workspace } else { &folder };
            let session = site.open(start_in).await?;
            *kind = Some(session.kind());
            match spec.thread.delegate() {
                None => talk.open_thread(session).await?,
                Some(delegate) => Box::pin(delegated::open(site, session, talk, delegate)).await?,
            }
            Ok::<_, Fault>(Folder::from_workspace(talk.result.cwd.as_deref()))
        };
        // A stored thread has a folder of its own, which only Codex can name.
        let access = match spec.options.sandbox {
            Some(Sandbox::ReadOnly) => Access::ReadOnly,
            _ => Access::Write,
        };
        if spec.thread.id().is_some() || spec.thread.delegate().is_some() {
            self.workspace.begin(site, open().await?, access).await?;
        } else {
            let (opened, began) =
                tokio::join!(open(), self.workspace.begin(site, folder.clone(), access));
            opened.and(began)?;
        }
        self.workspace.record_beginning(&mut self.talk.result)?;

        self.talk.prompt().await?;
        if spec.thread.delegate().is_some() {
            delegated::note_end(&mut self.talk).await;
        }
        self.talk.transcript.verdict()?;
        if let Some(command) = &spec.checks.verify {
            self.talk.phase(Phase::Verifying)?;
            self.workspace.before_verify(self.host, &mut self.talk.result).await?;
            self.talk.result.verify = Some(checks::verify(&mut self.talk, command).await?);
        }
        Ok(())
    }

    /// Ends every process of the turn, takes its changes, and says how sure we are of `ending`.
    async fn wind_up(&mut self, mut ending: Result<(), Fault>) -> Result<(), Fault> {
        let code = ending.as_ref().err().map(|fault| fault.code);
        let stopping = matches!(code, Some(Code::Canceled | Code::TimedOut));
        if stopping {
            let _ = self.talk.phase(Phase::Stopping);
            let _ = timeout(INTERRUPT_LIMIT, self.talk.interrupt()).await;
            ending = ending.map_err(|fault| fault.quoting(self.talk.transcript.last_error()));
        }
        self.talk.close();
        let prompted = self.talk.prompted;
        match code {
            Some(Code::LinkLost) if prompted || self.is_setting_up => {
                return ending.map_err(lost::with_hint);
            }
            Some(Code::LinkLost) => {
                return ending.map_err(|fault| Fault { code: Code::ConnectFailed, ..fault });
            }
            // Codex can outlive a toybox for a moment, and finish the turn in it.
            Some(Code::ProcessEnded | Code::TooLarge | Code::BadReply)
                if prompted && self.kind != Some(ToyboxKind::None) =>
            {
                return ending.map_err(lost::with_hint);
            }
            _ => {}
        }

        let spec = self.spec;
        let litters = self.talk.transcript.ran_tools
            || spec.workspace.setup.is_some()
            || spec.checks.verify.is_some();
        let quiet = async {
            let settled = self.site.settle().await;
            match (settled, litters) {
                (true, false) => true,
                _ => timeout(INTERRUPT_LIMIT * 2, sweep(self.host, &spec.id))
                    .await
                    .is_ok_and(|swept| swept.is_ok_and(|is_sure| is_sure || settled)),
            }
        };
        let look = timeout(WIND_UP_LIMIT, self.workspace.finish(self.host, &mut self.talk.result));
        // While Codex exits, the checkout is still only if the turn has started nothing.
        let stopped = match litters || stopping {
            false => tokio::join!(quiet, look).0,
            true if quiet.await => (true, look.await).0,
            true => {
                drop(look);
                false
            }
        };
        self.talk.transcript.changed_files = self.workspace.has_changed();
        if stopping && prompted && !stopped && self.talk.transcript.end.is_none() {
            let message = "we told the turn to stop, and the host did not confirm it";
            return Err(lost::with_hint(Fault::new(Code::StopUnconfirmed, message)));
        }
        self.talk.result.pid = None;
        if ending.is_ok() {
            let _ = timeout(WIND_UP_LIMIT, checks::find_untold_failures(self.host, &mut self.talk))
                .await;
            ending = self.talk.transcript.verdict();
        }
        // Past the prompt, no fault may read as one that came before it.
        ending.map_err(|fault| match prompted && fault.code.is_unfit_host() {
            true => Fault { code: Code::TurnFailed, ..fault },
            false => fault,
        })
    }
}
