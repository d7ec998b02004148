//! Tests the SSH client against real sshd, and beside the real `ssh`.

mod actors;
mod differential;
mod fallback;
mod forwarded_agent;
mod login;
mod penalties;
mod process;
mod routes;
mod trust;
mod waiting;
mod warm;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};

use codex_fleet::protocol::Fault;
use codex_fleet::transport::ssh::{
    SshClient, SshClientSettings, SshConfigSource, SshConnection, SshTarget,
};
use codex_fleet::transport::{HostProcess, ProcessExit};
use futures::future::join_all;
use testbed::{OpenSsh, Sshd, SshdBuilder, TestFleet, WAIT_LIMIT};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use self::actors::{ScriptedUser, TestAgent};

/// OpenSSH 10, with its penalties on. The test fails if it leaves `ssh` locked out.
fn server() -> SshdBuilder {
    Sshd::builder().release(OpenSsh::Ten)
}

/// For a test that needs PAM, Kerberos, over 16 hosts, or a server without penalties.
fn system_server() -> SshdBuilder {
    Sshd::builder().release(OpenSsh::System)
}

/// Settings that use none of the account's own files.
fn settings() -> SshClientSettings {
    settings_with(OpenSsh::System)
}

fn settings_with(release: OpenSsh) -> SshClientSettings {
    let path = format!("{}:/usr/bin:/bin", release.program("ssh").parent().unwrap().display());
    let env = [("PATH".into(), path), ("HOME".into(), "/nonexistent".into())];
    SshClientSettings { env: env.into(), ..SshClientSettings::default() }
}

fn client() -> SshClient {
    SshClient::new(settings())
}

fn client_with(variables: &[(&str, &str)]) -> SshClient {
    let mut settings = settings();
    settings
        .env
        .extend(variables.iter().map(|(name, value)| (name.to_string(), value.to_string())));
    SshClient::new(settings)
}

fn client_without_ssh() -> SshClient {
    client_with(&[("PATH", "/nonexistent")])
}

/// A client that shares its saved state with earlier ones, as a later command would.
fn remembering_client(sshd: &Sshd) -> SshClient {
    SshClient::new(SshClientSettings {
        state_folder: Some(sshd.folder().join("state")),
        ..settings()
    })
}

/// A loopback address that no other connection of this process comes from.
fn new_source_address() -> String {
    static SOURCES: AtomicUsize = AtomicUsize::new(0);
    let number = SOURCES.fetch_add(1, Ordering::Relaxed);
    format!("127.{}.{}.{}", 100 + number / 62_500, number / 250 % 250, 1 + number % 250)
}

fn target(destination: &str, config: &Path) -> SshTarget {
    SshTarget { config: SshConfigSource::Path(config.into()), ..destination.parse().unwrap() }
}

/// A new file in the server's folder.
fn file(sshd: &Sshd, contents: impl AsRef<[u8]>) -> PathBuf {
    static FILES: AtomicUsize = AtomicUsize::new(0);
    let path = sshd.folder().join(format!("file{}", FILES.fetch_add(1, Ordering::Relaxed)));
    std::fs::write(&path, contents).unwrap();
    path
}

/// An ssh_config in which `lines` override the server's usual one.
fn config(sshd: &Sshd, lines: &str) -> PathBuf {
    file(sshd, format!("{lines}\nHost *\n{}", read(&sshd.ssh_config)))
}

/// Puts `lines` at the top of the fleet's ssh_config.
fn prepend(fleet: &TestFleet, lines: &str) {
    let path = &fleet.sshd().ssh_config;
    std::fs::write(path, format!("{lines}\nHost *\n{}", read(path))).unwrap();
}

fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path).unwrap()
}

/// The type and base64 of the public key for the private key at `path`.
fn public(path: &Path) -> String {
    read(path.with_added_extension("pub")).split(' ').take(2).collect::<Vec<_>>().join(" ")
}

fn ssh_keygen(options: &[&str], path: &Path) -> String {
    let output = Command::new("ssh-keygen").args(options).arg(path).output().unwrap();
    assert!(output.status.success(), "{options:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Writes `KEY-cert.pub`.
fn certify(key: &Path, authority: &Path, options: &str) -> PathBuf {
    let options =
        options.split_whitespace().chain(["-I", "test", "-s", authority.to_str().unwrap()]);
    ssh_keygen(&options.collect::<Vec<_>>(), &key.with_added_extension("pub"));
    format!("{}-cert.pub", key.display()).into()
}

fn logins(sshd: &Sshd) -> usize {
    let is_login = |line: &&str| line.starts_with("Accepted ") && !line.contains(" found at ");
    sshd.log().lines().filter(is_login).count()
}

async fn connect(sshd: &Sshd, lines: &str) -> Result<SshConnection, Fault> {
    client().connect(&target("host1", &config(sshd, lines)), WAIT_LIMIT).await
}

/// Lines that reach `bastion`'s host as `name`, on `port`.
fn known_as(name: &str, bastion: &Sshd, port: u16) -> String {
    let known = file(bastion, format!("* {}", public(&bastion.host_keys[0])));
    let key = &bastion.client_key;
    format!(
        "Host {name}\nHostName 127.0.0.1\nPort {port}\nIdentityFile {key:?}\nUserKnownHostsFile {known:?}\n"
    )
}

async fn reach_all(sshd: &Sshd, lines: &str) {
    let client = client();
    let config = config(sshd, lines);
    let reach = async |host: &testbed::TestHost| {
        let connection = client.connect(&target(&host.name, &config), WAIT_LIMIT).await.unwrap();
        assert_eq!(run(&connection, "pwd").await, host.home.to_str().unwrap());
    };
    join_all(sshd.hosts.iter().map(reach)).await;
}

/// Closes stdin, and gives stdout, stderr and the exit.
async fn finish(process: HostProcess) -> (String, String, ProcessExit) {
    let HostProcess { stdin, mut stdout, mut stderr, exit } = process;
    drop(stdin);
    let mut out = String::new();
    let mut err = String::new();
    let (out_read, err_read, exit) =
        tokio::join!(stdout.read_to_string(&mut out), stderr.read_to_string(&mut err), exit);
    out_read.and(err_read).unwrap();
    (out, err, exit)
}

/// The stdout of a command that must succeed.
async fn run(connection: &SshConnection, command: &str) -> String {
    let (out, err, exit) = finish(connection.exec(command).await.unwrap()).await;
    assert_eq!(exit, ProcessExit::Code(0), "{err}");
    out.trim_end().to_owned()
}
