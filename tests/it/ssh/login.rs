//! Tests logins with agents, passphrases and passwords.

use std::sync::Arc;
use std::time::Duration;

use codex_fleet::protocol::FaultCode;
use russh::server::{Auth, Response};
use testbed::keygen;
use tokio::net::{UnixListener, UnixStream};

use super::*;

/// Logs in to every host at once, and gives the codes of the failures.
async fn failures(client: &SshClient, sshd: &Sshd, lines: &str, limit: Duration) -> Vec<FaultCode> {
    let config = config(sshd, lines);
    let login =
        async |host: &testbed::TestHost| client.connect(&target(&host.name, &config), limit).await;
    let logins = join_all(sshd.hosts.iter().map(login)).await;
    logins.into_iter().filter_map(|login| Some(login.err()?.code)).collect()
}

#[tokio::test]
async fn an_agent_with_more_keys_than_the_host_will_try() {
    let sshd = system_server().hosts(2).config("MaxAuthTries 3").start();
    let keys: Vec<_> = (0..8)
        .map(|number| keygen(sshd.folder().join(format!("key{number}")), "ed25519"))
        .collect();
    std::fs::write(&sshd.authorized_keys, public(&keys[7])).unwrap();
    let agent = TestAgent::holding(&keys).await;
    let mut settings = settings();
    settings.env.insert("SSH_AUTH_SOCK".into(), agent.socket.display().to_string());
    let client = SshClient::new(settings);
    let login = async |host, lines: &str| {
        let config = config(&sshd, &format!("IdentityAgent SSH_AUTH_SOCK\n{lines}"));
        client.connect(&target(host, &config), WAIT_LIMIT).await.err().map(|fault| fault.code)
    };

    assert_eq!(login("host1", "IdentitiesOnly yes").await, Some(FaultCode::AuthFailed));
    assert_eq!(login("host1", &format!("IdentityFile {}.pub", keys[7].display())).await, None);
    assert_eq!(login("host1", "IdentitiesOnly no").await, None);
    // The next host is offered that key first.
    assert_eq!(login("host2", "IdentitiesOnly no").await, None);
    testbed::eventually("sshd has logged the logins", || logins(&sshd) == 3);
    assert_eq!(sshd.log().matches("maximum authentication attempts exceeded").count(), 2);

    std::fs::write(&sshd.authorized_keys, "").unwrap();
    assert_eq!(login("host1", "IdentitiesOnly no").await, Some(FaultCode::AuthFailed));
}

#[tokio::test]
async fn an_agent_signs_for_rsa_keys_and_certificates() {
    let folder = testbed::scratch();
    let authority = keygen(folder.path().join("authority"), "ed25519");
    let sshd = server().config(format!("TrustedUserCAKeys {}.pub", authority.display())).start();
    std::fs::write(&sshd.authorized_keys, "").unwrap();
    let key = keygen(folder.path().join("key"), "rsa");
    let key_only = TestAgent::holding(std::slice::from_ref(&key)).await;
    let certificate = certify(&key, &authority, &format!("-n {}", sshd.user));
    let both = TestAgent::holding(std::slice::from_ref(&key)).await;
    std::fs::remove_file(key).unwrap();

    let with =
        |agent: &TestAgent, more: &str| format!("IdentityAgent {}\n{more}", agent.socket.display());
    connect(&sshd, &with(&both, "IdentitiesOnly no")).await.unwrap();
    connect(&sshd, &with(&key_only, &format!("CertificateFile {}", certificate.display())))
        .await
        .unwrap();
    assert!(connect(&sshd, &with(&key_only, "IdentitiesOnly no")).await.is_err());
}

#[tokio::test]
async fn a_slow_agent_is_waited_for_and_a_dead_one_is_skipped() {
    let sshd = server().start();
    let agent = TestAgent::holding(std::slice::from_ref(&sshd.client_key)).await;
    let slow = agent.socket.with_file_name("slow");
    connect(&sshd, &format!("IdentityAgent {}", slow.display())).await.unwrap();

    std::fs::remove_file(&sshd.client_key).unwrap();
    let listener = UnixListener::bind(&slow).unwrap();
    let limit = Duration::from_secs(5);
    tokio::spawn(async move {
        let mut client = listener.accept().await.unwrap().0;
        let mut agent = UnixStream::connect(&agent.socket).await.unwrap();
        while let Ok(length) = client.read_u32().await {
            let mut request = vec![0; length as usize];
            client.read_exact(&mut request).await.unwrap();
            const SIGN_REQUEST: u8 = 13;
            if request[0] == SIGN_REQUEST {
                tokio::time::sleep(limit).await;
            }
            agent.write_all(&[&length.to_be_bytes()[..], &request].concat()).await.unwrap();
            let length = agent.read_u32().await.unwrap();
            client.write_u32(length).await.unwrap();
            tokio::io::copy(&mut (&mut agent).take(length.into()), &mut client).await.unwrap();
        }
    });
    assert_eq!(
        failures(&client(), &sshd, &format!("IdentityAgent {}", slow.display()), limit).await,
        []
    );
}

