//! The URL of a git repository. Credentials in it are held apart, and are never stored or shown.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub struct RepositoryUrl {
    public: String,
    /// `user:password` or a token, percent-encoded. Only the process that parsed the URL has it.
    #[serde(skip)]
    credentials: Option<Arc<str>>,
}

impl RepositoryUrl {
    pub fn new(text: &str) -> Self {
        let Some((scheme, rest)) = text.split_once("://") else {
            return Self { public: text.to_owned(), credentials: None };
        };
        let Some((login, address)) = split_login(rest) else {
            return Self { public: text.to_owned(), credentials: None };
        };
        if scheme.to_ascii_lowercase().contains("ssh") {
            let user = login.split(':').next().unwrap_or_default();
            return Self { public: format!("{scheme}://{user}@{address}"), credentials: None };
        }
        Self { public: format!("{scheme}://{address}"), credentials: Some(login.into()) }
    }

    pub fn as_str(&self) -> &str {
        &self.public
    }

    pub fn credentials(&self) -> Option<&str> {
        self.credentials.as_deref()
    }

    /// The server and the path, which are the same for a repository's HTTPS and SSH URLs.
    pub fn identity(&self) -> String {
        let address = match self.public.split_once("://") {
            Some((_, address)) => address.to_owned(),
            None => self.public.replacen(':', "/", 1),
        };
        let address = split_login(&address).map_or(&*address, |(_, address)| address);
        let address = address.trim_end_matches('/');
        address.strip_suffix(".git").unwrap_or(address).trim_end_matches('/').to_owned()
    }
}

/// Splits `login@server/path`. People leave a `/` in a password unencoded, so text that has a colon and
/// no port number before its first `/` counts as a login too.
fn split_login(text: &str) -> Option<(&str, &str)> {
    let authority = text.split('/').next()?;
    let has_password = !authority.starts_with('[')
        && authority.split_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_err());
    let at = authority.rfind('@').or_else(|| text.find('@').filter(|_| has_password))?;
    Some((&text[..at], &text[at + 1..]))
}

impl PartialEq for RepositoryUrl {
    fn eq(&self, other: &Self) -> bool {
        self.public == other.public
    }
}

impl Eq for RepositoryUrl {}

impl std::hash::Hash for RepositoryUrl {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.public.hash(state);
    }
}

impl std::fmt::Display for RepositoryUrl {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.public.fmt(f)
    }
}

impl std::fmt::Debug for RepositoryUrl {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.public.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_a_url_has_one_identity_and_shows_no_secret() {
        for text in [
            "https://example.com/a/b",
            "https://me:secret@example.com/a/b.git",
            "https://secret@example.com/a/b/",
            "https://me:secret@secret@example.com/a/b",
            "https://me:secret/secret@example.com/a/b",
            "ssh://git:secret@example.com/a/b.git",
            "git@example.com:a/b.git",
        ] {
            let url = RepositoryUrl::new(text);
            assert_eq!(url.identity(), "example.com/a/b");
            let shown = format!("{url} {url:?} {}", serde_json::json!(url));
            assert!(!shown.contains("secret"), "{shown}");
        }
        let with_at = "https://example.com:8443/a@b/c";
        assert_eq!(RepositoryUrl::new(with_at).as_str(), with_at);
    }
}
