//! A real OpenSSH server on loopback, which serves a different host at each address.

use std::fmt::Write;
use std::io::PipeWriter;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::host::HostSet;
use crate::paths::{self, quote};
use crate::process::{self, Signal};
use crate::wait::StreamCapture;

/// A release of OpenSSH, as a client or a server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpenSsh {
    /// The machine's own, which is 9.2 on Debian 12.
    System,
    /// Release 10, from conda-forge. Its sshd penalises failed connections, has no PAM, and
    /// serves at most 16 hosts.
    Ten,
}

impl OpenSsh {
    pub const BOTH: [Self; 2] = [Self::System, Self::Ten];

    pub fn program(self, name: &str) -> PathBuf {
        match self {
            Self::System => paths::system(name),
            Self::Ten => paths::tool(&format!("openssh/bin/{name}")),
        }
    }
}

/// A running sshd and the files that a client needs. It lets in the current account with
/// `client_key`, and never reads that account's own home.
pub struct Sshd {
    pub port: u16,
    pub user: String,
    pub hosts: HostSet,
    /// Has a `Host` block for each host's name. Pass it with `-F`.
    pub ssh_config: PathBuf,
    /// Lists every host key for every host's address.
    pub known_hosts: PathBuf,
    /// An Ed25519 private key. As for all keys here, the public half is beside it in `.pub`.
    pub client_key: PathBuf,
    pub host_keys: Vec<PathBuf>,
    /// Read at each login, so a test may add to it.
    pub authorized_keys: PathBuf,
    password: bool,
    release: Option<OpenSsh>,
    has_default_config: bool,
    daemon: Mutex<Option<SshdProcess>>,
}

#[derive(Default)]
pub struct SshdBuilder {
    hosts: Option<HostSet>,
    host_keys: Vec<PathBuf>,
    key_types: Vec<String>,
    config: String,
    password: bool,
    release: Option<OpenSsh>,
}

/// [`Sshd::PASSWORD`], from `openssl passwd -6`.
const PASSWORD_HASH: &str = "$6$testbed$7t31VfTccsXKSY7.9X1s6vnVI7rTRtX73uMx416esh9J0NoB04TiCm6lSiVhZd/oRU1T4Vkq1u1ldgDXhoCEU0";

/// Makes a key pair without a passphrase, of a type such as `ed25519`, `ecdsa` or `rsa`.
pub fn keygen(path: impl Into<PathBuf>, key_type: &str) -> PathBuf {
    let path = path.into();
    let options = ["-q", "-N", "", "-C", "testbed", "-t", key_type, "-f"];
    process::stdout(Command::new(paths::system("ssh-keygen")).args(options).arg(&path));
    path
}

impl SshdBuilder {
    /// How many hosts to serve; one by default.
    pub fn hosts(self, count: usize) -> Self {
        self.serving(HostSet::new(count))
    }

    /// Chooses the server for a test of SSH itself. It then logs every connection, and when it is
    /// dropped, it fails the test if plain `ssh` has been locked out.
    pub fn release(mut self, release: OpenSsh) -> Self {
        self.release = Some(release);
        self
    }

    /// Serves hosts that exist already.
    pub fn serving(mut self, hosts: HostSet) -> Self {
        self.hosts = Some(hosts);
        self
    }

    /// Adds a new host key of this type. With no key added there is one, `ed25519`.
    pub fn host_key_type(mut self, key_type: &str) -> Self {
        self.key_types.push(key_type.into());
        self
    }

    /// Adds a host key made with [`keygen`], such as one that has a certificate.
    pub fn host_key(mut self, path: impl Into<PathBuf>) -> Self {
        self.host_keys.push(path.into());
        self
    }

    /// Adds sshd_config lines, which override ours. `Match` blocks are allowed.
    pub fn config(mut self, lines: impl AsRef<str>) -> Self {
        writeln!(self.config, "{}", lines.as_ref()).unwrap();
        self
    }

