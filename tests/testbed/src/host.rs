//! Test hosts. Each is a home folder and an environment on this machine.

use std::io::Write;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use tempfile::TempDir;

use crate::paths::{self, quote};
use crate::process::{self, LiveProcess, MARKER};

/// It is 0 on every host, so that a test can count connections and processes. A warm fleet empties it.
pub(crate) const PERSIST_VARIABLE: &str = "CODEX_FLEET_PERSIST";

/// `host1`, `host2` and so on, as a slice. Dropping the last clone ends every process on them,
/// detached ones too, and removes their files.
#[derive(Clone)]
pub struct HostSet(Arc<HostFolder>);

struct HostFolder {
    hosts: Vec<TestHost>,
    folder: TempDir,
}

/// Changes to a host take effect for the next command or connection.
#[derive(Clone, Debug)]
pub struct TestHost {
    pub name: String,
    /// 127.0.0.1 for the first host, and so on.
    pub address: Ipv4Addr,
    /// `$HOME`, where a login starts. Its `bin` is first on the PATH.
    pub home: PathBuf,
    /// A script that runs its arguments in the host's environment.
    entry_script: PathBuf,
}

impl HostSet {
    pub fn new(count: usize) -> Self {
        Self::named((1..=count).map(|number| format!("host{number}")))
    }

    pub(crate) fn named(names: impl IntoIterator<Item = String>) -> Self {
        let folder = paths::scratch();
        let create = |(index, name)| TestHost::create(folder.path(), index, name);
        Self(Arc::new(HostFolder {
            hosts: names.into_iter().enumerate().map(create).collect(),
            folder,
        }))
    }

    /// The folder that holds the homes. A test may keep its own files there.
    pub fn folder(&self) -> &Path {
        self.0.folder.path()
    }

    /// What is running on any of the hosts.
    pub fn processes(&self) -> Vec<LiveProcess> {
        process::marked(self.folder())
    }
}

impl std::ops::Deref for HostSet {
    type Target = [TestHost];

    fn deref(&self) -> &[TestHost] {
        &self.0.hosts
    }
}

impl Drop for HostFolder {
    fn drop(&mut self) {
        process::kill_marked(self.folder.path());
    }
}

impl TestHost {
    /// `~/repo`, which in a [`TestFleet`](crate::TestFleet) is a git repository with one commit.
    pub fn workspace(&self) -> PathBuf {
        self.home.join("repo")
    }

    /// Sets a variable for all that runs here.
    pub fn set_env(&self, name: &str, value: impl AsRef<std::ffi::OsStr>) {
        self.add_to_entry(&format!("export {name}={}", quote(value)));
    }

    /// Adds a line to the script that every command and login here starts with.
    pub(crate) fn add_to_entry(&self, line: &str) {
        let mut file = std::fs::File::options().append(true).open(self.env_file()).unwrap();
        file.write_all(format!("{line}\n").as_bytes()).unwrap();
        // The script stands for a file of the login, whose change a waiting shell notices.
        if self.home.join(".local/state/codex-fleet/tickets").exists() {
            self.write(".pam_environment", "");
        }
    }

    /// Makes `fish`, `tcsh` or `dash` the login shell in place of `bash`. To add a banner or nvm's
    /// PATH, [`write`](Self::write) the shell's rc file.
    pub fn set_shell(&self, name: &str) {
        self.set_env("SHELL", paths::system(name));
    }

    /// Writes a file at a path relative to the home, making its folders.
    pub fn write(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.home.join(path);
        // Remove the old file first: it may be a link to a program that every test shares.
        let _ = std::fs::remove_file(&path);
        paths::write(&path, contents);
        path
    }

    #[track_caller]
    pub fn read(&self, path: impl AsRef<Path>) -> String {
        let path = self.home.join(path);
        std::fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
    }

    /// Puts an `sh` script at a path relative to the home, such as `bin/codex`, replacing what is there.
    pub fn script(&self, path: impl AsRef<Path>, body: &str) -> PathBuf {
        let path = self.home.join(path);
        // A child process writes it, because Linux cannot run a file that any of our threads has open
        // for writing.
        let write = r#"mkdir -p "${1%/*}" && rm -f "$1" && printf '#!/bin/sh\n%s\n' "$2" >"$1" && chmod +x "$1""#;
        process::stdout(Command::new("sh").args(["-c", write, "sh"]).arg(&path).arg(body));
        path
    }

    /// Runs a script that must succeed in the home, and gives its stdout without the last newline.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        process::stdout(self.command("sh").args(["-ec", script]))
    }

    /// A command that runs here, without SSH.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new("/bin/sh");
        command.env_clear().current_dir(&self.home).arg(&self.entry_script).arg(program);
        command
    }

    /// The value of an inventory's `connect` key that reaches this host.
    pub fn connect(&self) -> Vec<String> {
        let [home, entry_script] =
            [&self.home, &self.entry_script].map(|path| path.to_str().unwrap());
        ["env", "-i", "-C", home, "/bin/sh", entry_script].map(String::from).into()
    }

    /// What is running here, detached or not.
    pub fn processes(&self) -> Vec<LiveProcess> {
        process::marked(&self.home)
    }

    fn create(folder: &Path, index: usize, name: String) -> Self {
        let address = Ipv4Addr::new(127, 0, (index / 250) as u8, (index % 250 + 1) as u8);
        let entry_script = folder.join(format!("enter/{address}.sh"));
        let host = Self { home: folder.join(&name), name, address, entry_script };
        std::fs::create_dir_all(host.home.join("bin")).unwrap();
        paths::write(&host.env_file(), "");
        let enter = format!(". {}\nexec \"$@\"\n", quote(host.env_file()));
        paths::write(&host.entry_script, enter);
        host.set_env(MARKER, &host.home);
        host.set_env("HOME", &host.home);
        host.set_env("CODEX_HOME", host.home.join(".codex"));
        host.set_env("PATH", format!("{}/bin:/usr/bin:/bin", host.home.display()));
        host.set_env("LANG", "C.UTF-8");
        // The target folder lies in this project's repository, which git must not find.
        host.set_env("GIT_CEILING_DIRECTORIES", folder);
        host.set_env(PERSIST_VARIABLE, "0");
        host.set_shell("bash");
        host
    }

    fn env_file(&self) -> PathBuf {
        self.entry_script.with_extension("env")
    }
}