#[tokio::test]
async fn the_agent_and_variables_reach_the_host_only_when_configured() {
    // OpenSSH 10 would put the forwarded agent's socket in the account's own ~/.ssh.
    let sshd = system_server().config("AcceptEnv TEAM HOME_*").start();
    let agent = TestAgent::holding(std::slice::from_ref(&sshd.client_key)).await;
    let mut settings = settings();
    settings.env.extend([("HOME_TOWN".into(), "Oslo".into()), ("TEAM".into(), "unsent".into())]);
    let seen = async |more: String| {
        let config = config(&sshd, &format!("IdentityAgent {}\n{more}", agent.socket.display()));
        let connection =
            SshClient::new(settings.clone()).connect(&target("host1", &config), WAIT_LIMIT).await;
        run(&connection.unwrap(), r#"ssh-add -L; echo "$TEAM/$HOME_TOWN""#).await
    };
    for client_choice in ["", "RevokedHostKeys /dev/null\n"] {
        assert_eq!(seen(client_choice.to_owned()).await, "/");
        let lines = format!("{client_choice}ForwardAgent yes\nSendEnv HOME_*\nSetEnv TEAM=\"m l\"");
        assert_eq!(seen(lines).await, format!("{} testbed\nm l/Oslo", public(&sshd.client_key)));
    }
}

#[tokio::test]
async fn a_passphrase_is_asked_once_for_all_hosts_and_only_if_needed() {
    let sshd = system_server().hosts(6).start();
    let unwanted = keygen(sshd.folder().join("unwanted"), "ed25519");
    for key in [&sshd.client_key, &unwanted] {
        ssh_keygen(&["-p", "-a", "1", "-N", "right", "-f"], key);
    }
    let lines = format!("IdentityFile {}", unwanted.display());
    let question = format!("Passphrase for {}: ", sshd.client_key.display());

    // The time that the user takes does not count toward the connect timeout.
    let (user, patient) = ScriptedUser::answering(&["wrong", "right"], Duration::from_millis(2500));
    assert_eq!(failures(&patient, &sshd, &lines, Duration::from_secs(5)).await, []);
    assert_eq!(user.asked(), [&*question; 2]);

    let (user, declined) = ScriptedUser::answering(&[], Duration::ZERO);
    assert_eq!(
        failures(&declined, &sshd, "BatchMode yes", WAIT_LIMIT).await,
        [FaultCode::AuthFailed; 6]
    );
    assert!(user.asked().is_empty());
    assert_eq!(failures(&declined, &sshd, "", WAIT_LIMIT).await, [FaultCode::AuthFailed; 6]);
    assert_eq!(user.asked(), [question]);

    let no_terminal = connect(&sshd, "").await.err().unwrap();
    assert!(no_terminal.message.ends_with("client_key needs its passphrase"), "{no_terminal}");
    assert!(no_terminal.hint.unwrap().to_string().contains("`ssh-add /"));
}

#[tokio::test]
async fn a_password_goes_to_other_hosts_only_once_it_has_worked() {
    for method in ["password", "keyboard-interactive"] {
        let sshd = system_server().hosts(6).password().start();
        let lines = format!("PreferredAuthentications {method}");
        let (user, client) = ScriptedUser::answering(&["slip", Sshd::PASSWORD], Duration::ZERO);
        assert_eq!(failures(&client, &sshd, &lines, WAIT_LIMIT).await, []);
        assert_eq!(user.asked().len(), 2);
        assert!(user.asked()[0].ends_with(", and for the other hosts that ask: "));
        testbed::eventually("sshd has logged the logins", || logins(&sshd) == 6);
        let log = sshd.log();
        assert_eq!(
            log.matches("Failed password").count()
                + log.matches("PAM: Authentication failure").count(),
            1,
            "{log}"
        );

        let (user, client) = ScriptedUser::answering(&[], Duration::ZERO);
        assert_eq!(failures(&client, &sshd, &lines, WAIT_LIMIT).await, [FaultCode::AuthFailed; 6]);
        assert_eq!(user.asked().len(), 1);

        let no_terminal = connect(&sshd, &lines).await.err().unwrap();
        assert!(no_terminal.message.ends_with("only on a terminal"), "{no_terminal}");
    }
}

#[tokio::test]
async fn a_host_may_want_a_key_and_then_a_password() {
    let sshd =
        system_server().password().config("AuthenticationMethods publickey,password").start();
    let (user, client) = ScriptedUser::answering(&["a", "b", "c", Sshd::PASSWORD], Duration::ZERO);
    assert_eq!(failures(&client, &sshd, "", WAIT_LIMIT).await, [FaultCode::AuthFailed]);
    assert_eq!(user.asked().len(), 3);
    // Change a setting, since an identical login would share the refusal above.
    assert_eq!(failures(&client, &sshd, "NumberOfPasswordPrompts 1", WAIT_LIMIT).await, []);
}

#[tokio::test]
async fn a_host_that_took_a_key_is_not_asked_for_its_methods_and_may_still_change_them() {
    let sshd = system_server().password().config("LogLevel DEBUG1").start();
    let (user, _) = ScriptedUser::answering(&[Sshd::PASSWORD; 2], Duration::ZERO);
    // Returns the methods of all requests since sshd started, once it has logged `count` logins.
    let log_in = async |count: usize| {
        let client = SshClient::new(SshClientSettings {
            state_folder: Some(sshd.folder().join("state")),
            prompter: Some(user.clone()),
            ..settings()
        });
        let config = config(&sshd, "PreferredAuthentications publickey,password");
        client.connect(&target("host1", &config), WAIT_LIMIT).await.unwrap();
        testbed::eventually("sshd has logged the login", || logins(&sshd) == count);
        let log = sshd.log();
        let requests = log.split("service ssh-connection method ").skip(1);
        Vec::from_iter(requests.map(|rest| rest.split_whitespace().next().unwrap())).join(" ")
    };
    assert_eq!(log_in(1).await, "none publickey");
    assert_eq!(log_in(2).await, "none publickey publickey");

    let own_config = sshd.folder().join("sshd_config.first");
    let changed = read(&own_config) + "AuthenticationMethods password,publickey\n";
    std::fs::write(own_config, changed).unwrap();
    sshd.restart();
    assert_eq!(log_in(1).await, "publickey password publickey");
    assert_eq!(log_in(2).await, "publickey password publickey none password publickey");
}

#[tokio::test]
async fn a_host_with_no_method_of_ours_is_tried_once() {
    let sshd = server().config("PubkeyAuthentication no").start();
    let relay = testbed::Relay::start(([127, 0, 0, 1], sshd.port).into());
    std::fs::write(&sshd.known_hosts, format!("* {}", public(&sshd.host_keys[0]))).unwrap();
    let lines = format!("HostName 127.0.0.1\nPort {}", relay.address.port());
    assert_eq!(connect(&sshd, &lines).await.err().unwrap().code, FaultCode::AuthFailed);
    assert_eq!(relay.connections(), 1);
}

/// Asks for one code. No PAM module that comes with sshd does, so russh's server stands in.
struct WantsCode(&'static str);

impl russh::server::Handler for WantsCode {
    type Error = russh::Error;

    async fn auth_keyboard_interactive<'a>(
        &'a mut self,
        _: &str,
        _: &str,
        response: Option<Response<'a>>,
    ) -> Result<Auth, Self::Error> {
        Ok(match response.and_then(|mut answers| answers.next()) {
            Some(code) if code == self.0 => Auth::Accept,
            Some(_) => Auth::reject(),
            None => Auth::Partial {
                name: "\x1b[2JTwo factors".into(),
                instructions: "".into(),
                prompts: vec![("\nOne-time password: ".into(), false)].into(),
            },
        })
    }
}

#[tokio::test]
async fn a_one_time_code_is_asked_for_each_login_in_the_hosts_name() {
    let sshd = server().start();
    let mut server = russh::server::Config::default();
    server.keys.push(russh::keys::load_secret_key(&sshd.host_keys[0], None).unwrap());
    server.auth_rejection_time = Duration::ZERO;
    let server = Arc::new(server);
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let lines =
        format!("HostName 127.0.0.1\nPort {}\nUser ann", listener.local_addr().unwrap().port());
    std::fs::write(&sshd.known_hosts, format!("* {}", public(&sshd.host_keys[0]))).unwrap();
    tokio::spawn(async move {
        for code in ["111", "222"] {
            let socket = listener.accept().await.unwrap().0;
            tokio::spawn(
                russh::server::run_stream(server.clone(), socket, WantsCode(code)).await.unwrap(),
            );
        }
    });
    let (user, client) = ScriptedUser::answering(&["111", "222"], Duration::ZERO);
    for _ in 0..2 {
        let lines = format!("{lines}\nPubkeyAuthentication no");
        assert_eq!(failures(&client, &sshd, &lines, WAIT_LIMIT).await, []);
    }
    assert_eq!(user.asked(), ["(ann@host1) Two factors\n(ann@host1) One-time password: "; 2]);
}
