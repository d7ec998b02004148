//! Importing from a list, from ssh_config and from the real `ansible-inventory`.

use std::process::Command;

use codex_fleet::inventory::InventoryError;
use codex_fleet::inventory::import::{HostImport, ImportReport};
use codex_fleet::transport::HostRoute;
use codex_fleet::transport::ssh::{SshConfigSource, SshTarget};
use testbed::FinishedCommand;

use super::{UserHome, saved_variants, summary};

impl UserHome {
    fn read(&self, name: &str) -> Result<HostImport, InventoryError> {
        HostImport::from_file(&self.path(name), &self.path(""))
    }

    fn add(&self, import: HostImport) -> Result<ImportReport, InventoryError> {
        import.write(&self.path("fleet.toml"), &self.path(""))
    }

    fn import(&self, name: &str, text: &str) -> Result<ImportReport, InventoryError> {
        self.write(name, text);
        self.add(self.read(name)?)
    }

    fn target(&self, index: usize) -> SshTarget {
        let HostRoute::Ssh(target) = self.hosts().remove(index).route else {
            panic!("not over SSH")
        };
        target
    }

    fn ansible(&self, name: &str, inventory: &str, flags: &[&str]) -> String {
        let mut command = Command::new("ansible-inventory");
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        command.env("HOME", self.path("")).env("ANSIBLE_HOME", self.path(".ansible"));
        command.env("LC_ALL", "C.UTF-8").current_dir(self.path(""));
        FinishedCommand::of(
            command.arg("-i").arg(self.write(name, inventory)).arg("--list").args(flags),
        )
        .ok()
        .stdout
    }
}

#[test]
fn a_list_is_imported_however_it_was_saved() {
    let list = "n[1-2]\nci@db.example.com:2222\nssh://東京\n[2001:db8::1]:22\n2001:db8::2\nlocal\nn1\nhost\n";
    let wanted = [
        "n1 n1",
        "n2 n2",
        "ci@db.example.com:2222 ci@db.example.com:2222",
        "東京 東京",
        "[2001:db8::1]:22 2001:db8::1:22",
        "2001:db8::2 2001:db8::2",
        "local local",
        "host host",
    ];
    for saved in saved_variants(list).into_iter().chain([list.to_owned()]) {
        let home = UserHome::empty();
        assert_eq!(home.import("list", &saved).unwrap().notes, [""; 0]);
        assert_eq!(summary(&home.hosts()), wanted, "{saved:?}");
    }
}

#[test]
fn a_spreadsheet_gives_names_addresses_and_groups() {
    let csv = "Name,IP address,User,Port,Groups,Rack\nweb[1-2],192.0.2.[1-2],ci,2222,\"web, eu\",7\n\
               db,2001:db8::1,,22,,\n,,,,,\nn1,,,,a,\nn1,,,,b,\n";
    for text in
        [csv.to_owned(), csv.replace(',', "\t"), csv.replace(',', ";").replace('\n', "\r\n")]
    {
        let home = UserHome::empty();
        let notes = home.import("hosts", &text.replace("web\t ", "web, ")).unwrap().notes;
        assert!(notes.len() == 1 && notes[0].starts_with("Rack: column left out"), "{notes:?}");
        let hosts = home.hosts();
        let groups: Vec<_> = hosts.iter().map(|host| host.groups.join("+")).collect();
        assert_eq!(groups, ["web+eu", "web+eu", "", "a+b"]);
        let targets = [1, 2, 3].map(|index| home.target(index).to_string());
        assert_eq!(targets, ["ci@192.0.2.2:2222", "[2001:db8::1]:22", "n1"]);
    }
    for (text, host) in [
        ("Hostname\nn1\n", "n1 n1"),
        ("Hosts\nn1\n", "n1 n1"),
        ("host\tuser\nn1\tci\n", "n1 ci@n1"),
        ("Host list\nHostname\tUser\nn1\tci\n", "n1 ci@n1"),
        ("Instance,SSH User,SSH Port\nn1,ci,22.0\n", "n1 ci@n1:22"),
        ("name,address,user\nn1,ci@m1,ci\n", "n1 ci@m1"),
        ("Host\tn1\n", "n1 n1"),
        ("Host n1\n\tHostName\tserver\n\tUser\tci\n", "n1 n1"),
    ] {
        let home = UserHome::empty();
        home.import("hosts", text).unwrap();
        assert_eq!(summary(&home.hosts()), [host], "{text:?}");
    }
    for (text, why) in [
        ("host,user\nn1,ci\n,ci\n", "hosts.csv:3: the row has no host"),
        ("host,ip\nn1,N/A\n", "hosts.csv:2: \"N/A\" is not an address"),
        ("host,ssh\nn1,Yes\n", "hosts.csv:2: \"Yes\" is not an address"),
        ("host,user\nann@n1,ci\n", "hosts.csv:2: ann@n1 and the `user` column"),
        ("host,port\nn1,ssh\n", "hosts.csv:2: "),
        ("name,ip\nn1,192.0.2.1\nn1,192.0.2.2\n", "hosts.csv:3: an earlier row gives n1 another"),
    ] {
        let error = UserHome::empty().import("hosts.csv", text).unwrap_err().to_string();
        assert!(error.contains(why), "{error}");
    }
}

