//! Converts the resolved lines of ssh_config for one host into typed [`HopOptions`].

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use russh::MethodKind;
use serde::{Deserialize, Serialize};

use super::tokens::TokenValues;
use super::{ResolvedConfig, SshConfigLine};
use crate::protocol::Fault;
use crate::text::mask_secrets;
use crate::transport::ssh::algorithms::{self, AlgorithmList, AlgorithmSettings};
use crate::transport::ssh::faults::bad_config;
use crate::transport::ssh::file_cache::FileStamp;
use crate::transport::ssh::target::with_port;
use crate::transport::ssh::{ControllerEnv, SshTarget, known_hosts, pattern};

/// OpenSSH sends no keepalives unless told to, and would wait on a frozen link for hours.
const ALIVE_INTERVAL: Duration = Duration::from_secs(15);
/// Debian's `ssh -G` gives this interval under BatchMode, as if the user had chosen it.
const DEBIAN_BATCH_SECONDS: u32 = 300;

/// Options of trust or routing that only `ssh` supports, each with the values that turn it off.
const SSH_ONLY_OPTIONS: [(&str, &[&str]); 7] = [
    ("KnownHostsCommand", &["none"]),
    ("RevokedHostKeys", &["none"]),
    // `ask` only adds a line to OpenSSH's question.
    ("VerifyHostKeyDNS", &["no", "false", "ask"]),
    ("GSSAPIKeyExchange", &["no", "false"]),
    ("ProxyUseFdpass", &["no", "false"]),
    ("BindInterface", &[]),
    ("RefuseConnection", &[]),
];

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HopOptions {
    /// The destination as the user gave it.
    pub target: SshTarget,
    pub role: HopRole,
    pub user: String,
    pub hostname: String,
    pub port: u16,
    pub proxy: Option<HopProxy>,
    pub family: AddressFamily,
    pub bind_address: Option<IpAddr>,
    pub algorithms: AlgorithmSettings,
    pub alive_interval: Duration,
    pub alive_count: u32,

    pub host_key_alias: Option<String>,
    pub user_known_hosts: Vec<PathBuf>,
    pub global_known_hosts: Vec<PathBuf>,
    pub new_keys: NewKeyPolicy,
    pub hash_known_hosts: bool,
    pub check_host_ip: bool,
    pub trust_localhost: bool,
    /// Since OpenSSH 10.3 a certificate's principals are patterns, and an empty list fits no host.
    pub wildcard_principals: bool,

    pub methods: String,
    pub identity_files: Vec<PathBuf>,
    pub certificate_files: Vec<PathBuf>,
    pub identities_only: bool,
    pub agent: Option<PathBuf>,
    /// Whether the agent is one that was itself forwarded to this machine.
    pub agent_is_forwarded: bool,
    /// An option that turns on a way of logging in that only `ssh` has.
    pub ssh_only_login: Option<String>,
    pub allows_kerberos: bool,
    pub uses_keychain: bool,
    pub batch_mode: bool,
    pub password_prompts: usize,

    pub forward_agent: Option<PathBuf>,
    pub env: Vec<(String, String)>,

    /// The socket at which `ssh` would look for a ControlMaster.
    pub control_path: Option<PathBuf>,
    pub ssh_only_settings: Vec<SshConfigLine>,
    /// Settings that we must pass to the system's `ssh` to override this host's ssh_config.
    pub ssh_overrides: Vec<String>,
}

