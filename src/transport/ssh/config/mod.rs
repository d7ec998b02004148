//! Applies ssh_config to a target, and returns the [`HopOptions`] of each hop. We ask the user's
//! `ssh -G`, because the libraries get `Match` wrong. That costs more than the rest of a
//! connection, so hosts that must get the same output share one run.

mod account;
mod keywords;
mod openssh;
mod options;
mod parsed;
mod release;
mod resolved;
mod tokens;
pub mod tree;

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use dashmap::DashMap;
use futures::future::BoxFuture;
use tokio::sync::{OnceCell, Semaphore};

use self::account::LocalAccount;
use self::openssh::SshProgram;
pub use self::options::{AddressFamily, HopOptions, HopProxy, HopRole, NewKeyPolicy};
use self::parsed::ParsedConfig;
pub use self::release::{OpenSshRelease, release};
use self::resolved::{ResolvedConfig, SshConfigLine};
use self::tokens::expand_path;
use super::faults::bad_config;
use super::timer::ConnectTimer;
use super::{ControllerEnv, SshConfigSource, SshTarget};
use crate::protocol::Fault;

const JUMP_LIMIT: usize = 8;
const PROCESSES_AT_ONCE: usize = 32;
/// Hosts may differ in these and still share a run, since `ssh -G` only repeats their values.
const PER_HOST_KEYWORDS: [&str; 3] = ["hostname", "port", "user"];
/// `%` tokens under these keywords do not prevent sharing: we expand them, or never use them.
const UNEXPANDED_KEYWORDS: [&str; 7] = [
    "identityfile",
    "certificatefile",
    "proxycommand",
    "proxyjump",
    "controlpath",
    "localcommand",
    "remotecommand",
];

pub struct ConfigResolver {
    env: Arc<ControllerEnv>,
    account: OnceLock<LocalAccount>,
    ssh: OnceLock<Result<Option<SshProgram>, Fault>>,
    configs: DashMap<SshConfigSource, Arc<ConfigCache>>,
    processes: Semaphore,
}

/// One version of the ssh_config files, and the `ssh -G` output that is valid for that version.
struct ConfigCache {
    files: ParsedConfig,
    /// `None` where `ssh` failed, or showed that we had misread the files.
    resolved: DashMap<SharingKey, Arc<OnceCell<Option<ResolvedConfig>>>>,
}

/// Equal for targets that get the same output from `ssh -G`.
#[derive(PartialEq, Eq, Hash)]
enum SharingKey {
    /// The lines that apply, without those of [`PER_HOST_KEYWORDS`].
    Lines(Vec<SshConfigLine>, HopRole),
    Alone(SshTarget, HopRole),
}

impl ConfigResolver {
    pub fn new(env: Arc<ControllerEnv>) -> Self {
        Self {
            env,
            account: OnceLock::new(),
            ssh: OnceLock::new(),
            configs: DashMap::new(),
            processes: Semaphore::new(PROCESSES_AT_ONCE),
        }
    }

    pub fn program(&self) -> Option<PathBuf> {
        Some(self.openssh().ok()??.program.clone())
    }

    fn openssh(&self) -> Result<Option<&SshProgram>, Fault> {
        let found = self.ssh.get_or_init(|| SshProgram::find(&self.env));
        found.as_ref().map(Option::as_ref).map_err(Fault::clone)
    }

    pub async fn resolve(
        &self,
        target: &SshTarget,
        timer: &ConnectTimer,
    ) -> Result<Arc<HopOptions>, Fault> {
        timer.set_step("waiting for `ssh -G`");
        if let Some(path) = &target.identity_file {
            path.metadata().map_err(|error| {
                bad_config(format!("cannot read {}: {error}", path.display()))
                    .hint("set `identity_file` to a private key; `ssh-keygen` makes one")
            })?;
        }
        self.hop(target, None, 0, timer).await
    }

