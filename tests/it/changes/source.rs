//! Tests of `--from`, of `--repo` and of the hosts' caches.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use serde_json::json;
use testbed::{FinishedCommand, FleetBuilder, InstalledToybox, TestFleet, TestHost, TransportKind};

use super::{COMMIT, files};
use crate::common::*;

/// Prints all that a user can see of a checkout and of the repositories in it.
const DESCRIBE: &str = r#"export GIT_OPTIONAL_LOCKS=0
    for folder in . lib tool; do
      git -C $folder log --format=%H; git -C $folder status --porcelain -uall; git -C $folder ls-files --stage
    done
    git describe --tags; git rev-parse origin/main
    find . -name .git -prune -o ! -name '*.log' ! -type d -exec stat -c '%A %N' {} ';' -type f -exec cksum {} ';' | sort"#;

/// Makes `~/origin`, which has a tag, an LFS file, and the submodule `lib` with an LFS file of its own.
const MAKE_ORIGIN: &str = "git config --global user.name Test; git config --global user.email t@example.com
    git config --global protocol.file.allow always; git config --global init.defaultBranch main
    git lfs install --skip-repo >/dev/null
    for name in lib origin; do
      git init -q --bare $name.git; git init -q $name; cd $name; git remote add origin file://$HOME/$name.git
      echo '*.bin filter=lfs -text' >.gitattributes; echo '*.log' >.gitignore; seq 30000 >$name.bin
      mkdir src; seq 9 >src/code; echo old >gone; [ $name = lib ] || git submodule -q add ../lib.git
      git add .; git commit -qm first; git tag -am v1 v1; git push -qu origin main v1; git lfs push --all origin; cd
    done >/dev/null";

/// The first host has git-lfs and a runner. The second has neither, though its settings name git-lfs.
fn mixed_fleet() -> TestFleet {
    let setup = FleetBuilder::new(TransportKind::Ssh, InstalledToybox::None);
    let fleet = setup.hosts(2).relays().start();
    fleet.hosts[0].install(InstalledToybox::Builtin);
    let lean = &fleet.hosts[1];
    lean.sh("git lfs install --skip-repo; mkdir lean; cp -s /usr/bin/* lean 2>/dev/null || :; rm lean/git-lfs");
    lean.set_env("PATH", format!("{0}/bin:{0}/lean", lean.home.display()));
    fleet
}

/// Runs `job VERB last` in a folder of the controller.
fn job_in(fleet: &TestFleet, folder: &str, verb: &str, more: &[&str]) -> FinishedCommand {
    let mut command = fleet.bare_command();
    command.current_dir(fleet.controller.home.join(folder));
    FinishedCommand::of(command.args(["job", verb, "last", "--json"]).args(more))
}

fn caches(host: &TestHost) -> usize {
    host.sh("ls -A .local/state/codex-fleet/repos 2>/dev/null || :").lines().count()
}

fn from(folder: &str) -> [&str; 4] {
    ["--from", folder, "--sandbox", "workspace-write"]
}

