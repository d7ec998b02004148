//! Tests what failed connections cost on OpenSSH 10. Each server also checks, when it is dropped,
//! that it has blocked no address.

use std::time::Duration;

use codex_fleet::protocol::FaultCode;
use testbed::keygen;

use super::*;

const HERE: &str = "127.0.0.1";

/// Connects to `count` aliases of `host1` at once, and then to as many one after another.
async fn faults_of_aliases(sshd: &Sshd, lines: &str, count: usize) -> Vec<Fault> {
    let config = config(sshd, &format!("{lines}\nHost alias*\nHostName {HERE}"));
    let client = client();
    let connect = async |number| {
        let target = target(&format!("alias{number}"), &config);
        client.connect(&target, WAIT_LIMIT).await.err().unwrap()
    };
    let mut faults = join_all((0..count).map(connect)).await;
    for number in 0..count {
        faults.push(connect(count + number).await);
    }
    faults.dedup();
    faults
}

/// Lines that name `count` keys which the server does not know.
fn wrong_keys(sshd: &Sshd, count: usize) -> String {
    let key = |number| keygen(sshd.folder().join(format!("wrong{number}")), "ed25519");
    (0..count).map(|number| format!("IdentityFile {:?}\n", key(number))).collect()
}

#[tokio::test]
async fn workspaces_on_one_sshd_share_one_refusal() {
    for (server_lines, lines, code) in [
        ("", "User no-such-user", FaultCode::AuthFailed),
        ("", "User no-such-user\nRevokedHostKeys /dev/null", FaultCode::AuthFailed),
        ("", "UserKnownHostsFile /dev/null", FaultCode::HostKeyUnknown),
        ("Match User nobody\nRefuseConnection yes", "User nobody", FaultCode::ConnectFailed),
    ] {
        let builder =
            if server_lines.is_empty() { server() } else { server().config(server_lines) };
        let sshd = builder.start();
        let faults = faults_of_aliases(&sshd, lines, 10).await;
        assert_eq!(faults.iter().map(|fault| fault.code).collect::<Vec<_>>(), [code], "{lines}");
        assert_eq!(sshd.failed_connections(HERE), 1, "{lines}");
    }
}

#[tokio::test]
async fn hosts_behind_a_bastion_share_one_refused_login() {
    for route in [
        "ProxyJump no-such-user@host1",
        "ProxyJump no-such-user@host1\nRevokedHostKeys /dev/null",
        "ProxyCommand ssh -F <config> -W %h:%p no-such-user@host1",
        "ProxyCommand ssh -F <config> no-such-user@host1 nc %h %p",
        "ProxyCommand ssh -F <config> -qW %h:%p no-such-user@host1",
        "ProxyCommand ssh -F <config> -oLogLevel=QUIET -W %h:%p no-such-user@host1",
        "ProxyCommand ssh -q -F <config> -W %h:%p no-such-user@host1\nRevokedHostKeys /dev/null",
    ] {
        let sshd = server().start();
        let route = route.replace("<config>", sshd.ssh_config.to_str().unwrap());
        // Each is another machine behind the bastion.
        let lines = format!("Host alias*\nHostName %h.invalid\n{route}");
        let faults = faults_of_aliases(&sshd, &lines, 10).await;
        assert!(faults.len() == 1 && faults[0].message.contains("no-such-user"), "{faults:?}");
        assert_eq!(sshd.failed_connections(HERE), 1, "{route}");
    }
}

#[tokio::test]
async fn a_corrected_key_file_is_tried_at_once() {
    let sshd = server().start();
    let right = read(&sshd.client_key);
    std::fs::copy(keygen(sshd.folder().join("wrong"), "ed25519"), &sshd.client_key).unwrap();
    let client = client();
    let target = target("host1", &sshd.ssh_config);
    assert_eq!(
        client.connect(&target, WAIT_LIMIT).await.err().unwrap().code,
        FaultCode::AuthFailed
    );
    std::fs::write(&sshd.client_key, right).unwrap();
    client.connect(&target, WAIT_LIMIT).await.unwrap();
}

#[tokio::test]
async fn scans_of_one_sshd_share_a_connection_or_are_paced() {
    let sshd = server().hosts(16).start();
    std::fs::write(&sshd.known_hosts, "").unwrap();
    let client = client();
    let scan = async |name: &str| {
        client.scan(&target(name, &sshd.ssh_config), WAIT_LIMIT).await.unwrap().unwrap()
    };
    join_all((0..20).map(|_| scan("host1"))).await;
    assert_eq!(sshd.failed_connections(HERE), 1);
    // These scans together would pass sshd's 15 s. Only the host key shows that they share an sshd.
    let names = sshd.hosts.iter().map(|host| format!("ann@{}", host.name));
    join_all(names.collect::<Vec<_>>().iter().map(|name| scan(name))).await;
}

