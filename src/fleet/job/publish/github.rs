//! Finds, creates and edits pull requests with the user's `gh`. It writes one at a time, at the pace
//! that GitHub asks for, and makes every call wait when GitHub says to back off.

use std::process::Stdio;
use std::sync::Mutex;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::description::PullRequestText;
use crate::fleet::WorkContext;
use crate::protocol::{Fault, FaultCode, RepositoryUrl};
use crate::text::{format_duration, format_utc, one_line};

/// GitHub asks for a second between writes, and for a minute, doubled each time, after a refusal that
/// names no time.
const WRITE_PAUSE: Duration = Duration::from_secs(1);
const FIRST_BACKOFF: SignedDuration = SignedDuration::from_mins(1);

/// A longer back-off ends the command, which the user can run again later.
const LONGEST_BACKOFF: Duration = Duration::from_mins(10);

#[derive(Default)]
pub(super) struct GitHubClient {
    backoff_end: Mutex<Timestamp>,
    /// When the next write may start. It is locked during a write.
    next_write: tokio::sync::Mutex<Option<tokio::time::Instant>>,
}

/// `HOST/OWNER/NAME`.
pub(super) struct GitHubRepository(String);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PullRequestKind {
    Ready,
    Draft,
}

#[derive(Clone, Debug, Serialize)]
pub struct PullRequest {
    pub number: u64,
    pub url: String,
    pub state: PullRequestState,
    pub checks: CheckCounts,
    /// `approved`, `changes_requested` or `review_required`.
    pub review: Option<String>,
    #[serde(skip)]
    pub(super) body: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all(serialize = "lowercase", deserialize = "UPPERCASE"))]
#[strum(serialize_all = "lowercase")]
pub enum PullRequestState {
    Open,
    Draft,
    Merged,
    Closed,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct CheckCounts {
    pub passed: usize,
    pub failed: usize,
    pub pending: usize,
}

/// An entry of `gh pr list --json`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ListedPullRequest {
    number: u64,
    url: String,
    state: PullRequestState,
    body: String,
    is_draft: bool,
    is_cross_repository: bool,
    review_decision: String,
    status_check_rollup: Option<Vec<ListedCheck>>,
}

/// A check run has a `conclusion`, and a commit status has a `state`.
#[derive(Deserialize)]
struct ListedCheck {
    #[serde(default, alias = "state")]
    conclusion: String,
}

impl PullRequestState {
    pub fn is_open(self) -> bool {
        matches!(self, Self::Open | Self::Draft)
    }
}

impl GitHubRepository {
    /// Fails unless the URL is that of a repository on github.com, or on a server to which `gh` is
    /// logged in. `gh` would send an enterprise token to any other.
    pub async fn of(url: &RepositoryUrl) -> Result<Self, Fault> {
        let mut identity = url.identity();
        // A server's name without a dot may be a short form from git's `insteadOf`.
        if !identity.split('/').next().unwrap_or_default().contains('.')
            && let Ok(Ok(full)) =
                run("git", &["ls-remote", "--get-url", "--", url.as_str()], "").await
        {
            identity = RepositoryUrl::new(full.trim_end()).identity();
        }
        let unknown = || {
            let url = one_line(url.as_str(), 200);
            let hint = "log in with `gh auth login --hostname`, or name another URL with --remote; \
                        `job push` works with any server";
            Fault::new(FaultCode::GhFailed, format!("{url} is not on a GitHub that gh knows"))
                .hint(hint)
        };
        let [server, owner, name] = identity.split('/').collect::<Vec<_>>()[..] else {
            return Err(unknown());
        };
        let mut server = server.split(':').next().unwrap_or_default().to_lowercase();
        if !server.starts_with(|letter: char| letter.is_ascii_alphanumeric()) {
            return Err(unknown());
        }
        let is_github = |name: &str| name == "github.com" || name.ends_with(".github.com");
        // People make an alias in ssh_config for a second account, such as `work` or `github.com-work`.
        if !is_github(&server)
            && let Ok(Ok(settings)) = run("ssh", &["-G", &server], "").await
            && let Some(hostname) = settings.lines().find_map(|line| line.strip_prefix("hostname "))
            && (is_github(hostname) || !server.contains('.'))
        {
            server = hostname.to_owned();
        }
        if is_github(&server) {
            server = "github.com".to_owned();
        } else if run("gh", &["auth", "status", "--active", "--hostname", &server], "")
            .await?
            .is_err()
        {
            return Err(unknown());
        }
        Ok(Self(format!("{server}/{owner}/{name}")))
    }
}

