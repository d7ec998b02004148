//! Copies files, folders and links to and from a host that has only `sh` and the usual tools.
//!
//! An [`Upload`] sends a [`LocalFiles`], which many hosts can share, and a [`Download`] fetches what
//! its patterns match. Both work in the same steps, in one shell on the host:
//!
//! 1. Each side lists its files, and hashes those of which the other has one of the same size.
//! 2. A plan says what differs, or refuses to replace a folder with a file or the reverse.
//! 3. What differs is streamed into a temporary folder at the destination.
//! 4. Only when all of it has come is it renamed into place. Nothing else there is removed.
//!
//! A link is copied as a link, and nothing is written through one that the caller has not named.

mod archive;
mod download;
mod listing;
mod local_files;
mod pattern;
mod plan;
mod shell;
mod upload;

pub use self::download::{Download, NamedLinks};
pub use self::local_files::{LocalFiles, sha256_of};
pub use self::pattern::FilePattern;
pub use self::plan::TransferSummary;
pub use self::upload::{CheckedUpload, Upload, UploadTarget};

/// Runs work that reads or writes files on a thread where it may block.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.expect("work on files does not panic")
}
