//! Compares our client with the real `ssh`. For each configuration we must reach the same verdict
//! with no more failed connections, and without an `ssh` we must never trust more. OpenSSH 9.2 and
//! 10 both take part, as client and as server.

mod generated;
mod listed;

use codex_fleet::protocol::FaultCode;

use super::*;

/// A server, and the release of `ssh` that we compare with, ask for `-G` and fall back on.
struct SshComparison {
    sshd: Sshd,
    client: OpenSsh,
    /// What `<name>` stands for in a case.
    words: Vec<(&'static str, String)>,
}

struct Verdicts {
    ssh_got_in: bool,
    ours: Option<FaultCode>,
    without_ssh: Option<FaultCode>,
    /// Whether we made more failed connections than `ssh`, beyond one to find that `ssh` is needed.
    cost_more: bool,
    /// All that is needed to repeat and understand the case.
    report: String,
}

impl SshComparison {
    fn new(sshd: Sshd, client: OpenSsh, words: &[(&'static str, String)]) -> Self {
        let address = sshd.hosts[0].address.to_string();
        let usual = [
            ("host", format!("[{address}]:{}", sshd.port)),
            ("address", address),
            ("port", sshd.port.to_string()),
            ("user", sshd.user.clone()),
            ("folder", sshd.folder().display().to_string()),
            ("key", public(&sshd.host_keys[0])),
            ("other", public(&sshd.client_key)),
        ];
        Self { words: words.iter().cloned().chain(usual).collect(), sshd, client }
    }

    fn fill(&self, text: &str) -> String {
        let replace =
            |text: String, (name, word): &(&str, String)| text.replace(&format!("<{name}>"), word);
        self.words.iter().fold(text.to_owned(), replace)
    }

    /// An ssh_config with its own known_hosts file and source address. sshd counts penalties by
    /// that address, so no client is blocked for the failures of another.
    fn client_config(&self, lines: &str, known_hosts: &str) -> (PathBuf, String) {
        let source = new_source_address();
        let known = file(&self.sshd, self.fill(known_hosts));
        let bind =
            if lines.contains("::1") { String::new() } else { format!("BindAddress {source}") };
        let lines = self.fill(&format!("{lines}\nHost *\nUserKnownHostsFile <known>\n{bind}"));
        let lines = lines.replace("<known>", known.to_str().unwrap());
        let usual = read(&self.sshd.ssh_config);
        // IdentityFile lines accumulate, so a case that names a key must drop the usual one.
        let is_kept =
            |line: &&str| !(line.contains("IdentityFile") && lines.contains("IdentityFile"));
        let usual: Vec<_> = usual.lines().filter(is_kept).collect();
        (file(&self.sshd, format!("{lines}\n{}\n", usual.join("\n"))), source)
    }

    async fn judge(&self, lines: &str, known_hosts: &str) -> Verdicts {
        let by_ssh = async {
            let (config, source) = self.client_config(lines, known_hosts);
            let mut ssh = tokio::process::Command::new(self.client.program("ssh"));
            ssh.env_clear().envs(settings().env).arg("-F").arg(config).stdin(Stdio::null());
            let output = ssh.args(["-oBatchMode=yes", "host1", "sh"]).output().await.unwrap();
            (output, self.sshd.failed_connections(&source))
        };
        let by_us = async |client: SshClient| {
            let (config, source) = self.client_config(lines, known_hosts);
            let target = target("host1", &config);
            let connection = client.connect(&target, WAIT_LIMIT).await;
            if let Ok(connection) = &connection {
                assert_eq!(run(connection, "echo in").await, "in");
            }
            let description = match &connection {
                Ok(_) => client.describe(&target).await.unwrap(),
                Err(fault) => {
                    format!("{fault}\nhint: {}", fault.hint.as_ref().expect(&fault.message))
                }
            };
            (
                connection.err().map(|fault| fault.code),
                description,
                self.sshd.failed_connections(&source),
            )
        };
        let client = SshClient::new(settings_with(self.client));
        let ((output, their_failures), (ours, description, our_failures), (without_ssh, alone, _)) =
            tokio::join!(by_ssh, by_us(client), by_us(client_without_ssh()));
        let discoveries = usize::from(description.contains("algorithm that the host offers"));
        Verdicts {
            ssh_got_in: output.status.success(),
            ours,
            without_ssh,
            cost_more: our_failures > their_failures + discoveries,
            report: format!(
                "{lines}\n-- known_hosts:\n{}\n-- {:?} ssh, {their_failures} failed: {} {}\n\
                 -- we, {our_failures} failed: {ours:?} {description}\n-- without ssh: {without_ssh:?} {alone}",
                known_hosts.replace('\r', "\\r"),
                self.client,
                output.status,
                String::from_utf8_lossy(&output.stderr),
            ),
        }
    }
}
