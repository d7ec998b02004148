//! Tests the streams and the exit status of a process over SSH.

use std::time::Duration;

use codex_fleet::protocol::FaultCode;
use testbed::Relay;

use super::*;

#[tokio::test]
async fn a_process_has_three_streams_and_an_exit() {
    let sshd = server().start();
    let connection = connect(&sshd, "").await.unwrap();

    let mut process = connection.exec("sh").await.unwrap();
    process.stdin.write_all(b"echo out; echo err >&2; exit 3").await.unwrap();
    assert_eq!(finish(process).await, ("out\n".into(), "err\n".into(), ProcessExit::Code(3)));

    let killed = finish(connection.exec("kill -TERM $$").await.unwrap()).await;
    assert_eq!(killed.2, ProcessExit::Signal("TERM".into()));

    let HostProcess { mut stdin, mut stdout, exit, .. } = connection.exec("cat").await.unwrap();
    let sent: Vec<u8> = (0..5_000_000).map(|number: u32| (number % 251) as u8).collect();
    let mut echoed = Vec::new();
    let bytes = sent.clone();
    tokio::spawn(async move { stdin.write_all(&bytes).await.unwrap() });
    stdout.read_to_end(&mut echoed).await.unwrap();
    assert!(echoed == sent, "{} of {} bytes came back", echoed.len(), sent.len());
    assert_eq!(exit.await, ProcessExit::Code(0));
}

#[tokio::test]
async fn a_blocked_write_fails_when_the_process_ends() {
    let sshd = server().start();
    let connection = connect(&sshd, "").await.unwrap();
    let mut process = connection.exec("head -c 1 >/dev/null").await.unwrap();
    drop(connection);
    assert!(tokio::io::copy(&mut tokio::io::repeat(0), &mut process.stdin).await.is_err());
    assert_eq!(process.exit.await, ProcessExit::Code(0));
}

#[tokio::test]
async fn unread_output_blocks_only_its_own_process() {
    let sshd = server().start();
    let connection = connect(&sshd, "").await.unwrap();
    let flood = "while head -c 100000 /dev/zero; do echo >> sent; done";
    let mut flood = connection.exec(flood).await.unwrap();
    flood.stdout.read_u8().await.unwrap();
    // Another process on the same connection can still send far more than the flood has.
    assert_eq!(run(&connection, "yes | head -c 10000001").await.len(), 10_000_001);
    let chunks: usize = run(&connection, "touch sent; wc -l < sent").await.parse().unwrap();
    // The widest window holds 21 of them.
    assert!(chunks <= 30, "{chunks} chunks of 100 kB left the process");
}

#[tokio::test]
async fn sessions_past_max_sessions_get_another_connection() {
    let sshd = server().config("MaxSessions 2").start();
    let connection = connect(&sshd, "").await.unwrap();
    let mut open = Vec::new();
    for _ in 0..5 {
        open.push(connection.exec("echo $SSH_CONNECTION; cat").await.unwrap());
    }
    let mut sockets = std::collections::BTreeSet::new();
    for process in open {
        sockets.insert(finish(process).await.0);
    }
    assert_eq!(sockets.len(), 3, "{sockets:?}");
}

#[tokio::test]
async fn an_abandoned_process_loses_its_pipes() {
    let sshd = server().start();
    let connection = connect(&sshd, "").await.unwrap();
    let HostProcess { stdin: _open, mut stdout, exit, .. } =
        connection.exec("mkfifo gone; echo; cat; echo closed > gone").await.unwrap();
    stdout.read_u8().await.unwrap();
    drop(exit);
    assert_eq!(run(&connection, "cat gone").await, "closed");
}

#[tokio::test]
async fn a_cut_or_frozen_link_is_noticed() {
    let sshd = server().start();
    let relay = Relay::start(([127, 0, 0, 1], sshd.port).into());
    let port = relay.address.port();
    let alias = format!("[{}]:{}", sshd.hosts[0].address, sshd.port);
    let lines = format!("Port {port}\nHostKeyAlias {alias}\nHostName 127.0.0.1\n");
    for (fault, alive, reason) in [
        (Relay::cut as fn(&Relay), "", "the connection closed"),
        (
            Relay::freeze,
            "ServerAliveInterval 1\nServerAliveCountMax 2",
            "the host stopped answering",
        ),
    ] {
        relay.restore();
        let connection = connect(&sshd, &format!("{lines}{alive}")).await.unwrap();
        let mut process = connection.exec("echo; cat >/dev/null").await.unwrap();
        process.stdout.read_u8().await.unwrap();
        // The next command has its channel already, so it is sent without a reply from the host.
        relay.freeze();
        let next = connection.exec("echo sent").await.unwrap();
        relay.restore();
        assert_eq!(finish(next).await.0, "sent\n");
        fault(&relay);
        assert!(tokio::io::copy(&mut tokio::io::repeat(0), &mut process.stdin).await.is_err());
        assert_eq!(finish(process).await.2, ProcessExit::Lost(reason.into()));
        assert!(connection.is_closed());
        assert_eq!(connection.exec("true").await.err().unwrap().code, FaultCode::ConnectFailed);
    }
}

#[tokio::test]
async fn what_is_not_an_ssh_server_fails_with_the_cause() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let target =
        SshTarget { config: SshConfigSource::None, ..address.to_string().parse().unwrap() };
    let client = client_without_ssh();
    let fault = async |limit| client.connect(&target, limit).await.err().unwrap();

    for greeting in ["", "SSH-2.0-stalls\r\n"] {
        let serve = async {
            let mut socket = listener.accept().await.unwrap().0;
            socket.write_all(greeting.as_bytes()).await.unwrap();
            // Ends only when the client has let go of the socket.
            let _ = socket.read_to_end(&mut Vec::new()).await;
        };
        let (fault, ()) = tokio::join!(fault(Duration::from_millis(500)), serve);
        assert_eq!(fault.code, FaultCode::ConnectTimeout);
        assert_eq!(fault.message, "timed out after 500ms waiting for the SSH handshake");
    }

    let (garbage, _socket) = tokio::join!(fault(WAIT_LIMIT), async {
        let mut socket = listener.accept().await.unwrap().0;
        socket.write_all(&[b'x'; 20_000]).await.unwrap();
        socket
    });
    assert_eq!(garbage.message, "what answers on the port is not an SSH server");

    let mut attempts = 0;
    let hung_up = tokio::select! {
        fault = fault(WAIT_LIMIT) => fault,
        () = async { while listener.accept().await.is_ok() { attempts += 1 } } => unreachable!(),
    };
    assert_eq!(hung_up.message, "the host closed the connection before the SSH handshake ended");
    assert_eq!(attempts, 7);

    drop(listener);
    let refused = fault(WAIT_LIMIT).await;
    assert_eq!(refused.code, FaultCode::ConnectFailed);
    assert!(refused.message.contains("Connection refused"), "{refused}");
}
