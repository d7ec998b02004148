//! Tests the fallback to the system's `ssh`, and the use of the user's ControlMaster.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use codex_fleet::protocol::FaultCode;
use testbed::{Relay, keygen};

use super::*;

/// Connects to `host1`, runs a command there, and returns the client's description of the route.
async fn route_taken(client: &SshClient, config: &Path) -> String {
    let target = target("host1", config);
    assert_eq!(run(&client.connect(&target, WAIT_LIMIT).await.unwrap(), "echo in").await, "in");
    client.describe(&target).await.unwrap()
}

#[track_caller]
fn assert_fell_back(route: &str, reason: &str) {
    let (_, why) = route.split_once("through the system's ssh, because ").expect(route);
    assert!(why.contains(reason), "{route}");
}

fn script(sshd: &Sshd, name: &str, body: &str) -> PathBuf {
    let folder = sshd.folder().join("bin");
    std::fs::create_dir_all(&folder).unwrap();
    let path = folder.join(name);
    std::fs::copy(file(sshd, format!("#!/bin/sh\n{body}\n")), &path).unwrap();
    std::fs::set_permissions(&path, PermissionsExt::from_mode(0o755)).unwrap();
    path
}

/// A master that the user has opened, and the lines of ssh_config that lead to it.
struct UsersMaster {
    lines: String,
    process: tokio::process::Child,
    _folder: tempfile::TempDir,
}

impl UsersMaster {
    fn open(sshd: &Sshd, host: &str, lines: &str) -> Self {
        // A socket's path must be short.
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("%C");
        let lines = format!("ControlMaster auto\nControlPath {}\n{lines}", path.display());
        let mut ssh = tokio::process::Command::new("ssh");
        ssh.arg("-NF")
            .arg(config(sshd, &lines))
            .arg(host)
            .stdin(Stdio::null())
            .stderr(Stdio::null());
        let process = ssh.kill_on_drop(true).spawn().unwrap();
        let is_socket = |entry: std::fs::DirEntry| entry.path().extension().is_none();
        let has_socket = || folder.path().read_dir().unwrap().flatten().any(is_socket);
        testbed::eventually("the master listens", has_socket);
        Self { lines, process, _folder: folder }
    }
}

#[tokio::test]
async fn an_option_that_only_ssh_has_costs_no_failed_connection() {
    let sshd = server().start();
    let shell_only = "RequestTTY force\nRemoteCommand false\nStdinNull yes\nSessionType none";
    for line in [
        "KnownHostsCommand /bin/true",
        "RevokedHostKeys /dev/null",
        "ProxyUseFdpass yes",
        "BindInterface lo",
        "BindAddress localhost",
        "MACs umac-64@openssh.com\nCiphers aes128-ctr,3des-cbc\nHostbasedAuthentication yes",
    ] {
        let config = config(&sshd, &format!("{line}\n{shell_only}"));
        let option = line.lines().last().unwrap().split(' ').next().unwrap();
        assert_fell_back(&route_taken(&client(), &config).await, option);
        if !line.starts_with("MACs") {
            let fault = client_without_ssh().connect(&target("host1", &config), WAIT_LIMIT).await;
            let fault = fault.err().unwrap();
            assert!(
                fault.code == FaultCode::SshConfig && fault.message.contains(option),
                "{fault}"
            );
        }
    }
    assert_eq!(sshd.failed_connections("127.0.0.1"), 0);
}

#[tokio::test]
async fn a_servers_need_for_ssh_is_remembered_across_commands() {
    let folder = testbed::scratch();
    let banner = folder.path().join("banner");
    std::fs::write(&banner, b"Zugang nur f\xfcr Befugte\n").unwrap();
    let authority = keygen(folder.path().join("authority"), "ed25519");
    let host_key = keygen(folder.path().join("host_key"), "ed25519");
    let mut certify = Command::new("ssh-keygen");
    certify.args(["-qh", "-n", "127.0.0.1", "-I"]).arg(std::ffi::OsStr::from_bytes(b"caf\xe9"));
    assert!(certify.arg("-s").arg(&authority).arg(&host_key).status().unwrap().success());
    for (setting, reason) in [
        (format!("Banner {}", banner.display()), "banner"),
        ("Ciphers aes128-ctr\nMACs umac-128@openssh.com".to_owned(), "no Mac algorithm"),
        (format!("HostCertificate {}-cert.pub", host_key.display()), "handshake"),
    ] {
        let sshd = server().host_key(&host_key).config(setting).start();
        for _ in 0..2 {
            assert_fell_back(
                &route_taken(&remembering_client(&sshd), &sshd.ssh_config).await,
                reason,
            );
        }
        assert_eq!(sshd.failed_connections("127.0.0.1"), 1, "{reason}");
    }
}

