//! Loading an inventory: precedence, ranges, paths, and the error for each kind of mistake.

use std::path::Path;

use codex_fleet::inventory::{HostSelection, HostSettings, Inventory};
use codex_fleet::protocol::SandboxMode;
use codex_fleet::transport::HostRoute;
use codex_fleet::transport::ssh::SshConfigSource;
use serde_json::json;

use super::{UserHome, saved_variants, summary};

fn selected_or_error(inventory: impl AsRef<[u8]>) -> String {
    let home = UserHome::with(inventory);
    home.selected_or_error(&home.selection())
}

#[test]
fn the_examples_load() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("inventory");
    let examples = [
        ("cluster.toml", "gpu[01-06,08-16],web[1-4],build"),
        ("containers.toml", "pod[0-2],container,kerberos,local"),
        ("devboxes.toml", "devbox,workstation,mini.local"),
    ];
    // The tests of `engines` run the other two, kubernetes.toml and slurm.toml.
    assert_eq!(folder.read_dir().unwrap().count(), examples.len() + 2);
    for (name, hosts) in examples {
        assert_eq!(selected_or_error(std::fs::read(folder.join(name)).unwrap()), hosts);
    }
}

#[test]
fn the_reference_shows_valid_inventories_and_every_key() {
    let page = include_str!("../../../docs/inventory.md");
    let blocks: Vec<_> = page.split("```toml\n").skip(1).collect();
    assert!(!blocks.is_empty());
    for block in blocks {
        let home = UserHome::with(block.split("```").next().unwrap());
        let inventory = Inventory::load(&home.path("fleet.toml"), &home.path("")).unwrap();
        assert!(inventory.host_names().count() + inventory.group_names().count() > 0);
    }
    let error = selected_or_error("[hosts.a]\nzzzzzz = 1");
    for key in error.split_once("the keys are ").unwrap().1.split(", ") {
        assert!(page.contains(&format!("\n| `{key}` |")), "{key} is not described");
    }
}

#[test]
fn each_layer_overrides_those_below_it() {
    let layers = ["defaults", "groups.early", "groups.late", "hosts.'n[1-2]'", "hosts.n1"];
    let model =
        |name: &str| HostSettings { model: Some(name.to_owned()), ..HostSettings::default() };
    for count in 0..=layers.len() {
        // Written strongest first, so that the order in the file cannot be what decides.
        let table = |(index, layer): (usize, &&str)| {
            let model = if index < count { format!("model = \"{layer}\"") } else { String::new() };
            let groups = if index == 3 { "groups = ['early', 'late']" } else { "" };
            format!("[{layer}]\n{model}\n{groups}\n")
        };
        let home = UserHome::with(layers.iter().enumerate().rev().map(table).collect::<String>());
        let chosen = |selection: &HostSelection| selection.hosts().unwrap()[0].turn.model.clone();

        let selection = HostSelection { environment: model("environment"), ..home.selection() };
        assert_eq!(chosen(&selection).unwrap(), *layers[..count].last().unwrap_or(&"environment"));
        assert_eq!(chosen(&HostSelection { flags: model("flag"), ..selection }).unwrap(), "flag");
    }
}

#[test]
fn tables_merge_and_lists_are_replaced() {
    let home = UserHome::with(
        "[defaults]
        env = { A = '1', B = '1' }
        vars = { team = 'ml', shard = 0 }
        codex_args = ['-c', 'x=1']
        sandbox = 'danger-full-access'
        [hosts.a]
        env.B = '2'
        vars.shard = [1, 2.5]
        codex_args = []
        permissions = 'locked'
        [hosts.b]",
    );
    let [a, b] = &home.hosts()[..] else { panic!() };
    assert_eq!(json!(a.launch.env), json!({"A": "1", "B": "2"}));
    assert_eq!(json!(a.vars), json!({"team": "ml", "shard": [1, 2.5]}));
    assert_eq!((a.launch.codex_args.len(), b.launch.codex_args.len()), (0, 2));
    assert_eq!((a.turn.sandbox, a.turn.permissions.as_deref()), (None, Some("locked")));
    assert_eq!((b.turn.sandbox, b.slots), (Some(SandboxMode::DangerFullAccess), 4));
}

