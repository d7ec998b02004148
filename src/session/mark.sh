# shellcheck shell=sh
# Marks the processes of a turn, so that they can be found when it ends.
#
# The mark is an environment variable. Codex starts MCP servers without it, and a command can drop
# it, so on Linux the limit on file locks is marked too. The kernel ignores that limit, and children
# inherit it.

cf_mark_limit() {
  printf %s "$1" | cksum | sed 's/^/1/; s/ .*//'
}

cf_mark_processes() {
  export CODEX_FLEET_TURN="$1"
  [ -r /proc/self/limits ] || return 0
  set -- "$(cf_mark_limit "$1")"
  # bash calls the limit -x, and dash -w.
  # shellcheck disable=SC3045
  ulimit -S -x "$1" || ulimit -S -w "$1"
} 2>/dev/null
