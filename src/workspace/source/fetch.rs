//! `--repo`: fetches a repository into the cache of a host or of this machine, and returns what came.

use std::time::Duration;

use regex::bytes::{Captures, Regex};

use super::script::{CacheScript, ScriptFacts, ScriptListener};
use crate::clock;
use crate::protocol::{Fault, RepositorySource, RepositoryUrl, digest};
use crate::session::{HostConnection, LaunchFolder};
use crate::text::format_duration;
use crate::workspace::parse;

const STALLED: &str = "no progress in";

pub(super) struct FetchOptions<'a> {
    pub hold: &'a str,
    /// Where the script looks for a clone to borrow from.
    pub folder: LaunchFolder,
    /// The URL with its credentials. Only this machine is given them.
    pub login: Option<&'a RepositoryUrl>,
    /// Whether turns may start from a fetch that lacks a submodule or LFS content.
    pub accepts_missing: bool,
    /// The fetch is given up once git has shown no progress for this long.
    pub patience: Duration,
}

/// The ref in the cache from which the source's turns start.
pub(super) fn start_ref(source: &RepositorySource) -> String {
    format!("refs/fetched/{}", digest(&[source.reference.as_deref().unwrap_or("HEAD")]))
}

/// The last two parts of the URL's path, by which a host recognizes its own clone of the repository.
pub(super) fn url_ending(url: &RepositoryUrl) -> String {
    let identity = url.identity();
    let start = identity.rmatch_indices('/').nth(1).map_or(0, |(slash, _)| slash + 1);
    identity[start..].to_owned()
}

/// A warning for each thing that a fetch could not get.
pub(super) fn missing_parts(source: &RepositorySource, fetched: &ScriptFacts) -> Vec<String> {
    let warning =
        |part| format!("{}: cannot fetch {part}, so the task starts without it", source.url);
    fetched.all("missing").into_iter().map(warning).collect()
}

pub(super) fn is_stall(fault: &Fault) -> bool {
    fault.message.contains(STALLED)
}

pub(super) async fn fetch(
    connection: &HostConnection,
    source: &RepositorySource,
    options: FetchOptions<'_>,
) -> Result<ScriptFacts, Fault> {
    let mut script =
        CacheScript::new(&source.cache_name(), options.hold, include_str!("sh/fetch.sh"));
    if let Some(url) = options.login
        && let Some(credentials) = url.credentials()
    {
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        let server: Vec<_> = url.as_str().split('/').take(3).collect();
        script = (script.set("login_server", &server.join("/")))
            .set("login_user", &percent_decode(user))
            .set("login_password", &percent_decode(password))
            .call(["export", "login_user", "login_password"]);
    }
    let reference = source.reference.as_deref().unwrap_or("HEAD");
    let accepts_missing = if options.accepts_missing { "yes" } else { "" };
    let script = script.call(["open_cache", "sha1", &url_ending(&source.url)]).call([
        "fetch_repository",
        source.url.as_str(),
        reference,
        &start_ref(source),
        accepts_missing,
    ]);
    let (script, mut listener) = ScriptListener::attach(script.in_folder(options.folder));
    let what = format!("cannot fetch {source}");
    let watch = async {
        let silent = |listener: &ScriptListener| {
            listener.fault(&format!("{what}: {STALLED} {}", format_duration(options.patience)))
        };
        let limit = options.patience;
        while clock::timeout(limit, listener.listen()).await.map_err(|_| silent(&listener))?? {}
        Ok(())
    };
    match tokio::try_join!(connection.run(script), watch)?.0.code {
        0 => Ok(ScriptFacts::parse(&listener.stdout)),
        _ => Err(listener.fault(&what)),
    }
}

fn percent_decode(text: &str) -> String {
    let escape = Regex::new("%([0-9A-Fa-f]{2})").expect("the pattern is valid");
    let byte = |found: &Captures| {
        data_encoding::HEXLOWER_PERMISSIVE.decode(&found[1]).expect("two hex digits are a byte")
    };
    parse::text(&escape.replace_all(text.as_bytes(), byte))
}
