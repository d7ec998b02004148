//! The ids that codex-fleet makes. Each has its own type, so that one cannot be passed as another.
//! In JSON and in the journal, each is a plain string.

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize)]
        pub struct $name(String);

        impl<T: Into<String>> From<T> for $name {
            fn from(id: T) -> Self {
                Self(id.into())
            }
        }

        impl std::ops::Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}

ids! {
    /// The short name by which users refer to a job.
    JobId,
    /// The idempotency key of a job or a reply: the same one again attaches, and sends nothing.
    RequestId,
    /// Names one turn's record and marks its processes. Codex's own id for the turn is another.
    RecordId,
    /// Names the snapshots and the worktree that a task's turns share on a host.
    CheckoutId,
}