#[test]
fn utf16_is_read_as_a_source_and_never_rewritten_as_an_inventory() {
    let utf16 = |text: &str| -> Vec<u8> {
        format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
    };
    let home = UserHome::empty();
    home.write("hosts.txt", utf16("Host\tUser\r\n東京\tci\r\n"));
    home.add(home.read("hosts.txt").unwrap()).unwrap();
    assert_eq!(summary(&home.hosts()), ["東京 ci@東京"]);

    let inventory = home.write("fleet.toml", utf16("[hosts.a]\n"));
    let error = home.add(home.read("hosts.txt").unwrap()).unwrap_err();
    assert_eq!(home.error_text(&error), "cannot edit fleet.toml: save it as UTF-8 first");
    assert_eq!(std::fs::read(inventory).unwrap(), utf16("[hosts.a]\n"));
}

#[test]
fn an_import_only_appends_to_the_inventory() {
    let old =
        "\u{feff}# ours\r\n[hosts.'n[1-2]'] # keep\r\n[hosts.db]\r\nssh='x'\r\ngroups=['web']";
    let home = UserHome::with(old);
    home.write("list", "n[2-3]\ndb\nweb\n");
    let preview = home.read("list").unwrap().preview(&home.path("fleet.toml"), &home.path(""));
    assert_eq!((preview.unwrap().toml.as_str(), home.text().as_str()), ("[hosts.n3]\n", old));

    let report = home.add(home.read("list").unwrap()).unwrap();
    assert_eq!((report.added.len(), report.kept.len()), (1, 2));
    let notes = [
        "db: kept as it was, though its address or groups differ",
        "web: left out, as a group has that name",
    ];
    assert_eq!(report.notes, notes);
    let new = format!("{old}\r\n\r\n[hosts.n3]\r\n");
    assert_eq!(home.text(), new);

    assert_eq!(home.add(home.read("list").unwrap()).unwrap().added, []);
    assert_eq!(home.text(), new);
}

#[test]
fn a_pattern_picks_the_hosts_and_a_group_is_added_to_them() {
    let home = UserHome::empty();
    home.write("list", "dev[1-3]\nprod1");
    let import = home.read("list").unwrap().matching("dev*,!dev2").unwrap();
    home.add(import.in_group("lab").unwrap()).unwrap();
    assert_eq!(summary(&home.hosts()), ["dev1 dev1 lab", "dev3 dev3 lab"]);
}