#[test]
fn ranges_in_routes_are_paired_with_ranges_in_names() {
    let home = UserHome::with(
        "[hosts.'w[1-2]']
        ssh = 'ci@10.0.0.[11-12]:2222'
        groups = ['web']
        [hosts.'p[8-9]']
        connect = ['pod', 'box-[0-1]', 'a[0]', '[ -d x ]']
        [hosts.'q[1-1]']
        connect = ['pod', 'box-[1-1]']
        [hosts.one]
        connect = ['ls', '[1-3]']
        [hosts.w2]
        ssh = 'spare'
        groups = ['new']
        [hosts.'w[2-3]']
        ssh = 'late'
        [hosts.local]
        [hosts.'me@東京']",
    );
    let wanted = [
        "w1 ci@10.0.0.11:2222 web",
        "w2 spare web,new",
        "p8 pod box-0 a[0] [ -d x ]",
        "p9 pod box-1 a[0] [ -d x ]",
        "q1 pod box-1",
        "one ls [1-3]",
        "w3 late",
        "local here",
        "me@東京 me@東京",
    ];
    assert_eq!(summary(&home.hosts()), wanted);
}

#[test]
fn hosts_keep_the_order_of_the_file() {
    let inventory = "[hosts.c]\n[hosts.'b[2,1]']\n[hosts.a]\n[hosts.b2]\n[hosts.c.vars]";
    assert_eq!(summary(&UserHome::with(inventory).hosts()), ["c c", "b2 b2", "b1 b1", "a a"]);
}

#[test]
fn the_controllers_paths_start_at_the_file_or_the_home() {
    let home = UserHome::empty();
    let inventory = "[hosts.a]\nssh_config = 'config'\nidentity_file = '~/key'\ncwd = '~/repo'";
    let inventory = Some(home.write("team/fleet.toml", inventory));
    let host = HostSelection { inventory, ..home.selection() }.hosts().unwrap().remove(0);
    let HostRoute::Ssh(target) = host.route else { panic!() };
    assert_eq!(target.config, SshConfigSource::Path(home.path("team/config")));
    assert_eq!(target.identity_file, Some(home.path("key")));
    assert_eq!(host.launch.cwd.unwrap(), "~/repo");
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let clean = "[defaults]\ncwd = '~/é'\n[hosts.'東京[1-2]']\ngroups = ['größe']\n[hosts.b]\n";
    let wanted = UserHome::with(clean).hosts();
    assert_eq!(wanted.len(), 3);
    for saved in saved_variants(clean) {
        assert_eq!(UserHome::with(&saved).hosts(), wanted, "{saved:?}");
    }
    let latin1 = selected_or_error(b"[hosts.a]\n# caf\xe9\n");
    assert_eq!(latin1, "fleet.toml:2: this is not UTF-8 text\nhint: save the file as UTF-8");
}

#[test]
fn an_error_shows_its_line() {
    let wanted = r#"fleet.toml:3: unknown key "sandbx"
  3 | sandbx = "read-only"
    | ^^^^^^
hint: did you mean "sandbox"?"#;
    assert_eq!(selected_or_error("\u{feff}[hosts.a]\r\n\r\nsandbx = \"read-only\"\r\n"), wanted);

    let leak = selected_or_error("[hosts.a]\nenv = { API_KEY = 'hunter2hunter2', 1 = '' }");
    assert!(leak.contains("API_KEY = …") && !leak.contains("hunter2"), "{leak}");
}

