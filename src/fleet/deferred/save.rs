//! Writes collected results as Markdown files, `HOST/ID.md`, for `deferred collect --out`.

use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use crate::inventory::HostName;
use crate::protocol::Fault;
use crate::protocol::deferred::{DeferredRun, file_stem};
use crate::text::{one_line, printable};

/// Never replaces a file: if `ID.md` has different text, the result goes to `ID~2.md`, and so on.
pub(super) fn save(out: &Path, host: &HostName, runs: &[DeferredRun]) -> Result<(), Fault> {
    if runs.is_empty() {
        return Ok(());
    }
    let folder = out.join(host.as_str());
    fs::create_dir_all(&folder).map_err(|error| Fault::storage(&folder, error))?;
    for run in runs {
        let name = file_stem(&run.intent.id);
        let text = markdown(host, run);
        let name = name.trim_start_matches('.');
        for number in 1.. {
            let suffix = if number == 1 { String::new() } else { format!("~{number}") };
            let path = folder.join(format!("{name}{suffix}.md"));
            if write_new(&path, &text).map_err(|error| Fault::storage(&path, error))? {
                break;
            }
        }
    }
    sync_folder(&folder).map_err(|error| Fault::storage(&folder, error))
}

/// Returns false if the file already exists with different text.
fn write_new(path: &Path, text: &str) -> io::Result<bool> {
    match File::create_new(path) {
        Ok(mut file) => match file.write_all(text.as_bytes()) {
            Ok(()) => Ok(true),
            Err(error) => fs::remove_file(path).and(Err(error)),
        },
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            Ok(fs::read(path).is_ok_and(|old| old == text.as_bytes()))
        }
        Err(error) => Err(error),
    }
}

/// Syncs all the files at once, since a sync for each file would take most of the time.
fn sync_folder(folder: &Path) -> io::Result<()> {
    let folder = File::open(folder)?;
    #[cfg(target_os = "linux")]
    rustix::fs::syncfs(&folder)?;
    #[cfg(not(target_os = "linux"))]
    rustix::fs::sync();
    folder.sync_all()
}

fn markdown(host: &HostName, run: &DeferredRun) -> String {
    let intent = &run.intent;
    let mut page =
        format!("# {} on {host}\n\n- status: {}\n", one_line(&intent.id, 200), intent.status);
    let thread = run.output().and_then(|output| output["turn"]["threadId"].as_str());
    for (label, value) in
        [("due", Some(&*intent.run_at)), ("ended", Some(&intent.updated_at)), ("thread", thread)]
    {
        value.map(|value| writeln!(page, "- {label}: {}", one_line(value, 200)));
    }
    let other = run.output().filter(|_| run.answer().is_none() && intent.error.is_none());
    let sections = [
        (if intent.kind() == "turn" { "Prompt" } else { "Target" }, Some(intent.title())),
        ("Answer", run.answer()),
        ("Questions and warnings", Some(run.remarks().join("\n\n"))),
        ("Output", other.map(|output| format!("```json\n{output:#}\n```"))),
        ("Error", intent.error.clone()),
        ("Hint", run.hint.clone().map(String::from)),
    ];
    for (heading, text) in sections {
        let text = text.filter(|text| !text.is_empty());
        text.map(|text| write!(page, "\n## {heading}\n\n{}\n", printable(text.trim_end())));
    }
    page
}
