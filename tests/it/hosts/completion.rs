//! The completion of host names and job ids, tried in real shells.

use testbed::{FinishedCommand, InstalledToybox, RunningCommand, TestFleet};

use super::{DEFAULT_INVENTORY, INVENTORY, Laptop};

/// Each typed line, and the word to which Tab completes its last word.
const CASES: [(&str, &str); 7] = [
    ("-H ol", "old"),
    ("exec --hosts a", "all"),
    ("-H old,gpus", "old,gpus"),
    ("-H all,gpu1,o", "all,gpu1,old"),
    ("-i ~/other.toml -H b", "box"),
    ("--inventory=other.toml -H b", "box"),
    ("hosts revoke ol", "old"),
];

fn laptop() -> Laptop {
    let laptop = Laptop::new();
    laptop.write(DEFAULT_INVENTORY, INVENTORY);
    laptop.write("other.toml", "[hosts.box]");
    laptop
}

#[test]
fn fish_completes_host_names() {
    let laptop = laptop();
    for (typed, wanted) in
        CASES.into_iter().chain([("-H gp", "gpu1\ngpus"), ("--hosts=ol", "--hosts=old")])
    {
        let script =
            format!("codex-fleet completions fish | source; complete -C 'codex-fleet {typed}'");
        let run =
            FinishedCommand::of(laptop.command("fish").args(["--no-config", "-c", &script])).ok();
        let mut offered: Vec<_> =
            run.stdout.lines().filter_map(|line| line.split('\t').next()).collect();
        offered.sort();
        assert_eq!(offered.join("\n"), wanted, "{typed}");
    }
}

#[test]
fn bash_completes_host_names() {
    let laptop = laptop();
    // Ctrl-T prints the line being edited, and clears it.
    let rc = r#"source <(codex-fleet completions bash)
        bind -x '"\C-t": echo "<$READLINE_LINE>"; READLINE_LINE='
        PS1='ready: '"#;
    laptop.write("rc", rc);
    let shell = ["-qefc", "bash --rcfile rc", "/dev/null"];
    let mut bash = RunningCommand::start(laptop.command("script").args(shell));
    for (typed, wanted) in CASES {
        bash.expect("ready: ");
        bash.send(format!("codex-fleet {typed}\t\x14")).expect("<");
        let line = bash.expect(">");
        assert_eq!(line.trim_end_matches(['>', ' ']).rsplit(' ').next(), Some(wanted), "{line}");
    }
}

#[test]
fn job_ids_complete_with_their_titles() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let laptop = &fleet.controller;
    std::os::unix::fs::symlink(testbed::codex_fleet(), laptop.home.join("bin/codex-fleet"))
        .unwrap();
    let complete = |typed: &str| {
        let script = "codex-fleet completions fish | source; complete -C \"codex-fleet $argv\"";
        let mut fish = laptop.command("fish");
        let offered =
            FinishedCommand::of(fish.args(["--no-config", "-c", script, typed])).ok().stdout;
        let is_job = |line: &&str| !line.starts_with('-');
        offered.lines().filter(is_job).map(str::to_owned).collect::<Vec<_>>()
    };
    assert_eq!(complete("job wait "), ["last"]);
    assert!(!laptop.home.join(".local/state/codex-fleet").exists());

    let [older, newer] = ["Older", "Two\nlines\tand $(a) \x1b[2J"].map(|title| {
        let run = fleet.run(["turn", "run", "hi", "--title", title, "--wait", "--json"]).ok();
        run.json()["job"].as_str().unwrap().to_owned()
    });
    assert_eq!(
        complete("job diff "),
        ["last".to_owned(), format!("{newer}\tTwo lines and $(a)"), format!("{older}\tOlder")]
    );
    for command in ["job pr", "job prune", "exec --job"] {
        assert_eq!(complete(&format!("{command} {}", &older[..5])), [format!("{older}\tOlder")]);
    }
}
