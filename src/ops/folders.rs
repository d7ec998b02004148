//! Lists the subfolders of one folder in a host's workspace, a page at a time.

use std::path::Path;

use serde::Serialize;

use crate::protocol::{Fault, FaultCode};
use crate::session::{HostConnection, LaunchFolder, ShellScript};
use crate::text::truncate;

const PAGE_SIZE: usize = 100;

/// Folders never listed or entered, like hidden ones, which may hold credentials or agents' state.
const PRIVATE_NAMES: [&str; 2] = ["credentials", "secrets"];

/// Prints the workspace, and then each folder's name and where it really is. The glob skips hidden names.
const LIST_SCRIPT: &str = r#"printf '%s\0' "$CODEX_FLEET_WORKSPACE"
for name in *; do
  if [ -L "./$name" ]; then (cd -P "./$name" 2>/dev/null && printf '%s\0' "$name" "$PWD") || :
  elif [ -d "./$name" ]; then printf '%s\0' "$name" "${PWD%/}/$name"; fi
done"#;

/// A path relative to the workspace whose text neither leaves it nor enters a private folder. Only the
/// host can tell where its symlinks lead: see [`LaunchFolder::Within`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SubfolderPath(String);

#[derive(Clone, Debug, Serialize)]
pub struct FolderPage {
    pub names: Vec<String>,
    /// The value of `after` for the next page, if there is one.
    pub next: Option<String>,
}

impl SubfolderPath {
    /// Empty for the workspace itself.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl std::str::FromStr for SubfolderPath {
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
        Err(Fault::new(FaultCode::BadRequest, format!("{:?} {why}", truncate(path, 200)))
            .hint("give a path from the workspace, such as \"services/api\""))
    }
}

/// The first names that sort after `after`. Private folders are left out, and so are links that lead
/// into one or out of the workspace.
pub async fn list(
    connection: &HostConnection,
    folder: &SubfolderPath,
    after: Option<&str>,
) -> Result<FolderPage, Fault> {
    let within = LaunchFolder::Within(folder.0.clone());
    let output = connection.run(ShellScript::raw_shell(LIST_SCRIPT).in_folder(within)).await?;
    let output = output.checked(FaultCode::CommandFailed, "cannot list the folder")?;
    let text = output.text();
    let mut words = text.split_terminator('\0');
    let workspace = words.next().unwrap_or_default();
    let is_open = |path: &str| {
        let inner = Path::new(path).strip_prefix(workspace);
        inner.is_ok_and(|inner| inner.iter().all(|name| !is_private(&name.to_string_lossy())))
    };
    let mut names = Vec::new();
    while let (Some(name), Some(path)) = (words.next(), words.next()) {
        if !is_private(name) && is_open(path) && Some(name) > after {
            names.push(name);
        }
    }
    names.sort_unstable();
    let next = (names.len() > PAGE_SIZE).then(|| names[PAGE_SIZE - 1].to_owned());
    let truncated = |name| truncate(name, 255).to_owned();
    Ok(FolderPage { names: names.into_iter().take(PAGE_SIZE).map(truncated).collect(), next })
}

fn is_private(name: &str) -> bool {
    name.starts_with('.') || PRIVATE_NAMES.iter().any(|private| name.eq_ignore_ascii_case(private))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_normalized_or_refused() {
        for (path, clean) in [("", ""), (".", ""), ("@", ""), ("@/a/", "a"), ("./a//b c", "a/b c")]
        {
            assert_eq!(path.parse::<SubfolderPath>().unwrap().as_str(), clean);
        }
        for path in ["/etc", "~", "./~/x", "..", "a/../../b", "@/..", ".git", "a/.ssh/b", "Secrets"]
        {
            assert!(path.parse::<SubfolderPath>().is_err(), "{path}");
        }
    }
}
