//! The names of the folders in one folder of a workspace.

use serde::Serialize;

use crate::protocol::{Code, Fault};
use crate::session::{Folder, Script, Site};

/// The most names on one page.
pub const PAGE: usize = 100;

/// Beside the hidden folders, which is where credentials and agents' state are usually kept.
const PRIVATE: [&str; 2] = ["credentials", "secrets"];

/// The glob passes over hidden names.
const LIST: &str =
    r#"for name in *; do [ ! -d "./$name" ] || [ -L "./$name" ] || printf '%s\0' "$name"; done"#;

/// A path from the workspace that does not say it leaves it, or enters a private folder. Only the
/// host can tell where its links lead: see [`Folder::Within`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subfolder(String);

#[derive(Clone, Debug, Serialize)]
pub struct Page {
    pub names: Vec<String>,
    /// What to give as `after` for the next page.
    pub next: Option<String>,
}

impl Subfolder {
    /// Empty for the workspace itself.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl std::str::FromStr for Subfolder {
    type Err = Fault;

    /// `@` is the workspace, as in codex-toys.
    fn from_str(path: &str) -> Result<Self, Fault> {
        let mut parts: Vec<_> = path.split('/').collect();
        if parts[0] == "@" {
            parts.remove(0);
        }
        parts.retain(|part| !matches!(*part, "" | "."));
        let why = if path.starts_with('/') || parts.first() == Some(&"~") || parts.contains(&"..") {
            "is not a path down from the workspace"
        } else if parts.iter().any(|part| is_private(part)) {
            "is in a hidden folder, or one for credentials"
        } else {
            return Ok(Self(parts.join("/")));
        };
        Err(Fault::new(Code::BadRequest, format!("{:?} {why}", crate::text::head(path, 200))))
    }
}

/// The first names that sort after `after`. Links and private folders are left out.
pub async fn list(site: &Site, folder: &Subfolder, after: Option<&str>) -> Result<Page, Fault> {
    let script = Script::raw_shell(LIST).in_folder(Folder::Within(folder.0.clone()));
    let output = site.run(script).await?.checked(Code::CommandFailed, "cannot list the folder")?;
    let text = output.text();
    let is_wanted = |name: &&str| !is_private(name) && Some(*name) > after;
    let mut names: Vec<_> = text.split_terminator('\0').filter(is_wanted).collect();
    names.sort_unstable();
    let next = (names.len() > PAGE).then(|| names[PAGE - 1].to_owned());
    let short = |name| crate::text::head(name, 255).to_owned();
    Ok(Page { names: names.into_iter().take(PAGE).map(short).collect(), next })
}

fn is_private(name: &str) -> bool {
    name.starts_with('.') || PRIVATE.iter().any(|private| name.eq_ignore_ascii_case(private))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_cleaned_or_refused() {
        for (path, clean) in [("", ""), (".", ""), ("@", ""), ("@/a/", "a"), ("./a//b c", "a/b c")]
        {
            assert_eq!(path.parse::<Subfolder>().unwrap().as_str(), clean);
        }
        for path in ["/etc", "~", "./~/x", "..", "a/../../b", "@/..", ".git", "a/.ssh/b", "Secrets"]
        {
            assert!(path.parse::<Subfolder>().is_err(), "{path}");
        }
    }
}
