//! release

/// The major and minor version of OpenSSH.
pub type OpenSshRelease = (u32, u32);

/// The release that a version string or a log names, if it is OpenSSH's.
pub fn release(text: &str) -> Option<OpenSshRelease> {
    let version = text.split_once("OpenSSH_")?.1.trim_start_matches("for_Windows_");
    let mut numbers = version.split(|c: char| !c.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}
