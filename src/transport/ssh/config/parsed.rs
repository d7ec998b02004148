//! Applies the `Host` and `Include` lines of ssh_config without running `ssh`. The result shows
//! which hosts can share one run of `ssh -G`, and replaces `ssh -G` on a machine without it.

use std::io;
use std::path::{Path, PathBuf};

use super::account::LocalAccount;
use super::resolved::SshConfigLine;
use super::tree::{SshConfigFile, SshConfigStatement, SshConfigTree};
use crate::protocol::Fault;
use crate::transport::ssh::{SshConfigSource, SshTarget};

#[derive(Default)]
pub struct ParsedConfig {
    pub tree: SshConfigTree,
    /// The first line that only `ssh` can apply, and where it is.
    pub unsupported_line: Option<String>,
    /// Whether a host's settings can change while the files do not, as under `Match exec`.
    pub is_volatile: bool,
    /// Every HostKeyAlgorithms, since `ssh -G` does not say whether its list is the default.
    pub host_key_settings: Vec<String>,
    /// Whether any line turns on UseKeychain, which `ssh -G` does not print.
    pub uses_keychain: bool,
    /// Whether `Match final` asks for a second pass, under the host's real name.
    has_final: bool,
}

impl ParsedConfig {
    pub fn read(config: &SshConfigSource, account: &LocalAccount) -> Result<Self, Fault> {
        let tree = SshConfigTree::read(config, account)?;
        let mut files = Self::default();
        tree.roots.iter().for_each(|file| files.examine(file));
        Ok(Self { tree, ..files })
    }

    /// The lines for `target`, with `hostname` first. Wrong if there is an `unsupported_line`.
    pub fn apply(&self, target: &SshTarget) -> Vec<SshConfigLine> {
        let mut lines = Vec::new();
        lines.extend(target.user.iter().map(|user| SshConfigLine::new("user", user)));
        lines.extend(target.port.iter().map(|port| SshConfigLine::new("port", port)));
        let identity_file = target.identity_file.as_deref().map(Path::display);
        lines.extend(identity_file.map(|path| SshConfigLine::new("identityfile", path)));
        let roots = &self.tree.roots;
        apply_files(roots, &target.host, ConfigPass::First, &mut lines);
        let hostname = match lines.iter().find(|line| line.key == "hostname") {
            Some(line) => {
                let parts = line.value().split("%%").map(|part| part.replace("%h", &target.host));
                parts.collect::<Vec<_>>().join("%")
            }
            None => target.host.clone(),
        };
        // An IPv6 zone keeps its case.
        let hostname =
            if hostname.contains(':') { hostname } else { hostname.to_ascii_lowercase() };
        if self.has_final {
            apply_files(roots, &hostname, ConfigPass::Final, &mut lines);
        }
        lines.retain(|line| line.key != "hostname");
        lines.insert(0, SshConfigLine::new("hostname", hostname));
        lines
    }

    /// Copies the files into `folder` without byte-order marks. Returns the path to pass with `-F`.
    pub fn copy_clean(&self, folder: &Path) -> io::Result<PathBuf> {
        let top = folder.join("ssh_config");
        std::fs::write(&top, include_copies(&self.tree.roots, folder, &mut 0)?)?;
        Ok(top)
    }

    fn examine(&mut self, file: &SshConfigFile) {
        for SshConfigStatement { text, number, line, included } in &file.statements {
            if line.key == "hostkeyalgorithms" {
                self.host_key_settings.push(line.value().to_owned());
            }
            self.uses_keychain |= line.key == "usekeychain"
                && ["yes", "true"].contains(&&*line.value().to_lowercase());
            if !self.understands(line) && self.unsupported_line.is_none() {
                self.unsupported_line =
                    Some(format!("`{}` at {}:{number}", text.trim(), file.path.display()));
            }
            included.iter().for_each(|file| self.examine(file));
        }
    }

    fn understands(&mut self, line: &SshConfigLine) -> bool {
        let words: Vec<_> = line.args.iter().map(|word| word.to_lowercase()).collect();
        let is_volatile = match &*line.key {
            "match" if words == ["all"] => return true,
            "match" if words == ["final", "all"] => {
                self.has_final = true;
                return true;
            }
            "match" => {
                words.iter().any(|word| word.contains("exec") || word.contains("localnetwork"))
            }
            "canonicalizehostname" if words != ["no"] && words != ["false"] => true,
            "include" if words.iter().any(|word| word.contains(['%', '$'])) => true,
            _ => return true,
        };
        self.is_volatile |= is_volatile;
        false
    }
}

#[derive(Clone, Copy, PartialEq)]
enum ConfigPass {
    First,
    Final,
}

fn apply_files(
    files: &[SshConfigFile],
    name: &str,
    pass: ConfigPass,
    lines: &mut Vec<SshConfigLine>,
) {
    for file in files {
        let mut active = true;
        for SshConfigStatement { line, included, .. } in &file.statements {
            match &*line.key {
                "host" => active = line.matches(name),
                "match" => active = line.args.len() == 1 || pass == ConfigPass::Final,
                "include" if active => apply_files(included, name, pass, lines),
                _ if active => lines.push(line.clone()),
                _ => {}
            }
        }
    }
}

/// Writes a copy of each file, and returns the `Include` lines for the copies.
fn include_copies(
    files: &[SshConfigFile],
    folder: &Path,
    copies: &mut usize,
) -> io::Result<String> {
    let mut includes = String::new();
    for SshConfigFile { statements, .. } in files {
        let mut text = String::new();
        let mut lines = 0;
        for statement @ SshConfigStatement { line, number, .. } in statements {
            // Keep the line numbers, so that an error from `ssh` points to the user's own line.
            text += &"\n".repeat(number - std::mem::replace(&mut lines, *number) - 1);
            if line.key == "include" && !line.value().contains(['%', '$']) {
                text += &include_copies(&statement.included, folder, copies)?;
            } else {
                text += &format!("{}\n", statement.text);
            }
        }
        *copies += 1;
        let path = folder.join(copies.to_string());
        std::fs::write(&path, text)?;
        std::fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
        includes += &format!("Include \"{}\"\n", path.display());
    }
    Ok(includes)
}
