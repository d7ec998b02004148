//! Writes collected results as Markdown files, `HOST/ID.md`, for `deferred collect --out`.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use crate::inventory::HostName;
use crate::protocol::Fault;
use crate::protocol::deferred::{DeferredRun, PackedRun, file_stem};
use crate::text::{one_line, printable};

/// Never replaces a file: if `ID.md` has different text, the result goes to `ID~2.md`, and so on.
pub(super) fn save(out: &Path, host: &HostName, runs: &[PackedRun]) -> Result<(), Fault> {
    if runs.is_empty() {
        return Ok(());
    }
    let folder = out.join(host.as_str());
    fs::create_dir_all(&folder).map_err(|error| Fault::storage(&folder, error))?;
    for run in runs.iter().map(PackedRun::unpack) {
        let name = file_stem(&run.intent.id);
        let text = markdown(host, &run);
        let name = name.trim_start_matches('.');
        for number in 1.. {
            let suffix = if number == 1 { String::new() } else { format!("~{number}") };
            let path = folder.join(format!("{name}{suffix}.md"));
            if ensure_written(&path, &text).map_err(|error| Fault::storage(&path, error))? {
                break;
            }
        }
    }
    sync_folder(&folder).map_err(|error| Fault::storage(&folder, error))
}

/// Creates the file unless it exists. Returns whether it holds `text`, whoever wrote it.
fn ensure_written(path: &Path, text: &str) -> io::Result<bool> {
    match File::create_new(path) {
        Ok(mut file) => {
            let written = file.write_all(text.as_bytes());
            written.map(|()| true).or_else(|error| fs::remove_file(path).and(Err(error)))
        }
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
    let id = one_line(&intent.id, 200);
    let mut page = format!("# {id} on {host}\n\n- status: {}\n", intent.status);
    page += &format!("- due: {}\n", one_line(&intent.run_at, 200));
    page += &format!("- ended: {}\n", one_line(&intent.updated_at, 200));
    if let Some(thread) = run.output().and_then(|output| output["turn"]["threadId"].as_str()) {
        page += &format!("- thread: {}\n", one_line(thread, 200));
    }
    // The output is shown as JSON only if there is neither an answer nor an error to show.
    let raw_output = run.output().filter(|_| run.answer().is_none() && intent.error.is_none());
    let sections = [
        (if intent.kind() == "turn" { "Prompt" } else { "Target" }, Some(intent.title())),
        ("Answer", run.answer()),
        ("Questions and warnings", Some(run.remarks().join("\n\n"))),
        ("Output", raw_output.map(|output| format!("```json\n{output:#}\n```"))),
        ("Error", intent.error.clone()),
        ("Hint", run.hint.clone().map(String::from)),
    ];
    for (heading, text) in sections {
        if let Some(text) = text.filter(|text| !text.is_empty()) {
            page += &format!("\n## {heading}\n\n{}\n", printable(text.trim_end()));
        }
    }
    page
}
