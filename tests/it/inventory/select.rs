//! What `-i`, `-H` and `--ssh` select.

use codex_fleet::inventory::HostSelection;

use super::UserHome;

const FLEET: &str = "
[groups.spare]
[hosts.'gpu-[01-08]']
groups = ['gpu']
[hosts.'gpu-[07-08]']
groups = ['prod']
[hosts.'web[1-2]']
groups = ['prod']
[hosts.gpu-02]
disabled = true
";

#[test]
fn patterns_select_hosts_in_inventory_order() {
    let home = UserHome::with(FLEET);
    for (pattern, wanted) in [
        ("all", "gpu-[01,03-08],web[1-2]"),
        ("web2, gpu-01,web2", "gpu-01,web2"),
        ("gpu,!gpu-03", "gpu-[01,04-08]"),
        ("!gpu-03,gpu", "gpu-[01,04-08]"),
        ("gpu,&prod", "gpu-[07-08]"),
        ("!gpu", "web[1-2]"),
        ("w*,gpu-?1", "gpu-01,web[1-2]"),
        ("gpu-[01-03,08]", "gpu-[01,03,08]"),
        ("web1,spare,local", "web1,local"),
        ("l*", r#"no host matches "l*" in fleet.toml"#),
        ("gpu-7", "no host or group \"gpu-7\" in fleet.toml\nhint: did you mean \"gpu-07\"?"),
        ("all,!prdo", "no host or group \"prdo\" in fleet.toml\nhint: did you mean \"prod\"?"),
        ("web[1-4]", r#"no host or group "web[3-4]" in fleet.toml"#),
        ("gpu,&web1", "the pattern leaves no host in fleet.toml"),
        ("spare", "the pattern leaves no host in fleet.toml"),
    ] {
        let selection = HostSelection { pattern: Some(pattern.to_owned()), ..home.selection() };
        assert_eq!(home.selected_or_error(&selection), wanted, "{pattern}");
    }
}

#[test]
fn a_bad_pattern_gets_a_short_error() {
    let home = UserHome::with(FLEET);
    for (pattern, expected) in [
        ("", "has an empty term"),
        (",!web1", "has an empty term"),
        ("all,!", "has an empty term"),
        ("gpu:!gpu-03", "put a comma between terms"),
        ("web1 web2", "put a comma between terms"),
        ("web[1-", "its brackets do not pair"),
        ("web1,gpu-02", "gpu-02 is disabled in fleet.toml"),
        ("*[1-1001]", "more than 200000 names or 1000 globs"),
        (&"1a".repeat(100_000), "no host or group"),
    ] {
        let error = home.selected_or_error(&HostSelection {
            pattern: Some(pattern.into()),
            ..home.selection()
        });
        assert!(error.contains(expected) && error.len() < 300, "{pattern:.80}: {error:.300}");
    }
}

#[test]
fn the_default_inventory_is_read_only_for_a_pattern() {
    let home = UserHome::with(FLEET);
    let bare = UserHome::empty();
    for (home, pattern, ssh, wanted) in [
        (&home, None, &[][..], "local"),
        (&home, None, &["ci@a[1-2]:22", "ssh://b", "b"], "ci@a[1-2]:22,b"),
        (&home, Some("web1"), &["b"], "web1,b"),
        (&home, Some("web1"), &["web1"], "--ssh web1 has the name of another selected host"),
        (&bare, Some("local"), &[], "local"),
        (&bare, Some("web1"), &[], "there is no inventory at fleet.toml"),
    ] {
        let selection = HostSelection {
            default_inventory: Some(home.path("fleet.toml")),
            pattern: pattern.map(str::to_owned),
            ssh: ssh.iter().map(|to| to.to_string()).collect(),
            ..HostSelection::default()
        };
        assert_eq!(home.selected_or_error(&selection).lines().next(), Some(wanted));
    }
}

#[test]
fn an_inventory_without_a_usable_host_never_means_this_machine() {
    for (inventory, expected) in [
        ("# to do", "there are no hosts in fleet.toml"),
        ("[hosts.'a[1-2]']\ndisabled = true", "a[1-2] are disabled in fleet.toml"),
    ] {
        let home = UserHome::with(inventory);
        assert_eq!(home.selected_or_error(&home.selection()).lines().next(), Some(expected));
    }
}
