//! Returns the tokens that Codex has spent under a host's workspace, read from its session files.
//! `usage.sh` and `usage.awk` sum them on the host, so no prompt leaves it.

use jiff::Timestamp;

use crate::protocol::{Fault, FaultCode, TokenUsage};
use crate::session::{HostConnection, ShellScript, minify_shell};
use crate::text::{quote, truncate};
use crate::workspace::{git_functions, worktrees_folder};

/// The tokens of one session in one folder, on one model, in one quarter of an hour. Days begin on a
/// quarter in every time zone, so the controller can group these by its own days.
pub struct SessionUsage {
    /// Identifies the session and folder. Hosts that see the same session file give the same `source`,
    /// `time` and `model`, so that shared files are counted once.
    pub source: String,
    /// Greater when the host's workspace is nearer to the session's folder. The nearest host gets the count.
    pub closeness: u32,
    pub time: Timestamp,
    pub model: String,
    pub usage: TokenUsage,
}

const OUTPUT_LIMIT: usize = 64 << 20;
const NO_ZSTD: i32 = 3;

pub async fn read_usage(
    connection: &HostConnection,
    since: Option<Timestamp>,
) -> Result<Vec<SessionUsage>, Fault> {
    let since = since.unwrap_or_default().max(Timestamp::UNIX_EPOCH);
    let script = format!(
        "{}{}export SINCE={since:.3}\nset -- {} {}\n{}",
        worktrees_folder(),
        git_functions(),
        quote(&minify_shell(include_str!("usage.awk"))),
        since.as_second(),
        minify_shell(include_str!("usage.sh")),
    );
    let output = connection.run(ShellScript::raw_shell(script).limit(OUTPUT_LIMIT)).await?;
    if output.code == NO_ZSTD {
        let message = "Codex has compressed some of its session files";
        return Err(Fault::new(FaultCode::NotReady, message).hint("install zstd on the host"));
    }
    let output = output.checked(FaultCode::Storage, "cannot read Codex's session files")?;
    let bad_reply =
        || Fault::new(FaultCode::BadReply, "the host's token counts are not understood");
    output.text().lines().map(|line| parse(line).ok_or_else(bad_reply)).collect()
}

fn parse(line: &str) -> Option<SessionUsage> {
    let mut fields = line.splitn(8, ' ');
    let source = fields.next()?.to_owned();
    let closeness = fields.next()?.parse().ok()?;
    let time = fields.next()?.parse().ok()?;
    let mut count = || fields.next()?.parse::<u64>().ok();
    let mut usage = TokenUsage {
        input_tokens: count()?,
        cached_input_tokens: count()?,
        output_tokens: count()?,
        reasoning_output_tokens: count()?,
        total_tokens: 0,
    };
    usage.total_tokens = usage.input_tokens.saturating_add(usage.output_tokens);
    let model = fields.next().filter(|model| !model.is_empty()).unwrap_or("unknown");
    Some(SessionUsage { source, closeness, time, model: truncate(model, 200).to_owned(), usage })
}
