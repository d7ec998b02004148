//! Cases that are written out, each with the verdict that it must get.

use codex_fleet::protocol::FaultCode::*;
use testbed::{keygen, scratch};

use super::*;

const IN: Option<FaultCode> = None;

/// Each release as the client, with the other as the server.
const PAIRS: [(OpenSsh, OpenSsh); 2] =
    [(OpenSsh::System, OpenSsh::Ten), (OpenSsh::Ten, OpenSsh::System)];

impl SshComparison {
    /// Each case is ssh_config lines, a known_hosts file, and why `host1` is refused if it is.
    async fn check(&self, cases: &[(&str, &str, Option<FaultCode>)]) {
        let mut disagreements = Vec::new();
        for (lines, known_hosts, expected) in cases {
            let verdicts = self.judge(lines, known_hosts).await;
            let needs_ssh = verdicts.without_ssh.is_some()
                && (lines.contains("Match") || verdicts.report.contains("the system's ssh"));
            if verdicts.ours != *expected
                || (verdicts.without_ssh != *expected && !needs_ssh)
                || verdicts.ssh_got_in != expected.is_none()
                || verdicts.cost_more
            {
                disagreements.push(verdicts.report);
            }
        }
        assert!(disagreements.is_empty(), "{}", disagreements.join("\n\n"));
    }
}

#[tokio::test]
async fn known_hosts_files() {
    for (client, server) in PAIRS {
        let sshd = Sshd::builder()
            .release(server)
            .host_key_type("ed25519")
            .host_key_type("ecdsa")
            .host_key_type("rsa")
            .start();
        let hashed = file(&sshd, read(&sshd.known_hosts));
        ssh_keygen(&["-H", "-f"], &hashed);
        let spaced = sshd.folder().join("with space");
        std::fs::copy(&sshd.known_hosts, spaced).unwrap();
        let words = [
            ("hashed", read(hashed)),
            ("ecdsa", public(&sshd.host_keys[1])),
            ("rsa", public(&sshd.host_keys[2])),
            ("rsa base64", public(&sshd.host_keys[2]).replace("ssh-rsa ", "")),
            ("split key", public(&sshd.host_keys[0]).replace("AAAAC3", "AAAA\x0bC3")),
            ("split other", public(&sshd.client_key).replace("AAAAC3", "AAAA\x0bC3")),
        ];
        #[rustfmt::skip]
        SshComparison::new(sshd, client, &words).check(&[
            ("", "<host> <key>\n", IN),
            ("", "", Some(HostKeyUnknown)),
            ("", "<host> <other>", Some(HostKeyChanged)),
            ("", "<host> <other>\n<host> <key>", IN),
            ("", "# <host> <key>", Some(HostKeyUnknown)),
            ("", "junk\n<host> ssh-ed25519 AAAA\n@odd <host> <other>\n \t<host>\t<key>  a comment\r\n", IN),
            ("", "\u{feff}# ours\r\n\r\n<host> <key>\r\n", IN),
            ("", "\u{feff}<host> <key>", Some(HostKeyUnknown)),
            ("", "\u{feff}elsewhere,<host> <key>", IN),
            ("", "\u{feff}<host> <other>\n<host> <key>", IN),
            ("", "# ours\r<host> <key>\r", Some(HostKeyUnknown)),
            ("", "\x0c<host> <key>\n\0,<host> <key>", Some(HostKeyUnknown)),
            ("", "<host> <key>\n@revoked * <key>\r\r\n", Some(HostKeyRevoked)),
            ("", &format!("{},<host> <key>", "x".repeat(1022)), IN),
            ("", &format!("{},<host> <key>", "x".repeat(1023)), Some(HostKeyUnknown)),
            ("", "<hashed>", IN),
            ("", "a,<host>,b <key>", IN),
            ("", "[127.*.?]:* <key>", IN),
            ("", "*,!<host>,!<address> <key>", Some(HostKeyUnknown)),
            ("", "!elsewhere <key>", Some(HostKeyUnknown)),
            ("", "<host> <key>\n@revoked * <key>", Some(HostKeyRevoked)),
            ("", "<host> <key>\n@revoked elsewhere <key>\n@revoked * <other>", IN),
            ("", "@cert-authority * <key>", Some(HostKeyUnknown)),
            ("", "<address> <key>", IN),
            ("", "<address> <other>", Some(HostKeyUnknown)),
            ("", "<address> <key>\n<host> <other>", Some(HostKeyChanged)),
            ("", "[<address>]:1 <key>", Some(HostKeyUnknown)),
            ("", "host1,[host1]:<port> <key>", Some(HostKeyUnknown)),
            ("", "<host> <ecdsa>", IN),
            ("", "<host> <rsa>", IN),
            ("", "<host> rsa-sha2-256 <rsa base64>", IN),
            ("", "<host> ssh-ed25519 <rsa base64>", Some(HostKeyUnknown)),
            ("HostKeyAlgorithms rsa-sha2-512", "<host> <rsa>\n@revoked * rsa-sha2-512 <rsa base64>", Some(HostKeyRevoked)),
            ("HostKeyAlgorithms ssh-ed25519\nStrictHostKeyChecking accept-new", "<host> rsa-sha2-512 <rsa base64>", Some(HostKeyChanged)),
            ("", "<host> <split key>", IN),
            ("", "<host> <other>\n<host> <split key>", IN),
            ("", "<host> <other>\n@revoked * <other>\n<host> <ecdsa>", IN),
            ("", "<host> <key>\n@revoked * <split key>", Some(HostKeyRevoked)),
            ("StrictHostKeyChecking accept-new", "<host> <split other>", Some(HostKeyChanged)),
            ("StrictHostKeyChecking accept-new", "<host> ssh-ed25519 AAAA", IN),
            ("HostKeyAlgorithms rsa-sha2-256", "<host> <rsa>", IN),
            ("HostKeyAlgorithms ssh-rsa", "<host> <rsa>", Some(ConnectFailed)),
            ("HostKeyAlgorithms -ssh-ed25519*", "<host> <key>", Some(HostKeyChanged)),
            ("HostKeyAlgorithms ecdsa-*,ssh-ed25519", "<host> <key>", Some(HostKeyChanged)),
            ("HostKeyAlgorithms ^rsa-sha2-512", "<host> <key>", Some(HostKeyChanged)),
            ("HostKeyAlgorithms +ssh-rsa", "<host> <ecdsa>", IN),
            ("Host other\nHostKeyAlgorithms ssh-ed25519", "<host> <ecdsa>", IN),
            ("RequiredRSASize 4096", "<host> <rsa>", Some(ConnectFailed)),
            ("HostKeyAlias Pet", "PET <key>", IN),
            ("HostKeyAlias pet", "<host> <key>", Some(HostKeyUnknown)),
            ("HostName LocalHost", "[localhost]:<port> <key>", IN),
            ("UserKnownHostsFile /nonexistent \"<folder>/with space\" <known>", "", IN),
            ("UserKnownHostsFile <folder>/known_hosts <known>", "@revoked * <key>", IN),
            ("UserKnownHostsFile <folder>/known_hosts <known>\nHostKeyAlgorithms ssh-ed25519", "@revoked * <key>", Some(HostKeyRevoked)),
            ("UserKnownHostsFile none\nGlobalKnownHostsFile <known>", "<host> <key>", IN),
            ("UserKnownHostsFile /dev/null\nStrictHostKeyChecking no", "", IN),
            ("UserKnownHostsFile none\nStrictHostKeyChecking accept-new", "", Some(HostKeyUnknown)),
            ("StrictHostKeyChecking accept-new", "<host> <other>", Some(HostKeyChanged)),
            ("NoHostAuthenticationForLocalhost yes", "", IN),
        ]).await;
    }
}

