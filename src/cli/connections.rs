//! `disconnect`, which closes kept connections, and the hidden `helper` command, which keeps them.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixListener;

use rustix::io::{FdFlags, fcntl_getfd};
use serde_json::json;

use super::output::{self, OutputFormat};
use super::{CommandContext, CommandExit, CommandResult, context};
use crate::protocol::Fault;
use crate::protocol::runner::drop_spares_command;
use crate::text::pluralize;
use crate::transport::{HostRoute, ssh};

/// Close the SSH connections that are kept between commands: those to the chosen hosts, or all
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  codex-fleet disconnect\n  codex-fleet -H gpu03 disconnect")]
pub struct DisconnectArgs {}

impl DisconnectArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let mut targets = None;
        if context.global.chooses_hosts() {
            let hosts = context.selection()?.all_hosts()?.into_iter();
            targets = Some(Vec::from_iter(hosts.filter_map(|host| match host.route {
                HostRoute::Ssh(target) => Some(target),
                HostRoute::Local | HostRoute::Command(_) => None,
            })));
        }
        if context.global.dry_run {
            let hosts =
                targets.map_or("all hosts".to_owned(), |all| pluralize(all.len(), "SSH host"));
            output::write_stderr(format!("Would close the kept connections to {hosts}."));
            return Ok(CommandExit::Ok);
        }
        let closed = disconnect(context, targets).await?;
        let mut closed: Vec<_> = closed.iter().map(ToString::to_string).collect();
        closed.sort();
        match context.global.format() {
            OutputFormat::Text => {
                output::write_stdout(format!(
                    "Closed {}.\n",
                    pluralize(closed.len(), "connection")
                ));
            }
            OutputFormat::Json => output::print_json(&json!({"closed": closed})),
            OutputFormat::Jsonl => output::print_event("disconnected", json!({"closed": closed})),
        }
        Ok(CommandExit::Ok)
    }
}

/// Closes the kept connections to `targets`, or all, and drops the spare Codex of their hosts.
pub async fn disconnect(
    context: &CommandContext,
    targets: Option<Vec<ssh::SshTarget>>,
) -> CommandResult<Vec<ssh::SshTarget>> {
    ssh::disconnect(&context.helper_settings()?, targets, drop_spares_command()).await
}

/// Serves the listening socket that is this process's stdin.
pub async fn run_helper(context: &CommandContext) -> CommandResult {
    // The signals of the terminal that has started us, and the end of a turn, must not end the
    // connections of other commands.
    let _ = rustix::process::setsid();
    crate::session::clear_turn_mark();
    close_inherited_descriptors();
    context::raise_file_limit();
    let serve = async {
        let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
        listener.set_nonblocking(true)?;
        let listener = tokio::net::UnixListener::from_std(listener)?;
        ssh::serve_as_helper(listener, context.ssh_state_folder()).await
    };
    serve.await.map_err(|error| Fault::storage("the helper's socket".as_ref(), error))?;
    Ok(CommandExit::Ok)
}

/// A pipe or a lock that the user's shell gave the first command, as with `3>&1` or `flock`, would
/// otherwise stay open for as long as the helper lives.
#[expect(unsafe_code, reason = "no safe call closes a descriptor that this process did not open")]
pub fn close_inherited_descriptors() {
    let entries = std::fs::read_dir("/dev/fd").into_iter().flatten().flatten();
    let numbers = entries.filter_map(|entry| entry.file_name().to_str()?.parse::<i32>().ok());
    for number in numbers.filter(|number| *number > 2) {
        // SAFETY: Rust opens every descriptor with close-on-exec. So one without that flag came through
        // `exec`, and nothing here owns it. No other thread has begun any work that opens or closes one.
        unsafe {
            if fcntl_getfd(BorrowedFd::borrow_raw(number))
                .is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC))
            {
                rustix::io::close(number);
            }
        }
    }
}