#[tokio::test]
async fn a_long_greeting_falls_back_to_ssh() {
    let sshd = server().start();
    let tunnel = format!("ssh -F {} -W %h:%p host1", sshd.ssh_config.display());
    let config = config(&sshd, &format!("ProxyCommand sh -c 'seq 100; exec {tunnel}'"));
    assert_fell_back(&route_taken(&client(), &config).await, "greeting");
}

#[tokio::test]
async fn a_refused_host_key_is_final_for_both_clients() {
    let folder = testbed::scratch();
    let banner = folder.path().join("banner");
    std::fs::write(&banner, b"\xfc\n").unwrap();
    let sshd = server().config(format!("Banner {}", banner.display())).start();
    let listed = read(&sshd.known_hosts);
    let changed = format!("* {}", public(&sshd.client_key));
    let revoked = format!("{listed}@revoked * {}", public(&sshd.host_keys[0]));
    // Under `no`, `ssh` by itself would go on after a changed or a revoked key.
    for (strictness, known_hosts, code) in [
        ("no", &*changed, FaultCode::HostKeyChanged),
        ("no", &*revoked, FaultCode::HostKeyRevoked),
        ("ask", "", FaultCode::HostKeyUnknown),
    ] {
        std::fs::write(&sshd.known_hosts, known_hosts).unwrap();
        for option in ["", "RevokedHostKeys /dev/null"] {
            let lines = format!("StrictHostKeyChecking {strictness}\n{option}");
            let fault = connect(&sshd, &lines).await.err().unwrap();
            assert_eq!(fault.code, code, "{fault}");
            assert_eq!(fault.message.contains("the system's ssh"), !option.is_empty(), "{fault}");
        }
    }
    assert_eq!((sshd.failed_connections("127.0.0.1"), logins(&sshd)), (6, 0));
}

#[tokio::test]
async fn ssh_scans_the_key_of_a_host_that_needs_it() {
    let sshd = server().hosts(2).start();
    let known = sshd.folder().join("known \"100%\" hosts");
    std::fs::write(&known, "* ssh-ed25519 AAAA\n").unwrap();
    let setting = format!("{known:?}").replace('%', "%%");
    let lines = format!("UserKnownHostsFile {setting}\nHost host1\nProxyJump host2");
    let config = config(&sshd, &lines);
    let client = client();
    let target = target("host1", &config);
    let fingerprint = ssh_keygen(&["-l", "-f"], &sshd.host_keys[0]);
    let fault = client.connect(&target, WAIT_LIMIT).await.err().unwrap();
    assert_eq!(fault.code, FaultCode::HostKeyUnknown);
    for jump_host in [Some("host2"), None] {
        let key = client.scan(&target, WAIT_LIMIT).await.unwrap().unwrap();
        assert!(key.jump_host.as_deref() == jump_host && fingerprint.contains(&key.fingerprint()));
        assert_eq!(read(&known).lines().count(), 1 + usize::from(jump_host.is_none()));
        client.trust(&key).unwrap();
    }
    let by_ssh = super::config(&sshd, &format!("RevokedHostKeys /dev/null\n{lines}"));
    assert!(client.scan(&super::target("host1", &by_ssh), WAIT_LIMIT).await.unwrap().is_none());
    assert!(!sshd.log().contains("Starting session"));
    assert_fell_back(&route_taken(&client, &config).await, "cannot read the key at");
}

