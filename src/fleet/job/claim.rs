//! On a host without runners, a file that keeps two controllers from both sending one request.
//!
//! Its first line is the request's fingerprint. A second, once there is one, says where to find the
//! turn.

use super::task::Task;
use crate::protocol::{Code, Fault, STATE_PATH, TurnResult, TurnSpec};
use crate::session::{Folder, Script, minify};
use crate::text::quote_all;

impl Task {
    /// Claims the turn; or if it is claimed already, gives what is known of it.
    pub async fn claim(&self, spec: &TurnSpec) -> Result<Option<TurnResult>, Fault> {
        let fingerprint = spec.fingerprint();
        let text = self.on_claim("take_claim", &fingerprint).await?;
        let mut lines = text.lines();
        match (lines.next(), lines.next()) {
            (None, _) => Ok(None),
            (Some("runner"), _) => Err(Fault::other_toybox()),
            (_, Some(theirs)) if theirs != fingerprint => Err(Fault::request_conflict()),
            _ => match lines.next().and_then(|line| serde_json::from_str(line).ok()) {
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
        let _ = self.on_claim("append_to_claim", &serde_json::json!(known).to_string()).await;
    }

    async fn on_claim(&self, function: &str, argument: &str) -> Result<String, Fault> {
        let script = format!(
            "set -- {}\n{}{}",
            quote_all([STATE_PATH, self.id()]),
            minify(include_str!("claim.sh")),
            quote_all([function, argument])
        );
        let output = self.visit.site.run(Script::raw_shell(script).in_folder(Folder::Any)).await?;
        let output =
            output.checked(Code::StateUnwritable, "cannot claim the request on the host")?;
        Ok(output.text().into_owned())
    }
}
