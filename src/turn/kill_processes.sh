# shellcheck shell=sh
# Kills the processes of a turn, and fails if any is left. Each argument is a mark, as in mark.sh, and
# the first is a prefix of the others. Without /proc the processes cannot be found, and the script
# exits 3.

[ -r /proc/self/environ ] || exit 3
limits=$(for mark; do cf_mark_limit "$mark"; done | paste -s -d '|' -)
for pause in 0 0.05 0.2 1; do
  sleep $pause
  pids=
  for pid in $({
    grep -lsF -- "CODEX_FLEET_TURN=$1" /proc/[0-9]*/environ
    grep -lsE "^Max file locks +($limits) " /proc/[0-9]*/limits
  } | cut -d/ -f3); do
    # A zombie has ended, though it keeps its limits.
    grep -qs '^State:.[^Z]' "/proc/$pid/status" && pids="$pids $pid"
  done
  [ -n "$pids" ] || exit 0
  # shellcheck disable=SC2086
  kill -s KILL $pids
done 2>/dev/null
exit 1