/// What a connection is for. `Match sessiontype` can give each role its own settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum HopRole {
    Target,
    Jump,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum HopProxy {
    Jump(Arc<HopOptions>),
    Command(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum AddressFamily {
    Any,
    V4,
    V6,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum NewKeyPolicy {
    Refuse,
    Accept,
}

impl HopOptions {
    /// Also returns the ProxyJump, which the caller resolves into `proxy`. `jump` overrides the
    /// host's own proxy, as `ssh -J` does.
    pub(super) fn new(
        target: &SshTarget,
        role: HopRole,
        resolved: &ResolvedConfig,
        jump: Option<&str>,
        env: &ControllerEnv,
    ) -> Result<(Self, Option<String>), Fault> {
        let alias = target.host.as_str();
        let flag = |key| resolved.flag(key).map(|flag| flag == Some(true));
        let list = |key, defaults| AlgorithmList::new(resolved.get(key), defaults);

        let proxy =
            resolved.lines.iter().find(|line| matches!(&*line.key, "proxyjump" | "proxycommand"));
        let proxy =
            proxy.filter(|line| jump.is_none() && !line.value().eq_ignore_ascii_case("none"));
        let proxy = |key| proxy.filter(|line| line.key == key).map(|line| line.value());
        let own_jump = proxy("proxyjump");
        let tokens = TokenValues::new(alias, resolved, jump.or(own_jump).unwrap_or_default(), env)?;
        let command = proxy("proxycommand").map(|text| tokens.command(text)).transpose()?;
        if command.as_deref() == Some("-") {
            return Err(bad_config("`ProxyCommand -` would take the stdin that our commands need"));
        }
        let own_jump = own_jump.map(|text| tokens.command(text)).transpose()?;

        // `ssh -G` expands some paths and leaves others.
        let expanded =
            |path: &str| if resolved.expanded { Ok(tokens.tilde(path)) } else { tokens.path(path) };
        let key_files =
            |key| resolved.all(key).filter(|path| *path != "none").map(|path| tokens.path(path));
        // By default, `ssh` reads a second file too, whose name ends in 2.
        let known_hosts = |key, default: &str| -> Result<Vec<_>, Fault> {
            let Some(line) = resolved.line(key) else {
                return Ok(vec![tokens.tilde(default), tokens.tilde(&format!("{default}2"))]);
            };
            line.args.iter().filter(|path| *path != "none").map(|path| expanded(path)).collect()
        };
        let socket =
            |value: &str| match value.strip_prefix('$').filter(|name| !name.starts_with('{')) {
                Some(variable) => {
                    Ok(env.get(variable).filter(|path| !path.is_empty()).map(PathBuf::from))
                }
                None => expanded(value).map(Some),
            };
        let agent = match resolved.get("identityagent") {
            Some("none") => None,
            None | Some("SSH_AUTH_SOCK") => socket("$SSH_AUTH_SOCK")?,
            Some(other) => socket(other)?,
        };
        let forward_agent = match resolved.flag("forwardagent") {
            Ok(forward) => agent.clone().filter(|_| forward == Some(true)),
            Err(_a_path) => socket(resolved.get("forwardagent").unwrap_or_default())?,
        };
        let mut identity_files = key_files("identityfile").collect::<Result<Vec<_>, _>>()?;
        if resolved.line("identityfile").is_none() {
            let usual = |kind| tokens.tilde(&format!("~/.ssh/id_{kind}"));
            identity_files =
                ["rsa", "ecdsa", "ecdsa_sk", "ed25519", "ed25519_sk"].map(usual).into();
        }
        let batch_mode = flag("batchmode")?;
        let is_chosen =
            |seconds: &u32| *seconds > 0 && !(batch_mode && *seconds == DEBIAN_BATCH_SECONDS);
        let alive_interval = resolved.parse("serveraliveinterval")?.filter(is_chosen);
        let user_keys =
            resolved.get("pubkeyacceptedalgorithms").or(resolved.get("pubkeyacceptedkeytypes"));

        let strictness = resolved.get("stricthostkeychecking").map(str::to_lowercase);
        let method_order = resolved.get("preferredauthentications");

        let options = Self {
            target: target.clone(),
            role,
            proxy: command.map(HopProxy::Command),
            family: match resolved.get("addressfamily") {
                Some("inet") => AddressFamily::V4,
                Some("inet6") => AddressFamily::V6,
                _ => AddressFamily::Any,
            },
            bind_address: resolved.parse("bindaddress").ok().flatten(),
            algorithms: AlgorithmSettings {
                kex: list("kexalgorithms", algorithms::KEX),
                ciphers: list("ciphers", algorithms::CIPHERS),
                macs: list("macs", algorithms::MACS),
                host_keys: list("hostkeyalgorithms", algorithms::KEYS),
                host_keys_ordered: false,
                user_keys: AlgorithmList::new(user_keys, algorithms::KEYS),
                authorities: list("casignaturealgorithms", algorithms::KEYS),
                compression: flag("compression")?,
                min_rsa_bits: resolved.parse("requiredrsasize")?.unwrap_or(1024),
            },
            alive_interval: alive_interval
                .map_or(ALIVE_INTERVAL, |seconds| Duration::from_secs(seconds.into())),
            // To russh, zero means no limit.
            alive_count: resolved.parse("serveralivecountmax")?.unwrap_or(3).max(1),
            user_known_hosts: known_hosts("userknownhostsfile", "~/.ssh/known_hosts")?,
            global_known_hosts: known_hosts("globalknownhostsfile", "/etc/ssh/ssh_known_hosts")?,
            new_keys: match strictness.as_deref() {
                Some("accept-new" | "no" | "false" | "off") => NewKeyPolicy::Accept,
                _ => NewKeyPolicy::Refuse,
            },
            hash_known_hosts: flag("hashknownhosts")?,
            check_host_ip: flag("checkhostip")?,
            trust_localhost: flag("nohostauthenticationforlocalhost")?,
            wildcard_principals: resolved.release.is_none_or(|release| release >= (10, 3)),
            methods: methods(resolved),
            identity_files,
            certificate_files: key_files("certificatefile").collect::<Result<_, _>>()?,
            identities_only: flag("identitiesonly")?,
            agent,
            agent_is_forwarded: env.contains_key("SSH_CONNECTION"),
            ssh_only_login: match resolved.get("pkcs11provider") {
                Some(provider) if !provider.eq_ignore_ascii_case("none") => Some("PKCS11Provider"),
                _ => flag("hostbasedauthentication")?.then_some("HostbasedAuthentication"),
            }
            .map(str::to_owned),
            allows_kerberos: flag("gssapiauthentication")?
                && method_order.is_none_or(|order| order.contains("gssapi")),
            uses_keychain: false,
            batch_mode,
            password_prompts: resolved.parse("numberofpasswordprompts")?.unwrap_or(3),
            forward_agent,
            env: variables(resolved, env),
            control_path: control_path(resolved),
            ssh_only_settings: ssh_only_settings(resolved),
            ssh_overrides: ssh_overrides(resolved, role),
            user: tokens.user.to_owned(),
            hostname: tokens.hostname.to_owned(),
            port: tokens.port,
            host_key_alias: tokens.key_alias.clone(),
        };
        if options.port == 0 {
            return Err(bad_config("Port cannot be 0"));
        }
        Ok((options, jump.map(str::to_owned).or(own_jump)))
    }

    pub fn jump_host(&self) -> Option<&Arc<Self>> {
        if let Some(HopProxy::Jump(jump)) = &self.proxy { Some(jump) } else { None }
    }

    /// The host's name, without a port, in known_hosts and certificates.
    pub fn key_name(&self) -> &str {
        self.host_key_alias.as_ref().unwrap_or(&self.hostname)
    }

    pub fn known_hosts_name(&self) -> String {
        self.host_key_alias.clone().unwrap_or_else(|| known_hosts::name(&self.hostname, self.port))
    }

    /// A copy without the alias and the other fields that cannot affect whether a login works.
    pub fn without_alias(&self) -> Self {
        Self {
            target: SshTarget::default(),
            role: HopRole::Target,
            forward_agent: None,
            env: Vec::new(),
            control_path: None,
            ..self.clone()
        }
    }

    /// Equal for logins that give one sshd the same user, keys and methods.
    pub fn credentials(&self) -> String {
        let Self { user, methods, identity_files, certificate_files, agent, .. } = self;
        let keys = (identity_files, certificate_files, agent, self.identities_only);
        let stamps: Vec<_> = identity_files.iter().map(|path| FileStamp::of(path).ok()).collect();
        format!("{user} {methods} {keys:?} {stamps:?}")
    }

    /// Equal for connections that the host sees coming from one address.
    pub fn source(&self) -> String {
        match &self.proxy {
            Some(HopProxy::Jump(jump)) => jump.hostname.clone(),
            _ => self.bind_address.map(|address| address.to_string()).unwrap_or_default(),
        }
    }

    /// The files whose contents decide whether a login works.
    pub fn files(&self) -> impl Iterator<Item = &PathBuf> {
        let known_hosts = self.user_known_hosts.iter().chain(&self.global_known_hosts);
        known_hosts.chain(&self.identity_files).chain(&self.certificate_files)
    }

    /// If ProxyCommand is an `ssh`, returns its words without this host's address and port.
    pub fn proxy_login(&self) -> Option<Vec<String>> {
        let Some(HopProxy::Command(command)) = &self.proxy else { return None };
        let Self { hostname, port, .. } = self;
        let rest = command
            .replace(&format!("[{hostname}]:{port}"), "")
            .replace(&format!("{hostname}:{port}"), "")
            .replace(&format!("{hostname} {port}"), "");
        let words: Vec<_> = rest.split_whitespace().map(str::to_owned).collect();
        words.iter().any(|word| word == "ssh" || word.ends_with("/ssh")).then_some(words)
    }

    /// The ways of logging in that we may use, in order.
    pub fn methods(&self) -> Vec<MethodKind> {
        self.methods.split(',').filter_map(|name| name.parse().ok()).collect()
    }
}

impl std::fmt::Display for HopOptions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}@{}", self.user, with_port(&self.hostname, self.port))?;
        match &self.proxy {
            Some(HopProxy::Jump(jump)) => write!(f, " via {jump}"),
            Some(HopProxy::Command(command)) => write!(f, " via `{}`", mask_secrets(command)),
            None => Ok(()),
        }
    }
}

