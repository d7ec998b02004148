//! `pack`: reads a pack once on this machine, installs it on many hosts, and compares what they have.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexSet;
use tempfile::TempDir;

use super::scripts::for_files_only;
use super::{CALL_TIMEOUT, Fleet, FleetReport, HostResult, WorkContext};
use crate::inventory::Host;
use crate::ops::transfer::blocking;
use crate::protocol::packs::{
    LockedItem, PackAddCall, PackAddOptions, PackDiagnosis, PackDrift, PackInspection, PackItem,
    PackListing, PackPlan, PackSource, PackSourceKind, PackWorkspaceCall,
};
use crate::protocol::{Fault, FaultCode, Outcome, RepositorySource, ToyboxMethod};
use crate::text::pluralize;
use crate::toybox::{InspectedPack, inspect_pack};
use crate::workspace::{export_repository, local_head};

impl HostResult for PackInspection {}
impl HostResult for PackPlan {}
impl HostResult for PackListing {}
impl HostResult for PackDiagnosis {}

/// A checked pack whose files are on this machine.
pub struct LocalPack {
    pub contents: InspectedPack,
    /// Holds the files of a pack that was fetched.
    _scratch: Option<TempDir>,
}

impl LocalPack {
    /// `input` is a folder, or else a repository as `--repo` takes it.
    pub async fn open(
        input: &str,
        reference: Option<&str>,
        patience: Duration,
    ) -> Result<Self, Fault> {
        let bad = |why: &str| Fault::new(FaultCode::BadRequest, why);
        let mut folder = Path::new(input).to_owned();
        let mut scratch = None;
        let mut source = PackSource {
            input: input.to_owned(),
            kind: PackSourceKind::Local,
            root: None,
            url: None,
            reference: None,
            commit: None,
        };
        if folder.is_dir() && reference.is_some() {
            return Err(
                bad("--ref needs a repository's URL").hint("file:///PATH names a local one")
            );
        } else if folder.is_dir() {
            source.commit = local_head(&std::path::absolute(&folder).unwrap_or_default()).await;
        } else if folder.exists() || input.starts_with(['.', '/', '~']) {
            return Err(bad(&format!("{input} is not a folder")));
        } else {
            let repository = RepositorySource::parse(input).map_err(|_| {
                bad("a pack is a folder, a git URL, or owner/name on GitHub, and this is none")
            })?;
            let repository = repository.or_at(reference).map_err(bad)?;
            let made =
                tempfile::tempdir().map_err(|error| Fault::storage("TMPDIR".as_ref(), error));
            let name = repository.url.identity();
            let name = Path::new(&name).file_name().unwrap_or("pack".as_ref());
            folder = scratch.insert(made?).path().join(name);
            source.commit = Some(export_repository(&repository, &folder, patience).await?);
            source.kind = PackSourceKind::Github;
            if input.contains(':') || input.matches('/').count() > 1 {
                source.kind = PackSourceKind::Git;
                source.input = repository.url.to_string();
            }
            source.url = Some(repository.url.to_string());
            source.reference = repository.reference;
        }
        let contents = blocking(move || inspect_pack(&folder, source)).await?;
        Ok(Self { contents, _scratch: scratch })
    }

    /// Fails if `--include` or `--exclude` names no item.
    pub fn check_choice(&self, options: &PackAddOptions) -> Result<(), Fault> {
        let items = &self.contents.inspection.items;
        let mut names = options.include.iter().chain(&options.exclude);
        let Some(name) = names.find(|name| !items.iter().any(|item| item.is_named(name))) else {
            return Ok(());
        };
        let keys: Vec<_> = items.iter().map(PackItem::key).collect();
        Err(Fault::new(FaultCode::BadRequest, format!("the pack has no item {name}"))
            .hint(format!("it has {}", keys.join(", "))))
    }

    async fn add(
        self: Arc<Self>,
        context: WorkContext,
        options: PackAddOptions,
    ) -> Result<Outcome<PackPlan>, Fault> {
        let InspectedPack { inspection, files } = &self.contents;
        let applies = options.apply;
        let options = PackAddOptions { apply: false, ..options };
        let mut call = PackAddCall { inspection: inspection.clone(), options, incoming: None };
        let session = context.connection.shared_session().await?;
        let mut plan: PackPlan = session.call(ToyboxMethod::PackAdd, &call).await?;
        if applies && plan.conflicts().next().is_none() {
            // The paths are our own, whatever the host's plan says.
            let mut paths = Vec::new();
            for (item, planned) in inspection.items.iter().zip(&plan.items) {
                let folder = item.kind.destination(&item.name).expect("the name was checked");
                let names = files[&item.key()].iter().filter(|_| planned.action.writes());
                let pair = |name| (item.source_path.join(name), Path::new(&folder).join(name));
                paths.extend(names.map(pair));
            }
            if !paths.is_empty() {
                call.incoming = Some(context.send_incoming(paths).await?);
            }
            call.options.apply = true;
            plan = session.call(ToyboxMethod::PackAdd, &call).await?;
        }
        let count @ 1.. = plan.conflicts().count() else { return Ok(Outcome::ok(plan)) };
        let items = pluralize(count, "item");
        let message =
            format!("the workspace has its own version of {items}, so nothing is installed");
        let hint =
            "--overwrite replaces such items, and keeps a backup; --exclude NAME leaves one out";
        Ok(Outcome::failed(Fault::new(FaultCode::CopiesDiffer, message).hint(hint), plan))
    }
}

