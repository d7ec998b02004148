//! The simulated machine of one case: its folders, and a `git` that fails at a chosen call.

use std::path::PathBuf;

use codex_fleet::protocol::{Fault, LaunchSettings};
use codex_fleet::session::HostConnection;
use fastrand::Rng;
use testbed::{HostSet, TestHost};

use super::folder::FolderContents;

/// Fails the call at which the number in `countdown` has reached 0.
const FAILING_GIT: &str = r#"if read -r left <"$HOME/countdown" && [ "$left" -ge 0 ]; then
  echo $((left - 1)) >"$HOME/countdown"
  [ "$left" != 0 ] || { echo "fatal: an injected failure of git $*" >&2; exit 128; }
fi
exec /usr/bin/git "$@""#;

const SETTINGS: &str = "[user]\nname = Test\nemail = test@example.com\n[init]\ntemplateDir =\n\
    [maintenance]\nauto = false\n[protocol \"file\"]\nallow = always\n\
    [filter \"rot13\"]\nclean = tr a-z n-za-m\nsmudge = tr a-z n-za-m\nrequired = true\n\
    [filter \"lfs\"]\nprocess = git-lfs filter-process\nrequired = true\n";

/// Which git calls fail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FailureMode {
    /// In a third of the operations, one call.
    Random,
    /// In each operation, every call in turn.
    Every,
}

pub struct ModelMachine {
    hosts: HostSet,
    pub rng: Rng,
    pub failures: FailureMode,
    /// How many failures have been injected.
    pub injected: usize,
    /// What has been done, for the report of a failure.
    pub log: Vec<String>,
}

impl ModelMachine {
    pub fn new(seed: u64, failures: FailureMode) -> Self {
        let machine = Self {
            hosts: HostSet::new(1),
            rng: Rng::with_seed(seed),
            failures,
            injected: 0,
            log: Vec::new(),
        };
        machine.host().write(".gitconfig", SETTINGS);
        machine.host().script("tools/unused", FAILING_GIT);
        // Hosts differ in their `sh`, and some have only BusyBox's tools.
        machine.host().sh(match seed % 8 {
            3 => "ln -s /bin/bash tools/sh",
            5 => "busybox --install -s tools",
            _ => ":",
        });
        machine
    }

    /// The machine as the product reaches it, with its workspace in this folder of the home.
    pub fn connection(&self, workspace: &str) -> HostConnection {
        let text = |path: PathBuf| path.to_str().unwrap().to_owned();
        let home = text(self.host().home.clone());
        let env = [
            ("HOME", home.clone()),
            ("XDG_CONFIG_HOME", home.clone()),
            ("GIT_CEILING_DIRECTORIES", text(self.hosts.folder().to_owned())),
        ];
        HostConnection::on_this_machine(LaunchSettings {
            cwd: Some(format!("{home}/{workspace}")),
            path_prepend: vec![format!("{home}/tools"), "/usr/bin".to_owned()],
            env: env.map(|(name, value)| (name.to_owned(), value)).into(),
            ..LaunchSettings::default()
        })
    }

    /// Runs the command in each of the folders, which are absolute or in the home.
    #[track_caller]
    pub fn edit(&mut self, folders: &[&str], command: &str) {
        self.log.push(format!("{folders:?}: {command}"));
        let script = folders.iter().map(|folder| format!("cd; cd {folder}\n{command}\n"));
        self.host().sh(&script.collect::<String>());
    }

    #[track_caller]
    pub fn output_of(&self, folder: &str, command: &str) -> String {
        self.host().sh(&format!("cd {folder}\n{command}"))
    }

    pub fn path(&self, folder: &str) -> PathBuf {
        self.host().home.join(folder)
    }

    pub fn files(&self, folder: &str) -> FolderContents {
        FolderContents::read(&self.path(folder))
    }

    /// Runs the operation with injected failures, and then until it has had none. `on_failure` checks
    /// what each failed run has left. A run that succeeds in spite of a failure is judged as any other.
    pub async fn run_with_failures<T>(
        &mut self,
        name: &str,
        mut operation: impl AsyncFnMut() -> Result<T, Fault>,
        on_failure: impl Fn(&Self, &Fault),
    ) -> Result<T, Fault> {
        let calls = match self.failures {
            FailureMode::Every => 0..u32::MAX,
            FailureMode::Random if self.rng.u8(..3) > 0 => 0..0,
            FailureMode::Random => {
                let call = self.rng.u32(..30);
                call..call + 1
            }
        };
        for call in calls {
            match self.fail_at(name, call, operation()).await {
                (Err(fault), true) => on_failure(self, &fault),
                (result, _) => return result,
            }
        }
        self.log.push(name.to_owned());
        operation().await
    }

    /// Runs the operation with a failure at git call number `call`. Also returns whether it reached
    /// that call.
    pub async fn fail_at<T>(
        &mut self,
        name: &str,
        call: u32,
        operation: impl Future<Output = T>,
    ) -> (T, bool) {
        self.log.push(format!("{name}, with a failure at git call {call}"));
        self.host().write("countdown", format!("{call}\n"));
        // The wrapper is named `git` only during this operation, since it doubles the cost of a call.
        let [unused, git] = ["tools/unused", "tools/git"].map(|name| self.path(name));
        std::fs::rename(&unused, &git).unwrap();
        let result = operation.await;
        std::fs::rename(&git, &unused).unwrap();
        let has_failed = self.host().read("countdown") == "-1\n";
        self.injected += usize::from(has_failed);
        (result, has_failed)
    }

    fn host(&self) -> &TestHost {
        &self.hosts[0]
    }
}

impl Drop for ModelMachine {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("The case's steps:\n{}", self.log.join("\n"));
        }
    }
}
