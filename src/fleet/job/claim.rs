//! On a host without runners, a file that keeps two controllers from both sending one request.
//!
//! Its first line is the request's fingerprint. A second, once there is one, says where to find the
//! turn.

use super::task::Task;
use crate::protocol::{Code, Fault, STATE_PATH, TurnResult, TurnSpec};
use crate::session::{Folder, Script};
use crate::text::quote;

/// Printed in place of a claim if a runner has had the turn.
const RUNNER: &str = "runner";

impl Task {
    /// Claims the turn; or if it is claimed already, gives what is known of it.
    pub async fn claim(&self, spec: &TurnSpec) -> Result<Option<TurnResult>, Fault> {
        let fingerprint = spec.fingerprint();
        let claim = format!(
            r#"if ! (set -C; echo {fingerprint} >"$claim") 2>/dev/null; then cat "$claim"
            elif [ -e "$claims/../runners/${{claim##*/}}" ]; then rm "$claim"; echo {RUNNER}; fi"#
        );
        let text = self.on_claim(&claim).await?;
        let mut lines = text.lines();
        match lines.next() {
            None => Ok(None),
            Some(RUNNER) => Err(Fault::other_toybox()),
            Some(first) if first != fingerprint => Err(Fault::request_conflict()),
            Some(_) => match lines.next().and_then(|line| serde_json::from_str(line).ok()) {
                Some(known) => Ok(Some(known)),
                None => Err(Fault::new(
                    Code::RequestConflict,
                    "another controller has claimed this turn, and has left no thread to read",
                )
                .hint("ask the machine that started it, with `job wait` there")),
            },
        }
    }

    /// Tells later claimants where the turn is. Without it they still do not send the prompt.
    pub async fn update_claim(&self) {
        let known = TurnResult {
            final_message: None,
            output: None,
            request: None,
            verify: None,
            ..self.turn.result()
        };
        let line = quote(&serde_json::json!(known).to_string());
        let _ = self.on_claim(&format!(r#"printf '%s\n' {line} >>"$claim""#)).await;
    }

    async fn on_claim(&self, action: &str) -> Result<String, Fault> {
        let script = format!(
            r#"umask 077; claims="$HOME/{STATE_PATH}/claims"; claim=$claims/{id}
            mkdir -p "$claims" && {{ {action}; }}"#,
            id = quote(self.id()),
        );
        let output = self.visit.site.run(Script::raw_shell(script).in_folder(Folder::Any)).await?;
        Ok(output
            .checked(Code::Storage, "cannot claim the request on the host")?
            .text()
            .into_owned())
    }
}
