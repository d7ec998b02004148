//! Decides, from the journal alone, to which remote and under which name each task's branch is pushed.

use std::collections::{HashMap, HashSet};

use crate::fleet::ReportSubject;
use crate::fleet::job::JobSelection;
use crate::fleet::job::commit::with_suffix;
use crate::fleet::job::review::PATCH_LIMIT;
use crate::journal::{CommittedBranch, JournalTurn};
use crate::protocol::{CodeSource, Fault, FaultCode, RepositoryUrl, Status, hint};
use crate::workspace::{BaseChoice, PushSpec, RemoteOrigin};

/// What the user has said of where the branches go.
#[derive(Clone, Debug, Default)]
pub struct PushTarget {
    pub remote: Option<RepositoryUrl>,
    pub base: Option<String>,
}

#[derive(Clone, Debug)]
pub enum PushPlan {
    Push {
        spec: Box<PushSpec>,
        /// The pull request that an earlier command has opened for the branch.
        pull_request: Option<u64>,
    },
    /// This other task has the same changes for the same place, so its branch serves both.
    SameAs(ReportSubject),
    NotCommitted,
    Refused(Fault),
}

impl PushPlan {
    /// The words that follow "would" in a preview.
    pub fn describe(&self, opens_pull_request: bool) -> String {
        match self {
            Self::Push { spec, .. } => {
                let more =
                    if opens_pull_request { ", and open or update its pull request" } else { "" };
                format!("push {} to {}{more}", spec.branch, spec.remote)
            }
            Self::SameAs(leader) => format!("push nothing: {leader} has the same changes"),
            Self::NotCommitted => "push nothing: the task has no commit".to_owned(),
            Self::Refused(fault) => format!("be {fault}"),
        }
    }
}

/// A committed task with a remote.
struct PushCandidate<'a> {
    turn: &'a JournalTurn,
    committed: &'a CommittedBranch,
    remote: &'a RepositoryUrl,
    origin: RemoteOrigin,
    base: BaseChoice,
    /// The name that the branch has on this remote already.
    pushed_name: Option<&'a str>,
}

/// A plan for each of the selection's tasks. `turns` are the current turns of all of the job's tasks,
/// and `history` all of its turns.
pub(super) fn plan(
    selection: &JobSelection,
    turns: &[JournalTurn],
    history: &[JournalTurn],
    target: &PushTarget,
) -> Vec<PushPlan> {
    let mut named_bases = HashMap::new();
    for turn in history {
        let worktree = turn.plan.spec.workspace.worktree.as_ref();
        named_bases.extend(worktree.and_then(|spec| Some((turn.position, spec.base.as_deref()?))));
    }
    let selected: HashSet<_> = selection.turns.iter().map(|turn| turn.position).collect();
    let own_target = &PushTarget::default();
    let mut rivals = HashMap::<_, Vec<_>>::new();
    for turn in turns.iter().filter(|turn| turn.outcome.status == Status::Ok) {
        let named_base = named_bases.get(&turn.position).copied();
        let target = if selected.contains(&turn.position) { target } else { own_target };
        if let Some(found) = PushCandidate::of(selection, turn, named_base, target) {
            rivals.entry((found.remote.identity(), &found.committed.name)).or_default().push(found);
        }
    }
    let mut plans = HashMap::new();
    for candidates in rivals.values() {
        plans.extend(plan_one_name(selection, &selected, candidates));
    }
    let plan = |turn: &JournalTurn| {
        plans.remove(&turn.position).unwrap_or_else(|| match turn.plan.notes.committed {
            None => PushPlan::NotCommitted,
            Some(_) if turn.outcome.status != Status::Ok => {
                let message = format!("not pushed: the turn is {}", turn.outcome.status);
                PushPlan::Refused(Fault::new(FaultCode::NotStarted, message))
            }
            Some(_) => {
                let message = "not pushed: the task's repository has no remote";
                let hint = hint!["--remote names one; or ", JobApply, " brings the changes here"];
                PushPlan::Refused(Fault::new(FaultCode::BadRequest, message).hint(hint))
            }
        })
    };
    selection.turns.iter().map(plan).collect()
}

