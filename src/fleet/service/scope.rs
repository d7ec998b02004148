//! The hosts that a server may use: those it was started with, minus any that the inventory has
//! since disabled, removed or pointed at another machine. This is the only watcher of the inventory.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use crate::fleet::job::JobSelection;
use crate::inventory::{self, Host, HostName, HostSelection};
use crate::protocol::{Fault, FaultCode};

const INVENTORY_POLL_PERIOD: Duration = Duration::from_millis(250);

pub struct HostScope {
    /// Selects the whole inventory, since the server's own pattern may name a host that is gone.
    whole_inventory: Option<HostSelection>,
    members: Vec<ScopeMember>,
    last_seen: Mutex<Arc<Vec<Host>>>,
    leases: Mutex<HashMap<HostName, CancellationToken>>,
}

struct ScopeMember {
    host: Host,
    /// False for `local` and the hosts of `--ssh`, which no edit of the inventory can remove.
    is_listed: bool,
}

impl HostScope {
    pub(super) fn new(selection: &HostSelection) -> Result<Self, Fault> {
        let hosts = selection.hosts()?;
        let whole_inventory = selection.inventory_path().map(|file| HostSelection {
            inventory: Some(std::path::absolute(file).unwrap_or_else(|_| file.to_owned())),
            pattern: None,
            ssh: Vec::new(),
            ..selection.clone()
        });
        let listed = by_name(whole_inventory.iter().flat_map(|all| all.reread(&hosts)).flatten());
        let is_listed = |host: &Host| listed.get(&host.name) == Some(host);
        let member = |host: &Host| ScopeMember { host: host.clone(), is_listed: is_listed(host) };
        let members = hosts.iter().map(member).collect();
        let hosts = hosts.into_iter().map(Host::with_absolute_cwd).collect();
        let last_seen = Mutex::new(Arc::new(hosts));
        Ok(Self { whole_inventory, members, last_seen, leases: Mutex::default() })
    }

    /// Reads the inventory, and returns the usable hosts with their current settings, if any.
    pub fn hosts(&self) -> Result<Vec<Host>, Fault> {
        let has_listed = self.members.iter().any(|member| member.is_listed);
        let original = self.members.iter().map(|member| &member.host);
        let mut listed = match &self.whole_inventory {
            Some(selection) if has_listed => by_name(selection.reread(original)?),
            _ => HashMap::new(),
        };
        let current = |ScopeMember { host, is_listed }: &ScopeMember| match is_listed {
            true => listed.remove(&host.name).filter(|current| current.is_same_machine(host)),
            false => Some(host.clone()),
        };
        let hosts = self.members.iter().filter_map(current);
        Ok(hosts.filter(|host| !host.disabled).map(Host::with_absolute_cwd).collect())
    }

    /// Those of [`Self::hosts`] that the pattern selects. Fails if there are none.
    pub fn select(&self, pattern: &str) -> Result<Vec<Host>, Fault> {
        let mut hosts = self.hosts()?;
        // Match against dropped hosts too, so that a pattern which names one still selects the rest.
        let usable: HashSet<_> = hosts.iter().map(|host| &host.name).collect();
        let original = self.members.iter().map(|member| &member.host);
        let dropped = original.filter(|host| !usable.contains(&host.name));
        let known: Vec<_> = hosts.iter().chain(dropped).cloned().collect();
        let selected = inventory::select_by_pattern(pattern, &known)?;
        let names: HashSet<_> = selected.iter().collect();
        hosts.retain(|host| names.contains(&host.name));
        if hosts.is_empty() {
            let names = inventory::fold_names(selected.iter().map(HostName::as_str));
            let message = format!("{names}: disabled, removed or moved since this server started");
            return Err(Fault::new(FaultCode::BadRequest, message));
        }
        Ok(hosts)
    }

    /// The hosts as the watcher last saw them. The `Arc` is replaced only when they change.
    pub fn last_seen(&self) -> Arc<Vec<Host>> {
        self.last_seen.lock().unwrap().clone()
    }

    pub fn inventory_file(&self) -> Option<&Path> {
        self.whole_inventory.as_ref()?.inventory_path()
    }

    /// A token that is canceled with `parent`, or when the host leaves the scope.
    pub(super) fn lease(&self, name: &HostName, parent: &CancellationToken) -> CancellationToken {
        let mut leases = self.leases.lock().unwrap();
        leases.entry(name.clone()).or_insert_with(|| parent.child_token()).clone()
    }

    /// Narrows a job to the server's hosts, and applies their current settings for Codex. The job
    /// keeps its own workspace and toybox. Returns the server's hosts.
    pub(super) fn confine(
        &self,
        selection: &mut JobSelection,
    ) -> Result<HashMap<HostName, Host>, Fault> {
        let current = by_name(self.hosts()?);
        let ours = selection.hosts.iter().filter(|host| {
            current.get(&host.name).is_some_and(|current| current.is_same_machine(host))
        });
        selection.keep_hosts(&ours.map(|host| host.name.clone()).collect());
        if selection.turns.is_empty() {
            let job = &selection.job.id;
            let message = format!("job {job} has no task on the hosts of this server");
            return Err(Fault::new(FaultCode::NotFound, message)
                .hint(format!("a person can see it with `codex-fleet job show {job}`")));
        }
        for host in &mut selection.hosts {
            let Host { turn, notify, launch, .. } = current[&host.name].clone();
            host.turn = turn;
            host.notify = notify;
            host.launch.env = launch.env;
            host.launch.codex_command = launch.codex_command;
            host.launch.codex_args = launch.codex_args;
        }
        Ok(current)
    }

    /// Polls the inventory, cancels the leases of hosts that leave, and passes the rest to `on_read`.
    /// A file that is unreadable or has just changed may be half saved, so it drops no host.
    pub(super) async fn watch_inventory(&self, on_read: impl Fn(&[Host])) {
        let Some(file) = self.inventory_file() else { return };
        let read_stamp = || {
            let metadata = file.metadata().ok()?;
            Some((metadata.ino(), metadata.len(), metadata.ctime(), metadata.ctime_nsec()))
        };
        let mut previous_stamp = None;
        let mut applied_stamp = None;
        loop {
            tokio::time::sleep(INVENTORY_POLL_PERIOD).await;
            let stamp = read_stamp();
            if std::mem::replace(&mut previous_stamp, stamp) == stamp
                && applied_stamp != stamp
                && let Ok(hosts) = self.hosts()
                && read_stamp() == stamp
            {
                applied_stamp = stamp;
                on_read(&hosts);
                self.apply(hosts);
            }
        }
    }

    fn apply(&self, hosts: Vec<Host>) {
        let names: HashSet<_> = hosts.iter().map(|host| &host.name).collect();
        for (name, lease) in self.leases.lock().unwrap().extract_if(|name, _| !names.contains(name))
        {
            tracing::debug!(host = %name, "stopping the server's turns: the inventory dropped the host");
            lease.cancel();
        }
        let mut last_seen = self.last_seen.lock().unwrap();
        if **last_seen != hosts {
            *last_seen = Arc::new(hosts);
        }
    }
}

fn by_name(hosts: impl IntoIterator<Item = Host>) -> HashMap<HostName, Host> {
    hosts.into_iter().map(|host| (host.name.clone(), host)).collect()
}
