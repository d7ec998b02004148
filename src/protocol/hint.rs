//! Advice for the user: text, and the commands of ours that it suggests.
//!
//! The code that gives advice does not know how the user chose the hosts, and often not the job. So
//! it names a [`SuggestedCommand`], and the command line completes that when it prints the hint.

use std::fmt;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use crate::text::quote;

/// Joins text and suggested commands: `hint!["run ", Install, " on these hosts"]`.
macro_rules! hint {
    [$($part:expr),+ $(,)?] => {{
        #[allow(unused_imports)]
        use $crate::protocol::SuggestedCommand::*;
        $crate::protocol::Hint::default()$(.then($part))+
    }};
}
pub(crate) use hint;

/// In JSON it is one string, with no command completed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "StoredHint", into = "String")]
pub struct Hint(Vec<HintPart>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum HintPart {
    Text(String),
    Command(SuggestedCommand),
}

#[derive(Deserialize)]
struct StoredHint(String);

/// A command that needs the user's hosts or job before it can be run. A variant's name spells its
/// command, apart from the cases that [`Self::completed`] lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::EnumIter, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case")]
pub enum SuggestedCommand {
    AppModelList,
    AppThreadList,
    Preflight,
    Install,
    InstallCodex,
    Login,
    HostsList,
    HostsTrust,
    WorkspaceMethods,
    DeferredList,
    DeferredCollect,
    DeferredPrune,
    DeferredRunDue,
    ScheduleList,
    InstallService,
    DelegateList,
    DelegateRead,
    JobList,
    JobShow,
    JobWait,
    JobReply,
    JobDeny,
    JobCancel,
    JobRetry,
    JobRerun,
    JobDiff,
    JobApply,
    JobCommit,
    GitStatusInJob,
}

/// What the user's own command acted on, with which a suggested command is completed.
#[derive(Clone, Default)]
pub struct HintContext {
    /// The arguments that choose the hosts.
    pub hosts: Vec<String>,
    pub job: Option<super::JobId>,
}

impl HintContext {
    /// A command line that acts on the user's hosts, in backquotes.
    pub fn on_hosts(&self, command: &str) -> String {
        let hosts: String = self.hosts.iter().map(|word| quote(word) + " ").collect();
        format!("`codex-fleet {hosts}{command}`")
    }

    fn on_job(&self, verb: &str, options: &str) -> String {
        let job = self.job.as_ref().map(|job| format!(" {job}")).unwrap_or_default();
        format!("`codex-fleet job {verb}{job}{options}`")
    }
}

impl SuggestedCommand {
    pub fn completed(self, context: &HintContext) -> String {
        let words = self.as_ref().replace('-', " ");
        match (self, words.strip_prefix("job ")) {
            (Self::AppModelList, _) => context.on_hosts("app model/list"),
            (Self::InstallCodex, _) => context.on_hosts("install --codex"),
            (Self::AppThreadList, _) => context.on_hosts("app thread/list"),
            (Self::DeferredRunDue, _) => context.on_hosts("deferred run-due"),
            (Self::InstallService, _) => context.on_hosts("install --service"),
            (Self::JobRerun, _) => context.on_job("retry", " --rerun"),
            (Self::JobCommit, _) => context.on_job("commit", " --branch NAME -m TEXT"),
            (Self::GitStatusInJob, _) => {
                let job = context.job.as_deref().unwrap_or("JOB");
                format!("`codex-fleet exec --job {job} -- git status`")
            }
            (Self::JobList, _) | (_, None) => context.on_hosts(&words),
            (_, Some(verb)) => context.on_job(verb, ""),
        }
    }
}

impl Hint {
    /// This hint, followed by more text, a command or another hint.
    #[must_use]
    pub fn then(mut self, more: impl Into<Self>) -> Self {
        for part in more.into().0 {
            match (self.0.last_mut(), part) {
                (Some(HintPart::Text(text)), HintPart::Text(more)) => *text += &more,
                (_, part) => self.0.push(part),
            }
        }
        self
    }

    /// The hint with each command ready to run.
    pub fn completed(&self, context: &HintContext) -> String {
        let part = |part: &HintPart| match part {
            HintPart::Command(command) => command.completed(context),
            // The command before these words names the hosts itself.
            HintPart::Text(text) if !context.hosts.is_empty() => {
                text.strip_prefix(" on these hosts").unwrap_or(text).to_owned()
            }
            HintPart::Text(text) => text.clone(),
        };
        self.0.iter().map(part).collect()
    }

    /// The same hint, with `change` applied to its text and not to its commands.
    #[must_use]
    pub fn map_text(&self, change: impl Fn(&str) -> String) -> Self {
        let part = |part: &HintPart| match part {
            HintPart::Text(text) => HintPart::Text(change(text)),
            command => command.clone(),
        };
        Self(self.0.iter().map(part).collect())
    }
}

impl fmt::Display for Hint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.completed(&HintContext::default()))
    }
}

impl From<Hint> for String {
    fn from(hint: Hint) -> Self {
        hint.to_string()
    }
}

impl From<String> for Hint {
    fn from(text: String) -> Self {
        Self(Vec::from_iter((!text.is_empty()).then_some(HintPart::Text(text))))
    }
}

impl From<&str> for Hint {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<SuggestedCommand> for Hint {
    fn from(command: SuggestedCommand) -> Self {
        Self(vec![HintPart::Command(command)])
    }
}

impl From<StoredHint> for Hint {
    /// Reverses [`Hint::to_string`], for a hint from a host or from the journal.
    fn from(StoredHint(text): StoredHint) -> Self {
        static COMMANDS: LazyLock<Vec<(SuggestedCommand, String)>> = LazyLock::new(|| {
            <SuggestedCommand as strum::IntoEnumIterator>::iter()
                .map(|command| (command, command.completed(&HintContext::default())))
                .collect()
        });
        let mut hint = Self::default();
        let mut copied = 0;
        for (start, _) in text.match_indices("`codex-fleet ") {
            let found = COMMANDS.iter().find(|(_, words)| text[start..].starts_with(words));
            if let Some((command, words)) = found.filter(|_| start >= copied) {
                hint = hint.then(&text[copied..start]).then(*command);
                copied = start + words.len();
            }
        }
        hint.then(&text[copied..])
    }
}

#[cfg(test)]
mod tests {
    use strum::IntoEnumIterator;

    use super::*;

    #[test]
    fn a_command_is_completed_with_the_hosts_or_the_job() {
        let context = HintContext { hosts: vec!["-H".into(), "a*".into()], job: Some("k7".into()) };
        let hint =
            hint!["run ", Install, " on these hosts, or ", JobRerun, "; `codex-fleet job wait`"];
        assert_eq!(
            hint.completed(&context),
            "run `codex-fleet -H 'a*' install`, or `codex-fleet job retry k7 --rerun`; `codex-fleet job wait`"
        );
    }

    #[test]
    fn every_command_survives_being_stored_as_text() {
        for command in SuggestedCommand::iter() {
            let hint = hint![command, " or `codex-fleet job show other`, then ", command];
            assert_eq!(serde_json::from_value::<Hint>(hint.to_string().into()).unwrap(), hint);
        }
    }
}
