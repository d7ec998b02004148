//! Generates known_hosts and ssh_config cases from a seed. `PROPTEST_CASES` sets how many.

use data_encoding::BASE64;
use fastrand::Rng;
use hmac::{Hmac, KeyInit, Mac};
use testbed::{keygen, scratch};

use super::*;

const CASES: u64 = 40;

const MARKERS: &[&str] = &["", "", "", "", "", "@revoked ", "@revoked ", "@cert-authority "];
const HOSTS: &[&str] = &[
    "<host>",
    "<host>",
    "<host>,pet",
    "*",
    "[127.*]:*",
    "<hashed>",
    "<short salt>",
    "<address>",
    "PET",
    "*,!<host>",
    "elsewhere",
];
const KEYS: &[&str] = &["<key>", "<key>", "<ecdsa>", "<rsa>", "<rsa>", "<authority>", "<other>"];
const HEADERS: &[&str] = &[
    "Host *",
    "Host host1",
    "Host host? !host1",
    "Match all",
    "Match final all",
    "Match originalhost host1",
    "Match host <address>",
    "Match !user <user>",
    "Match exec true",
];
const HEADERS_OF_TEN: &[&str] = &[
    "Match sessiontype exec",
    "Match sessiontype shell",
    "Match !sessiontype none",
    "Match command sh",
    "Match command \"\"",
];
const SETTINGS: &[&str] = &[
    "StrictHostKeyChecking accept-new",
    "StrictHostKeyChecking accept-new",
    "StrictHostKeyChecking accept-new",
    "StrictHostKeyChecking yes",
    "HostKeyAlias pet",
    "HashKnownHosts yes",
    "HostKeyAlgorithms rsa-sha2-256",
    "HostKeyAlgorithms ^ecdsa-sha2-nistp256",
    "HostKeyAlgorithms -*cert*",
    "User no-such-user",
    "KnownHostsCommand /bin/echo %H <key>",
    "RevokedHostKeys <folder>/host_key1.pub",
    "VerifyHostKeyDNS ask",
    "Ciphers aes128-ctr\nMACs umac-128@openssh.com",
    "ControlMaster no\nControlPath /nonexistent/%C",
    "LogLevel QUIET",
];

fn pick<'a>(rng: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[rng.usize(..choices.len())]
}

/// Writes the key correctly in most cases, and sometimes in a form that only some readers accept.
fn spell(rng: &mut Rng, key: &str) -> String {
    let (name, base64) = key.split_once(' ').unwrap();
    let blob = BASE64.decode(base64.as_bytes()).unwrap();
    let signature_name = if name == "ssh-rsa" { "rsa-sha2-512" } else { name };
    match rng.u8(..16) {
        0..3 => format!("{signature_name} {base64}"),
        3 => {
            let length = (signature_name.len() as u32).to_be_bytes();
            let renamed = [&length, signature_name.as_bytes(), &blob[4 + name.len()..]].concat();
            format!("{name} {}", BASE64.encode(&renamed))
        }
        4 => {
            format!("{} {base64}", pick(rng, &["ssh-rsa", "ssh-dss", "ecdsa-sha2-nistp384", "RSA"]))
        }
        5 => format!("{name} {}", BASE64.encode(&[&blob[..], &[0]].concat())),
        6 => format!("{name} {}{}{}", &base64[..8], pick(rng, &["\x0b", "\r", "*"]), &base64[8..]),
        7 => format!("{name}\t{base64}{}", pick(rng, &["\r", "\rnote", "\x0c", " a note"])),
        _ => key.to_owned(),
    }
}

fn hashed(name: &str, salt: &[u8]) -> String {
    let digest = Hmac::<sha1::Sha1>::new_from_slice(salt).unwrap().chain_update(name).finalize();
    format!("|1|{}|{}", BASE64.encode(salt), BASE64.encode(&digest.into_bytes()))
}

