//! The user's own shell command.

use serde::{Deserialize, Serialize};

use crate::protocol::{Code, Fault, Outcome};
use crate::session::{Folder, Script, Site};
use crate::text::mask_secrets;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ExecResult {
    pub exit_code: i32,
    pub stdout: String,
    pub stderr: String,
}

pub async fn exec(site: &Site, folder: Folder, shell_text: &str) -> Result<Outcome, Fault> {
    let output = site.run(Script::raw_shell(shell_text).in_folder(folder)).await?;
    let result = ExecResult {
        exit_code: output.code,
        stdout: output.text().into_owned(),
        stderr: mask_secrets(&String::from_utf8_lossy(&output.stderr)),
    };
    Ok(match output.code {
        0 => Outcome::ok(result),
        code => {
            Outcome::from(Fault::new(Code::CommandFailed, format!("exited with status {code}")))
                .with_result(result)
        }
    })
}
