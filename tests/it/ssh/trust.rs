//! Tests the recording of new keys, and files that change or have unusual encodings.

use codex_fleet::protocol::FaultCode;

use super::*;

#[tokio::test]
async fn scanned_keys_are_written_as_ssh_reads_them() {
    let sshd = server().hosts(2).start();
    let unfinished = format!("elsewhere {}", public(&sshd.client_key));
    let fingerprint = ssh_keygen(&["-l", "-f"], &sshd.host_keys[0]);
    for hash in ["yes", "no"] {
        std::fs::write(&sshd.known_hosts, &unfinished).unwrap();
        let config = config(&sshd, &format!("HashKnownHosts {hash}\nHost host1\nProxyJump host2"));
        let client = client();
        let target = target("host1", &config);
        for jump_host in [Some("host2"), None] {
            assert_eq!(
                client.connect(&target, WAIT_LIMIT).await.err().unwrap().code,
                FaultCode::HostKeyUnknown
            );
            let key = client.scan(&target, WAIT_LIMIT).await.unwrap().unwrap();
            assert_eq!(key.jump_host.as_deref(), jump_host);
            assert!(fingerprint.contains(&key.fingerprint()));
            client.trust(&key).unwrap();
            client.trust(&key).unwrap();
        }
        assert!(client.scan(&target, WAIT_LIMIT).await.unwrap().is_none());
        client.connect(&target, WAIT_LIMIT).await.unwrap();

        let known = read(&sshd.known_hosts);
        assert_eq!((known.lines().next(), known.lines().count()), (Some(&*unfinished), 3));
        assert_eq!(known.contains("[127."), hash == "no");
        for host in ["host1", "host2"] {
            assert!(sshd.ssh(host).arg("true").status().unwrap().success());
        }
    }
}

#[tokio::test]
async fn accept_new_records_a_key_once_and_no_setting_accepts_a_changed_one() {
    let sshd = server().start();
    for setting in ["accept-new", "no"] {
        let known = sshd.folder().join(setting).join("known_hosts");
        let lines = format!(
            "StrictHostKeyChecking {setting}\nHashKnownHosts no\nUserKnownHostsFile {known:?}"
        );
        let client = client();
        let target = target("host1", &config(&sshd, &lines));
        let scanned = client.scan(&target, WAIT_LIMIT).await.unwrap().unwrap();
        assert!(!known.exists());
        futures::future::try_join_all((0..4).map(|_| client.connect(&target, WAIT_LIMIT)))
            .await
            .unwrap();
        assert_eq!(read(&known), format!("{} {}\n", scanned.name, public(&sshd.host_keys[0])));

        let changed = format!("{} {}\n", scanned.name, public(&sshd.client_key));
        std::fs::write(&known, &changed).unwrap();
        let fault = client.connect(&target, WAIT_LIMIT).await.err().unwrap();
        assert_eq!(fault.code, FaultCode::HostKeyChanged);
        assert_eq!(client.scan(&target, WAIT_LIMIT).await.unwrap_err(), fault);
        assert_eq!(client.trust(&scanned).unwrap_err(), fault);
        assert_eq!(read(&known), changed);

        let hint = fault.hint.unwrap();
        let cure =
            Command::new("sh").args(["-c", hint.to_string().split('`').nth(1).unwrap()]).output();
        assert!(cure.unwrap().status.success(), "{hint}");
        client.connect(&target, WAIT_LIMIT).await.unwrap();
    }
}

#[tokio::test]
async fn a_long_lived_client_sees_changed_files() {
    let sshd = server().hosts(2).start();
    let config = config(&sshd, "Host host1\nProxyJump host2");
    let client = client();
    let target = target("host1", &config);
    client.connect(&target, WAIT_LIMIT).await.unwrap();

    // The jump host's connection is still open.
    let revoked =
        format!("@revoked [{}]:* {}\n", sshd.hosts[1].address, public(&sshd.host_keys[0]));
    std::fs::write(&sshd.known_hosts, read(&sshd.known_hosts) + &revoked).unwrap();
    assert_eq!(
        client.connect(&target, WAIT_LIMIT).await.err().unwrap().code,
        FaultCode::HostKeyRevoked
    );

    std::fs::copy(&sshd.ssh_config, config).unwrap();
    client.connect(&target, WAIT_LIMIT).await.unwrap();
}

