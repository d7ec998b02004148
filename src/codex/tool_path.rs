//! Asks an app-server which folders Codex puts on the PATH of the agent's commands, so that
//! `--setup` and `--verify` can find the same tools.

use super::calls::{ReadConfig, call};
use super::sandbox::ThreadSandbox;
use crate::session::{RpcSession, minify_shell};

/// The folder of the tools that ship with Codex, then `shell_environment_policy.set.PATH`. An entry
/// that cannot be read is left out, since most commands need neither. The calls are sent at once.
pub fn agent_path_entries(session: &RpcSession) -> impl Future<Output = Vec<String>> + use<> {
    let script = minify_shell(include_str!("bundled_tools.sh"));
    let bundled = ThreadSandbox::none().exec(session, &["/bin/sh", "-c", &script]);
    let config = call(session, ReadConfig {});
    async move {
        let configured = config
            .await
            .ok()
            .and_then(|reply| reply.config.shell_environment_policy?.set?.remove("PATH"));
        let bundled = bundled.await.ok().map(|output| output.stdout.trim_end().to_owned());
        tracing::debug!(?bundled, ?configured, "read Codex's additions to PATH");
        bundled.into_iter().chain(configured).filter(|entry| !entry.is_empty()).collect()
    }
}
