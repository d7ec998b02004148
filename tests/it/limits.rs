//! Input far past a limit is refused by name, before it can fill a small memory.

use testbed::{FinishedCommand, HostSet, codex_fleet};

/// In KiB. Every input below would need far more, or has no end.
const MEMORY: u32 = 1 << 20;

#[test]
fn past_a_limit_input_is_refused_under_a_memory_cap() {
    let hosts = HostSet::new(1);
    let laptop = &hosts[0];
    laptop.write("ranges.toml", "[hosts.'r[1-99999]n[1-99999]']");
    laptop.write("heavy.toml", format!("[hosts.'n[1-99999]']\ncwd = '{}'", "x".repeat(1 << 20)));
    laptop.write("ranges.txt", "n[1-99999]\n".repeat(10_000));
    laptop.write("tasks.txt", "x\n".repeat(100_001));
    laptop.sh("truncate -s 8G huge");
    let loops = "{% for a in range(9999) %}{% for b in range(9999) %}";
    laptop.write("idle.j2", format!("{loops}{{% endfor %}}{{% endfor %}}"));
    laptop.write("long.j2", format!("{loops}{}{{% endfor %}}{{% endfor %}}", "x".repeat(9999)));
    for (line, limit) in [
        ("--ssh n[1-99999999999] exec true", "100000 names"),
        ("-i ranges.toml exec true", "100000 names"),
        ("-i heavy.toml exec true", "256 MiB"),
        ("-i /dev/zero exec true", "8 MiB"),
        ("hosts import ranges.txt", "100000 hosts"),
        ("hosts import /dev/zero", "128 MiB"),
        ("turn run --prompt-file /dev/zero", "4 MiB"),
        ("turn run --tasks /dev/zero", "64 MiB"),
        ("turn run --tasks tasks.txt", "100000 tasks"),
        ("turn run x --attempts 99999999999", "100000 tasks"),
        ("turn run --template --prompt-file idle.j2", "1000000 steps"),
        ("turn run --template --prompt-file long.j2", "1048576 characters"),
        ("turn run x --output-schema /dev/zero", "16 MiB"),
        ("app config/read --params-file /dev/zero", "16 MiB"),
        ("install --binary huge", "256 MiB"),
    ] {
        let mut command = laptop.command("sh");
        command.args(["-c", &format!(r#"ulimit -d {MEMORY} && exec "$@""#), "sh"]);
        command.arg(codex_fleet()).arg("--dry-run").args(line.split(' '));
        FinishedCommand::of(&mut command).exits(2).warns(limit);
    }
}
