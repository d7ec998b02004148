//! Reads the `attachments` of a start. An agent gives a file's contents, or a path in a folder that the
//! user has allowed, since the server has no sandbox and could read any file of theirs.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use rmcp::schemars::{self, JsonSchema};
use rustix::fs::{Mode, OFlags, openat};
use serde::Deserialize;

use crate::fleet::job::AttachedFile;
use crate::ops::folders::SubfolderPath;
use crate::protocol::{Fault, FaultCode};
use crate::text::{format_bytes, truncate};

/// The most bytes in all of one call's attachments, which are held in memory.
const BYTES_LIMIT: usize = 64 << 20;

/// Give `name` with `text` or `base64`; or `path` alone.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
pub struct AttachmentParams {
    name: Option<String>,
    text: Option<String>,
    base64: Option<String>,
    /// A file of this machine, in a folder that the user has allowed.
    path: Option<String>,
}

pub fn read(
    attachments: Vec<AttachmentParams>,
    allowed: &[PathBuf],
) -> Result<Vec<AttachedFile>, Fault> {
    let mut bytes_left = BYTES_LIMIT;
    let read_one = |AttachmentParams { name, text, base64, path }| {
        let file = match (name, text, base64, path) {
            (Some(name), Some(text), None, None) => AttachedFile { name, bytes: text.into_bytes() },
            (Some(name), None, Some(encoded), None) => {
                let encoded: String = encoded.split_ascii_whitespace().collect();
                let bytes = data_encoding::BASE64.decode(encoded.as_bytes());
                let bytes =
                    bytes.map_err(|why| refusal(format!("`base64` is not valid: {why}")))?;
                AttachedFile { name, bytes }
            }
            (None, None, None, Some(path)) => read_allowed(&path, allowed)?,
            _ => {
                return Err(refusal("an attachment has `name` with `text` or `base64`, or `path`"));
            }
        };
        bytes_left = bytes_left.checked_sub(file.bytes.len()).ok_or_else(|| {
            let limit = format_bytes(BYTES_LIMIT as u64);
            Fault::new(FaultCode::TooLarge, format!("a call can have {limit} attached"))
        })?;
        Ok(file)
    };
    attachments.into_iter().map(read_one).collect()
}

fn read_allowed(path: &str, allowed: &[PathBuf]) -> Result<AttachedFile, Fault> {
    let shown = truncate(path, 200);
    // A missing file gets the same error, which so tells nothing about other folders.
    let (folder, inner) = locate(Path::new(path), allowed).ok_or_else(|| {
        refusal(format!("{shown:?} is not an unhidden file in a folder that you may attach from"))
            .hint("give its `name` and `text`; or the user can allow a folder with --allow-attach")
    })?;
    let bytes = read_beneath(&folder, inner.as_str());
    let bytes = bytes.map_err(|error| refusal(format!("cannot attach {shown:?}: {error}")))?;
    let name = inner.as_str().rsplit('/').next().unwrap_or_default().to_owned();
    Ok(AttachedFile { name, bytes })
}

/// The allowed folder in which the file really is, and its path from there.
fn locate(path: &Path, allowed: &[PathBuf]) -> Option<(PathBuf, SubfolderPath)> {
    let path = path.canonicalize().ok()?;
    allowed.iter().find_map(|folder| {
        // With `./` before it, a folder named `@` is not taken for the workspace.
        let inner = format!("./{}", path.strip_prefix(folder).ok()?.to_str()?);
        Some((folder.clone(), inner.parse().ok()?))
    })
}

/// Follows no link, since the agent may put one in place after the path has been checked.
fn read_beneath(folder: &Path, inner: &str) -> io::Result<Vec<u8>> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let mut file = File::from(rustix::fs::open(folder, flags, Mode::empty())?);
    for name in Path::new(inner) {
        file = openat(&file, name, flags, Mode::empty())?.into();
    }
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    file.take(BYTES_LIMIT as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn refusal(message: impl Into<String>) -> Fault {
    Fault::new(FaultCode::BadRequest, message)
}
