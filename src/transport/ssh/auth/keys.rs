//! Gathers the keys and certificates to offer a host, in OpenSSH's order, and sends each offer.

use russh::client::AuthResult;
use russh::keys::agent::AgentIdentity;
use russh::keys::signature::Signer as _;
use russh::keys::ssh_encoding::Encode;
use russh::keys::ssh_key::private::KeypairData;
use russh::keys::ssh_key::public::KeyData;
use russh::keys::{Algorithm, HashAlg, PrivateKeyWithHashAlg};

use super::agent::AgentConnection;
use super::key_files::{KeyHolder, certificate_paths, is_security_key, key_of, unusable};
use super::{LoginObstacle, NativeLogin};
use crate::transport::ssh::algorithms::RSA_HASHES;
use crate::transport::ssh::hop::NativeConnection;

const CHECK_AGENT: &str = "check the agent with `ssh-add -l`";

pub struct KeyOffers {
    pub list: Vec<KeyOffer>,
    pub agent: Option<AgentConnection>,
}

pub struct KeyOffer {
    /// `None` for an encrypted PEM key with no `.pub` file beside it.
    identity: Option<AgentIdentity>,
    holder: KeyHolder,
}

impl KeyOffer {
    /// The order is: configured keys that the agent holds, the agent's other keys, then key files.
    pub async fn gather(login: &mut NativeLogin<'_>, connection: &NativeConnection) -> KeyOffers {
        let NativeLogin { credentials, options, timer, .. } = *login;
        let mut agent = None;
        let mut held = Vec::new();
        if let Some(socket) = &options.agent {
            let binding = connection.handle.agent_session_binding();
            match credentials.agents.list(socket, binding, timer).await {
                Ok((connection, keys)) => {
                    if keys.has_unreadable && !options.identities_only {
                        let problem = "the agent holds a key that the native client cannot read";
                        login.obstacle(LoginObstacle::new(problem, CHECK_AGENT).for_ssh());
                    }
                    agent = Some(connection);
                    held = keys.identities;
                }
                Err(why) => login.obstacle(LoginObstacle::new(
                    format!("cannot use the agent at {}: {why}", socket.display()),
                    CHECK_AGENT,
                )),
            }
        }
        let in_agent = |wanted: &AgentIdentity| {
            let found = held.iter().find(|identity| is_same_identity(identity, wanted));
            let found =
                found.or_else(|| held.iter().find(|identity| key_of(identity) == key_of(wanted)));
            found.map(|identity| KeyHolder::Agent(Box::new(identity.clone())))
        };

        let mut configured = Vec::new();
        for path in &options.identity_files {
            let (identity, file) = credentials.files.identity(path);
            match identity.as_ref().and_then(in_agent).map_or(file, |agent| Ok(Some(agent))) {
                Ok(holder) => configured.extend(holder.map(|holder| KeyOffer { identity, holder })),
                Err(obstacle) => login.obstacle(obstacle),
            }
        }
        let certificates = certificate_paths(options);
        for certificate in certificates.iter().filter_map(|path| credentials.files.public(path)) {
            let beside = configured.iter().find(|offer| offer.key() == Some(key_of(&certificate)));
            let holder = in_agent(&certificate).or(beside.map(|offer| offer.holder.clone()));
            configured
                .extend(holder.map(|holder| KeyOffer { identity: Some(certificate), holder }));
        }

        let (mut list, files): (Vec<_>, _) =
            configured.into_iter().partition(|offer| matches!(offer.holder, KeyHolder::Agent(_)));
        if !options.identities_only {
            let offer = |identity: AgentIdentity| KeyOffer {
                identity: Some(identity.clone()),
                holder: KeyHolder::Agent(identity.into()),
            };
            list.extend(held.into_iter().map(offer));
        }
        list.extend(files);
        KeyOffers { list, agent }
    }

    fn key(&self) -> Option<KeyData> {
        self.identity.as_ref().map(key_of)
    }

    pub fn is_security_key(&self) -> bool {
        self.identity.as_ref().is_some_and(is_security_key)
    }

    /// Equal for offers that the host could not tell apart.
    pub fn id(&self) -> String {
        match (&self.identity, &self.holder) {
            (Some(AgentIdentity::Certificate { certificate, .. }), _) => {
                format!("certificate {}", data_encoding::BASE64.encode(certificate.nonce()))
            }
            (Some(identity), _) => key_of(identity).fingerprint(HashAlg::Sha256).to_string(),
            (None, KeyHolder::File(path, _)) => path.display().to_string(),
            (None, KeyHolder::Agent(_)) => unreachable!("an agent shows its keys"),
        }
    }

    /// Returns the host's reply, or `None` if the offer could not be made.
    pub async fn make(
        &self,
        login: &mut NativeLogin<'_>,
        connection: &mut NativeConnection,
        agent: &mut Option<AgentConnection>,
    ) -> Option<AuthResult> {
        let signer = KeySigner { holder: &self.holder, login, agent };
        self.send(signer, connection).await.unwrap_or_else(|obstacle| {
            if !connection.handle.is_closed() {
                login.obstacle(obstacle);
            }
            None
        })
    }

