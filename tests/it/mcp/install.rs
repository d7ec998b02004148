//! `mcp install` and `mcp doctor`.

use std::os::unix::fs::MetadataExt;

use testbed::{FinishedCommand, HostSet, TestHost};

const CONFIG: &str = ".codex/config.toml";

fn laptop() -> HostSet {
    let hosts = HostSet::new(1);
    hosts[0].write("fleet.toml", "[hosts.a]\n[hosts.b]\n");
    hosts
}

fn run(laptop: &TestHost, args: &str) -> FinishedCommand {
    FinishedCommand::of(laptop.command(testbed::codex_fleet()).args(args.split(' ')))
}

#[track_caller]
fn doctor(laptop: &TestHost, args: &str) -> String {
    let run = run(laptop, &format!("mcp doctor --json{args}"));
    let state = run.json()["state"].as_str().unwrap().to_owned();
    run.exits((state != "good").into());
    state
}

#[test]
fn install_merges_one_table_through_a_symlink_and_keeps_it_up_to_date() {
    let laptop = &laptop()[0];
    let mine = "\u{feff}# Mine\r\nmodel   = 'x'\r\n[mcp_servers.docs]\r\ncommand = \"docs\"";
    let file = laptop.write("dotfiles/codex.toml", mine);
    laptop.sh("mkdir .codex && ln -s ../dotfiles/codex.toml .codex/config.toml");
    laptop.set_env("SSH_AUTH_SOCK", "/run/agent-socket");
    assert_eq!(doctor(laptop, ""), "absent");
    run(laptop, "-i fleet.toml mcp install --dry-run").ok().prints("Would add");
    assert_eq!(laptop.read(CONFIG), mine);

    run(laptop, "-i fleet.toml -H a mcp install").ok().prints("Added the server for a in");
    let table = format!(
        "\n\n[mcp_servers.codex-fleet]\ncommand = {:?}\n\
         args = [\"mcp\", \"serve\", \"--inventory={}/fleet.toml\", \"--hosts=a\"]\n\
         env_vars = [\"SSH_AUTH_SOCK\", \"XDG_STATE_HOME\", \"CODEX_HOME\"]\ntool_timeout_sec = 300\n",
        testbed::codex_fleet(),
        laptop.home.display(),
    );
    assert_eq!(laptop.read("dotfiles/codex.toml"), mine.to_owned() + &table.replace('\n', "\r\n"));
    assert!(laptop.home.join(CONFIG).is_symlink());

    let inode = file.metadata().unwrap().ino();
    run(laptop, "-i fleet.toml -H a mcp install").ok().prints("Kept");
    assert_eq!(file.metadata().unwrap().ino(), inode);
    assert_eq!(doctor(laptop, ""), "good");
    assert_eq!(doctor(laptop, " -i fleet.toml -H b"), "stale");
    laptop.write("fleet.toml", "[hosts.b]\n");
    assert_eq!(doctor(laptop, ""), "stale");
    run(laptop, "-i fleet.toml -H b mcp install").ok().prints("Rewrote");
    let table = table.replace("--hosts=a", "--hosts=b").replace('\n', "\r\n");
    assert_eq!(laptop.read(CONFIG), mine.to_owned() + &table);

    // `mcp serve` must accept every option that `mcp install` writes.
    let options = "--ssh x[1-2] --cwd ~/r --toybox none --remote-path-prepend a:b --toybox-command t \
                   --codex-command c --codex-arg -x --timeout 1m --parallel 3 --connect-timeout 2s";
    run(laptop, &format!("mcp install {options}")).ok();
    assert_eq!(laptop.read(CONFIG).matches("\"--").count(), 10);
    assert_eq!(doctor(laptop, ""), "good");
}

#[test]
fn a_secret_is_reported_and_never_written_or_printed() {
    let laptop = &laptop()[0];
    laptop.write(
        CONFIG,
        "[mcp_servers.codex-fleet]\ncommand = 'x'\nenv.MY_TOKEN = 'hunter2hunter2'\n",
    );
    assert_eq!(doctor(laptop, ""), "raw_secret");
    let said = run(laptop, "mcp doctor").prints("env.MY_TOKEN");
    let refused = run(laptop, "mcp install --codex-arg=api_key=hunter2hunter2").exits(2);
    run(laptop, "mcp install").ok().warns("env.MY_TOKEN");
    assert!(laptop.read(CONFIG).contains("\"MY_TOKEN\"]"));
    for text in [said.stdout, refused.stderr, laptop.read(CONFIG)] {
        assert!(!text.contains("hunter2"), "{text}");
    }
}

#[test]
fn nothing_is_written_without_codex_or_over_a_broken_file() {
    let laptop = &laptop()[0];
    laptop.set_env("CODEX_HOME", laptop.home.join("elsewhere"));
    laptop.set_env("PATH", laptop.home.join("bin"));
    run(laptop, "mcp install").ok().prints("Codex is not installed");
    assert!(!laptop.home.join("elsewhere").exists());

    std::os::unix::fs::symlink(testbed::codex(testbed::CODEX), laptop.home.join("bin/codex"))
        .unwrap();
    run(laptop, "-i fleet.toml -H typo mcp install").exits(2);
    run(laptop, "mcp install").ok().prints("elsewhere/config.toml");
    laptop.write("elsewhere/config.toml", "model = 'x'\nbroken\n");
    run(laptop, "mcp install").exits(2).warns("config.toml:2:");
    assert_eq!(laptop.read("elsewhere/config.toml"), "model = 'x'\nbroken\n");
    assert!(!laptop.home.join(".codex").exists());
}