#[test]
fn from_sends_the_checkout_as_it_is_and_brings_back_only_the_agents_work() {
    let fleet = mixed_fleet();
    let laptop = &fleet.controller;
    laptop.sh(MAKE_ORIGIN);
    laptop.sh(r#"cd origin; head -c 300000 /dev/urandom >noise; git add .; git commit -qm unpushed
        echo staged >>src/code; git add src/code; echo unstaged >>src/code; rm gone; echo secret >a.log
        echo new >"$(printf 'odd\n"name')"; chmod +x odd*; ln -s /nowhere link; echo more >>origin.bin
        head -c 200000 /dev/urandom >draft; echo edited >>lib/src/code; echo new >lib/new.bin
        git init -q tool; cd tool; echo 1 >a; git add a; git commit -qm 1; echo 2 >b"#);
    let untouched =
        || laptop.sh("cd origin; cksum .git/index; git for-each-ref; git count-objects");
    let before = untouched();
    let expected = laptop.sh(&format!("cd origin; {DESCRIBE}"));

    let first = turn(
        &fleet,
        "run: git status --short >/dev/null && git diff --stat >/dev/null && pwd\noutput:",
        &from("origin/src"),
    )
    .ok();
    for (host, worktree) in fleet.hosts.iter().zip(each(&first, "/result/worktree")) {
        assert_eq!(host.sh(&format!("cd {worktree}; ! test -e a.log; {DESCRIBE}")), expected);
        let answer = first.host(&host.name)["result"]["finalMessage"].to_string();
        assert!(answer.contains(&format!("{worktree}/src")), "{answer}");
        assert_eq!(first.host(&host.name)["result"]["changes"]["files"], json!([]));
    }
    assert_eq!(untouched(), before);

    // Only the edit crosses the link: not the history, the LFS content, or the rest of `draft`.
    laptop.sh("cd origin; echo edit >>draft");
    let sent = fleet.link("host1").bytes();
    let script = "run: echo agent >>origin.bin; sed -i 1s/1/one/ src/code; echo agent >made";
    let second = turn(&fleet, script, &from("origin")).ok();
    assert!(fleet.link("host1").bytes() - sent < 100_000);
    for entry in second.results() {
        assert_eq!(
            files(&entry["result"]),
            ["added made", "modified origin.bin", "modified src/code"]
        );
    }
    job(&fleet, "reply", &["run: echo reply >>made", "--wait"]).ok();
    job_in(&fleet, "origin", "apply", &["-H", "host2"]).ok();
    let applied = laptop.sh("cd origin; cat made; tail -n 2 origin.bin; sed -n '1p;$p' src/code");
    assert_eq!(applied, "agent\nreply\nmore\nagent\none\nunstaged");

    // A commit has none of the user's uncommitted edits.
    turn(&fleet, "run: echo x >src/x", &from("origin")).ok();
    job(&fleet, "commit", &COMMIT).ok();
    let show = "git show --format=%P --name-only result";
    let shown = fleet.run(["exec", "--job", "last", "--json", "--", show]).ok();
    let head = laptop.sh("git -C origin rev-parse HEAD");
    assert_eq!(each(&shown, "/result/stdout"), vec![format!("{head}\n\nsrc/x\n"); 2]);

    // A branch in a cache is not a safe place, and a cache lasts as long as any job that uses it.
    assert_eq!(codes(&job(&fleet, "prune", &[]).exits(1)), ["unsaved_changes"; 2]);
    for expected in [1, 1, 0] {
        job(&fleet, "prune", &["--force"]).ok();
        assert_eq!([laptop, &fleet.hosts[0], &fleet.hosts[1]].map(caches), [expected; 3]);
    }
}

#[test]
fn from_takes_shallow_partial_and_unborn_checkouts_and_borrows_from_the_hosts_clone() {
    let fleet = FleetBuilder::new(TransportKind::Ssh, InstalledToybox::Builtin).relays().start();
    let (laptop, host) = (&fleet.controller, &fleet.hosts[0]);
    host.sh("cd repo; git config uploadpack.allowFilter true; head -c 300000 /dev/urandom >noise
        git add .; git commit -qm noise; git rm -q noise; git commit -qm quiet");
    let url = format!("file://{}", host.workspace().display());
    laptop.sh(&format!(
        "git clone -q {url} full; git -C full remote remove origin; git clone -q --depth 1 {url} shallow
        git clone -q --filter=blob:none {url} partial; git init -q --object-format=sha256 unborn
        echo a >unborn/README.md; git -C unborn add .; mkdir plain full/ignored; echo ignored >full/.gitignore"
    ));
    host.sh("cd repo; git commit -q --allow-empty -m ahead");
    for (folder, commits) in [("full", 3), ("shallow", 1), ("partial", 1), ("unborn", 0)] {
        let sent = fleet.link("host1").bytes();
        let run = result(&turn(&fleet, "run: echo x >>README.md", &from(folder)).ok());
        assert!(fleet.link("host1").bytes() - sent < 100_000, "{folder}");
        assert_eq!(files(&run), ["modified README.md"]);
        let log = format!("cd {}; git rev-list --ignore-missing --count HEAD --", run["worktree"]);
        assert_eq!(host.sh(&log), commits.to_string());
        job_in(&fleet, folder, "apply", &[]).ok();
    }
    // The cache does not depend on the clone that it borrowed from.
    host.sh("rm -rf repo/.git; for cache in .local/state/codex-fleet/repos/*; do git -C $cache fsck; done");
    for (folder, message) in [
        ("plain", "not in a git repository"),
        ("full/ignored", "git ignores"),
        ("no", "not a folder"),
    ] {
        let refused = fleet.run(["turn", "run", "hi", "--from", folder]);
        assert!(refused.stderr.contains(message), "{}", refused.stderr);
    }
    assert_eq!(fleet.model.turns().len(), 4);
}

#[test]
fn a_cut_transfer_leaves_nothing_and_a_retry_sends_the_first_snapshot() {
    let fleet = FleetBuilder::new(TransportKind::Ssh, InstalledToybox::Builtin).relays().start();
    let (laptop, host) = (&fleet.controller, &fleet.hosts[0]);
    laptop.sh("git init -q work; head -c 100000 /dev/urandom >work/noise; echo first >work/note");
    // This git gets the start of the pack, and its end only once the link is cut.
    host.script(
        "bin/git",
        r#"case $* in *index-pack*)
          head -c 50000 >~/start; touch ~/has-begun; until [ -e ~/is-cut ]; do sleep 0.02; done
          exec <~/start ;;
        esac; exec /usr/bin/git "$@""#,
    );
    let mut running =
        fleet.spawn(["turn", "run", "run: cat note\noutput:", "--json", "--from", "work"]);
    testbed::eventually("the pack begins", || host.home.join("has-begun").exists());
    fleet.link("host1").cut();
    assert_eq!(running.finish().statuses(), ["unreachable"]);
    host.write("is-cut", "");
    fleet.wait_until_idle();
    assert_eq!(
        host.sh("cd .local/state/codex-fleet/repos; ls -A | wc -l; find */objects -type f"),
        "1"
    );

    host.sh("rm bin/git");
    laptop.write("work/note", "second");
    fleet.link("host1").restore();
    assert!(answers(&job(&fleet, "retry", &["--wait"]).ok())[0].contains("first"));
}

/// Serves the files of `folder` to requests that have the login `me:p@ss-word`, as git's simplest HTTP
/// protocol needs. It never answers a request for `/silent`.
fn serve_with_login(folder: std::path::PathBuf) -> std::net::SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        let mut unanswered = Vec::new();
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let path = request.first().and_then(|line| line.split([' ', '?']).nth(1));
            let path = path.unwrap_or("/").to_owned();
            let has_login = request.iter().any(|line| line.ends_with("Basic bWU6cEBzcy13b3Jk"));
            let (status, body) = match std::fs::read(folder.join(&path[1..])) {
                _ if path.starts_with("/silent") => {
                    unanswered.push(stream);
                    continue;
                }
                _ if !has_login => ("401 No\r\nWWW-Authenticate: Basic realm=\"git\"", Vec::new()),
                Ok(body) => ("200 OK", body),
                Err(_) => ("404 No", Vec::new()),
            };
            let length = body.len();
            let head = format!(
                "HTTP/1.1 {status}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n"
            );
            let _ = stream.write_all(&[head.into_bytes(), body].concat());
        }
    });
    address
}