impl GitHubClient {
    /// The branch's open pull request, or else the one with the number `known`.
    pub async fn find(
        &self,
        context: &WorkContext,
        repository: &GitHubRepository,
        branch: &str,
        known: Option<u64>,
    ) -> Result<Option<PullRequest>, Fault> {
        let fields = "--json=number,url,state,body,isDraft,isCrossRepository,reviewDecision,statusCheckRollup";
        let arguments = ["list", "--state=all", "--limit=100", &format!("--head={branch}"), fields];
        let listed = self.call(context, repository, &arguments, "").await?;
        let listed: Vec<ListedPullRequest> = serde_json::from_str(&listed).map_err(|error| {
            Fault::new(FaultCode::GhFailed, format!("cannot read the output of gh: {error}"))
        })?;
        // Anyone's fork can have a branch of the same name.
        let own =
            listed.into_iter().filter(|listed| !listed.is_cross_repository).map(PullRequest::from);
        let wanted = own.filter(|found| found.state.is_open() || Some(found.number) == known);
        Ok(wanted.min_by_key(|found| (!found.state.is_open(), Some(found.number) != known)))
    }

    pub async fn create(
        &self,
        context: &WorkContext,
        repository: &GitHubRepository,
        [base, branch]: [&str; 2],
        text: &PullRequestText,
        kind: PullRequestKind,
    ) -> Result<PullRequest, Fault> {
        let is_draft = kind == PullRequestKind::Draft;
        let arguments = [
            "create",
            &format!("--base={base}"),
            &format!("--head={branch}"),
            &format!("--title={}", text.title),
            &format!("--draft={is_draft}"),
            "--body-file=-",
        ];
        let printed = self.write(context, repository, &arguments, &text.body).await?;
        let url = printed.lines().last().unwrap_or_default().to_owned();
        let number = url.rsplit('/').next().and_then(|number| number.parse().ok());
        let unreadable = || Fault::new(FaultCode::GhFailed, "gh printed no pull request's URL");
        Ok(PullRequest {
            number: number.ok_or_else(unreadable)?,
            url,
            state: if is_draft { PullRequestState::Draft } else { PullRequestState::Open },
            checks: CheckCounts::default(),
            review: None,
            body: String::new(),
        })
    }

    pub async fn edit(
        &self,
        context: &WorkContext,
        repository: &GitHubRepository,
        number: u64,
        body: &str,
    ) -> Result<(), Fault> {
        let arguments = ["edit", &number.to_string(), "--body-file=-"];
        self.write(context, repository, &arguments, body).await.map(drop)
    }

    async fn write(
        &self,
        context: &WorkContext,
        repository: &GitHubRepository,
        arguments: &[&str],
        input: &str,
    ) -> Result<String, Fault> {
        let mut next_write = self.next_write.lock().await;
        if let Some(time) = *next_write {
            tokio::time::sleep_until(time).await;
        }
        let written = self.call(context, repository, arguments, input).await;
        *next_write = Some(tokio::time::Instant::now() + WRITE_PAUSE);
        written
    }

    /// Runs `gh pr`, and again after each back-off.
    async fn call(
        &self,
        context: &WorkContext,
        repository: &GitHubRepository,
        arguments: &[&str],
        input: &str,
    ) -> Result<String, Fault> {
        let repository = format!("--repo={}", repository.0);
        let words = [&["pr"], arguments, &[&repository]].concat();
        let mut default_backoff = FIRST_BACKOFF;
        loop {
            self.wait_for_backoff(None).await?;
            let log = match run("gh", &words, input).await? {
                Ok(output) => return Ok(output),
                Err(log) => log,
            };
            let (response, complaint) = split_log(&log);
            let Some(end) = backoff_end(response, complaint, Timestamp::now(), default_backoff)
            else {
                let message = format!("gh pr {} failed:", arguments[0]);
                return Err(Fault::new(FaultCode::GhFailed, message).quoting(complaint));
            };
            {
                let mut known = self.backoff_end.lock().expect("no holder panics");
                *known = end.max(*known);
            }
            self.wait_for_backoff(Some(context)).await?;
            default_backoff *= 2;
        }
    }

    /// The task that was refused passes its `context`, through which the user is told of the wait.
    async fn wait_for_backoff(&self, mut context: Option<&WorkContext>) -> Result<(), Fault> {
        loop {
            let end = *self.backoff_end.lock().expect("no holder panics");
            let Ok(left) = Duration::try_from(Timestamp::now().duration_until(end)) else {
                return Ok(());
            };
            let limited =
                |what| Fault::new(FaultCode::RateLimited, format!("GitHub asks us to wait {what}"));
            if left > LONGEST_BACKOFF {
                let hint = "run the same command again then; it goes on where it stopped";
                return Err(limited(format!("until {}", format_utc(end))).hint(hint));
            }
            if let Some(context) = context.take() {
                context.warn(limited(format!("for {}", format_duration(left)))).await;
            }
            tokio::time::sleep(left).await;
        }
    }
}

