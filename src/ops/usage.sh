# shellcheck shell=sh disable=SC2154
# Feeds Codex's session files to the awk program in $1 (usage.awk). $2 is the earliest time that counts,
# in seconds since 1970. The caller sets `worktrees` and defines `git`.
#
# Exits 3 if a file is compressed and the host has no zstd.

export LC_ALL=C

# Codex may have written a folder's name with its links followed or not, and the folder may be gone.
real_worktrees=$(cd -P "$worktrees" 2>/dev/null && pwd) ||
  real_worktrees=$(cd -P "$HOME" && pwd)${worktrees#"$HOME"}
export WORKTREES="$worktrees" REAL_WORKTREES="$real_worktrees"

# The repository's other worktrees count only for its main checkout, whose .git is a folder.
export LINKED='' PREFIX=''
if [ -d "$(git rev-parse --show-cdup 2>/dev/null).git" ]; then
  LINKED=$(git worktree list --porcelain | sed -n 's/^worktree //p')
  PREFIX=$(git rev-parse --show-prefix)
fi

codex_home=${CODEX_HOME:-$HOME/.codex}
[ -e "$codex_home" ] || exit 0
CDPATH='' cd -- "$codex_home" || exit 1

# Only files written since then can matter. A day is added in case a file server's clock is behind.
minutes=$((($(date +%s) - $2) / 60 + 1440))
[ "$minutes" -gt 0 ] || exit 0
[ "$2" -gt 0 ] || minutes=

# Runs the script $2 on the session files whose names match $1.
for_each_file() {
  for folder in sessions archived_sessions; do
    [ ! -d "$folder" ] ||
      find -L "$folder" -type f -name "$1" ${minutes:+-mmin "-$minutes"} -exec sh -c "$2" sh {} + ||
      echo failed
  done
}

# grep and cut come first, since some awks take minutes over a line of many megabytes.
export WANTED='^[{][^{]*"type":"(session_meta|turn_context|token_usage_record|event_msg","payload":[{]"type":"(task_started|thread_settings_applied|token_count))"'
# shellcheck disable=SC2016
{
  for_each_file 'rollout-*.jsonl' 'grep -aHE "$WANTED" "$@"; [ $? -le 1 ]'
  for_each_file 'rollout-*.jsonl.zst' 'command -v zstd >/dev/null || { echo compressed; exit; }
    for file; do
      echo "$file:"
      { zstd -qdc "$file" || printf "\nfailed\n"; } | grep -aE -e "$WANTED" -e "^failed"
    done'
} | cut -b 1-262144 | awk "$1"
