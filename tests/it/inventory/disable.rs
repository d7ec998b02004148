//! Marking one host `disabled`, with every other byte kept.

use codex_fleet::inventory::{InventoryError, disable_host};

use super::UserHome;

fn run(home: &UserHome, name: &str) -> Result<bool, InventoryError> {
    disable_host(&home.path("fleet.toml"), &name.parse().unwrap())
}

#[test]
fn the_flag_goes_where_a_person_would_put_it() {
    // What is between « and » is new.
    for (name, marked) in [
        ("a", "# mine\n[hosts.a]  # old«\ndisabled = true»\ncwd='x'\n\n[hosts.b]\n"),
        ("a", "\u{feff}[hosts.a]«\r\ndisabled = true»\r\n[hosts.b]\r\n"),
        ("a", "[hosts]\na = {« disabled = true,» cwd = 'x' }\nb = {}"),
        ("a", "[hosts]\n«  a.disabled = true\n»  a.cwd = 'x'\n"),
        ("a", "«[hosts.a]\ndisabled = true\n\n»[hosts.a.env]\nA = '1'\n"),
        ("n2", "[hosts.'n[1-3]']\nssh = 'm[4-6]' # end«\n\n[hosts.n2]\ndisabled = true\n»"),
        ("n2.lab", "[hosts.'n[1-3].lab']\n«\n[hosts.\"n2.lab\"]\ndisabled = true\n»"),
    ] {
        let home = UserHome::with(marked.split(['«', '»']).step_by(2).collect::<String>());
        let mut hosts = home.hosts();
        hosts.iter_mut().for_each(|host| host.disabled = host.name.as_str() == name);

        assert_eq!((run(&home, name), run(&home, name)), (Ok(true), Ok(false)), "{marked}");
        assert_eq!(home.text(), marked.replace(['«', '»'], ""));
        assert_eq!(home.hosts(), hosts);
    }
}

#[test]
fn a_refused_edit_leaves_the_file_unchanged() {
    for (inventory, expected) in [
        ("[hosts.devbox]", "no host \"devbx\" in fleet.toml\nhint: did you mean \"devbox\"?"),
        ("[hosts.devbx]\ncdw = 'x'", "fleet.toml:2: unknown key"),
    ] {
        let home = UserHome::with(inventory);
        assert!(home.error_text(&run(&home, "devbx").unwrap_err()).starts_with(expected));
        assert_eq!(home.text(), inventory);
    }
    let home = UserHome::empty();
    assert!(disable_host(&home.path("new/fleet.toml"), &"a".parse().unwrap()).is_err());
    assert!(!home.path("new").exists());
}

#[test]
fn concurrent_edits_are_all_kept() {
    let home = &UserHome::with("[hosts.'n[1-9]']");
    std::thread::scope(|scope| {
        for n in 1..9 {
            scope.spawn(move || run(home, &format!("n{n}")).unwrap());
        }
    });
    assert_eq!(home.selected_or_error(&home.selection()), "n9");
}