#[tokio::test]
async fn keys_that_only_ssh_can_use() {
    let sshd = server().start();
    let key = sshd.client_key.clone();
    let old_format = keygen(sshd.folder().join("old"), "ecdsa");
    let mut encrypt = Command::new(OpenSsh::Ten.program("openssl"));
    ssh_keygen(&["-p", "-N", "", "-m", "PEM", "-f"], &old_format);
    encrypt.args(["ec", "-aes256", "-passout", "pass:secret", "-in"]).arg(&old_format);
    std::fs::write(&old_format, encrypt.output().unwrap().stdout).unwrap();
    std::fs::write(&sshd.authorized_keys, public(&old_format) + "\n" + &public(&key)).unwrap();
    let (user, client) = ScriptedUser::answering(&["secret"], Duration::ZERO);
    let lines = format!("IdentityFile {}", old_format.display());
    assert_fell_back(&route_taken(&client, &config(&sshd, &lines)).await, "/old is not a key");
    assert!(user.asked()[0].contains("Enter passphrase for key"));

    // This script imitates Apple's ssh, which takes the passphrase from the keychain.
    ssh_keygen(&["-p", "-a", "1", "-N", "secret", "-f"], &key);
    let keychain = script(&sshd, "keychain", "echo secret");
    let apples =
        script(&sshd, "ssh", &format!(r#"SSH_ASKPASS={keychain:?} exec /usr/bin/ssh "$@""#));
    let client = client_with(&[("CODEX_TOYS_SSH_COMMAND", apples.to_str().unwrap())]);
    let lines = "IgnoreUnknown UseKeychain\nUseKeychain yes";
    assert_fell_back(&route_taken(&client, &config(&sshd, lines)).await, "UseKeychain");

    let askpass = [("SSH_ASKPASS", keychain.to_str().unwrap()), ("DISPLAY", ":0")];
    assert!(!route_taken(&client_with(&askpass), &sshd.ssh_config).await.contains("system's ssh"));
    assert_eq!(sshd.failed_connections("127.0.0.1"), 0);
}

#[tokio::test]
async fn a_comment_that_is_not_utf8_hides_no_key() {
    let sshd = server().start();
    let mut comment = Command::new("ssh-keygen");
    comment.args(["-qc", "-C"]).arg(std::ffi::OsStr::from_bytes(b"Jos\xe9")).arg("-f");
    assert!(comment.arg(&sshd.client_key).output().unwrap().status.success());
    route_taken(&client_without_ssh(), &sshd.ssh_config).await;
    let agent = TestAgent::holding(std::slice::from_ref(&sshd.client_key)).await;
    std::fs::remove_file(&sshd.client_key).unwrap();
    let lines = format!("IdentityAgent {}", agent.socket.display());
    route_taken(&client_without_ssh(), &config(&sshd, &lines)).await;
}

#[tokio::test]
async fn kerberos_falls_back_to_ssh_only_when_there_is_a_ticket() {
    let sshd = system_server().config("GSSAPIAuthentication yes").start();
    let config = config(&sshd, "GSSAPIAuthentication yes");
    let path = format!("{}/bin:/usr/bin:/bin", sshd.folder().display());
    script(&sshd, "klist", "exit 1");
    assert!(!route_taken(&client_with(&[("PATH", &path)]), &config).await.contains("system's ssh"));
    script(&sshd, "klist", "exit 0");
    assert_fell_back(&route_taken(&client_with(&[("PATH", &path)]), &config).await, "Kerberos");
}

#[tokio::test]
async fn ssh_relays_its_questions_and_sends_no_empty_password() {
    let sshd = system_server().hosts(2).password().config("PubkeyAuthentication no").start();
    let by_fallback = "RevokedHostKeys /dev/null".to_owned();
    let by_proxy = format!("Host host1\nProxyCommand ssh -F {:?} -W %h:%p host2", sshd.ssh_config);
    for (lines, questions) in [(&by_fallback, 1), (&by_proxy, 2)] {
        let (user, client) = ScriptedUser::answering(&[Sshd::PASSWORD; 2], Duration::ZERO);
        let connection = client.connect(&target("host1", &config(&sshd, lines)), WAIT_LIMIT).await;
        for _ in 0..2 {
            assert_eq!(run(connection.as_ref().unwrap(), "echo in").await, "in");
        }
        assert_eq!(user.asked().len(), questions);
        assert!(user.asked()[0].starts_with(&format!("({}@host1) ", sshd.user)));
    }
    assert_eq!(connect(&sshd, &by_fallback).await.err().unwrap().code, FaultCode::AuthFailed);
    assert!(!sshd.log().contains("Failed password"));
}

#[tokio::test]
async fn a_live_control_master_is_used_and_left_running() {
    let sshd = server().hosts(2).start();
    let mut master = UsersMaster::open(&sshd, "host1", "");
    let config = config(&sshd, &master.lines);
    let own_master = super::config(&sshd, &format!("ControlMaster yes\n{}", master.lines));
    let client = client();
    // Connect to another host first, so that `host1` gets a shared run of `ssh -G`.
    run(&client.connect(&target("host2", &config), WAIT_LIMIT).await.unwrap(), "true").await;
    assert_fell_back(&route_taken(&client, &config).await, "ControlMaster");
    assert_eq!(logins(&sshd), 2);
    assert!(!route_taken(&client, &own_master).await.contains("system's ssh"));

    assert!(master.process.try_wait().unwrap().is_none());
    master.process.kill().await.unwrap();
    assert!(!route_taken(&client, &config).await.contains("system's ssh"));
}

#[tokio::test]
async fn hosts_past_a_control_masters_max_sessions_share_one_failed_login() {
    let sshd = server().config("MaxSessions 2").start();
    let master = UsersMaster::open(&sshd, "host1", "");
    std::fs::write(&sshd.authorized_keys, "").unwrap();
    let client = client();
    let target = target("host1", &config(&sshd, &master.lines));
    let mut sessions = Vec::new();
    for _ in 0..8 {
        sessions.push(client.connect(&target, WAIT_LIMIT).await.unwrap().exec("cat").await);
    }
    let faults: Vec<_> = sessions.iter().filter_map(|session| session.as_ref().err()).collect();
    assert_eq!((faults.len(), sshd.failed_connections("127.0.0.1")), (6, 1));
    assert!(faults[0].message.contains("no free session"), "{}", faults[0]);
}

#[tokio::test]
async fn a_jump_hosts_control_master_carries_the_native_client() {
    let sshd = server().hosts(2).start();
    let master = UsersMaster::open(&sshd, "host2", "Host host1\nProxyJump host2");
    let route = route_taken(&client(), &config(&sshd, &master.lines)).await;
    assert!(
        route.contains(", jump host host2 through the system's ssh, because a Control"),
        "{route}"
    );
    assert_eq!(logins(&sshd), 2);
}

#[tokio::test]
async fn a_control_master_with_a_frozen_link_is_skipped() {
    let sshd = server().start();
    let relay = Relay::start(([127, 0, 0, 1], sshd.port).into());
    let lines = known_as("host1", &sshd, relay.address.port());
    let master = UsersMaster::open(&sshd, "host1", &lines);
    relay.freeze_those_open();
    let target = target("host1", &config(&sshd, &master.lines));
    let connection = client().connect(&target, Duration::from_secs(3)).await.unwrap();
    assert_eq!(run(&connection, "echo in").await, "in");
}

#[tokio::test]
async fn hosts_that_need_ssh_share_one_login_on_their_jump_host() {
    let bastion = server().start();
    let sshd = server().hosts(4).start();
    let lines = "Host host*\nProxyJump bastion\nRevokedHostKeys /dev/null";
    reach_all(&sshd, &(known_as("bastion", &bastion, bastion.port) + lines)).await;
    assert_eq!((logins(&bastion), logins(&sshd)), (1, 4));
}

#[tokio::test]
async fn a_route_that_fails_for_ssh_names_the_cause_and_is_tried_once() {
    let sshd = server().hosts(2).start();
    let runs = sshd.folder().join("runs");
    let lapsed = format!("ProxyCommand sh -c 'echo >> {runs:?}; echo your login has lapsed >&2'");
    for (lines, words) in [
        (&*lapsed, "ProxyCommand ended"),
        ("Port 1", "Connection refused"),
        ("Host host1\nPort 1\nProxyJump host2", "the jump host cannot reach"),
        ("Host host1\nPort 1\nProxyJump host2\nRevokedHostKeys none", "the jump host cannot reach"),
    ] {
        let lines = format!("{lines}\nHost *\nRevokedHostKeys /dev/null");
        let fault = connect(&sshd, &lines).await.err().unwrap();
        assert!(fault.code == FaultCode::ConnectFailed && fault.message.contains(words), "{fault}");
    }
    assert_eq!(read(runs), "\n");
}

#[tokio::test]
async fn a_process_through_ssh_tells_exit_255_from_a_lost_link() {
    let sshd = server().config("MaxSessions 2").start();
    let relay = Relay::start(([127, 0, 0, 1], sshd.port).into());
    let lines = known_as("host1", &sshd, relay.address.port()) + "RevokedHostKeys /dev/null";
    let connection = connect(&sshd, &lines).await.unwrap();
    let ended = finish(connection.exec("echo out; echo err >&2; exit 255").await.unwrap()).await;
    assert_eq!(ended, ("out\n".into(), "err\n".into(), ProcessExit::Code(255)));

    let _second_session = connection.exec("cat").await.unwrap();
    let mut process = connection.exec("echo; cat").await.unwrap();
    process.stdout.read_u8().await.unwrap();
    assert_eq!(run(&connection, "echo past MaxSessions").await, "past MaxSessions");
    relay.cut();
    assert!(matches!(process.exit.await, ProcessExit::Lost(_)));
    testbed::eventually("the master has ended", || connection.is_closed());
    assert_eq!(connection.exec("true").await.err().unwrap().code, FaultCode::ConnectFailed);
}