impl Fleet {
    pub async fn add_pack(
        &self,
        hosts: &[Host],
        pack: Arc<LocalPack>,
        options: &PackAddOptions,
    ) -> FleetReport<PackPlan> {
        let hosts: Vec<_> = hosts.iter().map(for_files_only).collect();
        let timeout = CALL_TIMEOUT.filter(|_| !options.apply);
        self.each_host(&hosts, timeout, |context| pack.clone().add(context, options.clone())).await
    }

    pub async fn list_packs(
        &self,
        hosts: &[Host],
        call: PackWorkspaceCall,
    ) -> FleetReport<PackListing> {
        let hosts: Vec<_> = hosts.iter().map(for_files_only).collect();
        self.call_each(&hosts, CALL_TIMEOUT, ToyboxMethod::PackList, call).await
    }

    /// A host fails if its files differ from its lock file, or that differs from most hosts'.
    pub async fn diagnose_packs(
        &self,
        hosts: &[Host],
        call: PackWorkspaceCall,
    ) -> FleetReport<PackDiagnosis> {
        let ask = move |WorkContext { connection, .. }: WorkContext| async move {
            let session = connection.shared_session().await?;
            let (diagnosis, listing) = tokio::join!(
                session.call::<PackDiagnosis>(ToyboxMethod::PackDoctor, call.clone()),
                session.call::<PackListing>(ToyboxMethod::PackList, call),
            );
            // The diagnosis says why a lock file cannot be listed.
            Ok((diagnosis?, listing.ok().map(|listing| listing.items)))
        };
        let hosts: Vec<_> = hosts.iter().map(for_files_only).collect();
        let (report, found) =
            self.gather(&hosts, CALL_TIMEOUT, |context| ask.clone()(context)).await;
        let locks: Vec<_> =
            found.iter().flatten().filter_map(|(_, items)| items.as_deref()).collect();
        let usual = usual_versions(&locks);
        let mut found = found.into_iter();
        let report = report.map(|outcome| match found.next().flatten() {
            None => outcome.replace_result(None),
            Some((mut diagnosis, items)) => {
                diagnosis.drift = items.map(|items| drift(&items, &usual)).unwrap_or_default();
                judge(diagnosis)
            }
        });
        self.replay(report).await
    }
}

fn find<'a>(items: &'a [LockedItem], name: &PackDrift) -> Option<&'a LockedItem> {
    items.iter().find(|item| item.kind == name.kind && item.name == name.name)
}

/// For each item, what most hosts have. In a tie, the version that was installed last counts.
fn usual_versions(locks: &[&[LockedItem]]) -> Vec<PackDrift> {
    let names: IndexSet<_> =
        locks.iter().copied().flatten().map(|it| (it.kind, &it.name)).collect();
    let usual = |(kind, name): (_, &String)| {
        let name = name.clone();
        let blank = PackDrift { name, kind, content_hash: None, usual_hash: None, usual_hosts: 0 };
        let mut versions = HashMap::<_, (usize, Option<&String>)>::new();
        for item in locks.iter().map(|items| find(items, &blank)) {
            let (count, latest) = versions.entry(item.map(|it| &it.content_hash)).or_default();
            *count += 1;
            *latest = (*latest).max(item.map(|it| &it.installed_at));
        }
        let most = versions.into_iter().max_by_key(|(hash, rank)| (*rank, *hash));
        let (hash, (usual_hosts, _)) = most.expect("some host has the item");
        PackDrift { usual_hash: hash.cloned(), usual_hosts, ..blank }
    };
    names.into_iter().map(usual).collect()
}

fn drift(items: &[LockedItem], usual: &[PackDrift]) -> Vec<PackDrift> {
    let with_own_hash = |usual: &PackDrift| PackDrift {
        content_hash: find(items, usual).map(|item| item.content_hash.clone()),
        ..usual.clone()
    };
    usual.iter().map(with_own_hash).filter(|it| it.content_hash != it.usual_hash).collect()
}

fn judge(diagnosis: PackDiagnosis) -> Outcome<PackDiagnosis> {
    let PackDiagnosis { missing_destinations, changed_destinations, errors, drift, .. } =
        &diagnosis;
    let files = [&diagnosis.marketplace, &diagnosis.hooks];
    let count = files.iter().filter(|file| file.error.is_some()).count()
        + missing_destinations.len()
        + changed_destinations.len()
        + errors.len()
        + drift.len();
    if count == 0 {
        return Outcome::ok(diagnosis);
    }
    let fault = Fault::new(FaultCode::PackDrift, format!("found {}", pluralize(count, "problem")))
        .hint("`pack add SOURCE --apply` installs a pack again; --overwrite also replaces edits");
    Outcome::failed(fault, diagnosis)
}
