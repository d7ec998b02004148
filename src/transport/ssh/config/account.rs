//! The name and home of the local account, for `~`, `%u` and `%d` in ssh_config.

use crate::transport::ssh::ControllerEnv;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LocalAccount {
    pub user: String,
    pub home: String,
}

impl LocalAccount {
    /// For when `ssh -G` does not report the account. OpenSSH itself ignores `HOME`.
    pub fn guess(env: &ControllerEnv) -> Self {
        let uid = rustix::process::getuid().as_raw().to_string();
        let listed = |field: usize| {
            let passwd = std::fs::read_to_string("/etc/passwd").ok()?;
            let line = passwd.lines().find(|line| line.split(':').nth(2) == Some(&uid))?;
            line.split(':').nth(field).map(str::to_owned)
        };
        let find =
            |name, field| env.get(name).cloned().or_else(|| listed(field)).unwrap_or_default();
        Self { user: find("USER", 0), home: find("HOME", 5) }
    }

    pub fn tilde(&self, path: &str) -> String {
        let own = path.strip_prefix('~').map(|rest| rest.strip_prefix(&self.user).unwrap_or(rest));
        match own.filter(|rest| rest.is_empty() || rest.starts_with('/')) {
            Some(rest) => format!("{}{rest}", self.home),
            None => path.to_owned(),
        }
    }
}