#[tokio::test]
async fn host_certificates() {
    for (client, server) in PAIRS {
        let folder = scratch();
        let authority = keygen(folder.path().join("authority"), "ed25519");
        let trusted = "@cert-authority * <authority>";
        let alias = "HostKeyAlias box.example";
        let good = [
            (alias, trusted, IN),
            (alias, "@cert-authority *.example <authority>\nbox.example <other>", IN),
            (alias, "@cert-authority *.elsewhere <authority>", Some(HostKeyUnknown)),
            (alias, "@cert-authority\t* <authority>", Some(HostKeyUnknown)),
            (alias, "@cert-authority * <other>", Some(HostKeyUnknown)),
            (alias, "\u{feff}@cert-authority * <authority>", Some(HostKeyUnknown)),
            (alias, "* <authority>", Some(HostKeyChanged)),
            (alias, "box.example <key>", IN),
            ("HostKeyAlias box.example\nHostKeyAlgorithms ^rsa-sha2-512", trusted, IN),
            (
                "HostKeyAlias box.example\nHostKeyAlgorithms ^ssh-ed25519",
                trusted,
                Some(HostKeyUnknown),
            ),
            (alias, "@cert-authority * <authority>\n@revoked * <key>", Some(HostKeyRevoked)),
            (alias, "box.example <key>\n@revoked * <authority>", Some(HostKeyRevoked)),
            ("HostKeyAlias other.example", trusted, Some(HostKeyUnknown)),
            ("HostKeyAlias other.example", "@cert-authority * <authority>\n* <key>", IN),
            ("HostName localhost", "@cert-authority localhost <authority>", IN),
            (
                "HostName localhost\nCASignatureAlgorithms rsa-sha2-512",
                trusted,
                Some(HostKeyUnknown),
            ),
            ("HostName localhost\nHostKeyAlgorithms ssh-ed25519-cert-v01@openssh.com", trusted, IN),
        ];
        let accepted = [(alias, trusted, IN)];
        let refused = [(alias, trusted, Some(HostKeyUnknown))];
        let servers = [
            ("ed25519", "-h -n box.example,localhost", &good[..]),
            ("rsa", "-h -n box.example", &accepted),
            ("ed25519", "-h -n box.example -V 20200101:20200102", &refused),
            ("ed25519", "-h -n box.example -V +52w:+53w", &refused),
            ("ed25519", "-h -n box.example -O critical:unheard-of=1", &refused),
        ];
        for (index, (key_type, options, cases)) in servers.into_iter().enumerate() {
            let key = keygen(folder.path().join(format!("key{index}")), key_type);
            let certificate =
                format!("HostCertificate {}", certify(&key, &authority, options).display());
            let sshd = Sshd::builder().release(server).host_key(key).config(certificate).start();
            SshComparison::new(sshd, client, &[("authority", public(&authority))])
                .check(cases)
                .await;
        }
    }
}

