//! The exit statuses of a command. `docs/json.md` lists them for users.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommandExit {
    Ok = 0,
    Failed = 1,
    /// The arguments or the inventory are wrong, and nothing ran.
    Usage = 2,
    /// Some hosts were unreachable, and nothing else went wrong.
    Unreachable = 3,
    NeedsInput = 4,
    HungUp = 129,
    Interrupted = 130,
    Terminated = 143,
}
