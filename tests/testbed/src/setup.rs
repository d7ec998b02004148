//! Builds a test fleet: its hosts with their repositories, Codex and toybox, and the way to reach them.

use std::os::unix::fs::symlink;
use std::path::Path;

use crate::fleet::{InstalledToybox, TestFleet, TransportKind};
use crate::host::{HostSet, PERSIST_VARIABLE, TestHost};
use crate::model::Model;
use crate::paths::{self, CODEX};
use crate::relay::Relay;
use crate::sshd::{Sshd, SshdBuilder};
use crate::{databases, toys};

/// The hosts of a larger fleet seldom start Codex, so they are not given its databases.
const MOST_USED_HOSTS: usize = 8;

/// The settings of a fleet that has not started. It has one host by default.
pub struct FleetBuilder {
    pub transport: TransportKind,
    pub toybox: InstalledToybox,
    count: usize,
    codex: &'static str,
    model: Option<&'static str>,
    relays: bool,
    is_warm: bool,
    sshd: SshdBuilder,
}

impl FleetBuilder {
    pub fn new(transport: TransportKind, toybox: InstalledToybox) -> Self {
        Self {
            transport,
            toybox,
            count: 1,
            codex: CODEX,
            model: None,
            relays: false,
            is_warm: std::env::var("TESTBED_PERSIST").is_ok_and(|value| value == "1"),
            sshd: Sshd::builder(),
        }
    }

    pub fn hosts(self, count: usize) -> Self {
        Self { count, ..self }
    }

    /// Another release of Codex: [`OLD_CODEX`](crate::OLD_CODEX).
    pub fn codex(self, codex: &'static str) -> Self {
        Self { codex, ..self }
    }

    /// Uses a model that calls each tool directly, in place of Codex's default, which calls them from
    /// JavaScript. The older Codex's default model also calls them directly.
    pub fn direct_tools(self) -> Self {
        Self { model: Some("gpt-5.5"), ..self }
    }

    /// Puts a [`Relay`] in front of each SSH host, for [`TestFleet::link`].
    pub fn relays(self) -> Self {
        Self { relays: true, ..self }
    }

    /// Leaves `persist` at the users' default, in place of 0. `TESTBED_PERSIST=1` does so for all fleets.
    pub fn warm(self) -> Self {
        Self { is_warm: true, ..self }
    }

    /// Settings for the SSH server.
    pub fn sshd(self, sshd: SshdBuilder) -> Self {
        Self { sshd, ..self }
    }

    pub fn start(self) -> TestFleet {
        let local = self.transport == TransportKind::Local;
        let hosts = if local { HostSet::named(["local".into()]) } else { HostSet::new(self.count) };
        let laptop = if local { hosts.clone() } else { HostSet::named(["laptop".into()]) };
        let model = Model::start();
        hosts[0].sh(MAKE_REPOSITORY);
        for host in &hosts[1..] {
            copy_tree(&hosts[0].workspace(), &host.workspace());
        }
        for host in hosts.iter() {
            host.write(".gitconfig", "[user]\nname = Test\nemail = test@example.com\n");
            let choice = self.model.map(|model| format!("model = {model:?}\n")).unwrap_or_default();
            host.write(".codex/config.toml", choice + &model.codex_config(&host.name));
            symlink(paths::codex(self.codex), host.home.join("bin/codex")).unwrap();
            if self.codex == CODEX && self.count <= MOST_USED_HOSTS {
                databases::install(host);
            }
            // Each Codex runs this slow script to name its system, and does as well without it.
            // Benchmarks are release builds, and keep it.
            if !paths::is_release() {
                symlink(paths::system("false"), host.home.join("bin/lsb_release")).unwrap();
            }
            host.install(self.toybox);
        }
        let sshd = (self.transport == TransportKind::Ssh)
            .then(|| self.sshd.serving(hosts.clone()).start());
        let mut relays = Vec::new();
        if let Some(sshd) = sshd.as_ref().filter(|_| self.relays) {
            relays.extend(hosts.iter().map(|host| Relay::start((host.address, sshd.port).into())));
            sshd.write_client_config(|index| relays[index].address.port());
        }
        let fleet = TestFleet {
            transport: self.transport,
            toybox: self.toybox,
            is_warm: self.is_warm,
            inventory: hosts.folder().join("fleet.toml"),
            controller: laptop[0].clone(),
            relays,
            sshd,
            _controller_set: laptop,
            hosts,
            model,
        };
        fleet.configure_controller(&fleet.controller);
        if fleet.is_warm {
            fleet.controller.set_env(PERSIST_VARIABLE, "");
        }
        fleet.write_inventory();
        fleet
    }
}

impl TestFleet {
    /// Hosts over SSH. [`FleetBuilder`] has the other choices.
    pub fn start(hosts: usize, toybox: InstalledToybox) -> Self {
        FleetBuilder::new(TransportKind::Ssh, toybox).hosts(hosts).start()
    }
}

impl TestHost {
    /// Adds a toybox to those that the host has, as for a fleet of mixed kinds.
    pub fn install(&self, toybox: InstalledToybox) {
        match toybox {
            InstalledToybox::None => {}
            InstalledToybox::Builtin => {
                let folder = self.home.join(".local/share/codex-fleet/bin");
                std::fs::create_dir_all(&folder).unwrap();
                std::fs::hard_link(paths::codex_fleet(), folder.join("codex-fleet"))
                    .expect("codex-fleet is not built");
            }
            InstalledToybox::Toys(dialect) => toys::install(self, dialect),
        }
    }
}

/// The date is fixed so that every fleet has the same commit.
const MAKE_REPOSITORY: &str = "git init -q -b main --template= repo && cd repo
echo '# Example' >README.md && git add README.md
export GIT_AUTHOR_DATE=2026-01-01T00:00:00Z GIT_COMMITTER_DATE=2026-01-01T00:00:00Z
git -c user.name=Test -c user.email=test@example.com -c maintenance.auto=false commit -qm 'Add a README'
mkdir .git/info .git/hooks && : >.git/info/exclude";

fn copy_tree(from: &Path, to: &Path) {
    if from.is_dir() {
        std::fs::create_dir(to).unwrap();
        for entry in from.read_dir().unwrap().map(Result::unwrap) {
            copy_tree(&entry.path(), &to.join(entry.file_name()));
        }
    } else {
        std::fs::copy(from, to).unwrap();
    }
}
