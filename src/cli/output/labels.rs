//! The names of hosts and tasks, and the colours of statuses, as all output shows them.

use console::{StyledObject, style};
use indexmap::IndexMap;

use crate::fleet::ReportSubject;
use crate::inventory::fold_names;
use crate::protocol::Status;
use crate::text::printable;

/// Folds names into ranges: `gpu[01-14]`, and with tasks `gpu[01-14]/lint` or `gpu01/[1-3]`.
pub fn subject_names<'a>(subjects: impl IntoIterator<Item = &'a ReportSubject>) -> String {
    let mut tasks_by_host = IndexMap::<_, Vec<_>>::new();
    for ReportSubject { host, task } in subjects {
        tasks_by_host.entry(host.as_str()).or_default().extend(task.as_deref());
    }
    let mut hosts_by_tasks = IndexMap::<_, Vec<_>>::new();
    for (host, tasks) in tasks_by_host {
        hosts_by_tasks.entry(tasks).or_default().push(host);
    }
    let braced = |names: String| {
        if names.contains(',') && !names.ends_with(']') { format!("{{{names}}}") } else { names }
    };
    let groups = hosts_by_tasks.into_iter().map(|(tasks, hosts)| match tasks.is_empty() {
        true => fold_names(hosts),
        false => format!("{}/{}", braced(fold_names(hosts)), braced(printable(&fold_names(tasks)))),
    });
    groups.collect::<Vec<_>>().join(",")
}

pub(super) fn paint<T>(status: Status, text: T) -> StyledObject<T> {
    match status {
        Status::Ok => style(text).green(),
        Status::Failed | Status::Unreachable | Status::TimedOut => style(text).red(),
        Status::Blocked | Status::Unknown | Status::NeedsInput | Status::Canceled => {
            style(text).yellow()
        }
        Status::Queued | Status::Running => style(text).cyan(),
        Status::Skipped => style(text).dim(),
    }
}