#[tokio::test]
async fn a_wrong_key_is_not_tried_at_every_address_of_one_sshd() {
    let check = async |lines| {
        let sshd = server().hosts(16).start();
        std::fs::write(&sshd.authorized_keys, "").unwrap();
        let config = config(&sshd, lines);
        let client = client();
        let connect = async |host: &testbed::TestHost| {
            client.connect(&target(&host.name, &config), WAIT_LIMIT).await.err().unwrap()
        };
        let faults = join_all(sshd.hosts.iter().map(connect)).await;
        assert!(faults.iter().all(|fault| fault.code == FaultCode::AuthFailed));
        let untried = faults.iter().filter(|fault| fault.message.contains("PerSourcePenalties"));
        assert_eq!((untried.count(), sshd.log().matches("Failed publickey").count()), (13, 3));
        // No connection is made for a login that is not tried.
        assert_eq!(sshd.failed_connections(HERE), 3);
    };
    tokio::join!(check(""), check("RevokedHostKeys /dev/null"));
}

#[tokio::test]
async fn a_need_for_ssh_that_the_handshake_shows_holds_at_every_address() {
    let sshd = server().hosts(3).config("Ciphers aes128-ctr\nMACs umac-128@openssh.com").start();
    let client = client();
    for host in sshd.hosts.iter() {
        let connection = client.connect(&target(&host.name, &sshd.ssh_config), WAIT_LIMIT).await;
        run(&connection.unwrap(), "true").await;
    }
    assert_eq!(sshd.failed_connections(HERE), 1);
}

#[tokio::test]
async fn a_successful_login_by_ssh_does_not_end_the_pacing_of_native_logins() {
    let folder = testbed::scratch();
    let banner = folder.path().join("banner");
    std::fs::write(&banner, b"\xfc\n").unwrap();
    let sshd = server().hosts(16).config(format!("Banner {banner:?}")).start();
    let client = client();
    let connect =
        async |name: String| client.connect(&target(&name, &sshd.ssh_config), WAIT_LIMIT).await;
    // After this failure, a 1 s penalty for each address would pass sshd's 15 s.
    assert_eq!(
        connect("no-such-user@host1".into()).await.err().unwrap().code,
        FaultCode::AuthFailed
    );
    for connection in join_all(sshd.hosts.iter().map(|host| connect(host.name.clone()))).await {
        connection.unwrap();
    }
}

#[tokio::test]
async fn the_key_that_worked_past_max_auth_tries_goes_first_in_later_commands() {
    let sshd = server().start();
    let config = config(&sshd, &wrong_keys(&sshd, 7));
    for _ in 0..4 {
        let connection =
            remembering_client(&sshd).connect(&target("host1", &config), WAIT_LIMIT).await;
        run(&connection.unwrap(), "true").await;
    }
    assert_eq!(sshd.failed_connections(HERE), 1);
    assert_eq!(sshd.log().matches("Failed publickey").count(), 7);
}

#[tokio::test]
async fn a_command_makes_two_connections_at_most_and_the_next_tries_other_keys() {
    let sshd = server().start();
    let target = target("host1", &config(&sshd, &wrong_keys(&sshd, 14)));
    let fault = remembering_client(&sshd).connect(&target, WAIT_LIMIT).await.err().unwrap();
    assert!(fault.message.contains("we left 3 keys untried"), "{fault}");
    run(&remembering_client(&sshd).connect(&target, WAIT_LIMIT).await.unwrap(), "true").await;
    assert_eq!(sshd.failed_connections(HERE), 2);
}

#[tokio::test]
async fn commands_in_a_loop_wait_for_the_penalty_to_run_down() {
    let sshd = server().start();
    let target = target("no-such-user@host1", &sshd.ssh_config);
    // Four failures without a wait would pass sshd's 15 s. The wait must not cause a timeout.
    for _ in 0..4 {
        let refused = remembering_client(&sshd).connect(&target, Duration::from_secs(4)).await;
        assert_eq!(refused.err().unwrap().code, FaultCode::AuthFailed);
    }
}

#[tokio::test]
async fn the_error_says_when_sshd_blocks_this_machine() {
    let sshd = server().config("PerSourcePenalties authfail:300 min:1").start();
    sshd.ssh("no-such-user@host1").output().unwrap();
    sshd.ssh("host1").arg("-oIdentityFile=none").output().unwrap();
    sshd.wait_for_log(" active penalty ");
    let fault = connect(&sshd, "").await.err().unwrap();
    assert!(fault.message.contains("is blocking this machine"), "{fault}");
    assert!(fault.message.contains("PerSourcePenalties"), "{fault}");
    let by_ssh = connect(&sshd, "RevokedHostKeys /dev/null").await.err().unwrap();
    assert!(by_ssh.hint.unwrap().to_string().contains("PerSourcePenalties"));
    sshd.stop();
}

#[tokio::test]
async fn a_server_that_hangs_up_after_its_version_is_tried_once() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let target = SshTarget { config: SshConfigSource::None, ..address.parse().unwrap() };
    let client = client_without_ssh();
    let mut connections = 0;
    let serve = async {
        loop {
            let mut socket = listener.accept().await.unwrap().0;
            connections += 1;
            socket.write_all(b"SSH-2.0-OpenSSH_10.0\r\n").await.unwrap();
            // The client's key exchange shows that it has read the version.
            socket.read_exact(&mut [0; 100]).await.unwrap();
        }
    };
    let fault = tokio::select! {
        connection = client.connect(&target, WAIT_LIMIT) => connection.err().unwrap(),
        () = serve => unreachable!(),
    };
    assert_eq!(fault.message, "the host closed the connection during the SSH handshake");
    assert_eq!(connections, 1);
}
