# shellcheck shell=sh
# Reads what a turn has left on the host, for the facts that Codex sends no notification about.

# Prints the last tool output of the turn $2, in the rollout file $1, that starts with the pattern $3.
# A direct tool's output is one string. A script's is a list of texts, and an uncaught error is one.
last_tool_error() {
  first=$(grep -nF -m 1 -e "$2" "$1" | cut -d : -f 1 | head -n 1)
  [ -n "$first" ] || return 0
  tail -n "+$first" "$1" | grep -F '_call_output"' |
    grep -oE '("(output|text)":"(Error: )?|"text":"Script failed.*"text":"Script error:\\n)('"$3"')[^"\\]*' |
    tail -n 1 | sed 's/.*"text":"//' | cut -c -2000
}

# Lists what has changed since the time $1, in the checkout or else in the current folder. A line is
# `by-product PATH` for what tools write as a side effect of running, and `other PATH` for the rest.
changed_since() {
  top=$(git rev-parse --show-toplevel 2>/dev/null)
  since=$(mktemp) || return
  touch -d "$1" "$since" && cd "${top:-.}" &&
    find . \( -name .git -o -name .codex \) -prune -o \( -name __pycache__ -o -name '*.pyc' -o -name '*.egg-info' \
      -o -name '.*cache' -o -name .coverage -o -name .hypothesis -o -name .tox -o -name .gradle \
      -o -name node_modules -o -name .DS_Store \) -prune \
      -cnewer "$since" -exec printf 'by-product %s\n' {} + \
      -o -cnewer "$since" -exec printf 'other %s\n' {} +
  status=$?
  rm -f "$since"
  return "$status"
}

# Prints the token counts of the automatic reviewers of the threads $3, a pattern, with an empty line
# before each reviewer. $1 is any rollout file, and $2 the turn's start in seconds since 1970.
reviewer_token_counts() {
  find -L "${1%/*/*/*/*}" -name 'rollout-*.jsonl' -mmin "-$((($(date +%s) - $2) / 60 + 5))" |
    while IFS= read -r file; do
      head -n 1 "$file" | grep -F '"other":"guardian"' | grep -qE "_id\":\"($3)\"" || continue
      echo
      grep -F '"type":"event_msg","payload":{"type":"token_count"' "$file" || :
    done
}

# Prints the date and the offset from UTC at the local time $1, or at present where `date` lacks -d.
local_date() {
  date -d "$1" '+%F %z' 2>/dev/null || date '+%F %z'
}

# Succeeds if a process has the file $1 open.
is_open() {
  [ -d /proc/self/fd ] || exec lsof -t -- "$1"
  # shellcheck disable=SC3013
  for fd in /proc/[0-9]*/fd/*; do [ "$fd" -ef "$1" ] && return; done
  return 1
}