    fn hop<'a>(
        &'a self,
        target: &'a SshTarget,
        jump: Option<&'a str>,
        depth: usize,
        timer: &'a ConnectTimer,
    ) -> BoxFuture<'a, Result<Arc<HopOptions>, Fault>> {
        Box::pin(async move {
            target.check().map_err(bad_config)?;
            let role = if depth == 0 { HopRole::Target } else { HopRole::Jump };
            let resolved = self.resolved(target, role, timer).await?;
            let (mut options, jumps) = HopOptions::new(target, role, &resolved, jump, &self.env)?;
            if let Some(config) = self.configs.get(&target.config) {
                let mut settings = config.files.host_key_settings.iter();
                options.algorithms.host_keys_ordered =
                    settings.any(|setting| options.algorithms.host_keys.is_ordered_by(setting));
                options.uses_keychain = config.files.uses_keychain;
            }
            if let Some(jumps) = jumps {
                if depth == JUMP_LIMIT {
                    let message = format!("ProxyJump loops, or has over {JUMP_LIMIT} hops");
                    let hint = "give the first jump host `ProxyJump none` in ssh_config";
                    return Err(bad_config(message).hint(hint));
                }
                let before = jumps.rsplit_once(',').map(|(before, _)| before);
                let last = jumps.rsplit(',').next().unwrap_or_default();
                let bad_jump = |why| bad_config(format!("ProxyJump {jumps}: {why}"));
                let mut last: SshTarget = last.parse().map_err(bad_jump)?;
                last.config = target.config.clone();
                let jump_host = self.hop(&last, before, depth + 1, timer).await?;
                options.proxy = Some(HopProxy::Jump(jump_host));
            }
            Ok(Arc::new(options))
        })
    }

    async fn resolved(
        &self,
        target: &SshTarget,
        role: HopRole,
        timer: &ConnectTimer,
    ) -> Result<ResolvedConfig, Fault> {
        let account = self.account.get_or_init(|| LocalAccount::guess(&self.env));
        let config = self.config(&target.config, account);
        let Some(ssh) = self.openssh()? else {
            return resolve_without_ssh(&config?.files, target, account);
        };
        // `ssh` may read files that we cannot. If it fails too, the user knows its message.
        let Ok(config) = config else {
            return Ok(self.ask(ssh, target, role, None, timer).await?.0);
        };
        let files = &config.files;
        if ssh.is_wrapper || files.is_volatile {
            return Ok(self.ask(ssh, target, role, Some(files), timer).await?.0);
        }

        let lines = files.unsupported_line.is_none().then(|| files.apply(target));
        let control_path = lines.iter().flatten().find(|line| line.key == "controlpath");
        let control_path = control_path.map(|line| line.value().to_owned());
        let control_path = control_path.filter(|path| !path.eq_ignore_ascii_case("none"));
        let is_own = |key: &str| PER_HOST_KEYWORDS.contains(&key) || key == "controlpath";
        let (per_host, sharing_key) = match lines.filter(|lines| is_plain(lines)) {
            Some(lines) => {
                let (per_host, common) =
                    lines.into_iter().partition(|line| PER_HOST_KEYWORDS.contains(&&*line.key));
                (Some(per_host), SharingKey::Lines(common, role))
            }
            None => (None::<Vec<_>>, SharingKey::Alone(target.clone(), role)),
        };
        let for_target = |shared: &ResolvedConfig| {
            let Some(per_host) = &per_host else { return shared.clone() };
            let common = shared.lines.iter().filter(|line| !is_own(&line.key));
            let defaults =
                [SshConfigLine::new("port", 22), SshConfigLine::new("user", &shared.account.user)];
            let lines = per_host.iter().chain(&defaults).chain(common).cloned().collect();
            let mut resolved = ResolvedConfig { lines, account: shared.account.clone(), ..*shared };
            let expand = |path: &String| expand_path(target, &resolved, path, &self.env).ok();
            if let Some(path) = control_path.as_ref().and_then(expand) {
                resolved.lines.push(SshConfigLine::new("controlpath", path.display()));
            }
            resolved
        };
        let mut own = None;
        let first = async || {
            let (resolved, same_files) =
                own.insert(self.ask(ssh, target, role, Some(files), timer).await).as_ref().ok()?;
            let predicted = for_target(resolved);
            let mut own_keys = PER_HOST_KEYWORDS.iter().chain(&["controlpath"]);
            let agrees = own_keys.all(|key| predicted.get(key) == resolved.get(key));
            (*same_files && agrees).then(|| resolved.clone())
        };
        let cell = config.resolved.entry(sharing_key).or_default().clone();
        match (cell.get_or_init(first).await, own) {
            (_, Some(own)) => Ok(own?.0),
            (Some(shared), _) => {
                tracing::debug!(%target, "sharing the `ssh -G` output of a host with the same lines");
                Ok(for_target(shared))
            }
            (None, _) => Ok(self.ask(ssh, target, role, Some(files), timer).await?.0),
        }
    }

    /// Runs `ssh -G`. Also returns whether `ssh` read exactly the files that we did.
    async fn ask(
        &self,
        ssh: &SshProgram,
        target: &SshTarget,
        role: HopRole,
        files: Option<&ParsedConfig>,
        timer: &ConnectTimer,
    ) -> Result<(ResolvedConfig, bool), Fault> {
        let _permit = timer.paused(self.processes.acquire()).await;
        if let Some(files) = files.filter(|files| files.tree.has_byte_order_mark) {
            let no_copy =
                |error| bad_config(format!("cannot write a clean copy of ssh_config: {error}"));
            let folder = tempfile::tempdir().map_err(no_copy)?;
            let copy = SshConfigSource::Path(files.copy_clean(folder.path()).map_err(no_copy)?);
            return Ok((ssh.ask(target, role, &copy, &self.env).await?.0, true));
        }
        let (resolved, read) = ssh.ask(target, role, &target.config, &self.env).await?;
        Ok((resolved, files.is_some_and(|files| files.tree.paths == read.into_iter().collect())))
    }

    fn config(
        &self,
        file: &SshConfigSource,
        account: &LocalAccount,
    ) -> Result<Arc<ConfigCache>, Fault> {
        let entry = self.configs.entry(file.clone());
        if let dashmap::Entry::Occupied(known) = &entry
            && known.get().files.tree.is_current()
        {
            return Ok(known.get().clone());
        }
        let files = ParsedConfig::read(file, account)?;
        Ok(entry.insert(Arc::new(ConfigCache { files, resolved: DashMap::new() })).clone())
    }
}

