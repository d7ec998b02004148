//! Chooses a fleet's transport and toybox, and furnishes its hosts.

use std::os::unix::fs::symlink;
use std::path::Path;

use crate::fleet::Fleet;
use crate::host::{Host, Hosts};
use crate::model::Model;
use crate::paths::{self, CODEX};
use crate::relay::Relay;
use crate::sshd::{Sshd, SshdBuilder};
use crate::toys::{self, Dialect};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Transport {
    Ssh,
    /// A `connect` command.
    Connect,
    /// No inventory. There is one host, `local`, whatever the count, and it is the controller too.
    Local,
}

/// What the hosts have installed. The inventory leaves `toybox` at `auto`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Toybox {
    None,
    Builtin,
    Toys(Dialect),
}

/// A fleet that has not started: one host unless told.
pub struct Setup {
    pub transport: Transport,
    pub toybox: Toybox,
    count: usize,
    codex: &'static str,
    model: Option<&'static str>,
    relays: bool,
    sshd: SshdBuilder,
}

impl Setup {
    pub fn new(transport: Transport, toybox: Toybox) -> Self {
        Self {
            transport,
            toybox,
            count: 1,
            codex: CODEX,
            model: None,
            relays: false,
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

    /// In place of Codex's default model, one that calls each tool directly and not from JavaScript.
    /// The older Codex's default is such a model.
    pub fn direct_tools(self) -> Self {
        Self { model: Some("gpt-5.5"), ..self }
    }

    /// Puts a [`Relay`] before each SSH host, for [`Fleet::link`].
    pub fn relays(self) -> Self {
        Self { relays: true, ..self }
    }

    /// Settings for the SSH server.
    pub fn sshd(self, sshd: SshdBuilder) -> Self {
        Self { sshd, ..self }
    }

    pub fn start(self) -> Fleet {
        let local = self.transport == Transport::Local;
        let hosts = if local { Hosts::named(["local".into()]) } else { Hosts::new(self.count) };
        let laptop = if local { hosts.clone() } else { Hosts::named(["laptop".into()]) };
        let model = Model::start();
        hosts[0].sh(REPOSITORY);
        for host in &hosts[1..] {
            copy(&hosts[0].workspace(), &host.workspace());
        }
        for host in hosts.iter() {
            host.write(".gitconfig", "[user]\nname = Test\nemail = test@example.com\n");
            let choice = self.model.map(|model| format!("model = {model:?}\n")).unwrap_or_default();
            host.write(".codex/config.toml", choice + &model.codex_config(&host.name));
            symlink(paths::codex(self.codex), host.home.join("bin/codex")).unwrap();
            host.install(self.toybox);
        }
        let sshd =
            (self.transport == Transport::Ssh).then(|| self.sshd.serving(hosts.clone()).start());
        let mut relays = Vec::new();
        if let Some(sshd) = sshd.as_ref().filter(|_| self.relays) {
            relays.extend(hosts.iter().map(|host| Relay::start((host.address, sshd.port).into())));
            sshd.write_client_config(|index| relays[index].address.port());
        }
        let fleet = Fleet {
            transport: self.transport,
            toybox: self.toybox,
            inventory: hosts.folder().join("fleet.toml"),
            controller: laptop[0].clone(),
            relays,
            sshd,
            _laptop: laptop,
            hosts,
            model,
        };
        fleet.furnish_controller(&fleet.controller);
        fleet.write_inventory();
        fleet
    }
}

impl Host {
    /// Adds a toybox to those that the host has, as for a fleet of mixed kinds.
    pub fn install(&self, toybox: Toybox) {
        match toybox {
            Toybox::None => {}
            Toybox::Builtin => {
                let folder = self.home.join(".local/share/codex-fleet/bin");
                std::fs::create_dir_all(&folder).unwrap();
                std::fs::hard_link(paths::codex_fleet(), folder.join("codex-fleet"))
                    .expect("codex-fleet is not built");
            }
            Toybox::Toys(dialect) => toys::install(self, dialect),
        }
    }
}

/// The date is fixed so that every fleet has the same commit.
const REPOSITORY: &str = "git init -q -b main --template= repo && cd repo
echo '# Example' >README.md && git add README.md
export GIT_AUTHOR_DATE=2026-01-01T00:00:00Z GIT_COMMITTER_DATE=2026-01-01T00:00:00Z
git -c user.name=Test -c user.email=test@example.com -c maintenance.auto=false commit -qm 'Add a README'
mkdir .git/info .git/hooks && : >.git/info/exclude";

fn copy(from: &Path, to: &Path) {
    if from.is_dir() {
        std::fs::create_dir(to).unwrap();
        for entry in from.read_dir().unwrap().map(Result::unwrap) {
            copy(&entry.path(), &to.join(entry.file_name()));
        }
    } else {
        std::fs::copy(from, to).unwrap();
    }
}

/// Makes a test of each `fn(Setup)` for every transport and toybox in a group: `all`, `remote`
/// (not `local`), `ssh`, `builtin` or `toys`. The group `codex` has each release and each way of calling
/// tools instead, with the kinds of host spread over them.
///
/// No dialect depends on the transport, so the later two run over SSH only. This machine always has
/// a toybox, so `local` is never `none`.
///
/// ```no_run
/// testbed::matrix!(all: preflight_passes);
///
/// fn preflight_passes(setup: testbed::Setup) {
///     setup.hosts(2).start().run(["preflight"]).ok();
/// }
/// ```
#[macro_export]
macro_rules! matrix {
    ($group:ident: $($test:ident),+ $(,)?) => {
        $(mod $test { $crate::matrix!(@$group $test); })+
    };
    (@all $test:ident) => {
        $crate::matrix!(@remote $test);
        $crate::matrix!(@case $test local_builtin Local Builtin);
        $crate::matrix!(@case $test local_toys_139 Local Toys V139);
    };
    (@remote $test:ident) => {
        $crate::matrix!(@ssh $test);
        $crate::matrix!(@case $test connect_none Connect None);
        $crate::matrix!(@case $test connect_builtin Connect Builtin);
        $crate::matrix!(@case $test connect_toys_139 Connect Toys V139);
    };
    (@ssh $test:ident) => {
        $crate::matrix!(@case $test ssh_none Ssh None);
        $crate::matrix!(@case $test ssh_builtin Ssh Builtin);
        $crate::matrix!(@toys $test);
    };
    (@builtin $test:ident) => {
        $crate::matrix!(@case $test ssh_builtin Ssh Builtin);
        $crate::matrix!(@case $test connect_builtin Connect Builtin);
        $crate::matrix!(@case $test local_builtin Local Builtin);
    };
    (@toys $test:ident) => {
        $crate::matrix!(@case $test ssh_toys_139 Ssh Toys V139);
        $crate::matrix!(@case $test ssh_toys_140_13 Ssh Toys V140_13);
        $crate::matrix!(@case $test ssh_toys_140_15 Ssh Toys V140_15);
    };
    (@codex $test:ident) => {
        $crate::matrix!(@case $test default_model_builtin Ssh Builtin);
        $crate::matrix!(@case $test default_model_none Ssh None);
        #[test]
        fn direct_tools_toys_139() {
            let toybox = $crate::Toybox::Toys($crate::Dialect::V139);
            super::$test($crate::Setup::new($crate::Transport::Ssh, toybox).direct_tools());
        }
        #[test]
        fn old_codex_builtin() {
            let setup = $crate::Setup::new($crate::Transport::Ssh, $crate::Toybox::Builtin);
            super::$test(setup.codex($crate::OLD_CODEX));
        }
    };
    (@case $test:ident $name:ident $transport:ident $toybox:ident $($dialect:ident)?) => {
        #[test]
        fn $name() {
            let toybox = $crate::Toybox::$toybox$(($crate::Dialect::$dialect))?;
            super::$test($crate::Setup::new($crate::Transport::$transport, toybox));
        }
    };
}
