//! Finds the launch script's report in a login's output, and parses it into facts or a fault.

use std::collections::BTreeMap;

use crate::protocol::{Fault, FaultCode, ToyboxKind, hint};

#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct LaunchFacts {
    /// The folder that the launch script entered, with links resolved.
    pub cwd: String,
    /// PATH, before the host's settings were applied.
    pub path: String,
    /// PATH, as the login shell gave it.
    pub login_path: String,
    /// `None` for a `toybox_command`, whose kind is known only from the handshake.
    pub kind: Option<ToyboxKind>,
    pub toybox: String,
    /// Changes when the built-in toybox's file is replaced. It is empty unless the login is kept.
    pub stamp: String,
    pub pid: Option<u32>,
    /// Whether the shell came through sshd and has a forwarded SSH agent.
    pub has_forwarded_agent: bool,
}

/// Returns the report and the offset of its end, or `None` until `bytes` holds all of it.
///
/// A report is the marker, then keys and values, then an empty key, each ended by a NUL. The script
/// holds no NUL, so a host that echoes the script cannot produce a false report.
pub(super) fn find(bytes: &[u8], marker: &str) -> Option<(Result<LaunchFacts, Fault>, usize)> {
    let mut end = marker_end(bytes, marker)?;
    let mut field = || {
        let length = memchr::memchr(0, &bytes[end..])?;
        let text = String::from_utf8_lossy(&bytes[end..end + length]).into_owned();
        end += length + 1;
        Some(text)
    };
    let mut fields = BTreeMap::new();
    loop {
        match field()? {
            key if key.is_empty() => break,
            key => fields.insert(key, field()?),
        };
    }
    Some((interpret(fields), end))
}

/// The offset just past `marker` and its NUL.
pub(super) fn marker_end(bytes: &[u8], marker: &str) -> Option<usize> {
    let needle = [marker.as_bytes(), b"\0"].concat();
    Some(memchr::memmem::find(bytes, &needle)? + needle.len())
}

fn interpret(mut fields: BTreeMap<String, String>) -> Result<LaunchFacts, Fault> {
    let mut take = |key: &str| fields.remove(key).unwrap_or_default();
    let subject = take("subject");
    let path = take("path");
    let not_found = |code| Fault::new(code, format!("{subject}: not found (PATH is {path})"));
    match take("failure").as_str() {
        "" => Ok(LaunchFacts {
            cwd: take("cwd"),
            path,
            kind: serde_json::from_value(take("kind").into()).ok(),
            login_path: take("login_path"),
            toybox: take("toybox"),
            stamp: take("stamp"),
            pid: take("pid").parse().ok(),
            has_forwarded_agent: take("agent") == "yes",
        }),
        "cwd" => {
            let message = format!("cannot enter the workspace {subject}");
            let hint = "create the folder on the host, or start a new job with another `cwd`; in \
                        --cwd, quote a ~ that is meant for the host";
            Err(Fault::new(FaultCode::CwdMissing, message).hint(hint))
        }
        "changed" => {
            Err(Fault::new(FaultCode::StartFailed, format!("the toybox is now {subject}")))
        }
        "folder" => {
            Err(Fault::new(FaultCode::FolderMissing, format!("cannot enter the folder {subject}")))
        }
        "within" => {
            let message = format!("the workspace has no folder {subject}");
            let hint = "a link to outside the workspace, or into a hidden or secret folder, does not count";
            Err(Fault::new(FaultCode::FolderMissing, message).hint(hint))
        }
        "codex" => Err(not_found(FaultCode::CodexMissing).hint(hint![
            InstallCodex,
            " puts it there; or say where it is with `path_prepend` or `codex_command`"
        ])),
        _ if subject.ends_with("codex-fleet") => {
            Err(not_found(FaultCode::ToyboxMissing).hint(hint!["run ", Install, " on these hosts"]))
        }
        _ => Err(not_found(FaultCode::ToyboxMissing).hint(
            "install it there with `npm install -g codex-toys`, say where it is with \
             `path_prepend` or `toybox_command`, or set `toybox = \"auto\"`",
        )),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn a_report_is_found_whole_or_not_at_all(
            noise in prop::collection::vec(any::<u8>(), 0..64),
            cwd in "[^\0]{0,20}",
            rest in prop::collection::vec(any::<u8>(), 0..16),
        ) {
            let report = format!("echoed MARK\nMARK\0cwd\0{cwd}\0toybox\0\0kind\0none\0\0");
            let bytes = [&noise, report.as_bytes(), &rest].concat();
            let (facts, end) = find(&bytes, "MARK").unwrap();
            let facts = facts.unwrap();
            prop_assert_eq!((facts.cwd, facts.kind), (cwd, Some(ToyboxKind::None)));
            prop_assert_eq!(&bytes[end..], rest);
            prop_assert!((0..end).all(|cut| find(&bytes[..cut], "MARK").is_none()));
        }

        #[test]
        fn no_bytes_cause_a_panic(bytes in "(MARK|\0|failure|cwd|pid|kind|\\PC){0,24}") {
            prop_assert!(find(bytes.as_bytes(), "MARK").is_none_or(|(_, end)| end <= bytes.len()));
        }
    }
}
