//! Writes the archive of an upload into a shell's stdin, a piece at a time. Its functions block.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use bytes::Bytes;
use flate2::write::GzEncoder;
use tar::{Builder, EntryType, Header};

use super::listing::{FileInfo, FileKind, FileListing};
use super::local_files::{LocalFile, LocalFiles};
use super::shell::InputSender;
use crate::protocol::Fault;
use crate::session::TransferMeter;

const CHUNK_BYTES: usize = 64 << 10;

/// Each host's archive is compressed separately. At this level, one core keeps up with a fast uplink.
const GZIP_LEVEL: u32 = 2;

pub(super) struct UploadArchive {
    pub files: LocalFiles,
    pub staged: FileListing,
    /// The shell text that puts the files in place.
    pub steps: Vec<u8>,
    pub is_compressed: bool,
    pub meter: TransferMeter,
}

impl UploadArchive {
    /// A file that cannot be read becomes the fault of the shell, which then places nothing.
    pub fn send(&self, input: &InputSender) {
        let mut pipe = BufWriter::with_capacity(CHUNK_BYTES, InputWriter(input));
        let written = if self.is_compressed {
            pipe.write_all(b"archive gzip\n").and_then(|()| {
                let mut gzip = GzEncoder::new(&mut pipe, flate2::Compression::new(GZIP_LEVEL));
                self.write(&mut gzip).and_then(|()| gzip.try_finish())
            })
        } else {
            pipe.write_all(b"archive\n").and_then(|()| self.write(&mut pipe))
        };
        // Any other error says that the shell has ended, and the shell's exit gives the reason.
        if let Err(Ok(fault)) = written.and_then(|()| pipe.flush()).map_err(io::Error::downcast) {
            let _ = input.blocking_send(Err(fault));
        }
    }

    fn write(&self, writer: &mut dyn Write) -> io::Result<()> {
        let mut builder = Builder::new(writer);
        for (name, info) in &self.staged {
            let member = Path::new("new").join(name);
            if info.kind == FileKind::Folder {
                builder.append_data(
                    &mut header(EntryType::Directory, info),
                    member,
                    io::empty(),
                )?;
                continue;
            }
            let file = &self.files.entries[name];
            let appended = self.append(&mut builder, &member, file);
            appended.map_err(|error| io::Error::other(Fault::storage(&file.path, error)))?;
        }
        for (name, text) in [("steps", &self.steps[..]), ("whole", &[])] {
            let info = FileInfo { kind: FileKind::File, mode: 0o600, size: text.len() as u64 };
            builder.append_data(&mut header(EntryType::Regular, &info), name, text)?;
        }
        builder.finish()
    }

    fn append(
        &self,
        builder: &mut Builder<&mut dyn Write>,
        member: &Path,
        file: &LocalFile,
    ) -> io::Result<()> {
        if file.info.kind == FileKind::Link {
            let target = fs::read_link(&file.path)?;
            return append_link(builder, header(EntryType::Symlink, &file.info), member, &target);
        }
        let opened = File::open(&file.path)?;
        let contents = MeteredReader((&opened).take(file.info.size), &self.meter);
        let contents = io::BufReader::with_capacity(CHUNK_BYTES, contents);
        builder.append_data(&mut header(EntryType::Regular, &file.info), member, contents)?;
        file.check_unchanged(&opened)
    }
}

/// `Builder::append_link` tidies a short target, such as `a/./b`, and an exact copy must not.
fn append_link(
    builder: &mut Builder<&mut dyn Write>,
    mut header: Header,
    member: &Path,
    target: &Path,
) -> io::Result<()> {
    match header.set_link_name_literal(target.as_os_str().as_encoded_bytes()) {
        Ok(()) => builder.append_data(&mut header, member, io::empty()),
        Err(_) => builder.append_link(&mut header, member, target),
    }
}

fn header(kind: EntryType, info: &FileInfo) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(info.mode);
    header.set_size(info.size);
    header.set_uid(0);
    header.set_gid(0);
    header
}

struct InputWriter<'a>(&'a InputSender);

impl Write for InputWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sent = self.0.blocking_send(Ok(Bytes::copy_from_slice(bytes)));
        sent.map(|()| bytes.len()).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct MeteredReader<'a, R>(R, &'a TransferMeter);

impl<R: Read> Read for MeteredReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|length| self.1.advance(*length as u64))
    }
}
