//! Reads git's lists of changed files, in their `-z` forms. No I/O.

use crate::protocol::{Changes, FileChange};

/// How many files a result lists.
const FILE_LIMIT: usize = 1000;

/// The lines of `unwatched`, a NUL, and the output of `diff-tree -z --raw --numstat`.
pub(super) fn changes(text: &str) -> Changes {
    let mut fields = text.split('\0').peekable();
    let mut unwatched: Vec<_> =
        fields.next().unwrap_or_default().lines().map(str::to_owned).collect();
    unwatched.sort_unstable();
    unwatched.dedup();

    let mut files = Vec::new();
    while let Some(header) = fields.next_if(|field| field.starts_with(':')) {
        let mut path = || fields.next().unwrap_or_default().to_owned();
        let (status, renamed_from) =
            match header.rsplit(' ').next().and_then(|it| it.chars().next()) {
                Some('A') => ("added", None),
                Some('D') => ("deleted", None),
                Some('R') => ("renamed", Some(path())),
                _ => ("modified", None),
            };
        let status = status.to_owned();
        files.push(FileChange { path: path(), status, renamed_from, added: None, removed: None });
    }
    for (file, counted) in files.iter_mut().zip(counts(&mut fields)) {
        (file.added, file.removed) = (counted.added, counted.removed);
    }
    let more_files = files.len().saturating_sub(FILE_LIMIT);
    files.truncate(FILE_LIMIT);
    Changes { base_commit: None, files, more_files, unwatched }
}

/// The entries of a `--numstat -z`, up to an empty field. They have no status.
pub(super) fn counts<'a>(fields: &mut impl Iterator<Item = &'a str>) -> Vec<FileChange> {
    let mut entry = || {
        let mut parts = fields.next()?.splitn(3, '\t');
        let (added, removed) = (parts.next()?.parse().ok(), parts.next()?.parse().ok());
        let (renamed_from, path) = match parts.next()? {
            "" => (fields.next().map(str::to_owned), fields.next()?),
            path => (None, path),
        };
        Some(FileChange {
            path: path.to_owned(),
            status: String::new(),
            renamed_from,
            added,
            removed,
        })
    };
    std::iter::from_fn(&mut entry).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn odd_names_and_renames_are_read() {
        let listing = "data/\ndata/\n\0:0 1 a b A\0:a\tb\n\0:1 1 a b R90\0old\0new\0:1 1 a b M\0bin\0\
                       2\t0\t:a\tb\n\x001\t1\t\0old\0new\0-\t-\tbin\0";
        let changes = changes(listing);
        let files: Vec<_> = changes
            .files
            .iter()
            .map(|it| (it.path.as_str(), it.status.as_str(), it.renamed_from.as_deref(), it.added))
            .collect();
        assert_eq!(changes.unwatched, ["data/"]);
        assert_eq!(
            files,
            [
                (":a\tb\n", "added", None, Some(2)),
                ("new", "renamed", Some("old"), Some(1)),
                ("bin", "modified", None, None)
            ]
        );
    }
}
