//! Sends code from this machine to a host's cache, in one exchange with `sh/receive.sh`. The host says
//! what it has, and gets one pack of the rest. Hosts that have the same things share that pack.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use futures::StreamExt;
use indexmap::IndexSet;
use tempfile::TempPath;
use tokio::sync::OnceCell;

use super::lfs_archive::{lfs_archive, read_file};
use super::script::{CacheScript, ScriptListener, this_machine};
use crate::protocol::Fault;
use crate::session::{HostConnection, InputStream, LaunchFolder, TransferMeter};
use crate::workspace::change::ObjectId;
use crate::workspace::parse;

/// The most commits of a host that a pack is made against.
const HAVE_LIMIT: usize = 200;

/// How many packs stay on disk for hosts that may come later.
const IDLE_PACKS: usize = 8;

/// Code that this machine has, and what a host needs to know to receive it.
pub(super) struct OutgoingCode {
    /// The names of the caches on this machine and on the host.
    pub local_cache: String,
    pub host_cache: String,
    /// The commit that turns start from, and then those of its submodules.
    pub commits: Vec<String>,
    pub refs: BTreeMap<String, String>,
    /// The ref that is moved to the first commit once everything has arrived.
    pub start_ref: String,
    pub shallow: Vec<String>,
    pub lfs_folders: Vec<String>,
    /// The arguments of `is_same_repository`.
    pub clone_signs: Vec<String>,
}

type SharedPack = Arc<OnceCell<TempPath>>;

/// The objects that are wanted, and the commits that a host has.
type PackKey = (Vec<String>, Vec<String>);

/// The packs of one command.
#[derive(Default)]
pub(super) struct PackStore(Mutex<HashMap<PackKey, SharedPack>>);

impl PackStore {
    pub async fn send(
        &self,
        connection: &HostConnection,
        code: &OutgoingCode,
        hold: &str,
        meter: &TransferMeter,
    ) -> Result<(), Fault> {
        let (input, parts) = futures::channel::mpsc::unbounded::<InputStream>();
        let script = code.receiving_script(hold).in_folder(LaunchFolder::Workspace);
        let (script, mut listener) =
            ScriptListener::attach(script.dialogue(meter.counting(parts.flatten().boxed())));
        let answer = async {
            let input = input;
            // A send fails only if the script has ended, and its exit then gives the reason.
            let send = |(part, size)| {
                meter.expect(size);
                drop(input.unbounded_send(part));
            };
            let Some(haves) = read_ids(&mut listener).await? else { return Ok(()) };
            let pack = self.pack(code, haves).await?;
            let path = pack.get().expect("the pack has been made");
            let size = path.metadata().map_err(|error| Fault::storage(path, error))?.len();
            tracing::debug!(size, "sending a pack");
            send((read_file(path.to_path_buf()), size));
            if let Some(missing) = read_ids(&mut listener).await?.filter(|ids| !ids.is_empty()) {
                send(lfs_archive(&code.lfs_folders, &missing));
            }
            drop(input);
            while listener.listen().await? {}
            Ok(())
        };
        match tokio::try_join!(connection.run(script), answer)?.0.code {
            0 => Ok(()),
            _ => Err(listener.fault("the host could not store the code")),
        }
    }

    async fn pack(&self, code: &OutgoingCode, mut haves: Vec<String>) -> Result<SharedPack, Fault> {
        haves.truncate(HAVE_LIMIT);
        let wanted: Vec<_> = code.commits.iter().chain(code.refs.values()).cloned().collect();
        let script = CacheScript::new(&code.local_cache, "", include_str!("sh/pack.sh"))
            .set("shallow", &code.shallow.join(" "))
            .set("haves", &haves.join(" "))
            .call(std::iter::once("make_pack").chain(wanted.iter().map(String::as_str)));
        let pack = {
            let mut packs = self.0.lock().expect("no holder panics");
            if packs.len() > IDLE_PACKS {
                packs.retain(|_, pack| Arc::strong_count(pack) > 1);
            }
            packs.entry((wanted, haves)).or_default().clone()
        };
        let make = async || {
            let path = script.run(&this_machine(), "cannot pack the code on this machine").await?;
            let path = std::path::PathBuf::from(parse::text(&path));
            TempPath::try_from_path(&path).map_err(|error| Fault::storage(&path, error))
        };
        pack.get_or_try_init(make).await?;
        Ok(pack)
    }
}

impl OutgoingCode {
    fn receiving_script(&self, hold: &str) -> CacheScript {
        let format = if self.commits[0].len() == 40 { "sha1" } else { "sha256" };
        let refs: Vec<_> = self.refs.iter().map(|(name, id)| format!("{id} {name}")).collect();
        let signs = self.clone_signs.iter().map(String::as_str);
        CacheScript::new(&self.host_cache, hold, include_str!("sh/receive.sh"))
            .set("commits", &self.commits.join(" "))
            .set("refs", &refs.join("\n"))
            .set("start_ref", &self.start_ref)
            .set("shallow", &self.shallow.join(" "))
            .flag("has_lfs", !self.lfs_folders.is_empty())
            .call(["open_cache", format].into_iter().chain(signs))
            .call(["receive"])
    }
}

/// Reads a list of ids up to its empty line, without repeats. `None` if the script ends first.
async fn read_ids(listener: &mut ScriptListener) -> Result<Option<Vec<String>>, Fault> {
    while listener.stdout.first() != Some(&b'\n') && !listener.stdout.ends_with(b"\n\n") {
        if !listener.listen().await? {
            return Ok(None);
        }
    }
    let ids = ObjectId::parse_all(&std::mem::take(&mut listener.stdout))?;
    let ids: IndexSet<_> = ids.iter().map(ObjectId::to_string).collect();
    Ok(Some(ids.into_iter().collect()))
}
