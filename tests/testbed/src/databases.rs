//! The empty databases of a Codex that has been started once. Creating them takes as long as a whole
//! turn, and most users' hosts have them.

use std::path::PathBuf;
use std::sync::LazyLock;

use crate::host::{HostSet, TestHost};
use crate::model::Model;
use crate::paths::{self, CODEX, quote};

/// Each file's path in the home, and its contents.
static DATABASES: LazyLock<Vec<(PathBuf, Vec<u8>)>> = LazyLock::new(|| {
    let model = Model::start();
    let hosts = HostSet::new(1);
    let host = &hosts[0];
    host.write(".codex/config.toml", model.codex_config(&host.name));
    let codex = quote(paths::codex(CODEX));
    host.sh(&format!("{codex} exec --ephemeral --skip-git-repo-check 'say: hi' </dev/null"));
    let read = |name: &str| {
        // Closing a database moves its write-ahead log into it.
        let close = "import sqlite3, sys; db = sqlite3.connect(sys.argv[1]); db.execute('VACUUM'); db.close()";
        let path = host.home.join(name);
        crate::process::stdout(
            std::process::Command::new("python3").args(["-c", close]).arg(&path),
        );
        (name.into(), std::fs::read(path).unwrap())
    };
    host.sh("ls .codex/*.sqlite").lines().map(read).collect()
});

/// Gives the host those of the release [`CODEX`].
pub(crate) fn install(host: &TestHost) {
    DATABASES.iter().for_each(|(path, contents)| drop(host.write(path, contents)));
}
