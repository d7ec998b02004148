//! What the inventory lets the client of a server ask of a host: commands that no sandbox holds, and
//! repositories, which the host or this machine fetches with the user's credentials.

use wildmatch::WildMatch;

use crate::protocol::RepositorySource;

/// Stands for `*` while a pattern is parsed as a repository, which can have none.
const WILDCARD: &str = "codex-fleet-wildcard";

/// The values of `allow_commands` and `allow_repos`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct AllowedInputs {
    pub commands: Vec<String>,
    pub repos: Vec<RepositoryPattern>,
}

/// `URL[#REF]`, where `*` stands for a part of one name in the URL, or for any part of the ref.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RepositoryPattern {
    url: String,
    /// Empty for the default branch.
    reference: String,
}

impl RepositoryPattern {
    pub(super) fn parse(text: &str) -> Result<Self, &'static str> {
        let source = RepositorySource::parse(&text.replace('*', WILDCARD))?;
        if source.url.credentials().is_some() {
            return Err("agents are shown this list, so it takes no password or token");
        }
        let url = without_suffix(source.url.as_str()).replace(WILDCARD, "*");
        Ok(Self { url, reference: source.reference.unwrap_or_default().replace(WILDCARD, "*") })
    }

    /// The whole URL is compared, since its scheme and its login choose the programs that git runs.
    pub fn matches(&self, source: &RepositorySource) -> bool {
        let is_plain = |name: &str| {
            let is_letter = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
            !name.starts_with(['.', '-']) && name.chars().all(is_letter)
        };
        let fits = |(pattern, name): (&str, &str)| {
            pattern == name || (is_plain(name) && WildMatch::new(pattern).matches(name))
        };
        let url = without_suffix(source.url.as_str());
        let reference = source.reference.as_deref().unwrap_or_default();
        source.url.credentials().is_none()
            && self.url.split('/').count() == url.split('/').count()
            && self.url.split('/').zip(url.split('/')).all(fits)
            && WildMatch::new(&self.reference).matches(reference)
    }
}

impl std::fmt::Display for RepositoryPattern {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let separator = if self.reference.is_empty() { "" } else { "#" };
        write!(f, "{}{separator}{}", self.url, self.reference)
    }
}

/// A server takes a repository's name with or without `.git`. On a disk, those are two folders.
fn without_suffix(url: &str) -> &str {
    let url = url.trim_end_matches('/');
    let is_on_disk = url.starts_with('/') || url.starts_with("file:");
    url.strip_suffix(".git").filter(|_| !is_on_disk).unwrap_or(url)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_takes_its_own_repositories_and_refs_and_no_others() {
        for (pattern, text, is_allowed) in [
            ("acme/*", "acme/api", true),
            ("acme/*", "https://github.com/acme/api/", true),
            ("acme/*", "acme/api#pull/1/head", false),
            ("acme/*", "https://github.com/acme/../evil/x", false),
            ("acme/*", "https://github.com/acme/%2e%2e%2fevil", false),
            ("acme/*", "http://github.com/acme/api", false),
            ("acme/*", "helper://github.com/acme/api", false),
            ("acme/*", "https://token@github.com/acme/api", false),
            ("acme/api#release/*", "acme/api#release/2", true),
            ("acme/api#release/*", "acme/api", false),
            ("acme/api#*", "acme/api", true),
            ("git@example.com:acme/*", "git@example.com:acme/api.git", true),
            ("git@example.com:acme/*", "git@example.com.evil:acme/api.git", false),
            ("/srv/git/*.git", "/srv/git/api.git", true),
            ("/srv/git/*.git", "/srv/git/api", false),
            ("/srv/git/*", "/srv/git/..", false),
        ] {
            let source = RepositorySource::parse(text).unwrap();
            let pattern = RepositoryPattern::parse(pattern).unwrap();
            assert_eq!(pattern.matches(&source), is_allowed, "{pattern} {text}");
        }
    }
}