fn ssh_only_settings(resolved: &ResolvedConfig) -> Vec<SshConfigLine> {
    let mut settings = Vec::new();
    for (option, off) in SSH_ONLY_OPTIONS {
        let value = resolved.get(&option.to_lowercase());
        let value = value.filter(|value| !off.contains(&&*value.to_lowercase()));
        settings.extend(value.map(|value| SshConfigLine::new(option, value)));
    }
    let by_name = resolved.get("bindaddress").filter(|value| value.parse::<IpAddr>().is_err());
    settings.extend(by_name.map(|name| SshConfigLine::new("BindAddress to a name", name)));
    settings
}

fn ssh_overrides(resolved: &ResolvedConfig, role: HopRole) -> Vec<String> {
    let is_set = |key, value| resolved.get(key) == Some(value);
    // Before 8.4, `ssh` cannot be made to send us its questions, and would wait for the terminal.
    let cannot_relay = resolved.release.is_some_and(|release| release < (8, 4));
    let overrides = [
        (role == HopRole::Target && is_set("sessiontype", "none"), "SessionType=default"),
        (is_set("stdinnull", "yes"), "StdinNull=no"),
        (is_set("forkafterauthentication", "yes"), "ForkAfterAuthentication=no"),
        (cannot_relay, "BatchMode=yes"),
    ];
    overrides
        .into_iter()
        .filter(|(applies, _)| *applies)
        .map(|(_, setting)| setting.into())
        .collect()
}

