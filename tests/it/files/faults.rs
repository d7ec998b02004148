//! Transfers that fail half way, and destinations or hosts that would lead a write astray.

use testbed::{FleetBuilder, InstalledToybox, Signal, TestFleet, TransportKind, eventually};

use super::{assert_same, contents_of, random_bytes};
use crate::common::*;

#[test]
fn a_transfer_that_is_cut_or_interrupted_or_fails_changes_nothing() {
    let fleet = FleetBuilder::new(TransportKind::Ssh, InstalledToybox::None).relays().start();
    let host = &fleet.hosts[0];
    let laptop = &fleet.controller;
    laptop.write("data/a", "new");
    // The file is larger than all buffers on its way, so it cannot have been sent while tar waits.
    laptop.write("data/large", random_bytes(12 << 20));
    host.write("repo/data/a", "old");
    host.sh("mkfifo gate");
    let before = contents_of(&host.workspace());
    let put_with = |disturb: &dyn Fn(&testbed::RunningCommand)| {
        let mut put = fleet.spawn(["put", "data", "data", "--jsonl"]);
        let progress = put.event(|event| event["type"] == "transfer");
        assert_eq!(progress["totalBytes"], (12 << 20) + 3);
        eventually("tar waits", || std::fs::remove_file(host.home.join("waiting")).is_ok());
        disturb(&put);
        let run = put.finish();
        fleet.wait_until_idle();
        assert_same(&contents_of(&host.workspace()), &before);
        run
    };
    host.script("bin/tar", "touch ~/waiting; read -r _ <~/gate; exec /bin/tar \"$@\"");
    let open_gate = || drop(host.sh("echo >gate"));

    put_with(&|put| put.signal(Signal::INT)).exits(130);
    let edit = |_: &_| {
        laptop.sh("touch -t 200001010000 data/large");
        open_gate();
    };
    put_with(&edit).exits(1).prints("data/large: it changed while it was being copied");
    let cut = |_: &_| {
        fleet.link("host1").cut();
        open_gate();
    };
    put_with(&cut).exits(1).prints("link_lost");
    fleet.link("host1").restore();

    // This archive ends cleanly after its first file, so tar itself succeeds.
    host.script("bin/tar", "{ head -c 1024; head -c 10240 /dev/zero; } | /bin/tar \"$@\"");
    fleet.run(["put", "data", "data"]).exits(1).warns("cut short");
    assert_same(&contents_of(&host.workspace()), &before);

    fleet.run(["get", "data", "--to", "out"]).ok();
    let before = contents_of(&laptop.home.join("out"));
    host.write("repo/data/a", "newer");
    host.write("repo/data/b", "unreadable");
    host.script("bin/cat", "/bin/cat \"$1\" \"$2\"; echo 'b: I/O error' >&2; exit 1");
    fleet.run(["get", "data", "--to", "out"]).exits(1).warns("b: I/O error");
    assert_same(&contents_of(&laptop.home.join("out")), &before);
}

#[test]
fn nothing_is_written_through_a_link_or_outside_the_destination() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let host = &fleet.hosts[0];
    let laptop = &fleet.controller;
    laptop.sh("mkdir -p safe d/sub && echo x >d/sub/file && echo x >d/first");
    host.sh("mkdir safe repo/d && ln -s ~/safe repo/d/sub");
    fleet.run(["put", "d", "d"]).exits(1).warns("sub is a folder, and the destination has a link");
    assert_eq!(host.sh("ls -A safe repo/d | xargs"), "repo/d: sub safe:");

    // The first `get` brings a link, and the second a folder of the same name.
    let safe = laptop.home.join("safe");
    host.sh(&format!("ln -sfn '{}' repo/d/sub", safe.display()));
    let get = || fleet.run(["get", "d", "--to", "out", "--json"]);
    get().ok();
    host.sh("rm repo/d/sub && mkdir repo/d/sub && echo x >repo/d/sub/file");
    assert_eq!(codes(&get().exits(1)), ["transfer_failed"]);
    laptop.sh("rm -r out");

    for (listed, code) in [
        ("81a4 1 ./d/../../../safe/file//".to_owned(), "bad_reply"),
        (format!("81a4 1 {}/file//", safe.display()), "bad_reply"),
        ("a1ff 1 ./d/link//\n81a4 1 ./d/link/file//".to_owned(), "transfer_failed"),
        ("81a4 9000000000000000000 ./d/huge//".to_owned(), "storage"),
    ] {
        host.script("bin/find", &format!("echo '{listed}'"));
        assert_eq!(codes(&get().exits(1)), [code], "{listed}");
    }
    assert_eq!(laptop.sh("find safe out ! -type d"), "");
}