#[test]
fn a_host_without_access_gets_the_controllers_fetch_and_never_its_login() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let (laptop, host) = (&fleet.controller, &fleet.hosts[0]);
    laptop.sh(&format!(
        "git clone -q --bare {} served/app.git; git -C served/app.git update-server-info",
        host.workspace().display()
    ));
    let server = serve_with_login(laptop.home.join("served"));
    host.set_env("GIT_ASKPASS", host.script("askpass", "touch ~/has-asked"));
    laptop.write(
        "repos.txt",
        format!("http://me:p%40ss-word@{server}/app.git\nhttp://me:p%40ss-word@{server}/lost\n"),
    );

    let run =
        turn(&fleet, "run: cat README.md\noutput:", &["--repos", "repos.txt", "-vvv"]).exits(1);
    assert_eq!(
        (each(&run, "/task"), run.statuses()),
        (vec!["app".into(), "lost".into()], vec!["ok".into(), "failed".into()])
    );
    assert!(answers(&run)[0].contains("# Example"));
    assert!(each(&run, "/error/message")[1].contains("not found"));
    assert!(!format!("{}{}", run.stdout, run.stderr).contains("ss-word"));
    for machine in [laptop, host] {
        assert_eq!(
            machine.sh("grep -rl ss-word .local/state || :; ls has-asked 2>/dev/null || :"),
            ""
        );
    }

    // The host's fetch gets no answer, as behind a firewall that drops packets.
    host.sh(&format!(
        "git config --global url.http://{server}/silent.insteadOf https://github.com/"
    ));
    laptop.sh("git config --global url.$HOME/served/.insteadOf https://github.com/acme/");
    turn(&fleet, "hi", &["--repo", "acme/app", "--connect-timeout", "8s"]).ok();
    fleet.wait_until_idle();
}

