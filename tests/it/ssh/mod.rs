//! The native SSH client, against real sshd and beside the real `ssh`.

mod differential;
mod login;
mod process;
mod routes;
mod trust;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use codex_fleet::protocol::Fault;
use codex_fleet::transport::ssh::{Client, ConfigFile, Connection, Settings, Target};
use codex_fleet::transport::{Exit, Process};
use testbed::{PATIENCE, Sshd};
use tokio::io::AsyncReadExt;

/// Reads nothing of the account's own.
fn settings() -> Settings {
    let env = [("PATH", "/usr/bin:/bin"), ("HOME", "/nonexistent")];
    Settings { env: env.map(|(name, value)| (name.into(), value.into())).into(), prompter: None }
}

fn client() -> Client {
    Client::new(settings())
}

fn client_without_ssh() -> Client {
    let mut settings = settings();
    settings.env.insert("PATH".into(), "/nonexistent".into());
    Client::new(settings)
}

fn target(destination: &str, config: &Path) -> Target {
    Target { config: ConfigFile::Path(config.into()), ..destination.parse().unwrap() }
}

/// A new file in the server's folder.
fn file(sshd: &Sshd, contents: impl AsRef<[u8]>) -> PathBuf {
    static FILES: AtomicUsize = AtomicUsize::new(0);
    let path = sshd.folder().join(format!("file{}", FILES.fetch_add(1, Ordering::Relaxed)));
    std::fs::write(&path, contents).unwrap();
    path
}

/// An ssh_config in which `lines` beat the server's usual one.
fn config(sshd: &Sshd, lines: &str) -> PathBuf {
    file(sshd, format!("{lines}\nHost *\n{}", read(&sshd.ssh_config)))
}

fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path).unwrap()
}

/// Type and base64 of the private key at `path`.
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
    sshd.log().matches("Accepted ").count()
}

async fn connect(sshd: &Sshd, lines: &str) -> Result<Connection, Fault> {
    client().connect(&target("host1", &config(sshd, lines)), PATIENCE).await
}

/// Closes stdin, and gives stdout, stderr and the exit.
async fn finish(process: Process) -> (String, String, Exit) {
    let Process { stdin, mut stdout, mut stderr, exit } = process;
    drop(stdin);
    let (mut out, mut err) = (String::new(), String::new());
    let (a, b, exit) =
        tokio::join!(stdout.read_to_string(&mut out), stderr.read_to_string(&mut err), exit);
    a.and(b).unwrap();
    (out, err, exit)
}

/// The stdout of a command that must succeed.
async fn run(connection: &Connection, command: &str) -> String {
    let (out, err, exit) = finish(connection.exec(command).await.unwrap()).await;
    assert_eq!(exit, Exit::Code(0), "{err}");
    out.trim_end().to_owned()
}
