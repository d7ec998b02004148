//! Checks the rules that `docs/architecture.md` gives for the layout of `src`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use regex::Regex;

/// A module may import only from the layers before its own.
const LAYERS: [&[&str]; 11] = [
    &["text", "atomic", "clock"],
    &["protocol"],
    &["transport", "machine"],
    &["session", "inventory"],
    &["codex", "workspace"],
    &["turn", "journal"],
    &["ops", "toybox"],
    &["fleet"],
    &["mcp", "web"],
    &["cli"],
    &["lib", "main"],
];

/// The code of each Rust file, without its comments and tests, by its path from `src`.
fn sources() -> BTreeMap<PathBuf, String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let paths = glob::glob(&format!("{}/**/*.rs", glob::Pattern::escape(root.to_str().unwrap())));
    let read = |path: PathBuf| {
        let text = std::fs::read_to_string(&path).unwrap();
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let lines = code.split_inclusive('\n').filter(|line| !line.trim_start().starts_with("//"));
        (path.strip_prefix(&root).unwrap().to_owned(), lines.collect())
    };
    let paths = paths.unwrap().map(Result::unwrap).filter(|path| !path.ends_with("tests.rs"));
    let sources: BTreeMap<_, _> = paths.map(read).collect();
    assert!(sources.contains_key(Path::new("lib.rs")));
    sources
}

/// The first group of each match of `pattern`.
fn captures<'a>(pattern: &Regex, text: &'a str) -> Vec<&'a str> {
    pattern.captures_iter(text).map(|found| found.get(1).unwrap().as_str()).collect()
}

/// The files that define each type name.
fn definitions(sources: &BTreeMap<PathBuf, String>) -> BTreeMap<&str, Vec<&Path>> {
    let definition =
        Regex::new(r"(?m)^(?: *(?:pub\S* )?(?:struct|enum|trait)|(?:pub\S* )?type) (\w+)").unwrap();
    let mut files = BTreeMap::<_, Vec<_>>::new();
    for (path, code) in sources {
        for name in captures(&definition, code) {
            files.entry(name).or_default().push(path.as_path());
        }
    }
    files
}

#[test]
fn imports_point_down_and_only_the_command_line_prints() {
    let layer = |module: &str| LAYERS.iter().position(|layer| layer.contains(&module)).unwrap();
    let import = Regex::new(r"crate::(\w+)::").unwrap();
    for (path, code) in sources() {
        let module = path.iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs");
        for used in captures(&import, &code) {
            assert!(used == module || layer(used) < layer(module), "{path:?} imports {used}");
        }
        for call in ["println!", "print!", "env::var", "process::exit"] {
            assert!(!code.contains(call) || layer(module) >= layer("cli"), "{path:?} calls {call}");
        }
    }
}

#[test]
fn no_two_types_have_the_same_name() {
    let sources = sources();
    let mut repeated = definitions(&sources);
    repeated.retain(|_, files| files.len() > 1);
    assert!(repeated.is_empty(), "{repeated:#?}");
}

/// An import is found by the name of the sibling's module, or of a type that the sibling defines.
#[test]
fn the_files_of_a_folder_do_not_import_each_other_in_a_circle() {
    let sources = sources();
    let definitions = definitions(&sources);
    let word = Regex::new(r"(\w+)").unwrap();
    let mut imports = BTreeMap::<_, BTreeSet<_>>::new();
    for (path, code) in sources.iter().filter(|(path, _)| !path.ends_with("mod.rs")) {
        let folder = path.parent().unwrap();
        let parent = folder.to_str().unwrap().replace('/', "::");
        let import =
            Regex::new(&format!(r"(use (?:super|crate::{parent})::[^;]*|super::\w+)")).unwrap();
        for name in captures(&import, code).into_iter().flat_map(|text| captures(&word, text)) {
            let by_type = definitions.get(name).map(|files| files[0].to_owned());
            let imported = by_type.unwrap_or_else(|| folder.join(format!("{name}.rs")));
            if imported != *path && imported.parent() == Some(folder) {
                imports.entry(path.clone()).or_default().insert(imported);
            }
        }
    }
    assert!(!imports.is_empty());

    // A file that imports none of the remaining files is in no circle. Remove those until none is left.
    while let Some((leaf, _)) =
        imports.iter().find(|(_, used)| !used.iter().any(|file| imports.contains_key(file)))
    {
        imports.remove(&leaf.clone());
    }
    assert!(imports.is_empty(), "these files are in a circle, or import one: {imports:#?}");
}
