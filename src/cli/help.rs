//! Lists the commands in `--help` under the tasks that they serve. clap has only one flat list.

use std::fmt::Write;

use clap::Command;
use clap::builder::StyledStr;

/// Each heading, and the names of its commands.
type CommandGroups = &'static [(&'static str, &'static [&'static str])];

const TOP_LEVEL: CommandGroups = &[
    (
        "Give work to Codex",
        &["turn", "job", "dashboard", "schedule", "deferred", "delegate", "threads"],
    ),
    ("Set up hosts", &["hosts", "preflight", "install", "uninstall", "login", "disconnect"]),
    ("Work on hosts", &["exec", "put", "get", "fetch", "overlap", "usage"]),
    (
        "Use a workspace that was made for codex-toys",
        &["workspace", "functions", "automation", "pack", "memories", "actions"],
    ),
    ("Connect other programs", &["mcp", "proxy", "app", "toybox", "completions"]),
];

const JOB: CommandGroups = &[
    ("Follow", &["list", "show", "wait", "watch", "log"]),
    ("Step in", &["steer", "approve", "deny", "reply", "attach", "cancel", "retry"]),
    ("Review and keep the changes", &["diff", "apply", "get", "commit", "merge"]),
    ("Publish them", &["push", "pr", "prs"]),
    ("Clean up", &["prune"]),
];

pub(super) fn with_grouped_commands(root: Command) -> Command {
    let root = group(root, "codex-fleet", TOP_LEVEL);
    root.mut_subcommand("job", |job| group(job, "codex-fleet job", JOB))
}

fn group(command: Command, path: &str, groups: CommandGroups) -> Command {
    let width = command.get_subcommands().map(|inner| inner.get_name().len()).max().unwrap_or(0);
    let style = *command.get_styles().get_header();
    let mut template = StyledStr::from("{about-with-newline}\n{usage-heading} {usage}\n\n");
    for (heading, names) in groups {
        // clap lays out each list, and the padding lines them up with each other.
        let listed = names.iter().filter_map(|name| command.find_subcommand(name)).map(|inner| {
            let about = inner.get_about().cloned().unwrap_or_default();
            Command::new(format!("{:width$}", inner.get_name())).about(about)
        });
        let mut list = Command::new("").subcommands(listed).help_template("{subcommands}");
        list = list.disable_help_subcommand(true).max_term_width(100);
        let _ = writeln!(template, "{style}{heading}:{style:#}\n{}", list.render_help().ansi());
    }
    template.push_str("{all-args}{after-help}");
    // With every command hidden, clap would leave `<COMMAND>` out of the usage line.
    let usage = format!("{path} [OPTIONS] <COMMAND>");
    command.override_usage(usage).help_template(template).mut_subcommands(|inner| inner.hide(true))
}
