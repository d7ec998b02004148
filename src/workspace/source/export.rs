//! Writes a repository's files into a folder on this machine, by way of this machine's cache.

use std::path::Path;
use std::time::Duration;

use super::fetch::{FetchOptions, fetch};
use super::script::{CacheScript, this_machine};
use crate::protocol::{Fault, RepositorySource};
use crate::session::{LaunchFolder, ShellScript};
use crate::text::quote;

/// A hold of such a name ends after a day.
const HOLD: &str = "new-export";

/// Returns the commit. `folder` must not exist, and its parent must be the caller's own. Submodules
/// stay empty. The fetch is given up once it has shown no progress for `patience`.
pub async fn export_repository(
    source: &RepositorySource,
    folder: &Path,
    patience: Duration,
) -> Result<String, Fault> {
    let here = this_machine();
    let options = FetchOptions {
        hold: HOLD,
        folder: LaunchFolder::Any,
        login: Some(&source.url),
        accepts_missing: true,
        patience,
    };
    let commit = fetch(&here, source, options).await?.required("commit")?;
    let export = r#"export_files() {
        mkdir "$1" && cd "$1" && export GIT_INDEX_FILE="$1.index" &&
          cache_git --work-tree=. -c submodule.recurse=false read-tree --reset -u "$2"
    }"#;
    let script = CacheScript::new(&source.cache_name(), HOLD, export);
    let script = script.call(["export_files", &folder.to_string_lossy(), &commit]);
    script.run(&here, &format!("cannot check out {source}")).await.map(|_| commit)
}

/// The HEAD of the checkout that `folder` is in, on this machine.
pub async fn local_head(folder: &Path) -> Option<String> {
    let script = format!("git -C {} rev-parse -q --verify HEAD", quote(&folder.to_string_lossy()));
    let script = ShellScript::raw_shell(script).in_folder(LaunchFolder::Any);
    let output = this_machine().run(script).await.ok().filter(|output| output.code == 0)?;
    Some(output.text().trim().to_owned())
}
