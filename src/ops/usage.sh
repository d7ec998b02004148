# shellcheck shell=sh disable=SC2154
# Reads Codex's session files. The caller sets `worktrees`, sets `program` to usage.awk, defines `git`,
# and calls one of the last three functions.

export LC_ALL=C

# grep and cut come before awk, since some awks take minutes over a line of many megabytes.
export WANTED='^[{][^{]*"type":"(session_meta|turn_context|token_usage_record|event_msg","payload":[{]"type":"(task_started|thread_settings_applied|token_count))"'

# Exports the folders, other than the workspace, whose sessions count.
export_folders() {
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
}

enter_codex_home() {
  codex_home=${CODEX_HOME:-$HOME/.codex}
  [ -e "$codex_home" ] || exit 0
  CDPATH='' cd -- "$codex_home" || exit 1
}

# Runs the script $2 on the session files whose names match $1, and that were written in the last
# `minutes`, if that is set.
for_each_file() {
  for folder in sessions archived_sessions; do
    [ ! -d "$folder" ] ||
      find -L "$folder" -type f -name "$1" ${minutes:+-mmin "-$minutes"} -exec sh -c "$2" sh {} + ||
      echo failed
  done
}

# Sums the files that matter from the time $1 on, in seconds since 1970. Exits 3 if one is compressed
# and the host has no zstd.
sum_files() {
  export_folders
  enter_codex_home
  # A day is added in case a file server's clock is behind.
  minutes=$((($(date +%s) - $1) / 60 + 1440))
  [ "$minutes" -gt 0 ] || exit 0
  [ "$1" -gt 0 ] || minutes=
  # shellcheck disable=SC2016
  {
    for_each_file 'rollout-*.jsonl' 'grep -aHE "$WANTED" "$@"; [ $? -le 1 ]'
    for_each_file 'rollout-*.jsonl.zst' 'command -v zstd >/dev/null || { echo compressed; exit; }
      for file; do
        echo "$file:"
        { zstd -qdc "$file" || printf "\nfailed\n"; } | grep -aE -e "$WANTED" -e "^failed"
      done'
  } | cut -b 1-262144 | awk "$program"
}

# Prints the size and the path of each file that was written in the last $1 minutes. Some `wc -c` would
# read the files.
list_files() {
  enter_codex_home
  minutes=$1
  # shellcheck disable=SC2016
  for_each_file 'rollout-*.jsonl' 'ls -lnL "$@"' | awk '/rollout-/ { print $5, substr($0, match($0, / (archived_)?sessions\//) + 1) }'
}

# Sums parts of files. Stdin has two lines for each: `FROM TO PATH`, in bytes, and the state for awk. A
# part that does not end a line is left out, since Codex is still writing that line.
sum_parts() {
  export_folders
  enter_codex_home
  while read -r from to file && IFS= read -r state; do
    [ "$(tail -c "+$to" "$file" | head -c 1 | wc -l)" -eq 1 ] || continue
    printf '%s:\n=%s\n' "$file" "$state"
    { tail -c "+$((from + 1))" "$file" || printf '\nfailed\n'; } | head -c "$((to - from))" |
      grep -aE -e "$WANTED" -e '^failed'
  done | cut -b 1-262144 | awk "$program"
}
