//! Turns the text of a ProxyCommand into the command that we run.

use tokio::process::Command;

use super::ControllerEnv;

/// In the helper, this variable names the folder of the command for which it logs in.
pub const FOLDER_VARIABLE: &str = "CODEX_FLEET_COMMAND_FOLDER";

/// Runs a ProxyCommand in the user's shell, as `ssh` does.
pub fn in_shell(command_line: &str, env: &ControllerEnv) -> Command {
    let shell = env.get("SHELL").filter(|shell| !shell.is_empty());
    let mut command = Command::new(shell.map_or("/bin/sh", String::as_str));
    let unquieted = without_quiet(command_line);
    let script = format!("exec {}", unquieted.as_deref().unwrap_or(command_line));
    command.args(["-c", &script]).env_clear().envs(env);
    enter_folder(&mut command, env);
    command
}

/// Has a ProxyCommand start in the folder of the user's command, as it would under `ssh`.
pub fn enter_folder(command: &mut Command, env: &ControllerEnv) {
    if let Some(folder) = env.get(FOLDER_VARIABLE) {
        command.current_dir(folder).env_remove(FOLDER_VARIABLE);
    }
}

/// If the command is an `ssh`, the same command with `-q` and `LogLevel` overridden. A quiet `ssh`
/// ends alike whether its bastion refused the login or one host is down. Only a refusal is shared
/// between hosts, and one that every host repeats can get this machine blocked.
pub fn without_quiet(command_line: &str) -> Option<String> {
    let (program, arguments) = command_line.split_once(' ')?;
    if program.rsplit('/').next() != Some("ssh") {
        return None;
    }
    let mut words = vec![program.to_owned(), "-oLogLevel=INFO".to_owned()];
    let mut plain_words = 0;
    let mut is_option_value = false;
    for word in arguments.split(' ') {
        let is_value = std::mem::take(&mut is_option_value);
        // The first plain word is the destination, and the second starts the remote command.
        let Some(flags) = word.strip_prefix('-').filter(|_| !is_value && plain_words < 2) else {
            plain_words += usize::from(!is_value && !word.is_empty());
            words.push(word.to_owned());
            continue;
        };
        let with_value = flags.trim_start_matches(|flag| FLAGS_WITHOUT_VALUE.contains(flag));
        let switches = flags[..flags.len() - with_value.len()].replace('q', "");
        is_option_value = with_value.len() == 1 && with_value != "-";
        if !switches.is_empty() || !with_value.is_empty() {
            words.push(format!("-{switches}{with_value}"));
        }
    }
    Some(words.join(" "))
}

const FLAGS_WITHOUT_VALUE: &str = "1246AaCfGgKkMNnqsTtVvXxYy";

#[test]
fn only_the_quiet_flag_of_ssh_itself_is_removed() {
    for (given, arguments) in [
        ("ssh -q -W a:22 b", "-W a:22 b"),
        ("ssh -AqW a:22 b", "-AW a:22 b"),
        ("ssh -F q -lq  b -W a:22 -q", "-F q -lq  b -W a:22"),
        ("ssh -q b nc -q 0 a 22", "b nc -q 0 a 22"),
    ] {
        assert_eq!(without_quiet(given), Some(format!("ssh -oLogLevel=INFO {arguments}")));
    }
    assert_eq!(without_quiet("tsh proxy ssh -q a"), None);
}
