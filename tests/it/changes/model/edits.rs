//! Random repositories and random edits, as shell commands. The agent edits only the second line of a
//! shared file, and users only lines near its end, so the same commands give the right merge when they
//! are run in a plain folder.

use fastrand::Rng;

/// The user's ignored file has this text, which must never reach a patch or a commit.
pub const SECRET: &str = "hunter2";

const SHARED: [&str; 3] = ["shared1", "dir/shared2", "shared.dos"];
const NEW: [&str; 5] =
    ["new", "'dir/new file'", "\"./-o'd名%\"", "'line\nbreak'", "deep/er/new.dos"];

pub struct RepoFeatures {
    pub has_lfs: bool,
    pub has_filter: bool,
    pub has_submodule: bool,
}

/// How an edit by the agent must show in the results.
#[derive(Clone, Copy, PartialEq)]
pub enum EditKind {
    Change,
    Ignored,
    Cache,
    InSubmodule,
    Commit,
}

impl RepoFeatures {
    pub fn random(rng: &mut Rng) -> Self {
        Self {
            has_lfs: rng.u8(..8) == 0,
            has_filter: rng.u8(..4) == 0,
            has_submodule: rng.u8(..8) == 0,
        }
    }

    pub fn all() -> Self {
        Self { has_lfs: true, has_filter: true, has_submodule: true }
    }

    /// Writes the files of the first commit.
    pub fn first_files(&self) -> String {
        let filters =
            [(self.has_lfs, "*.bin filter=lfs -text"), (self.has_filter, "*2 filter=rot13")];
        let filters: Vec<_> =
            filters.iter().filter(|(is_on, _)| *is_on).map(|(_, line)| *line).collect();
        format!(
            r"mkdir dir data
            seq -f l%g 20 >shared1; seq -f l%g 20 >dir/shared2; seq -f l%g 20 | sed 's/$/\r/' >shared.dos
            seq 9 >Readme; echo gone >gone; echo turns >turns; echo x >data/x; printf '\0old' >blob
            echo old >model.bin; echo user >user; echo .env >.worktreeinclude
            printf '%s\n' .env out/ node_modules/ >.gitignore
            printf '%s\n' '*.dos text eol=crlf' '{}' >.gitattributes",
            filters.join("\n")
        )
    }
}

/// Settings and flags that must make no difference.
pub fn random_settings(rng: &mut Rng) -> String {
    let settings = [
        "git config core.autocrlf input",
        "git config core.safecrlf true",
        "git config core.ignoreCase true",
        "git config core.quotePath false",
        "git config core.logAllRefUpdates false; rm -rf .git/logs",
        "git config status.showUntrackedFiles no",
        "git config diff.noprefix true",
        "git update-index --split-index",
        "git update-index --assume-unchanged shared1",
        "git update-index --skip-worktree dir/shared2",
    ];
    let chosen: Vec<_> = settings.into_iter().filter(|_| rng.u8(..4) == 0).collect();
    chosen.join("\n")
}

/// Uncommitted work of a user's.
pub fn user_edit(rng: &mut Rng) -> String {
    let word = format!("user{}", rng.u32(..));
    match rng.u8(..4) {
        0 => format!("mkdir -p notes; echo {word} >>notes/{}", rng.u8(..2)),
        1 => format!("echo {word} >>user"),
        _ => set_line(rng.choice(SHARED).unwrap(), rng.u8(16..19), &word),
    }
}

/// An edit that comes with another branch.
pub fn upstream_edit(rng: &mut Rng) -> String {
    set_line(rng.choice(SHARED).unwrap(), 10, &format!("upstream{}", rng.u32(..)))
}

pub fn agent_edit(rng: &mut Rng, features: &RepoFeatures) -> (EditKind, String) {
    let word = format!("agent{}", rng.u32(..));
    let shared = rng.choice(SHARED).unwrap();
    let new = rng.choice(NEW).unwrap();
    let command = match rng.u8(..22) {
        0..4 => set_line(shared, 2, &word),
        4 => set_line(shared, 2, "l2"),
        5..8 if new.ends_with(".dos") => format!(r"mkdir -p deep/er; printf '{word}\r\n' >>{new}"),
        5..8 => format!("echo {word} >>{new}"),
        8 => format!("rm -f {new} gone"),
        9 => "if [ -e Readme ]; then mv Readme README; else mv README Readme; fi".to_owned(),
        10 => format!("chmod {} {shared}", rng.choice(["+x", "+x", "a-x"]).unwrap()),
        11 => format!(r"printf '\0{word}' >blob"),
        12 | 13 => format!("echo {word} >{}.bin", rng.choice(["model", "new"]).unwrap()),
        14 => "rm -rf data; ln -s dir data".to_owned(),
        15 => format!(
            "rm -rf turns data; mkdir turns data; echo {word} >turns/inside; echo y >data/x"
        ),
        16 => format!("rm -rf turns; echo {word} >turns"),
        17 => "sed -i /env/d .gitignore".to_owned(),
        18 => return (EditKind::Ignored, format!("mkdir -p out; echo {word} >>out/report")),
        19 if features.has_submodule => {
            return (EditKind::InSubmodule, format!("echo {word} >>lib/code"));
        }
        19 => {
            return (
                EditKind::Cache,
                format!("mkdir -p node_modules; echo {word} >node_modules/x"),
            );
        }
        _ => {
            return (
                EditKind::Commit,
                "git add -A; git commit -q --allow-empty -m agent".to_owned(),
            );
        }
    };
    (EditKind::Change, command)
}

fn set_line(file: &str, line: u8, word: &str) -> String {
    format!("sed -i '{line}s/^[a-z0-9]*/{word}/' {file}")
}