    async fn send(
        &self,
        mut signer: KeySigner<'_>,
        connection: &mut NativeConnection,
    ) -> Result<Option<AuthResult>, LoginObstacle> {
        let options = signer.login.options;
        let handle = &mut connection.handle;
        let identity = match (&self.identity, &self.holder) {
            (None, KeyHolder::File(path, file)) => {
                file.unlock(path, signer.login).await?.public_key().clone().into()
            }
            (identity, _) => identity.clone().expect("an agent shows its keys"),
        };
        let key = key_of(&identity);
        let allowed = |algorithm: Algorithm| {
            options.algorithms.user_keys.has(&match identity {
                AgentIdentity::Certificate { .. } => algorithm.to_certificate_type(),
                AgentIdentity::PublicKey { .. } => algorithm.to_string(),
            })
        };
        let hash = match key.rsa() {
            Some(rsa) if rsa.key_size() < options.algorithms.min_rsa_bits => None,
            Some(_) => {
                let best = handle.best_supported_rsa_hash().await.ok().flatten();
                let is_above_best = |hash: &_| best.is_some_and(|best| best != *hash);
                let mut hashes = RSA_HASHES.into_iter().skip_while(is_above_best);
                hashes.find(|hash| allowed(Algorithm::Rsa { hash: *hash }))
            }
            None => allowed(key.algorithm()).then_some(None),
        };
        let Some(hash) = hash else {
            let algorithm = key.algorithm();
            return Err(LoginObstacle::new(
                format!("PubkeyAcceptedAlgorithms or RequiredRSASize rules out an {algorithm} key"),
                "make another with `ssh-keygen -t ed25519`, and install it with `ssh-copy-id HOST`",
            ));
        };
        let user = &options.user;
        Ok(Some(match identity {
            AgentIdentity::Certificate { certificate, .. } => {
                handle.authenticate_certificate_with(user, certificate, hash, &mut signer).await?
            }
            AgentIdentity::PublicKey { key, .. } => match self.fast_signing_key() {
                Some(key) => return Ok(handle.authenticate_publickey_direct(user, key).await.ok()),
                None => handle.authenticate_publickey_with(user, key, hash, &mut signer).await?,
            },
        }))
    }

    /// The private key, if signing is faster than first asking whether the host would accept it.
    fn fast_signing_key(&self) -> Option<PrivateKeyWithHashAlg> {
        let KeyHolder::File(_, file) = &self.holder else { return None };
        let key = file.private.get()?.clone().filter(|key| !key.algorithm().is_rsa())?;
        Some(PrivateKeyWithHashAlg::new(key, None))
    }
}

/// russh calls this only after the host has said that it would accept the key.
struct KeySigner<'a> {
    holder: &'a KeyHolder,
    login: &'a NativeLogin<'a>,
    agent: &'a mut Option<AgentConnection>,
}

impl russh::Signer for KeySigner<'_> {
    type Error = LoginObstacle;

    async fn auth_sign(
        &mut self,
        _: &AgentIdentity,
        hash: Option<HashAlg>,
        mut data: Vec<u8>,
    ) -> Result<Vec<u8>, LoginObstacle> {
        let NativeLogin { credentials, options, timer, .. } = self.login;
        match self.holder {
            KeyHolder::Agent(identity) => {
                let agent = self.agent.as_mut().expect("the agent listed this key");
                let signing = agent.sign_request(identity, hash, data);
                credentials.agents.run_queued(signing, timer).await.map_err(|why| {
                    let obstacle =
                        LoginObstacle::new(format!("the agent did not sign: {why}"), CHECK_AGENT);
                    // A forwarded agent signs with a key of `ssh-add -h` only in a request that
                    // names the host's key, which russh cannot make.
                    if options.agent_is_forwarded { obstacle.for_ssh() } else { obstacle }
                })
            }
            KeyHolder::File(path, file) => {
                let key = file.unlock(path, self.login).await?;
                let sign = move || {
                    let signature = match key.key_data() {
                        KeypairData::Rsa(rsa) => (rsa, hash).try_sign(&data),
                        other => other.try_sign(&data),
                    };
                    signature.ok()?.encode_vec().ok()?.encode(&mut data).ok()?;
                    Some(data)
                };
                let signed = timer.paused(tokio::task::spawn_blocking(sign)).await.ok().flatten();
                signed.ok_or_else(|| unusable(path, format!("cannot sign with {}", path.display())))
            }
        }
    }
}

impl From<russh::SendError> for LoginObstacle {
    fn from(_: russh::SendError) -> Self {
        Self::new("the connection closed", "try again")
    }
}

fn is_same_identity(first: &AgentIdentity, second: &AgentIdentity) -> bool {
    let signature = |identity: &AgentIdentity| match identity {
        AgentIdentity::Certificate { certificate, .. } => Some(certificate.signature().clone()),
        AgentIdentity::PublicKey { .. } => None,
    };
    key_of(first) == key_of(second) && signature(first) == signature(second)
}
