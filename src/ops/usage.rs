//! The tokens that Codex has spent under a host's workspace, from its session files. They are summed
//! on the host, so no prompt leaves it.

use jiff::Timestamp;

use crate::protocol::{Code, Fault, Usage};
use crate::session::{Script, Site, minify};
use crate::text::{head, quote};
use crate::workspace::{git_functions, worktrees_folder};

/// What one session spent in one folder, on one model, within a quarter of an hour. Every time zone's
/// day begins on such a quarter.
pub struct Spending {
    /// With `time` and `model`, the same on every host that can see the session's file.
    pub source: String,
    /// Greater for a workspace that is nearer to the folder.
    pub closeness: u32,
    pub time: Timestamp,
    pub model: String,
    pub usage: Usage,
}

const OUTPUT_LIMIT: usize = 64 << 20;
const NO_ZSTD: i32 = 3;

pub async fn read(site: &Site, since: Option<Timestamp>) -> Result<Vec<Spending>, Fault> {
    let since = since.unwrap_or_default().max(Timestamp::UNIX_EPOCH);
    let script = format!(
        "{}{}export SINCE={since:.3}\nset -- {} {}\n{}",
        worktrees_folder(),
        git_functions(),
        quote(&minify(include_str!("usage.awk"))),
        since.as_second(),
        minify(include_str!("usage.sh")),
    );
    let output = site.run(Script::raw_shell(script).limit(OUTPUT_LIMIT)).await?;
    if output.code == NO_ZSTD {
        return Err(Fault::new(Code::NotReady, "Codex has compressed some of its session files")
            .hint("install zstd on the host"));
    }
    let output = output.checked(Code::Storage, "cannot read Codex's session files")?;
    let garbled = || Fault::new(Code::BadReply, "the host's token counts are not understood");
    output.text().lines().map(|line| parse(line).ok_or_else(garbled)).collect()
}

fn parse(line: &str) -> Option<Spending> {
    let mut fields = line.splitn(8, ' ');
    let source = fields.next()?.to_owned();
    let (closeness, time) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
    let mut count = || fields.next()?.parse::<u64>().ok();
    let (input, cached, output, reasoning) = (count()?, count()?, count()?, count()?);
    let usage = Usage {
        input_tokens: input,
        cached_input_tokens: cached,
        output_tokens: output,
        reasoning_output_tokens: reasoning,
        total_tokens: input.saturating_add(output),
    };
    let model = fields.next().filter(|model| !model.is_empty()).unwrap_or("unknown");
    Some(Spending { source, closeness, time, model: head(model, 200).to_owned(), usage })
}