/// Under `ControlMaster yes` or `ask`, `ssh` uses no master but its own.
fn control_path(resolved: &ResolvedConfig) -> Option<PathBuf> {
    let uses_master = !matches!(resolved.get("controlmaster"), Some("true" | "yes" | "ask"));
    resolved.get("controlpath").filter(|_| resolved.expanded && uses_master).map(PathBuf::from)
}

fn methods(resolved: &ResolvedConfig) -> String {
    let order = resolved.get("preferredauthentications");
    let enabled = |method: &&str| {
        let key = match *method {
            "publickey" => "pubkeyauthentication",
            "keyboard-interactive" => "kbdinteractiveauthentication",
            "password" => "passwordauthentication",
            _ => return false,
        };
        resolved.flag(key) != Ok(Some(false))
    };
    let order = order.unwrap_or("publickey,keyboard-interactive,password").split(',');
    order.filter(enabled).collect::<Vec<_>>().join(",")
}

/// The environment variables that SendEnv and SetEnv send to the host.
fn variables(resolved: &ResolvedConfig, env: &ControllerEnv) -> Vec<(String, String)> {
    let mut wanted: Vec<&str> = Vec::new();
    for word in resolved.all("sendenv") {
        match word.strip_prefix('-') {
            Some(taken_back) => wanted.retain(|earlier| !pattern::matches(taken_back, earlier)),
            None => wanted.push(word),
        }
    }
    let sent =
        env.iter().filter(|(name, _)| wanted.iter().any(|word| pattern::matches(word, name)));
    let set = resolved.all("setenv").filter_map(|pair| pair.split_once('='));
    let all = sent.map(|(name, value)| (&**name, &**value)).chain(set);
    all.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}