    /// Also takes [`Sshd::PASSWORD`], by either method. sshd then runs in a mount namespace with its
    /// own shadow file and PAM rules, so the account's real password plays no part.
    pub fn password(mut self) -> Self {
        self.password = true;
        self.config("UsePAM yes\nPermitRootLogin yes\nPasswordAuthentication yes\nKbdInteractiveAuthentication yes")
    }

    /// Returns once sshd is listening.
    pub fn start(mut self) -> Sshd {
        let hosts = self.hosts.unwrap_or_else(|| HostSet::new(1));
        let folder = tempfile::Builder::new().prefix("sshd").tempdir_in(hosts.folder());
        let folder = folder.unwrap().keep();
        if self.host_keys.is_empty() && self.key_types.is_empty() {
            self.key_types.push("ed25519".into());
        }
        for (index, key_type) in self.key_types.iter().enumerate() {
            self.host_keys.push(keygen(folder.join(format!("host_key{index}")), key_type));
        }
        let mut sshd = Sshd {
            port: 0,
            user: process::stdout(Command::new("id").arg("-un")),
            hosts,
            ssh_config: folder.join("ssh_config"),
            known_hosts: folder.join("known_hosts"),
            client_key: keygen(folder.join("client_key"), "ed25519"),
            host_keys: self.host_keys,
            authorized_keys: folder.join("authorized_keys"),
            password: self.password,
            release: self.release,
            has_default_config: self.config.is_empty(),
            daemon: Mutex::default(),
        };
        paths::write(&sshd.authorized_keys, public(&sshd.client_key));
        sshd.write_server_config(&self.config);
        // Another process may take a port between our finding it free and sshd binding it.
        let daemon = loop {
            sshd.port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
            if let Some(daemon) = SshdProcess::start(&sshd) {
                break daemon;
            }
        };
        sshd.daemon = Mutex::new(Some(daemon));
        sshd.write_client_config(|_| sshd.port);
        sshd
    }
}

impl Sshd {
    pub const PASSWORD: &str = "open sesame";

    /// One host, `host1`, with the defaults.
    pub fn start() -> Self {
        Self::builder().start()
    }

    pub fn builder() -> SshdBuilder {
        SshdBuilder::default()
    }

    /// The folder of this server's keys and settings.
    pub fn folder(&self) -> &Path {
        self.ssh_config.parent().unwrap()
    }

    /// OpenSSH's client, set to reach `destination`; add the remote command.
    pub fn ssh(&self, destination: &str) -> Command {
        let mut command = Command::new(paths::system("ssh"));
        command.env_clear().arg("-F").arg(&self.ssh_config).args(["-oBatchMode=yes", destination]);
        command
    }

    /// What sshd has logged since it last started.
    pub fn log(&self) -> String {
        self.capture().text()
    }

    /// How many connections from the address `source` have come so far without logging in. It
    /// needs a chosen [`release`](SshdBuilder::release).
    pub fn failed_connections(&self, source: &str) -> usize {
        let log = self.settled_log();
        let from = format!("from {source} port ");
        let count = |event: &str| {
            log.lines().filter(|line| line.starts_with(event) && line.contains(&from)).count()
        };
        count("Connection from ") - count("Accepted ")
    }

    /// The log, once it holds all that sshd has written up to now.
    fn settled_log(&self) -> String {
        static MARKS: AtomicUsize = AtomicUsize::new(0);
        let mark = format!("testbed mark {}\n", MARKS.fetch_add(1, Ordering::Relaxed));
        let daemon = self.daemon.lock().unwrap();
        let daemon = daemon.as_ref().expect("sshd is stopped");
        std::io::Write::write_all(&mut &daemon.log_pipe, mark.as_bytes()).unwrap();
        daemon.log.find(0, &mark).expect("the log is still read");
        daemon.log.text()
    }

