//! `install --codex`.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use testbed::{CODEX, InstalledToybox, TestFleet, TestHost};

use crate::common::*;

const VERSIONS: &str = ".local/share/codex-fleet/codex";

/// Serves the files of a folder on loopback, as GitHub serves releases. Returns its URL and the paths
/// that it has been asked for.
fn serve(folder: PathBuf) -> (String, Arc<Mutex<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let requests = Arc::<Mutex<Vec<String>>>::default();
    let seen = requests.clone();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let Some(path) = head.first().and_then(|line| line.split(' ').nth(1)) else { continue };
            seen.lock().unwrap().push(path.to_owned());
            let body = std::fs::read(folder.join(&path[1..]));
            let status = if body.is_ok() { "200 OK" } else { "404 Not Found" };
            let body = body.unwrap_or_default();
            let head = format!("HTTP/1.0 {status}\r\nContent-Length: {}\r\n\r\n", body.len());
            let _ = stream.write_all(&[head.as_bytes(), &body].concat());
        }
    });
    (url, requests)
}

/// Publishes a small package, whose `codex` is a script, below `releases` in the machine's home.
fn publish(machine: &TestHost, release: &str, version: &str, target: &str, program: &str) {
    machine.script("package/bin/codex", program);
    let manifest = serde_json::json!({"version": version, "target": target});
    machine.write("package/codex-package.json", manifest.to_string());
    machine.sh(&format!(
        "mkdir -p releases/{release} && cd releases/{release}
        tar -C ~/package -czf codex-package-{target}.tar.gz .
        sha256sum *.tar.gz >codex-package_SHA256SUMS"
    ));
}

#[test]
fn a_bare_host_gets_the_controllers_codex_and_an_upgrade_disturbs_no_turn() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let host = &fleet.hosts[0];
    let laptop = &fleet.controller;
    host.sh("rm bin/codex");
    assert_eq!(codes(&turn(&fleet, "hi", &[]).exits(1)), ["codex_missing"]);
    std::os::unix::fs::symlink(testbed::codex(CODEX), laptop.home.join("bin/codex")).unwrap();
    // Compressing the real package would only make this test slow, and a host needs no gzip.
    host.sh("mkdir tools && for tool in /usr/bin/*; do echo \"$tool\"; done | grep -v '/gzip$' | xargs ln -s -t tools");
    host.set_env("PATH", format!("{0}/bin:{0}/tools", host.home.display()));
    host.write(".profile", "PATH=$HOME/bin:$HOME/tools:$HOME/.cargo/bin\n");
    host.script(".cargo/bin/cargo", "echo from the profile");
    let install = |more: &[&str]| {
        let nowhere = ["install", "--codex", "--codex-releases", "file:///nonexistent"];
        fleet.run([&nowhere, more].concat()).ok()
    };
    fleet.model.require_login(host);
    fleet.model.release("CODE-host1");

    // These three commands are the whole set-up of a new machine.
    install(&[]).prints(&format!("installed Codex {CODEX}"));
    fleet.run(["login"]).ok().warns("CODE-host1");
    fleet.run(["preflight"]).ok().prints("logged in with chatgpt");
    // The host's PATH is found as it was before it had our Codex.
    fleet.run(["exec", "cargo"]).ok().prints("from the profile");

    fleet.run(["turn", "run", "gate: upgraded\nrun: command -v rg\noutput:"]).ok();
    fleet.model.wait_at("upgraded", 1);
    let target = format!("{}-unknown-linux-musl", std::env::consts::ARCH);
    for version in ["900.1.0", "900.2.0"] {
        publish(laptop, "new", version, &target, &format!("echo codex-cli {version}"));
        install(&["--codex-package", &format!("releases/new/codex-package-{target}.tar.gz")]);
        host.sh(&format!("touch -t 200001010000 {VERSIONS}/0.*"));
    }
    fleet.run(["exec", "codex", "--version"]).ok().prints("codex-cli 900.2.0");
    fleet.run(["uninstall", "--codex"]).exits(1).warns("1 live turn");
    fleet.model.release("upgraded");
    let answer = answers(&job(&fleet, "wait", &[]).ok()).remove(0);
    assert!(answer.contains(&format!("{VERSIONS}/{CODEX}/codex-path/rg")), "{answer}");

    fleet.wait_until_idle();
    install(&["--codex-package", "package"]).prints("Codex 900.2.0 is current already");
    assert_eq!(host.sh(&format!("ls -A {VERSIONS} | xargs")), "900.1.0 900.2.0 current");
    fleet.run(["uninstall"]).ok().prints(&format!("removed ~/{VERSIONS}"));
    assert_eq!(host.sh("find .local/share/codex-fleet ! -type d"), "");
}

