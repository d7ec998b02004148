//! Which hosts a repeatable task list is dealt to.
//!
//! A host knows only its own turns. If a repeated request were dealt to more hosts than the first
//! time, the new ones would run tasks that others have run. So each host stores the names of all
//! hosts of the first deal, and a controller that has not seen the request asks for them.

use std::collections::{BTreeSet, HashMap};

use bytes::Bytes;

use super::Jobs;
use crate::fleet::{CALL_TIMEOUT, Report, Visit};
use crate::inventory::{Host, fold};
use crate::protocol::{Code, Fault, STATE_PATH, digest};
use crate::session::{Folder, Script};
use crate::text::one_line;

type HostNames = BTreeSet<String>;

/// For each host that answered, the deal that it has stored.
type StoredDeals = HashMap<String, Option<HostNames>>;

impl Jobs {
    /// The hosts of the request's first deal. If it is new, they are all that are `selected`.
    pub(super) async fn hosts_of_deal(
        &self,
        request_id: &str,
        selected: &[Host],
    ) -> Result<Vec<Host>, Fault> {
        let names: HostNames = selected.iter().map(|host| host.name.to_string()).collect();
        let mut found_on = HostNames::new();
        match self.journal.job_of_request(request_id).await? {
            // The job's fingerprint covers its hosts.
            Some(job) if !job.was_found() => return Ok(selected.to_vec()),
            Some(job) => {
                let hosts = self.journal.hosts(&job.id).await?;
                found_on.extend(hosts.iter().map(|stored| stored.host.name.to_string()));
            }
            None => {}
        }
        if !found_on.is_subset(&names) {
            return Err(lacks_first_hosts(&found_on));
        }
        let (report, mut stored) = self.exchange_deals(request_id, selected, None).await;
        if stored.values().all(Option::is_none) {
            if found_on.iter().any(|host| !stored.contains_key(host)) {
                return Err(cannot_ask(&report));
            }
            // The silent hosts could be all of the first deal. One dead host among many must not
            // hold up the others, so that is believed only if they are not a minority.
            if !stored.is_empty() && 2 * stored.len() <= selected.len() {
                return Err(cannot_ask(&report));
            }
            let answered = selected.iter().filter(|host| stored.contains_key(host.name.as_str()));
            let answered: Vec<_> = answered.cloned().collect();
            (_, stored) = self.exchange_deals(request_id, &answered, Some(&names)).await;
        }
        let deal = agreed_deal(&stored)?.unwrap_or(&names);
        if !deal.is_subset(&names) {
            return Err(lacks_first_hosts(deal));
        }
        tracing::debug!(hosts = listed(deal), "dealing the tasks to the request's first hosts");
        Ok(selected.iter().filter(|host| deal.contains(host.name.as_str())).cloned().collect())
    }

    /// Reads each host's deal, after storing `proposed` on those that have none.
    async fn exchange_deals(
        &self,
        request_id: &str,
        hosts: &[Host],
        proposed: Option<&HostNames>,
    ) -> (Report<()>, StoredDeals) {
        let proposed: Option<Bytes> = proposed
            .map(|names| names.iter().flat_map(|name| [name, "\n"]).collect::<String>().into());
        let exchange = |visit: Visit| {
            let script = deal_script(&digest(&[request_id, visit.host.name.as_str()]), &proposed);
            async move {
                let output = visit.site.run(script).await?;
                let output =
                    output.checked(Code::Storage, "cannot read the request's first hosts")?;
                let names: HostNames = output.text().lines().map(str::to_owned).collect();
                Ok((visit.host.name.to_string(), Some(names).filter(|names| !names.is_empty())))
            }
        };
        let mut fleet = self.fleet.aside();
        // `--timeout` is the limit of the turns.
        fleet.limits.timeout = None;
        let (report, deals) = fleet.gather(hosts, CALL_TIMEOUT, exchange).await;
        (report, deals.into_iter().flatten().collect())
    }
}

/// A link is made whole and only once, on NFS too. A host that cannot store it prints nothing.
fn deal_script(name: &str, proposed: &Option<Bytes>) -> Script {
    let store = r#"umask 077; mkdir -p "${deal%/*}" && draft=$(mktemp "$deal.XXXXXX") && {
        cat >"$draft" && ln "$draft" "$deal"; rm -f "$draft"; }"#;
    let store = if proposed.is_some() { store } else { "" };
    let text = format!(
        r#"deal="$HOME/{STATE_PATH}/deals/{name}"
        {store}
        [ ! -e "$deal" ] || cat "$deal""#
    );
    let script = Script::raw_shell(text).in_folder(Folder::Any);
    match proposed {
        Some(names) => script.input(names.clone()),
        None => script,
    }
}

/// Controllers that race can leave different deals. Tasks were dealt only by one that none of its
/// own hosts contradicts.
fn agreed_deal(stored: &StoredDeals) -> Result<Option<&HostNames>, Fault> {
    let deals: BTreeSet<_> = stored.values().flatten().collect();
    let is_agreed = |deal: &&HostNames| {
        deal.iter().filter_map(|host| stored.get(host)?.as_ref()).all(|other| other == *deal)
    };
    match deals.iter().copied().filter(is_agreed).collect::<Vec<_>>()[..] {
        [] if deals.is_empty() => Ok(None),
        [deal] => Ok(Some(deal)),
        _ => {
            let deals: Vec<_> = deals.into_iter().map(listed).collect();
            let message =
                format!("the request id was used with different hosts: {}", deals.join(" and "));
            Err(Fault::new(Code::RequestConflict, message).hint("choose a new id"))
        }
    }
}

fn lacks_first_hosts(first: &HostNames) -> Fault {
    let message = format!("the request id was first used with the hosts {}", listed(first));
    Fault::new(Code::RequestConflict, message)
        .hint("select all of those to attach to it, or choose a new id")
}

fn cannot_ask(report: &Report<()>) -> Fault {
    let mut silent = report.entries.iter().filter(|entry| entry.outcome.error.is_some());
    let names = silent.clone().map(|entry| entry.subject.host.to_string()).collect();
    let cause = silent.find_map(|entry| entry.outcome.error.clone());
    let cause = cause.expect("a host that did not answer has an error");
    let message = format!(
        "nothing was started: {} may have run these tasks under this request id, and cannot be \
         asked: {cause}",
        listed(&names)
    );
    Fault::new(cause.code, message).hint("try again later; if the id is new, leave those hosts out")
}

fn listed(names: &HostNames) -> String {
    one_line(&fold(names.iter().map(String::as_str)), 200)
}