/// OpenSSH 10.3 reversed the verdict on both certificates, so we must follow the installed `ssh`.
#[tokio::test]
async fn certificates_for_any_host() {
    for (client, server) in PAIRS {
        let folder = scratch();
        let authority = keygen(folder.path().join("authority"), "ed25519");
        for (index, options) in ["-h", "-h -n 127.*"].into_iter().enumerate() {
            let key = keygen(folder.path().join(format!("key{index}")), "ed25519");
            let certificate =
                format!("HostCertificate {}", certify(&key, &authority, options).display());
            let sshd = Sshd::builder().release(server).host_key(key).config(certificate).start();
            let comparison = SshComparison::new(sshd, client, &[("authority", public(&authority))]);
            let verdicts = comparison.judge("", "@cert-authority * <authority>").await;
            assert_eq!(verdicts.ours.is_none(), verdicts.ssh_got_in, "{}", verdicts.report);
        }
    }
}

#[tokio::test]
async fn user_keys_and_certificates() {
    for (client, server) in PAIRS {
        let folder = scratch();
        let key = |name: &str, key_type| keygen(folder.path().join(name), key_type);
        let authority = key("authority", "ed25519");
        let sshd = Sshd::builder()
            .release(server)
            .config(format!("TrustedUserCAKeys {}.pub", authority.display()))
            .start();
        let rsa = key("rsa", "rsa");
        let ecdsa = key("ecdsa", "ecdsa");
        let exposed = key("exposed", "ed25519");
        let listed = [&rsa, &ecdsa, &exposed, &sshd.client_key].map(|key| public(key)).join("\n");
        std::fs::write(&sshd.authorized_keys, listed).unwrap();
        std::fs::set_permissions(&exposed, std::os::unix::fs::PermissionsExt::from_mode(0o644))
            .unwrap();
        for (from, to, format) in
            [(&rsa, "rsa.pem", "PEM"), (&ecdsa, "ecdsa.pem", "PEM"), (&rsa, "rsa.p8", "PKCS8")]
        {
            std::fs::copy(from, folder.path().join(to)).unwrap();
            ssh_keygen(&["-p", "-N", "", "-m", format, "-f"], &folder.path().join(to));
        }
        std::fs::copy(&ecdsa, folder.path().join(format!("host1-{}", sshd.port))).unwrap();
        let me = format!("-n {}", sshd.user);
        certify(&key("signed", "ed25519"), &authority, &me);
        certify(&key("signed-rsa", "rsa"), &authority, &me);
        certify(&key("for-another", "ed25519"), &authority, "-n another");
        std::fs::rename(
            certify(&key("apart", "ecdsa"), &authority, &me),
            folder.path().join("apart.crt"),
        )
        .unwrap();

        let known = "<host> <key>";
        #[rustfmt::skip]
        SshComparison::new(sshd, client, &[("keys", folder.path().display().to_string())]).check(&[
            ("IdentityFile <keys>/rsa", known, IN),
            ("IdentityFile <keys>/rsa.pem", known, IN),
            ("IdentityFile <keys>/rsa.p8", known, IN),
            ("IdentityFile <keys>/ecdsa.pem", known, IN),
            ("IdentityFile <keys>/%n-%p", known, IN),
            ("IdentityFile <keys>/missing\nIdentityFile <keys>/apart\nIdentityFile <keys>/ecdsa", known, IN),
            ("IdentityFile <keys>/exposed", known, Some(AuthFailed)),
            ("IdentityFile <keys>/rsa.pub", known, Some(AuthFailed)),
            ("IdentityFile <keys>/rsa\nPubkeyAcceptedAlgorithms rsa-sha2-256", known, IN),
            ("IdentityFile <keys>/rsa\nPubkeyAcceptedAlgorithms -rsa-*", known, Some(AuthFailed)),
            ("IdentityFile <keys>/signed", known, IN),
            ("IdentityFile <keys>/signed-rsa", known, IN),
            ("IdentityFile <keys>/for-another", known, Some(AuthFailed)),
            ("IdentityFile <keys>/apart", known, Some(AuthFailed)),
            ("IdentityFile <keys>/apart\nCertificateFile <keys>/apart.crt", known, IN),
            ("PubkeyAuthentication no", known, Some(AuthFailed)),
            ("PreferredAuthentications password", known, Some(AuthFailed)),
            ("User no-such-user", known, Some(AuthFailed)),
        ]).await;
    }
}

