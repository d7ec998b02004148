//! The keys and certificates to offer a host, in OpenSSH's order, and signing with them.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use russh::client::AuthResult;
use russh::keys::agent::AgentIdentity as Identity;
use russh::keys::signature::Signer as _;
use russh::keys::ssh_encoding::Encode;
use russh::keys::ssh_key::private::KeypairData;
use russh::keys::ssh_key::public::KeyData;
use russh::keys::{
    Algorithm, Certificate, HashAlg, PrivateKey, PrivateKeyWithHashAlg, PublicKey,
    decode_secret_key,
};
use tokio::sync::OnceCell;

use super::Login;
use super::agent::Agent;
use crate::text::quote;
use crate::transport::ssh::Echo;
use crate::transport::ssh::algorithms::RSA_HASHES;
use crate::transport::ssh::failure::USE_OPENSSH;
use crate::transport::ssh::watched::Watched;
use crate::transport::ssh::wire::Wire;

#[derive(Default)]
pub struct KeyFiles(Watched<KeyFile>);

/// A private key, a public key or a certificate: an IdentityFile may be any of them.
struct KeyFile {
    text: String,
    public: Option<Identity>,
    locked: bool,
    /// Empty until a passphrase has been asked for; `None` if there is no private key to be had.
    private: OnceCell<Option<Arc<PrivateKey>>>,
}

pub struct Offers {
    pub list: Vec<Offer>,
    pub agent: Option<Agent>,
}

pub struct Offer {
    /// `None` for an old-style locked key with no `.pub` beside it.
    shown: Option<Identity>,
    holder: Holder,
}

#[derive(Clone)]
enum Holder {
    Agent(Box<Identity>),
    File(PathBuf, Arc<KeyFile>),
}

/// What stood in the way, and the cure.
struct Obstacle(String, String);

impl KeyFile {
    fn parse(text: &str) -> Self {
        let text: String = text.trim().lines().flat_map(|line| [line.trim_end(), "\n"]).collect();
        let private = decode_secret_key(&text, None);
        let locked = matches!(private, Err(russh::keys::Error::KeyIsEncrypted))
            || (private.is_err() && text.contains("ENCRYPTED"));
        let private = private.ok().map(Arc::new);
        let public = (private.as_ref().map(|key| key.public_key().clone().into()))
            .or_else(|| Some(PrivateKey::from_openssh(&text).ok()?.public_key().clone().into()))
            .or_else(|| Some(Certificate::from_openssh(&text).ok()?.into()))
            .or_else(|| Some(PublicKey::from_openssh(&text).ok()?.into()));
        Self { text, public, locked, private: OnceCell::new_with((!locked).then_some(private)) }
    }

    /// Asks once for all hosts. Decrypting is slow by design, so it is kept off the runtime.
    async fn unlock(
        self: &Arc<Self>,
        path: &Path,
        login: &Login<'_>,
    ) -> Result<Arc<PrivateKey>, Obstacle> {
        let Login { credentials, options, clock, .. } = login;
        let ask = async || {
            for _ in 0..options.password_prompts {
                let question = format!("Passphrase for {}: ", path.display());
                let answer = credentials.prompts.ask(question, Echo::Hidden, clock).await;
                let (passphrase, file) = (answer.filter(|it| !it.is_empty())?, self.clone());
                let decrypt = move || decode_secret_key(&file.text, Some(&passphrase));
                if let Ok(Ok(key)) = tokio::task::spawn_blocking(decrypt).await {
                    return Some(Arc::new(key));
                }
            }
            None
        };
        if credentials.prompts.can_ask(options) {
            clock.paused(self.private.get_or_init(ask)).await;
        }
        self.private.get().cloned().flatten().ok_or_else(|| {
            Obstacle(format!("{} needs its passphrase", path.display()), add_to_agent(path))
        })
    }
}

impl KeyFiles {
    fn public(&self, path: &Path) -> Option<Identity> {
        self.0.get(path, KeyFile::parse).ok()?.public.clone()
    }