fn resolve_without_ssh(
    files: &ParsedConfig,
    target: &SshTarget,
    account: &LocalAccount,
) -> Result<ResolvedConfig, Fault> {
    if let Some(line) = &files.unsupported_line {
        let hint =
            r#"install OpenSSH's client, or give the host `ssh_config = "none"` in the inventory"#;
        return Err(bad_config(format!("{line} needs `ssh`, which is not on PATH")).hint(hint));
    }
    let lines = files.apply(target);
    keywords::check(&lines)?;
    Ok(ResolvedConfig { lines, account: account.clone(), release: None, expanded: false })
}

/// Whether `ssh -G` would print the per-host lines unchanged, and no other line depends on them.
fn is_plain(lines: &[SshConfigLine]) -> bool {
    let simple = |name: &str| {
        name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-@".contains(&byte))
    };
    lines.iter().all(|line| match (&*line.key, line.value()) {
        // OpenSSH rewrites what it can read as an address: `127.1`, `0x7f000001`.
        ("hostname", name) => {
            let numeric =
                name.bytes().all(|byte| byte.is_ascii_hexdigit() || b".x".contains(&byte))
                    && name.starts_with(|c: char| c.is_ascii_digit());
            simple(name) && (!numeric || name.parse::<Ipv4Addr>().is_ok())
        }
        ("port", port) => port.parse::<u16>().is_ok_and(|number| number.to_string() == port),
        ("user", name) => simple(name),
        (key, _) => {
            UNEXPANDED_KEYWORDS.contains(&key) || !line.args.iter().any(|word| word.contains('%'))
        }
    })
}

#[cfg(test)]
mod tests;
