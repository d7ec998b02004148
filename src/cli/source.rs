//! `--from`, `--repo` and `--repos`: reads them, and returns the code that each names.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{CommandResult, input, usage_error};
use crate::fleet::job::{TASK_FILE_LIMIT, parse_repositories};
use crate::protocol::{CodeSource, RepositorySource};

const CODE: &str = "Code to work on [default: each host's workspace]";

#[derive(clap::Args)]
pub struct SourceArgs {
    /// Send the local checkout as it is now, with its unpushed commits and uncommitted files
    #[arg(long, value_name = "DIR", help_heading = CODE)]
    #[arg(conflicts_with_all = ["repo", "repos", "base", "thread_id"])]
    from: Option<PathBuf>,
    /// Work on a fresh fetch of this repository, a git URL or owner/name on GitHub; repeatable, and each is one task
    #[arg(long, value_name = "URL[#REF]", conflicts_with = "thread_id", help_heading = CODE)]
    repo: Vec<String>,
    /// A file of such repositories, one on each line
    #[arg(long, value_name = "FILE", conflicts_with = "thread_id", help_heading = CODE)]
    repos: Option<PathBuf>,
}

/// The code that `--from FOLDER` names.
pub(super) async fn snapshot_folder(folder: &Path) -> CommandResult<Arc<CodeSource>> {
    let path = std::path::absolute(folder).ok();
    let path = path.as_deref().and_then(|path| path.to_str());
    let path = path.ok_or_else(|| usage_error("--from needs a folder with a UTF-8 name"))?;
    Ok(Arc::new(CodeSource::Checkout(crate::workspace::snapshot_checkout(path).await?)))
}

impl SourceArgs {
    /// `base` is the ref of the repositories that name none.
    pub async fn read(&self, base: Option<&str>) -> CommandResult<Vec<Arc<CodeSource>>> {
        if let Some(folder) = &self.from {
            return Ok(vec![snapshot_folder(folder).await?]);
        }
        let parse = |text: &String| {
            RepositorySource::parse(text).map_err(|why| usage_error(format!("--repo: {why}")))
        };
        let mut repositories = self.repo.iter().map(parse).collect::<Result<Vec<_>, _>>()?;
        if let Some(path) = &self.repos {
            let text = input::read_text(path, TASK_FILE_LIMIT)?;
            repositories.extend(parse_repositories(&input::display_name(path), &text)?);
        }
        let at_base = |repository: RepositorySource| {
            let repository = repository.or_at(base);
            let repository = repository.map_err(|why| usage_error(format!("--base: {why}")))?;
            Ok(Arc::new(CodeSource::Repository(repository)))
        };
        repositories.into_iter().map(at_base).collect()
    }
}
