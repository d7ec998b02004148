//! Reads and unlocks key and certificate files, and finds those that need the system's `ssh`.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use russh::keys::agent::AgentIdentity;
use russh::keys::ssh_key::public::KeyData;
use russh::keys::{Certificate, PrivateKey, PublicKey, decode_secret_key};
use tokio::sync::OnceCell;

use super::{LoginObstacle, NativeLogin, UserCredentials};
use crate::text::quote;
use crate::transport::ssh::config::HopOptions;
use crate::transport::ssh::file_cache::FileCache;
use crate::transport::ssh::timer::ConnectTimer;
use crate::transport::ssh::{AnswerEcho, algorithms};

#[derive(Default)]
pub struct KeyFiles(FileCache<KeyFile>);

/// A private key, a public key or a certificate: an IdentityFile may be any of them.
pub(super) struct KeyFile {
    text: String,
    public: Option<AgentIdentity>,
    locked: bool,
    /// Unset until we have asked for the passphrase. Holds `None` if no private key is available.
    pub private: OnceCell<Option<Arc<PrivateKey>>>,
}

#[derive(Clone)]
pub(super) enum KeyHolder {
    Agent(Box<AgentIdentity>),
    File(PathBuf, Arc<KeyFile>),
}

impl KeyFile {
    fn parse(text: &str) -> Self {
        let text = text.trim_start_matches('\u{feff}').trim();
        let text: String = text.lines().flat_map(|line| [line.trim_end(), "\n"]).collect();
        let private = decode_secret_key(&text, None);
        let locked = matches!(private, Err(russh::keys::Error::KeyIsEncrypted))
            || (private.is_err() && text.contains("ENCRYPTED"));
        // russh can decrypt the old PEM format only with this cipher.
        let locked = locked && (!text.contains("DEK-Info: ") || text.contains("AES-128-CBC,"));
        let private = private.ok().map(Arc::new);
        let public = (private.as_ref().map(|key| key.public_key().clone().into()))
            .or_else(|| Some(PrivateKey::from_openssh(&text).ok()?.public_key().clone().into()))
            .or_else(|| Some(Certificate::from_openssh(&text).ok()?.into()))
            .or_else(|| Some(PublicKey::from_openssh(&text).ok()?.into()));
        Self { text, public, locked, private: OnceCell::new_with((!locked).then_some(private)) }
    }

    fn can_sign(&self) -> bool {
        let is_native =
            |public: &AgentIdentity| algorithms::is_native(&public.public_key().algorithm());
        (self.locked || matches!(self.private.get(), Some(Some(_))))
            && self.public.as_ref().is_none_or(is_native)
    }

    /// Asks for the passphrase once for all hosts. Decrypting is slow, so it gets its own thread.
    pub async fn unlock(
        self: &Arc<Self>,
        path: &Path,
        login: &NativeLogin<'_>,
    ) -> Result<Arc<PrivateKey>, LoginObstacle> {
        let NativeLogin { credentials, options, timer, .. } = login;
        let ask = async || {
            for _ in 0..options.password_prompts {
                let question = format!("Passphrase for {}: ", path.display());
                let answer = credentials.questions.ask(question, AnswerEcho::Hidden, timer).await;
                let passphrase = answer.filter(|text| !text.is_empty())?;
                let file = self.clone();
                let decrypt = move || decode_secret_key(&file.text, Some(&passphrase));
                if let Ok(Ok(key)) = tokio::task::spawn_blocking(decrypt).await {
                    return Some(Arc::new(key));
                }
            }
            None
        };
        if credentials.questions.can_ask(options) {
            timer.paused(self.private.get_or_init(ask)).await;
        }
        let key = self.private.get().cloned().flatten();
        key.ok_or_else(|| unusable(path, format!("{} needs its passphrase", path.display())))
    }
}

impl KeyFiles {
    pub(super) fn public(&self, path: &Path) -> Option<AgentIdentity> {
        self.0.get(path, KeyFile::parse).ok()?.public.clone()
    }

