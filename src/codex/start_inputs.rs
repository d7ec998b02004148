//! The files on this machine that an app-server reads only when it starts. If none of them has changed,
//! one that was started earlier is as good as a new one. What a thread reads, such as AGENTS.md and
//! skills, is not among them.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde_json::Value;
use walkdir::WalkDir;

use crate::protocol::{CODEX_PATH, LaunchSettings};

/// Smaller files are read too, since a network file system answers `stat` from its cache.
const READ_LIMIT: u64 = 1 << 20;

/// A process's environment variables.
pub type ProcessVariables = std::collections::BTreeMap<String, String>;

#[derive(Default)]
pub(super) struct StartInputs {
    /// Where the launch script looks for Codex, in order.
    programs: Vec<PathBuf>,
    /// The folders in which Codex looks for settings.
    settings: Vec<PathBuf>,
    /// Other files and folders. Any path here need not exist.
    others: Vec<PathBuf>,
    digest: u64,
}

impl StartInputs {
    /// The inputs of an app-server that is about to start in the workspace.
    pub fn before_start(launch: &LaunchSettings, variables: &ProcessVariables) -> Self {
        let variable = |name: &str| variables.get(name).map_or("", String::as_str);
        let home = Path::new(variable("HOME"));
        let workspace = Path::new(launch.cwd.as_deref().unwrap_or("/"));
        let command = launch.codex_command.as_deref().unwrap_or("codex");
        let programs = if command.contains('/') {
            vec![workspace.join(command)]
        } else {
            let installed = home.join(CODEX_PATH).join("current/bin");
            let folders = variable("PATH").split(':').map(|folder| workspace.join(folder));
            [installed].into_iter().chain(folders).map(|folder| folder.join(command)).collect()
        };
        let codex_home = match variable("CODEX_HOME") {
            "" => home.join(".codex"),
            chosen => workspace.join(chosen),
        };
        let mut settings = vec![codex_home, "/etc/codex".into()];
        let mut others = vec![workspace.to_owned()];
        for folder in workspace.ancestors() {
            settings.push(folder.join(".codex"));
            others.push(folder.join(".git"));
        }
        others.extend(variables.values().filter_map(|value| named_file(value)));
        Self { programs, settings, others, digest: 0 }.stamped()
    }

    /// The files that Codex's settings name, such as a catalog of models.
    pub fn named_in(config: &Value) -> Self {
        let mut others = Vec::new();
        let mut values = vec![config];
        while let Some(value) = values.pop() {
            match value {
                Value::String(text) => others.extend(named_file(text)),
                Value::Array(items) => values.extend(items),
                Value::Object(members) => values.extend(members.values()),
                _ => {}
            }
        }
        Self { others, ..Self::default() }.stamped()
    }

    pub fn are_unchanged(&self) -> bool {
        self.current_digest() == self.digest
    }

    /// Whether the command is Codex itself or npm's launcher. Nobody knows what a wrapper reads.
    pub fn is_plain_codex(&self) -> bool {
        let is_program = |path: &&PathBuf| {
            path.metadata().is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0)
        };
        let found = self.programs.iter().find(is_program).and_then(|path| path.canonicalize().ok());
        let Some(program) = found else { return false };
        let name = program.file_name().unwrap_or_default().to_string_lossy();
        let mut magic = [0; 4];
        let read = fs::File::open(&program).and_then(|mut file| file.read_exact(&mut magic));
        name == "codex.js" || (name.starts_with("codex") && read.is_ok() && magic == *b"\x7fELF")
    }

    /// Whether a setting may put the login in a keyring, where we would not see it change or expire.
    pub fn may_use_keyring(&self, codex_args: &[String]) -> bool {
        let files = self.settings.iter().flat_map(|folder| settings_files(folder));
        let files = files.filter(|path| path.extension().is_some_and(|ending| ending == "toml"));
        let texts = files.filter_map(|path| fs::read_to_string(path).ok());
        texts.chain(codex_args.iter().cloned()).any(|text| {
            let mut stores = text.lines().filter(|line| line.contains("auth_credentials_store"));
            stores.any(|line| line.contains("cli_") && !line.contains("file"))
        })
    }

    fn stamped(self) -> Self {
        Self { digest: self.current_digest(), ..self }
    }

    fn current_digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        let settings = self.settings.iter().flat_map(|folder| settings_files(folder));
        for path in self.programs.iter().chain(&self.others).cloned().chain(settings) {
            let Ok(file) = path.metadata() else { continue };
            (&path, file.dev(), file.ino()).hash(&mut hasher);
            if file.is_file() {
                (file.len(), file.ctime(), file.ctime_nsec()).hash(&mut hasher);
                (file.len() < READ_LIMIT).then(|| fs::read(&path).ok()).hash(&mut hasher);
            }
        }
        hasher.finish()
    }
}

/// The folder and its settings, without the caches, logs and databases that Codex writes there.
fn settings_files(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let is_setting = |entry: &walkdir::DirEntry| {
        let name = entry.file_name().to_string_lossy();
        let is_document = name.ends_with(".toml") || name.ends_with(".json");
        entry.depth() != 1
            || matches!(&*name, ".env" | "agents" | "rules")
            || (is_document && !name.contains("cache"))
    };
    let walk = WalkDir::new(folder).follow_links(true).max_depth(4).sort_by_file_name();
    walk.into_iter().filter_entry(is_setting).flatten().map(walkdir::DirEntry::into_path)
}

fn named_file(text: &str) -> Option<PathBuf> {
    let path = Path::new(text);
    (path.is_absolute() && path.is_file()).then(|| path.to_owned())
}
