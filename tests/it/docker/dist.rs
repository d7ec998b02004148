//! Tests the archive from `make dist`, which `CODEX_FLEET_ARCHIVE` names.

use std::path::Path;
use std::process::Command;

use testbed::{CODEX, FinishedCommand, HostSet};

use super::{docker, docker_stdout, unique_name};

/// A running container of an image that has only a static BusyBox and Codex: no C library.
struct BareContainer(String);

#[test]
#[ignore = "needs Docker and a release build: make dist-test"]
fn the_archive_is_complete_and_its_program_runs_on_a_bare_container() {
    let archive = std::env::var("CODEX_FLEET_ARCHIVE").expect("run `make dist-test`");
    let hosts = HostSet::new(1);
    let laptop = &hosts[0];
    FinishedCommand::of(laptop.command("tar").args(["-xzf", &archive, "--strip-components=1"]))
        .ok();
    for (file, text) in [
        ("README.md", "codex-fleet"),
        ("CHANGELOG.md", env!("CARGO_PKG_VERSION")),
        ("LICENSE", "Apache"),
        ("completions/codex-fleet.bash", "complete "),
        ("completions/_codex-fleet", "#compdef codex-fleet"),
        ("completions/codex-fleet.fish", "--command codex-fleet"),
        ("man/codex-fleet.1", "preflight"),
        ("man/codex-fleet-turn-run.1", "worktree"),
    ] {
        assert!(laptop.read(file).contains(text), "no {text:?} in {file}");
    }

    let bare = BareContainer::start(hosts.folder());
    let connect = ["docker", "exec", "-i", &bare.0];
    let inventory = laptop.write("fleet.toml", format!("[hosts.bare]\nconnect = {connect:?}"));
    let run = |args: &[&str]| {
        let mut command = Command::new(laptop.home.join("codex-fleet"));
        command.env("XDG_STATE_HOME", &laptop.home).arg("--json").arg("-i").arg(&inventory);
        FinishedCommand::of(command.args(args)).ok().host("bare")["result"].take()
    };
    assert_eq!(run(&["install"])["action"], "installed");
    assert_eq!(run(&["workspace", "toybox.status"])["version"], env!("CARGO_PKG_VERSION"));
    let reply = run(&["app", "config/read"]);
    assert!(reply["config"].is_object(), "{reply}");
    assert_eq!(run(&["uninstall"])["action"], "removed");
}

impl BareContainer {
    fn start(folder: &Path) -> Self {
        let bare = Self(unique_name());
        let import = r#"mkdir -p root/bin root/root && mkdir -m 1777 root/tmp && cd root
            cp /bin/busybox bin && for name in $(bin/busybox --list); do
                [ -e "bin/$name" ] || ln -s busybox "bin/$name"
            done
            tar -c . | docker import - "$1""#;
        FinishedCommand::of(
            Command::new("sh").args(["-ec", import, "sh", &bare.0]).current_dir(folder),
        )
        .ok();
        let codex = format!("--volume={}:/bin/codex:ro", testbed::codex(CODEX).display());
        let options = ["--detach", "--network=none", "--env=HOME=/root", &codex, "--name", &bare.0];
        docker_stdout(["run"].into_iter().chain(options).chain([&bare.0, "sleep", "600"]));
        bare
    }
}

impl Drop for BareContainer {
    fn drop(&mut self) {
        let _ = docker(["rm", "--force", &self.0]).output();
        let _ = docker(["rmi", &self.0]).output();
    }
}
