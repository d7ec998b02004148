//! `[sources.NAME]`: hosts from a command. Real Slurm and Kubernetes are in `engines`.

use codex_fleet::inventory::HostSelection;
use testbed::{FleetBuilder, InstalledToybox, TransportKind};

use super::{UserHome, saved_variants, summary};
use crate::common::*;

impl UserHome {
    fn select(&self, pattern: &str) -> String {
        self.selected_or_error(&HostSelection { pattern: Some(pattern.into()), ..self.selection() })
    }
}

#[test]
fn a_source_is_run_only_if_the_pattern_could_name_its_hosts() {
    let home = UserHome::with(
        r#"
[hosts.box]
groups = ["lab"]
[hosts.n2]
groups = ["nodes"]
slots = 1
[sources.nodes]
command = ["sh", "-c", "echo nodes >>ran; echo 'n[1-3]'"]
connect = ["srun", "--nodelist={{host}}"]
slots = 2
[sources.down]
command = ["sh", "-c", "echo down >>ran; echo box; echo n3"]
[sources.none]
command = ["true"]
[sources.off]
command = ["false"]
disabled = true
"#,
    );
    for (pattern, hosts, sources) in [
        ("box", "box", ""),
        ("lab,local", "box,local", ""),
        ("nodes", "n[1-3]", "nodes"),
        ("n2", "n2", "nodes"),
        ("n1", "n1", "down nodes"),
        ("n*", "n[1-3]", "down nodes"),
        ("all", "box,n[1-3]", "down nodes"),
        ("!down", "n[1-2]", "down nodes"),
        ("lab,none,off", "box", ""),
    ] {
        let log = home.write("ran", "");
        assert_eq!(home.select(pattern), hosts, "{pattern}");
        let log = std::fs::read_to_string(log).unwrap();
        let mut ran: Vec<_> = log.lines().collect();
        ran.sort_unstable();
        assert_eq!(ran.join(" "), sources, "{pattern}");
    }
    let hosts = home.hosts();
    assert_eq!(
        summary(&hosts[1..3]),
        ["n2 srun --nodelist=n2 nodes", "n1 srun --nodelist=n1 nodes"]
    );
    assert_eq!(hosts.iter().map(|host| host.slots).collect::<Vec<_>>(), [4, 1, 2, 2]);

    // A server reads the file again on every call, and must get the same hosts from no command.
    home.write("fleet.toml", home.text().replace("echo", "false"));
    assert_eq!(home.selection().reread(&hosts).unwrap(), hosts);
}