#[test]
fn a_refused_import_leaves_the_inventory_unchanged() {
    for (inventory, source, expected) in [
        ("", "a\n\n  10.0.0.1 db\n", "source:3: \"10.0.0.1 db\" cannot name a host"),
        ("", "a\n-v\n", "source:2: \"-v\" cannot name a host"),
        ("", "[web]\na\n", "ansible-inventory -i FILE --list"),
        ("", "# none\n", "found no host to import in source"),
        ("", "Host *\n  User me\n", "found no host to import in source"),
        ("", "{\"web\": {\"hosts\": [\"a\"", "line 1 column"),
        ("", "a[1-60000]\nb[1-60000]\n", "source:2: more than 100000 hosts"),
        ("", &"a\n".repeat(5 << 20), "larger than the limit of 8 MiB"),
        (
            "",
            &format!("{{\"g\": {{\"hosts\": [{}", "\"a\",".repeat(100_001)),
            "more than 100000 names",
        ),
        ("[hosts.a]\ncdw = 1", "b", "fleet.toml:2: unknown key"),
        ("hosts = { a = {} }", "b", "the new hosts would break the inventory"),
    ] {
        let home = UserHome::with(inventory);
        let error = home.error_text(&home.import("source", source).unwrap_err());
        assert!(error.contains(expected), "{source:.80}\n{error}");
        assert_eq!(home.text(), inventory);
    }
}

const SSH_CONFIG: &str = r#"Include conf.d/* missing
Host dev dev.alias
  HostName 192.0.2.1
HOST=one "two" *.lab !three
  HostName %h.example.com
Host left right
  HostName 192.0.2.2
Host right
  Port 2222
Host github.com work-git
Host work-git
  User git
Match host never
  User git
Host in*
  Include ~/.ssh/inner
"#;

#[test]
fn aliases_that_differ_only_in_their_tunnels_are_one_host() {
    let dev = "Host dev\nHostName 192.0.2.1\nUser ann\n";
    let tunnel = "Host dev-db\nUser ann\nHostName 192.0.2.1\nLocalForward 5432 localhost:5432\n";
    for (config, hosts) in [
        (format!("{dev}{tunnel}"), "dev"),
        (format!("{tunnel}{dev}"), "dev"),
        (format!("{dev}{tunnel}Port 22\nExitOnForwardFailure yes\nSessionType none"), "dev"),
        (format!("{tunnel}{dev}DynamicForward 1080"), "dev-db"),
        ("Host a a-db\nHostName 192.0.2.1\nHost a-db\nRemoteForward 1 b:2".to_owned(), "a"),
        ("Host a\nHost a-db\nHostName A\nHost *-db\nLocalForward 1 b:2".to_owned(), "a"),
        (format!("{dev}{tunnel}Port 2222"), "dev,dev-db"),
        (format!("{dev}{tunnel}ProxyJump other"), "dev,dev-db"),
        (format!("Host *-db\nUser bob\n{dev}{tunnel}"), "dev,dev-db"),
        (format!("{dev}{tunnel}Match originalhost x,dev-db\nPort 2222"), "dev,dev-db"),
        (format!("{dev}{tunnel}Host *\nProxyCommand enter %n"), "dev,dev-db"),
    ] {
        let home = UserHome::empty();
        home.import(".ssh/config", &config).unwrap();
        assert_eq!(home.selected_or_error(&home.selection()), hosts, "{config}");
    }

    let home = UserHome::empty();
    home.write(".ssh/config", format!("{dev}{tunnel}"));
    home.add(home.read(".ssh/config").unwrap().matching("*-db").unwrap()).unwrap();
    assert_eq!(home.selected_or_error(&home.selection()), "dev-db");
}

#[test]
fn the_aliases_of_an_ssh_config_are_imported() {
    for saved in saved_variants(SSH_CONFIG)
        .into_iter()
        .chain(["\n", "\r"].map(|end| SSH_CONFIG.replace('\n', end)))
    {
        let home = UserHome::empty();
        home.write(".ssh/conf.d/work", "Host work\n");
        home.write(".ssh/conf.d/.swap", "Host hidden\n");
        home.write(".ssh/inner", "Host inside outside\n");
        let notes = [
            "dev.alias: left out, as it is a second name for one machine",
            "github.com,work-git: left out, as it is a git server",
            "outside: left out, as ssh does not see it: its Include is in another Host",
        ];
        assert_eq!(home.import(".ssh/config", &saved).unwrap().notes, notes);
        assert_eq!(home.selected_or_error(&home.selection()), "work,dev,one,two,left,right,inside");
        assert_eq!(home.target(0).config, SshConfigSource::Usual);
    }
}

