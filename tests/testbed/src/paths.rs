//! Where the test fleet keeps its files and finds its programs.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use tempfile::TempDir;

/// The Codex release that hosts have by default, and the oldest that we support. `tests/setup.sh`
/// fetches both.
pub const CODEX: &str = "0.173.0";
pub const OLD_CODEX: &str = "0.136.0";

/// The `codex` program of one of those releases.
pub fn codex(release: &str) -> PathBuf {
    tool(&format!("codex-{release}/codex_cli_bin/bin/codex"))
}

/// The path of a tool that `tests/setup.sh` fetched into `$TESTBED_TOOLS`, or else into `target/tools`.
pub fn tool(name: &str) -> PathBuf {
    let path = tools().join(name);
    path.canonicalize()
        .unwrap_or_else(|_| panic!("{} is missing; run `make setup`", path.display()))
}

pub(crate) fn tools() -> PathBuf {
    std::env::var_os("TESTBED_TOOLS").map_or_else(|| target().join("tools"), Into::into)
}

/// The program under test, of the same build as this one.
pub fn codex_fleet() -> PathBuf {
    profile().join("codex-fleet")
}

/// This crate's program, built on first use, because Cargo builds no examples for `cargo test --test NAME`.
pub fn testbed() -> &'static Path {
    static PATH: LazyLock<PathBuf> = LazyLock::new(|| {
        let path = profile().join("examples/testbed");
        if std::env::current_exe().unwrap() != path {
            let mut cargo = Command::new(env!("CARGO"));
            cargo.args([
                "build",
                "--offline",
                "--workspace",
                "--example",
                "testbed",
                "--target-dir",
            ]);
            cargo.arg(target()).args(is_release().then_some("--release"));
            crate::process::stdout(&mut cargo);
        }
        path
    });
    &PATH
}

/// A folder under Cargo's target folder, removed when dropped.
pub fn scratch() -> TempDir {
    let parent = target().join("tmp");
    std::fs::create_dir_all(&parent).unwrap();
    tempfile::Builder::new().prefix("bed").tempdir_in(parent).unwrap()
}

/// An installed program, by its full path.
pub(crate) fn system(name: &str) -> PathBuf {
    ["/usr/bin", "/bin", "/usr/sbin", "/usr/local/bin"]
        .iter()
        .map(|folder| Path::new(folder).join(name))
        .find(|path| path.exists())
        .unwrap_or_else(|| panic!("{name} is not installed; run `make setup`"))
}

/// Writes a file, making its folders.
pub(crate) fn write(path: &Path, contents: impl AsRef<[u8]>) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, contents).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
}

/// Quotes one word for `sh`.
pub(crate) fn quote(word: impl AsRef<std::ffi::OsStr>) -> String {
    shlex::try_quote(word.as_ref().to_str().unwrap()).unwrap().into_owned()
}

pub(crate) fn is_release() -> bool {
    profile().ends_with("release")
}

/// The profile's folder, such as `target/debug`.
fn profile() -> PathBuf {
    let program = std::env::current_exe().unwrap();
    // Tests lie in `deps`, and this crate's program in `examples`.
    program.ancestors().nth(2).unwrap().to_owned()
}

fn target() -> PathBuf {
    profile().parent().unwrap().to_owned()
}