/// Plans the selected ones of the tasks that have committed to one name for one remote. If their
/// changes differ, each branch ends in the name of its task or its host.
fn plan_one_name(
    selection: &JobSelection,
    selected: &HashSet<u32>,
    candidates: &[PushCandidate],
) -> Vec<(u32, PushPlan)> {
    let is_selected = |candidate: &&PushCandidate| selected.contains(&candidate.turn.position);
    let variants: HashSet<_> = candidates.iter().map(PushCandidate::variant).collect();
    let tasks: HashSet<_> =
        candidates.iter().filter_map(|found| found.turn.plan.task.as_ref()).collect();
    let pushed = candidates.iter().filter(|found| found.pushed_name.is_some());
    let mut leaders = HashMap::new();
    for candidate in pushed.chain(candidates.iter().filter(is_selected)) {
        leaders.entry(candidate.variant()).or_insert(candidate.turn);
    }
    let plan = |candidate: &PushCandidate| {
        let PushCandidate { turn, committed, .. } = *candidate;
        let leader = leaders[&candidate.variant()];
        let branch = match (candidate.pushed_name, &turn.plan.task) {
            (Some(name), _) => name.to_owned(),
            _ if leader.position != turn.position => {
                return PushPlan::SameAs(ReportSubject::of(leader));
            }
            _ if variants.len() == 1 => committed.name.clone(),
            (_, Some(task)) if tasks.len() == candidates.len() => {
                with_suffix(&committed.name, task)
            }
            _ => with_suffix(&committed.name, turn.plan.host.as_str()),
        };
        let checkout = match turn.plan.spec.workspace.source.as_deref() {
            // A host must not choose the folder whose settings name programs for git to run here.
            Some(CodeSource::Checkout(checkout)) if !selection.job.was_found() => {
                Some(checkout.path.clone())
            }
            _ => None,
        };
        let spec = PushSpec {
            job: selection.job.id.clone(),
            remote: candidate.remote.clone(),
            origin: candidate.origin,
            checkout,
            branch,
            base: candidate.base.clone(),
            commit: committed.commit.clone(),
            fingerprint: committed.fingerprint.clone(),
            is_in_cache: turn.plan.spec.workspace.source.is_some(),
            limit: PATCH_LIMIT,
        };
        let pushed = turn.plan.notes.pushed.as_ref().filter(|_| candidate.pushed_name.is_some());
        PushPlan::Push {
            spec: Box::new(spec),
            pull_request: pushed.and_then(|pushed| pushed.pull_request),
        }
    };
    candidates.iter().filter(is_selected).map(|found| (found.turn.position, plan(found))).collect()
}

impl<'a> PushCandidate<'a> {
    /// `named_base` is the `--base` with which the task was started.
    fn of(
        selection: &JobSelection,
        turn: &'a JournalTurn,
        named_base: Option<&str>,
        target: &'a PushTarget,
    ) -> Option<Self> {
        let notes = &turn.plan.notes;
        let committed = notes.committed.as_ref()?;
        let source = turn.plan.spec.workspace.source.as_deref();
        let chosen = target.remote.as_ref().or(notes.pushed.as_ref().map(|pushed| &pushed.remote));
        let (remote, origin) = match (chosen, source) {
            (Some(remote), _) => (remote, RemoteOrigin::User),
            // A job that was found on its hosts has its specs from them.
            (None, Some(source)) if selection.job.was_found() => {
                (source.push_url()?, RemoteOrigin::Host)
            }
            (None, Some(source)) => (source.push_url()?, RemoteOrigin::User),
            (None, None) => (committed.remote.as_ref()?, RemoteOrigin::Host),
        };
        let pushed =
            notes.pushed.as_ref().filter(|pushed| pushed.remote.identity() == remote.identity());
        let mut bases = match (source, named_base) {
            (Some(source), _) => source.base().map(str::to_owned).into_iter().collect(),
            // In `origin/main`, the remote's own name for the branch follows a slash.
            (None, Some(base)) => {
                let rests = base.match_indices('/').map(|(slash, _)| &base[slash + 1..]);
                [base].into_iter().chain(rests).map(str::to_owned).collect()
            }
            (None, None) => committed.bases.clone(),
        };
        bases.splice(..0, pushed.map(|pushed| pushed.base.clone()));
        let base = target.base.clone().map_or(BaseChoice::FirstOf(bases), BaseChoice::Named);
        let pushed_name = pushed.map(|pushed| &*pushed.name);
        Some(Self { turn, committed, remote, origin, base, pushed_name })
    }

    /// Equal for two tasks that have made the same changes, meant for the same branch.
    fn variant(&self) -> (&str, Option<&str>) {
        let source = self.turn.plan.spec.workspace.source.as_deref();
        let base =
            source.map_or(self.committed.bases.last().map(|base| &**base), |source| source.base());
        (&self.committed.fingerprint, base)
    }
}
