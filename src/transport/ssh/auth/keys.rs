//! The keys and certificates to offer a host, in OpenSSH's order, and signing with them.

use russh::client::AuthResult;
use russh::keys::agent::AgentIdentity as Identity;
use russh::keys::signature::Signer as _;
use russh::keys::ssh_encoding::Encode;
use russh::keys::ssh_key::private::KeypairData;
use russh::keys::ssh_key::public::KeyData;
use russh::keys::{Algorithm, HashAlg, PrivateKeyWithHashAlg};

use super::agent::Agent;
use super::key_files::{Holder, add_to_agent, certificate_paths, key_of, on_a_token};
use super::{Login, Obstacle};
use crate::transport::ssh::algorithms::RSA_HASHES;
use crate::transport::ssh::hop::Wire;

const CHECK_AGENT: &str = "check the agent with `ssh-add -l`";

pub struct Offers {
    pub list: Vec<Offer>,
    pub agent: Option<Agent>,
}

pub struct Offer {
    /// `None` for an old-style locked key with no `.pub` beside it.
    shown: Option<Identity>,
    holder: Holder,
}

impl Offer {
    /// Configured keys that the agent holds, then the agent's others, then the files.
    pub async fn gather(login: &mut Login<'_>, wire: &Wire) -> Offers {
        let Login { credentials, options, clock, .. } = *login;
        let mut agent = None;
        let mut held = Vec::new();
        if let Some(socket) = &options.agent {
            match credentials.agents.list(socket, wire.handle.agent_session_binding(), clock).await
            {
                Ok((connection, keys)) => {
                    if keys.has_unreadable && !options.identities_only {
                        let what = "the agent holds a key that the native client cannot read";
                        login.obstacle(Obstacle::new(what, CHECK_AGENT).for_ssh());
                    }
                    agent = Some(connection);
                    held = keys.identities;
                }
                Err(why) => login.obstacle(Obstacle::new(
                    format!("cannot use the agent at {}: {why}", socket.display()),
                    CHECK_AGENT,
                )),
            }
        }
        let in_agent = |wanted: &Identity| {
            let found = held.iter().find(|identity| is_same_identity(identity, wanted));
            let found =
                found.or_else(|| held.iter().find(|identity| key_of(identity) == key_of(wanted)));
            found.map(|identity| Holder::Agent(Box::new(identity.clone())))
        };

        let mut configured = Vec::new();
        for path in &options.identity_files {
            let (shown, file) = credentials.files.identity(path);
            match shown.as_ref().and_then(in_agent).map_or(file, |agent| Ok(Some(agent))) {
                Ok(holder) => configured.extend(holder.map(|holder| Offer { shown, holder })),
                Err(obstacle) => login.obstacle(obstacle),
            }
        }
        let certificates = certificate_paths(options);
        for certificate in certificates.iter().filter_map(|path| credentials.files.public(path)) {
            let beside = configured.iter().find(|offer| offer.key() == Some(key_of(&certificate)));
            let holder = in_agent(&certificate).or(beside.map(|offer| offer.holder.clone()));
            configured.extend(holder.map(|holder| Offer { shown: Some(certificate), holder }));
        }

        let (mut list, files): (Vec<_>, _) =
            configured.into_iter().partition(|offer| matches!(offer.holder, Holder::Agent(_)));
        if !options.identities_only {
            let offer = |identity: Identity| Offer {
                shown: Some(identity.clone()),
                holder: Holder::Agent(identity.into()),
            };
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
        self.send(signer, wire).await.unwrap_or_else(|obstacle| {
            if !wire.handle.is_closed() {
                login.obstacle(obstacle);
            }
            None
        })
    }

    async fn send(
        &self,
        mut signer: Signer<'_>,
        wire: &mut Wire,
    ) -> Result<Option<AuthResult>, Obstacle> {
        let options = signer.login.options;
        let handle = &mut wire.handle;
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
            return Err(Obstacle::new(
                format!(
                    "PubkeyAcceptedAlgorithms or RequiredRSASize rules out an {} key",
                    key.algorithm()
                ),
                "make another with `ssh-keygen -t ed25519`, and install it with `ssh-copy-id HOST`",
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
        let Login { credentials, options, clock, .. } = self.login;
        match self.holder {
            Holder::Agent(identity) => {
                let agent = self.agent.as_mut().expect("the agent listed this key");
                credentials.agents.sign(agent, identity, hash, data, clock).await.map_err(|why| {
                    let obstacle =
                        Obstacle::new(format!("the agent did not sign: {why}"), CHECK_AGENT);
                    // A forwarded agent signs with a key of `ssh-add -h` only in a request that
                    // names the host's key, which russh cannot make.
                    if options.agent_is_forwarded { obstacle.for_ssh() } else { obstacle }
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
                    Obstacle::new(
                        format!("cannot sign with {}", path.display()),
                        add_to_agent(path),
                    )
                })
            }
        }
    }
}

impl From<russh::SendError> for Obstacle {
    fn from(_: russh::SendError) -> Self {
        Self::new("the connection closed", "try again")
    }
}

fn is_same_identity(first: &Identity, second: &Identity) -> bool {
    let signature = |identity: &Identity| match identity {
        Identity::Certificate { certificate, .. } => Some(certificate.signature().clone()),
        Identity::PublicKey { .. } => None,
    };
    key_of(first) == key_of(second) && signature(first) == signature(second)
}
