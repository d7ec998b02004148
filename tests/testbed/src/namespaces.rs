//! Runs one test in namespaces of its own, for servers that want fixed ports or change kernel settings.

use std::process::Command;

const INSIDE: &str = "TESTBED_IN_NAMESPACES";

/// Starts this program again for the calling test alone, and runs `test` there. It has only loopback,
/// and all its processes end with it.
///
/// The script `setup` runs first, as the root of the new user namespace. The test then runs as the
/// account `daemon`, with no capabilities, whoever started it.
#[track_caller]
pub fn in_own_namespaces(setup: &str, test: impl FnOnce()) {
    if std::env::var_os(INSIDE).is_some() {
        return test();
    }
    let thread = std::thread::current();
    // With no address but 127.0.0.1, `getaddrinfo` can refuse all of IPv4. The shell stays as process 1,
    // which reaps orphans.
    let script = format!(
        "busybox ip link set lo up; busybox ip address add 127.0.0.2/8 dev lo; hostname localhost\n{setup}\n\
         unshare --map-user=daemon --map-group=daemon \"$@\"; exit"
    );
    let printed = crate::process::stdout(
        Command::new("unshare")
            .args(["--map-root-user", "--net", "--uts", "--ipc", "--pid", "--mount-proc"])
            .args(["--kill-child", "sh", "-ec", &script, "sh"])
            .arg(std::env::current_exe().unwrap())
            .args([
                "--include-ignored",
                "--exact",
                thread.name().expect("a test's thread has its name"),
            ])
            .env(INSIDE, "1"),
    );
    assert!(printed.contains(" 1 passed;"), "{printed}");
}