    /// Logs in with a new key, since the test may have changed any of the client's files.
    fn assert_ssh_gets_in(&self) {
        if self.has_default_config {
            let key = keygen(self.folder().join("last_key"), "ed25519");
            paths::write(&self.authorized_keys, public(&key));
            let options = "-F none -oBatchMode=yes -oIdentityAgent=none -oIdentitiesOnly=yes \
                -oUserKnownHostsFile=/dev/null -oStrictHostKeyChecking=no \
                -oKexAlgorithms=curve25519-sha256 -i";
            let mut ssh = Command::new(paths::system("ssh"));
            ssh.env_clear().args(options.split(' ')).arg(key).arg(format!("-p{}", self.port));
            let output = ssh.args(["127.0.0.1", "true"]).output().unwrap();
            assert_ne!(output.status.code(), Some(255), "ssh is locked out:\n{}", self.log());
        }
        let log = self.settled_log();
        assert!(!log.contains(" activating "), "sshd has blocked an address:\n{log}");
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        assert!(self.capture().find(0, text).is_some(), "no {text:?} in:\n{}", self.log());
    }

    /// Ends the server and its connections. Processes on the hosts see their pipes close.
    pub fn stop(&self) {
        self.daemon.lock().unwrap().take();
    }

    /// Starts again on the same port.
    pub fn restart(&self) {
        self.stop();
        crate::eventually("sshd's port is free", || {
            let mut daemon = self.daemon.lock().unwrap();
            *daemon = SshdProcess::start(self);
            daemon.is_some()
        });
    }

    /// Writes `ssh_config` and `known_hosts`, given the port for each host's index.
    pub(crate) fn write_client_config(&self, port: impl Fn(usize) -> u16) {
        let keys: Vec<_> = self.host_keys.iter().map(|key| public(key)).collect();
        let mut config = String::new();
        let mut known = String::new();
        for (index, host) in self.hosts.iter().enumerate() {
            let name = &host.name;
            let address = host.address;
            let port = port(index);
            writeln!(config, "Host {name}\n  HostName {address}\n  Port {port}").unwrap();
            known.extend(keys.iter().map(|key| format!("[{address}]:{port} {key}")));
        }
        let Self { port, user, client_key, known_hosts, .. } = self;
        let common = format!(
            "Host *
  Port {port}
  User {user}
  IdentityFile {client_key:?}
  IdentitiesOnly yes
  IdentityAgent none
  UserKnownHostsFile {known_hosts:?}
  GlobalKnownHostsFile /dev/null
  UpdateHostKeys no
  # The post-quantum default takes a third of a second in an unoptimised build.
  KexAlgorithms curve25519-sha256
"
        );
        paths::write(&self.ssh_config, config + &common);
        paths::write(known_hosts, known);
    }

    /// A forced command chooses the host. With a `Match` block for each host, sshd would read all
    /// the blocks at every connection, and would still start in the account's own home.
    fn write_server_config(&self, extra: &str) {
        let folder = self.folder();
        let login = folder.join("login.sh");
        let first = folder.join("sshd_config.first");
        let enter = quote(self.hosts.folder().join("enter"));
        let script = format!(
            r#"set -- $SSH_CONNECTION
[ "$3" = ::1 ] && set -- - - 127.0.0.1
. {enter}/"$3".env
unset SHLVL
cd && exec "$SHELL" -c "${{SSH_ORIGINAL_COMMAND:-exec $SHELL}}"
"#
        );
        paths::write(&login, script);
        paths::write(&first, extra);
        let keys: String = self.host_keys.iter().map(|key| format!("HostKey {key:?}\n")).collect();
        let listen = self.listen_addresses().join("\nListenAddress ");
        let config = format!(
            "Include {first:?}
{keys}ListenAddress {listen}
PidFile none
AuthorizedKeysFile {authorized:?}
StrictModes no
LogLevel {log_level}
PasswordAuthentication no
KbdInteractiveAuthentication no
PermitUserRC no
PrintMotd no
PrintLastLog no
Subsystem sftp /usr/lib/openssh/sftp-server
SetEnv {home:?}
ForceCommand exec /bin/sh {login}
",
            authorized = self.authorized_keys,
            log_level = if self.release.is_some() { "VERBOSE" } else { "INFO" },
            home = format!("HOME={}", folder.display()),
            login = quote(&login),
        );
        paths::write(&folder.join("sshd_config"), config);
    }