#[test]
fn each_repository_is_a_task_that_starts_from_a_fresh_fetch_on_the_host_that_has_it() {
    let fleet = mixed_fleet();
    let laptop = &fleet.controller;
    laptop.sh(MAKE_ORIGIN);
    let url = format!("file://{}/origin.git", laptop.home.display());
    let check = "run: cat origin.bin lib/lib.bin | wc -l; git describe --tags --abbrev=0; tail -n 1 src/code\noutput:";
    // The first host fetches it all. The second cannot fetch LFS content, so it is sent that.
    for host in ["host2", "host1"] {
        let run = turn(&fleet, check, &["--repo", &url, "-H", host]).ok();
        assert!(run.stderr.contains("add --sandbox workspace-write"), "{run:?}");
        assert!(answers(&run)[0].contains("60000\nv1\n9"), "{:?}", answers(&run));
        assert_eq!(caches(laptop), 1);
    }
    job(&fleet, "prune", &[]).ok();
    assert_eq!([laptop, &fleet.hosts[0], &fleet.hosts[1]].map(caches), [1, 0, 1]);

    laptop.sh("cd origin; echo later >>src/code; git commit -qam later; git push -q");
    // A sandbox in which nothing at all can be written can still run git.
    let check = check.replace("run: ", "run: git status && ");
    let run = turn(&fleet, &check, &["--repo", &url]).ok();
    assert_eq!(each(&run, "/host"), ["host2"]);
    assert!(answers(&run)[0].contains("60000\nv1\nlater"), "{:?}", answers(&run));

    let short_id = laptop.sh("git -C origin rev-parse --short HEAD");
    let tasks = format!(
        "id\tprompt\trepo\tbase\tcwd\tsetup\tverify\n\
         tag\thi\t{url}\tv1\tsrc\tcp code copy\t! grep later copy\n\
         id\thi\t{url}#{short_id}\t\t\t\tgrep later src/code\n\
         own\thi\t\tHEAD\t\t\tfalse\n\
         absent\thi\t{url}\tnowhere\t\t\t\n"
    );
    laptop.write("tasks.tsv", tasks);
    let run =
        fleet.run(["turn", "run", "--tasks", "tasks.tsv", "--verify", "false", "--wait", "--json"]);
    assert_eq!(codes(&run), ["", "", "verify_failed", "git_failed"]);
    assert!(each(&run, "/error/message")[3].contains("nowhere"));
}

#[test]
fn jobs_share_a_new_cache_and_a_stored_run_keeps_it_and_fetches_as_it_starts() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let (laptop, host) = (&fleet.controller, &fleet.hosts[0]);
    laptop.sh(&format!(
        "git clone -q {} origin; git clone -q origin work; echo draft >work/draft",
        host.workspace().display()
    ));
    let url = laptop.home.join("origin").display().to_string();
    let sources = [["--from", "work"], ["--repo", &url], ["--repo", &url], ["--from", "work"]];
    for mut running in sources.map(|source| spawn_turn(&fleet, "hi", &source)) {
        running.finish().ok();
    }
    assert_eq!(caches(host), 1);

    fleet.run(["schedule", "add", "nightly", "hi", "--every", "24h", "--repo", &url]).ok();
    fleet.run(["job", "prune"]).ok();
    assert_eq!([laptop, host].map(caches), [0, 1]);
    fleet.run(["schedule", "remove", "nightly"]).ok();
    fleet.run(["job", "prune"]).ok();
    assert_eq!(caches(host), 0);

    // The run is due at once, and waits for the host's one slot while the repository moves on.
    fleet.configure("[defaults]\nslots = 1");
    fleet.run(["turn", "run", "gate: busy"]).ok();
    fleet.model.wait_at("busy", 1);
    fleet.run(["deferred", "create", "run: cat README.md\noutput:", "--repo", &url]).ok();
    laptop.sh("cd origin; echo later >README.md; git -c user.name=T -c user.email=t@example.com commit -qam later");
    fleet.model.release("busy");
    assert!(answers(&job(&fleet, "wait", &[]).ok())[0].contains("later"));
}
