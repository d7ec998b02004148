//! What arrives, and where.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use testbed::{InstalledToybox, TestFleet};

use super::{assert_same, contents_of, counts, random_bytes};
use crate::common::*;

const MAKE_TREE: &str = r#"cd tree
mkdir -p empty private frozen/inner many
echo secret >private/key && chmod 600 private/key && chmod 700 private
echo kept >frozen/inner/file && chmod 444 frozen/inner/file && chmod 555 frozen/inner
echo 'echo hi' >run && chmod 755 run && ln run hard && : >nothing
ln -s run relative && ln -s /etc absolute && ln -s './no/./such//' dangling && ln -s .. many/up
for number in $(seq 600); do echo "$number" >"many/$number"; done"#;

#[test]
fn a_folder_goes_out_and_comes_back_exactly_with_gnu_busybox_and_bsd_tools() {
    let fleet = TestFleet::start(3, InstalledToybox::None);
    fleet.hosts[1].sh("busybox --install -s bin");
    fleet.hosts[1].set_env("PATH", fleet.hosts[1].home.join("bin"));
    fleet.hosts[2].sh("ln -s $(command -v bsdtar) bin/tar && ln -s $(command -v bash) bin/sh");
    let laptop = &fleet.controller;
    let every_byte: Vec<u8> = (1..=255).filter(|byte| *byte != b'/').collect();
    let long = format!("{0}/{0}/{0}", "long".repeat(30));
    let names = ["-rf", "a b", "it's $(touch x)", "new\nline\n", "back\\nslash", "*", "名", &long];
    for name in names.iter().map(OsStr::new).chain([OsStr::from_bytes(&every_byte)]) {
        laptop.write(std::path::Path::new("tree").join(name), name.as_bytes());
    }
    laptop.write("tree/large", random_bytes(300_000));
    laptop.sh(&format!("{MAKE_TREE}\nln -s {long} far"));
    let put = || counts(fleet.run(["put", "tree", "in/copy", "--json"]));
    let get = || counts(fleet.run(["get", "in/copy", "--to", "out", "--json"]));
    let assert_all_same = || {
        let expected = contents_of(&laptop.home.join("tree"));
        for host in fleet.hosts.iter() {
            assert_same(&contents_of(&host.workspace().join("in/copy")), &expected);
            let fetched = laptop.home.join("out").join(&host.name);
            assert_same(&contents_of(&fetched.join("copy")), &expected);
            assert_eq!(fetched.read_dir().unwrap().count(), 1);
            assert_eq!(host.sh("ls -A repo/in"), "copy");
        }
    };

    let first = put();
    assert_eq!(first[0][..2], [620, 0]);
    assert_eq!([first.clone(), get()], [[first[0]; 3]; 2]);
    assert_all_same();
    assert_eq!([put(), get()], [[[0, 620, 0]; 3]; 2]);

    // The edit keeps the file's size and time, so only its contents show it.
    laptop.sh("cd tree && touch -r many/7 ../time && echo 8 >many/7 && touch -r ../time many/7
        chmod 640 many/9 && chmod 750 many && ln -sfn hard relative && rm absolute && echo 1 >absolute
        chmod u+w frozen/inner && echo 2 >frozen/inner/new && chmod u-w frozen/inner");
    assert_eq!([put(), get()], [[[5, 616, 6]; 3]; 2]);
    assert_all_same();
    for machine in fleet.hosts.iter().chain([laptop]) {
        machine.sh("chmod -R u+w .");
    }
}

#[test]
fn put_and_get_place_files_where_their_arguments_say() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let host = &fleet.hosts[0];
    fleet.controller.sh("mkdir d && echo a >a && echo b >d/b && mkfifo d/pipe && ln -s a link");
    host.sh("mkdir repo/to repo/to/there && echo old >real && ln -s ../../real repo/to/dotfile");
    for args in [
        &["a", "to/renamed"][..],
        &["link", "to/there"],
        &["a", "to/dotfile"],
        &["d", "to/inside/"],
        &["d/.", "to/contents"],
        &["a", "d", "~/repo/to/both"],
    ] {
        fleet.run([&["put"], args].concat()).ok();
    }
    fleet.run(["put", "d", "to/there"]).ok().prints("to/there: copied 1 file (2 B)").warns("pipe");
    let files = "./both/a ./both/d/b ./contents/b ./inside/d/b ./renamed ./there/b ./there/link";
    assert_eq!(host.sh("cd repo/to && find . -type f | sort | xargs"), files);
    assert_eq!(host.read("real"), "a\n");

    fleet.run(["put", "missing", "to"]).exits(2).warns("missing: No such file");
    fleet.run(["put", "a", "d/../a", "to"]).exits(2).warns("two of the files");
    fleet.run(["put", "a", "dry", "--dry-run"]).ok().prints("would copy a (2 B) to dry");
    assert!(!host.workspace().join("dry").exists());

    for (source, expected) in [
        ("to/dotfile", "./dotfile"),
        ("~/repo/to/both/", "./both/a ./both/d/b"),
        ("to/both/.", "./a ./d/b"),
        ("to/*/d", "./both/d/b ./inside/d/b"),
        ("to/**/[al]*", "./both/a ./there/link"),
    ] {
        fleet.run(["get", source, "--to", "out"]).ok();
        let found =
            fleet.controller.sh("(cd out/host1 && find . -type f | sort | xargs); rm -r out");
        assert_eq!(found, expected, "{source}");
    }
    fleet.run(["get", "to/absent", "--to", "out"]).exits(1).warns("nothing in to/ matches absent");
    assert!(!fleet.controller.home.join("out").exists());
}

#[test]
fn job_get_fetches_ignored_files_from_each_worktree_and_follows_no_link() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    fleet.hosts[0].write("outside/key", "secret");
    let prompt = "run: echo dist >.gitignore && mkdir -p dist/deep && pwd >dist/a.whl && \
        touch dist/deep/b.xml dist/c.txt && ln -s ~/outside/key dist/l.whl && ln -s ~/outside door";
    let run = turn(&fleet, prompt, &[&WRITE[..], &["--attempts", "2", "--worktree"]].concat()).ok();

    let got = job(&fleet, "get", &["dist/*.whl", "**/*.xml", "*.none", "--to", "out"]).ok();
    for (entry, task) in got.results().iter().zip(run.results()) {
        let folder = format!("out/host1/{}", task["task"].as_str().unwrap());
        let found = fleet.controller.sh(&format!("cd {folder} && find . ! -type d | sort | xargs"));
        assert_eq!(found, "./dist/a.whl ./dist/deep/b.xml ./dist/l.whl");
        assert_eq!(
            fleet.controller.read(format!("{folder}/dist/a.whl")).trim(),
            task["result"]["cwd"]
        );
        assert!(fleet.controller.home.join(folder).join("dist/l.whl").is_symlink());
        assert_eq!(entry["result"]["unmatched"], serde_json::json!(["*.none"]));
    }
    assert_eq!(got.results().len(), 2);
    job(&fleet, "get", &["door/key", "--to", "out"]).exits(1).prints("no link is followed");
    job(&fleet, "get", &["../x", "--to", "out"]).exits(2).warns("stays in the folder");
}
