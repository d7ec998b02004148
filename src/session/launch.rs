//! Builds the launch script for a host's `sh`. The script sets the environment, enters the
//! workspace, picks the toybox, prints a report, and then starts a toybox, Codex or another script.

use std::fmt::Write;
use std::path::Path;
use std::sync::LazyLock;

use super::recall::PathNote;
use super::report::LaunchFacts;
use crate::protocol::{CODEX_PATH, INSTALL_PATH, LaunchSettings, STATE_PATH, ToyboxChoice};
use crate::text::{quote, quote_all, quote_path};

/// Every process of a turn has the turn's id in this variable, so that it can be found later.
pub const TURN_VARIABLE: &str = "CODEX_FLEET_TURN";

/// The value of [`TURN_VARIABLE`] as one shell word. A turn's id is unique only within one home.
pub fn turn_mark(id: &str) -> String {
    format!("\"$HOME:\"{}", quote(id))
}

pub fn mark_functions() -> &'static str {
    static FUNCTIONS: LazyLock<String> = LazyLock::new(|| minify_shell(include_str!("mark.sh")));
    &FUNCTIONS
}

pub fn sqlite_home_functions() -> &'static str {
    static FUNCTIONS: LazyLock<String> =
        LazyLock::new(|| minify_shell(include_str!("sqlite_home.sh")));
    &FUNCTIONS
}

/// Removes any turn's mark from this process, so that its later children outlive that turn. They
/// must also be started without [`TURN_VARIABLE`].
pub fn clear_turn_mark() {
    #[cfg(target_os = "linux")]
    {
        use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
        let maximum = getrlimit(Resource::Locks).maximum;
        // Raising a soft limit to the hard one is always allowed.
        let _ = setrlimit(Resource::Locks, Rlimit { current: maximum, maximum });
    }
}

pub(super) struct LaunchPlan<'a> {
    pub launch: &'a LaunchSettings,
    pub marker: &'a str,
    pub path_source: PathSource<'a>,
    /// The codex-fleet to use when none is installed.
    pub own_program: Option<&'a Path>,
    pub folder: &'a LaunchFolder,
    pub turn: Option<&'a str>,
    pub action: LaunchAction<'a>,
    /// Whether a later command can use what this launch reports.
    pub is_kept: bool,
}

#[derive(Clone, Copy)]
pub(super) enum PathSource<'a> {
    /// This process's PATH, which on the local host is the user's own.
    Inherited,
    AskShell,
    /// The PATH that an earlier launch reported.
    Known(&'a str),
    /// The PATH that an earlier command found, if it still fits.
    Recalled(&'a PathNote),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum LaunchFolder {
    #[default]
    Workspace,
    /// Absolute, under `~`, or relative to the workspace.
    Path(String),
    /// Absolute or relative to the workspace. Must resolve to an unhidden folder inside it.
    Within(String),
    /// Wherever the shell starts, so that a missing workspace does not matter.
    Any,
}

impl LaunchFolder {
    pub fn from_workspace(path: Option<&str>) -> Self {
        path.map_or(Self::Workspace, |path| Self::Path(path.to_owned()))
    }
}

/// Which kinds of toybox to start. The script reports any other kind and exits.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum WantedToybox {
    Any,
    Builtin,
    /// The shell does not exit, and can run another launch script.
    BuiltinOrStay,
}

/// The last step of the script, which is a function of `launch.sh`.
#[derive(Clone, Copy)]
pub(super) enum LaunchAction<'a> {
    Serve {
        subcommand: &'a str,
        wanted: WantedToybox,
    },
    /// Starts the built-in toybox only if the launch finds these facts again, and gives it this line.
    ServeAssumed {
        facts: &'a LaunchFacts,
        first_call: &'a str,
    },
    Run {
        text: &'a str,
        awaits_start: bool,
    },
    Feed(&'a str),
    Stream {
        text: &'a str,
        awaits_start: bool,
    },
    /// Only reports. The shell then goes on to run what follows the script on its stdin.
    Stay,
}