    /// sshd takes only 16 addresses, so it listens on all those of the loopback device if it can.
    fn listen_addresses(&self) -> Vec<String> {
        match self.release {
            Some(OpenSsh::Ten) => self.hosts.iter().map(|host| host.address.to_string()).collect(),
            _ => vec!["0.0.0.0 rdomain lo".to_owned()],
        }
    }

    fn command(&self) -> Command {
        let program = self.release.unwrap_or(OpenSsh::System).program("sshd");
        if !self.password {
            return Command::new(program);
        }
        let shadow = self.folder().join("shadow");
        let pam = self.folder().join("pam.d");
        paths::write(&shadow, format!("{}:{PASSWORD_HASH}:20000::::::\n", self.user));
        let rules = "auth required pam_unix.so nodelay\naccount required pam_permit.so\nsession required pam_permit.so\n";
        paths::write(&pam.join("sshd"), rules);
        let mut command = Command::new(paths::system("unshare"));
        if !rustix::process::geteuid().is_root() {
            command.args(["--map-current-user", "--keep-caps"]);
        }
        let script = r#"mount --bind "$1" /etc/shadow && mount --bind "$2" /etc/pam.d && shift 2 && exec "$@""#;
        command.args(["--mount", "sh", "-c", script, "sh"]).args([shadow, pam, program]);
        command
    }

    fn capture(&self) -> StreamCapture {
        self.daemon.lock().unwrap().as_ref().expect("sshd is stopped").log.clone()
    }
}

impl Drop for Sshd {
    fn drop(&mut self) {
        let is_running = self.daemon.lock().is_ok_and(|daemon| daemon.is_some());
        if self.release.is_some() && is_running && !std::thread::panicking() {
            self.assert_ssh_gets_in();
        }
        self.stop();
    }
}

struct SshdProcess {
    child: Child,
    log: StreamCapture,
    /// Our own end of the pipe that sshd logs to.
    log_pipe: PipeWriter,
}

impl SshdProcess {
    /// `None` if the port is taken.
    fn start(sshd: &Sshd) -> Option<Self> {
        if rustix::process::geteuid().is_root() {
            // As root, each build of sshd wants its own empty folder to confine a login to.
            let is_ten = sshd.release == Some(OpenSsh::Ten);
            std::fs::create_dir_all(if is_ten { "/var/empty" } else { "/run/sshd" }).unwrap();
        }
        let (reader, log_pipe) = std::io::pipe().unwrap();
        let mut child = sshd
            .command()
            .env_clear()
            .args(["-D", "-e", "-p", &sshd.port.to_string(), "-f"])
            .arg(sshd.folder().join("sshd_config"))
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log_pipe.try_clone().unwrap())
            .spawn()
            .unwrap();
        let log = StreamCapture::start(reader);
        let addresses = sshd.listen_addresses().len();
        let is_listening = || {
            let log = log.text();
            let lines = log.lines().filter(|line| line.starts_with("Server listening on "));
            lines.filter(|line| !line.contains("::")).count() == addresses
        };
        let is_taken = || log.text().contains("Address already in use");
        crate::eventually("sshd listens or ends", || {
            is_listening() || is_taken() || child.try_wait().unwrap().is_some()
        });
        if is_listening() {
            return Some(Self { child, log, log_pipe });
        }
        let _ = child.kill();
        let _ = child.wait();
        drop(log_pipe);
        log.wait_for_end();
        let log = log.text();
        assert!(log.contains("Address already in use"), "sshd did not start:\n{log}");
        None
    }
}

impl Drop for SshdProcess {
    fn drop(&mut self) {
        // Stop sshd first, so that it forks no new connection after we have listed its children.
        process::send(self.child.id(), Signal::STOP);
        for pid in process::forks(self.child.id()) {
            process::send(pid, Signal::KILL);
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn public(key: &Path) -> String {
    std::fs::read_to_string(key.with_added_extension("pub")).unwrap()
}