#[tokio::test]
async fn files_work_however_they_were_saved() {
    let saved: [fn(&str) -> Vec<u8>; 5] = [
        |text| format!("\u{feff}{text}").into(),
        |text| text.replace('\n', "\r\n").into(),
        |text| text.replace('\n', " \t\n").into(),
        |text| text.trim_end().into(),
        |text| [b"# caf\xe9\n", text.as_bytes()].concat(),
    ];
    let sshd = server().start();
    let files =
        [&sshd.ssh_config, &sshd.known_hosts, &sshd.client_key].map(|path| (path, read(path)));
    for save in saved {
        for (path, text) in &files {
            // A byte-order mark hides the first line of known_hosts from `ssh`.
            let comment = if **path == sshd.known_hosts { "# hosts\n" } else { "" };
            std::fs::write(path, save(&format!("{comment}{text}"))).unwrap();
        }
        let including = file(&sshd, save(&format!("Include {:?}\n", sshd.ssh_config)));
        for client in [client(), client_without_ssh()] {
            client.connect(&target("host1", &including), WAIT_LIMIT).await.unwrap();
        }
    }
}

#[tokio::test]
async fn a_line_after_a_byte_order_mark_can_refuse_a_key_but_not_trust_one() {
    let sshd = server().host_key_type("ed25519").host_key_type("ecdsa").start();
    let listed = read(&sshd.known_hosts);
    let revoked = format!("@revoked * {}\n{listed}", public(&sshd.host_keys[0]));
    let changed = format!("* {}\n", public(&sshd.client_key));
    let by_ssh = "RevokedHostKeys /dev/null";
    for (known_hosts, option, code) in [
        (&revoked, "HostKeyAlgorithms ssh-ed25519", FaultCode::HostKeyRevoked),
        (&changed, "", FaultCode::HostKeyChanged),
        (&revoked, by_ssh, FaultCode::SshConfig),
        (&changed, by_ssh, FaultCode::SshConfig),
    ] {
        std::fs::write(&sshd.known_hosts, format!("\u{feff}{known_hosts}")).unwrap();
        let lines = format!("StrictHostKeyChecking accept-new\n{option}");
        assert_eq!(connect(&sshd, &lines).await.err().unwrap().code, code, "{known_hosts}");
    }

    let same_key = format!("\u{feff}{}", listed.lines().last().unwrap());
    std::fs::write(&sshd.known_hosts, same_key).unwrap();
    assert_eq!(connect(&sshd, "").await.err().unwrap().code, FaultCode::HostKeyUnknown);
    let client = client();
    let new_key = client.scan(&target("host1", &sshd.ssh_config), WAIT_LIMIT).await;
    client.trust(&new_key.unwrap().unwrap()).unwrap();
    connect(&sshd, "").await.unwrap();
    assert!(sshd.ssh("host1").arg("true").status().unwrap().success());
}

#[tokio::test]
async fn a_line_that_ssh_cannot_see_is_kept_and_added_again() {
    let sshd = server().start();
    let line = read(&sshd.known_hosts).replace('\n', "\r");
    let client = client();
    let target = target("host1", &sshd.ssh_config);
    let saved = [b"# caf\xe9\r", line.as_bytes()].concat();
    std::fs::write(&sshd.known_hosts, &saved).unwrap();
    client.trust(&client.scan(&target, WAIT_LIMIT).await.unwrap().unwrap()).unwrap();
    assert!(std::fs::read(&sshd.known_hosts).unwrap().starts_with(&saved));
    assert!(sshd.ssh("host1").arg("true").status().unwrap().success());
}