    /// The file's public half, and the file if we can sign with it. A missing file is no obstacle.
    fn identity(&self, path: &Path) -> (Option<Identity>, Result<Option<Holder>, Obstacle>) {
        let file = self.0.get(path, KeyFile::parse);
        let public = file.as_ref().ok().and_then(|file| file.public.clone());
        let public = public.or_else(|| self.public(&path.with_added_extension("pub")));
        let name = path.display();
        let exposed = |file: std::fs::Metadata| {
            file.uid() == rustix::process::getuid().as_raw() && file.mode() & 0o077 != 0
        };
        let holder = match file {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(Obstacle(format!("cannot read {name}: {error}"), add_to_agent(path))),
            Ok(_) if public.as_ref().is_some_and(on_a_token) => {
                Err(Obstacle(format!("{name} is on a security key"), add_to_agent(path)))
            }
            Ok(file) if !file.locked && matches!(file.private.get(), Some(None)) => {
                match file.public {
                    Some(_) => Ok(None),
                    None => Err(Obstacle(
                        format!("{name} is not a key that we can read"),
                        USE_OPENSSH.into(),
                    )),
                }
            }
            Ok(_) if path.metadata().is_ok_and(exposed) => Err(Obstacle(
                format!("{name} was not used, since other accounts can read it"),
                format!("run `chmod 600 {}`", quote(&path.to_string_lossy())),
            )),
            Ok(file) => Ok(Some(Holder::File(path.to_owned(), file))),
        };
        (public, holder)
    }
}

impl Offer {
    /// Configured keys that the agent holds, then the agent's others, then the files.
    pub async fn gather(login: &mut Login<'_>, wire: &Wire) -> Offers {
        let Login { credentials, options, clock, .. } = *login;
        let (mut agent, mut held) = (None, Vec::new());
        if let Some(socket) = &options.agent {
            match credentials.agents.list(socket, wire.handle.agent_session_binding(), clock).await
            {
                Ok((connection, identities)) => (agent, held) = (Some(connection), identities),
                Err(why) => login.obstacle(
                    format!("cannot use the agent at {}: {why}", socket.display()),
                    "check the agent with `ssh-add -l`",
                ),
            }
        }
        let in_agent = |wanted: &Identity| {
            let found = held.iter().find(|it| same(it, wanted));
            let found = found.or_else(|| held.iter().find(|it| key_of(it) == key_of(wanted)));
            found.map(|identity| Holder::Agent(Box::new(identity.clone())))
        };

        let (mut configured, mut certificates) = (Vec::new(), options.certificate_files.clone());
        for path in &options.identity_files {
            let (shown, file) = credentials.files.identity(path);
            match shown.as_ref().and_then(in_agent).map_or(file, |agent| Ok(Some(agent))) {
                Ok(holder) => configured.extend(holder.map(|holder| Offer { shown, holder })),
                Err(Obstacle(what, cure)) => login.obstacle(what, cure),
            }
            if options.certificate_files.is_empty() {
                certificates.push(format!("{}-cert.pub", path.display()).into());
            }
        }
        for certificate in certificates.iter().filter_map(|path| credentials.files.public(path)) {
            let beside = configured.iter().find(|offer| offer.key() == Some(key_of(&certificate)));
            let holder = in_agent(&certificate).or(beside.map(|offer| offer.holder.clone()));
            configured.extend(holder.map(|holder| Offer { shown: Some(certificate), holder }));
        }

        let (mut list, files): (Vec<_>, _) =
            configured.into_iter().partition(|offer| matches!(offer.holder, Holder::Agent(_)));
        if !options.identities_only {
            let offer =
                |it: Identity| Offer { shown: Some(it.clone()), holder: Holder::Agent(it.into()) };
            list.extend(held.into_iter().map(offer));
        }
        list.extend(files);
        Offers { list, agent }
    }

    fn key(&self) -> Option<KeyData> {
        self.shown.as_ref().map(key_of)
    }

    pub fn is_on_a_token(&self) -> bool {
        self.shown.as_ref().is_some_and(on_a_token)
    }

    /// Equal for offers that the host could not tell apart.
    pub fn id(&self) -> String {
        match (&self.shown, &self.holder) {
            (Some(Identity::Certificate { certificate, .. }), _) => {
                format!("certificate {}", data_encoding::BASE64.encode(certificate.nonce()))
            }
            (Some(shown), _) => key_of(shown).fingerprint(HashAlg::Sha256).to_string(),
            (None, Holder::File(path, _)) => path.display().to_string(),
            (None, Holder::Agent(_)) => unreachable!("an agent shows its keys"),
        }
    }

    /// The host's answer; `None` if the offer could not be made.
    pub async fn make(
        &self,
        login: &mut Login<'_>,
        wire: &mut Wire,
        agent: &mut Option<Agent>,
    ) -> Option<AuthResult> {
        let signer = Signer { holder: &self.holder, login, agent };
        self.send(signer, wire).await.unwrap_or_else(|Obstacle(what, cure)| {
            if !wire.handle.is_closed() {
                login.obstacle(what, cure);
            }
            None
        })
    }

