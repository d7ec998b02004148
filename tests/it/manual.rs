//! Checks the manual: its commands run, its references match the code, and its links have targets.

use std::path::{Path, PathBuf};
use std::process::Command;

use testbed::{
    CODEX, FinishedCommand, InstalledToybox, RunningCommand, Signal, TestFleet, codex_fleet,
};

/// What the model does for the prompts that the pages use. It echoes any other.
const SCRIPTS: &[(&str, &str)] = &[
    ("Upgrade to serde 2", "write: Cargo.toml serde = \"2\""),
    ("Add a line to the changelog", "write: CHANGELOG.md Upgraded."),
    ("Fix the flaky test", "run: pwd >fix"),
    ("Document the config loader", "write: CONFIG.md How it loads."),
    ("Fix the warnings", "write: lib.rs // No warnings."),
    ("Restart the service", "escalate: touch ~/restarted"),
    ("How much disk is free on gpu01?", "say: {\"free_gb\": 1}"),
    ("How much disk is free on gpu02?", "say: {\"free_gb\": 2}"),
    ("How much disk is free on gpu03?", "say: {\"free_gb\": 3}"),
];

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn pages() -> Vec<PathBuf> {
    let docs = root().join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    docs.filter(|path| path.extension().is_some_and(|extension| extension == "md"))
        .chain([root().join("README.md")])
        .collect()
}

/// The fleet of the examples: `gpu01` to `gpu03`, each with a project and a remote, and a laptop that
/// has Codex and a clone.
fn example_fleet(toybox: InstalledToybox) -> TestFleet {
    let fleet =
        testbed::FleetBuilder::new(testbed::TransportKind::Ssh, toybox).hosts(3).warm().start();
    let laptop = &fleet.controller;
    let mut aliases = String::new();
    for (number, host) in (1..).zip(fleet.hosts.iter()) {
        for alias in [format!("gpu0{number}"), format!("devbox{number}")] {
            aliases += &format!("Host {alias}\n  HostName {}\n", host.address);
        }
        host.write("repo/Makefile", "deps:\n\ttouch .deps\ntest:\n\ttest -f README.md\n");
        host.write("repo/src/lib.rs", "");
        host.sh("git init -q --bare origin; cd repo; git add .; git commit -qm Project; git remote add origin ~/origin; git push -q origin main");
    }
    laptop.write(".ssh/config", aliases + "Match all\n" + &laptop.read(".ssh/config"));
    laptop.write(".codex/config.toml", fleet.model.codex_config("laptop"));
    laptop.sh(&format!("git clone -q '{}' repo", fleet.hosts[0].workspace().display()));
    for (program, name) in
        [(testbed::codex(CODEX), "bin/codex"), (codex_fleet(), "bin/codex-fleet")]
    {
        std::os::unix::fs::symlink(program, laptop.home.join(name)).unwrap();
    }
    let inventory = blocks(&std::fs::read_to_string(root().join("README.md")).unwrap())
        .into_iter()
        .find(|block| block.language == "toml");
    for path in [".config/codex-fleet/fleet.toml", "repo/fleet.toml"] {
        laptop.write(path, &inventory.as_ref().unwrap().text);
    }
    SCRIPTS.iter().for_each(|(prompt, script)| fleet.model.script(prompt, script));
    fleet
}

struct CodeBlock {
    language: String,
    text: String,
    /// Where the reader is told to save the block: the paragraph before it starts with this name.
    file: Option<String>,
}

fn blocks(page: &str) -> Vec<CodeBlock> {
    let parts: Vec<_> = page.split("\n```").collect();
    let block = |pair: &[&str]| {
        let (language, text) = pair[1].split_once('\n').unwrap();
        let named = pair[0]
            .trim_end()
            .rsplit("\n\n")
            .next()
            .and_then(|paragraph| paragraph.strip_prefix('`')?.split('`').next());
        let file = named
            .filter(|name| name.contains('.') && !name.contains([' ', '/']))
            .map(str::to_owned);
        CodeBlock { language: language.to_owned(), text: format!("{text}\n"), file }
    };
    parts.chunks_exact(2).map(block).collect()
}

/// Runs each command of a page, in order, and returns each command with its result.
fn run_page(fleet: &TestFleet, page: &str) -> Vec<(String, FinishedCommand)> {
    let mut runs = Vec::new();
    for block in blocks(&std::fs::read_to_string(root().join(page)).unwrap()) {
        if let Some(file) = block.file.filter(|_| block.language != "sh") {
            fleet.controller.write(format!("repo/{file}"), &block.text);
        }
        let script =
            if block.language == "sh" { block.text.replace("\\\n", "") } else { String::new() };
        for line in script.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
            let is_server = line.contains("proxy serve") || line.contains(" dashboard");
            let mut command = fleet.controller.command("sh");
            command
                .current_dir(fleet.controller.workspace())
                .args(["-c", &format!("{}{line}", if is_server { "exec " } else { "" })]);
            runs.push((
                line.to_owned(),
                if is_server {
                    serve_briefly(&mut command)
                } else {
                    FinishedCommand::of(&mut command)
                },
            ));
        }
    }
    runs
}