#[test]
fn an_alias_from_another_ssh_config_is_tied_to_that_file() {
    for (inventory, source, wanted) in [
        ("", "team/config", Some("team/config")),
        ("", ".ssh/included", None),
        ("defaults.ssh_config = 'none'", ".ssh/included", Some(".ssh/config")),
    ] {
        let home = UserHome::with(inventory);
        home.write(".ssh/config", "Include included\n");
        home.import(source, "Host a\n").unwrap();
        let wanted =
            wanted.map_or(SshConfigSource::Usual, |name| SshConfigSource::Path(home.path(name)));
        assert_eq!(home.target(0).config, wanted);
    }
}

#[test]
fn an_include_loop_is_refused() {
    let home = UserHome::empty();
    let error = home.import(".ssh/config", "Host *\nInclude config config\n").unwrap_err();
    assert!(home.error_text(&error).starts_with("too many includes lead to .ssh/config\n"));
}

const ANSIBLE: &str = "
alone

[web]
web[01:02].lab

[db]
db1 ansible_host=192.0.2.5 ansible_port=2222 ansible_ssh_private_key_file=~/db.key
db2 ansible_host=ignored ansible_ssh_host=192.0.2.6 ansible_user=admin
db3 ansible_ssh_common_args='-J bastion'

[odd]
localhost ansible_connection=local
win ansible_connection=winrm
vague ansible_host='{{ address }}'

[prod:children]
web
db

[world:children]
prod

[prod:vars]
ansible_user=deploy
ansible_password=hunter2
";

#[test]
fn an_ansible_inventory_gives_destinations_and_groups() {
    let home = UserHome::empty();
    let listing = home.ansible("hosts.ini", ANSIBLE, &[]);
    let mut notes = home.import("listing", &listing).unwrap().notes;
    notes.sort();
    let wanted = [
        "db3: Ansible's ssh arguments are not carried over: put them in ssh_config",
        "localhost: left out, as Ansible reaches it by \"local\" and not by SSH",
        "vague: left out, as a connection variable is a template or is encrypted",
        "win: left out, as Ansible reaches it by \"winrm\" and not by SSH",
    ];
    assert_eq!(notes, wanted);

    // Releases of Ansible list groups in different orders.
    let mut hosts = summary(&home.hosts());
    let db1 = hosts.iter().position(|host| host.starts_with("db1")).unwrap();
    assert_eq!(home.target(db1).identity_file, Some(home.path("db.key")));
    hosts.sort();
    let wanted = [
        "alone alone",
        "db1 deploy@192.0.2.5:2222 world,prod,db",
        "db2 admin@192.0.2.6 world,prod,db",
        "db3 deploy@db3 world,prod,db",
        "web01.lab deploy@web01.lab world,prod,web",
        "web02.lab deploy@web02.lab world,prod,web",
    ];
    assert_eq!(hosts, wanted);
    assert!(!home.text().contains("hunter2"));

    let windows = UserHome::empty();
    windows.import("listing", &format!("\u{feff}{}", listing.replace('\n', "\r\n"))).unwrap();
    assert_eq!(windows.text(), home.text());

    let export = home.ansible("hosts.ini", ANSIBLE, &["--export"]);
    assert!(
        home.error_text(&home.import("listing", &export).unwrap_err()).contains("without --export")
    );
}

#[test]
fn ansible_values_from_yaml_and_cloud_sources_are_read() {
    let yaml = "
all:
  children:
    cloud:
      hosts:
        i-1: { ansible_host: !unsafe 192.0.2.7, ansible_port: 22.0, tags: { a: [1, null] } }
        my box: {}
        six: { ansible_host: '2001:db8::1', ansible_port: 2222, ansible_user: me@corp }
    i-1:
      hosts:
        東京: { ansible_user: null }
";
    let home = UserHome::empty();
    let report = home.import("listing", &home.ansible("hosts.yml", yaml, &[])).unwrap();
    assert_eq!(
        summary(&home.hosts()),
        ["i-1 192.0.2.7:22 cloud", "six me@corp@2001:db8::1:2222 cloud", "東京 東京"]
    );
    let notes = [
        r#"my box: left out, as "my box" cannot name a host: it contains " ""#,
        "i-1: group left out, as a host has that name",
    ];
    assert_eq!(report.notes, notes);
}
