# shellcheck shell=sh disable=SC2154
# Operations on a queue's files that no toybox method offers. The caller prepends session/state.sh, and
# sets `queue` to the queue's path below .codex and `state` to our folder in the account's home.

# Prints the time, and the names of the intents' files.
op_names() {
  date +%s
  ! enter keep "$queue/intents" || ls -A
}

# Prints the name and the text of each cursor, each ended by a NUL.
op_cursors() {
  enter keep "$queue/collect-cursors" || exit 0
  for file in *.json; do
    if [ ! -f "$file" ] || [ -L "$file" ]; then continue; fi
    printf '%s\0' "${file%.json}" && cat "./$file" && printf '\0' || exit
  done
}

# For each name and text on the lines of stdin, replaces the file of that name in the folder $1.
op_replace() {
  enter keep "$queue/$1" || { echo "no folder .codex/$queue/$1" >&2 && exit 1; }
  while read -r name text; do
    draft=$(mktemp ./XXXXXXXX) && printf '%s\n' "$text" >"$draft" && [ ! -d "./$name.json" ] &&
      mv -f "$draft" "./$name.json" || exit
  done
}

# Runs the toybox $3... on the requests from stdin, out of the connection's reach. $1 names the run.
# Of the toybox's output, only the lines that match the pattern $2 are kept.
op_detach() {
  run=$state/run-due/$1 pattern=$2
  shift 2
  (umask 077 && mkdir -p "$run") && cat >"$run/requests" || exit
  find "${run%/*}" -mindepth 1 -maxdepth 1 -mtime +1 -exec rm -rf {} +
  # shellcheck disable=SC2016
  set -- nohup sh -c 'run=$1 pattern=$2; shift 2
    "$@" <"$run/requests" 2>"$run/errors" | grep -aE "$pattern" >"$run/reply"; : >"$run/ended"' \
    sh "$run" "$pattern" "$@"
  if command -v setsid >/dev/null; then set -- setsid "$@"; else set -m; fi
  "$@" </dev/null >/dev/null 2>&1 &
  echo $! >"$run/pid"
}

# Waits for the toybox that op_detach started as $1, and prints its reply.
op_await() {
  run=$state/run-due/$1
  pid=$(cat "$run/pid") || exit
  until [ -e "$run/ended" ] || ! kill -0 "$pid" 2>/dev/null; do sleep 0.1; done
  cat "$run/reply"
  tail -n 20 "$run/errors" >&2
}

op_forget() { rm -rf "$state/run-due/$1"; }
