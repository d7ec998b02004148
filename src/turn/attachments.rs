//! Finds a turn's attachments on its host, where they were staged, and tells the agent of them.

use std::borrow::Cow;

use crate::protocol::{ATTACHMENTS_FOLDER, Attachment, Fault, FaultCode, STATE_PATH, TurnSpec};
use crate::session::{HostConnection, LaunchFolder, ShellScript};
use crate::text::{escape_controls, quote_all};

/// The spec as Codex gets it: each attachment has its path on the host, and the prompt lists them.
pub(super) async fn add_to_prompt<'a>(
    connection: &HostConnection,
    spec: &'a TurnSpec,
) -> Result<Cow<'a, TurnSpec>, Fault> {
    if spec.attachments.is_empty() {
        return Ok(Cow::Borrowed(spec));
    }
    // Codex would pass over a missing image without a word.
    let paths = quote_all(spec.attachments.iter().map(Attachment::stored_path));
    let script = format!(
        r#"cd "$HOME/{STATE_PATH}/{ATTACHMENTS_FOLDER}" && ls -d {paths} >/dev/null && printf %s "$PWD""#
    );
    let output =
        connection.run(ShellScript::raw_shell(script).in_folder(LaunchFolder::Any)).await?;
    let output = output.checked(FaultCode::NotFound, "an attachment is no longer on the host")?;

    let mut spec = spec.clone();
    let mut prompt = format!("{}\n\nThe user attached these files, for reading only:", spec.prompt);
    for attachment in &mut spec.attachments {
        attachment.path = format!("{}/{}", output.text(), attachment.stored_path());
        prompt += &format!("\n- {}", escape_controls(&attachment.path));
    }
    spec.prompt = prompt.into();
    Ok(Cow::Owned(spec))
}