    /// Returns the public key, and the file if we can sign with it. A missing file is no obstacle.
    pub(super) fn identity(
        &self,
        path: &Path,
    ) -> (Option<AgentIdentity>, Result<Option<KeyHolder>, LoginObstacle>) {
        let file = self.0.get(path, KeyFile::parse);
        let public = file.as_ref().ok().and_then(|file| file.public.clone());
        let public = public.or_else(|| self.public(&path.with_added_extension("pub")));
        let name = path.display();
        let exposed = |file: std::fs::Metadata| {
            file.uid() == rustix::process::getuid().as_raw() && file.mode() & 0o077 != 0
        };
        let is_only_public = |file: &KeyFile| {
            file.public.is_some() && !file.text.contains("PRIVATE KEY") && !file.can_sign()
        };
        let holder = match file {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(unusable(path, format!("cannot read {name}: {error}"))),
            Ok(file) if is_only_public(&file) => Ok(None),
            Ok(_) if path.metadata().is_ok_and(exposed) => Err(LoginObstacle::new(
                format!("{name} was not used, since other accounts can read it"),
                format!("run `chmod 600 {}`", quote(&path.to_string_lossy())),
            )),
            Ok(_) if public.as_ref().is_some_and(is_security_key) => {
                Err(unusable(path, format!("{name} is on a security key")).for_ssh())
            }
            Ok(file) if !file.can_sign() => {
                let problem = format!("{name} is not a key that the native client can read");
                Err(unusable(path, problem).for_ssh())
            }
            Ok(file) => Ok(Some(KeyHolder::File(path.to_owned(), file))),
        };
        (public, holder)
    }
}

impl UserCredentials {
    /// If the system's `ssh` has a way to log in to this host that we lack, says what it is.
    pub async fn reason_for_ssh(
        &self,
        options: &HopOptions,
        timer: &ConnectTimer,
    ) -> Option<String> {
        if let Some(option) = &options.ssh_only_login {
            return Some(format!("ssh_config sets {option}"));
        }
        if !options.methods().contains(&russh::MethodKind::PublicKey) {
            return None;
        }
        let is_unreadable = |path: &PathBuf| path.is_file() && self.files.public(path).is_none();
        if let Some(path) = certificate_paths(options).into_iter().find(is_unreadable) {
            return Some(format!("the native client cannot read {}", path.display()));
        }
        let mut held = None;
        for path in &options.identity_files {
            let (public, holder) = self.files.identity(path);
            let reason = match holder {
                _ if path.to_string_lossy().starts_with('~') => {
                    format!("{} is in another account's home", path.display())
                }
                Err(obstacle) if obstacle.ssh_may_succeed => obstacle.problem,
                Ok(Some(KeyHolder::File(_, file))) if file.locked && options.uses_keychain => {
                    format!("UseKeychain may hold the passphrase of {}", path.display())
                }
                _ => continue,
            };
            let Some(key) = public.as_ref().map(key_of) else { return Some(reason) };
            if !options.algorithms.user_keys.has_key_type(&key.algorithm()) {
                continue;
            }
            if held.is_none()
                && let Some(socket) = &options.agent
            {
                held = self.agents.list(socket, None, timer).await.ok().map(|(_, held)| held);
            }
            let mut identities = held.iter().flat_map(|held| &held.identities);
            if !identities.any(|identity| key_of(identity) == key) {
                return Some(reason);
            }
        }
        None
    }
}

/// Without a CertificateFile, `ssh` looks beside each key.
pub(super) fn certificate_paths(options: &HopOptions) -> Vec<PathBuf> {
    if !options.certificate_files.is_empty() {
        return options.certificate_files.clone();
    }
    let beside = |key: &PathBuf| format!("{}-cert.pub", key.display()).into();
    options.identity_files.iter().map(beside).collect()
}

pub(super) fn key_of(identity: &AgentIdentity) -> KeyData {
    identity.public_key().key_data().clone()
}

pub(super) fn is_security_key(identity: &AgentIdentity) -> bool {
    identity.public_key().algorithm().as_str().starts_with("sk-")
}

/// The obstacle for a key file that we cannot use, though an agent may be able to.
pub(super) fn unusable(path: &Path, problem: String) -> LoginObstacle {
    let path = quote(&path.to_string_lossy());
    LoginObstacle::new(problem, format!("load it into your agent with `ssh-add {path}`"))
}
