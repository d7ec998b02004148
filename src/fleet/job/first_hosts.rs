//! Finds the hosts among which a task list with a request id was first divided.
//!
//! A host knows only its own turns. If a repeat of the request were divided among more hosts, the new
//! ones would run tasks that others have run. So each host stores the names of all the first hosts, and
//! a controller that has not seen the request asks for that list.

use std::collections::{BTreeSet, HashMap};

use super::JobManager;
use crate::fleet::{CALL_TIMEOUT, FleetReport, WorkContext};
use crate::inventory::{Host, fold_names};
use crate::protocol::{Fault, FaultCode, RequestId, STATE_PATH, digest};
use crate::session::{LaunchFolder, ShellScript, minify_shell};
use crate::text::{one_line, quote_all};

type HostNames = BTreeSet<String>;

/// For each host that answered, the list that it has stored.
type StoredHostLists = HashMap<String, Option<HostNames>>;

impl JobManager {
    /// The request's first hosts. For a new request, those are all of `selected`.
    pub(in crate::fleet) async fn first_hosts(
        &self,
        request_id: &RequestId,
        selected: &[Host],
    ) -> Result<Vec<Host>, Fault> {
        let names: HostNames = selected.iter().map(|host| host.name.to_string()).collect();
        let known = match self.journal.job_of_request(request_id).await? {
            // The job's fingerprint covers its hosts.
            Some(job) if !job.was_found() => return Ok(selected.to_vec()),
            Some(job) => self.journal.hosts(&job.id).await?,
            None => Vec::new(),
        };
        let found_on: HostNames = known.iter().map(|stored| stored.host.name.to_string()).collect();
        if !found_on.is_subset(&names) {
            return Err(lacks_first_hosts(&found_on));
        }
        let (report, mut stored) = self.exchange_lists(request_id, selected, None).await;
        if stored.values().all(Option::is_none) {
            // The hosts that did not answer could be the first hosts. One dead host among many must
            // not hold up the others, so the request is refused only if half or more are silent,
            // or if the journal has found the job on a silent host.
            let is_half_silent = !stored.is_empty() && 2 * stored.len() <= selected.len();
            if is_half_silent || found_on.iter().any(|host| !stored.contains_key(host)) {
                return Err(cannot_ask(&report));
            }
            let answered = selected.iter().filter(|host| stored.contains_key(host.name.as_str()));
            let answered: Vec<_> = answered.cloned().collect();
            (_, stored) = self.exchange_lists(request_id, &answered, Some(&names)).await;
        }
        let first = agreed_list(&stored)?.unwrap_or(&names);
        if !first.is_subset(&names) {
            return Err(lacks_first_hosts(first));
        }
        tracing::debug!(hosts = folded(first), "the request's first hosts get the tasks");
        Ok(selected.iter().filter(|host| first.contains(host.name.as_str())).cloned().collect())
    }

    /// Reads each host's list, after storing `proposed` on those that have none.
    async fn exchange_lists(
        &self,
        request_id: &RequestId,
        hosts: &[Host],
        proposed: Option<&HostNames>,
    ) -> (FleetReport<()>, StoredHostLists) {
        let exchange = |context: WorkContext| {
            let script = list_script(&digest(&[request_id, context.host.name.as_str()]), proposed);
            async move {
                let output = context.connection.run(script).await?;
                let output =
                    output.checked(FaultCode::Storage, "cannot read the request's first hosts")?;
                let names: HostNames = output.text().lines().map(str::to_owned).collect();
                Ok((context.host.name.to_string(), Some(names).filter(|names| !names.is_empty())))
            }
        };
        let mut fleet = self.fleet.without_reporting();
        // `--timeout` applies to the turns, and not to this call.
        fleet.limits.timeout = None;
        let (report, lists) = fleet.gather(hosts, CALL_TIMEOUT, exchange).await;
        (report, lists.into_iter().flatten().collect())
    }
}

fn list_script(file_name: &str, proposed: Option<&HostNames>) -> ShellScript {
    let path = format!("{STATE_PATH}/deals/{file_name}");
    let arguments = quote_all([path.as_str(), if proposed.is_some() { "store" } else { "read" }]);
    let text = format!("set -- {arguments}\n{}", minify_shell(include_str!("first_hosts.sh")));
    let script = ShellScript::raw_shell(text).in_folder(LaunchFolder::Any);
    let Some(names) = proposed else { return script.at_once() };
    script.input(names.iter().flat_map(|name| [name, "\n"]).collect::<String>().into())
}

/// Controllers that race can store different lists. Tasks were sent only under a list that none of
/// its own hosts contradicts.
fn agreed_list(stored: &StoredHostLists) -> Result<Option<&HostNames>, Fault> {
    let lists: BTreeSet<_> = stored.values().flatten().collect();
    let is_agreed = |list: &&HostNames| {
        list.iter().filter_map(|host| stored.get(host)?.as_ref()).all(|other| other == *list)
    };
    match lists.iter().copied().filter(is_agreed).collect::<Vec<_>>()[..] {
        [] if lists.is_empty() => Ok(None),
        [list] => Ok(Some(list)),
        _ => {
            let lists = lists.into_iter().map(folded).collect::<Vec<_>>().join(" and ");
            let message = format!("the request id was used with different hosts: {lists}");
            Err(Fault::new(FaultCode::RequestConflict, message).hint("choose a new id"))
        }
    }
}

fn lacks_first_hosts(first: &HostNames) -> Fault {
    let message = format!("the request id was first used with the hosts {}", folded(first));
    Fault::new(FaultCode::RequestConflict, message)
        .hint("select all of those to attach to it, or choose a new id")
}

fn cannot_ask(report: &FleetReport<()>) -> Fault {
    let mut silent = report.entries.iter().filter(|entry| entry.outcome.error.is_some());
    let names = silent.clone().map(|entry| entry.subject.host.to_string()).collect();
    let cause = silent.find_map(|entry| entry.outcome.error.clone());
    let cause = cause.expect("a host that did not answer has an error");
    let message = format!(
        "nothing was started: {} may have run these tasks under this request id, and cannot be \
         asked: {cause}",
        folded(&names)
    );
    Fault::new(cause.code, message).hint("try again later; if the id is new, leave those hosts out")
}

fn folded(names: &HostNames) -> String {
    one_line(&fold_names(names.iter().map(String::as_str)), 200)
}
