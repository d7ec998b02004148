//! Runs a command on a native session channel, and returns it as a [`HostProcess`]. We do not use
//! russh's own stream, which drops stderr and the exit status.

use std::sync::Arc;

use bytes::Bytes;
use russh::client::Msg;
use russh::{Channel, ChannelMsg, ChannelReadHalf, ChannelWriteHalf, Sig};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::sync::{mpsc, oneshot};

use super::NativeConnection;
use crate::transport::{HostProcess, INPUT_BYTES, PIPE_BYTES, ProcessExit, ProcessPipes};

pub fn start(
    connection: Arc<NativeConnection>,
    channel: Channel<Msg>,
    command: &str,
) -> HostProcess {
    let (mut ended, exit) = oneshot::channel();
    let (process, ProcessPipes { input, output, errors }) = HostProcess::with_pipes(exit);
    let command = command.to_owned();
    tokio::spawn(async move {
        let (reader, writer) = channel.split();
        // A write that waits for the window does not wake when the channel or the link closes.
        let sending = async {
            let send = send(&connection, &writer, command, input);
            connection.end.token.run_until_cancelled(send).await;
            std::future::pending().await
        };
        let exit = tokio::select! {
            exit = receive(&connection, reader, output, errors) => Some(exit),
            () = ended.closed() => None,
            () = sending => None,
        };
        exit.map(|exit| ended.send(exit));
        // Dropping a channel does not close it, and sshd limits the open ones.
        let _ = writer.close().await;
    });
    process
}

/// Waits for no reply, so the command and its first input cross in one round trip.
async fn send(
    connection: &NativeConnection,
    writer: &ChannelWriteHalf<Msg>,
    command: String,
    mut input: DuplexStream,
) -> Result<(), russh::Error> {
    if connection.forward_agent() {
        writer.agent_forward(false).await?;
    }
    for (name, value) in &connection.options.env {
        writer.set_env(false, name, value).await?;
    }
    writer.exec(true, command).await?;
    // The buffer follows the size of the last read, so a copy fills packets and an idle session holds little.
    let mut bytes = Vec::with_capacity(PIPE_BYTES);
    while let length @ 1.. = input.read_buf(&mut bytes).await? {
        writer.data_bytes(bytes).await?;
        bytes = Vec::with_capacity((2 * length).clamp(1024, INPUT_BYTES));
    }
    writer.eof().await
}

async fn receive(
    connection: &NativeConnection,
    mut reader: ChannelReadHalf,
    output: mpsc::Sender<Bytes>,
    mut errors: DuplexStream,
) -> ProcessExit {
    let mut exit = None;
    let mut output = Some(output);
    // A write fails when its reader was dropped, and then the bytes are not wanted.
    while let Some(message) = reader.wait().await {
        match message {
            ChannelMsg::Data { data } => {
                if let Some(output) = &output {
                    let _ = output.send(data).await;
                }
            }
            ChannelMsg::ExtendedData { data, .. } => drop(errors.write_all(&data).await),
            ChannelMsg::Eof => output = None,
            ChannelMsg::ExitStatus { exit_status } => {
                exit = Some(ProcessExit::Code(exit_status as i32))
            }
            ChannelMsg::ExitSignal { signal_name, .. } => {
                exit = Some(ProcessExit::Signal(match signal_name {
                    Sig::Custom(name) => crate::text::one_line(&name, 40),
                    known => format!("{known:?}"),
                }));
            }
            ChannelMsg::Failure => {
                let _ = errors.write_all(b"the SSH server refused to run a command\n").await;
                return ProcessExit::Code(255);
            }
            ChannelMsg::Close => {
                return exit.unwrap_or(ProcessExit::Lost("the host gave no exit status".into()));
            }
            _ => {}
        }
    }
    // The exit status can arrive before the last output, so it counts only after EOF.
    match exit {
        Some(exit) if output.is_none() => exit,
        _ => ProcessExit::Lost(connection.end.reason().await),
    }
}
