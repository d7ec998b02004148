//! Runs an interactive program on a host. It receives the user's keys and window sizes, and sends what
//! the program draws.
//!
//! The host makes the terminal, with `script`. So this works over every route, and not only over SSH.

use tokio::sync::{mpsc, watch};

use super::{HostConnection, InputStream, LaunchFolder, OutputChunk, ShellScript, minify_shell};
use crate::protocol::{Fault, STATE_PATH};
use crate::text::quote;

/// The user's terminal, as a front end offers it.
pub struct UserTerminal {
    /// The value of `TERM`.
    pub kind: String,
    pub size: watch::Receiver<WindowSize>,
    pub keys: InputStream,
    pub screen: mpsc::Sender<OutputChunk>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

impl UserTerminal {
    /// Runs the shell text `command` in `folder`, and returns its exit status.
    pub async fn run(
        self,
        connection: &HostConnection,
        folder: LaunchFolder,
        command: &str,
    ) -> Result<i32, Fault> {
        let Self { kind, mut size, keys, screen } = self;
        let files = format!("\"$HOME/{STATE_PATH}/terminals/{:016x}\"", fastrand::u64(..));
        let WindowSize { rows, columns } = *size.borrow_and_update();
        let text = format!(
            "export TERM={}\nset -- {files} {} {rows} {columns}\n{}",
            quote(&kind),
            quote(command),
            minify_shell(include_str!("terminal.sh"))
        );
        let script = ShellScript::raw_shell(text).in_folder(folder);
        let resize = async {
            while size.changed().await.is_ok() {
                let WindowSize { rows, columns } = *size.borrow_and_update();
                let text = format!("stty rows {rows} cols {columns} <\"$(cat {files}/tty)\"");
                // If this fails, the program keeps its size.
                let _ =
                    connection.run(ShellScript::raw_shell(text).in_folder(LaunchFolder::Any)).await;
            }
            std::future::pending().await
        };
        tokio::select! {
            output = connection.run(script.input_stream(keys).output_to(screen)) => Ok(output?.code),
            never = resize => never,
        }
    }
}