impl SshComparison {
    fn draw_known_hosts(&self, rng: &mut Rng) -> String {
        let mut text = String::new();
        for _ in 0..rng.usize(1..5) {
            let marker = pick(rng, MARKERS);
            let hosts = pick(rng, HOSTS);
            let key = if marker.contains("cert") { "<authority>" } else { pick(rng, KEYS) };
            text += &format!("{marker}{hosts} {}\n", spell(rng, &self.fill(key)));
        }
        text
    }

    fn draw_config(&self, rng: &mut Rng) -> String {
        let more_headers = if self.client == OpenSsh::Ten { HEADERS_OF_TEN } else { &[] };
        let headers = [HEADERS, more_headers].concat();
        let block = |_| format!("{}\n{}\n", pick(rng, &headers), pick(rng, SETTINGS));
        (0..3).map(block).collect()
    }
}

async fn compare(client: OpenSsh, server: OpenSsh, seed: u64) {
    let folder = scratch();
    let authority = keygen(folder.path().join("authority"), "ed25519");
    let certified = keygen(folder.path().join("certified"), "ed25519");
    let certificate = certify(&certified, &authority, "-h -n 127.0.0.1,pet");
    let sshd = Sshd::builder().release(server).host_key(certified);
    let sshd = sshd.host_key_type("ecdsa").host_key_type("rsa");
    let sshd = sshd.config(format!("HostCertificate {}", certificate.display())).start();
    let host = format!("[{}]:{}", sshd.hosts[0].address, sshd.port);
    let words = [
        ("ecdsa", public(&sshd.host_keys[1])),
        ("rsa", public(&sshd.host_keys[2])),
        ("authority", public(&authority)),
        ("hashed", hashed(&host, &[7; 20])),
        ("short salt", hashed(&host, &[7; 16])),
    ];
    let comparison = SshComparison::new(sshd, client, &words);

    let cases = std::env::var("PROPTEST_CASES").map_or(CASES, |cases| cases.parse().unwrap());
    let mut disagreements = Vec::new();
    let mut admitted = 0;
    for case in 0..cases {
        let rng = &mut Rng::with_seed(seed << 32 | case);
        let known_hosts = comparison.draw_known_hosts(rng);
        let verdicts = comparison.judge(&comparison.draw_config(rng), &known_hosts).await;
        let is_more_trusting =
            !verdicts.ssh_got_in && (verdicts.ours.is_none() || verdicts.without_ssh.is_none());
        // As docs/ssh.md says, a line without a port revokes the key at every port, and does not
        // excuse a changed key at one port.
        let is_for_address = |line: &&str| line.contains("<address>") || line.contains("*,!");
        let may_be_stricter = known_hosts.lines().filter(is_for_address).any(|line| {
            let is_revocation = line.starts_with("@revoked");
            let code =
                if is_revocation { FaultCode::HostKeyRevoked } else { FaultCode::HostKeyChanged };
            verdicts.ours == Some(code)
        });
        let is_stricter = verdicts.ssh_got_in && verdicts.ours.is_some() && !may_be_stricter;
        if is_more_trusting || is_stricter || (verdicts.cost_more && !may_be_stricter) {
            disagreements.push(format!("case {case}:\n{}", verdicts.report));
        }
        admitted += u64::from(verdicts.ssh_got_in);
    }
    assert!(disagreements.is_empty(), "{}", disagreements.join("\n\n"));
    assert!((cases / 8..=cases - cases / 8).contains(&admitted), "{admitted} of {cases} got in");
}

#[tokio::test]
async fn the_systems_ssh_and_sshd() {
    compare(OpenSsh::System, OpenSsh::System, 1).await;
}

#[tokio::test]
async fn the_systems_ssh_and_sshd_10() {
    compare(OpenSsh::System, OpenSsh::Ten, 2).await;
}

#[tokio::test]
async fn ssh_10_and_the_systems_sshd() {
    compare(OpenSsh::Ten, OpenSsh::System, 3).await;
}

#[tokio::test]
async fn ssh_10_and_sshd_10() {
    compare(OpenSsh::Ten, OpenSsh::Ten, 4).await;
}
