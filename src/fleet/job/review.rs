//! What is done in each task's folder once its turn has run: diff, commit, or any command.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Jobs, View};
use crate::fleet::{CALL_TIMEOUT, Report, Visit};
use crate::journal::Turn;
use crate::protocol::{Code, Fault, Outcome, TurnResult};
use crate::session::Folder;
use crate::text::mask_secrets;
use crate::turn::checkout;

/// The largest patch that is shown, and the largest that is fetched, in bytes.
pub const DISPLAY_LIMIT: usize = 1 << 20;
pub const PATCH_LIMIT: usize = 256 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Patches {
    /// With secrets masked, and only those up to this many bytes.
    ForDisplay(usize),
    Exact,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct DiffResult {
    pub base_commit: Option<String>,
    pub files: Vec<String>,
    pub added: u64,
    pub removed: u64,
    pub patch_bytes: usize,
    /// `None` if it is too large to show.
    pub patch: Option<String>,
    /// An exact patch that is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub patch_base64: Option<String>,
}

impl DiffResult {
    pub fn bytes(&self) -> Option<Vec<u8>> {
        match &self.patch_base64 {
            Some(text) => data_encoding::BASE64.decode(text.as_bytes()).ok(),
            None => self.patch.clone().map(String::into_bytes),
        }
    }
}

/// Where a task works on its host.
pub struct Place {
    pub folder: Folder,
    name: String,
    result: TurnResult,
}

impl Jobs {
    /// Runs `op` for each task, in its worktree or folder. One that has none yet is skipped.
    pub async fn in_each_folder<F>(
        &self,
        view: &mut View,
        usual: Option<Duration>,
        op: impl Fn(Visit, Place) -> F,
    ) -> Result<Report, Fault>
    where
        F: Future<Output = Result<Outcome, Fault>> + Send + 'static,
    {
        self.refresh(view).await?;
        // A reply that never started knows less than the turn before it.
        let mut results = HashMap::new();
        for turn in self.journal.history(&view.job.id).await? {
            results.extend(
                Some((turn.position, turn.result())).filter(|(_, result)| result.cwd.is_some()),
            );
        }
        let place = |turn: &Turn| {
            let result = results.get(&turn.position)?.clone();
            Some(Place {
                folder: Folder::Path(result.cwd.clone()?),
                name: turn.plan.request.place.clone(),
                result,
            })
        };
        let work = |visit: Visit| {
            let turn = &view.turns[visit.index];
            let work = place(turn).map(|place| op(visit, place));
            let status = turn.outcome.status;
            async move {
                match work {
                    Some(work) => work.await,
                    None => Err(Fault::new(
                        Code::NotStarted,
                        format!("the task has not got as far as a folder ({status})"),
                    )),
                }
            }
        };
        Ok(self.fleet.each_item(view.roster(), usual, work).await)
    }

    /// Each result is a [`DiffResult`].
    pub async fn diff(&self, view: &mut View, patches: Patches) -> Result<Report, Fault> {
        let limit = match patches {
            Patches::ForDisplay(limit) => limit,
            Patches::Exact => PATCH_LIMIT,
        };
        self.in_each_folder(view, CALL_TIMEOUT, |visit, place| async move {
            let diff = checkout::diff(&visit.site, &place.name, place.folder, limit).await?;
            let mut result = DiffResult {
                base_commit: place.result.changes.and_then(|changes| changes.base_commit),
                added: diff.files.iter().filter_map(|file| file.added).sum(),
                removed: diff.files.iter().filter_map(|file| file.removed).sum(),
                files: diff.files.into_iter().map(|file| file.path).collect(),
                patch_bytes: diff.size,
                ..DiffResult::default()
            };
            match (diff.patch, patches) {
                (None, Patches::ForDisplay(_)) => {}
                (None, Patches::Exact) => {
                    return Err(Fault::new(
                        Code::TooLarge,
                        format!("the patch is over {} MiB", PATCH_LIMIT >> 20),
                    )
                    .hint("`codex-fleet job commit` puts it on a branch, which git can fetch"));
                }
                (Some(patch), Patches::ForDisplay(_)) => {
                    result.patch =
                        Some(mask_secrets(&String::from_utf8_lossy(&patch)).into_owned());
                }
                (Some(patch), Patches::Exact) => {
                    result.patch = Some(String::from_utf8_lossy(&patch).into_owned());
                    result.patch_base64 = str::from_utf8(&patch)
                        .is_err()
                        .then(|| data_encoding::BASE64.encode(&patch));
                }
            }
            Ok(Outcome::ok(result))
        })
        .await
    }

    /// Commits each task's changes, and nothing else, to a new branch on its host. Where a host has
    /// several of the tasks, each branch ends in its task's name.
    pub async fn commit(
        &self,
        view: &mut View,
        branch: &str,
        message: &str,
    ) -> Result<Report, Fault> {
        self.refresh(view).await?;
        let mut seen = HashSet::new();
        let crowded: HashSet<_> = view
            .turns
            .iter()
            .map(|turn| turn.plan.host.clone())
            .filter(|host| !seen.insert(host.clone()))
            .collect();
        let unfinished: HashSet<_> = (0..)
            .zip(&view.turns)
            .filter(|(_, turn)| !turn.outcome.status.is_final())
            .map(|(n, _)| n)
            .collect();
        let message = Arc::<str>::from(message);
        self.in_each_folder(view, CALL_TIMEOUT, |visit, place| {
            let task = visit.subject.task.as_deref().filter(|_| crowded.contains(&visit.host.name));
            let suffix =
                task.map(|task| task.replace(|c: char| !c.is_alphanumeric() && c != '_', "-"));
            let branch =
                suffix.map_or_else(|| branch.to_owned(), |suffix| format!("{branch}-{suffix}"));
            let (message, is_unfinished) = (message.clone(), unfinished.contains(&visit.index));
            async move {
                if is_unfinished {
                    return Err(Fault::new(
                        Code::NotStarted,
                        "not committed: the turn has not been seen to end",
                    ));
                }
                let commit =
                    checkout::commit(&visit.site, &place.name, place.folder, &branch, &message)
                        .await?;
                Ok(Outcome::ok(
                    json!({"branch": commit.as_ref().map(|_| branch), "commit": commit}),
                ))
            }
        })
        .await
    }
}

impl Report {
    /// Of a report of diffs: each file that several tasks have changed in different ways, from the
    /// same commit, with the indexes of their entries.
    pub fn overlaps(&self) -> Vec<(String, Vec<usize>)> {
        let diffs: Vec<DiffResult> =
            self.entries.iter().map(|it| it.outcome.result_as().unwrap_or_default()).collect();
        let mut touched = std::collections::BTreeMap::<_, Vec<_>>::new();
        for (index, diff) in diffs.iter().enumerate() {
            for file in &diff.files {
                touched.entry((file, &diff.base_commit)).or_default().push(index);
            }
        }
        let differ = |by: &[usize]| {
            by[1..]
                .iter()
                .any(|n| diffs[*n].patch.is_none() || diffs[*n].patch != diffs[by[0]].patch)
        };
        touched
            .into_iter()
            .filter(|(_, by)| differ(by))
            .map(|((file, _), by)| (file.clone(), by))
            .collect()
    }
}
