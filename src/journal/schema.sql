CREATE TABLE jobs (
    id          TEXT PRIMARY KEY,
    request_id  TEXT NOT NULL UNIQUE,
    created_ms  INTEGER NOT NULL,
    job         TEXT NOT NULL           -- JSON
) STRICT;

-- The hosts as they were when the job started, without the values of their `env`.
CREATE TABLE hosts (
    job       TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE,
    name      TEXT NOT NULL,
    has_env   INTEGER NOT NULL,
    host      TEXT NOT NULL,            -- JSON
    UNIQUE (job, name)
) STRICT;

-- A prompt is kept once, however many hosts get it.
CREATE TABLE prompts (
    job     TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE,
    digest  TEXT NOT NULL,
    prompt  TEXT NOT NULL,
    UNIQUE (job, digest)
) STRICT;

-- A reply or a rerun adds a row at its task's position. The last one is the task's current turn.
CREATE TABLE turns (
    seq          INTEGER PRIMARY KEY AUTOINCREMENT,
    job          TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE,
    position     INTEGER NOT NULL,
    version      INTEGER NOT NULL,      -- counts the changes that are made by compare and swap
    status       TEXT NOT NULL,
    duration_ms  INTEGER,
    prompt       TEXT NOT NULL,         -- its digest
    plan         TEXT NOT NULL,         -- JSON
    outcome      TEXT NOT NULL,         -- JSON
    shown        INTEGER NOT NULL       -- whether its result has been shown to anyone
) STRICT;
CREATE INDEX turns_of_task ON turns (job, position, seq, status);
CREATE INDEX turns_on_host ON turns (job, plan ->> 'host');

-- Each `job reply`, so that a repeat with the same request id does nothing twice.
CREATE TABLE replies (
    job         TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE,
    request_id  TEXT NOT NULL,
    position    INTEGER NOT NULL,
    reply       TEXT NOT NULL,          -- JSON
    UNIQUE (job, request_id, position)
) STRICT;

-- Results of the deferred queue. Once one has been delivered, only its key is kept.
CREATE TABLE collected (
    seq     INTEGER PRIMARY KEY AUTOINCREMENT,
    queue   TEXT NOT NULL,
    cursor  TEXT NOT NULL,
    key     TEXT NOT NULL,
    host    TEXT NOT NULL,
    run     TEXT,                       -- JSON
    UNIQUE (queue, cursor, key)
) STRICT;
CREATE INDEX undelivered ON collected (host, cursor, seq) WHERE run IS NOT NULL;

-- Our collects from codex-toys, which moves its cursor before it replies.
CREATE TABLE collects (
    queue     TEXT NOT NULL,
    cursor    TEXT NOT NULL,
    host      TEXT NOT NULL,
    position  TEXT,                     -- the time of the last result that the cursor had passed
    is_open   INTEGER NOT NULL,
    UNIQUE (cursor, host)
) STRICT;