impl From<ListedPullRequest> for PullRequest {
    fn from(listed: ListedPullRequest) -> Self {
        let mut checks = CheckCounts::default();
        for check in listed.status_check_rollup.iter().flatten() {
            match &*check.conclusion {
                "SUCCESS" | "NEUTRAL" | "SKIPPED" => checks.passed += 1,
                "" | "PENDING" | "EXPECTED" => checks.pending += 1,
                _ => checks.failed += 1,
            }
        }
        let is_draft = listed.is_draft && listed.state.is_open();
        Self {
            number: listed.number,
            url: listed.url,
            state: if is_draft { PullRequestState::Draft } else { listed.state },
            checks,
            review: Some(listed.review_decision.to_lowercase()).filter(|review| !review.is_empty()),
            body: listed.body,
        }
    }
}

/// Runs a program on this machine. The inner result is its stdout, or its stderr if it fails.
async fn run(
    program: &str,
    arguments: &[&str],
    input: &str,
) -> Result<Result<String, String>, Fault> {
    let mut command = Command::new(program);
    // Outside a checkout, gh uses no branch or remote of the user's. Only its log has a reply's headers.
    command.args(arguments).current_dir("/").env("GH_DEBUG", "api");
    command.env("NO_COLOR", "1").env_remove("CLICOLOR_FORCE").env_remove("GH_FORCE_TTY");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let failed = |error| {
        Fault::new(FaultCode::GhFailed, format!("cannot run {program}: {error}")).hint(
            "pull requests need GitHub's command line on this machine: https://cli.github.com",
        )
    };
    let mut child = command.kill_on_drop(true).spawn().map_err(failed)?;
    let mut stdin = child.stdin.take().expect("stdin is piped");
    // A program that fails early has closed its stdin, and says why on stderr.
    let feed = async move { drop(stdin.write_all(input.as_bytes()).await) };
    let output = tokio::join!(child.wait_with_output(), feed).0.map_err(failed)?;
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Ok(if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) })
}

/// Splits the stderr of `gh` into its log of the last response, and its own message.
fn split_log(log: &str) -> (&str, &str) {
    let Some((exchanges, rest)) = log.rsplit_once("\n* Request took ") else { return ("", log) };
    let response = exchanges.rsplit_once("\n< HTTP/").map_or("", |(_, response)| response);
    (response, rest.split_once('\n').map_or("", |(_, complaint)| complaint))
}

/// Until when GitHub wants no more requests, if that is why it has refused one.
fn backoff_end(
    response: &str,
    complaint: &str,
    now: Timestamp,
    default: SignedDuration,
) -> Option<Timestamp> {
    let header = |name: &str| {
        let mut headers =
            response.lines().filter_map(|line| line.strip_prefix("< ")?.split_once(": "));
        headers.find(|(key, _)| key.eq_ignore_ascii_case(name))?.1.trim().parse::<u32>().ok()
    };
    let complaint = complaint.to_lowercase();
    let signs = ["rate limit", "submitted too quickly", "abuse detection", "http 429"];
    let pause =
        match (header("retry-after"), header("x-ratelimit-remaining"), header("x-ratelimit-reset"))
        {
            (Some(seconds), ..) => SignedDuration::from_secs(seconds.into()),
            _ if !signs.iter().any(|sign| complaint.contains(sign)) => return None,
            // If this machine's clock is ahead, the reset seems to have passed.
            (_, Some(0), Some(reset)) if i64::from(reset) > now.as_second() => {
                SignedDuration::from_secs(i64::from(reset) - now.as_second())
            }
            _ => default,
        };
    Some(now + pause.max(SignedDuration::from_secs(1)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_refusal_over_a_limit_gives_a_back_off() {
        let used_up = "< X-Ratelimit-Remaining: 0\n< X-Ratelimit-Reset: 1900";
        for (headers, complaint, seconds) in [
            ("< Retry-After: 7", "HTTP 403", Some(7)),
            ("< Retry-After: 0", "HTTP 403", Some(1)),
            (used_up, "GraphQL: API rate limit exceeded", Some(900)),
            ("< X-Ratelimit-Remaining: 9", "GraphQL: was submitted too quickly", Some(60)),
            (used_up, "GraphQL: No commits between main and b", None),
        ] {
            let earlier = "* Request at\n< HTTP/1.1 200 OK\n< Retry-After: 99\n* Request took 1ms";
            let log = format!(
                "{earlier}\n< HTTP/1.1 403\n{headers}\n\n{{}}\n* Request took 2ms\n{complaint}\n"
            );
            let (response, found) = split_log(&log);
            let end =
                backoff_end(response, found, Timestamp::from_second(1000).unwrap(), FIRST_BACKOFF);
            assert_eq!((found.trim(), end.map(|end| end.as_second() - 1000)), (complaint, seconds));
        }
    }
}
