//! Finds the root of the workspace that a command means, and the mode of its state.
//!
//! The account's home is never a workspace: its `.codex` is Codex's own, with the user's login.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use clap::ValueEnum;

use super::ToyboxConfig;
use crate::protocol::deferred::QueueMode;
use crate::protocol::tasks::{RequestedMode, WorkspaceCall};
use crate::protocol::{Fault, FaultCode};

pub(super) const MODE_VARIABLE: &str = "CODEX_WORKSPACE_MODE";

/// The file of a workspace's tasks, from its root.
pub(super) const TASK_FILE: &str = ".codex/workspace.toml";

#[derive(Clone)]
pub(super) struct WorkspaceRoot {
    /// The toybox's settings, with the root as its workspace.
    pub config: ToyboxConfig,
    pub mode: QueueMode,
    pub requested_mode: RequestedMode,
}

impl WorkspaceRoot {
    pub fn of_call<T>(config: &ToyboxConfig, call: &WorkspaceCall<T>) -> Result<Self, Fault> {
        let from_variable = (config.variable)(MODE_VARIABLE).map(|text| {
            RequestedMode::from_str(&text, false).map_err(|_| {
                let message = format!("{MODE_VARIABLE} is {text:?}, not auto, local or actions");
                Fault::new(FaultCode::BadRequest, message)
            })
        });
        let requested_mode =
            call.mode.map(Ok).or(from_variable).transpose()?.unwrap_or(RequestedMode::Auto);
        let mode = match requested_mode {
            RequestedMode::Auto if config.is_in_actions() => QueueMode::Actions,
            RequestedMode::Auto | RequestedMode::Local => QueueMode::Local,
            RequestedMode::Actions => QueueMode::Actions,
        };
        Ok(Self { config: config.at_root(call.workspace_root.as_deref())?, mode, requested_mode })
    }

    /// The workspace whose queue holds an intent of this mode.
    pub fn of_queue(config: ToyboxConfig, mode: QueueMode) -> Self {
        let requested_mode = match mode {
            QueueMode::Local => RequestedMode::Local,
            QueueMode::Actions => RequestedMode::Actions,
        };
        Self { config, mode, requested_mode }
    }

    pub fn path(&self) -> &Path {
        self.config.workspace().as_ref()
    }

    pub fn codex_folder(&self) -> PathBuf {
        self.path().join(".codex")
    }

    pub fn state_folder(&self, mode: QueueMode) -> PathBuf {
        self.codex_folder().join(format!("workspace/{mode}"))
    }

    /// The settings for a task. In the mode `actions`, its Codex lives in the workspace.
    pub fn task_config(&self) -> ToyboxConfig {
        let codex_home = match self.mode {
            QueueMode::Local => self.config.codex_home(),
            QueueMode::Actions => self.codex_folder(),
        };
        let mut config = self.config.clone();
        config.launch.env.extend([
            (MODE_VARIABLE.to_owned(), self.mode.to_string()),
            ("CODEX_HOME".to_owned(), codex_home.to_string_lossy().into_owned()),
        ]);
        config
    }
}

impl ToyboxConfig {
    /// These settings for the folder `path`, which starts at the toybox's own, or at `~`.
    pub(super) fn in_workspace(&self, path: Option<&str>) -> Result<Self, Fault> {
        let Some(path) = path else { return Ok(self.clone()) };
        let folder = match Path::new(path).strip_prefix("~") {
            Ok(inner) => self.home.0.join(inner),
            Err(_) => Path::new(self.workspace()).join(path),
        };
        let missing = |error| Fault::new(FaultCode::FolderMissing, format!("{path}: {error}"));
        let folder = folder.join(".").canonicalize().map_err(missing)?;
        let mut config = self.clone();
        config.launch.cwd = Some(folder.to_string_lossy().into_owned());
        Ok(config)
    }

    /// These settings for the root `given`, or else for the root that the toybox's folder is in.
    pub(super) fn at_root(&self, given: Option<&str>) -> Result<Self, Fault> {
        let found = self.find_root().to_string_lossy();
        let config = self.in_workspace(Some(given.unwrap_or(&found)))?;
        if self.is_a_home(config.workspace().as_ref()) {
            let folder = config.workspace();
            let message = format!("{folder} is no workspace: its .codex is the account's own");
            return Err(Fault::new(FaultCode::BadRequest, message)
                .hint("name a project's folder with --cwd, or with the host's `cwd`"));
        }
        Ok(config)
    }

    pub(super) fn codex_home(&self) -> PathBuf {
        let given = self.launch.env.get("CODEX_HOME").cloned();
        let given = given.or_else(|| (self.variable)("CODEX_HOME"));
        given.map_or_else(|| self.home.0.join(".codex"), PathBuf::from)
    }

    pub(super) fn is_in_actions(&self) -> bool {
        (self.variable)("GITHUB_ACTIONS").is_some_and(|value| value == "true")
    }

    /// The nearest folder below the home with a task file; else the nearest in the same repository
    /// with a `.codex`; else the toybox's folder. A task file that another account has put in a
    /// folder such as `/tmp` is passed over.
    fn find_root(&self) -> &Path {
        let start = Path::new(self.workspace());
        let above: Vec<_> = start.ancestors().take_while(|path| !self.is_a_home(path)).collect();
        let top = above.iter().position(|folder| folder.join(".git").exists());
        let in_repository = top.map_or(&[][..], |top| &above[..=top]);
        let owner = |path: &Path| path.metadata().ok().map(|metadata| metadata.uid());
        let trusted = [owner(start), Some(rustix::process::geteuid().as_raw())];
        let has_tasks = |folder: &Path| {
            folder.join(TASK_FILE).is_file() && trusted.contains(&owner(&folder.join(".codex")))
        };
        let with_tasks = above.iter().find(|folder| has_tasks(folder));
        let with_codex = || in_repository.iter().find(|folder| folder.join(".codex").is_dir());
        with_tasks.or_else(with_codex).copied().unwrap_or(start)
    }

    /// Whether the folder is the home, or has the account's Codex home as its `.codex`. A workflow
    /// and a task in the mode `actions` set `CODEX_HOME` to a workspace's on purpose.
    fn is_a_home(&self, folder: &Path) -> bool {
        let is_same = |left: &Path, right: &Path| {
            left.canonicalize().is_ok_and(|left| right.canonicalize().is_ok_and(|it| it == left))
        };
        let is_on_purpose = self.is_in_actions()
            || (self.variable)(MODE_VARIABLE).is_some_and(|mode| mode == "actions");
        let codex = folder.join(".codex");
        is_same(folder, &self.home.0)
            || is_same(&codex, &self.home.0.join(".codex"))
            || (is_same(&codex, &self.codex_home()) && !is_on_purpose)
    }
}