fn serve_briefly(command: &mut Command) -> FinishedCommand {
    let mut server = RunningCommand::start(command);
    testbed::eventually("the server has said something", || {
        server.so_far().stdout.contains('\n') || server.so_far().stderr.contains('\n')
    });
    server.signal(Signal::INT);
    let run = server.finish();
    let mut stopped = run.clone();
    stopped.code = if run.stdout.contains("token=") { Some(0) } else { run.code };
    stopped
}

fn check(page: &str, toybox: InstalledToybox) -> TestFleet {
    check_on(example_fleet(toybox), page)
}

fn check_on(fleet: TestFleet, page: &str) -> TestFleet {
    for (line, run) in run_page(&fleet, page) {
        run.exits(
            line.split_once("# exits ").map_or(0, |(_, status)| status[..1].parse().unwrap()),
        );
    }
    fleet
}

/// The pages that have a test of their own.
const TESTED_SEPARATELY: [&str; 3] = ["README.md", "changes.md", "commands.md"];

#[test]
fn the_readme_works_on_bare_hosts() {
    let fleet = check("README.md", InstalledToybox::None);
    assert_eq!(fleet.host("host2").sh("git -C repo show serde-2:Cargo.toml"), "serde = \"2\"");
}

#[test]
fn the_guide_to_changes_makes_real_changes() {
    let fleet = example_fleet(InstalledToybox::Builtin);
    let github = testbed::GitHub::start(&fleet);
    for name in ["acme/api", "acme/web"] {
        github.import(name, &fleet.hosts[0].workspace());
    }
    fleet.hosts.iter().for_each(|host| drop(host.script("bin/cargo", "grep serde Cargo.toml")));
    fleet
        .controller
        .sh("git config --global user.name Me; git config --global user.email me@example.com");
    let fleet = check_on(fleet, "docs/changes.md");
    assert_eq!(github.pull_requests().len(), 2);
    assert_eq!(github.git("acme/web", "diff --name-only main serde-2"), "CHANGELOG.md\nCargo.toml");
    for host in fleet.hosts.iter() {
        assert_eq!(host.sh("git -C origin show --format= --name-only serde-2"), "Cargo.toml");
        assert_eq!(host.sh("git -C repo status --short"), "");
    }
    assert!(fleet.controller.read("repo/fix").contains("/worktrees/"));
    let merged = fleet.controller.sh("git -C repo diff --name-only main backlog");
    assert_eq!(merged, "CONFIG.md\nsrc/lib.rs");
}

#[test]
fn the_commands_of_every_other_page_work() {
    for page in
        pages().iter().filter(|page| !TESTED_SEPARATELY.iter().any(|name| page.ends_with(name)))
    {
        if std::fs::read_to_string(page).unwrap().contains("```sh") {
            check(page.to_str().unwrap(), InstalledToybox::Builtin);
        }
    }
}

/// Many examples fail because they have no job to act on, and only one host has Codex, but none may fail as a usage error.
#[test]
fn the_examples_in_the_help_are_understood() {
    let fleet = example_fleet(InstalledToybox::Builtin);
    fleet.hosts[1..].iter().for_each(|host| drop(host.sh("rm bin/codex")));
    for (line, run) in run_page(&fleet, "docs/commands.md") {
        assert!(
            run.code.is_some_and(|code| code <= 4) && !run.stderr.contains("try '--help'"),
            "{line}\n{run:?}"
        );
    }
}

#[test]
fn the_help_lists_every_command_and_each_has_an_example() {
    let mut commands = vec![Vec::<String>::new()];
    let mut found = Vec::new();
    while let Some(words) = commands.pop() {
        let help = FinishedCommand::of(Command::new(codex_fleet()).args(&words).arg("-h"))
            .ok()
            .prints("Example")
            .stdout;
        let lists = help.lines().take_while(|line| !matches!(*line, "Arguments:" | "Options:"));
        let names = lists
            .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
            .filter(|name| !matches!(*name, "" | "help"));
        commands.extend(names.map(|name| [&words[..], &[name.to_owned()]].concat()));
        found.push(words.join(" "));
    }
    let reference = std::fs::read_to_string(root().join("docs/commands.md")).unwrap();
    for command in reference.lines().filter_map(|line| line.strip_prefix("## ")) {
        assert!(found.iter().any(|name| name == command), "no help lists `{command}`");
    }
}

#[test]
fn the_generated_references_are_current() {
    for page in ["commands", "errors"] {
        let made =
            FinishedCommand::of(Command::new(codex_fleet()).args(["manual", page])).ok().stdout;
        assert!(
            made == std::fs::read_to_string(root().join(format!("docs/{page}.md"))).unwrap(),
            "run `make docs`"
        );
    }
}

#[test]
fn every_link_leads_somewhere() {
    for page in pages() {
        let text = std::fs::read_to_string(&page).unwrap();
        for link in text
            .split("](")
            .skip(1)
            .filter_map(|rest| rest.split(')').next())
            .filter(|link| !link.contains("://"))
        {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_heading = || {
                let text = std::fs::read_to_string(&target)
                    .unwrap()
                    .to_lowercase()
                    .replace(['`', '\''], "");
                text.lines()
                    .filter(|line| line.starts_with('#'))
                    .any(|line| line.trim_start_matches(['#', ' ']).replace(' ', "-") == heading)
            };
            assert!(
                target.exists() && (heading.is_empty() || has_heading()),
                "{}: {link}",
                page.display()
            );
        }
    }
}
