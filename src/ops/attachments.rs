//! Reads the files of `--attach`, sends them to a host, and removes them there when nothing holds them.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tempfile::TempDir;

use super::transfer::{LocalFiles, Upload, UploadTarget, sha256_of};
use crate::protocol::{ATTACHMENTS_FOLDER, Attachment, Fault, FaultCode, STATE_PATH};
use crate::session::{HostConnection, LaunchFolder, ShellScript, TransferMeter, minify_shell};
use crate::text::format_bytes;
use crate::workspace::CacheHolder;

const COUNT_LIMIT: usize = 100;
const BYTES_LIMIT: u64 = 1 << 30;

/// Copies of some attachments, so that every host gets the same bytes even if a file is then edited.
pub struct AttachmentCopies {
    attachments: Vec<Attachment>,
    folder: TempDir,
}

/// Describes the files as they are now. One that is named twice is attached once.
pub fn read(paths: &[impl AsRef<Path>]) -> Result<Vec<Attachment>, Fault> {
    let too_much = |what: String| {
        Fault::new(FaultCode::TooLarge, format!("a prompt can have {what} attached"))
            .hint("copy more with `put`, and name the files in the prompt")
    };
    if paths.len() > COUNT_LIMIT {
        return Err(too_much(format!("{COUNT_LIMIT} files")));
    }
    let mut attachments: Vec<Attachment> = Vec::new();
    for path in paths.iter().map(AsRef::as_ref) {
        let refuse = |error: io::Error| {
            Fault::new(FaultCode::BadRequest, format!("cannot attach {}: {error}", path.display()))
        };
        let metadata = fs::metadata(path).map_err(refuse)?;
        if !metadata.is_file() {
            return Err(refuse(io::Error::other("it is not a regular file"))
                .hint("`put` copies a folder, and what is piped in is added to the prompt"));
        } else if attachments.iter().map(|each| each.bytes).sum::<u64>() + metadata.len()
            > BYTES_LIMIT
        {
            return Err(too_much(format_bytes(BYTES_LIMIT)));
        }
        let attachment = describe(path, metadata.len()).map_err(refuse)?;
        if attachments.iter().all(|earlier| earlier.id() != attachment.id()) {
            attachments.push(attachment);
        }
    }
    Ok(attachments)
}

fn describe(path: &Path, bytes: u64) -> io::Result<Attachment> {
    let mut file = File::open(path)?.take(bytes);
    let mut start = Vec::new();
    (&mut file).take(12).read_to_end(&mut start)?;
    let sha256 = sha256_of(start.chain(file))?;
    let path = std::path::absolute(path)?.into_os_string().into_string();
    let path = path.map_err(|_| io::Error::other("its path is not UTF-8"))?;
    Ok(Attachment { path, bytes, sha256, is_image: is_image(&start) })
}

/// Whether a file that starts so is in a format that models take: PNG, JPEG, GIF or WebP.
fn is_image(start: &[u8]) -> bool {
    let signatures: [&[u8]; 4] = [b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff", b"GIF87a", b"GIF89a"];
    signatures.iter().any(|signature| start.starts_with(signature))
        || (start.starts_with(b"RIFF") && start.ends_with(b"WEBP"))
}

impl AttachmentCopies {
    /// Fails if a file no longer starts with the bytes that were attached.
    pub fn make(attachments: Vec<Attachment>) -> Result<Self, Fault> {
        let folder = tempfile::tempdir()
            .and_then(|folder| File::create(folder.path().join("hold")).map(|_| folder));
        let folder = folder.map_err(|error| Fault::storage("TMPDIR".as_ref(), error))?;
        for attachment in &attachments {
            let copied = copy(attachment, &folder.path().join(attachment.id()));
            copied.map_err(|error| Fault::storage(attachment.path.as_ref(), error))?;
        }
        Ok(Self { attachments, folder })
    }

    /// Sends what the host lacks. The host keeps the files until `holder` is released.
    pub async fn send(
        &self,
        connection: &HostConnection,
        holder: &CacheHolder,
        meter: &TransferMeter,
    ) -> Result<(), Fault> {
        let mut files = LocalFiles::default();
        for attachment in &self.attachments {
            let id = attachment.id();
            let folder = Path::new(ATTACHMENTS_FOLDER);
            files.add(&self.folder.path().join(&id), &folder.join(attachment.stored_path()))?;
            let hold = folder.join(id).join("holds").join(holder.name());
            files.add(&self.folder.path().join("hold"), &hold)?;
        }
        let target = UploadTarget::Inside(format!("~/{STATE_PATH}"));
        Upload { files: &files, target, compresses: true, meter }.send(connection).await.map(drop)
    }
}

fn copy(attachment: &Attachment, path: &Path) -> io::Result<()> {
    let mut copy = File::options().read(true).write(true).create_new(true).open(path)?;
    copy.set_permissions(PermissionsExt::from_mode(0o400))?;
    io::copy(&mut File::open(&attachment.path)?.take(attachment.bytes), &mut copy)?;
    copy.rewind()?;
    match sha256_of(copy)? == attachment.sha256 {
        true => Ok(()),
        false => Err(io::Error::other("it has changed since it was attached")),
    }
}

/// Ends the holds of `holders` on the host, and removes every attachment that then has none.
pub async fn release(connection: &HostConnection, holders: &[CacheHolder]) -> Result<(), Fault> {
    let steps = minify_shell(include_str!("attachments.sh"));
    let text = format!("folder=\"$HOME/{STATE_PATH}/{ATTACHMENTS_FOLDER}\"\n{steps}");
    let names: String = holders.iter().map(|holder| holder.name() + "\n").collect();
    let script = ShellScript::raw_shell(text).in_folder(LaunchFolder::Any).input(names.into());
    let output = connection.run(script).await?;
    output.checked(FaultCode::Storage, "cannot remove the attachments").map(drop)
}
