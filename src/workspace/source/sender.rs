//! Gets a source into a host's cache by the cheapest way that works. It receives the source and a
//! host, and returns warnings about whatever the task must start without.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::sync::{Arc, Mutex};

use tokio::sync::{OnceCell, Semaphore};

use super::fetch::{FetchOptions, fetch, is_stall, missing_parts, start_ref, url_ending};
use super::holder::CacheHolder;
use super::local_checkout::snapshot_cache;
use super::script::{ScriptFacts, this_machine};
use super::transfer::{OutgoingCode, PackStore};
use crate::protocol::{
    CheckoutSource, CodeSource, Fault, FaultCode, Refetch, RepositorySource, RepositoryUrl,
};
use crate::session::{HostConnection, LaunchFolder, TransferMeter};

/// The most repositories that this machine fetches at once.
const LOCAL_FETCHES: usize = 8;

/// Sends the sources of one command. Each is sent once to a host, and fetched once on this machine.
pub struct SourceSender {
    /// The URLs that came with credentials, which the journal's copy of a source lacks.
    logins: HashMap<String, RepositoryUrl>,
    sent: OnceEach<(String, CodeSource, CacheHolder), ()>,
    fetched: OnceEach<RepositorySource, Result<ScriptFacts, Fault>>,
    /// Each host and server for which a fetch has hung, so that the next one is not waited for.
    stalled: Mutex<HashSet<(String, String)>>,
    fetch_permits: Semaphore,
    packs: PackStore,
}

#[derive(Clone, Copy)]
pub struct SourceDestination<'a> {
    /// The host's name, which is unique within the command.
    pub host: &'a str,
    pub connection: &'a HostConnection,
    pub holder: &'a CacheHolder,
    pub meter: &'a TransferMeter,
}

struct OnceEach<K, V>(Mutex<HashMap<K, Arc<OnceCell<V>>>>);

impl<K: Eq + Hash, V> OnceEach<K, V> {
    fn cell(&self, key: K) -> Arc<OnceCell<V>> {
        self.0.lock().expect("no holder panics").entry(key).or_default().clone()
    }
}

impl SourceSender {
    pub fn new<'a>(sources: impl Iterator<Item = &'a CodeSource>) -> Self {
        let logins =
            sources.filter_map(CodeSource::push_url).filter(|url| url.credentials().is_some());
        Self {
            logins: logins.map(|url| (url.to_string(), url.clone())).collect(),
            sent: OnceEach(Mutex::default()),
            fetched: OnceEach(Mutex::default()),
            stalled: Mutex::default(),
            fetch_permits: Semaphore::new(LOCAL_FETCHES),
            packs: PackStore::default(),
        }
    }

    pub async fn send(
        &self,
        source: &CodeSource,
        to: SourceDestination<'_>,
    ) -> Result<Vec<String>, Fault> {
        let mut warnings = Vec::new();
        let send = async {
            match source {
                CodeSource::Checkout(checkout) => self.transfer(&checkout.into(), to).await?,
                CodeSource::Repository(repository) => {
                    warnings = self.send_repository(repository, to).await?;
                }
            }
            Ok::<_, Fault>(())
        };
        let sent = self.sent.cell((to.host.to_owned(), source.clone(), to.holder.clone()));
        sent.get_or_try_init(|| send).await?;
        Ok(warnings)
    }

    async fn send_repository(
        &self,
        source: &RepositorySource,
        to: SourceDestination<'_>,
    ) -> Result<Vec<String>, Fault> {
        let hold = &to.holder.name();
        let patience = to.connection.options().connect_timeout;
        let fetch_on_host = |accepts_missing| {
            let folder = LaunchFolder::Workspace;
            let options = FetchOptions { hold, folder, login: None, accepts_missing, patience };
            fetch(to.connection, source, options)
        };
        let server = source.url.identity().split('/').next().unwrap_or_default().to_owned();
        let route = (to.host.to_owned(), server);
        let stalled = || self.stalled.lock().expect("no holder panics");
        let mut host_fault = None;
        if !stalled().contains(&route) {
            match fetch_on_host(false).await {
                Ok(fetched) if fetched.all("missing").is_empty() => return Ok(Vec::new()),
                Ok(_) => {}
                Err(fault) if fault.code != FaultCode::GitFailed => return Err(fault),
                Err(fault) if source.refetch == Refetch::Always => {
                    let hint = "each run fetches on the host, so the host needs access of its own";
                    return Err(fault.hint(hint));
                }
                Err(fault) => {
                    stalled().extend(is_stall(&fault).then_some(route));
                    host_fault = Some(fault);
                }
            }
        }
        tracing::info!(?host_fault, "the host cannot fetch it all, so this machine fetches");

        let fetch_here = async {
            let _permit = self.fetch_permits.acquire().await;
            let options = FetchOptions {
                hold,
                folder: LaunchFolder::Any,
                login: self.logins.get(source.url.as_str()),
                accepts_missing: true,
                patience: 4 * patience,
            };
            fetch(&this_machine(), source, options).await
        };
        let fetched = self.fetched.cell(source.clone());
        match (fetched.get_or_init(|| fetch_here).await, host_fault) {
            (Ok(fetched), _) => {
                self.transfer(&fetched_code(source, fetched)?, to).await?;
                Ok(missing_parts(source, fetched))
            }
            (Err(_), None) => Ok(missing_parts(source, &fetch_on_host(true).await?)),
            (Err(fault), Some(host_fault)) => Err(neither_can_fetch(fault, &host_fault)),
        }
    }

    async fn transfer(&self, code: &OutgoingCode, to: SourceDestination<'_>) -> Result<(), Fault> {
        self.packs.send(to.connection, code, &to.holder.name(), to.meter).await
    }
}

fn neither_can_fetch(here: &Fault, on_host: &Fault) -> Fault {
    let fault = here.clone().hint(
        "neither the host nor this machine can fetch it without a prompt; try `git ls-remote URL` here",
    );
    match on_host.message.split_once('\n').filter(|_| on_host.message != here.message) {
        Some((_, reason)) => fault.quoting(&format!("On the host: {reason}")),
        None => fault,
    }
}

fn fetched_code(source: &RepositorySource, fetched: &ScriptFacts) -> Result<OutgoingCode, Fault> {
    Ok(OutgoingCode {
        local_cache: source.cache_name(),
        host_cache: source.cache_name(),
        commits: [vec![fetched.required("commit")?], fetched.all("nested")].concat(),
        refs: fetched.refs(),
        start_ref: start_ref(source),
        shallow: fetched.all("shallow"),
        lfs_folders: fetched.all("lfs"),
        clone_signs: vec![url_ending(&source.url)],
    })
}

impl From<&CheckoutSource> for OutgoingCode {
    fn from(checkout: &CheckoutSource) -> Self {
        let ending = checkout.url.as_ref().map_or_else(|| checkout.cache.clone(), url_ending);
        Self {
            local_cache: snapshot_cache(&checkout.path),
            host_cache: checkout.cache.clone(),
            commits: [std::slice::from_ref(&checkout.snapshot), &checkout.nested].concat(),
            refs: checkout.refs.clone(),
            start_ref: String::new(),
            shallow: checkout.shallow.clone(),
            lfs_folders: checkout.lfs_folders.clone(),
            clone_signs: [&[ending][..], &checkout.landmarks].concat(),
        }
    }
}
