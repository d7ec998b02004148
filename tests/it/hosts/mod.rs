//! The `hosts` commands, and the completion of host names.

mod completion;
mod trust;

use testbed::{FinishedCommand, HostSet, RunningCommand};

/// A controller that has `codex-fleet` on its PATH, and no running hosts.
struct Laptop(HostSet);

const DEFAULT_INVENTORY: &str = ".config/codex-fleet/fleet.toml";

impl Laptop {
    fn new() -> Self {
        let hosts = HostSet::new(1);
        std::os::unix::fs::symlink(testbed::codex_fleet(), hosts[0].home.join("bin/codex-fleet"))
            .unwrap();
        // OpenSSH finds ~/.ssh from the account, whatever HOME is.
        hosts[0].script("bin/ssh", "exec /usr/bin/ssh -F none \"$@\"");
        Self(hosts)
    }

    fn run(&self, line: &str) -> FinishedCommand {
        FinishedCommand::of(self.command("codex-fleet").args(line.split(' ')))
    }
}

impl std::ops::Deref for Laptop {
    type Target = testbed::TestHost;

    fn deref(&self) -> &Self::Target {
        &self.0[0]
    }
}

pub const INVENTORY: &str = r#"[defaults]
cwd = "~/repo"
env = { API_KEY = "hunter2" }

[hosts.gpu1]
ssh = "ci@127.0.0.1:2222"
groups = ["gpus"]
sandbox = "read-only"

[hosts."pod[1-2]"]
connect = ["kubectl", "exec", "-i", "my pod", "--"]

[hosts.old]
ssh = "me@127.0.0.2"
disabled = true
"#;

#[test]
fn the_list_takes_the_default_inventory_and_shows_no_secret() {
    let laptop = Laptop::new();
    laptop.write(DEFAULT_INVENTORY, INVENTORY);
    for line in ["hosts", "hosts --json", "hosts --jsonl", "hosts -vv", "hosts --dry-run"] {
        let run = laptop.run(line).ok().prints("gpu1");
        assert!(!format!("{run:?}").contains("hunter2"), "{run:?}");
    }
}

#[test]
fn an_inventory_error_names_its_line_and_shows_no_secret() {
    let laptop = Laptop::new();
    for (from, to, expected) in [
        ("read-only", "readonly", ["fleet.toml:8: ", "read-only"]),
        ("API_KEY", "9LIVES", ["fleet.toml:3: ", "cannot name an environment variable"]),
        ("API_KEY = \"hunter2\" }", "DB = \"hunter2\" ]", ["fleet.toml:3: ", "DB"]),
        ("API_KEY", "DB = 'x', 9 = 'x', DSN", ["fleet.toml:3: ", "env = { DB = …"]),
        ("API_KEY = \"hunter2\" }", "\nA = '}',\nDB = hunter2\n}", ["fleet.toml:5: ", "DB = …"]),
        ("env = {", "[defaults.env]\nDB = ['hunter2']\n#", ["fleet.toml:4: ", "DB = …"]),
        ("env = {", "env.DB = \"\"\"\nhunter2\\q\n\"\"\"\n#", ["fleet.toml:4: ", "…"]),
        ("env = {", "env = 'DB=hunter2'\n#", ["fleet.toml:3: ", "env = …"]),
        ("\"hunter2\" }", "'' }\nslots = 0", ["fleet.toml:4: ", "slots = 0"]),
    ] {
        laptop.write(DEFAULT_INVENTORY, INVENTORY.replacen(from, to, 1));
        let run = laptop.run("hosts").exits(2).warns(expected[0]).warns(expected[1]);
        assert!(run.stdout.is_empty() && !run.stderr.contains("hunter2"), "{run:?}");
        assert_eq!(laptop.run("hosts --json").exits(2).json()["ok"], false);
    }
}

#[test]
fn importing_makes_the_default_inventory_and_then_extends_it() {
    let laptop = Laptop::new();
    laptop.write(".ssh/config", "Host dev1 dev2 prod\nInclude more\n");
    let import = "hosts import .ssh/config -H dev* --group lab";
    laptop.run(&format!("{import} --dry-run")).ok().prints("[hosts.dev1]\ngroups = [\"lab\"]");
    assert!(!laptop.home.join(DEFAULT_INVENTORY).exists());
    laptop.run(import).ok().prints("added 2 hosts to ").prints("fleet.toml: dev[1-2]\n");
    laptop.run(import).ok().prints("added no hosts").warns("left as they were: dev[1-2]");

    let mut piped = RunningCommand::start(
        laptop.command("codex-fleet").args(["hosts", "import", "-", "--json"]),
    );
    let run = piped.send("dev2\ncafe\u{301}\n").close_stdin().finish().ok();
    assert_eq!(run.json()["result"]["added"], serde_json::json!(["cafe\u{301}"]));
    assert_eq!(laptop.run("hosts --json").ok().statuses(), ["ok"; 3]);

    let before = laptop.read(DEFAULT_INVENTORY);
    laptop.write(".ssh/more", "\nHost \"open\n");
    laptop.run(import).exits(2).warns(".ssh/more:2: a quote is not closed");
    laptop.run("hosts import gone").exits(2).warns("cannot read gone");
    assert_eq!(laptop.read(DEFAULT_INVENTORY), before);
}

#[test]
fn a_command_runs_when_its_process_group_is_outside_its_pid_namespace() {
    let laptop = Laptop::new();
    let in_namespace = ["--map-root-user", "--pid", "--fork", "codex-fleet", "hosts"];
    FinishedCommand::of(laptop.command("unshare").args(in_namespace)).ok().prints("this machine");
}
