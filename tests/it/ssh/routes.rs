//! Tests jump hosts, proxies and busy servers.

use std::sync::Arc;
use std::time::Duration;

use codex_fleet::protocol::FaultCode;
use codex_fleet::transport::ssh::{AnswerEcho, QuestionAsker};
use testbed::Relay;

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_hundred_hosts_behind_a_bastion_with_max_startups_3() {
    let bastion = server().config("MaxStartups 3").start();
    let sshd = system_server().hosts(100).config("MaxStartups 3").start();
    reach_all(
        &sshd,
        &(known_as("bastion", &bastion, bastion.port) + "Host host*\nProxyJump bastion"),
    )
    .await;
    assert_eq!(logins(&bastion), 1);
    sshd.wait_for_log("drop connection");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_proxy_command_that_a_busy_bastion_drops_is_run_again() {
    let bastion = server().config("MaxStartups 1").start();
    let sshd = server().hosts(6).start();
    reach_all(&sshd, &format!("ProxyCommand ssh -F {:?} -W %h:%p host1", bastion.ssh_config)).await;
    bastion.wait_for_log("drop connection");
}

#[tokio::test(flavor = "multi_thread")]
async fn handshakes_with_one_endpoint_stay_under_the_default_max_startups() {
    let sshd = system_server().hosts(30).config("MaxStartups 10:30:100").start();
    let relay = Relay::start(([127, 0, 0, 1], sshd.port).into());
    let client = client();
    let config = config(&sshd, &known_as("*", &sshd, relay.address.port()));
    let connect = async |host: &testbed::TestHost| {
        client.connect(&target(&host.name, &config), WAIT_LIMIT).await
    };
    // The first login to an sshd always runs alone, so make it before counting.
    connect(&sshd.hosts[0]).await.unwrap();
    relay.freeze();
    let (connections, waiting) = tokio::join!(join_all(sshd.hosts.iter().map(connect)), async {
        while relay.connections() < 1 + 8 {
            tokio::task::yield_now().await;
        }
        // A whole login takes long enough for any further connections to arrive.
        super::connect(&sshd, "").await.unwrap();
        let waiting = relay.connections() - 1;
        relay.restore();
        waiting
    });
    assert_eq!((waiting, connections.iter().flatten().count()), (8, 30));
}

#[tokio::test]
async fn a_jump_host_is_shared_only_along_the_same_route() {
    let bastion = server().start();
    let sshd = server().hosts(5).start();
    let routes = "Host host1 host2\nProxyJump host4,bastion\nHost host3\nProxyJump host5,bastion";
    let lines = known_as("bastion", &bastion, bastion.port) + routes;
    reach_all(&sshd, &lines).await;
    assert_eq!(logins(&bastion), 2);

    let way = client().describe(&target("host1", &config(&sshd, &lines))).await.unwrap();
    let hop = |sshd: &Sshd, index: usize| {
        format!("{}@{}:{}", sshd.user, sshd.hosts[index].address, sshd.port)
    };
    assert_eq!(way, [hop(&sshd, 0), hop(&bastion, 0), hop(&sshd, 3)].join(" via "));
}

#[tokio::test]
async fn a_lost_jump_host_ends_its_hosts_links_and_is_reconnected() {
    let bastion = server().start();
    let sshd = server().start();
    let lines = known_as("bastion", &bastion, bastion.port) + "Host host1\nProxyJump bastion";
    let client = client();
    let target = target("host1", &config(&sshd, &lines));
    let mut process =
        client.connect(&target, WAIT_LIMIT).await.unwrap().exec("echo; cat").await.unwrap();
    process.stdout.read_u8().await.unwrap();

    bastion.stop();
    assert!(matches!(process.exit.await, ProcessExit::Lost(_)));
    let fault = client.connect(&target, WAIT_LIMIT).await.err().unwrap();
    assert!(fault.message.starts_with("jump host bastion: cannot connect"), "{fault}");

    bastion.restart();
    assert_eq!(run(&client.connect(&target, WAIT_LIMIT).await.unwrap(), "echo back").await, "back");
}

/// Puts `sshd`'s hosts behind `bastion`, and that behind a relay. To the client, a frozen relay
/// looks like an sshd that is looking up a name. Keepalives are too rare to end the connection.
fn behind_a_relay(sshd: &Sshd, bastion: &Sshd) -> (Relay, PathBuf) {
    let relay = Relay::start(([127, 0, 0, 1], bastion.port).into());
    let lines = known_as("bastion", bastion, relay.address.port());
    let lines = format!("ServerAliveInterval 3600\n{lines}Host host*\nProxyJump bastion");
    (relay, config(sshd, &lines))
}

#[tokio::test]
async fn hosts_log_in_again_to_a_stalled_jump_host() {
    let bastion = server().start();
    let sshd = server().hosts(4).start();
    let client = client();
    let (relay, config) = behind_a_relay(&sshd, &bastion);
    let reach = async |host| {
        let target = target(host, &config);
        let connection = tokio::time::timeout(WAIT_LIMIT, client.connect(&target, WAIT_LIMIT));
        connection.await.expect("the stall holds the host up").unwrap()
    };
    let before = reach("host1").await;

    relay.freeze_those_open();
    for caught in join_all(["host2", "host3"].map(reach)).await {
        assert_eq!(run(&caught, "echo round").await, "round");
    }
    assert_eq!(relay.connections(), 3);
    assert_eq!(run(&reach("host4").await, "echo later").await, "later");
    assert_eq!(relay.connections(), 3);

    relay.restore();
    assert_eq!(run(&before, "echo still").await, "still");
}

#[tokio::test]
async fn a_stall_without_a_second_login_causes_no_timeout() {
    struct PasswordTyper;
    impl QuestionAsker for PasswordTyper {
        fn ask(&self, _: &str, _: AnswerEcho) -> Option<String> {
            Some(Sshd::PASSWORD.into())
        }
    }
    let check = async |bastion: Sshd, detours: usize| {
        let sshd = server().hosts(2).start();
        let (relay, config) = behind_a_relay(&sshd, &bastion);
        let client = SshClient::new(SshClientSettings {
            prompter: Some(Arc::new(PasswordTyper)),
            ..settings()
        });
        let limit = Duration::from_secs(5);
        let [host1, host2] = ["host1", "host2"].map(|host| target(host, &config));
        let before = client.connect(&host1, limit).await.unwrap();

        relay.freeze_those_open();
        std::fs::write(&bastion.authorized_keys, "").unwrap();
        let (session, login, ()) =
            tokio::join!(before.exec("true"), client.connect(&host2, limit), async {
                // The stall outlasts the limit.
                tokio::time::sleep(limit + Duration::from_secs(1)).await;
                relay.restore();
            });
        assert_eq!((session.err(), login.err()), (None, None));
        assert_eq!(relay.connections(), 1 + detours);
    };
    let wants_a_person = system_server().password().config("PubkeyAuthentication no").start();
    let refuses_a_second_login = server().start();
    tokio::join!(check(wants_a_person, 0), check(refuses_a_second_login, 1));
}

#[tokio::test]
async fn a_route_that_fails_says_why() {
    let sshd = server().hosts(2).config("AllowTcpForwarding no").start();
    let runs = sshd.folder().join("runs");
    let lapsed = format!("ProxyCommand sh -c 'echo >> {runs:?}; echo login for %n has lapsed >&2'");
    for (lines, code, words) in [
        (&*lapsed, FaultCode::ConnectFailed, "\nlogin for host1 has lapsed"),
        ("Host host1\nProxyJump host2", FaultCode::ConnectFailed, "does not allow forwarding"),
        (
            "Host host1\nProxyJump host2\nHost host2\nProxyJump host1",
            FaultCode::SshConfig,
            "ProxyJump loops",
        ),
        ("User a;b\nProxyCommand echo %r", FaultCode::SshConfig, "to a shell"),
        ("IdentityFile ${UNSET}/key", FaultCode::SshConfig, "needs UNSET"),
        ("Colour blue", FaultCode::SshConfig, "line 1: Bad configuration option: colour"),
    ] {
        let fault = connect(&sshd, lines).await.err().unwrap();
        assert!(fault.code == code && fault.message.contains(words), "{lines}: {fault:?}");
    }
    assert_eq!(read(runs), "\n");
}