impl LaunchPlan<'_> {
    /// The script starts with blank lines, in case a `read` in an rc file consumes some. The braces
    /// make the shell read the whole script before it runs any, which leaves stdin to the program.
    pub fn script(&self) -> String {
        static FUNCTIONS: LazyLock<String> =
            LazyLock::new(|| minify_shell(include_str!("launch.sh")));
        static LOGIN: LazyLock<String> = LazyLock::new(|| minify_shell(include_str!("login.sh")));
        let launch = self.launch;
        let mut script = format!("{}{{\n{}", "\n".repeat(8), *FUNCTIONS);
        let mut line = |text: String| writeln!(script, "{text}").expect("a String takes any text");

        line(format!("cf_marker={} cf_login_path=$PATH cf_stamp= cf_first_call=", self.marker));
        let codex = launch.codex_command.as_deref().unwrap_or("codex");
        line(format!("cf_codex={}", quote_path(codex)));
        line(format!("cf_toybox={}", quote_path(launch.toybox_command.as_deref().unwrap_or(""))));
        line(format!("cf_settings() {{\n{}}}", self.settings()));
        if let PathSource::Known(path) = self.path_source {
            line(format!("PATH={}", quote(path)));
        }
        let own_codex = format!("\"$HOME/{CODEX_PATH}/current/bin\"");
        match self.path_source {
            PathSource::Inherited => {}
            PathSource::Known(_) if launch.inherit_env.is_empty() => {}
            PathSource::Recalled(PathNote { login, found }) if launch.inherit_env.is_empty() => {
                line(format!(
                    "cf_recall_path {} {own_codex} || cf_environment",
                    quote_all([login, found])
                ));
            }
            _ => line(format!("cf_environment {}", quote_all(&launch.inherit_env))),
        }
        line("cf_path=$PATH; cf_settings".to_owned());
        // This comes after `cf_environment`, or the host would lose its profile's PATH with `install --codex`.
        line(format!("cf_prefer_codex {own_codex}"));
        if let Some(turn) = self.turn {
            line(format!("{}cf_mark_processes {}", mark_functions(), turn_mark(turn)));
        }

        if *self.folder != LaunchFolder::Any {
            line(format!("cf_enter cwd {}", quote_path(launch.cwd.as_deref().unwrap_or("."))));
        }
        line("cf_workspace=$PWD".to_owned());
        match self.folder {
            LaunchFolder::Path(path) => line(format!("cf_enter folder {}", quote_path(path))),
            LaunchFolder::Within(path) => line(format!("cf_enter_within {}", quote(path))),
            LaunchFolder::Workspace | LaunchFolder::Any => {}
        }

        let choice = match launch.toybox {
            ToyboxChoice::Auto => "auto".to_owned(),
            ToyboxChoice::Only(kind) => kind.to_string(),
        };
        let own = self.own_program.map_or("codex-fleet".into(), Path::to_string_lossy);
        line(format!("cf_choose {choice} \"$HOME/{INSTALL_PATH}\" {}", quote(&own)));
        let args = quote_all(app_server_args(&launch.codex_args));
        line(match self.action {
            LaunchAction::ServeAssumed { facts, first_call } => {
                let expected = quote(&format!("{} {}", facts.stamp, facts.cwd));
                format!(
                    "cf_stamp_toybox\n[ \"$cf_stamp $PWD\" = {expected} ] || cf_fail changed \"$cf_stamp\"\n\
                     cf_first_call={}\ncf_serve builtin toybox {args}",
                    quote(first_call)
                )
            }
            LaunchAction::Serve { subcommand, wanted } => {
                let wanted = match wanted {
                    WantedToybox::Any => "any",
                    WantedToybox::Builtin => "builtin",
                    WantedToybox::BuiltinOrStay => "builtin-or-stay",
                };
                let stamp = if self.is_kept { "cf_stamp_toybox\n" } else { "" };
                let state = format!("cf_state=\"$HOME/{STATE_PATH}\"");
                let sqlite = sqlite_home_functions();
                format!("{}{sqlite}{state}\n{stamp}cf_serve {wanted} {subcommand} {args}", *LOGIN)
            }
            LaunchAction::Run { text, awaits_start } => {
                format!("cf_without_terminal cf_run {} {awaits_start}", quote(text))
            }
            LaunchAction::Stay => "cf_ready_for_script".to_owned(),
            LaunchAction::Stream { text, awaits_start } => {
                format!("cf_without_terminal cf_stream {} {awaits_start}", quote(text))
            }
            LaunchAction::Feed(text) => format!("cf_without_terminal cf_feed {}", quote(text)),
        });
        script + "}\n"
    }

    fn settings(&self) -> String {
        let export = |(name, value)| format!("export {}\n", quote(&format!("{name}={value}")));
        let exports: String = self.launch.env.iter().map(export).collect();
        let prepend: String =
            self.launch.path_prepend.iter().map(|path| quote_path(path) + ":").collect();
        format!("{exports}export PATH={prepend}\"$PATH\"\n")
    }
}

/// Strips comment lines and indentation from shell source, so that less is sent to each host.
pub fn minify_shell(source: &str) -> String {
    let lines = source.lines().map(str::trim_start);
    let code = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
    code.flat_map(|line| [line, "\n"]).collect()
}

/// Rewrites the flags that `codex app-server` silently ignores as the `-c` settings that it obeys.
pub fn app_server_args(args: &[String]) -> Vec<String> {
    const SETTINGS: [(&str, &str, &str); 3] = [
        ("-s", "--sandbox", "sandbox_mode"),
        ("-a", "--ask-for-approval", "approval_policy"),
        ("-m", "--model", "model"),
    ];
    let mut rewritten = Vec::new();
    let mut args = args.iter();
    while let Some(arg) = args.next() {
        let setting = SETTINGS.iter().find_map(|&(short, long, key)| {
            let value = match arg.strip_prefix(long).or_else(|| arg.strip_prefix(short))? {
                "" => args.next()?,
                joined if arg.starts_with("--") => joined.strip_prefix('=')?,
                joined => joined.trim_start_matches('='),
            };
            Some(format!("{key}={}", serde_json::json!(value)))
        });
        match setting {
            Some(setting) => rewritten.extend(["-c".to_owned(), setting]),
            None => rewritten.push(arg.clone()),
        }
    }
    rewritten
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_that_the_app_server_ignores_become_settings() {
        for (given, sent) in [
            ("-s read-only", r#"-c sandbox_mode="read-only""#),
            (
                "--sandbox=read-only -anever",
                r#"-c sandbox_mode="read-only" -c approval_policy="never""#,
            ),
            ("--ask-for-approval never", r#"-c approval_policy="never""#),
            ("--search -c a=1 --sandboxed -s", "--search -c a=1 --sandboxed -s"),
        ] {
            let given: Vec<_> = given.split(' ').map(str::to_owned).collect();
            assert_eq!(app_server_args(&given).join(" "), sent);
        }
    }
}