#[test]
fn each_mistake_gets_its_line_and_an_explanation() {
    for (inventory, line, expected) in [
        ("[hosts.dev.example.com]", 1, r#"hint: write [hosts."dev.example.com"]"#),
        ("[hosts.10.0.0.1] # db", 1, r#"needs quotes, because it contains '.'"#),
        ("[hosts.a]\n[hosts.gpu[1-4]]", 2, r#"hint: write [hosts."gpu[1-4]"]"#),
        ("[hosts.東京]", 1, r#"hint: write [hosts."東京"]"#),
        ("[hosts.me@dev]", 1, r#"hint: write [hosts."me@dev"]"#),
        ("[hosts]\ndev.example.com = {}", 2, "a name with a dot needs quotes"),
        ("[hosts.a.evn]", 1, r#"did you mean "env"?"#),
        ("[host.a]", 1, r#"did you mean "hosts"?"#),
        ("cwd = 'x'", 1, "put it under [defaults]"),
        ("hosts = ['a']", 1, r#""hosts" must be a table"#),
        ("[[hosts]]\nname = 'a'", 1, r#""hosts" must be a table"#),
        ("[hosts]\ncwd = 'x'", 2, "settings go under"),
        ("[hosts.a]\n[hosts.a]", 2, "duplicate key"),
        ("[hosts.a]\nuser = 'ci'", 2, r#"write ssh = "user@host:port""#),
        ("[hosts.a]\nssh = 'b:port'", 2, r#"bad SSH destination "b:port""#),
        ("[hosts.a]\nssh = 'b'\nconnect = ['c']", 3, "not both"),
        ("[hosts.a]\nconnect = 'docker exec'", 2, "must be a list"),
        ("[hosts.a]\nconnect = []", 2, "a program and its arguments"),
        ("[hosts.a]\nsandbox = 'readonly'", 2, r#"did you mean "read-only"?"#),
        ("[hosts.a]\nslots = 0", 2, "a whole number from 1 to 1024"),
        ("[hosts.a]\ndisabled = 'yes'", 2, "true or false"),
        ("[hosts.a]\ncwd = ''", 2, "not empty"),
        ("[hosts.a]\nenv = { 'A;B' = '' }", 2, "cannot name an environment variable"),
        ("[hosts.'a[1-3]']\nssh = 'b[1-2]'", 2, "stands for 2 names, but the table is for 3 hosts"),
        ("[defaults]\nssh = 'a'", 2, "belongs in a [hosts.NAME] table"),
        ("[groups.g]\nhosts = ['a']", 2, "each host names its groups"),
        ("[groups.all]", 1, "use [defaults]"),
        ("[hosts.a]\ngroups = ['a']", 2, "names both a host and a group"),
        ("[groups.prod]\n[hosts.a]\ngroups = ['prdo']", 3, r#"looks like a typo of "prod""#),
        ("[hosts.a]\ngroups = ['gpu']\n[hosts.b]\ngroups = ['GPU']", 4, "looks like a typo"),
    ] {
        let error = selected_or_error(inventory);
        assert!(error.starts_with(&format!("fleet.toml:{line}: ")), "{inventory}\n{error}");
        assert!(error.contains(expected), "{inventory}\n{error}");
    }
}

#[test]
fn a_name_is_never_an_option_a_path_or_shell_text() {
    for name in [
        "-v",
        "",
        "..",
        "a/b",
        "a b",
        "a;b",
        "$(a)",
        "`a`",
        "a'",
        "a*",
        "a,b",
        "a\n",
        "\x1b[m",
        "a\u{202e}",
    ] {
        let home = UserHome::with(format!("[hosts.{}]", json!(name)));
        let by_flag = HostSelection { ssh: vec![name.to_owned()], ..HostSelection::default() };
        for error in [home.selection().hosts().unwrap_err(), by_flag.hosts().unwrap_err()] {
            let error = error.to_string();
            assert!(
                ["cannot name a host", "bad range", "bad SSH"]
                    .iter()
                    .any(|why| error.contains(why)),
                "{error}"
            );
            assert!(!error.contains(['\x1b', '\u{202e}']), "{error:?}");
        }
    }
}

#[test]
fn past_a_limit_the_file_is_refused() {
    let overlapping: String = (0..5).map(|n| format!("[hosts.'n[{n}-90000]']\n")).collect();
    for (inventory, expected) in [
        ("[hosts.'n[1-99999999999]']".to_owned(), "more than 100000 names"),
        ("[hosts.'n[1-100000]']\n[hosts.one]".to_owned(), "more than 100000 hosts"),
        (overlapping, "more than 400000 times"),
        (format!("[hosts.'n[1-9999]']\ncwd = '{}'", "x".repeat(30_000)), "over 256 MiB"),
        (format!("[hosts.{}]", "x".repeat(256)), "longer than 255 bytes"),
        (format!("[hosts.a]\nvars.a = {}", "[".repeat(100_000)), "fleet.toml:2: "),
        (format!("[hosts.a]\nvars{} = 1", ".a".repeat(100_000)), "max recursion depth"),
        ("#".repeat((8 << 20) + 1), "larger than the limit of 8 MiB"),
    ] {
        let error = selected_or_error(inventory);
        assert!(error.contains(expected) && error.len() < 600, "{error:.1000}");
    }
}