#[test]
fn a_release_is_downloaded_once_and_checked_and_the_hosts_own_codex_is_untouched() {
    const TARGET: &str = "aarch64-unknown-linux-musl";
    let fleet = TestFleet::start(2, InstalledToybox::None);
    let laptop = &fleet.controller;
    for host in fleet.hosts.iter() {
        host.script("bin/uname", "echo Linux aarch64");
        host.script("bin/codex", "echo own");
    }
    laptop.script("toybox", "[ \"$2\" = about ] && echo 1 0.1.0 || echo 0 0");
    let (url, requests) = serve(laptop.home.join("releases"));
    let install = |more: &[&str]| {
        let args = ["install", "--binary", "toybox", "--codex", "--codex-releases", &url];
        fleet.run([&args, more].concat())
    };
    let in_use = || each(&fleet.run(["exec", "--json", "codex"]).ok(), "/result/stdout");
    let archive = format!("codex-package-{TARGET}.tar.gz");

    publish(laptop, "latest/download", "2.0.0", TARGET, "echo two");
    install(&["--dry-run"]).ok().prints("and the latest Codex");
    assert!(requests.lock().unwrap().is_empty());
    install(&[]).ok().prints("installed Codex 2.0.0; it is used in place of");
    fleet.hosts[1].sh(&format!("echo damaged >{VERSIONS}/2.0.0/bin/codex"));
    install(&[]).ok().prints("2.0.0 is current already").prints("replaced 1 file of Codex 2.0.0");
    assert_eq!(requests.lock().unwrap().iter().filter(|path| path.ends_with(&archive)).count(), 1);

    publish(laptop, "download/rust-v3.0.0", "3.0.0", TARGET, "echo three");
    laptop.sh(&format!("echo >>releases/download/rust-v3.0.0/{archive}"));
    publish(
        laptop,
        "download/rust-v4.0.0",
        "4.0.0",
        TARGET,
        "echo 'no such instruction' >&2; exit 1",
    );
    for (version, cause) in
        [("3.0.0", "does not have the SHA-256"), ("4.0.0", "no such instruction"), ("5.0.0", "404")]
    {
        install(&["--codex-version", version]).exits(1).warns(cause);
    }
    install(&["--codex-package", "toybox"]).exits(2).warns("toybox: cannot unpack");
    assert_eq!(in_use(), ["two\n"; 2]);
    assert_eq!(fleet.hosts[0].sh(&format!("ls -A {VERSIONS} | xargs")), "2.0.0 current");

    fleet.run(["uninstall", "--codex", "-H", "host1"]).ok();
    assert_eq!(in_use(), ["own\n", "two\n"]);
    assert_eq!(fleet.hosts[0].sh("ls .local/share/codex-fleet/bin"), "codex-fleet");

    // A controller whose Codex came from npm, and is older than the one on host2.
    publish(laptop, "npm", "1.10.0", TARGET, "echo from npm");
    laptop.script("node_modules/@openai/codex/bin/codex.js", "exit 1");
    laptop.sh(&format!(
        "vendor=node_modules/@openai/codex/node_modules/@openai/codex-linux-arm64/vendor
        mkdir -p $vendor && mv package $vendor/{TARGET}
        ln -s ../node_modules/@openai/codex/bin/codex.js bin/codex"
    ));
    fleet.hosts[0].script("bin/codex", "echo codex-cli 1.9.0");
    install(&[]).ok().prints("installed Codex 1.10.0").prints("uses its newer Codex 2.0.0");
    assert_eq!(in_use(), ["from npm\n", "two\n"]);
    fleet.hosts[0].script("bin/codex", "echo codex-cli 1.11.0");
    install(&[]).ok().prints("uses its newer Codex 1.11.0");
    assert_eq!(in_use(), ["codex-cli 1.11.0\n", "two\n"]);

    // A chosen version replaces a newer one, and arrives even where no toybox runs.
    laptop.script("toybox", "exit 1");
    install(&["--codex-version", "1.10.0"]).exits(1).warns("toybox does not run");
    assert_eq!(in_use(), ["from npm\n"; 2]);
}
