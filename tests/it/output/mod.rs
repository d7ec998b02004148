//! Snapshots of what the main commands print, for people and as JSON, and when they fail.
//!
//! After a deliberate change, run the tests with `INSTA_UPDATE=always` and review the diff of
//! `snapshots/`. Text output groups hosts only if they finish close together, so the commands here
//! have one live host, print a table, or read from the journal.

mod signals;

use std::fmt::Write;

use testbed::{CODEX, FinishedCommand, FleetBuilder, InstalledToybox, TestFleet, TransportKind};

/// Runs commands with the fleet as the default inventory, and records them as a terminal shows them.
struct CommandLog<'a> {
    fleet: &'a TestFleet,
    text: String,
}

impl<'a> CommandLog<'a> {
    fn new(fleet: &'a TestFleet) -> Self {
        let inventory = std::fs::read(&fleet.inventory).unwrap();
        fleet.controller.write(".config/codex-fleet/fleet.toml", inventory);
        Self { fleet, text: String::new() }
    }

    /// `arguments` is parsed by `sh`. Lines of stderr are recorded after stdout, marked with `!`.
    fn run(&mut self, arguments: &str) -> &mut Self {
        let mut shell = self.fleet.controller.command("sh");
        shell.args(["-c", &format!(r#"exec "$0" {arguments}"#)]).arg(testbed::codex_fleet());
        let FinishedCommand { code, stdout, stderr, .. } = FinishedCommand::of(&mut shell);
        let stderr: String = stderr.lines().map(|line| format!("! {line}\n")).collect();
        let code = code.unwrap();
        writeln!(self.text, "$ codex-fleet {arguments}\n{stdout}{stderr}[exit {code}]\n").unwrap();
        self
    }

    /// Compares the commands since the last call with the snapshot `name`.
    #[track_caller]
    fn assert_snapshot(&mut self, name: &str) {
        let mut text = std::mem::take(&mut self.text).replace(CODEX, "VERSION");
        text = text.replace(concat!('"', env!("CARGO_PKG_VERSION"), '"'), r#""VERSION""#);
        let jobs =
            FinishedCommand::of(self.fleet.bare_command().args(["job", "list", "--json"])).json();
        for job in jobs["jobs"].as_array().unwrap() {
            text = text.replace(job["id"].as_str().unwrap(), "JOB-ID");
        }
        let mut settings = insta::Settings::clone_current();
        for (pattern, replacement) in [
            (r#"/[^\s"'`]*/bed[[:alnum:]]{6}"#, "/TMP"),
            (r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "UUID"),
            (r"\d{4}-\d\d-\d\dT[\d:.]+Z", "TIMESTAMP"),
            (r#"("durationMs": ?)\d+"#, "${1}0"),
            (r" in( [\d.]+(ms|[hms])\b)+", " in TIME"),
            (r"later@\w+", "later@KEY"),
            (r"\d+[sm] ago {2,}", "AGE      "),
            (r"\d+[sm] ago", "AGE"),
        ] {
            settings.add_filter(pattern, replacement);
        }
        settings.set_prepend_module_to_snapshot(false);
        settings.set_omit_expression(true);
        settings.bind(|| insta::assert_snapshot!(name, text));
    }
}

/// `connect` commands keep ports and keys out of the output.
fn start_fleet(hosts: usize, toybox: InstalledToybox) -> TestFleet {
    FleetBuilder::new(TransportKind::Connect, toybox).hosts(hosts).start()
}

#[test]
fn exec() {
    let fleet = start_fleet(2, InstalledToybox::None);
    fleet.configure("[hosts.dead]\nconnect = ['false']");
    CommandLog::new(&fleet)
        .run("-H host1 exec -- cat README.md")
        .run("-H host1 exec -- 'echo out; echo password=hunter22 >&2; exit 7'")
        .run("-H host1,dead exec -- echo hi")
        .run(r#"-H all exec --json -- '[ $CODEX_FLEET_HOST = host1 ] && printf "\377"'"#)
        .run("-H host1 exec --jsonl -- echo hi")
        .run("-H all --batch 1,2 exec --dry-run -- rm x")
        .run("exec -- rm x")
        .assert_snapshot("exec");
}

#[test]
fn preflight() {
    let fleet = start_fleet(2, InstalledToybox::None);
    CommandLog::new(&fleet)
        .run("-H all preflight")
        .run("-H all --cwd /missing preflight")
        .run("-H host1 --cwd /missing preflight --json")
        .assert_snapshot("preflight");
}

#[test]
fn turns_and_jobs() {
    let fleet = start_fleet(2, InstalledToybox::None);
    fleet.configure("[hosts.'dead[1-2]']\nconnect = ['false']");
    let mut log = CommandLog::new(&fleet);
    log.run("job list")
        .run("-H host1 turn run 'write: a.txt one' --sandbox workspace-write --wait")
        .run("job diff last")
        .run("job diff last --json")
        .run("job show last --json")
        .run("job list")
        .assert_snapshot("one_turn");

    log.run("-H host1 turn run 'fail: 400' --wait")
        .run("job show last --status ok")
        .run("job show nosuch --json")
        .run("-H host2 turn run hi")
        .assert_snapshot("failed_turns");

    log.run("-H all turn run hi --wait --json").run("job show last").assert_snapshot("many_hosts");
}

#[test]
fn deferred() {
    let fleet = start_fleet(1, InstalledToybox::Builtin);
    CommandLog::new(&fleet)
        .run("-H all deferred list")
        .run("-H all deferred create hi --id later --at 2099-01-01T00:00:00Z")
        .run("-H all deferred list --json")
        .run("-H all deferred cancel later")
        .run("-H all deferred read nosuch")
        .assert_snapshot("deferred");
}

#[test]
fn hosts_and_bad_inventories() {
    let fleet = start_fleet(1, InstalledToybox::None);
    let inventory = crate::hosts::INVENTORY;
    fleet.controller.write("good.toml", inventory);
    fleet.controller.write("bad.toml", inventory.replace("sandbox", "sandbx"));
    fleet.controller.script("bin/ssh", "exec /usr/bin/ssh -F none \"$@\"");
    let mut log = CommandLog::new(&fleet);
    log.run("-i good.toml hosts list")
        .run("-i good.toml -H gpus hosts list --json")
        .assert_snapshot("hosts_list");
    log.run("-i bad.toml hosts")
        .run("-i bad.toml hosts --json")
        .run("-i good.toml -H gpuz hosts")
        .run("-i gone.toml hosts")
        .assert_snapshot("bad_inventory");
}
