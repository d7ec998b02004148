//! Builds the command lines for the system's `ssh`. Their options override ssh_config.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::process::Command;

use super::ControlMaster;
use crate::protocol::Fault;
use crate::text::quote_all;
use crate::transport::ssh::ControllerEnv;
use crate::transport::ssh::config::{HopOptions, HopProxy, HopRole, NewKeyPolicy};
use crate::transport::ssh::faults::cannot_connect;
use crate::transport::ssh::proxy_command::{enter_folder, without_quiet};

/// Turns off the features that the native client lacks, as `scp` does.
const COMMON_FLAGS: &str = "-T -x -oClearAllForwardings=yes -oTunnel=no -oPermitLocalCommand=no \
    -oRemoteCommand=none -oControlPersist=no -oUpdateHostKeys=no -oConnectTimeout=0 \
    -oVisualHostKey=no";
/// Stops `ssh` from making a connection of its own when the master refuses or is gone.
const MASTER_ONLY_FLAGS: &str =
    "-oControlMaster=no -oBatchMode=yes -oProxyCommand=false -oProxyUseFdpass=no -oLogLevel=ERROR";

type CommandWords = Vec<OsString>;

/// How to run `ssh` for one host.
pub struct SshInvocation {
    pub program: PathBuf,
    pub env: Arc<ControllerEnv>,
    pub options: Arc<HopOptions>,
    /// Our login on the jump host, which `ssh` uses in place of logging in there itself.
    pub jump: Option<Arc<ControlMaster>>,
    /// Why the native client is not used.
    pub reason: String,
}

impl SshInvocation {
    pub(super) fn command(&self, words: CommandWords) -> Command {
        let mut command = Command::new(&words[0]);
        // Ctrl-C must reach only us, or the link would close before we could stop its turn.
        command.args(&words[1..]).env_clear().envs(&*self.env).process_group(0);
        if matches!(self.options.proxy, Some(HopProxy::Command(_))) {
            enter_folder(&mut command, &self.env);
        }
        command
    }

    pub(super) fn cannot_run(&self, error: &std::io::Error) -> Fault {
        cannot_connect(format!("cannot run {}: {error}", self.program.display()))
    }

    /// Starts a master. On a target it runs an idle `sh`, so that the same `Match` blocks apply as
    /// to our commands. Only the verbose log tells a dropped connection from a refused one.
    pub(super) fn login(&self, socket: &Path) -> CommandWords {
        let flags = "-oControlMaster=yes -oLogLevel=VERBOSE";
        match self.options.role {
            HopRole::Target => self.words(flags, [control_path(socket)], Some("sh")),
            HopRole::Jump => self.words(flags, [control_path(socket), "-N".into()], None),
        }
    }

    pub(super) fn tunnel(&self, socket: &Path, destination: &HopOptions) -> CommandWords {
        let forward = format!("-W[{}]:{}", destination.hostname, destination.port);
        self.words(MASTER_ONLY_FLAGS, [control_path(socket), forward], None)
    }

    pub(super) fn scan(&self, new_keys: &Path) -> CommandWords {
        let files = self.options.user_known_hosts.iter().map(PathBuf::as_path);
        let files: Vec<_> = [new_keys].into_iter().chain(files).map(quoted_path).collect();
        let flags = "-a -oControlPath=none -oBatchMode=yes -oPreferredAuthentications=none \
            -oStrictHostKeyChecking=accept-new -oHashKnownHosts=no -oLogLevel=VERBOSE";
        self.words(flags, [format!("-oUserKnownHostsFile={}", files.join(" "))], Some("sh"))
    }

    /// `flags` and `more` come first, because `ssh` takes the first value of each option.
    fn words(
        &self,
        flags: &str,
        more: impl IntoIterator<Item = String>,
        command: Option<&str>,
    ) -> CommandWords {
        let options = &self.options;
        // `ssh` must never ask about a new key, nor continue after a changed one as under `no`.
        let strictness = match options.new_keys {
            NewKeyPolicy::Accept => "accept-new",
            NewKeyPolicy::Refuse => "yes",
        };
        let mut settings = vec![
            format!("-oStrictHostKeyChecking={strictness}"),
            format!("-oServerAliveInterval={}", options.alive_interval.as_secs()),
            format!("-oServerAliveCountMax={}", options.alive_count),
        ];
        settings.extend(options.ssh_overrides.iter().map(|setting| format!("-o{setting}")));
        if let Some(jump) = self.jump.as_ref().filter(|_| flags != MASTER_ONLY_FLAGS) {
            let tunnel = jump.invocation.tunnel(&jump.socket, options);
            let tunnel = quote_all(tunnel.iter().map(|word| word.to_string_lossy()));
            settings.push(format!("-oProxyCommand={}", tunnel.replace('%', "%%")));
            settings.push("-oProxyUseFdpass=no".to_owned());
        } else if let Some(HopProxy::Command(command)) = &options.proxy
            && let Some(command) = without_quiet(command)
        {
            settings.push(format!("-oProxyCommand={}", command.replace('%', "%%")));
        }
        let mut words: CommandWords = vec![self.program.clone().into()];
        words.extend(flags.split(' ').chain(COMMON_FLAGS.split(' ')).map(Into::into));
        words.extend(more.into_iter().chain(settings).map(Into::into));
        words.extend(options.target.ssh_arguments(&options.target.config));
        words.extend(command.map(Into::into));
        words
    }
}

fn control_path(socket: &Path) -> String {
    format!("-oControlPath={}", quoted_path(socket))
}

/// Quotes `path` as one word of ssh_config, and escapes `%`.
fn quoted_path(path: &Path) -> String {
    let path = path.to_string_lossy().replace('\\', r"\\").replace('"', r#"\""#);
    format!("\"{}\"", path.replace('%', "%%"))
}