    async fn send(
        &self,
        mut signer: Signer<'_>,
        wire: &mut Wire,
    ) -> Result<Option<AuthResult>, Obstacle> {
        let (options, handle) = (signer.login.options, &mut wire.handle);
        let shown = match (&self.shown, &self.holder) {
            (None, Holder::File(path, file)) => {
                file.unlock(path, signer.login).await?.public_key().clone().into()
            }
            (shown, _) => shown.clone().expect("an agent shows its keys"),
        };
        let key = key_of(&shown);
        let allowed = |algorithm: Algorithm| {
            options.algorithms.user_keys.has(&match shown {
                Identity::Certificate { .. } => algorithm.to_certificate_type(),
                Identity::PublicKey { .. } => algorithm.to_string(),
            })
        };
        let hash = match key.rsa() {
            Some(rsa) if rsa.key_size() < options.algorithms.least_rsa_bits => None,
            Some(_) => {
                let best = handle.best_supported_rsa_hash().await.ok().flatten();
                let hashes = RSA_HASHES
                    .into_iter()
                    .skip_while(|hash| best.is_some_and(|best| best != *hash));
                hashes.into_iter().find(|hash| allowed(Algorithm::Rsa { hash: *hash }))
            }
            None => allowed(key.algorithm()).then_some(None),
        };
        let Some(hash) = hash else {
            return Err(Obstacle(
                format!(
                    "PubkeyAcceptedAlgorithms or RequiredRSASize rules out an {} key",
                    key.algorithm()
                ),
                "make another with `ssh-keygen -t ed25519`, and install it with `ssh-copy-id HOST`"
                    .into(),
            ));
        };
        let user = &options.user;
        Ok(Some(match shown {
            Identity::Certificate { certificate, .. } => {
                handle.authenticate_certificate_with(user, certificate, hash, &mut signer).await?
            }
            Identity::PublicKey { key, .. } => match self.cheap_key() {
                Some(key) => return Ok(handle.authenticate_publickey_direct(user, key).await.ok()),
                None => handle.authenticate_publickey_with(user, key, hash, &mut signer).await?,
            },
        }))
    }

    /// A key that signs for less than the round trip of asking whether the host wants it.
    fn cheap_key(&self) -> Option<PrivateKeyWithHashAlg> {
        let Holder::File(_, file) = &self.holder else { return None };
        let key = file.private.get()?.clone().filter(|key| !key.algorithm().is_rsa())?;
        Some(PrivateKeyWithHashAlg::new(key, None))
    }
}

/// Called only once the host has said that it would take the key.
struct Signer<'a> {
    holder: &'a Holder,
    login: &'a Login<'a>,
    agent: &'a mut Option<Agent>,
}

impl russh::Signer for Signer<'_> {
    type Error = Obstacle;

    async fn auth_sign(
        &mut self,
        _: &Identity,
        hash: Option<HashAlg>,
        mut data: Vec<u8>,
    ) -> Result<Vec<u8>, Obstacle> {
        let Login { credentials, clock, .. } = self.login;
        match self.holder {
            Holder::Agent(identity) => {
                let agent = self.agent.as_mut().expect("the agent listed this key");
                credentials.agents.sign(agent, identity, hash, data, clock).await.map_err(|why| {
                    Obstacle(
                        format!("the agent did not sign: {why}"),
                        "check the agent with `ssh-add -l`".into(),
                    )
                })
            }
            Holder::File(path, file) => {
                let key = file.unlock(path, self.login).await?;
                let sign = move || {
                    let signature = match key.key_data() {
                        KeypairData::Rsa(rsa) => (rsa, hash).try_sign(&data),
                        other => other.try_sign(&data),
                    };
                    signature.ok()?.encode_vec().ok()?.encode(&mut data).ok()?;
                    Some(data)
                };
                let signed = clock.paused(tokio::task::spawn_blocking(sign)).await.ok().flatten();
                signed.ok_or_else(|| {
                    Obstacle(format!("cannot sign with {}", path.display()), add_to_agent(path))
                })
            }
        }
    }
}

impl From<russh::SendError> for Obstacle {
    fn from(_: russh::SendError) -> Self {
        Self("the connection closed".into(), "try again".into())
    }
}

fn key_of(identity: &Identity) -> KeyData {
    identity.public_key().key_data().clone()
}

fn on_a_token(identity: &Identity) -> bool {
    identity.public_key().algorithm().as_str().starts_with("sk-")
}

fn same(a: &Identity, b: &Identity) -> bool {
    match (a, b) {
        (
            Identity::Certificate { certificate: a, .. },
            Identity::Certificate { certificate: b, .. },
        ) => a.signature() == b.signature(),
        (Identity::PublicKey { .. }, Identity::PublicKey { .. }) => key_of(a) == key_of(b),
        _ => false,
    }
}

fn add_to_agent(path: &Path) -> String {
    format!("load it into your agent with `ssh-add {}`", quote(&path.to_string_lossy()))
}