#[test]
fn each_kind_of_output_is_read_however_it_is_saved() {
    let home =
        UserHome::with("[sources.lab]\ncommand = ['cat', '~/printed']\n[groups.gpu]\nslots = 1");
    let list = "NODELIST\nn[1-2],big\nn2\nci@build:2222\n";
    for printed in saved_variants(list) {
        home.write("printed", printed);
        let wanted = ["n1 n1 lab", "n2 n2 lab", "big big lab", "ci@build:2222 ci@build:2222 lab"];
        assert_eq!(summary(&home.hosts()), wanted);
    }
    let ansible = r#"{"_meta": {"hostvars": {"a": {"ansible_host": "192.0.2.1", "ansible_user": "ci"}}},
        "gpu": {"hosts": ["a"]}, "kind": {"hosts": ["b"]}}"#;
    home.write("printed", format!("\u{feff}{}", ansible.replace('\n', "\r\n")));
    assert_eq!(summary(&home.hosts()), ["a ci@192.0.2.1 lab,gpu", "b b lab,kind"]);
    assert_eq!((home.hosts()[0].slots, home.select("gpu")), (1, "a".to_owned()));
    assert_eq!(home.selection().reread(&home.hosts()).unwrap(), home.hosts());

    let pod = |name, more| {
        format!(
            r#"{{"kind": "Pod", "metadata": {{"name": "{name}"{more}}}, "status": {{"phase": "Running"}}}}"#
        )
    };
    let list = |other| format!(r#"{{"items": [{}, {other}], "kind": "List"}}"#, pod("a", ""));
    for (printed, wanted) in [
        (pod("alone", ""), "alone"),
        (list(pod("b", r#", "deletionTimestamp": "2027-01-01T00:00:00Z""#)), "a"),
        (list(pod("a", r#", "namespace": "other""#)), "pods of several namespaces"),
        (list(r#"{"kind": "Service"}"#.to_owned()), "it lists a Service"),
    ] {
        home.write("printed", printed);
        let found = home.select("lab");
        assert!(found == wanted || (wanted.contains(' ') && found.contains(wanted)), "{found}");
    }
}

#[test]
fn a_source_that_fails_is_an_error_and_never_an_empty_group() {
    for (table, words) in [
        (
            "command = ['sh', '-c', 'echo a; echo no route >&2; exit 3']",
            "sh failed (exit status: 3)\nno route",
        ),
        ("command = ['sh', '-c', 'echo no route >&2 | sort']", "sh named no host\nno route"),
        ("command = ['no-such-program']", "cannot run no-such-program"),
        ("command = ['sleep', '1000']\ntimeout = 1", "sleep did not end in 1"),
        ("command = ['echo', 'main* up infinite 3 idle n[1-3]']", "sinfo -h -N -o %N"),
        ("command = ['echo', '--', '-oProxyCommand=x']", "output:1:"),
        ("command = ['echo', '{\"all\": {\"hosts\": [']", "EOF while parsing"),
        ("command = ['echo', 'n[1-100001]']", "100000"),
        ("command = ['echo', 'lab']", "\"lab\" names both a host and a group"),
        ("command = ['echo', 'box']\nslots = 1", "add `groups = [\"lab\"]`"),
        (
            "command = ['echo', 'a']\nssh = 'x@{{ host }}'\n[sources.b]\ncommand = ['echo', 'a']\nssh = 'y@{{ host }}'",
            "another source reaches \"a\" in another way",
        ),
        ("command = ['echo', 'a']\nconnect = ['srun', '{host}']", "write {{ host }} where"),
        ("command = 'sinfo'", "must be a list"),
        ("comand = ['sinfo']", "did you mean \"command\""),
        ("cwd = 'x'", "the source has no command"),
    ] {
        let error = UserHome::with(format!("[hosts.box]\n[sources.lab]\n{table}")).select("all");
        assert!(error.contains(words) && error.contains("fleet.toml"), "{table}\n{error}");
    }
}

#[test]
fn interrupting_a_source_that_hangs_ends_all_that_it_started() {
    let fleet = FleetBuilder::new(TransportKind::Connect, InstalledToybox::None).start();
    fleet.configure("[sources.slow]\ncommand = ['sh', '-c', 'sleep 9876 & wait']\ntimeout = 3600");
    let is_running =
        || fleet.controller.processes().iter().any(|found| found.command == "sleep 9876");
    let mut list = fleet.spawn(["hosts", "list"]);
    testbed::eventually("the source runs", is_running);
    list.signal(testbed::Signal::KILL);
    list.finish();
    testbed::eventually("the source has ended", || fleet.controller.processes().is_empty());
}

#[test]
fn a_job_keeps_a_host_that_its_source_no_longer_lists_until_it_is_revoked() {
    let fleet = FleetBuilder::new(TransportKind::Ssh, InstalledToybox::Builtin).hosts(2).start();
    let listed = fleet.controller.write("listed", "host[1-2]\n");
    let source = format!("[sources.idle]\ncommand = ['cat', {listed:?}]\nenv.SETTING = 'one'\n");
    let defaults = std::fs::read_to_string(&fleet.inventory).unwrap();
    std::fs::write(
        &fleet.inventory,
        defaults.split("[hosts.").next().unwrap().to_owned() + &source,
    )
    .unwrap();
    assert_eq!(turn(&fleet, "first", &["-H", "idle"]).ok().statuses(), ["ok", "ok"]);

    fleet.run(["hosts", "revoke", "host2"]).ok();
    fleet.run(["-H", "host2", "exec", "--", "true"]).exits(2).warns("host2 is disabled");
    std::fs::remove_file(listed).unwrap();
    let reply = job(&fleet, "reply", &["run: echo \"got $SETTING\"\noutput:", "--wait"]);
    assert_eq!(codes(&reply), ["", "host_disabled"], "{reply:?}");
    assert!(answers(&reply)[0].contains("got one"), "{reply:?}");
}
