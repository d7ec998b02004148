//! Returns the tokens that Codex has spent under a host's workspace, read from its session files.
//! `usage.sh` and `usage.awk` sum them on the host, so no prompt leaves it.

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};

use crate::protocol::{Fault, FaultCode, TokenUsage};
use crate::session::{HostConnection, ShellScript, minify_shell};
use crate::text::{quote, truncate};
use crate::workspace::{git_functions, worktrees_folder};

/// The tokens of one session in one folder, on one model, in one quarter of an hour. Days begin on a
/// quarter in every time zone, so the controller can group these by its own days.
#[derive(Clone)]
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

/// A file is looked at for new lines if it was written this long before the last look, or since. The
/// margin is for a file server whose clock is behind.
const RECENT_MARGIN: SignedDuration = SignedDuration::from_hours(1);

pub async fn read_usage(
    connection: &HostConnection,
    since: Option<Timestamp>,
) -> Result<Vec<SessionUsage>, Fault> {
    let call = format!("sum_files {}", earliest(since).as_second());
    run(connection, script(since, &call)).await?.lines().map(parse_row).collect()
}

/// Follows a host's session files as they grow. The host keeps nothing between two updates.
pub struct UsageFollower {
    since: Option<Timestamp>,
    by_session: HashMap<String, Vec<SessionUsage>>,
    /// How far each recent file has been read, by its name, which stays when Codex archives it.
    positions: HashMap<String, ReadPosition>,
    looked_at: Timestamp,
}

#[derive(Default)]
struct ReadPosition {
    offset: u64,
    /// What `usage.awk` knew of the file at that offset.
    state: String,
}

impl UsageFollower {
    /// Reads all that has been spent so far.
    pub async fn start(
        connection: &HostConnection,
        since: Option<Timestamp>,
    ) -> Result<Self, Fault> {
        let looked_at = Timestamp::now();
        let mut by_session = HashMap::<_, Vec<_>>::new();
        for row in read_usage(connection, since).await? {
            by_session.entry(row.session().to_owned()).or_default().push(row);
        }
        Ok(Self { since, by_session, positions: HashMap::new(), looked_at })
    }

    pub fn rows(&self) -> Vec<SessionUsage> {
        self.by_session.values().flatten().cloned().collect()
    }

    /// Reads the lines that are new, and returns whether they count any tokens. A file that has no
    /// position yet is read from its start. If this fails or is dropped, nothing has changed.
    pub async fn update(&mut self, connection: &HostConnection) -> Result<bool, Fault> {
        let now = Timestamp::now();
        let minutes = (self.looked_at.duration_until(now).abs() + RECENT_MARGIN).as_mins();
        let listing = run(connection, script(None, &format!("list_files {minutes}"))).await?;
        let mut files = HashMap::new();
        for line in listing.lines() {
            let (size, path) = line.split_once(' ').ok_or_else(bad_reply)?;
            let file = (size.parse::<u64>().map_err(|_| bad_reply())?, path);
            let largest = files.entry(file_name(path)).or_insert(file);
            *largest = file.max(*largest);
        }
        let mut parts = HashMap::new();
        let mut input = String::new();
        for (name, (size, path)) in files {
            let position = self.positions.get(name).filter(|position| position.offset <= size);
            let (from, state) = position.map_or((0, ""), |at| (at.offset, &*at.state));
            if from < size {
                input += &format!("{from} {size} {path}\n{state}\n");
                parts.insert(path, from..size);
            }
        }
        let output = match parts.is_empty() {
            true => String::new(),
            false => run(connection, script(self.since, "sum_parts").input(input.into())).await?,
        };
        let (states, rows): (Vec<_>, Vec<_>) =
            output.lines().partition(|line| line.starts_with('='));
        let rows: Vec<_> = rows.into_iter().map(parse_row).collect::<Result<_, _>>()?;
        for line in states {
            let fields: Vec<_> = line[1..].splitn(3, '\t').collect();
            if let [path, session, state] = fields[..]
                && let Some(part) = parts.get(path)
            {
                if part.start == 0 {
                    self.by_session.remove(session);
                }
                let position = ReadPosition { offset: part.end, state: state.to_owned() };
                self.positions.insert(file_name(path).to_owned(), position);
            }
        }
        let has_grown = !rows.is_empty();
        rows.into_iter().for_each(|row| self.add(row));
        self.looked_at = now;
        Ok(has_grown)
    }

    fn add(&mut self, row: SessionUsage) {
        let rows = self.by_session.entry(row.session().to_owned()).or_default();
        match rows.iter_mut().rfind(|known| known.key() == row.key()) {
            Some(known) => known.usage = known.usage.plus(row.usage),
            None => rows.push(row),
        }
    }
}

impl SessionUsage {
    /// Equal for the same tokens, whichever host has read them.
    pub fn key(&self) -> (&str, Timestamp, &str) {
        (&self.source, self.time, &self.model)
    }

    fn session(&self) -> &str {
        self.source.split('/').next().unwrap_or_default()
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

fn earliest(since: Option<Timestamp>) -> Timestamp {
    since.unwrap_or_default().max(Timestamp::UNIX_EPOCH)
}

/// A script that makes `call` to a function of `usage.sh`.
fn script(since: Option<Timestamp>, call: &str) -> ShellScript {
    let text = format!(
        "{}{}export SINCE={:.3}\nprogram={}\n{}{call}",
        worktrees_folder(),
        git_functions(),
        earliest(since),
        quote(&minify_shell(include_str!("usage.awk"))),
        minify_shell(include_str!("usage.sh")),
    );
    ShellScript::raw_shell(text).at_once().limit(OUTPUT_LIMIT)
}

async fn run(connection: &HostConnection, script: ShellScript) -> Result<String, Fault> {
    let output = connection.run(script).await?;
    if output.code == NO_ZSTD {
        let message = "Codex has compressed some of its session files";
        return Err(Fault::new(FaultCode::NotReady, message).hint("install zstd on the host"));
    }
    let output = output.checked(FaultCode::Storage, "cannot read Codex's session files")?;
    Ok(output.text().into_owned())
}

fn bad_reply() -> Fault {
    Fault::new(FaultCode::BadReply, "the host's token counts are not understood")
}

fn parse_row(line: &str) -> Result<SessionUsage, Fault> {
    parse(line).ok_or_else(bad_reply)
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