#[tokio::test]
async fn configurations() {
    for (client, server) in PAIRS {
        let settings = "ListenAddress ::1\nCiphers -aes192-ctr";
        let sshd = Sshd::builder().release(server).hosts(3).config(settings).start();
        std::fs::write(sshd.folder().join("part.conf"), "Host host1\r\n  HostKeyAlias included")
            .unwrap();
        let any = "* <key>";
        let words = [("jump", format!("/usr/bin/ssh -F {}", sshd.ssh_config.display()))];
        #[rustfmt::skip]
        SshComparison::new(sshd, client, &words).check(&[
            ("Include <folder>/*.conf", "included <key>", IN),
            ("Host other\nInclude <folder>/*.conf", "included <key>", Some(HostKeyUnknown)),
            ("Host host? !host1\nUser no-such-user", any, IN),
            ("Host HOST1\nUser no-such-user", any, IN),
            ("hostkeyalias = \"pet\" # a comment\r", "pet <key>", IN),
            ("Match originalhost host1 exec true\nHostKeyAlias pet", "pet <key>", IN),
            ("Match originalhost host2\nHostKeyAlias pet", "pet <key>", Some(HostKeyUnknown)),
            ("# ours\rStrictHostKeyChecking no", "", Some(HostKeyUnknown)),
            ("ProxyJmup host2", any, Some(SshConfig)),
            ("Port many", any, Some(SshConfig)),
            ("HostName ::1", "[::1]:<port> <key>", IN),
            ("HostName ::1\nAddressFamily inet", any, Some(ConnectFailed)),
            ("BindAddress 127.0.0.9", any, IN),
            ("KexAlgorithms sntrup761x25519-sha512@openssh.com", any, IN),
            ("KexAlgorithms ecdh-sha2-nistp256\nCiphers aes128-ctr\nMACs hmac-sha2-512", any, IN),
            ("KexAlgorithms diffie-hellman-group14-sha1", any, Some(ConnectFailed)),
            ("Ciphers aes192-ctr", any, Some(ConnectFailed)),
            ("Ciphers aes128-gcm@openssh.com\nMACs umac-64@openssh.com\nCompression yes", any, IN),
            ("Host host1\nProxyJump host2", any, IN),
            ("Host host1\nProxyJump ssh://<user>@host2:<port>,host3", any, IN),
            ("Host host1\nProxyJump host2\nHost host2\nProxyJump [::1]:<port>", any, IN),
            ("Host host1\nProxyJump host2", "<host> <key>", Some(HostKeyUnknown)),
            ("Host host1\nProxyJump no-such-user@host2", any, Some(AuthFailed)),
            ("Host host1\nProxyJump host2\nPort 1", any, Some(ConnectFailed)),
            ("Host host1\nProxyJump none\nHost *\nProxyJump no-such-user@host2", any, IN),
            ("Host host1\nProxyCommand <jump> -W %h:%p %r@host2", any, IN),
            ("Host host1\nProxyCommand /bin/false\nProxyJump host2", any, Some(ConnectFailed)),
        ]).await;
    }
}

#[tokio::test]
async fn blocks_for_a_kind_of_session() {
    let sshd = server().hosts(2).start();
    let any = "* <key>";
    #[rustfmt::skip]
    SshComparison::new(sshd, OpenSsh::Ten, &[]).check(&[
        ("Match sessiontype exec\nStrictHostKeyChecking yes\nHost *\nStrictHostKeyChecking accept-new", "", Some(HostKeyUnknown)),
        ("Match sessiontype shell\nUser no-such-user", any, IN),
        ("Match command sh\nUser no-such-user", any, Some(AuthFailed)),
        ("Match sessiontype exec\nRevokedHostKeys <folder>/host_key0.pub", any, Some(HostKeyRevoked)),
        ("Match sessiontype exec\nProxyJump host2\nMatch sessiontype shell\nUser no-such-user", any, IN),
        ("Match sessiontype exec\nProxyJump host2\nMatch sessiontype none\nUser no-such-user", any, Some(AuthFailed)),
    ]).await;
}
