//! Inventories through the library: loading, choosing hosts, and changing the file.

mod disable;
mod import;
mod load;
mod select;
mod sources;

use std::fs;
use std::path::PathBuf;

use codex_fleet::inventory::{Host, HostSelection, InventoryError, fold_names};
use codex_fleet::transport::HostRoute;

/// A user's home, which holds `fleet.toml`.
struct UserHome(tempfile::TempDir);

impl UserHome {
    fn empty() -> Self {
        Self(testbed::scratch())
    }

    fn with(inventory: impl AsRef<[u8]>) -> Self {
        let home = Self::empty();
        home.write("fleet.toml", inventory);
        home
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        path
    }

    fn text(&self) -> String {
        fs::read_to_string(self.path("fleet.toml")).unwrap()
    }

    fn selection(&self) -> HostSelection {
        let inventory = Some(self.path("fleet.toml"));
        HostSelection { inventory, home: self.0.path().to_owned(), ..HostSelection::default() }
    }

    fn hosts(&self) -> Vec<Host> {
        self.selection().all_hosts().unwrap()
    }

    /// The message and the hint, with paths relative to this home.
    fn error_text(&self, error: &InventoryError) -> String {
        let hint = error.hint().map(|hint| format!("\nhint: {hint}")).unwrap_or_default();
        format!("{error}{hint}").replace(self.path("").to_str().unwrap(), "")
    }

    /// The selected hosts, folded, or the error.
    fn selected_or_error(&self, selection: &HostSelection) -> String {
        match selection.hosts() {
            Ok(hosts) => fold_names(hosts.iter().map(|host| host.name.as_str())),
            Err(error) => self.error_text(&error),
        }
    }
}

/// `name destination groups`, for each host.
fn summary(hosts: &[Host]) -> Vec<String> {
    let line = |host: &Host| {
        let route = match &host.route {
            HostRoute::Local => "here".to_owned(),
            HostRoute::Command(words) => words.join(" "),
            HostRoute::Ssh(to) => {
                let user = to.user.as_ref().map(|user| format!("{user}@")).unwrap_or_default();
                let port = to.port.map(|port| format!(":{port}")).unwrap_or_default();
                format!("{user}{}{port}", to.host)
            }
        };
        format!("{} {route} {}", host.name, host.groups.join(",")).trim_end().to_owned()
    };
    hosts.iter().map(line).collect()
}

/// `text` as editors and other systems save it.
fn saved_variants(text: &str) -> [String; 5] {
    [
        format!("\u{feff}{text}"),
        text.replace('\n', "\r\n"),
        text.trim_end().to_owned(),
        format!("\n\n{}", text.replace('\n', " \t\n\n  ")),
        format!("\u{feff}# caf\u{e9}\r\n{}", text.replace('\n', " # it's 東京\r\n")),
    ]
}
