//! Reads the release of OpenSSH from a server's version string or from the log of `ssh`.

/// The major and minor version.
pub type OpenSshRelease = (u32, u32);

pub fn release(text: &str) -> Option<OpenSshRelease> {
    let version = text.split_once("OpenSSH_")?.1.trim_start_matches("for_Windows_");
    let mut numbers = version.split(|c: char| !c.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}
