# shellcheck shell=sh
# The two halves of a test of whether a detached process outlives the shell that started it.

# Starts a process named $1 that lasts $2 seconds in a session of its own, and prints its id once it
# is there.
start() {
  # shellcheck disable=SC2016
  set -- sh -c 'echo $$; exec >/dev/null; sleep "$1"; :' "$@"
  if command -v setsid >/dev/null; then
    pid=$(setsid "$@" </dev/null 2>/dev/null &)
  else
    pid=$(set -m; "$@" </dev/null 2>/dev/null &)
  fi
  echo "$pid"
}

# Ends the process named $1 with the id $2, and fails if there is none. The name is compared because a
# new container uses the same ids again.
finish() {
  { cat "/proc/$2/cmdline" || ps -o args= -p "$2"; } 2>/dev/null | grep -q "$1" && kill -TERM "-$2"
}
