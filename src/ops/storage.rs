//! The checks of `preflight` on a host's disks: the state folder, free space, and running programs.

use crate::codex::readiness::CheckFinding;
use crate::protocol::{Fault, FaultCode, INSTALL_PATH, STATE_PATH, hint};
use crate::session::{HostConnection, ShellScript, minify_shell};
use crate::text::{format_bytes, one_line};

/// With less than this, even a turn's record and Codex's databases may not fit.
const LEAST_FREE_MIB: u64 = 8;

const LOW_FREE_MIB: u64 = 256;

/// The findings `state`, `disk` and `programs`.
pub(super) async fn check_storage(
    connection: &HostConnection,
) -> Result<[(&'static str, CheckFinding); 3], Fault> {
    let (programs, _) = INSTALL_PATH.rsplit_once('/').expect("the path has a folder");
    let body = minify_shell(include_str!("storage.sh"));
    let script = format!("set -- \"$HOME/{STATE_PATH}\" \"$HOME/{programs}\"\n{body}");
    let output = connection.run(ShellScript::raw_shell(script).at_once()).await?;
    let text = output.text();
    let values = |key| text.lines().filter_map(move |line| line.strip_prefix(key));

    let state = match values("state ").next() {
        None => CheckFinding::Fine(format!("~/{STATE_PATH} can be written")),
        Some(why) => CheckFinding::Failure(
            Fault::new(
                FaultCode::StateUnwritable,
                format!("~/{STATE_PATH} cannot be written: {}", one_line(why, 200)),
            )
            .hint("free some space or quota, or make that a link to a folder that the account can write"),
        ),
    };
    let missing = one_line(&Vec::from_iter(values("missing ")).join(" or "), 200);
    let can_run = match values("programs ").next() {
        None if !missing.is_empty() => CheckFinding::Warning(
            Fault::new(FaultCode::NotReady, format!("the host has no {missing}, so files cannot be copied"))
                .hint("install that there; `put`, `get` and `install --codex` need it"),
        ),
        None => CheckFinding::Fine("can run from the home".to_owned()),
        Some(why) => CheckFinding::Warning(
            Fault::new(
                FaultCode::NotReady,
                format!("a program cannot be put in ~/{programs} and run: {}", one_line(why, 200)),
            )
            .hint(hint![
                Install,
                " needs that; if the home is mounted noexec, make ~/.local/share/codex-fleet a link to a folder on another disk"
            ]),
        ),
    };
    let disks = values("free ").filter_map(|line| {
        let (kib, mount_point) = line.split_once(' ')?;
        Some((kib.parse::<u64>().ok()? >> 10, one_line(mount_point, 200)))
    });
    Ok([("state", state), ("disk", judge_disk(disks.min())), ("programs", can_run)])
}

/// `fullest` is the free space in MiB and the mount point of the disk that has the least.
fn judge_disk(fullest: Option<(u64, String)>) -> CheckFinding {
    let fault = |message| {
        Fault::new(FaultCode::Storage, message)
            .hint("free some space; `codex-fleet job prune` removes what old jobs have left")
    };
    match fullest {
        None => CheckFinding::Warning(
            Fault::new(FaultCode::NotReady, "free space is unknown")
                .hint("`df -Pk ~` must work on the host"),
        ),
        Some((mib @ ..LOW_FREE_MIB, disk)) => {
            let fault = fault(format!("only {mib} MiB is free on {disk}"));
            if mib < LEAST_FREE_MIB {
                CheckFinding::Failure(fault)
            } else {
                CheckFinding::Warning(fault)
            }
        }
        Some((mib, disk)) => {
            CheckFinding::Fine(format!("{} free on {disk}", format_bytes(mib << 20)))
        }
    }
}
